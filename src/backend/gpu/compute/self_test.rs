//! The self-test that a card passes before it is given work. It multiplies random blocks of each of the model's
//! types on every path and compares with the scalar decoders, and it runs every other kernel on a known case.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::attention::{AttentionPlan, PageLayout};
use super::kernels::*;
use super::matmul::{Fusions, Input, Matmul, Network};
use super::queue::Queue;
use super::{SlabLayout, delta_net};
use crate::backend::gpu::driver::Address;
use crate::backend::gpu::uploader::Uploader;
use crate::backend::{
    self, AttentionShape, Binary, DeltaShape, EntryShape, Gated, MatrixShape, PAGE, RoutingRule,
};
use crate::error::{GpuCause, Result};
use crate::ledger::Item;
use crate::settings::{CacheType, CacheTypes};
use preheat_quant::TensorType;

/// The start of the slab that the test uses.
pub const SELF_TEST_BYTES: u64 = 48 * 1024;
/// The test's matrix is more than one tensor-core fragment each way, and has whole blocks of any type.
const ROWS: usize = 21;
const TOKENS: usize = 11;
const WIDTH: usize = 256;
/// The error allowed, as a share of a row's norm, for inputs below 1.
/// Rounding them to 8 bits costs a tenth of this.
const TOLERANCE: f32 = 0.03;

/// Fails if the card computes wrongly. If only its tensor cores do, it turns them off with a warning.
pub fn self_test(queue: &mut Queue, uploader: &mut Uploader) -> Result<()> {
    test_multiplications(queue, uploader)?;
    test_the_rest(queue, uploader)
}

fn failure<T>(queue: &Queue, subject: impl std::fmt::Display) -> Result<T> {
    Err(GpuCause::SelfTest { device: queue.card.name().into(), subject: subject.to_string() }.into())
}

fn download(queue: &mut Queue, uploader: &mut Uploader, from: Address, count: usize) -> Result<Vec<f32>> {
    let mut values = vec![0.0; count];
    queue.stream()?.drain()?;
    uploader.download(from, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
}

fn test_multiplications(queue: &mut Queue, uploader: &mut Uploader) -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let name = queue.card.name().to_owned();
    let inputs: Vec<f32> = (0..TOKENS * WIDTH).map(|_| random.random_range(-1.0..1.0)).collect();
    for kind in queue.card.types.clone() {
        let shape = MatrixShape { kind, width: WIDTH, rows: ROWS };
        let (bytes, weights) = kind.random_blocks(ROWS * WIDTH, &mut random);
        let mut space = SlabLayout::new();
        let mut matmul = Matmul::default();
        let matrix = Matrix::new(shape, space.take(Item::Scratch, shape.bytes()));
        let [input, output] = [TOKENS * WIDTH, TOKENS * ROWS].map(|floats| queue.slab + space.floats(floats));
        matmul.reserve_input(shape, TOKENS);
        matmul.commit(&mut space);
        assert!(space.end <= SELF_TEST_BYTES);
        uploader.upload_copy(&bytes, queue.slab + matrix.offset)?;
        uploader.upload_copy(bytemuck::cast_slice(&inputs), input)?;
        uploader.stream.drain()?;

        let mut is_right = |queue: &mut Queue, tokens: usize| -> Result<bool> {
            queue.stream()?.set_words(output, f32::NAN.to_bits(), tokens * ROWS)?;
            matmul.project(
                queue,
                Input::new(input, tokens, [shape].into_iter()),
                &[Product::new(matrix, output)],
                1,
                &Fusions::default(),
            );
            let results = download(queue, uploader, output, tokens * ROWS)?;
            let pairs =
                inputs.chunks(WIDTH).flat_map(|input| weights.chunks(WIDTH).map(move |row| (input, row)));
            let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
            Ok(pairs.zip(results).all(|((input, row), result)| {
                (result - dot(input, row)).abs() <= TOLERANCE * dot(row, row).sqrt()
            }))
        };
        let tensor_cores = std::mem::take(&mut queue.tensor_cores);
        if !(is_right(queue, 1)? && is_right(queue, TOKENS)?) {
            return failure(queue, kind);
        }
        queue.tensor_cores = tensor_cores;
        if tensor_cores && !is_right(queue, TOKENS)? {
            tracing::warn!(
                "the tensor cores of {name} fail the self-test for {kind}; prefill takes the slower plain path"
            );
            queue.tensor_cores = false;
        }
    }
    Ok(())
}

/// Every input is all ones, and each kernel's output is the next one's input where it can be.
fn test_the_rest(queue: &mut Queue, uploader: &mut Uploader) -> Result<()> {
    /// A further token is then cut into segments.
    const DEPTH: usize = PAGE + 1;
    const DELTA: DeltaShape =
        DeltaShape { key_heads: 1, value_heads: 1, key_width: 4, value_width: 2, taps: 2 };
    const HEAD: AttentionShape =
        AttentionShape { heads: 1, kv_heads: 1, key_width: 8, value_width: 8, values_in_keys: false };
    const FLOATS: usize = DEPTH * HEAD.key_width;
    let square = MatrixShape { kind: TensorType::F32, width: GROUP, rows: GROUP };
    let shapes = Gated::from_array([square; 3]);
    let mut space = SlabLayout::new();
    let mut matmul = Matmul::default();
    let mut attention = AttentionPlan::default();
    let [ones, output, choices] = [(); 3].map(|()| queue.slab + space.floats(FLOATS));
    let layout = PageLayout::new(HEAD, CacheTypes { keys: CacheType::F16, values: CacheType::Q8_0 });
    let cache = queue.slab + space.take(Item::KvCache, 2 * layout.bytes as u64);
    attention.add_cache(2);
    attention.reserve(HEAD, DEPTH);
    attention.commit(&mut space);
    matmul.reserve_network(shapes, 1, 1);
    matmul.commit(&mut space);
    assert!(space.end <= SELF_TEST_BYTES);
    queue.stream()?.set_words(ones, 1f32.to_bits(), FLOATS)?;
    let mut expect = |queue: &mut Queue, subject: &str, expected: &[f32]| {
        let found = download(queue, uploader, output, expected.len())?;
        let is_close = |(found, expected): (&f32, &f32)| (found - expected).abs() <= 1e-3 * expected.max(1.0);
        if found.iter().zip(expected).all(is_close) { Ok(()) } else { failure(queue, subject) }
    };

    queue.rms_norm(
        NormArguments { input: ones, output, norm: Norm { weights: ones, epsilon: 3.0, length: 300 } },
        1,
    );
    queue.add(AddArguments {
        sums: output,
        values: ones,
        length: 2,
        scale: 2.0,
        parts: 1,
        ..Default::default()
    });
    let heads =
        [RopeHeads { values: output, count: 1, width: 2, ..Default::default() }, RopeHeads::default()];
    queue.launch(ROPE, [1; 3], 0, &RopeArguments { heads, angles: ones, pairs: 1, adjacent: 0 });
    expect(queue, "norms and rotation", &[0.0, 5.0])?;

    let function = Binary::Sigmoid as u32;
    queue.binary(&ElementwiseArguments {
        from: ones,
        to: output,
        rows: 1,
        width: 2,
        function,
        ..Default::default()
    });
    let sigmoid = 1.0 / (1.0 + (-1f32).exp());
    expect(queue, "gates", &[0.0, 5.0 * sigmoid])?;

    let call = DeltaArguments {
        inputs: ones,
        alphas: ones,
        betas: ones,
        weights: ones,
        rates: ones,
        dt_biases: ones,
        convolved: choices,
        output,
        tokens: 1,
        is_start: 1,
        ..Default::default()
    };
    delta_net::launch(queue, DELTA, cache, call);
    expect(queue, "delta nets", &[sigmoid * sigmoid / 2.0; 2])?;

    queue.route(
        RouteArguments::new(ones, 40, RoutingRule { scale: 3.0, ..RoutingRule::plain(4) }, choices),
        1,
    );
    queue.launch(
        COMBINE,
        [1; 3],
        0,
        &CombineArguments { choices, rows: ones, output, width: 2, per_token: 4 },
    );
    expect(queue, "routing", &[3.0; 2])?;

    let network = Network::new(shapes, Gated::from_array([ones - queue.slab; 3]), ones, 1);
    matmul.feed_forward(queue, &network, output, FusedAdd::default());
    expect(queue, "gated networks", &[GROUP.pow(3) as f32; GROUP])?;

    for (position, tokens) in [(0, DEPTH), (DEPTH, 1)] {
        let call = AttendArguments {
            queries: ones,
            keys: ones,
            values: ones,
            output,
            pages: layout.ring(cache, 2),
            length: (position + tokens) as u32,
            window: NO_WINDOW,
            new_tokens: tokens as u32,
            tokens: tokens as u32,
            scale: 1.0,
            ..Default::default()
        };
        queue.stream()?.set_words(output, 0, FLOATS)?;
        attention.attend(queue, &layout, call);
        expect(queue, "attention", &[1.0; FLOATS][..tokens * HEAD.value_width])?;
    }

    let layout =
        PageLayout::of_entries(EntryShape { shape: HEAD, types: CacheTypes::default(), per_page: PAGE });
    let entries = layout.entries(layout.ring(cache, 1));
    let pattern = backend::SparsePattern { window: None, block_size: 1, top_k: 2, block_entries: 1 };
    let call = AttendArguments {
        keys: ones,
        values: ones,
        local: entries,
        length: 3,
        new_tokens: 3,
        ..Default::default()
    };
    layout.append_entries(queue, call);
    let top_k = TopKArguments {
        keys: entries,
        key_cache: layout.keys,
        pattern: pattern.into(),
        queries: ones,
        scores: output,
        selected: choices,
        heads: 2,
        position: 2,
        ..Default::default()
    };
    [SCORE_BLOCKS, TOP_K_BLOCKS].into_iter().for_each(|kernel| queue.launch(kernel, [1; 3], 0, &top_k));
    expect(queue, "indexers", &[16.0; 2])?;
    let call = AttendArguments {
        queries: ones,
        sinks: ones,
        output,
        blocks: entries,
        selected: choices,
        tokens: 1,
        scale: 0.125,
        ..call
    };
    attention.attend_sparse(queue, &layout, pattern, call);
    expect(queue, "sparse attention", &[2.0 / 3.0; HEAD.value_width])?;

    let pool = PoolArguments {
        values: ones,
        gates: ones,
        biases: ones,
        output,
        stride: 8,
        width: 8,
        block_size: 2,
        lead: 0,
    };
    queue.launch(POOL, [1; 3], 0, &pool);
    let norm = Norm { weights: ones, epsilon: 1.0, length: 8 };
    queue.launch(LAYER_NORM, [1; 3], 0, &LayerNormArguments { values: output, norm, biases: ones });
    let sinkhorn = SinkhornArguments {
        rows: output,
        biases: ones,
        streams: 2,
        width: 8,
        iterations: 2,
        ..Default::default()
    };
    queue.launch(SINKHORN, [1; 3], 0, &sinkhorn);
    let streams = StreamArguments {
        streams: ones,
        single: choices,
        weights: output,
        count: 2,
        width: 1,
        ..Default::default()
    };
    queue.launch(GATHER_STREAMS, [1; 3], 0, &streams);
    let weights = output + 2 * size_of::<f32>() as u64;
    queue.launch(
        SCATTER_STREAMS,
        [1; 3],
        0,
        &StreamArguments { streams: output, weights, has_matrix: 1, ..streams },
    );
    expect(queue, "hyper-connections", &[sigmoid + 4.0 * sigmoid * sigmoid; 2])
}
