//! The twin of `top_logits.cuh`: picking the best logits of a row.

use super::{Address, Module};

pub(super) const MODULE: Module = Module {
    name: "top_logits",
    types: super::TypeUse::None,
    layouts: &[super::LAYOUTS, LAYOUTS],
    kernels: NAMES,
};

structs! {
    TopLogitsArguments { logits: Address, candidates: Address, output: Address, length: u32, keep: u32 }
}

kernels! {
    in TopLogits;
    TOP_LOGITS = c"top_logits", 512 threads, TopLogitsArguments;
}
