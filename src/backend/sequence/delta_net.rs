//! The gated delta net and Mamba-2, and how their state is rolled back when drafted tokens are rejected.

use std::ops::Range;

use super::{Place, SequenceKernels};
use crate::backend::{Batch, Cache, DeltaShape, Rows, Run, Vector};

/// A gated delta net.
///
/// The inputs go through a causal convolution and SiLU, and the queries and keys through an L2 norm. Then, for each
/// token, a head's state decays by `exp(a * softplus(alpha + dt_bias))`, takes a step of `sigmoid(beta)` towards
/// giving the value for the key, and is read with the query over the root of its width.
///
/// Mamba-2 is a simpler rule for the same state. What it calls x, B and C are the values, keys and queries, which come
/// in that order, have biases in their convolution, and have no L2 norm. Its dt is `alpha`, and it has no `beta`. The
/// state decays in the same way, and then gains the key times the value times `softplus(alpha + dt_bias)`. The output
/// is what the query reads, plus the value times the head's *skip*, which it calls D.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNet {
    pub shape: DeltaShape,
    /// It has one unit for each sequence.
    pub state: Cache,
    /// It is present if the model speculates.
    pub checkpoint: Option<Checkpoint>,
    /// The convolution's weights: a row of channels for each tap, the oldest first.
    pub conv_weights: Vector,
    /// Each head's `a` and `dt_bias`. Without them, `alphas` are the decays themselves, with one for each value of
    /// each head's key, as in Kimi's delta attention.
    pub decay_weights: Option<[Vector; 2]>,
    /// The convolution's biases and each head's skip, which make the rule that of Mamba-2.
    pub mamba_weights: Option<[Vector; 2]>,
    /// Whether neighbouring value heads share a key head. If not, they take the key heads in turn.
    pub is_grouped: bool,
    /// The epsilon of the L2 norm.
    pub epsilon: f32,
    /// Each token's queries, keys and values together.
    pub inputs: Rows,
    pub alphas: Rows,
    pub betas: Rows,
    /// Room for as much as `inputs`.
    pub convolved: Rows,
    pub output: Rows,
}

/// What is saved before a run with drafted tokens. A state cannot be stepped backwards, so rolling back restores it
/// and runs the accepted tokens again. Each cache has one unit for each sequence.
#[derive(Clone, Copy, Debug)]
pub struct Checkpoint {
    pub state: Cache,
    /// The run's inputs, then its alphas, then its betas.
    pub inputs: Cache,
}

/// [`DeltaNet`] for consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNetCall {
    /// Its rows are those of these tokens alone.
    pub op: DeltaNet,
    pub sequence: usize,
    /// Whether these are the sequence's first tokens, so that the state starts from zero.
    pub is_start: bool,
}

impl DeltaNet {
    /// The first channel of the queries, of the keys and of the values.
    pub fn channel_starts(&self) -> [usize; 3] {
        let keys = self.shape.key_heads * self.shape.key_width;
        let values = self.shape.value_heads * self.shape.value_width;
        if self.mamba_weights.is_some() { [values + keys, values, 0] } else { [0, keys, 2 * keys] }
    }

    /// How many value heads in a row share a key head. Value head `h` has key head `h / group_size % key_heads`.
    pub fn group_size(&self) -> usize {
        if self.is_grouped { self.shape.value_heads / self.shape.key_heads } else { 1 }
    }

    pub(super) fn run(&self, batch: &Batch, device: &mut impl SequenceKernels) {
        for (run, rows) in batch.runs_with_rows() {
            if run.tokens > 1 && batch.may_roll_back.get(run.sequence) == Some(&true) {
                self.each_saved_part(run, rows.clone(), |live, saved, floats| {
                    device.copy_floats(live, saved, floats);
                });
            }
            self.advance(device, run, rows);
        }
    }

    pub(super) fn roll_back(&self, batch: &Batch, device: &mut impl SequenceKernels) {
        for (run, rows) in batch.runs_with_rows() {
            self.each_saved_part(run, rows.clone(), |live, saved, floats| {
                device.copy_floats(saved, live, floats);
            });
            self.advance(device, run, rows);
        }
    }

    /// Calls `visit` for each part of a run's checkpoint, with where it is in use, where it is saved, and its floats.
    fn each_saved_part(&self, run: &Run, rows: Range<usize>, mut visit: impl FnMut(Place, Place, usize)) {
        let checkpoint = self.checkpoint.expect("a model that speculates has checkpoints");
        let place = |cache, start| Place::in_unit(cache, run.sequence, start);
        visit(place(self.state, 0), place(checkpoint.state, 0), self.state.unit_words());

        let parts = [self.inputs, self.alphas, self.betas];
        let token_floats: usize = parts.iter().map(|part| part.width).sum();
        let max_tokens = checkpoint.inputs.unit_words() / token_floats;
        assert!(rows.len() <= max_tokens);
        let mut start = 0;
        for part in parts {
            let own = part.slice(rows.clone());
            visit(Place::Scratch(own), place(checkpoint.inputs, start), own.length());
            start += max_tokens * part.width;
        }
    }

    fn advance(&self, device: &mut impl SequenceKernels, run: &Run, rows: Range<usize>) {
        let op = Self {
            inputs: self.inputs.slice(rows.clone()),
            alphas: self.alphas.slice(rows.clone()),
            betas: self.betas.slice(rows.clone()),
            convolved: self.convolved.slice(rows.clone()),
            output: self.output.slice(rows),
            ..*self
        };
        device.delta_net(&DeltaNetCall { op, sequence: run.sequence, is_start: run.position == 0 });
    }
}
