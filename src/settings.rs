//! What the user asked for, as a front end resolved it. `None` leaves the choice to the plan.

mod rope;
mod speculation;

use std::path::PathBuf;

pub use preheat_quant::{CacheType, CacheTypes};
pub use rope::{RopeScaling, RopeSettings};
pub use speculation::*;

#[cfg(feature = "cli")]
use crate::os::ASYNC_READS_NAME;

/// The default number of tokens in one forward pass. With all weights in memory, a larger batch is no faster.
pub const USUAL_BATCH: usize = 512;

pub const MAX_THREADS: u64 = 1024;
pub const MAX_GPUS: usize = 16;
pub const MAX_SEQUENCES: usize = 128;
/// The most tokens in one draft of speculative decoding.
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Io {
    /// The system's asynchronous reads where they are allowed, and otherwise a thread pool.
    #[cfg_attr(feature = "cli", value(help = format!("{ASYNC_READS_NAME} where it is allowed, and otherwise pread")))]
    #[default]
    Auto,
    /// The system's asynchronous reads, or an error.
    #[cfg_attr(feature = "cli", value(help = format!("{ASYNC_READS_NAME}, or an error")))]
    Uring,
    /// pread on a pool of threads
    Pread,
}

/// How a GPU and the other devices tell each other that activations are ready, in a pass of a few tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum HandOff {
    /// Flags, unless a GPU drives a display or experts are read from disk
    #[default]
    Auto,
    /// Flags in host memory, which kernels wait for. It needs graphs
    Flags,
    /// The driver's events
    Events,
}

/// How threads and weights are placed on a machine with several NUMA nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Numa {
    /// Split each matrix's rows over the nodes, and compute them there
    Distribute,
    /// Keep to the first node
    Isolate,
    /// Keep to the CPUs and memory that numactl allows
    Numactl,
}

/// Where the profile, which counts the uses of each expert, is kept between runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ProfilePath {
    /// In the cache folder, under a name made from the model.
    #[default]
    Automatic,
    At(PathBuf),
    Nowhere,
}

/// The name by which users know a card: its platform's name, and its number there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CardName {
    pub platform: &'static str,
    pub ordinal: usize,
}

impl std::fmt::Display for CardName {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}{}", self.platform, self.ordinal)
    }
}

/// Sends the tensors whose names match a pattern to a device.
#[derive(Clone, Debug)]
pub struct Override {
    pub text: String,
    pub pattern: regex_automata::meta::Regex,
    /// It is `None` for the CPU.
    pub card: Option<CardName>,
}

/// Which GPUs to use, and what to put on them.
///
/// Each list has an entry for each GPU in use. A list of sizes may instead have one entry for all, or be empty.
#[derive(Clone, Debug, Default)]
pub struct GpuSettings {
    /// The GPUs to use. The default is all that are worth using.
    pub cards: Option<Vec<CardName>>,
    /// A cap on all that is put in VRAM.
    pub vram_bytes: Vec<u64>,
    /// A cap on the routed experts in VRAM.
    pub expert_vram_bytes: Vec<u64>,
    /// The VRAM to leave free.
    pub margin_bytes: Vec<u64>,
    /// The most layers whose dense weights go on GPUs. The output head counts as the first of them.
    pub layers: Option<usize>,
    /// Each GPU's share of those layers.
    pub shares: Vec<f64>,
    /// The GPU that gets the output head, as an index among those in use.
    pub main: Option<usize>,
    /// Whether the main GPU is the only one that gets work.
    pub single: bool,
    /// Where several match a tensor, the earliest wins.
    pub overrides: Vec<Override>,
    /// The experts of this many layers, counted from the first, stay on the host.
    pub cpu_expert_layers: usize,
    /// An expert is uploaded for a batch if it has this many tokens. The default is the measured break-even point.
    pub upload_tokens: Option<usize>,
    /// Whether every kernel is launched by itself, and no pass is replayed as a graph.
    pub no_graphs: bool,
    pub hand_off: HandOff,
}

impl GpuSettings {
    /// Whether the card with this index, among those in use, may have work.
    pub fn uses(&self, index: usize) -> bool {
        !self.single || index == self.main.unwrap_or(0)
    }

    /// Whether the settings show that the user expects a GPU.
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

/// The settings for running several sequences at once, which share the context.
#[derive(Clone, Copy, Debug)]
pub struct Serving {
    pub sequences: usize,
    /// The size of the prompt cache, which holds saved KV pages and recurrent states.
    pub cache_bytes: Option<u64>,
    /// The memory that the server itself may take, whatever the model, given the host's budget.
    pub own_bytes: fn(budget_bytes: u64) -> u64,
    /// What the server may take on top of that for each sequence, and for each token of the vocabulary.
    pub own_bytes_per_sequence: u64,
    pub own_bytes_per_vocabulary_token: u64,
}

/// How the outputs of an input's tokens become its embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Pooling {
    /// They do not: each token has its own
    None,
    /// Their mean
    Mean,
    /// The first token's
    Cls,
    /// The last token's
    Last,
    /// A classifier scores the input, as in a reranker
    Rank,
}

impl Pooling {
    /// The numbers are those of `pooling_type` in a GGUF, and the order of the variants.
    pub fn from_number(number: u32) -> Option<Self> {
        [Self::None, Self::Mean, Self::Cls, Self::Last, Self::Rank].get(number as usize).copied()
    }
}

/// What an embedding is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Normalization {
    None,
    /// What brings its largest magnitude just within the range of a 16-bit integer.
    MaxAbsolute,
    /// Its p-norm for this p.
    Norm(i32),
}

impl Normalization {
    pub const EUCLIDEAN: Self = Self::Norm(2);

    /// The numbers are llama.cpp's.
    pub fn from_number(number: i32) -> Option<Self> {
        match number {
            ..-1 => None,
            -1 => Some(Self::None),
            0 => Some(Self::MaxAbsolute),
            power => Some(Self::Norm(power)),
        }
    }
}

impl Default for Normalization {
    fn default() -> Self {
        Self::EUCLIDEAN
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct EmbeddingSettings {
    /// Whether a model that could generate is to embed instead. An embedding model's own file says that it embeds.
    pub is_enabled: bool,
    /// It replaces the model's own.
    pub pooling: Option<Pooling>,
    pub normalization: Normalization,
}

/// A value that replaces, or adds to, the metadata of a model's file.
#[derive(Clone, Debug, PartialEq)]
pub enum MetadataValue {
    Integer(i64),
    Float(f32),
    Bool(bool),
    Text(String),
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Keys of the model's metadata, each with the value that it is to have. The file is not changed.
    pub metadata_overrides: Vec<(String, MetadataValue)>,
    pub rope: RopeSettings,

    /// A cap on the process's resident memory.
    pub ram_bytes: Option<u64>,
    /// A cap on the routed experts alone.
    pub expert_ram_bytes: Option<u64>,
    pub tier: Option<Tier>,
    /// Whether to lock the weights in RAM.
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
    /// How far the plan may lengthen such a context into spare memory, if not to the trained length.
    pub longest_spare_context: Option<usize>,
    /// Tokens in one forward pass.
    pub batch: Option<usize>,
    /// A cap on `batch`.
    pub largest_batch: Option<usize>,
    /// The most tokens of a prompt that go through the model layer by layer. 0 switches that off.
    pub long_batch: Option<usize>,
    /// Whether logits are wanted for many tokens of a batch, and not only its last.
    pub all_logits: bool,
    /// Whether a single sequence reuses the prefix of its last prompt, as a chat does. That needs room for a saved
    /// recurrent or sliding-window state.
    pub reuses_prompts: bool,
    /// The cap on the prompt cache on disk, which is off without one.
    pub disk_cache_bytes: Option<u64>,
    pub serving: Option<Serving>,
    pub speculation: Speculation,
    pub embedding: EmbeddingSettings,
    /// The memory for enforcing JSON schemas and tool calls, for each token of the vocabulary. It is 0 if none are.
    pub grammar_bytes_per_token: u64,
    /// Whether to record the routing of every token.
    pub trace: bool,

    pub threads: Option<usize>,
    /// The threads for a batch of more than one token, if they differ.
    pub batch_threads: Option<usize>,
    pub instruction_set: Option<String>,
}

impl Settings {
    /// For a command that wants every token's logits. Its context is `context` unless one was given, and its
    /// batch does not depend on the memory, so that neither does its result.
    pub fn for_scoring(self, context: usize) -> Self {
        let context = self.context.or(Some(context));
        let batch = self.batch.or(Some(USUAL_BATCH));
        Self { context, batch, all_logits: true, disk_cache_bytes: None, ..self }
    }
}
