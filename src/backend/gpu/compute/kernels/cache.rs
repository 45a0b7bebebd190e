//! The twin of `cache.cuh`: how kernels find a position in a KV cache.

use super::Address;
use crate::backend;

/// A window that no context fills.
pub const NO_WINDOW: u32 = 1 << 30;

structs! {
    Cache {
        codes: u32, scales: u32, kind: u32, width: u32, padded_width: u32, stored_width: u32, interleaved: u32,
        hadamard_order: u32
    }
    PagedCache {
        start: Address, tables: Address, page_bytes: u32, pages: u32, table_length: u32, has_rings: u32,
        per_page: u32, entry_bytes: u32
    }
    SparsePattern { window: u32, block_size: u32, top_k: u32, block_entries: u32, min_local: u32, by_kv_head: u32 }
}

impl From<backend::SparsePattern> for SparsePattern {
    fn from(pattern: backend::SparsePattern) -> Self {
        let limited = |count: usize| count.min(NO_WINDOW as usize) as u32;
        Self {
            window: pattern.window.unwrap_or(0) as u32,
            block_size: limited(pattern.block_size),
            top_k: limited(pattern.top_k),
            block_entries: pattern.block_entries as u32,
            min_local: limited(pattern.min_local),
            by_kv_head: pattern.by_kv_head.into(),
        }
    }
}
