//! The layout of a page of a KV cache on a card.

use crate::backend::gpu::compute::kernels::{AppendArguments, AttendArguments, Cache, GROUP, PagedCache};
use crate::backend::gpu::driver::Address;
use crate::backend::{AttentionShape, EntryShape, PAGE};
use crate::settings::{CacheType, CacheTypes};

const WIDEST_LOAD_BYTES: usize = 16;

#[derive(Clone, Copy)]
pub struct PageLayout {
    pub shape: AttentionShape,
    pub keys: Cache,
    pub values: Cache,
    /// For sparse attention, the entries in a page. Otherwise it is 1.
    per_page: usize,
    pub bytes: usize,
}

impl PageLayout {
    pub fn new(shape: AttentionShape, types: CacheTypes) -> Self {
        Self::of_positions(shape, types, PAGE)
    }

    pub fn of_entries(EntryShape { shape, types, per_page }: EntryShape) -> Self {
        let entry = Self::of_positions(shape, types, 1);
        Self { per_page, bytes: per_page * entry.bytes, ..entry }
    }

    fn of_positions(shape: AttentionShape, types: CacheTypes, positions: usize) -> Self {
        let mut bytes = 0;
        let mut place = |width: usize, kind: CacheType, interleaved: bool, hadamard_order: usize| {
            let padded_width = width.next_multiple_of(if kind.is_quantized() { GROUP } else { 8 });
            let codes = bytes;
            let count = positions * shape.kv_heads * padded_width;
            bytes += kind.bytes_for(count).next_multiple_of(WIDEST_LOAD_BYTES);
            Cache {
                codes: codes as u32,
                scales: (codes + kind.code_bytes(count)) as u32,
                kind: kind as u32,
                width: width as u32,
                padded_width: padded_width as u32,
                stored_width: padded_width as u32,
                interleaved: interleaved.into(),
                hadamard_order: hadamard_order as u32,
            }
        };
        let [key_order, value_order] =
            types.hadamard_orders(shape.key_width, shape.value_width, shape.values_in_keys);
        let keys = place(shape.key_width, types.keys, positions > 1, key_order);
        let values = match shape.values_in_keys {
            true => Cache {
                width: shape.value_width as u32,
                padded_width: shape.value_width.next_multiple_of(8) as u32,
                ..keys
            },
            false => place(shape.value_width, types.values, false, value_order),
        };
        Self { shape, keys, values, per_page: 1, bytes }
    }

    /// Whether the keys or the values get a Hadamard transform before they are stored.
    pub fn is_transformed(&self) -> bool {
        self.keys.hadamard_order > 1 || self.values.hadamard_order > 1
    }

    /// Fills in the arguments that follow from the layout.
    pub fn for_append(&self, call: AppendArguments) -> AppendArguments {
        AppendArguments {
            values: if self.shape.values_in_keys { 0 } else { call.values },
            key_cache: self.keys,
            value_cache: self.values,
            kv_heads: self.shape.kv_heads as u32,
            ..call
        }
    }

    /// The same for attention.
    pub fn for_attention(&self, call: AttendArguments) -> AttendArguments {
        AttendArguments {
            key_cache: self.keys,
            value_cache: self.values,
            heads: self.shape.heads as u32,
            kv_heads: self.shape.kv_heads as u32,
            ..call
        }
    }

    /// A pool of `pages` at `start`, without page tables.
    pub fn pool(&self, start: Address, pages: usize) -> PagedCache {
        PagedCache {
            start,
            page_bytes: self.bytes as u32,
            pages: pages as u32,
            per_page: self.per_page as u32,
            entry_bytes: (self.bytes / self.per_page) as u32,
            ..Default::default()
        }
    }
}
