//! The twin of `indexer.cuh`: pooling blocks of positions, and selecting among them.

use super::{Address, Cache, Entries, Module, SparsePattern};

pub(super) const MODULE: Module = Module {
    name: "indexer",
    uses_types: false,
    layouts: &[super::LAYOUTS, super::cache::LAYOUTS, LAYOUTS],
    kernels: NAMES,
};

structs! {
    PoolArguments {
        values: Address, gates: Address, biases: Address, output: Address, stride: u32, width: u32, block_size: u32,
        lead: u32
    }
    TopKArguments {
        keys: Entries, key_cache: Cache, pattern: SparsePattern, queries: Address, weights: Address, scores: Address,
        selected: Address, heads: u32, position: u32, score_stride: u32, unused: u32
    }
}

kernels! {
    in Indexer;
    POOL = c"pool", 256 threads, PoolArguments;
    SCORE_BLOCKS = c"score_blocks", 256 threads, TopKArguments;
    TOP_K_BLOCKS = c"top_k_blocks", 256 threads, TopKArguments;
}
