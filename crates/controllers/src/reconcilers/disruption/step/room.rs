//! Checks that a command's pods still fit on the other nodes, and decides what follows if not.

use std::sync::Arc;

use lifecycle_api::{Claim, Pod, Stage};

use super::{
    super::{
        fit::{Fit, has_arrivals, misfit},
        undo::BackoffScope,
    },
    Action, NEXT_STEP, Progress, Step, perform, undo,
};
use crate::rules::{has_workload, only_node, pause::Failure, replacement::goes_regardless};

/// How often provisioning is asked again. The limit ends a disagreement between the two simulations.
const MAX_RETRIES: u8 = 3;

impl Progress<'_> {
    /// The plan was made with the catalogue, but a real Node may be smaller, or tainted.
    pub(super) fn pods_fit(&self) -> Step {
        let is_static = self.pool.is_some_and(|pool| pool.replicas.is_some());
        // An answer that names no claim is checked too, because it may have come only after the
        // node that was bought for these pods had initialized.
        if self.command.reason.only_removes() || is_static {
            return NEXT_STEP;
        }
        let Some(fit) = &self.seen.fit else { return perform(Action::Simulate) };
        let old = self.command.live().filter(|it| !goes_regardless(it));
        let short: Vec<_> = old.filter_map(|it| Some((it, fit.unplaced.get(&it.key())?))).collect();
        if let Some((old, pod)) = short.first() {
            return self.lacks_room(fit, old, pod, short.iter().map(|(claim, _)| *claim));
        }
        // Provisioning may have bought another node for the pods since it answered.
        self.claims(&fit.hosts_of(self.command)).try_for_each(|host| {
            let is_new = self.is_new(host);
            if is_new || !host.has_reached(Stage::Initialized) {
                self.blame(host, self.is_ready(host))?;
            }
            if is_new { self.blame(host, self.would_stay(host)) } else { NEXT_STEP }
        })
    }

    /// `pod` of the claim `old` fits nowhere. `short` has all the claims with such a pod.
    fn lacks_room<'c>(
        &self,
        fit: &Fit,
        old: &Claim,
        pod: &Pod,
        short: impl Iterator<Item = &'c Arc<Claim>>,
    ) -> Step {
        let (view, command) = (self.at.view, self.command);
        let idle: Vec<_> =
            self.claims(&self.replacements).filter(|it| !has_workload(view, it)).collect();
        let mut unused = idle.iter().filter(|it| !fit.used.contains(&it.key())).peekable();
        let misfit_of = |new: &Claim| misfit(pod, new, only_node(view, new)?);
        let flawed = idle.iter().find(|it| misfit_of(it).is_some());
        let is_taken = flawed.is_none()
            && unused.peek().is_none()
            && has_arrivals(view, command, self.disruption.since);
        let lost = format!("pod {} no longer fits on another node", pod.path());
        match flawed.or(idle.first()) {
            // To buy a node now would cost more than to search again.
            _ if is_taken && command.is_move() && self.replacements.is_empty() => {
                undo(BackoffScope::Nothing, lost, vec![])
            }
            _ if is_taken => self.blame(old, ask_again(short, pod)),
            Some(_) if command.is_move() => self.blame_planned(self.keep(lost)),
            None if command.is_move() => self.blame(old, self.keep(lost)),
            None => ask_again(short, pod),
            Some(first) => {
                let cause =
                    misfit_of(first).map(|cause| format!(", which {cause}")).unwrap_or_default();
                let (pod, new) = (pod.path(), first.key());
                let why = format!("pod {pod} does not fit on its replacement {new}{cause}");
                let discard = unused.filter(|it| self.may_discard(it)).map(|it| Arc::clone(it));
                undo(BackoffScope::Pool(Failure::ReplacementUnsuitable), why, discard.collect())
            }
        }
    }
}

/// The scheduler does not know of planned room, and gives it to new pods. Provisioning then buys
/// another node, which an undo would leave unused.
fn ask_again<'a>(claims: impl Iterator<Item = &'a Arc<Claim>>, pod: &Pod) -> Step {
    let mut requests = Vec::new();
    for (claim, mut again) in claims.filter_map(|it| Some((it, it.disruption()?))) {
        let retries = again.retries.unwrap_or(0);
        if retries >= MAX_RETRIES {
            let why = format!("other pods have taken the room for pod {}", pod.path());
            return undo(BackoffScope::Claim, why, vec![]);
        }
        (again.planned, again.retries) = (None, Some(retries + 1));
        requests.push((claim.clone(), again));
    }
    perform(Action::AskAgain(requests))
}
