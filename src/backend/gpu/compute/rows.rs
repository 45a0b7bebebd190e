//! The launches that pass over rows of activations.

use super::kernels::*;
use super::queue::Queue;

impl Queue {
    /// Normalizes `count` parts, each as long as the weights.
    pub fn rms_norm(&mut self, arguments: NormArguments, count: usize) {
        self.launch(RMS_NORM, [count, 1, 1], 0, &arguments);
    }

    pub fn add(&mut self, arguments: AddArguments) {
        self.launch(ADD, [(arguments.length as usize).div_ceil(ADD.threads), 1, 1], 0, &arguments);
    }

    pub fn binary(&mut self, arguments: &ElementwiseArguments) {
        let blocks = (arguments.rows as usize * arguments.width as usize).div_ceil(ELEMENTWISE.threads);
        if blocks > 0 {
            self.launch(ELEMENTWISE, [blocks, 1, 1], 0, arguments);
        }
    }
}
