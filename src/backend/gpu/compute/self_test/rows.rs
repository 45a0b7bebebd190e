//! The cases of norms, sums, gates and hyper-connections.

use super::{Rig, sigmoid_of_one};
use crate::backend::Binary;
use crate::backend::gpu::compute::kernels::*;
use crate::error::Result;

pub fn test(rig: &mut Rig) -> Result<()> {
    let Rig { ones, output, spare: choices, .. } = *rig;
    let norm = Norm { weights: ones, epsilon: 3.0, length: 300 };
    rig.queue.rms_norm(NormArguments { input: ones, output, norm }, 1);
    rig.queue.add(AddArguments {
        sums: output,
        values: ones,
        length: 2,
        scale: 2.0,
        parts: 1,
        ..Default::default()
    });
    rig.expect("norms", &[2.5; 2])?;

    let function = Binary::Sigmoid as u32;
    rig.queue.binary(&ElementwiseArguments {
        from: ones,
        to: output,
        rows: 1,
        width: 2,
        function,
        ..Default::default()
    });
    let sigmoid = sigmoid_of_one();
    rig.expect("gates", &[2.5 * sigmoid; 2])?;

    rig.fill(output, 0.0, 8)?;
    let norm = Norm { weights: ones, epsilon: 1.0, length: 8 };
    rig.queue.launch(LAYER_NORM, [1; 3], 0, &LayerNormArguments { values: output, norm, biases: ones });
    let sinkhorn = SinkhornArguments {
        rows: output,
        biases: ones,
        streams: 2,
        width: 8,
        iterations: 2,
        ..Default::default()
    };
    rig.queue.launch(SINKHORN, [1; 3], 0, &sinkhorn);
    let streams = StreamArguments {
        streams: ones,
        single: choices,
        weights: output,
        count: 2,
        width: 1,
        ..Default::default()
    };
    rig.queue.launch(GATHER_STREAMS, [1; 3], 0, &streams);
    let weights = output + 2 * size_of::<f32>() as u64;
    rig.queue.launch(
        SCATTER_STREAMS,
        [1; 3],
        0,
        &StreamArguments { streams: output, weights, has_matrix: 1, ..streams },
    );
    rig.expect("hyper-connections", &[sigmoid + 4.0 * sigmoid * sigmoid; 2])?;

    let weighing = WeighArguments { streams: ones, weights: output, norm, count: 2, all_streams: 3 };
    rig.queue.launch(WEIGH_STREAMS, [1; 3], 0, &weighing);
    rig.expect("attention residuals", &[0.5, 0.5, 0.0])
}
