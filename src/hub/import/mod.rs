//! Imports a repository that has only safetensors to a Q8_0 GGUF, once.
//!
//! Everything that can be refused from the small files is refused before the weights are downloaded.

mod checkpoint;
mod config;
mod convert;
mod granite;
mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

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
use granite::Granite;

/// Raise this whenever the same sources would give another file, so that earlier imports are made anew.
const VERSION_FOLDER: &str = "import-v1";
/// The file that holds the [`fingerprint`] of the import of `main`.
const CURRENT: &str = "current";
const QUANT: &str = "Q8_0";
/// The value of `general.file_type` for a model that is mostly Q8_0.
const FILE_TYPE: u32 = 7;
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
    let path = fingerprint.map(|fingerprint| model_path(&folder, &fingerprint, reference));
    Ok(path.filter(|path| unavailable_quant(reference).is_none() && path.is_file()))
}

/// The path of the GGUF for the downloader's commit. It is imported now, unless the same files were imported before.
pub fn obtain(downloader: &Downloader, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
    let folder = downloader.repository.import_folder.join(VERSION_FOLDER);
    let fingerprint = fingerprint(downloader.listing);
    let path = model_path(&folder, &fingerprint, downloader.reference);
    // A request for another quant also goes to `import`, which refuses it once it has checked the architecture.
    if !path.is_file() || unavailable_quant(downloader.reference).is_some() {
        import(downloader, &folder, &path, progress).map_err(|error| match error {
            Error::Model(why) => Error::Model(format!(
                "cannot import {}: {why}; use a GGUF conversion of it (such repositories' names usually end \
                 in -GGUF), or make one with llama.cpp's convert_hf_to_gguf.py",
                downloader.reference.repository()
            )),
            other => other,
        })?;
    }
    if downloader.reference.revision.is_none() {
        disk::write_text(&folder.join(CURRENT), &fingerprint)?;
    }
    Ok(path)
}

/// The quant that `reference` asks for, if it is not the one that an import makes.
fn unavailable_quant(reference: &Reference) -> Option<&String> {
    reference.quant.as_ref().filter(|quant| !quant.eq_ignore_ascii_case(QUANT))
}

fn model_path(folder: &Path, fingerprint: &str, reference: &Reference) -> PathBuf {
    folder.join(fingerprint).join(format!("{}-{QUANT}.gguf", reference.name))
}

/// A hash of the files that an import reads, so that a commit that only edits the model card causes no new
/// import.
fn fingerprint(listing: &Listing) -> String {
    let is_sharded = listing.get(WEIGHTS).is_none();
    let is_source = |path: &&str| {
        [CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, WEIGHTS].contains(path)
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
    path: &Path,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let (model, metadata) = read_configuration(downloader, progress)?;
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
        return Ok(());
    }
    // The name is fixed, so that what a killed import left is replaced and does not pile up.
    let temporary = folder.join("incomplete");
    disk::remove(&temporary)?;
    let output_bytes = convert::output_bytes(&model.tensors(false));
    disk::require_space(&[downloader.space_needed(&weights), (temporary.clone(), output_bytes)])?;

    let checkpoint = Checkpoint::open(&downloader.fetch_all(&weights, progress)?)?;
    let tensors = model.tensors(checkpoint.names().any(|name| name == granite::OUTPUT));
    let file = File::create(&temporary).doing(|| format!("create {}", temporary.display()))?;
    let activity = format!("importing {} as {QUANT}", downloader.reference.name);
    let mut report =
        |done_bytes, total_bytes| progress(Progress { activity: &activity, done_bytes, total_bytes });
    let result =
        convert::write(&checkpoint, &tensors, &metadata, &file, &temporary, &mut report).and_then(|()| {
            disk::create_parent(path)?;
            disk::publish(&file, &temporary, path)
        });
    if result.is_err() {
        // If the removal fails too, the next import removes the file.
        _ = fs::remove_file(&temporary);
    }
    result
}

/// Reads the configuration and the tokenizer, but no weights. Returns the model's sizes and the GGUF's metadata.
fn read_configuration(
    downloader: &Downloader,
    progress: &mut dyn FnMut(Progress),
) -> Result<(Granite, Metadata)> {
    let mut config = Config::new(read_json(downloader, CONFIG, progress)?);
    let mut metadata = Metadata::default();
    let model = Granite::read(&mut config, &mut metadata)?;
    if let Some(asked) = unavailable_quant(downloader.reference) {
        let repository = downloader.reference.repository();
        fail!(
            Hub,
            "{repository} has no {asked}, only safetensors that are imported as {QUANT}; leave :{asked} out"
        );
    }
    let tokenizer = read_json(downloader, TOKENIZER, progress)?;
    let tokenizer_config = read_json(downloader, TOKENIZER_CONFIG, progress)?;
    let template = match downloader.listing.get(CHAT_TEMPLATE) {
        Some(_) => Some(read_text(downloader, CHAT_TEMPLATE, progress)?),
        None => None,
    };
    let sources = vocabulary::Sources { tokenizer, tokenizer_config, template };
    sources.write_metadata(model.vocabulary_size, &mut config, &mut metadata)?;
    config.finish();

    metadata.set("general.type", "model");
    metadata.set("general.name", &*downloader.reference.name);
    metadata.set("general.file_type", FILE_TYPE);
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    Ok((model, metadata))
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
