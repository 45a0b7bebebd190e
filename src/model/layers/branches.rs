//! Two layers side by side on the same residual stream, each between norms of its own.

use super::{Graph, Layer, Step};
use crate::backend::{Emit, Norm, Rows};

/// The first layer takes the step's input. Neither may have a lookup table or a recurrent state.
pub struct Branches<A, B> {
    pub first: A,
    pub second: B,
    pub second_input_norm: Norm,
    pub output_norms: [Norm; 2],
    pub first_output: Rows,
}

impl<A: Layer, B: Layer> Layer for Branches<A, B> {
    fn record(&self, graph: &mut Graph, step: Step) {
        let first = self.first_output.take(step.output.count);
        self.first.record(graph, Step { output: first, ..step });
        graph.rms_norm(first, self.output_norms[0], first);

        graph.rms_norm(step.residual, self.second_input_norm, step.input);
        self.second.record(graph, step);
        graph.rms_norm(step.output, self.output_norms[1], step.output);
        graph.add_scaled(step.output, first, 1.0);
    }
}
