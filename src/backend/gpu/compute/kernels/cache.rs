//! The twin of `cache.cuh`: how kernels find a position in a KV cache.

use super::Address;
use crate::backend;

/// A window that no context fills.
pub const NO_WINDOW: u32 = 1 << 30;

structs! {
    Cache { codes: u64, scales: u64, width: u32, padded_width: u32, stored_width: u32, interleaved: u32 }
    PagedCache {
        start: Address, tables: Address, page_bytes: u32, pages: u32, table_length: u32, has_rings: u32,
        per_page: u32, entry_bytes: u32
    }
    SparsePattern { window: u32, block_size: u32, top_k: u32, block_entries: u32 }
}

impl From<backend::SparsePattern> for SparsePattern {
    fn from(
        backend::SparsePattern { window, block_size, top_k, block_entries }: backend::SparsePattern,
    ) -> Self {
        let [block_size, top_k] = [block_size, top_k].map(|count| count.min(NO_WINDOW as usize) as u32);
        Self { window: window.unwrap_or(0) as u32, block_size, top_k, block_entries: block_entries as u32 }
    }
}
