//! Gives up on claims that take too long to come up.

use std::time::Duration;

use cluster_state::{Kind, View};
use jiff::Timestamp;
use lifecycle_api::{Claim, Stage};

use super::Draft;
use crate::{
    Error, Settings,
    runtime::{Event, Next, time_left},
};

/// The timeout that a claim is running against.
pub(crate) struct Clock {
    pub(crate) stage: Stage,
    pub(crate) started: Timestamp,
    pub(crate) limit: Duration,
}

pub(crate) fn clock(claim: &Claim, settings: &Settings) -> Option<Clock> {
    let stages = [Stage::Launched, Stage::Registered, Stage::Initialized];
    // A registered claim whose Launched condition was reset is not back at the start.
    let stage = *stages
        .get(stages.iter().rposition(|stage| claim.has_reached(*stage)).map_or(0, |at| at + 1))?;
    let (started, limit) = match stage {
        Stage::Launched => (claim.meta.created, settings.launch_timeout),
        Stage::Registered => (claim.reached_at(Stage::Launched), settings.registration_timeout),
        Stage::Initialized => {
            (claim.reached_at(Stage::Registered), settings.initialization_timeout?)
        }
    };
    Some(Clock { stage, started: started.or(claim.meta.created)?, limit })
}

/// Whether missing `stage` is only reported, since the machine may be at work.
pub(crate) fn is_spared(view: &View, claim: &Claim, stage: Stage) -> bool {
    let has_ready_node = view.nodes_of(claim).any(|node| node.may_be_ready());
    stage != Stage::Initialized && (claim.link().is_some() || has_ready_node)
}

pub(super) async fn step(draft: &mut Draft<'_>, next: &mut Next) -> Result<(), Error> {
    let (context, claim) = (draft.context, &draft.claim);
    let Some(Clock { stage, started, limit }) = clock(claim, &context.settings) else {
        return Ok(());
    };
    // Stored times are cut to whole seconds, and a timeout must not fire early.
    if let Some(left) =
        time_left(started, limit.saturating_add(Duration::from_secs(1)), Timestamp::now())
    {
        next.within(left);
        return Ok(());
    }
    let (event, reason) = match stage {
        Stage::Launched => ("LaunchTimeout", claim.version.pick("launch_timeout", "liveness")),
        Stage::Registered => {
            ("RegistrationTimeout", claim.version.pick("registration_timeout", "liveness"))
        }
        Stage::Initialized => ("InitializationTimeout", "initialization_timeout"),
    };
    let cause =
        claim.stage(stage).and_then(|condition| condition.message.as_deref()).unwrap_or_default();
    let summary = format!("not {stage:?} after {limit:?} ({cause})");

    let is_spared = || is_spared(&context.cluster.view(), claim, stage);
    if !is_spared() && claim.provider_id().is_some() {
        context.feeds.refresh(Kind::Node).await?;
    }
    if is_spared() {
        let message = format!("{summary}; kept because it is linked or its Node is Ready");
        context.events.publish(Event::warning(claim, event, &message));
        return Ok(());
    }
    context
        .events
        .publish(Event::warning(claim, event, &format!("{summary}; deleting it")).about("deleted"));
    draft.give_up(reason).await
}
