//! Turns `USER/REPO[:QUANT]` into a GGUF file on disk: found in Hugging Face's or llama.cpp's cache, downloaded
//! into it, or imported from safetensors. `docs/hub.md` describes the stored layout.

mod cache;
mod choose;
mod client;
mod disk;
mod download;
mod downloads;
mod flat_cache;
mod header;
mod import;
mod listing;
mod mtp_head;
pub mod ollama;
mod partial;
mod quants;
mod reference;
mod remote;
mod settings;
#[cfg(test)]
mod tests;
mod transfer;

use std::cmp::Reverse;
use std::path::PathBuf;

pub use choose::is_projector_or_imatrix;
pub use quants::Quant;
pub use reference::Reference;
pub use settings::Settings;

use crate::error::{Result, fail};
use crate::model::Role;
use cache::Repository;
use choose::Candidate;
use client::{Client, Failure};
use download::Downloader;
use flat_cache::FlatCache;
use listing::{Entry, Listing};

/// Whether a cached model may be used without asking the hub for a newer one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// A complete cached model is used at once, with no network.
    Cached,
    /// The hub is asked for its latest commit. If it cannot be reached, a cached model is used, with a warning.
    Latest,
}

/// The progress of a download or an import. A change of `activity` begins a new step.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// Such as "downloading model.gguf".
    pub activity: &'a str,
    /// The bytes of this step that are done. The first report is above zero when a download resumes.
    pub done_bytes: u64,
    /// What `done_bytes` will reach.
    pub total_bytes: u64,
}

/// A model hub, and the local cache of it.
pub struct Hub {
    settings: Settings,
    client: Client,
}

impl Hub {
    /// The hub with these settings. Neither the network nor the disk is touched.
    pub fn new(settings: Settings) -> Result<Self> {
        Ok(Self { client: Client::new(&settings)?, settings })
    }

    /// The model's first file, if all of it is cached. Changes nothing, and uses no network.
    pub fn cached(&self, reference: &Reference) -> Result<Option<PathBuf>> {
        let repositories = Repository::in_each_cache(&self.settings, reference);
        let mut found = Vec::new();
        let mut search = |paths: Vec<String>, locate: &dyn Fn(&str) -> PathBuf| {
            let candidates = choose::candidates(paths.iter().map(String::as_str), reference);
            let is_model =
                |model: &&Candidate| !model.may_be_draft() || header::is_model(&locate(&model.paths[0]));
            if let Some(model) = choose::ranked(&candidates, reference).into_iter().find(is_model) {
                found.push((model.rank(reference), locate(&model.paths[0])));
            }
        };
        for repository in &repositories {
            for commit in repository.commits()? {
                search(repository.paths(&commit)?, &|path| repository.snapshot(&commit).join(path));
            }
        }
        if let Some(flat) = FlatCache::new(&self.settings, reference).filter(|_| reference.revision.is_none())
        {
            search(flat.known_paths(reference), &|path| flat.locate(path));
        }
        match found.into_iter().min_by_key(|&(rank, _)| rank) {
            Some((_, path)) => Ok(Some(path)),
            None => import::cached(&repositories[0], reference),
        }
    }

    /// The path of the model's first file, which is downloaded or imported first if that is necessary.
    pub fn obtain(
        &self,
        reference: &Reference,
        freshness: Freshness,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<PathBuf> {
        if freshness == Freshness::Cached
            && let Some(path) = self.cached(reference)?
        {
            return Ok(path);
        }
        let listing = match Listing::fetch(&self.client, reference) {
            Ok(listing) => listing,
            Err(Failure::Permanent(error)) => return Err(error),
            Err(Failure::Transient { why, .. }) => return self.fall_back_to_cache(reference, &why, progress),
        };
        let mut candidates = choose::candidates(listing.paths(), reference);
        // Why the first file that turned out to go with a model, and not to be one, cannot run.
        let mut refusal = None;
        while let Some(model) = choose::select(&candidates, reference) {
            let files = listing.require_all(&model.paths)?;
            let downloader = self.downloader(reference, &listing, &files);
            if model.may_be_draft() || !files.iter().all(|file| downloader.is_present(file)) {
                let header = downloader.header(files[0])?;
                if let Err(error) = header::check(&header, &downloader.subject(files[0])) {
                    if Role::of(&header) == Role::Model {
                        return Err(error);
                    }
                    refusal.get_or_insert(error);
                    candidates.retain(|other| other.paths[0] != files[0].path);
                    continue;
                }
                // A first shard may hold only the metadata. The second then shows if its tensors' types are known.
                if let Some(second) = files.get(1).filter(|_| header.tensors.is_empty()) {
                    downloader.header(second)?;
                }
            }
            choose::warn_of_a_tie(model, &candidates, reference);
            disk::require_space(&[downloader.space_needed(&files)])?;
            let path = downloader.fetch_all(&files, progress)?.swap_remove(0);
            // The revision is recorded last, so that an interrupted update leaves the previous commit in use.
            downloader.repository.set_revision(&listing.commit)?;
            return Ok(path);
        }
        if candidates.is_empty() && import::has_safetensors(&listing) {
            return self.import(reference, &listing, progress);
        }
        let is_file_named = reference.quant.as_ref().is_some_and(|quant| quant.ends_with(".gguf"));
        let refusal = refusal.filter(|_| candidates.is_empty() || is_file_named);
        Err(refusal.unwrap_or_else(|| choose::no_match(&candidates, listing.paths(), reference)))
    }

    fn import(
        &self,
        reference: &Reference,
        listing: &Listing,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<PathBuf> {
        let weights = Vec::from_iter(listing.paths().filter(|path| path.ends_with(".safetensors")));
        let downloader = self.downloader(reference, listing, &listing.require_all(&weights)?);
        let path = import::obtain(&downloader, progress)?;
        downloader.repository.set_revision(&listing.commit)?;
        Ok(path)
    }

    /// A downloader into the cache that has the most of `files` already, or else into the first.
    fn downloader<'a>(
        &'a self,
        reference: &'a Reference,
        listing: &'a Listing,
        files: &[&Entry],
    ) -> Downloader<'a> {
        let present_bytes = |repository: &Repository| {
            files.iter().map(|file| repository.present_bytes(&listing.commit, file)).sum::<u64>()
        };
        let repositories = Repository::in_each_cache(&self.settings, reference).into_iter();
        let repository =
            repositories.min_by_key(|each| Reverse(present_bytes(each))).expect("there is a cache");
        Downloader::new(self, repository, reference, listing)
    }

    /// Falls back to a cached model, or to cached safetensors that have not been imported yet. `why` says why the hub
    /// could not be reached.
    fn fall_back_to_cache(
        &self,
        reference: &Reference,
        why: &str,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<PathBuf> {
        if let Some(path) = self.cached(reference)? {
            tracing::warn!("using the cached {reference}, which may be out of date: {why}");
            return Ok(path);
        }
        for repository in Repository::in_each_cache(&self.settings, reference) {
            let Some(listing) = repository.newest_listing()?.filter(import::has_safetensors) else {
                continue;
            };
            tracing::warn!("importing the cached {reference}, which may be out of date: {why}");
            match import::obtain(&Downloader::new(self, repository, reference, &listing), progress) {
                Ok(path) => return Ok(path),
                // The cache may hold only some of the files, and then the real cause is that the hub is unreachable.
                Err(error) => tracing::warn!("the cached files will not do: {error}"),
            }
        }
        fail!(Hub, "{reference} is not in the cache, and {why}")
    }
}
