//! One routed layer, across all tiers and devices: route the tokens, ask the pager for the chosen experts, and run
//! each where it is.
//!
//! A layer's *home* is the device that has its dense weights. This file has the usual pass, in which the host waits
//! for a home card's routing. [`short_pass`] has decode on cards, and [`long_batch`] has prefill layer by layer.

mod experts;
mod long_batch;
mod router;
mod schedule;
mod short_pass;
mod warmup;

use std::sync::atomic::AtomicU64;

pub use experts::{Experts, SharedExpert};
pub use long_batch::{LongLayer, LongRows};
pub use router::{HashTable, Router};
use schedule::Schedule;
pub use short_pass::ShortPass;

use crate::backend::gpu::ExpertCall;
use crate::backend::{Device, DeviceChoice, Devices, Routing, Rows};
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
    /// The experts' input and output. They are those of the layer, unless the experts work in a latent space.
    pub input: Rows,
    pub output: Rows,
    pub layer_input: Rows,
    pub layer_output: Rows,
    /// The residual stream that `layer_input` was made from. The next layer's router is applied to it as a prediction.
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

/// The cards whose bits are set.
fn cards_in(mask: u32) -> impl Iterator<Item = usize> {
    let end = (u32::BITS - mask.leading_zeros()) as usize;
    (0..end).filter(move |card| mask >> card & 1 == 1)
}

/// Runs one of `layers`, in a batch of `tokens`.
pub fn run(layers: &[MoeLayer], op: &MoeOp, tokens: usize, runtime: &mut Runtime) -> Result<()> {
    let layer = &layers[op.layer];
    if let RouterMode::Forced { .. } = runtime.mode {
        return layer.run_forced(op, runtime);
    }
    let next_router = layer.next_router(layers).filter(|_| runtime.pager.wants_predictions());
    layer.run_routed(op, next_router, tokens, runtime)
}

impl MoeLayer {
    /// With hash routing, gives the router the batch's experts before any layer has run.
    pub fn write_inputs(&self, tokens: &[u32], devices: &mut Devices) -> Result<()> {
        let Some(table) = &self.router.hash_table else { return Ok(()) };
        table.write(devices.backend(self.experts.home), tokens)
    }

    /// Starts reading the experts that follow from the tokens alone.
    pub fn prefetch(&self, tokens: &[u32], runtime: &mut Runtime) -> Result<()> {
        match (&self.router.hash_table, &runtime.mode) {
            (Some(table), RouterMode::Natural { .. }) => {
                runtime.pager.prefetch(self.index, table.experts_of(tokens))
            }
            _ => Ok(()),
        }
    }

    /// The next layer's router, if this layer can apply it early and that would tell the pager anything new.
    fn next_router<'a>(&self, layers: &'a [Self]) -> Option<&'a Router> {
        let next = layers.get(self.index + 1)?;
        let can_predict = next.experts.home == self.experts.home
            && next.is_mtp == self.is_mtp
            && next.router.hash_table.is_none();
        can_predict.then_some(&next.router)
    }

    fn run_routed(
        &self,
        op: &MoeOp,
        next_router: Option<&Router>,
        tokens: usize,
        runtime: &mut Runtime,
    ) -> Result<()> {
        let call = self.experts.call(op.input, op.output);
        let mut is_done = false;
        if let Device::Gpu(card) = self.experts.home {
            let predicted = self.route_on_card(card, op, &call, next_router, tokens, runtime.devices);
            runtime.devices.gpus[card].send([call.choices.region(), predicted.region()])?;
            // A card that has all of the layer's experts does not wait for the host to see the routing.
            is_done = runtime.pager.holders(self.index).is_only(card);
            if is_done {
                self.experts.start_home(runtime.devices, card, &call);
            }
            self.adopt(runtime.devices.gpus[card].receive()?, &call, runtime.routings)?;
        } else {
            self.route_on_cpu(op, tokens, runtime);
        }
        self.request(op, next_router, tokens, true, runtime)?;
        if is_done {
            return Ok(());
        }
        Schedule::new(&self.experts, &runtime.routings[0], &call).run(runtime.devices, runtime.pager)
    }

    /// Leaves the routing in the runtime.
    fn route_on_cpu(&self, op: &MoeOp, tokens: usize, runtime: &mut Runtime) {
        let cpu = &mut runtime.devices.cpu;
        let scores = self.router.score(cpu, op, None);
        cpu.route(scores, self.router.rule, self.router.hashed(op, tokens), &mut runtime.routings[0]);
    }

    /// Fills the call's choices on the home card, and the shared expert's gate. Returns the choices that the next
    /// router is predicted to make, which have no rows without one.
    fn route_on_card(
        &self,
        card: usize,
        op: &MoeOp,
        call: &ExpertCall,
        next_router: Option<&Router>,
        tokens: usize,
        devices: &mut Devices,
    ) -> Rows<DeviceChoice> {
        let gpu = &mut devices.gpus[card];
        let scores = self.router.score(gpu, op, self.experts.shared_gate(op.input.count));
        gpu.route(scores, self.router.rule, self.router.hashed(op, tokens), call.choices);
        let Some(router) = next_router else { return self.predicted.take(0) };
        let predicted = self.predicted.take(op.input.count);
        let scores = router.score_residual(gpu, op);
        gpu.route(scores, router.rule, None, predicted);
        predicted
    }

    /// Takes over a card's choices for the call, and the predicted ones that follow them.
    fn adopt(
        &self,
        words: &[u32],
        call: &ExpertCall,
        [routing, prediction]: &mut [Routing; 2],
    ) -> Result<()> {
        let Grid { top_k, per_layer, .. } = self.grid;
        let (own, next) = bytemuck::cast_slice(words).split_at(call.choices.length());
        routing.adopt(own, top_k, per_layer)?;
        prediction.adopt(next, top_k, per_layer)
    }

    /// Gives each of the routing's experts its site, asks the pager for them, and passes on any prediction.
    fn request(
        &self,
        op: &MoeOp,
        next_router: Option<&Router>,
        tokens: usize,
        may_upload: bool,
        runtime: &mut Runtime,
    ) -> Result<()> {
        let Runtime { devices, pager, routings: [routing, prediction], mode } = runtime;
        if let RouterMode::Natural { trace: Some(trace) } = mode {
            self.write_trace(routing, trace);
        }
        pager.locate(self.index, routing);
        if may_upload {
            self.experts.choose_uploads(devices, routing, op.input.count);
        }
        pager.request(self.index, routing, Some(tokens))?;
        if let Some(router) = next_router {
            // The CPU predicts only now, while the misses are being read. The pager weighs what that costs it.
            let mut cost_bytes = 0;
            if self.experts.home == Device::Cpu {
                let scores = router.score_residual(&mut devices.cpu, op);
                devices.cpu.route(scores, router.rule, None, prediction);
                cost_bytes = router.projection.matrix.shape.bytes();
            }
            pager.predict(self.index + 1, prediction, cost_bytes);
        }
        Ok(())
    }

    /// The fewest tokens of a batch in which an average expert has enough to be uploaded, unless no card streams.
    pub fn streaming_tokens(&self, devices: &Devices) -> Option<usize> {
        let break_even = self.experts.break_even(devices)?;
        Some(break_even.saturating_mul(self.grid.per_layer).div_ceil(self.grid.top_k))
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
