//! The mixture of experts: route, ask the pager for the chosen experts, and run them.
//!
//! On a card, the routing is the one thing in a layer that the host waits for.

use std::sync::atomic::{AtomicU64, Ordering};

use super::experts::Experts;
use super::hashed::HashTable;
use super::{Batch, FfnConfig, Layer, Pass, Router, Step};
use crate::backend::gpu::{ExpertCall, FEW_TOKENS};
use crate::backend::{Backend, Device, Devices, Norm, Routing, Rows};
use crate::error::{Result, fail};
use crate::model::Loader;
use crate::residency::{ExpertId, Grid, Pager};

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

pub struct RoutedFfn {
    grid: Grid,
    /// Among the routed layers.
    layer: usize,
    experts: Experts,
    table: Option<HashTable>,
    /// On a card: the choices that the next router is guessed to make.
    guesses: Rows,
}

impl RoutedFfn {
    pub fn load(loader: &mut Loader, block: usize, norm: Option<Norm>, config: FfnConfig) -> Result<Self> {
        let (grid, layer) = (loader.table.grid, loader.routers.len());
        let experts = Experts::load(loader, block, config)?;
        let table = config.is_hashed.then(|| HashTable::load(loader, block)).transpose()?;
        let router = Router::load(loader, block, norm, config)?;
        loader.routers.push(router);
        let guesses = loader.scratch("guesses", if experts.home == Device::Cpu { 0 } else { 2 * grid.top_k });
        Ok(Self { grid, layer, experts, table, guesses })
    }

    /// Routes on the home card, and waits once for all that the host needs. With a few tokens, the card goes
    /// straight on to the experts that it holds, and this returns true.
    fn route_on_card(
        &self,
        Pass { devices, routings: [routing, guess], .. }: &mut Pass,
        card: usize,
        call: &ExpertCall,
        (router, next, given): (&Router, Option<&Router>, Option<Rows>),
        step: Step,
    ) -> Result<bool> {
        let (gpu, tokens, top_k) = (&mut devices.gpus[card], call.input.count, self.grid.top_k);
        let (few, guesses) =
            (tokens <= FEW_TOKENS, self.guesses.take(if next.is_some() { tokens } else { 0 }));
        let scores = router.score(gpu, step);
        gpu.route(scores, router.rule, given, call.choices);
        if let Some(next) = next {
            let scores = next.score_stream(gpu, step);
            gpu.route(scores, next.rule, None, guesses);
        }
        let input = call.input.take(if few { tokens } else { 0 });
        gpu.send([call.choices, guesses, input])?;
        if few {
            gpu.run_chosen(&self.experts.on(card, call), top_k);
            self.experts.run_shared(devices, input);
        }

        let Devices { cpu, gpus, .. } = devices;
        let (choices, rest) = gpus[card].receive()?.split_at(tokens * 2 * top_k);
        let (guessed, values) = rest.split_at(guesses.count * guesses.width);
        routing.adopt(choices, top_k, self.grid.per_layer)?;
        guess.adopt(guessed, top_k, self.grid.per_layer)?;
        cpu.set(input, values).map(|()| few)
    }

    fn run_routed(&self, pass: &mut Pass, step: Step) -> Result<()> {
        let Step { input, output, routers, .. } = step;
        let (home, call, router) =
            (self.experts.home, self.experts.call(input, output), &routers[self.layer]);
        let next = routers
            .get(self.layer + 1)
            .filter(|next| next.device == home && !next.is_hashed && pass.pager.wants_predictions());
        let tokens = &step.batch.tokens[step.batch.tokens.len() - input.count..];
        let given = self.table.as_ref().map(|table| table.give(pass.devices, tokens)).transpose()?;
        let has_headstart = match home {
            Device::Gpu(card) => self.route_on_card(pass, card, &call, (router, next, given), step)?,
            Device::Cpu => {
                let scores = router.score(&mut pass.devices.cpu, step);
                pass.devices.cpu.route(scores, router.rule, given, &mut pass.routings[0]);
                false
            }
        };

        let Pass { devices, pager, routings: [routing, guess], steering, .. } = pass;
        if let Steering::Routers { trace: Some(trace) } = steering {
            for (token, cells) in
                trace.chunks_mut(self.grid.top_k).skip(self.layer).step_by(self.grid.layers).enumerate()
            {
                cells
                    .iter_mut()
                    .zip(routing.choices_of(token))
                    .for_each(|(cell, choice)| *cell = choice.expert as u16);
            }
        }
        pager.locate(self.layer, routing);
        self.experts.choose_uploads(devices, routing, input.count);
        pager.request(self.layer, routing, Some(step.batch.tokens.len()))?;
        if let Some(next) = next {
            // The CPU guesses only now, while the misses are being read.
            if home == Device::Cpu {
                let scores = next.score_stream(&mut devices.cpu, step);
                devices.cpu.route(scores, next.rule, None, guess);
            }
            pager.predict(
                self.layer + 1,
                guess,
                if home == Device::Cpu { next.linear.matrix.shape.bytes() } else { 0 },
            );
        }
        self.experts.run(devices, pager, routing, &call, has_headstart)
    }

    /// Runs these experts, and says whether the output is finite.
    fn run_forced(
        &self,
        devices: &mut Devices,
        pager: &mut Pager,
        routing: &mut Routing,
        experts: &[u32],
        call: &ExpertCall,
    ) -> Result<bool> {
        routing.force(experts);
        pager.locate(self.layer, routing);
        pager.request(self.layer, routing, None)?;
        self.experts.run(devices, pager, routing, call, false)?;
        is_finite(devices.backend(self.experts.home), call.output)
    }
}

fn is_finite(backend: &mut dyn Backend, rows: Rows) -> Result<bool> {
    Ok(backend.read(rows)?.iter().all(|value| value.is_finite()))
}

impl Layer for RoutedFfn {
    fn foresee(&self, pass: &mut Pass, batch: Batch) -> Result<()> {
        match (&self.table, &pass.steering) {
            (Some(table), Steering::Routers { .. }) => {
                pass.pager.expect(self.layer, table.experts_of(batch.tokens))
            }
            _ => Ok(()),
        }
    }

    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()> {
        let Pass {
            devices,
            pager,
            routings: [routing, _],
            steering: Steering::Forced { experts, meter, faults },
            ..
        } = pass
        else {
            return self.run_routed(pass, step);
        };
        let (home, experts, call) =
            (self.experts.home, experts[self.layer], self.experts.call(step.input, step.output));
        let router = &step.routers[self.layer];
        let scores = router.score(devices.backend(home), step);
        home.card()
            .into_iter()
            .for_each(|card| devices.gpus[card].route(scores, router.rule, None, call.choices));
        meter.fetch_add(experts.len() as u64, Ordering::Relaxed);
        if self.run_forced(devices, pager, routing, experts, &call)? {
            return Ok(());
        }

        if !(is_finite(devices.backend(home), step.input)?
            && self.run_forced(devices, pager, routing, &[], &call)?)
        {
            fail!(
                Model,
                "the dense weights up to routed layer {} give NaN; download the model again",
                self.layer
            );
        }
        for &expert in experts {
            if !self.run_forced(devices, pager, routing, &[expert], &call)? {
                faults.push(self.grid.id(self.layer, expert));
            }
        }
        // Without any of them, so that later layers are not blamed.
        self.run_forced(devices, pager, routing, &[], &call).map(drop)
    }
}
