//! A model's open files, and the page cache's view of them.

use std::fs::{File, Metadata};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use memmap2::MmapOptions;

use super::pages;
use crate::error::{IoContext, Result};
use crate::gguf::{Extent, Gguf, Shard};
use crate::size::GIB;
use preheat_quant::TensorType;

/// The kernel cuts each request for read-ahead to the device's limit, which is at least this.
const READ_AHEAD_BYTES: u64 = 128 * 1024;

pub struct Files {
    pub gguf: Gguf,
    /// Each shard again, for reads that bypass the page cache, where its file system has them.
    direct: Vec<Option<File>>,
    /// Whether the kernel tells this user which pages of each shard are cached.
    candid: Vec<bool>,
}

impl Files {
    pub fn open(path: &Path) -> Result<Self> {
        // Every read is of exactly what is needed; read-ahead would only fill the page cache.
        let gguf = Gguf::open_with(path, |file| advise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_RANDOM))?;
        // No page lies this far beyond the end, so a kernel that reports one reports them all.
        let beyond = |shard: &Shard| is_cached(shard, shard.bytes.next_multiple_of(GIB) + GIB, 1);
        let candid = gguf.shards().iter().map(|shard| beyond(shard) == Some(false)).collect();
        Ok(Self { direct: gguf.shards().iter().map(open_direct).collect(), candid, gguf })
    }

    pub fn total_bytes(&self) -> u64 {
        self.gguf.shards().iter().map(|shard| shard.bytes).sum()
    }

    pub(super) fn has_direct(&self, shard: usize) -> bool {
        self.direct[shard].is_some()
    }

    pub(super) fn descriptor(&self, shard: usize, direct: bool) -> RawFd {
        self.direct[shard].as_ref().filter(|_| direct).unwrap_or(&self.gguf.shards()[shard].file).as_raw_fd()
    }

    /// Reads and decodes a small tensor of `length` values.
    pub fn read_floats(&self, kind: TensorType, length: usize, extent: Extent) -> Result<Vec<f32>> {
        let (mut bytes, mut floats) = (vec![0; kind.bytes_for(length)], vec![0.0; length]);
        self.gguf.read(extent, &mut bytes)?;
        kind.dequantize(&bytes, &mut floats);
        Ok(floats)
    }

    /// Whether all of `extent` is in the page cache, or `None` where the kernel will not say. Loads nothing.
    pub fn is_cached(&self, extent: Extent) -> Option<bool> {
        let shard = &self.gguf.shards()[extent.shard];
        self.candid[extent.shard].then(|| is_cached(shard, extent.offset, extent.bytes))?
    }

    /// Starts reading exactly these pages into the page cache.
    pub fn read_ahead(&self, extent: Extent) {
        for skip in (0..extent.bytes).step_by(READ_AHEAD_BYTES as usize) {
            self.advise(
                extent.part(skip, READ_AHEAD_BYTES.min(extent.bytes - skip)),
                libc::POSIX_FADV_WILLNEED,
            );
        }
    }

    /// Drops from the page cache the pages that lie wholly within `extent` and that nobody has mapped.
    pub fn release(&self, extent: Extent) {
        // A length of 0 would mean the rest of the file.
        if extent.bytes > 0 {
            self.advise(extent, libc::POSIX_FADV_DONTNEED);
        }
    }

    pub fn release_all(&self) {
        for (shard, facts) in self.gguf.shards().iter().enumerate() {
            self.release(Extent { shard, offset: 0, bytes: facts.bytes });
        }
    }

    fn advise(&self, Extent { shard, offset, bytes }: Extent, advice: i32) {
        advise(self.descriptor(shard, false), offset, bytes, advice);
    }

    /// Tells `warmup --hold` in other processes that this one moves the model into its own memory. The sign is
    /// a read lock on the first file, which any reader may take and which ends with the process.
    pub fn announce_arena(&self) {
        self.lock_call(libc::F_OFD_SETLK, libc::F_RDLCK);
    }

    pub fn is_in_another_arena(&self) -> bool {
        self.lock_call(libc::F_OFD_GETLK, libc::F_WRLCK) == Some(libc::F_RDLCK)
    }

    fn lock_call(&self, command: i32, kind: i32) -> Option<i32> {
        // SAFETY: zeros are a valid `flock`, which the call reads and fills.
        unsafe {
            // One byte far beyond the data, where no other program's lock is likely to be.
            let mut lock =
                libc::flock { l_type: kind as i16, l_start: 1 << 62, l_len: 1, ..std::mem::zeroed() };
            (libc::fcntl(self.descriptor(0, false), command, &mut lock) == 0).then_some(lock.l_type.into())
        }
    }

    /// Whether `path` is one of the model's files, under any name.
    pub fn includes(&self, path: &Path) -> bool {
        let Ok(other) = path.metadata() else { return false };
        self.gguf.shards().iter().any(|shard| is_same_file(&shard.file, &other))
    }

    /// Fails if a file has shrunk. Its last page then reads as zeros without any fault.
    pub fn check_sizes(&self) -> Result<()> {
        self.gguf.shards().iter().try_for_each(|shard| {
            let facts = shard.file.metadata().doing(|| format!("read {}", shard.path.display()))?;
            if facts.len() < shard.bytes { Err(shard.shrank()) } else { Ok(()) }
        })
    }
}

fn open_direct(shard: &Shard) -> Option<File> {
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(&shard.path).ok()?;
    is_same_file(&shard.file, &file.metadata().ok()?).then_some(file)
}

fn is_same_file(file: &File, other: &Metadata) -> bool {
    file.metadata().is_ok_and(|facts| (facts.dev(), facts.ino()) == (other.dev(), other.ino()))
}

fn advise(file: RawFd, offset: u64, bytes: u64, advice: i32) {
    // SAFETY: advice changes no contents. A refusal costs only speed, so it is ignored.
    unsafe { libc::posix_fadvise(file, offset as i64, bytes as i64, advice) };
}

fn is_cached(shard: &Shard, offset: u64, bytes: u64) -> Option<bool> {
    // SAFETY: the mapping is only asked about, never read.
    let window = unsafe { MmapOptions::new().offset(offset).len(bytes as usize).map(&shard.file) }.ok()?;
    Some(pages::is_in_memory(&window))
}
