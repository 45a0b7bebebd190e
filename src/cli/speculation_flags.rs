//! The flags for speculative decoding, with llama.cpp's names.

use std::path::{Path, PathBuf};

use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};

use super::flags::{NamedCacheType, from_one_to};
use super::gpu_flags::layers;
use super::model_flags::{ModelFlags, local_path, show_progress};
use super::values::on_or_off;
use crate::engine::Source;
use crate::error::{Result, fail};
use crate::gguf::Gguf;
use crate::hub::{Freshness, Hub, Reference};
use crate::model::Role;
use crate::placement::quietly;
use crate::settings::{
    CacheTypes, DraftLengths, DraftSettings, LookupSettings, MAX_DRAFT, Settings, Speculation,
};

/// The longest n-gram that llama.cpp accepts.
const MAX_NGRAM: u64 = 1024;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    None,
    /// The draft model that -md or -hfd gives
    DraftSimple,
    /// The model's MTP head, in its own file or in that of -md or -hfd
    DraftMtp,
    /// Lookup in the context, for any model (also ngram-simple, ngram-map-k, ngram-map-k4v, ngram-cache)
    #[value(aliases = ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-cache"])]
    NgramMod,
    #[value(hide = true, aliases = ["draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr"])]
    DraftEagle3,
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
    /// Where to draft the next tokens from, to verify several in one pass [default: what -md or -hfd
    /// gives, or none]
    #[arg(long, value_name = "KIND[,KIND]", value_delimiter = ',')]
    spec_type: Vec<Kind>,
    /// The same as --spec-type ngram-mod
    #[arg(long)]
    spec_default: bool,
    /// Whether a draft's length follows what pays. If not, each is as long as it may be
    #[arg(long, value_name = "on|off", default_value = "on", action = clap::ArgAction::Set)]
    #[arg(value_parser = on_or_off)]
    spec_adapt: bool,

    /// A draft model with the model's vocabulary, or the model's MTP head in a file of its own (also -md)
    #[arg(long, value_name = "PATH")]
    spec_draft_model: Option<PathBuf>,
    /// The same from a Hugging Face repository, in which -md may name the file (also -hfd)
    #[arg(long, value_name = "USER/REPO[:QUANT]")]
    spec_draft_hf: Option<Reference>,
    /// The most tokens in a draft from the head or the draft model
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count())]
    spec_draft_n_max: usize,
    /// The fewest, unless there are none
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count())]
    spec_draft_n_min: usize,
    /// End a draft where it is less sure than this
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    #[arg(value_parser = probability)]
    spec_draft_p_min: f32,
    /// How its KV cache stores keys (also -ctkd)
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    #[arg(value_parser = NamedCacheType::parse)]
    spec_draft_type_k: NamedCacheType,
    /// And values (also -ctvd)
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    #[arg(value_parser = NamedCacheType::parse)]
    spec_draft_type_v: NamedCacheType,
    /// The most of its layers on GPUs (also -ngld) [default: a head goes with the model's own, and a draft model
    /// takes up to half of each GPU]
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
    fn wants(&self, kind: Kind) -> bool {
        self.spec_type.contains(&kind) && !self.spec_type.contains(&Kind::None)
    }

    /// Whether the flags name a file to draft with, and a kind of draft for which preheat can use one.
    pub fn uses_a_file(&self) -> bool {
        let is_for_another_kind =
            self.wants(Kind::DraftEagle3) && !self.wants(Kind::DraftSimple) && !self.wants(Kind::DraftMtp);
        let is_off = self.spec_type.contains(&Kind::None) || self.spec_draft_n_max == 0;
        (self.spec_draft_model.is_some() || self.spec_draft_hf.is_some()) && !is_for_another_kind && !is_off
    }

    /// Finds what is wrong with the flags before anything is downloaded for them.
    pub fn check(&self) -> Result<()> {
        quietly(|| self.settings(None)).map(drop)
    }

    /// Opens the model with any second file that the flags give it, and sets the speculation of `settings`.
    pub fn open(&self, model: &ModelFlags, settings: &mut Settings) -> Result<Source> {
        self.check()?;
        let path = model.path()?;
        let draft = self.draft_path(model)?;
        settings.speculation = self.settings(draft.as_deref())?;
        if settings.trace && settings.speculation.head.take().is_some() {
            tracing::warn!("ignoring draft-mtp: a trace has the routing of the model's own layers only");
        }
        Source::open_with_draft(&path, draft.as_deref(), settings)
    }

    /// The file of the draft model or of the MTP head, if there is one, downloading it first if need be.
    pub fn draft_path(&self, model: &ModelFlags) -> Result<Option<PathBuf>> {
        if !self.uses_a_file() {
            return if self.wants(Kind::DraftMtp) { model.head_path() } else { Ok(None) };
        }
        let Some(mut reference) = self.spec_draft_hf.clone() else {
            return self.spec_draft_model.as_deref().map(local_path).transpose();
        };
        if let Some(file) = &self.spec_draft_model {
            reference = reference.with_file(&file.to_string_lossy());
        }
        let hub = Hub::new(model.hub_settings()?)?;
        // As in llama.cpp, a repository's MTP head comes before its models.
        if !self.wants(Kind::DraftSimple) && !reference.names_a_whole_model() {
            let is_settled = !self.wants(Kind::DraftMtp) && hub.cached(&reference)?.is_some();
            let head = match is_settled {
                true => hub.cached_head(&reference, None)?,
                false => hub.obtain_head(&reference, None, &mut show_progress())?,
            };
            if head.is_some() {
                return Ok(head);
            }
        }
        hub.obtain(&reference, Freshness::Cached, &mut show_progress()).map(Some)
    }

    /// The kind of network that drafts, if any does.
    fn network(&self, draft: Option<&Path>) -> Result<Option<Kind>> {
        let asked = [Kind::DraftSimple, Kind::DraftMtp].into_iter().find(|&kind| self.wants(kind));
        if asked == Some(Kind::DraftSimple) && !self.uses_a_file() && self.spec_draft_n_max > 0 {
            fail!(Input, "--spec-type draft-simple needs a draft model; give one with -md or -hfd");
        }
        let Some(path) = draft else { return Ok(asked) };
        let gguf = Gguf::open(path)?;
        let name = path.display();
        match (Role::of_files(&gguf), asked) {
            (Role::Model, Some(Kind::DraftSimple)) if self.wants(Kind::DraftMtp) => {
                tracing::warn!("ignoring draft-mtp, since {name} drafts");
                Ok(asked)
            }
            (Role::Model, _) => Ok(asked.or(Some(Kind::DraftSimple))),
            (Role::Drafter, _) if gguf.has_mtp_block()? => Ok(Some(Kind::DraftMtp)),
            (Role::Drafter, _) => {
                tracing::warn!("ignoring {name}, which is a kind of drafter that preheat does not run");
                Ok(None)
            }
            _ => fail!(
                Input,
                "{name} is neither a model nor an MTP head, so it cannot draft; give another to -md"
            ),
        }
    }

    /// `draft` is what [`Self::draft_path`] gave.
    pub fn settings(&self, draft: Option<&Path>) -> Result<Speculation> {
        let mut settings = Speculation { is_fixed: !self.spec_adapt, ..Speculation::default() };
        if self.spec_type.contains(&Kind::None) {
            return Ok(settings);
        } else if self.wants(Kind::DraftEagle3) {
            tracing::warn!(
                "ignoring the --spec-type that preheat lacks; use draft-simple, draft-mtp or ngram-mod"
            );
        }
        if self.wants(Kind::NgramMod) || self.spec_default {
            let lengths = lengths("ngram-mod", self.spec_ngram_mod_n_min, self.spec_ngram_mod_n_max)?;
            let match_tokens = self.spec_ngram_mod_n_match;
            let min_hits = self.spec_ngram_simple_min_hits;
            settings.lookup = lengths.map(|lengths| LookupSettings { lengths, match_tokens, min_hits });
        }
        if let Some(kind) = self.network(draft)? {
            let keys = self.spec_draft_type_k.resolve("-ctkd");
            let values = self.spec_draft_type_v.resolve("-ctvd");
            let lengths = lengths("draft", self.spec_draft_n_min, self.spec_draft_n_max)?;
            let network = if kind == Kind::DraftMtp { &mut settings.head } else { &mut settings.model };
            *network = lengths.map(|lengths| DraftSettings {
                lengths,
                min_probability: self.spec_draft_p_min,
                cache_types: CacheTypes { keys, values },
                gpu_layers: self.spec_draft_ngl,
                has_cpu_experts: self.spec_draft_cpu_moe,
            });
        }
        Ok(settings)
    }
}
