use std::{sync::Arc, time::Duration};

use lifecycle_api::{Claim, Stage, keys};
use lifecycle_core::names;
use serde_json::{Value, json};

use super::{
    round::{self, Action},
    state::{Pods, Progress, RoundState},
    writes::{Records, Writes},
};
use crate::{
    rules::{launch_backoff::LaunchBackoff, planned_pods},
    supply::Supply,
    testing::*,
};

/// Plays the controller's loop on a fixture, and describes each write.
struct Rounds {
    fixture: Fixture,
    seen: RoundState,
    supply: Supply,
    created: Vec<Claim>,
}

impl Rounds {
    /// The pool `default` may launch the fixtures' catalogue.
    fn new(objects: impl IntoIterator<Item = Value>) -> Self {
        let fixture = Fixture::new([pool("default", json!({}))].into_iter().chain(objects));
        let (key, mut seen) = (fixture.pool("default").key(), RoundState::default());
        let mut supply = Supply::default();
        supply.catalogues.insert(key.clone(), catalogue());
        seen.backoffs.insert(key, LaunchBackoff::default());
        Self { fixture, seen, supply, created: Vec::new() }
    }

    fn backoff(&self) -> &LaunchBackoff {
        self.seen.backoffs.values().next().unwrap()
    }

    fn run(&mut self) -> String {
        (self.seen.recorded, self.seen.progress) = Default::default();
        self.finish()
    }

    fn finish(&mut self) -> String {
        let mut lines = Vec::new();
        loop {
            let key = self.fixture.pool("default").key();
            self.supply.excluded.remove(&key);
            if self.backoff().holds_pool(self.fixture.now) {
                self.supply.excluded.insert(key, "backing off".into());
            }
            self.seen.name_seed += 1;
            let decision = self.fixture.snapshot(|at| round::decide(at, &self.supply, &self.seen));
            let warnings = decision.events.iter().filter(|it| it.reason != "Nominated");
            lines.extend(warnings.map(|it| format!("event {}", it.reason)));
            match decision.action {
                Some(Action::Record(records)) => self.record(records, &mut lines),
                Some(Action::ListPools) => self.seen.progress = Progress::ListedPools,
                Some(Action::ListClaims) => self.seen.has_all_claims = true,
                Some(Action::Resize(writes)) => {
                    self.seen.progress = Progress::Resized;
                    self.send(writes, &mut lines);
                }
                Some(Action::AnswerMoves(writes)) => {
                    self.seen.progress = Progress::AnsweredMoves;
                    self.send(writes, &mut lines);
                }
                Some(Action::Solve(pods, it)) => self.seen.solution = Some((pods, it.solve())),
                Some(Action::Place(pods, placement)) => {
                    self.seen.remember(&placement, self.fixture.now);
                    self.send(placement.writes, &mut lines);
                    if pods == Pods::Others {
                        break;
                    }
                }
                None => break,
            }
        }
        lines.dedup();
        lines.join(", ")
    }

    fn record(&mut self, records: Records, lines: &mut Vec<String>) {
        self.seen.note_recorded(&records);
        self.seen.ended.clear();
        for (stored, meta) in records.claims {
            let mut claim = Claim::clone(&stored);
            claim.meta = meta;
            lines.extend(
                (!planned_pods::outcome_pending(&claim))
                    .then(|| format!("close {}", claim.meta.name)),
            );
            self.fixture.put_claim(claim);
        }
        for (key, new) in records.backoffs {
            let old = self.seen.backoffs.insert(key, new.clone()).unwrap();
            if new.failures != old.failures {
                lines.push(if new.failures == 0 { "reset".into() } else { new.reason });
            }
        }
    }

    fn send(&mut self, writes: Writes, lines: &mut Vec<String>) {
        for mut claim in writes.create.into_iter().map(|it| it.claim) {
            lines.push(format!(
                "create [{}]",
                claim.meta.annotations.get(keys::PLANNED_PODS).unwrap()
            ));
            claim.meta.uid.clone_from(&claim.meta.name);
            self.created.push(claim.clone());
            self.fixture.put_claim(claim);
        }
        lines.extend(writes.nominate.iter().map(|it| format!("nominate {}", it.meta.name)));
        lines.extend(writes.delete.iter().map(|it| format!("delete {}", it.meta.name)));
        for (claim, answer) in writes.answer {
            let how = answer.replacement.blocked.clone();
            let how = how.unwrap_or_else(|| answer.replacement.claims().count().to_string());
            lines.push(format!("answer {}: {how}", claim.meta.name));
        }
    }

    fn wait(&mut self, seconds: u64) {
        self.fixture.now += Duration::from_secs(seconds);
    }
}

fn none() -> Value {
    json!({})
}

fn sized(name: &str, node: &str, cpu: &str) -> Value {
    let container = json!({"name": "main", "resources": {"requests": {"cpu": cpu}}});
    pod(name, node, json!({"spec": {"containers": [container]}}))
}

/// The claim `a`, made for these pods, which reached `stage` so many seconds ago.
fn open(stage: Stage, seconds: u64, pods: &str) -> Value {
    let mut claim = claim_at(stage, "a", annotated(keys::PLANNED_PODS, pods));
    for condition in claim["status"]["conditions"].as_array_mut().unwrap() {
        condition["lastTransitionTime"] = json!(ago(seconds));
    }
    claim
}

fn tainted(key: &str) -> Value {
    node("a", json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}))
}

fn replicas(count: usize) -> Value {
    pool("default", json!({"spec": {"replicas": count}}))
}

#[test]
fn a_round_gives_each_pod_one_place() {
    let web = || pod("web", "", none());
    let ready = || [claim_at(Stage::Initialized, "a", none()), node("a", none())];
    let drifted = || {
        let request = annotated(keys::DISRUPTION, json!({"reason": "Drifted", "since": NOW}));
        [claim_at(Stage::Initialized, "a", request), node("a", none()), pod("web", "a", none())]
    };
    let unlisted = || {
        let of_type = json!({"key": names::INSTANCE_TYPE, "operator": "In", "values": ["gone"]});
        let requests = json!({"requests": {"cpu": "1", "pods": "1"}});
        let spec = json!({"spec": {"requirements": [of_type], "resources": requests}});
        claim("a", with(spec, annotated(keys::PLANNED_PODS, "uid-web")))
    };
    let limited = || pool("default", json!({"spec": {"limits": {"cpu": "2"}}}));
    let blocked = "answer a: pod default/web fits nowhere: pool default: limit reached for cpu";
    for (objects, expected) in [
        (vec![], ""),
        (vec![web()], "create [uid-web]"),
        (vec![sized("huge", "", "100")], "event FailedScheduling"),
        ([&ready()[..], &[web()]].concat(), "nominate a"),
        (vec![open(Stage::Launched, 0, "uid-web"), web()], ""),
        // The cache does not show its Node yet.
        (vec![open(Stage::Registered, 0, "uid-web"), web()], ""),
        (vec![unlisted(), web()], ""),
        ([&ready()[..], &[limited(), sized("big", "", "3")]].concat(), "event FailedScheduling"),
        (drifted().into(), "create [uid-web], answer a: 1"),
        ([&drifted()[..], &[limited()]].concat(), blocked),
        (vec![replicas(1)], "create []"),
        (vec![replicas(1), web()], "create []"),
        ([&ready()[..], &[replicas(0)]].concat(), "delete a"),
    ] {
        let mut rounds = Rounds::new(objects.clone());
        assert_eq!(rounds.run(), expected, "{objects:#?}");
        let count = rounds.created.len();
        rounds.run();
        assert_eq!(rounds.created.len(), count, "a second round bought again: {expected}");
    }
}

#[test]
fn a_pod_whose_room_other_pods_take_backs_off_only_after_several_tries() {
    let mut rounds = Rounds::new([sized("web", "", "1900m")]);
    let mut bought = 0;
    for _ in 0..10 {
        rounds.run();
        for name in std::mem::take(&mut rounds.created).into_iter().map(|it| it.meta.name) {
            bought += 1;
            let planned = annotated(keys::PLANNED_PODS, "uid-web");
            rounds.fixture.put(claim_at(Stage::Initialized, &name, planned));
            rounds.fixture.put(node(&name, none()));
            rounds.fixture.put(sized(&format!("other-{bought}"), &name, "1"));
        }
    }
    assert_eq!((bought, rounds.backoff().held_pods(rounds.fixture.now)), (5, 1));
}

#[test]
fn a_claim_succeeds_only_when_its_pods_can_run_on_it() {
    use Stage::*;
    let (web, plain) = (|| sized("web", "", "1900m"), || node("a", none()));
    let small = || node("a", json!({"status": {"allocatable": {"cpu": "1800m"}}}));
    let given_up = |why| with(open(Launched, 0, "uid-web"), annotated(keys::FAILURE, why));
    let sold_out = with(given_up("insufficient_capacity"), annotated(keys::UNAVAILABLE, "[]"));
    let other_type = json!({"status": {"allocatable": {"cpu": "1"}}});
    let stuck = "event FailedScheduling";
    let unstarted = |seconds, ready| {
        let host = node("a", json!({"status": {"conditions": [condition("Ready", ready, 1)]}}));
        let status = json!({"phase": "Pending", "startTime": ago(seconds)});
        vec![open(Initialized, 600, "uid-web"), host, pod("web", "a", json!({"status": status}))]
    };
    let lost = |phase| {
        let left = pod("web", "a", json!({"status": {"phase": phase}}));
        vec![with(open(Initialized, 0, "uid-web"), deleted(0)), left]
    };
    let cases = [
        (vec![open(Initialized, 0, "uid-web"), plain(), sized("web", "a", "1")], "close a".into()),
        (vec![open(Initialized, 0, "uid-web"), plain(), web()], "nominate a".into()),
        // The pod has gone elsewhere.
        (vec![open(Initialized, 0, "uid-web"), plain()], String::new()),
        (vec![open(Initialized, 60, "uid-web"), plain()], "close a".into()),
        (vec![with(open(Launched, 0, "uid-web"), deleted(0))], "close a".into()),
        // The machine is not what was planned.
        (
            vec![open(Initialized, 0, "uid-web"), small(), web()],
            format!("event PodsDoNotFit, close a, PodsDoNotFit, {stuck}"),
        ),
        (
            vec![with(open(Launched, 0, "uid-web"), other_type), web()],
            format!("event PodsDoNotFit, close a, PodsDoNotFit, {stuck}"),
        ),
        (
            vec![open(Initialized, 0, "uid-web,uid-db"), small(), web(), sized("db", "a", "100m")],
            "create [uid-web]".into(),
        ),
        // Its pod is bound and does not start.
        (unstarted(60, "True"), "close a".into()),
        (unstarted(59, "Unknown"), String::new()),
        (unstarted(60, "Unknown"), "event NodeNotReady, close a, NodeNotReady".into()),
        // Its Node has a taint.
        (
            vec![
                open(Registered, 600, "uid-web"),
                tainted("node.kubernetes.io/network-unavailable"),
                web(),
            ],
            String::new(),
        ),
        (
            vec![open(Initialized, 59, "uid-web"), tainted("agent"), web()],
            "event UndeclaredTaint, nominate a".into(),
        ),
        (
            vec![open(Initialized, 60, "uid-web"), tainted("agent"), web()],
            format!("event UndeclaredTaint, close a, UndeclaredTaint, {stuck}"),
        ),
        (
            vec![open(Initialized, 60, "uid-gone"), tainted("agent")],
            "event UndeclaredTaint, close a, UndeclaredTaint".into(),
        ),
        // It ends early.
        (
            vec![with(open(Launched, 0, "uid-web"), deleted(0)), web()],
            format!("close a, ClaimDeleted, {stuck}"),
        ),
        // Its Node is gone, and Kubernetes has not removed its pod yet.
        (lost("Pending"), "close a, ClaimDeleted".into()),
        (lost("Running"), "close a".into()),
        (vec![given_up("registration_timeout")], "close a, RegistrationFailed".into()),
        (vec![with(sold_out, deleted(0)), web()], "close a, create [uid-web]".into()),
        // A static pool's claim has no pods.
        (vec![replicas(1), open(Initialized, 59, ""), plain()], String::new()),
        (vec![replicas(1), open(Initialized, 60, ""), plain()], "close a".into()),
        (
            vec![replicas(1), with(open(Initialized, 0, ""), deleted(0))],
            "close a, ClaimDeleted".into(),
        ),
    ];
    for (row, (objects, expected)) in cases.into_iter().enumerate() {
        let expected: String = expected;
        assert_eq!(Rounds::new(objects).run(), expected, "row {row}");
    }
}

#[test]
fn a_claim_that_ends_during_a_round_is_judged_before_its_pods_are_placed() {
    for ending in [deleted(0), annotated(keys::FAILURE, "registration_timeout")] {
        let claim = with(open(Stage::Launched, 0, "uid-web"), ending);
        let mut rounds = Rounds::new([claim, pod("web", "", none())]);
        rounds.seen.recorded = Some(Default::default());
        let written = rounds.finish();
        assert_eq!((rounds.created.len(), rounds.backoff().failures), (0, 1), "{written}");
    }
}

#[test]
fn only_a_served_pod_ends_the_back_off() {
    let mut rounds = Rounds::new([with(open(Stage::Launched, 0, "uid-web"), deleted(0))]);
    rounds.fixture.put(pod("web", "", none()));
    rounds.run();
    rounds.fixture.put(claim_at(Stage::Initialized, "b", annotated(keys::PLANNED_PODS, "uid-web")));
    rounds.fixture.put(node("b", none()));
    assert_eq!((rounds.run(), rounds.backoff().failures), ("nominate b".into(), 1));
    rounds.fixture.put(pod("web", "b", none()));
    assert_eq!(rounds.run(), "close b, reset");
    assert!(rounds.backoff().is_empty());
}

#[test]
fn a_pod_that_the_scheduler_keeps_refusing_gets_one_new_node() {
    let full = [claim_at(Stage::Initialized, "full", none()), node("full", none())];
    let mut rounds = Rounds::new(full.into_iter().chain([pod("web", "", none())]));
    assert_eq!(rounds.run(), "nominate full");
    rounds.wait(59);
    assert_eq!(rounds.run(), "nominate full");
    rounds.wait(2);
    assert_eq!((rounds.run(), rounds.run()), ("create [uid-web]".into(), String::new()));

    let name = rounds.created[0].meta.name.clone();
    let planned = annotated(keys::PLANNED_PODS, "uid-web");
    rounds.fixture.put(claim_at(Stage::Initialized, &name, planned));
    rounds.fixture.put(node(&name, none()));
    assert_eq!(rounds.run(), format!("nominate {name}"));
    rounds.wait(61);
    let reported = format!("event PodsRefused, close {name}, PodsRefused, event FailedScheduling");
    assert_eq!(rounds.run(), reported);
    rounds.wait(3000);
    assert_eq!(rounds.run(), "event FailedScheduling");
}

#[test]
fn a_claim_after_one_that_timed_out_avoids_its_offering() {
    let offering = json!({"instanceType": "small", "zone": "zone-a", "capacityType": "spot"});
    let failed =
        with(annotated(keys::FAILURE, "launch_timeout"), annotated(keys::OFFERING, &offering));
    let mut rounds = Rounds::new([pod("web", "", none())]);
    rounds
        .seen
        .ended
        .push(Arc::new(serde_json::from_value(claim("a", with(failed, deleted(0)))).unwrap()));
    rounds.run();
    rounds.wait(5);
    assert_eq!(rounds.run(), "create [uid-web]");
    let avoided = rounds.created[0].meta.annotations.get(keys::AVOID_OFFERINGS).unwrap();
    assert_eq!(serde_json::from_str::<Value>(avoided).unwrap(), json!([offering]));
}

#[test]
fn a_static_pool_waits_while_all_its_offerings_are_set_aside() {
    let all: Vec<_> = catalogue().choices().map(|it| it.id()).collect();
    for (set_aside, expected) in [(all.len(), ""), (all.len() - 1, "create []")] {
        let mut rounds = Rounds::new([replicas(1)]);
        rounds.supply.set_aside = all[..set_aside].iter().cloned().collect();
        assert_eq!(rounds.run(), expected);
    }
}

/// Whatever ends the claims, and however many other pods are served meanwhile.
#[test]
fn machines_for_a_pod_that_is_never_served_slow_down_exponentially() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rounds = Rounds::new([sized("web", "", "1900m")]);
        let (mut bought, mut elapsed) = (0, 0);
        while elapsed < 600 {
            rounds.run();
            for name in std::mem::take(&mut rounds.created).into_iter().map(|it| it.meta.name) {
                bought += 1;
                let claim =
                    claim_at(Stage::Initialized, &name, annotated(keys::PLANNED_PODS, "uid-web"));
                let fault = [
                    json!({"status": {"allocatable": {"cpu": "1800m"}}}),
                    json!({"spec": {"taints": [{"key": "agent", "effect": "NoSchedule"}]}}),
                    json!({"spec": {"unschedulable": true}}),
                    deleted(0),
                ];
                let fault = random.choice(fault).unwrap();
                let is_deleted = fault == deleted(0);
                rounds.fixture.put(if is_deleted { with(claim, deleted(0)) } else { claim });
                rounds.fixture.put(node(&name, fault));
                if random.bool() {
                    let other = format!("other-{bought}");
                    rounds.fixture.put(claim_at(
                        Stage::Initialized,
                        &other,
                        annotated(keys::PLANNED_PODS, ""),
                    ));
                    rounds.fixture.put(node(&other, none()));
                    rounds.fixture.put(sized(&other, &other, "2"));
                }
            }
            let step = random.u64(1..5);
            rounds.wait(step);
            elapsed += step;
        }
        // One is free, and then 5 s doubles seven times within ten minutes.
        assert!((2..=8).contains(&bought), "seed {seed}: {bought}");
    }
}

#[test]
fn a_bound_pod_makes_its_claim_succeed_once_it_starts_or_has_waited_there() {
    let bound = pod("web", "a", json!({"status": {"phase": "Pending"}}));
    for (seconds, expected) in [(59, ""), (60, "close a")] {
        let objects =
            [open(Stage::Initialized, seconds, "uid-web"), node("a", none()), bound.clone()];
        assert_eq!(Rounds::new(objects).run(), expected);
    }
}

#[test]
fn machines_slow_down_for_a_workload_whose_pods_are_thrown_out() {
    for fault in [json!({"spec": {"unschedulable": true}}), deleted(0)] {
        let web =
            |index: usize| pod("web", "", json!({"metadata": {"uid": format!("web-{index}")}}));
        let (mut rounds, mut bought) = (Rounds::new([web(0)]), 0);
        for _ in 0..150 {
            rounds.run();
            for new in std::mem::take(&mut rounds.created) {
                let patch = json!({"metadata": {"annotations": new.meta.annotations}});
                let patch = if fault == deleted(0) { with(patch, deleted(0)) } else { patch };
                rounds.fixture.put(claim_at(Stage::Initialized, &new.meta.name, patch));
                rounds.fixture.put(node(&new.meta.name, fault.clone()));
                bought += 1;
                rounds.fixture.put(web(bought));
            }
            // Other pods' claims keep succeeding.
            rounds.seen.backoffs.values_mut().for_each(|it| it.note_success(rounds.fixture.now));
            rounds.wait(4);
        }
        assert!((2..=8).contains(&bought), "{fault}: {bought}");
    }
}

#[test]
fn an_avoided_offering_is_planned_if_no_other_will_do() {
    let mut rounds = Rounds::new([pod("web", "", none())]);
    rounds.supply.avoided = catalogue().choices().map(|it| it.id()).collect();
    assert_eq!(rounds.run(), "create [uid-web]");
}

#[test]
fn a_long_drain_gets_no_node_for_a_pod_whose_budget_has_long_allowed_nothing() {
    for (drain, refusal, claims) in [(1799, 3600, 1), (3600, 1799, 1), (1800, 1800, 0)] {
        let refusing = condition("DisruptionAllowed", "False", refusal);
        let budget = json!({
            "apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
            "metadata": {"name": "web", "namespace": "default"},
            "spec": {"selector": {"matchLabels": {"app": "web"}}, "minAvailable": 1},
            "status": {"expectedPods": 2, "desiredHealthy": 1, "currentHealthy": 1, "conditions": [refusing]},
        });
        let mut rounds = Rounds::new([
            claim_at(Stage::Initialized, "a", deleted(drain)),
            node("a", deleted(drain)),
            pod("web", "a", none()),
            budget,
        ]);
        rounds.run();
        assert_eq!(rounds.created.len(), claims, "{drain} {refusal}");
    }
}
