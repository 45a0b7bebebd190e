//! The back end's operations on a card: each turns handles into addresses, and launches.

use std::sync::Arc;

use super::attend::PageLayout;
use super::kernels::{
    self, ALIGNMENT, AddArguments, AttendArguments, BALANCE, BalanceArguments, BlendArguments,
    DeltaArguments, GATHER_STREAMS, Heads, Kernel, LAYER_NORM, LayerNormArguments, NO_WINDOW, NormArguments,
    Product, ROTATE, RotateArguments, SCATTER_STREAMS, StreamArguments, WARP,
};
use super::multiply::{Input, Network};
use super::queue::Queue;
use super::{Gpu, Live, RING_BYTES, check, recur};
use crate::backend::gpu::driver::{Address, Event, Slab};
use crate::backend::gpu::staging::{Inbox, Outbox};
use crate::backend::gpu::uploader::Uploader;
use crate::backend::{
    Activation, Attend, AttendPicked, Backend, Balance, Binary, Cache, Columns, DeltaNet, Exchange, Gated,
    Lines, Map, Matrix, MatrixShape, Need, Norm, Pages, Pick, Place, Pool, Projection, RopePairing, Rows,
    Turn, Unit, Vector,
};
use crate::error::{Result, fail};
use crate::gguf::Extent;
use crate::ledger::{Item, Ledger};
use crate::size::KIB;

/// Room in the inbox for the small things that a layer sends.
const SMALL_POSTS_BYTES: usize = 64 * KIB as usize;

impl Gpu {
    fn norm(&self, norm: Option<Norm>) -> kernels::Norm {
        let convert = |Norm { weights, epsilon }| kernels::Norm {
            weights: self.vector_address(weights),
            epsilon,
            length: weights.length as u32,
        };
        norm.map(convert).unwrap_or_default()
    }

    /// Makes room for weights, and returns their id and their offset.
    fn add_weights(&mut self, bytes: u64) -> (usize, u64) {
        let offset = self.space.take(Item::DenseWeights, bytes);
        self.weights.push(offset);
        (self.weights.len() - 1, offset)
    }

    /// The same for weights that wait on the host until the load.
    fn add_made(&mut self, ledger: &mut Ledger, length_bytes: u64, bytes: Vec<u8>) -> usize {
        let (id, offset) = self.add_weights(length_bytes);
        ledger.count(Item::Staging, length_bytes);
        self.made.push((bytes, offset));
        id
    }

    pub(super) fn pages(&self, cache: Cache, pages: Pages) -> (PageLayout, kernels::Pages) {
        let (offset, Some(layout)) = self.caches[cache.id] else {
            unreachable!("attention has a cache of pages")
        };
        let pages = match pages {
            Pages::Ring { first, count } => {
                layout.ring(self.address(offset + (first * layout.bytes) as u64), count)
            }
            Pages::Listed(rows) => {
                kernels::Pages { list: self.rows(rows), ..layout.ring(self.address(offset), 0) }
            }
        };
        (layout, pages)
    }

    fn place(&self, place: Place) -> Address {
        match place {
            Place::Scratch(rows) => self.rows(rows),
            Place::Cached(cache, start) => {
                self.address(self.caches[cache.id].0 + (start * size_of::<f32>()) as u64)
            }
        }
    }

    fn mix_streams(
        &mut self,
        kernel: Kernel<StreamArguments>,
        streams: Rows,
        weights: Option<Columns>,
        single: Rows,
    ) {
        let count = streams.width / single.width;
        let arguments = StreamArguments {
            streams: self.rows(streams),
            single: self.rows(single),
            weights: weights.map_or(0, |weights| self.blend_onto(weights).to),
            count: count as u32,
            width: single.width as u32,
            weight_stride: weights.map_or(0, |weights| weights.rows.width as u32),
            has_square: weights.is_some_and(|weights| weights.width > count).into(),
        };
        self.live().queue.launch(
            kernel,
            [single.count, single.width.div_ceil(kernel.threads), 1],
            0,
            &arguments,
        );
    }

    fn blend_onto(&self, to: Columns) -> BlendArguments {
        BlendArguments {
            to: self.rows(to.rows) + (to.start * size_of::<f32>()) as u64,
            to_stride: to.rows.width as u32,
            rows: to.rows.count as u32,
            width: to.width as u32,
            ..Default::default()
        }
    }
}

impl Backend for Gpu {
    fn matrix(&mut self, shape: MatrixShape, extent: Extent) -> Matrix {
        let (id, offset) = self.add_weights(extent.bytes);
        self.matrices.push((extent, offset));
        Matrix { id, shape }
    }

    fn made_matrix(&mut self, ledger: &mut Ledger, shape: MatrixShape, bytes: Vec<u8>) -> Matrix {
        Matrix { id: self.add_made(ledger, shape.bytes(), bytes), shape }
    }

    fn vector(&mut self, ledger: &mut Ledger, length: usize, values: Vec<f32>) -> Vector {
        let bytes = bytemuck::cast_slice(&values).to_vec();
        Vector { id: self.add_made(ledger, (length * size_of::<f32>()) as u64, bytes), length }
    }

    fn scratch(&mut self, name: &'static str, count: usize, width: usize) -> Rows {
        self.scratch.declare(name, count, width)
    }

    fn cache(&mut self, _: &mut Ledger, unit: Unit, units: usize) -> Result<Cache> {
        let paged = |layout: PageLayout| (layout.bytes, Some(layout));
        let (unit_bytes, layout) = match unit {
            Unit::Page(shape, types) => paged(PageLayout::new(shape, types)),
            Unit::Lines(shape) => paged(PageLayout::of_lines(shape)),
            Unit::State(shape) => (recur::state_bytes(shape), None),
            Unit::Floats(floats) => (floats * size_of::<f32>(), None),
        };
        if layout.is_some() {
            self.attender.add_cache(units);
        }
        self.caches
            .push((self.space.take(unit.item(), (units as u64).saturating_mul(unit_bytes as u64)), layout));
        Ok(Cache { id: self.caches.len() - 1, unit_bytes })
    }

    fn reserve(&mut self, need: Need) {
        let limit = match need {
            Need::Projection { matrix, tokens } => self.multiplier.reserve_input(matrix, tokens),
            Need::FeedForward { matrices, tokens } => self.multiplier.reserve_network(matrices, tokens, 1),
            Need::Attention { shape, tokens } | Need::Lines { shape, tokens } => {
                self.attender.reserve(shape, tokens)
            }
            Need::DeltaNet(shape) => recur::limit(shape),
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

    fn layer_norm(&mut self, rows: Rows, norm: Norm, bias: Vector) {
        let (values, norm, biases) = (self.rows(rows), self.norm(Some(norm)), self.vector_address(bias));
        self.live().queue.launch(
            LAYER_NORM,
            [rows.count, 1, 1],
            0,
            &LayerNormArguments { values, norm, biases },
        );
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
        let mut products = [Product::default(); kernels::MAX_PRODUCTS];
        for (product, &Projection { matrix, scale, bias, output }) in products.iter_mut().zip(projections) {
            let (matrix, bias) = (
                kernels::Matrix::new(matrix.shape, self.weights[matrix.id]),
                bias.map_or(0, |bias| self.vector_address(bias)),
            );
            *product = Product { bias, scale, ..Product::new(matrix, self.rows(output)) };
        }
        let input =
            Input::new(self.rows(input), input.count, projections.iter().map(|each| each.matrix.shape));
        let multiplier = self.multiplier;
        multiplier.project(&mut self.live().queue, input, &products[..projections.len()], 1);
    }

    fn project_heads(&mut self, input: Rows, Matrix { id, shape }: Matrix, heads: usize, output: Rows) {
        let matrix =
            kernels::Matrix::new(MatrixShape { rows: shape.rows / heads, ..shape }, self.weights[id]);
        let product = Product { stride: output.width as u32, ..Product::new(matrix, self.rows(output)) };
        let (input, multiplier) =
            (Input::new(self.rows(input), input.count, [shape].into_iter()), self.multiplier);
        multiplier.project(&mut self.live().queue, input, &[product], heads);
    }

    fn binary(&mut self, how: Binary, from: Columns, to: Columns) {
        assert!(from.fit(to));
        let arguments = BlendArguments {
            from: self.blend_onto(from).to,
            from_stride: from.rows.width as u32,
            from_step: (from.width > 1).into(),
            how: how as u32,
            ..self.blend_onto(to)
        };
        self.live().queue.binary(&arguments);
    }

    fn map(&mut self, how: Map, rows: Rows) {
        let from = if let Map::Weigh(weights) = how { self.vector_address(weights) } else { 0 };
        let (how, constant) = kernels::blend_of(how);
        let arguments = BlendArguments { from, from_step: 1, how, constant, ..self.blend_onto(rows.whole()) };
        self.live().queue.binary(&arguments);
    }

    fn rope(&mut self, turns: [Turn; 2], angles: Rows, pairing: RopePairing) {
        let heads = turns.map(|Turn { heads, norm, offset }| Heads {
            values: self.rows(heads),
            norm: self.norm(norm),
            count: (heads.count / angles.count) as u32,
            width: heads.width as u32,
            offset: offset as u32,
            unused: 0,
        });
        let adjacent = (pairing == RopePairing::Adjacent).into();
        let arguments =
            RotateArguments { heads, angles: self.rows(angles), pairs: angles.width as u32 / 2, adjacent };
        let blocks = ((heads[0].count + heads[1].count) as usize).div_ceil(ROTATE.threads / WARP);
        self.live().queue.launch(ROTATE, [angles.count, blocks, 1], 0, &arguments);
    }

    fn attend(&mut self, call: &Attend) {
        let (layout, pages) = self.pages(call.cache, call.pages);
        let arguments = AttendArguments {
            queries: self.rows(call.queries),
            keys: self.rows(call.keys),
            values: self.rows(call.values),
            sinks: call.sinks.map_or(0, |sinks| self.vector_address(sinks)),
            output: self.rows(call.output),
            pages,
            length: (call.position + call.keys.count) as u32,
            window: call.window.min(NO_WINDOW as usize) as u32,
            new_tokens: call.keys.count as u32,
            tokens: call.queries.count as u32,
            scale: call.scale,
            ..Default::default()
        };
        let live = self.live.as_mut().expect("only a loaded card is given work");
        self.attender.attend(&mut live.queue, &layout, arguments);
    }

    fn store_lines(&mut self, lines: Lines, first: usize, keys: Rows, values: Rows) {
        self.store_in_lines(lines, first, keys, values);
    }

    fn pick(&mut self, call: &Pick) {
        self.pick_blocks(call);
    }

    fn attend_picked(&mut self, call: &AttendPicked) {
        self.attend_to_picks(call);
    }

    fn pool(&mut self, call: &Pool) {
        self.pool_blocks(call);
    }

    fn balance(&mut self, &Balance { streams, scales, biases, iterations, epsilon }: &Balance, rows: Rows) {
        let arguments = BalanceArguments {
            rows: self.rows(rows),
            biases: self.vector_address(biases),
            scales,
            epsilon,
            streams: streams as u32,
            width: rows.width as u32,
            iterations: iterations as u32,
            unused: 0,
        };
        self.live().queue.launch(BALANCE, [rows.count, 1, 1], 0, &arguments);
    }

    fn gather_streams(&mut self, streams: Rows, weights: Option<Columns>, output: Rows) {
        self.mix_streams(GATHER_STREAMS, streams, weights, output);
    }

    fn scatter_streams(&mut self, update: Rows, weights: Columns, streams: Rows) {
        self.mix_streams(SCATTER_STREAMS, streams, Some(weights), update);
    }

    fn copy(&mut self, from: Place, to: Place, floats: usize) {
        let (from, to, how) = (self.place(from), self.place(to), Binary::Copy as u32);
        let arguments = BlendArguments {
            from,
            to,
            from_step: 1,
            rows: 1,
            width: floats as u32,
            how,
            ..Default::default()
        };
        self.live().queue.binary(&arguments);
    }

    fn delta_net(&mut self, call: &DeltaNet) {
        let [rates, step_biases] =
            call.step_weights.map_or([0; 2], |pair| pair.map(|vector| self.vector_address(vector)));
        let state =
            self.address(self.caches[call.cache.id].0 + (call.sequence * call.cache.unit_bytes) as u64);
        let arguments = DeltaArguments {
            inputs: self.rows(call.inputs),
            steps: self.rows(call.steps),
            strengths: self.rows(call.strengths),
            convolved: self.rows(call.convolved),
            output: self.rows(call.output),
            weights: self.vector_address(call.taps),
            rates,
            step_biases,
            tokens: call.inputs.count as u32,
            is_start: call.is_start.into(),
            epsilon: call.epsilon,
            ..Default::default()
        };
        recur::launch(&mut self.live().queue, call.shape, state, arguments);
    }

    fn feed_forward(&mut self, input: Rows, matrices: Gated<Matrix>, activation: Activation, output: Rows) {
        let (shapes, offsets) =
            (matrices.map(|matrix| matrix.shape), matrices.map(|matrix| self.weights[matrix.id]));
        let mut network = Network::new(shapes, offsets, self.rows(input), input.count);
        network.activation = activation;
        let (multiplier, output) = (self.multiplier, self.rows(output));
        multiplier.feed_forward(&mut self.live().queue, &network, output);
    }

    fn exchange(&mut self, cache: Cache, first: usize, bytes: Exchange) -> Result<()> {
        let address = self.address(self.caches[cache.id].0 + (first * cache.unit_bytes) as u64);
        self.drain()?;
        let uploader = &mut self.live().uploader;
        match bytes {
            Exchange::Save(bytes) => uploader.download(address, bytes),
            Exchange::Restore(bytes) => uploader.upload_copy(bytes, address).and(uploader.stream.drain()),
        }
    }
}
