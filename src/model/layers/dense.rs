//! A gated feed-forward network that every token goes through.

use super::{Layer, Pass, Step};
use crate::backend::{Activation, Backend, Gated, Matrix, Need, Rows};
use crate::error::Result;
use crate::model::Loader;

pub struct DenseFfn {
    matrices: Gated<Matrix>,
    activation: Activation,
}

impl DenseFfn {
    /// Loads `blk.N.ffn_gate` and its fellows, with `suffix` after each name. Gate and up may be fused.
    pub fn load(loader: &mut Loader, block: usize, suffix: &str, activation: Activation) -> Result<Self> {
        let width = loader.width;
        let [gate, up, fused, down] =
            ["gate", "up", "gate_up", "down"].map(|part| format!("blk.{block}.ffn_{part}{suffix}"));
        let (gate, up) = if loader.has(&format!("{fused}.weight")) {
            let inner = loader.rows_of(&fused, width)?.div_ceil(2);
            (
                loader.matrix(&fused, width, 2 * inner, 0..inner)?,
                loader.matrix(&fused, width, 2 * inner, inner..2 * inner)?,
            )
        } else {
            let inner = loader.rows_of(&gate, width)?;
            (loader.matrix(&gate, width, inner, 0..inner)?, loader.matrix(&up, width, inner, 0..inner)?)
        };
        let matrices = Gated { gate, up, down: loader.matrix(&down, gate.shape.rows, width, 0..width)? };
        let tokens = loader.batch;
        loader.backend().reserve(Need::FeedForward { matrices: matrices.map(|matrix| matrix.shape), tokens });
        Ok(Self { matrices, activation })
    }

    pub fn apply(&self, backend: &mut dyn Backend, input: Rows, output: Rows) {
        backend.feed_forward(input, self.matrices, self.activation, output);
    }
}

impl Layer for DenseFfn {
    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()> {
        self.apply(pass.devices.backend(step.device), step.input, step.output);
        Ok(())
    }
}
