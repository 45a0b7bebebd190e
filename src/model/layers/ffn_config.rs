//! The settings of feed-forward layers, and the rule by which a router chooses experts.

use crate::backend::{Activation, Norm, RoutingRule, Scoring};
use crate::error::{Result, fail};
use crate::model::Loader;

/// What an architecture's feed-forward layers do, where the metadata does not say.
#[derive(Clone, Copy)]
pub struct FfnConfig {
    pub activation: Activation,
    /// Whether the experts are [gated](crate::backend::Gated).
    pub is_gated: bool,
    pub scoring: Scoring,
    /// Whether the chosen experts' weights add up to 1.
    pub normalize: bool,
    /// The router's own norm of the stream, if it does not take the experts' input.
    pub router_norm: Option<Norm>,
    /// Whether a table gives each token its experts.
    pub is_hashed: bool,
    /// Whether the router's weights multiply the experts' inputs, and not their outputs.
    pub weighs_input: bool,
    /// The activation of dense and shared networks, if it is not the experts'.
    pub dense_activation: Option<Activation>,
}

impl FfnConfig {
    pub const USUAL: Self = Self {
        activation: Activation::SILU,
        is_gated: true,
        scoring: Scoring::Softmax,
        normalize: true,
        router_norm: None,
        is_hashed: false,
        weighs_input: false,
        dense_activation: None,
    };
    /// The same with a sigmoid in the router.
    pub const SIGMOID: Self = Self { scoring: Scoring::Sigmoid, ..Self::USUAL };
    /// The same with weights that are normalized only if the metadata says so.
    pub const RAW_SIGMOID: Self = Self { normalize: false, ..Self::SIGMOID };

    /// The same settings with the limits at which the metadata clamps a block's activations.
    pub fn clamped(self, loader: &Loader, block: usize) -> Result<Self> {
        self.with_limits(loader, block, |limit| self.activation.clamped(limit))
    }

    /// The same, with the activation that `clamp` makes of each limit.
    pub fn with_limits(
        self,
        loader: &Loader,
        block: usize,
        clamp: impl Fn(f32) -> Activation,
    ) -> Result<Self> {
        let activation = |key: &str| -> Result<_> {
            let stated = match loader.keys.entry(block, key)? {
                Some(limit) => Some(limit),
                None => loader.keys.optional(key)?,
            };
            Ok(stated.map(|limit: f32| clamp(if limit > 0.0 { limit } else { f32::INFINITY })))
        };
        Ok(Self {
            activation: activation("swiglu_clamp_exp")?.unwrap_or(self.activation),
            dense_activation: activation("swiglu_clamp_shexp")?,
            ..self
        })
    }

    pub fn dense_activation(self) -> Activation {
        self.dense_activation.unwrap_or(self.activation)
    }

    /// The routing rule that the metadata gives, without any layer's own biases or factors.
    pub fn rule(self, loader: &Loader) -> Result<RoutingRule> {
        let keys = &loader.keys;
        let grid = loader.table.grid;
        let (scoring, normalize) = match keys.optional::<usize>("expert_gating_func")? {
            None | Some(0) => (self.scoring, self.normalize),
            Some(1) => (Scoring::Softmax, self.normalize),
            Some(2) => (Scoring::Sigmoid, self.normalize),
            // This is a softmax over the chosen experts alone.
            Some(3) => (Scoring::Softmax, true),
            Some(4) => (Scoring::RootSoftplus, self.normalize),
            Some(other) => {
                fail!(Model, "the model's expert_gating_func is {other}; preheat implements 1 to 4")
            }
        };
        let groups = keys.optional("expert_group_count")?.unwrap_or(1).max(1);
        let groups_used =
            keys.optional("expert_group_used_count")?.filter(|_| groups > 1).unwrap_or(groups).min(groups);
        let max_groups = RoutingRule::<()>::MAX_GROUPS;
        let are_equal = grid.per_layer.is_multiple_of(groups);
        let hold_enough = groups_used * (grid.per_layer / groups) >= grid.top_k;
        if groups_used < groups && (groups > max_groups || !are_equal || !hold_enough) {
            let top_k = grid.top_k;
            let why = format_args!(
                "must be up to {max_groups} equal groups, of which those in use hold {top_k} experts"
            );
            return keys.refuse("expert_group_count", why);
        }
        let normalize = keys.optional("expert_weights_norm")?.unwrap_or(normalize);
        let scale = keys.factor("expert_weights_scale")?.unwrap_or(1.0);
        Ok(RoutingRule { scoring, groups, groups_used, normalize, scale, ..RoutingRule::plain(grid.top_k) })
    }
}
