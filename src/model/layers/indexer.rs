//! The indexer of sparse attention: a small attention of its own, whose scores select the top-k blocks that a token
//! attends to.

use super::{Compressor, CompressorConfig, Graph, Rope, Step};
use crate::backend::{
    AttentionShape, Buffer, Emit, IndexerTopK, Need, Norm, Op, PAGE, Projection, RopeHeads, Rows, SequenceOp,
    SparsePattern,
};
use crate::error::Result;
use crate::model::Loader;
use crate::model::caches::CacheKind;

#[derive(Clone, Copy)]
pub struct IndexerConfig {
    pub pattern: SparsePattern,
    pub keys: CompressorConfig,
    /// RoPE of the queries.
    pub rope: Rope,
}

impl IndexerConfig {
    /// The pattern that attends to uncompressed blocks of `block_size`, with the metadata's `top_k` positions in
    /// all, and to the positions after the last complete block.
    pub fn read_pattern(loader: &Loader, block_size: usize) -> Result<SparsePattern> {
        let positions = loader.keys.size("attention.indexer.top_k", None)?;
        if !PAGE.is_multiple_of(block_size) || positions < block_size {
            let why = format_args!(
                "is for blocks of {block_size}, which must divide {PAGE} and be no larger than it"
            );
            return loader.keys.refuse("attention.indexer.top_k", why);
        }
        Ok(SparsePattern::blocks_of(block_size, positions / block_size))
    }
}

pub struct Indexer {
    config: IndexerConfig,
    keys: Compressor,
    query: Projection,
    query_norm: Option<Norm>,
    head_weights: Option<Projection>,
    head_width: usize,
}

impl Indexer {
    /// With a `query_rank`, its queries are made from the attention's low-rank queries of that width, and each head
    /// has a weight. Otherwise they are made from the layer's input, and have a norm.
    pub fn load(
        loader: &mut Loader,
        block: usize,
        config: IndexerConfig,
        query_rank: Option<usize>,
    ) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.indexer.{part}");
        let heads = loader.keys.size("attention.indexer.head_count", None)?;
        let head_width = loader.keys.size("attention.indexer.key_length", None)?;
        if head_width < config.rope.angles.width || !head_width.is_multiple_of(8) {
            let why = "must be a multiple of 8, and at least rope.dimension_count";
            return loader.keys.refuse("attention.indexer.key_length", why);
        }
        // Scoring needs the same workspace as attention with one head that has no values.
        let shape = AttentionShape::multi_query(1, head_width, 0);
        loader.backend().reserve(Need::SparseAttention { shape, tokens: 0 });

        let shape = AttentionShape::multi_query(heads, head_width, head_width);
        let kind = CacheKind::IndexerKeys { shape, block_size: config.pattern.block_size };
        let keys = Compressor::load(loader, block, config.keys, head_width, kind)?;
        let width = loader.width;
        let (source, source_width) = query_rank.map_or(("q_proj", width), |rank| ("attn_q_b", rank));
        let query =
            loader.projection(&name(source), source_width, heads * head_width, Buffer::IndexerQuery)?;
        let mut indexer = Self { config, keys, query, query_norm: None, head_weights: None, head_width };
        if query_rank.is_some() {
            indexer.head_weights =
                Some(loader.projection(&name("proj"), width, heads, Buffer::IndexerWeights)?);
        } else {
            indexer.query_norm = Some(loader.norm(&name("q_norm"), head_width)?);
        }
        Ok(indexer)
    }

    /// Stores the step's keys. With `selected`, it also selects the blocks of each token that has an output.
    pub fn record(&self, graph: &mut Graph, step: Step, query_source: Rows, selected: Option<Rows<u32>>) {
        self.keys.record(graph, step);
        let Some(selected) = selected else { return };
        let IndexerConfig { pattern, rope, .. } = self.config;
        let tokens = step.input.count;
        let outputs = selected.count;

        let query = self.query.take(outputs);
        graph.project(query_source.last(outputs), &[query]);
        let head_weights = self.head_weights.map(|weights| weights.take(outputs));
        if let Some(weights) = head_weights {
            graph.project(step.input.last(outputs), &[weights]);
        }
        let rows = query.output.split(self.head_width);
        let heads = RopeHeads { rows, norm: self.query_norm, offset: rope.offset(self.head_width) };
        rope.apply_to_tokens(graph, heads, tokens - outputs..tokens);

        graph.emit(Op::Sequence(SequenceOp::IndexerTopK(IndexerTopK {
            keys: step.caches.paged(self.keys.cache),
            pattern,
            tokens,
            queries: query.output,
            weights: head_weights.map(|weights| weights.output),
            scores: step.caches.indexer_scores(self.keys.cache),
            selected,
        })));
    }
}
