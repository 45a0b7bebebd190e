//! The cases of matrices, routing and experts.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Rig, SELF_TEST_BYTES, dot, download, test_both_paths};
use crate::backend::gpu::compute::SlabLayout;
use crate::backend::gpu::compute::kernels::*;
use crate::backend::gpu::compute::matmul::{Matmul, NetworkCall, ProjectCall, RoutedCall, Weights};
use crate::backend::gpu::compute::queue::Queue;
use crate::backend::gpu::uploader::Uploader;
use crate::backend::{self, Gated, MatrixShape, RoutingRule};
use crate::error::Result;
use crate::ledger::Item;
use preheat_quant::TensorType;

/// The test's matrix is more than one tensor-core fragment each way, and has whole blocks of any type.
const ROWS: usize = 21;
const TOKENS: usize = 11;
const WIDTH: usize = 256;
/// The error allowed, as a share of a row's norm, for inputs below 1.
/// Rounding them to 8 bits costs a tenth of this.
const TOLERANCE: f32 = 0.03;

pub fn test_each_type(queue: &mut Queue, uploader: &mut Uploader) -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let inputs: Vec<f32> = (0..TOKENS * WIDTH).map(|_| random.random_range(-1.0..1.0)).collect();
    for kind in queue.card.types.clone() {
        let shape = MatrixShape { kind, width: WIDTH, rows: ROWS };
        let (bytes, weights) = kind.random_blocks(ROWS * WIDTH, &mut random);
        let mut space = SlabLayout::new();
        let mut matmul = Matmul::default();
        let matrix = Matrix::new(shape, space.take(Item::Scratch, shape.bytes()));
        let [input, output] = [TOKENS * WIDTH, TOKENS * ROWS].map(|floats| queue.slab + space.floats(floats));
        matmul.reserve_input(shape, TOKENS);
        matmul.forgo_splits();
        matmul.commit(&mut space);
        assert!(space.end <= SELF_TEST_BYTES);
        uploader.upload_copy(&bytes, queue.slab + matrix.offset)?;
        uploader.upload_copy(bytemuck::cast_slice(&inputs), input)?;
        uploader.stream.drain()?;

        let mut is_right = |queue: &mut Queue, tokens: usize| -> Result<bool> {
            queue.stream()?.set_words(output, f32::NAN.to_bits(), tokens * ROWS)?;
            let prologue = InputPrologue::new(input, [shape]);
            let products = &[Product::new(matrix, output)];
            matmul.project(queue, ProjectCall { prologue, tokens, heads: 1, products, ..Default::default() });
            let results = download(queue, uploader, output, tokens * ROWS)?;
            let pairs =
                inputs.chunks(WIDTH).flat_map(|input| weights.chunks(WIDTH).map(move |row| (input, row)));
            Ok(pairs.zip(results).all(|((input, row), result)| {
                (result - dot(input, row)).abs() <= TOLERANCE * dot(row, row).sqrt()
            }))
        };
        if !(is_right(queue, 1)? && is_right(queue, 3)?) {
            return super::failure(queue, kind);
        }
        test_both_paths(queue, kind, |queue| is_right(queue, TOKENS))?;
    }
    Ok(())
}

/// Routes tokens, and runs their experts beside a dense network, with the kernels of one, a few and many tokens.
pub fn test_experts(rig: &mut Rig) -> Result<()> {
    const EXPERTS: usize = 3;
    const TOP_K: usize = 2;
    const SCALE: f32 = 3.0;
    let Rig { ones, output, spare: choices, .. } = *rig;
    let shapes = Gated::from_array([MatrixShape { kind: TensorType::F32, width: GROUP, rows: GROUP }; 3]);
    let mut matmul = Matmul::default();
    matmul.reserve_network(shapes, TOKENS);
    matmul.reserve_experts(shapes, TOKENS, EXPERTS, TOP_K);
    matmul.commit(&mut rig.space);

    let rule = RoutingRule { scale: SCALE, ..RoutingRule::plain(TOP_K) };
    rig.queue.launch(ROUTE, [TOKENS, 1, 1], 0, &RouteArguments::new(ones, EXPERTS, rule, choices));
    let offset = ones - rig.queue.slab;
    let weights = Weights { shapes, offsets: Gated::default(), activation: backend::Activation::SILU };
    let routed = RoutedCall {
        scaling: ExpertScaling::default(),
        weights,
        biases: Gated::default(),
        choices,
        per_token: TOP_K,
        slots: rig.upload(&[Slot { offsets: [offset; 3] }; EXPERTS])?,
        experts: EXPERTS,
        listed: EXPERTS,
    };
    let dense = Weights { offsets: Gated::from_array([offset; 3]), ..weights };
    for tokens in [1, 2, TOKENS] {
        rig.fill(output, f32::NAN, tokens * GROUP)?;
        let call = NetworkCall {
            input: ones,
            tokens,
            routed: Some(routed),
            dense: Some(dense),
            output,
            ..Default::default()
        };
        matmul.network(rig.queue, &call);
        rig.expect("experts", &vec![(SCALE + 1.0) * GROUP.pow(3) as f32; tokens * GROUP])?;
    }

    // Each hidden value is the sum of a row of ones and a bias of 1, which is too large for SiLU to change.
    let ungated = Weights {
        shapes: Gated { up: MatrixShape { rows: 0, ..shapes.up }, ..shapes },
        activation: dense.activation.ungated(),
        ..dense
    };
    let dense_biases = Gated::from_array([ones; 3]);
    let call = NetworkCall {
        input: ones,
        tokens: 1,
        dense: Some(ungated),
        dense_biases,
        output,
        ..Default::default()
    };
    matmul.network(rig.queue, &call);
    rig.expect("ungated networks", &[((GROUP + 1) * GROUP + 1) as f32; GROUP])
}
