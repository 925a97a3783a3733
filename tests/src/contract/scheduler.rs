//! The scheduler.

use super::*;

/// Creates a pod of `case`, and returns its Node, or `None` once it is marked unschedulable.
async fn place(world: &World, case: &str, name: &str, cpu: &str, spec: Value) -> Option<String> {
    let name = format!("{case}-{name}");
    let spec = with(with(on_nodes_of(case), json!({"containers": [container(cpu)]})), spec);
    world
        .create(&with(pod(&name, ""), json!({"metadata": {"labels": {"app": case}}, "spec": spec})))
        .await;
    let is_judged = |it: &Value| {
        is_true(it, "PodScheduled") || condition(it, "PodScheduled")["reason"] == "Unschedulable"
    };
    let pod = world.wait_for("pods", &name, "to be judged", is_judged).await;
    pod["spec"]["nodeName"].as_str().filter(|it| !it.is_empty()).map(String::from)
}

/// Adds Nodes, and waits until the scheduler knows them, so that it gives its final verdicts.
async fn add_known_nodes(world: &World, case: &str, nodes: &[(&str, Value)]) {
    for (suffix, taints) in nodes {
        let node = add_node(world, case, suffix, taints.clone()).await;
        let probe = format!("{node}-probe");
        let tolerations = [json!({"key": "a", "operator": "Exists"})];
        let spec =
            json!({"nodeSelector": {"kubernetes.io/hostname": node}, "tolerations": tolerations});
        world.create(&with(pod(&probe, ""), json!({"spec": spec}))).await;
        wait_bound(world, &probe, 1).await;
    }
}

pub(super) async fn a_pod_waits_until_there_is_room(world: &World) {
    add_known_nodes(world, "room", &[("a", Value::Null)]).await;
    assert!(place(world, "room", "first", "1500m", json!({})).await.is_some());
    // A pod that is stopping still has its room.
    world.delete("pods", "room-first").await;
    assert_eq!(place(world, "room", "second", "501m", json!({})).await, None);
    assert!(place(world, "room", "third", "500m", json!({})).await.is_some());
    world.stop_pod("room-first").await;
    world.wait_true("pods", "room-second", "PodScheduled").await;
}

pub(super) async fn a_pod_goes_to_the_emptiest_node_whose_taints_it_tolerates(world: &World) {
    let nodes = [("a", Value::Null), ("b", Value::Null), ("c", json!([taint("a")]))];
    add_known_nodes(world, "score", &nodes).await;
    let first = place(world, "score", "1", "1200m", json!({})).await.unwrap();
    let second = place(world, "score", "2", "400m", json!({})).await.unwrap();
    assert!(first != second && first != "score-c" && second != "score-c", "{first} {second}");
    assert_eq!(place(world, "score", "3", "400m", json!({})).await, Some(second));
    let tolerant = json!({"tolerations": [{"operator": "Exists"}]});
    assert_eq!(place(world, "score", "4", "400m", tolerant).await.as_deref(), Some("score-c"));
}

pub(super) async fn anti_affinity_and_spread_hold(world: &World) {
    let nodes = [("a", Value::Null), ("b", Value::Null), ("c", json!([taint("a")]))];
    let term = |app| json!({"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": app}}});
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": [term("apart")]});
    let skew = with(term("spread"), json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}));
    // The tainted Node is a domain of the spread too, although no pod can go there.
    for (case, spec) in [
        ("apart", json!({"affinity": {"podAntiAffinity": required}})),
        ("spread", json!({"topologySpreadConstraints": [skew]})),
    ] {
        add_known_nodes(world, case, &nodes).await;
        let mut hosts = Vec::new();
        for name in ["1", "2", "3"] {
            hosts.push(place(world, case, name, "100m", spec.clone()).await);
        }
        hosts[..2].sort();
        assert_eq!(hosts, [Some(format!("{case}-a")), Some(format!("{case}-b")), None]);
    }
}

pub(super) async fn a_nominated_pod_gets_its_node_ahead_of_an_older_one(world: &World) {
    add_known_nodes(world, "nominee", &[("a", json!([taint("a")]))]).await;
    for name in ["older", "planned"] {
        assert_eq!(place(world, "nominee", name, "1500m", json!({})).await, None);
    }
    // Another case's Node may make the scheduler try the pod too early, which clears the field.
    let (mut tries, nomination) = (0, json!({"status": {"nominatedNodeName": "nominee-a"}}));
    loop {
        world.patch("pods", "nominee-planned/status", &nomination).await;
        world.remove_taint("nominee-a", "a").await;
        let is_bound =
            |it: &Value| it["spec"]["nodeName"].as_str().is_some_and(|it| !it.is_empty());
        let first = until("a pod to be bound", async || {
            pods_of(world, "nominee").await.into_iter().find(is_bound)
        })
        .await;
        if name(&first) == "nominee-planned" {
            return;
        }
        tries += 1;
        assert!(tries < 4, "the older pod always got the node");
        world.patch("nodes", "nominee-a", &json!({"spec": {"taints": [taint("a")]}})).await;
        for name in ["nominee-older", "nominee-planned"] {
            world.stop_pod(name).await;
        }
        for name in ["older", "planned"] {
            place(world, "nominee", name, "1500m", json!({})).await;
        }
    }
}
