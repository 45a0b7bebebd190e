//! The twin of `attention.cuh`: RoPE, and attention over a KV cache.

use super::{Address, BatchView, Cache, Module, PagedCache, RopeHeads, Rotation, SparsePattern, TypeUse};

pub(super) const MODULE: Module = Module {
    name: "attention",
    types: TypeUse::None,
    layouts: &[super::LAYOUTS, super::cache::LAYOUTS, super::rope::LAYOUTS, LAYOUTS],
    kernels: NAMES,
};

structs! {
    AppendArguments {
        keys: Address, values: Address, batch: BatchView, cache: PagedCache, key_cache: Cache, value_cache: Cache,
        first_token: u32, kv_heads: u32, is_sparse: u32, is_bidirectional: u32
    }
    RopeArguments { heads: [RopeHeads; 2], rotation: Rotation, append: AppendArguments }
    HadamardRows { values: Address, floats: u32, order: u32 }
    HadamardArguments { rows: [HadamardRows; 3] }
    AttendArguments {
        queries: Address, sinks: Address, output: Address, batch: BatchView, cache: PagedCache, blocks: PagedCache,
        key_cache: Cache, value_cache: Cache, pattern: SparsePattern, selected: Address, partials: Address,
        counters: Address, heads: u32, kv_heads: u32, window: u32, is_sparse: u32, first_token: u32, tokens: u32,
        scale: f32, is_bidirectional: u32, is_chunked: u32, unused: u32
    }
}

kernels! {
    in Attention;
    ROPE = c"rope", 256 threads, RopeArguments;
    APPEND = c"append", 256 threads, AppendArguments;
    HADAMARD = c"hadamard", 128 threads, HadamardArguments;
    ATTEND_TENSOR_16 = c"attend_tensor_16", 128 threads, AttendArguments;
    ATTEND_TENSOR_32 = c"attend_tensor_32", 128 threads, AttendArguments;
    ATTEND_TENSOR_64 = c"attend_tensor_64", 128 threads, AttendArguments;
    ATTEND_PLAIN_8 = c"attend_plain_8", 128 threads, AttendArguments;
    ATTEND_PLAIN_16 = c"attend_plain_16", 128 threads, AttendArguments;
}
