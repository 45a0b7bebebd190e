//! A ring buffer of the rows of a sequence's last positions, for layers that look a few tokens back.

use super::{Place, SequenceKernels};
use crate::backend::{Batch, Cache, Rows, Run};

/// One ring for each sequence. The row of position `p` is at `p % length`.
///
/// A ring has room to spare for drafted tokens, so rolling those back takes no work.
#[derive(Clone, Copy, Debug)]
pub struct History {
    pub cache: Cache,
    /// The rows in a ring.
    pub length: usize,
}

impl History {
    /// Splits `rows`, which start at `position`, where the ring wraps, and gives each part's place in the ring.
    fn parts(self, sequence: usize, position: usize, rows: Rows) -> impl Iterator<Item = (Rows, Place)> {
        let start = position % self.length;
        let before_wrap = rows.count.min(self.length - start);
        let parts = [(rows.take(before_wrap), start), (rows.last(rows.count - before_wrap), 0)];
        parts
            .into_iter()
            .filter(|(part, _)| part.count > 0)
            .map(move |(part, start)| (part, Place::in_unit(self.cache, sequence, start * rows.width)))
    }

    /// Stores as many of the last of a run's `rows` as the ring holds.
    pub(super) fn append(self, device: &mut impl SequenceKernels, run: &Run, rows: Rows) {
        let kept = rows.last(rows.count.min(self.length));
        for (part, place) in self.parts(run.sequence, run.end() - kept.count, kept) {
            device.copy_floats(Place::Scratch(part), place, part.length());
        }
    }

    /// Fills `rows` with those of a sequence from `position` on.
    pub(super) fn read(
        self,
        device: &mut impl SequenceKernels,
        sequence: usize,
        position: usize,
        rows: Rows,
    ) {
        for (part, place) in self.parts(sequence, position, rows) {
            device.copy_floats(place, Place::Scratch(part), part.length());
        }
    }
}

/// Gives each token the row of the token `distance` positions before it, or zeros if its sequence starts later.
#[derive(Clone, Copy, Debug)]
pub struct Shift {
    pub input: Rows,
    /// It has the rows from before this batch.
    pub history: History,
    pub distance: usize,
    pub output: Rows,
}

impl Shift {
    pub(super) fn run(&self, batch: &Batch, device: &mut impl SequenceKernels) {
        for (run, rows) in batch.runs_with_rows() {
            let input = self.input.slice(rows.clone());
            let output = self.output.slice(rows);
            let before_run = self.distance.min(run.tokens);
            let before_sequence = self.distance.saturating_sub(run.position).min(run.tokens);
            if before_sequence > 0 {
                device.fill_with_zeros(output.take(before_sequence));
            }
            if before_run > before_sequence {
                let position = run.position + before_sequence - self.distance;
                self.history.read(device, run.sequence, position, output.slice(before_sequence..before_run));
            }
            let within_run = run.tokens - before_run;
            if within_run > 0 {
                device.copy(input.take(within_run).whole(), output.last(within_run).whole());
            }
        }
    }
}
