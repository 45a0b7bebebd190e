//! Finds a model's MTP head among the files of a repository, as llama.cpp does: by the name `mtp-*.gguf`, and then by
//! the quant that is nearest to the model's.

use std::path::PathBuf;

use super::cache::Repository;
use super::choose::{file_name, quant_in};
use super::client::Failure;
use super::listing::Listing;
use super::{Hub, Progress, Reference, disk};
use crate::error::Result;
use crate::gguf::split_shard_name;

const PREFIX: &str = "mtp-";
/// The bits of the quant that is taken if none is asked for.
const USUAL_BITS: u32 = 4;

fn is_head(path: &str) -> bool {
    let name = file_name(path);
    name.to_ascii_lowercase().starts_with(PREFIX)
        && name.ends_with(".gguf")
        && split_shard_name(name).is_none()
}

/// The first number in a quant's name.
fn bits(quant: Option<&str>) -> u32 {
    let name = quant.unwrap_or_default().rsplit('-').next().unwrap_or_default();
    name.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok()).unwrap_or(USUAL_BITS)
}

/// `like` is the name of a file or of a quant.
fn choose<'a>(paths: impl Iterator<Item = &'a str>, like: &str) -> Option<&'a str> {
    let wanted = quant_in(like);
    paths.filter(|path| is_head(path)).min_by_key(|&path| {
        let quant = quant_in(path);
        let distance = bits(quant.as_deref()).abs_diff(bits(wanted.as_deref()));
        (path != like, file_name(path) != like, quant != wanted, distance, path)
    })
}

impl Reference {
    /// Whether it names one file, and that is not an MTP head.
    pub(crate) fn names_a_whole_model(&self) -> bool {
        self.quant.as_ref().is_some_and(|name| name.ends_with(".gguf") && !is_head(name))
    }
}

impl Hub {
    /// The repository's MTP head that suits the file `model`, or else the reference's quant, if one is cached.
    pub(crate) fn cached_head(&self, reference: &Reference, model: Option<&str>) -> Result<Option<PathBuf>> {
        let like = model.or(reference.quant.as_deref()).unwrap_or_default();
        for repository in Repository::in_each_cache(&self.settings, reference) {
            for commit in repository.commits()? {
                let paths = repository.paths(&commit)?;
                // A quant that the user has named is downloaded even if another is at hand.
                let suits =
                    |path: &&str| model.is_some() || like.is_empty() || quant_in(path) == quant_in(like);
                if let Some(path) = choose(paths.iter().map(String::as_str).filter(suits), like) {
                    return Ok(Some(repository.snapshot(&commit).join(path)));
                }
            }
        }
        Ok(None)
    }

    /// The same, downloading it if need be. It is `None` if the repository has none, or cannot be reached.
    pub(crate) fn obtain_head(
        &self,
        reference: &Reference,
        model: Option<&str>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached_head(reference, model)? {
            return Ok(Some(path));
        }
        let like = model.or(reference.quant.as_deref()).unwrap_or_default();
        let listing = match Listing::fetch(&self.client, reference) {
            Ok(listing) => listing,
            Err(Failure::Permanent(error)) => return Err(error),
            Err(Failure::Transient { why, .. }) => {
                tracing::warn!("cannot look for an MTP head in {reference} beyond the cache: {why}");
                return self.cached_head(reference, Some(like));
            }
        };
        let Some(path) = choose(listing.paths(), like) else { return Ok(None) };
        let files = listing.require_all(&[path])?;
        let downloader = self.downloader(reference, &listing, &files);
        disk::require_space(&[downloader.space_needed(&files)])?;
        let path = downloader.fetch(files[0], progress)?;
        downloader.repository.set_revision(&listing.commit)?;
        Ok(Some(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_head_with_the_nearest_quant_is_chosen() {
        let paths = [
            "m-mtp-Q4_K_M.gguf",
            "MTP/mtp-m-BF16.gguf",
            "mtp-m-Q4_0.gguf",
            "mtp-m-Q4_K_M.gguf",
            "mtp-m-Q8_0.gguf",
        ];
        for (like, expected) in [
            ("m-Q4_K_M-00001-of-00002.gguf", 3),
            ("m-UD-IQ2_XXS.gguf", 2),
            ("m-i1-Q8_K_XL.gguf", 4),
            ("f16", 1),
            ("mtp-m-Q8_0.gguf", 4),
            ("", 2),
        ] {
            assert_eq!(choose(paths.into_iter(), like), Some(paths[expected]), "{like}");
        }
        assert_eq!(choose(paths[..1].iter().copied(), ""), None);
    }
}
