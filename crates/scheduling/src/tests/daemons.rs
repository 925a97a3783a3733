//! What DaemonSets take from a node, and how their pods count in other pods' rules.

use std::sync::Arc;

use lifecycle_api::DaemonSet;
use lifecycle_core::{
    Effect, Quantity, Taint,
    names::{ARCH, HOSTNAME, ZONE},
};
use serde_json::{Value, from_value, json};

use super::{cases::*, fixtures::*};
use crate::{Problem, solve};

const APART: &str = "1: pod anti-affinity over kubernetes.io/hostname cannot be met, because DaemonSet default/agent runs on each node";

#[test]
fn daemon_pods_count_in_affinity_and_spread() {
    let beside = |side, key| web(1, required(side, key, "daemon"));
    let in_zone = |zone| json!({"nodeSelector": {ZONE: zone}});
    let mut both = spread(HOSTNAME, "web");
    both["topologySpreadConstraints"][0]["maxSkew"] = 2.into();
    both["topologySpreadConstraints"][0]["labelSelector"] =
        json!({"matchExpressions": [{"key": "app", "operator": "Exists"}]});
    let only_large =
        |problem: Problem| problem.types(|it| it.offerings.retain(|_| it.name == "large"));
    expect([
        (beside("podAntiAffinity", HOSTNAME).daemon(json!({})), APART),
        (beside("podAntiAffinity", HOSTNAME).daemon(json!({})).node("b", 8, &[]), APART),
        (plain(1).daemon(required("podAntiAffinity", HOSTNAME, "web")), APART),
        (beside("podAntiAffinity", ZONE).daemon(in_zone("a")), "small/b=1"),
        (beside("podAffinity", HOSTNAME).daemon(json!({})), "small/a=1"),
        (beside("podAffinity", HOSTNAME).daemon(in_zone("c")), "small/c=1"),
        (beside("podAffinity", ZONE).daemon(in_zone("c")), "small/c=1"),
        (beside("podAffinity", HOSTNAME).daemon(json!({})).node("b", 2, &[]), "b=1"),
        // Beside an empty node the daemon pod uses up one of the two that the skew allows.
        (only_large(web(4, both.clone())).daemon(json!({})), "large/a=2 large/a=2"),
        (
            only_large(web(2, both)).daemon(in_zone("a")).require(ZONE, &["a"], None).node(
                "b",
                0,
                &[],
            ),
            "large/a=1 large/a=1",
        ),
    ]);
}

#[test]
fn a_daemon_tolerates_what_its_controller_adds() {
    let on_tainted = |name: &str, effect, mut spec: Value| {
        spec["containers"] = json!([{"resources": {"requests": {"cpu": 1}}}]);
        let set: DaemonSet = from_value(json!({"spec": {"template": {"spec": spec}}})).unwrap();
        let taint = Taint::new(format!("node.kubernetes.io/{name}"), effect);
        web(2, json!({"tolerations": [{"operator": "Exists"}]}))
            .pool(|pool| pool.template.taints.push(taint))
            .with(|p| p.daemons.push(Arc::new(set.pod())))
    };
    let (with_daemon, without) = ("small/a=1 small/a=1", "small/a=2");
    expect([
        (on_tainted("unschedulable", Effect::NoSchedule, json!({})), with_daemon),
        (on_tainted("memory-pressure", Effect::NoSchedule, json!({})), with_daemon),
        (on_tainted("not-ready", Effect::NoExecute, json!({})), with_daemon),
        (on_tainted("not-ready", Effect::NoSchedule, json!({})), without),
        (on_tainted("network-unavailable", Effect::NoSchedule, json!({})), without),
        (
            on_tainted("network-unavailable", Effect::NoSchedule, json!({"hostNetwork": true})),
            with_daemon,
        ),
    ]);
}

#[test]
fn the_reason_names_what_the_catalogue_leaves_out() {
    let asking = |name, amount| {
        move |pod: &mut Arc<lifecycle_api::Pod>| {
            Arc::make_mut(&mut Arc::make_mut(pod).spec).requests.set(name, Quantity::whole(amount));
        }
    };
    let (disk, on_amd64) =
        (asking("ephemeral-storage", 1), json!({"nodeSelector": {ARCH: "amd64"}}));
    expect_from(
        solve,
        [
            (plain(1).daemon(json!({})).with(|p| disk(&mut p.daemons[0])), "small/a=1"),
            (
                plain(1).with(|p| disk(&mut p.pods[0].pod)),
                "1: no instance type states its capacity of ephemeral-storage",
            ),
            (web(1, on_amd64.clone()), "1: no instance type states the label kubernetes.io/arch"),
            (
                web(1, on_amd64.clone()).types(|it| it.labels.set(ARCH, "arm64")),
                "1: no node would match on kubernetes.io/arch=amd64",
            ),
            (
                web(1, required("podAffinity", HOSTNAME, "daemon")).daemon(on_amd64),
                "1: no instance type states the label kubernetes.io/arch, which DaemonSet default/agent needs",
            ),
            (
                plain(1).daemon(json!({})).with(|p| asking("cpu", 9)(&mut p.daemons[0])),
                "1: no suitable instance type has enough cpu for its daemons, such as DaemonSet default/agent",
            ),
        ],
    );
}
