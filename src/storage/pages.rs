//! System calls about pages of this process's memory.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use crate::os;
use crate::size::Size;

/// Pages asked about in one call, so that the answer fits on the stack.
const BATCH_PAGES: usize = 1024;

/// The kernel's page size, which on Arm may be above the 4 KiB of a direct read.
// SAFETY: `sysconf` has no preconditions.
pub static PAGE: LazyLock<usize> = LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);

/// The addresses of the whole pages that hold `length` bytes from `start`.
pub fn pages_of(start: *const u8, length: usize) -> Range<usize> {
    start.addr() / *PAGE * *PAGE..(start.addr() + length).next_multiple_of(*PAGE)
}

/// Each batch of `pages`, as its first address and its count of pages.
fn batches(pages: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    let end = pages.end;
    pages.step_by(BATCH_PAGES * *PAGE).map(move |start| (start, BATCH_PAGES.min((end - start) / *PAGE)))
}

pub fn check(status: impl Into<i64>) -> io::Result<()> {
    if status.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Whether every page is in memory. For a mapped file that means the page cache, and the kernel says yes
/// regardless if the caller neither owns the file nor may write to it.
pub fn is_in_memory(bytes: &[u8]) -> bool {
    batches(pages_of(bytes.as_ptr(), bytes.len())).all(|(start, count)| {
        let mut flags = [0u8; BATCH_PAGES];
        // SAFETY: `flags` has a byte for each page, and the call does not touch the pages.
        let status = unsafe { libc::mincore(start as _, count * *PAGE, flags.as_mut_ptr()) };
        status == 0 && flags[..count].iter().all(|flag| flag & 1 != 0)
    })
}

/// Whether this process's page table has every page, which is true to any user. `None` without `/proc`.
pub fn is_in_page_table(bytes: &[u8]) -> Option<bool> {
    const PRESENT: u64 = 1 << 63;
    let table = std::fs::File::open("/proc/self/pagemap").ok()?;
    for (start, count) in batches(pages_of(bytes.as_ptr(), bytes.len())) {
        let entries = &mut [0u64; BATCH_PAGES][..count];
        table
            .read_exact_at(bytemuck::cast_slice_mut(entries), (start / *PAGE * size_of::<u64>()) as u64)
            .ok()?;
        if entries.iter().any(|entry| entry & PRESENT == 0) {
            return Some(false);
        }
    }
    Some(true)
}

/// Keeps each region's pages in RAM from when they are first touched. If that is refused, it warns once.
pub fn lock_when_touched(regions: &[&[u8]]) {
    let lock = |bytes: &[u8]| {
        // SAFETY: locking changes no contents.
        check(unsafe { libc::mlock2(bytes.as_ptr().cast(), bytes.len(), libc::MLOCK_ONFAULT) })
    };
    if let Err(cause) = regions.iter().filter(|bytes| !bytes.is_empty()).try_for_each(|bytes| lock(bytes)) {
        let wanted: usize = regions.iter().map(|bytes| bytes.len()).sum();
        let limit = os::lockable_bytes().map_or("unlimited".into(), |bytes| format!("{bytes} bytes"));
        tracing::warn!(
            "cannot lock {wanted} bytes ({}) in RAM: {cause}. The limit is {limit}; raise it with `ulimit -l` \
             or LimitMEMLOCK=. Going on without the lock",
            Size(wanted as u64)
        );
    }
}

/// Makes `node` the first choice for the pages that this thread touches from now on.
pub fn prefer_node(node: usize) -> io::Result<()> {
    const MPOL_PREFERRED: usize = 1;
    let mut mask = [0u64; 16];
    *mask.get_mut(node / 64).ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % 64);
    // SAFETY: the kernel reads one bit fewer than the count given, which is the whole mask.
    check(unsafe {
        libc::syscall(libc::SYS_set_mempolicy, MPOL_PREFERRED, mask.as_ptr(), mask.len() * 64 + 1)
    })
}

/// Moves those of the pages that lie elsewhere to `node`. Unlike `mbind`, it does not split the mapping.
pub fn move_to_node(pages: Range<usize>, node: usize) -> io::Result<()> {
    const MPOL_MF_MOVE: usize = 2;
    let (nodes, mut statuses) = ([node as i32; BATCH_PAGES], [0i32; BATCH_PAGES]);
    batches(pages).try_for_each(|(start, count)| {
        let addresses: [usize; BATCH_PAGES] = std::array::from_fn(|page| start + page * *PAGE);
        let (addresses, nodes, statuses) = (addresses.as_ptr(), nodes.as_ptr(), statuses.as_mut_ptr());
        // SAFETY: the three arrays have at least `count` entries, and a moved page keeps its contents.
        check(unsafe {
            libc::syscall(libc::SYS_move_pages, 0usize, count, addresses, nodes, statuses, MPOL_MF_MOVE)
        })
    })
}

/// What this process has read from block devices so far, by the kernel's count.
pub fn bytes_read_from_disk() -> u64 {
    const SECTOR_BYTES: u64 = 512;
    // SAFETY: zeros are a valid `rusage`, and the call only fills it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    usage.ru_inblock as u64 * SECTOR_BYTES
}
