//! The cache that llama.cpp kept until March 2026, and that its later versions neither read nor remove.
//!
//! It is one folder. A file is `USER_REPO_PATH`, with `_` for each slash, and `manifest=USER=REPO=TAG.json` names the
//! first file of each model. Versions that are older still wrote no manifest, or only the file's own name.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::listing::Entry;
use super::{Reference, Settings, disk};
use crate::gguf::{shard_name, split_shard_name};

/// One repository's files in that cache.
pub struct FlatCache<'a> {
    folder: &'a Path,
    /// `USER_REPO_`.
    prefix: String,
}

impl<'a> FlatCache<'a> {
    pub fn new(settings: &'a Settings, reference: &Reference) -> Option<Self> {
        let folder = settings.flat_cache_folder.as_deref()?;
        Some(Self { folder, prefix: format!("{}_{}_", reference.user, reference.name) })
    }

    /// Where the repository's file at `path` would be.
    pub fn locate(&self, path: &str) -> PathBuf {
        self.folder.join(format!("{}{}", self.prefix, path.replace(['/', '\\'], "_")))
    }

    /// The paths in the repository of the files that are here, as far as a manifest or `reference` names them.
    ///
    /// The start of a name is not enough, since `a_b_c_m.gguf` may be of the repository `a/b` or of `a/b_c`. This
    /// cache is another program's, so whatever cannot be read in it is passed over.
    pub fn known_paths(&self, reference: &Reference) -> Vec<String> {
        let manifest_prefix = format!("manifest={}={}=", reference.user, reference.name);
        let first_file = |manifest: &String| {
            let manifest: Value = serde_json::from_slice(&fs::read(self.folder.join(manifest)).ok()?).ok()?;
            Some(manifest["ggufFile"]["rfilename"].as_str()?.to_owned())
        };
        let names = disk::names_in(self.folder).unwrap_or_default();
        let manifests = names.iter().filter(|name| name.starts_with(&manifest_prefix));
        let mut paths = BTreeSet::new();
        for path in manifests.filter_map(first_file).chain(reference.quant.clone()) {
            match split_shard_name(&path) {
                Some((stem, _, count)) => {
                    paths.extend((1..=count).map(|number| shard_name(stem, number, count)))
                }
                None => paths.extend([path]),
            }
        }
        paths.into_iter().filter(|path| self.locate(path).is_file()).collect()
    }

    /// A file here that has the name and the size of `file`. Only its checksum shows whether it is the same.
    pub fn lookalike(&self, file: &Entry) -> Option<PathBuf> {
        let by_own_name = self.folder.join(Path::new(&file.path).file_name()?);
        [self.locate(&file.path), by_own_name]
            .into_iter()
            .find(|path| disk::file_bytes(path) == Some(file.bytes))
    }
}
