//! A ring of one row for each of a sequence's last positions. It has room to spare for drafted tokens, so taking
//! those back is free.

use crate::backend::{Backend, Binary, Device, Place, Rows};
use crate::model::memory::{Memory, MemoryId};
use crate::model::{Caches, Loader, Run};

#[derive(Clone, Copy)]
pub struct Recent {
    memory: MemoryId,
    pub length: usize,
}

impl Recent {
    /// For `span` positions before a run.
    pub fn new(
        loader: &mut Loader,
        device: Device,
        kind: fn(usize) -> Memory,
        width: usize,
        span: usize,
    ) -> Self {
        let length = span + loader.drafting.tokens + 1;
        Self { memory: loader.remember_on(device, kind(length * width)), length }
    }

    /// The parts of `rows`, which start at `position`, with their places in the ring.
    fn parts(
        self,
        caches: &Caches,
        sequence: usize,
        position: usize,
        rows: Rows,
    ) -> impl Iterator<Item = (Rows, Place)> {
        let (cache, start) = (caches.get(self.memory), position % self.length);
        let fitting = rows.count.min(self.length - start);
        let parts =
            [(0..fitting, start), (fitting..rows.count, 0)].into_iter().filter(|part| !part.0.is_empty());
        parts.map(move |(part, start)| (rows.slice(part), cache.place(sequence, start * rows.width)))
    }

    /// Keeps as many of the last of `rows` as there is room for.
    pub fn keep(
        self,
        backend: &mut dyn Backend,
        caches: &Caches,
        sequence: usize,
        position: usize,
        rows: Rows,
    ) {
        let skipped = rows.count.saturating_sub(self.length);
        for (rows, place) in self.parts(caches, sequence, position + skipped, rows.slice(skipped..rows.count))
        {
            backend.copy(Place::Scratch(rows), place, rows.count * rows.width);
        }
    }

    pub fn recall(
        self,
        backend: &mut dyn Backend,
        caches: &Caches,
        sequence: usize,
        position: usize,
        rows: Rows,
    ) {
        for (rows, place) in self.parts(caches, sequence, position, rows) {
            backend.copy(place, Place::Scratch(rows), rows.count * rows.width);
        }
    }

    /// Fills `joined` with the rows just before a run, and then with the run's own.
    pub fn join(self, backend: &mut dyn Backend, caches: &Caches, run: &Run, own: Rows, joined: Rows) {
        let earlier = joined.count - own.count;
        self.recall(backend, caches, run.sequence, run.position - earlier, joined.take(earlier));
        backend.binary(Binary::Copy, own.whole(), joined.slice(earlier..joined.count).whole());
    }
}
