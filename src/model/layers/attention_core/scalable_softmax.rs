//! Scalable softmax (SSMax) keeps attention sharp in a long context. It multiplies each head's queries by
//! `weight * ln(context) + bias`.

use preheat_quant::TensorType;

use crate::backend::{Binary, Buffer, Emit, MatrixShape, Need, Projection, Rows};
use crate::error::Result;
use crate::model::Loader;
use crate::model::graph::Graph;

pub struct ScalableSoftmax {
    log_positions: Rows,
    /// It has a row of a weight and a bias for each head.
    factors: Projection,
}

impl ScalableSoftmax {
    /// It is `None` unless the architecture uses one.
    pub fn load(loader: &mut Loader, name: &str, heads: usize) -> Result<Option<Self>> {
        let Some(log_positions) = loader.log_positions else { return Ok(None) };
        let weights_name = format!("{name}.weight");
        let weights = loader.floats(&weights_name, &[heads])?;
        let biases = loader.floats(&format!("{name}.bias"), &[heads])?;
        let values = weights.into_iter().zip(biases).flat_map(<[f32; 2]>::from);
        let shape = MatrixShape { kind: TensorType::F32, width: log_positions.width, rows: heads };
        let factors = Projection {
            matrix: loader.derived_matrix(&weights_name, shape, values.flat_map(f32::to_le_bytes).collect()),
            scale: 1.0,
            bias: None,
            output: loader.scratch(Buffer::HeadFactors, heads),
        };
        loader.backend().reserve(Need::Projection { matrix: shape, tokens: log_positions.count });
        Ok(Some(Self { log_positions, factors }))
    }

    /// Scales the `queries` of the last of a batch's `tokens`.
    pub fn apply(&self, graph: &mut Graph, queries: Rows, tokens: usize) {
        let factors = self.factors.take(queries.count);
        graph.project(self.log_positions.take(tokens).last(queries.count), &[factors]);
        let heads = queries.split(queries.width / factors.output.width);
        graph.binary(Binary::Multiply, factors.output.split(1).whole(), heads.whole());
    }
}
