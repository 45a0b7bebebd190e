//! The router, which scores a layer's experts for each token.

use super::MoeOp;
use crate::backend::{Backend, Emit, HostAccess, Norm, Projection, RoutingRule, Rows};
use crate::error::Result;

pub struct Router {
    /// The norm that makes its input from the residual stream.
    pub norm: Option<Norm>,
    /// Whether that is the experts' norm too, so that it can use their input.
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
}

impl Router {
    /// Scores the experts of the router's own layer. It may overwrite the operation's output.
    pub(super) fn score(&self, backend: &mut dyn Backend, op: &MoeOp) -> Rows {
        if self.shares_input { self.project(backend, op.input) } else { self.score_residual(backend, op) }
    }

    /// Scores from the residual stream as it is in any layer, and overwrites the operation's output. Done one layer
    /// early, this finds most of the experts that the router will choose.
    pub(super) fn score_residual(&self, backend: &mut dyn Backend, op: &MoeOp) -> Rows {
        let Some(norm) = self.norm else { return self.project(backend, op.residual) };
        backend.rms_norm(op.residual, norm, op.output);
        self.project(backend, op.output)
    }

    fn project(&self, backend: &mut dyn Backend, input: Rows) -> Rows {
        let projection = self.projection.take(input.count);
        backend.project(input, &[projection]);
        projection.output
    }

    /// With hash routing, tells the router's device the experts of these tokens, and returns where they are.
    pub(super) fn upload_hashed_experts(
        &self,
        backend: &mut dyn Backend,
        tokens: &[u32],
    ) -> Result<Option<Rows<u32>>> {
        let Some(table) = &self.hash_table else { return Ok(None) };
        let rows = table.rows.take(tokens.len());
        backend.write(rows, |cells| {
            for (cell, expert) in cells.iter_mut().zip(table.experts_of(tokens)) {
                *cell = expert;
            }
            Ok(())
        })?;
        Ok(Some(rows))
    }
}
