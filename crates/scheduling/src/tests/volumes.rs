//! Which nodes reach a pod's volumes.

use std::sync::Arc;

use lifecycle_api::Pod;
use lifecycle_core::names::{HOSTNAME, REGION, ZONE};
use serde_json::{Value, from_value, json};

use super::cases::*;
use crate::{Problem, solve};

const EBS_ZONE: &str = "topology.ebs.csi.aws.com/zone";
const BETA_ZONE: &str = "failure-domain.beta.kubernetes.io/zone";
const UNREACHABLE: &str = "1: no node would reach the pod's volumes";

fn on(key: &str, value: &str) -> Value {
    let term = json!({"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]});
    json!({"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}})
}

/// Pods named `web-N` that each have the claim `web-N-data` with this spec.
fn claiming(count: usize, spec: Value) -> Problem {
    let mut problem = plain(count);
    for (at, pending) in problem.pods.iter_mut().enumerate() {
        let (pod, name) = (Arc::make_mut(&mut pending.pod), format!("web-{at}-data"));
        (pod.meta.name, pod.meta.uid) = (format!("web-{at}"), at.to_string());
        let metadata = json!({
            "name": name, "namespace": "default",
            "annotations": {"pv.kubernetes.io/bind-completed": "yes"},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": pod.meta.name, "uid": pod.meta.uid}],
        });
        problem
            .volume_claims
            .push(from_value(json!({"metadata": metadata, "spec": spec})).unwrap());
        pod.volume_claims.push(name);
    }
    problem
}

/// One pod whose claim is bound to a volume with these labels and this spec.
fn bound_to(labels: Value, spec: Value) -> Problem {
    let volume = json!({"metadata": {"name": "v", "labels": labels}, "spec": spec});
    claiming(1, json!({"volumeName": "v", "storageClassName": "late"}))
        .with(|p| p.volumes.push(from_value(volume).unwrap()))
}

fn bound_on(key: &str, value: &str) -> Problem {
    bound_to(json!({}), on(key, value))
}

fn unbound(count: usize) -> Problem {
    let size = json!({"requests": {"storage": "2Gi"}});
    claiming(count, json!({"storageClassName": "late", "resources": size}))
}

impl Problem {
    /// Adds the class `late`, which waits for the pod.
    fn class(self, provisioner: &str, topologies: Value) -> Self {
        let class = json!({
            "metadata": {"name": "late"}, "provisioner": provisioner,
            "volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": topologies,
        });
        self.with(|p| p.storage_classes.push(from_value(class).unwrap()))
    }

    /// Adds an unclaimed volume of the class `late`.
    fn spare(self, size: &str, mut spec: Value) -> Self {
        (spec["storageClassName"], spec["capacity"]) = ("late".into(), json!({"storage": size}));
        let volume = json!({"metadata": {"name": self.volumes.len().to_string()}, "spec": spec});
        self.with(|p| p.volumes.push(from_value(volume).unwrap()))
    }

    fn first_pod(self, change: impl FnOnce(&mut Pod)) -> Self {
        self.with(|p| change(Arc::make_mut(&mut p.pods[0].pod)))
    }
}

#[test]
fn a_claim_must_be_bound_or_wait_for_its_pod() {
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
        (using(&["orphan"]), "1: the volume of claim orphan is missing"),
        (using(&["eager"]), "1: volume claim eager is not bound yet"),
        (using(&["classless"]), "1: volume claim classless is unbound and has no storage class"),
        (one_disk(using(&["late", "later"])), "c=1 small/a=1"),
        (one_disk(using(&["late", "late"])), "c=2"),
    ]);
}

#[test]
fn csi_and_beta_keys_mean_the_zone() {
    let own = || bound_on("example.com/zone", "b");
    let named = |p: &mut Problem| {
        p.pools[0].catalogue = p.pools[0].catalogue.clone().with_zone_keys(["example.com/zone"]);
    };
    let allowed = |key| json!([{"matchLabelExpressions": [{"key": key, "values": ["c"]}]}]);
    let beside_node = || bound_on(EBS_ZONE, "b").node("b", 2, &[]);
    expect([
        (bound_on(EBS_ZONE, "b"), "small/b=1"),
        (bound_on("topology.gke.io/zone", "c"), "small/c=1"),
        (bound_on("topology.disk.csi.azure.com/zone", "b"), "small/b=1"),
        (bound_on(BETA_ZONE, "b"), "small/b=1"),
        (bound_on(EBS_ZONE, "z"), UNREACHABLE),
        (own(), UNREACHABLE),
        (own().with(named), "small/b=1"),
        (unbound(1).class("disk", allowed(EBS_ZONE)), "small/c=1"),
        (bound_to(json!({BETA_ZONE: "z__c"}), json!({})), "small/c=1"),
        (bound_to(json!({ZONE: "b"}), json!({})).node("c", 2, &[]), "small/b=1"),
        // The scheduler reads only the labels that a node has, and a starting node may get more.
        (beside_node(), "small/b=1"),
        (beside_node().with(|p| p.nodes[0].labels.set(EBS_ZONE, "b")), "b=1"),
        (beside_node().with(|p| p.nodes[0].is_initialized = false), "b=1"),
        (beside_node().with(|p| p.pods[0].hint = Some("b".into())), "b=1"),
    ]);
}

#[test]
fn a_catalogue_without_a_region_is_taken_to_be_in_that_of_the_volume() {
    let in_region = |name| bound_on(REGION, "north").types(|it| it.labels.set(REGION, name));
    expect_from(
        solve,
        [
            (bound_on(REGION, "north"), "small/a=1"),
            (in_region("north"), "small/a=1"),
            (in_region("south"), UNREACHABLE),
        ],
    );
}

#[test]
fn a_class_without_a_provisioner_has_only_the_volumes_that_exist_or_that_nodes_bring() {
    let manual = |count| unbound(count).class("kubernetes.io/no-provisioner", json!([]));
    let local = |host| {
        let mut spec = on(HOSTNAME, host);
        spec["local"] = json!({"path": "/disk"});
        spec
    };
    expect([
        (manual(1).spare("2Gi", on(ZONE, "c")), "small/c=1"),
        (manual(1).spare("1Gi", on(ZONE, "c")), UNREACHABLE),
        (
            manual(3).spare("2Gi", on(ZONE, "c")),
            "small/c=1 2: no node would reach the pod's volumes",
        ),
        (manual(1).spare("2Gi", local("c")).node("b", 2, &[]).node("c", 2, &[]), "c=1"),
        (manual(2).spare("2Gi", local("c")).node("c", 2, &[]), "c=1 small/a=1"),
        (manual(1).node("b", 2, &[]), "small/a=1"),
        (bound_to(json!({}), local("b")).node("b", 2, &[]), "b=1"),
        (bound_to(json!({}), local("b")).node("b", 0, &[]), UNREACHABLE),
    ]);
}

#[test]
fn an_ephemeral_volume_belongs_to_its_pod() {
    let ephemeral = || {
        (bound_on(ZONE, "b").class("disk", json!([])))
            .first_pod(|pod| Arc::make_mut(&mut pod.spec).ephemeral_volumes.push("data".into()))
    };
    expect_from(
        solve,
        [
            (ephemeral(), "small/b=1"),
            (ephemeral().first_pod(|pod| pod.node_name = "leaving".into()), "small/a=1"),
            (
                ephemeral().first_pod(|pod| pod.meta.uid = "another".into()),
                "1: volume claim web-0-data was not created for this pod's ephemeral volume",
            ),
        ],
    );
}

#[test]
fn a_claim_can_be_limited_to_one_pod_or_one_node() {
    let exclusive = json!({"storageClassName": "late", "accessModes": ["ReadWriteOncePod"]});
    let shared = (claiming(2, exclusive).class("disk", json!([])))
        .first_pod(|pod| pod.volume_claims = vec!["web-1-data".into()]);
    let selected = unbound(1).class("disk", json!([])).with(|p| {
        let claim = Arc::make_mut(&mut p.volume_claims[0]);
        claim.meta.annotations.set("volume.kubernetes.io/selected-node", "c");
    });
    expect([
        (
            shared,
            "small/a=1 1: volume claim web-1-data is ReadWriteOncePod, and another pod uses it",
        ),
        (selected.clone().node("b", 2, &[]).node("c", 2, &[]), "c=1"),
        (selected, UNREACHABLE),
    ]);
}

#[test]
fn in_tree_disks_count_against_the_limit_of_their_csi_driver() {
    let one_disk = |problem: Problem| {
        let limits = [("ebs.csi.aws.com".into(), 1)].into();
        problem.node("c", 8, &[]).with(|p| p.nodes[0].attach_limits = limits)
    };
    let inline = json!({"volumes": [{"name": "d", "awsElasticBlockStore": {"volumeID": "v"}}]});
    expect([
        (one_disk(unbound(2).class("kubernetes.io/aws-ebs", json!([]))), "c=1 small/a=1"),
        (one_disk(web(2, inline)), "c=1 small/a=1"),
    ]);
}

#[test]
fn claims_that_ask_for_the_same_each_need_a_volume_of_their_own() {
    let unplaced = |claims, volumes| {
        let problem = unbound(claims).class("kubernetes.io/no-provisioner", json!([]));
        let problem = problem.spare("1Gi", on(ZONE, "a"));
        let problem = (0..volumes).fold(problem, |problem, _| problem.spare("2Gi", on(ZONE, "b")));
        solve(&problem).unplaced.len()
    };
    assert_eq!([unplaced(1000, 1000), unplaced(1000, 990)], [0, 10]);
}
