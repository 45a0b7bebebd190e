//! Turns `USER/REPO[:QUANT]` into a GGUF file on disk: found in the Hugging Face cache, downloaded into it,
//! or imported from safetensors. `docs/hub.md` describes the stored layout.

mod cache;
mod choose;
mod client;
mod disk;
mod download;
mod import;
mod listing;
mod reference;
mod settings;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

pub use reference::Reference;
pub use settings::Settings;

use crate::error::{Result, fail};
use cache::Repository;
use client::{Client, Failure};
use download::Downloader;
use listing::Listing;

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
    /// The hub that the `HF_*` variables describe.
    pub fn from_environment() -> Result<Self> {
        Self::new(Settings::from_environment()?)
    }

    /// The hub with these settings. Neither the network nor the disk is touched.
    pub fn new(settings: Settings) -> Result<Self> {
        Ok(Self { client: Client::new(&settings)?, settings })
    }

    /// The model's first file, if all of it is cached. Changes nothing, and uses no network.
    pub fn cached(&self, reference: &Reference) -> Result<Option<PathBuf>> {
        let repository = Repository::new(&self.settings, reference);
        let mut found = Vec::new();
        for commit in repository.commits()? {
            let paths = repository.paths(&commit)?;
            let candidates = choose::candidates(paths.iter().map(String::as_str), reference);
            if let Some(model) = choose::best(&candidates, reference).first() {
                found.push((model.rank(reference), repository.snapshot(&commit).join(&model.paths[0])));
            }
        }
        match found.into_iter().min_by_key(|&(rank, _)| rank) {
            Some((_, path)) => Ok(Some(path)),
            None => import::cached(&repository, reference),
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
        let repository = Repository::new(&self.settings, reference);
        let listing = match Listing::fetch(&self.client, reference) {
            Ok(listing) => listing,
            Err(Failure::Permanent(error)) => return Err(error),
            Err(Failure::Transient { why, .. }) => return self.fall_back_to_cache(reference, &why, progress),
        };
        let downloader = Downloader::new(&self.client, &repository, reference, &listing);
        let candidates = choose::candidates(listing.paths(), reference);
        let path = if candidates.is_empty() && import::has_safetensors(&listing) {
            import::obtain(&downloader, progress)?
        } else {
            let files = listing.require_all(&choose::select(&candidates, reference)?.paths)?;
            disk::require_space(&[downloader.space_needed(&files)])?;
            downloader.fetch_all(&files, progress)?.swap_remove(0)
        };
        // `refs/main` is written last, so that an interrupted update leaves the previous commit in use.
        repository.set_main(&listing.commit)?;
        Ok(path)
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
        let repository = Repository::new(&self.settings, reference);
        if let Some(listing) = repository.newest_listing()?.filter(import::has_safetensors) {
            tracing::warn!("importing the cached {reference}, which may be out of date: {why}");
            match import::obtain(&Downloader::new(&self.client, &repository, reference, &listing), progress) {
                Ok(path) => return Ok(path),
                // The cache may hold only some of the files, and then the real cause is that the hub is unreachable.
                Err(error) => tracing::warn!("the cached files will not do: {error}"),
            }
        }
        fail!(Hub, "{reference} is not in the cache, and {why}")
    }
}
