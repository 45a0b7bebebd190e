//! One repository's folders in the cache that Hugging Face's clients share.
//!
//! `blobs/` holds each file's content under its checksum. `snapshots/COMMIT/` holds symbolic links to the blobs under
//! the files' own names. `refs/main` holds the commit that is current.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::listing::{Checksum, Entry, Listing, is_hash};
use super::{Reference, Settings, disk};
use crate::error::{IoContext, Result};

/// The folders of one repository.
pub struct Repository {
    folder: PathBuf,
    lock_folder: PathBuf,
    /// Where imported models go. It is outside `folder`, so that deleting the safetensors leaves the import.
    pub import_folder: PathBuf,
}

impl Repository {
    /// Only works out the paths. No folder is created until something is written.
    pub fn new(settings: &Settings, reference: &Reference) -> Self {
        let name = format!("models--{}--{}", reference.user, reference.name);
        Self {
            folder: settings.cache_folder.join(&name),
            lock_folder: settings.cache_folder.join(".locks").join(&name),
            import_folder: settings.import_folder.join(&name),
        }
    }

    /// The folder that holds the files' contents.
    pub fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    /// Where the content with this checksum is kept.
    pub fn blob(&self, checksum: &Checksum) -> PathBuf {
        self.blobs().join(checksum.as_str())
    }

    /// Where that content is while it downloads.
    pub fn partial_blob(&self, checksum: &Checksum) -> PathBuf {
        self.blob(checksum).with_extension("incomplete")
    }

    /// The file that every client locks before it writes that content.
    pub fn blob_lock(&self, checksum: &Checksum) -> PathBuf {
        self.lock_folder.join(checksum.as_str()).with_extension("lock")
    }

    /// The folder in which a commit's files have their own names.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Makes a blob appear as `path` in a snapshot. The caller holds the blob's lock.
    pub fn link(&self, commit: &str, path: &str, checksum: &Checksum) -> Result<()> {
        let link = self.snapshot(commit).join(path);
        let action = || format!("create {}", link.display());
        disk::create_parent(&link)?;
        disk::if_present(fs::remove_file(&link)).doing(action)?;
        let target = format!("{}blobs/{}", "../".repeat(path.split('/').count() + 1), checksum.as_str());
        match crate::os::symlink_file(target, &link) {
            // exFAT and some network shares have no symbolic links. There the blob itself is moved into the snapshot,
            // as Hugging Face's own client does.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::Unsupported) =>
            {
                fs::rename(self.blob(checksum), &link).doing(action)
            }
            result => result.doing(action),
        }
    }

    /// Records which commit `main` is.
    pub fn set_main(&self, commit: &str) -> Result<()> {
        disk::write_text(&self.folder.join("refs/main"), commit)
    }

    /// The cached commits that may be used, with that of `main` first and the others from newest to oldest.
    ///
    /// Older commits are included because downloading one quant moves `main` on, and the quants downloaded earlier
    /// stay under their commits. A commit that another branch points to is left out, as it may be another model.
    pub fn commits(&self) -> Result<Vec<String>> {
        let refs = self.folder.join("refs");
        let mut main = None;
        let mut other_branches = Vec::new();
        for name in files_under(&refs)? {
            let commit = disk::read_text(&refs.join(&name))?.map(|text| text.trim().to_owned());
            if name == "main" {
                main = commit;
            } else {
                other_branches.extend(commit);
            }
        }
        let is_main = |commit: &String| main.as_ref() == Some(commit);
        let mut commits = names_in(&self.folder.join("snapshots"))?;
        commits.retain(|commit| is_hash(commit) && (is_main(commit) || !other_branches.contains(commit)));
        commits.sort_by_cached_key(|commit| {
            let modified = fs::metadata(self.snapshot(commit)).and_then(|info| info.modified());
            Reverse((is_main(commit), modified.ok()))
        });
        Ok(commits)
    }

    /// The files of a commit that are cached.
    pub fn paths(&self, commit: &str) -> Result<Vec<String>> {
        files_under(&self.snapshot(commit))
    }

    /// A listing of the cached files of the first of [`Self::commits`], to stand in for the hub's.
    pub fn newest_listing(&self) -> Result<Option<Listing>> {
        let Some(commit) = self.commits()?.into_iter().next() else { return Ok(None) };
        let entry = |path: String| {
            let link = self.snapshot(&commit).join(&path);
            let checksum =
                fs::read_link(&link).ok().and_then(|blob| Checksum::parse(blob.file_name()?.to_str()?));
            Some(Entry { bytes: disk::file_bytes(&link)?, path, checksum })
        };
        let files = self.paths(&commit)?.into_iter().filter_map(entry).collect();
        Ok(Some(Listing::new(commit, files)))
    }
}

/// The names in a folder, which need not exist.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let list = || -> io::Result<Vec<_>> {
        let mut names = Vec::new();
        let Some(entries) = disk::if_present(fs::read_dir(folder))? else { return Ok(names) };
        for entry in entries {
            // A name that is not UTF-8 cannot have come from the hub.
            if let Ok(name) = entry?.file_name().into_string() {
                names.push(name);
            }
        }
        Ok(names)
    };
    list().doing(|| format!("list {}", folder.display()))
}

/// The relative paths of the files under a folder. Broken links are left out.
fn files_under(folder: &Path) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for name in names_in(folder)? {
        let path = folder.join(&name);
        if path.is_file() {
            paths.push(name);
        } else if path.is_dir() && !path.is_symlink() {
            paths.extend(files_under(&path)?.into_iter().map(|inner| format!("{name}/{inner}")));
        }
    }
    Ok(paths)
}
