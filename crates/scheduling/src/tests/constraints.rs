//! One table for each kind of constraint.

use std::sync::Arc;

use lifecycle_api::{Catalogue, Pod, Pool, keys};
use lifecycle_core::{
    Effect, Meta, Operator, Quantity, RequirementSpec, Taint,
    names::{HOSTNAME, INSTANCE_TYPE, ZONE},
};
use serde_json::{Value, from_value, json};

use super::{checked, fixtures::*};
use crate::{ExistingNode, PendingPod, Problem};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

fn one_cpu(app: &str, spec: Value) -> Pod {
    pod(json!({"app": app}), json!({"cpu": 1}), spec)
}

/// Pods of app `web` that take one CPU each, and types of 2 and 8 CPUs.
fn web(count: usize, spec: Value) -> Problem {
    let types = vec![machine("small", 2, 8, 1.0), machine("large", 8, 32, 4.5)];
    problem(Catalogue::new(types), vec![one_cpu("web", spec); count])
}

fn plain(count: usize) -> Problem {
    web(count, json!({}))
}

impl Problem {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn pool(self, change: impl FnOnce(&mut Pool)) -> Self {
        self.with(|problem| {
            let supply = problem.pools.last_mut().unwrap();
            change(Arc::make_mut(&mut supply.pool));
            supply.headroom = supply.pool.limits.clone();
        })
    }

    fn limit(self, name: &str, most: i64) -> Self {
        self.pool(|pool| pool.limits.set(name, Quantity::whole(most)))
    }

    fn require(self, key: &str, values: &[&str], min_values: Option<u32>) -> Self {
        let mut spec = RequirementSpec::new(key, Operator::In, values.iter().copied());
        spec.min_values = min_values;
        self.pool(|pool| pool.template.requirements.push(spec))
    }

    /// Adds a node that is named after its zone.
    fn node(self, zone: &str, cpus: i64, bound: &[Pod]) -> Self {
        let labels = [(ZONE, zone)].into_iter().collect();
        let mut node = ExistingNode::new(zone, labels, capacity(cpus, 8));
        node.pods = bound.iter().cloned().map(Arc::new).collect();
        self.with(|problem| problem.nodes.push(node))
    }

    fn daemon(self, spec: Value) -> Self {
        self.with(|problem| problem.daemons.push(Arc::new(one_cpu("daemon", spec))))
    }
}

/// Each plan reads `node=pods` for existing nodes, `type/zone=pods` for new ones, then `count: reason`.
#[track_caller]
fn expect<const N: usize>(cases: [(Problem, &str); N]) {
    let outline = |problem: &Problem| {
        let plan = checked(problem);
        let existing = problem.nodes.iter().enumerate().filter_map(|(at, node)| {
            let count = plan.placements.iter().filter(|placement| placement.node == at).count();
            (count > 0).then(|| format!("{}={count}", node.id))
        });
        let new = plan
            .new_nodes
            .iter()
            .map(|n| format!("{}/{}={}", n.offering.instance_type, n.offering.zone, n.pods.len()));
        let unplaced =
            plan.unplaced.first().map(|first| format!("{}: {}", plan.unplaced.len(), first.reason));
        existing
            .chain(new)
            .chain(unplaced)
            .collect::<Vec<_>>()
            .join(" ")
            .replace("pool default: ", "")
    };
    let wrong = cases.iter().map(|(problem, expected)| (outline(problem), expected)).enumerate();
    let wrong: Vec<_> = wrong.filter(|(_, (actual, expected))| actual != *expected).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn zone_is(zone: &str) -> Value {
    json!({"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]})
}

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
        (selecting(HOSTNAME, "gone"), "1: no node would match on kubernetes.io/hostname"),
        (selecting("team", "y"), "1: no node would match on team"),
        (selecting("team", "y").require("team", &["x", "y"], None), "small/a=1"),
        (plain(1).require(ZONE, &["z"], None), "1: no instance type meets the pool's requirements"),
        (any_of(json!([zone_is("z"), zone_is("c"), zone_is("b")])), "small/c=1"),
        (any_of(json!([zone_is("c"), zone_is("b")])).node("b", 2, &[]), "b=1"),
        (any_of(named.clone()).node("b", 2, &[]), "b=1"),
        (any_of(named), "1: no node would match on metadata.name"),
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
fn volumes() {
    let using = |claims: &[&str]| {
        let mut problem = plain(claims.len());
        for (pending, claim) in problem.pods.iter_mut().zip(claims) {
            Arc::make_mut(&mut pending.pod).volume_claims.push((*claim).into());
        }
        for (name, spec) in [
            ("bound", json!({"volumeName": "in-b"})),
            ("orphan", json!({"volumeName": "gone"})),
            ("late", json!({"storageClassName": "late"})),
            ("later", json!({"storageClassName": "late"})),
            ("eager", json!({"storageClassName": "eager"})),
            ("classless", json!({})),
        ] {
            let annotations = json!({"pv.kubernetes.io/bind-completed": "yes"});
            let metadata =
                json!({"name": name, "namespace": "default", "annotations": annotations});
            problem
                .volume_claims
                .push(from_value(json!({"metadata": metadata, "spec": spec})).unwrap());
        }
        let spec = json!({"nodeAffinity": {"required": {"nodeSelectorTerms": [zone_is("b")]}}});
        problem
            .volumes
            .push(from_value(json!({"metadata": {"name": "in-b"}, "spec": spec})).unwrap());
        for (name, mode) in [("late", "WaitForFirstConsumer"), ("eager", "Immediate")] {
            problem.storage_classes.push(from_value(json!({"metadata": {"name": name}, "provisioner": "disk", "volumeBindingMode": mode})).unwrap());
        }
        problem
    };
    let one_disk = |problem: Problem| {
        problem.node("c", 8, &[]).with(|p| p.nodes[0].attach_limits = [("disk".into(), 1)].into())
    };
    expect([
        (using(&["bound"]), "small/b=1"),
        (using(&["bound"]).require(ZONE, &["a"], None), "1: no node would reach the pod's volumes"),
        (using(&["none"]), "1: volume claim none is missing, deleting or lost"),
        (using(&["orphan"]), "1: the volume of claim orphan is missing or deleting"),
        (using(&["eager"]), "1: volume claim eager is not bound yet"),
        (using(&["classless"]), "1: volume claim classless is unbound and has no storage class"),
        (one_disk(using(&["late", "later"])), "c=1 small/a=1"),
        (one_disk(using(&["late", "late"])), "c=2"),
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
