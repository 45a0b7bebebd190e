//! KV compression: each block of positions is pooled into one key, which is stored once the block is complete.

use std::ops::Range;

use super::{History, SequenceKernels};
use crate::backend::{Batch, PAGE, PagedCache, RopeHeads, RopePairing, Rows, Run, Vector};

/// Makes the key of each block that the batch completes, applies its norm and RoPE, and stores it.
#[derive(Clone, Copy, Debug)]
pub struct Compress {
    /// The positions in a block.
    pub block_size: usize,
    /// Without it, `keys` already holds the keys: a block is one position, or an earlier operation has pooled them.
    pub pooling: Option<Pooling>,
    /// A row for each token, with how keys are rotated. Which rows have the completed blocks is up to the device.
    pub keys: RopeHeads,
    /// RoPE's angles, with a row for each completed block.
    pub angles: Rows,
    pub pairing: RopePairing,
    /// Without it, the keys are only left in their rows.
    pub cache: Option<PagedCache>,
}

#[derive(Clone, Copy, Debug)]
pub struct Pooling {
    pub values: PoolInput,
    /// The gates, and their biases for each position in a block. Without gates, a block's key is its mean.
    pub gates: Option<(PoolInput, Vector)>,
    /// Whether each key also pools the block before its own.
    pub overlaps: bool,
}

/// The values or the gates that are pooled.
#[derive(Clone, Copy, Debug)]
pub struct PoolInput {
    /// A row for each token of the batch.
    pub rows: Rows,
    /// The rows of earlier batches whose blocks are not yet complete.
    pub history: History,
    /// Room for those together with the rows of one run.
    pub joined: Rows,
}

impl PoolInput {
    /// Fills `joined` with a sequence's rows from position `start` to the end of `run`, whose own rows are `rows`.
    fn join(&self, device: &mut impl SequenceKernels, run: &Run, rows: Range<usize>, start: usize) {
        let joined = self.joined.take(run.end() - start);
        self.history.read(device, run.sequence, start, joined.take(run.position - start));
        device.copy(self.rows.slice(rows).whole(), joined.last(run.tokens).whole());
    }
}

impl Pooling {
    /// Pools the blocks that `run` completes into `output`, and keeps the run's rows for later blocks.
    fn pool(
        &self,
        device: &mut impl SequenceKernels,
        run: &Run,
        rows: Range<usize>,
        block_size: usize,
        output: Rows,
    ) {
        let blocks = run.completed_blocks(block_size);
        let start = blocks.start.saturating_sub(self.overlaps.into()) * block_size;
        let gates = self.gates.map(|(gates, _)| gates);
        for input in [Some(self.values), gates].iter().flatten() {
            if !blocks.is_empty() {
                input.join(device, run, rows.clone(), start);
            }
            input.history.append(device, run, input.rows.slice(rows.clone()));
        }
        if !blocks.is_empty() {
            let count = blocks.end * block_size - start;
            device.pool(&PoolCall {
                values: self.values.joined.take(count),
                gates: self.gates.map(|(gates, biases)| (gates.joined.take(count), biases)),
                block_size,
                output,
            });
        }
    }
}

impl Compress {
    pub(super) fn run(&self, batch: &Batch, device: &mut impl SequenceKernels) {
        let keys = self.keys.rows;
        let mut count = 0;
        for (run, rows) in batch.runs_with_rows() {
            let blocks = run.completed_blocks(self.block_size).len();
            if let Some(pooling) = &self.pooling {
                pooling.pool(device, run, rows, self.block_size, keys.slice(count..count + blocks));
            }
            count += blocks;
        }
        if count == 0 {
            return;
        }
        device.rope_one(
            RopeHeads { rows: keys.take(count), ..self.keys },
            self.angles.take(count),
            self.pairing,
        );

        let Some(cache) = self.cache else { return };
        let mut stored = 0;
        for run in batch.runs {
            let blocks = run.completed_blocks(self.block_size);
            if !blocks.is_empty() {
                let own = keys.slice(stored..stored + blocks.len());
                device.store_entries(cache.of(run), blocks.start, own, own);
                stored += blocks.len();
            }
        }
    }
}

/// Makes one row of each block of rows. Each column is the block's mean, or its sum under a softmax of the gates.
#[derive(Clone, Copy, Debug)]
pub struct PoolCall {
    /// If these rows are twice as wide as the output, blocks overlap: each pools the second halves of its own rows
    /// and the first halves of the block before it. The rows then start a block early, unless that would be before
    /// the start of the sequence.
    pub values: Rows,
    /// The gates are shaped as the values. Their biases have a row for each position in a block.
    pub gates: Option<(Rows, Vector)>,
    pub block_size: usize,
    pub output: Rows,
}

impl PoolCall {
    pub const MAX_BLOCK_SIZE: usize = PAGE;

    /// The row and the first column of everything that goes into a block.
    pub fn sources(&self, block: usize) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
        let second_half = self.values.width - self.output.width;
        let first = self.values.count - (self.output.count - block) * self.block_size;
        let start = if second_half > 0 { first.saturating_sub(self.block_size) } else { first };
        (start..first + self.block_size).map(move |row| (row, if row < first { 0 } else { second_half }))
    }
}
