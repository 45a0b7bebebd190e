//! The flags that several subcommands share, and their meaning as [`Settings`].

use std::path::PathBuf;

use clap::builder::{BoolishValueParser, RangedU64ValueParser};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};

use super::gpu_flags::GpuFlags;
use crate::engine::sampling::Sampling;
use crate::hub::Reference;
use crate::settings::{CacheType, CacheTypes, Io, MAX_THREADS, Numa, ProfilePath, Settings, Tier};
use crate::size::{MIB, Size};

const MAX_BATCH: u64 = 1 << 20;

pub fn from_one_to(limit: u64) -> RangedU64ValueParser<usize> {
    (1..=limit).into()
}

/// Parses `--ram`. A number without a unit is bytes, so a small one is refused: its unit must have been forgotten.
fn ram(text: &str) -> Result<Size, String> {
    match text.parse::<f64>() {
        Ok(number) if (1.0..MIB as f64).contains(&number) => {
            Err(format!("give it a unit, as in {text}G or {text}M"))
        }
        _ => text.parse(),
    }
}

fn cache_type() -> impl TypedValueParser<Value = CacheType> {
    PossibleValuesParser::new(CacheType::ALL.map(CacheType::name))
        .map(|name| CacheType::from_name(&name).expect("it is one of the possible values"))
}

#[derive(Args)]
#[group(required = true, multiple = false)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A GGUF file, or any shard of a split one
    #[arg(short, long, value_name = "PATH")]
    pub model: Option<PathBuf>,
    /// A Hugging Face repository (also -hf)
    #[arg(long, value_name = "USER/REPO[:QUANT]")]
    pub hf_repo: Option<Reference>,
}

#[derive(Args)]
#[command(next_help_heading = "Heat")]
pub struct ProfileFlags {
    /// Where expert heat is kept between runs [default: under $PREHEAT_CACHE, else ~/.cache/preheat]
    #[arg(long, value_name = "PATH", overrides_with = "no_profile")]
    profile: Option<PathBuf>,
    /// Neither read nor save expert heat
    #[arg(long)]
    no_profile: bool,
}

impl ProfileFlags {
    pub fn path(&self) -> ProfilePath {
        match &self.profile {
            _ if self.no_profile => ProfilePath::Nowhere,
            Some(path) => ProfilePath::At(path.clone()),
            None => ProfilePath::Automatic,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum LoadMode {
    /// The page cache if the model fits, and otherwise the arena
    Auto,
    /// The page cache
    Mmap,
    /// The arena
    #[value(alias = "dio")]
    None,
    /// The arena, locked in RAM
    Mlock,
    /// The page cache, locked in RAM
    #[value(name = "mmap+mlock")]
    MmapMlock,
}

/// The flags for loading a model. The threads are left out, because `bench` takes a list of them.
#[derive(Args)]
pub struct EngineFlags {
    #[command(flatten)]
    pub model: ModelFlags,

    /// A hard cap on resident memory, as in 16G [default: what is available, less a margin]
    #[arg(long, value_name = "SIZE", value_parser = ram, help_heading = "Memory")]
    ram: Option<Size>,
    /// A cap on the routed experts alone
    #[arg(long, value_name = "SIZE", help_heading = "Memory")]
    expert_ram: Option<Size>,
    /// Tokens of context; 0 is the trained length [default: up to 32768, less if memory is short]
    #[arg(short, long, value_name = "N", help_heading = "Memory")]
    ctx_size: Option<usize>,
    /// How the KV cache stores keys (also -ctk)
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = cache_type(), help_heading = "Memory")]
    cache_type_k: CacheType,
    /// And values (also -ctv)
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = cache_type(), help_heading = "Memory")]
    cache_type_v: CacheType,
    /// Whether the plan may shrink a context that -c does not give
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on", help_heading = "Memory")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    fit: Option<bool>,
    /// How far it may shrink it [default: 4096]
    #[arg(long, value_name = "N", value_parser = from_one_to(u32::MAX.into()), help_heading = "Memory")]
    fit_ctx: Option<usize>,
    /// Tokens in one pass (also -ub) [default: 512, or up to 4096 when experts are paged]
    #[arg(long, value_name = "N", value_parser = from_one_to(MAX_BATCH), help_heading = "Memory")]
    ubatch_size: Option<usize>,
    /// A cap on -ub
    #[arg(short, long, value_name = "N", value_parser = from_one_to(MAX_BATCH), help_heading = "Memory")]
    batch_size: Option<usize>,

    /// Where weights live in host memory
    #[arg(long, value_name = "MODE", default_value = "auto", help_heading = "Reading")]
    load_mode: LoadMode,
    /// Read the weights into an arena, and do not map the file
    #[arg(long, help_heading = "Reading")]
    no_mmap: bool,
    /// Lock the weights in RAM
    #[arg(long, help_heading = "Reading")]
    mlock: bool,
    /// How the arena is read into
    #[arg(long, value_name = "HOW", default_value = "auto", help_heading = "Reading")]
    io: Io,
    /// Do not prefetch the experts that the next layer is predicted to use
    #[arg(long, help_heading = "Reading")]
    no_prefetch: bool,
    /// Do not warm the experts at load: read each when it is first used
    #[arg(long, help_heading = "Reading")]
    pub no_warmup: bool,
    /// How to use several NUMA nodes
    #[arg(long, value_name = "HOW", help_heading = "Reading")]
    numa: Option<Numa>,

    #[command(flatten)]
    gpus: GpuFlags,
    #[command(flatten)]
    profile: ProfileFlags,
}

impl EngineFlags {
    pub fn settings(&self, threads: Option<usize>) -> Settings {
        let (tier, lock) = match self.load_mode {
            LoadMode::Auto => (None, false),
            LoadMode::Mmap => (Some(Tier::PageCache), false),
            LoadMode::None => (Some(Tier::Pinned), false),
            LoadMode::Mlock => (Some(Tier::Pinned), true),
            LoadMode::MmapMlock => (Some(Tier::PageCache), true),
        };
        Settings {
            ram_bytes: self.ram.map(|size| size.0),
            expert_ram_bytes: self.expert_ram.map(|size| size.0),
            tier: if self.no_mmap { Some(Tier::Pinned) } else { tier },
            lock: lock || self.mlock,
            io: self.io,
            no_prefetch: self.no_prefetch,
            numa: self.numa,
            profile: self.profile.path(),
            gpus: self.gpus.settings(),
            context: self.ctx_size,
            cache_types: CacheTypes { keys: self.cache_type_k, values: self.cache_type_v },
            smallest_context: if self.fit == Some(false) { Some(usize::MAX) } else { self.fit_ctx },
            batch: self.ubatch_size,
            largest_batch: self.batch_size,
            threads,
            instruction_set: std::env::var("PREHEAT_ISA").ok().filter(|name| !name.is_empty()),
            ..Settings::default()
        }
    }
}

/// [`EngineFlags`] with one count of threads.
#[derive(Args)]
pub struct LoadFlags {
    /// Threads to compute with; 0 or less is the default [default: the fast physical cores]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(..=MAX_THREADS as i64))]
    threads: Option<i64>,
    #[command(flatten)]
    pub engine: EngineFlags,
}

impl LoadFlags {
    pub fn settings(&self) -> Settings {
        self.engine.settings(self.threads.filter(|&threads| threads > 0).map(|threads| threads as usize))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub struct SamplingFlags {
    /// 0 always takes the likeliest token
    #[arg(long, alias = "temperature", value_name = "T", default_value_t = Sampling::default().temperature)]
    temp: f32,
    /// Keep so many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N", default_value_t = Sampling::default().top_k)]
    top_k: i32,
    /// Keep the likeliest tokens up to this total probability
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p)]
    top_p: f32,
    /// Drop tokens below this share of the likeliest one's probability
    #[arg(long, value_name = "P", default_value_t = Sampling::default().min_p)]
    min_p: f32,
    /// Divide the logits of recent tokens by this
    #[arg(long, value_name = "X", default_value_t = Sampling::default().repeat_penalty)]
    repeat_penalty: f32,
    /// Tokens that count as recent; -1 is all
    #[arg(long, value_name = "N", default_value_t = Sampling::default().repeat_last_n)]
    repeat_last_n: i32,
    /// Subtract this from the logit of each recent token
    #[arg(long, value_name = "X", default_value_t = Sampling::default().presence_penalty)]
    presence_penalty: f32,
    /// Subtract this for each time that it occurred
    #[arg(long, value_name = "X", default_value_t = Sampling::default().frequency_penalty)]
    frequency_penalty: f32,
    /// The same seed gives the same text; -1 is a random one
    #[arg(short, long, value_name = "N", default_value_t = -1)]
    seed: i64,
    /// Never end the answer early
    #[arg(long)]
    pub ignore_eos: bool,
}

impl SamplingFlags {
    pub fn sampling(&self) -> Sampling {
        Sampling {
            temperature: self.temp,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repeat_penalty: self.repeat_penalty,
            repeat_last_n: self.repeat_last_n,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed.try_into().ok(),
        }
    }
}
