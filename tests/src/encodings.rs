//! The cache must hold the same objects whether the API server sends JSON or protobuf.

use cluster_state::{Cluster, Kind, Timeouts, Watches};
use fastrand::Rng;
use http::{Request, header::ACCEPT};
use lifecycle_api::Pod;
use serde_json::{Value, json};
use testbed::Verb;

use crate::harness::*;

const CASES: u64 = 40;

/// Makes valid objects in which each optional field is there or not, by chance.
struct Generator(std::cell::RefCell<Rng>);

impl Generator {
    fn any(&self, choices: Value) -> Value {
        self.0.borrow_mut().choice(choices.as_array().unwrap()).unwrap().clone()
    }

    /// Some of the fields of an object, or some of the items of an array.
    fn some(&self, mut all: Value) -> Value {
        let keep = || self.0.borrow_mut().u8(..3) > 0;
        match &mut all {
            Value::Object(fields) => fields.retain(|_, _| keep()),
            Value::Array(items) => items.retain(|_| keep()),
            _ => {}
        }
        all
    }

    fn labels(&self) -> Value {
        self.some(json!({"a": "", "example.com/b": "1", "c": self.any(json!(["x", "y"]))}))
    }

    fn metadata(&self, name: &str) -> Value {
        let flags =
            json!({"controller": self.any(json!([true, false])), "blockOwnerDeletion": false});
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1"});
        let annotations = json!({"karpenter.sh/do-not-disrupt": "5m", "note": "\"é\"\n\u{1}\\ 🌍"});
        let optional = json!({
            "labels": self.labels(), "annotations": self.some(annotations),
            "finalizers": ["example.com/f"], "ownerReferences": [with(owner, self.some(flags))],
        });
        with(json!({"name": name}), self.some(optional))
    }

    fn resources(&self) -> Value {
        let (cpu, memory) = (json!(["0", "1500m", "2"]), json!(["1Gi", "129e6", "1.5G"]));
        self.some(json!({"cpu": self.any(cpu), "memory": self.any(memory)}))
    }

    fn requirements(&self) -> Value {
        let has = json!({"key": "a", "operator": "Exists"});
        json!([self.any(json!([has, {"key": "b", "operator": "NotIn", "values": ["1", "2"]}]))])
    }

    fn selector(&self) -> Value {
        self.some(json!({"matchLabels": self.labels(), "matchExpressions": self.requirements()}))
    }

    fn node_term(&self) -> Value {
        let name = json!({"key": "metadata.name", "operator": "In", "values": ["n"]});
        with(
            json!({"matchExpressions": self.requirements()}),
            self.some(json!({"matchFields": [name]})),
        )
    }

    fn pod_affinity(&self) -> Value {
        let term = || {
            let keys = json!({"matchLabelKeys": ["k"], "mismatchLabelKeys": ["m"]});
            let pods = self
                .any(json!([{}, with(json!({"labelSelector": self.selector()}), self.some(keys))]));
            let scope =
                self.some(json!({"namespaces": ["n"], "namespaceSelector": self.selector()}));
            with(with(json!({"topologyKey": "zone"}), pods), scope)
        };
        self.some(json!({
            "requiredDuringSchedulingIgnoredDuringExecution": [term(), term()],
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 7, "podAffinityTerm": term()}],
        }))
    }

    fn in_tree_disks(&self) -> [Value; 6] {
        [
            json!({"awsElasticBlockStore": {"volumeID": "v"}}),
            json!({"gcePersistentDisk": {"pdName": "v", "readOnly": true}}),
            json!({"azureDisk": {"diskName": "v", "diskURI": "https://v"}}),
            json!({"cinder": {"volumeID": "v"}}),
            json!({"vsphereVolume": {"volumePath": "v"}}),
            json!({"portworxVolume": {"volumeID": "v"}}),
        ]
    }

    fn container(&self, name: &str, port: u16) -> Value {
        let exposed = json!({"hostPort": port, "hostIP": "127.0.0.1", "protocol": "UDP"});
        let amounts = json!({"requests": self.resources(), "limits": {"cpu": "3"}});
        let optional = json!({
            "ports": [with(json!({"containerPort": port}), self.some(exposed))],
            "resources": self.some(amounts),
        });
        with(json!({"name": name, "image": "none"}), self.some(optional))
    }

    fn pod_spec(&self) -> Value {
        let claim = json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": 1}}}});
        let sources = self.in_tree_disks().into_iter().chain([
            json!({"persistentVolumeClaim": {"claimName": "data"}}),
            json!({"ephemeral": {"volumeClaimTemplate": claim}}),
            json!({"emptyDir": {}}),
        ]);
        let volumes =
            sources.enumerate().map(|(at, it)| with(json!({"name": format!("v{at}")}), it));
        let spread = |key, when, optional| {
            with(
                json!({"maxSkew": 2, "topologyKey": key, "whenUnsatisfiable": when}),
                self.some(optional),
            )
        };
        let policies =
            json!({"minDomains": 3, "nodeAffinityPolicy": "Ignore", "nodeTaintsPolicy": "Honor"});
        let selected = json!({"labelSelector": self.selector(), "matchLabelKeys": ["k"]});
        let node_affinity = json!({
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [self.node_term()]},
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 9, "preference": self.node_term()}],
        });
        let sidecar = with(self.container("sidecar", 82), json!({"restartPolicy": "Always"}));
        let optional = json!({
            "nodeName": "n", "nodeSelector": self.labels(), "hostNetwork": true,
            "volumes": self.some(volumes.collect()),
            "initContainers": self.some(json!([sidecar, self.container("init", 83)])),
            "terminationGracePeriodSeconds": self.any(json!([0, 90])),
            "tolerations": self.some(json!([{"operator": "Exists"}, {"key": "k", "value": "v", "effect": "NoSchedule"}])),
            "priorityClassName": "system-node-critical", "runtimeClassName": "heavy",
            "resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}],
            "resources": {"requests": {"memory": "64Gi"}, "limits": {"cpu": "64"}},
            "affinity": self.some(json!({
                "nodeAffinity": self.some(node_affinity),
                "podAffinity": self.pod_affinity(), "podAntiAffinity": self.pod_affinity(),
            })),
            "topologySpreadConstraints": [
                spread("zone", "DoNotSchedule", policies),
                with(spread("host", "ScheduleAnyway", json!({})), selected),
            ],
        });
        let containers = [self.container("a", 80), self.container("b", 81)];
        with(json!({"containers": containers}), self.some(optional))
    }

    fn pod_status(&self, is_bound: bool) -> Value {
        let reported = |name| {
            let amounts = json!({"allocatedResources": self.resources(), "resources": {"requests": self.resources()}});
            json!([with(json!({"name": name}), self.some(amounts))])
        };
        let conditions = json!([
            {"type": "Ready", "status": self.any(json!(["True", "False"]))},
            {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"},
            {"type": "PodResizePending", "status": "True", "reason": "Infeasible"},
        ]);
        self.some(json!({
            "phase": self.any(json!(["Running", "Succeeded"])), "conditions": self.some(conditions),
            "startTime": self.time(), "nominatedNodeName": (!is_bound).then_some("n"),
            "containerStatuses": reported("a"), "initContainerStatuses": reported("sidecar"),
            "allocatedResources": {"memory": "65Gi"}, "resources": {"requests": {"cpu": "66"}},
        }))
    }

    fn time(&self) -> Value {
        self.any(json!([
            "2026-01-02T03:04:05Z",
            "1970-01-01T00:00:00Z",
            "1969-01-01T00:00:00Z",
            null
        ]))
    }

    /// The fields of an object besides its metadata, and its status.
    fn object(&self, kind: Kind) -> (Value, Value) {
        let modes = self.any(json!([["ReadWriteOncePod"], ["ReadWriteOnce", "ReadOnlyMany"]]));
        let volume =
            json!({"storageClassName": self.any(json!(["", "fast"])), "volumeMode": "Block"});
        let (spec, status) = match kind {
            Kind::Pod => {
                let spec = self.pod_spec();
                let status = self.pod_status(spec["nodeName"].is_string());
                (spec, status)
            }
            Kind::Node => {
                let taint = self.some(json!({"value": "v", "timeAdded": self.time()}));
                let taint = with(json!({"key": "k", "effect": "NoExecute"}), taint);
                let ready = json!({"type": "Ready", "status": self.any(json!(["True", "Maybe"])), "lastTransitionTime": self.time()});
                // Joiner cannot read every status that the API server accepts.
                let allocatable = self.any(json!([self.resources(), {"cpu": "1e99"}]));
                let status = json!({"capacity": self.resources(), "allocatable": allocatable, "conditions": [ready]});
                let spec =
                    json!({"providerID": "cloud://1", "unschedulable": true, "taints": [taint]});
                (self.some(spec), self.some(status))
            }
            Kind::DaemonSet => {
                let labels = json!({"app": "d"});
                let pod = with(self.pod_spec(), json!({"volumes": []}));
                let template = json!({"metadata": {"labels": labels}, "spec": pod});
                (json!({"selector": {"matchLabels": labels}, "template": template}), json!({}))
            }
            Kind::DisruptionBudget => {
                let amount = self.any(json!([0, 2, "0%", "100%"]));
                let limit =
                    self.any(json!([{"minAvailable": amount}, {"maxUnavailable": amount}, {}]));
                let optional = json!({"selector": self.selector(), "unhealthyPodEvictionPolicy": "AlwaysAllow"});
                let status = json!({
                    "observedGeneration": 1, "disruptionsAllowed": 2, "currentHealthy": 3, "desiredHealthy": 4,
                    "expectedPods": 5, "disruptedPods": {"p": "2026-01-02T03:04:05Z"},
                    "conditions": [{
                        "type": "DisruptionAllowed", "status": "False", "reason": "InsufficientPods",
                        "message": "", "lastTransitionTime": "2026-01-02T03:04:06Z",
                    }],
                });
                (with(limit, self.some(optional)), self.some(status))
            }
            Kind::VolumeClaim => {
                let spec =
                    json!({"accessModes": modes, "resources": {"requests": {"storage": "1Gi"}}});
                let optional =
                    with(volume, json!({"volumeName": "v", "selector": self.selector()}));
                (with(spec, self.some(optional)), self.some(json!({"phase": "Lost"})))
            }
            Kind::Volume => {
                let affinity = json!({"nodeAffinity": {"required": {"nodeSelectorTerms": [self.node_term()]}}});
                let sources = self.in_tree_disks().into_iter().chain([
                    with(json!({"local": {"path": "/v"}}), affinity),
                    json!({"hostPath": {"path": "/v"}}),
                    json!({"csi": {"driver": "d", "volumeHandle": "v"}}),
                ]);
                let spec = json!({"accessModes": modes, "capacity": {"storage": "1Gi"}});
                let optional = self.some(with(volume, json!({"claimRef": {"name": "c"}})));
                let spec = with(with(spec, self.any(sources.collect())), optional);
                (spec, self.some(json!({"phase": "Bound"})))
            }
            Kind::StorageClass => {
                let term =
                    json!({"matchLabelExpressions": [{"key": "zone", "values": ["a", "b"]}]});
                let optional = json!({"volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": [term]});
                return (with(json!({"provisioner": "d"}), self.some(optional)), json!({}));
            }
            Kind::CsiNode => {
                let limit = self.any(json!([null, {}, {"count": 0}, {"count": 9}]));
                let keys = self.some(json!(["example.com/rack"]));
                let driver =
                    json!({"name": "d", "nodeID": "n", "allocatable": limit, "topologyKeys": keys});
                (json!({"drivers": self.some(json!([driver]))}), json!({}))
            }
            Kind::VolumeAttachment => {
                let source = json!({"persistentVolumeName": "v"});
                (json!({"attacher": "d", "nodeName": "n", "source": source}), json!({}))
            }
            _ => (json!({}), json!({})),
        };
        (json!({"spec": spec}), status)
    }
}

#[tokio::test]
async fn every_built_in_kind_decodes_alike_from_the_api_servers_json_and_protobuf() {
    use Kind::*;
    let world = World::on(World::plane()).await;
    let overhead = json!({"podFixed": {"cpu": "250m"}});
    let class = json!({"kind": "RuntimeClass", "metadata": {"name": "heavy"}, "handler": "h", "overhead": overhead});
    world.create(&class).await;
    let (client, mut unreadable) = (world.plane.client(), 0);
    let workloads = [Pod, Node, DaemonSet, DisruptionBudget, Namespace];
    let storage = [VolumeClaim, Volume, StorageClass, CsiNode, VolumeAttachment];
    for (kind, seed) in [workloads, storage]
        .concat()
        .into_iter()
        .flat_map(|kind| (0..CASES).map(move |it| (kind, it)))
    {
        let (random, name) = (Generator(Rng::with_seed(seed).into()), format!("case-{seed}"));
        let (resource, (fields, status)) = (kind.resource_type(), random.object(kind));
        let object =
            with(json!({"kind": resource.kind, "metadata": random.metadata(&name)}), fields);
        let made = world.create(&object).await;
        if status != json!({}) {
            world
                .patch(&resource.plural, &format!("{name}/status"), &json!({"status": status}))
                .await;
        }
        if object["metadata"]["finalizers"].is_array() && seed.is_multiple_of(4) {
            world.delete(&resource.plural, &name).await;
        }
        let namespace = made["metadata"]["namespace"].as_str().unwrap_or_default();
        let read = async |media_type: &str| {
            let url = format!("{}/{name}", resource.requests(namespace).url_path);
            let request = Request::get(url).header(ACCEPT, media_type).body(Vec::new().into());
            let reply = client.send(request.unwrap()).await.unwrap();
            reply.into_body().collect_bytes().await.unwrap().to_vec()
        };
        let json = String::from_utf8(read("application/json").await).unwrap();
        let decoded =
            kind.decode_protobuf(read("application/vnd.kubernetes.protobuf").await).unwrap();
        assert_eq!(decoded, kind.decode(&json).unwrap(), "{json}");
        assert_eq!(decoded.meta().name, name);
        unreadable += usize::from(decoded.meta().unreadable.is_some());
    }
    assert!((1..CASES as usize).contains(&unreadable), "{unreadable}");
}

/// With an etcd that lets the API server stream lists, this streams. Otherwise it reads pages.
#[tokio::test]
async fn a_long_listing_and_an_expired_watch_in_protobuf_lose_no_pod() {
    let world = World::on(World::plane()).await;
    let create = async |index: usize| {
        let spec = json!({"containers": [container("1")]});
        world
            .create(
                &json!({"kind": "Pod", "metadata": {"name": format!("p{index}")}, "spec": spec}),
            )
            .await
    };
    for index in 0..520 {
        create(index).await;
    }
    let (proxy, cluster) = (world.plane.proxy().await.unwrap(), Cluster::new([Kind::Pod]));
    let watches = Watches::new(proxy.client(), cluster.clone(), Timeouts::default(), None);
    let follower = tokio::spawn(async move { watches.follow(Kind::Pod).await });
    let count = || cluster.view().all::<Pod>().count();
    until("the listing", async || cluster.is_synced()).await;
    assert_eq!(count(), 520);
    create(520).await;
    until("the new pod", async || count() == 521).await;

    let held = proxy.on(|it| it.is(Verb::List, "pods")).hold();
    proxy.expire_watches(|_| true);
    until("the watch to expire", async || !cluster.is_synced()).await;
    world.delete("pods", "p0").await;
    held.release();
    until("the second listing", async || cluster.is_synced() && count() == 520).await;
    // A watch that merely broke would have resumed, without a listing.
    assert_eq!(proxy.count(|it| it.uri.contains("sendInitialEvents")), 2);
    follower.abort();
}
