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
mod json_cost;
mod limits;
mod listen;
mod log;
mod metrics;
mod pool;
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
use crate::storage::Files;
pub use capacity::Capacity;
pub use config::{Access, Config};
use failure::{Failure, Outcome};
use limits::Pools;
use metrics::Metrics;
use worker::{Command, Status};

/// The threads that work on requests have stacks as large as a main thread's.
const STACK_BYTES: usize = 8 << 20;

/// Plans, loads and warms the model, and returns it with its plan as JSON. It is called again after each sleep.
pub type Loader = Box<dyn Fn(&Meter) -> Result<(Engine, Value)> + Send + Sync>;

struct Server {
    config: Config,
    preprocessor: Preprocessor,
    files: Arc<Files>,
    pools: Pools,
    metrics: Metrics,
    status: Mutex<Status>,
    commands: Sender<Command>,
}

impl Server {
    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Refuses with a 503 once the model's file has changed in place.
    fn check_files(&self) -> Outcome<()> {
        self.files.check_unchanged().map_err(|error| Failure::unavailable(self.explain(&error)))
    }
}

/// Serves until a signal comes, or the model fails.
pub fn serve(
    listener: TcpListener,
    config: Config,
    preprocessor: Preprocessor,
    files: Arc<Files>,
    loader: Loader,
) -> Result<()> {
    let (commands, inbox) = crossbeam_channel::unbounded();
    let pools = Pools::new(&config);
    let metrics = Metrics::new(Arc::clone(&pools.held));
    let server =
        Arc::new(Server { pools, config, preprocessor, files, metrics, status: Mutex::default(), commands });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(limits::PREPARING_THREADS)
        .thread_name("prepare")
        .thread_stack_size(STACK_BYTES)
        .build()
        .doing(|| "start the server".into())?;
    let ended = worker::start(Arc::clone(&server), inbox, loader)?;
    let result = runtime.block_on(listen::run(server, listener, ended));
    runtime.shutdown_background();
    result
}
