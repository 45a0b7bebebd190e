//! Measures the CPU: how fast it can read memory and multiply bytes, and how near each kernel comes to that.

use std::time::{Duration, Instant};

use rand::SeedableRng;

use super::pool::{SharedSlice, ThreadPool, nth};
use super::workers::TOKEN_BLOCK;
use super::{Cpu, Threads};
use crate::error::Result;
use crate::ledger::{Block, Item, Ledger};
use crate::size::MIB;
use preheat_cpu::inputs::{Inputs, SPAN, Span};
use preheat_cpu::{Ahead, Kernels, TILE_ROWS, Weights};
use preheat_quant::TensorType;

const WIDTH: usize = 2048;
/// Each thread reads so much, which is far beyond its share of any cache.
const STREAM_BYTES: u64 = 256 * MIB;
/// How many streams a thread reads at once. Which is faster depends on the CPU.
const READ_STREAMS: [usize; 2] = [4, 8];
/// A speed is the best of so many rounds, since whatever else the machine does can only slow one down.
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(50);

/// Units a second, where each call of `work` returns the units that it did.
fn rate(mut work: impl FnMut() -> usize) -> f64 {
    let start = Instant::now();
    let mut units = 0;
    while start.elapsed() < ROUND {
        units += work();
    }
    units as f64 / start.elapsed().as_secs_f64()
}

fn best_rate(mut work: impl FnMut() -> usize) -> f64 {
    (0..ROUNDS).map(|_| rate(&mut work)).fold(0.0, f64::max)
}

/// The CPU's limits, over all threads.
#[derive(Clone, Copy, Debug)]
pub struct Peaks {
    pub bytes_per_second: f64,
    /// Multiplications of two 8-bit integers, with no access to memory.
    pub products_per_second: f64,
    /// The same for floats.
    pub float_products_per_second: f64,
}

impl Peaks {
    /// It takes a second, and at most `most_bytes` of memory.
    pub fn measure(threads: &Threads, most_bytes: u64) -> Result<Self> {
        let kernels = super::choose_kernels(threads.instruction_set.as_deref())?;
        let pool = ThreadPool::new(threads.count, &[])?;
        let share_bytes = STREAM_BYTES.min(most_bytes / threads.count as u64).max(MIB) as usize;
        let mut memory = Ledger::real(true).allocate::<u8>(Item::Scratch, threads.count * share_bytes)?;
        let parts = SharedSlice::new(&mut memory);
        // SAFETY: each share goes to one task. Its thread touches it first, and so has it on its own node.
        let fill = |task| unsafe { parts.get_mut(nth(task, share_bytes)).fill(1) };
        pool.run(threads.count, fill);
        let read_rate = |streams| {
            best_rate(|| {
                pool.run(threads.count, |task| kernels.read_all(&memory[nth(task, share_bytes)], streams));
                memory.len()
            })
        };
        let bytes_per_second = READ_STREAMS.map(read_rate).into_iter().fold(0.0, f64::max);
        let product_rate = |multiply: &(dyn Fn() + Sync)| {
            best_rate(|| {
                pool.run(threads.count, |_| multiply());
                threads.count * preheat_cpu::REGISTER_PRODUCTS
            })
        };
        Ok(Self {
            bytes_per_second,
            products_per_second: product_rate(&|| kernels.multiply_in_registers()),
            float_products_per_second: product_rate(&|| kernels.multiply_floats_in_registers()),
        })
    }
}

/// A tile of random weights, repeated, and tokens to multiply it with.
struct Sample {
    kind: TensorType,
    bytes: Vec<u8>,
    floats: Vec<f32>,
    spans: Vec<Span>,
    row_indices: Vec<u32>,
}

impl Sample {
    fn new(kernels: &dyn Kernels, kind: TensorType, tokens: usize, least_bytes: usize) -> Self {
        let tile = kind.random_blocks(TILE_ROWS * WIDTH, &mut rand_chacha::ChaCha8Rng::seed_from_u64(0)).0;
        let floats: Vec<_> = (0..tokens * WIDTH).map(|index| (index as f32).sin()).collect();
        let mut spans = vec![bytemuck::Zeroable::zeroed(); floats.len() / SPAN];
        kernels.quantize(&floats, &mut spans);
        Self {
            kind,
            bytes: tile.repeat(least_bytes.div_ceil(tile.len())),
            floats,
            spans,
            row_indices: (0..tokens as u32).collect(),
        }
    }

    /// Multiplies a tile, and returns the products.
    fn multiply(&self, kernels: &dyn Kernels, tile: usize, out: &mut [f32]) -> usize {
        self.multiply_in(&self.bytes, kernels, tile, out)
    }

    /// The same with a tile of `bytes`, which are copies of the sample's own.
    fn multiply_in(&self, bytes: &[u8], kernels: &dyn Kernels, tile: usize, out: &mut [f32]) -> usize {
        let weights = Weights { kind: self.kind, width: WIDTH, bytes };
        let inputs =
            Inputs { floats: &self.floats, spans: &self.spans, width: WIDTH, row_indices: &self.row_indices };
        let rows = nth(tile % (weights.rows() / TILE_ROWS), TILE_ROWS);
        let out = &mut out.as_chunks_mut().0[..self.row_indices.len()];
        kernels.multiply(weights.part(&rows), inputs, out, Ahead::new(weights.bytes_from(rows.end)));
        TILE_ROWS * WIDTH * self.row_indices.len()
    }
}

/// Measures what all threads sustain on weights in memory. Unlike a peak, a speed here is the median of its rounds.
pub struct Probe {
    kernels: &'static dyn Kernels,
    pool: ThreadPool,
    /// It is not touched until something is measured. Each task has an equal part.
    memory: Block<u8>,
    tasks: usize,
    /// The type of the weights that fill it.
    kind: Option<TensorType>,
}

impl Probe {
    const ROUNDS: usize = 7;
    /// Decode gets more rounds, up to these limits. Its speed can differ by a third for tens of milliseconds.
    const MOST_DECODE_ROUNDS: usize = 127;
    const DECODE_DURATION: Duration = Duration::from_millis(400);
    /// A thread that ends early takes over the tasks of others, as it does in a pass.
    const TASKS_PER_THREAD: usize = 8;
    /// A task has room for a tile of any type.
    const LEAST_TASK_BYTES: usize = TILE_ROWS * WIDTH * size_of::<f32>();
    /// More memory than this would only take longer to fill.
    const MOST_BYTES: u64 = 4096 * MIB;

    /// It takes about `most_bytes` of memory at most, and time in proportion to that.
    pub fn new(threads: usize, instruction_set: Option<&str>, most_bytes: u64) -> Result<Self> {
        let bytes = most_bytes.min(threads as u64 * STREAM_BYTES / 2).clamp(1, Self::MOST_BYTES);
        let tasks = threads * Self::TASKS_PER_THREAD;
        let task_bytes = (1 << (bytes as usize / tasks).max(1).ilog2()).max(Self::LEAST_TASK_BYTES);
        Ok(Self {
            kernels: super::choose_kernels(instruction_set)?,
            pool: ThreadPool::new(threads, &[])?,
            memory: Ledger::real(true).allocate(Item::Scratch, tasks * task_bytes)?,
            tasks,
            kind: None,
        })
    }

    /// All that its speeds depend on, beside the machine.
    pub fn conditions(&self) -> String {
        let threads = self.pool.active_threads();
        format!("{} MiB on {threads} threads with {}", self.memory.len() as u64 / MIB, self.kernels.name())
    }

    /// Bytes a second of a bare read.
    pub fn memory_speed(&mut self) -> f64 {
        self.fill(self.kind.unwrap_or(TensorType::Q8_0));
        let speed =
            |streams| self.median_speed(Duration::ZERO, |_, bytes| self.kernels.read_all(bytes, streams));
        READ_STREAMS.map(speed).into_iter().fold(0.0, f64::max) * self.memory.len() as f64
    }

    /// Bytes a second of weights of this type, for one token.
    pub fn decode_speed(&mut self, kind: TensorType) -> f64 {
        self.product_speed(kind, 1) * kind.bytes_for(WIDTH) as f64 / WIDTH as f64
    }

    /// Products a second with weights of this type, for as many tokens as share one unpacking.
    pub fn prefill_speed(&mut self, kind: TensorType) -> f64 {
        self.product_speed(kind, TOKEN_BLOCK)
    }

    fn product_speed(&mut self, kind: TensorType, tokens: usize) -> f64 {
        self.fill(kind);
        let sample = Sample::new(self.kernels, kind, tokens, 1);
        let all_tiles = self.memory.len() / self.tasks / sample.bytes.len();
        // With more tokens, a round takes fewer of the tiles, so that it lasts about as long.
        let tiles = all_tiles.div_ceil(tokens.isqrt() * 2 - 1);
        let duration = if tokens == 1 { Self::DECODE_DURATION } else { Duration::ZERO };
        let rounds_per_second = self.median_speed(duration, |round, bytes| {
            let mut out = [0.0; TOKEN_BLOCK * TILE_ROWS];
            for tile in nth(round, tiles) {
                sample.multiply_in(&bytes[..all_tiles * sample.bytes.len()], self.kernels, tile, &mut out);
            }
        });
        rounds_per_second * (self.tasks * tiles * TILE_ROWS * WIDTH * tokens) as f64
    }

    fn fill(&mut self, kind: TensorType) {
        if self.kind.replace(kind) == Some(kind) {
            return;
        }
        let tile = Sample::new(self.kernels, kind, 1, 1).bytes;
        let task_bytes = self.memory.len() / self.tasks;
        let parts = SharedSlice::new(&mut self.memory);
        self.pool.run(self.tasks, |task| {
            // SAFETY: each part goes to one task.
            for place in unsafe { parts.get_mut(nth(task, task_bytes)) }.chunks_mut(tile.len()) {
                place.copy_from_slice(&tile[..place.len()]);
            }
        });
    }

    /// Rounds a second, where in each round `work` gets its number and each task's part of the memory.
    fn median_speed(&self, duration: Duration, work: impl Fn(usize, &[u8]) + Sync) -> f64 {
        let memory = &*self.memory;
        let mut times = Vec::new();
        let end = Instant::now() + duration;
        while times.len() < Self::ROUNDS || (times.len() < Self::MOST_DECODE_ROUNDS && Instant::now() < end) {
            let round = times.len();
            let start = Instant::now();
            self.pool.run(self.tasks, |task| work(round, &memory[nth(task, memory.len() / self.tasks)]));
            times.push(start.elapsed());
        }
        times.sort();
        times[times.len() / 2].as_secs_f64().recip()
    }
}

/// Products a second of one thread that multiplies `tokens` with weights from memory.
pub fn kernel_speed(instruction_set: &str, kind: TensorType, tokens: usize) -> Result<f64> {
    let kernels = super::choose_kernels(Some(instruction_set))?;
    let sample = Sample::new(kernels, kind, tokens, STREAM_BYTES as usize / 2);
    let mut out = vec![0.0; tokens * TILE_ROWS];
    let mut tiles = 0..;
    Ok(best_rate(|| sample.multiply(kernels, tiles.next().unwrap_or(0), &mut out)))
}

/// The least time that one thread takes for a tile of prefill. Measuring it takes about a millisecond.
pub(super) fn prefill_time(kernels: &dyn Kernels) -> Duration {
    const TOKENS: usize = 64;
    const TRIALS: usize = 20;
    let sample = Sample::new(kernels, TensorType::Q4_K, TOKENS, 1);
    let mut out = vec![0.0; TOKENS * TILE_ROWS];
    let time = |_| {
        let start = Instant::now();
        sample.multiply(kernels, 0, &mut out);
        start.elapsed()
    };
    (0..TRIALS).map(time).min().unwrap_or_default()
}

impl Cpu {
    /// Products a second in prefill, over all threads, at about the batch from which an upload pays.
    pub fn measure_speed(&mut self) -> f64 {
        const TOKENS: usize = 32;
        let kernels = self.workers.kernels;
        self.use_threads_for(TOKENS);
        let tiles = 16 * self.threads.batch_count;
        let sample = Sample::new(kernels, TensorType::Q4_K, TOKENS, 1);
        rate(|| {
            self.workers.each_task(tiles, |tile, workspace| _ = sample.multiply(kernels, tile, workspace));
            tiles * TILE_ROWS * WIDTH * TOKENS
        })
    }
}
