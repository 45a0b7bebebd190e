//! How operations are cut into tasks for the thread pool. No cut depends on the number of threads, so neither
//! does any result.

use std::ops::Range;

use super::buffers::Output;
use super::pool::{SharedSlice, ThreadPool, nth};
use crate::ledger::Block;
use preheat_cpu::{Kernels, TILE_ROWS, Tile};

/// The most tokens in one task of a multiplication: their activations stay in the L2 cache while the tiles
/// of weights pass, and unpacking a tile is a small part of the work.
pub const TOKEN_BLOCK: usize = 128;
/// The floats of a thread's workspace that a multiplication needs: tiles for a gate and for an up matrix.
pub const TILE_WORKSPACE: usize = 2 * TOKEN_BLOCK * TILE_ROWS;
/// Below this many floats, a pass over rows is quicker than handing it to another thread.
const TASK_FLOATS: usize = 16384;

/// The threads, their kernels and their workspaces.
pub struct Workers {
    pub kernels: &'static dyn Kernels,
    pub pool: ThreadPool,
    /// NUMA nodes over which the rows of each matrix are split.
    pub nodes: usize,
    /// `workspace_floats` for each thread.
    pub workspaces: Block<f32>,
    pub workspace_floats: usize,
}

/// One task of a multiplication.
pub struct TileTask {
    pub job: usize,
    /// The rows of the matrix, and so the columns of the output, that the tile covers.
    pub rows: Range<usize>,
    pub tokens: Range<usize>,
}

impl Workers {
    /// Makes each thread's workspace at least so large, in whole cache lines.
    pub fn reserve(&mut self, floats: usize) {
        self.workspace_floats = self.workspace_floats.max(floats.next_multiple_of(16));
    }

    /// Runs `task(index, workspace)` for each index.
    pub fn each_task(&mut self, count: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
        self.each_range(count, |indices, workspace| indices.for_each(|index| task(index, workspace)));
    }

    fn each_range(&mut self, count: usize, task: impl Fn(Range<usize>, &mut [f32]) + Sync) {
        let workspaces = SharedSlice::new(&mut self.workspaces);
        let floats = self.workspace_floats;
        // SAFETY: a thread runs one range at a time, and no two threads have the same index.
        self.pool
            .run_ranges(count, |run, worker| task(run, unsafe { workspaces.get_mut(nth(worker, floats)) }));
    }

    /// Runs `task(index)` for each of `count` rows that cost about `floats` each.
    pub fn each_index(&mut self, count: usize, floats: usize, task: impl Fn(usize) + Sync) {
        let step = TASK_FLOATS.div_ceil(floats.max(1));
        self.pool
            .run(count.div_ceil(step), |run, _| (run * step..count.min((run + 1) * step)).for_each(&task));
    }

    /// Runs `task(index, row)` for the first `count` rows of `output`.
    pub fn each_row<T: Send + Sync>(
        &mut self,
        output: Output<T>,
        count: usize,
        floats: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        // SAFETY: each row goes to one task.
        self.each_index(count, floats, |index| task(index, unsafe { output.row(index) }));
    }

    /// Runs `task` for each tile of each of `jobs` multiplications, of which `size` gives the rows and the
    /// tokens. The task gets two sets of tiles to compute in.
    ///
    /// Tasks are ordered by node first. The pool's threads are too, so each starts on rows that its node holds.
    pub fn each_tile(
        &mut self,
        jobs: usize,
        tile_rows: usize,
        size: impl Fn(usize) -> (usize, usize) + Sync,
        task: impl Fn(TileTask, [&mut [Tile]; 2]) + Sync,
    ) {
        let nodes = self.nodes;
        let node_tiles = |rows: usize| rows.div_ceil(tile_rows).div_ceil(nodes);
        let mut ends = [0; crate::backend::MAX_WAVE];
        let mut node_tasks = 0;
        for (job, end) in ends[..jobs].iter_mut().enumerate() {
            let (rows, tokens) = size(job);
            node_tasks += node_tiles(rows) * tokens.div_ceil(TOKEN_BLOCK);
            *end = node_tasks;
        }
        self.each_range(node_tasks * nodes, |mut indices, workspace| {
            while !indices.is_empty() {
                let node = indices.start / node_tasks;
                let index = indices.start % node_tasks;
                let job = ends[..jobs].partition_point(|&end| end <= index);
                let index = index - job.checked_sub(1).map_or(0, |before| ends[before]);
                let (rows, tokens) = size(job);
                let block = index / node_tiles(rows);
                let first = index % node_tiles(rows);
                let count = indices.len().min(node_tiles(rows) - first);
                indices.start += count;
                // Even blocks, so that the last is not a sliver, in whole fours, as the kernel takes them.
                let block_tokens = tokens.div_ceil(tokens.div_ceil(TOKEN_BLOCK)).next_multiple_of(4);
                let tokens = block * block_tokens..tokens.min((block + 1) * block_tokens);
                let (gates, ups) = workspace.as_chunks_mut().0.split_at_mut(tokens.len());
                for tile in (node * node_tiles(rows) + first..).take(count) {
                    let rows = tile * tile_rows..rows.min((tile + 1) * tile_rows);
                    if !rows.is_empty() && !tokens.is_empty() {
                        task(
                            TileTask { job, rows, tokens: tokens.clone() },
                            [gates, &mut ups[..tokens.len()]],
                        );
                    }
                }
            }
        });
    }
}
