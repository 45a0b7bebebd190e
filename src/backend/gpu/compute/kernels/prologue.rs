//! The twin of `prologue.cuh`: what is done to a row before it is multiplied.

use super::{Address, GROUP, GROUP_BYTES, Norm};
use crate::backend::MatrixShape;

structs! {
    InputPrologue {
        input: Address, norm: Norm, result: Address, gates: Address, gate_width: u32, gate_stride: u32,
        gate_is_silu: u32, width: u32, needs_floats: u32, needs_groups: u32
    }
}

impl InputPrologue {
    /// A prologue that only brings `input` into the forms that these matrices take.
    pub fn new(input: Address, matrices: impl IntoIterator<Item = MatrixShape>) -> Self {
        let mut prologue = Self { input, ..Self::default() };
        for MatrixShape { kind, width, .. } in matrices {
            prologue.width = width as u32;
            prologue.needs_groups |= u32::from(kind.is_quantized());
            prologue.needs_floats |= u32::from(!kind.is_quantized());
        }
        prologue
    }

    pub fn changes_values(&self) -> bool {
        self.norm.length != 0 || self.gates != 0
    }

    /// The shared memory that a block needs to run it for one token.
    pub fn shared_bytes(&self) -> usize {
        let width = self.width as usize;
        let groups = if self.needs_groups == 0 { 0 } else { width / GROUP };
        let floats = if self.needs_floats != 0 && self.changes_values() { width } else { 0 };
        groups * GROUP_BYTES + floats * size_of::<f32>()
    }
}
