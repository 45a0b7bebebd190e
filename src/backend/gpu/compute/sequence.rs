//! Launches the kernels that work on one sequence's KV cache or recurrent state.

use super::attention::PageLayout;
use super::kernels::{
    self, AttendArguments, DeltaArguments, ElementwiseArguments, NO_WINDOW, POOL, PoolArguments,
    SCORE_BLOCKS, TOP_K_BLOCKS, TopKArguments,
};
use super::{Gpu, delta_net};
use crate::backend::cache::{Pages, SequenceCache};
use crate::backend::gpu::driver::Address;
use crate::backend::sequence::{
    AttentionCall, DeltaNetCall, Place, PoolCall, SequenceKernels, SparseAttentionCall, TopKCall,
};
use crate::backend::{Binary, Rows};

impl Gpu {
    fn pages(&self, SequenceCache { cache, pages }: SequenceCache) -> (PageLayout, kernels::Pages) {
        let (offset, Some(layout)) = self.caches[cache.id] else {
            unreachable!("attention has a cache of pages")
        };
        let stride = self.unit_stride(cache);
        let pages = match pages {
            Pages::Ring { first, count } => {
                layout.ring(self.address(offset + (first * stride) as u64), count)
            }
            Pages::Table(table) => {
                kernels::Pages { list: self.rows(table), ..layout.ring(self.address(offset), 0) }
            }
        };
        (layout, kernels::Pages { page_bytes: stride as u32, ..pages })
    }

    fn entries(&self, cache: SequenceCache) -> (PageLayout, kernels::Entries) {
        let (layout, pages) = self.pages(cache);
        (layout, layout.entries(pages))
    }

    fn place(&self, place: Place) -> Address {
        match place {
            Place::Scratch(rows) => self.rows(rows),
            Place::Cached(cache, start) => self.cache_address(cache, start * size_of::<f32>()),
        }
    }
}

impl SequenceKernels for Gpu {
    fn attend(&mut self, call: &AttentionCall) {
        let (layout, pages) = self.pages(call.cache);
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
        let attention = self.attention;
        attention.attend(self.queue(), &layout, arguments);
    }

    fn store_entries(&mut self, cache: SequenceCache, first: usize, keys: Rows, values: Rows) {
        let (layout, local) = self.entries(cache);
        let arguments = AttendArguments {
            keys: self.rows(keys),
            values: self.rows(values),
            local,
            length: (first + keys.count) as u32,
            new_tokens: keys.count as u32,
            ..Default::default()
        };
        layout.append_entries(self.queue(), arguments);
    }

    fn select_top_k(&mut self, call: &TopKCall) {
        let (layout, keys) = self.entries(call.keys);
        let arguments = TopKArguments {
            keys,
            key_cache: layout.keys,
            pattern: call.pattern.into(),
            queries: self.rows(call.queries),
            weights: call.weights.map_or(0, |weights| self.rows(weights)),
            scores: self.rows(call.scores),
            selected: self.rows(call.selected),
            heads: call.queries.width as u32 / layout.keys.width,
            position: call.position as u32,
            score_stride: call.scores.width as u32,
            unused: 0,
        };
        let tokens = call.queries.count;
        let blocks = (call.position + tokens) / call.pattern.block_size;
        let queue = self.queue();
        queue.launch(SCORE_BLOCKS, [blocks.div_ceil(SCORE_BLOCKS.threads), tokens, 1], 0, &arguments);
        queue.launch(TOP_K_BLOCKS, [tokens, 1, 1], 0, &arguments);
    }

    fn attend_sparsely(&mut self, call: &SparseAttentionCall) {
        let (layout, local) = self.entries(call.local);
        let (_, blocks) = self.entries(call.blocks);
        let arguments = AttendArguments {
            queries: self.rows(call.queries),
            sinks: call.sinks.map_or(0, |sinks| self.vector_address(sinks)),
            output: self.rows(call.output),
            local,
            blocks,
            selected: call.selected.map_or(0, |selected| self.rows(selected)),
            length: (call.position + call.queries.count) as u32,
            tokens: call.queries.count as u32,
            scale: call.scale,
            ..Default::default()
        };
        let attention = self.attention;
        attention.attend_sparse(self.queue(), &layout, call.pattern, arguments);
    }

    fn pool(&mut self, &PoolCall { values, gates, block_size, output }: &PoolCall) {
        let arguments = PoolArguments {
            values: self.rows(values),
            gates: gates.map_or(0, |(gates, _)| self.rows(gates)),
            biases: gates.map_or(0, |(_, biases)| self.vector_address(biases)),
            output: self.rows(output),
            stride: values.width as u32,
            width: output.width as u32,
            block_size: block_size as u32,
            lead: (values.count - output.count * block_size) as u32,
        };
        self.queue().launch(POOL, [output.count, output.width.div_ceil(POOL.threads), 1], 0, &arguments);
    }

    fn delta_net(&mut self, DeltaNetCall { op, sequence, is_start }: &DeltaNetCall) {
        let [rates, dt_biases] =
            op.decay_weights.map_or([0; 2], |pair| pair.map(|vector| self.vector_address(vector)));
        let arguments = DeltaArguments {
            inputs: self.rows(op.inputs),
            alphas: self.rows(op.alphas),
            betas: self.rows(op.betas),
            convolved: self.rows(op.convolved),
            output: self.rows(op.output),
            weights: self.vector_address(op.conv_weights),
            rates,
            dt_biases,
            tokens: op.inputs.count as u32,
            is_start: (*is_start).into(),
            epsilon: op.epsilon,
            ..Default::default()
        };
        let state = self.cache_address(op.state, sequence * op.state.unit_bytes);
        delta_net::launch(self.queue(), op.shape, state, arguments);
    }

    fn copy_floats(&mut self, from: Place, to: Place, floats: usize) {
        let arguments = ElementwiseArguments {
            from: self.place(from),
            to: self.place(to),
            from_step: 1,
            rows: 1,
            width: floats as u32,
            function: Binary::Copy as u32,
            ..Default::default()
        };
        self.queue().binary(&arguments);
    }

    fn fill_with_zeros(&mut self, rows: Rows) {
        let address = self.rows(rows);
        self.queue().fill(address, 0, rows.length());
    }
}
