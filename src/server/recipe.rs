//! What the front end tells the server about its models: which there are, and how each is loaded.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::ModelConfig;
use crate::engine::{Engine, Meter, Source};
use crate::error::Result;
use crate::placement::Plan;
use crate::residency::KeptExperts;
use crate::session::Preprocessor;
use crate::settings::Settings;

/// The steps of loading one model, in their order. The server plans between them.
pub trait Recipe: Send + Sync {
    /// The model's file, which is downloaded first if need be.
    fn path(&self) -> Result<PathBuf>;
    /// The same for the file of its draft model or its MTP head, if it has one.
    fn draft_path(&self) -> Result<Option<PathBuf>>;
    fn settings(&self, draft: Option<&Path>) -> Result<Settings>;
    fn prepare(&self, path: &Path, source: &Source) -> Result<(ModelConfig, Preprocessor)>;
    /// Loads and warms the model, and returns it with its plan as JSON.
    fn load(
        &self,
        source: Source,
        settings: &Settings,
        plan: Plan,
        kept: Option<KeptExperts>,
        meter: &Meter,
    ) -> Result<(Engine, Value)>;
}

/// One of several models that a server can load.
#[derive(Clone)]
pub struct Offer {
    pub name: String,
    pub aliases: Vec<String>,
    /// Its file, or its first shard. `None` until it has been downloaded.
    pub path: Option<PathBuf>,
    /// The size of all its shards, or 0 if that is not known.
    pub file_bytes: u64,
    pub loads_at_start: bool,
    /// Whether it is in the list of models. If not, it joins the list when a request names it.
    pub is_listed: bool,
    /// It fails if the model's own flags are wrong.
    pub recipe: Arc<dyn Fn() -> Result<Box<dyn Recipe>> + Send + Sync>,
}

/// Lists the models as they are now. No two have the same name.
pub type Catalog = Box<dyn Fn() -> Result<Vec<Offer>> + Send + Sync>;
