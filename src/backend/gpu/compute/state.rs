//! Turns the operations on recurrent states, histories, indexers and residual streams into launches.

use super::Gpu;
use super::kernels::{GATHER_STREAMS, Kernel, SCATTER_STREAMS, SINKHORN, SinkhornArguments, StreamArguments};
use crate::backend::{Batch, Columns, Op, Rows, Sinkhorn};

impl Gpu {
    /// If `ops` start with such an operation, launches that with whatever it can take over from the operations that
    /// follow. Returns how many operations it has dealt with.
    pub(super) fn launch_state(&mut self, ops: &[Op], batch: &Batch) -> Option<usize> {
        match ops[0] {
            Op::Sequence(ref op) => op.run(batch, self),
            Op::Sinkhorn { parameters, rows } => self.launch_sinkhorn(&parameters, rows),
            Op::GatherStreams { streams, weights, output } => {
                self.launch_on_streams(GATHER_STREAMS, streams, weights, output);
            }
            Op::ScatterStreams { update, weights, streams } => {
                self.launch_on_streams(SCATTER_STREAMS, streams, Some(weights), update);
            }
            _ => return None,
        }
        Some(1)
    }

    fn launch_sinkhorn(&mut self, parameters: &Sinkhorn, rows: Rows) {
        let arguments = SinkhornArguments {
            rows: self.rows(rows),
            biases: self.vector_address(parameters.biases),
            scales: parameters.scales,
            epsilon: parameters.epsilon,
            streams: parameters.streams as u32,
            width: rows.width as u32,
            iterations: parameters.iterations as u32,
            unused: 0,
        };
        self.queue().launch(SINKHORN, [rows.count, 1, 1], 0, &arguments);
    }

    /// Gathers the streams into `single`, or scatters `single` to them.
    fn launch_on_streams(
        &mut self,
        kernel: Kernel<StreamArguments>,
        streams: Rows,
        weights: Option<Columns>,
        single: Rows,
    ) {
        let count = streams.width / single.width;
        let arguments = StreamArguments {
            streams: self.rows(streams),
            single: self.rows(single),
            weights: weights.map_or(0, |weights| self.columns(weights)),
            count: count as u32,
            width: single.width as u32,
            weight_stride: weights.map_or(0, |weights| weights.rows.width as u32),
            has_matrix: weights.is_some_and(|weights| weights.width > count).into(),
        };
        let grid = [single.count, single.width.div_ceil(kernel.threads), 1];
        self.queue().launch(kernel, grid, 0, &arguments);
    }
}
