//! Imports a repository that has only safetensors to a GGUF, once.
//!
//! Everything that can be refused from the small files is refused before the weights are downloaded.

mod bert;
mod checkpoint;
mod config;
mod convert;
mod decoder;
mod granite;
mod llama;
mod nomic;
mod qwen3;
mod recipe;
mod rope;
mod sentence_transformers;
mod tokenizer_stages;
mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use preheat_quant::TensorType;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::cache::Repository;
use super::download::Downloader;
use super::listing::{Listing, is_hash};
use super::{Progress, Reference, disk};
use crate::error::{Error, IoContext, Result, fail};
use crate::gguf::Metadata;
use crate::size::{MIB, Size};
use checkpoint::Checkpoint;
use config::Config;
use recipe::{Recipe, Subject};
use sentence_transformers::Modules;

/// Raise this whenever the same sources would give another file, so that earlier imports are made anew.
const VERSION_FOLDER: &str = "import-v1";
/// The file that holds the [`fingerprint`] of the import of `main`.
const CURRENT: &str = "current";
/// The types that an import may give the matrices, each with its value of `general.file_type`.
const QUANTS: [(TensorType, u32); 4] =
    [(TensorType::Q8_0, 7), (TensorType::F16, 1), (TensorType::BF16, 32), (TensorType::F32, 0)];
/// The version of ggml's block formats.
const QUANTIZATION_VERSION: u32 = 2;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// The limit on each of the JSON and Jinja files. The largest tokenizers take about 35 MiB.
const MAX_TEXT_BYTES: u64 = 256 * MIB;

#[derive(Deserialize)]
struct WeightsIndex {
    weight_map: BTreeMap<String, String>,
}

/// Whether the repository holds a model in safetensors form.
pub fn has_safetensors(listing: &Listing) -> bool {
    listing.get(CONFIG).is_some() && listing.get(WEIGHTS).or(listing.get(WEIGHTS_INDEX)).is_some()
}

/// The import in use, if there is one and it is what was asked for.
pub fn cached(repository: &Repository, reference: &Reference) -> Result<Option<PathBuf>> {
    if reference.revision.is_some() {
        return Ok(None);
    }
    let folder = repository.import_folder.join(VERSION_FOLDER);
    let fingerprint = disk::read_text(&folder.join(CURRENT))?.filter(|text| is_hash(text));
    Ok(fingerprint.and_then(|fingerprint| find_import(&folder.join(fingerprint), reference)))
}

/// The path of the GGUF for the downloader's commit. It is imported now, unless the same files were imported before.
pub fn obtain(downloader: &Downloader, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
    let folder = downloader.repository.import_folder.join(VERSION_FOLDER);
    let fingerprint = fingerprint(downloader.listing);
    let path = match find_import(&folder.join(&fingerprint), downloader.reference) {
        Some(path) => path,
        None => import(downloader, &folder, &fingerprint, progress).map_err(|error| match error {
            Error::Model(why) => Error::Model(format!(
                "cannot import {}: {why}; use a GGUF conversion of it (such repositories' names usually end \
                 in -GGUF), or make one with llama.cpp's convert_hf_to_gguf.py",
                downloader.reference.repository()
            )),
            other => other,
        })?,
    };
    if downloader.reference.revision.is_none() {
        disk::write_text(&folder.join(CURRENT), &fingerprint)?;
    }
    Ok(path)
}

fn is_asked_for(quant: TensorType, reference: &Reference) -> bool {
    reference.quant.as_ref().is_none_or(|asked| asked.eq_ignore_ascii_case(&quant.to_string()))
}

/// The import that `reference` asks for, among those in the `folder` of one fingerprint.
fn find_import(folder: &Path, reference: &Reference) -> Option<PathBuf> {
    let quants = QUANTS.into_iter().map(|(quant, _)| quant).filter(|&quant| is_asked_for(quant, reference));
    let places: &[bool] = if reference.quant.is_some() { &[true, false] } else { &[true] };
    let paths =
        |quant| places.iter().map(move |&is_default| model_path(folder, reference, quant, is_default));
    quants.flat_map(paths).find(|path| path.is_file())
}

/// A quant that is not the model's default has a folder of its own, so that it is found only when it is asked for.
fn model_path(folder: &Path, reference: &Reference, quant: TensorType, is_default: bool) -> PathBuf {
    let name = format!("{}-{quant}.gguf", reference.name);
    if is_default { folder.join(name) } else { folder.join(quant.to_string()).join(name) }
}

/// A hash of the files that an import reads, so that a commit that only edits the model card causes no new
/// import.
fn fingerprint(listing: &Listing) -> String {
    let is_sharded = listing.get(WEIGHTS).is_none();
    let is_source = |path: &&str| {
        [CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, WEIGHTS].contains(path)
            || sentence_transformers::is_source(path)
            || (is_sharded && (*path == WEIGHTS_INDEX || path.ends_with(".safetensors")))
    };
    let mut hasher = Sha256::new();
    for file in listing.paths().filter(is_source).filter_map(|path| listing.get(path)) {
        let content = file.checksum.as_ref().map_or(&*listing.commit, |checksum| checksum.as_str());
        hasher.update(format!("{content} {}\n", file.path));
    }
    format!("{:x}", hasher.finalize())
}

fn import(
    downloader: &Downloader,
    folder: &Path,
    fingerprint: &str,
    progress: &mut dyn FnMut(Progress),
) -> Result<PathBuf> {
    let (mut recipe, mut metadata) = read_configuration(downloader, progress)?;
    let quant = choose_quant(downloader.reference, &mut recipe, &mut metadata)?;
    let path =
        model_path(&folder.join(fingerprint), downloader.reference, quant, quant == recipe.quants()[0]);
    let weight_paths = match downloader.listing.get(WEIGHTS) {
        Some(_) => BTreeSet::from([WEIGHTS.to_owned()]),
        None => {
            read_json::<WeightsIndex>(downloader, WEIGHTS_INDEX, progress)?.weight_map.into_values().collect()
        }
    };
    let weights = downloader.listing.require_all(&Vec::from_iter(weight_paths))?;

    let _lock = disk::lock(&folder.join("lock"), &downloader.reference.repository())?;
    // Another process may have done the import while this one waited for the lock.
    if path.is_file() {
        return Ok(path);
    }
    // The name is fixed, so that what a killed import left is replaced and does not pile up.
    let temporary = folder.join("incomplete");
    disk::remove(&temporary)?;
    let output_bytes = convert::output_bytes(recipe.tensors.iter().filter(|tensor| tensor.is_present(None)));
    disk::require_space(&[downloader.space_needed(&weights), (temporary.clone(), output_bytes)])?;

    let checkpoint =
        Checkpoint::open(&downloader.fetch_all(&weights, progress)?, |name| recipe.rename(name))?;
    let mut tensors = recipe.tensors;
    tensors.retain(|tensor| tensor.is_present(Some(&checkpoint)));
    let file = File::create(&temporary).doing(|| format!("create {}", temporary.display()))?;
    let activity = format!("importing {} as {quant}", downloader.reference.name);
    let mut report =
        |done_bytes, total_bytes| progress(Progress { activity: &activity, done_bytes, total_bytes });
    let result =
        convert::write(&checkpoint, &tensors, &metadata, &file, &temporary, &mut report).and_then(|()| {
            disk::create_parent(&path)?;
            disk::publish(&file, &temporary, &path)
        });
    if result.is_err() {
        // If the removal fails too, the next import removes the file.
        _ = fs::remove_file(&temporary);
    }
    result.map(|()| path)
}

/// Gives the matrices the type that `reference` asks for, or else the model's default.
fn choose_quant(reference: &Reference, recipe: &mut Recipe, metadata: &mut Metadata) -> Result<TensorType> {
    let Some(&quant) = recipe.quants().iter().find(|&&quant| is_asked_for(quant, reference)) else {
        let repository = reference.repository();
        let asked = reference.quant.as_deref().unwrap_or_default();
        let quants = Vec::from_iter(recipe.quants().iter().map(ToString::to_string)).join(" or ");
        fail!(
            Hub,
            "{repository} has no {asked}, only safetensors that are imported as {quants}; leave :{asked} out"
        );
    };
    recipe.tensors.iter_mut().for_each(|tensor| tensor.set_quant(quant));
    let (_, file_type) = QUANTS.into_iter().find(|&(known, _)| known == quant).expect("all are listed");
    metadata.set("general.file_type", file_type);
    Ok(quant)
}

/// Reads the configuration and the tokenizer, but no weights. Returns the recipe and the GGUF's metadata.
fn read_configuration(
    downloader: &Downloader,
    progress: &mut dyn FnMut(Progress),
) -> Result<(Recipe, Metadata)> {
    let mut config = Config::new(read_json(downloader, CONFIG, progress)?);
    let (class, read) = recipe::find(&mut config)?;
    let tokenizer = read_json(downloader, TOKENIZER, progress)?;
    let tokenizer_config = match downloader.listing.get(TOKENIZER_CONFIG) {
        Some(_) => read_json(downloader, TOKENIZER_CONFIG, progress)?,
        None => Default::default(),
    };
    let template = match downloader.listing.get(CHAT_TEMPLATE) {
        Some(_) => Some(read_text(downloader, CHAT_TEMPLATE, progress)?),
        None => None,
    };
    let sources = vocabulary::Sources { tokenizer, tokenizer_config, template };
    let modules = read_modules(downloader, progress)?;
    let subject =
        Subject { name: &downloader.reference.name, class, modules: &modules, vocabulary: &sources };
    let mut metadata = Metadata::default();
    let recipe = read(&subject, &mut config, &mut metadata)?;
    sources.write_metadata(&recipe, modules.do_lower_case, &mut config, &mut metadata)?;
    config.finish();

    metadata.set("general.type", "model");
    metadata.set("general.name", &*downloader.reference.name);
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    Ok((recipe, metadata))
}

fn read_modules(downloader: &Downloader, progress: &mut dyn FnMut(Progress)) -> Result<Modules> {
    let has = |name| downloader.listing.get(name).is_some();
    let mut modules = Modules::default();
    if has(sentence_transformers::SETTINGS) {
        modules = read_json(downloader, sentence_transformers::SETTINGS, progress)?;
    }
    if has(sentence_transformers::MODULES) {
        let list: Vec<_> = read_json(downloader, sentence_transformers::MODULES, progress)?;
        modules.read_pooling(&list, |name| read_json(downloader, name, progress))?;
    }
    Ok(modules)
}

fn read_text(downloader: &Downloader, name: &str, progress: &mut dyn FnMut(Progress)) -> Result<String> {
    let Some(file) = downloader.listing.get(name) else { fail!(Model, "it lacks {name}") };
    if file.bytes > MAX_TEXT_BYTES {
        fail!(Model, "{name} takes {}, and the limit is {}", Size(file.bytes), Size(MAX_TEXT_BYTES));
    }
    let path = downloader.fetch(file, progress)?;
    fs::read_to_string(&path).doing(|| format!("read {}", path.display()))
}

fn read_json<T: DeserializeOwned>(
    downloader: &Downloader,
    name: &str,
    progress: &mut dyn FnMut(Progress),
) -> Result<T> {
    serde_json::from_str(&read_text(downloader, name, progress)?)
        .map_err(|error| Error::Model(format!("{name} is not as expected ({error})")))
}
