//! A layer's experts: the devices that may run them, and the scratch that those need.

use crate::backend::gpu::{ExpertCall, FEW_TOKENS, SharedCall};
use crate::backend::{
    Activation, Backend, Binary, Buffer, Device, DeviceChoice, Devices, Emit, ExpertShape, ExpertVectors,
    Gated, Matrix, Need, Projection, Routing, Rows, Site,
};
use crate::error::Result;
use crate::residency::Grid;

/// A dense network that every token goes through, beside its routed experts.
pub struct SharedExpert {
    pub matrices: Gated<Matrix>,
    pub activation: Activation,
    /// Its output is weighted by the sigmoid of this.
    pub gate: Option<Projection>,
}

pub struct Experts {
    pub(super) home: Device,
    /// Its vectors are the CPU's.
    pub(super) shape: ExpertShape,
    /// The cards that may run these experts. Biases and scales count as dense weights, so each card has all of them.
    cards: Vec<(usize, ExpertVectors)>,
    /// The index of the layer's first expert among all of the model's.
    first_expert: usize,
    pub(super) shared: Option<SharedExpert>,
    /// The card to which prefill uploads experts that have many tokens.
    pub(super) upload_card: Option<usize>,
    /// On the CPU and the cards: each token's choices.
    pub(super) choices: Rows<DeviceChoice>,
    /// On the CPU: a row for each choice.
    pub(super) outputs: Rows,
    /// On the home device: the shared expert's output, or the sum from another device.
    pub(super) partial_sums: Rows,
}

impl Experts {
    /// Reserves what routed layer `layer` needs on every device, for batches of up to `tokens`.
    pub fn reserve(
        devices: &mut Devices,
        home: Device,
        (grid, layer): (Grid, usize),
        shape: ExpertShape,
        shared: Option<SharedExpert>,
        tokens: usize,
    ) -> Self {
        let Grid { per_layer, top_k, .. } = grid;
        let matrices = shape.matrices;
        let width = matrices.down.rows;
        devices.cpu.reserve(Need::FeedForward { matrices, tokens });
        let takes_part = |&card: &usize| home == Device::Gpu(card) || devices.gpus[card].takes_experts();
        let cards: Vec<_> = (0..devices.gpus.len()).filter(takes_part).collect();
        for &card in &cards {
            devices.gpus[card].reserve_experts(matrices, tokens, top_k);
            // A card sends the input together with its choices and with those predicted for the next layer.
            let choice_words = top_k * size_of::<DeviceChoice>() / size_of::<u32>();
            devices.gpus[card].reserve(Need::Transfer { words: tokens * (width + 2 * choice_words) });
        }
        let mut home_first = home.card().into_iter().chain(cards.iter().copied());
        let upload_card = home_first.find(|&card| devices.gpus[card].can_stream());

        let sum_rows = if cards.is_empty() && shared.is_none() { 0 } else { tokens };
        let users: Vec<_> = cards.iter().copied().map(Device::Gpu).chain([Device::Cpu]).collect();
        Self {
            home,
            shape,
            cards: cards.into_iter().map(|card| (card, ExpertVectors::default())).collect(),
            first_expert: layer * per_layer,
            shared,
            upload_card,
            choices: devices.scratch(&users, Buffer::ExpertChoices, tokens, top_k),
            outputs: devices.scratch(&[Device::Cpu], Buffer::ExpertOutputs, tokens * top_k, width),
            partial_sums: devices.scratch(&[home], Buffer::PartialSums, sum_rows, width),
        }
    }

    /// The width of an expert's input and output.
    pub fn input_width(&self) -> usize {
        self.shape.matrices.down.rows
    }

    /// Has `place` put the biases and scales on each device that may run these experts.
    pub fn place_vectors(&mut self, mut place: impl FnMut(Device) -> ExpertVectors) {
        self.shape.vectors = place(Device::Cpu);
        for (card, vectors) in &mut self.cards {
            *vectors = place(Device::Gpu(*card));
        }
    }

    pub(super) fn call(&self, input: Rows, output: Rows) -> ExpertCall {
        let choices = self.choices.take(input.count);
        ExpertCall { shape: self.shape, first_expert: self.first_expert, input, choices, output }
    }

    /// The call with the vectors of one card.
    pub(super) fn call_on(&self, card: usize, call: &ExpertCall) -> ExpertCall {
        let own = self.cards.iter().find(|(holder, _)| *holder == card);
        let vectors = own.map(|&(_, vectors)| vectors).unwrap_or_default();
        ExpertCall { shape: ExpertShape { vectors, ..self.shape }, ..*call }
    }

    /// The projection whose sigmoid weighs the shared expert, if there is one.
    pub(super) fn shared_gate(&self, tokens: usize) -> Option<Projection> {
        Some(self.shared.as_ref()?.gate?.take(tokens))
    }

    /// Starts the home card on the experts that it holds, and on the shared one, whose gate must have been projected.
    pub(super) fn start_home(&self, devices: &mut Devices, card: usize, call: &ExpertCall) {
        let gates = self.shared_gate(call.input.count).map(|gate| gate.output);
        let shared = self.shared.as_ref().map(|&SharedExpert { matrices, activation, .. }| SharedCall {
            matrices,
            activation,
            gates,
        });
        devices.gpus[card].run_held(&self.call_on(card, call), shared);
    }

    /// Runs the shared expert by itself, if there is one. Returns where on `home`, the home device, its output is.
    pub(super) fn run_shared(&self, home: &mut dyn Backend, input: Rows) -> Option<Rows> {
        let shared = self.shared.as_ref()?;
        let output = self.partial_sums.take(input.count);
        home.feed_forward(input, shared.matrices, shared.activation, output);
        if let Some(gate) = self.shared_gate(input.count) {
            home.project(input, &[gate]);
            home.binary(Binary::Sigmoid, gate.output.whole(), output.whole());
        }
        Some(output)
    }

    /// Ends the copy of another device's sum, which is in `output` there, and adds it to `output` on the home device.
    pub(super) fn add_sum(&self, devices: &mut Devices, from: Device, output: Rows) -> Result<()> {
        let sum = self.partial_sums.take(output.count);
        devices.finish_copy(from, output.region(), self.home, sum.region())?;
        devices.backend(self.home).add_scaled(output, sum, 1.0);
        Ok(())
    }

    /// The fewest tokens of one expert for which it is uploaded, unless no card streams.
    pub(super) fn break_even(&self, devices: &Devices) -> Option<usize> {
        Some(devices.break_even.tokens(self.upload_card?, self.shape.matrices))
    }

    /// Assigns to a card those of the host's experts that have enough tokens to pay for their upload.
    pub(super) fn choose_uploads(&self, devices: &Devices, routing: &mut Routing, tokens: usize) {
        let Some(card) = self.upload_card.filter(|_| tokens > FEW_TOKENS) else { return };
        let break_even = devices.break_even.tokens(card, self.shape.matrices);
        routing.place(|group| match group.site {
            Site::Cpu if group.rows.len() >= break_even => Site::Streamed { card },
            site => site,
        });
    }
}
