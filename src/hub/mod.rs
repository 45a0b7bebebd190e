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

/// Whether a cached model will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// A complete cached model is used at once, with no network.
    Cached,
    /// The hub is asked. The cache serves, with a notice, only if the hub cannot be reached.
    Latest,
}

/// How far a long step has come. A change of `activity` begins a new step.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// Such as "downloading model.gguf".
    pub activity: &'a str,
    /// It starts above zero when a download resumes.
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
            let models = choose::models(paths.iter().map(String::as_str), reference);
            if let Some(model) = choose::best(&models, reference).first() {
                found.push((model.rank(reference), repository.snapshot(&commit).join(&model.paths[0])));
            }
        }
        match found.into_iter().min_by_key(|&(rank, _)| rank) {
            Some((_, path)) => Ok(Some(path)),
            None => import::cached(&repository, reference),
        }
    }

    /// The model's first file, ready to open: downloaded and imported if need be.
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
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Unavailable { why, .. }) => return self.without_hub(reference, &why, progress),
        };
        let downloader = Downloader::new(&self.client, &repository, reference, &listing);
        let models = choose::models(listing.paths(), reference);
        let path = if models.is_empty() && import::applies(&listing) {
            import::obtain(&downloader, progress)?
        } else {
            let files = listing.require_all(&choose::one(&models, reference)?.paths)?;
            disk::require_space(&[downloader.space_for(&files)])?;
            downloader.fetch_all(&files, progress)?.swap_remove(0)
        };
        // Last, so that an interrupted update leaves the previous commit in use.
        repository.set_main(&listing.commit)?;
        Ok(path)
    }

    /// Makes do with a cached model, or with cached safetensors that are yet to be imported.
    fn without_hub(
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
        if let Some(listing) = repository.newest_listing()?.filter(import::applies) {
            tracing::warn!("importing the cached {reference}, which may be out of date: {why}");
            match import::obtain(&Downloader::new(&self.client, &repository, reference, &listing), progress) {
                Ok(path) => return Ok(path),
                // The cache may hold only some of the files, and then the hub's absence is the real cause.
                Err(error) => tracing::warn!("the cached files will not do: {error}"),
            }
        }
        fail!(Hub, "{reference} is not in the cache, and {why}")
    }
}
