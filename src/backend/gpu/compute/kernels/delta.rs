//! The twin of `delta.cuh`: the gated delta net.

use super::{Address, Module};

pub(super) const MODULE: Module =
    Module { name: "delta", uses_types: false, layouts: &[super::LAYOUTS, LAYOUTS], kernels: NAMES };

structs! {
    DeltaArguments {
        inputs: Address, alphas: Address, betas: Address, convolved: Address, output: Address,
        weights: Address, rates: Address, dt_biases: Address, history: Address, matrices: Address,
        key_heads: u32, value_heads: u32, key_width: u32, value_width: u32, taps: u32, tokens: u32,
        is_start: u32, epsilon: f32
    }
}

kernels! {
    in Delta;
    CONVOLVE = c"convolve", 128 threads, DeltaArguments;
    DELTA_NET = c"delta_net", 128 threads, DeltaArguments;
}
