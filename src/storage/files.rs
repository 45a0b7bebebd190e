//! A model's open files, and what the page cache holds of them.

use std::fs::File;
use std::io;
use std::path::Path;

use preheat_quant::TensorType;

use super::changes::{ChangeDetector, Stamp};
use crate::error::Result;
use crate::gguf::{Extent, Gguf, Shard};
use crate::os::{self, FileId, PositionalIo};

/// This many descriptors are left for connections, the GPU driver and other files. The shards for which that leaves no
/// second descriptor are read through the page cache.
const SPARE_FILES: u64 = 128;

pub struct Files {
    pub gguf: Gguf,
    /// Each shard opened again for direct reads, which bypass the page cache, if its file system has them.
    direct: Vec<Option<File>>,
    /// For each shard, whether the system tells this user which of its pages are cached.
    can_see_cache: Vec<bool>,
    changes: ChangeDetector,
}

impl Files {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with_head(path, None)
    }

    /// Opens a model, with the MTP block of the file `head` in place of any of its own.
    pub fn open_with_head(path: &Path, head: Option<&Path>) -> Result<Self> {
        // Every read is of exactly what is needed, so read-ahead would only fill the page cache.
        let open = |path| Gguf::open_with(path, os::disable_read_ahead);
        let mut gguf = open(path)?;
        if let Some(head) = head {
            gguf.take_mtp_block(open(head)?)?;
        }
        Self::new(gguf)
    }

    pub(crate) fn new(gguf: Gguf) -> Result<Self> {
        let changes = ChangeDetector::new(gguf.shards())?;
        let shards = gguf.shards().iter();
        let can_see_cache =
            shards.clone().map(|shard| os::can_see_page_cache(&shard.file, shard.bytes)).collect();
        let room = os::spare_files().map_or(u64::MAX, |spare| spare.saturating_sub(SPARE_FILES).max(1));
        let mut direct: Vec<_> = shards.take(room as usize).map(open_direct).collect();
        direct.resize_with(gguf.shards().len(), || None);
        Ok(Self { gguf, direct, can_see_cache, changes })
    }

    pub fn total_bytes(&self) -> u64 {
        self.gguf.shards().iter().map(|shard| shard.bytes).sum()
    }

    pub(super) fn has_direct(&self, shard: usize) -> bool {
        self.direct[shard].is_some()
    }

    /// A shard's file: the one for direct reads if `direct` is set and there is one, and otherwise the ordinary one.
    pub(super) fn handle(&self, shard: usize, direct: bool) -> &File {
        match &self.direct[shard] {
            Some(file) if direct => file,
            _ => self.buffered(shard),
        }
    }

    /// Every file that [`handle`](Self::handle) may give.
    pub(super) fn handles(&self) -> impl Iterator<Item = &File> {
        self.gguf.shards().iter().map(|shard| &shard.file).chain(self.direct.iter().flatten())
    }

    fn buffered(&self, shard: usize) -> &File {
        &self.gguf.shards()[shard].file
    }

    /// Makes one blocking read from the start of `extent`, and returns how many bytes it put in `buffer`.
    pub(super) fn read_once(&self, extent: Extent, direct: bool, buffer: &mut [u8]) -> io::Result<usize> {
        self.handle(extent.shard, direct).read_at(buffer, extent.offset)
    }

    /// Reads and dequantizes a small tensor of `length` values.
    pub fn read_floats(&self, kind: TensorType, length: usize, extent: Extent) -> Result<Vec<f32>> {
        let mut bytes = vec![0; kind.bytes_for(length)];
        self.gguf.read(extent, &mut bytes)?;
        let mut floats = vec![0.0; length];
        kind.dequantize(&bytes, &mut floats);
        Ok(floats)
    }

    /// Whether all of `extent` is in the page cache, or `None` if the system will not say. It loads nothing.
    pub fn is_cached(&self, extent: Extent) -> Option<bool> {
        if !self.can_see_cache[extent.shard] {
            return None;
        }
        os::is_in_page_cache(self.buffered(extent.shard), extent.offset, extent.bytes)
    }

    /// Starts reading exactly the pages that hold `extent` into the page cache.
    pub fn read_ahead(&self, extent: Extent) {
        os::start_read_ahead(self.buffered(extent.shard), extent.offset, extent.bytes);
    }

    /// Drops from the page cache the pages that lie wholly within `extent` and that no process has mapped.
    pub fn release(&self, extent: Extent) {
        os::drop_from_page_cache(self.buffered(extent.shard), extent.offset, extent.bytes);
    }

    pub fn release_all(&self) {
        for shard in self.gguf.shards() {
            os::drop_from_page_cache(&shard.file, 0, shard.bytes);
        }
    }

    /// Tells other processes that this one moves the model into an arena of its own. A process that holds the model
    /// in the page cache can then let go of it. The announcement ends when the files are closed.
    pub fn announce_arena(&self) {
        os::mark_in_use(self.buffered(0));
    }

    /// Whether another user of the same files has called [`announce_arena`](Self::announce_arena).
    pub fn is_in_another_arena(&self) -> bool {
        os::is_marked_by_another(self.buffered(0))
    }

    /// Whether `path` is one of the model's files, under any name.
    pub fn includes(&self, path: &Path) -> bool {
        let Ok(id) = FileId::at(path) else { return false };
        self.gguf.shards().iter().any(|shard| FileId::of(&shard.file).ok() == Some(id))
    }

    /// Fails if a file has been changed in place since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        self.changes.check(self.gguf.shards())
    }

    /// A value that stays the same for as long as nothing writes to the files.
    pub fn stamps(&self) -> Result<Vec<Stamp>> {
        self.gguf.shards().iter().map(Stamp::of).collect()
    }
}

/// Opens a shard for direct reads, unless that is refused or its path has come to lead to another file.
fn open_direct(shard: &Shard) -> Option<File> {
    let file = os::open_for_direct_reads(&shard.path).ok()?;
    (FileId::of(&file).ok()? == FileId::of(&shard.file).ok()?).then_some(file)
}
