//! The flags for speculative decoding, with llama.cpp's names.

use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};

use super::flags::from_one_to;
use super::gpu_flags::layers;
use super::values::on_or_off;
use crate::error::{Result, fail};
use crate::settings::{
    CacheType, CacheTypes, DraftLengths, LookupSettings, MAX_DRAFT, MtpSettings, Speculation,
};

/// The longest n-gram that llama.cpp accepts.
const MAX_NGRAM: u64 = 1024;
/// llama.cpp's quantized cache types that preheat lacks. A draft cache takes q8_0 in their place.
const NARROW_TYPES: [&str; 5] = ["q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    None,
    /// The model's own MTP head
    DraftMtp,
    /// Lookup in the context, for any model (also ngram-simple, ngram-map-k, ngram-map-k4v, ngram-cache)
    #[value(aliases = ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-cache"])]
    NgramMod,
    #[value(hide = true, aliases = ["draft-eagle3", "draft-dflash", "draft-dspark"])]
    DraftSimple,
}

#[derive(Clone, Copy)]
struct DraftCacheType {
    used: CacheType,
    /// The type that was asked for, if preheat lacks it.
    replaced: Option<&'static str>,
}

fn draft_type(text: &str) -> Result<DraftCacheType, String> {
    if let Some(used) = CacheType::from_name(text) {
        return Ok(DraftCacheType { used, replaced: None });
    }
    for (names, used) in [(&NARROW_TYPES[..], CacheType::Q8_0), (&["f32", "bf16"], CacheType::F16)] {
        if let Some(&name) = names.iter().find(|&&name| name == text) {
            return Ok(DraftCacheType { used, replaced: Some(name) });
        }
    }
    Err("use f16 or q8_0".into())
}

impl DraftCacheType {
    /// Returns the type to use, with a notice if it is not the one that `flag` asked for.
    fn resolve(self, flag: &str) -> CacheType {
        if let Some(replaced) = self.replaced {
            tracing::warn!("{flag} {replaced} is taken as {}", self.used.name());
        }
        self.used
    }
}

fn probability(text: &str) -> Result<f32, String> {
    text.parse().ok().filter(|value| (0.0..=1.0).contains(value)).ok_or("give a number from 0 to 1".into())
}

fn count() -> RangedU64ValueParser<usize> {
    (0..=MAX_NGRAM).into()
}

#[derive(Args)]
#[command(next_help_heading = "Speculation")]
pub struct SpeculationFlags {
    /// Where to draft the next tokens from, to verify several in one pass [default: none]
    #[arg(long, value_name = "KIND[,KIND]", value_delimiter = ',')]
    spec_type: Vec<Kind>,
    /// The same as --spec-type ngram-mod
    #[arg(long)]
    spec_default: bool,
    /// Whether a draft's length follows what pays. If not, each is as long as it may be
    #[arg(long, value_name = "on|off", default_value = "on", action = clap::ArgAction::Set)]
    #[arg(value_parser = on_or_off)]
    spec_adapt: bool,

    /// The most tokens in a draft from the head
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count())]
    spec_draft_n_max: usize,
    /// The fewest, unless there are none
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count())]
    spec_draft_n_min: usize,
    /// End a draft where the head is less sure than this
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    #[arg(value_parser = probability)]
    spec_draft_p_min: f32,
    /// How the head's KV cache stores keys (also -ctkd)
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    #[arg(value_parser = draft_type)]
    spec_draft_type_k: DraftCacheType,
    /// And values (also -ctvd)
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    #[arg(value_parser = draft_type)]
    spec_draft_type_v: DraftCacheType,
    /// 0 keeps the head's block off the GPUs (also -ngld) [default: as -ngl allows the model's own head]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = layers, allow_negative_numbers = true)]
    spec_draft_ngl: Option<usize>,
    /// Keep its experts off them (also -cmoed)
    #[arg(long)]
    spec_draft_cpu_moe: bool,

    /// The last tokens that must have occurred before (also --spec-ngram-*-size-n)
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = from_one_to(MAX_NGRAM))]
    spec_ngram_mod_n_match: usize,
    /// The most tokens in a draft from the context (also --spec-ngram-*-size-m)
    #[arg(long, value_name = "N", default_value_t = MAX_DRAFT, value_parser = count())]
    spec_ngram_mod_n_max: usize,
    /// The fewest, unless there are none
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count())]
    spec_ngram_mod_n_min: usize,
    /// How often the same token must have followed (also --spec-ngram-*-min-hits)
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(MAX_NGRAM))]
    spec_ngram_simple_min_hits: usize,
}

/// Checks a pair of `n-min` and `n-max` flags. Returns `None` if they turn drafts off.
fn lengths(flag: &str, least: usize, most: usize) -> Result<Option<DraftLengths>> {
    if most > 0 && least > most {
        fail!(
            Input,
            "--spec-{flag}-n-min is {least}, which is above the {most} of --spec-{flag}-n-max; lower it"
        );
    } else if most > MAX_DRAFT {
        tracing::warn!("drafts have at most {MAX_DRAFT} tokens, not the {most} of --spec-{flag}-n-max");
    }
    Ok((most > 0).then_some(DraftLengths { least: least.min(MAX_DRAFT), most: most.min(MAX_DRAFT) }))
}

impl SpeculationFlags {
    pub fn settings(&self) -> Result<Speculation> {
        let wants = |kind| self.spec_type.contains(&kind);
        let mut settings = Speculation { is_fixed: !self.spec_adapt, ..Speculation::default() };
        if wants(Kind::None) {
            return Ok(settings);
        } else if wants(Kind::DraftSimple) {
            tracing::warn!("ignoring the --spec-type that needs a second model; use draft-mtp or ngram-mod");
        }
        if wants(Kind::NgramMod) || self.spec_default {
            let lengths = lengths("ngram-mod", self.spec_ngram_mod_n_min, self.spec_ngram_mod_n_max)?;
            let match_tokens = self.spec_ngram_mod_n_match;
            let min_hits = self.spec_ngram_simple_min_hits;
            settings.lookup = lengths.map(|lengths| LookupSettings { lengths, match_tokens, min_hits });
        }
        if wants(Kind::DraftMtp) {
            let keys = self.spec_draft_type_k.resolve("-ctkd");
            let values = self.spec_draft_type_v.resolve("-ctvd");
            let lengths = lengths("draft", self.spec_draft_n_min, self.spec_draft_n_max)?;
            settings.head = lengths.map(|lengths| MtpSettings {
                lengths,
                min_probability: self.spec_draft_p_min,
                cache_types: CacheTypes { keys, values },
                may_use_gpu: self.spec_draft_ngl.map(|layers| layers > 0),
                has_cpu_experts: self.spec_draft_cpu_moe,
            });
        }
        Ok(settings)
    }
}
