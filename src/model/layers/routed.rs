//! The mixture of experts: route, lease, compute each expert as it is at hand, and add in a fixed order.

use std::sync::atomic::{AtomicU64, Ordering};

use super::{DenseFfn, Layer, Linear, Norm, Pass, Step};
use crate::backend::{Backend, ExpertBatch, Gated, MatrixShape, Need, Routing, RoutingRule, Rows};
use crate::error::{Result, fail};
use crate::model::Loader;
use crate::residency::{ExpertId, Grid};

/// Who chooses the experts in a pass.
pub enum Steering<'a> {
    /// The routers do. A trace gets their choices, as `[tokens, routed layers, top_k]`.
    Routers { trace: Option<&'a mut [u16]> },
    /// Warmup does, for a batch of one token: up to `top_k` experts of each routed layer.
    Forced {
        experts: &'a [&'a [u32]],
        /// Counts the experts that have run.
        meter: &'a AtomicU64,
        /// Collects those whose output was not finite.
        faults: &'a mut Vec<ExpertId>,
    },
}

#[derive(Clone, Copy)]
pub struct Router {
    /// The norm of the layer's input.
    norm: Norm,
    linear: Linear,
    rule: RoutingRule,
    scores: Rows,
}

impl Router {
    fn route(&self, backend: &mut dyn Backend, input: Rows, routing: &mut Routing) -> Result<()> {
        let scores = self.scores.take(input.count);
        backend.project(input, &[self.linear.onto(scores)]);
        backend.route(scores, self.rule, routing)
    }
}

pub struct RoutedFfn {
    grid: Grid,
    /// Among the routed layers.
    layer: usize,
    matrices: Gated<MatrixShape>,
    shared: Option<DenseFfn>,
    /// A row for each choice.
    outputs: Rows,
}

impl RoutedFfn {
    pub fn load(loader: &mut Loader, block: usize, width: usize, norm: Norm) -> Result<Self> {
        let (grid, layer, tokens) = (loader.table.grid, loader.routers.len(), loader.batch);
        let matrices = loader.experts(block, width)?.matrices;
        loader.backend.reserve(Need::FeedForward { matrices, tokens });
        let router = Router {
            norm,
            linear: loader.linear(&format!("blk.{block}.ffn_gate_inp"), width, grid.per_layer, tokens)?,
            rule: RoutingRule {
                top_k: grid.top_k,
                scale: loader.factor("expert_weights_scale")?.unwrap_or(1.0),
            },
            scores: loader.scratch("scores", grid.per_layer),
        };
        loader.routers.push(router);
        let shared = loader.has(&format!("blk.{block}.ffn_down_shexp.weight"));
        let shared = shared.then(|| DenseFfn::load(loader, block, "_shexp", width)).transpose()?;
        let outputs = loader.backend.scratch("expert outputs", tokens * grid.top_k, width);
        Ok(Self { grid, layer, matrices, shared, outputs })
    }

    /// Notes the experts of a forced pass that gave NaN, and blanks them so that later layers are not blamed.
    fn check_outputs(
        &self,
        backend: &mut dyn Backend,
        batch: &ExpertBatch,
        faults: &mut Vec<ExpertId>,
    ) -> Result<()> {
        let is_finite = |backend: &mut dyn Backend, rows| {
            backend.read(rows).map(|values| values.iter().all(|value| value.is_finite()))
        };
        if !is_finite(backend, batch.input)? {
            fail!(
                Model,
                "the dense weights before routed layer {} give NaN; download the model again",
                self.layer
            );
        }
        for group in batch.routing.groups() {
            let output = batch.outputs.slice(group.rows.clone());
            if !is_finite(backend, output)? {
                faults.push(self.grid.id(self.layer, group.expert));
                backend.write(output, &mut |values| {
                    values.fill(0.0);
                    Ok(())
                })?;
            }
        }
        Ok(())
    }
}

impl Layer for RoutedFfn {
    fn forward(&self, pass: &mut Pass, Step { input, output, residual, routers, .. }: Step) -> Result<()> {
        let Pass { backend, pager, routings: [routing, guess], steering, tokens, .. } = pass;
        let (backend, Grid { layers, top_k, .. }) = (&mut **backend, self.grid);
        routers[self.layer].route(backend, input, routing)?;
        match steering {
            Steering::Forced { experts, .. } => routing.force(experts[self.layer]),
            Steering::Routers { trace: Some(trace) } => {
                for (token, cells) in trace.chunks_mut(top_k).skip(self.layer).step_by(layers).enumerate() {
                    cells
                        .iter_mut()
                        .zip(routing.choices_of(token))
                        .for_each(|(cell, choice)| *cell = choice.expert as u16);
                }
            }
            Steering::Routers { trace: None } => {}
        }
        let natural = matches!(steering, Steering::Routers { .. });
        pager.request(self.layer, routing, natural.then_some(*tokens))?;

        // The next router, on the stream as it is now, finds most of what it will choose. `output` is free.
        if let Some(next) = routers.get(self.layer + 1).filter(|_| natural && pager.wants_predictions()) {
            next.norm.apply(backend, residual, output);
            next.route(backend, output, guess)?;
            let MatrixShape { kind, width, rows } = next.linear.matrix.shape;
            pager.predict(self.layer + 1, guess, kind.bytes_for(width * rows) as u64);
        }

        let batch = ExpertBatch {
            matrices: self.matrices,
            routing,
            input,
            outputs: self.outputs.take(routing.choices().len()),
        };
        backend.begin_experts(&batch);
        pager.serve(routing, |wave| backend.run_experts(&batch, wave))?;
        if let Steering::Forced { meter, faults, .. } = steering {
            self.check_outputs(backend, &batch, faults)?;
            meter.fetch_add(routing.groups().len() as u64, Ordering::Relaxed);
        }
        backend.combine_experts(&batch, output);

        if let Some(shared) = &self.shared {
            let extra = self.outputs.take(input.count);
            shared.apply(backend, input, extra);
            backend.add_scaled(output, extra, 1.0);
        }
        Ok(())
    }
}
