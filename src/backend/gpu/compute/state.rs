//! Turns the operations on recurrent states, histories, indexers and residual streams into launches.

use super::kernels::{self, *};
use super::{FEW_TOKENS, Gpu};
use crate::backend::{
    Batch, Columns, Compress, History, IndexerTopK, Op, PoolInput, RopeHeads, Rows, SequenceOp, Shift,
    Sinkhorn,
};

/// The scores of an indexer get so many blocks for each multiprocessor.
const SCORING_BLOCKS: usize = 4;

impl Gpu {
    /// If `op` is such an operation, launches it, and returns that it has dealt with one.
    pub(super) fn launch_state(&mut self, op: &Op, batch: &Batch) -> Option<usize> {
        match *op {
            Op::Sequence(SequenceOp::DeltaNet(ref op)) => self.launch_delta_net(op, batch),
            Op::Sequence(SequenceOp::RollBack(ref op)) => self.roll_back_delta_net(op, batch),
            Op::Sequence(SequenceOp::Compress(ref op)) => self.launch_compress(op, batch),
            Op::Sequence(SequenceOp::IndexerTopK(ref op)) => self.launch_top_k(op, batch),
            Op::Sequence(SequenceOp::Shift(Shift { input, history, distance, output })) => {
                let arguments = HistoryArguments {
                    output: self.rows(output),
                    distance: distance as u32,
                    ..self.history_arguments(input, history, batch)
                };
                self.launch_on_history(SHIFT, &arguments, input.count);
            }
            Op::Sequence(SequenceOp::AppendHistory { rows, history }) => {
                self.append_history(rows, history, batch)
            }
            Op::Sinkhorn { parameters, rows } => self.launch_sinkhorn(&parameters, rows),
            Op::WeighStreams { streams, count, norm, weights } => {
                let arguments = WeighArguments {
                    streams: self.rows(streams),
                    weights: self.rows(weights),
                    norm: self.norm(norm),
                    count: count as u32,
                    all_streams: weights.width as u32,
                };
                self.queue().launch(WEIGH_STREAMS, [streams.count, 1, 1], 0, &arguments);
            }
            Op::GatherStreams { streams, weights, output } => {
                self.launch_on_streams(GATHER_STREAMS, streams, weights, output);
            }
            Op::ScatterStreams { update, weights, streams } => {
                self.launch_on_streams(SCATTER_STREAMS, streams, Some(weights), update);
            }
            _ => return None,
        }
        Some(1)
    }

    fn history(&self, rows: Rows, History { cache, length }: History) -> kernels::History {
        let rings = self.cache_address(cache, 0);
        kernels::History { rows: self.rows(rows), rings, length: length as u32, width: rows.width as u32 }
    }

    fn history_arguments(&mut self, rows: Rows, history: History, batch: &Batch) -> HistoryArguments {
        HistoryArguments {
            batch: self.batch_view(batch),
            history: self.history(rows, history),
            ..Default::default()
        }
    }

    fn launch_on_history(
        &mut self,
        kernel: Kernel<HistoryArguments>,
        arguments: &HistoryArguments,
        tokens: usize,
    ) {
        let blocks = (arguments.history.width as usize).div_ceil(kernel.threads);
        self.queue().launch(kernel, [tokens, blocks, 1], 0, arguments);
    }

    fn append_history(&mut self, rows: Rows, history: History, batch: &Batch) {
        let arguments = self.history_arguments(rows, history, batch);
        self.launch_on_history(APPEND_HISTORY, &arguments, rows.count);
    }

    fn launch_compress(&mut self, op: &Compress, batch: &Batch) {
        let tokens = batch.runs.iter().map(|run| run.tokens).sum();
        let values = op.pooling.map(|pooling| pooling.values);
        let gates = op.pooling.and_then(|pooling| pooling.gates);
        let stored = op.cache.map(|cache| self.paged_cache(cache));
        let (key_cache, cache) = stored.map(|(layout, cache)| (layout.keys, cache)).unwrap_or_default();
        let batch_view = self.batch_view(batch);
        let history = |input: PoolInput| self.history(input.rows, input.history);
        let arguments = CompressArguments {
            batch: batch_view,
            values: values.map(history).unwrap_or_default(),
            gates: gates.map(|(gates, _)| history(gates)).unwrap_or_default(),
            biases: gates.map_or(0, |(_, biases)| self.vector_address(biases)),
            keys: self.rope_heads(RopeHeads { rows: op.keys.rows.take(tokens), ..op.keys }, tokens),
            rotation: self.rotation(op.angles, op.pairing),
            cache,
            key_cache,
            block_size: op.block_size as u32,
            unused: 0,
        };
        self.queue().launch(COMPRESS, [tokens, 1, 1], 0, &arguments);
        for input in [values, gates.map(|(gates, _)| gates)].into_iter().flatten() {
            self.append_history(input.rows, input.history, batch);
        }
    }

    fn launch_top_k(&mut self, op: &IndexerTopK, batch: &Batch) {
        let (layout, keys) = self.paged_cache(op.keys);
        let queries = op.queries.count;
        // A short pass is recorded, so this counts the blocks of a full context and not those of the batch.
        let token_work = op.queries.width as u64 * op.scores.width as u64;
        let room = IndexerTopK::MAX_SELECTIONS / op.selections();
        let most_tokens = self.queue().most_per_launch(token_work).max(FEW_TOKENS).min(room);
        for start in (0..queries).step_by(most_tokens) {
            let rows = start..queries.min(start + most_tokens);
            let arguments = TopKArguments {
                batch: self.batch_view(batch),
                keys,
                key_cache: layout.keys,
                pattern: op.pattern.into(),
                coarse: op.candidates.map(|(pattern, _)| pattern.into()).unwrap_or_default(),
                groups: op.candidates.map_or(0, |(_, groups)| self.rows(groups.slice(rows.clone()))),
                queries: self.rows(op.queries.slice(rows.clone())),
                weights: op.weights.map_or(0, |weights| self.rows(weights.slice(rows.clone()))),
                scores: self.rows(op.scores),
                selected: self.rows(op.selected.slice(rows.clone())),
                heads: op.queries.width as u32 / layout.keys.width,
                first_token: (op.tokens - queries + start) as u32,
                score_stride: op.scores.width as u32,
                unused: 0,
            };
            let queue = self.queue();
            let selections = rows.len() * op.selections();
            let wanted = (SCORING_BLOCKS * queue.multiprocessors()).div_ceil(selections);
            let blocks = op.scores.width.div_ceil(SCORE_BLOCKS.threads).clamp(1, wanted);
            queue.make_room_for(rows.len() as u64 * token_work);
            queue.launch(SCORE_BLOCKS, [blocks, selections, 1], 0, &arguments);
            queue.launch(TOP_K_BLOCKS, [selections, 1, 1], 0, &arguments);
        }
    }

    fn launch_sinkhorn(&mut self, parameters: &Sinkhorn, rows: Rows) {
        let arguments = SinkhornArguments {
            rows: self.rows(rows),
            biases: self.vector_address(parameters.biases),
            scales: parameters.scales,
            epsilon: parameters.epsilon,
            streams: parameters.streams as u32,
            width: rows.width as u32,
            iterations: parameters.iterations as u32,
            unused: 0,
        };
        self.queue().launch(SINKHORN, [rows.count, 1, 1], 0, &arguments);
    }

    /// Gathers the streams into `single`, or scatters `single` to them.
    fn launch_on_streams(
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
            weights: weights.map_or(0, |weights| self.columns(weights)),
            count: count as u32,
            width: single.width as u32,
            weight_stride: weights.map_or(0, |weights| weights.rows.width as u32),
            has_matrix: weights.is_some_and(|weights| weights.width > count).into(),
        };
        let grid = [single.count, single.width.div_ceil(kernel.threads), 1];
        self.queue().launch(kernel, grid, 0, &arguments);
    }
}
