//! The CUDA back end. `kernels/` has the code that runs on the card, and `docs/gpu.md` the design.
//!
//! All that a card holds lies in one slab, at offsets that are settled before it is allocated. So the same code
//! prices a card that is not there, and nothing is allocated after the load.

mod attend;
mod card;
mod check;
mod courier;
mod cubin;
mod driver;
mod experts;
mod kernels;
mod multiply;
mod nvrtc;
mod queue;
mod staging;
mod trial;
mod uploader;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use attend::Attender;
pub use card::Card;
pub use courier::{Courier, Errand, MAX_ERRANDS};
pub use driver::{Absence, Driver, PageLock};
use driver::{Address, Event, Slab};
use experts::Experts;
pub use experts::{ExpertCall, ExpertRoom, slot_bytes};
use kernels::{ALIGNMENT, AddArguments, Heads, NormArguments, ROTATE, RotateArguments, RouteArguments, WARP};
use multiply::Multiplier;
pub use nvrtc::Nvrtc;
use queue::Queue;
pub use staging::page_lock;
use staging::{Inbox, Outbox};
pub use trial::{KernelSpeed, Trial};
use uploader::Uploader;

use super::scratch::Scratch;
use super::{
    Attend, AttentionShape, Backend, Gated, KvCache, Matrix, MatrixShape, Need, Norm, Pairing, Projection,
    RoutingRule, Rows, Turn, Vector,
};
use crate::error::{Result, fail};
use crate::gguf::Extent;
use crate::ledger::{Item, Ledger};
use crate::quant::TensorType;
use crate::settings::CacheTypes;
use crate::size::{KIB, MIB};
use crate::storage::Files;

/// Up to this many tokens go through the kernels of decode, and find their experts through the slot table.
pub const FEW_TOKENS: usize = 4;
/// The two pieces of an uploader's ring: long enough to reach the link's speed.
const RING_BYTES: u64 = 8 * MIB;
/// Room in the inbox for the small things that a layer sends.
const SMALL_POSTS_BYTES: usize = 64 * KIB as usize;
/// How far ahead of the upload the dense weights are read from disk.
const READ_AHEAD_BYTES: u64 = 64 * MIB;

/// Hands out offsets in the slab, and keeps the card's account.
struct Space {
    ledger: Ledger,
    end: u64,
}

impl Space {
    /// The queue has the first word, and so no slot is at offset 0.
    fn new() -> Self {
        Self { ledger: Ledger::of_a_card(), end: ALIGNMENT }
    }

    fn take(&mut self, item: Item, bytes: u64) -> u64 {
        let (start, padding) = (self.end, bytes.wrapping_neg() % ALIGNMENT);
        self.ledger.count(item, bytes);
        self.ledger.count(Item::Padding, padding);
        self.end = start.saturating_add(bytes).saturating_add(padding);
        start
    }

    fn floats(&mut self, count: usize) -> u64 {
        self.take(Item::Scratch, count as u64 * size_of::<f32>() as u64)
    }
}

/// What only a real load has. The streams come first, so that they are drained before memory goes.
struct Live {
    queue: Queue,
    uploader: Uploader,
    inbox: Inbox,
    outbox: Outbox,
    /// Passed when this card has fetched another's outbox.
    fetched: Event,
    slab: Arc<Slab>,
}

pub struct Gpu {
    /// `None` for a card that is imagined, or left out.
    card: Option<Arc<Card>>,
    files: Arc<Files>,
    space: Space,
    /// What [`Gpu::load`] has to upload, each with its offset.
    matrices: Vec<(Extent, u64)>,
    vectors: Vec<(Vec<f32>, u64)>,
    scratch: Scratch,
    scratch_offset: u64,
    transfer_floats: usize,
    multiplier: Multiplier,
    attender: Attender,
    /// Why the kernels cannot run this model.
    limit: Option<String>,
    live: Option<Live>,
    experts: Experts,
}

impl Gpu {
    pub fn new(files: &Arc<Files>, card: Option<Arc<Card>>) -> Self {
        Self {
            card,
            files: Arc::clone(files),
            space: Space::new(),
            matrices: Vec::new(),
            vectors: Vec::new(),
            scratch: Scratch::default(),
            scratch_offset: 0,
            transfer_floats: 0,
            multiplier: Multiplier::default(),
            attender: Attender::default(),
            limit: None,
            live: None,
            experts: Experts::default(),
        }
    }

    /// What it takes of the card, once it is committed.
    pub fn ledger(&self) -> &Ledger {
        &self.space.ledger
    }

    /// The card, if it is loaded and has work.
    pub fn card(&self) -> Option<&Arc<Card>> {
        self.live.as_ref().and(self.card.as_ref())
    }

    fn live(&mut self) -> &mut Live {
        self.live.as_mut().expect("only a loaded card is given work")
    }

    fn address(&self, offset: u64) -> Address {
        self.live.as_ref().map_or(0, |live| live.queue.slab) + offset
    }

    fn rows(&self, rows: Rows) -> Address {
        self.address(self.scratch_offset + (self.scratch.range(rows).start * size_of::<f32>()) as u64)
    }

    fn vector_address(&self, vector: Option<Vector>) -> Address {
        vector.map_or(0, |vector| self.address(self.vectors[vector.id].1))
    }

    fn norm(&self, norm: Option<Norm>) -> kernels::Norm {
        let convert = |Norm { weights, epsilon }| kernels::Norm {
            weights: self.vector_address(Some(weights)),
            epsilon,
            length: weights.length as u32,
        };
        norm.map(convert).unwrap_or_default()
    }

    pub fn dense_bytes(&self) -> u64 {
        self.matrices.iter().map(|(extent, _)| extent.bytes).sum()
    }

    /// Uploads the dense weights. With `release`, the page cache gives them up.
    pub fn load(&mut self, release: bool, meter: &AtomicU64) -> Result<()> {
        let Some(Live { queue, uploader, .. }) = &mut self.live else { return Ok(()) };
        let files = &self.files;
        for (values, offset) in &mut self.vectors {
            // SAFETY: the heap is not page-locked, so the bytes are copied at once.
            unsafe { uploader.upload(bytemuck::cast_slice(&std::mem::take(values)), queue.slab + *offset) }?;
        }
        let pieces = self.matrices.iter().flat_map(|&(extent, offset)| {
            let piece = move |skip| (extent.part(skip, RING_BYTES.min(extent.bytes - skip)), offset + skip);
            (0..extent.bytes).step_by(RING_BYTES as usize).map(piece)
        });
        let (mut ahead, mut ahead_bytes) = (pieces.clone(), 0);
        for (extent, offset) in pieces {
            while ahead_bytes < READ_AHEAD_BYTES
                && let Some((next, _)) = ahead.next()
            {
                files.read_ahead(next);
                ahead_bytes += next.bytes;
            }
            let read =
                |done, piece: &mut [u8]| files.gguf.read(extent.part(done as u64, piece.len() as u64), piece);
            uploader.upload_with(queue.slab + offset, extent.bytes as usize, read)?;
            if release {
                files.release(extent);
            }
            ahead_bytes -= extent.bytes;
            meter.fetch_add(extent.bytes, Ordering::Relaxed);
        }
        uploader.stream.drain()
    }

    /// Launches what is held back, and fails if anything has.
    pub fn flush(&mut self) -> Result<()> {
        self.live.as_mut().map_or(Ok(()), |live| live.queue.stream().map(drop))
    }

    /// Waits for all its work.
    pub fn drain(&mut self) -> Result<()> {
        self.live.as_mut().map_or(Ok(()), |live| live.queue.stream()?.drain())
    }

    /// Chooses each token's experts. `choices` gets each one's index, as the bits of a float, and its weight.
    pub fn route(&mut self, scores: Rows, rule: RoutingRule, choices: Rows) {
        let arguments = RouteArguments {
            scores: self.rows(scores),
            choices: self.rows(choices),
            experts: scores.width as u32,
            top_k: rule.top_k as u32,
            scale: rule.scale,
            unused: 0,
        };
        self.live().queue.route(arguments, scores.count);
    }

    /// Starts sending these rows to the host, one run after another. Later work does not delay them.
    pub fn send<const RUNS: usize>(&mut self, runs: [Rows; RUNS]) -> Result<()> {
        let runs = runs.map(|rows| (self.rows(rows), rows.count * rows.width * size_of::<f32>()));
        let Live { queue, outbox, .. } = self.live();
        outbox.send(queue.stream()?, runs.into_iter())
    }

    /// Waits for what was last sent.
    pub fn receive(&mut self) -> Result<&[f32]> {
        self.flush()?;
        self.live().outbox.receive()
    }

    /// Fetches what `other` last sent. The host does not wait.
    pub fn fetch(&mut self, other: &mut Self, into: Rows) -> Result<()> {
        let (to, own, other) = (self.rows(into), self.live(), other.live());
        other.outbox.forward(other.queue.stream()?, own.queue.stream()?, to, &own.fetched)
    }

    /// Holds later work back until what `other` last sent has arrived, so that one wait covers both cards.
    pub fn follow(&mut self, other: &mut Self) -> Result<()> {
        self.live().queue.stream()?.follow(&other.live().outbox.sent)
    }
}

impl Backend for Gpu {
    fn matrix(&mut self, shape: MatrixShape, extent: Extent) -> Matrix {
        self.matrices.push((extent, self.space.take(Item::DenseWeights, extent.bytes)));
        Matrix { id: self.matrices.len() - 1, shape }
    }

    fn vector(
        &mut self,
        ledger: &mut Ledger,
        kind: TensorType,
        length: usize,
        extent: Extent,
    ) -> Result<Vector> {
        let bytes = (length * size_of::<f32>()) as u64;
        ledger.count(Item::Staging, bytes);
        let values =
            if ledger.is_dry() { Vec::new() } else { self.files.read_floats(kind, length, extent)? };
        self.vectors.push((values, self.space.take(Item::DenseWeights, bytes)));
        Ok(Vector { id: self.vectors.len() - 1, length })
    }

    fn scratch(&mut self, name: &'static str, count: usize, width: usize) -> Rows {
        self.scratch.declare(name, count, width)
    }

    fn kv_cache(
        &mut self,
        _: &mut Ledger,
        shape: AttentionShape,
        types: CacheTypes,
        context: usize,
    ) -> Result<KvCache> {
        Ok(self.attender.add_cache(&mut self.space, shape, types, context))
    }

    fn reserve(&mut self, need: Need) {
        let limit = match need {
            Need::Projection { matrix, tokens } => self.multiplier.reserve_input(matrix, tokens),
            Need::FeedForward { matrices, tokens } => self.multiplier.reserve_network(matrices, tokens, 1),
            Need::Attention { shape, tokens } => self.attender.reserve(shape, tokens),
            Need::Transfer { floats } => {
                self.transfer_floats = self.transfer_floats.max(floats);
                None
            }
        };
        self.limit = self.limit.take().or(limit);
    }

    fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        if self.transfer_floats == 0 {
            return Ok(());
        } else if let Some(limit) = &self.limit {
            fail!(Model, "the GPU kernels take {limit}; run this model with -dev none");
        }
        let space = &mut self.space;
        self.scratch_offset = space.floats(self.scratch.settle());
        self.multiplier.commit(space);
        self.attender.commit(space);
        self.experts.commit(space);
        // The first word, the kernels' reads past a matrix's end, and room for the self-test on a tiny model.
        space.ledger.count(Item::Padding, ALIGNMENT);
        space.take(Item::Padding, check::SELF_TEST_BYTES.saturating_sub(space.end).max(ALIGNMENT));

        let transfer_bytes = self.transfer_floats * size_of::<f32>();
        let inbox = ledger
            .allocate(Item::Staging, 2 * transfer_bytes + self.experts.posted_bytes() + SMALL_POSTS_BYTES)?;
        let outbox = ledger.allocate(Item::Staging, transfer_bytes)?;
        let ring_bytes = RING_BYTES.min(self.files.total_bytes().next_multiple_of(8 * KIB)) as usize;
        let ring = ledger.allocate(Item::Staging, ring_bytes)?;
        let courier_ring =
            ledger.allocate(Item::Staging, if self.experts.has_slots() { ring_bytes } else { 0 })?;
        let Some(card) = self.card.as_ref().filter(|_| !ledger.is_dry()) else { return Ok(()) };

        let slab = Slab::new(&card.context, space.end)?;
        let (mut queue, mut uploader) = (Queue::new(card, slab.address())?, Uploader::new(card, ring)?);
        check::self_test(&mut queue, &mut uploader)?;
        self.experts.start(&mut queue, courier_ring)?;
        let (inbox, outbox, fetched) =
            (Inbox::new(card, inbox)?, Outbox::new(card, outbox)?, Event::new(&card.context)?);
        self.live = Some(Live { queue, uploader, inbox, outbox, fetched, slab: Arc::new(slab) });
        Ok(())
    }

    fn write(&mut self, rows: Rows, fill: &mut dyn FnMut(&mut [f32]) -> Result<()>) -> Result<()> {
        let (to, Live { queue, inbox, .. }) = (self.rows(rows), self.live());
        inbox.post(queue.stream()?, to, rows.count * rows.width, fill)
    }

    fn read(&mut self, rows: Rows) -> Result<&[f32]> {
        self.send([rows])?;
        self.receive()
    }

    fn rms_norm(&mut self, input: Rows, norm: Norm, output: Rows) {
        let arguments =
            NormArguments { input: self.rows(input), output: self.rows(output), norm: self.norm(Some(norm)) };
        self.live().queue.rms_norm(arguments, output.count * output.width / norm.weights.length);
    }

    fn add_scaled(&mut self, sums: Rows, values: Rows, scale: f32) {
        let arguments = AddArguments {
            sums: self.rows(sums),
            values: self.rows(values),
            length: (sums.count * sums.width) as u64,
            scale,
            parts: (values.count / sums.count) as u32,
            ..Default::default()
        };
        self.live().queue.add(arguments);
    }

    fn project(&mut self, input: Rows, projections: &[Projection]) {
        let mut products = [kernels::Product::default(); kernels::MAX_PRODUCTS];
        for (product, &Projection { matrix, scale, bias, output }) in products.iter_mut().zip(projections) {
            let matrix = kernels::Matrix::new(matrix.shape, self.matrices[matrix.id].1);
            *product = kernels::Product {
                matrix,
                bias: self.vector_address(bias),
                output: self.rows(output),
                scale,
                unused: 0,
            };
        }
        let input = multiply::Input::new(
            self.rows(input),
            input.count,
            projections.iter().map(|each| each.matrix.shape),
        );
        let multiplier = self.multiplier;
        multiplier.project(&mut self.live().queue, input, &products[..projections.len()]);
    }

    fn rotate(&mut self, turns: [Turn; 2], head_width: usize, angles: Rows, pairing: Pairing) {
        let heads = turns.map(|Turn { heads, norm }| Heads {
            values: self.rows(heads),
            norm: self.norm(norm),
            count: (heads.width / head_width) as u32,
            unused: 0,
        });
        let arguments = RotateArguments {
            heads,
            angles: self.rows(angles),
            head_width: head_width as u32,
            pairs: angles.width as u32 / 2,
            adjacent: (pairing == Pairing::Adjacent).into(),
            unused: 0,
        };
        let blocks = ((heads[0].count + heads[1].count) as usize).div_ceil(ROTATE.threads / WARP);
        self.live().queue.launch(ROTATE, [angles.count, blocks, 1], 0, &arguments);
    }

    fn attend(&mut self, call: &Attend) {
        let rows = [call.queries, call.keys, call.values, call.output].map(|rows| self.rows(rows));
        let live = self.live.as_mut().expect("only a loaded card is given work");
        self.attender.attend(&mut live.queue, call, rows);
    }

    fn feed_forward(&mut self, input: Rows, matrices: Gated<Matrix>, output: Rows) {
        let offsets = matrices.map(|matrix| self.matrices[matrix.id].1);
        let network = multiply::Network::new(
            matrices.map(|matrix| matrix.shape),
            offsets,
            self.rows(input),
            input.count,
        );
        let (multiplier, output) = (self.multiplier, self.rows(output));
        multiplier.feed_forward(&mut self.live().queue, &network, output);
    }
}
