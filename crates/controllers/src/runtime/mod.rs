//! What all controllers share: the cache, the writer, the queue, events and leadership.

mod api;
mod cloud;
mod discovery;
mod election;
mod events;
mod leadership;
pub(crate) mod metrics;
mod pacer;
mod queue;
mod scope;
mod writes;

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use cloudprovider::RegistrationHook;
use cluster_state::{Cluster, Feeds, Object};
use jiff::Timestamp;
use lifecycle_api::ApiVersion;

pub(crate) use self::{
    api::{Api, Target, within},
    cloud::{Cloud, Deletion},
    discovery::Discovery,
    election::Election,
    events::{Event, Events},
    leadership::Leadership,
    pacer::Pacer,
    queue::{Next, Queue, Trigger},
    scope::Scope,
};
use crate::{Controller, Settings};

pub(crate) struct Context {
    pub(crate) cluster: Cluster,
    pub(crate) feeds: Feeds,
    pub(crate) api: Api,
    pub(crate) events: Events,
    pub(crate) settings: Settings,
    pub(crate) scope: Scope,
    pub(crate) versions: Vec<ApiVersion>,
    pub(crate) controllers: BTreeSet<Controller>,
    pub(crate) hooks: Vec<Arc<dyn RegistrationHook>>,
    pub(crate) cloud: Option<Cloud>,
}

impl Context {
    pub(crate) fn runs(&self, controller: Controller) -> bool {
        self.controllers.contains(&controller)
    }

    /// The cloud, with its calls counted under `controller`, if that one runs here.
    pub(crate) fn cloud_for(&self, controller: Controller) -> Option<Cloud> {
        self.cloud.as_ref().filter(|_| self.runs(controller)).map(|cloud| cloud.metered(controller))
    }

    /// Sends the controllers' events, and reports each object that does not decode.
    pub(crate) async fn send_events(&self) -> Infallible {
        let events = self.events.clone();
        let report = move |object: &Object| {
            if let Some(cause) = &object.meta().unreadable {
                let message =
                    format!("Joiner cannot read this object and leaves it as it is: {cause}");
                events.publish(Event::warning(object, "Unreadable", &message));
            }
        };
        self.cluster.view().unreadable().for_each(&report);
        let _subscription =
            self.cluster.subscribe(move |_, change| change.after.iter().for_each(&report));
        self.events.send(&self.api).await
    }
}

/// How long until `period` has passed since `start`; `None` once it has.
pub(crate) fn time_left(start: Timestamp, period: Duration, now: Timestamp) -> Option<Duration> {
    let end = start.checked_add(period).unwrap_or(Timestamp::MAX);
    Duration::try_from(end.duration_since(now)).ok().filter(|left| !left.is_zero())
}

/// The time since `start`, or zero if that lies ahead.
pub(crate) fn age(start: Timestamp, now: Timestamp) -> Duration {
    Duration::try_from(now.duration_since(start)).unwrap_or_default()
}
