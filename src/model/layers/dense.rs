//! A gated feed-forward network that every token goes through.

use super::{Graph, Layer, Step};
use crate::backend::{Activation, Emit, Gated, Matrix, Need};
use crate::error::Result;
use crate::model::Loader;

pub struct DenseFfn {
    pub(super) matrices: Gated<Matrix>,
    pub(super) activation: Activation,
}

impl DenseFfn {
    /// Loads `blk.N.ffn_gate`, `ffn_up` and `ffn_down`, with `suffix` after each name. Gate and up may be fused.
    pub fn load(loader: &mut Loader, block: usize, suffix: &str, activation: Activation) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.ffn_{part}{suffix}");
        let width = loader.width;
        let fused = name("gate_up");
        let [gate, up] = if loader.has(&format!("{fused}.weight")) {
            let inner = loader.rows_of(&fused, width)?.div_ceil(2);
            [0..inner, inner..2 * inner].map(|part| loader.matrix(&fused, width, 2 * inner, part))
        } else {
            let inner = loader.rows_of(&name("gate"), width)?;
            ["gate", "up"].map(|part| loader.matrix(&name(part), width, inner, 0..inner))
        };
        let gate = gate?;
        let up = up?;
        let down = loader.matrix(&name("down"), gate.shape.rows, width, 0..width)?;
        let matrices = Gated { gate, up, down };
        let need = Need::FeedForward { matrices: matrices.map(|matrix| matrix.shape), tokens: loader.batch };
        loader.backend().reserve(need);
        Ok(Self { matrices, activation })
    }
}

impl Layer for DenseFfn {
    fn record(&self, graph: &mut Graph, step: Step) {
        graph.feed_forward(step.input, self.matrices, self.activation, step.output);
    }
}
