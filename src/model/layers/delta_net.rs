//! The gated delta net: linear attention whose state has a fixed size, and decays by head.

use super::{Graph, Layer, Recurrence, Step};
use crate::backend::{Binary, Buffer, DeltaShape, Emit, Norm, Op, Projection};
use crate::error::Result;
use crate::model::{Caches, Loader};

pub struct GatedDeltaNet {
    qkv: Projection,
    alpha: Projection,
    beta: Projection,
    gate: Projection,
    recurrence: Recurrence,
    norm: Norm,
    /// How the gates act on the output.
    gating: Binary,
    output: Projection,
}

impl GatedDeltaNet {
    pub fn read_shape(loader: &Loader) -> Result<DeltaShape> {
        let size = |name: &str| loader.keys.size(&format!("ssm.{name}"), None);
        let key_heads = size("group_count")?;
        let value_heads = size("time_step_rank")?;
        let inner = size("inner_size")?;
        let key_width = size("state_size")?;
        let taps = Recurrence::read_taps(loader)?;
        if inner % value_heads != 0 || value_heads % key_heads != 0 {
            let why = "must divide ssm.inner_size, and be a multiple of ssm.group_count";
            return loader.keys.refuse("ssm.time_step_rank", why);
        }
        // Ollama notes that it has put the value heads in llama.cpp's order, in which they take the key heads in turn.
        if loader.keys.optional("ssm.v_head_reordered")? == Some(false) && value_heads != key_heads {
            return loader.keys.refuse("ssm.v_head_reordered", "must be true");
        }
        Ok(DeltaShape { key_heads, value_heads, key_width, value_width: inner / value_heads, taps })
    }

    pub fn load(loader: &mut Loader, block: usize, shape: DeltaShape, gating: Binary) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.{part}");
        let width = loader.width;
        let heads = shape.value_heads;
        let inner = heads * shape.value_width;
        let conv_weights = loader.floats(&name("ssm_conv1d.weight"), &[shape.taps, shape.channels()])?;
        let mut recurrence = Recurrence::new(loader, shape, &conv_weights, heads)?;
        // The converter has already turned `A_log` into `-exp(A_log)`.
        let a = loader.vector(&name("ssm_a"), &[heads])?;
        let dt_bias = loader.vector(&name("ssm_dt.bias"), &[heads])?;
        recurrence.decay_weights = Some([a, dt_bias]);
        Ok(Self {
            qkv: loader.projection_onto(&name("attn_qkv"), width, recurrence.inputs)?,
            alpha: loader.projection_onto(&name("ssm_alpha"), width, recurrence.alphas)?,
            beta: loader.projection_onto(&name("ssm_beta"), width, recurrence.betas)?,
            gate: loader.projection(&name("attn_gate"), width, inner, Buffer::Gate)?,
            recurrence,
            norm: loader.norm(&name("ssm_norm"), shape.value_width)?,
            gating,
            output: loader.output_projection(&name("ssm_out"), inner)?,
        })
    }
}

impl Layer for GatedDeltaNet {
    fn record(&self, graph: &mut Graph, step: Step) {
        let tokens = step.input.count;
        let outputs = step.output.count;
        let projections = [self.qkv, self.alpha, self.beta, self.gate];
        graph.project(step.input, &projections.map(|projection| projection.take(tokens)));
        let context = self.recurrence.record(graph, step.caches, tokens).last(outputs);
        let gates = self.gate.output.take(tokens).last(outputs);
        graph.rms_norm(context, self.norm, context);
        graph.binary(self.gating, gates.whole(), context.whole());
        graph.project(context, &[Projection { output: step.output, ..self.output }]);
    }

    fn roll_back(&self, caches: &Caches) -> Option<Op> {
        Some(self.recurrence.roll_back(caches))
    }
}
