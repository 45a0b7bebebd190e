//! The CPU back end. It computes straight from the file's bytes, wherever they are held.

mod attention;
mod attention_tasks;
mod bidirectional;
mod buffers;
mod delta_net;
mod expanded_attention;
mod experts;
mod hyper_connections;
mod instruction_sets;
mod matmul;
mod ops;
pub(super) mod places;
mod pool;
mod sequence;
mod sparse;
mod speed;
#[cfg(test)]
mod tests;
mod workers;

use attention_tasks::TiledAttention;
use buffers::Buffers;
use expanded_attention::Expander;
use instruction_sets::choose_kernels;
pub use instruction_sets::instruction_sets;
use matmul::Matmul;
use pool::nth;
pub use pool::{PoolTotals, ThreadPool};
use preheat_cpu::Kernels;
pub use speed::{Peaks, Probe, kernel_speed};
use workers::{TILE_WORKSPACE, Workers};

use super::{Backend, Batch, Cache, CacheUnit, Exchange, Matrix, MatrixShape, Need, Op, Region, Vector};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::{Block, Item, Ledger};
use crate::size::KIB;
use crate::storage::DenseWeights;
use crate::timeline::{self, Resource};

/// What a compute thread touches of its stack: mostly the panel of a tiled multiplication.
const THREAD_STACK_BYTES: u64 = 256 * KIB;

/// The threads to compute with.
#[derive(Clone, Debug)]
pub struct Threads {
    /// For one token, and for a batch of more.
    pub count: usize,
    pub batch_count: usize,
    /// The CPUs of each NUMA node over which rows are split. If there are none, threads run anywhere.
    pub nodes: Vec<Vec<usize>>,
    /// An instruction set by name, in place of the fastest.
    pub instruction_set: Option<String>,
}

/// What the CPU has done so far.
#[derive(Clone, Copy, Debug)]
pub struct CpuTotals {
    pub pool: PoolTotals,
    /// The products of floats that causal attention needed, without those that the mask hides.
    pub attention_products: u64,
}

pub struct Cpu {
    threads: Threads,
    workers: Workers,
    dense: DenseWeights,
    vectors: Vec<Vec<f32>>,
    /// Each is touched only as it fills.
    caches: Vec<(Block<u8>, CacheUnit)>,
    buffers: Buffers,
    matmul: Matmul,
    attention: TiledAttention,
    expander: Expander,
}

impl Cpu {
    pub fn new(dense: DenseWeights, threads: Threads) -> Result<Self> {
        let workers = Workers {
            kernels: choose_kernels(threads.instruction_set.as_deref())?,
            pool: ThreadPool::new(1, &[])?,
            nodes: threads.nodes.len().max(1),
            workspaces: Block::default(),
            workspace_floats: TILE_WORKSPACE,
        };
        Ok(Self {
            threads,
            workers,
            dense,
            caches: Vec::new(),
            vectors: Vec::new(),
            buffers: Buffers::default(),
            matmul: Matmul::default(),
            attention: TiledAttention::default(),
            expander: Expander::default(),
        })
    }

    pub fn instruction_set(&self) -> &'static str {
        self.workers.kernels.name()
    }

    /// For the little arithmetic that prepares a pass's inputs, or pools its outputs.
    pub fn kernels(&self) -> &'static dyn Kernels {
        self.workers.kernels
    }

    /// The compute threads, for other work between passes.
    pub fn thread_pool(&self) -> ThreadPool {
        self.workers.pool.clone()
    }

    /// Ends its own compute threads, and uses as many of another model's in their place.
    pub fn share_threads(&mut self, pool: ThreadPool) {
        self.workers.pool = pool;
    }

    pub fn totals(&self) -> CpuTotals {
        CpuTotals { pool: self.workers.pool.totals(), attention_products: self.attention.products }
    }

    /// Chooses the number of threads for a pass of so many tokens.
    pub fn use_threads_for(&self, tokens: usize) {
        self.workers.pool.use_threads(if tokens > 1 { self.threads.batch_count } else { self.threads.count });
    }

    /// The matrices, which must be loaded before the first operation.
    pub fn dense(&mut self) -> &mut DenseWeights {
        &mut self.dense
    }

    /// One unit of a cache, for a layer that keeps integers on the host.
    pub fn cache_words(&mut self, cache: Cache, unit: usize) -> &mut [u32] {
        bytemuck::cast_slice_mut(&mut self.caches[cache.id].0[nth(unit, cache.unit_bytes)])
    }
}

impl Backend for Cpu {
    fn matrix(&mut self, shape: MatrixShape, extent: Extent) -> Matrix {
        Matrix { id: self.dense.add(extent), shape }
    }

    fn derived_matrix(&mut self, ledger: &mut Ledger, shape: MatrixShape, bytes: Vec<u8>) -> Matrix {
        ledger.count(Item::DenseWeights, shape.bytes());
        Matrix { id: self.dense.add_rearranged(bytes), shape }
    }

    fn vector(&mut self, ledger: &mut Ledger, length: usize, values: Vec<f32>) -> Vector {
        ledger.count(Item::DenseWeights, (length * size_of::<f32>()) as u64);
        self.vectors.push(values);
        Vector { id: self.vectors.len() - 1, length }
    }

    fn scratch(&mut self, region: Region) {
        self.buffers.scratch.declare(region);
    }

    fn cache(&mut self, ledger: &mut Ledger, unit: CacheUnit, units: usize) -> Result<Cache> {
        let unit_bytes = places::unit_bytes(unit);
        self.caches.push((ledger.allocate(unit.item(), units.saturating_mul(unit_bytes))?, unit));
        Ok(Cache { id: self.caches.len() - 1, unit_bytes })
    }

    fn reserve(&mut self, need: Need) {
        match need {
            Need::Projection { matrix, tokens } => self.matmul.reserve_input(matrix, tokens),
            Need::FeedForward { matrices, tokens } => self.matmul.reserve_network(matrices, tokens),
            Need::Attention { shape, tokens } => self.workers.reserve(self.attention.reserve(shape, tokens)),
            Need::SparseAttention { shape, tokens } => {
                self.workers.reserve(
                    self.attention.reserve(shape, tokens)
                        + preheat_cpu::sparse_attention::workspace_floats(shape.key_width),
                );
            }
            Need::ExpandedAttention { shape, matrices, tokens } => {
                self.workers.reserve(self.expander.reserve(
                    shape,
                    matrices,
                    tokens,
                    self.threads.batch_count,
                ));
            }
            Need::BidirectionalAttention { shape, .. } => {
                let floats = preheat_cpu::bidirectional::workspace_floats(shape.key_width, shape.value_width);
                self.workers.reserve(floats);
            }
            Need::DeltaNet(shape) => self.workers.reserve(delta_net::workspace_floats(shape)),
            Need::Transfer { .. } => {}
        }
    }

    fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        let nodes = &self.threads.nodes;
        let count = self.threads.count.max(self.threads.batch_count);
        self.dense.commit(ledger)?;
        self.buffers.commit(ledger)?;
        self.matmul.commit(ledger, count)?;
        self.attention.commit(ledger)?;
        self.expander.commit(ledger)?;
        self.workers.workspaces = ledger.allocate(Item::Scratch, count * self.workers.workspace_floats)?;
        ledger.count(Item::Program, count as u64 * THREAD_STACK_BYTES);
        if !ledger.is_dry() {
            let cpus = (0..count).filter_map(|worker| nodes.get(worker * nodes.len() / count).cloned());
            self.workers.pool = ThreadPool::new(count, &cpus.collect::<Vec<_>>())?;
        }
        Ok(())
    }

    fn run(&mut self, ops: &[Op], batch: &Batch) {
        let _wait = timeline::wait_for(Resource::Cpu);
        for op in ops {
            let _span = timeline::span(op.name());
            self.run_op(op, batch);
        }
    }

    fn write_region(&mut self, region: Region, fill: &mut dyn FnMut(&mut [u32]) -> Result<()>) -> Result<()> {
        fill(self.buffers.region_mut(region))
    }

    fn read_region(&mut self, region: Region) -> Result<&[u32]> {
        Ok(self.buffers.region_mut(region))
    }

    fn exchange(&mut self, cache: Cache, first: usize, bytes: Exchange) -> Result<()> {
        let units = &mut self.caches[cache.id].0[first * cache.unit_bytes..];
        match bytes {
            Exchange::Save(bytes) => bytes.copy_from_slice(&units[..bytes.len()]),
            Exchange::Restore(bytes) => units[..bytes.len()].copy_from_slice(bytes),
        }
        Ok(())
    }
}
