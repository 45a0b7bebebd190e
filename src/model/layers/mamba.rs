//! Mamba-2: a state-space layer, which is linear attention whose state decays by head.

use super::{Graph, Layer, Recurrence, Step};
use crate::backend::{Binary, Buffer, Emit, Norm, Op, Projection, Vector};
use crate::error::Result;
use crate::model::{Caches, Loader};

pub struct Mamba {
    /// The parts of `ssm_in`: the output's gates, the convolution's inputs, and the time steps.
    projections: [Projection; 3],
    recurrence: Recurrence,
    /// The heads that share their keys are normalized together.
    norm: Norm,
    /// With several such groups, the norm has no weights, since each group has its own here.
    group_weights: Option<Vector>,
    output: Projection,
}

impl Mamba {
    pub fn load(loader: &mut Loader, block: usize) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.ssm_{part}");
        let shape = Recurrence::read_shape(loader)?;
        let groups = shape.key_heads;
        let heads = shape.value_heads;
        let inner = heads * shape.value_width;
        let channels = shape.channels();

        let conv_weights = loader.floats(&name("conv1d.weight"), &[shape.taps, channels])?;
        let conv_biases = match loader.optional_vector(&name("conv1d.bias"), &[channels])? {
            Some(biases) => biases,
            None => loader.vector_of(channels, vec![0.0; channels]),
        };
        let mut recurrence = Recurrence::with_widths(loader, shape, &conv_weights, [heads, 0])?;
        // The converter has already turned `A_log` into `-exp(A_log)`.
        let a = loader.vector(&name("a"), &[1, heads])?;
        recurrence.decay_weights = Some([a, loader.vector(&name("dt.bias"), &[heads])?]);
        recurrence.mamba_weights = Some([conv_biases, loader.vector(&name("d"), &[1, heads])?]);
        recurrence.is_grouped = true;

        let gates = loader.scratch(Buffer::Gate, inner);
        let rows = inner + channels + heads;
        let [gates, inputs, steps] =
            [(0, gates), (inner, recurrence.inputs), (rows - heads, recurrence.alphas)].map(
                |(first, output)| loader.part_of_projection(&name("in"), loader.width, rows, first, output),
            );

        let weights = loader.floats(&name("norm.weight"), &[inner / groups, groups])?;
        let (norm, group_weights) = match groups {
            1 => (loader.norm_with(inner, weights)?, None),
            _ => (loader.plain_norm(inner / groups)?, Some(loader.vector_of(inner, weights))),
        };
        Ok(Self {
            projections: [gates?, inputs?, steps?],
            recurrence,
            norm,
            group_weights,
            output: loader.output_projection(&name("out"), inner)?,
        })
    }
}

impl Layer for Mamba {
    fn record(&self, graph: &mut Graph, step: Step) {
        let tokens = step.input.count;
        let outputs = step.output.count;
        let projections @ [gates, ..] = self.projections.map(|projection| projection.take(tokens));
        graph.project(step.input, &projections);
        let context = self.recurrence.record(graph, step.caches, tokens).last(outputs);
        graph.binary(Binary::Silu, gates.output.last(outputs).whole(), context.whole());
        graph.rms_norm(context, self.norm, context);
        if let Some(weights) = self.group_weights {
            graph.multiply_by_vector(context, weights);
        }
        graph.project(context, &[Projection { output: step.output, ..self.output }]);
    }

    fn roll_back(&self, caches: &Caches) -> Option<Op> {
        Some(self.recurrence.roll_back(caches))
    }
}
