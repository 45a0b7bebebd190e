//! Routing, and the chosen experts, whose weights are wherever the pager has them.

use super::multiply::NetworkJob;
use super::team::nth;
use super::{Cpu, weights};
use crate::backend::{
    ExpertBatch, ExpertForm, ExpertWork, MatrixShape, Routing, RoutingRule, Rows, Site, Vector,
};

impl Cpu {
    pub fn route(&mut self, scores: Rows, rule: RoutingRule, given: Option<Rows>, routing: &mut Routing) {
        let ([values, experts], []) = self.buffers.borrow([scores, given.unwrap_or(scores)], []);
        let (rule, given) =
            (rule.map(|vector| &*self.vectors[vector.id]), given.map(|_| bytemuck::cast_slice(experts)));
        routing.choose(values, scores.width, rule, given);
    }

    /// Prepares the input, once for all the waves of a layer.
    pub fn begin_experts(&mut self, batch: &ExpertBatch) {
        let matrices = [batch.form.matrices.gate, batch.form.matrices.up];
        self.multiplier.prepare(&mut self.crew, self.buffers.get_mut(batch.input), matrices.into_iter());
    }

    /// Runs the experts that are at hand. Their order and their split into waves do not change the result.
    pub fn run_experts(
        &mut self,
        &ExpertBatch { form, routing, input, outputs }: &ExpertBatch,
        wave: &[ExpertWork],
    ) {
        let ExpertForm { matrices, activation, biases } = form;
        let ([input], [outputs]) = self.buffers.borrow([input], [Some(outputs)]);
        let job = |index: usize| {
            let group = &routing.groups()[wave[index].group];
            let own_part = |(bias, matrix): (Vector, MatrixShape)| {
                &self.vectors[bias.id][nth(group.expert as usize, matrix.rows)]
            };
            NetworkJob {
                weights: matrices.zip(wave[index].bytes).map(|(shape, bytes)| weights(shape, bytes)),
                biases: biases.map(|biases| biases.zip(matrices).map(own_part)),
                activation,
                tokens: Some(routing.tokens_of(group)),
                first_output_row: group.rows.start,
            }
        };
        self.multiplier.feed_forward(&mut self.crew, input, wave.len(), job, outputs);
    }

    /// Adds up the weighted outputs of each token's experts that ran here, in the order of its choices.
    pub fn combine_experts(&mut self, batch: &ExpertBatch, output: Rows) {
        let (kernels, Rows { count, width, .. }) = (self.crew.kernels, output);
        let ([outputs], [rows]) = self.buffers.borrow([batch.outputs], [Some(output)]);
        self.crew.each_row(rows, count, width * batch.routing.choices_of(0).len(), |token, row| {
            row.fill(0.0);
            for choice in batch
                .routing
                .choices_of(token)
                .iter()
                .filter(|choice| batch.routing.site_of(choice) == Site::Cpu)
            {
                kernels.add_scaled(row, &outputs[nth(choice.row as usize, width)], choice.weight);
            }
        });
    }
}
