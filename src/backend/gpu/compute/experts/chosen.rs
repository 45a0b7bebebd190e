//! The experts of a few tokens, which the kernels find through the slot table before the host knows the routing.

use super::ExpertCall;
use crate::backend::gpu::compute::Gpu;
use crate::backend::gpu::compute::kernels::NetworkArguments;

impl Gpu {
    /// For a few tokens, whose `per_token` choices each are on the card: runs the experts that it holds.
    pub fn run_chosen(&mut self, call: &ExpertCall, per_token: usize) {
        let network = self.network(call);
        let matmul = self.matmul;
        let output = self.rows(call.output);
        let slots = self.address(self.experts.offsets.table + (call.first_expert * size_of::<u32>()) as u64);
        let choices = self.rows(call.choices);
        let queue = &mut self.loaded().queue;
        let arguments = NetworkArguments {
            choices,
            slots,
            per_token: per_token as u32,
            ..matmul.decode(queue, &network, output)
        };
        queue.network(arguments, call.input.count);
    }
}
