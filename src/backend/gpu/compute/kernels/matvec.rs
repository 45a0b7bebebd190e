//! The twin of `matvec.cuh`: matrices times a few tokens.

use super::{
    Activation, Address, ExpertScaling, FusedAdd, InputPrologue, MAX_PRODUCTS, Matrix, Module, Product,
    RouteArguments, TypeUse,
};

pub(super) const MODULE: Module = Module {
    name: "matvec",
    types: TypeUse::AllAndEachMain,
    layouts: &[
        super::LAYOUTS,
        super::formats::LAYOUTS,
        super::prologue::LAYOUTS,
        super::route::LAYOUTS,
        LAYOUTS,
    ],
    kernels: NAMES,
};

structs! {
    ProjectArguments {
        slab: Address, prologue: InputPrologue, groups: Address, products: [Product; MAX_PRODUCTS],
        fused_add: FusedAdd, route: RouteArguments, counter: Address, count: u32, tokens: u32, team_bits: u32,
        unused: u32
    }
    Network { gate: Matrix, up: Matrix, down: Matrix, activation: Activation, hidden: Address, hidden_groups: Address }
    NetworkArguments {
        slab: Address, prologue: InputPrologue, groups: Address, networks: [Network; 2], biases: [Address; 3],
        scaling: ExpertScaling, choices: Address, slots: Address, dense_gates: Address, output: Address, fused_add: FusedAdd, tokens: u32,
        per_token: u32, team_bits: u32, accumulates: u32
    }
}

kernels! {
    in Matvec;
    PROJECT_ONE = c"project_one", 256 threads, ProjectArguments;
    PROJECT_FEW = c"project_few", 256 threads, ProjectArguments;
    ACTIVATE_ONE = c"activate_one", 512 threads, NetworkArguments;
    ACTIVATE_FEW = c"activate_few", 512 threads, NetworkArguments;
    PROJECT_DOWN_ONE = c"project_down_one", 256 threads, NetworkArguments;
    PROJECT_DOWN_FEW = c"project_down_few", 256 threads, NetworkArguments;
}
