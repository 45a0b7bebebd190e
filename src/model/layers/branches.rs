//! Two layers side by side on the same stream, each between norms of its own.

use super::{Layer, Pass, Step};
use crate::backend::{Norm, Rows};
use crate::error::Result;

/// The first takes the step's input.
pub struct Branches<A, B> {
    pub first: A,
    pub second: B,
    pub second_input_norm: Norm,
    pub output_norms: [Norm; 2],
    pub first_output: Rows,
}

impl<A: Layer, B: Layer> Layer for Branches<A, B> {
    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()> {
        let first = self.first_output.take(step.output.count);
        self.first.forward(pass, Step { output: first, ..step })?;
        let backend = pass.devices.backend(step.device);
        backend.rms_norm(first, self.output_norms[0], first);
        backend.rms_norm(step.residual, self.second_input_norm, step.input);
        self.second.forward(pass, step)?;
        let backend = pass.devices.backend(step.device);
        backend.rms_norm(step.output, self.output_norms[1], step.output);
        backend.add_scaled(step.output, first, 1.0);
        Ok(())
    }
}
