//! Seeded random manifests that mix every constraint.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::*;

const ZONE: &str = "topology.kubernetes.io/zone";
const HOST: &str = "kubernetes.io/hostname";
const ZONES: [&str; 4] = ["test-zone-a", "test-zone-b", "test-zone-c", "test-zone-d"];
const GROUP: &str = "example.com/group";
const DEPLOYMENTS: usize = 14;

/// Whether the pods of different Deployments may run on the same node.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Nodes {
    Shared,
    Dedicated,
}

pub(super) struct Workloads {
    pub(super) objects: Vec<Value>,
    /// How many pods they have that can run, daemons apart.
    pub(super) pods: usize,
}

/// A general NodePool, a tainted one with a higher weight, and a Provisioner for arm64.
fn pools() -> [Value; 3] {
    let groups: Vec<_> = (0..DEPLOYMENTS).map(|kind| kind.to_string()).collect();
    let requirements = |arch| {
        json!([
            one_of("kubernetes.io/os", &["linux"]),
            one_of("kubernetes.io/arch", &[arch]),
            one_of("karpenter.kwok.sh/instance-cpu", &["2", "4", "8", "16"]),
            json!({"key": GROUP, "operator": "In", "values": groups}),
        ])
    };
    let general = json!({"template": {"spec": {"requirements": requirements("amd64")}}});
    let mut flexible = requirements("amd64");
    flexible[2]["minValues"] = 2.into();
    let template = json!({
        "metadata": {"labels": {"team": "batch"}},
        "spec": {"requirements": flexible, "taints": [taint("batch")]},
    });
    [
        with(V1.pool("general", KWOK), json!({"spec": general})),
        with(V1.pool("batch", KWOK), json!({"spec": {"weight": 10, "template": template}})),
        with(V1ALPHA5.pool("arm", KWOK), json!({"spec": {"requirements": requirements("arm64")}})),
    ]
}

/// The part of a pod's spec that gives the Deployment `app` the constraint number `kind`.
fn constraint(kind: usize, app: &str, rng: &mut Rng) -> Value {
    let (own, zone) = (json!({"matchLabels": {"app": app}}), ZONES[rng.usize(..ZONES.len())]);
    let spread = |key, skew: usize| {
        let rule = json!({"maxSkew": skew, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": own});
        json!({"topologySpreadConstraints": [rule]})
    };
    let required = |kind: &str, terms| json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": terms}}});
    let among_own = |key| json!([{"topologyKey": key, "labelSelector": own}]);
    match kind {
        0 => json!({"nodeSelector": {"kubernetes.io/arch": "arm64"}}),
        1 => json!({"nodeSelector": {ZONE: zone, "karpenter.sh/capacity-type": "on-demand"}}),
        2 => {
            json!({"nodeSelector": {"team": "batch"}, "tolerations": [{"key": "batch", "operator": "Exists"}]})
        }
        3 => {
            let elsewhere = json!({"key": ZONE, "operator": "NotIn", "values": [zone]});
            required(
                "nodeAffinity",
                json!({"nodeSelectorTerms": [{"matchExpressions": [elsewhere]}]}),
            )
        }
        4 => {
            let wish =
                json!({"weight": 1, "preference": {"matchExpressions": [one_of(ZONE, &["moon"])]}});
            json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}})
        }
        5 => {
            json!({"containers": [with(container("500m"), json!({"ports": [{"containerPort": 80, "hostPort": 80}]}))]})
        }
        6 => spread(ZONE, 1),
        7 => spread(HOST, 2),
        8 => required("podAntiAffinity", among_own(HOST)),
        9 => required("podAffinity", among_own(ZONE)),
        10 => {
            let sidecar =
                with(container("250m"), json!({"name": "sidecar", "restartPolicy": "Always"}));
            json!({"initContainers": [sidecar, with(container("1500m"), json!({"name": "init"}))]})
        }
        11 => {
            json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]})
        }
        _ => json!({}),
    }
}

/// A bound volume that only one zone reaches.
fn volume(zone: &str) -> [Value; 2] {
    let (size, modes) = (json!({"storage": "1Gi"}), json!(["ReadWriteMany"]));
    let reach =
        json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [one_of(ZONE, &[zone])]}]}});
    [
        json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "data"},
            "spec": {
                "capacity": size, "accessModes": modes, "nodeAffinity": reach,
                "hostPath": {"path": "/none"}, "claimRef": {"namespace": "default", "name": "data"},
            },
        }),
        json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim",
            "metadata": {"name": "data", "namespace": "default"},
            "spec": {"accessModes": modes, "resources": {"requests": size}, "volumeName": "data"},
        }),
    ]
}

pub(super) fn generate(seed: u64, nodes: Nodes) -> Workloads {
    let rng = &mut Rng::with_seed(seed);
    let everywhere = json!({"tolerations": [{"operator": "Exists"}]});
    let mut daemon = deployment("agent", 0, "200m", everywhere);
    daemon = with(daemon, json!({"kind": "DaemonSet", "spec": {"replicas": null}}));
    let mut objects = Vec::from(pools());
    objects.extend(volume(ZONES[rng.usize(..ZONES.len())]).into_iter().chain([daemon]));
    let mut pods = 0;
    for kind in 0..DEPLOYMENTS {
        let (app, replicas) = (format!("app-{kind}"), rng.usize(2..9));
        let cpu = ["100m", "250m", "500m", "1", "1500m", "3"][rng.usize(..6)];
        let mut spec = constraint(kind, &app, rng);
        if nodes == Nodes::Dedicated {
            spec["nodeSelector"][GROUP] = kind.to_string().into();
        }
        objects.push(deployment(&app, replicas, cpu, spec));
        pods += replicas;
    }
    Workloads { objects, pods }
}
