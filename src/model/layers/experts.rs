//! Runs a routed layer's chosen experts, each on the device that has it.
//!
//! The cards start first, and the CPU works on the rest meanwhile. Each device adds up its own experts' weighted
//! outputs, and the layer's *home*, which has its dense weights, adds up those sums.

use super::DenseFfn;
use crate::backend::cuda::{ExpertCall, FEW_TOKENS};
use crate::backend::{
    Backend, Device, Devices, ExpertBatch, ExpertWork, Gated, MAX_WAVE, MatrixShape, Need, Routing, Rows,
    Site,
};
use crate::error::Result;
use crate::model::Loader;
use crate::residency::{Grid, Pager};

pub struct Experts {
    pub home: Device,
    matrices: Gated<MatrixShape>,
    first_expert: usize,
    shared: Option<DenseFfn>,
    /// The card that prefill uploads busy experts to.
    streamer: Option<usize>,
    /// On the cards: each token's choices.
    choices: Rows,
    /// On the CPU: a row for each choice.
    outputs: Rows,
    /// At home: the shared expert's output and the other devices' sums.
    parts: Rows,
}

/// What has been done for a batch by the time that the host knows its routing.
#[derive(Clone, Copy, Default)]
pub struct Headstart {
    /// The home card has been given its own experts and the shared one.
    pub home_is_at_work: bool,
    pub cpu_has_input: bool,
}

/// The rows of `parts` that wait to be added to `output`.
struct Sum {
    home: Device,
    output: Rows,
    parts: Rows,
    count: usize,
}

impl Sum {
    fn next_part(&mut self, devices: &mut Devices) -> Rows {
        if self.count + self.output.count > self.parts.count {
            self.finish(devices);
        }
        self.count += self.output.count;
        self.parts.slice(self.count - self.output.count..self.count)
    }

    fn finish(&mut self, devices: &mut Devices) {
        if self.count > 0 {
            devices.backend(self.home).add_scaled(
                self.output,
                self.parts.take(std::mem::take(&mut self.count)),
                1.0,
            );
        }
    }
}

impl Experts {
    pub fn load(loader: &mut Loader, block: usize, width: usize) -> Result<Self> {
        let (Grid { per_layer, top_k, .. }, tokens, home) =
            (loader.table.grid, loader.batch, loader.device());
        let (first_expert, matrices) =
            (loader.routers.len() * per_layer, loader.experts(block, width)?.matrices);
        let shared = loader.has(&format!("blk.{block}.ffn_down_shexp.weight"));
        let shared = shared.then(|| DenseFfn::load(loader, block, "_shexp", width)).transpose()?;

        let devices = &mut *loader.devices;
        devices.cpu.reserve(Need::FeedForward { matrices, tokens });
        let takes_part = |&card: &usize| home == Device::Gpu(card) || devices.gpus[card].takes_experts();
        let cards: Vec<_> = (0..devices.gpus.len()).filter(takes_part).collect();
        for &card in &cards {
            devices.gpus[card].reserve_experts(matrices, tokens, per_layer, top_k);
            // The input, with the choices and a guess at the next layer's.
            devices.gpus[card].reserve(Need::Transfer { floats: tokens * (width + 4 * top_k) });
        }
        let streamer = home
            .card()
            .into_iter()
            .chain(cards.iter().copied())
            .find(|&card| devices.gpus[card].can_stream());
        // For a few tokens there is room for all parts at once, so that one launch adds them.
        let parts = cards.len() + usize::from(shared.is_some());
        let part_rows = if parts == 0 { 0 } else { tokens.max(parts * tokens.min(FEW_TOKENS)) };
        let cards: Vec<_> = cards.into_iter().map(Device::Gpu).collect();
        Ok(Self {
            home,
            matrices,
            first_expert,
            shared,
            streamer,
            choices: devices.scratch(&cards, "choices", tokens, 2 * top_k),
            outputs: devices.scratch(&[Device::Cpu], "expert outputs", tokens * top_k, width),
            parts: devices.scratch(&[home], "parts", part_rows, width),
        })
    }

    pub fn call(&self, input: Rows, output: Rows) -> ExpertCall {
        ExpertCall {
            matrices: self.matrices,
            first_expert: self.first_expert,
            input,
            choices: self.choices.take(input.count),
            output,
        }
    }

    /// Runs the shared expert, if there is one, into the first part.
    pub fn run_shared(&self, devices: &mut Devices, input: Rows) {
        if let Some(shared) = &self.shared {
            shared.apply(devices.backend(self.home), input, self.parts.take(input.count));
        }
    }

    /// Sends to a card those of the host's experts that have tokens enough to pay for the upload.
    pub fn choose_uploads(&self, devices: &Devices, routing: &mut Routing, tokens: usize) {
        if let Some(card) = self.streamer.filter(|_| tokens > FEW_TOKENS) {
            let least = devices.break_even.tokens(card, self.matrices);
            routing.place(|group| {
                if group.site == Site::Cpu && group.rows.len() >= least {
                    Site::Streamed { card }
                } else {
                    group.site
                }
            });
        }
    }

    /// The pager must have been asked for the routing's experts.
    pub fn run(
        &self,
        devices: &mut Devices,
        pager: &mut Pager,
        routing: &Routing,
        call: &ExpertCall,
        start: Headstart,
    ) -> Result<()> {
        let (home, ExpertCall { input, output, .. }) = (self.home, *call);
        let cards_used = routing
            .groups()
            .iter()
            .filter_map(|group| group.site.card())
            .fold(0u32, |bits, card| bits | 1 << card);
        let guests = (0..devices.gpus.len())
            .filter(move |&card| cards_used >> card & 1 == 1 && home != Device::Gpu(card));
        let cpu_works = home == Device::Cpu || routing.groups().iter().any(|group| group.site == Site::Cpu);

        if !start.cpu_has_input && (cpu_works || guests.clone().next().is_some()) {
            devices.copy(input, home, Device::Cpu)?;
        }
        for card in guests.clone() {
            devices.copy(input, Device::Cpu, Device::Gpu(card))?;
            devices.gpus[card].begin_experts(call, routing, card)?;
        }
        if !start.home_is_at_work {
            self.run_shared(devices, input);
            home.card().map_or(Ok(()), |card| devices.gpus[card].begin_experts(call, routing, card))?;
        }
        let streamer = self
            .streamer
            .filter(|&card| routing.groups().iter().any(|group| group.site == Site::Streamed { card }));
        // A guest that has all its work sends its sum while the CPU computes.
        let mut last_guest = None;
        for card in guests.clone().filter(|&card| Some(card) != streamer) {
            self.send_sum(devices, routing, call, card, &mut last_guest)?;
        }

        let batch = ExpertBatch {
            matrices: self.matrices,
            routing,
            input,
            outputs: self.outputs.take(routing.choices().len()),
        };
        if cpu_works {
            devices.cpu.begin_experts(&batch);
        }
        let Devices { cpu, gpus, .. } = devices;
        pager.serve(routing, |wave| {
            let Some(card) = streamer else {
                cpu.run_experts(&batch, wave);
                return Ok(());
            };
            let mut sorted = [ExpertWork::default(); MAX_WAVE];
            let (sorted, is_local) = (&mut sorted[..wave.len()], |work: &ExpertWork| {
                routing.groups()[work.group].site == Site::Cpu
            });
            sorted.copy_from_slice(wave);
            sorted.sort_unstable_by_key(|work| (is_local(work), work.group));
            let (streamed, local) = sorted.split_at(sorted.partition_point(|work| !is_local(work)));
            gpus[card].stream_experts(call, routing, streamed, || cpu.run_experts(&batch, local))
        })?;

        if let Some(card) = streamer.filter(|&card| home != Device::Gpu(card)) {
            self.send_sum(devices, routing, call, card, &mut last_guest)?;
        }
        home.card().into_iter().for_each(|card| devices.gpus[card].finish_experts(call, routing));
        if cpu_works {
            devices.cpu.combine_experts(&batch, output);
        }
        let count = if self.shared.is_some() { output.count } else { 0 };
        let mut sum = Sum { home, output, parts: self.parts, count };
        // The last guest first: a CPU that waits for it has waited for them all.
        let guests =
            last_guest.into_iter().chain(guests.filter(|&card| Some(card) != last_guest)).map(Device::Gpu);
        for device in guests.chain((cpu_works && home != Device::Cpu).then_some(Device::Cpu)) {
            let part = sum.next_part(devices);
            devices.deliver(device, output, home, part)?;
        }
        sum.finish(devices);
        Ok(())
    }

    fn send_sum(
        &self,
        devices: &mut Devices,
        routing: &Routing,
        call: &ExpertCall,
        card: usize,
        last_guest: &mut Option<usize>,
    ) -> Result<()> {
        devices.gpus[card].finish_experts(call, routing);
        if let Some(earlier) = last_guest.replace(card).filter(|_| self.home == Device::Cpu) {
            let [gpu, earlier] = devices.two_cards(card, earlier);
            gpu.follow(earlier)?;
        }
        devices.dispatch(Device::Gpu(card), call.output)
    }
}
