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

/// Drafts from a network: the model's MTP block, or a draft model.
#[derive(Clone, Copy, Debug)]
pub struct DraftSettings {
    pub lengths: DraftLengths,
    /// A draft ends where the network is less sure of its token than this.
    pub min_probability: f32,
    pub cache_types: CacheTypes,
    /// The most of its layers that go on GPUs. Without a limit, an MTP block goes where the model's head may.
    pub gpu_layers: Option<usize>,
    /// Whether its experts stay on the host.
    pub has_cpu_experts: bool,
}

impl DraftSettings {
    /// Settings that always draft `most` tokens, for recording the MTP block's logits.
    pub fn of_length(most: usize) -> Self {
        Self {
            lengths: DraftLengths { least: 0, most },
            min_probability: 0.0,
            cache_types: CacheTypes::default(),
            gpu_layers: None,
            has_cpu_experts: false,
        }
    }
}

/// The drafters of speculative decoding. The default is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Speculation {
    pub lookup: Option<LookupSettings>,
    /// At most one of these two is set.
    pub head: Option<DraftSettings>,
    pub model: Option<DraftSettings>,
    /// Whether each draft is as long as it may be, whatever that costs.
    pub is_fixed: bool,
}

impl Speculation {
    /// The settings of the MTP head or of the draft model.
    pub fn network(&self) -> Option<DraftSettings> {
        self.head.or(self.model)
    }

    /// The most tokens that any drafter puts in one draft.
    pub fn most_tokens(&self) -> usize {
        let from_lookup = self.lookup.map_or(0, |lookup| lookup.lengths.most);
        from_lookup.max(self.network().map_or(0, |network| network.lengths.most))
    }
}
