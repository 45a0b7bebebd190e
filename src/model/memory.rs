//! What the layers remember of their sequences.
//!
//! Layers that see the whole context keep *pages* in a pool, which all sequences share: a page is the same
//! positions in each such layer. Sliding-window and recurrent layers keep a *state* of a fixed size for each
//! sequence. It can be saved and restored, and wound back only by the tokens of one run that was [held](Caches::hold).

use std::cell::Cell;
use std::ops::Range;

use super::{Drafting, Run, Stage};
use crate::backend::{
    AttentionShape, Cache, DeltaShape, Device, Devices, Exchange, LineShape, Lines, Need, PAGE, Pages, Pick,
    Place, Rows, Unit,
};
use crate::error::Result;
use crate::ledger::{Item, Ledger};
use crate::settings::CacheTypes;

/// One thing that a layer keeps.
#[derive(Clone, Copy)]
pub enum Memory {
    Attention {
        shape: AttentionShape,
        window: Option<usize>,
    },
    /// For sparse attention: a line for each `ratio` positions.
    Lines {
        shape: AttentionShape,
        window: Option<usize>,
        ratio: usize,
    },
    /// The same for an indexer's keys, which are always f16.
    Index {
        shape: AttentionShape,
        ratio: usize,
    },
    Recurrent(DeltaShape),
    /// So many floats of each sequence's state.
    Floats(usize),
    /// The same outside the state, for speculation.
    Notes(usize),
    /// Notes as large as another memory's state.
    Backup(MemoryId),
}

#[derive(Clone, Copy)]
pub struct MemoryId(pub(super) usize);

/// A memory, with the stage that asked for it.
#[derive(Clone, Copy)]
pub struct Wish {
    pub memory: Memory,
    pub stage: usize,
    pub device: Device,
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
    /// One for each sequence, which is in no part.
    Apart,
}

#[derive(Clone, Copy)]
pub struct LayerCache {
    pub cache: Cache,
    /// For an index: room for the scores of all its blocks.
    pub scores: Option<Rows>,
    device: Device,
    keeping: Keeping,
}

impl LayerCache {
    /// The most tokens in one call of attention. A ring has room for a page of them beside its window.
    pub fn most_tokens(self) -> usize {
        if let Keeping::Own(_) = self.keeping { PAGE } else { usize::MAX }
    }

    pub fn lines_of(self, run: &Run) -> Lines {
        let pages = match self.keeping {
            Keeping::Own(count) => Pages::Ring { first: run.sequence * count, count },
            Keeping::Pool { lists: Some(lists), .. } if !run.pages.is_empty() => {
                Pages::Listed(lists.slice(run.sequence..run.sequence + 1))
            }
            Keeping::Pool { pages, .. } => Pages::Ring { first: 0, count: pages },
            Keeping::Apart => unreachable!("notes have no pages"),
        };
        Lines { cache: self.cache, pages }
    }

    /// In one unit.
    pub fn floats(self) -> usize {
        self.cache.unit_bytes / size_of::<f32>()
    }

    /// So many floats into a sequence's one unit.
    pub fn place(self, sequence: usize, start: usize) -> Place {
        Place::Cached(self.cache, sequence * self.floats() + start)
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

/// What speculation must know of a sequence.
#[derive(Clone, Default)]
pub(super) struct Standing {
    pub is_held: bool,
    /// The position and the tokens of its last run.
    pub last_run: Cell<(usize, usize)>,
    /// The first and the end of the positions whose outputs the draft has in its notes.
    pub noted: Cell<(usize, usize)>,
}

pub struct Caches {
    pub capacity: Capacity,
    memories: Vec<LayerCache>,
    pub(super) standings: Vec<Standing>,
    lists: Option<Rows>,
    /// The devices that hold a part of the pool.
    users: Vec<Device>,
}

impl Memory {
    /// Its unit, and how many of them each sequence has, unless they are in the pool.
    fn units(self, capacity: Capacity, types: CacheTypes, earlier: &[LayerCache]) -> (Unit, Option<usize>) {
        let ring = |window: Option<usize>| {
            window
                .map(|window| window.div_ceil(PAGE) + 1)
                .filter(|&ring| ring < capacity.context.div_ceil(PAGE))
        };
        let lines =
            |shape, types, ratio: usize| Unit::Lines(LineShape { shape, types, per_page: PAGE / ratio });
        match self {
            Self::Attention { shape, window } => (Unit::Page(shape, types), ring(window)),
            Self::Lines { shape, window, ratio } => (lines(shape, types, ratio), ring(window)),
            Self::Index { shape, ratio } => (lines(shape, CacheTypes::default(), ratio), None),
            Self::Recurrent(shape) => (Unit::State(shape), Some(1)),
            Self::Floats(floats) | Self::Notes(floats) => (Unit::Floats(floats), Some(1)),
            Self::Backup(of) => (Unit::Floats(earlier[of.0].floats()), Some(1)),
        }
    }
}

/// Without the padding of any device, since the plan may move the stage to another.
fn bare_bytes(unit: Unit, cache: Cache) -> usize {
    let (shape, types, lines) = match unit {
        Unit::State(_) | Unit::Floats(_) => return cache.unit_bytes,
        Unit::Page(shape, types) => (shape, types, PAGE),
        Unit::Lines(LineShape { shape, types, per_page }) => (shape, types, per_page),
    };
    let value_bytes = if shape.values_in_keys { 0 } else { types.values.bytes_for(shape.value_width) };
    lines * shape.kv_heads * (types.keys.bytes_for(shape.key_width) + value_bytes)
}

impl Caches {
    pub(super) fn new(
        wishes: &[Wish],
        stages: &mut [Stage],
        (capacity, drafting): (Capacity, Drafting),
        devices: &mut Devices,
        ledger: &mut Ledger,
    ) -> Result<Self> {
        let (pages, context_pages) = (capacity.pages(), capacity.context.div_ceil(PAGE));
        let has_cache = |device: &Device| wishes.iter().any(|wish| wish.device == *device);
        let users: Vec<_> = devices.all().filter(has_cache).collect();
        let lists = capacity.lists_pages.then(|| {
            users.iter().for_each(|&device| {
                devices.backend(device).reserve(Need::Transfer { floats: context_pages })
            });
            devices.scratch(&users, "pages", capacity.sequences, context_pages)
        });
        let mut memories = Vec::new();
        for &Wish { memory, stage, device } in wishes {
            let stage = &mut stages[stage];
            let types = if stage.is_draft { drafting.types } else { capacity.types };
            let (unit, own) = memory.units(capacity, types, &memories);
            let units = own.map_or(pages, |own| own * capacity.sequences);
            let cache = devices.backend(device).cache(ledger, unit, units)?;
            if device == stage.device {
                stage.bytes =
                    stage.bytes.saturating_add((units as u64).saturating_mul(bare_bytes(unit, cache) as u64));
            }
            let is_apart = matches!(memory, Memory::Notes(_) | Memory::Backup(_));
            if is_apart || stage.is_draft {
                let item = if is_apart { Item::DraftScratch } else { Item::DraftCache };
                devices.relabel(
                    device,
                    [unit.item(), item],
                    (units as u64).saturating_mul(cache.unit_bytes as u64),
                );
            }
            let scores = match memory {
                Memory::Index { ratio, .. } => {
                    Some(devices.scratch(&[device], "scores", Pick::MAX_TOKENS, capacity.context / ratio))
                }
                _ => None,
            };
            let keeping = if is_apart {
                Keeping::Apart
            } else {
                own.map_or(Keeping::Pool { pages, lists }, Keeping::Own)
            };
            memories.push(LayerCache { cache, scores, device, keeping });
        }
        Ok(Self {
            capacity,
            memories,
            standings: vec![Standing::default(); capacity.sequences],
            lists,
            users,
        })
    }

    pub(super) fn get(&self, memory: MemoryId) -> LayerCache {
        self.memories[memory.0]
    }

    /// Says that the sequence's next run may be partly taken back.
    pub(super) fn hold(&mut self, sequence: usize) {
        self.standings[sequence].is_held = true;
    }

    /// Ends that, and returns the run's positions.
    pub(super) fn release(&mut self, sequence: usize) -> Range<usize> {
        let standing = &mut self.standings[sequence];
        standing.is_held = false;
        let (position, tokens) = standing.last_run.get();
        position..position + tokens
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
        self.memories.iter().filter_map(|memory| memory.share_of(part)).map(|share| share.1).sum()
    }

    pub fn exchange(&self, devices: &mut Devices, part: Part, mut bytes: Exchange) -> Result<()> {
        let mut start = 0;
        for memory in &self.memories {
            let Some((first, length)) = memory.share_of(part) else { continue };
            let share = match &mut bytes {
                Exchange::Save(bytes) => Exchange::Save(&mut bytes[start..][..length]),
                Exchange::Restore(bytes) => Exchange::Restore(&bytes[start..][..length]),
            };
            devices.backend(memory.device).exchange(memory.cache, first, share)?;
            start += length;
        }
        Ok(())
    }
}
