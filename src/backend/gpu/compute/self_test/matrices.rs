//! The cases of matrices, routing and experts.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Rig, SELF_TEST_BYTES, download, failure};
use crate::backend::gpu::compute::SlabLayout;
use crate::backend::gpu::compute::kernels::*;
use crate::backend::gpu::compute::matmul::{Fusions, Input, Matmul, Network};
use crate::backend::gpu::compute::queue::Queue;
use crate::backend::gpu::uploader::Uploader;
use crate::backend::{Gated, MatrixShape, RoutingRule};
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

pub fn test_experts(rig: &mut Rig) -> Result<()> {
    let Rig { ones, output, spare: choices, .. } = *rig;
    let square = MatrixShape { kind: TensorType::F32, width: GROUP, rows: GROUP };
    let shapes = Gated::from_array([square; 3]);
    let mut matmul = Matmul::default();
    matmul.reserve_network(shapes, 1, 1);
    matmul.commit(&mut rig.space);

    rig.queue.route(
        RouteArguments::new(ones, 40, RoutingRule { scale: 3.0, ..RoutingRule::plain(4) }, choices),
        1,
    );
    rig.queue.launch(
        COMBINE,
        [1; 3],
        0,
        &CombineArguments { choices, rows: ones, output, width: 2, per_token: 4 },
    );
    rig.expect("routing", &[3.0; 2])?;

    let network = Network::new(shapes, Gated::from_array([ones - rig.queue.slab; 3]), ones, 1);
    matmul.feed_forward(rig.queue, &network, output, FusedAdd::default());
    rig.expect("gated networks", &[GROUP.pow(3) as f32; GROUP])
}
