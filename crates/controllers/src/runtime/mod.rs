//! What all controllers run on: queues, writes, provider calls, events, metrics and leadership.

mod api;
mod backoff;
mod claim_update;
mod cloud;
mod context;
mod crds;
mod decision;
pub(crate) mod definition;
mod discovery;
mod election;
mod events;
mod leadership;
pub(crate) mod metrics;
mod no_retry;
mod nodes;
pub(crate) mod optional_kinds;
mod outage;
pub(crate) mod published;
mod queue;
mod rate_limit;
mod records;
mod requeue;
mod rivals;
mod scope;
mod slots;
pub(crate) mod steps;
mod time;
mod writes;

pub use self::definition::ControllerDef;
pub(crate) use self::{
    api::{Api, Target, within},
    backoff::Backoff,
    claim_update::ClaimUpdate,
    cloud::{Cloud, CloudInfo, Deletion, Lookup},
    context::Context,
    crds::Crds,
    decision::{Decision, Snapshot},
    discovery::{Discovery, whole_versions},
    election::Election,
    events::{Event, Events},
    leadership::Leadership,
    outage::OnOutage,
    queue::{Queue, Trigger, report},
    rate_limit::RateLimit,
    requeue::Requeue,
    rivals::follow_rivals,
    scope::Scope,
    slots::Slot,
    steps::ClaimStep,
    time::{age, may_have_passed, stored_time_left, time_left},
};

/// Runs futures that never end. They take turns to be polled first, so none starves. `select!`
/// would draw lots for that, which a simulation cannot repeat.
macro_rules! run_all {
    ($($future:expr),+) => {{
        tokio::join!($(futures::FutureExt::map($future, drop::<std::convert::Infallible>)),+);
        std::future::pending().await
    }};
}
pub(crate) use run_all;
