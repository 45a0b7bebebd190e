//! One routed layer, across all tiers and devices: route the tokens, ask the pager for the chosen experts, and run
//! each where it is.
//!
//! A layer's *home* is the device that has its dense weights. If that is a card, the routing is the one thing in
//! the layer that the host waits for.

mod experts;
mod router;
mod schedule;
mod warmup;

use std::sync::atomic::AtomicU64;

pub use experts::{Experts, SharedExpert};
pub use router::{HashTable, Router};
use schedule::Schedule;

use crate::backend::gpu::{ExpertCall, FEW_TOKENS};
use crate::backend::{Device, DeviceChoice, Devices, HostAccess, Routing, Rows};
use crate::error::Result;
use crate::residency::{ExpertId, Grid, Pager};

/// Who chooses the experts in a pass.
pub enum RouterMode<'a> {
    /// The routers do. A trace gets their choices, as `[tokens, routed layers, top_k]`.
    Natural { trace: Option<&'a mut [u16]> },
    /// Warmup does, for a batch of one token.
    Forced {
        /// Up to `top_k` experts of each routed layer.
        experts: &'a [&'a [u32]],
        /// It counts the experts that have run.
        meter: &'a AtomicU64,
        /// It collects those whose output was not finite.
        faults: &'a mut Vec<ExpertId>,
    },
}

/// What the routed layers of a pass run on.
pub struct Runtime<'a> {
    pub devices: &'a mut Devices,
    pub pager: &'a mut Pager,
    /// Room for a layer's routing, and for the prediction of the next layer's.
    pub routings: &'a mut [Routing; 2],
    pub mode: RouterMode<'a>,
}

/// The request to apply a layer's experts to the last tokens of a batch. All rows are on the layer's home.
#[derive(Clone, Copy, Debug)]
pub struct MoeOp {
    /// The layer's index among the routed layers.
    pub layer: usize,
    pub input: Rows,
    pub output: Rows,
    /// The residual stream that `input` was made from. The next layer's router is applied to it as a prediction.
    pub residual: Rows,
}

pub struct MoeLayer {
    pub grid: Grid,
    /// Its index among the routed layers.
    pub index: usize,
    /// Whether it is in the MTP block, and so does not directly follow the layer before it.
    pub is_mtp: bool,
    pub router: Router,
    pub experts: Experts,
    /// On a home card: the choices that the next router is predicted to make.
    pub predicted: Rows<DeviceChoice>,
}

/// Runs one of `layers`. `tokens` are the ids of the whole batch.
pub fn run(layers: &[MoeLayer], op: &MoeOp, tokens: &[u32], runtime: &mut Runtime) -> Result<()> {
    let layer = &layers[op.layer];
    if let RouterMode::Forced { .. } = runtime.mode {
        return layer.run_forced(op, runtime);
    }
    let next = layers.get(op.layer + 1).filter(|next| layer.can_predict(next));
    let next_router = next.filter(|_| runtime.pager.wants_predictions()).map(|next| &next.router);
    layer.run_routed(op, next_router, tokens, runtime)
}

impl MoeLayer {
    /// Starts reading the experts that follow from the tokens alone, before any layer has run.
    pub fn prefetch(&self, tokens: &[u32], runtime: &mut Runtime) -> Result<()> {
        match (&self.router.hash_table, &runtime.mode) {
            (Some(table), RouterMode::Natural { .. }) => {
                runtime.pager.prefetch(self.index, table.experts_of(tokens))
            }
            _ => Ok(()),
        }
    }

    /// Whether it can apply `next`'s router early, and whether that would tell the pager anything new.
    fn can_predict(&self, next: &Self) -> bool {
        next.experts.home == self.experts.home
            && next.is_mtp == self.is_mtp
            && next.router.hash_table.is_none()
    }

    fn run_routed(
        &self,
        op: &MoeOp,
        next_router: Option<&Router>,
        tokens: &[u32],
        runtime: &mut Runtime,
    ) -> Result<()> {
        let home = self.experts.home;
        let call = self.experts.call(op.input, op.output);
        let own_tokens = &tokens[tokens.len() - op.input.count..];
        let hashed = self.router.upload_hashed_experts(runtime.devices.backend(home), own_tokens)?;
        let home_has_started = match home {
            Device::Gpu(card) => self.route_on_card(card, op, &call, hashed, next_router, runtime)?,
            Device::Cpu => {
                let cpu = &mut runtime.devices.cpu;
                let scores = self.router.score(cpu, op);
                cpu.route(scores, self.router.rule, hashed, &mut runtime.routings[0]);
                false
            }
        };

        let Runtime { devices, pager, routings: [routing, prediction], mode } = runtime;
        if let RouterMode::Natural { trace: Some(trace) } = mode {
            self.write_trace(routing, trace);
        }
        pager.locate(self.index, routing);
        self.experts.choose_uploads(devices, routing, op.input.count);
        pager.request(self.index, routing, Some(tokens.len()))?;
        if let Some(router) = next_router {
            // The CPU predicts only now, while the misses are being read. The pager weighs what that costs it.
            let mut cost_bytes = 0;
            if home == Device::Cpu {
                let scores = router.score_residual(&mut devices.cpu, op);
                devices.cpu.route(scores, router.rule, None, prediction);
                cost_bytes = router.projection.matrix.shape.bytes();
            }
            pager.predict(self.index + 1, prediction, cost_bytes);
        }
        Schedule::new(&self.experts, routing, &call).run(devices, pager, home_has_started)
    }

    /// Routes on the home card, and waits once for all that the host needs.
    ///
    /// With a few tokens, the card goes straight on to the experts that it holds and to the shared expert, and the
    /// CPU is given the input. This then returns true.
    fn route_on_card(
        &self,
        card: usize,
        op: &MoeOp,
        call: &ExpertCall,
        hashed: Option<Rows<u32>>,
        next_router: Option<&Router>,
        runtime: &mut Runtime,
    ) -> Result<bool> {
        let Devices { cpu, gpus, .. } = &mut *runtime.devices;
        let gpu = &mut gpus[card];
        let tokens = op.input.count;
        let Grid { top_k, per_layer, .. } = self.grid;

        let scores = self.router.score(gpu, op);
        gpu.route(scores, self.router.rule, hashed, call.choices);
        let predicted = self.predicted.take(if next_router.is_some() { tokens } else { 0 });
        if let Some(router) = next_router {
            let scores = router.score_residual(gpu, op);
            gpu.route(scores, router.rule, None, predicted);
        }
        let starts_now = tokens <= FEW_TOKENS;
        let input = op.input.take(if starts_now { tokens } else { 0 });
        gpu.send([call.choices.region(), predicted.region(), input.region()])?;
        if starts_now {
            gpu.run_chosen(&self.experts.call_on(card, call), top_k);
            self.experts.run_shared(gpu, input);
        }

        let words = gpu.receive()?;
        let (choices, input_words) = words.split_at(words.len() - input.length());
        let (own, next) = bytemuck::cast_slice(choices).split_at(call.choices.length());
        let [routing, prediction] = &mut *runtime.routings;
        routing.adopt(own, top_k, per_layer)?;
        prediction.adopt(next, top_k, per_layer)?;
        cpu.set(input, bytemuck::cast_slice(input_words))?;
        Ok(starts_now)
    }

    fn write_trace(&self, routing: &Routing, trace: &mut [u16]) {
        let own_rows = trace.chunks_mut(self.grid.top_k).skip(self.index).step_by(self.grid.layers);
        for (token, cells) in own_rows.enumerate() {
            for (cell, choice) in cells.iter_mut().zip(routing.choices_of(token)) {
                *cell = choice.expert as u16;
            }
        }
    }
}
