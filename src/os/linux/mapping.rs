//! Memory mappings: zeroed memory, and files that stay safe to read if they shrink.
//!
//! Reading a mapped page that its file no longer has raises SIGBUS, which would kill the process. The handler here
//! replaces the whole mapping by zeros and records that it did, so that its owner can report an error.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use memmap2::{Advice, Mmap, MmapMut, MmapOptions, UncheckedAdvice};

use super::pages::page_bytes;
use crate::os::align_inward;

/// Zeroed memory that starts at a page boundary, and takes no RAM until it is touched.
pub struct AnonymousMemory(MmapMut);

impl AnonymousMemory {
    /// `huge_pages` says whether the system should back it with huge pages or should avoid them.
    pub fn new(bytes: usize, huge_pages: bool) -> io::Result<Self> {
        let map = MmapOptions::new().len(bytes).map_anon()?;
        // A kernel without huge pages refuses the advice, which costs only speed.
        _ = map.advise(if huge_pages { Advice::HugePage } else { Advice::NoHugePage });
        Ok(Self(map))
    }
}

impl Deref for AnonymousMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for AnonymousMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// A file that is mapped for reading.
pub struct MappedFile {
    guard: &'static FaultGuard,
    map: Mmap,
}

impl MappedFile {
    /// Maps the first `bytes` of `file`. With `huge_pages`, touching a page may read a large region around it.
    /// Without, it reads only that page. Either way, it may map any cached page within the same huge page.
    pub fn new(file: &File, bytes: u64, huge_pages: bool) -> io::Result<Self> {
        // SAFETY: the bytes are only ever read as numbers, so a change to the file can do no more than spoil a
        // result. The guard covers a file that shrinks.
        let map = unsafe { MmapOptions::new().len(bytes as usize).map(file) }?;
        // A kernel that refuses the advice loses only speed.
        if huge_pages {
            _ = map.advise(Advice::HugePage);
        } else {
            _ = map.advise(Advice::Random);
            _ = map.advise(Advice::NoHugePage);
        }
        Ok(Self { guard: FaultGuard::claim(&map)?, map })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// Reads `range` into the page cache if need be, and builds its page tables. Where the system has no call for
    /// that, as before Linux 5.14, the error is [`io::ErrorKind::Unsupported`].
    pub fn populate(&self, range: Range<u64>) -> io::Result<()> {
        let bytes = range.end - range.start;
        match self.map.advise_range(Advice::PopulateRead, range.start as usize, bytes as usize) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                Err(io::ErrorKind::Unsupported.into())
            }
            result => result,
        }
    }

    /// Calls `touch`, whose page faults within `range` then map no page outside it.
    ///
    /// A fault normally maps the cached pages around it too: 64 KiB by fault-around, and up to a huge page where the
    /// cache has large folios. All of those count as resident. The kernel never maps past the end of a virtual memory
    /// area, so `range` becomes an area of its own for the moment, by a flag that affects only core dumps. It is
    /// joined to the rest again afterwards, since a process may have fewer areas than a model has matrices.
    pub fn confine_faults<T>(&self, range: Range<u64>, touch: impl FnOnce() -> T) -> T {
        let start = range.start as usize;
        let bytes = range.end as usize - start;
        // If the kernel refuses, as it does within a page of hugetlbfs, the faults only map more.
        _ = self.map.advise_range(Advice::DontDump, start, bytes);
        let result = touch();
        _ = self.map.advise_range(Advice::DoDump, start, bytes);
        result
    }

    /// Takes the pages that lie wholly within `range` out of this process's page table, so that the page cache can
    /// drop them.
    pub fn unmap_pages(&self, range: Range<u64>) {
        assert!(range.end <= self.map.len() as u64, "the range is outside the mapping");
        if let Some(pages) = align_inward(range, page_bytes()) {
            let start = pages.start as usize;
            let bytes = pages.end as usize - start;
            // SAFETY: the pages belong to this mapping of a file, so they come back unchanged when next read.
            _ = unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, bytes) };
        }
    }

    /// Whether a page could not be read. From then on, the whole mapping reads as zeros.
    pub fn has_faulted(&self) -> bool {
        self.guard.has_faulted.load(SeqCst)
    }
}

impl Drop for MappedFile {
    /// This runs before the file is unmapped, so the guard never covers addresses that something else has reused.
    fn drop(&mut self) {
        self.guard.length.store(0, SeqCst);
        self.guard.is_claimed.store(false, SeqCst);
    }
}

/// The addresses of one mapped file, as the signal handler sees them.
struct FaultGuard {
    is_claimed: AtomicBool,
    start: AtomicUsize,
    length: AtomicUsize,
    has_faulted: AtomicBool,
}

const MAX_MAPPED_FILES: usize = 4096;

/// A fixed table of atomics, because a signal handler may not take a lock.
static GUARDS: [FaultGuard; MAX_MAPPED_FILES] = [const {
    FaultGuard {
        is_claimed: AtomicBool::new(false),
        start: AtomicUsize::new(0),
        length: AtomicUsize::new(0),
        has_faulted: AtomicBool::new(false),
    }
}; MAX_MAPPED_FILES];

/// What handled SIGBUS before [`on_bus_error`] did.
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

impl FaultGuard {
    /// Takes a free entry of the table for `map`.
    fn claim(map: &Mmap) -> io::Result<&'static Self> {
        PREVIOUS_ACTION.get_or_init(install_handler);
        let Some(guard) = GUARDS.iter().find(|guard| !guard.is_claimed.swap(true, SeqCst)) else {
            return Err(io::Error::other(format!("more than {MAX_MAPPED_FILES} files are mapped")));
        };
        guard.has_faulted.store(false, SeqCst);
        guard.start.store(map.as_ptr().addr(), SeqCst);
        guard.length.store(map.len(), SeqCst);
        Ok(guard)
    }
}

/// Makes [`on_bus_error`] handle SIGBUS, and returns what handled it before.
fn install_handler() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the handler uses only atomics and plain system calls.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        let mut previous = std::mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn on_bus_error(_signal: i32, info: *mut libc::siginfo_t, _context: *mut libc::c_void) {
    // SAFETY: the kernel passes a valid `info`, which for SIGBUS holds the address of the fault.
    let address = unsafe { (*info).si_addr() }.addr();
    for guard in &GUARDS {
        // The length is stored last and cleared first, so it is loaded first.
        let length = guard.length.load(SeqCst);
        let start = guard.start.load(SeqCst);
        if address.wrapping_sub(start) < length {
            guard.has_faulted.store(true, SeqCst);
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            // SAFETY: the zeros replace exactly one mapped file, and are read-only as it was.
            if unsafe { libc::mmap(start as _, length, libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED {
                return;
            }
        }
    }
    // The fault is not in a mapped file. On return the instruction faults again, and meets the previous handler.
    // SAFETY: the call only reads the action, and an action of zeros is the default one.
    unsafe {
        let default_action = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, PREVIOUS_ACTION.get().unwrap_or(&default_action), std::ptr::null_mut());
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_file_that_shrinks_reads_as_zeros_and_says_so() {
        let bytes = 3 * page_bytes() as usize;
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![7; bytes]).unwrap();
        let mapped = MappedFile::new(&file, bytes as u64, false).unwrap();
        assert_eq!(mapped.bytes()[0], 7);
        assert!(!mapped.has_faulted());
        file.set_len(1).unwrap();
        assert_eq!(std::hint::black_box(mapped.bytes())[bytes - 1], 0);
        assert!(mapped.has_faulted());
    }
}
