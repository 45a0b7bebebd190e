//! DeepSeek-V4's compressed attention. All heads share one key, which is also the value. A token attends to a
//! sliding window of positions, and beyond that only to one compressed key for each complete block.

use super::compressor::SharedCompressor;
use super::{
    AttentionCore, AttentionRows, AttentionSpan, Compressor, CompressorConfig, Graph, Layer, Rope, RopeStyle,
    RopeTable, Step,
};
use crate::backend::{
    AttentionShape, Buffer, Emit, Matrix, Need, Norm, Projection, RopeHeads, Rows, SparsePattern,
};
use crate::error::Result;
use crate::model::caches::CacheKind;
use crate::model::{Blueprint, Loader};

#[derive(Clone, Copy)]
pub struct CompressedConfig {
    pub span: AttentionSpan,
    pub compressor: Option<CompressorConfig>,
    pub rope: Rope,
    /// The values are the keys, and so have been rotated. This rotates the outputs back.
    pub inverse_rope: Rope,
}

impl CompressedConfig {
    /// Layers with only a window have one RoPE, and layers with compressed blocks another. This adds both, and returns
    /// settings with each that attend only to the window. It also returns the RoPE of the keys of blocks of two sizes.
    pub fn add_ropes(
        blueprint: &mut Blueprint,
        loader: &mut Loader,
        [small, large]: [usize; 2],
    ) -> Result<([Self; 2], [Rope; 2])> {
        let style = RopeStyle { rotates_end: true, ..RopeStyle::ADJACENT };
        let plain = RopeTable::load(loader, RopeStyle { is_scaled: false, ..style })?;
        let base_key = "attention.compress_rope_freq_base";
        let mut compressed =
            RopeTable::load(loader, RopeStyle { base_key, buffer: Buffer::CompressedAngles, ..style })?;
        compressed.magnitude = 1.0;
        let block_ropes = [(Buffer::SmallBlockAngles, small), (Buffer::LargeBlockAngles, large)].map(
            |(buffer, block_size)| blueprint.add_rope(compressed.for_blocks(loader, buffer, block_size)),
        );

        let window = Some(loader.keys.size("attention.sliding_window", None)?);
        // No block of this size is ever complete.
        let span = AttentionSpan::AllBlocks(SparsePattern::compressed(window, usize::MAX, 0));
        let tables = [(plain, Buffer::InverseAngles), (compressed, Buffer::InverseCompressedAngles)];
        let configs = tables.map(|(table, inverse_buffer)| {
            let inverse_rope = blueprint.add_rope(table.inverse(loader, inverse_buffer));
            Self { span, compressor: None, rope: blueprint.add_rope(table), inverse_rope }
        });
        Ok((configs, block_ropes))
    }
}

/// What makes the keys of a layer's blocks.
enum Blocks {
    None,
    Own(Box<Compressor>),
    Shared(Box<SharedCompressor>),
}

pub struct CompressedAttention {
    rope: Rope,
    inverse_rope: Rope,
    /// The queries go through a low rank, with a norm there.
    query_down: Projection,
    query_rank_norm: Norm,
    query_up: Projection,
    query_norm: Option<Norm>,
    key: Projection,
    key_norm: Norm,
    blocks: Blocks,
    core: AttentionCore,
    context: Rows,
    /// The output goes through a low rank too, with a matrix for each group of heads.
    output_down: Matrix,
    low_rank_output: Rows,
    output_up: Projection,
}

impl CompressedAttention {
    pub fn load(loader: &mut Loader, block: usize, config: CompressedConfig) -> Result<Self> {
        let layer = Self::without_query_norm(loader, block, config)?;
        Ok(Self { query_norm: Some(loader.plain_norm(layer.key.output.width)?), ..layer })
    }

    /// The same without a norm of each head's queries.
    pub fn without_query_norm(loader: &mut Loader, block: usize, config: CompressedConfig) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.attn_{part}");
        let size = |key: &str| loader.keys.size(&format!("attention.{key}"), None);
        let heads = size("head_count")?;
        let head_width = size("key_length")?;
        let query_rank = size("q_lora_rank")?;
        let groups = size("output_group_count")?;
        let output_rank = groups * size("output_lora_rank")?;
        if heads % groups != 0 {
            return loader.keys.refuse("attention.output_group_count", "must divide attention.head_count");
        }
        if size("head_count_kv")? != 1 || size("value_length")? != head_width {
            return loader.keys.refuse("attention.value_length", "must be that of the one key");
        }

        let width = loader.width;
        let tokens = loader.batch;
        let shape = AttentionShape::multi_query(heads, head_width, head_width);
        let kind = |block_size| CacheKind::Entries { shape, window: None, block_size };
        let (cache, blocks) = match config.compressor {
            None => (None, Blocks::None),
            Some(config @ CompressorConfig { source: None, block_size, .. }) => {
                let compressor = Compressor::load(loader, block, config, head_width, kind(block_size))?;
                (Some(compressor.cache), Blocks::Own(Box::new(compressor)))
            }
            Some(config @ CompressorConfig { source: Some(source), block_size, .. }) => {
                let (compressor, cache) =
                    SharedCompressor::load(loader, [block, source], config, head_width, kind(block_size))?;
                (Some(cache), Blocks::Shared(Box::new(compressor)))
            }
        };
        let mut core = AttentionCore::load(loader, block, shape, tokens, config.span, Some(query_rank))?;
        core.compressed = cache;
        core.sinks = Some(loader.vector(&name("sinks.weight"), &[heads])?);

        let group_width = heads / groups * head_width;
        let output_down = loader.matrix(&name("output_a"), group_width, output_rank, 0..output_rank)?;
        loader.backend().reserve(Need::Projection { matrix: output_down.shape, tokens: tokens * groups });
        Ok(Self {
            rope: config.rope,
            inverse_rope: config.inverse_rope,
            query_down: loader.projection(&name("q_a"), width, query_rank, Buffer::Value)?,
            key: loader.projection(&name("kv"), width, head_width, Buffer::Key)?,
            query_up: loader.projection(&name("q_b"), query_rank, heads * head_width, Buffer::Query)?,
            query_rank_norm: loader.norm(&name("q_a_norm"), query_rank)?,
            query_norm: None,
            key_norm: loader.norm(&name("kv_a_norm"), head_width)?,
            blocks,
            core,
            context: loader.scratch(Buffer::Context, heads * head_width),
            output_down,
            low_rank_output: loader.scratch(Buffer::Gate, output_rank),
            output_up: loader.output_projection(&name("output_b"), output_rank)?,
        })
    }
}

impl Layer for CompressedAttention {
    fn record(&self, graph: &mut Graph, step: Step) {
        let tokens = step.input.count;
        let outputs = step.output.count;
        let query_down = self.query_down.take(tokens);
        let key = self.key.take(tokens);
        let query_up = self.query_up.take(tokens);
        graph.project(step.input, &[query_down, key]);
        let low_rank_queries = query_down.output;
        graph.rms_norm(low_rank_queries, self.query_rank_norm, low_rank_queries);
        graph.project(low_rank_queries, &[query_up]);

        let queries = query_up.output;
        let keys = key.output;
        let head_width = keys.width;
        let offset = self.rope.offset(head_width);
        let query_heads = RopeHeads { rows: queries.split(head_width), norm: self.query_norm, offset };
        let key_heads = RopeHeads { rows: keys, norm: Some(self.key_norm), offset };
        self.rope.apply(graph, [query_heads, key_heads], queries);
        match &self.blocks {
            Blocks::None => {}
            Blocks::Own(compressor) => compressor.record(graph, step),
            Blocks::Shared(compressor) => compressor.record(graph, step),
        }
        let selected = self.core.select(graph, step, low_rank_queries);

        let context = self.context.take(outputs);
        let queries = queries.last(outputs);
        let rows = AttentionRows { first_token: 0, keys, values: keys, queries, selected, output: context };
        self.core.attend(graph, step.caches, rows);
        let context_heads = RopeHeads { rows: context.split(head_width), norm: None, offset };
        self.inverse_rope.apply_to_tokens(graph, context_heads, tokens - outputs..tokens);

        let low_rank = self.low_rank_output.take(outputs);
        let group_width = self.output_down.shape.width;
        let groups = context.width / group_width;
        let group_outputs = low_rank.split(low_rank.width / groups);
        graph.project_heads(context.split(group_width), self.output_down, groups, group_outputs);
        graph.project(low_rank, &[Projection { output: step.output, ..self.output_up }]);
    }
}
