//! Accepts connections, and shuts the server down.
//!
//! After a first signal to stop, the requests under way may finish. A second signal stops the server at once.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::future::{Either, select};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::guard::{self, Guard};
use super::limits::{BUFFER_BYTES, MAX_CONNECTIONS, PATIENCE};
use super::worker::{Command, Phase};
use super::{Server, routes};
use crate::error::{IoContext, Result, fail};
use crate::os::{self, StopSignals};

/// How long requests may take to finish after a signal. Kubernetes kills a process after 30 seconds, and this leaves
/// time to save the profile before then.
const DRAIN_TIME: Duration = Duration::from_secs(25);
/// How long to wait after a failure to accept a connection, which is mostly for want of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// The size of a socket's send buffer, which the kernel would otherwise grow to megabytes for each slow client.
const SOCKET_BYTES: usize = 2 * BUFFER_BYTES;

/// The result of `work`, or `None` if a signal to stop comes first.
async fn unless_stopped<T>(signals: &mut StopSignals, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(work), pin!(signals.next())).await {
        Either::Left((result, _)) => Some(result),
        Either::Right(_) => None,
    }
}

/// Serves until a signal comes or the inference thread ends. `ended` receives that thread's result.
pub async fn run(
    server: Arc<Server>,
    listener: std::net::TcpListener,
    mut ended: oneshot::Receiver<Result<()>>,
) -> Result<()> {
    let action = || "listen".into();
    listener.set_nonblocking(true).doing(action)?;
    let address = listener.local_addr().doing(action)?;
    let listener = TcpListener::from_std(listener).doing(action)?;
    let mut signals = StopSignals::new().doing(action)?;
    let guard = Arc::new(Guard { server: Arc::clone(&server), is_on_loopback: address.ip().is_loopback() });
    let router = routes::router(&server).layer(axum::middleware::from_fn_with_state(guard, guard::around));
    // Each connection has a receiver, so the channel closes with the last of them.
    let closing = watch::Sender::new(());
    let accepting = tokio::spawn(accept(listener, router, closing.clone()));

    let failure = unless_stopped(&mut signals, &mut ended).await;
    accepting.abort();
    _ = accepting.await;
    closing.send_replace(());
    if failure.is_none() {
        tracing::info!("stopping once the requests under way are answered; another signal stops at once");
    }
    let stop = async {
        _ = timeout(DRAIN_TIME, closing.closed()).await;
        match failure {
            Some(failure) => failure,
            // A model that is still loading has no profile to save, and waiting for it may take minutes.
            None if server.status().phase != Phase::Ready => Ok(Ok(())),
            None => {
                _ = server.commands.send(Command::Stop);
                ended.await
            }
        }
    };
    match unless_stopped(&mut signals, stop).await {
        Some(Ok(result)) => result,
        Some(Err(_)) => fail!(Model, "inference crashed; please report what is printed above"),
        None => Ok(()),
    }
}

async fn accept(listener: TcpListener, router: Router, closing: watch::Sender<()>) {
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = Arc::clone(&connections).acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let connection = serve_connection(stream, router.clone(), closing.subscribe());
        tokio::spawn(async move {
            connection.await;
            drop(permit);
        });
    }
}

async fn serve_connection(stream: TcpStream, router: Router, mut closing: watch::Receiver<()>) {
    // A socket that refuses these options still works.
    let socket = SockRef::from(&stream);
    _ = socket.set_tcp_nodelay(true);
    _ = socket.set_send_buffer_size(SOCKET_BYTES);
    _ = os::set_send_timeout(&socket, PATIENCE);

    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
    http.max_buf_size(BUFFER_BYTES).max_header_size(BUFFER_BYTES);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)));
    let is_closing = matches!(select(connection.as_mut(), pin!(closing.changed())).await, Either::Right(_));
    if is_closing {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}
