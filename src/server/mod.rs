//! The HTTP server. It has one thread for all connections, two that prepare requests, and one that leads inference for
//! each loaded model.
//!
//! A request passes the [`guard`], is read within the [`limits`], and leases one of the [`models`]. Its [`api`] translates
//! it into the session's request. The model's [`worker`] gives that to the session, whose events come back as
//! [`updates`] and become the [`answer`].

mod answer;
mod api;
mod capacity;
mod config;
mod embedding;
mod failure;
mod guard;
mod json_cost;
mod limits;
mod listen;
mod log;
mod metrics;
mod model;
mod models;
mod pool;
mod recipe;
mod router;
mod routes;
mod saved_request;
mod single;
mod updates;
mod worker;

use std::net::TcpListener;
use std::sync::Arc;

use tokio::sync::oneshot;

use crate::engine::Source;
use crate::error::{IoContext, Result};
pub use capacity::Capacity;
pub use config::{Access, Config, ModelConfig, RouterConfig};
use limits::Pools;
use metrics::{Metrics, ServerMetrics};
use model::Model;
use models::Models;
pub use recipe::{Catalog, Offer, Recipe};
use router::Router;
pub use saved_request::RequestReader;
use single::Loader;

/// The threads that work on requests have stacks as large as a main thread's.
const STACK_BYTES: usize = 8 << 20;

struct Server {
    config: Config,
    pools: Arc<Pools>,
    metrics: ServerMetrics,
    models: Models,
}

/// Serves one model until a signal comes, or the model fails.
pub fn serve_one(listener: TcpListener, config: Config, recipe: Box<dyn Recipe>) -> Result<()> {
    let path = recipe.path()?;
    let draft = recipe.draft_path()?;
    let settings = recipe.settings(draft.as_deref())?;
    let source = Source::open_with_draft(&path, draft.as_deref(), &settings)?;
    let (model_config, preprocessor) = recipe.prepare(&path, &source)?;
    let pools = Arc::new(Pools::new(&config));
    let metrics = Arc::new(Metrics::new(None));
    let (model, inbox) =
        Model::new(model_config, preprocessor, Arc::clone(&source.files), Arc::clone(&pools), metrics);
    (config.announce)(&listener)?;
    let ended = single::start(Arc::clone(&model), inbox, Loader { recipe, source, settings })?;
    run(listener, config, pools, Models::One(model), ended)
}

/// Serves the models of a catalog until a signal comes.
pub fn serve_several(
    listener: TcpListener,
    config: Config,
    sharing: RouterConfig,
    catalog: Catalog,
) -> Result<()> {
    let pools = Arc::new(Pools::new(&config));
    let (router, ended) = Router::start(sharing, catalog, Arc::clone(&pools))?;
    (config.announce)(&listener)?;
    run(listener, config, pools, Models::Several(router), ended)
}

/// `ended` gets a result once the models have stopped.
fn run(
    listener: TcpListener,
    config: Config,
    pools: Arc<Pools>,
    models: Models,
    ended: oneshot::Receiver<Result<()>>,
) -> Result<()> {
    let metrics = ServerMetrics::new(Arc::clone(&pools.held));
    let server = Arc::new(Server { config, pools, metrics, models });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(limits::PREPARING_THREADS)
        .thread_name("prepare")
        .thread_stack_size(STACK_BYTES)
        .build()
        .doing(|| "start the server".into())?;
    let result = runtime.block_on(listen::run(server, listener, ended));
    runtime.shutdown_background();
    result
}
