//! The mixture-of-experts layer as an architecture sees it. It loads the router and any shared expert, and in a
//! pass only says "apply these experts". The `moe` module runs them.

use super::dense::{matrix_names, unscaled};
use super::{DenseFfn, FfnConfig, Graph, LatentSpace, Layer, Step};
use crate::backend::{
    Buffer, Device, ExpertShape, ExpertVectors, Gated, MatrixShape, Need, Norm, RoutingRule,
};
use crate::error::{Result, fail};
use crate::ledger::Item;
use crate::model::Loader;
use crate::moe::{Experts, HashTable, MoeLayer, MoeOp, Router, SharedExpert};
use crate::residency::Grid;

pub struct RoutedFfn {
    /// Its index among the routed layers.
    index: usize,
    latent: Option<LatentSpace>,
}

impl RoutedFfn {
    /// `norm` is that of the layer's input.
    pub fn load(loader: &mut Loader, block: usize, norm: Option<Norm>, config: FfnConfig) -> Result<Self> {
        let grid = loader.table.grid;
        let index = loader.moe_layers.len();
        let latent = LatentSpace::load(loader, block, config)?;
        let experts = load_experts(loader, block, config, latent.as_ref().map(LatentSpace::width))?;
        if loader.moe_layers.first().is_some_and(|first| first.experts.input_width() != experts.input_width())
        {
            fail!(
                Model,
                "the experts of block {block} have another width than the first ones; convert it again"
            );
        }
        let router = load_router(loader, block, norm, config)?;
        // The CPU predicts straight into a routing, and needs no rows for it.
        let predicted_width = if loader.device() == Device::Cpu { 0 } else { grid.top_k };
        let predicted = loader.scratch(Buffer::PredictedChoices, predicted_width);
        let is_mtp = loader.stages.last().is_some_and(|stage| stage.is_draft);
        loader.moe_layers.push(MoeLayer { grid, index, is_mtp, router, experts, predicted });
        Ok(Self { index, latent })
    }
}

impl Layer for RoutedFfn {
    fn record(&self, graph: &mut Graph, step: Step) {
        let apply_experts = |graph: &mut Graph, input, output| {
            let Step { input: layer_input, output: layer_output, residual, .. } = step;
            graph.apply_experts(MoeOp {
                layer: self.index,
                input,
                output,
                layer_input,
                layer_output,
                residual,
            });
        };
        match &self.latent {
            Some(latent) => latent.record(graph, step, apply_experts),
            None => apply_experts(graph, step.input, step.output),
        }
    }
}

fn load_experts(
    loader: &mut Loader,
    block: usize,
    config: FfnConfig,
    latent_width: Option<usize>,
) -> Result<Experts> {
    let matrices = loader.experts(block, latent_width.unwrap_or(loader.width))?.matrices;
    if matrices.is_ungated() == config.is_gated {
        let verb = if config.is_gated { "lacks" } else { "should not have" };
        fail!(
            Model,
            "the model {verb} the tensor blk.{block}.ffn_gate_exps.weight; download or convert it again"
        );
    }
    let shared = if latent_width.is_none() { load_shared_expert(loader, block, config)? } else { None };
    let home = loader.device();
    let layer = (loader.table.grid, loader.moe_layers.len());
    let FfnConfig { activation, weighs_input, .. } = config;
    let shape = ExpertShape { matrices, activation, weighs_input, vectors: ExpertVectors::default() };
    let mut experts = Experts::reserve(loader.devices, home, layer, shape, shared, loader.batch);
    load_vectors(loader, block, matrices, &mut experts)?;
    Ok(experts)
}

/// Loads the experts' biases, and the scales of their gate and up matrices. The router applies those of `down`.
fn load_vectors(
    loader: &mut Loader,
    block: usize,
    matrices: Gated<MatrixShape>,
    experts: &mut Experts,
) -> Result<()> {
    let count = loader.table.grid.per_layer;
    let name = |part: &str| format!("blk.{block}.ffn_{part}_exps");
    let is_fused = loader.has(&format!("{}.weight", name("gate_up")));
    let [gate, up, down] = matrix_names(!matrices.is_ungated(), is_fused)
        .into_array()
        .map(|part| loader.matrix_scales(&name(part), count));
    let scales = Gated { gate: gate?, up: up?, down: down? };
    let has_scales = scales.gate.is_some() || scales.up.is_some();
    let scales = scales.map(Option::unwrap_or_default);

    let mut biases = None;
    if loader.has(&format!("{}.bias", name("down"))) {
        let mut read = |part: &str, matrix: MatrixShape, scales: &[f32]| {
            loader
                .floats(&format!("{}.bias", name(part)), &[matrix.rows, count])
                .map(|all| unscaled(all, scales))
        };
        biases = Some(Gated {
            gate: read("gate", matrices.gate, &scales.gate)?,
            up: read("up", matrices.up, &scales.up)?,
            down: read("down", matrices.down, &scales.down)?,
        });
    }
    let pair = |expert| [&scales.gate, &scales.up].map(|scales| scales.get(expert).copied().unwrap_or(1.0));
    experts.place_vectors(|device| {
        let mut place = |length, values| loader.devices.backend(device).vector(loader.ledger, length, values);
        ExpertVectors {
            biases: biases
                .clone()
                .map(|all| all.zip(matrices).map(|(own, matrix)| place(matrix.rows * count, own))),
            scales: has_scales.then(|| place(2 * count, (0..count).flat_map(pair).collect())),
        }
    });
    Ok(())
}

fn load_shared_expert(loader: &mut Loader, block: usize, config: FfnConfig) -> Result<Option<SharedExpert>> {
    let Some(DenseFfn { matrices, activation, .. }) = DenseFfn::load_shared(loader, block, config)? else {
        return Ok(None);
    };
    let gate_name = format!("blk.{block}.ffn_gate_inp_shexp");
    let mut gate = None;
    if loader.has(&format!("{gate_name}.weight")) {
        gate = Some(loader.projection(&gate_name, loader.width, 1, Buffer::SharedExpertGate)?);
    }
    Ok(Some(SharedExpert { matrices, activation, gate }))
}

fn load_router(loader: &mut Loader, block: usize, norm: Option<Norm>, config: FfnConfig) -> Result<Router> {
    let name = |part: &str| format!("blk.{block}.{part}");
    let experts = loader.table.grid.per_layer;
    let hash_table = config.is_hashed.then(|| load_hash_table(loader, block)).transpose()?;
    // Hy3's files leave the suffix out.
    let bias_name =
        if loader.has(&name("exp_probs_b")) { name("exp_probs_b") } else { name("exp_probs_b.bias") };
    let rule = RoutingRule {
        bias: loader.optional_vector(&bias_name, &[experts])?,
        factors: loader.optional_vector(&name("ffn_down_exps.scale"), &[experts])?,
        ..config.rule(loader)?
    };
    Ok(Router {
        norm: config.router_norm.or(norm),
        shares_input: config.router_norm.is_none(),
        projection: loader.projection(&name("ffn_gate_inp"), loader.width, experts, Buffer::Scores)?,
        rule,
        hash_table,
    })
}

fn load_hash_table(loader: &mut Loader, block: usize) -> Result<HashTable> {
    let Grid { per_layer, top_k, .. } = loader.table.grid;
    let name = format!("blk.{block}.ffn_gate_tid2eid.weight");
    let vocabulary = loader.rows_of("token_embd", loader.width)?;
    let experts = loader.integers(&name, &[top_k, vocabulary])?;
    loader.ledger.count(Item::DenseWeights, (top_k * vocabulary * size_of::<u32>()) as u64);
    let is_valid = |own: &[u32]| {
        own.iter()
            .enumerate()
            .all(|(rank, expert)| (*expert as usize) < per_layer && !own[..rank].contains(expert))
    };
    if let Some(token) = experts.chunks(top_k).position(|own| !is_valid(own)) {
        fail!(
            Model,
            "{name} does not give token {token} {top_k} different experts of {per_layer}; download the model again"
        );
    }
    // All layers' rows are written before a pass starts, so each has its own.
    let earlier = loader.moe_layers.iter().filter(|layer| layer.router.hash_table.is_some()).count();
    let rows =
        loader.scratch_rows(Buffer::HashedExperts, (earlier + 1) * loader.batch, top_k).last(loader.batch);
    loader.backend().reserve(Need::Transfer { words: rows.length() });
    Ok(HashTable { experts, rows })
}
