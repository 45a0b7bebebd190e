//! The flags that say which model to use, and how to get it from the hub.

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};

use super::ollama_model;
use super::sampling_flags::SamplingFlags;
use super::terminal::Progress;
use super::values::csv;
use crate::engine::Source;
use crate::engine::sampling::ModelSampling;
use crate::error::{Result, fail};
use crate::gguf::Gguf;
use crate::hub::{self, Freshness, Hub, Reference};
use crate::session::RequestOptions;
use crate::settings::MetadataValue;

#[derive(Args)]
#[command(next_help_heading = "Model", group = ArgGroup::new("source").required(true))]
pub struct ModelFlags {
    /// A GGUF file, any shard of a split one, or a model's name in Ollama. The flag may be left out, here and
    /// before a repository
    #[arg(short, long, value_name = "PATH", group = "source", conflicts_with_all = ["hf_repo", "hf_file"])]
    pub model: Option<PathBuf>,
    /// A Hugging Face repository (also -hf)
    #[arg(long, value_name = "USER/REPO[:QUANT]", group = "source")]
    pub hf_repo: Option<Reference>,
    #[command(flatten)]
    hub: HubFlags,
}

#[derive(Args, Default)]
pub struct HubFlags {
    /// The file in that repository, in place of a quant (also -hff)
    #[arg(long, value_name = "FILE")]
    hf_file: Option<String>,
    /// The access token (also -hft) [default: $HF_TOKEN, or that of `hf auth login`]
    #[arg(long, value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Use only what has been downloaded
    #[arg(long)]
    offline: bool,
}

impl ModelFlags {
    /// The model's path, downloading it first if need be.
    pub fn path(&self) -> Result<PathBuf> {
        match &self.hf_repo {
            Some(reference) => self.hub.download(reference, Freshness::Cached),
            None => local_path(&self.model.clone().unwrap_or_default()),
        }
    }

    /// The MTP head in the model's repository, downloading it first if need be. It is `None` if the model is not from
    /// a repository, or has an MTP block of its own.
    pub fn head_path(&self) -> Result<Option<PathBuf>> {
        let Some(reference) = &self.hf_repo else { return Ok(None) };
        let path = self.path()?;
        if Gguf::open(&path)?.has_mtp_block()? {
            return Ok(None);
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Hub::new(self.hub_settings()?)?.obtain_head(reference, Some(&name), &mut show_progress())
    }

    /// The repository, if the flags name one and no quant or file of it.
    pub fn whole_repository(&self) -> Option<&Reference> {
        let names_a_file = self.hub.hf_file.as_ref().is_some_and(|file| !file.is_empty());
        self.hf_repo.as_ref().filter(|reference| !reference.has_quant() && !names_a_file)
    }

    pub fn hub_settings(&self) -> Result<hub::Settings> {
        self.hub.settings()
    }

    /// The model that Ollama has downloaded, if `-m` names one.
    pub fn ollama_model(&self) -> Result<Option<hub::ollama::Model>> {
        self.model.as_deref().map_or(Ok(None), ollama_model::find)
    }

    /// Fills in what the flags left open with the model's own defaults: its Modelfile's, and then its file's.
    pub fn apply_defaults(
        &self,
        source: &Source,
        flags: &SamplingFlags,
        options: &mut RequestOptions,
    ) -> Result<()> {
        let parameters = self.apply_modelfile(options)?;
        let of_file = ModelSampling::read(&source.files.gguf.metadata);
        options.sampling = flags.over(parameters.over(of_file.sampling));
        options.chain = flags.chain_over(parameters.chain_over(of_file.chain));
        options.sampling.check()
    }

    /// Applies the Modelfile of a model of Ollama's, but for its sampling, which it returns.
    pub fn apply_modelfile(&self, options: &mut RequestOptions) -> Result<ollama_model::Parameters> {
        let parameters = self.ollama_model()?.map(|model| ollama_model::apply_modelfile(&model, options));
        Ok(parameters.transpose()?.unwrap_or_default())
    }

    /// The model's path, for a command that changes nothing.
    pub fn existing_path(&self) -> Result<PathBuf> {
        match &self.hf_repo {
            Some(reference) => self.hub.cached(reference),
            None => local_path(&self.model.clone().unwrap_or_default()),
        }
    }
}

impl HubFlags {
    fn settings(&self) -> Result<hub::Settings> {
        let mut settings = hub::Settings::from_environment()?;
        settings.offline |= self.offline;
        if let Some(token) = self.hf_token.as_deref().map(str::trim).filter(|token| !token.is_empty()) {
            settings.token = Some(token.into());
        }
        Ok(settings)
    }

    fn open(&self, reference: &Reference) -> Result<(Hub, Reference)> {
        let reference = match self.hf_file.as_deref().filter(|file| !file.is_empty()) {
            Some(file) => reference.clone().with_file(file),
            None => reference.clone(),
        };
        Ok((Hub::new(self.settings()?)?, reference))
    }

    pub fn download(&self, reference: &Reference, freshness: Freshness) -> Result<PathBuf> {
        let (hub, reference) = self.open(reference)?;
        hub.obtain(&reference, freshness, &mut show_progress())
    }

    /// The path of a model that has been downloaded.
    fn cached(&self, reference: &Reference) -> Result<PathBuf> {
        let (hub, reference) = self.open(reference)?;
        match hub.cached(&reference)? {
            Some(path) => Ok(path),
            None => {
                fail!(Input, "{reference} has not been downloaded; get it with `preheat pull {reference}`")
            }
        }
    }
}

/// Shows each step of a download on the terminal.
pub fn show_progress() -> impl FnMut(hub::Progress) {
    let mut current: Option<Progress> = None;
    move |step| {
        current.take_if(|progress| progress.activity() != step.activity);
        let progress = current.get_or_insert_with(|| Progress::new(step.activity, step.done_bytes));
        progress.show(step.done_bytes, step.total_bytes, "");
    }
}

/// The path of a model that is optional, and is never downloaded.
pub fn optional_path(model: Option<&Path>, repository: Option<&Reference>) -> Result<Option<PathBuf>> {
    let cached = repository.map(|reference| HubFlags::default().cached(reference)).transpose()?;
    cached.map(Ok).or_else(|| model.map(local_path)).transpose()
}

/// The file that `-m` names, by its path or by its name in Ollama.
pub fn local_path(model: &Path) -> Result<PathBuf> {
    Ok(ollama_model::find(model)?.map_or_else(|| model.into(), |model| model.path))
}

/// The keys and values of one `--override-kv`.
#[derive(Clone)]
pub struct MetadataOverrides(pub Vec<(String, MetadataValue)>);

pub fn metadata_overrides(text: &str) -> Result<MetadataOverrides, &'static str> {
    let parse = |item: &String| {
        let (key, typed_value) = item.split_once('=').filter(|(key, _)| !key.trim().is_empty())?;
        let value = match typed_value.split_once(':')? {
            ("int", value) => MetadataValue::Integer(value.parse().ok()?),
            ("float", value) => MetadataValue::Float(value.parse().ok().filter(|x: &f32| x.is_finite())?),
            ("bool", value) => MetadataValue::Bool(super::values::boolean(value)?),
            ("str", value) => MetadataValue::Text(value.into()),
            _ => return None,
        };
        Some((key.trim().to_owned(), value))
    };
    let overrides = csv(text).iter().map(parse).collect::<Option<_>>();
    overrides.map(MetadataOverrides).ok_or("write KEY=TYPE:VALUE, where TYPE is int, float, bool or str")
}
