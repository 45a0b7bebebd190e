//! The router, which scores a layer's experts for each token.

use super::MoeOp;
use crate::backend::{Backend, Emit, HostAccess, Norm, Projection, RoutingRule, Rows};
use crate::error::Result;

pub struct Router {
    /// The norm that makes its input from the residual stream.
    pub norm: Option<Norm>,
    /// Whether that is the layer's norm too, so that it can use the layer's input.
    pub shares_input: bool,
    /// It gives a score for each expert.
    pub projection: Projection,
    pub rule: RoutingRule,
    pub hash_table: Option<HashTable>,
}

/// Hash routing: a table gives each token its experts, and the router's scores only weigh them.
pub struct HashTable {
    /// `top_k` experts for each token of the vocabulary.
    pub experts: Vec<u32>,
    /// Room on the router's device for those of a batch.
    pub rows: Rows<u32>,
}

impl HashTable {
    pub(super) fn experts_of<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = u32> + 'a {
        let top_k = self.rows.width;
        tokens.iter().flat_map(move |&token| &self.experts[token as usize * top_k..][..top_k]).copied()
    }

    /// Tells the router's device the experts of a batch.
    pub(super) fn write(&self, backend: &mut dyn Backend, tokens: &[u32]) -> Result<()> {
        backend.write(self.rows.take(tokens.len()), |cells| {
            for (cell, expert) in cells.iter_mut().zip(self.experts_of(tokens)) {
                *cell = expert;
            }
            Ok(())
        })
    }
}

impl Router {
    /// Scores the experts of the router's own layer, and multiplies the layer's input with `also`. It may overwrite
    /// the layer's output.
    pub(super) fn score(&self, backend: &mut dyn Backend, op: &MoeOp, also: Option<Projection>) -> Rows {
        let projection = self.projection.take(op.input.count);
        match (self.shares_input, also) {
            (true, Some(also)) => backend.project(op.layer_input, &[projection, also]),
            (true, None) => backend.project(op.layer_input, &[projection]),
            (false, also) => {
                if let Some(also) = also {
                    backend.project(op.layer_input, &[also]);
                }
                self.score_residual(backend, op);
            }
        }
        projection.output
    }

    /// Scores from the residual stream as it is in any layer, and overwrites the layer's output. Done one layer
    /// early, this finds most of the experts that the router will choose.
    pub(super) fn score_residual(&self, backend: &mut dyn Backend, op: &MoeOp) -> Rows {
        let Some(norm) = self.norm else { return self.project(backend, op.residual) };
        backend.rms_norm(op.residual, norm, op.layer_output);
        self.project(backend, op.layer_output)
    }

    fn project(&self, backend: &mut dyn Backend, input: Rows) -> Rows {
        let projection = self.projection.take(input.count);
        backend.project(input, &[projection]);
        projection.output
    }

    /// With hash routing, where the experts of the operation's tokens are, in a batch of `tokens`.
    pub(super) fn hashed(&self, op: &MoeOp, tokens: usize) -> Option<Rows<u32>> {
        self.hash_table.as_ref().map(|table| table.rows.take(tokens).last(op.input.count))
    }
}
