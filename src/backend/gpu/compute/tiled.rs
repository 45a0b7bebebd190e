//! The launches that multiply matrices with many tokens, tile by tile.

use super::kernels::*;
use super::queue::Queue;

impl Queue {
    /// Quantizes or activates the rows of `tasks` tasks.
    pub fn prepare(&mut self, arguments: &PrepareArguments, tasks: usize) {
        let rows =
            if arguments.tasks.list == 0 { arguments.tasks.tokens as usize } else { tasks * TILE_TOKENS };
        self.launch(PREPARE, [rows, 1, 1], 0, arguments);
    }

    pub fn multiply(&mut self, arguments: &MultiplyArguments, tasks: usize, heads: usize) {
        let kernel = if self.tensor_cores { MULTIPLY_TENSOR } else { MULTIPLY_PLAIN };
        self.launch(
            kernel,
            [tasks, (arguments.matrix.rows as usize).div_ceil(TILE_ROWS), heads],
            0,
            arguments,
        );
    }
}
