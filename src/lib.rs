//! A runtime for mixture-of-experts language models in GGUF files.
//!
//! Most users want the `preheat` command. As a library, it loads a [`Model`], warms it and generates:
//!
//! ```no_run
//! use preheat::{Message, Model, Options, Sampling};
//!
//! let mut model = Model::load("model.gguf", &Options::default())?;
//! model.warm()?;
//! let chat = [Message::User("Explain how a heat pump works.")];
//! let answer = model.generate(&chat, Sampling::default(), 512, |text| print!("{text}"))?;
//! # Ok::<(), preheat::Error>(())
//! ```
//!
//! Notices are `tracing` events.

// `docs/architecture.md` maps the modules. Each uses only those in the groups after its own.
mod api;
#[cfg(feature = "cli")]
mod cli;

#[cfg(feature = "server")]
mod server;

mod session;

mod engine;

#[cfg(feature = "hub")]
mod hub;
mod placement;

mod model;

mod moe;

mod residency;

mod backend;

mod storage;
mod text;

mod gguf;

mod ledger;
mod settings;

mod os;

mod error;
mod size;

#[cfg(test)]
#[path = "../tests/cli/support/needs.rs"]
mod needs;

pub use api::{Answer, Error, Message, Model, Options, Result};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main;
pub use engine::WarmupReport;
pub use engine::sampling::Sampling;

/// What the project's own tests and benchmarks need. It may change in any release.
#[doc(hidden)]
pub mod unstable {
    pub use crate::backend::cpu::{instruction_sets, kernel_speed};
    #[cfg(feature = "cli")]
    pub use crate::cli::{decoder, feeder};
    pub use crate::gguf::{Extent, Gguf, Metadata, Tensor, TensorSpec, Value, Writer, shard_name};
    pub use crate::residency::Trace;
    pub use preheat_quant::TensorType;
}
