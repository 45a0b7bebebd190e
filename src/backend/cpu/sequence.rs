//! Runs the kernels that work on one sequence's KV cache or recurrent state.

use super::Cpu;
use super::attention::{Blocks, NewEntries, PageTable};
use super::attention_tasks::Layer;
use super::pool::SharedSlice;
use crate::backend::batch::Piece;
use crate::backend::cache::SequenceCache;
use crate::backend::sequence::{
    DeltaNetCall, MAX_ATTENDING, Place, PoolCall, SequenceKernels, SparseAttentionCall, TopKCall,
};
use crate::backend::{Attention, Batch, BidirectionalAttention, CacheUnit, ExpandedAttention, Rows, Run};
use crate::ledger::Block;

/// A copy is cut into tasks of so many floats.
const COPY_TASK_FLOATS: usize = 4096;

/// The floats of a cache from `start` on.
fn floats_from((cache, _): &mut (Block<u8>, CacheUnit), start: usize) -> &mut [f32] {
    &mut bytemuck::cast_slice_mut(cache)[start..]
}

impl SequenceKernels for Cpu {
    fn attend(&mut self, op: &Attention, pieces: &[Piece]) {
        let (cache, CacheUnit::Page(shape, types)) = &mut self.caches[op.cache.cache.id] else {
            unreachable!("attention has a cache of pages");
        };
        let scratch = self.buffers.borrow();
        let operands_of = |piece: &Piece| {
            let entries = NewEntries {
                blocks: Blocks::new(*shape, *types, PageTable::new(op.cache.of(piece.run).pages, &scratch)),
                position: piece.position,
                tokens: piece.rows.len(),
                keys: scratch.read(op.keys.slice(piece.rows.clone())),
                values: scratch.read(op.values.slice(piece.rows.clone())),
            };
            (entries, scratch.read(op.queries.slice(piece.outputs.clone())))
        };
        let mut sequences = [operands_of(&pieces[0]); MAX_ATTENDING];
        for (sequence, piece) in sequences.iter_mut().zip(pieces).skip(1) {
            *sequence = operands_of(piece);
        }
        let outputs = pieces[0].outputs.start..pieces[pieces.len() - 1].outputs.end;
        let layer = Layer {
            shape: op.shape,
            scale: op.scale,
            sinks: op.sinks.map(|sinks| &*self.vectors[sinks.id]),
            output: scratch.write(op.output.slice(outputs)),
        };
        let cache = bytemuck::cast_slice_mut(cache);
        self.attention.attend(
            &mut self.workers,
            layer,
            (cache, op.window, op.appends),
            &sequences[..pieces.len()],
        );
    }

    fn attend_expanded(&mut self, op: &ExpandedAttention, run: &Run) {
        self.run_expanded_attention(op, run);
    }

    fn attend_bidirectionally(&mut self, op: &BidirectionalAttention, batch: &Batch) {
        self.run_bidirectional_attention(op, batch);
    }

    fn store_entries(&mut self, cache: SequenceCache, first: usize, keys: Rows, values: Rows) {
        self.run_store_entries(cache, first, keys, values);
    }

    fn select_top_k(&mut self, call: &TopKCall) {
        self.score_blocks(call);
        self.select_blocks(call);
    }

    fn attend_sparsely(&mut self, call: &SparseAttentionCall) {
        self.run_sparse_attention(call);
    }

    fn pool(&mut self, call: &PoolCall) {
        self.run_pool(call);
    }

    fn delta_net(&mut self, call: &DeltaNetCall) {
        self.run_delta_net(call);
    }

    fn copy_floats(&mut self, from: Place, to: Place, floats: usize) {
        let (from, to) = match (from, to) {
            (Place::Scratch(rows), Place::Cached(cache, start)) => {
                (self.buffers.get_mut(rows), floats_from(&mut self.caches[cache.id], start))
            }
            (Place::Cached(cache, start), Place::Scratch(rows)) => {
                (floats_from(&mut self.caches[cache.id], start), self.buffers.get_mut(rows))
            }
            (Place::Cached(source, from), Place::Cached(target, to)) => {
                let [source, target] =
                    self.caches.get_disjoint_mut([source.id, target.id]).expect("they differ");
                (floats_from(source, from), floats_from(target, to))
            }
            (Place::Scratch(_), Place::Scratch(_)) => unreachable!("one of the places is in a cache"),
        };
        let to = SharedSlice::new(to);
        self.workers.each_index(floats.div_ceil(COPY_TASK_FLOATS), COPY_TASK_FLOATS, |task| {
            let range = task * COPY_TASK_FLOATS..floats.min((task + 1) * COPY_TASK_FLOATS);
            // SAFETY: each range goes to one task.
            unsafe { to.get_mut(range.clone()) }.copy_from_slice(&from[range]);
        });
    }

    fn fill_with_zeros(&mut self, rows: Rows) {
        self.buffers.get_mut(rows).fill(0.0);
    }
}
