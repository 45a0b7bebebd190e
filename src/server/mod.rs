//! The HTTP server. It has one thread for all connections, two that prepare requests, and one that leads inference.
//!
//! A request passes the [`guard`], is read within the [`limits`], and is translated by its [`api`] into the session's
//! request. The [`worker`] gives that to the session, whose events come back as [`updates`] and become the [`answer`].

mod answer;
mod api;
mod capacity;
mod config;
mod failure;
mod guard;
mod limits;
mod listen;
mod metrics;
mod routes;
mod updates;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam_channel::Sender;
use serde_json::Value;

use crate::engine::{Engine, Meter};
use crate::error::{IoContext, Result};
use crate::session::Preprocessor;
pub use capacity::Capacity;
pub use config::Config;
use limits::Pools;
use metrics::Metrics;
use worker::{Command, Status};

/// Plans, loads and warms the model, and returns it with its plan as JSON. It is called again after each sleep.
pub type Loader = Box<dyn Fn(&Meter) -> Result<(Engine, Value)> + Send + Sync>;

struct Server {
    config: Config,
    preprocessor: Preprocessor,
    pools: Pools,
    metrics: Metrics,
    status: Mutex<Status>,
    commands: Sender<Command>,
}

impl Server {
    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Serves until a signal comes, or the model fails.
pub fn serve(
    listener: TcpListener,
    config: Config,
    preprocessor: Preprocessor,
    loader: Loader,
) -> Result<()> {
    let (commands, inbox) = crossbeam_channel::unbounded();
    let server = Arc::new(Server {
        pools: Pools::new(config.capacity.requests()),
        config,
        preprocessor,
        metrics: Metrics::new(),
        status: Mutex::default(),
        commands,
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(limits::PREPARING_THREADS)
        .thread_name("prepare")
        .build()
        .doing(|| "start the server".into())?;
    let ended = worker::start(Arc::clone(&server), inbox, loader)?;
    let result = runtime.block_on(listen::run(server, listener, ended));
    runtime.shutdown_background();
    result
}
