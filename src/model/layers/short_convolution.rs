//! LFM2's short convolution, which mixes a token with the few before it, between two gates.

use super::{Convolution, Graph, Layer, Step};
use crate::backend::{Binary, Buffer, Emit, Projection};
use crate::error::Result;
use crate::model::Loader;

pub struct ShortConvolution {
    /// The parts of `in_proj`: the gates of the input, the gates of the output, and the values.
    projections: [Projection; 3],
    convolution: Convolution,
    output: Projection,
}

impl ShortConvolution {
    pub fn load(loader: &mut Loader, block: usize) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.shortconv.{part}");
        let width = loader.width;
        let taps = loader.keys.size("shortconv.l_cache", None)?;
        let [input_gates, output_gates, values] = [(0, Buffer::Key), (1, Buffer::Gate), (2, Buffer::Value)]
            .map(|(part, buffer)| {
                let output = loader.scratch(buffer, width);
                loader.part_of_projection(&name("in_proj"), width, 3 * width, part * width, output)
            });
        Ok(Self {
            projections: [input_gates?, output_gates?, values?],
            convolution: Convolution::load(loader, &name("conv.weight"), [taps, width], 1)?,
            output: loader.output_projection(&name("out_proj"), width)?,
        })
    }
}

impl Layer for ShortConvolution {
    fn record(&self, graph: &mut Graph, step: Step) {
        let outputs = step.output.count;
        let projections = self.projections.map(|projection| projection.take(step.input.count));
        graph.project(step.input, &projections);
        let [input_gates, output_gates, values] = projections.map(|projection| projection.output);
        graph.binary(Binary::Multiply, input_gates.whole(), values.whole());
        let convolved = self.convolution.record(graph, step.caches, values).last(outputs);
        graph.binary(Binary::Multiply, output_gates.last(outputs).whole(), convolved.whole());
        graph.project(convolved, &[Projection { output: step.output, ..self.output }]);
    }
}
