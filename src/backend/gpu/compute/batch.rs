//! The description of the batch in a card's memory, from which kernels learn each token's sequence and position.
//!
//! For up to [`SHORT_PASS_TOKENS`] tokens, the launches of an operation may depend only on the operation and on the
//! number of runs. All else comes from this table, so that they can be recorded once and replayed.

use super::kernels::{BatchView, RunPlace};
use super::{Gpu, SlabLayout};
use crate::backend::Batch;
use crate::ledger::Item;
use crate::settings::MAX_SEQUENCES;

/// The most tokens of a *short pass*, which the cards can record and replay.
pub const SHORT_PASS_TOKENS: usize = 64;

pub struct BatchTable {
    offset: u64,
    /// What the card has been sent.
    runs: Vec<RunPlace>,
}

impl BatchTable {
    pub fn new() -> Self {
        Self { offset: 0, runs: Vec::with_capacity(MAX_SEQUENCES) }
    }

    /// Makes the next batch be sent whatever it is.
    pub fn forget(&mut self) {
        self.runs.clear();
    }

    pub fn commit(&mut self, space: &mut SlabLayout) {
        self.offset = space.take(Item::Bookkeeping, (MAX_SEQUENCES * size_of::<RunPlace>()) as u64);
    }
}

pub fn places<'a>(batch: &Batch<'a>) -> impl Iterator<Item = RunPlace> + use<'a> {
    let may_roll_back = batch.may_roll_back;
    batch.runs_with_rows().map(move |(run, rows)| RunPlace {
        sequence: run.sequence as u32,
        position: run.position as u32,
        first_row: rows.start as u32,
        tokens: run.tokens as u32,
        may_roll_back: (run.tokens > 1 && may_roll_back.get(run.sequence) == Some(&true)).into(),
        lists_pages: (!run.pages.is_empty()).into(),
    })
}

impl Gpu {
    /// Where kernels that are launched from now on find `batch`. It is sent only if it differs from the last.
    pub(super) fn batch_view(&mut self, batch: &Batch) -> BatchView {
        let runs = self.address(self.batch.offset);
        let words = |place: RunPlace| bytemuck::cast::<_, [u32; 6]>(place);
        if !places(batch).map(words).eq(self.batch.runs.iter().copied().map(words)) {
            self.batch.runs.clear();
            self.batch.runs.extend(places(batch));
            let fill = |cells: &mut [RunPlace]| {
                cells.iter_mut().zip(places(batch)).for_each(|(cell, place)| *cell = place);
                Ok(())
            };
            let posted = self.post(runs, batch.runs.len(), fill);
            self.queue().note(posted);
        }
        BatchView { runs, count: batch.runs.len() as u32, unused: 0 }
    }
}
