//! Runs a routed layer's chosen experts, each on the device that has it.
//!
//! The cards start first, and the CPU works on the rest meanwhile. Each device adds up its own experts' weighted
//! outputs, and the layer's *home*, which has its dense weights, adds up those sums.

use super::{DenseFfn, FfnConfig, Projector};
use crate::backend::gpu::{ExpertCall, FEW_TOKENS};
use crate::backend::{
    Backend, Binary, Device, Devices, ExpertBatch, ExpertForm, ExpertWork, Gated, MAX_WAVE, Need, Routing,
    Rows, Site, Vector,
};
use crate::error::Result;
use crate::model::Loader;
use crate::residency::{Grid, Pager};

pub struct Experts {
    pub home: Device,
    /// With the CPU's biases.
    form: ExpertForm,
    /// Biases are dense, and each card that may run these experts has all of them.
    card_biases: Vec<(usize, Gated<Vector>)>,
    first_expert: usize,
    shared: Option<DenseFfn>,
    /// The shared expert is weighted by the sigmoid of this.
    shared_gate: Option<Projector>,
    /// The card that prefill uploads busy experts to.
    streamer: Option<usize>,
    /// On the cards: each token's choices.
    choices: Rows,
    /// On the CPU: a row for each choice.
    outputs: Rows,
    /// At home: the shared expert's output and the other devices' sums.
    parts: Rows,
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
    pub fn load(loader: &mut Loader, block: usize, config: FfnConfig) -> Result<Self> {
        let (width, activation) = (loader.width, config.activation);
        let (Grid { per_layer, top_k, .. }, tokens, home) =
            (loader.table.grid, loader.batch, loader.device());
        let (first_expert, matrices) = (loader.routers.len() * per_layer, loader.experts(block)?.matrices);
        let shared = loader.has(&format!("blk.{block}.ffn_down_shexp.weight"));
        let shared =
            shared.then(|| DenseFfn::load(loader, block, "_shexp", config.dense_activation())).transpose()?;
        let gate = format!("blk.{block}.ffn_gate_inp_shexp");
        let is_gated = shared.is_some() && loader.has(&format!("{gate}.weight"));
        let shared_gate = is_gated.then(|| loader.projector(&gate, width, 1, "shared gate")).transpose()?;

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
        let (mut form, mut card_biases) = (ExpertForm { matrices, activation, biases: None }, Vec::new());
        if loader.has(&format!("blk.{block}.ffn_down_exps.bias")) {
            let parts = Gated::from_array(["gate", "up", "down"]).zip(matrices).into_array();
            let [gate, up, down] = parts.map(|(part, matrix)| {
                loader.floats(&format!("blk.{block}.ffn_{part}_exps.bias"), &[matrix.rows, per_layer])
            });
            let values = [gate?, up?, down?];
            let values = Gated::from_array(values.each_ref()).zip(matrices);
            let mut place = |device| {
                values.map(|(values, matrix)| {
                    loader.devices.backend(device).vector(
                        loader.ledger,
                        matrix.rows * per_layer,
                        values.clone(),
                    )
                })
            };
            form.biases = Some(place(Device::Cpu));
            card_biases.extend(cards.iter().map(|&card| (card, place(Device::Gpu(card)))));
        }
        let (devices, cards): (_, Vec<_>) =
            (&mut *loader.devices, cards.into_iter().map(Device::Gpu).collect());
        Ok(Self {
            home,
            form,
            card_biases,
            shared_gate,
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
            form: self.form,
            first_expert: self.first_expert,
            input,
            choices: self.choices.take(input.count),
            output,
        }
    }

    /// The call as one card needs it.
    pub fn on(&self, card: usize, call: &ExpertCall) -> ExpertCall {
        let biases = self.card_biases.iter().find(|(holder, _)| *holder == card).map(|&(_, biases)| biases);
        ExpertCall { form: ExpertForm { biases, ..self.form }, ..*call }
    }

    /// Runs the shared expert, if there is one, into the first part.
    pub fn run_shared(&self, devices: &mut Devices, input: Rows) {
        let Some(shared) = &self.shared else { return };
        let (backend, output) = (devices.backend(self.home), self.parts.take(input.count));
        shared.apply(backend, input, output);
        if let Some(gate) = self.shared_gate.map(|gate| gate.of(input.count)) {
            backend.project(input, &[gate]);
            backend.binary(Binary::Sigmoid, gate.output.whole(), output.whole());
        }
    }

    /// Sends to a card those of the host's experts that have tokens enough to pay for the upload.
    pub fn choose_uploads(&self, devices: &Devices, routing: &mut Routing, tokens: usize) {
        if let Some(card) = self.streamer.filter(|_| tokens > FEW_TOKENS) {
            let least = devices.break_even.tokens(card, self.form.matrices);
            routing.place(|group| {
                if group.site == Site::Cpu && group.rows.len() >= least {
                    Site::Streamed { card }
                } else {
                    group.site
                }
            });
        }
    }

    /// The pager must have been asked for the routing's experts. With a headstart, the home card has been given its own
    /// and the shared one, and the CPU has the input.
    pub fn run(
        &self,
        devices: &mut Devices,
        pager: &mut Pager,
        routing: &Routing,
        call: &ExpertCall,
        has_headstart: bool,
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

        if !has_headstart && (cpu_works || guests.clone().next().is_some()) {
            devices.copy(input, home, Device::Cpu)?;
        }
        for card in guests.clone() {
            devices.copy(input, Device::Cpu, Device::Gpu(card))?;
            devices.gpus[card].begin_experts(&self.on(card, call), routing, card)?;
        }
        if !has_headstart {
            self.run_shared(devices, input);
            home.card().map_or(Ok(()), |card| {
                devices.gpus[card].begin_experts(&self.on(card, call), routing, card)
            })?;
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
            form: self.form,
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
            gpus[card]
                .stream_experts(&self.on(card, call), routing, streamed, || cpu.run_experts(&batch, local))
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
