//! A cluster's objects, read once from its API server or from a dump, whatever manages its nodes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cluster_state::{Cached, Cluster, Kind, Object, Timeouts, Watches};
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, ClaimSpec, Deployment, Key, Node, Pod, Pool, Stage, keys};
use lifecycle_core::{Meta, names};

use super::kinds::{FURTHER_KINDS, WORKLOAD_KINDS};
use crate::{Error, runtime::Discovery};

const CONTROL_PLANE: [&str; 2] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
/// How managed node groups say that a node is spot capacity.
pub const SPOT_LABELS: [(&str, &str); 3] = [
    ("eks.amazonaws.com/capacityType", "SPOT"),
    ("cloud.google.com/gke-spot", "true"),
    ("kubernetes.azure.com/scalesetpriority", "spot"),
];

/// Whether the Node is no machine of its own, as with Fargate or a virtual kubelet.
pub fn is_virtual(node: &Node) -> bool {
    let label = |key| node.meta.labels.get(key);
    label("eks.amazonaws.com/compute-type") == Some("fargate")
        || label("type") == Some("virtual-kubelet")
        || node.has_taint("virtual-kubelet.io/provider")
}

/// The objects that `joiner plan` needs. One that is added again replaces the earlier copy.
#[derive(Clone, Default)]
pub struct ClusterCopy(BTreeMap<(Kind, String, String), Object>);

fn kinds() -> impl Iterator<Item = Kind> {
    [Kind::Node, Kind::Pod, Kind::DisruptionBudget, Kind::NodeOverlay, Kind::PoolState]
        .into_iter()
        .chain(FURTHER_KINDS)
        .chain(WORKLOAD_KINDS)
}

/// Holds the Nodes that no pool describes, and repacks. It is a Provisioner, which needs no class.
pub(super) fn assumed_pool() -> Pool {
    let mut pool = Pool::new(ApiVersion::V1Alpha5, Meta::named("assumed"));
    (pool.wants_repacking, pool.empty_after) = (true, Some(Duration::ZERO));
    pool
}

impl ClusterCopy {
    /// Only lists. Nodes, pods and PodDisruptionBudgets are required. Any other kind that the user
    /// may not list is left out with a warning.
    pub async fn read(client: kube::Client) -> Result<Self, Error> {
        let (cluster, timeouts) = (Cluster::new([]), Timeouts::default());
        let mut all: Vec<_> = kinds().collect();
        // Only the claims say which nodes keep room for buffers.
        let buffers = Kind::CapacityBuffer.resource_type();
        let has_buffers = Discovery::new(&client, timeouts.request).serves(&buffers).await?;
        for &version in ApiVersion::ALL {
            let installed = Discovery::new(&client, timeouts.request).kinds(version).await?;
            let is_read = |kind: &Kind| matches!(kind, Kind::Pool(_)) || has_buffers;
            all.extend(installed.into_iter().filter(is_read));
        }
        let watches = Watches::new(client.clone(), cluster.clone(), timeouts, None);
        for kind in all {
            match watches.refresh(kind).await {
                Err(error)
                    if error.code() == Some(403)
                        && FURTHER_KINDS.iter().chain(&WORKLOAD_KINDS).any(|it| *it == kind) =>
                {
                    tracing::warn!("{error}");
                }
                Err(error)
                    if matches!(kind, Kind::NodeOverlay | Kind::PoolState | Kind::Claim(_))
                        && matches!(error.code(), Some(403 | 404)) =>
                {
                    if Discovery::new(&client, timeouts.request)
                        .serves(&kind.resource_type())
                        .await?
                    {
                        tracing::warn!("{error}");
                    }
                }
                outcome => outcome?,
            }
        }
        let (view, mut copy) = (cluster.view(), Self::default());
        view.objects().for_each(|object| copy.put(object.clone()));
        Ok(copy)
    }

    /// Adds an object of `kind`, unless a plan has no use for that kind.
    pub fn add(&mut self, kind: &str, json: &str) -> Result<(), String> {
        let mut all = kinds()
            .chain(ApiVersion::ALL.iter().flat_map(|it| [Kind::Pool(*it), Kind::Claim(*it)]));
        let Some(kind) = all.find(|it| it.resource_type().kind == kind) else { return Ok(()) };
        let object = kind.decode(json).map_err(|error| error.to_string())?;
        object.meta().unreadable.as_deref().map_or(Ok(()), |cause| Err(cause.to_owned()))?;
        self.put(object);
        Ok(())
    }

    /// Adds a pool.
    pub fn add_pool(&mut self, pool: Pool) {
        self.put(Object::Pool(Arc::new(pool)));
    }

    fn put(&mut self, mut object: Object) {
        if let Object::Node(node) = &mut object {
            let Node { meta: Meta { labels, .. }, allocatable, .. } = Arc::make_mut(node);
            let is_spot = SPOT_LABELS.iter().any(|(key, value)| labels.get(key) == Some(value));
            if !labels.contains(keys::CAPACITY_TYPE) {
                labels.set(keys::CAPACITY_TYPE, if is_spot { "spot" } else { "on-demand" });
            }
            if !labels.contains(names::INSTANCE_TYPE) {
                let [cpu, memory] = ["cpu", "memory"].map(|name| allocatable.amount(name));
                labels.set(names::INSTANCE_TYPE, format!("{cpu}-cpu-{memory}"));
            }
        }
        let Meta { namespace, name, .. } = object.meta().clone();
        self.0.insert((object.kind(), namespace, name), object);
    }

    /// Its objects of one type, by namespace and name.
    pub fn all<T: Cached>(&self) -> impl Iterator<Item = &Arc<T>> {
        self.0.values().filter_map(T::of)
    }

    /// Its pools, or one that allows everything if it has none.
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        let pools = self
            .0
            .values()
            .filter_map(|it| if let Object::Pool(pool) = it { Some(pool) } else { None });
        let pools: Vec<_> = pools.cloned().collect();
        if pools.is_empty() { vec![Arc::new(assumed_pool())] } else { pools }
    }

    /// A cache of its objects as they are.
    pub(super) fn cache(&self) -> Cluster {
        let cluster = Cluster::new([]);
        // The overlays are in the plan's catalogues already, and must not be applied twice.
        let objects =
            self.0.values().filter(|it| !matches!(it.kind(), Kind::NodeOverlay | Kind::Claim(_)));
        objects.for_each(|object| cluster.observe(object.clone()));
        cluster
    }

    /// A cache in which Joiner has taken over: each Node of a pool has an initialized claim. The
    /// assumed pool has the other Nodes, except virtual ones and those of the control plane.
    pub(super) fn adopted(&self, now: Timestamp) -> Cluster {
        let cluster = Cluster::new([]);
        let pool_of = |node: &Node| {
            let key = Key::of_pool(&node.meta.labels)?;
            self.0
                .contains_key(&(Kind::Pool(key.version), String::new(), key.name.clone()))
                .then_some(key)
        };
        let assumed = assumed_pool();
        let rooms = self.0.values().filter_map(|it| {
            let Object::Claim(claim) = it else { return None };
            Some((&claim.status.node_name, claim.meta.annotations.get(keys::BUFFER_ROOM)?))
        });
        let rooms: BTreeMap<_, _> = rooms.collect();
        for object in self.0.values().filter(|it| !matches!(it, Object::Claim(_))) {
            let Object::Node(node) = object else {
                cluster.observe(with_deployment(object.clone()));
                continue;
            };
            let is_worker = !CONTROL_PLANE.iter().any(|key| node.meta.labels.contains(key));
            let pool = pool_of(node).or((is_worker && !is_virtual(node)).then(|| assumed.key()));
            let mut node = Node::clone(node);
            (node.provider_id, node.meta.owners) =
                (format!("plan://{}", node.meta.name), Vec::new());
            if let Some(pool) = pool {
                let mut meta = Meta::named(&node.meta.name);
                meta.labels = node.meta.labels.clone();
                meta.labels.retain(|key, _| ![keys::NODE_POOL, keys::PROVISIONER].contains(&key));
                meta.labels.set(pool.version.pool_label(), pool.name.as_str());
                if let Some(room) = rooms.get(&node.meta.name) {
                    meta.annotations.set(keys::BUFFER_ROOM, *room);
                }
                let mut claim = Claim::new(pool.version, meta, ClaimSpec::default());
                claim.record_instance(&node.provider_id);
                for stage in [Stage::Launched, Stage::Registered, Stage::Initialized] {
                    claim.mark_reached(stage, now);
                }
                cluster.observe(Object::Claim(Arc::new(claim)));
            }
            cluster.observe(Object::Node(Arc::new(node)));
        }
        // A copy that has only pods still shows their Deployments.
        let pods: Vec<_> = cluster.view().all::<Pod>().cloned().collect();
        for workload in pods.iter().filter_map(|it| it.workload()) {
            let (namespace, name, view) = (workload.namespace, workload.name, cluster.view());
            if workload.kind == "Deployment" && view.get::<Deployment>(namespace, name).is_none() {
                let (mut meta, replicas) = (Meta::named(name), view.pods_of(workload).count());
                meta.namespace = namespace.into();
                drop(view);
                cluster.observe(Object::Deployment(Arc::new(Deployment::new(meta, replicas))));
            }
        }
        cluster.observe(Object::Pool(Arc::new(assumed)));
        cluster
    }
}

/// A ReplicaSet's pods always have labels, and one of them shows its Deployment. Where a dump has
/// lost them all, the ReplicaSet is taken for a Deployment's, as nearly every one is.
fn with_deployment(mut object: Object) -> Object {
    if let Object::Pod(pod) = &mut object
        && pod.meta.labels.is_empty()
    {
        let owners = Arc::make_mut(pod).meta.owners.iter_mut();
        owners.filter(|it| it.kind == "ReplicaSet").for_each(|it| it.kind = "Deployment".into());
    }
    object
}
