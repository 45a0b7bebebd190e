//! The twin of `delta.cuh`: the gated delta net and Mamba-2.

use super::{Address, BatchView, Module, RunPlace, TypeUse};

pub(super) const MODULE: Module =
    Module { name: "delta", types: TypeUse::None, layouts: &[super::LAYOUTS, LAYOUTS], kernels: NAMES };

/// The columns of a head's matrix that one block advances.
pub const STRIP: usize = 32;
/// The tokens in a chunk of the chunked form.
pub const DELTA_CHUNK: usize = 16;

structs! {
    Strided { start: Address, stride: u32, width: u32 }
    DeltaNet {
        inputs: Strided, alphas: Strided, betas: Strided, weights: Address, rates: Address, dt_biases: Address,
        conv_biases: Address, skips: Address, states: Address, output: Address, state_floats: u32, key_heads: u32,
        value_heads: u32, key_width: u32, value_width: u32, taps: u32, group_size: u32, first_query: u32,
        first_key: u32, first_value: u32, epsilon: f32, unused: u32
    }
    DeltaStepArguments {
        net: DeltaNet, batch: BatchView, saved_states: Address, saved_inputs: Address, readers: Address,
        saved_tokens: u32, longest_run: u32, rolls_back: u32, unused: u32
    }
    DeltaChunkArguments {
        net: DeltaNet, run: RunPlace, records: Address, first: u32, tokens: u32, padded_width: u32, record_floats: u32
    }
}

kernels! {
    in Delta;
    DELTA_STEPS = c"delta_steps", 288 threads, DeltaStepArguments;
    DELTA_PREPARE = c"delta_prepare", 256 threads, DeltaChunkArguments;
    DELTA_SCAN = c"delta_scan", 256 threads, DeltaChunkArguments;
}
