//! The order in which the devices work on a layer's chosen experts.
//!
//! The cards start first, on the experts that they hold. Meanwhile the CPU runs the rest as the pager delivers
//! them. Each device adds up the weighted outputs of its own experts, and the home device adds up those sums. A
//! *remote* card is one that has work here and is not the home.

use super::Experts;
use crate::backend::gpu::ExpertCall;
use crate::backend::{Device, Devices, Emit, ExpertBatch, ExpertWork, MAX_WAVE, Routing, Site};
use crate::error::Result;
use crate::residency::Pager;

pub struct Schedule<'a> {
    experts: &'a Experts,
    routing: &'a Routing,
    call: &'a ExpertCall,
    /// A bit for each remote card.
    remote_mask: u32,
    /// The CPU works if it has an expert. As the home it always does, since it must then fill the output.
    cpu_works: bool,
    /// The card that experts are uploaded to, if this batch has any such.
    upload_card: Option<usize>,
    /// The remote card that was the last to start sending its sum.
    last_sender: Option<usize>,
}

impl<'a> Schedule<'a> {
    /// Each of the routing's groups must have its site, and the pager must have been asked for their experts.
    pub fn new(experts: &'a Experts, routing: &'a Routing, call: &'a ExpertCall) -> Self {
        let sites = routing.groups().iter().map(|group| group.site);
        let remote_cards =
            sites.clone().filter_map(Site::card).filter(|&card| experts.home != Device::Gpu(card));
        let has_site = |wanted: Site| sites.clone().any(|site| site == wanted);
        Self {
            experts,
            routing,
            call,
            remote_mask: remote_cards.fold(0, |mask, card| mask | 1 << card),
            cpu_works: experts.home == Device::Cpu || has_site(Site::Cpu),
            upload_card: experts.upload_card.filter(|&card| has_site(Site::Streamed { card })),
            last_sender: None,
        }
    }

    /// Fills the call's output. If `home_has_started`, the home card is already running its own experts and the
    /// shared one, and the CPU has the input.
    pub fn run(mut self, devices: &mut Devices, pager: &mut Pager, home_has_started: bool) -> Result<()> {
        self.start_cards(devices, home_has_started)?;
        // A remote card that has all its work sends its sum while the CPU computes.
        for card in self.remote_cards() {
            if Some(card) != self.upload_card {
                self.send_sum(devices, card)?;
            }
        }

        let batch = ExpertBatch {
            shape: self.experts.shape,
            routing: self.routing,
            input: self.call.input,
            outputs: self.experts.outputs.take(self.routing.choices().len()),
        };
        if self.cpu_works {
            devices.cpu.begin_experts(&batch);
        }
        pager.serve(self.routing, |wave| self.run_wave(devices, &batch, wave))?;

        let home = self.experts.home;
        if let Some(card) = self.upload_card.filter(|&card| home != Device::Gpu(card)) {
            self.send_sum(devices, card)?;
        }
        if let Device::Gpu(card) = home {
            devices.gpus[card].finish_experts(self.call, self.routing);
        }
        if self.cpu_works {
            devices.cpu.combine_experts(&batch, self.call.output);
        }
        self.add_partial_sums(devices)
    }

    fn remote_cards(&self) -> impl Iterator<Item = usize> + use<> {
        let mask = self.remote_mask;
        let end = (u32::BITS - mask.leading_zeros()) as usize;
        (0..end).filter(move |card| mask >> card & 1 == 1)
    }

    /// Gives each device the input, and starts each card on the experts that it holds.
    fn start_cards(&self, devices: &mut Devices, home_has_started: bool) -> Result<()> {
        let home = self.experts.home;
        let input = self.call.input;
        // The input reaches a remote card by way of the host.
        if !home_has_started && (self.cpu_works || self.remote_mask != 0) {
            devices.copy(input.region(), home, Device::Cpu)?;
        }
        for card in self.remote_cards() {
            devices.copy(input.region(), Device::Cpu, Device::Gpu(card))?;
            self.start_card(devices, card)?;
        }
        if !home_has_started {
            self.experts.run_shared(devices.backend(home), input);
            if let Device::Gpu(card) = home {
                self.start_card(devices, card)?;
            }
        }
        Ok(())
    }

    fn start_card(&self, devices: &mut Devices, card: usize) -> Result<()> {
        devices.gpus[card].begin_experts(&self.experts.call_on(card, self.call), self.routing, card)
    }

    /// Runs experts that have arrived in host memory. Some may be uploaded while the CPU computes the others.
    fn run_wave(&self, devices: &mut Devices, batch: &ExpertBatch, wave: &[ExpertWork]) -> Result<()> {
        let Devices { cpu, gpus, .. } = devices;
        let Some(card) = self.upload_card else {
            cpu.run_experts(batch, wave);
            return Ok(());
        };
        let is_for_cpu = |work: &ExpertWork| self.routing.groups()[work.group].site == Site::Cpu;
        let sorted = &mut [ExpertWork::default(); MAX_WAVE][..wave.len()];
        sorted.copy_from_slice(wave);
        sorted.sort_unstable_by_key(|work| (is_for_cpu(work), work.group));
        let (for_card, for_cpu) = sorted.split_at(sorted.partition_point(|work| !is_for_cpu(work)));
        let call = self.experts.call_on(card, self.call);
        gpus[card].stream_experts(&call, self.routing, for_card, || cpu.run_experts(batch, for_cpu))
    }

    /// Has a remote card add up its experts' outputs, and start sending the sum.
    fn send_sum(&mut self, devices: &mut Devices, card: usize) -> Result<()> {
        devices.gpus[card].finish_experts(self.call, self.routing);
        // For a home on the CPU the senders form a chain, so that one wait for the last covers them all.
        if let Some(earlier) = self.last_sender.replace(card)
            && self.experts.home == Device::Cpu
        {
            let [gpu, earlier] = devices.two_cards(card, earlier);
            gpu.follow(earlier)?;
        }
        devices.start_copy(Device::Gpu(card), self.call.output.region())
    }

    /// Brings the other devices' sums home, and adds them and the shared expert's output to the home's own sum.
    fn add_partial_sums(&self, devices: &mut Devices) -> Result<()> {
        let home = self.experts.home;
        let output = self.call.output;
        let room = self.experts.partial_sums;
        let earlier_senders = self.remote_cards().filter(|&card| Some(card) != self.last_sender);
        let cards = self.last_sender.into_iter().chain(earlier_senders).map(Device::Gpu);
        let cpu = (self.cpu_works && home != Device::Cpu).then_some(Device::Cpu);

        let mut filled_rows = if self.experts.shared.is_some() { output.count } else { 0 };
        for device in cards.chain(cpu) {
            if filled_rows + output.count > room.count {
                devices.backend(home).add_scaled(output, room.take(filled_rows), 1.0);
                filled_rows = 0;
            }
            let sum = room.slice(filled_rows..filled_rows + output.count);
            devices.finish_copy(device, output.region(), home, sum.region())?;
            filled_rows += output.count;
        }
        if filled_rows > 0 {
            devices.backend(home).add_scaled(output, room.take(filled_rows), 1.0);
        }
        Ok(())
    }
}
