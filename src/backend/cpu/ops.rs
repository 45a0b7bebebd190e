//! Runs the operations that treat every token alike.

use preheat_cpu::Weights;

use super::Cpu;
use super::matmul::{NetworkJob, ProjectionJob};
use super::pool::nth;
use crate::backend::ops::{Add, FeedForward, Project, RmsNorm};
use crate::backend::{
    Batch, Binary, Columns, Matrix, MatrixShape, Norm, Op, Rope, RopeHeads, Rows, Stage, Vector,
};

pub fn weights(shape: MatrixShape, bytes: &[u8]) -> Weights<'_> {
    Weights { kind: shape.kind, width: shape.width, bytes }
}

impl Cpu {
    pub(super) fn run_op(&mut self, op: &Op, batch: &Batch) {
        let kernels = self.workers.kernels;
        match *op {
            Op::RmsNorm(ref op) => self.run_rms_norm(op),
            Op::LayerNorm { rows, norm, bias } => self.run_layer_norm(rows, norm, bias),
            Op::Add(ref op) => self.run_add(op),
            Op::Binary { function, from, to } => self.run_binary(function, from, to),
            Op::Unary { function, rows } => {
                let output = self.buffers.borrow().write(rows);
                self.workers.each_row(output, rows.count, rows.width, |_, row| kernels.unary(function, row));
            }
            Op::MultiplyByVector { rows, weights } => {
                let output = self.buffers.borrow().write(rows);
                let weights = &self.vectors[weights.id];
                self.workers.each_row(output, rows.count, rows.width, |_, row| {
                    kernels.binary(Binary::Multiply, weights, row);
                });
            }
            Op::Project(ref op) => self.run_project(op),
            Op::ProjectHeads { input, matrix, heads, output } => {
                self.run_project_heads(input, matrix, heads, output)
            }
            Op::FeedForward(ref op) => self.run_feed_forward(op),
            Op::Rope(ref op) => self.run_rope(op),
            Op::Sinkhorn { ref parameters, rows } => self.run_sinkhorn(parameters, rows),
            Op::WeighStreams { streams, count, norm, weights } => {
                self.weigh_streams(streams, count, norm, weights)
            }
            Op::GatherStreams { streams, weights, output } => self.gather_streams(streams, weights, output),
            Op::ScatterStreams { update, weights, streams } => self.scatter_streams(update, weights, streams),
            Op::TopLogits(_) => unreachable!("the host samples from the CPU's logits in place"),
            Op::Sequence(ref op) => op.run(batch, self),
        }
    }

    fn run_rms_norm(&mut self, &RmsNorm { input, norm, output }: &RmsNorm) {
        let kernels = self.workers.kernels;
        let weights = &self.vectors[norm.weights.id];
        let scratch = self.buffers.borrow();
        let source = (input != output).then(|| scratch.read(input));
        self.workers.each_row(scratch.write(output), output.count, output.width, |index, row| {
            if let Some(source) = source {
                row.copy_from_slice(&source[nth(index, output.width)]);
            }
            kernels.rms_norm(row, weights, norm.epsilon);
        });
    }

    fn run_layer_norm(&mut self, rows: Rows, Norm { weights, epsilon }: Norm, bias: Vector) {
        let kernels = self.workers.kernels;
        let output = self.buffers.borrow().write(rows);
        self.workers.each_row(output, rows.count, rows.width, |_, row| {
            kernels.layer_norm(row, &self.vectors[weights.id], &self.vectors[bias.id], epsilon);
        });
    }

    fn run_add(&mut self, &Add { sums, values, scale }: &Add) {
        let kernels = self.workers.kernels;
        let scratch = self.buffers.borrow();
        let values = scratch.read(values);
        self.workers.each_row(scratch.write(sums), sums.count, sums.width, |index, row| {
            for part in values.chunks(sums.length()) {
                kernels.add_scaled(row, &part[nth(index, sums.width)], scale);
            }
        });
    }

    fn run_binary(&mut self, function: Binary, from: Columns, to: Columns) {
        let kernels = self.workers.kernels;
        let scratch = self.buffers.borrow();
        let source = scratch.read(from.rows);
        self.workers.each_row(scratch.write(to.rows), to.rows.count, to.width, |index, row| {
            let source = &source[index * from.rows.width + from.start..][..from.width];
            kernels.binary(function, source, &mut row[to.start..][..to.width]);
        });
    }

    fn run_project(&mut self, op: &Project) {
        let projections = op.projections();
        let scratch = self.buffers.borrow();
        let input = scratch.read(op.input);
        let outputs: [_; Project::MAX_MATRICES] = std::array::from_fn(|index| {
            projections.get(index).map(|projection| scratch.write(projection.output))
        });
        self.matmul.prepare(&mut self.workers, input, projections.iter().map(|each| each.matrix.shape));
        self.matmul.project(&mut self.workers, input, projections.len(), |index| {
            let projection = &projections[index];
            ProjectionJob {
                weights: weights(projection.matrix.shape, self.dense.bytes(projection.matrix.id)),
                scale: projection.scale,
                bias: projection.bias.map(|bias| &*self.vectors[bias.id]),
                output: outputs[index].expect("each projection has an output"),
            }
        });
    }

    fn run_project_heads(&mut self, input: Rows, matrix: Matrix, heads: usize, output: Rows) {
        let scratch = self.buffers.borrow();
        let input = scratch.read(input);
        self.matmul.prepare(&mut self.workers, input, [matrix.shape].into_iter());
        let weights = weights(matrix.shape, self.dense.bytes(matrix.id));
        self.matmul.project_heads(&mut self.workers, input, weights, heads, scratch.write(output));
    }

    fn run_feed_forward(&mut self, op: &FeedForward) {
        let FeedForward { input, matrices, biases, activation, output } = *op;
        let scratch = self.buffers.borrow();
        let input = scratch.read(input);
        self.matmul.prepare(&mut self.workers, input, [matrices.gate.shape, matrices.up.shape].into_iter());
        let weights = matrices
            .map(|Matrix { id, shape }| weights(shape, &self.dense.bytes(id)[..shape.bytes() as usize]));
        let biases = biases.map(|bias| bias.map(|bias| &*self.vectors[bias.id]));
        let job =
            NetworkJob { weights, biases, activation, gate_weights: None, tokens: None, first_output_row: 0 };
        self.matmul.feed_forward(&mut self.workers, input, 1, |_| job, Stage::Whole, scratch.write(output));
    }

    fn run_rope(&mut self, op: &Rope) {
        let kernels = self.workers.kernels;
        for RopeHeads { rows, norm, offset } in op.heads {
            let scratch = self.buffers.borrow();
            let angles = scratch.read(op.angles);
            let heads_per_token = rows.count / op.angles.count;
            self.workers.each_row(scratch.write(rows), rows.count, rows.width, |index, head| {
                if let Some(Norm { weights, epsilon }) = norm {
                    kernels.rms_norm(&mut head[..weights.length], &self.vectors[weights.id], epsilon);
                }
                let token = index / heads_per_token;
                kernels.rope(&mut head[offset..], &angles[nth(token, op.angles.width)], op.pairing);
            });
        }
    }
}
