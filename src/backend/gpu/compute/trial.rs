//! Tries a card out with no model: its self-test, the speed of its link, and the speed of each kernel.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attention::{AttentionPlan, PageLayout};
use super::experts::slot_layout;
use super::kernels::{
    ALIGNMENT, AttendArguments, BatchView, Choice, ExpertScaling, InputPrologue, Matrix, NO_WINDOW, Product,
    RunPlace, Slot,
};
use super::matmul::{Matmul, NetworkCall, ProjectCall, RoutedCall, Weights};
use super::queue::Queue;
use super::{RING_BYTES, SlabLayout, self_test};
use crate::backend::gpu::card::Card;
use crate::backend::gpu::driver::{Address, Slab};
use crate::backend::gpu::uploader::Uploader;
use crate::backend::{Activation, AttentionShape, Gated, MatrixShape, PAGE};
use crate::error::{Result, fail};
use crate::ledger::{Item, Ledger};
use crate::settings::CacheTypes;
use crate::size::{GIB, MIB, Size};
use preheat_quant::TensorType;

const DURATION: Duration = Duration::from_millis(100);
/// The kernels cycle through this much for each multiprocessor, which is far beyond any card's L2 cache.
const BYTES_PER_MULTIPROCESSOR: u64 = 48 * MIB;
const MAX_BYTES: u64 = 2 * GIB;
/// The width and the inner width of DeepSeek-V3's experts. They are timed if there is more than a GiB to cycle through.
const LARGE_EXPERTS: [usize; 2] = [7168, 2048];
/// The other shapes are those of Qwen3-30B-A3B.
const WIDTH: usize = 2048;
const INNER: usize = 768;
const TOP_K: usize = 8;
const HEADS: AttentionShape =
    AttentionShape { heads: 32, kv_heads: 4, key_width: 128, value_width: 128, values_in_keys: false };

/// Seconds for each call of `work`, which is given its number. The card is waited for after each doubling.
fn seconds_each<S>(
    state: &mut S,
    mut work: impl FnMut(&mut S, u64) -> Result<()>,
    wait: impl Fn(&mut S) -> Result<()>,
) -> Result<f64> {
    let start = Instant::now();
    let mut calls = 0;
    while start.elapsed() < DURATION {
        (calls..=2 * calls).try_for_each(|call| work(state, call))?;
        calls = 2 * calls + 1;
        wait(state)?;
    }
    Ok(start.elapsed().as_secs_f64() / calls as f64)
}

/// Bytes a second to `bytes` of the card's memory at `to`. Unless `page_locked`, the host's copy counts too.
pub fn link_speed(uploader: &mut Uploader, to: Address, bytes: usize, page_locked: bool) -> Result<f64> {
    let fill = |_, piece: &mut [u8]| {
        if !page_locked {
            piece.copy_within(..piece.len() / 2, piece.len() / 2);
            piece.copy_within(piece.len().div_ceil(2).., 0);
        }
        Ok(())
    };
    let seconds = seconds_each(
        uploader,
        |uploader, _| uploader.upload_with(to, bytes, fill),
        |uploader| uploader.stream.drain(),
    )?;
    Ok(bytes as f64 / seconds)
}

pub struct KernelSpeed {
    pub name: String,
    /// Of weights or cache, for a kernel that memory bounds.
    pub bytes_per_second: Option<f64>,
    pub products_per_second: Option<f64>,
}

pub struct Trial {
    queue: Queue,
    uploader: Uploader,
    bytes: u64,
}

impl Trial {
    /// Fails if the card fails its self-test.
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        let bytes =
            (card.free_bytes / 4 * 3).min(card.facts.multiprocessors as u64 * BYTES_PER_MULTIPROCESSOR);
        let bytes =
            bytes.clamp(2 * self_test::SELF_TEST_BYTES, MAX_BYTES).min(card.facts.largest_allocation_bytes);
        let slab = Slab::new(&card.context, bytes, &[])?;
        let ring = Ledger::real(false).allocate(Item::Staging, RING_BYTES as usize)?;
        let mut queue = Queue::new(card, slab)?;
        let mut uploader = Uploader::new(card, ring)?;
        self_test::self_test(&mut queue, &mut uploader)?;
        Ok(Self { queue, uploader, bytes })
    }

    pub fn uses_tensor_cores(&self) -> bool {
        self.queue.tensor_cores
    }

    pub fn link_speed(&mut self) -> Result<f64> {
        link_speed(
            &mut self.uploader,
            self.queue.slab + ALIGNMENT,
            (self.bytes - ALIGNMENT).min(4 * RING_BYTES) as usize,
            true,
        )
    }

    /// Every kernel's speed on weights of zeros, with the cost of its launch.
    pub fn kernel_speeds(&mut self) -> Result<Vec<KernelSpeed>> {
        let mut speeds = Vec::new();
        for kind in self.queue.card.types.clone() {
            speeds.extend([self.projection(kind, 1)?, self.projection(kind, self.batch())?]);
            if kind.is_quantized() {
                speeds.push(self.experts(kind, [WIDTH, INNER])?);
                if self.bytes > GIB {
                    speeds.push(self.experts(kind, LARGE_EXPERTS)?);
                }
            }
        }
        speeds.push(self.attention()?);
        Ok(speeds)
    }

    /// Bytes a second of weights of this type, for one token.
    pub fn decode_speed(&mut self, kind: TensorType) -> Result<f64> {
        Ok(self.projection(kind, 1)?.bytes_per_second.unwrap_or_default())
    }

    /// Products a second with weights of this type, for a batch.
    pub fn prefill_speed(&mut self, kind: TensorType) -> Result<f64> {
        Ok(self.projection(kind, self.batch())?.products_per_second.unwrap_or_default())
    }

    /// Enough tokens to fill the card.
    fn batch(&self) -> usize {
        (4 * self.queue.card.facts.multiprocessors).clamp(8, 512)
    }

    /// Zeroes the slab, and says how many runs of `bytes` fit after `space`.
    fn copies(&mut self, space: &SlabLayout, bytes: u64) -> Result<u64> {
        let slab = self.queue.slab;
        self.queue.stream()?.set_words(slab, 0, self.bytes as usize / 4)?;
        self.queue.stream()?.drain()?;
        match self.bytes.saturating_sub(space.end + ALIGNMENT) / bytes {
            0 => fail!(
                Gpu,
                "the kernel benchmark needs more than the {} that the card has free",
                Size(self.bytes)
            ),
            copies => Ok(copies),
        }
    }

    fn time(&mut self, mut launch: impl FnMut(&mut Queue, u64)) -> Result<f64> {
        let work = |queue: &mut Queue, call| {
            launch(queue, call);
            Ok(())
        };
        seconds_each(&mut self.queue, work, |queue| queue.stream()?.drain())
    }

    fn projection(&mut self, kind: TensorType, tokens: usize) -> Result<KernelSpeed> {
        let shape =
            MatrixShape { kind, width: WIDTH, rows: (64 * self.queue.card.facts.multiprocessors).min(5120) };
        let mut space = SlabLayout::new();
        let mut matmul = Matmul::default();
        let [input, output] = [WIDTH, shape.rows].map(|width| self.queue.slab + space.floats(tokens * width));
        matmul.reserve_input(shape, tokens);
        matmul.commit(&mut space);
        let stride = shape.bytes().next_multiple_of(ALIGNMENT);
        let copies = self.copies(&space, stride)?;
        let seconds = self.time(|queue, call| {
            let products = &[Product::new(Matrix::new(shape, space.end + call % copies * stride), output)];
            let prologue = InputPrologue::new(input, [shape]);
            matmul.project(queue, ProjectCall { prologue, tokens, heads: 1, products, ..Default::default() });
        })?;
        Ok(KernelSpeed {
            name: format!("{kind} {} x {WIDTH}, batch {tokens}", shape.rows),
            bytes_per_second: (tokens == 1).then(|| shape.bytes() as f64 / seconds),
            products_per_second: (tokens > 1).then(|| (tokens * shape.rows * WIDTH) as f64 / seconds),
        })
    }

    fn experts(&mut self, kind: TensorType, [width, inner]: [usize; 2]) -> Result<KernelSpeed> {
        let gate = MatrixShape { kind, width, rows: inner };
        let shapes = Gated { gate, up: gate, down: MatrixShape { kind, width: inner, rows: width } };
        let mut space = SlabLayout::new();
        let mut matmul = Matmul::default();
        let (offsets, slot_bytes) = slot_layout(shapes);
        let slot_floats = size_of::<Slot>() / size_of::<f32>();
        let floats = [width, width, 2 * TOP_K, (self.bytes / slot_bytes) as usize * slot_floats];
        let [input, output, choices, table] = floats.map(|floats| self.queue.slab + space.floats(floats));
        matmul.reserve_experts(shapes, 1, TOP_K, TOP_K);
        matmul.commit(&mut space);
        let copies = self.copies(&space, TOP_K as u64 * slot_bytes)?;
        let slots: Vec<_> = (0..copies * TOP_K as u64)
            .map(|slot| Slot {
                offsets: offsets.into_array().map(|offset| space.end + slot * slot_bytes + offset),
            })
            .collect();
        let chosen: Vec<_> = (0..TOP_K as u32).map(|expert| Choice { expert, weight: 1.0 }).collect();
        self.uploader.upload_copy(bytemuck::cast_slice(&slots), table)?;
        self.uploader.upload_copy(bytemuck::cast_slice(&chosen), choices)?;
        self.uploader.stream.drain()?;
        let weights = Weights { shapes, offsets: Gated::default(), activation: Activation::SILU };
        let seconds = self.time(|queue, call| {
            let slots = table + call % copies * (TOP_K * size_of::<Slot>()) as u64;
            let routed = RoutedCall {
                scaling: ExpertScaling::default(),
                weights,
                biases: Gated::default(),
                choices,
                per_token: TOP_K,
                slots,
                experts: TOP_K,
                listed: TOP_K,
            };
            matmul.network(
                queue,
                &NetworkCall { input, tokens: 1, routed: Some(routed), output, ..Default::default() },
            );
        })?;
        Ok(KernelSpeed {
            name: format!("{kind} {TOP_K} experts of {inner} x {width}, batch 1"),
            bytes_per_second: Some((TOP_K as u64 * 3 * gate.bytes()) as f64 / seconds),
            products_per_second: None,
        })
    }

    fn attention(&mut self) -> Result<KernelSpeed> {
        let depth = (256 * self.queue.card.facts.multiprocessors).min(32_768);
        let mut space = SlabLayout::new();
        let mut attention = AttentionPlan::default();
        let [queries, output, runs] =
            [(); 3].map(|()| self.queue.slab + space.floats(HEADS.heads * HEADS.key_width));
        let layout = PageLayout::new(HEADS, CacheTypes::default());
        let cache_bytes = (depth / PAGE * layout.bytes) as u64;
        attention.add_cache(depth / PAGE);
        attention.reserve(HEADS, 1);
        attention.commit(&mut space);
        let copies = self.copies(&space, cache_bytes)?;
        let run = RunPlace { position: depth as u32 - 1, tokens: 1, ..Default::default() };
        self.uploader.upload_copy(bytemuck::bytes_of(&run), runs)?;
        self.uploader.stream.drain()?;
        let seconds = self.time(|queue, call| {
            let call = AttendArguments {
                queries,
                output,
                batch: BatchView { runs, count: 1, unused: 0 },
                cache: layout.pool(queue.slab + space.end + call % copies * cache_bytes, depth / PAGE),
                window: NO_WINDOW,
                tokens: 1,
                scale: 1.0,
                ..Default::default()
            };
            attention.attend(queue, layout.for_attention(call));
        })?;
        Ok(KernelSpeed {
            name: format!("attention at a depth of {depth}, batch 1"),
            bytes_per_second: Some(cache_bytes as f64 / seconds),
            products_per_second: None,
        })
    }
}
