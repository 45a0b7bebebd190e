//! The gated delta net: a mixer whose memory of a sequence has a fixed size.

use super::{Layer, Linear, Pass, Piece, Projector, Step};
use crate::backend::{Blend, DeltaNet, DeltaShape, Need, Norm, Rows, Vector};
use crate::error::Result;
use crate::model::Loader;
use crate::model::memory::Memory;

pub struct GatedDeltaNet {
    shape: DeltaShape,
    /// Queries, keys and values together; the output's gates; steps; strengths.
    inputs: [Projector; 4],
    taps: Vector,
    rates: Vector,
    step_biases: Vector,
    convolved: Rows,
    mixed: Rows,
    norm: Norm,
    output: Linear,
}

impl GatedDeltaNet {
    pub fn read_shape(loader: &Loader) -> Result<DeltaShape> {
        let size = |name: &str| loader.keys.size(&format!("ssm.{name}"), None);
        let (key_heads, value_heads, inner) =
            (size("group_count")?, size("time_step_rank")?, size("inner_size")?);
        let (key_width, taps) = (size("state_size")?, size("conv_kernel")?);
        if inner % value_heads != 0 || value_heads % key_heads != 0 {
            return loader.keys.refuse(
                "ssm.time_step_rank",
                "must divide ssm.inner_size, and be a multiple of ssm.group_count",
            );
        } else if taps > DeltaShape::MAX_TAPS {
            return loader
                .keys
                .refuse("ssm.conv_kernel", format_args!("is above the limit of {}", DeltaShape::MAX_TAPS));
        }
        Ok(DeltaShape { key_heads, value_heads, key_width, value_width: inner / value_heads, taps })
    }

    pub fn load(loader: &mut Loader, block: usize, shape: DeltaShape) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.{part}");
        let (width, heads, channels) = (loader.width, shape.value_heads, shape.channels());
        let by_channel = loader.floats(&name("ssm_conv1d.weight"), &[shape.taps, channels])?;
        let by_tap = (0..shape.taps).flat_map(|tap| by_channel.iter().skip(tap).step_by(shape.taps).copied());
        let mixed = loader.scratch("mixed", heads * shape.value_width);
        loader.backend().reserve(Need::DeltaNet(shape));
        Ok(Self {
            shape,
            inputs: [
                loader.projector(&name("attn_qkv"), width, channels, "q")?,
                loader.projector(&name("attn_gate"), width, mixed.width, "ungated")?,
                loader.projector(&name("ssm_alpha"), width, heads, "k")?,
                loader.projector(&name("ssm_beta"), width, heads, "v")?,
            ],
            taps: loader.vector_of(shape.taps * channels, by_tap.collect()),
            // The converter has already made these negative.
            rates: loader.vector(&name("ssm_a"), &[heads])?,
            step_biases: loader.vector(&name("ssm_dt.bias"), &[heads])?,
            convolved: loader.scratch("convolved", channels),
            mixed,
            norm: loader.norm(&name("ssm_norm"), shape.value_width)?,
            output: loader.linear(&name("ssm_out"), mixed.width, width, loader.batch)?,
        })
    }
}

impl Layer for GatedDeltaNet {
    fn memory(&self) -> Option<Memory> {
        Some(Memory::Recurrent(self.shape))
    }

    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()> {
        let (backend, tokens) = (pass.devices.backend(step.device), step.input.count);
        let projections = self.inputs.map(|projector| projector.of(tokens));
        backend.project(step.input, &projections);
        let [inputs, gates, steps, strengths] = projections.map(|projection| projection.output);
        for Piece { run, rows, .. } in step.pieces(pass.runs, usize::MAX) {
            let [inputs, steps, strengths, convolved, output] =
                [inputs, steps, strengths, self.convolved, self.mixed].map(|all| all.slice(rows.clone()));
            backend.delta_net(&DeltaNet {
                shape: self.shape,
                cache: step.cache().cache,
                sequence: run.sequence,
                is_start: run.position == 0,
                taps: self.taps,
                rates: self.rates,
                step_biases: self.step_biases,
                epsilon: self.norm.epsilon,
                inputs,
                steps,
                strengths,
                convolved,
                output,
            });
        }
        let [mixed, gates] = [self.mixed, gates].map(|rows| rows.slice(tokens - step.output.count..tokens));
        backend.rms_norm(mixed, self.norm, mixed);
        backend.blend(Blend::Silu, gates.whole(), mixed.whole());
        backend.project(mixed, &[self.output.onto(step.output)]);
        Ok(())
    }
}
