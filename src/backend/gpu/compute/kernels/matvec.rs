//! The twin of `matvec.cuh`: matrices times a few tokens, and routing.

use super::{Activation, Address, FusedAdd, GROUP_BYTES, Matrix, Module, Norm};
use crate::backend;

pub(super) const MODULE: Module = Module {
    name: "matvec",
    uses_types: true,
    layouts: &[super::LAYOUTS, super::formats::LAYOUTS, LAYOUTS],
    kernels: NAMES,
};

pub const MAX_PRODUCTS: usize = 4;
pub const MAX_ROUTED_EXPERTS: usize = 1024;

structs! {
    InputPrologue { input: Address, norm: Norm, normed: Address, floats: u32, groups: u32 }
    Product { matrix: Matrix, bias: Address, output: Address, scale: f32, stride: u32 }
    RouteArguments {
        scores: Address, choices: Address, bias: Address, factors: Address, hashed: Address, experts: u32,
        top_k: u32, groups: u32, groups_used: u32, scale: f32, scoring: u32, normalizes: u32, unused: u32
    }
    ProjectArguments {
        slab: Address, prologue: InputPrologue, products: [Product; MAX_PRODUCTS], fused_add: FusedAdd,
        route: RouteArguments, finished: Address, count: u32, heads: u32
    }
    NetworkArguments {
        slab: Address, prologue: InputPrologue, gate: Matrix, up: Matrix, down: Matrix, activation: Activation,
        biases: [Address; 3], choices: Address, slots: Address, hidden: Address, hidden_groups: Address,
        output: Address, fused_add: FusedAdd, per_token: u32, unused: u32
    }
}

kernels! {
    in Matvec;
    PROJECT = c"project", 256 threads, ProjectArguments;
    ACTIVATE = c"activate", 512 threads, NetworkArguments;
    PROJECT_DOWN = c"project_down", 128 threads, NetworkArguments;
    ROUTE = c"route", 32 threads, RouteArguments;
}

impl RouteArguments {
    pub fn new(
        scores: Address,
        experts: usize,
        rule: backend::RoutingRule<Address>,
        choices: Address,
    ) -> Self {
        Self {
            scores,
            choices,
            bias: rule.bias.unwrap_or(0),
            factors: rule.factors.unwrap_or(0),
            hashed: 0,
            experts: experts as u32,
            top_k: rule.top_k as u32,
            groups: rule.groups as u32,
            groups_used: rule.groups_used as u32,
            scale: rule.scale,
            scoring: rule.scoring as u32,
            normalizes: rule.normalize.into(),
            unused: 0,
        }
    }
}

impl Product {
    /// A product with no scale and no bias, into rows of its own width.
    pub fn new(matrix: Matrix, output: Address) -> Self {
        Self { matrix, bias: 0, output, scale: 1.0, stride: matrix.rows }
    }
}

impl InputPrologue {
    pub fn shared_bytes(&self) -> usize {
        let floats = if self.floats == 0 { 0 } else { self.norm.length as usize };
        self.groups as usize * GROUP_BYTES + floats * size_of::<f32>()
    }
}
