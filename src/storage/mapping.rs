//! The page-cache tier: a model's files mapped whole, and safe against one of them shrinking.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use memmap2::{Advice, Mmap, MmapOptions, UncheckedAdvice};

use super::{Files, pages};
use crate::error::{IoContext, Result, fail};
use crate::gguf::Extent;

/// How much the kernel may bring in when a page is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Granularity {
    /// Huge pages and read-ahead, which is fastest when the whole file is wanted.
    Huge,
    /// Only what is asked for: for a part of the file, or for pages that go to different NUMA nodes.
    Exact,
}

pub struct Mapping {
    files: Arc<Files>,
    granularity: Granularity,
    /// In this order, so that a guard is given up before its addresses are.
    shards: Vec<(Guard, Mmap)>,
}

impl Mapping {
    pub fn new(files: &Arc<Files>, granularity: Granularity) -> Result<Self> {
        let mut shards = Vec::new();
        for shard in files.gguf.shards() {
            let action = || format!("map {} (try --no-mmap)", shard.path.display());
            // SAFETY: the bytes are only ever read as numbers, and the guard covers the file shrinking.
            let map =
                unsafe { MmapOptions::new().len(shard.bytes as usize).map(&shard.file) }.doing(action)?;
            // Only advice: a kernel that refuses it loses nothing but speed.
            _ = match granularity {
                Granularity::Huge => map.advise(Advice::HugePage),
                Granularity::Exact => map.advise(Advice::Random).and(map.advise(Advice::NoHugePage)),
            };
            shards.push((Guard::new(&map).doing(action)?, map));
        }
        Ok(Self { files: Arc::clone(files), granularity, shards })
    }

    pub fn bytes(&self, extent: Extent) -> &[u8] {
        &self.shards[extent.shard].1[extent.offset as usize..extent.end() as usize]
    }

    /// Each file's bytes.
    pub fn regions(&self) -> impl Iterator<Item = &[u8]> {
        self.shards.iter().map(|(_, map)| &map[..])
    }

    /// Reads `extent` in large requests if it is not cached, and builds its page tables.
    pub(super) fn populate(&self, extent: Extent) -> io::Result<()> {
        if self.granularity == Granularity::Exact {
            self.files.read_ahead(extent);
        }
        let map = &self.shards[extent.shard].1;
        match map.advise_range(Advice::PopulateRead, extent.offset as usize, extent.bytes as usize) {
            // Before Linux 5.14 there is no such advice.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                self.files.read_ahead(extent);
                let bytes = self.bytes(extent);
                for byte in bytes.iter().step_by(*pages::PAGE).chain(bytes.last()) {
                    std::hint::black_box(*byte);
                }
                Ok(())
            }
            result => result,
        }
    }

    /// Takes `extent` out of this process's memory, and then out of the page cache.
    pub fn evict(&self, extent: Extent) {
        let (start, end) = ((extent.offset as usize).next_multiple_of(*pages::PAGE), extent.end() as usize);
        if let Some(length) = (end / *pages::PAGE * *pages::PAGE).checked_sub(start) {
            // SAFETY: the pages of a shared file mapping come back unchanged when they are next read.
            _ = unsafe {
                self.shards[extent.shard].1.unchecked_advise_range(UncheckedAdvice::DontNeed, start, length)
            };
        }
        self.files.release(extent);
    }

    /// Whether all of `extent`, which this process has populated, is still in memory.
    pub fn is_resident(&self, extent: Extent) -> Option<bool> {
        self.files.is_cached(extent).or_else(|| pages::is_in_page_table(self.bytes(extent)))
    }

    /// Fails if anything that was read through the mapping may have been wrong.
    pub fn check(&self) -> Result<()> {
        self.files.check_sizes()?;
        if let Some(shard) = self.shards.iter().position(|(guard, _)| guard.0.tripped.load(SeqCst)) {
            let name = self.files.gguf.shards()[shard].path.display();
            fail!(
                Model,
                "{name} was rewritten or became unreadable while in use; check the disk, then start again"
            );
        }
        Ok(())
    }
}

/// The addresses of one mapped file. A fault within them turns the mapping into zeros and is noted, in place
/// of SIGBUS killing the process. The signal handler can take no lock, hence the fixed table.
struct Watch {
    taken: AtomicBool,
    start: AtomicUsize,
    length: AtomicUsize,
    tripped: AtomicBool,
}

/// The most files that can be mapped at once.
const MAX_WATCHES: usize = 4096;

static WATCHES: [Watch; MAX_WATCHES] = [const {
    Watch {
        taken: AtomicBool::new(false),
        start: AtomicUsize::new(0),
        length: AtomicUsize::new(0),
        tripped: AtomicBool::new(false),
    }
}; MAX_WATCHES];
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

struct Guard(&'static Watch);

impl Guard {
    fn new(map: &Mmap) -> io::Result<Self> {
        // SAFETY: zeros are a valid `sigaction`, and the handler makes only plain system calls.
        PREVIOUS_ACTION.get_or_init(|| unsafe {
            let (mut action, mut previous): (libc::sigaction, _) = std::mem::zeroed();
            action.sa_sigaction = on_bus_error as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            previous
        });
        let free = WATCHES.iter().find(|watch| !watch.taken.swap(true, SeqCst));
        let watch =
            free.ok_or_else(|| io::Error::other(format!("more than {MAX_WATCHES} files are mapped")))?;
        watch.tripped.store(false, SeqCst);
        watch.start.store(map.as_ptr().addr(), SeqCst);
        watch.length.store(map.len(), SeqCst);
        Ok(Self(watch))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.length.store(0, SeqCst);
        self.0.taken.store(false, SeqCst);
    }
}

extern "C" fn on_bus_error(_signal: i32, info: *mut libc::siginfo_t, _context: *mut libc::c_void) {
    // SAFETY: the kernel passes a valid `info`. The new mapping replaces exactly one of ours, read-only as it was.
    unsafe {
        let address = (*info).si_addr().addr();
        for watch in &WATCHES {
            let (length, start) = (watch.length.load(SeqCst), watch.start.load(SeqCst));
            if address.wrapping_sub(start) < length {
                watch.tripped.store(true, SeqCst);
                let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
                if libc::mmap(start as _, length, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED {
                    return;
                }
            }
        }
        // Not ours: the instruction faults again, and meets whatever handled the signal before.
        libc::sigaction(
            libc::SIGBUS,
            PREVIOUS_ACTION.get().unwrap_or(&std::mem::zeroed()),
            std::ptr::null_mut(),
        );
    }
}
