//! Routing, and the chosen experts, whose weights are wherever the pager has them.

use super::Cpu;
use super::matmul::NetworkJob;
use super::ops::weights;
use super::pool::nth;
use crate::backend::{
    ExpertBatch, ExpertShape, ExpertVectors, ExpertWork, MatrixShape, Routing, RoutingRule, Rows, Vector,
};
use crate::timeline::{self, Resource};

/// The fewest columns of one token that a task adds up.
const MIN_COMBINED_COLUMNS: usize = 32;

impl Cpu {
    /// Chooses each token's experts by the router's `scores`. With `hashed` experts, the scores only weigh those.
    pub fn route(
        &mut self,
        scores: Rows,
        rule: RoutingRule,
        hashed: Option<Rows<u32>>,
        routing: &mut Routing,
    ) {
        let scratch = self.buffers.borrow();
        let rule = rule.map(|vector| &*self.vectors[vector.id]);
        routing.choose(scratch.read(scores), scores.width, rule, hashed.map(|hashed| scratch.read(hashed)));
    }

    /// Prepares the input, once for all the waves of a layer.
    pub fn begin_experts(&mut self, batch: &ExpertBatch) {
        let matrices = [batch.shape.matrices.gate, batch.shape.matrices.up];
        self.matmul.prepare(&mut self.workers, self.buffers.get_mut(batch.input), matrices.into_iter());
    }

    /// Runs the experts that are at hand. Their order and their split into waves do not change the result.
    pub fn run_experts(
        &mut self,
        &ExpertBatch { shape, routing, input, outputs }: &ExpertBatch,
        wave: &[ExpertWork],
    ) {
        let _wait = timeline::wait_for(Resource::Cpu);
        let _span = timeline::numbered("experts", wave.len());
        let Some(&ExpertWork { stage, .. }) = wave.first() else { return };
        let ExpertShape { matrices, activation, weighs_input, vectors } = shape;
        let ExpertVectors { biases, scales } = vectors;
        let scratch = self.buffers.borrow();
        let input = scratch.read(input);
        let outputs = scratch.write(outputs);
        let job = |index: usize| {
            let group = &routing.groups()[wave[index].group];
            let own_part = |(bias, matrix): (Vector, MatrixShape)| {
                &self.vectors[bias.id][nth(group.expert as usize, matrix.rows)]
            };
            let mut activation = activation;
            if let Some(scales) = scales {
                activation.scales[..2]
                    .copy_from_slice(&self.vectors[scales.id][nth(group.expert as usize, 2)]);
            }
            NetworkJob {
                weights: matrices.zip(wave[index].bytes).map(|(shape, bytes)| weights(shape, bytes)),
                biases: biases.map(|biases| biases.zip(matrices).map(own_part).map(Some)).unwrap_or_default(),
                activation,
                gate_weights: weighs_input.then_some((routing, group.expert)),
                tokens: Some(routing.tokens_of(group)),
                first_output_row: group.rows.start,
            }
        };
        self.matmul.feed_forward(&mut self.workers, input, wave.len(), job, stage, outputs);
    }

    /// Adds up the weighted outputs of each token's experts that ran here. If it `accumulates`, they are added to
    /// what `output` has.
    ///
    /// They are added in the order of the experts, which a long batch can follow too, and so gives the same bits.
    pub fn combine_experts(&mut self, batch: &ExpertBatch, output: Rows, accumulates: bool) {
        let kernels = self.workers.kernels;
        let Rows { count, width, .. } = output;
        let scratch = self.buffers.borrow();
        let outputs = scratch.read(batch.outputs);
        let rows = scratch.write(output);
        // A few tokens are cut by columns too, since their outputs are spread over the caches of all threads.
        let threads = self.workers.pool.active_threads();
        let parts = if count < threads { threads.min(width.div_ceil(MIN_COMBINED_COLUMNS)) } else { 1 };
        self.workers.each_index(count * parts, width * batch.routing.per_token(), |task| {
            let token = task / parts;
            let columns = task % parts * width / parts..(task % parts + 1) * width / parts;
            // SAFETY: these columns of this token go to one task.
            let cells = unsafe { rows.cells(token, columns.clone()) };
            if !accumulates {
                cells.fill(0.0);
            }
            for choice in batch.routing.cpu_choices_of(token) {
                kernels.add_scaled(
                    cells,
                    &outputs[nth(choice.row as usize, width)][columns.clone()],
                    choice.weight,
                );
            }
        });
    }
}
