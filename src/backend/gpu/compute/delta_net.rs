//! The launches of a delta net or Mamba-2: one for all short runs of a batch, and the chunked form for each long one.

use super::batch::places;
use super::kernels::{self, *};
use super::queue::Queue;
use super::{Gpu, SHORT_PASS_TOKENS};
use crate::backend::gpu::driver::Address;
use crate::backend::{self, Batch, DeltaShape, Rows};

const MAX_KEY_WIDTH: usize = 128;
/// A state is laid out in squares of four by four values.
pub const QUAD: usize = 4;

pub fn state_floats(shape: DeltaShape) -> usize {
    let matrix_floats = shape.key_width.next_multiple_of(QUAD) * shape.value_width.next_multiple_of(QUAD);
    (shape.value_heads * matrix_floats + (shape.taps - 1) * shape.channels()).next_multiple_of(QUAD)
}

/// The limit that the shape exceeds, if any.
pub fn limit(shape: DeltaShape) -> Option<String> {
    (shape.key_width > MAX_KEY_WIDTH).then(|| format!("recurrent layers with keys of up to {MAX_KEY_WIDTH}"))
}

/// A net of this shape, without its addresses and the order of its channels.
pub fn net_of(shape: DeltaShape) -> kernels::DeltaNet {
    kernels::DeltaNet {
        state_floats: state_floats(shape) as u32,
        key_heads: shape.key_heads as u32,
        value_heads: shape.value_heads as u32,
        key_width: shape.key_width as u32,
        value_width: shape.value_width as u32,
        taps: shape.taps as u32,
        ..Default::default()
    }
}

/// The width of a key in the chunked form, and the floats that one head of one chunk takes.
fn record_size(net: &kernels::DeltaNet) -> (usize, usize) {
    let width = (net.key_width as usize).next_multiple_of(16);
    (width, (3 * DELTA_CHUNK + 1) * width + DELTA_CHUNK * net.value_width as usize)
}

/// The most tokens of the chunked form whose records fit in so many floats.
fn chunked_tokens(net: &kernels::DeltaNet, floats: usize) -> usize {
    floats / (record_size(net).1 * net.value_heads as usize) * DELTA_CHUNK
}

fn strips(net: &kernels::DeltaNet) -> usize {
    (net.value_width as usize).div_ceil(STRIP)
}

impl Queue {
    pub fn delta_steps(&mut self, arguments: &DeltaStepArguments) {
        let grid =
            [strips(&arguments.net), arguments.net.value_heads as usize, arguments.batch.count as usize];
        self.launch(DELTA_STEPS, grid, 0, arguments);
    }

    /// Takes a run in as many parts as its records need to fit in the `floats` at `records`.
    pub fn delta_chunks(&mut self, net: kernels::DeltaNet, run: RunPlace, records: Address, floats: usize) {
        let (padded_width, record_floats) = record_size(&net);
        let most_tokens = chunked_tokens(&net, floats);
        let heads = net.value_heads as usize;
        for first in (0..run.tokens as usize).step_by(most_tokens) {
            let tokens = most_tokens.min(run.tokens as usize - first);
            let arguments = DeltaChunkArguments {
                net,
                run,
                records,
                first: first as u32,
                tokens: tokens as u32,
                padded_width: padded_width as u32,
                record_floats: record_floats as u32,
            };
            self.launch(DELTA_PREPARE, [tokens.div_ceil(DELTA_CHUNK), heads, 1], 0, &arguments);
            self.launch(DELTA_SCAN, [strips(&net), heads, 1], 0, &arguments);
        }
    }
}

impl Gpu {
    fn step_arguments(&mut self, op: &backend::DeltaNet, batch: &Batch) -> DeltaStepArguments {
        let strided = |rows: Rows| Strided {
            start: self.rows(rows),
            stride: rows.width as u32,
            width: rows.width as u32,
        };
        let [[rates, dt_biases], [conv_biases, skips]] = [op.decay_weights, op.mamba_weights]
            .map(|pair| pair.map_or([0; 2], |pair| pair.map(|vector| self.vector_address(vector))));
        let [first_query, first_key, first_value] = op.channel_starts().map(|channel| channel as u32);
        let net = kernels::DeltaNet {
            inputs: strided(op.inputs),
            alphas: strided(op.alphas),
            betas: strided(op.betas),
            weights: self.vector_address(op.conv_weights),
            rates,
            dt_biases,
            conv_biases,
            skips,
            group_size: op.group_size() as u32,
            first_query,
            first_key,
            first_value,
            states: self.cache_address(op.state, 0),
            output: self.rows(op.output),
            epsilon: op.epsilon,
            ..net_of(op.shape)
        };
        let mut arguments = DeltaStepArguments {
            net,
            batch: self.batch_view(batch),
            readers: self.address(self.delta_readers.offset),
            longest_run: u32::MAX,
            ..Default::default()
        };
        if let Some(checkpoint) = op.checkpoint {
            let token_floats = op.inputs.width + op.alphas.width + op.betas.width;
            arguments.saved_states = self.cache_address(checkpoint.state, 0);
            arguments.saved_inputs = self.cache_address(checkpoint.inputs, 0);
            arguments.saved_tokens = (checkpoint.inputs.unit_words() / token_floats) as u32;
        }
        arguments
    }

    pub(super) fn launch_delta_net(&mut self, op: &backend::DeltaNet, batch: &Batch) {
        let mut arguments = self.step_arguments(op, batch);
        // The convolved values are never stored, so their rows hold the chunked form's records.
        let records = self.rows(op.convolved);
        let floats = op.convolved.length();
        if chunked_tokens(&arguments.net, floats) > 0 && self.queue().card.has(DELTA_SCAN) {
            arguments.longest_run = SHORT_PASS_TOKENS as u32;
        }
        let is_long = |run: &RunPlace| run.tokens > arguments.longest_run && run.may_roll_back == 0;
        if !places(batch).all(|run| is_long(&run)) {
            self.queue().delta_steps(&arguments);
        }
        for run in places(batch).filter(is_long) {
            self.queue().delta_chunks(arguments.net, run, records, floats);
        }
    }

    /// Takes each run from its checkpoint through the saved inputs of the tokens that it keeps.
    pub(super) fn roll_back_delta_net(&mut self, op: &backend::DeltaNet, batch: &Batch) {
        let mut arguments = DeltaStepArguments { rolls_back: 1, ..self.step_arguments(op, batch) };
        let net = &mut arguments.net;
        let stride = net.inputs.width + net.alphas.width + net.betas.width;
        let mut start = arguments.saved_inputs;
        for part in [&mut net.inputs, &mut net.alphas, &mut net.betas] {
            *part = Strided { start, stride, width: part.width };
            start += u64::from(part.width) * size_of::<f32>() as u64;
        }
        self.queue().delta_steps(&arguments);
    }
}

/// The words in which the blocks of each run and key head count themselves. They are zero between launches.
#[derive(Clone, Copy, Default)]
pub struct Readers {
    pub words: usize,
    pub offset: u64,
}
