//! The points at which the controllers can be stopped, and the crash at one of them.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    time::Duration,
};

use cloudprovider::fake::Method;
use controllers::{Controller, Operator};
use lifecycle_api::ApiVersion;
use testbed::{Hold, Request, Verb};
use tokio::time::Instant;

use crate::harness::{
    interceptor::{Interceptor, Side},
    site::Site,
    *,
};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Action {
    Write { verb: Verb, resource: String, subresource: String },
    Call(Method),
}

impl Action {
    pub(super) fn of(request: &Request) -> Option<Self> {
        request.is_write().then(|| Self::Write {
            verb: request.verb,
            resource: request.resource.clone(),
            subresource: request.subresource.clone(),
        })
    }

    pub(super) fn write(verb: Verb, resource: &str) -> Self {
        Self::Write { verb, resource: resource.into(), subresource: String::new() }
    }
}

/// Actions are numbered within their kind, since those of different controllers have no fixed order.
#[derive(Debug)]
pub(super) struct Point {
    pub(super) action: Action,
    pub(super) earlier: usize,
    pub(super) side: Side,
}

impl Point {
    /// Whether the action writes to one of `resources`.
    pub(super) fn writes(&self, resources: &[&str]) -> bool {
        matches!(&self.action, Action::Write { resource, .. } if resources.contains(&&**resource))
    }

    /// Whether this is just before the first call of `method`. A call that only reads leaves the
    /// same state on both of its sides, so one point is enough for it.
    pub(super) fn is_first_call(&self, method: Method) -> bool {
        (&self.action, self.earlier, self.side) == (&Action::Call(method), 0, Side::Before)
    }
}

/// The crash of one run. The rehearsal has none.
pub(super) struct Crash<'a> {
    site: &'a Site,
    hold: RefCell<Option<Hold>>,
    has_stopped: Cell<bool>,
    restarted: Cell<Option<Instant>>,
}

impl<'a> Crash<'a> {
    /// Blocks the action at `point`.
    pub(super) fn at(site: &'a Site, point: Option<&Point>) -> Self {
        let hold = point.and_then(|point| {
            if let Action::Call(method) = point.action {
                site.provider.hang(method, point.earlier, point.side);
                return None;
            }
            let action = Some(point.action.clone());
            let rule = site.proxy.on(move |it| Action::of(it) == action).skip(point.earlier).once();
            Some(if point.side == Side::After { rule.after_forwarding() } else { rule }.hold())
        });
        Self { site, hold: hold.into(), has_stopped: false.into(), restarted: None.into() }
    }

    pub(super) fn is_reached(&self) -> bool {
        let is_held = self.hold.borrow().as_ref().is_some_and(|hold| hold.hits() > 0);
        is_held || self.site.provider.has_hung() || self.has_stopped.get()
    }

    /// Runs `controllers` and `others` until the point is reached, stops them all for as long as
    /// `meanwhile` takes, and then runs them again for ever.
    pub(super) async fn run(
        &self,
        controllers: &[Controller],
        others: &[Controller],
        meanwhile: impl Future<Output = ()>,
    ) {
        let site = self.site;
        let start_all = async || {
            let others =
                if others.is_empty() { None } else { Some(start_unobserved(site, others).await) };
            (others, start(site, site.proxy.client(), site.provider.clone(), controllers).await)
        };
        let running = start_all().await;
        while !self.is_reached() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        drop(running);
        self.has_stopped.set(true);
        self.hold.take().into_iter().for_each(Hold::discard);
        meanwhile.await;
        let _running = start_all().await;
        self.restarted.set(Some(Instant::now()));
        std::future::pending().await
    }

    /// If the point has been reached, waits until `has_acted` holds for the time of the restart.
    /// Otherwise the test could move on before the new process has had a chance to go wrong.
    pub(super) async fn wait_restarted(&self, what: &str, has_acted: impl Fn(Instant) -> bool) {
        let is_ready = || !self.is_reached() || self.restarted.get().is_some_and(&has_acted);
        until(&format!("the restarted controllers to {what}"), async || is_ready()).await;
    }

    /// Waits until the restarted disruption controller has reconciled a claim. The claim must
    /// match its pool, since the provider is not asked about any other.
    pub(super) async fn wait_drift_check(&self) {
        let has_asked = |since| {
            let calls = self.site.provider.calls();
            calls.iter().any(|(method, began)| *method == Method::Drift && *began >= since)
        };
        self.wait_restarted("check for drift", has_asked).await;
    }
}

/// Starts controllers that bypass the site's proxy and interceptor, and so have no crash points.
pub(super) async fn start_unobserved(site: &Site, controllers: &[Controller]) -> Embedded {
    start(site, site.plane.client(), Arc::new(Interceptor::new(&site.cloud)), controllers).await
}

async fn start(
    site: &Site,
    client: kube::Client,
    provider: Arc<Interceptor>,
    controllers: &[Controller],
) -> Embedded {
    let version = if site.version == V1 { ApiVersion::V1 } else { ApiVersion::V1Alpha5 };
    let builder = Operator::builder(client).controllers(controllers.iter().copied());
    let builder = builder.api_version(version).settings(site.settings.clone());
    Embedded::start(builder.provider(provider).cluster_id(CLUSTER_ID)).await
}
