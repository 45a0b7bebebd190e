//! The settings of speculative decoding.

use super::CacheTypes;

/// A draft has no tokens, or from `least` to `most`.
#[derive(Clone, Copy, Debug)]
pub struct DraftLengths {
    pub least: usize,
    pub most: usize,
}

/// Prompt lookup decoding: drafts that are copied from earlier in the sequence.
#[derive(Clone, Copy, Debug)]
pub struct LookupSettings {
    pub lengths: DraftLengths,
    /// The length of the n-gram at the end of the sequence that must have occurred before.
    pub match_tokens: usize,
    /// How often that n-gram must have been followed by the same token.
    pub min_hits: usize,
}

/// Drafts from the model's MTP block.
#[derive(Clone, Copy, Debug)]
pub struct MtpSettings {
    pub lengths: DraftLengths,
    /// A draft ends where the MTP block is less sure of its token than this.
    pub min_probability: f32,
    pub cache_types: CacheTypes,
    /// Whether the MTP block may run on a GPU. `None` leaves that to [`GpuSettings::layers`].
    pub may_use_gpu: Option<bool>,
    /// Whether the MTP block's experts stay on the host.
    pub has_cpu_experts: bool,
}

impl MtpSettings {
    /// Settings that always draft `most` tokens, for recording the MTP block's logits.
    pub fn of_length(most: usize) -> Self {
        Self {
            lengths: DraftLengths { least: 0, most },
            min_probability: 0.0,
            cache_types: CacheTypes::default(),
            may_use_gpu: None,
            has_cpu_experts: false,
        }
    }
}

/// The drafters of speculative decoding. The default is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Speculation {
    pub lookup: Option<LookupSettings>,
    pub head: Option<MtpSettings>,
    /// Whether each draft is as long as it may be, whatever that costs.
    pub is_fixed: bool,
}

impl Speculation {
    /// The most tokens that any drafter puts in one draft.
    pub fn most_tokens(&self) -> usize {
        self.lookup.map_or(0, |lookup| lookup.lengths.most).max(self.head.map_or(0, |head| head.lengths.most))
    }
}
