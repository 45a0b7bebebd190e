//! A causal convolution of each channel by itself, over a ring of each sequence's last inputs.

use super::Graph;
use crate::backend::{Buffer, Emit, Op, Rows, SequenceOp, Shift, Vector};
use crate::error::Result;
use crate::model::caches::{CacheId, CacheKind};
use crate::model::{Caches, Loader};

pub struct Convolution {
    /// A row of channels for each tap, the oldest first.
    weights: Vec<Vector>,
    /// The positions from one tap to the next.
    dilation: usize,
    history: CacheId,
    /// One tap's part of the sums.
    term: Rows,
    sums: Rows,
}

impl Convolution {
    /// The tensor `name` has each channel's taps together.
    pub fn load(loader: &mut Loader, name: &str, [taps, width]: [usize; 2], dilation: usize) -> Result<Self> {
        let by_channel = loader.floats(name, &[taps, width])?;
        let tap_weights = |tap| by_channel.iter().skip(tap).step_by(taps).copied().collect();
        let length = loader.history_length((taps - 1) * dilation);
        Ok(Self {
            weights: (0..taps).map(|tap| loader.vector_of(width, tap_weights(tap))).collect(),
            dilation,
            history: loader.request_cache(CacheKind::History { width, length }),
            term: loader.scratch(Buffer::JoinedValues, width),
            sums: loader.scratch(Buffer::Convolved, width),
        })
    }

    /// Records the convolution of `input`, which has all tokens of the batch, and returns its output.
    pub fn record(&self, graph: &mut Graph, caches: &Caches, input: Rows) -> Rows {
        let history = caches.history(self.history);
        let sums = self.sums.take(input.count);
        let term = self.term.take(input.count);
        for (age, &weights) in self.weights.iter().rev().enumerate() {
            if age == 0 {
                graph.copy(input.whole(), sums.whole());
                graph.multiply_by_vector(sums, weights);
            } else {
                let distance = age * self.dilation;
                graph.emit(Op::Sequence(SequenceOp::Shift(Shift { input, history, distance, output: term })));
                graph.multiply_by_vector(term, weights);
                graph.add_scaled(sums, term, 1.0);
            }
        }
        graph.emit(Op::Sequence(SequenceOp::AppendHistory { rows: input, history }));
        sums
    }
}
