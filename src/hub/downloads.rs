//! Lists the models that have been downloaded or imported.

#[cfg(feature = "cli")]
mod removal;
#[cfg(feature = "cli")]
mod stored;

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::cache::Repository;
use super::flat_cache::FlatCache;
use super::{Hub, Reference, choose, disk};

impl Hub {
    /// Each model that is cached whole, with a reference that finds it, and its first file. It uses no network. The
    /// caches are shared with other programs, so whatever cannot be read in them is passed over.
    pub fn downloads(&self) -> Vec<(Reference, PathBuf)> {
        let mut found = Vec::<(Reference, PathBuf)>::new();
        for repository in self.cached_repositories() {
            let mut references = Vec::from_iter(
                self.labels(&repository).iter().map(|label| repository.clone().with_file(label)),
            );
            // This finds an import, and whatever has no label.
            references.push(repository);
            for reference in references {
                if let Ok(Some(path)) = self.cached(&reference)
                    && !found.iter().any(|(_, earlier)| *earlier == path)
                {
                    found.push((reference, path));
                }
            }
        }
        found
    }

    fn cached_repositories(&self) -> Vec<Reference> {
        let settings = &self.settings;
        let folders = [&settings.cache_folder, &settings.import_folder].into_iter();
        let folders = folders.chain(&settings.second_cache_folder).chain(&settings.flat_cache_folder);
        let repository = |name: String| match name.strip_prefix("manifest=") {
            Some(rest) => Some(Vec::from_iter(rest.splitn(3, '=').take(2)).join("/")),
            None => Some(name.strip_prefix("models--")?.replacen("--", "/", 1)),
        };
        let names = folders.flat_map(|folder| disk::names_in(folder).unwrap_or_default());
        BTreeSet::from_iter(names.filter_map(repository))
            .iter()
            .filter_map(|name| name.parse().ok())
            .collect()
    }

    /// What can follow the colon for each of a repository's cached models.
    fn labels(&self, reference: &Reference) -> BTreeSet<String> {
        let mut paths = BTreeSet::new();
        for repository in Repository::in_each_cache(&self.settings, reference) {
            for commit in repository.commits().unwrap_or_default() {
                paths.extend(repository.paths(&commit).unwrap_or_default());
            }
        }
        paths.extend(
            FlatCache::new(&self.settings, reference).iter().flat_map(|flat| flat.known_paths(reference)),
        );
        let candidates = choose::candidates(paths.iter().map(String::as_str), reference);
        candidates.iter().map(|candidate| candidate.label().into()).collect()
    }
}
