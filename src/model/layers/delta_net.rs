//! The gated delta net: a mixer whose memory of a sequence has a fixed size, and decays by head.

use std::ops::Range;

use super::{Layer, Linear, Pass, Projector, Recurrence, Step};
use crate::backend::{Backend, Binary, DeltaShape, Norm};
use crate::error::Result;
use crate::model::{Caches, Loader};

pub struct GatedDeltaNet {
    /// Queries, keys and values together; steps; strengths; the output's gates.
    inputs: [Projector; 4],
    recurrence: Recurrence,
    norm: Norm,
    gating: Binary,
    output: Linear,
}

impl GatedDeltaNet {
    pub fn read_shape(loader: &Loader) -> Result<DeltaShape> {
        let size = |name: &str| loader.keys.size(&format!("ssm.{name}"), None);
        let (key_heads, value_heads, inner) =
            (size("group_count")?, size("time_step_rank")?, size("inner_size")?);
        let (key_width, taps) = (size("state_size")?, Recurrence::read_taps(loader)?);
        if inner % value_heads != 0 || value_heads % key_heads != 0 {
            return loader.keys.refuse(
                "ssm.time_step_rank",
                "must divide ssm.inner_size, and be a multiple of ssm.group_count",
            );
        }
        Ok(DeltaShape { key_heads, value_heads, key_width, value_width: inner / value_heads, taps })
    }

    /// `gating` is how the gates act on the output.
    pub fn load(loader: &mut Loader, block: usize, shape: DeltaShape, gating: Binary) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.{part}");
        let (width, heads, inner) = (loader.width, shape.value_heads, shape.value_heads * shape.value_width);
        let taps = loader.floats(&name("ssm_conv1d.weight"), &[shape.taps, shape.channels()])?;
        let mut recurrence = Recurrence::new(loader, shape, &taps, heads)?;
        // The converter has already made the rates negative.
        recurrence.step_weights =
            Some([loader.vector(&name("ssm_a"), &[heads])?, loader.vector(&name("ssm_dt.bias"), &[heads])?]);
        let [joined, steps, strengths] = recurrence.inputs;
        Ok(Self {
            inputs: [
                loader.projector_onto(&name("attn_qkv"), width, joined)?,
                loader.projector_onto(&name("ssm_alpha"), width, steps)?,
                loader.projector_onto(&name("ssm_beta"), width, strengths)?,
                loader.projector(&name("attn_gate"), width, inner, "ungated")?,
            ],
            recurrence,
            norm: loader.norm(&name("ssm_norm"), shape.value_width)?,
            gating,
            output: loader.linear(&name("ssm_out"), inner, width, loader.batch)?,
        })
    }
}

impl Layer for GatedDeltaNet {
    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()> {
        let (backend, tokens) = (pass.devices.backend(step.device), step.input.count);
        backend.project(step.input, &self.inputs.map(|projector| projector.of(tokens)));
        self.recurrence.forward(backend, step, pass.runs);
        let [mixed, gates] = [self.recurrence.mixed, self.inputs[3].rows]
            .map(|rows| rows.slice(tokens - step.output.count..tokens));
        backend.rms_norm(mixed, self.norm, mixed);
        backend.binary(self.gating, gates.whole(), mixed.whole());
        backend.project(mixed, &[self.output.onto(step.output)]);
        Ok(())
    }

    fn replay(&self, backend: &mut dyn Backend, caches: &Caches, sequence: usize, positions: Range<usize>) {
        self.recurrence.replay(backend, caches, sequence, positions);
    }
}
