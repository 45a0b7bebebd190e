//! What a stage shares with later ones beside the residual streams: rows that it computes for each token, and caches.

use std::ops::Range;

use super::Loader;
use crate::backend::{Buffer, Device, Need, Rows};
use crate::error::Result;
use crate::model::caches::{CacheId, SharedCache};
use crate::model::graph::Graph;

/// Scratch with a row for each token, on its way from one stage to a later one.
#[derive(Clone)]
pub struct Carried {
    pub rows: Rows,
    /// The device that has the rows when any of `stages` starts. The last of those stages reads them.
    pub holder: Device,
    pub stages: Range<usize>,
}

impl Carried {
    /// Brings the rows of so many tokens to the graph's present device, and returns them.
    pub fn fetch(&self, graph: &mut Graph, tokens: usize) -> Rows {
        let rows = self.rows.take(tokens);
        // In a short pass, a device has room for only two messages under way, and the holder would send these rows
        // right after its last ones. So it waits until it is asked, by an empty message.
        let reader = graph.device();
        graph.move_to(self.holder, rows.take(0));
        graph.move_to(reader, rows);
        rows
    }
}

impl Loader<'_> {
    /// Notes that the present stage fills `rows` for later ones.
    pub fn leave<T: Copy>(&mut self, rows: Rows<T>) {
        let rows = rows.as_floats();
        let next = self.stages.len();
        self.left.retain(|left| left.rows != rows);
        self.left.push(Carried { rows, holder: self.device(), stages: next..next });
    }

    /// Arranges for the present stage to read `rows`. It is `None` if no earlier stage has left them.
    pub fn pick_up<T: Copy>(&mut self, rows: Rows<T>) -> Option<Carried> {
        let mut carried = self.left.iter().find(|left| left.rows == rows.as_floats())?.clone();
        carried.stages.end = self.stages.len();
        if carried.holder != self.device() {
            for device in [carried.holder, self.device()] {
                self.devices.backend(device).reserve(Need::Transfer { words: rows.region().words() });
            }
        }
        self.leave(rows);
        self.picked_up.push(carried.clone());
        Some(carried)
    }

    /// Scratch on the present device for what the block `source` leaves. No other block's rows overlap it.
    pub fn shared_rows(&mut self, source: usize, width: usize) -> Rows {
        let rows = self.source_rows.get(&source).copied().unwrap_or_else(|| {
            // Each block's rows may start up to one row later than the last ones end.
            let taken = self.source_rows.values().map(|rows| rows.length() + rows.width).sum::<usize>();
            Rows::new(Buffer::SharedKeys, taken.div_ceil(width) + self.batch, width).last(self.batch)
        });
        self.source_rows.insert(source, rows);
        self.backend().scratch(rows.region());
        rows
    }

    /// Runs `load`, whose caches are to hold what the block `source` computes, so that later blocks can share them.
    ///
    /// A block reads caches only on its own device. So the first block on each other device loads a *mirror* of them
    /// in the same way, and fills that.
    pub fn load_shared<T>(&mut self, source: usize, load: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let first = self.cache_requests.len();
        let loaded = load(self)?;
        for (index, request) in self.cache_requests[first..].iter_mut().enumerate() {
            request.shared = Some(SharedCache { source, index });
        }
        Ok(loaded)
    }

    /// Lets the present stage read the caches of the block `source`, and returns them in the order of their requests.
    /// There are none if its device has neither those caches nor a mirror.
    pub fn shared_caches(&mut self, source: usize) -> Vec<CacheId> {
        let device = self.device();
        let mut found = Vec::new();
        for (index, request) in self.cache_requests.iter_mut().enumerate() {
            if request.device == device && request.shared.is_some_and(|shared| shared.source == source) {
                request.last_reader = self.stages.len() - 1;
                found.push(CacheId(index));
            }
        }
        found
    }
}
