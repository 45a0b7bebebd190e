//! The cache folder, for profiles, measurements and compiled kernels. preheat can make all of those again.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::write_atomically;
use crate::error::{IoContext, Result};
use crate::os;

/// `$PREHEAT_CACHE`, or a folder among the user's caches. It is `None` for a user with no home.
pub fn cache_folder() -> Option<PathBuf> {
    os::path_variable("PREHEAT_CACHE").or_else(|| Some(os::user_cache_folder()?.join("preheat")))
}

/// Writes a file atomically, making its folder if need be.
pub fn save(path: &Path, fill: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
    let action = || format!("write {}", path.display());
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).doing(action)?;
    }
    write_atomically(path, |out| fill(out).doing(action))
}
