//! Which claims a pass chooses, and which pods get a spare node.

use lifecycle_api::DisruptionReason::{self, *};

use super::{
    super::{candidates, methods},
    *,
};
use crate::{
    hash::HashMap,
    rules::pause::{Failure, Pause},
    simulation::Demand,
};

fn budget(nodes: &str) -> Value {
    pool("default", json!({"spec": {"disruption": {"budgets": [{"nodes": nodes}]}}}))
}

/// The names of the chosen claims, and the events. Claims whose names begin with `ok` are not due.
pub(super) fn choose(
    fixture: &Fixture,
    reason: DisruptionReason,
    is_backing_off: bool,
) -> (String, String) {
    if is_backing_off {
        let pause = Pause::after(None, Failure::ReplacementFailed, "", (0, None), fixture.now);
        fixture.put(state(recorded(keys::REPLACEMENT_BACKOFF, json!(pause))));
    }
    fixture.snapshot(|at| {
        let due = at.view.claims().filter(|it| !it.meta.name.starts_with("ok"));
        let due = due.map(|it| (it.key(), vec![(reason, ago(60))])).collect();
        let found = candidates::find(at, &due);
        let groups = found.wanted.iter().map(|it| (it.node.meta.name.clone(), None)).collect();
        let seen = methods::Observed { groups, ..Default::default() };
        let chosen = methods::choose(at, &found.wanted, &seen);
        let claims = chosen.wanted.iter().flat_map(|it| &it.claims);
        let events = found.events.iter().chain(&chosen.events).map(|it| &*it.message);
        (claims.map(|it| &*it.meta.name).collect::<Vec<_>>().join(" "), events.collect())
    })
}

/// The words of each name say what the machine is like.
fn fleet(nodes: &str, names: &str) -> Fixture {
    let fixture = Fixture::new([budget(nodes)]);
    for name in names.split(' ') {
        let (mut claim, mut node) = (none(), none());
        for word in name.split('-') {
            let refusing =
                || pod_budget(name, name, json!({"desiredHealthy": 1, "currentHealthy": 1}));
            match word {
                "unready" => node = not_ready(60),
                "protected" => node = annotated(keys::DO_NOT_DISRUPT, true),
                "deleting" => claim = deleted(1),
                "asking" => claim = chosen(30, json!(null)),
                "replaced" => claim = chosen(30, json!({"nodeClaims": ["ok-new"]})),
                "new" => claim = created(10),
                "nominated" => claim = annotated(keys::NOMINATED_UNTIL, "2030-01-01T00:00:00Z"),
                "blocked" | "waited" => {
                    let at = ago(if word == "blocked" { 9 } else { 10 });
                    let it = Pause::after(None, Failure::ReplacementBlocked, "", (0, None), at);
                    claim = annotated(keys::REPLACEMENT_BACKOFF, json!(it));
                }
                "busy" => fixture.put(pod(name, name, none())),
                "held" => {
                    [pod(name, name, none()), refusing()].into_iter().for_each(|it| fixture.put(it))
                }
                "crashing" => [pod(name, name, not_ready(1)), refusing()]
                    .into_iter()
                    .for_each(|it| fixture.put(it)),
                _ => {}
            }
        }
        machine(name, claim, node).into_iter().for_each(|it| fixture.put(it));
    }
    fixture
}

#[test]
fn a_drain_that_is_held_keeps_its_empty_replacement_only_for_a_while() {
    for (seconds, expected) in [(1799, ""), (1800, "b")] {
        let fixture = fleet("9", "b");
        let old = with(chosen(seconds, json!({"nodeClaims": ["b"]})), deleted(seconds));
        machine("a", old, none()).into_iter().for_each(|it| fixture.put(it));
        assert_eq!(choose(&fixture, Empty, false).0, expected);
    }
}

#[test]
fn a_pass_chooses_what_the_budget_allows_and_nothing_protects() {
    for (nodes, names, reason, expected) in [
        ("1", "a b", Drifted, "a"),
        ("1", "a-busy b", Drifted, "b"),
        ("9", "a-busy b", Empty, "b"),
        ("1", "a-protected b-nominated c-blocked d-held e-busy", Drifted, "e-busy"),
        ("1", "a-waited", Drifted, "a-waited"),
        ("1", "a-blocked", Empty, "a-blocked"),
        ("1", "a-crashing", Drifted, "a-crashing"),
        ("1", "a b-deleting", Drifted, ""),
        // Leaving nodes stay in the base.
        ("100%", "a-asking b-deleting c d", Drifted, "c d"),
        // A replacement is not in the base, whether or not the answer names it.
        ("50%", "a-replaced b ok-new", Drifted, ""),
        ("50%", "a-asking b ok-new", Drifted, ""),
        ("50%", "a-asking b ok-nominated", Drifted, ""),
        ("50%", "a-replaced b-replaced c d ok-new ok-new-2", Drifted, ""),
        ("50%", "a-asking b ok", Drifted, "b"),
        // A node that is not Ready uses the place that it has.
        ("10%", "a b c-unready", Drifted, "c-unready"),
        ("10%", "a-busy b-busy c-unready", Empty, "c-unready"),
        ("10%", "a b c-unready-busy", Empty, "a"),
        ("10%", "a-unready b-unready c", Drifted, "a-unready"),
        ("10%", "a b ok-unready", Drifted, ""),
        ("10%", "a-deleting b c-unready", Drifted, ""),
        ("0", "a-unready", Drifted, ""),
    ] {
        assert_eq!(choose(&fleet(nodes, names), reason, false).0, expected, "{nodes} of {names}");
    }
}

#[test]
fn a_pool_that_backs_off_still_loses_its_empty_nodes() {
    let chosen = [Drifted, Expired, Empty].map(|it| choose(&fleet("1", "a"), it, true).0);
    assert_eq!(chosen, ["", "", "a"]);
}

#[test]
fn pods_are_read_only_while_the_budget_has_room() {
    for (names, is_read) in
        [("a-held b-busy", true), ("a-busy b-held", false), ("a-held b-deleting", false)]
    {
        let (_, events) = choose(&fleet("1", names), Drifted, false);
        assert_eq!(events.contains("PodDisruptionBudget"), is_read, "{names}: {events}");
    }
}

#[test]
fn no_more_nodes_than_the_budget_allows_ever_leave_at_once() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (size, percent) = (random.usize(1..12), random.usize(0..=100));
        let kinds = ["ready", "ready", "unready", "deleting", "asking"];
        let names = (0..size).map(|index| format!("{index}-{}", random.choice(kinds).unwrap()));
        let names = names.collect::<Vec<_>>().join(" ");
        let (chosen, _) = choose(&fleet(&format!("{percent}%"), &names), Drifted, false);

        let count = |text: &str, kind| text.matches(&format!("-{kind}")).count();
        let leaving = count(&names, "deleting") + count(&names, "asking");
        let room = (size * percent).div_ceil(100).saturating_sub(leaving);
        let (ready, unready) = (count(&chosen, "ready"), count(&chosen, "unready"));
        let case = format!("seed {seed}: {percent}% of {names} chose {chosen}");
        assert!(ready <= room.saturating_sub(count(&names, "unready")), "{case}");
        assert_eq!(ready + unready, room.min(size - leaving), "{case}");
    }
}

#[test]
fn no_spare_node_is_planned_for_a_pod_that_can_never_be_evicted() {
    let status =
        |expected| json!({"desiredHealthy": 1, "currentHealthy": 1, "expectedPods": expected});
    let budget = |name, expected| pod_budget(name, "web", status(expected));
    let elsewhere = json!({"metadata": {"namespace": "other"}});
    let protected = || annotated(keys::DO_NOT_DISRUPT, true);
    let tolerant = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
    for (claim, on_pod, budgets, expected) in [
        (none(), none(), vec![], 1),
        (none(), none(), vec![budget("a", 1)], 0),
        (none(), none(), vec![budget("a", 2)], 1),
        (none(), none(), vec![budget("a", 2), budget("b", 2)], 0),
        (none(), none(), vec![with(budget("a", 1), elsewhere)], 1),
        (none(), not_ready(1), vec![budget("a", 1)], 1),
        (none(), json!({"status": {"phase": "Pending"}}), vec![budget("a", 1), budget("b", 1)], 1),
        (none(), protected(), vec![], 0),
        (none(), with(protected(), tolerant), vec![], 0),
        (json!({"spec": {"terminationGracePeriod": "1h"}}), protected(), vec![], 1),
        (annotated(keys::TERMINATION_DEADLINE, NOW), none(), vec![budget("a", 1)], 1),
    ] {
        let case = format!("{claim} {on_pod} {budgets:?}");
        let objects = machine("a", with(deleted(1), claim), none()).into_iter().chain(budgets);
        let fixture = Fixture::new(objects.chain([pod("web", "a", on_pod)]));
        let demand = fixture.snapshot(|at| Demand::gather(at, &HashMap::default()));
        assert_eq!(demand.pods.len(), expected, "{case}");
    }
}
