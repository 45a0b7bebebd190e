//! The twin of `rows.cuh`: norms, sums and gates.

use super::{Address, FusedAdd, HistoryArguments, InputPrologue, Module, Norm, TypeUse};
use crate::backend;

pub(super) const MODULE: Module = Module {
    name: "rows",
    types: TypeUse::None,
    layouts: &[super::LAYOUTS, super::history::LAYOUTS, super::prologue::LAYOUTS, LAYOUTS],
    kernels: NAMES,
};

structs! {
    NormArguments { input: Address, output: Address, norm: Norm }
    PrepareArguments { prologue: InputPrologue, groups: Address }
    LayerNormArguments { values: Address, norm: Norm, biases: Address }
    AddArguments { sums: Address, values: Address, fused_add: FusedAdd, length: u64, scale: f32, parts: u32 }
    ElementwiseArguments {
        from: Address, to: Address, from_stride: u32, from_step: u32, to_stride: u32, rows: u32, width: u32,
        function: u32, constant: f32, unused: u32
    }
}

kernels! {
    in Rows;
    RMS_NORM = c"rms_norm", 256 threads, NormArguments;
    PREPARE = c"prepare", 256 threads, PrepareArguments;
    SHIFT = c"shift", 256 threads, HistoryArguments;
    APPEND_HISTORY = c"append_history", 256 threads, HistoryArguments;
    LAYER_NORM = c"layer_norm", 256 threads, LayerNormArguments;
    ADD = c"add", 256 threads, AddArguments;
    ELEMENTWISE = c"elementwise", 256 threads, ElementwiseArguments;
}

/// The `function` and the `constant` of [`ElementwiseArguments`]. The functions are numbered on from those
/// of [`backend::Binary`].
pub fn elementwise_function(unary: backend::Unary) -> (u32, f32) {
    use backend::Unary;
    match unary {
        Unary::Scale(scale) => (backend::Binary::Multiply as u32, scale),
        Unary::SoftCap(cap) => (6, cap),
        Unary::Sigmoid(factor) => (7, factor),
        Unary::Silu => (8, 0.0),
        Unary::Softplus => (9, 0.0),
        Unary::Exp => (10, 0.0),
        Unary::SignedRoot => (11, Unary::MIN_ROOT),
    }
}
