//! The twin of `tiled.cuh`: matrices times many tokens.

use super::{Activation, Address, Matrix, Module};

pub(super) const MODULE: Module = Module {
    name: "tiled",
    uses_types: true,
    layouts: &[super::LAYOUTS, super::formats::LAYOUTS, LAYOUTS],
    kernels: NAMES,
};

pub const TILE_ROWS: usize = 128;
pub const TILE_TOKENS: usize = 64;

structs! {
    Task { offset: u64, first_row: u32, count: u16, expert: u16 }
    Tasks { list: Address, tokens: u32, unused: u32 }
    PrepareArguments {
        tasks: Tasks, values: Address, ups: Address, activation: Activation, groups: Address, width: u32,
        unused: u32
    }
    MultiplyArguments {
        slab: Address, matrix: Matrix, tasks: Tasks, input_rows: Address, values: Address, groups: Address,
        bias: Address, output: Address, scale: f32, stride: u32
    }
    CombineArguments { choices: Address, rows: Address, output: Address, width: u32, per_token: u32 }
}

kernels! {
    in Tiled;
    PREPARE = c"prepare", 128 threads, PrepareArguments;
    MULTIPLY_TENSOR = c"multiply_tensor", 256 threads, MultiplyArguments;
    MULTIPLY_PLAIN = c"multiply_plain", 256 threads, MultiplyArguments;
    COMBINE = c"combine", 256 threads, CombineArguments;
}
