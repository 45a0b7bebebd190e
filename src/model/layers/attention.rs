//! Grouped-query attention with RoPE.

use super::{AttentionCore, AttentionRows, AttentionSpan, Graph, Layer, Rope, SharedKv, Step};
use crate::backend::{
    AttentionShape, Binary, Buffer, Emit, Norm, Project, Projection, RopeHeads, Rows, Unary,
};
use crate::error::{Result, fail};
use crate::model::Loader;

/// How queries and keys are normalized before RoPE.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HeadNorms {
    None,
    /// Each head by itself.
    Each,
    /// Each head by itself, without weights.
    Plain,
    /// All of a token's heads together.
    Together,
}

/// The function of a gate that `attn_gate` projects from the layer's input, for each head or each of its outputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutputGate {
    Sigmoid,
    Softplus,
}

#[derive(Clone, Copy)]
pub struct AttentionConfig {
    pub rope: Rope,
    /// The scores' scale, in place of one over the root of a key's width. One in the metadata overrides both.
    pub scale: Option<f32>,
    pub norms: HeadNorms,
    /// Whether each head of the values is normalized, without weights. A layer with no matrix of values then takes
    /// them from its keys, before their norm.
    pub normalizes_values: bool,
    /// Whether each head of the queries is followed by a gate for its output.
    pub gated: bool,
    /// A gate with a matrix of its own, in the place of those.
    pub output_gate: Option<OutputGate>,
    pub sinks: bool,
    pub span: AttentionSpan,
}

impl AttentionConfig {
    pub fn new(rope: Rope) -> Self {
        Self {
            rope,
            scale: None,
            norms: HeadNorms::None,
            normalizes_values: false,
            gated: false,
            output_gate: None,
            sinks: false,
            span: AttentionSpan::Dense { window: None },
        }
    }

    /// For a model whose blocks with a sliding window have the `local` RoPE, and whose others have the `global` one.
    pub fn windowed(window: Option<usize>, local: Rope, global: Rope) -> Self {
        let rope = if window.is_some() { local } else { global };
        Self { span: AttentionSpan::Dense { window }, ..Self::new(rope) }
    }
}

pub struct Attention {
    config: AttentionConfig,
    shape: AttentionShape,
    core: AttentionCore,
    query: Projection,
    /// It is `None` if the layer shares an earlier one's keys and values.
    key: Option<Projection>,
    /// It is `None` then too, and if the values come from the keys.
    value: Option<Projection>,
    gate: Option<Projection>,
    /// If gates lie between the projected queries: room for the queries alone.
    ungated_queries: Option<Rows>,
    values: Rows,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    value_norm: Option<Norm>,
    context: Rows,
    output: Projection,
}

impl Attention {
    pub fn load(loader: &mut Loader, block: usize, config: AttentionConfig) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.attn_{part}");
        let shape = read_shape(loader, block, config.rope.style.suffix)?;
        let scale = loader.keys.factor("attention.scale")?.or(config.scale);
        let query_rows = shape.heads * shape.key_width;
        let key_rows = shape.kv_heads * shape.key_width;
        let value_rows = shape.kv_heads * shape.value_width;

        let has_values = loader.has(&name("qkv.weight")) || loader.has(&name("v.weight"));
        let values_from_keys = config.normalizes_values && !has_values && key_rows == value_rows;
        let sizes = [if config.gated { 2 * query_rows } else { query_rows }, key_rows, value_rows];
        let has_own_keys = !matches!(config.span, AttentionSpan::SharedKv(_));
        if !has_own_keys {
            // Some files keep the tensors that the layer would have needed without sharing.
            for part in ["k.", "v.", "k_norm."] {
                loader.ignore(&name(part));
            }
        }
        let mut part_of_qkv = |index, buffer| loader.part_of_qkv(block, sizes, index, buffer);
        let query = part_of_qkv(0, Buffer::Query)?;
        let key = has_own_keys.then(|| part_of_qkv(1, Buffer::Key)).transpose()?;
        let value = (has_own_keys && !values_from_keys).then(|| part_of_qkv(2, Buffer::Value)).transpose()?;
        let gate = config.output_gate.map(|_| load_gate(loader, &name("gate"), shape)).transpose()?;

        let mut head_norm = |part: &str, all_heads: usize| match config.norms {
            HeadNorms::None => Ok(None),
            HeadNorms::Each => loader.norm(&name(part), shape.key_width).map(Some),
            HeadNorms::Plain => loader.plain_norm(shape.key_width).map(Some),
            HeadNorms::Together => loader.norm(&name(part), all_heads).map(Some),
        };
        let query_norm = head_norm("q_norm", query_rows)?;
        let key_norm = if has_own_keys { head_norm("k_norm", key_rows)? } else { None };
        let normalizes_values = config.normalizes_values && has_own_keys;
        let value_scale = loader.keys.factor("attention.value_scale")?.unwrap_or(1.0);
        if config.gated && shape.value_width != shape.key_width {
            return loader
                .keys
                .refuse("attention.value_length", "must equal that of the keys, as its gates do");
        }

        let mut core = AttentionCore::load(loader, block, shape, loader.batch, config.span, None)?;
        core.scale = scale.unwrap_or(core.scale);
        if config.sinks {
            core.sinks = Some(loader.vector(&name("sinks.weight"), &[shape.heads])?);
        }
        let context = loader.scratch(Buffer::Context, shape.heads * shape.value_width);
        Ok(Self {
            config,
            shape,
            core,
            query,
            key,
            value,
            gate,
            ungated_queries: config.gated.then(|| loader.scratch(Buffer::Gate, query_rows)),
            values: loader.scratch(Buffer::Value, value_rows),
            query_norm,
            key_norm,
            value_norm: normalizes_values.then(|| loader.plain_norm(shape.value_width)).transpose()?,
            context,
            output: loader.output_projection(&name("output"), context.width)?.scaled(value_scale),
        })
    }

    /// What later layers need to share its KV cache, if it is their source. It must be the layer that was loaded last.
    pub fn shared_kv(&self, loader: &Loader) -> Option<SharedKv> {
        self.core.shared_kv(loader)
    }

    /// Prepares queries or keys for RoPE. A norm of each head is left to RoPE's kernel, which fuses it.
    fn rope_heads(&self, graph: &mut Graph, rows: Rows, mut norm: Option<Norm>) -> RopeHeads {
        if self.config.norms == HeadNorms::Together
            && let Some(norm) = norm.take()
        {
            graph.rms_norm(rows, norm, rows);
        }
        RopeHeads { rows: rows.split(self.shape.key_width), norm, offset: 0 }
    }
}

fn load_gate(loader: &mut Loader, name: &str, shape: AttentionShape) -> Result<Projection> {
    let is_per_head = loader.rows_of(name, loader.width)? == shape.heads;
    let rows = if is_per_head { shape.heads } else { shape.heads * shape.value_width };
    loader.projection(name, loader.width, rows, Buffer::Gate)
}

fn read_shape(loader: &Loader, block: usize, suffix: &str) -> Result<AttentionShape> {
    let heads = loader.keys.size_in(block, "attention.head_count", None)?;
    let kv_heads = loader.keys.size_in(block, "attention.head_count_kv", Some(heads))?;
    if heads % kv_heads != 0 {
        fail!(Model, "the model's {heads} heads cannot share {kv_heads} keys evenly; convert it again");
    }
    let key_width = loader.head_width(&format!("key_length{suffix}"))?;
    let value_width = loader.head_width(&format!("value_length{suffix}"))?;
    Ok(AttentionShape { heads, kv_heads, key_width, value_width, values_in_keys: false })
}

impl Attention {
    /// Projects the layer's input, and returns the queries, the keys and the values, ready to attend.
    fn record_inputs(&self, graph: &mut Graph, step: Step) -> [Rows; 3] {
        let tokens = step.input.count;
        let head_width = self.shape.key_width;
        let rope = self.config.rope;
        let mut projections = [self.query; Project::MAX_MATRICES];
        let present = [Some(self.query), self.key, self.value, self.gate].into_iter().flatten();
        let count = projections.iter_mut().zip(present).map(|(cell, own)| *cell = own.take(tokens)).count();
        graph.project(step.input, &projections[..count]);

        let projected_queries = self.query.output.take(tokens);
        let Some(key) = self.key else {
            let heads = self.rope_heads(graph, projected_queries, self.query_norm);
            rope.apply_to_tokens(graph, heads, step.first_token..step.first_token + tokens);
            return [projected_queries; 3];
        };
        let keys = key.output.take(tokens);
        let values = self.values.take(tokens);
        if let Some(norm) = self.value_norm {
            let source = if self.value.is_some() { values } else { keys };
            graph.rms_norm(source, norm, values);
        }
        let mut queries = projected_queries;
        if let Some(ungated) = self.ungated_queries {
            queries = ungated.take(tokens);
            let with_gates = projected_queries.split(2 * head_width);
            graph.copy(with_gates.columns(0..head_width), queries.split(head_width).whole());
        }
        let query_heads = self.rope_heads(graph, queries, self.query_norm);
        let key_heads = self.rope_heads(graph, keys, self.key_norm);
        rope.apply(graph, [query_heads, key_heads], queries);
        [queries, keys, values]
    }

    /// Multiplies the heads' outputs by any gates. The batch has so many `tokens`, of which the last have an output.
    fn record_gates(&self, graph: &mut Graph, tokens: usize, context: Rows) {
        let head_width = self.shape.value_width;
        if self.config.gated {
            let with_gates = self.query.output.take(tokens).last(context.count).split(2 * head_width);
            let gates = with_gates.columns(head_width..2 * head_width);
            graph.binary(Binary::Sigmoid, gates, context.split(head_width).whole());
        }
        let Some(gate) = self.gate else { return };
        let gates = gate.output.take(tokens).last(context.count);
        let mut function = Binary::Sigmoid;
        if self.config.output_gate == Some(OutputGate::Softplus) {
            graph.unary(Unary::Softplus, gates);
            function = Binary::Multiply;
        }
        graph.binary(
            function,
            gates.split(gates.width / self.shape.heads).whole(),
            context.split(head_width).whole(),
        );
    }
}

impl Layer for Attention {
    fn record(&self, graph: &mut Graph, step: Step) {
        let selected = self.core.select(graph, step, step.input);
        let [queries, keys, values] = self.record_inputs(graph, step);
        let context = self.context.take(step.output.count);
        let queries = queries.last(context.count);
        let first_token = step.first_token;
        let rows = AttentionRows { first_token, keys, values, queries, selected, output: context };
        self.core.attend(graph, step.caches, rows);
        self.record_gates(graph, step.input.count, context);
        graph.project(context, &[Projection { output: step.output, ..self.output }]);
    }
}
