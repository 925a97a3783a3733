//! An HTTP server on loopback, with a thread of its own.

use std::{net::Ipv4Addr, thread, time::Duration};

use hyper::{body::Body, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    runtime,
    sync::oneshot,
    time::sleep,
};

use crate::{
    Result,
    error::{BoxError, Context},
};

pub(crate) type Incoming = http::Request<hyper::body::Incoming>;

/// Serves until dropped.
pub(crate) struct Server {
    port: u16,
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl Server {
    /// `handler` is called once, in the server's runtime.
    pub(crate) async fn start<H, F, B>(
        handler: impl FnOnce() -> Result<H> + Send + 'static,
    ) -> Result<Self>
    where
        H: Fn(Incoming) -> F + Clone + Send + 'static,
        F: Future<Output = Result<http::Response<B>, BoxError>> + Send + 'static,
        B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let (report, started) = oneshot::channel();
        let (stop, stopped) = oneshot::channel();
        let run = move || {
            let runtime = runtime::Builder::new_current_thread().enable_all().build();
            let listen = async {
                let listener =
                    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.step("listen on loopback")?;
                let port = listener.local_addr().step("read the server's port")?.port();
                let handler = handler()?;
                tokio::spawn(accept(listener, move |socket| {
                    let service = service_fn(handler.clone());
                    tokio::spawn(
                        http1::Builder::new().serve_connection(TokioIo::new(socket), service),
                    );
                }));
                Result::<u16>::Ok(port)
            };
            let listening: Result<_> = runtime
                .step("start the server's runtime")
                .and_then(|runtime| Ok((runtime.block_on(listen)?, runtime)));
            match listening {
                Ok((port, runtime)) => {
                    let _ = report.send(Ok(port));
                    let _ = runtime.block_on(stopped);
                }
                Err(error) => drop(report.send(Err(error))),
            }
        };
        let thread = thread::Builder::new().name("testbed-server".to_owned()).spawn(run);
        let thread = thread.step("start the server's thread")?;
        let port = started.await.step("hear from the server's thread")??;
        Ok(Self { port, running: Some((stop, thread)) })
    }

    pub(crate) fn port(&self) -> u16 {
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

async fn accept(listener: TcpListener, mut serve: impl FnMut(TcpStream)) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Most likely out of file descriptors, until some connection closes.
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        let _ = socket.set_nodelay(true);
        serve(socket);
    }
}
