//! Kimi's delta attention: a delta net in which each value of a key has its own decay.

use std::ops::Range;

use super::{Layer, Linear, Pass, Projector, Recurrence, Step};
use crate::backend::{Backend, Binary, DeltaShape, Map, Norm};
use crate::error::Result;
use crate::model::{Caches, Loader};

pub struct DeltaAttention {
    /// Queries, keys, values and strengths.
    inputs: [Projector; 4],
    /// The steps and the output's gates each come through a narrow waist.
    waists: [Projector; 2],
    widened: [Projector; 2],
    /// From steps to decays.
    decaying: [Map; 3],
    recurrence: Recurrence,
    norm: Norm,
    output: Linear,
}

impl DeltaAttention {
    /// `epsilon` is that of the length of queries and keys, if it is not that of the model's norms.
    pub fn load(loader: &mut Loader, block: usize, epsilon: Option<f32>) -> Result<Self> {
        let (keys, width, name) = (&loader.keys, loader.width, |part: &str| format!("blk.{block}.{part}"));
        let (heads, head) = (keys.size("attention.head_count", None)?, keys.size("kda.head_dim", None)?);
        let (inner, taps, floor) =
            (heads * head, Recurrence::read_taps(loader)?, keys.optional("kda.gate_lower_bound")?);
        let shape =
            DeltaShape { key_heads: heads, value_heads: heads, key_width: head, value_width: head, taps };
        let mut by_channel = Vec::new();
        for part in ["q", "k", "v"] {
            by_channel.extend(loader.floats(&name(&format!("ssm_conv1d_{part}.weight")), &[taps, 1, inner])?);
        }
        let mut recurrence = Recurrence::new(loader, shape, &by_channel, inner)?;
        recurrence.epsilon = epsilon.unwrap_or(recurrence.epsilon);

        // The converter has already made the rates negative, and in some files a column.
        let is_column = loader.files.gguf.tensor(&name("ssm_a")).is_some_and(|rates| rates.shape[0] == 1);
        let rates = loader.floats(&name("ssm_a"), &[1, heads][usize::from(!is_column)..])?;
        let sign = if floor.is_some() { -1.0 } else { 1.0 };
        let rates = rates.iter().flat_map(|rate| std::iter::repeat_n(sign * rate, head));
        let rates = Map::Weigh(loader.vector_of(inner, rates.collect()));
        let mut steps = loader.projector_onto(&name("ssm_f_b"), head, recurrence.inputs[1])?;
        steps.linear.bias = Some(loader.vector(&name("ssm_dt.bias"), &[inner])?);
        let [queries, keys, values] = loader.qkv(block, [inner; 3], ["ungated", "mixed", "convolved"]);
        Ok(Self {
            inputs: [
                queries?,
                keys?,
                values?,
                loader.projector_onto(&name("ssm_beta"), width, recurrence.inputs[2])?,
            ],
            waists: [
                loader.projector(&name("ssm_f_a"), width, head, "step waist")?,
                loader.projector(&name("ssm_g_a"), width, head, "gate waist")?,
            ],
            widened: [steps, loader.projector(&name("ssm_g_b"), head, inner, "ungated")?],
            decaying: floor
                .map_or([Map::Softplus, rates, Map::Exp], |floor| [rates, Map::Sigmoid(floor), Map::Exp]),
            recurrence,
            norm: loader.norm(&name("ssm_norm"), head)?,
            output: loader.linear(&name("attn_output"), inner, width, loader.batch)?,
        })
    }
}

impl Layer for DeltaAttention {
    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()> {
        let (backend, tokens) = (pass.devices.backend(step.device), step.input.count);
        let (inputs, joined) =
            (self.inputs.map(|input| input.of(tokens)), self.recurrence.inputs[0].take(tokens));
        backend.project(step.input, &inputs);
        for (index, part) in inputs[..3].iter().map(|input| input.output).enumerate() {
            backend.binary(
                Binary::Copy,
                part.whole(),
                joined.columns(index * part.width..(index + 1) * part.width),
            );
        }
        backend.project(step.input, &self.waists.map(|waist| waist.of(tokens)));
        for (waist, widened) in self.waists.iter().zip(self.widened) {
            backend.project(waist.rows.take(tokens), &[widened.of(tokens)]);
        }
        self.decaying.iter().for_each(|&map| backend.map(map, self.widened[0].rows.take(tokens)));
        self.recurrence.forward(backend, step, pass.runs);
        let [mixed, gates] = [self.recurrence.mixed, self.widened[1].rows]
            .map(|rows| rows.slice(tokens - step.output.count..tokens));
        backend.rms_norm(mixed, self.norm, mixed);
        backend.binary(Binary::Sigmoid, gates.whole(), mixed.whole());
        backend.project(mixed, &[self.output.onto(step.output)]);
        Ok(())
    }

    fn replay(&self, backend: &mut dyn Backend, caches: &Caches, sequence: usize, positions: Range<usize>) {
        self.recurrence.replay(backend, caches, sequence, positions);
    }
}
