//! The back end's operations on a card: each turns handles into addresses, and launches.

use std::sync::Arc;

use super::attend::PageLayout;
use super::driver::{Event, Slab};
use super::kernels::{
    self, ALIGNMENT, AddArguments, AttendArguments, BlendArguments, DeltaArguments, Heads, NO_WINDOW,
    NormArguments, Product, ROTATE, RotateArguments, SOFT_CAP, WARP,
};
use super::multiply::{Input, Network};
use super::queue::Queue;
use super::staging::{Inbox, Outbox};
use super::uploader::Uploader;
use super::{Gpu, Live, RING_BYTES, check, recur};
use crate::backend::{
    Activation, Attend, Backend, Blend, Cache, Columns, DeltaNet, Exchange, Gated, Map, Matrix, MatrixShape,
    Need, Norm, Pages, Pairing, Projection, Rows, Turn, Unit, Vector,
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
        let (item, unit_bytes, layout) = match unit {
            Unit::Page(shape, types) => {
                let layout = PageLayout::new(shape, types);
                self.attender.add_cache(units);
                (Item::KvCache, layout.bytes, Some(layout))
            }
            Unit::State(shape) => (Item::RecurrentState, recur::state_bytes(shape), None),
        };
        self.caches.push((self.space.take(item, (units as u64).saturating_mul(unit_bytes as u64)), layout));
        Ok(Cache { id: self.caches.len() - 1, unit_bytes })
    }

    fn reserve(&mut self, need: Need) {
        let limit = match need {
            Need::Projection { matrix, tokens } => self.multiplier.reserve_input(matrix, tokens),
            Need::FeedForward { matrices, tokens } => self.multiplier.reserve_network(matrices, tokens, 1),
            Need::Attention { shape, tokens } => self.attender.reserve(shape, tokens),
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

    fn blend(&mut self, how: Blend, from: Columns, to: Columns) {
        assert!(from.fit(to));
        let arguments = BlendArguments {
            from: self.blend_onto(from).to,
            from_stride: from.rows.width as u32,
            from_step: (from.width > 1).into(),
            how: how as u32,
            ..self.blend_onto(to)
        };
        self.live().queue.blend(&arguments);
    }

    fn map(&mut self, how: Map, rows: Rows) {
        let (how, constant) = match how {
            Map::Scale(scale) => (Blend::Multiply as u32, scale),
            Map::SoftCap(cap) => (SOFT_CAP, cap),
        };
        let arguments = BlendArguments { how, constant, ..self.blend_onto(rows.whole()) };
        self.live().queue.blend(&arguments);
    }

    fn rotate(&mut self, turns: [Turn; 2], angles: Rows, pairing: Pairing) {
        let heads = turns.map(|Turn { heads, norm, offset }| Heads {
            values: self.rows(heads),
            norm: self.norm(norm),
            count: (heads.count / angles.count) as u32,
            width: heads.width as u32,
            offset: offset as u32,
            unused: 0,
        });
        let adjacent = (pairing == Pairing::Adjacent).into();
        let arguments =
            RotateArguments { heads, angles: self.rows(angles), pairs: angles.width as u32 / 2, adjacent };
        let blocks = ((heads[0].count + heads[1].count) as usize).div_ceil(ROTATE.threads / WARP);
        self.live().queue.launch(ROTATE, [angles.count, blocks, 1], 0, &arguments);
    }

    fn attend(&mut self, call: &Attend) {
        let (offset, Some(layout)) = self.caches[call.cache.id] else {
            unreachable!("attention has a cache of pages")
        };
        let pages = match call.pages {
            Pages::Ring { first, count } => {
                layout.ring(self.address(offset + (first * layout.bytes) as u64), count)
            }
            Pages::Listed(rows) => {
                kernels::Pages { list: self.rows(rows), ..layout.ring(self.address(offset), 0) }
            }
        };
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

    fn delta_net(&mut self, call: &DeltaNet) {
        let state =
            self.address(self.caches[call.cache.id].0 + (call.sequence * call.cache.unit_bytes) as u64);
        let arguments = DeltaArguments {
            inputs: self.rows(call.inputs),
            steps: self.rows(call.steps),
            strengths: self.rows(call.strengths),
            convolved: self.rows(call.convolved),
            output: self.rows(call.output),
            weights: self.vector_address(call.taps),
            rates: self.vector_address(call.rates),
            step_biases: self.vector_address(call.step_biases),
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
