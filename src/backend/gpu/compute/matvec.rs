//! The launches that multiply matrices with a few tokens.

use super::kernels::*;
use super::queue::Queue;

impl Queue {
    /// Multiplies matrices with a few rows of inputs.
    pub fn project(&mut self, arguments: &ProjectArguments, input_rows: usize) {
        let shared_bytes = arguments.prologue.shared_bytes();
        let rows: usize = arguments.products.iter().map(|product| product.matrix.rows as usize).sum();
        let needed_blocks = rows.div_ceil(rows_per_block(PROJECT.threads));
        // No more blocks are launched than can be resident at once, and each makes the same number of rounds.
        let occupancy = self.card.blocks_per_multiprocessor(PROJECT, shared_bytes);
        let rounds = needed_blocks.div_ceil(occupancy * self.card.facts.multiprocessors);
        self.launch(PROJECT, [needed_blocks.div_ceil(rounds), input_rows, 1], shared_bytes, arguments);
    }

    /// Runs a dense network, or the chosen experts, on a few tokens.
    pub fn network(&mut self, arguments: NetworkArguments, tokens: usize) {
        if arguments.per_token > 0 {
            let grid =
                [(arguments.gate.rows as usize).div_ceil(GROUP), tokens * arguments.per_token as usize, 1];
            self.launch(ACTIVATE, grid, arguments.prologue.shared_bytes(), &arguments);
        }
        let blocks = (arguments.down.rows as usize).div_ceil(rows_per_block(PROJECT_DOWN.threads));
        self.launch(PROJECT_DOWN, [blocks, tokens, 1], 0, &arguments);
    }

    pub fn route(&mut self, arguments: RouteArguments, tokens: usize) {
        self.launch(ROUTE, [tokens, 1, 1], 0, &arguments);
    }
}

/// In the matrix-vector kernels, each warp takes two rows at a time.
fn rows_per_block(threads: usize) -> usize {
    2 * threads / WARP
}
