//! The twin of `route.cuh`: choosing a token's experts.

use super::Address;
use crate::backend;

pub const MAX_ROUTED_EXPERTS: usize = 1024;

structs! {
    RouteArguments {
        scores: Address, choices: Address, bias: Address, factors: Address, hashed: Address, experts: u32,
        top_k: u32, groups: u32, groups_used: u32, scale: f32, scoring: u32, normalizes: u32, unused: u32
    }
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
