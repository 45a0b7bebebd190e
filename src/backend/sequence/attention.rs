//! Causal attention over a whole context or a sliding window, and bidirectional attention.

use super::SequenceKernels;
use crate::backend::{AttentionShape, Batch, Matrix, MatrixShape, PagedCache, Rows, Vector, Window};

/// Appends keys and values to the KV cache, and attends.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub shape: AttentionShape,
    pub scale: f32,
    pub cache: PagedCache,
    pub window: Window,
    /// If not, an earlier layer has stored these tokens in the cache, and `keys` and `values` only count them.
    pub appends: bool,
    /// For each head, the score of an attention sink, which takes its share of the softmax and has no value.
    pub sinks: Option<Vector>,
    /// The batch's token that the first row of `keys` belongs to.
    pub first_token: usize,
    pub keys: Rows,
    pub values: Rows,
    /// The queries of the last tokens of `keys`: as many as need an output, which may be none.
    pub queries: Rows,
    pub output: Rows,
}

/// Attention in which each token sees all tokens of its run, which is a whole input. It keeps no KV cache.
#[derive(Clone, Copy, Debug)]
pub struct BidirectionalAttention {
    pub shape: AttentionShape,
    pub scale: f32,
    pub queries: Rows,
    pub keys: Rows,
    pub values: Rows,
    pub output: Rows,
}

/// Latent attention for a batch of one run, all of whose tokens have an output. The latents are expanded into each
/// head's keys and values, which for many tokens takes fewer products than absorbing the matrices. Only the CPU has it.
#[derive(Clone, Copy, Debug)]
pub struct ExpandedAttention {
    pub scale: f32,
    pub cache: PagedCache,
    /// For each head: from the part of a query without RoPE to a latent, and from a latent to a value.
    pub matrices: [Matrix; 2],
    /// Each token's latent, followed by its key for RoPE.
    pub keys: Rows,
    /// The queries and the outputs are not absorbed.
    pub queries: Rows,
    pub output: Rows,
}

impl ExpandedAttention {
    /// Expanding must save this many times the products that it takes, since it has further costs.
    const MARGIN: f64 = 1.5;

    /// The fewest tokens for which it pays, with a cache of this shape, or `None` if it never does.
    pub fn fewest_tokens(
        shape: AttentionShape,
        [into_latent, from_latent]: [MatrixShape; 2],
    ) -> Option<usize> {
        let latent_width = shape.value_width;
        let expanded_width = into_latent.width + from_latent.rows / shape.heads;
        // For each query and position, and for each position.
        let saved_products = (2 * latent_width).checked_sub(expanded_width).filter(|&saved| saved > 0)?;
        let added_products = expanded_width * latent_width;
        Some((Self::MARGIN * added_products as f64 / saved_products as f64) as usize)
    }
}

/// The most sequences that attend at once.
pub const MAX_ATTENDING: usize = 16;

impl Attention {
    pub(super) fn run(&self, batch: &Batch, device: &mut impl SequenceKernels) {
        let tokens = self.first_token..self.first_token + self.keys.count;
        let mut pieces = batch.pieces(tokens, self.queries.count, self.cache.max_tokens()).peekable();
        while let Some(first) = pieces.next() {
            let mut together: [_; MAX_ATTENDING] = std::array::from_fn(|_| first.clone());
            let mut count = 1;
            // A further piece of the same sequence needs the entries of the one before it.
            while count < MAX_ATTENDING
                && let Some(piece) =
                    pieces.next_if(|piece| piece.run.sequence != together[count - 1].run.sequence)
            {
                together[count] = piece;
                count += 1;
            }
            device.attend(self, &together[..count]);
        }
    }
}
