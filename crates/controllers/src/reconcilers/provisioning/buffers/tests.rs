use std::sync::Arc;

use lifecycle_api::{CapacityBuffer, Catalogue, DisruptionReason, Stage, keys};
use serde_json::{Value, json};

use super::{
    decide::{Changes, buffer_demands, changes},
    templates::{Known, Template},
};
use crate::{
    hash::HashMap,
    rules::{blockers, buffers::room_of, launch_backoff::LaunchBackoff},
    simulation::{
        fleet::{FleetSimulation, Limits},
        room::RoomSimulation,
    },
    supply::Supply,
    testing::*,
};

const PATH: &str = "default/spare";

fn buffer(replicas: u32) -> Value {
    let meta = json!({"name": "spare", "namespace": "default", "uid": "12345678-9"});
    json!({"kind": "CapacityBuffer", "metadata": meta, "spec": {"replicas": replicas}})
}

/// A pod of one CPU.
fn found() -> Template {
    let pod = serde_json::from_value(pod("template", "", json!({}))).unwrap();
    Template::Found { pod: Arc::new(pod), generation: 1, scale: None }
}

/// A node of two CPUs that has `room` stored and runs `pods` pods of one CPU.
fn machine(name: &str, room: usize, pods: usize) -> Vec<Value> {
    let stored =
        if room > 0 { annotated(keys::BUFFER_ROOM, json!({PATH: room})) } else { json!({}) };
    let pods = (0..pods).map(|it| pod(&format!("{name}-{it}"), name, json!({})));
    pods.chain([node(name, json!({})), claim_at(Stage::Initialized, name, stored)]).collect()
}

/// `machine` with `patch` merged into its claim.
fn patched(mut machine: Vec<Value>, patch: Value) -> Vec<Value> {
    let claim = machine.pop().unwrap();
    machine.push(with(claim, patch));
    machine
}

fn small() -> Catalogue {
    catalogue().filter(|it| it.name == "small")
}

fn supply(fixture: &Fixture) -> Supply {
    supply_of(fixture, small())
}

fn supply_of(fixture: &Fixture, types: Catalogue) -> Supply {
    Supply {
        catalogues: [(fixture.pool("default").key(), types)].into_iter().collect(),
        ..Supply::default()
    }
}

fn decide(fixture: &Fixture, template: Template, backoff: LaunchBackoff) -> Changes {
    decide_with(fixture, template, backoff, small())
}

fn decide_with(
    fixture: &Fixture,
    template: Template,
    backoff: LaunchBackoff,
    types: Catalogue,
) -> Changes {
    let known: Known = [(("12345678-9".into(), 0), template)].into_iter().collect();
    let (backoffs, supply) = (
        [(fixture.pool("default").key(), backoff)].into_iter().collect(),
        supply_of(fixture, types),
    );
    fixture.snapshot(|at| {
        let buffer_demands = buffer_demands(at, &known, &backoffs);
        let plan =
            RoomSimulation::new(at, &supply, &HashMap::default(), buffer_demands).solve(true);
        changes(at, &known, &plan, &backoffs, &mut fastrand::Rng::with_seed(1))
    })
}

/// The changed rooms, the rooms of the new claims, and the reason of the condition Provisioning.
fn summary(changes: &Changes) -> String {
    let mut parts = Vec::new();
    for (claim, meta) in &changes.records.claims {
        let mut wanted = lifecycle_api::Claim::clone(claim);
        wanted.meta = meta.clone();
        parts.push(format!("{}={}", meta.name, room_of(&wanted).values().sum::<usize>()));
    }
    parts.extend(changes.create.iter().map(|it| format!("new={}", room_of(&it.claim)[PATH])));
    let conditions = changes.statuses.iter().map(|(_, it)| &it.conditions);
    parts.extend(conditions.filter_map(|it| it.get(CapacityBuffer::PROVISIONED)?.reason.clone()));
    parts.join(" ")
}

#[test]
fn room_is_what_real_pods_leave_and_the_rest_is_bought_within_the_limits() {
    let pending = vec![pod("pending", "", json!({}))];
    let limited = vec![pool("default", json!({"spec": {"limits": {"cpu": 4}}}))];
    let foreign = vec![new_node("foreign", json!({}))];
    let drifted = annotated(keys::DISRUPTION, json!({"reason": "Drifted", "since": NOW}));
    let quota = |namespace: &str, used: u8| {
        let metadata = json!({"name": "quota", "namespace": namespace});
        let (spec, status) =
            (json!({"hard": {"requests.cpu": 3}}), json!({"used": {"requests.cpu": used}}));
        vec![json!({"kind": "ResourceQuota", "metadata": metadata, "spec": spec, "status": status})]
    };
    for (replicas, objects, expected) in [
        (4, vec![], "new=2 new=2 RequiresNewCapacity"),
        (4, vec![quota("default", 1)], "new=2 RequiresNewCapacity"),
        (4, vec![quota("default", 3), machine("a", 2, 0)], "a=0 RequiresNewCapacity"),
        (4, vec![quota("other", 3)], "new=2 new=2 RequiresNewCapacity"),
        (1, vec![machine("a", 0, 1)], "a=1 FitsExistingCapacity"),
        (2, vec![machine("a", 0, 0), machine("b", 2, 0)], "FitsExistingCapacity"),
        (2, vec![machine("a", 2, 1)], "a=1 new=1 RequiresNewCapacity"),
        (2, vec![machine("a", 2, 0), pending], "a=1 new=1 RequiresNewCapacity"),
        (9, vec![machine("a", 2, 0), limited], "new=2 RequiresNewCapacity"),
        (1, vec![foreign], "new=1 RequiresNewCapacity"),
        (2, vec![patched(machine("a", 2, 0), drifted)], "new=2 RequiresNewCapacity"),
        (0, vec![machine("a", 2, 0)], "a=0 BufferEmpty"),
        (10_001, vec![], "NotReadyForProvisioning"),
        // Packing frees an empty node, or any holder, but pins no further node for one in use.
        (1, vec![machine("a", 1, 0), machine("b", 0, 1)], "a=0 b=1 FitsExistingCapacity"),
        (2, vec![machine("a", 1, 0), machine("b", 1, 0)], "a=0 b=2 FitsExistingCapacity"),
        (1, vec![machine("a", 0, 1), machine("b", 1, 1)], "FitsExistingCapacity"),
    ] {
        let base = vec![pool("default", json!({})), buffer(replicas)];
        let fixture = Fixture::new(base.into_iter().chain(objects.concat()));
        assert_eq!(summary(&decide(&fixture, found(), LaunchBackoff::default())), expected);
    }
}

/// The room that `changes` stores, as a fixture's next state.
fn apply(fixture: &Fixture, changes: &Changes) {
    for (claim, meta) in &changes.records.claims {
        let mut wanted = lifecycle_api::Claim::clone(claim);
        wanted.meta = meta.clone();
        fixture.put_claim(wanted);
    }
}

#[test]
fn a_round_makes_only_so_many_pods_beyond_the_room_that_exists() {
    let limited = pool("default", json!({"spec": {"limits": {"cpu": 4}}}));
    for (pool, expected) in [(limited, 4), (pool("default", json!({})), 10_000)] {
        let (fixture, mut known) = (Fixture::new([pool]), Known::default());
        for at in 0..40 {
            let name = format!("b{at}");
            fixture.put(with(buffer(10_000), json!({"metadata": {"name": name, "uid": name}})));
            known.insert((name, 0), found());
        }
        let plan = fixture.snapshot(|at| {
            let demands = buffer_demands(at, &known, &HashMap::default());
            RoomSimulation::new(at, &supply(&fixture), &HashMap::default(), demands).solve(true)
        });
        let bought: usize = plan.new_nodes.iter().flat_map(|it| it.1.values()).sum();
        assert_eq!((bought, plan.has_more), (expected, true));
    }
}

#[test]
fn room_gives_way_to_pods_that_a_limit_keeps_waiting() {
    let asking = |cpu: &str| {
        let container = json!({"name": "main", "resources": {"requests": {"cpu": cpu}}});
        pod("pending", "", json!({"spec": {"containers": [container]}}))
    };
    let waits = "RequiresNewCapacity";
    for (limit, after, cpu, expected) in [
        (18, "1m", "9", "a=0 RequiresNewCapacity"),
        (16, "1m", "9", "a=0 b=0 RequiresNewCapacity"),
        // Nothing would remove the node, no node would do, or the pod needs none of the limit.
        (16, "Never", "9", "FitsExistingCapacity"),
        (16, "1m", "99", "FitsExistingCapacity"),
        (20, "1m", "9", "FitsExistingCapacity"),
    ] {
        let policy = json!({"consolidateAfter": after, "consolidationPolicy": "WhenEmpty"});
        let spec = json!({"spec": {"limits": {"cpu": limit}, "disruption": policy}});
        let base = vec![pool("default", spec), buffer(4), asking(cpu)];
        let fixture = Fixture::new([base, machine("a", 2, 0), machine("b", 2, 0)].concat());
        let changes = decide_with(&fixture, found(), Default::default(), catalogue());
        assert_eq!(summary(&changes), expected, "{limit} {after} {cpu}");
        // The room neither comes back nor is bought again while the pod waits.
        apply(&fixture, &changes);
        let changes = decide_with(&fixture, found(), Default::default(), catalogue());
        assert_eq!(summary(&changes), if expected.ends_with(waits) { waits } else { expected });
    }
}

#[test]
fn the_room_of_a_shrunk_buffer_moves_to_a_cheaper_node_once() {
    let size = json!({"cpu": "16", "memory": "64Gi"});
    let labels =
        json!({"node.kubernetes.io/instance-type": "large", keys::CAPACITY_TYPE: "on-demand"});
    let large =
        json!({"metadata": {"labels": labels}, "status": {"capacity": size, "allocatable": size}});
    let repacks = json!({"spec": {"disruption": {"consolidateAfter": "0s"}}});
    let on_demand =
        catalogue().map_types(|it| it.offerings.retain(|it| it.capacity_type != "spot"));
    for (pods, moves) in [(0, true), (1, true), (14, false)] {
        let mut objects = patched(machine("a", 2, pods), large.clone());
        objects.extend([node("a", large.clone()), pool("default", repacks.clone()), buffer(2)]);
        let fixture = Fixture::new(objects);
        let round = || {
            let changes = decide_with(&fixture, found(), Default::default(), on_demand.clone());
            apply(&fixture, &changes);
            summary(&changes).replace("FitsExistingCapacity", "ok")
        };
        assert_eq!(round(), if moves { "a=2 new=2 ok" } else { "ok" });
        // The new node has failed, or has not come yet.
        assert_eq!(round(), "ok");
        if moves {
            let stored = annotated(keys::BUFFER_ROOM, json!({PATH: 2}));
            fixture.put(claim_at(Stage::Launched, "b", stored));
            assert_eq!(round(), "ok");
            machine("b", 2, 0).into_iter().for_each(|it| fixture.put(it));
            assert_eq!([round(), round()], ["a=0 ok", "ok"]);
        }
    }
}

#[test]
fn only_evidence_that_the_template_is_gone_gives_up_the_room() {
    let fixture =
        Fixture::new([vec![pool("default", json!({})), buffer(2)], machine("a", 2, 0)].concat());
    for (template, expected) in [
        (Template::Unknown("timed out".into()), "NotReadyForProvisioning"),
        (Template::Unusable("PodTemplateNotFound", String::new()), "a=0 NotReadyForProvisioning"),
    ] {
        assert_eq!(summary(&decide(&fixture, template, LaunchBackoff::default())), expected);
    }
}

#[test]
fn new_nodes_that_keep_losing_their_room_make_the_buffer_wait_but_not_the_pool() {
    let pending = annotated(keys::PLANNED_PODS, "room-12345678");
    let tainted = node("a", json!({"spec": {"taints": [{"key": "x", "effect": "NoSchedule"}]}}));
    let (open, full) = (json!({}), json!({"spec": {"limits": {"cpu": "1"}}}));
    for (spec, pods, more, losses_before_a_wait) in
        [(&open, 2, vec![], 5), (&open, 0, vec![tainted.clone()], 2), (&full, 0, vec![tainted], 2)]
    {
        let base = vec![pool("default", spec.clone()), buffer(2)];
        let lost = patched(machine("a", 2, pods), pending.clone());
        let (fixture, mut backoff) =
            (Fixture::new([base, lost, more].concat()), Default::default());
        for _ in 0..losses_before_a_wait {
            let mut changes = decide(&fixture, found(), backoff);
            assert!(summary(&changes).starts_with("a=0 ") && changes.create.is_empty());
            backoff = changes.records.backoffs.pop_first().unwrap().1;
        }
        assert_eq!((backoff.held_pods(NOW), backoff.holds_pool(NOW)), (1, false));
        let changes = decide(&fixture, found(), backoff);
        assert!(changes.create.is_empty() && changes.records.backoffs.is_empty());
    }
}

#[test]
fn consolidation_neither_removes_nor_fills_a_node_that_keeps_room() {
    let repacks = json!({"spec": {"disruption": {"consolidateAfter": "0s"}}});
    for (room, candidates) in [(0, 2), (1, 1)] {
        let objects =
            [vec![pool("default", repacks.clone())], machine("a", room, 1), machine("b", 0, 1)];
        let fixture = Fixture::new(objects.concat());
        let limits = Limits { budget: &|_| 9, is_changing: &|_| false, removes_empty: false };
        let supply = supply(&fixture);
        let found = fixture.snapshot(|at| FleetSimulation::new(at, &supply, &limits));
        assert_eq!(found.fleet.candidates.len(), candidates);
        assert_eq!((found.fleet.problem.nodes[0].takes_pods, found.spare.len()), (room == 0, room));
        let (claim, node) = (fixture.claim("a"), fixture.node("a"));
        let is_held = |reason| {
            blockers::protection(&fixture.cluster.view(), &claim, &node, [], reason, NOW).is_some()
        };
        assert_eq!(
            [DisruptionReason::Empty, DisruptionReason::Drifted].map(is_held),
            [room > 0, false]
        );
    }
}
