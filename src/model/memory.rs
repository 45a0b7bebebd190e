//! What the layers remember of their sequences.
//!
//! Layers that see the whole context keep *pages* in a pool, which all sequences share: a page is the same
//! positions in each such layer. Sliding-window and recurrent layers keep a *state* of a fixed size for each
//! sequence, which cannot be wound back, only saved and restored.

use super::{Run, Stage};
use crate::backend::{
    AttentionShape, Cache, DeltaShape, Device, Devices, Exchange, Need, PAGE, Pages, Rows, Unit,
};
use crate::error::Result;
use crate::ledger::Ledger;
use crate::settings::CacheTypes;

/// What one layer needs.
#[derive(Clone, Copy)]
pub enum Memory {
    Attention { shape: AttentionShape, window: Option<usize> },
    Recurrent(DeltaShape),
}

#[derive(Clone, Copy)]
pub struct Capacity {
    /// The most tokens in one sequence.
    pub context: usize,
    pub sequences: usize,
    /// Whether runs list their pages.
    pub lists_pages: bool,
    pub types: CacheTypes,
}

impl Capacity {
    /// A whole context, and one more for each further sequence, whose last page is seldom full.
    pub fn pages(self) -> usize {
        self.context.div_ceil(PAGE) + self.sequences - 1
    }
}

/// A part of the memory that can be saved and restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Page(u32),
    /// Of this sequence.
    State(usize),
}

#[derive(Clone, Copy)]
enum Keeping {
    /// With a row of page numbers for each sequence, if runs list them.
    Pool { pages: usize, lists: Option<Rows> },
    /// So many units for each sequence.
    Own(usize),
}

#[derive(Clone, Copy)]
pub struct LayerCache {
    pub cache: Cache,
    device: Device,
    keeping: Keeping,
}

impl LayerCache {
    /// The most tokens in one call of attention. A ring has room for a page of them beside its window.
    pub fn most_tokens(self) -> usize {
        if let Keeping::Own(_) = self.keeping { PAGE } else { usize::MAX }
    }

    pub fn pages_of(self, run: &Run) -> Pages {
        match self.keeping {
            Keeping::Own(count) => Pages::Ring { first: run.sequence * count, count },
            Keeping::Pool { lists: Some(lists), .. } if !run.pages.is_empty() => {
                Pages::Listed(lists.slice(run.sequence..run.sequence + 1))
            }
            Keeping::Pool { pages, .. } => Pages::Ring { first: 0, count: pages },
        }
    }

    /// Its first unit in a part, and its bytes there.
    fn share_of(self, part: Part) -> Option<(usize, usize)> {
        match (self.keeping, part) {
            (Keeping::Pool { .. }, Part::Page(page)) => Some((page as usize, self.cache.unit_bytes)),
            (Keeping::Own(units), Part::State(sequence)) => {
                Some((sequence * units, units * self.cache.unit_bytes))
            }
            _ => None,
        }
    }
}

pub struct Caches {
    pub capacity: Capacity,
    pub(super) layers: Vec<Option<LayerCache>>,
    lists: Option<Rows>,
    /// The devices that hold a part of the pool.
    users: Vec<Device>,
}

impl Caches {
    /// `needs` has an entry for each stage but the head.
    pub(super) fn new(
        needs: &[Option<Memory>],
        stages: &mut [Stage],
        capacity: Capacity,
        devices: &mut Devices,
        ledger: &mut Ledger,
    ) -> Result<Self> {
        let (pages, context_pages) = (capacity.pages(), capacity.context.div_ceil(PAGE));
        let has_cache = |device: &Device| {
            needs.iter().zip(&*stages).any(|(need, stage)| need.is_some() && stage.device == *device)
        };
        let users: Vec<_> = devices.all().filter(has_cache).collect();
        let lists = capacity.lists_pages.then(|| {
            users.iter().for_each(|&device| {
                devices.backend(device).reserve(Need::Transfer { floats: context_pages })
            });
            devices.scratch(&users, "pages", capacity.sequences, context_pages)
        });
        let mut layers = Vec::new();
        for (need, stage) in needs.iter().zip(stages) {
            let add = |need| -> Result<_> {
                let (unit, own) = match need {
                    Memory::Recurrent(shape) => (Unit::State(shape), Some(1)),
                    Memory::Attention { shape, window } => {
                        let ring = window
                            .map(|window| window.div_ceil(PAGE) + 1)
                            .filter(|&ring| ring < context_pages);
                        (Unit::Page(shape, capacity.types), ring)
                    }
                };
                let units = own.map_or(pages, |own| own * capacity.sequences);
                let cache = devices.backend(stage.device).cache(ledger, unit, units)?;
                // Without the padding of this device, since the plan may move the stage to another.
                let unit_bytes = match unit {
                    Unit::State(_) => cache.unit_bytes,
                    Unit::Page(shape, types) => {
                        let value_bytes =
                            if shape.values_in_keys { 0 } else { types.values.bytes_for(shape.value_width) };
                        PAGE * shape.kv_heads * (types.keys.bytes_for(shape.key_width) + value_bytes)
                    }
                };
                stage.bytes = stage.bytes.saturating_add((units as u64).saturating_mul(unit_bytes as u64));
                Ok(LayerCache {
                    cache,
                    device: stage.device,
                    keeping: own.map_or(Keeping::Pool { pages, lists }, Keeping::Own),
                })
            };
            layers.push(need.map(add).transpose()?);
        }
        Ok(Self { capacity, layers, lists, users })
    }

    /// Tells the devices the runs' pages.
    pub(super) fn prepare(&self, devices: &mut Devices, runs: &[Run]) -> Result<()> {
        for run in runs.iter().filter(|run| !run.pages.is_empty()) {
            let list = self.lists.expect("the capacity has lists").slice(run.sequence..run.sequence + 1);
            for &device in &self.users {
                devices
                    .backend(device)
                    .set(list.split(1).take(run.pages.len()), bytemuck::cast_slice(run.pages))?;
            }
        }
        Ok(())
    }

    /// It is 0 for a state if the model has none.
    pub fn bytes(&self, part: Part) -> usize {
        self.layers.iter().flatten().filter_map(|layer| layer.share_of(part)).map(|share| share.1).sum()
    }

    pub fn exchange(&self, devices: &mut Devices, part: Part, mut bytes: Exchange) -> Result<()> {
        let mut start = 0;
        for layer in self.layers.iter().flatten() {
            let Some((first, length)) = layer.share_of(part) else { continue };
            let share = match &mut bytes {
                Exchange::Save(bytes) => Exchange::Save(&mut bytes[start..][..length]),
                Exchange::Restore(bytes) => Exchange::Restore(&bytes[start..][..length]),
            };
            devices.backend(layer.device).exchange(layer.cache, first, share)?;
            start += length;
        }
        Ok(())
    }
}
