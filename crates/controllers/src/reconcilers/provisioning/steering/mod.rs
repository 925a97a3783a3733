//! Steers pending pods to their planned nodes: it nominates a closed Node's pods, and then opens it.
//!
//! A nomination only makes the scheduler try that node first, and keep the room. Losing one costs
//! money at most, so a failed write never keeps a Node closed.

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
use futures::future::join_all;
use lifecycle_api::{Node, Pod};
use parking_lot::Mutex;
use tokio::time::timeout;

use self::decide::{Memory, Placed, Steps};
use super::{hints::Hints, placement::nomination_period, writes::Writer};
use crate::{
    Error,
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
            if !has_pods && !nodes.iter().any(|it| steering::is_held(it)) {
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
        let Steps { nominate, open } = decision.wanted;
        let nominations = nominate.iter().map(|(pod, node)| self.nominate(pod, node));
        let _ = timeout(NOMINATION_TIMEOUT, join_all(nominations)).await;
        let opened = join_all(open.iter().map(|name| self.open(name))).await;
        opened.into_iter().collect::<Result<(), _>>().map(|()| decision.requeue)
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

    async fn open(&self, name: &str) -> Result<(), Error> {
        let context = self.context;
        let current = || context.cluster.view().node(name).cloned();
        // Disruption would otherwise close it again.
        let candidate = current().filter(|it| !steering::is_held(it));
        if let Some(claim) = candidate.and_then(|it| context.cluster.view().claim_of(&it).cloned())
        {
            self.writer.nominate(&claim, nomination_period(&context.settings)).await?;
        }
        let Some(stored) = current() else { return Ok(()) };
        let mut node = Node::clone(&stored);
        steering::open(&mut node);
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
