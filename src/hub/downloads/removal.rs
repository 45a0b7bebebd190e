//! Removes one model from caches that other models, and other programs, use too.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::stored::{Kind, Stored, files_below, folder_of};
use crate::error::{Result, fail};
use crate::hub::cache::Repository;
use crate::hub::listing::is_hash;
use crate::hub::{Hub, Reference, disk};
use crate::os::FileId;

impl Hub {
    /// What `reference` names, in each cache. Unlike a download, a removal never chooses among several models.
    pub(crate) fn to_remove(&self, reference: &Reference) -> Result<Vec<Stored>> {
        let repository = reference.repository();
        let mut all = self.stored();
        all.retain(|stored| stored.reference.repository().eq_ignore_ascii_case(&repository));
        let choices = Vec::from_iter(names(&all)).join(", ");
        if all.is_empty() {
            fail!(Input, "nothing of {repository} has been downloaded; `preheat list` shows what has");
        }
        all.retain(|stored| is_named(stored, reference));
        match names(&all).len() {
            0 => fail!(Input, "{reference} is not in the cache, which has {choices}"),
            1 => {}
            _ => fail!(Input, "{reference} could mean several things; name one of {choices}"),
        }
        let (foreign, own): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| it.kind == Kind::LlamaCpp);
        if own.is_empty() {
            let path = foreign[0].files[0].display();
            fail!(
                Input,
                "{reference} is in llama.cpp's old cache, which preheat only reads; delete {path} by hand"
            );
        }
        Ok(own)
    }

    /// Removes the files, and the blobs that nothing else uses. Returns the bytes of the blobs that stay.
    pub(crate) fn remove(&self, stored: &Stored) -> Result<u64> {
        let _locks =
            stored.locks.iter().map(|path| lock_at_once(path, stored)).collect::<Result<Vec<_>>>()?;
        let (shared, unused): (Vec<_>, Vec<_>) =
            blobs_of(stored).into_iter().partition(|blob| self.is_used_by_another(blob, stored));
        // Blobs go first. If a removal fails after that, it leaves a broken link, and not a large file with no name.
        for path in unused.iter().chain(&stored.files) {
            disk::remove(path)?;
        }
        for path in &stored.files {
            remove_empty_folders_above(path);
        }
        if stored.kind != Kind::Import {
            tidy(&stored.folder)?;
        }
        Ok(shared.iter().filter_map(|blob| disk::file_bytes(blob)).sum())
    }

    fn is_used_by_another(&self, blob: &Path, stored: &Stored) -> bool {
        let id = FileId::at(blob).ok();
        let place = stored.folder.join("blobs").canonicalize().ok().zip(blob.file_name());
        let place = place.map(|(folder, name)| folder.join(name));
        let references = self.cached_repositories();
        let repositories = references.iter().flat_map(|it| Repository::in_each_cache(&self.settings, it));
        let mut files =
            repositories.flat_map(|repository| files_below(&folder_of(&repository).join("snapshots")));
        // Another repository's hard link outlives the blob, so there only a symbolic link counts.
        files.any(|file| match file.starts_with(&stored.folder) {
            true => !stored.files.contains(&file) && FileId::at(&file).ok() == id,
            false => file.canonicalize().is_ok_and(|target| Some(target) == place),
        })
    }
}

fn names(all: &[Stored]) -> BTreeSet<String> {
    all.iter().map(|stored| stored.reference.to_string()).collect()
}

/// Whether the text after the colon is the listed name or a file's. Safetensors, which other programs may
/// use, go only by their listed name.
fn is_named(stored: &Stored, reference: &Reference) -> bool {
    if stored.reference.revision != reference.revision {
        return false;
    }
    let Some(asked) = &reference.quant else { return stored.kind != Kind::Safetensors };
    let is_listed = stored.reference.quant.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(asked));
    let is_file = asked.ends_with(".gguf") && stored.files.iter().any(|file| file.ends_with(asked));
    is_listed || is_file
}

fn lock_at_once(path: &Path, stored: &Stored) -> Result<File> {
    let file = disk::open_or_create(path)?;
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        fail!(Input, "another process is still writing {}; stop it first", stored.reference);
    }
    Ok(file)
}

/// The entries of the repository's `blobs/` to which the files are symbolic or hard links. A link to a file elsewhere
/// has none.
fn blobs_of(stored: &Stored) -> Vec<PathBuf> {
    let ids = Vec::from_iter(stored.files.iter().filter_map(|file| FileId::at(file).ok()));
    let folder = stored.folder.join("blobs");
    let names = disk::names_in(&folder).unwrap_or_default();
    let blobs = names.iter().filter(|name| is_hash(name)).map(|name| folder.join(name));
    blobs.filter(|blob| FileId::at(blob).is_ok_and(|id| ids.contains(&id))).collect()
}

/// It stops at the folders that a cache always has.
fn remove_empty_folders_above(file: &Path) {
    for folder in file.ancestors().skip(1) {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        let is_fixed = name == "snapshots" || name == "blobs" || name.starts_with("models--");
        if is_fixed || fs::remove_dir(folder).is_err() {
            return;
        }
    }
}

/// Removes the refs to commits that are gone, which Hugging Face's client takes for damage, and then the repository's
/// folder if it holds no file.
fn tidy(folder: &Path) -> Result<()> {
    for path in files_below(&folder.join("refs")) {
        let commit = disk::read_text(&path)?.unwrap_or_default();
        if is_hash(commit.trim()) && !folder.join("snapshots").join(commit.trim()).exists() {
            disk::remove(&path)?;
            remove_empty_folders_above(&path);
        }
    }
    if files_below(folder).is_empty() {
        // A folder that a download has just begun to use is not empty, and stays.
        for name in ["blobs", "snapshots", "refs", ""] {
            _ = fs::remove_dir(folder.join(name));
        }
    }
    Ok(())
}
