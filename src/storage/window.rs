//! The alignment of direct reads.
//!
//! GGUF aligns tensors to only 32 bytes, so a direct read of a matrix covers a slightly larger, aligned range of the
//! file: the matrix's *window*.

use crate::gguf::Extent;
use crate::os::align_outward;

/// A direct read's offset, length and address are multiples of this, which suits sectors of 512 and of 4,096 bytes.
///
/// It is a property of disks. The size of a page of memory may be larger: see [`crate::os::page_bytes`].
pub const DIRECT_READ_ALIGNMENT: u64 = 4096;

/// The aligned range of a file that a direct read of `extent` must cover.
pub fn window_of(extent: Extent) -> Extent {
    aligned_extent(extent, DIRECT_READ_ALIGNMENT)
}

/// Enough room for the window of an extent of `bytes`, wherever in a file it starts.
pub fn window_capacity(bytes: u64) -> u64 {
    aligned_capacity(bytes, DIRECT_READ_ALIGNMENT)
}

/// The smallest run of whole units that contains `extent`.
pub(super) fn aligned_extent(extent: Extent, unit_bytes: u64) -> Extent {
    let range = align_outward(extent.offset..extent.end(), unit_bytes);
    Extent { shard: extent.shard, offset: range.start, bytes: range.end - range.start }
}

/// An upper bound on the size of [`aligned_extent`] for any extent of `bytes`.
pub(super) fn aligned_capacity(bytes: u64, unit_bytes: u64) -> u64 {
    bytes.next_multiple_of(unit_bytes) + unit_bytes
}
