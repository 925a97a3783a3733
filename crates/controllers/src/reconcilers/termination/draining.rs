//! The steps of a teardown that wait for pods to leave and for volumes to detach.

use std::{sync::Arc, time::Duration};

use cluster_state::Kind;
use lifecycle_api::{Node, Protection, keys};
use lifecycle_core::{Condition, ConditionStatus, text};

use super::teardown::{Action, NEXT_STEP, Removals, Step, Teardown, perform};
use crate::{
    rules::{
        availability::{self, Terms, Turn},
        drain::{self, Drain},
        moves::StoredMove,
        planned_pods, volumes,
    },
    runtime::{Event, Snapshot, time_left},
};

pub(super) const DRAINED: &str = "Drained";
const VOLUMES_DETACHED: &str = "VolumesDetached";
/// No watch event marks the end of a pod's protection or a deadline, so they are polled.
const RECHECK: Duration = Duration::from_secs(1);

impl Teardown<'_> {
    fn is_overdue(&self) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= self.at.now)
    }

    fn terms(&self) -> Terms {
        let Snapshot { view, now, .. } = self.at;
        let of_node = || Terms::of_node(view, self.seen.nodes.first()?, now);
        self.claim().map(|it| Terms::of(view, it, now)).or_else(of_node).unwrap_or_default()
    }

    pub(super) fn drain(&mut self) -> Step {
        let (Snapshot { view, settings, now, .. }, seen) = (self.at, self.seen);
        let cached = seen.nodes.iter().flat_map(|node| view.pods_on(&node.meta.name));
        let mut drain = drain::plan(cached, &self.terms(), now);
        if drain.awaited.is_empty() {
            if self.is(DRAINED) {
                return NEXT_STEP;
            }
            let began = match self.claim() {
                Some(claim) => claim.status.conditions.get(DRAINED).and_then(|it| it.since),
                None => seen.nodes.first().and_then(|node| node.meta.deleted),
            };
            let left = time_left(began.unwrap_or(now), settings.min_drain_time, now);
            if let Some(left) = left.filter(|_| !self.is_overdue()) {
                self.set_draining(None);
                return self.wait(left.min(RECHECK));
            }
            // The instance is deleted next, so confirm with the API server that no pod is left.
            let Some(pods) = &seen.pods else { return perform(Action::ReadPods) };
            drain = drain::plan(pods.iter(), &self.terms(), now);
        }
        if drain.awaited.is_empty() {
            self.set(Condition::new(DRAINED, ConditionStatus::True));
            return NEXT_STEP;
        }
        self.remove_pods(drain)
    }

    fn set_draining(&mut self, blocker: Option<&str>) {
        let message = blocker.unwrap_or("waiting for pods to leave");
        self.set(Condition::new(DRAINED, ConditionStatus::Unknown).because("Draining", message));
    }

    fn remove_pods(&mut self, Drain { mut evict, delete, protected, awaited }: Drain) -> Step {
        let Snapshot { view, now, .. } = self.at;
        // No taint keeps such a pod's successor off this node, which is soon the emptiest.
        let is_open = |it: &&Arc<Node>| !it.allocatable.amount("pods").is_zero();
        if let Some(node) =
            self.seen.nodes.iter().find(is_open).filter(|_| !self.seen.has_withdrawn_room)
            && awaited.iter().any(|it| drain::tolerates_drain(it) && it.workload().is_some())
        {
            return perform(Action::WithdrawRoom(node.clone()));
        }
        if let Some(first) = self.claim().and_then(|it| StoredMove::head_start(view, it, now)) {
            evict.retain(|pod| first.iter().any(|id| id == planned_pods::id_of(pod)));
        }
        let (terms, mut evicting) = (self.terms(), self.seen.evicting.clone());
        let (mut removals, mut waiting) = (Removals { delete, ..Removals::default() }, None);
        for pod in &evict {
            match availability::turn(view, pod, &terms, &evicting, now) {
                Turn::Evict(cover) => {
                    evicting.add(pod);
                    removals.evict.push((pod.clone(), cover));
                }
                Turn::Release => removals.release.push(pod.clone()),
                Turn::Delete => removals.surplus.push(pod.clone()),
                Turn::Wait(wait) => {
                    waiting.get_or_insert_with(|| wait.to_string());
                    removals.waiting.push(pod.clone());
                }
            }
        }
        let refused = removals.evict.iter().find_map(|(pod, _)| {
            let refusal = self.seen.refusals.get(&pod.meta.uid)?;
            let by_budget = drain::held_by_budgets(pod, view.budgets_of(pod));
            by_budget.or_else(|| Some(refusal.clone()))
        });
        let blocker = protected.first().map(|pod| drain::held_by_annotation(pod)).or(refused);
        if let Some(blocker) = &blocker {
            self.publish_on_nodes(|node| {
                Event::warning(node, "FailedDraining", blocker).about(blocker)
            });
        }
        self.set_draining(blocker.or(waiting).as_deref());
        for pod in evict.iter().filter(|pod| pod.protection(now) == Protection::Invalid) {
            let key = keys::DO_NOT_DISRUPT;
            let message = format!("{key} is neither true nor a duration, and protects nothing");
            self.decision.events.push(Event::warning(
                pod,
                "InvalidDoNotDisruptAnnotation",
                message,
            ));
        }
        let disruption = self.claim().and_then(|it| it.status.conditions.get("DisruptionReason"));
        let cause = disruption.and_then(|it| it.reason.as_deref());
        removals.cause = cause.unwrap_or("Forceful Termination").into();
        self.decision.requeue.within(RECHECK);
        perform(Action::RemovePods(removals))
    }

    pub(super) fn await_volumes(&mut self) -> Step {
        let Snapshot { view, now, .. } = self.at;
        let (names, terms) = (self.seen.nodes.iter().map(|node| &node.meta.name), self.terms());
        let attached: Vec<_> =
            names.flat_map(|node| volumes::blocking(view, node, &terms, now)).collect();
        let condition = |status| Condition::new(VOLUMES_DETACHED, status);
        if attached.is_empty() {
            // The instance is deleted next, so confirm with the API server that nothing is attached.
            if !self.is(VOLUMES_DETACHED) && !self.is_overdue() {
                self.list(Kind::VolumeAttachment)?;
            }
            self.set(condition(ConditionStatus::True));
            return NEXT_STEP;
        }
        let message = format!("still attached: {}", text::first_few(&attached, 3));
        if self.is_overdue() {
            let reason = "TerminationGracePeriodElapsed";
            self.set(condition(ConditionStatus::False).because(reason, message));
            return NEXT_STEP;
        }
        let reason = "AwaitingVolumeDetachment";
        self.publish_on_nodes(|node| Event::normal(node, reason, &message));
        self.set(condition(ConditionStatus::Unknown).because(reason, message));
        self.wait(RECHECK)
    }
}
