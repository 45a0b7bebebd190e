//! A runtime for mixture-of-experts language models in GGUF files.
//!
//! The supported interface is the `preheat` command. `docs/architecture.md` maps the modules: each uses only
//! those that are listed after it here.

mod cli;

mod server;

mod engine;

mod hub;
mod placement;

mod model;

mod residency;

mod backend;

mod storage;
mod text;

mod gguf;

mod error;
mod host;
mod ledger;
mod quant;
mod settings;
mod size;

pub use cli::main;

/// What the project's own tests and benchmarks need. It may change in any release.
#[doc(hidden)]
pub mod unstable {
    pub use crate::backend::cpu::{instruction_sets, kernel_speed};
    pub use crate::cli::feeder;
    pub use crate::gguf::{Extent, Gguf, Metadata, Tensor, TensorSpec, Value, Writer, shard_name};
    pub use crate::quant::TensorType;
    pub use crate::residency::Trace;
}
