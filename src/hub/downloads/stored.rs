//! All that models take on disk, as `list` shows it: unfinished and outdated ones too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::gguf::{self, split_shard_name};
use crate::hub::cache::Repository;
use crate::hub::flat_cache::FlatCache;
use crate::hub::listing::{Checksum, is_hash};
use crate::hub::{Hub, Reference, choose, disk, import, partial};
use crate::os::FileId;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// GGUF files in the hub's cache.
    Download,
    /// A GGUF file that was made from safetensors.
    Import,
    /// The weights that an import was made from.
    Safetensors,
    /// What interrupted downloads and imports left. They are known only by their checksums, so a repository has one.
    Partial,
    /// GGUF files in the folder of older versions of llama.cpp, where nothing is changed.
    LlamaCpp,
}

/// Files that are listed and removed together.
pub struct Stored {
    /// The name that is shown. For a model, `-hf` takes it too.
    pub reference: Reference,
    pub kind: Kind,
    /// Its files, in all commits. The first is the one to run.
    pub files: Vec<PathBuf>,
    /// Why it cannot run, if it is of a kind that could.
    pub fault: Option<String>,
    /// The repository's folder in the hub's cache.
    pub(super) folder: PathBuf,
    /// The locks that a process holds while it writes these files.
    pub(super) locks: Vec<PathBuf>,
}

impl Stored {
    fn new(reference: Reference, kind: Kind, repository: &Repository, files: Vec<PathBuf>) -> Self {
        Self { reference, kind, files, fault: None, folder: folder_of(repository), locks: Vec::new() }
    }

    pub fn kind_name(&self) -> &'static str {
        match self.kind {
            Kind::Download => "download",
            Kind::Import => "import",
            Kind::Safetensors => "safetensors",
            Kind::Partial => "partial",
            Kind::LlamaCpp => "llama.cpp",
        }
    }

    pub fn is_complete(&self) -> bool {
        self.kind != Kind::Partial && self.fault.is_none()
    }

    /// A file that several commits share counts once.
    pub fn bytes(&self) -> u64 {
        let mut seen = Vec::new();
        let mut bytes = 0;
        for path in &self.files {
            if let Some(id) = FileId::at(path).ok().filter(|id| !seen.contains(id)) {
                seen.push(id);
                bytes += written_bytes(path);
            }
        }
        bytes
    }
}

impl Hub {
    /// Everything in the caches that is a GGUF, or belongs to an import. Whatever cannot be read is passed over.
    pub(crate) fn stored(&self) -> Vec<Stored> {
        let mut all = Vec::<Stored>::new();
        for stored in self.cached_repositories().iter().flat_map(|reference| self.stored_of(reference)) {
            // One folder is reached twice if another cache spells its name in other letters.
            if !all.iter().any(|earlier| earlier.files == stored.files) {
                all.push(stored);
            }
        }
        all
    }

    fn stored_of(&self, reference: &Reference) -> Vec<Stored> {
        let repositories = Repository::in_each_cache(&self.settings, reference);
        let mut all = Vec::new();
        for repository in &repositories {
            for (revision, commits) in revisions(repository) {
                let reference = Reference { revision, ..reference.clone() };
                let files = Vec::from_iter(commits.iter().flat_map(|commit| {
                    let paths = repository.paths(commit).unwrap_or_default().into_iter();
                    paths.map(move |path| (repository.snapshot(commit).join(&path), path))
                }));
                all.extend(models(&reference, Kind::Download, repository, &files));
                all.extend(safetensors(&reference, repository, &files));
            }
        }
        if let Some(flat) = FlatCache::new(&self.settings, reference) {
            let paths = flat.known_paths(reference).into_iter();
            let files = Vec::from_iter(paths.map(|path| (flat.locate(&path), path)));
            all.extend(models(reference, Kind::LlamaCpp, &repositories[0], &files));
        }
        shorten_names(&mut all);
        all.extend(imports(reference, &repositories[0]));
        all.extend(partials(reference, &repositories));
        all
    }
}

pub(super) fn folder_of(repository: &Repository) -> PathBuf {
    repository.blobs().parent().expect("the blobs are in the repository's folder").into()
}

/// All files and links under a folder, in the order of their paths. No link is followed.
pub(super) fn files_below(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for name in BTreeSet::from_iter(disk::names_in(folder).unwrap_or_default()) {
        let path = folder.join(name);
        if path.is_dir() && !path.is_symlink() {
            files.extend(files_below(&path));
        } else {
            files.push(path);
        }
    }
    files
}

/// The commits that `main` stands for, and then those of each other branch or tag.
fn revisions(repository: &Repository) -> Vec<(Option<String>, Vec<String>)> {
    let mut revisions = vec![(None, repository.commits().unwrap_or_default())];
    let refs = folder_of(repository).join("refs");
    for path in files_below(&refs) {
        let commit = fs::read_to_string(&path).unwrap_or_default().trim().to_owned();
        let is_listed = revisions.iter().any(|(_, commits)| commits.contains(&commit));
        if is_hash(&commit) && !is_listed {
            let name = path.strip_prefix(&refs).unwrap_or(&path).to_string_lossy().replace('\\', "/");
            revisions.push((Some(name), vec![commit]));
        }
    }
    revisions
}

/// Groups GGUF files into models, each named by its first file. `files` has each one's place on disk, and its path in
/// the repository.
fn models(
    reference: &Reference,
    kind: Kind,
    repository: &Repository,
    files: &[(PathBuf, String)],
) -> Vec<Stored> {
    let mut groups = BTreeMap::<(&str, usize), Vec<&(PathBuf, String)>>::new();
    for file in files.iter().filter(|(_, path)| path.ends_with(".gguf")) {
        let (stem, count) = split_shard_name(&file.1).map_or((&*file.1, 1), |(stem, _, count)| (stem, count));
        groups.entry((stem, count)).or_default().push(file);
    }
    let model = |((_, count), mut group): ((&str, usize), Vec<&(PathBuf, String)>)| {
        // The sort is stable, so that the file of the commit in use stays first.
        group.sort_by_key(|(_, path)| path.clone());
        let in_same_folder =
            |place: &Path| group.iter().filter(|(other, _)| other.parent() == place.parent()).count();
        let present = group.iter().map(|(place, _)| in_same_folder(place)).max().unwrap_or(0);
        let places = group.iter().map(|(place, _)| place.clone()).collect();
        let fault = (present < count).then(|| format!("{present} of {count} files"));
        Stored { fault, ..Stored::new(reference.clone().with_file(&group[0].1), kind, repository, places) }
    };
    groups.into_iter().map(model).collect()
}

/// Names a model by its quant in place of its file, unless another of the repository has that quant too.
fn shorten_names(all: &mut [Stored]) {
    let quant = |stored: &Stored| {
        let path = stored.reference.quant.as_deref().filter(|_| stored.reference.names_a_whole_model())?;
        // Like an MTP head, a projector or a draft is chosen by no quant.
        let whole = Reference { quant: None, ..stored.reference.clone() };
        choose::candidates([path].into_iter(), &whole).first().and(choose::quant_in(path))
    };
    let names = Vec::from_iter(all.iter().map(|stored| (stored.reference.clone(), quant(stored))));
    for (stored, (long, quant)) in all.iter_mut().zip(&names) {
        let is_rival = |(other, its_quant): &(Reference, _)| {
            its_quant == quant && other.revision == long.revision && other.quant != long.quant
        };
        if quant.is_some() && !names.iter().any(is_rival) {
            stored.reference.quant = quant.clone();
        }
    }
}

/// Safetensors that preheat has never imported are another program's.
fn safetensors(
    reference: &Reference,
    repository: &Repository,
    files: &[(PathBuf, String)],
) -> Option<Stored> {
    let weights = files.iter().filter(|(_, path)| path.ends_with(".safetensors"));
    let places = Vec::from_iter(weights.map(|(place, _)| place.clone()));
    (!places.is_empty() && repository.import_folder.is_dir()).then(|| {
        Stored::new(reference.clone().with_file("safetensors"), Kind::Safetensors, repository, places)
    })
}

/// The folder of each version of the import that has been used.
fn import_versions(repository: &Repository) -> impl Iterator<Item = PathBuf> {
    let names = disk::names_in(&repository.import_folder).unwrap_or_default();
    names.into_iter().map(|name| repository.import_folder.join(name)).filter(|path| path.is_dir())
}

/// The imports of each type, with those of earlier commits and of earlier versions of preheat.
fn imports(reference: &Reference, repository: &Repository) -> Vec<Stored> {
    let mut by_type = BTreeMap::<String, Vec<PathBuf>>::new();
    for path in files_below(&repository.import_folder) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if let Some((_, quant)) = name.strip_suffix(".gguf").and_then(|stem| stem.rsplit_once('-')) {
            by_type.entry(quant.into()).or_default().push(path.clone());
        }
    }
    let import = |(quant, mut files): (String, Vec<PathBuf>)| {
        let reference = reference.clone().with_file(&quant);
        let current = import::cached(repository, &reference).ok().flatten();
        files.sort_by_key(|path| Some(path) != current.as_ref());
        let fault = current.is_none().then(|| "outdated".into());
        Stored { fault, ..Stored::new(reference, Kind::Import, repository, files) }
    };
    by_type.into_iter().map(import).collect()
}

fn partials(reference: &Reference, repositories: &[Repository]) -> Option<Stored> {
    let name = reference.clone().with_file("partial");
    let mut stored = Stored::new(name, Kind::Partial, &repositories[0], Vec::new());
    for repository in repositories {
        let names = disk::names_in(&repository.blobs()).unwrap_or_default();
        for name in BTreeSet::from_iter(names.iter().filter_map(|name| Some(name.split_once('.')?.0))) {
            let Some(checksum) = Checksum::parse(name) else { continue };
            // llama.cpp takes no lock for its own download, so that one is left to it.
            let [in_order, sparse, _] = partial::paths(&repository.blob(&checksum));
            // Hugging Face's client writes files of the first name too.
            let is_ours = gguf::has_magic(&in_order) || repository.import_folder.is_dir();
            let journal = sparse.with_extension("json");
            let files = [sparse, journal].into_iter().chain(is_ours.then_some(in_order));
            let files = Vec::from_iter(files.filter(|path| path.is_file()));
            stored.locks.extend((!files.is_empty()).then(|| repository.blob_lock(&checksum)));
            stored.files.extend(files);
        }
    }
    for version in import_versions(&repositories[0]).filter(|version| version.join("incomplete").is_file()) {
        stored.files.push(version.join("incomplete"));
        stored.locks.push(version.join("lock"));
    }
    (!stored.files.is_empty()).then_some(stored)
}

/// A file's size, without the holes of a download in several ranges.
fn written_bytes(path: &Path) -> u64 {
    let bytes = disk::file_bytes(path).unwrap_or(0);
    if !path.to_string_lossy().ends_with(".sparse.incomplete") {
        return bytes;
    }
    let journal = fs::read(path.with_extension("json")).unwrap_or_default();
    let holes: Vec<Range<u64>> = serde_json::from_slice(&journal).unwrap_or_default();
    holes.iter().fold(bytes, |left, hole| left.saturating_sub(hole.end.min(bytes).saturating_sub(hole.start)))
}
