//! The twin of `grouping.cuh`: what surrounds the tiled multiplication of experts.

use super::{Activation, Address, ExpertScaling, FusedAdd, Module, RouteArguments, TypeUse};

pub(super) const MODULE: Module = Module {
    name: "grouping",
    types: TypeUse::None,
    layouts: &[super::LAYOUTS, super::route::LAYOUTS, LAYOUTS],
    kernels: NAMES,
};

structs! {
    GroupArguments {
        choices: Address, slots: Address, tasks: Address, row_tokens: Address, choice_rows: Address,
        choice_count: u32, per_token: u32, experts: u32, task_count: u32
    }
    ActivateRowsArguments {
        choice_rows: Address, choices: Address, scaling: ExpertScaling, gates: Address, ups: Address,
        activation: Activation, groups: Address, width: u32, unused: u32
    }
    CombineArguments {
        choices: Address, choice_rows: Address, rows: Address, gates: Address, output: Address, fused_add: FusedAdd,
        width: u32, per_token: u32, accumulates: u32, unused: u32
    }
}

kernels! {
    in Grouping;
    ROUTE = c"route", 32 threads, RouteArguments;
    GROUP_CHOICES = c"group_choices", 512 threads, GroupArguments;
    ACTIVATE_ROWS = c"activate_rows", 128 threads, ActivateRowsArguments;
    COMBINE = c"combine", 256 threads, CombineArguments;
}
