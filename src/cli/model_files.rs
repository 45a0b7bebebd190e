//! Finds models on disk: in a folder, and among the downloads of preheat and of other programs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::error::{IoContext, Result};
use crate::gguf::{shard_name, split_shard_name};
use crate::hub::{self, Hub};

/// A model on disk.
pub struct ModelFile {
    pub path: PathBuf,
    /// What `-m` is given for it.
    pub argument: OsString,
}

impl From<PathBuf> for ModelFile {
    fn from(path: PathBuf) -> Self {
        Self { argument: path.clone().into(), path }
    }
}

/// The caches may be other programs' too, so one that cannot be read is passed over.
pub fn downloads() -> BTreeMap<String, ModelFile> {
    let hub = hub::Settings::from_environment().and_then(Hub::new);
    let of_hub =
        hub.iter().flat_map(Hub::downloads).map(|(reference, path)| (reference.to_string(), path.into()));
    // `-m` gets the name of one of Ollama's models, so that its Modelfile applies.
    let by_name = |model: hub::ollama::Model| {
        (model.name.clone(), ModelFile { path: model.path, argument: model.name.into() })
    };
    hub::ollama::models().into_iter().map(by_name).chain(of_hub).collect()
}

/// As in llama-server, a file is named after itself, and a folder with one model, in shards or not, after the folder.
/// The models of a folder with several are named after their files.
pub fn models_in(folder: &Path) -> Result<BTreeMap<String, ModelFile>> {
    let action = || format!("list the models in {} (--models-dir)", folder.display());
    let entries = entries_of(folder).doing(action)?;
    let mut models = BTreeMap::new();
    for inner in entries.iter().filter(|path| path.is_dir()) {
        let mut files = model_files(&entries_of(inner).unwrap_or_default());
        if let [(name, _)] = &mut files[..] {
            *name = inner.file_name().unwrap_or_default().to_string_lossy().into_owned();
        }
        models.extend(files);
    }
    models.extend(model_files(&entries));
    Ok(models.into_iter().map(|(name, path)| (name, path.into())).collect())
}

/// Hidden entries, such as the `._` files that macOS leaves, are left out.
fn entries_of(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder)?.filter_map(Result::ok);
    let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths = Vec::from_iter(visible.map(|entry| entry.path()));
    paths.sort();
    Ok(paths)
}

/// The GGUF files and first shards among `paths`, each with its name. Vision projectors and importance matrices are
/// not models.
fn model_files(paths: &[PathBuf]) -> Vec<(String, PathBuf)> {
    let named = |path: &PathBuf| {
        let file_name = path.file_name()?.to_string_lossy();
        let name = match split_shard_name(&file_name) {
            Some((stem, number, _)) => (number == 1).then(|| stem.to_owned())?,
            None => path.file_stem()?.to_string_lossy().into_owned(),
        };
        let is_gguf = path.extension()?.eq_ignore_ascii_case("gguf") && path.is_file();
        (is_gguf && !hub::is_projector_or_imatrix(&name)).then(|| (name, path.clone()))
    };
    paths.iter().filter_map(named).collect()
}

/// The size of a file, or of all shards that it is one of.
pub fn file_bytes(path: &Path) -> u64 {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    let paths = match split_shard_name(&file_name) {
        Some((stem, _, count)) => {
            (1..=count).map(|number| path.with_file_name(shard_name(stem, number, count))).collect()
        }
        None => vec![path.to_owned()],
    };
    paths.iter().filter_map(|path| path.metadata().ok()).map(|metadata| metadata.len()).sum()
}
