//! Connections, and the end: a signal lets the requests under way finish, and a second one does not.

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
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::guard::{self, Guard};
use super::limits::{BUFFER_BYTES, MAX_CONNECTIONS, PATIENCE};
use super::worker::{Command, Phase};
use super::{Server, routes};
use crate::error::{IoContext, Result, fail};

/// Less than the 30 seconds after which Kubernetes kills, so that the profile is saved.
const DRAIN_TIME: Duration = Duration::from_secs(25);
/// After a failure to accept, which is mostly for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// The kernel's buffer would otherwise grow to megabytes for each slow reader.
const SOCKET_BYTES: usize = 2 * BUFFER_BYTES;

struct Signals([Signal; 2]);

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// The result of `work`, unless a signal comes first.
    async fn unless<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let [terminate, interrupt] = &mut self.0;
        match select(pin!(work), select(pin!(terminate.recv()), pin!(interrupt.recv()))).await {
            Either::Left((result, _)) => Some(result),
            Either::Right(_) => None,
        }
    }
}

/// `ended` tells of the worker's end.
pub async fn run(
    server: Arc<Server>,
    listener: std::net::TcpListener,
    mut ended: oneshot::Receiver<Result<()>>,
) -> Result<()> {
    let set_up = || {
        listener.set_nonblocking(true)?;
        std::io::Result::Ok((listener.local_addr()?, TcpListener::from_std(listener)?, Signals::new()?))
    };
    let (address, listener, mut signals) = set_up().doing(|| "listen".into())?;
    let guard = Arc::new(Guard { server: Arc::clone(&server), is_on_loopback: address.ip().is_loopback() });
    let router = routes::router(&server).layer(axum::middleware::from_fn_with_state(guard, guard::around));
    // Each connection has a receiver, so the channel closes with the last of them.
    let closing = watch::Sender::new(());
    let accepting = tokio::spawn(accept(listener, router, closing.clone()));

    let failure = signals.unless(&mut ended).await;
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
            // A load has nothing to save, and may take minutes.
            None if server.status().phase != Phase::Ready => Ok(Ok(())),
            None => {
                _ = server.commands.send(Command::Stop);
                ended.await
            }
        }
    };
    match signals.unless(stop).await {
        Some(Ok(result)) => result,
        Some(Err(_)) => fail!(Model, "inference crashed; please report what is printed above"),
        None => Ok(()),
    }
}

async fn accept(listener: TcpListener, router: Router, closing: watch::Sender<()>) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = Arc::clone(&room).acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let connection = converse(stream, router.clone(), closing.subscribe());
        tokio::spawn(async move {
            connection.await;
            drop(place);
        });
    }
}

async fn converse(stream: TcpStream, router: Router, mut closing: watch::Receiver<()>) {
    // A socket that refuses these still works.
    let socket = SockRef::from(&stream);
    _ = socket.set_tcp_nodelay(true);
    _ = socket.set_send_buffer_size(SOCKET_BYTES);
    _ = socket.set_tcp_user_timeout(Some(PATIENCE));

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
