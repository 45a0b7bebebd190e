//! What can go wrong when a model is fitted into memory, placed on devices and warmed.

use super::{Cause, Kind};
use crate::size::Size;

#[derive(Clone, Debug, thiserror::Error)]
pub enum BudgetCause {
    #[error("the system refused {} for {item} ({cause})", Size(*bytes))]
    AllocationRefused { bytes: u64, item: &'static str, cause: String },
    /// Even the model's smallest layout exceeds the host's budget.
    #[error(
        "the model does not fit: with a context of {context} it needs at least {} ({parts}), and the budget is {} \
         ({budget_origin}), which is {} short",
        Size(*needed_bytes),
        Size(*budget_bytes),
        Size(needed_bytes - budget_bytes)
    )]
    DoesNotFit {
        context: usize,
        needed_bytes: u64,
        /// The largest lines of the plan, as in "dense weights 1.2 GiB, KV cache 3.0 GiB".
        parts: String,
        budget_bytes: u64,
        budget_origin: String,
        /// The longest context that would fit, if any would.
        fitting_context: Option<usize>,
        /// The batch size to use with that context, if the user chose the batch size.
        fitting_batch: Option<usize>,
    },
    #[error(
        "the plan needs {} on {device}, and other models now leave only {}",
        Size(*needed_bytes),
        Size(*free_bytes)
    )]
    TakenByOtherModels { device: String, needed_bytes: u64, free_bytes: u64 },
    #[error("the cap on RAM is {}, but there is only {} ({limit})", Size(*cap_bytes), Size(*available_bytes))]
    RamCapTooHigh { cap_bytes: u64, available_bytes: u64, limit: String },
    #[error("the cap on experts in RAM is {}, but two of this model's experts must fit", Size(*cap_bytes))]
    ExpertCapTooLow { cap_bytes: u64, smallest_bytes: u64 },
    #[error("a context of {context} tokens is outside the limits of 1 to {limit}")]
    ContextOutOfRange { context: usize, limit: usize },
    #[error("what the tensor overrides put on {device} is {} too large for it", Size(*excess_bytes))]
    OverridesTooLarge { device: String, excess_bytes: u64 },
    #[error("{count} of {total} dense layers run on the CPU, since they do not fit on the GPUs")]
    DenseLayersOnCpu { count: usize, total: usize },
    #[error("the experts of {layers} layers are kept off the GPUs, so they are never promoted")]
    ExpertsKeptOffGpus {
        layers: usize,
        /// The experts of the whole model.
        experts: usize,
        /// The VRAM slots that the other layers have.
        slots: usize,
        /// The VRAM slots that there would be if every layer could use them.
        unrestricted_slots: usize,
    },
    /// What the settings could shrink takes much of the room that experts would otherwise have on the host.
    #[error("RAM has room for only {slots} of {experts} experts ({}), beside {parts}", Size(*expert_bytes))]
    FewExperts {
        slots: usize,
        experts: usize,
        expert_bytes: u64,
        /// The lines of the plan that could shrink, as in "KV cache 3.0 GiB, scratch 1.2 GiB".
        parts: String,
        /// The settings that would each make a difference, the most effective first.
        levers: Vec<Lever>,
    },
    #[error("the model is not locked in RAM, since a mapped model that does not fit has to give pages back")]
    LockIgnored,
    #[error("the profile is not saved: {cause}")]
    ProfileNotSaved { cause: String },
    #[error("there is no home folder to keep the profile in")]
    NoProfileFolder,
    #[error("these experts give NaN: {experts}")]
    ExpertsGiveNan { experts: String },
}

/// A setting that leaves more room for experts when it is lowered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lever {
    Context,
    Batch,
    Sequences,
    PromptCache,
}

impl BudgetCause {
    pub fn kind(&self) -> Kind {
        match self {
            Self::AllocationRefused { .. }
            | Self::DoesNotFit { .. }
            | Self::TakenByOtherModels { .. }
            | Self::RamCapTooHigh { .. }
            | Self::ExpertCapTooLow { .. }
            | Self::OverridesTooLarge { .. }
            | Self::DenseLayersOnCpu { .. }
            | Self::FewExperts { .. }
            | Self::LockIgnored => Kind::Memory,
            Self::ContextOutOfRange { .. } | Self::ExpertsKeptOffGpus { .. } => Kind::Input,
            Self::ProfileNotSaved { .. } | Self::NoProfileFolder => Kind::System,
            Self::ExpertsGiveNan { .. } => Kind::Model,
        }
    }

    /// As [`notice`](super::notice), for a choice of the plan that is worth knowing but is no warning.
    pub fn inform(self) {
        let cause = Cause::from(self);
        tracing::info!(message = &cause as &dyn std::error::Error);
    }
}
