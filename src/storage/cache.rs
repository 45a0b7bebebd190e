//! The folder for what preheat learns or builds, and can do without.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::write_atomically;
use crate::error::{IoContext, Result};

/// The path in an environment variable, unless that is empty.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// `None` for a user with no home.
pub fn cache_folder() -> Option<PathBuf> {
    let user_cache =
        || path_variable("XDG_CACHE_HOME").or_else(|| Some(path_variable("HOME")?.join(".cache")));
    path_variable("PREHEAT_CACHE").or_else(|| Some(user_cache()?.join("preheat")))
}

/// Writes a file atomically, making its folder if need be.
pub fn save(path: &Path, fill: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
    let action = || format!("write {}", path.display());
    path.parent().map_or(Ok(()), std::fs::create_dir_all).doing(action)?;
    write_atomically(path, |out| fill(out).doing(action))
}
