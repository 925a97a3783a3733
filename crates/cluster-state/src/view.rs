//! The cached objects at one moment, with their indexes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
};

use lifecycle_api::{
    ApiVersion, Claim, DisruptionBudget, Key, Node, Pod, Pool, PoolState, Workload, keys,
    storage::{Volume, VolumeAttachment},
};
use lifecycle_core::Meta;

use crate::{
    Cached, Change, Kind, Object, Totals,
    compact::Compactor,
    index::Index,
    table::{self, Table},
    totals,
};

/// The records of one pool that this process has changed and not stored yet. `None` is a removal.
pub type UnsavedRecords = BTreeMap<&'static str, Option<String>>;

/// The cached objects at one moment. Updates wait while it is held, so hold it briefly.
#[derive(Debug, Default)]
pub struct View {
    tables: BTreeMap<Kind, Table>,
    nodes_by_id: Index<Box<str>, Node>,
    claims_by_id: Index<Box<str>, Claim>,
    claims_by_pool: Index<Key, Claim>,
    pods_by_node: Index<Box<str>, Pod>,
    pods_by_workload: Index<u64, Pod>,
    unbound_daemons: Index<Box<str>, Pod>,
    volumes_by_host: Index<Box<str>, Volume>,
    budgets_by_label: Index<u64, DisruptionBudget>,
    attachments_by_node: Index<Box<str>, VolumeAttachment>,
    totals: HashMap<Key, Totals>,
    pub(crate) unsaved: BTreeMap<String, UnsavedRecords>,
    pub(crate) unserved: BTreeSet<Kind>,
    pub(crate) compactor: Compactor,
}

impl View {
    pub(crate) fn object(&self, kind: Kind, namespace: &str, name: &str) -> Option<&Object> {
        self.tables.get(&kind)?.get(namespace, name)
    }

    fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.tables.get(&kind).into_iter().flat_map(Table::objects)
    }

    /// The object of this name; `namespace` is empty for a cluster-scoped kind.
    pub fn get<T: Cached>(&self, namespace: &str, name: &str) -> Option<&Arc<T>> {
        T::of(self.object(T::KIND, namespace, name)?)
    }

    /// Whether the cache has a later version of the object than the one with `meta`.
    pub fn has_newer(&self, kind: Kind, meta: &Meta) -> bool {
        let version = |meta: &Meta| table::version(&meta.resource_version);
        self.object(kind, &meta.namespace, &meta.name)
            .is_some_and(|it| version(it.meta()) > version(meta))
    }

    /// All objects of a type, in no order.
    pub fn all<T: Cached>(&self) -> impl Iterator<Item = &Arc<T>> {
        self.of_kind(T::KIND).filter_map(T::of)
    }

    /// The objects of all kinds, in no order.
    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.tables.values().flat_map(Table::objects)
    }

    /// The objects with a field that did not decode.
    pub fn unreadable(&self) -> impl Iterator<Item = &Object> {
        self.objects().filter(|object| object.meta().unreadable.is_some())
    }

    /// The Node of this name.
    pub fn node(&self, name: &str) -> Option<&Arc<Node>> {
        Node::of(self.object(Kind::Node, "", name)?)
    }

    /// The claim with this key.
    pub fn claim(&self, key: &Key) -> Option<&Arc<Claim>> {
        as_claim(self.object(Kind::Claim(key.version), "", &key.name)?)
    }

    /// The claims of both versions, in no order.
    pub fn claims(&self) -> impl Iterator<Item = &Arc<Claim>> {
        ApiVersion::ALL.iter().flat_map(|v| self.of_kind(Kind::Claim(*v))).filter_map(as_claim)
    }

    /// The pool with this key.
    pub fn pool(&self, key: &Key) -> Option<&Arc<Pool>> {
        as_pool(self.object(Kind::Pool(key.version), "", &key.name)?)
    }

    /// The pools of both versions, in no order.
    pub fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        ApiVersion::ALL.iter().flat_map(|v| self.of_kind(Kind::Pool(*v))).filter_map(as_pool)
    }

    /// The pool's PoolState, if it has one.
    pub fn state_of(&self, pool: &Pool) -> Option<&Arc<PoolState>> {
        let state = self.get::<PoolState>("", &PoolState::name_for(&pool.key()));
        state.filter(|it| it.belongs_to(&pool.meta.uid))
    }

    /// What [`Cluster::edit_unsaved`](crate::Cluster::edit_unsaved) holds for the pool.
    pub fn unsaved(&self, pool: &Pool) -> Option<&UnsavedRecords> {
        self.unsaved.get(&pool.meta.uid)
    }

    /// The claims that have this pool's label, by name.
    pub fn claims_in(&self, pool: &Key) -> impl Iterator<Item = &Arc<Claim>> + Clone + use<'_> {
        self.claims_by_pool.get(pool)
    }

    /// The claims that name this provider ID in their status, launch record or link.
    pub fn claims_with_id(&self, provider_id: &str) -> impl Iterator<Item = &Arc<Claim>> + use<'_> {
        self.claims_by_id.get(provider_id)
    }

    /// The Nodes with this provider ID. An empty ID matches none.
    pub fn nodes_with_id(&self, provider_id: &str) -> impl Iterator<Item = &Arc<Node>> + use<'_> {
        self.nodes_by_id.get(provider_id)
    }

    /// The Nodes of `claim`: normally one, or none yet.
    pub fn nodes_of<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = &'a Arc<Node>> {
        let nodes = self.nodes_with_id(claim.provider_id().unwrap_or_default());
        nodes.filter(|node| !self.belongs_elsewhere(node, claim))
    }

    /// The claim of `node`. Of several, its owner comes first, then one that is not deleting.
    pub fn claim_of(&self, node: &Node) -> Option<&Arc<Claim>> {
        let owner = node.owning_claim().map(|(_, uid)| uid);
        self.claims_with_id(&node.provider_id)
            .filter(|claim| !self.belongs_elsewhere(node, claim))
            .min_by_key(|claim| (owner != Some(&claim.meta.uid), claim.meta.is_deleting()))
    }

    /// Clouds reuse machine IDs, so a Node with a claim's provider ID may be another claim's.
    fn belongs_elsewhere(&self, node: &Node, claim: &Claim) -> bool {
        let Some((owner, _)) = node.owning_claim() else { return false };
        if node.meta.annotations.contains(keys::LAUNCHED_FOR) {
            return node.instance_uid() != Some(claim.instance_uid());
        }
        owner.name != claim.meta.name && (node.meta.is_deleting() || self.claim(&owner).is_some())
    }

    /// The pods bound to this Node, by name.
    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Arc<Pod>> + Clone + use<'_> {
        self.pods_by_node.get(node)
    }

    /// The pods that are bound to no Node, by name.
    pub fn unbound_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods_on("")
    }

    /// The pods of a workload that have not finished, by name. Daemons are left out.
    pub fn pods_of<'a>(
        &'a self,
        workload: Workload<'a>,
    ) -> impl Iterator<Item = &'a Arc<Pod>> + Clone {
        let pods = self.pods_by_workload.get(&hash(workload));
        pods.filter(move |pod| pod.workload() == Some(workload))
    }

    /// The daemon pods that are meant for this Node, and are not bound to it yet.
    pub fn daemons_pending_on(&self, node: &str) -> impl Iterator<Item = &Arc<Pod>> + use<'_> {
        self.unbound_daemons.get(node)
    }

    /// The volumes whose [`bound_host`](Volume::bound_host) is this one.
    pub fn volumes_on(&self, host: &str) -> impl Iterator<Item = &Arc<Volume>> + use<'_> {
        self.volumes_by_host.get(host)
    }

    /// The PodDisruptionBudgets that select this pod.
    pub fn budgets_of<'a>(
        &'a self,
        pod: &'a Pod,
    ) -> impl Iterator<Item = &'a Arc<DisruptionBudget>> {
        let labels = pod.meta.labels.iter().map(Some).chain([None]);
        let keys = labels.map(|label| budget_key(&pod.meta.namespace, label));
        keys.flat_map(|key| self.budgets_by_label.get(&key)).filter(|budget| budget.covers(pod))
    }

    /// The VolumeAttachments of this Node, by name.
    pub fn attachments_on(
        &self,
        node: &str,
    ) -> impl Iterator<Item = &Arc<VolumeAttachment>> + Clone + use<'_> {
        self.attachments_by_node.get(node)
    }

    /// False for a kind whose CRD is missing or ignored. The cache then has no object of that kind,
    /// which is no evidence that one was deleted.
    pub fn is_served(&self, kind: Kind) -> bool {
        !self.unserved.contains(&kind)
    }

    /// This pool's node count and capacity.
    pub fn totals(&self, pool: &Key) -> Totals {
        self.totals.get(pool).cloned().unwrap_or_default()
    }

    pub(crate) fn table(&mut self, kind: Kind) -> &mut Table {
        self.tables.entry(kind).or_default()
    }

    /// Replaces or removes one object, and keeps the indexes and the sums in step.
    pub(crate) fn replace(&mut self, before: Option<Object>, mut after: Option<Object>) -> Change {
        after.iter_mut().for_each(|object| self.compactor.compact(object));
        let mut machines: Vec<_> = before.iter().chain(&after).filter_map(Machine::of).collect();
        machines.dedup();
        let mut pools = Vec::new();
        self.count(&machines, false, &mut pools);
        if let Some(before) = &before {
            self.index(before, false);
            self.table(before.kind()).take(before.meta());
        }
        if let Some(after) = &after {
            self.index(after, true);
            self.table(after.kind()).put(after.clone());
        }
        self.count(&machines, true, &mut pools);
        pools.dedup();
        Change { before, after, pools }
    }

    fn index(&mut self, object: &Object, is_member: bool) {
        match object {
            Object::Node(node) => {
                let id = Some(node.provider_id.as_str()).filter(|id| !id.is_empty());
                self.nodes_by_id.set_member(id.map(Into::into), node, is_member);
            }
            Object::Claim(claim) => {
                self.claims_by_id.set_member(claim.provider_id().map(Into::into), claim, is_member);
                self.claims_by_pool.set_member(claim.pool_key(), claim, is_member);
            }
            Object::Pod(pod) => {
                self.pods_by_node.set_member(Some(pod.node_name.as_str().into()), pod, is_member);
                let workload = pod.workload().filter(|_| pod.is_workload());
                self.pods_by_workload.set_member(workload.map(hash), pod, is_member);
                let target = pod.daemon_target().filter(|_| pod.node_name.is_empty());
                self.unbound_daemons.set_member(target.map(Into::into), pod, is_member);
            }
            Object::Volume(it) => {
                self.volumes_by_host.set_member(it.bound_host().map(Into::into), it, is_member);
            }
            Object::DisruptionBudget(budget) => {
                let key = budget_key(&budget.meta.namespace, budget.required_label());
                self.budgets_by_label.set_member(Some(key), budget, is_member);
            }
            Object::VolumeAttachment(attachment) => {
                let node = attachment.node_name().into();
                self.attachments_by_node.set_member(Some(node), attachment, is_member);
            }
            _ => {}
        }
    }

    fn count(&mut self, machines: &[Machine<'_>], is_added: bool, touched: &mut Vec<Key>) {
        for machine in machines {
            let share = match *machine {
                Machine::WithId(id) => {
                    totals::share(self.claims_with_id(id), self.nodes_with_id(id))
                }
                Machine::BareNode(name) => {
                    let node = self.node(name).filter(|node| node.provider_id.is_empty());
                    totals::share(std::iter::empty(), node.into_iter())
                }
            };
            let Some((pool, share)) = share else { continue };
            let totals = self.totals.entry(pool.clone()).or_default();
            totals.apply(&share, is_added);
            if *totals == Totals::default() {
                self.totals.remove(&pool);
            }
            touched.push(pool);
        }
    }
}

/// Identifies a machine, so that it is counted once however many objects describe it.
#[derive(PartialEq)]
enum Machine<'a> {
    WithId(&'a str),
    BareNode(&'a str),
}

impl<'a> Machine<'a> {
    fn of(object: &'a Object) -> Option<Self> {
        match object {
            Object::Node(node) if node.provider_id.is_empty() => {
                Some(Self::BareNode(&node.meta.name))
            }
            Object::Node(node) => Some(Self::WithId(&node.provider_id)),
            Object::Claim(claim) => claim.provider_id().map(Self::WithId),
            _ => None,
        }
    }
}

/// A budget is indexed by a label that all its pods have, so a pod is compared with only a few.
fn budget_key(namespace: &str, label: Option<(&str, &str)>) -> u64 {
    hash((namespace, label))
}

fn hash(key: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(key)
}

fn as_claim(object: &Object) -> Option<&Arc<Claim>> {
    if let Object::Claim(claim) = object { Some(claim) } else { None }
}

fn as_pool(object: &Object) -> Option<&Arc<Pool>> {
    if let Object::Pool(pool) = object { Some(pool) } else { None }
}
