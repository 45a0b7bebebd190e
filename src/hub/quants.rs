//! Every quant of a repository, opened from its headers alone, so that each can be planned before any is downloaded.

use std::fs::File;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::choose::{self, Candidate};
use super::client::Failure;
use super::download::Downloader;
use super::listing::{Entry, Listing};
use super::{Hub, Reference, disk, header};
use crate::error::{Error, IoContext, Result, fail};
use crate::gguf::{Gguf, Header, Shard};
use crate::model::Role;
use crate::os;
use crate::storage::Files;

/// One model of a repository: a file, or a set of shards.
pub struct Quant {
    /// What chooses it after the colon.
    pub name: String,
    pub bytes: u64,
    pub is_downloaded: bool,
    /// Whether the disk has room for what is still to be downloaded.
    pub has_room: bool,
    /// Its files, or why it cannot run. Unless it is downloaded, they have no weights.
    pub files: Result<Files>,
}

/// A quant while its headers are being read.
struct Pending<'a> {
    name: String,
    entries: Vec<&'a Entry>,
    downloader: Downloader<'a>,
}

impl Hub {
    /// Where downloads go.
    pub fn download_folder(&self) -> &Path {
        &self.settings.cache_folder
    }

    /// Calls `visit` with each quant that matches `reference`, from the default on. There are none if the repository
    /// is one that is imported, or if the hub cannot be reached.
    pub fn each_quant(
        &self,
        reference: &Reference,
        mut visit: impl FnMut(Quant) -> Result<()>,
    ) -> Result<()> {
        let is_imported = |path: PathBuf| path.starts_with(&self.settings.import_folder);
        if self.settings.offline || self.cached(reference)?.is_some_and(is_imported) {
            return Ok(());
        }
        let listing = match Listing::fetch(&self.client, reference) {
            Ok(listing) => listing,
            Err(failure) => return self.pass_over(reference, failure),
        };
        let candidates = choose::candidates(listing.paths(), reference);
        let mut pending = Vec::new();
        for model in choose::ranked(&candidates, reference) {
            let entries = listing.require_all(&model.paths)?;
            let downloader = self.downloader(reference, &listing, &entries);
            pending.push(Pending { name: name_of(model, &candidates, reference), entries, downloader });
        }

        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.settings.connections).build();
        let pool = pool.map_err(std::io::Error::other).doing(|| "start threads".into())?;
        let mut vocabulary = Vec::new();
        // A parsed header takes tens of megabytes, so only a few are held at once.
        for group in pending.chunks(self.settings.connections) {
            let first = group.iter().find(|quant| vocabulary.is_empty() && quant.downloaded().is_none());
            // If this fails, so does the quant's own turn, which reports it.
            if let Some(Ok(found)) = first.map(Pending::vocabulary) {
                vocabulary = found;
            }
            let open = |quant: &Pending| quant.open(&vocabulary);
            let quants: Vec<_> = pool.install(|| group.par_iter().with_max_len(1).filter_map(open).collect());
            quants.into_iter().try_for_each(&mut visit)?;
        }
        Ok(())
    }

    /// Lets a cached model stand in for a listing that could not be had.
    fn pass_over(&self, reference: &Reference, failure: Failure) -> Result<()> {
        let error = match failure {
            _ if self.cached(reference)?.is_some() => Error::from(failure),
            Failure::Permanent(error) => return Err(error),
            // Cached safetensors may still be imported.
            Failure::Transient { .. } => return Ok(()),
        };
        tracing::warn!("planning only the cached {reference}, since its quants cannot be listed: {error}");
        Ok(())
    }
}

/// The model's label if that chooses it, and otherwise its path.
fn name_of(model: &Candidate, candidates: &[Candidate], reference: &Reference) -> String {
    let chosen = choose::select(candidates, &reference.clone().with_file(model.label()));
    if chosen.is_some_and(|chosen| chosen.paths == model.paths) { model.label() } else { &model.paths[0] }
        .into()
}

impl Pending<'_> {
    /// The path of its first file, if all are in the cache.
    fn downloaded(&self) -> Option<PathBuf> {
        let paths = self.entries.iter().map(|entry| self.downloader.downloaded(entry));
        paths.collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    fn vocabulary(&self) -> Result<Vec<u8>> {
        let entry = self.entries[0];
        header::read_vocabulary(
            &self.downloader.subject(entry),
            entry.bytes,
            self.downloader.start_of(entry)?,
        )
    }

    /// It is `None` if the file turns out to go with a model, and not to be one.
    fn open(&self, vocabulary: &[u8]) -> Option<Quant> {
        let path = self.downloaded();
        let files = match &path {
            Some(path) => header::is_model(path).then(|| Files::open(path)),
            None => self.without_weights(vocabulary).transpose(),
        };
        Some(Quant {
            files: files?,
            name: self.name.clone(),
            bytes: self.entries.iter().map(|entry| entry.bytes).fold(0, u64::saturating_add),
            is_downloaded: path.is_some(),
            has_room: disk::require_space(&[self.downloader.space_needed(&self.entries)]).is_ok(),
        })
    }

    fn without_weights(&self, vocabulary: &[u8]) -> Result<Option<Files>> {
        let read = |entry: &&Entry| self.header(entry, vocabulary);
        let headers: Vec<_> = self.entries.par_iter().with_max_len(1).map(read).collect::<Result<_>>()?;
        let first = headers[0].clone().translated()?;
        if Role::of(&first) != Role::Model {
            return Ok(None);
        }
        header::check(&first, &self.downloader.subject(self.entries[0]))?;

        let action = || "create a temporary file".into();
        let stand_in = stand_in().doing(action)?;
        let mut shards = Vec::new();
        for (entry, header) in self.entries.iter().zip(headers) {
            let file = stand_in.try_clone().doing(action)?;
            shards.push((
                Shard { path: self.downloader.subject(entry).into(), file, bytes: entry.bytes },
                header,
            ));
        }
        Files::new(Gguf::from_shards(shards)?).map(Some)
    }

    fn header(&self, entry: &Entry, vocabulary: &[u8]) -> Result<Header> {
        let subject = self.downloader.subject(entry);
        let header =
            header::read_around(vocabulary, &subject, entry.bytes, self.downloader.start_of(entry)?)?;
        if header.tensors.iter().any(|tensor| tensor.extent.end() > entry.bytes) {
            fail!(Hub, "{subject} ends before its tensors do; choose another quant or repository");
        }
        Ok(header)
    }
}

/// Takes the place of a shard that is not here. A plan reads nothing of it, but may try a card on its first page.
fn stand_in() -> std::io::Result<File> {
    let file = tempfile::tempfile()?;
    file.set_len(os::page_bytes())?;
    Ok(file)
}
