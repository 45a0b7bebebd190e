//! Routed experts on a card: those that live in its slots, and those that prefill streams through it.
//!
//! Either way, the kernels find each expert through a slot table, so they can be launched before the host knows the
//! routing. A card's result is the weighted sum of the outputs of the experts that the table lists.

mod in_place;
mod slots;
mod streaming;

use std::sync::Arc;

pub use in_place::LOAD_ALIGNMENT;
use slots::SlotTable;
use streaming::StreamBuffers;

use super::fusion::{Fused, Work};
use super::kernels::{ALIGNMENT, ExpertScaling, Slot};
use super::matmul::{NetworkCall, RoutedCall, Weights};
use super::queue::Queue;
use super::{Gpu, SlabLayout};
use crate::backend::gpu::driver::{Address, Event};
use crate::backend::gpu::upload_worker::UploadWorker;
use crate::backend::gpu::uploader::Uploader;
use crate::backend::{
    Activation, DeviceChoice, ExpertShape, ExpertVectors, Gated, Matrix, MatrixShape, Rows,
};
use crate::error::Result;
use crate::ledger::{Block, Item};
use crate::size::MIB;

/// The link is measured with copies of at most this size.
const MEASURED_BYTES: u64 = 64 * MIB;

/// What a card sets aside for experts.
#[derive(Clone, Debug, Default)]
pub struct ExpertRoom {
    /// The number of experts in the whole model, and in one layer.
    pub experts: usize,
    pub per_layer: usize,
    /// Whether experts are promoted to it.
    pub has_slots: bool,
    /// Whether it computes them where they lie in the host's memory.
    pub is_in_place: bool,
    /// For each size class, in the order of their offsets: the size of a slot, and the number of slots.
    pub slots: Vec<(u64, usize)>,
    /// The size of the experts that those can hold, without padding.
    pub expert_bytes: u64,
    /// The slots in each of the two buffers that prefill streams through, and the size of one.
    pub stream_slots: usize,
    pub stream_slot_bytes: u64,
}

/// One routed layer's work on a card.
#[derive(Clone, Copy)]
pub struct ExpertCall {
    pub shape: ExpertShape,
    /// The layer's first expert, among all of the model's.
    pub first_expert: usize,
    pub input: Rows,
    /// For each token, its choices as [`Gpu::route`] writes them.
    pub choices: Rows<DeviceChoice>,
    pub output: Rows,
}

/// A shared expert, whose output is added to that of the routed ones.
#[derive(Clone, Copy)]
pub struct SharedCall {
    pub matrices: Gated<Matrix>,
    pub activation: Activation,
    /// For each token, the value whose sigmoid weighs it.
    pub gates: Option<Rows>,
}

/// Where each matrix starts in a slot, and where the last ends.
pub fn slot_layout(matrices: Gated<MatrixShape>) -> (Gated<u64>, u64) {
    let mut end = 0;
    let mut place = |matrix: MatrixShape| {
        let start = end;
        end += matrix.bytes().next_multiple_of(ALIGNMENT);
        start
    };
    (matrices.map(&mut place), end)
}

pub fn slot_bytes(matrices: Gated<MatrixShape>) -> u64 {
    slot_layout(matrices).1
}

#[derive(Default)]
pub struct Experts {
    room: ExpertRoom,
    offsets: Offsets,
    table: SlotTable,
    transfers: Option<Transfers>,
}

#[derive(Clone, Copy, Default)]
struct Offsets {
    table: u64,
    /// What the slots' offsets count from.
    slots: u64,
    stream_slots: u64,
    /// The slot table of the streaming buffer that is being multiplied.
    stream_table: u64,
}

struct Transfers {
    stream_buffers: StreamBuffers,
    /// It completes when no kernel can be using a slot that the table no longer names.
    vacated: Arc<Event>,
    worker_ring: Block<u8>,
}

impl Experts {
    pub fn has_slots(&self) -> bool {
        self.room.has_slots
    }

    pub fn has_upload_worker(&self) -> bool {
        self.room.has_slots && !self.room.is_in_place
    }

    /// The most that is sent of a slot table at once.
    pub fn table_bytes(&self) -> usize {
        self.room.experts * size_of::<Slot>()
    }

    pub fn commit(&mut self, space: &mut SlabLayout) {
        let room = &self.room;
        self.offsets = Offsets {
            table: space.take(Item::Bookkeeping, (room.experts * size_of::<Slot>()) as u64),
            stream_table: space.take(Item::Bookkeeping, (room.per_layer * size_of::<Slot>()) as u64),
            stream_slots: space.take(Item::Staging, 2 * room.stream_slots as u64 * room.stream_slot_bytes),
            slots: 0,
        };
    }

    /// Places the slots that follow the KV pool, which starts at `pool_start`.
    pub fn commit_slots(&mut self, space: &mut SlabLayout, pool_start: u64) {
        let room = &self.room;
        self.offsets.slots = pool_start;
        space.ledger.count(Item::Experts, room.expert_bytes);
        let start = space.end;
        for &(slot_bytes, count) in &room.slots {
            space.place_each(slot_bytes, count);
        }
        space.ledger.count(Item::Padding, (space.end - start).saturating_sub(room.expert_bytes));
    }

    pub fn start(&mut self, queue: &mut Queue, worker_ring: Block<u8>) -> Result<()> {
        let context = Arc::clone(&queue.card.context);
        let table = queue.address(self.offsets.table);
        if self.room.experts > 0 {
            queue.stream()?.set_words(table, 0, self.table_bytes() / size_of::<u32>())?;
        }
        self.table = SlotTable::new(if self.has_slots() { self.room.experts } else { 0 });
        let stream_buffers = StreamBuffers::new(&context, self.room.per_layer)?;
        self.transfers =
            Some(Transfers { stream_buffers, vacated: Arc::new(Event::new(&context)?), worker_ring });
        Ok(())
    }

    fn transfers(&mut self) -> &mut Transfers {
        self.transfers.as_mut().expect("only a loaded card is given work")
    }
}

impl Gpu {
    pub fn make_room(&mut self, room: ExpertRoom) {
        self.experts.room = room;
    }

    /// Whether it has slots, or streams.
    pub fn takes_experts(&self) -> bool {
        self.experts.has_slots() || self.can_stream()
    }

    pub fn can_stream(&self) -> bool {
        self.experts.room.stream_slots > 0
    }

    pub fn has_slots(&self) -> bool {
        self.experts.has_slots()
    }

    /// It will run `top_k` experts of a layer for each of up to `tokens` tokens.
    pub fn reserve_experts(&mut self, matrices: Gated<MatrixShape>, tokens: usize, top_k: usize) {
        let limit = self.matmul.reserve_experts(matrices, tokens, self.experts.room.per_layer, top_k);
        self.limit = self.limit.take().or(limit);
    }

    /// Fills the call's output with the sum of the chosen experts that it holds, and of any shared expert.
    pub fn run_held(&mut self, call: &ExpertCall, shared: Option<SharedCall>) {
        let table = self.experts.offsets.table + (call.first_expert * size_of::<Slot>()) as u64;
        let listed = if self.has_slots() { self.experts.room.per_layer } else { 0 };
        let network = NetworkCall {
            dense: shared.map(|shared| self.dense_weights(shared.matrices, shared.activation)),
            dense_gates: shared.and_then(|shared| shared.gates).map_or(0, |gates| self.rows(gates)),
            ..self.network_call(call, self.address(table), listed)
        };
        self.hold(Fused::new(Work::Experts(network, call.output)));
    }

    /// Starts the thread that uploads promoted experts, if the card is loaded and has slots of its own.
    pub fn start_upload_worker(&mut self) -> Result<Option<UploadWorker>> {
        let Some(loaded) = self.loaded.as_ref().filter(|_| self.experts.has_upload_worker()) else {
            return Ok(None);
        };
        let transfers = self.experts.transfers();
        let uploader = Uploader::new(&loaded.queue.card, std::mem::take(&mut transfers.worker_ring))?;
        UploadWorker::spawn(uploader, Arc::clone(&loaded.queue.memory), Arc::clone(&transfers.vacated))
            .map(Some)
    }

    /// The bytes of its streaming buffers with which its link is measured.
    pub fn stream_bytes(&self) -> u64 {
        MEASURED_BYTES.min(2 * self.experts.room.stream_slots as u64 * self.experts.room.stream_slot_bytes)
    }

    /// Measures the bytes a second into the streaming buffers, from memory that is page-locked or not.
    pub fn measure_link(&mut self, page_locked: bool) -> Result<f64> {
        let to = self.address(self.experts.offsets.stream_slots);
        let bytes = self.stream_bytes() as usize;
        super::trial::link_speed(&mut self.loaded().uploader, to, bytes, page_locked)
    }

    /// The entry of a slot table for an expert whose matrices lie at these addresses.
    fn entry_for(&self, addresses: Gated<Address>) -> Slot {
        Slot { offsets: addresses.into_array().map(|address| self.reach(address)) }
    }

    /// The call with the slot table at `slots`, which lists at most so many experts.
    fn network_call(&self, call: &ExpertCall, slots: Address, listed: usize) -> NetworkCall {
        let ExpertShape { matrices, activation, weighs_input, vectors } = call.shape;
        let ExpertVectors { biases, scales } = vectors;
        let scaling = ExpertScaling {
            scales: scales.map_or(0, |scales| self.vector_address(scales)),
            weighs_input: weighs_input.into(),
            unused: 0,
        };
        let routed = RoutedCall {
            weights: Weights { shapes: matrices, offsets: Gated::default(), activation },
            biases: biases.map(|biases| biases.map(|bias| self.vector_address(bias))).unwrap_or_default(),
            scaling,
            choices: self.rows(call.choices),
            per_token: call.choices.width,
            slots,
            experts: self.experts.room.per_layer,
            listed,
        };
        NetworkCall {
            input: self.rows(call.input),
            tokens: call.input.count,
            routed: Some(routed),
            output: self.rows(call.output),
            ..Default::default()
        }
    }
}
