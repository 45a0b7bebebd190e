//! The HTTP server. It has one thread for all connections, two that prepare requests, and one that leads inference.
//!
//! A request passes the [`guard`], is read within the [`limits`], and is translated by its [`api`] into the session's
//! request. The [`worker`] gives that to the session, whose events come back as [`updates`] and become the [`answer`].

mod answer;
mod api;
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
use std::time::Duration;

use crossbeam_channel::Sender;
use serde_json::Value;

use crate::engine::{Engine, Meter};
use crate::error::{Error, IoContext, Result};
use crate::session::{GRAMMAR_BYTES_PER_TOKEN, Preprocessor, RequestOptions};
use crate::settings::Serving;
use limits::Pools;
use metrics::Metrics;
use worker::{Command, Status};

/// The memory of one running request's sampler, for each token of the vocabulary.
const SAMPLER_BYTES_PER_TOKEN: u64 = 32;

pub struct Config {
    /// What the routes call the model.
    pub name: String,
    pub capacity: Capacity,
    /// If there are any, a request must have one of them.
    pub keys: Vec<String>,
    /// The other sites whose pages may call the server. `*` is all.
    pub origins: Vec<String>,
    pub ping_interval: Duration,
    pub sleep_after: Duration,
    /// The options of a request that gives none.
    pub defaults: RequestOptions,
    /// Gives an error's message with the remedy for whoever started the server, such as a flag to add.
    pub explain: fn(&Error) -> String,
}

#[derive(Clone, Copy)]
pub struct Capacity {
    /// How many requests run at once.
    pub sequences: usize,
    /// How many more may wait.
    pub queue: usize,
    /// The size of the prompt cache, if the plan is not to choose it.
    pub cache_bytes: Option<u64>,
}

impl Capacity {
    fn requests(self) -> usize {
        self.sequences + self.queue
    }

    /// The memory that the plan has to count for the server.
    pub fn serving(self) -> Serving {
        Serving {
            sequences: self.sequences,
            cache_bytes: self.cache_bytes,
            own_bytes: limits::own_bytes(self.requests()),
            own_bytes_per_vocabulary_token: GRAMMAR_BYTES_PER_TOKEN
                + self.sequences as u64 * SAMPLER_BYTES_PER_TOKEN,
        }
    }
}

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
