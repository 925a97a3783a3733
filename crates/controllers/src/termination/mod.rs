//! Takes machines down. Deleting a claim or its Node deletes the other; the Node is drained, the
//! instance is deleted, and only then are the finalizers released.

pub(crate) mod drain;
mod emptying;
mod evictions;
pub(crate) mod teardown;
pub(crate) mod volumes;

use std::{convert::Infallible, fmt, sync::Arc, time::Duration};

use cluster_state::{Change, Object, View};
use lifecycle_api::{Claim, Key, Node, keys};

use self::{evictions::Evictions, teardown::Teardown};
use crate::{
    Error,
    runtime::{Cloud, Context, Next, Pacer, Queue, Trigger},
};

/// A call may wait minutes for its cloud, and must not hold up other machines meanwhile.
const WORKERS: usize = 1000;

/// A deleting object. A Node that has a claim is taken down by that claim's turns.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Subject {
    Claim(Key),
    Node(String),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Claim(Key { name, .. }) | Self::Node(name)) = self;
        f.write_str(name)
    }
}

struct Termination<'a> {
    context: &'a Context,
    cloud: Cloud,
    evictions: Evictions<'a>,
    trigger: Trigger<Subject>,
    /// Paces asking whether an instance still exists.
    lookups: Pacer<Subject>,
    /// Paces repeating the delete call.
    deletions: Pacer<Subject>,
}

pub(crate) async fn run(context: &Context, cloud: Cloud) -> Infallible {
    let (queue, eviction_queue) = (Queue::new("termination", WORKERS), Queue::new("eviction", 20));
    let cloud_poll = Duration::from_secs(5);
    let termination = Termination {
        context,
        cloud,
        evictions: Evictions::new(context, eviction_queue.trigger()),
        trigger: queue.trigger(),
        lookups: Pacer::new(Duration::from_millis(500), cloud_poll),
        deletions: Pacer::new(Duration::from_millis(200), cloud_poll),
    };
    let trigger = queue.trigger();
    let _subscription =
        context.cluster.subscribe(move |view, change| trigger.all(affected(view, change)));
    {
        let view = context.cluster.view();
        termination.trigger.all(view.claims().filter_map(|claim| deleting_claim(claim)));
        termination.trigger.all(view.all::<Node>().filter_map(|node| deleting_node(node)));
    }
    tokio::select! {
        never = queue.run(&context.cluster, |subject| termination.reconcile(subject)) => never,
        never = eviction_queue.run(&context.cluster, |pod| termination.evictions.reconcile(pod)) => never,
    }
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

/// What a turn has to do.
enum Work {
    TearDown(Option<Arc<Claim>>, Vec<Arc<Node>>),
    DeleteClaim(Arc<Claim>),
}

impl Termination<'_> {
    fn work(&self, subject: &Subject) -> Option<Work> {
        let (view, scope) = (self.context.cluster.view(), &self.context.scope);
        let is_held =
            |meta: &lifecycle_core::Meta| meta.is_deleting() && meta.has_finalizer(keys::FINALIZER);
        match subject {
            Subject::Claim(key) => {
                let claim = view
                    .claim(key)
                    .filter(|c| c.meta.is_deleting() && scope.owns_claim(&view, c))?;
                let nodes: Vec<_> = view.nodes_of(claim).cloned().collect();
                let is_ours_to_do =
                    is_held(&claim.meta) || nodes.iter().any(|node| is_held(&node.meta));
                is_ours_to_do.then(|| Work::TearDown(Some(claim.clone()), nodes))
            }
            Subject::Node(name) => {
                let node =
                    view.node(name).filter(|node| is_held(&node.meta) && scope.owns_node(node))?;
                match view.claim_of(node) {
                    None => Some(Work::TearDown(None, vec![node.clone()])),
                    Some(claim) if claim.meta.is_deleting() || !scope.owns_claim(&view, claim) => {
                        None
                    }
                    Some(claim) => Some(Work::DeleteClaim(claim.clone())),
                }
            }
        }
    }

    async fn reconcile(&self, subject: Subject) -> Result<Next, Error> {
        match self.work(&subject) {
            Some(Work::TearDown(claim, nodes)) => {
                Teardown::new(self, subject, claim, nodes).turn().await
            }
            Some(Work::DeleteClaim(claim)) => {
                self.context.api.delete_claim(&claim).await.map(|()| Next::Idle)
            }
            None => {
                self.lookups.forget(&subject);
                self.deletions.forget(&subject);
                Ok(Next::Idle)
            }
        }
    }
}
