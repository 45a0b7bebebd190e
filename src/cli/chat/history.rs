//! The file of what was typed in earlier chats: a JSON list of strings, with the oldest first.

use std::io::{self, Write};
use std::path::PathBuf;

use tempfile::NamedTempFile;

use crate::error::{IoContext, Result};
use crate::os;
use crate::size::KIB;
use crate::storage;

pub const MAX_ENTRIES: usize = 500;
/// A longer entry is a pasted document, which would make each later save slow.
const MAX_ENTRY_BYTES: u64 = 16 * KIB;

pub struct HistoryFile {
    folder: PathBuf,
}

impl HistoryFile {
    /// It is `None` for a user with no folder for caches.
    pub fn locate() -> Option<Self> {
        Some(Self { folder: storage::cache_folder()?.join("chat") })
    }

    fn path(&self) -> PathBuf {
        self.folder.join("history.json")
    }

    /// A file that is missing or damaged counts as empty.
    pub fn read(&self) -> Vec<String> {
        serde_json::from_slice(&std::fs::read(self.path()).unwrap_or_default()).unwrap_or_default()
    }

    /// The file is read again first, so that what another chat has added meanwhile stays.
    pub fn append(&self, entry: &str) -> Result<()> {
        if entry.len() as u64 > MAX_ENTRY_BYTES {
            return Ok(());
        }
        let mut entries = self.read();
        entries.push(entry.into());
        let newest = &entries[entries.len().saturating_sub(MAX_ENTRIES)..];
        self.replace(newest).doing(|| format!("write {}", self.path().display()))
    }

    /// A temporary file is private from its creation on, which one from [`storage::save`] is not.
    fn replace(&self, entries: &[String]) -> io::Result<()> {
        os::create_private_folder(&self.folder)?;
        let mut file = NamedTempFile::new_in(&self.folder)?;
        file.write_all(&serde_json::to_vec_pretty(entries)?)?;
        file.as_file().sync_all()?;
        os::replace_file(file.into_temp_path(), &self.path())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_entries_of_all_chats_are_kept() {
        let cache = tempfile::tempdir().unwrap();
        let [one, other] = [(); 2].map(|()| HistoryFile { folder: cache.path().join("chat") });
        one.replace(&Vec::from_iter((0..MAX_ENTRIES).map(|number| number.to_string()))).unwrap();
        one.append("two\nlines").unwrap();
        other.append(&"x".repeat(MAX_ENTRY_BYTES as usize + 1)).unwrap();
        other.append("last").unwrap();
        let entries = one.read();
        assert_eq!(
            (&*entries[0], &entries[MAX_ENTRIES - 2..]),
            ("2", &["two\nlines", "last"].map(String::from)[..])
        );

        std::fs::write(one.path(), b"[\"cut").unwrap();
        one.append("anew").unwrap();
        assert_eq!(one.read(), ["anew"]);
    }
}
