//! What the delta nets have in common: the convolution, the state, and how drafted tokens are taken back.
//!
//! A run that is held first backs the state up, and notes its inputs. Taking tokens back restores the state, and runs
//! those that stay again.

use std::ops::Range;

use super::{Piece, Step};
use crate::backend::{Backend, DeltaNet, DeltaShape, Need, Place, Rows, Vector};
use crate::error::Result;
use crate::model::memory::{Memory, MemoryId};
use crate::model::{Caches, Loader, Run};

pub struct Recurrence {
    shape: DeltaShape,
    taps: Vector,
    pub step_weights: Option<[Vector; 2]>,
    pub epsilon: f32,
    /// For the layer to fill: queries, keys and values together; steps; strengths.
    pub inputs: [Rows; 3],
    convolved: Rows,
    pub mixed: Rows,
    state: MemoryId,
    /// The backup, and the notes of the inputs, one kind after another.
    undoing: Option<[MemoryId; 2]>,
}

impl Recurrence {
    pub fn read_taps(loader: &Loader) -> Result<usize> {
        match loader.keys.size("ssm.conv_kernel", None)? {
            taps @ ..=DeltaShape::MAX_TAPS => Ok(taps),
            _ => loader
                .keys
                .refuse("ssm.conv_kernel", format_args!("is above the limit of {}", DeltaShape::MAX_TAPS)),
        }
    }

    /// `by_channel` has each channel's taps together.
    pub fn new(
        loader: &mut Loader,
        shape: DeltaShape,
        by_channel: &[f32],
        step_width: usize,
    ) -> Result<Self> {
        let by_tap = (0..shape.taps).flat_map(|tap| by_channel.iter().skip(tap).step_by(shape.taps).copied());
        let widths = [("q", shape.channels()), ("k", step_width), ("v", shape.value_heads)];
        let note_floats = (loader.drafting.tokens + 1) * widths.iter().map(|width| width.1).sum::<usize>();
        let state = loader.remember(Memory::Recurrent(shape));
        loader.backend().reserve(Need::DeltaNet(shape));
        Ok(Self {
            shape,
            taps: loader.vector_of(shape.taps * shape.channels(), by_tap.collect()),
            step_weights: None,
            epsilon: loader.keys.required("attention.layer_norm_rms_epsilon")?,
            inputs: widths.map(|(name, width)| loader.scratch(name, width)),
            convolved: loader.scratch("convolved", shape.channels()),
            mixed: loader.scratch("mixed", shape.value_heads * shape.value_width),
            state,
            undoing: (loader.drafting.tokens > 0).then(|| {
                [Memory::Backup(state), Memory::Notes(note_floats)].map(|memory| loader.remember(memory))
            }),
        })
    }

    /// Fills `mixed` for all the step's tokens.
    pub fn forward(&self, backend: &mut dyn Backend, step: Step, runs: &[Run]) {
        let caches = step.batch.caches;
        for Piece { run, rows, .. } in step.pieces(runs, usize::MAX) {
            if caches.standings[run.sequence].is_held && run.tokens > 1 {
                self.each_copy(caches, run.sequence, rows.clone(), |live, saved, floats| {
                    backend.copy(live, saved, floats)
                });
            }
            self.advance(backend, caches, run.sequence, run.position, rows);
        }
    }

    pub fn replay(
        &self,
        backend: &mut dyn Backend,
        caches: &Caches,
        sequence: usize,
        positions: Range<usize>,
    ) {
        self.each_copy(caches, sequence, 0..positions.len(), |live, saved, floats| {
            backend.copy(saved, live, floats)
        });
        self.advance(backend, caches, sequence, positions.start, 0..positions.len());
    }

    /// Visits the state and these rows of the inputs: where each is in use, where it is saved, and its floats.
    fn each_copy(
        &self,
        caches: &Caches,
        sequence: usize,
        rows: Range<usize>,
        mut copy: impl FnMut(Place, Place, usize),
    ) {
        let [backup, notes] =
            self.undoing.expect("only drafted runs are held").map(|memory| caches.get(memory));
        copy(caches.get(self.state).place(sequence, 0), backup.place(sequence, 0), backup.floats());
        let (most_tokens, mut start) =
            (notes.floats() / self.inputs.iter().map(|rows| rows.width).sum::<usize>(), 0);
        assert!(rows.len() <= most_tokens);
        for input in self.inputs.map(|input| input.slice(rows.clone())) {
            copy(Place::Scratch(input), notes.place(sequence, start), input.count * input.width);
            start += most_tokens * input.width;
        }
    }

    fn advance(
        &self,
        backend: &mut dyn Backend,
        caches: &Caches,
        sequence: usize,
        position: usize,
        rows: Range<usize>,
    ) {
        let [inputs, steps, strengths] = self.inputs.map(|all| all.slice(rows.clone()));
        backend.delta_net(&DeltaNet {
            shape: self.shape,
            cache: caches.get(self.state).cache,
            sequence,
            is_start: position == 0,
            taps: self.taps,
            step_weights: self.step_weights,
            epsilon: self.epsilon,
            inputs,
            steps,
            strengths,
            convolved: self.convolved.slice(rows.clone()),
            output: self.mixed.slice(rows),
        });
    }
}
