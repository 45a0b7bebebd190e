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
/// Holds the fingerprint of the import in use.
const CURRENT: &str = "current";
const QUANT: &str = "Q8_0";
/// `general.file_type` for a model that is mostly Q8_0, and the version of ggml's block formats.
const FILE_TYPE: u32 = 7;
const QUANTIZATION_VERSION: u32 = 2;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// The largest tokenizers take some 35 MiB.
const MAX_TEXT_BYTES: u64 = 256 * MIB;

#[derive(Deserialize)]
struct WeightsIndex {
    weight_map: BTreeMap<String, String>,
}

/// Whether the repository holds a model in safetensors form.
pub fn applies(listing: &Listing) -> bool {
    listing.get(CONFIG).is_some() && listing.get(WEIGHTS).or(listing.get(WEIGHTS_INDEX)).is_some()
}

/// The import in use, if there is one and it is the quant asked for.
pub fn cached(repository: &Repository, reference: &Reference) -> Result<Option<PathBuf>> {
    let folder = repository.import_folder.join(VERSION_FOLDER);
    let fingerprint = disk::read_text(&folder.join(CURRENT))?.filter(|text| is_hash(text));
    let path = fingerprint.map(|fingerprint| model_path(&folder, &fingerprint, reference));
    Ok(path.filter(|path| other_quant(reference).is_none() && path.is_file()))
}

/// The import of the downloader's commit, which is made unless the same sources were imported before.
pub fn obtain(source: &Downloader, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
    let folder = source.repository.import_folder.join(VERSION_FOLDER);
    let fingerprint = fingerprint(source.listing);
    let path = model_path(&folder, &fingerprint, source.reference);
    if !path.is_file() || other_quant(source.reference).is_some() {
        import(source, &folder, &path, progress).map_err(|error| match error {
            Error::Model(why) => Error::Model(format!(
                "cannot import {}: {why}; use a GGUF conversion of it (such repositories' names usually end \
                 in -GGUF), or make one with llama.cpp's convert_hf_to_gguf.py",
                source.reference.repository()
            )),
            other => other,
        })?;
    }
    disk::write_text(&folder.join(CURRENT), &fingerprint)?;
    Ok(path)
}

fn other_quant(reference: &Reference) -> Option<&String> {
    reference.quant.as_ref().filter(|quant| !quant.eq_ignore_ascii_case(QUANT))
}

fn model_path(folder: &Path, fingerprint: &str, reference: &Reference) -> PathBuf {
    folder.join(fingerprint).join(format!("{}-{QUANT}.gguf", reference.name))
}

/// A hash of the files that an import reads, so that a commit that only edits the model card costs nothing.
fn fingerprint(listing: &Listing) -> String {
    let is_sharded = listing.get(WEIGHTS).is_none();
    let is_source = |path: &&str| {
        [CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, WEIGHTS].contains(path)
            || is_sharded && (*path == WEIGHTS_INDEX || path.ends_with(".safetensors"))
    };
    let mut hasher = Sha256::new();
    for file in listing.paths().filter(is_source).filter_map(|path| listing.get(path)) {
        let content = file.checksum.as_ref().map_or(&*listing.commit, |checksum| checksum.as_str());
        hasher.update(format!("{content} {}\n", file.path));
    }
    format!("{:x}", hasher.finalize())
}

fn import(source: &Downloader, folder: &Path, path: &Path, progress: &mut dyn FnMut(Progress)) -> Result<()> {
    let (model, metadata) = describe(source, progress)?;
    let weight_paths = match source.listing.get(WEIGHTS) {
        Some(_) => BTreeSet::from([WEIGHTS.to_owned()]),
        None => {
            read_json::<WeightsIndex>(source, WEIGHTS_INDEX, progress)?.weight_map.into_values().collect()
        }
    };
    let weights = source.listing.require_all(&Vec::from_iter(weight_paths))?;

    let _lock = disk::lock(&folder.join("lock"), &source.reference.repository())?;
    if path.is_file() {
        return Ok(());
    }
    // The name is fixed, so that what a killed import left is replaced and does not pile up.
    let temporary = folder.join("incomplete");
    disk::if_present(fs::remove_file(&temporary)).doing(|| format!("remove {}", temporary.display()))?;
    let output_bytes = convert::output_bytes(&model.tensors(false));
    disk::require_space(&[source.space_for(&weights), (temporary.clone(), output_bytes)])?;

    let checkpoint = Checkpoint::open(&source.fetch_all(&weights, progress)?)?;
    let tensors = model.tensors(checkpoint.names().any(|name| name == granite::OUTPUT));
    let file = File::create(&temporary).doing(|| format!("create {}", temporary.display()))?;
    let activity = format!("importing {} as {QUANT}", source.reference.name);
    let mut report =
        |done_bytes, total_bytes| progress(Progress { activity: &activity, done_bytes, total_bytes });
    convert::write(&checkpoint, &tensors, &metadata, (&file, &temporary), &mut report)
        .and_then(|()| disk::create_parent(path))
        .and_then(|_| disk::publish(&file, &temporary, path))
        // Should this fail too, the next import removes the file.
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
}

/// The model's shape and the GGUF's keys, from the small files alone.
fn describe(source: &Downloader, progress: &mut dyn FnMut(Progress)) -> Result<(Granite, Metadata)> {
    let mut config = Config::new(read_json(source, CONFIG, progress)?);
    let mut metadata = Metadata::default();
    let model = Granite::read(&mut config, &mut metadata)?;
    if let Some(asked) = other_quant(source.reference) {
        let repository = source.reference.repository();
        fail!(
            Hub,
            "{repository} has no {asked}, only safetensors that are imported as {QUANT}; leave :{asked} out"
        );
    }
    let tokenizer = read_json(source, TOKENIZER, progress)?;
    let tokenizer_config = read_json(source, TOKENIZER_CONFIG, progress)?;
    let template = source.listing.get(CHAT_TEMPLATE).map(|_| read_text(source, CHAT_TEMPLATE, progress));
    let sources = vocabulary::Sources { tokenizer, tokenizer_config, template: template.transpose()? };
    sources.describe(model.vocabulary_size, &mut config, &mut metadata)?;
    config.finish();

    metadata.set("general.type", "model");
    metadata.set("general.name", &*source.reference.name);
    metadata.set("general.file_type", FILE_TYPE);
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    Ok((model, metadata))
}

fn read_text(source: &Downloader, name: &str, progress: &mut dyn FnMut(Progress)) -> Result<String> {
    let Some(file) = source.listing.get(name) else { fail!(Model, "it lacks {name}") };
    if file.bytes > MAX_TEXT_BYTES {
        fail!(Model, "{name} takes {}, and the limit is {}", Size(file.bytes), Size(MAX_TEXT_BYTES));
    }
    let path = source.fetch(file, progress)?;
    fs::read_to_string(&path).doing(|| format!("read {}", path.display()))
}

fn read_json<T: DeserializeOwned>(
    source: &Downloader,
    name: &str,
    progress: &mut dyn FnMut(Progress),
) -> Result<T> {
    serde_json::from_str(&read_text(source, name, progress)?)
        .map_err(|error| Error::Model(format!("{name} is not as expected ({error})")))
}
