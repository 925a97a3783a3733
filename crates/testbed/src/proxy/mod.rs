//! A proxy in front of the API server that records requests and injects faults.

mod exchange;
mod fault;
mod reply;
mod request;
mod rule;
mod state;
mod stream;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use kube::Client;

pub use self::{
    request::{Request, Verb},
    rule::{Hold, Rule, RuleBuilder},
};
use self::{state::State, stream::Interrupt};
use crate::{
    Result,
    endpoint::Endpoint,
    scratch::Scratch,
    server::{Incoming, Server},
};

/// A plain-HTTP proxy on loopback that forwards to the API server as an administrator.
///
/// It runs on a thread of its own, so it keeps serving while a test blocks. While the API server is
/// down it closes connections without a reply. Dropping it closes all of them.
///
/// | To | Use |
/// | --- | --- |
/// | Fail, disconnect, hold or silence requests | [`Proxy::on`] |
/// | Disturb only the watches that are open | [`Proxy::cut_watches`], [`Proxy::expire_watches`], [`Proxy::silence_watches`] |
/// | See what was asked | [`Proxy::requests`], [`Proxy::count`] |
pub struct Proxy {
    state: Arc<State>,
    client: Client,
    kubeconfig: PathBuf,
    _server: Option<Server>,
}

impl Proxy {
    pub(crate) async fn start(upstream: Endpoint, scratch: &Scratch) -> Result<Self> {
        let state = Arc::new(State::default());
        let shared = state.clone();
        let handler = move || {
            let upstream = upstream.client()?;
            Ok(move |request: Incoming| exchange::serve(request, upstream.clone(), shared.clone()))
        };
        let server = Server::start(handler).await?;
        let endpoint = Endpoint::plain(server.port());
        let name = format!("proxy-{}.kubeconfig", endpoint.port);
        let kubeconfig = scratch.write(&name, &endpoint.kubeconfig())?;
        Ok(Self { state, client: endpoint.client()?, kubeconfig, _server: Some(server) })
    }

    /// A proxy for `upstream` that has no port and no thread, and so works in virtual time. Only
    /// its [client](Self::client) reaches it.
    pub fn in_process(upstream: Client) -> Self {
        let state = Arc::new(State::default());
        let shared = state.clone();
        let serve = move |request: http::Request<kube::client::Body>| {
            exchange::serve(request, upstream.clone(), shared.clone())
        };
        let client = Client::new(tower::service_fn(serve), "default");
        Self { state, client, kubeconfig: "/dev/null".into(), _server: None }
    }

    /// A client that goes through the proxy and does not retry.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// A kubeconfig file that points at the proxy.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Begins a rule for the requests that `filter` accepts. The oldest matching rule wins.
    ///
    /// `filter` runs under the proxy's lock, so it must not call the proxy.
    pub fn on(&self, filter: impl FnMut(&Request) -> bool + Send + 'static) -> RuleBuilder {
        RuleBuilder::new(self.state.clone(), Box::new(filter))
    }

    /// Breaks the connections of the open watches that match, and returns how many there were.
    pub fn cut_watches(&self, filter: impl FnMut(&Request) -> bool) -> usize {
        self.state.interrupt_watches(filter, &Interrupt::Cut)
    }

    /// Ends the open watches that match with a 410 `ERROR` event, and returns how many there were.
    ///
    /// Events that a silenced watch has not delivered are lost, which forces a relist to find them.
    pub fn expire_watches(&self, filter: impl FnMut(&Request) -> bool) -> usize {
        self.state.interrupt_watches(filter, &Interrupt::Expire)
    }

    /// Stalls the open watches that match until the handle is dropped. New watches work as usual.
    pub fn silence_watches(&self, filter: impl FnMut(&Request) -> bool) -> Rule {
        Rule::silence_watches(&self.state, filter)
    }

    /// Every request so far, in order of arrival.
    pub fn requests(&self) -> Vec<Request> {
        self.state.records().iter().map(|record| record.lock().clone()).collect()
    }

    /// How many of the requests so far `filter` accepts.
    pub fn count(&self, mut filter: impl FnMut(&Request) -> bool) -> usize {
        self.state.records().iter().filter(|record| filter(&record.lock())).count()
    }

    /// Forgets the requests so far. They are kept with their bodies, so long runs need this.
    pub fn clear_requests(&self) {
        self.state.clear_records();
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy").field("kubeconfig", &self.kubeconfig).finish_non_exhaustive()
    }
}
