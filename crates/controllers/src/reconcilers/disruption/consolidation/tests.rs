//! Tables for the choice of moves and for their steps. The fleet is the on-demand nodes `a` and
//! `b`, each with a pod of one CPU, which one spot node can replace.

use std::sync::Arc;

use lifecycle_api::{Claim, DisruptionReason, Stage, keys};
use scheduling::consolidate::consolidate;
use serde_json::{Value, json};

use super::{
    super::{
        command::{Candidate, Command},
        conditions, fit, methods,
        step::{self, Action, Fresh, Observed},
        undo::{BackoffScope, Undo},
    },
    choose,
};
use crate::{
    hash::HashMap,
    rules::{
        budget::BudgetUsage,
        moves::{MovedWorkloads, StoredMove},
        pause::{Failure, Pause},
    },
    simulation::{
        Demand, Simulation,
        fleet::{FleetSimulation, Limits},
    },
    supply::Supply,
    testing::*,
};

fn policy(patch: Value) -> Value {
    let disruption = json!({"consolidateAfter": "30s", "budgets": [{"nodes": "100%"}]});
    with(pool("default", json!({"spec": {"disruption": disruption}})), patch)
}

fn disruption(fields: Value) -> Value {
    policy(json!({"spec": {"disruption": fields}}))
}

fn on_demand(name: &str, patch: Value) -> Value {
    with(node(name, json!({"metadata": {"labels": {keys::CAPACITY_TYPE: "on-demand"}}})), patch)
}

fn on_demand_claim(name: &str, patch: Value) -> Value {
    let labels = json!({"metadata": {"labels": {keys::CAPACITY_TYPE: "on-demand"}}});
    with(claim_at(Stage::Initialized, name, labels), patch)
}

fn fleet(changes: impl IntoIterator<Item = Value>) -> Fixture {
    let machine = |name| {
        [on_demand_claim(name, json!({})), on_demand(name, json!({})), pod(name, name, json!({}))]
    };
    Fixture::new(
        [policy(json!({}))].into_iter().chain(machine("a")).chain(machine("b")).chain(changes),
    )
}

fn supply(fixture: &Fixture) -> Supply {
    Supply {
        catalogues: [(fixture.pool("default").key(), catalogue())].into_iter().collect(),
        ..Supply::default()
    }
}

/// Searches as a pass does, with the claim `changing` just changed.
fn search(fixture: &Fixture, changing: &str) -> (Option<(Command, String)>, String) {
    let supply = supply(fixture);
    fixture.snapshot(|at| {
        let timers =
            choose::readiness(at, |key| Some(ago(if key.name == changing { 29 } else { 30 })))
                .timers;
        let limits = Limits {
            budget: &|pool| timers.budgets.get(&pool.key()).copied().unwrap_or(0),
            is_changing: &|claim| timers.changing.contains(&claim.key()),
            removes_empty: false,
        };
        let simulation = FleetSimulation::new(at, &supply, &limits);
        let (found, names) =
            (consolidate(simulation.fleet.clone()), &mut fastrand::Rng::with_seed(1));
        let begun = found.moves.first().and_then(|it| {
            let (command, summary) = choose::command(&simulation, it, names)?;
            let seen = methods::Observed { moves: vec![command], ..Default::default() };
            Some((methods::choose(at, &[], &seen).wanted.pop()?, summary))
        });
        (begun, simulation.holds.iter().map(|(_, why)| format!("{why}. ")).collect())
    })
}

#[test]
fn only_nodes_that_nothing_holds_are_chosen() {
    let claim_b = |patch| on_demand_claim("b", patch);
    let bought = |pods: usize, cpu| {
        claim_b(with(
            annotated(keys::BOUGHT_AFTER_MOVE, pods),
            json!({"spec": {"resources": {"requests": {"cpu": cpu}}}}),
        ))
    };
    let backoff = Pause::after(None, Failure::MoveUndone, "no room", (0, None), NOW);
    let refusing = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
        "metadata": {"name": "b", "namespace": "default"},
        "spec": {"selector": {"matchLabels": {"app": "b"}}}, "status": {"desiredHealthy": 1, "currentHealthy": 1},
    });
    let graceful = claim_b(json!({"spec": {"terminationGracePeriod": "1m"}}));
    let protected = || pod("b", "b", annotated(keys::DO_NOT_DISRUPT, true));
    let unlisted = json!({"metadata": {"labels": {"node.kubernetes.io/instance-type": "gone"}}});
    let (both, only_a) = ("remove a, b and launch small", "remove a, which");
    for (changes, changing, chosen, hold) in [
        (vec![], "", both, ""),
        (vec![], "b", "remove a and launch small", ""),
        (
            vec![disruption(json!({"budgets": [{"nodes": "1"}]}))],
            "",
            "and launch small, which moves 1 pods",
            "",
        ),
        (
            vec![disruption(json!({"budgets": [{"nodes": "0", "reasons": ["Drifted"]}]}))],
            "",
            both,
            "",
        ),
        (
            vec![disruption(json!({"budgets": [{"nodes": "0", "reasons": ["Underutilized"]}]}))],
            "",
            "none",
            "",
        ),
        (vec![disruption(json!({"consolidationPolicy": "WhenEmpty"}))], "", "none", "the policy"),
        (vec![disruption(json!({"consolidateAfter": "Never"}))], "", "none", "the policy"),
        (vec![policy(annotated(keys::MIN_SAVING, "90%"))], "", ", which moves 1 pods", ""),
        (vec![policy(annotated(keys::MIN_SAVING, "0.2"))], "", "none", "write a percentage"),
        (vec![state(recorded(keys::CONSOLIDATION_BACKOFF, json!(backoff)))], "", "none", "no room"),
        (
            vec![on_demand("b", annotated(keys::DO_NOT_CONSOLIDATE, true))],
            "",
            only_a,
            "do-not-consolidate",
        ),
        (vec![claim_b(unlisted.clone())], "", only_a, "no price"),
        (vec![on_demand("b", unlisted)], "", both, ""),
        (vec![protected(), graceful], "", only_a, "do-not-disrupt"),
        (vec![refusing], "", only_a, "default/b"),
        (vec![bought(2, "1")], "", only_a, "an earlier move"),
        (vec![bought(3, "1")], "", both, ""),
        (
            vec![with(bought(2, "1"), json!({"metadata": {"creationTimestamp": ago(7 * 86_400)}}))],
            "",
            both,
            "",
        ),
        (vec![bought(2, "2")], "", both, ""),
    ] {
        let (begun, holds) = search(&fleet(changes), changing);
        let summary = begun.map_or("none".into(), |(_, summary)| summary);
        assert!(
            summary.contains(chosen) && holds.contains(hold),
            "{chosen}, {hold}: {summary}; {holds}"
        );
    }
}

/// The fleet with its move stored and answered, and the replacement's name.
fn moving() -> (Fixture, String) {
    let fixture = fleet([]);
    let (command, _) = search(&fixture, "").0.unwrap();
    let claims = fixture.snapshot(|at| command.marks(at));
    let answer = claims[0].1.disruption().unwrap().planned;
    let new = answer.as_ref().unwrap().claims().next().unwrap().name;
    for (_, mut claim) in claims {
        let mut disruption = claim.disruption().unwrap();
        disruption.planned.clone_from(&answer);
        claim.set_disruption(Some(&disruption));
        fixture.put_claim(claim);
    }
    [claim_at(Stage::Initialized, &new, json!({})), node(&new, json!({}))]
        .into_iter()
        .for_each(|it| fixture.put(it));
    (fixture, new)
}

fn edit(fixture: &Fixture, name: &str, change: impl FnOnce(&mut Claim)) {
    let mut claim = Claim::clone(&fixture.claim(name));
    change(&mut claim);
    fixture.put_claim(claim);
}

fn validate(claim: &mut Claim) {
    StoredMove { is_validated: true, ..StoredMove::of(claim).unwrap() }.store(claim);
}

/// Performs every read and taint that the decision asks for, and describes how it ends.
fn outcome(fixture: &Fixture) -> String {
    let command = fixture.snapshot(|at| Command::of(at, &fixture.claim("a"))).unwrap();
    let mut seen = Observed::default();
    loop {
        match fixture.snapshot(|at| step::decide(at, &cloud(), &command, &seen).action) {
            None => return "wait".into(),
            Some(Action::ListClaims) => seen.has_listed_claims = true,
            Some(Action::Taint) => seen.has_tainted = true,
            Some(Action::ReadFresh) => {
                let read = |name: &str| {
                    assert!(seen.has_tainted);
                    let pods = fixture.cluster.view().pods_on(name).cloned().collect();
                    (fixture.claim(name).key(), Fresh { node: fixture.node(name), pods })
                };
                seen.fresh = command.live().map(|it| read(&it.meta.name)).collect();
            }
            Some(Action::Check(new)) => {
                let mut answers = conditions::Observed::default();
                answers.answers.drift = Some((fixture.now, None));
                let state =
                    fixture.snapshot(|at| conditions::decide(at, &cloud(), &new, &answers).wanted);
                seen.checked.insert(new.key(), state);
            }
            Some(Action::ReadPrices) => seen.prices = Some(supply(fixture)),
            Some(Action::Simulate) => {
                seen.fit = Some(Arc::new(fixture.snapshot(fit::simulation).solve().into()))
            }
            Some(Action::AskAgain(requests)) => return format!("ask again for {}", requests.len()),
            Some(Action::RecordDeletion) => panic!("a move launches first"),
            Some(Action::RecordMove) => return "commit".into(),
            Some(Action::Delete) => return "finish".into(),
            Some(Action::Undo(Undo { why, scope, discard, pools })) => {
                let (backs_off, count) = (scope != BackoffScope::Nothing, discard.len());
                let pools: Vec<_> = pools.iter().map(|it| &it.name).collect();
                return format!("undo, back-off {backs_off}, discard {count}: {why} {pools:?}");
            }
        }
    }
}

#[test]
fn a_move_is_made_whole_or_undone_whole() {
    type Change = fn(&mut Fixture, &str);
    fn starting(fixture: &mut Fixture, new: &str) {
        fixture.put(claim_at(Stage::Registered, new, json!({})));
    }
    let cases: [(Change, &str); 16] = [
        (|_, _| {}, "commit"),
        (starting, "wait"),
        (
            |it, new| {
                starting(it, new);
                it.now += it.settings.replacement_timeout;
            },
            "undo, back-off true, discard 1: after 600s",
        ),
        (|it, new| edit(it, new, |it| it.meta.deleted = Some(NOW)), "discard 0: its replacement"),
        (|it, _| it.put(pod("late", "a", json!({}))), "discard 1: pod default/"),
        (|it, new| it.put(pod("other", new, json!({}))), "discard 0: pod default/"),
        (|it, _| it.put(pod("b", "b", annotated(keys::DO_NOT_DISRUPT, true))), "do-not-disrupt"),
        (
            |it, _| it.put(disruption(json!({"consolidationPolicy": "WhenEmpty"}))),
            "no longer consolidates",
        ),
        (
            |it, _| it.put(disruption(json!({"budgets": [{"nodes": "0"}]}))),
            "back-off false, discard 1: the budgets",
        ),
        (
            |it, _| it.put(with(disruption(json!({})), annotated(keys::PAUSED, true))),
            "back-off false, discard 1: pool default is paused",
        ),
        (
            |it, new| {
                it.put(claim_at(
                    Stage::Initialized,
                    new,
                    json!({"metadata": {"labels": {"node.kubernetes.io/instance-type": "large"}}}),
                ))
            },
            "its replacements cost 0.3200 per hour, against 0.2000",
        ),
        (
            |it, new| it.put(node(new, json!({"status": {"allocatable": {"cpu": "1900m"}}}))),
            "no longer fits",
        ),
        (
            |it, _| edit(it, "a", |it| it.meta.deleted = Some(NOW)),
            "undo, back-off true, discard 1: one of its claims",
        ),
        (|it, _| edit(it, "b", |it| it.set_disruption(None)), "undo, back-off false"),
        (
            |it, _| {
                edit(it, "b", validate);
                edit(it, "a", |it| it.meta.deleted = Some(NOW));
            },
            "finish",
        ),
        // Until the first delete, a restart checks again.
        (
            |it, _| {
                edit(it, "b", validate);
                it.put(pod("late", "a", json!({})));
            },
            "no longer fits",
        ),
    ];
    for (change, expected) in cases {
        let (mut fixture, new) = moving();
        change(&mut fixture, &new);
        let found = outcome(&fixture);
        assert!(found.contains(expected), "{expected:?} is not in {found:?}");
    }
}

fn new_claim(stage: Stage, name: &str) -> Value {
    claim_at(stage, name, json!({"metadata": {"creationTimestamp": NOW}}))
}

fn new_pod(name: &str, node: &str) -> Value {
    pod(name, node, json!({"metadata": {"creationTimestamp": NOW}}))
}

#[test]
fn a_new_pod_is_not_planned_into_the_room_of_a_move() {
    let (fixture, _) = moving();
    fixture.put(new_pod("next", ""));
    let supply = supply(&fixture);
    let solution = fixture.snapshot(|at| {
        let mut simulation = Simulation::new(at, &supply, Demand::gather(at, &HashMap::default()));
        simulation.reserve_for_moves(at);
        simulation.solve()
    });
    assert_eq!((solution.plan.placements.len(), solution.plan.new_nodes.len()), (0, 1));
    assert_eq!(outcome(&fixture), "commit");
}

#[test]
fn a_move_whose_room_a_new_pod_has_taken_gets_more_or_is_searched_for_again() {
    let (fixture, new) = moving();
    fixture.put(new_pod("next", &new));
    assert_eq!(outcome(&fixture), "ask again for 1");

    let fixture = fleet([on_demand("b", annotated(keys::DO_NOT_CONSOLIDATE, true))]);
    let (command, _) = search(&fixture, "").0.unwrap();
    fixture.snapshot(|at| command.marks(at)).into_iter().for_each(|it| fixture.put_claim(it.1));
    assert_eq!(outcome(&fixture), "commit");
    fixture.put(new_pod("next", "b"));
    assert!(outcome(&fixture).starts_with("undo, back-off false"), "{}", outcome(&fixture));
}

/// Gives the leader the answer to a second request, which names only `more`.
fn plan_again(fixture: &Fixture, more: &[&str]) {
    for name in ["a", "b"] {
        edit(fixture, name, |claim| {
            let planned = serde_json::from_value(json!({"nodeClaims": more})).ok();
            let mut again = claim.disruption().unwrap();
            (again.planned, again.retries) = (planned, Some(1));
            claim.set_disruption(Some(&again));
        });
    }
}

#[test]
fn a_move_that_is_planned_again_frees_no_budget() {
    let (fixture, _) = moving();
    let pool = fixture.pool("default");
    let allowance = || {
        fixture.snapshot(|at| {
            BudgetUsage::of(at.view, &pool, NOW).allowance(&pool, DisruptionReason::Drifted, NOW)
        })
    };
    assert_eq!(allowance(), Ok(2));
    plan_again(&fixture, &[]);
    assert_eq!(allowance(), Ok(2));
    fixture.put(new_claim(Stage::Initialized, "more"));
    fixture.put(node("more", json!({})));
    assert_eq!(allowance(), Ok(2));
}

#[test]
fn an_undone_move_also_deletes_what_was_bought_when_it_was_planned_again() {
    let (fixture, new) = moving();
    fixture.put(new_pod("next", &new));
    fixture.put(new_claim(Stage::Launched, "more"));
    plan_again(&fixture, &["more"]);
    fixture.put(with(disruption(json!({})), annotated(keys::PAUSED, true)));
    assert!(
        outcome(&fixture).contains("discard 1: pool default is paused"),
        "{}",
        outcome(&fixture)
    );
}

#[test]
fn a_move_does_not_wait_once_it_has_recorded_that_its_deletes_begin() {
    let (fixture, new) = moving();
    edit(&fixture, "b", validate);
    fixture.put(claim_at(Stage::Registered, &new, json!({})));
    let seen = Observed { has_tainted: true, has_recorded: true, ..Default::default() };
    let action = fixture.snapshot(|at| {
        step::decide(at, &cloud(), &Command::of(at, &fixture.claim("a")).unwrap(), &seen).action
    });
    assert!(matches!(action, Some(Action::Delete)));
}

#[test]
fn a_failure_pauses_only_the_pool_that_had_it() {
    type Change = fn(&mut Fixture, &str);
    let cases: [(Change, &str); 3] = [
        (|it, _| it.put(pod("a", "a", annotated(keys::DO_NOT_DISRUPT, true))), r#"["other"]"#),
        (|it, _| it.put(pod("b", "b", annotated(keys::DO_NOT_DISRUPT, true))), r#"["default"]"#),
        (|it, new| edit(it, new, |it| it.meta.deleted = Some(NOW)), r#"["default"]"#),
    ];
    for (change, expected) in cases {
        let (mut fixture, new) = moving();
        fixture.put(policy(json!({"metadata": {"name": "other", "uid": "other"}})));
        edit(&fixture, "a", |it| it.meta.labels.set(keys::NODE_POOL, "other"));
        change(&mut fixture, &new);
        let found = outcome(&fixture);
        assert!(found.contains("back-off true") && found.ends_with(expected), "{found}");
    }
}

#[test]
fn a_move_gets_only_the_budget_that_the_other_methods_leave() {
    let fixture = fleet([disruption(json!({"budgets": [{"nodes": "2"}]}))]);
    let seen =
        methods::Observed { moves: vec![search(&fixture, "").0.unwrap().0], ..Default::default() };
    fixture.put(claim_at(Stage::Initialized, "c", json!({})));
    fixture.put(node("c", json!({})));
    let (claim, node, pool) = (fixture.claim("c"), fixture.node("c"), fixture.pool("default"));
    let drifted = [Candidate { claim, node, pool, reason: DisruptionReason::Drifted }];
    for (candidates, expected) in
        [(&[][..], DisruptionReason::Underutilized), (&drifted, DisruptionReason::Drifted)]
    {
        let commands = fixture.snapshot(|at| methods::choose(at, candidates, &seen).wanted);
        assert_eq!(commands.iter().map(|it| it.reason).collect::<Vec<_>>(), [expected]);
    }
}

#[test]
fn provisioning_buys_nothing_for_the_pods_of_a_move() {
    let (fixture, _) = moving();
    edit(&fixture, "a", |it| it.meta.deleted = Some(NOW));
    assert!(fixture.snapshot(|at| Demand::gather(at, &HashMap::default()).is_empty()));
}

#[test]
fn a_pending_pod_was_moved_only_if_its_workload_has_not_grown_and_the_move_is_recent() {
    for (is_evicted, age, expected) in [(true, 0, true), (false, 0, false), (true, 900, false)] {
        let fixture = fleet([]);
        let pool = fixture.pool("default");
        let text = fixture
            .snapshot(|at| MovedWorkloads::with(at.view, &pool, at.view.pods_on("a"), ago(age)));
        fixture.put(state(recorded(keys::MOVED_WORKLOADS, json!(text))));
        fixture.put(pod("next", "", json!({})));
        if is_evicted {
            fixture.put(pod("a", "a", deleted(0)));
        }
        let was_moved = fixture.snapshot(|at| {
            MovedWorkloads::matcher(at.view, NOW)(at.view.unbound_pods().next().unwrap())
        });
        assert_eq!(was_moved, expected, "{is_evicted} {age}");
    }
}

#[test]
fn only_a_change_that_can_alter_a_move_starts_a_search() {
    let beat = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": NOW, "lastTransitionTime": NOW});
    let noted = on_demand_claim("a", annotated(keys::UNCONSOLIDATABLE, "why"));
    for (object, expected) in [
        (on_demand("a", json!({"status": {"conditions": [beat]}})), false),
        (noted, false),
        (policy(json!({"status": {"resources": {"cpu": "4"}}})), false),
        (policy(annotated(keys::MIN_SAVING, "5%")), true),
        (on_demand("a", json!({"spec": {"unschedulable": true}})), true),
        (pod("a", "a", deleted(0)), true),
        (pod("new", "", json!({})), true),
    ] {
        let (fixture, (sender, seen)) = (fleet([]), std::sync::mpsc::channel());
        let _subscription = fixture
            .cluster
            .subscribe(move |_, change| sender.send(super::matters(change)).unwrap());
        fixture.put(object.clone());
        assert_eq!(seen.try_iter().any(|matters| matters), expected, "{object}");
    }
}
