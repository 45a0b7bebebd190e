//! The twin of `attention.cuh`: RoPE, and attention over a KV cache.

use super::{Address, Cache, Entries, Module, Norm, Pages, SparsePattern};

pub(super) const MODULE: Module = Module {
    name: "attention",
    uses_types: false,
    layouts: &[super::LAYOUTS, super::cache::LAYOUTS, LAYOUTS],
    kernels: NAMES,
};

structs! {
    RopeHeads { values: Address, norm: Norm, count: u32, width: u32, offset: u32, unused: u32 }
    RopeArguments { heads: [RopeHeads; 2], angles: Address, pairs: u32, adjacent: u32 }
    AttendArguments {
        queries: Address, keys: Address, values: Address, sinks: Address, output: Address, pages: Pages,
        key_cache: Cache, value_cache: Cache, local: Entries, blocks: Entries, pattern: SparsePattern, selected: Address,
        partials: Address, heads: u32, kv_heads: u32, length: u32, window: u32, start: u32, unused: u32,
        new_tokens: u32, tokens: u32, segments: u32, segment_positions: u32, scale: f32, appends: u32
    }
}

kernels! {
    in Attention;
    ROPE = c"rope", 256 threads, RopeArguments;
    APPEND = c"append", 128 threads, AttendArguments;
    ATTEND_8 = c"attend_8", 128 threads, AttendArguments;
    ATTEND_16 = c"attend_16", 128 threads, AttendArguments;
    MERGE = c"merge", 128 threads, AttendArguments;
    APPEND_ENTRIES = c"append_entries", 128 threads, AttendArguments;
    ATTEND_SPARSE = c"attend_sparse", 128 threads, AttendArguments;
}
