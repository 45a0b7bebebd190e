//! The indexer of sparse attention: a small attention of its own, whose scores select the top-k blocks that a token
//! attends to.

mod candidates;

use self::candidates::Candidates;
use super::attention_core::ScalableSoftmax;
use super::{Compressor, CompressorConfig, Graph, Rope, Step};
use crate::backend::{
    AttentionShape, Buffer, Emit, IndexerTopK, Need, Norm, Op, PAGE, Projection, RopeHeads, Rows, SequenceOp,
    SparsePattern, Vector,
};
use crate::error::Result;
use crate::model::Loader;
use crate::model::caches::{CacheId, CacheKind};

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

    /// The pattern in which each KV head selects blocks by their best keys. The metadata's `top_k` counts blocks, and
    /// includes the newest ones, which are always attended to.
    pub fn read_pattern_by_head(loader: &Loader) -> Result<SparsePattern> {
        let size = |key: &str| loader.keys.size(&format!("attention.{key}"), None);
        let block_size = size("indexer.block_size")?;
        let local_blocks = size("indexer.local_blocks")?;
        let heads = size("indexer.head_count")?;
        if block_size > IndexerTopK::MAX_BLOCK_KEYS {
            let why = format_args!("is above the limit of {}", IndexerTopK::MAX_BLOCK_KEYS);
            return loader.keys.refuse("attention.indexer.block_size", why);
        }
        if heads != size("head_count_kv")? || heads > IndexerTopK::MAX_SELECTIONS {
            let why =
                format_args!("must be attention.head_count_kv, and at most {}", IndexerTopK::MAX_SELECTIONS);
            return loader.keys.refuse("attention.indexer.head_count", why);
        }
        let Some(top_k @ 1..) = size("indexer.top_k")?.checked_sub(local_blocks) else {
            return loader
                .keys
                .refuse("attention.indexer.top_k", "must be above attention.indexer.local_blocks");
        };
        let min_local = (local_blocks - 1) * block_size + 1;
        Ok(SparsePattern { min_local, by_kv_head: true, ..SparsePattern::blocks_of(block_size, top_k) })
    }
}

pub struct Indexer {
    config: IndexerConfig,
    /// It is `None` if the attention's compressor makes the keys.
    keys: Option<Compressor>,
    cache: CacheId,
    candidates: Option<Candidates>,
    /// A layer norm of what the queries are made from, with room for its output.
    input_norm: Option<(Norm, Vector, Rows)>,
    query: Projection,
    query_norm: Option<Norm>,
    scalable_softmax: Option<ScalableSoftmax>,
    head_weights: Option<Projection>,
    head_width: usize,
}

impl Indexer {
    /// With a `query_rank`, its queries are made from the attention's low-rank queries of that width, and each head
    /// has a weight. Otherwise they are made from the layer's input: after a layer norm if the heads have weights, and
    /// else before a norm of each head.
    pub fn load(
        loader: &mut Loader,
        block: usize,
        config: IndexerConfig,
        query_rank: Option<usize>,
    ) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.indexer.{part}");
        let shape = Self::read_shape(loader, config.rope)?;
        let AttentionShape { heads, key_width: head_width, .. } = shape;
        // Scoring needs the same workspace as attention with one head that has no values.
        let scoring = AttentionShape::multi_query(1, head_width, 0);
        loader.backend().reserve(Need::SparseAttention { shape: scoring, tokens: 0 });

        let (keys, cache) = match config.keys.source {
            Some(source) => {
                (None, loader.shared_caches(source).pop().expect("the compressor is loaded first"))
            }
            None => {
                let kind = CacheKind::IndexerKeys { shape, block_size: config.keys.block_size };
                let keys = Compressor::load(loader, block, config.keys, head_width, kind)?;
                let cache = keys.cache;
                (Some(keys), cache)
            }
        };
        let width = loader.width;
        let is_weighted = query_rank.is_some() || loader.has(&name("proj.weight"));
        let query_name = name(if is_weighted { "attn_q_b" } else { "q_proj" });
        let source_width = query_rank.unwrap_or(width);
        let mut indexer = Self {
            config,
            keys,
            cache,
            candidates: Candidates::load(loader, block, config.pattern)?,
            input_norm: None,
            query: loader.projection(&query_name, source_width, heads * head_width, Buffer::IndexerQuery)?,
            query_norm: None,
            scalable_softmax: ScalableSoftmax::load(loader, &name("ssmax"), heads)?,
            head_weights: None,
            head_width,
        };
        if !is_weighted {
            indexer.query_norm = Some(loader.norm(&name("q_norm"), head_width)?);
            return Ok(indexer);
        }
        indexer.head_weights =
            Some(loader.projection(&name("proj"), width, heads, Buffer::IndexerWeights)?);
        if query_rank.is_none() {
            let (norm, bias) = loader.layer_norm(&name("q_norm"), width)?;
            // The attention's outputs do not need their buffer before it has its selection.
            indexer.input_norm = Some((norm, bias, loader.scratch(Buffer::Context, width)));
        }
        Ok(indexer)
    }

    pub fn read_shape(loader: &Loader, rope: Rope) -> Result<AttentionShape> {
        let heads = loader.keys.size("attention.indexer.head_count", None)?;
        let head_width = loader.keys.size("attention.indexer.key_length", None)?;
        if head_width < rope.angles.width || !head_width.is_multiple_of(8) {
            let why = "must be a multiple of 8, and at least rope.dimension_count";
            return loader.keys.refuse("attention.indexer.key_length", why);
        }
        Ok(AttentionShape::multi_query(heads, head_width, head_width))
    }

    /// Stores the step's keys. With `selected`, it also selects the blocks of each token that has an output.
    pub fn record(&self, graph: &mut Graph, step: Step, query_source: Rows, selected: Option<Rows<u32>>) {
        if let Some(keys) = &self.keys {
            keys.record(graph, step);
        }
        let Some(selected) = selected else { return };
        let IndexerConfig { pattern, rope, .. } = self.config;
        let tokens = step.input.count;
        let outputs = selected.count;

        let query = self.query.take(outputs);
        let mut source = query_source.last(outputs);
        if let Some((norm, bias, room)) = self.input_norm {
            let rows = room.take(outputs);
            graph.copy(source.whole(), rows.whole());
            graph.emit(Op::LayerNorm { rows, norm, bias });
            source = rows;
        }
        graph.project(source, &[query]);
        if let Some(softmax) = &self.scalable_softmax {
            softmax.apply(graph, query.output, tokens);
        }
        let head_weights = self.head_weights.map(|weights| weights.take(outputs));
        if let Some(weights) = head_weights {
            graph.project(step.input.last(outputs), &[weights]);
        }
        let rows = query.output.split(self.head_width);
        let heads = RopeHeads { rows, norm: self.query_norm, offset: rope.offset(self.head_width) };
        rope.apply_to_tokens(graph, heads, tokens - outputs..tokens);

        let mut op = IndexerTopK {
            keys: step.caches.paged(self.cache),
            block_keys: pattern.block_size / self.config.keys.block_size,
            pattern,
            candidates: None,
            tokens,
            queries: query.output,
            weights: head_weights.map(|weights| weights.output),
            scores: step.caches.indexer_scores(self.cache),
            selected,
        };
        op.candidates = self.candidates.as_ref().and_then(|candidates| candidates.record(graph, op));
        graph.emit(Op::Sequence(SequenceOp::IndexerTopK(op)));
    }
}
