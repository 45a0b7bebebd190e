//! What the back ends share whose kernels are the C++ in `kernels/gpu/cpp`. Their drivers have nearly the same
//! functions under different names, and so have their run-time compilers.

pub mod cache;
pub mod calls;
pub mod card;
pub mod compiler;
pub mod source;

use std::path::{Path, PathBuf};

/// The entries of `folder` whose names begin with `start`, in the order of their names.
pub fn entries_starting_with(folder: &Path, start: &str) -> Vec<PathBuf> {
    let Ok(entries) = folder.read_dir() else { return Vec::new() };
    let matching = entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(start));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
