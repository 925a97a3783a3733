//! The objects that exist at one moment.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use crate::{Kind, Object};

type ByName = BTreeMap<String, Arc<Value>>;

/// The latest copy of each object.
#[derive(Debug, Clone, Default)]
pub struct Objects {
    by_kind: [ByName; Kind::ALL.len()],
    /// The workload pods of each Node.
    by_host: BTreeMap<String, ByName>,
}

impl Objects {
    /// Returns the version that was held before.
    pub fn apply(&mut self, kind: Kind, object: &Arc<Value>, is_gone: bool) -> Option<Arc<Value>> {
        let set = |held: &mut ByName, is_gone| match is_gone {
            true => held.remove(object.name()),
            false => held.insert(object.name().into(), object.clone()),
        };
        if kind == Kind::Pod && !object.host().is_empty() {
            let pods = self.by_host.entry(object.host().into()).or_default();
            set(pods, is_gone || !object.is_workload());
            if pods.is_empty() {
                self.by_host.remove(object.host());
            }
        }
        set(&mut self.by_kind[kind as usize], is_gone)
    }

    /// One object.
    pub fn get(&self, kind: Kind, name: &str) -> Option<&Arc<Value>> {
        self.by_kind[kind as usize].get(name)
    }

    /// The objects of one kind, in the order of their names.
    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Arc<Value>> {
        self.by_kind[kind as usize].values()
    }

    /// The claims of both API versions.
    pub fn claims(&self) -> impl Iterator<Item = &Arc<Value>> {
        self.all(Kind::NodeClaim).chain(self.all(Kind::Machine))
    }

    /// The claims of one pool.
    pub fn claims_of(&self, pool: &str) -> impl Iterator<Item = &Arc<Value>> {
        self.claims().filter(move |claim| claim.pool() == Some(pool))
    }

    /// The pools of both API versions.
    pub fn pools(&self) -> impl Iterator<Item = &Arc<Value>> {
        self.all(Kind::NodePool).chain(self.all(Kind::Provisioner))
    }

    /// The pool of a claim or a Node.
    pub fn pool_of(&self, claim: &Value) -> Option<&Arc<Value>> {
        let name = claim.pool()?;
        self.get(Kind::NodePool, name).or_else(|| self.get(Kind::Provisioner, name))
    }

    /// Whether the pool that owns a claim is gone, even if another has its name.
    pub(crate) fn has_lost_pool(&self, claim: &Value) -> bool {
        let (owners, pool) = (claim.items("/metadata/ownerReferences"), self.pool_of(claim));
        owners.iter().any(|owner| pool.is_none_or(|it| it.uid() != owner.text("/uid")))
    }

    /// The workload pods on a Node, with those that are stopping.
    pub fn workloads_on(&self, node: &str) -> impl Iterator<Item = &Arc<Value>> {
        self.by_host.get(node).into_iter().flat_map(BTreeMap::values)
    }

    /// The workload pods on a Node that have not been told to stop.
    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Arc<Value>> {
        self.workloads_on(node).filter(|pod| !pod.is_deleting())
    }
}
