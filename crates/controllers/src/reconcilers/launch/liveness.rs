//! Decides when a claim has taken too long to come up.

#[cfg(test)]
mod tests;

use std::time::Duration;

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, Stage};

use crate::{
    Error, Settings,
    rules::drain,
    runtime::{Decision, Event, Snapshot, stored_time_left},
};

const RECHECK_TURN: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) enum Action {
    ReadNodes,
    /// With the reason for the metric and for `joiner/failure`.
    DeleteClaim(&'static str),
}

/// The timeout that applies to a claim now.
pub(crate) struct Timeout {
    pub(crate) stage: Stage,
    pub(crate) started: Timestamp,
    pub(crate) limit: Duration,
}

pub(crate) fn timeout(claim: &Claim, settings: &Settings) -> Option<Timeout> {
    let stages = [Stage::Launched, Stage::Registered, Stage::Initialized];
    // A registered claim whose Launched condition was reset keeps its later stage.
    let stage = *stages
        .get(stages.iter().rposition(|stage| claim.has_reached(*stage)).map_or(0, |at| at + 1))?;
    let (started, limit) = match stage {
        Stage::Launched => (claim.meta.created, settings.launch_timeout),
        Stage::Registered => (claim.reached_at(Stage::Launched), settings.registration_timeout),
        Stage::Initialized => {
            (claim.reached_at(Stage::Registered), settings.initialization_timeout?)
        }
    };
    Some(Timeout { stage, started: started.or(claim.meta.created)?, limit })
}

/// Whether the timeout of `stage` is only reported, because the machine may be running pods.
pub(crate) fn is_kept(view: &View, claim: &Claim, stage: Stage) -> bool {
    let has_ready_node = view.nodes_of(claim).any(|node| node.may_be_ready());
    claim.link().is_some() || stage != Stage::Initialized && has_ready_node
}

/// Whether other claims that missed the initialization timeout go first. A Ready node may run pods
/// all the same, so a pool loses only a fifth of its nodes at once in this way.
fn awaits_turn(at: Snapshot<'_>, claim: &Claim) -> bool {
    let is_late = |claim: &Claim| {
        let timeout = timeout(claim, at.settings).filter(|it| it.stage == Stage::Initialized);
        timeout.is_some_and(|it| stored_time_left(it.started, it.limit, at.now).is_none())
            && claim.link().is_none()
            && !drain::is_long(claim, at.now)
            && at.view.nodes_of(claim).any(|node| node.may_be_ready())
    };
    let Some(pool) = claim.pool_key().filter(|_| is_late(claim)) else { return false };
    let rank = |it: &Claim| (!it.meta.is_deleting(), it.meta.created, it.key());
    let ahead = at.view.claims_in(&pool).filter(|it| is_late(it) && rank(it) < rank(claim));
    ahead.count() >= at.view.claims_in(&pool).count().div_ceil(5).max(1)
}

/// `failure` is the error of this reconcile, which the claim's conditions may not show.
pub(super) fn decide(
    at: Snapshot<'_>,
    claim: &Claim,
    failure: Option<&Error>,
    has_read_nodes: bool,
) -> Decision<Action, Claim> {
    Decision::new(claim.clone(), |decision| {
        let Timeout { stage, started, limit } = timeout(claim, at.settings)?;
        if let Some(left) = stored_time_left(started, limit, at.now) {
            return decision.wait(left);
        }
        let (event, reason) = match stage {
            Stage::Launched => ("LaunchTimeout", claim.version.pick("launch_timeout", "liveness")),
            Stage::Registered => {
                ("RegistrationTimeout", claim.version.pick("registration_timeout", "liveness"))
            }
            Stage::Initialized => ("InitializationTimeout", "initialization_timeout"),
        };
        let stored = || claim.stage(stage)?.message.clone();
        let cause = failure.map(Error::to_string).or_else(stored).unwrap_or_default();
        let instance = claim.provider_id().map(|id| format!(" as {id}")).unwrap_or_default();
        let summary = format!("not {stage:?}{instance} after {limit:?} ({cause})");
        if is_kept(at.view, claim, stage) {
            let message = format!("{summary}; kept because it is linked or its Node is Ready");
            decision.events.push(Event::warning(claim, event, message));
            return None;
        }
        if awaits_turn(at, claim) {
            return decision.wait(RECHECK_TURN);
        }
        if claim.provider_id().is_some() && !has_read_nodes {
            return Some(Action::ReadNodes);
        }
        let message = format!("{summary}; deleting it");
        decision.events.push(Event::warning(claim, event, message).about("deleted"));
        Some(Action::DeleteClaim(reason))
    })
}
