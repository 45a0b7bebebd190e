//! The flags that several subcommands share, and their meaning as [`Settings`].

mod cache_type;
mod rope;

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};

use super::embedding_flags::EmbeddingFlags;
use super::gpu_flags::GpuFlags;
use super::model_flags::{MetadataOverrides, ModelFlags, metadata_overrides};
use super::values::on_or_off;
use crate::settings::{CacheTypes, Io, MAX_THREADS, Numa, ProfilePath, Settings, Tier};
use crate::size::{MIB, Size};
pub use cache_type::NamedCacheType;
use rope::RopeFlags;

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
    /// Give keys of the model's metadata other values, as in qwen3moe.expert_used_count=int:6
    #[arg(long, value_name = "KEY=TYPE:VALUE[,…]", value_parser = metadata_overrides, help_heading = "Model")]
    override_kv: Vec<MetadataOverrides>,
    // `llama_flags` has acted on these two before clap sees them.
    /// Take flags from one of llama-server's INI files of presets
    #[arg(long, value_name = "PATH", help_heading = "Model")]
    pub models_preset: Option<PathBuf>,
    /// The section of that file [default: that of the model; without one, `serve` offers all]
    #[arg(long, value_name = "NAME", requires = "models_preset", help_heading = "Model")]
    preset: Option<String>,

    /// A hard cap on resident memory, as in 16G [default: what is available, less a margin]
    #[arg(long, value_name = "SIZE", value_parser = ram, help_heading = "Memory")]
    ram: Option<Size>,
    /// A cap on the routed experts alone
    #[arg(long, value_name = "SIZE", help_heading = "Memory")]
    expert_ram: Option<Size>,
    /// Tokens of context; 0 is the trained length [default: as much of that as there is room for]
    #[arg(short, long, value_name = "N", help_heading = "Memory")]
    ctx_size: Option<usize>,
    /// How the KV cache stores keys: f16, bf16, q8_0 or q4_0 (also -ctk)
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = NamedCacheType::parse, help_heading = "Memory")]
    cache_type_k: NamedCacheType,
    /// And values (also -ctv)
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = NamedCacheType::parse, help_heading = "Memory")]
    cache_type_v: NamedCacheType,
    /// Whether the plan may shrink a context that -c does not give
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on", help_heading = "Memory")]
    #[arg(value_parser = on_or_off)]
    fit: Option<bool>,
    /// How far it may shrink it [default: 4096]
    #[arg(long, value_name = "N", value_parser = from_one_to(u32::MAX.into()), help_heading = "Memory")]
    fit_ctx: Option<usize>,
    /// Tokens in one pass (also -ub) [default: 512, or up to 4096 when experts are paged]
    #[arg(long, value_name = "N", value_parser = from_one_to(MAX_BATCH), help_heading = "Memory")]
    ubatch_size: Option<usize>,
    /// Tokens of a prompt that take each layer's experts from the disk or the link only once; 0 for none [default: up to 8192]
    #[arg(long, value_name = "N", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(..=1 << 24), help_heading = "Memory")]
    long_batch: Option<usize>,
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
    rope: RopeFlags,
    #[command(flatten)]
    gpus: GpuFlags,
    #[command(flatten)]
    embedding: EmbeddingFlags,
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
            metadata_overrides: self.override_kv.iter().flat_map(|list| list.0.clone()).collect(),
            rope: self.rope.settings(),
            ram_bytes: self.ram.map(|size| size.0),
            expert_ram_bytes: self.expert_ram.map(|size| size.0),
            tier: if self.no_mmap { Some(Tier::Pinned) } else { tier },
            lock: lock || self.mlock,
            io: self.io,
            no_prefetch: self.no_prefetch,
            numa: self.numa,
            profile: self.profile.path(),
            gpus: self.gpus.settings(),
            embedding: self.embedding.settings(),
            context: self.ctx_size,
            cache_types: CacheTypes {
                keys: self.cache_type_k.resolve("-ctk"),
                values: self.cache_type_v.resolve("-ctv"),
            },
            smallest_context: if self.fit == Some(false) { Some(usize::MAX) } else { self.fit_ctx },
            batch: self.ubatch_size,
            largest_batch: self.batch_size,
            long_batch: self.long_batch,
            threads,
            instruction_set: std::env::var("PREHEAT_ISA").ok().filter(|name| !name.is_empty()),
            ..Settings::default()
        }
    }
}

/// [`EngineFlags`] with single counts of threads.
#[derive(Args)]
pub struct LoadFlags {
    /// Threads to compute with; 0 or less is the default [default: the fast physical cores]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(..=MAX_THREADS as i64))]
    threads: Option<i64>,
    /// Threads for prefill, and for any other batch of more than one token [default: as --threads]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(..=MAX_THREADS as i64))]
    threads_batch: Option<i64>,
    /// Keep computed prompts on disk too, in up to so many MiB, or a size as in 20G. That stores what users send [default: off]
    #[arg(long, value_name = "SIZE", value_parser = Size::parse_or_mib, help_heading = "Memory")]
    cache_disk: Option<Size>,
    #[command(flatten)]
    pub engine: EngineFlags,
}

impl LoadFlags {
    pub fn settings(&self) -> Settings {
        let given = |count: Option<i64>| count.filter(|&count| count > 0).map(|count| count as usize);
        let disk_cache_bytes = self.cache_disk.map(|size| size.0).filter(|&bytes| bytes > 0);
        Settings {
            disk_cache_bytes,
            batch_threads: given(self.threads_batch),
            ..self.engine.settings(given(self.threads))
        }
    }
}
