//! How an embedder wants a model loaded.

use super::{Error, Result};
use crate::session::GRAMMAR_BYTES_PER_TOKEN;
use crate::settings::{GpuSettings, MAX_THREADS, ProfilePath, Settings};

/// How to load a model. The defaults are those of the command.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// A cap on the process's resident memory, as `--ram`.
    pub ram_bytes: Option<u64>,
    /// A cap on the RAM for the routed experts alone, as `--expert-ram`.
    pub expert_ram_bytes: Option<u64>,
    /// Tokens of context, as `-c`.
    pub context: Option<usize>,
    /// The threads to compute with, as `-t`.
    pub threads: Option<usize>,
    /// Leaves the GPUs alone.
    pub cpu_only: bool,
    /// Neither reads nor saves which experts are hot.
    pub no_profile: bool,
    /// A chat template in place of the model's own: a name such as `chatml`, or Jinja text.
    pub chat_template: Option<String>,
    /// Makes room within `ram_bytes` for enforcing schemas and required tool calls, which takes 480 bytes for each
    /// token of the vocabulary. Without it, such requests are refused. If `ram_bytes` is not set, there is always room.
    pub reserve_grammar: bool,
}

impl Options {
    pub(super) fn settings(&self) -> Result<Settings> {
        if let Some(threads) = self.threads
            && !(1..=MAX_THREADS).contains(&(threads as u64))
        {
            return Err(Error::Input(format!(
                "{threads} threads were asked for; use from 1 to {MAX_THREADS}"
            )));
        }
        let has_grammar = self.reserve_grammar || self.ram_bytes.is_none();
        let mut gpus = GpuSettings::default();
        if self.cpu_only {
            gpus.cards = Some(Vec::new());
        }
        Ok(Settings {
            ram_bytes: self.ram_bytes,
            expert_ram_bytes: self.expert_ram_bytes,
            context: self.context,
            threads: self.threads,
            gpus,
            profile: if self.no_profile { ProfilePath::Nowhere } else { ProfilePath::Automatic },
            reuses_prompts: true,
            grammar_bytes_per_token: if has_grammar { GRAMMAR_BYTES_PER_TOKEN } else { 0 },
            ..Settings::default()
        })
    }
}
