//! Routed experts on a card: those that live in its slots, and those that prefill streams through it.
//!
//! For a few tokens the kernels find each expert through the slot table, so they can be launched before the host
//! knows the routing. For more, the host lists the work, grouped by expert. Either way, a card's result is the
//! weighted sum of its own experts' outputs.

use std::ops::Range;
use std::sync::Arc;

use super::kernels::*;
use super::matmul::Network;
use super::queue::Queue;
use super::{FEW_TOKENS, Gpu, Loaded, SlabLayout};
use crate::backend::gpu::driver::{Address, Event};
use crate::backend::gpu::upload_worker::UploadWorker;
use crate::backend::gpu::uploader::Uploader;
use crate::backend::{DeviceChoice, ExpertShape, ExpertWork, Gated, Group, MatrixShape, Routing, Rows, Site};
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
    transfers: Option<Transfers>,
}

#[derive(Clone, Copy, Default)]
struct Offsets {
    table: u64,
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

    /// What a layer of prefill sends ahead of its kernels.
    pub fn posted_bytes(&self) -> usize {
        self.choices * (size_of::<u32>() + size_of::<Choice>()) + 2 * self.tasks * size_of::<Task>()
    }

    pub fn commit(&mut self, space: &mut SlabLayout) {
        let room = self.room;
        self.offsets = Offsets {
            table: space.take(Item::Bookkeeping, (room.experts * size_of::<u32>()) as u64),
            input_rows: space.take(Item::Scratch, (self.choices * size_of::<u32>()) as u64),
            tasks: space.take(Item::Scratch, (self.tasks * size_of::<Task>()) as u64),
            outputs: space.floats(self.output_floats),
            stream_slots: space.take(Item::Staging, 2 * room.stream_slots as u64 * room.stream_slot_bytes),
            slots: space.end,
        };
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
        let event = || Event::new(&context);
        let computed = [event()?, event()?];
        let landed = event()?;
        let vacated = Arc::new(event()?);
        self.transfers = Some(Transfers { computed, landed, next_buffer: 0, vacated, worker_ring });
        Ok(())
    }

    fn transfers(&mut self) -> &mut Transfers {
        self.transfers.as_mut().expect("only a loaded card is hashed work")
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

    /// Where the matrices lie of an expert whose slot is `slot` bytes into the card's slots.
    pub fn addresses(&self, slot: u64, matrices: Gated<MatrixShape>) -> Gated<Address> {
        slot_layout(matrices).0.map(|offset| self.address(self.experts.offsets.slots + slot + offset))
    }

    /// Changes the slot table, for the kernels that are launched from now on.
    pub fn set_slot(&mut self, expert: usize, slot: Option<u64>) -> Result<()> {
        let Offsets { table, slots, .. } = self.experts.offsets;
        let cell = self.address(table + (expert * size_of::<u32>()) as u64);
        let entry = slot.map_or(0, |slot| (slots + slot) / ALIGNMENT);
        self.launch_held();
        let stream = self.loaded.as_mut().expect("only a loaded card has slots").queue.stream()?;
        stream.set_words(cell, entry as u32, 1)?;
        if slot.is_none() { stream.record(&self.experts.transfers().vacated) } else { Ok(()) }
    }

    /// Fills slots that are not in use, and waits.
    pub fn fill_slots<'a>(
        &mut self,
        matrices: Gated<MatrixShape>,
        experts: impl Iterator<Item = (u64, Gated<&'a [u8]>)>,
    ) -> Result<()> {
        let mut copied = Ok(());
        for (slot, bytes) in experts {
            let addresses = self.addresses(slot, matrices);
            // SAFETY: the stream is drained below.
            copied = copied.and_then(|()| unsafe { upload(&mut self.loaded().uploader, bytes, addresses) });
        }
        copied.and(self.loaded().uploader.stream.drain())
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

    /// For a few tokens, whose `per_token` choices each are on the card: runs the experts that it holds.
    pub fn run_chosen(&mut self, call: &ExpertCall, per_token: usize) {
        let network = self.network(call);
        let matmul = self.matmul;
        let output = self.rows(call.output);
        let slots = self.address(self.experts.offsets.table + (call.first_expert * size_of::<u32>()) as u64);
        let choices = self.rows(call.choices);
        let queue = &mut self.loaded().queue;
        let arguments = NetworkArguments {
            choices,
            slots,
            per_token: per_token as u32,
            ..matmul.decode(queue, &network, output)
        };
        queue.network(arguments, call.input.count);
    }

    /// Starts the work of `card`, which is this one, on the experts that it holds. Its input must be there.
    pub fn begin_experts(&mut self, call: &ExpertCall, routing: &Routing, card: usize) -> Result<()> {
        let few = call.input.count <= FEW_TOKENS;
        let all = routing.choices();
        let choices = self.rows(call.choices);
        let input_rows = self.address(self.experts.offsets.input_rows);
        let network = self.network(call);
        let matmul = self.matmul;
        let Loaded { queue, inbox, .. } = self.loaded();
        inbox.post(queue.stream()?, choices, all.len(), |cells: &mut [Choice]| {
            for (cell, choice) in cells.iter_mut().zip(all) {
                let row = if routing.site_of(choice).card() == Some(card) { choice.row } else { ELSEWHERE };
                *cell = Choice { index: if few { choice.expert } else { row }, weight: choice.weight };
            }
            Ok(())
        })?;
        if few {
            self.run_chosen(call, routing.choices_of(0).len());
            return self.flush();
        }
        inbox.post(queue.stream()?, input_rows, all.len(), |cells| {
            cells.copy_from_slice(routing.tokens());
            Ok(())
        })?;
        matmul.prepare(queue, network.input);
        let slots = self.experts.offsets.slots;
        let held = routing.groups().iter().filter_map(|group| match group.site {
            Site::Resident { card: holder, slot } if holder == card => Some((slots + slot, group)),
            _ => None,
        });
        self.run_groups(call, held)
    }

    /// Multiplies experts, each given by its offset in the slab, with their rows of the routing.
    fn run_groups<'a>(
        &mut self,
        call: &ExpertCall,
        groups: impl Iterator<Item = (u64, &'a Group)> + Clone,
    ) -> Result<()> {
        let tasks = groups.flat_map(|(offset, group)| {
            let Range { start, end } = group.rows;
            let task = move |first: usize| Task {
                offset,
                first_row: first as u32,
                count: TILE_TOKENS.min(end - first) as u16,
                expert: group.expert as u16,
            };
            (start..end).step_by(TILE_TOKENS).map(task)
        });
        let count = tasks.clone().count();
        let Offsets { input_rows, tasks: list, outputs, .. } = self.experts.offsets;
        let [input_rows, list, outputs] = [input_rows, list, outputs].map(|offset| self.address(offset));
        let network = self.network(call);
        let matmul = self.matmul;
        let Loaded { queue, inbox, .. } = self.loaded();
        if count > 0 {
            inbox.post(queue.stream()?, list, count, |cells: &mut [Task]| {
                cells.iter_mut().zip(tasks).for_each(|(cell, task)| *cell = task);
                Ok(())
            })?;
            matmul.run_tasks(
                queue,
                &network,
                (Tasks { list, ..Default::default() }, count),
                input_rows,
                outputs,
            );
        }
        Ok(())
    }

    /// Uploads experts into one buffer while those in the other are multiplied, and meanwhile calls `other_work`.
    pub fn stream_experts(
        &mut self,
        call: &ExpertCall,
        routing: &Routing,
        wave: &[ExpertWork],
        other_work: impl FnOnce(),
    ) -> Result<()> {
        let ExpertRoom { stream_slots, stream_slot_bytes, .. } = self.experts.room;
        self.launch_held();
        let queued = wave.chunks(stream_slots).try_for_each(|experts| {
            let loaded = self.loaded.as_mut().expect("only a loaded card streams");
            let start = self.experts.offsets.stream_slots;
            let transfers = self.experts.transfers();
            let buffer = transfers.next_buffer;
            let slots = (buffer * stream_slots..).map(|slot| start + slot as u64 * stream_slot_bytes);
            transfers.next_buffer ^= 1;

            loaded.uploader.stream.follow(&transfers.computed[buffer])?;
            for (expert, slot) in experts.iter().zip(slots.clone()) {
                let addresses =
                    slot_layout(call.shape.matrices).0.map(|offset| loaded.queue.slab + slot + offset);
                // SAFETY: the sources are released below, whatever fails.
                unsafe { upload(&mut loaded.uploader, expert.bytes, addresses) }?;
            }
            loaded.uploader.stream.record(&transfers.landed)?;
            loaded.queue.stream()?.follow(&transfers.landed)?;
            self.run_groups(call, slots.zip(experts.iter().map(|expert| &routing.groups()[expert.group])))?;
            let stream = self.loaded.as_mut().expect("only a loaded card streams").queue.stream()?;
            stream.record(&self.experts.transfers().computed[buffer])
        });
        other_work();
        queued.and(self.loaded().uploader.release_sources())
    }

    /// After all of a layer's experts, leaves the card's weighted sum in the call's output.
    pub fn finish_experts(&mut self, call: &ExpertCall, routing: &Routing) {
        let Rows { count, width, .. } = call.output;
        if count > FEW_TOKENS {
            let arguments = CombineArguments {
                choices: self.rows(call.choices),
                rows: self.address(self.experts.offsets.outputs),
                output: self.rows(call.output),
                width: width as u32,
                per_token: routing.choices_of(0).len() as u32,
            };
            self.loaded().queue.launch(COMBINE, [count, width.div_ceil(COMBINE.threads), 1], 0, &arguments);
        }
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
