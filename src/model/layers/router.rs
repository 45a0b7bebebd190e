//! What scores a layer's experts, and the rule by which they are then chosen.

use super::{Linear, Step};
use crate::backend::{Activation, Backend, Device, Norm, RoutingRule, Rows, Scoring};
use crate::error::{Result, fail};
use crate::model::Loader;

/// What an architecture's feed-forward layers do, where the metadata does not say.
#[derive(Clone, Copy)]
pub struct FfnConfig {
    pub activation: Activation,
    pub scoring: Scoring,
    /// Whether the chosen experts' weights add up to 1.
    pub normalize: bool,
    /// The router's own norm of the stream, if it does not take the experts' input.
    pub router_norm: Option<Norm>,
    /// Whether a table gives each token its experts.
    pub is_hashed: bool,
    /// The activation's limit in dense and shared networks, if it is not the experts'.
    pub dense_limit: Option<f32>,
}

impl FfnConfig {
    pub const USUAL: Self = Self {
        activation: Activation::SILU,
        scoring: Scoring::Softmax,
        normalize: true,
        router_norm: None,
        is_hashed: false,
        dense_limit: None,
    };

    /// With the limits that the metadata gives for a block's activations.
    pub fn clamped(self, loader: &Loader, block: usize) -> Result<Self> {
        let limit = |key: &str| -> Result<_> {
            let stated = loader
                .keys
                .entry(block, key)?
                .map_or_else(|| loader.keys.optional(key), |limit| Ok(Some(limit)))?;
            Ok(stated.map(|limit: f32| if limit > 0.0 { limit } else { f32::INFINITY }))
        };
        let activation =
            Activation { limit: limit("swiglu_clamp_exp")?.unwrap_or(f32::INFINITY), ..self.activation };
        Ok(Self { activation, dense_limit: limit("swiglu_clamp_shexp")?, ..self })
    }

    pub fn dense_activation(self) -> Activation {
        Activation { limit: self.dense_limit.unwrap_or(self.activation.limit), ..self.activation }
    }

    /// The rule, without any layer's own tensors.
    pub fn rule(self, loader: &Loader) -> Result<RoutingRule> {
        let (keys, grid) = (&loader.keys, loader.table.grid);
        let (scoring, normalize) = match keys.optional::<usize>("expert_gating_func")? {
            None | Some(0) => (self.scoring, self.normalize),
            Some(1) => (Scoring::Softmax, self.normalize),
            Some(2) => (Scoring::Sigmoid, self.normalize),
            // A softmax over the chosen alone.
            Some(3) => (Scoring::Softmax, true),
            Some(4) => (Scoring::RootSoftplus, self.normalize),
            Some(other) => {
                fail!(Model, "the model's expert_gating_func is {other}; preheat implements 1 to 4")
            }
        };
        let groups = keys.optional("expert_group_count")?.unwrap_or(1).max(1);
        let groups_used =
            keys.optional("expert_group_used_count")?.filter(|_| groups > 1).unwrap_or(groups).min(groups);
        let (most, size) = (RoutingRule::<()>::MAX_GROUPS, grid.per_layer / groups);
        if groups_used < groups
            && (groups > most || grid.per_layer % groups != 0 || groups_used * size < grid.top_k)
        {
            let why = format_args!(
                "must be up to {most} equal groups, of which those in use hold {} experts",
                grid.top_k
            );
            return keys.refuse("expert_group_count", why);
        }
        let normalize = keys.optional("expert_weights_norm")?.unwrap_or(normalize);
        let scale = keys.factor("expert_weights_scale")?.unwrap_or(1.0);
        Ok(RoutingRule { scoring, groups, groups_used, normalize, scale, ..RoutingRule::plain(grid.top_k) })
    }
}

#[derive(Clone, Copy)]
pub struct Router {
    pub device: Device,
    /// What makes its input from the stream.
    norm: Option<Norm>,
    pub is_hashed: bool,
    shares_input: bool,
    pub linear: Linear,
    pub rule: RoutingRule,
    scores: Rows,
}

impl Router {
    /// `norm` is that of the layer's input.
    pub fn load(loader: &mut Loader, block: usize, norm: Option<Norm>, config: FfnConfig) -> Result<Self> {
        let experts = loader.table.grid.per_layer;
        let rule = RoutingRule {
            bias: loader.optional_vector(&format!("blk.{block}.exp_probs_b.bias"), &[experts])?,
            factors: loader.optional_vector(&format!("blk.{block}.ffn_down_exps.scale"), &[experts])?,
            ..config.rule(loader)?
        };
        Ok(Self {
            device: loader.device(),
            norm: config.router_norm.or(norm),
            is_hashed: config.is_hashed,
            shares_input: config.router_norm.is_none(),
            linear: loader.linear(
                &format!("blk.{block}.ffn_gate_inp"),
                loader.width,
                experts,
                loader.batch,
            )?,
            rule,
            scores: loader.scratch("scores", experts),
        })
    }

    /// For the router's own layer. It may overwrite the step's output.
    pub fn score(&self, backend: &mut dyn Backend, step: Step) -> Rows {
        if self.shares_input { self.project(backend, step.input) } else { self.score_stream(backend, step) }
    }

    /// From the stream as it is in any layer. A layer early, that finds most of what the router will choose.
    pub fn score_stream(&self, backend: &mut dyn Backend, step: Step) -> Rows {
        let Some(norm) = self.norm else { return self.project(backend, step.residual) };
        backend.rms_norm(step.residual, norm, step.output);
        self.project(backend, step.output)
    }

    fn project(&self, backend: &mut dyn Backend, input: Rows) -> Rows {
        let scores = self.scores.take(input.count);
        backend.project(input, &[self.linear.onto(scores)]);
        scores
    }
}
