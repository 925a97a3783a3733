use std::{sync::Arc, time::Duration};

use lifecycle_api::{Pod, Stage, keys};
use serde_json::{Value, json};

use super::decide::{Expected, Memory, Placed, decide};
use crate::{
    simulation::{Demand, Simulation},
    supply::Supply,
    testing::*,
};

fn held(name: &str, taints: Value) -> Value {
    let patch = json!({"spec": {"unschedulable": true, "taints": taints}});
    node(name, with(annotated(keys::HELD, "true"), patch))
}

fn open_claim(stage: Stage, name: &str) -> Value {
    claim_at(stage, name, annotated(keys::PLANNED_PODS, ""))
}

/// What is done at each of `millis`, with `pods` planned for the Node `a`.
fn steps(objects: Vec<Value>, pods: &[Value], lacks_daemons: bool, millis: &[u64]) -> Vec<String> {
    let (mut fixture, mut memory) =
        (Fixture::new(objects.into_iter().chain(pods.iter().cloned())), Memory::default());
    let pods = pods.iter().map(|it| Arc::new(serde_json::from_value::<Pod>(it.clone()).unwrap()));
    let placed = Placed(
        [("a".to_owned(), Expected { pods: pods.collect(), lacks_daemons, ..Expected::default() })]
            .into(),
    );
    let at_time = |&millis: &u64| {
        fixture.now = NOW + Duration::from_millis(millis);
        let steps = fixture.snapshot(|at| decide(at, &placed, &mut memory)).wanted;
        let nominated = steps.nominate.iter().map(|(pod, _)| pod.meta.name.clone());
        nominated
            .chain(steps.restrict.iter().map(|_| "restrict".into()))
            .chain(steps.open.iter().map(|_| "open".into()))
            .collect::<Vec<_>>()
            .join(" ")
    };
    millis.iter().map(at_time).collect()
}

#[test]
fn a_held_node_opens_once_it_is_usable_and_has_its_daemons() {
    let up = || vec![open_claim(Stage::Initialized, "a"), held("a", json!([]))];
    let starting = || {
        vec![
            open_claim(Stage::Registered, "a"),
            held("a", json!([{"key": "cni", "effect": "NoSchedule"}])),
        ]
    };
    let web = [pod("web", "", json!({}))];
    let agent = [pod(
        "agent",
        "",
        json!({"spec": {"tolerations": [{"key": "cni", "operator": "Exists"}]}}),
    )];
    assert_eq!(steps(up(), &web, false, &[0]), ["web open"]);
    assert_eq!(steps(up(), &[], false, &[0]), ["open"]);
    assert_eq!(steps(up(), &web, true, &[0, 2999, 3000]), ["", "", "web open"]);
    assert_eq!(steps(starting(), &web, false, &[0, 9000]), ["", ""]);
    assert_eq!(steps(starting(), &agent, false, &[0]), ["agent open"]);
    let beside_another = [up(), vec![open_claim(Stage::Launched, "b")]].concat();
    assert_eq!(steps(beside_another, &web, false, &[0, 399, 400]), ["", "", "restrict"]);
}

#[test]
fn nominations_are_bounded_and_keep_within_a_spread() {
    let up = || vec![open_claim(Stage::Initialized, "a"), held("a", json!([]))];
    let again = steps(up(), &[pod("web", "", json!({}))], false, &[0, 1, 2, 3, 4]);
    assert_eq!(again, ["web open", "web open", "web open", "web open", "open"]);
    let nominated = pod("web", "", json!({"status": {"nominatedNodeName": "a"}}));
    assert_eq!(steps(up(), &[nominated], false, &[0]), ["open"]);
    let spread = json!({
        "metadata": {"labels": {"app": "web"}},
        "spec": {"topologySpreadConstraints": [{"maxSkew": 2, "topologyKey": "zone"}]},
    });
    let pods = ["x", "y", "z"].map(|name| pod(name, "", spread.clone()));
    assert_eq!(steps(up(), &pods, false, &[0]), ["x y open"]);
}

#[test]
fn nodes_that_open_together_are_restricted_until_their_pods_are_bound() {
    let names = ["a", "b"];
    let machines = names.map(|it| [open_claim(Stage::Initialized, it), held(it, json!([]))]);
    let mut fixture =
        Fixture::new(machines.concat().into_iter().chain(names.map(|it| pod(it, "", json!({})))));
    let step = |fixture: &Fixture, memory: &mut Memory, pending: &[&str]| {
        let expected = |name: &str| {
            let pod = fixture.cluster.view().get::<Pod>("default", name).cloned();
            let pods = pod.into_iter().filter(|_| pending.contains(&name)).collect();
            (name.to_owned(), Expected { pods, ..Expected::default() })
        };
        let placed = Placed(names.map(expected).into());
        let it = fixture.snapshot(|at| decide(at, &placed, memory)).wanted;
        (it.tolerate.len(), it.restrict.concat(), it.nominate.len(), it.open.concat())
    };
    let expect = |tolerated, restricted: &str, nominated, opened: &str| {
        (tolerated, restricted.to_owned(), nominated, opened.to_owned())
    };
    let (mut memory, mut refused) = (Memory::default(), Memory::default());
    refused.toleration_refused = Some(NOW);
    assert_eq!(step(&fixture, &mut refused, &names), expect(0, "", 2, "ab"));
    assert_eq!(step(&fixture, &mut memory, &names), expect(2, "ab", 0, ""));

    let taints = json!([{"key": keys::PLANNED_PODS_ONLY, "effect": "NoSchedule"}]);
    names.iter().for_each(|it| fixture.put(node(it, json!({"spec": {"taints": taints}}))));
    assert_eq!(step(&fixture, &mut memory, &names), expect(0, "", 0, ""));
    assert_eq!(step(&fixture, &mut memory, &["b"]), expect(0, "", 0, "a"));
    assert_eq!(step(&fixture, &mut Memory::default(), &names), expect(0, "", 0, "ab"));
    fixture.now += Duration::from_secs(10);
    assert_eq!(step(&fixture, &mut memory, &names), expect(0, "", 2, "ab"));
}

#[test]
fn a_large_burst_is_let_in_without_a_write_to_any_pod() {
    for (count, nominated) in [(500, 500), (501, 0)] {
        let roomy = json!({"status": {"allocatable": {"cpu": "1000", "pods": "1000"}}});
        let pods = (0..count).map(|it: usize| pod(&it.to_string(), "", json!({})));
        let machine = [open_claim(Stage::Initialized, "a"), with(held("a", json!([])), roomy)];
        let fixture = Fixture::new(pods.chain(machine).chain([pool("default", json!({}))]));
        let nodes = [fixture.node("a")];
        let steps = fixture.snapshot(|at| {
            let simulation = Simulation::new(at, &Supply::default(), Demand::unbound(at));
            decide(at, &Placed::of(simulation, &nodes), &mut Memory::default()).wanted
        });
        assert_eq!((steps.nominate.len(), steps.open.len()), (nominated, 1));
    }
}
