//! The proxy's listener and its thread.

use std::{net::Ipv4Addr, sync::Arc, thread, time::Duration};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube::Client;
use tokio::{net::TcpListener, runtime, sync::oneshot, time::sleep};

use super::{exchange, state::State};
use crate::{Result, endpoint::Endpoint, error::Context};

/// Serves until dropped.
pub(super) struct Server {
    port: u16,
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl Server {
    pub(super) async fn start(upstream: Endpoint, state: Arc<State>) -> Result<Self> {
        let (report, started) = oneshot::channel();
        let (stop, stopped) = oneshot::channel();
        let run = move || {
            let runtime = runtime::Builder::new_current_thread().enable_all().build();
            let listening = runtime
                .step("start the proxy's runtime")
                .and_then(|runtime| Ok((runtime.block_on(listen(upstream, state))?, runtime)));
            match listening {
                Ok((port, runtime)) => {
                    let _ = report.send(Ok(port));
                    let _ = runtime.block_on(stopped);
                }
                Err(error) => drop(report.send(Err(error))),
            }
        };
        let thread = thread::Builder::new().name("testbed-proxy".to_owned()).spawn(run);
        let thread = thread.step("start the proxy's thread")?;
        let port = started.await.step("hear from the proxy's thread")??;
        Ok(Self { port, running: Some((stop, thread)) })
    }

    pub(super) fn port(&self) -> u16 {
        self.port
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn listen(upstream: Endpoint, state: Arc<State>) -> Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.step("listen on loopback")?;
    let port = listener.local_addr().step("read the proxy's port")?.port();
    tokio::spawn(accept(listener, upstream.client()?, state));
    Ok(port)
}

async fn accept(listener: TcpListener, upstream: Client, state: Arc<State>) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Most likely out of file descriptors, until some connection closes.
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        let _ = socket.set_nodelay(true);
        let (upstream, state) = (upstream.clone(), state.clone());
        let service =
            service_fn(move |request| exchange::serve(request, upstream.clone(), state.clone()));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}
