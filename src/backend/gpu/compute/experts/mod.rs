//! Routed experts on a card: those that live in its slots, and those that prefill streams through it.
//!
//! For a few tokens the kernels find each expert through the slot table, so they can be launched before the host
//! knows the routing. For more, the host lists the work, grouped by expert. Either way, a card's result is the
//! weighted sum of its own experts' outputs.

mod chosen;
mod grouped;
mod slots;
mod streaming;

use std::sync::Arc;

use slots::SlotTable;

use super::kernels::*;
use super::matmul::Network;
use super::queue::Queue;
use super::{FEW_TOKENS, Gpu, SlabLayout};
use crate::backend::gpu::driver::{Address, Event};
use crate::backend::gpu::upload_worker::UploadWorker;
use crate::backend::gpu::uploader::Uploader;
use crate::backend::{DeviceChoice, ExpertShape, Gated, MatrixShape, Rows};
use crate::error::Result;
use crate::ledger::{Block, Item};

/// What a card sets aside for experts.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertRoom {
    /// The number of experts in the whole model.
    pub experts: usize,
    /// Whether experts are promoted to it.
    pub has_slots: bool,
    /// The size of all its slots together.
    pub slot_bytes: u64,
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
    /// The most choices, tasks and output values that a batch has.
    choices: usize,
    tasks: usize,
    output_floats: usize,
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
    input_rows: u64,
    tasks: u64,
    outputs: u64,
}

struct Transfers {
    /// For each streaming buffer: the event that completes when the kernels are done with it.
    computed: [Event; 2],
    /// It completes when the last upload into a streaming buffer has arrived.
    landed: Event,
    next_buffer: usize,
    /// It completes when no kernel can be using a slot that the table no longer names.
    vacated: Arc<Event>,
    worker_ring: Block<u8>,
}

impl Experts {
    pub fn has_slots(&self) -> bool {
        self.room.has_slots
    }

    /// What a layer of prefill sends ahead of its kernels, and the changes to the slot table.
    pub fn posted_bytes(&self) -> usize {
        let table_bytes = if self.has_slots() { self.room.experts * size_of::<u32>() } else { 0 };
        self.choices * (size_of::<u32>() + size_of::<Choice>())
            + 2 * self.tasks * size_of::<Task>()
            + table_bytes
    }

    pub fn commit(&mut self, space: &mut SlabLayout) {
        let room = self.room;
        self.offsets = Offsets {
            table: space.take(Item::Bookkeeping, (room.experts * size_of::<u32>()) as u64),
            input_rows: space.take(Item::Scratch, (self.choices * size_of::<u32>()) as u64),
            tasks: space.take(Item::Scratch, (self.tasks * size_of::<Task>()) as u64),
            outputs: space.floats(self.output_floats),
            stream_slots: space.take(Item::Staging, 2 * room.stream_slots as u64 * room.stream_slot_bytes),
            slots: 0,
        };
    }

    /// Places the slots that follow the KV pool, which starts at `pool_start`.
    pub fn commit_slots(&mut self, space: &mut SlabLayout, pool_start: u64) {
        let room = self.room;
        self.offsets.slots = pool_start;
        space.ledger.count(Item::Experts, room.expert_bytes);
        space.ledger.count(Item::Padding, room.slot_bytes - room.expert_bytes);
        space.end = space.end.saturating_add(room.slot_bytes);
    }

    pub fn start(&mut self, queue: &mut Queue, worker_ring: Block<u8>) -> Result<()> {
        let context = Arc::clone(&queue.card.context);
        let table = queue.slab + self.offsets.table;
        if self.room.experts > 0 {
            queue.stream()?.set_words(table, 0, self.room.experts)?;
        }
        self.table = SlotTable::new(if self.has_slots() { self.room.experts } else { 0 });
        let event = || Event::new(&context);
        let computed = [event()?, event()?];
        let landed = event()?;
        let vacated = Arc::new(event()?);
        self.transfers = Some(Transfers { computed, landed, next_buffer: 0, vacated, worker_ring });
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

    /// It will run experts of a layer that has `per_layer`, for up to `tokens` tokens.
    pub fn reserve_experts(
        &mut self,
        matrices: Gated<MatrixShape>,
        tokens: usize,
        per_layer: usize,
        top_k: usize,
    ) {
        let experts = &mut self.experts;
        let choices = tokens * top_k;
        if tokens > FEW_TOKENS {
            experts.choices = experts.choices.max(choices);
            experts.tasks = experts.tasks.max(choices / TILE_TOKENS + per_layer);
            experts.output_floats = experts.output_floats.max(choices * matrices.down.rows);
        }
        let routing = (per_layer > MAX_ROUTED_EXPERTS || top_k > WARP)
            .then(|| format!("up to {WARP} of {MAX_ROUTED_EXPERTS} experts a layer"));
        self.limit = self.limit.take().or(routing).or(self.matmul.reserve_network(matrices, tokens, top_k));
    }

    /// Starts the thread that uploads promoted experts, if the card is loaded and has slots.
    pub fn start_upload_worker(&mut self) -> Result<Option<UploadWorker>> {
        let Some(loaded) = self.loaded.as_ref().filter(|_| self.experts.has_slots()) else { return Ok(None) };
        let transfers = self.experts.transfers();
        let uploader = Uploader::new(&loaded.queue.card, std::mem::take(&mut transfers.worker_ring))?;
        UploadWorker::spawn(uploader, Arc::clone(&loaded.slab), Arc::clone(&transfers.vacated)).map(Some)
    }

    /// The bytes of its streaming buffers, with which its link is measured.
    pub fn stream_bytes(&self) -> u64 {
        2 * self.experts.room.stream_slots as u64 * self.experts.room.stream_slot_bytes
    }

    /// Measures the bytes a second into the streaming buffers, from memory that is page-locked or not.
    pub fn measure_link(&mut self, page_locked: bool) -> Result<f64> {
        let to = self.address(self.experts.offsets.stream_slots);
        let bytes = self.stream_bytes() as usize;
        super::trial::link_speed(&mut self.loaded().uploader, to, bytes, page_locked)
    }

    fn network(&self, call: &ExpertCall) -> Network {
        let ExpertShape { matrices, activation, biases } = call.shape;
        let mut network =
            Network::new(matrices, slot_layout(matrices).0, self.rows(call.input), call.input.count);
        network.activation = activation;
        network.biases =
            biases.map(|biases| biases.map(|bias| self.vector_address(bias))).unwrap_or_default();
        network
    }
}

/// # Safety
/// As for [`Uploader::upload`].
unsafe fn upload(uploader: &mut Uploader, bytes: Gated<&[u8]>, addresses: Gated<Address>) -> Result<()> {
    // SAFETY: the caller's promise is the same.
    bytes
        .into_array()
        .into_iter()
        .zip(addresses.into_array())
        .try_for_each(|(from, to)| unsafe { uploader.upload(from, to) })
}
