//! Removes machines. Deleting a claim or its Node deletes the other. The Node is drained, the
//! instance is deleted, and only then are the finalizers removed.

mod draining;
mod evictions;
pub(crate) mod failure;
mod perform;
mod state;
pub(crate) mod teardown;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::Arc, time::Duration};

use cluster_state::{Change, Kind, Object, View};
use futures::FutureExt;
use lifecycle_api::{ApiVersion, Claim, Node, keys};

use self::{
    evictions::Evictions,
    perform::Removal,
    state::{Subject, Termination},
};
use crate::{
    Controller, Error, clock,
    rules::{interruption::until_confirmed, restore},
    runtime::{Backoff, Cloud, Context, Event, Queue, Requeue, Snapshot, definition::*, run_all},
};

pub(crate) static DEF: ControllerDef = ControllerDef {
    id: Controller::Termination,
    watches: &[
        CLAIMS,
        POOLS,
        Kind::Node,
        Kind::Pod,
        Kind::DisruptionBudget,
        Kind::VolumeAttachment,
        Kind::VolumeClaim,
        Kind::Deployment,
        Kind::StatefulSet,
        Kind::Job,
        Kind::Service,
        Kind::ResourceQuota,
    ],
    keys: None,
    rbac: &[
        ("claims", &["create", "patch", "delete"]),
        ("claims/finalizers", &["update"]),
        ("claims/status", &["patch"]),
        ("nodes", &["get", "patch", "delete"]),
        ("nodes/status", &["patch"]),
        ("pods", &["get", "patch", "delete"]),
        ("pods/eviction", &["create"]),
    ],
    calls: &[Call::Delete],
    flags: &[
        GC_GRACE,
        Flag(
            "min-drain-time",
            Field::Time(|s| &mut s.min_drain_time, Duration::ZERO),
            "How long a drain lasts at least",
        ),
    ],
    gauges: |_, _, _| (),
    run: Run::TaskWithCloud(|context, cloud| run(context, cloud).boxed()),
};

/// A call may wait minutes for its cloud, and must not hold up other machines meanwhile.
const WORKERS: usize = 1000;
/// No watch event marks the return of a CRD that has no objects, so that is polled.
const CRD_RECHECK: Duration = Duration::from_secs(10);

async fn run(context: &Context, cloud: Cloud) -> Infallible {
    let (queue, eviction_queue) = (Queue::new("termination", WORKERS), Queue::new("eviction", 20));
    let cloud_poll = Duration::from_secs(5);
    let termination = Termination {
        context,
        cloud,
        evictions: Evictions::new(context, eviction_queue.trigger()),
        trigger: queue.trigger(),
        lookups: Backoff::new(Duration::from_millis(500), cloud_poll),
        deletions: Backoff::new(Duration::from_millis(200), cloud_poll),
        throttled: Backoff::new(Duration::from_secs(1), Duration::from_mins(1)),
    };
    let trigger = queue.trigger();
    let _subscription =
        context.cluster.subscribe(move |view, change| trigger.all(affected(view, change)));
    {
        let view = context.cluster.view();
        termination.trigger.all(view.claims().filter_map(|claim| deleting_claim(claim)));
        termination.trigger.all(view.all::<Node>().filter_map(|node| deleting_node(node)));
    }
    run_all!(
        queue.run(context, |subject| termination.reconcile(subject)),
        eviction_queue.run(context, |pod| termination.evictions.reconcile(pod))
    )
}

fn deleting_claim(claim: &Claim) -> Option<Subject> {
    claim.meta.is_deleting().then(|| Subject::Claim(claim.key()))
}

fn deleting_node(node: &Node) -> Option<Subject> {
    node.meta.is_deleting().then(|| Subject::Node(node.meta.name.clone()))
}

fn affected(view: &View, change: &Change) -> Vec<Subject> {
    let of_machine = |id: &str| {
        let claims = view.claims_with_id(id).filter_map(|claim| deleting_claim(claim));
        claims.chain(view.nodes_with_id(id).filter_map(|node| deleting_node(node)))
    };
    let of_node =
        |name: &str| view.node(name).into_iter().flat_map(|node| of_machine(&node.provider_id));
    match change.objects().last() {
        Some(Object::Claim(claim)) => deleting_claim(claim)
            .into_iter()
            .chain(of_machine(claim.provider_id().unwrap_or_default()))
            .collect(),
        Some(Object::Node(node)) => {
            deleting_node(node).into_iter().chain(of_machine(&node.provider_id)).collect()
        }
        Some(Object::Pod(pod)) => of_node(&pod.node_name).collect(),
        Some(Object::VolumeAttachment(attachment)) => of_node(attachment.node_name()).collect(),
        _ => Vec::new(),
    }
}

/// What a reconcile has to do.
enum Work {
    TearDown(Option<Arc<Claim>>, Vec<Arc<Node>>),
    DeleteClaim(Arc<Claim>),
    /// The Node's claim cannot be read. Kubernetes itself deletes a Node whose owner is gone, so
    /// this deletion is no evidence that anyone wants the machine removed.
    AwaitCrd(Arc<Node>, ApiVersion),
    /// Creates the successor of a restored claim, and releases that one without its machine.
    HandOver(Arc<Claim>, Box<Claim>),
    KeepRestored(Arc<Node>),
}

fn work(at: Snapshot<'_>, subject: &Subject, cluster_id: &str) -> Option<Work> {
    let Snapshot { view, scope, .. } = at;
    let is_held =
        |meta: &lifecycle_core::Meta| meta.is_deleting() && meta.has_finalizer(keys::FINALIZER);
    match subject {
        Subject::Claim(key) => {
            let claim =
                view.claim(key).filter(|c| c.meta.is_deleting() && scope.owns_claim(view, c))?;
            if let Some(successor) = restore::successor(view, claim, cluster_id) {
                return is_held(&claim.meta)
                    .then(|| Work::HandOver(claim.clone(), successor.into()));
            }
            let nodes: Vec<_> = view.nodes_of(claim).cloned().collect();
            let has_finalizer =
                is_held(&claim.meta) || nodes.iter().any(|node| is_held(&node.meta));
            has_finalizer.then(|| Work::TearDown(Some(claim.clone()), nodes))
        }
        Subject::Node(name) => {
            let node =
                view.node(name).filter(|node| is_held(&node.meta) && scope.owns_node(node))?;
            match view.claim_of(node) {
                None => Some(match node.claim_version() {
                    Some(version) if !view.is_served(Kind::Claim(version)) => {
                        Work::AwaitCrd(node.clone(), version)
                    }
                    _ if restore::has_former_owner(view, node) => Work::KeepRestored(node.clone()),
                    _ => Work::TearDown(None, vec![node.clone()]),
                }),
                Some(claim) if claim.meta.is_deleting() || !scope.owns_claim(view, claim) => None,
                _ if restore::has_former_owner(view, node) => {
                    Some(Work::KeepRestored(node.clone()))
                }
                Some(claim) => Some(Work::DeleteClaim(claim.clone())),
            }
        }
    }
}

impl Termination<'_> {
    async fn reconcile(&self, subject: Subject) -> Result<Requeue, Error> {
        match self.context.snapshot(|at| work(at, &subject, &self.cloud.info.cluster_id)) {
            Some(Work::TearDown(claim, nodes)) => {
                let (resumed, now) = (self.context.resumed(), clock::now());
                match claim.as_ref().and_then(|it| until_confirmed(it, resumed, now)) {
                    Some(left) => Ok(Requeue::After(left)),
                    None => Removal::reconcile(self, subject, claim, nodes).await,
                }
            }
            Some(Work::DeleteClaim(claim)) => {
                self.context.api.delete_claim(&claim).await.map(|()| Requeue::Never)
            }
            Some(Work::AwaitCrd(node, version)) => {
                let message = format!(
                    "the Node and its machine are kept, because the {} CRD is missing or left out by --api; install it, or delete the machine and remove the finalizer {} yourself",
                    version.claim_kind(),
                    keys::FINALIZER
                );
                self.context.events.publish(Event::warning(&node, "ClaimNotServed", message));
                Ok(Requeue::After(CRD_RECHECK))
            }
            Some(Work::HandOver(claim, successor)) => {
                match self.context.api.create_claim(&successor).await {
                    Err(error) if error.code() != Some(409) => return Err(error),
                    _ => {}
                }
                let mut released = Claim::clone(&claim);
                released.meta.remove_finalizer(keys::FINALIZER);
                self.context.api.update_claim(&claim, &released).await?;
                let (claim, successor) = (&claim.meta.name, &successor.meta.name);
                tracing::info!(claim, successor, "kept the machine of a restored claim");
                Ok(Requeue::Never)
            }
            Some(Work::KeepRestored(node)) => {
                let message = format!(
                    "the Node and its machine are kept, because Kubernetes deleted it for the owner reference from a backup; remove the finalizer {} and restart its kubelet, or delete its claim",
                    keys::FINALIZER
                );
                self.context.events.publish(Event::warning(&node, "RestoredWithOwner", message));
                Ok(Requeue::Never)
            }
            None => {
                self.lookups.forget(&subject);
                self.deletions.forget(&subject);
                self.throttled.forget(&subject);
                Ok(Requeue::Never)
            }
        }
    }
}
