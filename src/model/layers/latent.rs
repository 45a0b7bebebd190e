//! Multi-head latent attention (MLA).
//!
//! The KV cache holds one compressed *latent* for each position, followed by one RoPE key that all heads share. The
//! matrices that would expand the latent into keys and values are absorbed into each head's query and output, unless
//! the CPU has so many tokens of one sequence that expanding takes fewer products. As in DeepSeek's code, the part of a
//! query or key that RoPE leaves alone is called *nope*.

mod keys;

use std::ops::Range;

use preheat_quant::{TensorType, quantize_q8_0};

use self::keys::LatentKeys;
use super::attention_core::ScalableSoftmax;
use super::{AttentionCore, AttentionRows, AttentionSpan, Graph, Layer, Rope, Step};
use crate::backend::{
    AttentionShape, Binary, Buffer, Device, Emit, ExpandedAttention, Matrix, MatrixShape, Need, Norm, Op,
    Projection, RopeHeads, Rows, SequenceOp,
};
use crate::error::Result;
use crate::model::{Caches, Loader};

/// Absorbed queries are several times as wide as plain ones, so they are made for only so many tokens at once.
const CHUNK_TOKENS: usize = 128;

#[derive(Clone, Copy)]
pub struct LatentConfig {
    pub rope: Rope,
    /// The width of the shared key that follows the latent.
    pub rope_width: usize,
    /// What the scores are multiplied by, beside the usual scale.
    pub score_factor: f32,
}

impl LatentConfig {
    /// For models that apply no RoPE, whatever their metadata says of it.
    pub fn without_rope(loader: &mut Loader) -> Result<Self> {
        let rope_width = loader.keys.required::<u32>("rope.dimension_count")? as usize;
        loader.keys.optional::<f32>("rope.freq_base")?;
        Ok(Self { rope: Rope::none(loader), rope_width, score_factor: 1.0 })
    }
}

pub struct LatentAttention {
    rope: Rope,
    shape: AttentionShape,
    core: AttentionCore,
    /// It makes the queries, or their low-rank form if there is a `query_up`.
    query: Projection,
    query_up: Option<(Norm, Projection)>,
    keys: LatentKeys,
    scalable_softmax: Option<ScalableSoftmax>,
    /// For each head: from the nope part of a query to a latent, and from a latent to a value.
    into_latent: Matrix,
    from_latent: Matrix,
    /// From this many tokens on, the latents are expanded.
    expanding_tokens: Option<usize>,
    /// For one chunk: the nope parts, the absorbed queries, and the attention's outputs as latents.
    nope_queries: Rows,
    absorbed_queries: Rows,
    latent_context: Rows,
    context: Rows,
    /// The sigmoid of this multiplies the heads' outputs.
    gate: Option<Projection>,
    output: Projection,
}

impl LatentAttention {
    pub fn load(
        loader: &mut Loader,
        block: usize,
        config: LatentConfig,
        span: AttentionSpan,
    ) -> Result<Self> {
        Self::load_sharing(loader, block, config, span, None)
    }

    /// The same for a block that may have one KV cache together with others. `source` is the first of them, which
    /// makes the keys. All must have the same `config`.
    pub fn load_sharing(
        loader: &mut Loader,
        block: usize,
        config: LatentConfig,
        span: AttentionSpan,
        source: Option<usize>,
    ) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.attn_{part}");
        let keys = &loader.keys;
        let heads = keys.size("attention.head_count", None)?;
        let latent_width = keys.size("attention.kv_lora_rank", None)?;
        // Files with the absorbed matrices give the cache's sizes under the usual keys, and older ones a head's.
        keys.size_in(block, "attention.head_count_kv", Some(1))?;
        let head_width =
            |kind: &str| keys.size(&format!("attention.{kind}_mla"), Some(loader.head_width(kind)?));
        let key_width = head_width("key_length")?;
        let value_width = head_width("value_length")?;
        let Some(nope_width @ 1..) = key_width.checked_sub(config.rope_width) else {
            return keys.refuse("rope.dimension_count", "leaves no part of a key without RoPE");
        };
        let query_rank = match keys.optional::<usize>("attention.q_lora_rank")? {
            None | Some(0) => None,
            Some(_) => Some(keys.size("attention.q_lora_rank", None)?),
        };

        let width = loader.width;
        let mut query_up = None;
        let query = match query_rank {
            None => loader.projection(&name("q"), width, heads * key_width, Buffer::Query)?,
            Some(rank) => {
                let up = loader.projection(&name("q_b"), rank, heads * key_width, Buffer::Query)?;
                query_up = Some((loader.norm(&name("q_a_norm"), rank)?, up));
                loader.projection(&name("q_a"), width, rank, Buffer::Value)?
            }
        };
        let is_older_file = loader.has(&name("kv_b.weight")) && !loader.has(&name("k_b.weight"));
        let [into_latent, from_latent] = if is_older_file {
            split_kv_b(loader, &name("kv_b.weight"), heads, latent_width, nope_width, value_width)?
        } else {
            // Some files, ik_llama.cpp's among them, also keep the matrix that these two were cut from.
            loader.ignore(&name("kv_b.weight"));
            [
                loader.head_matrices(&name("k_b"), [nope_width, latent_width, heads])?,
                loader.head_matrices(&name("v_b"), [latent_width, value_width, heads])?,
            ]
        };

        let shape = AttentionShape::multi_query(heads, latent_width + config.rope_width, latent_width);
        let chunk = CHUNK_TOKENS.min(loader.batch);
        let mut core = AttentionCore::load_sharing(loader, block, shape, chunk, span, query_rank, source)?;
        core.scale = config.score_factor / (key_width as f32).sqrt();
        for matrix in [into_latent, from_latent] {
            loader.backend().reserve(Need::Projection { matrix: matrix.shape, tokens: chunk * heads });
        }
        let matrices = [into_latent.shape, from_latent.shape];
        let may_expand = loader.device() == Device::Cpu && core.dense_cache().is_some();
        let expanding_tokens = ExpandedAttention::fewest_tokens(shape, matrices)
            .filter(|&tokens| may_expand && tokens <= loader.batch);
        if expanding_tokens.is_some() {
            let need = Need::ExpandedAttention { shape, matrices, tokens: loader.batch };
            loader.backend().reserve(need);
        }
        let has_gate = loader.has(&name("gate.weight"));
        Ok(Self {
            gate: has_gate
                .then(|| loader.projection(&name("gate"), width, heads * value_width, Buffer::Gate))
                .transpose()?,
            expanding_tokens,
            rope: config.rope,
            shape,
            core,
            query,
            query_up,
            keys: LatentKeys::load(loader, block, shape, source)?,
            scalable_softmax: ScalableSoftmax::load(loader, &name("ssmax"), heads)?,
            into_latent,
            from_latent,
            nope_queries: loader.scratch_rows(Buffer::QueryNope, chunk, heads * nope_width),
            absorbed_queries: loader.scratch_rows(Buffer::AbsorbedQuery, chunk, heads * shape.key_width),
            latent_context: loader.scratch_rows(Buffer::LatentContext, chunk, heads * latent_width),
            context: loader.scratch(Buffer::Context, heads * value_width),
            output: loader.output_projection(&name("output"), heads * value_width)?,
        })
    }

    /// Attends for a chunk of the batch's `tokens`. The rows of `all` are those of the whole batch.
    fn record_chunk(&self, graph: &mut Graph, caches: &Caches, all: &AttentionRows, tokens: Range<usize>) {
        let AttentionShape { heads, key_width, value_width: latent_width, .. } = self.shape;
        let first_output = all.keys.count - all.output.count;
        let outputs = tokens.start.saturating_sub(first_output)..tokens.end.saturating_sub(first_output);
        let absorbed = self.absorbed_queries.take(outputs.len());
        let latent_context = self.latent_context.take(outputs.len());

        if !outputs.is_empty() {
            let plain = all.queries.slice(outputs.clone()).split(all.queries.width / heads);
            let nope = self.nope_queries.take(outputs.len()).split(self.into_latent.shape.width);
            let absorbed = absorbed.split(key_width);
            graph.copy(plain.columns(0..nope.width), nope.whole());
            graph.copy(plain.columns(nope.width..plain.width), absorbed.columns(latent_width..key_width));
            graph.project_heads(nope, self.into_latent, heads, absorbed);
        }
        let keys = all.keys.slice(tokens.clone());
        let rows = AttentionRows {
            first_token: tokens.start,
            keys,
            values: keys,
            queries: absorbed,
            selected: all.selected.map(|selected| selected.slice(outputs.clone())),
            output: latent_context,
        };
        self.core.attend(graph, caches, rows);
        if !outputs.is_empty() {
            let context = all.output.slice(outputs).split(all.output.width / heads);
            graph.project_heads(latent_context.split(latent_width), self.from_latent, heads, context);
        }
    }
}

impl Layer for LatentAttention {
    fn record(&self, graph: &mut Graph, step: Step) {
        let tokens = step.input.count;
        let query = self.query.take(tokens);
        let (keys, key_heads) = self.keys.record(graph, step.input, query);
        let mut queries = query.output;
        let mut indexer_source = step.input;
        if let Some((norm, up)) = self.query_up {
            let low_rank = query.output;
            graph.rms_norm(low_rank, norm, low_rank);
            graph.project(low_rank, &[up.take(tokens)]);
            queries = up.output.take(tokens);
            indexer_source = low_rank;
        }

        let rows = queries.split(queries.width / self.shape.heads);
        let query_heads = RopeHeads { rows, norm: None, offset: self.into_latent.shape.width };
        match key_heads {
            Some(key_heads) => self.rope.apply(graph, [query_heads, key_heads], queries),
            None => self.rope.apply_to_tokens(graph, query_heads, 0..tokens),
        }
        if let Some(softmax) = &self.scalable_softmax {
            softmax.apply(graph, queries, tokens);
        }
        let selected = self.core.select(graph, step, indexer_source);

        let context = self.context.take(step.output.count);
        let queries = queries.last(context.count);
        let expands = self.expanding_tokens.is_some_and(|fewest| tokens >= fewest)
            && context.count == tokens
            && graph.is_one_run();
        if let Some(cache) = self.core.dense_cache().filter(|_| expands) {
            graph.emit(Op::Sequence(SequenceOp::ExpandedAttention(ExpandedAttention {
                scale: self.core.scale,
                cache: step.caches.paged(cache),
                matrices: [self.into_latent, self.from_latent],
                keys,
                queries,
                output: context,
            })));
        } else {
            let all =
                AttentionRows { first_token: 0, keys, values: keys, queries, selected, output: context };
            for start in (0..tokens).step_by(CHUNK_TOKENS) {
                self.record_chunk(graph, step.caches, &all, start..tokens.min(start + CHUNK_TOKENS));
            }
        }
        if let Some(gate) = self.gate.map(|gate| gate.take(context.count)) {
            graph.project(step.input.last(context.count), &[gate]);
            graph.binary(Binary::Sigmoid, gate.output.whole(), context.whole());
        }
        graph.project(context, &[Projection { output: step.output, ..self.output }]);
    }
}

/// Makes the two absorbed matrices from `kv_b`, the one matrix of older files, in which each head has its rows of
/// keys and then its rows of values.
///
/// The keys' rows must be transposed, and so are rounded again: to Q8_0 if they were quantized.
fn split_kv_b(
    loader: &mut Loader,
    name: &str,
    heads: usize,
    latent_width: usize,
    nope_width: usize,
    value_width: usize,
) -> Result<[Matrix; 2]> {
    let tensor = loader.tensor(name, &[Some(latent_width), Some(heads * (nope_width + value_width))])?;
    let fits_q8_0 = nope_width.is_multiple_of(TensorType::Q8_0.block().0);
    let key_kind = match tensor.kind {
        TensorType::F32 => TensorType::F32,
        kind if kind.is_quantized() && fits_q8_0 => TensorType::Q8_0,
        _ => TensorType::F16,
    };
    let key_shape = MatrixShape { kind: key_kind, width: nope_width, rows: heads * latent_width };
    let value_shape = MatrixShape { kind: tensor.kind, width: latent_width, rows: heads * value_width };
    let mut key_bytes = Vec::new();
    let mut value_bytes = Vec::new();
    if !loader.ledger.is_dry() {
        key_bytes.reserve_exact(key_shape.bytes() as usize);
        value_bytes.reserve_exact(value_shape.bytes() as usize);
        let row_bytes = tensor.kind.bytes_for(latent_width);
        let head_bytes = (nope_width + value_width) * row_bytes;
        let mut stored = vec![0; head_bytes];
        let mut key_rows = vec![0.0; nope_width * latent_width];
        for head in 0..heads {
            let extent = tensor.extent.part((head * head_bytes) as u64, head_bytes as u64);
            loader.files.gguf.read(extent, &mut stored)?;
            let (keys, values) = stored.split_at(nope_width * row_bytes);
            value_bytes.extend(values);
            tensor.kind.dequantize(keys, &mut key_rows);
            let column = |index: usize| key_rows[index..].iter().step_by(latent_width).copied();
            let transposed: Vec<_> = (0..latent_width).flat_map(column).collect();
            match key_kind {
                TensorType::F32 => key_bytes.extend_from_slice(bytemuck::cast_slice(&transposed)),
                TensorType::F16 => {
                    key_bytes.extend(
                        transposed.iter().flat_map(|&value| half::f16::from_f32(value).to_le_bytes()),
                    );
                }
                _ => quantize_q8_0(&transposed, &mut key_bytes),
            }
        }
    }
    Ok([
        loader.derived_matrix(name, key_shape, key_bytes),
        loader.derived_matrix(name, value_shape, value_bytes),
    ])
}
