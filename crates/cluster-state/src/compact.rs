//! Shrinks objects before they are cached. Replicas and the nodes of one pool differ in little but
//! their names, so most of their data can be shared.

use std::sync::Arc;

use lifecycle_api::{ClaimSpec, PodSpec};
use lifecycle_core::{Interner, MapInterner};

use crate::{Kind, Object};

#[derive(Debug, Default)]
pub(crate) struct Compactor {
    /// The only labels and annotations of Nodes and claims that are kept. With these, their
    /// finalizers are dropped too.
    pub(crate) kept_keys: Option<&'static [&'static str]>,
    maps: MapInterner,
    pod_specs: Interner<PodSpec>,
    claim_specs: Interner<ClaimSpec>,
}

impl Compactor {
    pub(crate) fn compact(&mut self, object: &mut Object) {
        let kept = match object.kind() {
            Kind::Node | Kind::Claim(_) => self.kept_keys,
            // Their annotations often hold their whole manifest.
            Kind::Deployment | Kind::StatefulSet | Kind::Job | Kind::Service => Some(&[][..]),
            _ => None,
        };
        let meta = object.meta_mut();
        if let Some(kept) = kept {
            for map in [&mut meta.labels, &mut meta.annotations] {
                *map = map.iter().filter(|(key, _)| kept.contains(key)).collect();
            }
            meta.finalizers.clear();
        }
        self.maps.share_labels(&mut meta.labels);
        self.maps.share_labels(&mut meta.annotations);
        meta.finalizers.shrink_to_fit();
        meta.owners.shrink_to_fit();
        match object {
            Object::Pod(pod) => {
                let pod = Arc::make_mut(pod);
                self.pod_specs.share(&mut pod.spec);
                pod.volume_claims.shrink_to_fit();
            }
            Object::Node(node) => {
                let node = Arc::make_mut(node);
                self.maps.share_resources(&mut node.capacity);
                self.maps.share_resources(&mut node.allocatable);
                node.taints.shrink_to_fit();
                node.conditions.shrink_to_fit();
            }
            Object::Claim(claim) => {
                let claim = Arc::make_mut(claim);
                self.claim_specs.share(&mut claim.spec);
                self.maps.share_resources(&mut claim.status.capacity);
                self.maps.share_resources(&mut claim.status.allocatable);
                claim.status.conditions.shrink_to_fit();
            }
            Object::Deployment(it) => self.pod_specs.share(&mut Arc::make_mut(it).template),
            Object::StatefulSet(it) => self.pod_specs.share(&mut Arc::make_mut(it).template),
            _ => {}
        }
    }
}
