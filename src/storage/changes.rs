//! Notices that a model's file was changed in place, after which nothing that is read from it can be trusted.
//!
//! Renaming or deleting a file, moving another over it, and changing its permissions are no such changes, because the
//! open file keeps its bytes.

use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use crate::error::{Error, IoContext, Result};
use crate::gguf::Shard;
use crate::os::WriteWatch;

/// A file's size and time of modification. They also show what another machine has written to a shared folder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    bytes: u64,
    modified: SystemTime,
}

impl Stamp {
    pub fn of(shard: &Shard) -> Result<Self> {
        let read = || -> io::Result<Self> {
            let metadata = shard.file.metadata()?;
            Ok(Self { bytes: metadata.len(), modified: metadata.modified()? })
        };
        read().doing(|| format!("read {}", shard.path.display()))
    }
}

pub struct ChangeDetector {
    /// Each shard's stamp when it was opened.
    stamps: Vec<Stamp>,
    watch: Option<WriteWatch>,
    /// The first shard that was seen to change. The watch reports a write only once, so that is remembered here.
    changed: Mutex<Option<usize>>,
}

impl ChangeDetector {
    pub fn new(shards: &[Shard]) -> Result<Self> {
        let watch = WriteWatch::new(shards.iter().map(|shard| &shard.file));
        let mut stamps = Vec::new();
        for shard in shards {
            stamps.push(Stamp { bytes: shard.bytes, ..Stamp::of(shard)? });
        }
        Ok(Self { stamps, watch, changed: Mutex::default() })
    }

    /// Fails if one of the shards has changed at any time since [`new`](Self::new). It allocates only to fail.
    pub fn check(&self, shards: &[Shard]) -> Result<()> {
        let mut changed = self.changed.lock().unwrap_or_else(PoisonError::into_inner);
        if changed.is_none() {
            *changed = self.find_change(shards)?;
        }
        let Some(shard) = changed.map(|index| &shards[index]) else { return Ok(()) };
        if Stamp::of(shard)?.bytes < shard.bytes {
            return Err(shard.shrank());
        }
        Err(Error::Model(format!(
            "{} changed while in use; start again once it is whole, and replace a model by moving the new file over it",
            shard.path.display()
        )))
    }

    fn find_change(&self, shards: &[Shard]) -> Result<Option<usize>> {
        for (index, shard) in shards.iter().enumerate() {
            if Stamp::of(shard)? != self.stamps[index] {
                return Ok(Some(index));
            }
        }
        Ok(self.watch.as_ref().and_then(WriteWatch::next_written))
    }
}
