//! The twin of `indexer.cuh`: compressing blocks of positions, and selecting among them.

use super::{
    Address, BatchView, Cache, History, Module, PagedCache, RopeHeads, Rotation, SparsePattern, TypeUse,
};

pub(super) const MODULE: Module = Module {
    name: "indexer",
    types: TypeUse::None,
    layouts: &[super::LAYOUTS, super::cache::LAYOUTS, super::history::LAYOUTS, super::rope::LAYOUTS, LAYOUTS],
    kernels: NAMES,
};

structs! {
    CompressArguments {
        batch: BatchView, values: History, gates: History, biases: Address, keys: RopeHeads, rotation: Rotation,
        cache: PagedCache, key_cache: Cache, block_size: u32, unused: u32
    }
    TopKArguments {
        batch: BatchView, keys: PagedCache, key_cache: Cache, pattern: SparsePattern, coarse: SparsePattern,
        groups: Address, queries: Address, weights: Address, scores: Address, selected: Address, heads: u32,
        first_token: u32, score_stride: u32, unused: u32
    }
}

kernels! {
    in Indexer;
    COMPRESS = c"compress", 256 threads, CompressArguments;
    SCORE_BLOCKS = c"score_blocks", 256 threads, TopKArguments;
    TOP_K_BLOCKS = c"top_k_blocks", 256 threads, TopKArguments;
}
