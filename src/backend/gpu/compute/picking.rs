//! Sparse attention on a card: each operation turns handles into addresses, and launches.

use super::Gpu;
use super::attend::PageLayout;
use super::kernels::{self, AttendArguments, PICK_BLOCKS, POOL, PickArguments, PoolArguments, SCORE_BLOCKS};
use crate::backend::{AttendPicked, Lines, Pick, Pool, Rows};

impl Gpu {
    fn lines(&self, Lines { cache, pages }: Lines) -> (PageLayout, kernels::Lines) {
        let (layout, pages) = self.pages(cache, pages);
        (layout, layout.lines(pages))
    }

    pub(super) fn store_in_lines(&mut self, lines: Lines, first: usize, keys: Rows, values: Rows) {
        let (layout, near) = self.lines(lines);
        let arguments = AttendArguments {
            keys: self.rows(keys),
            values: self.rows(values),
            near,
            length: (first + keys.count) as u32,
            new_tokens: keys.count as u32,
            ..Default::default()
        };
        layout.append_lines(&mut self.live().queue, arguments);
    }

    pub(super) fn pick_blocks(&mut self, call: &Pick) {
        let ((layout, keys), tokens) = (self.lines(call.keys), call.queries.count);
        let arguments = PickArguments {
            keys,
            key_cache: layout.keys,
            sight: call.sight.into(),
            queries: self.rows(call.queries),
            weights: call.weights.map_or(0, |weights| self.rows(weights)),
            scores: self.rows(call.scores),
            picks: self.rows(call.picks),
            heads: call.queries.width as u32 / layout.keys.width,
            position: call.position as u32,
            merit_stride: call.scores.width as u32,
            unused: 0,
        };
        let (blocks, queue) = ((call.position + tokens) / call.sight.ratio, &mut self.live().queue);
        queue.launch(SCORE_BLOCKS, [blocks.div_ceil(SCORE_BLOCKS.threads), tokens, 1], 0, &arguments);
        queue.launch(PICK_BLOCKS, [tokens, 1, 1], 0, &arguments);
    }

    pub(super) fn attend_to_picks(&mut self, call: &AttendPicked) {
        let ((layout, near), (_, far)) = (self.lines(call.near), self.lines(call.far));
        let arguments = AttendArguments {
            queries: self.rows(call.queries),
            sinks: call.sinks.map_or(0, |sinks| self.vector_address(sinks)),
            output: self.rows(call.output),
            near,
            far,
            picks: call.picks.map_or(0, |picks| self.rows(picks)),
            length: (call.position + call.queries.count) as u32,
            tokens: call.queries.count as u32,
            scale: call.scale,
            ..Default::default()
        };
        let live = self.live.as_mut().expect("only a loaded card is given work");
        self.attender.attend_picked(&mut live.queue, &layout, call.sight, arguments);
    }

    pub(super) fn pool_blocks(&mut self, &Pool { values, gates, ratio, output }: &Pool) {
        let (gates, biases) =
            gates.map_or((0, 0), |(gates, biases)| (self.rows(gates), self.vector_address(biases)));
        let arguments = PoolArguments {
            values: self.rows(values),
            gates,
            biases,
            output: self.rows(output),
            stride: values.width as u32,
            width: output.width as u32,
            ratio: ratio as u32,
            lead: (values.count - output.count * ratio) as u32,
        };
        self.live().queue.launch(POOL, [output.count, output.width.div_ceil(POOL.threads), 1], 0, &arguments);
    }
}
