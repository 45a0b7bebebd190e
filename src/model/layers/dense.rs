//! A feed-forward network that every token goes through.

use super::{FfnConfig, Graph, Layer, Step};
use crate::backend::{Activation, Emit, FeedForward, Gated, Matrix, Need, Op, Vector};
use crate::error::Result;
use crate::model::Loader;

pub struct DenseFfn {
    pub(super) matrices: Gated<Matrix>,
    pub(super) activation: Activation,
    biases: Gated<Option<Vector>>,
}

impl DenseFfn {
    /// Loads `blk.N.ffn_gate`, `ffn_up` and `ffn_down`, with `suffix` after each name. Gate and up may be fused.
    pub fn load(loader: &mut Loader, block: usize, suffix: &str, config: FfnConfig) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.ffn_{part}{suffix}");
        let width = loader.width;
        let is_fused = loader.has(&format!("{}.weight", name("gate_up")));
        let names = matrix_names(config.is_gated, is_fused).map(name);
        let first_rows = loader.rows_of(&names.gate, width)?;
        let inner = if is_fused { first_rows.div_ceil(2) } else { first_rows };
        let (stored_rows, up_start) = if is_fused { (2 * inner, inner) } else { (inner, 0) };
        let gate = loader.matrix(&names.gate, width, stored_rows, 0..inner)?;
        let up = match config.is_gated {
            true => loader.matrix(&names.up, width, stored_rows, up_start..stored_rows)?,
            false => gate.without_rows(),
        };
        let down = loader.matrix(&names.down, inner, width, 0..width)?;

        let mut activation = config.dense_activation();
        for (scale, name) in activation.scales.iter_mut().zip([&names.gate, &names.up, &names.down]) {
            *scale = loader.matrix_scale(name)?;
        }
        let mut biases = Gated::default();
        // The kernels have no biases for a shared expert.
        if !config.is_gated && suffix.is_empty() {
            let first_bias = loader.optional_floats(&format!("{}.bias", names.gate), &[inner])?;
            biases.gate =
                first_bias.map(|bias| loader.vector_of(inner, unscaled(bias, &activation.scales[..1])));
            biases.down = loader.optional_vector(&format!("{}.bias", names.down), &[width])?;
        }
        let matrices = Gated { gate, up, down };
        let need = Need::FeedForward { matrices: matrices.map(|matrix| matrix.shape), tokens: loader.batch };
        loader.backend().reserve(need);
        Ok(Self { matrices, activation, biases })
    }

    /// Loads a routed block's shared expert, if it has one.
    pub(super) fn load_shared(loader: &mut Loader, block: usize, config: FfnConfig) -> Result<Option<Self>> {
        let has_one = loader.has(&format!("blk.{block}.ffn_down_shexp.weight"));
        has_one.then(|| Self::load(loader, block, "_shexp", config)).transpose()
    }
}

/// What a file calls each matrix of a network. An [ungated](Gated) one has its only first matrix under `up`.
pub(super) fn matrix_names(is_gated: bool, is_fused: bool) -> Gated<&'static str> {
    match (is_gated, is_fused) {
        (false, _) => Gated { gate: "up", up: "up", down: "down" },
        (true, true) => Gated { gate: "gate_up", up: "gate_up", down: "down" },
        (true, false) => Gated { gate: "gate", up: "up", down: "down" },
    }
}

/// Divides equal parts of `biases` by their matrices' `scales`. A file means a bias to be added after the scale, and
/// the kernels of networks add it before.
pub(super) fn unscaled(mut biases: Vec<f32>, scales: &[f32]) -> Vec<f32> {
    let rows = biases.len() / scales.len().max(1);
    for (part, scale) in biases.chunks_mut(rows.max(1)).zip(scales) {
        part.iter_mut().for_each(|bias| *bias /= scale);
    }
    biases
}

impl Layer for DenseFfn {
    fn record(&self, graph: &mut Graph, Step { input, output, .. }: Step) {
        let Self { matrices, biases, activation } = *self;
        graph.emit(Op::FeedForward(FeedForward { input, matrices, biases, activation, output }));
    }
}
