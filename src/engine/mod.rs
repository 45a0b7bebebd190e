//! A loaded model that works on tokens: loading, warmup, forward passes, the scheduler, speculation and sampling.

pub mod batching;
mod break_even;
mod costs;
mod disk_cache;
mod draft_model;
mod embedding;
mod embedding_mode;
pub mod estimate;
mod load;
mod long_batch;
mod pass;
pub mod sampling;
mod setup;
pub mod speculation;
mod status;
mod teacher_forcing;
mod warmup;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use batching::Limits;
pub use costs::{TokenCosts, measure_peaks};
pub use embedding::{EmbeddingEnd, EmbeddingInput, EmbeddingListener, EmbeddingQueue};
pub use embedding_mode::EmbeddingMode;
pub use setup::{PROGRAM_BYTES, Source};
pub use status::ExpertMap;
pub use warmup::{Reach, WarmupReport};

use crate::backend::cpu::CpuTotals;
use crate::backend::{Devices, Routing};
use crate::error::{RequestCause, Result, fail};
use crate::ledger::Account;
use crate::model::{Caches, Model};
use crate::placement::Plan;
use crate::residency::{Pager, PagerStats, Profile};

/// How far loading and warmup have come. Another thread may read it while they wait for the disk.
#[derive(Default)]
pub struct Meter {
    pub bytes: Arc<AtomicU64>,
    pub total_bytes: AtomicU64,
    pub experts: AtomicU64,
    pub total_experts: AtomicU64,
}

impl Meter {
    /// Resets the count of bytes, for a step that shows its own progress.
    pub fn restart(&self) {
        self.bytes.store(0, Ordering::Relaxed);
        self.total_bytes.store(0, Ordering::Relaxed);
    }
}

pub struct Engine {
    source: Source,
    plan: Plan,
    devices: Devices,
    model: Model,
    pager: Pager,
    profile: Profile,
    routings: [Routing; 2],
    caches: Caches,
    limits: Limits,
    disk_setup: Option<disk_cache::DiskSetup>,
    /// The position at which the last traced run began.
    last_position: usize,
    /// The routing of the only sequence, if it is being recorded. The shape is `[tokens, routed layers, top_k]`.
    trace: Option<Vec<u16>>,
    draft_model: Option<Box<Engine>>,
    /// Declared last, so that the ledger gets the bytes back only after the memory has been freed.
    _account: Account,
}

impl Engine {
    pub fn source(&self) -> &Source {
        &self.source
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn vocabulary(&self) -> usize {
        self.model.vocabulary()
    }

    pub fn instruction_set(&self) -> &'static str {
        self.devices.cpu.instruction_set()
    }

    pub fn read_method(&self) -> &'static str {
        self.pager.method()
    }

    pub fn cpu_totals(&self) -> CpuTotals {
        self.devices.cpu.totals()
    }

    pub fn pager_stats(&self) -> PagerStats {
        self.pager.stats()
    }

    /// The routing of every token in the sequence, if the settings asked for it.
    pub fn trace(&self) -> Option<&[u16]> {
        self.trace.as_deref()
    }

    pub fn save_profile(&self) {
        self.profile.save(self.pager.counts());
    }

    /// Whether a sequence can start from pages that an earlier one computed. If not, the plan has no room for that.
    pub fn reuses_prompts(&self) -> bool {
        self.caches.capacity.lists_pages
    }
}

/// Refuses a prompt that is empty, or longer than the context.
pub fn check_prompt_length(tokens: usize, context: usize) -> Result<()> {
    if tokens == 0 {
        fail!(Input, "the prompt is empty; give some text");
    }
    if tokens > context {
        return Err(RequestCause::PromptTooLong { tokens, context }.into());
    }
    Ok(())
}

/// Refuses a token whose id is outside a vocabulary of this size.
pub fn check_token_ids(tokens: &[u32], vocabulary: usize) -> Result<()> {
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
        fail!(
            Input,
            "there is no token {token}: this model's ids go from 0 to {}",
            vocabulary.saturating_sub(1)
        );
    }
    Ok(())
}
