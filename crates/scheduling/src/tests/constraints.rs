//! One table for each kind of constraint.

use std::sync::Arc;

use lifecycle_api::{Catalogue, keys};
use lifecycle_core::{
    Effect, Meta, Taint,
    names::{HOSTNAME, INSTANCE_TYPE, ZONE},
};
use serde_json::{Value, json};

use super::{cases::*, checked, fixtures::*};
use crate::{PendingPod, Problem};

#[test]
fn resources_and_daemons() {
    let asking = |requests| {
        plain(0)
            .with(|p| p.pods.push(PendingPod::new(Arc::new(pod(json!({}), requests, json!({}))))))
    };
    expect([
        (plain(3), "small/a=2 small/a=1"),
        (asking(json!({"cpu": 3})), "large/a=1"),
        (
            asking(json!({"cpu": "9E", "memory": "9E"})),
            "1: no instance type has enough cpu and memory",
        ),
        (asking(json!({"example.com/gpu": 1})), "1: no instance type has enough example.com/gpu"),
        (plain(2).daemon(json!({})), "small/a=1 small/a=1"),
        (plain(2).daemon(json!({"nodeSelector": {ZONE: "a"}})), "small/b=2"),
        (plain(3).node("b", 3, &[one_cpu("db", json!({}))]), "b=2 small/a=1"),
        (plain(2).node("b", 2, &[]).daemon(json!({})), "b=1 small/a=1"),
        (
            plain(3).node("b", 2, &[]).with(|p| p.pools.clear()),
            "b=2 1: no node fits and there is no pool",
        ),
        (web(1, json!({"resourceClaims": [{}]})), "1: resource claims are not supported"),
    ]);
}

#[test]
fn existing_nodes_and_hints() {
    let two = || plain(1).node("a", 2, &[]).node("b", 2, &[]);
    expect([
        (two(), "a=1"),
        (two().with(|p| p.nodes[0].is_initialized = false), "b=1"),
        (two().with(|p| p.nodes[0].takes_pods = false), "b=1"),
        (two().with(|p| p.pods[0].hint = Some("b".into())), "b=1"),
        (two().with(|p| p.pods[0].hint = Some("gone".into())), "a=1"),
    ]);
}

#[test]
fn the_pods_with_the_fewest_choices_go_first_with_or_without_a_pool() {
    let zonal = one_cpu("db", json!({"nodeSelector": {ZONE: "a"}}));
    let large = pod(json!({"app": "web"}), json!({"cpu": 2}), json!({}));
    let both = || {
        let catalogue = Catalogue::new(vec![machine("small", 2, 8, 1.0)]);
        problem(catalogue, vec![large.clone(), zonal.clone()]).node("a", 2, &[]).node("b", 2, &[])
    };
    expect([(both(), "a=1 b=1"), (both().with(|p| p.pools.clear()), "a=1 b=1")]);
}

#[test]
fn taints() {
    let taint = |effect| vec![Taint::new("special", effect)];
    let on_small = |problem: Problem, effect| {
        let mut types = problem.pools[0].catalogue.types().to_vec();
        types[0].taints = taint(effect);
        problem.with(|p| p.pools[0].catalogue = Catalogue::new(types))
    };
    let tolerant = || web(1, json!({"tolerations": [{"operator": "Exists"}]}));
    expect([
        (
            plain(1).pool(|p| p.template.taints = taint(Effect::NoExecute)),
            "1: taint special:NoExecute is not tolerated",
        ),
        (plain(1).pool(|p| p.template.taints = taint(Effect::PreferNoSchedule)), "small/a=1"),
        (plain(1).pool(|p| p.template.startup_taints = taint(Effect::NoSchedule)), "small/a=1"),
        (on_small(plain(1), Effect::NoSchedule), "large/a=1"),
        (on_small(plain(1), Effect::PreferNoSchedule), "large/a=1"),
        (on_small(tolerant(), Effect::NoSchedule), "small/a=1"),
        (
            plain(1)
                .node("b", 2, &[])
                .with(|p| p.nodes[0].taints = taint(Effect::PreferNoSchedule)),
            "b=1",
        ),
    ]);
}

#[test]
fn node_selection() {
    let selecting = |key: &str, value: &str| web(1, json!({"nodeSelector": {key: value}}));
    let any_of = |terms: Value| {
        web(1, json!({"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}))
    };
    let preferring = |zone| {
        web(
            1,
            json!({"affinity": {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": zone_is(zone)}]}}}),
        )
    };
    let named =
        json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["b"]}]}]);
    expect([
        (selecting(ZONE, "b"), "small/b=1"),
        (selecting("failure-domain.beta.kubernetes.io/zone", "b"), "small/b=1"),
        (selecting(keys::INITIALIZED, "true"), "small/a=1"),
        (selecting(HOSTNAME, "gone"), "1: no node would match on kubernetes.io/hostname=gone"),
        (selecting("team", "y"), "1: no node would match on team=y"),
        (selecting("team", "y").require("team", &["x", "y"], None), "small/a=1"),
        (plain(1).require(ZONE, &["z"], None), "1: no instance type meets the pool's requirements"),
        (any_of(json!([zone_is("z"), zone_is("c"), zone_is("b")])), "small/c=1"),
        (any_of(json!([zone_is("c"), zone_is("b")])).node("b", 2, &[]), "b=1"),
        (any_of(named.clone()).node("b", 2, &[]), "b=1"),
        (any_of(named), "1: no node would match on metadata.name=b"),
        (preferring("c"), "small/c=1"),
        (preferring("z"), "small/a=1"),
        (preferring("c").node("b", 2, &[]), "b=1"),
    ]);
}

#[test]
fn host_ports() {
    let port =
        |protocol| json!({"containers": [{"ports": [{"hostPort": 80, "protocol": protocol}]}]});
    expect([
        (web(2, port("TCP")), "small/a=1 small/a=1"),
        (web(1, port("TCP")).node("b", 4, &[one_cpu("db", port("TCP"))]), "small/a=1"),
        (web(1, port("TCP")).node("b", 4, &[one_cpu("db", port("UDP"))]), "b=1"),
        (web(1, port("TCP")).daemon(port("TCP")), "1: a daemon takes the host port"),
    ]);
}

#[test]
fn topology_spread() {
    let over = |count, key, field: &str, value: Value| {
        let mut spec = spread(key, "web");
        spec["topologySpreadConstraints"][0][field] = value;
        web(count, spec)
    };
    let zonal = |count| web(count, spread(ZONE, "web"));
    let sibling = [one_cpu("web", json!({}))];
    let stuck = |problem: Problem| problem.require(ZONE, &["a"], None).node("b", 0, &[]);
    expect([
        (zonal(6), "small/a=2 small/b=2 small/c=2"),
        (zonal(2).node("a", 8, &sibling), "small/b=1 small/c=1"),
        (zonal(4).node("a", 8, &[]).limit(keys::NODES, 0), "a=4"),
        (
            stuck(zonal(2)),
            "small/a=1 1: topology spread over topology.kubernetes.io/zone cannot be met",
        ),
        (stuck(over(2, ZONE, "whenUnsatisfiable", json!("ScheduleAnyway"))), "small/a=2"),
        (
            over(4, ZONE, "minDomains", json!(4)),
            "small/a=1 small/b=1 small/c=1 1: topology spread over topology.kubernetes.io/zone cannot be met",
        ),
        (over(2, ZONE, "maxSkew", json!(2)), "small/a=2"),
        (web(2, spread(HOSTNAME, "web")), "small/a=1 small/a=1"),
        (
            web(4, spread(HOSTNAME, "web"))
                .node("a", 8, &[])
                .node("b", 8, &[])
                .with(|p| p.pools.clear()),
            "a=2 b=2",
        ),
        (web(1, spread("rack", "web")), "1: topology spread over rack cannot be met"),
    ]);
}

#[test]
fn pod_affinity_and_anti_affinity() {
    let (near, apart) = ("podAffinity", "podAntiAffinity");
    let db = |spec| [one_cpu("db", spec)];
    let elsewhere = db(json!({})).map(|mut pod| {
        pod.meta.namespace = "other".into();
        pod
    });
    let mut anywhere = required(near, ZONE, "db");
    anywhere["affinity"][near][REQUIRED][0]["namespaceSelector"] = json!({});
    let unmet = "1: pod affinity over topology.kubernetes.io/zone cannot be met";
    let rather_apart = json!({"affinity": {apart: {PREFERRED: [{"weight": 1, "podAffinityTerm": term(ZONE, "web")}]}}});
    let pending_db = |p: &mut Problem| {
        p.pods.extend(db(json!({"nodeSelector": {ZONE: "c"}})).map(Arc::new).map(PendingPod::new))
    };
    expect([
        (web(1, required(near, ZONE, "db")).node("b", 1, &db(json!({}))), "small/b=1"),
        (web(1, required(near, ZONE, "db")).node("b", 1, &elsewhere), unmet),
        (web(1, anywhere).node("b", 1, &elsewhere), "small/b=1"),
        (web(1, required(near, HOSTNAME, "db")).with(pending_db), "small/c=2"),
        (web(5, required(near, HOSTNAME, "web")), "large/a=5"),
        (web(2, required(apart, HOSTNAME, "web")), "small/a=1 small/a=1"),
        (
            web(4, required(apart, ZONE, "web")),
            "small/a=1 small/b=1 small/c=1 1: pod anti-affinity over topology.kubernetes.io/zone cannot be met",
        ),
        (plain(1).node("a", 8, &db(required(apart, ZONE, "web"))), "small/b=1"),
        (web(4, rather_apart), "small/a=2 small/b=1 small/c=1"),
    ]);
}

#[test]
fn weights_limits_and_offerings() {
    let heavy_in_c = |problem: Problem| {
        let problem = problem.with(|p| p.pools.push(p.pools[0].clone()));
        problem
            .require(ZONE, &["c"], None)
            .pool(|pool| (pool.meta, pool.weight) = (Meta::named("a"), 9))
    };
    let set_aside = |count| {
        plain(1).with(|p| {
            p.set_aside = p.pools[0].catalogue.choices().take(count).map(|c| c.id()).collect()
        })
    };
    let both = ["small", "large"];
    expect([
        (heavy_in_c(plain(1)), "small/c=1"),
        (heavy_in_c(plain(4)).limit("cpu", 2), "small/c=2 small/a=2"),
        (plain(5).limit("cpu", 4), "small/a=2 small/a=2 1: limit reached for cpu"),
        (plain(17).limit(keys::NODES, 2), "large/a=8 large/a=8 1: limit reached for nodes"),
        (
            plain(9).with(|p| p.max_new_nodes = Some(1)),
            "large/a=8 1: limit reached for nodes over all pools",
        ),
        (set_aside(1), "small/b=1"),
        (set_aside(12), "1: no suitable offering is available"),
        (plain(1).require(INSTANCE_TYPE, &both, Some(2)), "small/a=1"),
        (
            plain(1).require(INSTANCE_TYPE, &both, Some(2)).limit("cpu", 4),
            "1: limit reached for cpu",
        ),
        (
            web(1, json!({"nodeSelector": {ZONE: "a"}})).require(ZONE, &ZONES, Some(2)),
            "1: minValues of topology.kubernetes.io/zone cannot be met",
        ),
    ]);
    assert!(checked(&plain(1).limit("cpu", 1)).unplaced[0].reason.is_limit_reached());
    assert_eq!(checked(&plain(1)).new_nodes[0].offering.capacity_type, "spot");
}
