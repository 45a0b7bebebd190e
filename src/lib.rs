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
//! For tools, JSON schemas, reasoning, stop strings and cancelling, make a [`Request`] and call [`Model::answer`] or
//! [`Model::stream`]. [`Plan`] and [`Residency`] show what is where in memory. Notices are `tracing` events.
//!
//! The default features `cli`, `server` and `hub` build the command. None of the library's interface needs them.

#![cfg_attr(
    not(feature = "cli"),
    allow(dead_code, unused_imports, reason = "the lower modules have parts that only the command calls")
)]

// `docs/architecture.md` maps the modules. Each uses only those in the groups after its own.
mod api;
#[cfg(feature = "cli")]
#[allow(missing_docs, reason = "only `unstable` exports from it")]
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

#[allow(missing_docs, reason = "only `unstable` exports from it")]
mod residency;

mod backend;

#[allow(missing_docs, reason = "only `unstable` exports from it")]
mod storage;
#[allow(missing_docs, reason = "only `unstable` exports from it")]
mod text;

mod gguf;

mod ledger;
#[allow(missing_docs, reason = "only `unstable` exports from it")]
mod settings;

mod os;

mod error;
mod size;
mod timeline;

#[cfg(test)]
#[path = "../tests/cli/support/needs.rs"]
mod needs;

pub use api::{
    Answer, CancelToken, ChatMessage, DevicePlan, Error, Event, LayerResidency, Message, Model, Options,
    Plan, Request, Residency, Result, Stream, TierResidency, Tool, isolate_templates,
};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main;
pub use engine::WarmupReport;
pub use engine::sampling::Sampling;
pub use session::{FinishReason, ToolCall, ToolChoice};

/// What the project's own tests and benchmarks need. It may change in any release.
#[doc(hidden)]
pub mod unstable {
    pub use crate::backend::cpu::{instruction_sets, kernel_speed};
    #[cfg(feature = "cli")]
    pub use crate::cli::{LoadFlags, SamplingFlags, decoder, feeder, read_uint16, translate};
    pub use crate::engine::PROGRAM_BYTES;
    pub use crate::gguf::{Extent, Gguf, Metadata, Strings, Tensor, TensorSpec, Value, Writer, shard_name};
    pub use crate::residency::{ExpertTable, Profile, Trace};
    pub use crate::settings::ProfilePath;
    pub use crate::storage::Files;
    pub use crate::text::reply::{Format, Gbnf, Grammar, GrammarSpec, Parser, Part, Thinking, Tool};
    pub use crate::text::{Chat, ChatTemplate, Special, Tokenizer};
    pub use preheat_quant::TensorType;
}
