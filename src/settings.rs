//! What the user asked for, resolved from the flags once. `None` leaves the choice to the plan.

use std::path::PathBuf;

pub use preheat_quant::{CacheType, CacheTypes};

/// Tokens in one pass. From memory, a larger batch is no faster.
pub const USUAL_BATCH: usize = 512;

pub const MAX_THREADS: u64 = 1024;
pub const MAX_GPUS: usize = 16;
pub const MAX_SEQUENCES: usize = 128;
/// Tokens in one draft.
pub const MAX_DRAFT: usize = 64;

/// Where the weights that are in host memory live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// The mapped file: shared with other processes, and outliving this one.
    PageCache,
    /// An arena of our own, filled by direct reads.
    Pinned,
}

impl Tier {
    pub fn name(self) -> &'static str {
        match self {
            Self::PageCache => "page cache",
            Self::Pinned => "pinned arena",
        }
    }
}

/// How the pinned tier is read into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Io {
    /// io_uring where it is allowed, and otherwise pread
    #[default]
    Auto,
    /// io_uring, or an error
    Uring,
    /// pread on a pool of threads
    Pread,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Numa {
    /// Split each matrix's rows over the nodes, and compute them there
    Distribute,
    /// Keep to the first node
    Isolate,
    /// Keep to the CPUs and memory that numactl allows
    Numactl,
}

/// Where expert heat is kept between runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ProfilePath {
    /// In the cache folder, under a name made from the model.
    #[default]
    Automatic,
    At(PathBuf),
    Nowhere,
}

/// Sends the tensors whose names match a pattern to a device.
#[derive(Clone, Debug)]
pub struct Override {
    pub text: String,
    pub pattern: regex_automata::meta::Regex,
    /// The `N` of `CUDAN`, or `None` for the CPU.
    pub ordinal: Option<usize>,
}

/// A list has an entry for each GPU in use. One of sizes may also have one for all, or be empty.
#[derive(Clone, Debug, Default)]
pub struct GpuSettings {
    /// The `N` of each `CUDAN` to use. The default is all.
    pub ordinals: Option<Vec<usize>>,
    pub vram_bytes: Vec<u64>,
    pub expert_vram_bytes: Vec<u64>,
    /// What to leave free.
    pub margin_bytes: Vec<u64>,
    /// The most layers whose dense weights go on GPUs. The head is the first of them.
    pub layers: Option<usize>,
    /// Each GPU's share of those.
    pub shares: Vec<f64>,
    /// The GPU that gets the head, as an index among those in use.
    pub main: Option<usize>,
    /// Whether that is the only one.
    pub single: bool,
    /// The earlier wins.
    pub overrides: Vec<Override>,
    /// The experts of so many first layers stay on the host.
    pub cpu_expert_layers: usize,
    /// The tokens of a batch for which an expert is uploaded, in place of the measured break-even.
    pub upload_tokens: Option<usize>,
}

impl GpuSettings {
    /// Whether the card with this index, among those in use, may have work.
    pub fn uses(&self, index: usize) -> bool {
        !self.single || index == self.main.unwrap_or(0)
    }

    /// Whether the flags show that the user expects a GPU.
    pub fn expect_one(&self) -> bool {
        let has_list =
            !(self.vram_bytes.is_empty() && self.expert_vram_bytes.is_empty() && self.shares.is_empty());
        has_list
            || self.layers.is_some_and(|layers| layers > 0)
            || self.main.is_some()
            || self.cpu_expert_layers > 0
            || !self.overrides.is_empty()
    }
}

/// For several sequences at once, which share the context.
#[derive(Clone, Copy, Debug)]
pub struct Serving {
    pub sequences: usize,
    /// For saved pages and states.
    pub cache_bytes: Option<u64>,
    /// What the server itself may take: so much, and so much for each token of the vocabulary.
    pub own_bytes: u64,
    pub own_bytes_per_word: u64,
}

/// A draft has no tokens, or from `least` to `most`.
#[derive(Clone, Copy, Debug)]
pub struct DraftLengths {
    pub least: usize,
    pub most: usize,
}

/// Drafts that are copied from earlier in the sequence.
#[derive(Clone, Copy, Debug)]
pub struct LookupSettings {
    pub lengths: DraftLengths,
    /// The last tokens that must have occurred before, and how often with the same one after them.
    pub match_tokens: usize,
    pub least_hits: usize,
}

/// Drafts from the model's MTP block.
#[derive(Clone, Copy, Debug)]
pub struct HeadSettings {
    pub lengths: DraftLengths,
    pub least_probability: f32,
    pub cache_types: CacheTypes,
    /// `None` leaves it to `-ngl`.
    pub may_use_gpu: Option<bool>,
    pub has_cpu_experts: bool,
}

impl HeadSettings {
    /// For looking at its logits.
    pub fn of_length(most: usize) -> Self {
        let (lengths, cache_types) = (DraftLengths { least: 0, most }, CacheTypes::default());
        Self { lengths, least_probability: 0.0, cache_types, may_use_gpu: None, has_cpu_experts: false }
    }
}

/// The default is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Speculation {
    pub lookup: Option<LookupSettings>,
    pub head: Option<HeadSettings>,
    /// Whether each draft is as long as it may be, whatever that costs.
    pub is_fixed: bool,
}

impl Speculation {
    /// In any one draft.
    pub fn most_tokens(&self) -> usize {
        self.lookup.map_or(0, |lookup| lookup.lengths.most).max(self.head.map_or(0, |head| head.lengths.most))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// A cap on the process's resident memory.
    pub ram_bytes: Option<u64>,
    /// A cap on the routed experts alone.
    pub expert_ram_bytes: Option<u64>,
    pub tier: Option<Tier>,
    pub lock: bool,
    pub io: Io,
    pub no_prefetch: bool,
    pub numa: Option<Numa>,
    pub profile: ProfilePath,
    pub gpus: GpuSettings,

    /// Tokens of context. 0 is the length that the model was trained for.
    pub context: Option<usize>,
    pub cache_types: CacheTypes,
    /// How far the plan may shrink a context that was not given.
    pub smallest_context: Option<usize>,
    /// Tokens in one forward pass.
    pub batch: Option<usize>,
    /// A cap on `batch`.
    pub largest_batch: Option<usize>,
    /// Whether logits are wanted for many tokens of a batch, and not only its last.
    pub all_logits: bool,
    /// Whether one sequence goes back to where it has been, for which a recurrent or sliding-window state is saved.
    pub reuses_prompts: bool,
    pub serving: Option<Serving>,
    pub speculation: Speculation,
    /// Whether to record the routing of every token.
    pub trace: bool,

    pub threads: Option<usize>,
    pub instruction_set: Option<String>,
}

impl Settings {
    /// For a command that wants every token's logits. Its context is `context` unless one was given, and its
    /// batch does not depend on the memory, so that neither does its result.
    pub fn for_scoring(self, context: usize) -> Self {
        let (context, batch) = (self.context.or(Some(context)), self.batch.or(Some(USUAL_BATCH)));
        Self { context, batch, all_logits: true, ..self }
    }
}
