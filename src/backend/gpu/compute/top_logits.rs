//! The launches that pick the best logits of each row.

use super::Gpu;
use super::kernels::{TOP_LOGITS, TopLogitsArguments};
use super::queue::Queue;
use crate::backend::gpu::driver::Address;
use crate::backend::{Op, TopLogits};

impl Queue {
    /// Picks the best of each of `parts` parts of `rows` rows into `spare`, and then the best of those.
    pub fn top_logits(&mut self, arguments: TopLogitsArguments, rows: usize, parts: usize, spare: Address) {
        if parts == 1 {
            return self.launch(TOP_LOGITS, [1, rows, 1], 0, &arguments);
        }
        self.launch(TOP_LOGITS, [parts, rows, 1], 0, &TopLogitsArguments { output: spare, ..arguments });
        let length = parts as u32 * arguments.keep;
        let merge = TopLogitsArguments { logits: 0, candidates: spare, length, ..arguments };
        self.launch(TOP_LOGITS, [1, rows, 1], 0, &merge);
    }
}

impl Gpu {
    /// If `op` picks the best logits, launches it, and returns that it has dealt with one operation.
    pub(super) fn launch_top_logits(&mut self, op: &Op) -> Option<usize> {
        let &Op::TopLogits(TopLogits { logits, parts, output }) = op else { return None };
        let arguments = TopLogitsArguments {
            logits: self.rows(logits),
            candidates: 0,
            output: self.rows(output),
            length: logits.width as u32,
            keep: output.width as u32,
        };
        let spare = self.rows(parts);
        self.queue().top_logits(arguments, logits.count, parts.width / output.width, spare);
        Some(1)
    }
}
