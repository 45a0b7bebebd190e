//! The HTTP server: one thread for all connections, two that prepare prompts, and one that leads inference.
//!
//! A request passes the [`guard`], is read within the [`limits`], and is translated from its API into a
//! [`question`]. The [`worker`] runs it as a [`job`], whose updates become an [`answer`] in the same API.

mod answer;
mod anthropic;
mod failure;
mod fields;
mod guard;
mod job;
mod limits;
mod listen;
mod metrics;
mod openai;
mod question;
mod routes;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use crossbeam_channel::Sender;
use serde_json::{Map, Value};

use crate::engine::reply::Replier;
use crate::engine::sampling::Sampling;
use crate::engine::{Engine, Meter};
use crate::error::{IoContext, Result};
use crate::settings::Serving;
use crate::text::{ChatTemplate, Tokenizer};
use limits::Pools;
use metrics::Metrics;
use worker::{Command, Status};

/// The tables of one running request's sampler, for each token of the vocabulary.
const SAMPLER_BYTES_PER_WORD: u64 = 32;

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
    pub defaults: Defaults,
}

#[derive(Clone, Copy)]
pub struct Capacity {
    /// The requests that run at once, and those that may wait.
    pub sequences: usize,
    pub queue: usize,
    pub cache_bytes: Option<u64>,
}

impl Capacity {
    fn requests(self) -> usize {
        self.sequences + self.queue
    }

    /// What the plan has to count.
    pub fn serving(self) -> Serving {
        Serving {
            sequences: self.sequences,
            cache_bytes: self.cache_bytes,
            own_bytes: limits::own_bytes(self.requests()),
            own_bytes_per_word: Replier::BYTES_PER_WORD + self.sequences as u64 * SAMPLER_BYTES_PER_WORD,
        }
    }
}

/// For what a request leaves out.
pub struct Defaults {
    pub sampling: Sampling,
    pub most_tokens: usize,
    pub ignore_eos: bool,
    pub reasoning_budget: Option<usize>,
    pub reasoning_budget_message: String,
    /// For the chat template.
    pub variables: Map<String, Value>,
}

/// Plans, loads and warms, and describes the plan. It is called again after each sleep.
pub type Loader = Box<dyn Fn(&Meter) -> Result<(Engine, Value)> + Send + Sync>;

struct Server {
    config: Config,
    tokenizer: Arc<Tokenizer>,
    template: ChatTemplate,
    /// Set before the first request is let in.
    replier: OnceLock<Replier>,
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
    tokenizer: Tokenizer,
    template: ChatTemplate,
    loader: Loader,
) -> Result<()> {
    let (commands, inbox) = crossbeam_channel::unbounded();
    let server = Arc::new(Server {
        pools: Pools::new(config.capacity.requests()),
        config,
        tokenizer: Arc::new(tokenizer),
        template,
        replier: OnceLock::new(),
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
