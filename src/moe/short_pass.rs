//! A routed layer in a short pass, where the cards' launches do not depend on the routing.
//!
//! The home device sends its choices and its input to each other device that may have one of the layer's experts.
//! All of them then work at once, and the home adds the sums that they send back. If the cards have all of the
//! layer's experts, the host takes no part, and learns the routing from a log when the pass has ended.

use super::{MoeLayer, MoeOp, Runtime, Schedule, cards_in};
use crate::backend::gpu::{ExpertCall, FEW_TOKENS, Message};
use crate::backend::{Device, DeviceChoice, Devices, HostAccess, Rows};
use crate::error::Result;
use crate::residency::Pager;
use crate::settings::MAX_GPUS;

/// The busiest expert of a batch is taken to have this many times the tokens of an average one.
const BUSIEST_FACTOR: usize = 4;
/// The place of the predicted choices in the home's message.
const PREDICTED_PART: usize = 1;

/// What is settled for all routed layers before a short pass starts.
#[derive(Clone, Copy)]
pub struct ShortPass {
    pub tokens: usize,
    /// Whether the next layer's routing is predicted.
    pub predicts: bool,
    /// On the cards: `tokens` rows of choices for each routed layer.
    pub log: Rows<DeviceChoice>,
}

impl ShortPass {
    pub fn run(self, layers: &[MoeLayer], op: &MoeOp, runtime: &mut Runtime) -> Result<()> {
        let layer = &layers[op.layer];
        let experts = &layer.experts;
        let home = experts.home;
        let holders = runtime.pager.holders(layer.index);
        let remote_mask = holders.cards & !home.card().map_or(0, |card| 1 << card);
        let cpu_helps = home != Device::Cpu && !holders.is_complete;
        let host_takes_part = home == Device::Cpu || cpu_helps;
        let next_router = layer.next_router(layers).filter(|_| self.predicts && host_takes_part);

        let call = experts.call(op.input, op.output);
        let mut home_call = call;
        let mut predicted = layer.predicted.take(0);
        if let Device::Gpu(card) = home {
            home_call.choices = self.logged(op);
            predicted = layer.route_on_card(card, op, &home_call, next_router, self.tokens, runtime.devices);
        } else if runtime.devices.host_works() {
            layer.route_on_cpu(op, self.tokens, runtime);
            runtime.devices.cpu.write(call.choices, |cells| {
                runtime.routings[0].export(cells);
                Ok(())
            })?;
        }

        let devices = &mut *runtime.devices;
        let parts = |call: &ExpertCall| [call.choices.region(), predicted.region(), call.input.region()];
        let request =
            (remote_mask != 0 || cpu_helps).then(|| devices.send(home, &parts(&home_call))).transpose()?;
        if let Device::Gpu(card) = home {
            experts.start_home(devices, card, &home_call);
            if request.is_some() {
                devices.submit(card)?;
            }
        }
        let mut sums = [None; MAX_GPUS];
        for card in cards_in(remote_mask) {
            let request = request.expect("a remote card has been sent the input");
            devices.receive_on(card, request, &parts(&call), Some(PREDICTED_PART))?;
            devices.gpus[card].run_held(&experts.call_on(card, &call), None);
            sums[card] = Some(devices.send(Device::Gpu(card), &[op.output.region()])?);
        }

        if host_takes_part && devices.host_works() {
            if let Some(request) = request.filter(|_| cpu_helps) {
                read_request(layer, request, &call, runtime)?;
            }
            layer.request(op, next_router, self.tokens, false, runtime)?;
            let schedule = Schedule::new(experts, &runtime.routings[0], &call);
            schedule.run_on_host(runtime.devices, runtime.pager)?;
            if !schedule.cpu_works() {
                runtime.devices.cpu.clear(op.output)?;
            }
        }
        let cpu_sum =
            cpu_helps.then(|| runtime.devices.send(Device::Cpu, &[op.output.region()])).transpose()?;
        let mut sums = sums.into_iter().chain([cpu_sum]).flatten();
        sums.try_for_each(|sum| runtime.devices.add_message(sum, home, op.output))
    }

    /// After the pass, gives the pager the routing of a layer in which the host took no part.
    pub fn read_log(self, layers: &[MoeLayer], op: &MoeOp, runtime: &mut Runtime) -> Result<()> {
        let layer = &layers[op.layer];
        let is_complete = runtime.pager.holders(layer.index).is_complete;
        let Some(card) = layer.experts.home.card().filter(|_| is_complete) else { return Ok(()) };
        let log = bytemuck::cast_slice(&runtime.devices.results(card)[..self.log.region().words()]);
        let choices = &log[op.layer * self.tokens * self.log.width..][..self.logged(op).length()];
        runtime.routings[0].adopt(choices, layer.grid.top_k, layer.grid.per_layer)?;
        layer.request(op, None, self.tokens, false, runtime)
    }

    fn logged(self, op: &MoeOp) -> Rows<DeviceChoice> {
        let first = op.layer * self.tokens;
        self.log.slice(first..first + op.input.count)
    }
}

/// Waits for the home card's message, and gives the CPU the routing and the input.
fn read_request(layer: &MoeLayer, request: Message, call: &ExpertCall, runtime: &mut Runtime) -> Result<()> {
    runtime.devices.read_message(request, |words, cpu| {
        let (choices, input) = words.split_at(words.len() - call.input.length());
        layer.adopt(choices, call, runtime.routings)?;
        cpu.set(call.input, bytemuck::cast_slice(input))
    })
}

impl MoeLayer {
    /// Whether a pass of `tokens` is likely to gain by uploading an expert, which a short pass cannot do.
    pub fn may_upload(&self, tokens: usize, devices: &Devices, pager: &Pager) -> bool {
        tokens > FEW_TOKENS
            && !pager.holders(self.index).is_complete
            && self.experts.break_even(devices).is_some_and(|break_even| tokens >= break_even)
            && self.streaming_tokens(devices).is_some_and(|needed| BUSIEST_FACTOR * tokens >= needed)
    }
}
