//! Steers pending pods to their planned nodes: it nominates a closed Node's pods, and then opens it.
//!
//! A nomination only makes the scheduler try that node first, and keep the room. Losing one costs
//! money at most, so a failed write never keeps a Node closed. Nodes that open together would lose
//! their nominations, so each first gets a taint that only its own pods tolerate.

mod decide;
#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use cluster_state::{Change, Object};
use futures::{StreamExt, future::join_all, stream};
use lifecycle_api::{Node, Pod, keys};
use parking_lot::Mutex;
use tokio::time::timeout;

use self::decide::{Memory, Placed, Steps};
use super::{hints::Hints, placement::nomination_period, writes::Writer};
use crate::{
    Error, clock,
    rules::{steering, workloads},
    runtime::{Context, Queue, Requeue, report},
    simulation::{Demand, Simulation, on_blocking_thread},
    supply::{Purpose, Supply},
};

const PASS: &str = "steering";
/// Changes come in bursts, and each pass may solve.
const DELAY: Duration = Duration::from_millis(50);
/// Nodes are opened without the nominations that take longer than this.
const NOMINATION_TIMEOUT: Duration = Duration::from_secs(2);
/// Tolerations are few, and an API server that is this slow with them delays the scheduler too.
const TOLERATION_TIMEOUT: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 32;

pub(super) struct Steering<'a> {
    context: &'a Context,
    hints: &'a Hints,
    writer: &'a Writer<'a>,
    memory: Mutex<Memory>,
    /// Whether a Node is closed or has just been opened. Otherwise no change of a pod matters.
    is_active: Arc<AtomicBool>,
}

impl<'a> Steering<'a> {
    pub(super) fn new(context: &'a Context, hints: &'a Hints, writer: &'a Writer<'a>) -> Self {
        Self { context, hints, writer, memory: Mutex::default(), is_active: Arc::default() }
    }

    pub(super) async fn run(&self) -> Infallible {
        let queue = Queue::new("provisioning", 1);
        let (trigger, is_active) = (queue.trigger(), self.is_active.clone());
        let _subscription = self.context.cluster.subscribe(move |_, change| {
            if matters(change, is_active.load(Ordering::Relaxed)) {
                trigger.after(PASS, DELAY);
            }
        });
        queue.trigger().now(PASS);
        queue.run(self.context, |_| self.pass()).await
    }

    async fn pass(&self) -> Result<Requeue, Error> {
        let context = self.context;
        let prepared = context.snapshot(|at| {
            let nodes = self.memory.lock().nodes(at);
            self.is_active.store(!nodes.is_empty(), Ordering::Relaxed);
            if nodes.is_empty() {
                return None;
            }
            let has_pods = workloads::pending(at.view).next().is_some();
            if !has_pods
                && !nodes.iter().any(|it| steering::is_held(it) || steering::is_restricted(it))
            {
                return None;
            }
            let demand = match has_pods {
                true => Demand::gather(at, &self.hints.all()).with_moves(at),
                false => Demand::default(),
            };
            let catalogues = context.catalogues.supply(at, Purpose::Capacity).catalogues;
            let mut simulation =
                Simulation::new(at, &Supply { catalogues, ..Supply::default() }, demand);
            simulation.problem.pools.clear();
            Some((nodes, simulation))
        });
        let Some((nodes, simulation)) = prepared else { return Ok(Requeue::Never) };
        let placed = on_blocking_thread(move || Placed::of(simulation, &nodes)).await?;
        let decision = context.decide(|at| decide::decide(at, &placed, &mut self.memory.lock()));
        let Steps { nominate, mut open, tolerate, mut restrict } = decision.wanted;
        let tolerations = tolerate.iter().map(|(pod, node)| self.tolerate(pod, node));
        match timeout(TOLERATION_TIMEOUT, join_all(tolerations)).await {
            Ok(outcomes) if outcomes.contains(&false) => {
                self.memory.lock().toleration_refused = Some(clock::now());
                return Ok(Requeue::After(Duration::ZERO));
            }
            Ok(_) => {}
            Err(_) => open.append(&mut restrict),
        }
        let nominations = nominate.iter().map(|(pod, node)| self.nominate(pod, node));
        let nominations = stream::iter(nominations.collect::<Vec<_>>()).buffer_unordered(AT_ONCE);
        let _ = timeout(NOMINATION_TIMEOUT, nominations.count()).await;
        let changes = open.iter().map(|it| (it, steering::open as fn(&mut Node)));
        let changes = changes.chain(restrict.iter().map(|it| (it, steering::restrict as _)));
        let opened = join_all(changes.map(|(name, change)| self.open(name, change))).await;
        opened.into_iter().collect::<Result<(), _>>().map(|()| decision.requeue)
    }

    /// Returns whether the pod has the toleration, or is gone.
    async fn tolerate(&self, pod: &Pod, node: &Node) -> bool {
        let outcome = self.context.api.tolerate(pod, &steering::restriction(node)).await;
        let error = outcome.err().filter(|it| !it.is_outdated());
        error.inspect(|it| report("provisioning", &pod.path(), it)).is_none()
    }

    async fn nominate(&self, pod: &Pod, node: &str) {
        match self.context.api.nominate(pod, node).await {
            // The API server refuses this for a pod that has been bound meanwhile.
            Err(error) if !error.is_outdated() && error.code() != Some(422) => {
                report("provisioning", &pod.path(), &error)
            }
            _ => {}
        }
    }

    async fn open(&self, name: &str, change: fn(&mut Node)) -> Result<(), Error> {
        let context = self.context;
        let current = || context.cluster.view().node(name).cloned();
        // Disruption would otherwise close it again.
        let candidate = current().filter(|it| it.has_taint(keys::DISRUPTION_CANDIDATE));
        if let Some(claim) = candidate.and_then(|it| context.cluster.view().claim_of(&it).cloned())
        {
            self.writer.nominate(&claim, nomination_period(&context.settings)).await?;
        }
        let Some(stored) = current() else { return Ok(()) };
        let mut node = Node::clone(&stored);
        change(&mut node);
        context.api.update_node(&stored, &node).await.map(drop)
    }
}

fn matters(change: &Change, is_active: bool) -> bool {
    change.objects().any(|object| match object {
        Object::Node(node) => steering::is_closed(node),
        Object::Pod(pod) => is_active && (pod.node_name.is_empty() || change.after.is_none()),
        Object::Claim(_) => is_active,
        _ => false,
    })
}
