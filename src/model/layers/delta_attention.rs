//! Kimi Delta Attention (KDA): a gated delta net in which each value of a key has its own decay.

use super::{Graph, Layer, Recurrence, Step};
use crate::backend::{Binary, Buffer, DeltaShape, Emit, Norm, Op, Projection, Rows, Unary, Vector};
use crate::error::Result;
use crate::model::{Caches, Loader};

pub struct DeltaAttention {
    qkv: [Projection; 3],
    beta: Projection,
    /// The decays go through a low rank, and so do the output's gates if there is a `gate_down`.
    decay_down: Projection,
    decay_up: Projection,
    gate_down: Option<Projection>,
    gate_up: Projection,
    /// What each column is multiplied by on the way to its decay.
    decay_rates: Vector,
    /// The lower bound of a decay's logarithm, if the model has one.
    log_decay_bound: Option<f32>,
    recurrence: Recurrence,
    norm: Norm,
    output: Projection,
}

impl DeltaAttention {
    /// `epsilon` is that of the L2 norm of queries and keys, if it is not that of the model's RMS norms.
    pub fn load(loader: &mut Loader, block: usize, epsilon: Option<f32>) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.{part}");
        let width = loader.width;
        let heads = loader.keys.size("attention.head_count", None)?;
        let head_width = loader.keys.size("kda.head_dim", None)?;
        let inner = heads * head_width;
        let taps = Recurrence::read_taps(loader)?;
        let log_decay_bound = loader.keys.optional("kda.gate_lower_bound")?;

        let shape = DeltaShape {
            key_heads: heads,
            value_heads: heads,
            key_width: head_width,
            value_width: head_width,
            taps,
        };
        let mut conv_weights = Vec::new();
        for part in ["q", "k", "v"] {
            conv_weights
                .extend(loader.floats(&name(&format!("ssm_conv1d_{part}.weight")), &[taps, 1, inner])?);
        }
        let mut recurrence = Recurrence::new(loader, shape, &conv_weights, inner)?;
        recurrence.epsilon = epsilon.unwrap_or(recurrence.epsilon);

        // The converter has already turned `A_log` into `-exp(A_log)`. Some files store that as a column.
        let is_column = loader.files.gguf.tensor(&name("ssm_a")).is_some_and(|rates| rates.shape[0] == 1);
        let stored_shape: &[usize] = if is_column { &[1, heads] } else { &[heads] };
        let head_rates = loader.floats(&name("ssm_a"), stored_shape)?;
        let sign = if log_decay_bound.is_some() { -1.0 } else { 1.0 };
        let rates = head_rates.iter().flat_map(|rate| std::iter::repeat_n(sign * rate, head_width));
        let decay_rates = loader.vector_of(inner, rates.collect());

        let mut decay_up = loader.projection_onto(&name("ssm_f_b"), head_width, recurrence.alphas)?;
        decay_up.bias = Some(loader.vector(&name("ssm_dt.bias"), &[inner])?);
        // These three are copied side by side at once, so they can borrow buffers that are written only later.
        let [query, key, value] =
            loader.qkv(block, [inner; 3], [Buffer::Gate, Buffer::Context, Buffer::Convolved]);
        let (gate_down, gate_up) = if loader.has(&name("ssm_g.weight")) {
            (None, loader.projection(&name("ssm_g"), width, inner, Buffer::Gate)?)
        } else {
            let down = loader.projection(&name("ssm_g_a"), width, head_width, Buffer::GateLowRank)?;
            (Some(down), loader.projection(&name("ssm_g_b"), head_width, inner, Buffer::Gate)?)
        };
        Ok(Self {
            qkv: [query?, key?, value?],
            beta: loader.projection_onto(&name("ssm_beta"), width, recurrence.betas)?,
            decay_down: loader.projection(&name("ssm_f_a"), width, head_width, Buffer::DecayLowRank)?,
            decay_up,
            gate_down,
            gate_up,
            decay_rates,
            log_decay_bound,
            recurrence,
            norm: loader.norm(&name("ssm_norm"), head_width)?,
            output: loader.output_projection(&name("attn_output"), inner)?,
        })
    }

    /// Turns the projected `rows` into decays: `exp(rate * softplus(x))`, or `exp(bound * sigmoid(rate * x))`.
    fn record_decays(&self, graph: &mut Graph, rows: Rows) {
        match self.log_decay_bound {
            None => {
                graph.unary(Unary::Softplus, rows);
                graph.multiply_by_vector(rows, self.decay_rates);
            }
            Some(bound) => {
                graph.multiply_by_vector(rows, self.decay_rates);
                graph.unary(Unary::Sigmoid(bound), rows);
            }
        }
        graph.unary(Unary::Exp, rows);
    }
}

impl Layer for DeltaAttention {
    fn record(&self, graph: &mut Graph, step: Step) {
        let tokens = step.input.count;
        let outputs = step.output.count;
        let [query, key, value] = self.qkv.map(|projection| projection.take(tokens));
        graph.project(step.input, &[query, key, value, self.beta.take(tokens)]);
        let joined = self.recurrence.inputs.take(tokens);
        for (index, part) in [query.output, key.output, value.output].into_iter().enumerate() {
            graph.copy(part.whole(), joined.columns(index * part.width..(index + 1) * part.width));
        }

        let decay_down = self.decay_down.take(tokens);
        let gate_down = self.gate_down.map(|down| down.take(tokens));
        let decay_up = self.decay_up.take(tokens);
        let gate_up = self.gate_up.take(tokens);
        graph.project(step.input, &[decay_down, gate_down.unwrap_or(gate_up)]);
        graph.project(decay_down.output, &[decay_up]);
        if let Some(gate_down) = gate_down {
            graph.project(gate_down.output, &[gate_up]);
        }
        self.record_decays(graph, decay_up.output);

        let context = self.recurrence.record(graph, step.caches, tokens).last(outputs);
        graph.rms_norm(context, self.norm, context);
        graph.binary(Binary::Sigmoid, gate_up.output.last(outputs).whole(), context.whole());
        graph.project(context, &[Projection { output: step.output, ..self.output }]);
    }

    fn roll_back(&self, caches: &Caches) -> Option<Op> {
        Some(self.recurrence.roll_back(caches))
    }
}
