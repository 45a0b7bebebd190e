//! What the cache needs of a file system: free space, locks, and files that appear whole or not at all.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::error::{IoContext, Result, fail};
use crate::os;
use crate::size::Size;
use crate::storage;

/// Checks that these bytes fit in these folders, which need not exist and may share a file system.
pub fn require_space(needs: &[(PathBuf, u64)]) -> Result<()> {
    let mut needed_by_volume = HashMap::<_, u64>::new();
    for (folder, bytes) in needs.iter().filter(|(_, bytes)| *bytes > 0) {
        let action = || format!("find the free space in {}", folder.display());
        let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
        let needed = needed_by_volume.entry(os::volume_id(existing).doing(action)?).or_default();
        *needed = needed.saturating_add(*bytes);
        let available = os::free_disk_bytes(existing).doing(action)?;
        if *needed > available {
            let needed = Size(*needed);
            let available = Size(available);
            let folder = existing.display();
            fail!(
                Hub,
                "the model needs {needed} more disk space, but {folder} has {available} free; \
                 make room, or point HF_HOME (and HF_HUB_CACHE or LLAMA_CACHE, if set) to a larger disk"
            );
        }
    }
    Ok(())
}

/// The size of the file that `path` leads to, if there is one.
pub fn file_bytes(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len())
}

/// Turns the error for a file or folder that does not exist into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Removes a file, if there is one.
pub fn remove(path: &Path) -> Result<()> {
    if_present(fs::remove_file(path)).map(drop).doing(|| format!("remove {}", path.display()))
}

/// The names in a folder, which need not exist.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let list = || -> io::Result<Vec<_>> {
        let mut names = Vec::new();
        let Some(entries) = if_present(fs::read_dir(folder))? else { return Ok(names) };
        for entry in entries {
            // A name that is not UTF-8 cannot have come from the hub.
            if let Ok(name) = entry?.file_name().into_string() {
                names.push(name);
            }
        }
        Ok(names)
    };
    list().doing(|| format!("list {}", folder.display()))
}

/// Creates the folder that `path` is to be in, and returns it.
pub fn create_parent(path: &Path) -> Result<&Path> {
    let folder = path.parent().unwrap_or(Path::new("."));
    fs::create_dir_all(folder)
        .doing(|| format!("create {} (HF_HOME or LLAMA_CACHE moves the cache)", folder.display()))?;
    Ok(folder)
}

/// Opens a file to read and write, creating it and its folder if need be.
pub fn open_or_create(path: &Path) -> Result<File> {
    create_parent(path)?;
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    file.doing(|| format!("open {}", path.display()))
}

/// Holds an exclusive lock on `path` until the result is dropped or the process dies. `subject` names what it
/// guards, for warnings.
pub fn lock(path: &Path, subject: &str) -> Result<File> {
    let file = open_or_create(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            tracing::warn!("waiting for another process that is working on {subject}");
            file.lock().doing(|| format!("lock {}", path.display()))?;
        }
        // Cluster file systems are often mounted without locks.
        Err(TryLockError::Error(error)) => {
            tracing::warn!("cannot lock {} ({error}); fetch {subject} from one process only", path.display());
        }
    }
    Ok(file)
}

/// What was being done when a large write fails, with the usual remedy.
pub fn writing(path: &Path) -> String {
    format!("write {} (if the disk is full, make room and repeat the command)", path.display())
}

/// Gives a finished file its real name. It is synced first, so that a power cut cannot leave that name on an empty file.
pub fn publish(file: &File, temporary: &Path, path: &Path) -> Result<()> {
    file.sync_all().and_then(|()| fs::rename(temporary, path)).doing(|| writing(path))
}

/// The text of a small file, if it exists.
pub fn read_text(path: &Path) -> Result<Option<String>> {
    if_present(fs::read_to_string(path)).doing(|| format!("read {}", path.display()))
}

/// Replaces a small file atomically. If it has this text already, nothing is written: the cache may be read-only.
pub fn write_text(path: &Path, text: &str) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    create_parent(path)?;
    storage::save(path, |out| out.write_all(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn needs_on_one_file_system_add_up() {
        let folder = tempfile::tempdir().unwrap();
        let most = os::free_disk_bytes(folder.path()).unwrap() / 3 * 2;
        let need = |name| (folder.path().join(name), most);
        require_space(&[need("not/yet")]).unwrap();
        assert!(require_space(&[need("a"), need("b")]).unwrap_err().to_string().contains("make room"));
    }
}
