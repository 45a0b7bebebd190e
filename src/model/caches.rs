//! The KV caches and recurrent states of all layers, for all sequences.
//!
//! Layers that see the whole context keep *pages* in a pool that all sequences share. A page is the same positions
//! in each such layer. Sliding-window and recurrent layers keep a *state* of a fixed size for each sequence. A state
//! can be saved and restored, but rolled back only by the tokens of one run that [allowed](Caches::allow_roll_back)
//! for it.

use std::ops::Range;

use super::saved::{SavedLayout, Share};
use super::{Drafting, Stage};
use crate::backend::{
    AttentionShape, Buffer, Cache, CacheUnit, DeltaShape, Device, Devices, EntryShape, Exchange, History,
    HostAccess, IndexerTopK, Need, PAGE, PagedCache, Paging, Rows, Run, UnitFormat,
};
use crate::error::Result;
use crate::ledger::{Item, Ledger};
use crate::settings::CacheTypes;

/// One thing that a layer keeps of its sequences.
#[derive(Clone, Copy)]
pub enum CacheKind {
    /// The KV cache of dense attention.
    Attention {
        shape: AttentionShape,
        window: Option<usize>,
    },
    /// The KV cache of sparse attention, with one entry for each `block_size` positions.
    Entries {
        shape: AttentionShape,
        window: Option<usize>,
        block_size: usize,
    },
    /// The same for an indexer's keys, which are always f16.
    IndexerKeys {
        shape: AttentionShape,
        block_size: usize,
    },
    Recurrent(DeltaShape),
    /// A ring of `length` rows of 32-bit values, which is a part of a sequence's state.
    History {
        width: usize,
        length: usize,
    },
    /// The kinds from here on serve speculation, and are not saved with a sequence's state. This one is a ring too.
    DraftHistory {
        width: usize,
        length: usize,
    },
    /// A copy of another cache's state.
    StateCheckpoint(CacheId),
    /// So many floats of the inputs of a run that may be rolled back.
    InputCheckpoint(usize),
}

/// An index into the caches of a model.
#[derive(Clone, Copy)]
pub struct CacheId(pub(super) usize);

/// A cache that a stage has asked for. It is made once the context's size is known.
#[derive(Clone, Copy)]
pub struct CacheRequest {
    pub kind: CacheKind,
    pub stage: usize,
    /// The last stage that reads it.
    pub last_reader: usize,
    pub device: Device,
    pub shared: Option<SharedCache>,
}

/// Names one of the caches that a block shares with later blocks. Its mirrors on other devices have the same name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SharedCache {
    pub source: usize,
    pub index: usize,
}

#[derive(Clone, Copy)]
pub struct Capacity {
    /// The most tokens in one sequence.
    pub context: usize,
    pub sequences: usize,
    /// Whether runs bring page tables.
    pub lists_pages: bool,
    /// Whether a sliding window has a ring even if the context is shorter, so that a saved page or state is the same
    /// for any context.
    pub always_has_rings: bool,
    pub types: CacheTypes,
}

impl Capacity {
    /// The pages of the pool: a whole context, and one more for each further sequence, whose last is seldom full.
    pub fn pages(self) -> usize {
        self.context.div_ceil(PAGE) + self.sequences - 1
    }
}

/// A part of the caches that can be saved and restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Page(u32),
    /// The state of this sequence.
    State(usize),
}

impl CacheKind {
    fn unit(self, types: CacheTypes, earlier: &[LayerCache]) -> CacheUnit {
        let entries = |shape, types, block_size: usize| {
            CacheUnit::Entries(EntryShape { shape, types, per_page: PAGE / block_size })
        };
        match self {
            Self::Attention { shape, .. } => CacheUnit::Page(shape, types),
            Self::Entries { shape, block_size, .. } => entries(shape, types, block_size),
            Self::IndexerKeys { shape, block_size } => entries(shape, CacheTypes::default(), block_size),
            Self::Recurrent(shape) => CacheUnit::State(shape),
            Self::History { width, length } | Self::DraftHistory { width, length } => {
                CacheUnit::Words(width * length)
            }
            Self::StateCheckpoint(state) => CacheUnit::Words(earlier[state.0].cache.unit_words()),
            Self::InputCheckpoint(floats) => CacheUnit::Words(floats),
        }
    }

    /// How many units each sequence has to itself, unless they come from the pool.
    fn units_per_sequence(self, capacity: Capacity) -> Option<usize> {
        match self {
            // A window has a ring of pages, with one to spare, if that is less than the whole context.
            Self::Attention { window, .. } | Self::Entries { window, .. } => {
                let ring_pages = window?.div_ceil(PAGE) + 1;
                (capacity.always_has_rings || ring_pages < capacity.context.div_ceil(PAGE))
                    .then_some(ring_pages)
            }
            Self::IndexerKeys { .. } => None,
            _ => Some(1),
        }
    }

    fn serves_speculation(self) -> bool {
        matches!(self, Self::DraftHistory { .. } | Self::StateCheckpoint(_) | Self::InputCheckpoint(_))
    }
}

/// A unit's size without the padding of any device, since the plan may move the stage to another.
fn unpadded_bytes(unit: CacheUnit, cache: Cache) -> usize {
    let (shape, types, entries) = match unit {
        CacheUnit::State(_) | CacheUnit::Words(_) => return cache.unit_bytes,
        CacheUnit::Page(shape, types) => (shape, types, PAGE),
        CacheUnit::Entries(EntryShape { shape, types, per_page }) => (shape, types, per_page),
    };
    let value_bytes = if shape.values_in_keys { 0 } else { types.values.bytes_for(shape.value_width) };
    entries * shape.kv_heads * (types.keys.bytes_for(shape.key_width) + value_bytes)
}

#[derive(Clone, Copy)]
struct LayerCache {
    kind: CacheKind,
    unit: CacheUnit,
    cache: Cache,
    device: Device,
    /// It is `None` if the units are pages of the pool.
    units_per_sequence: Option<usize>,
    /// For an indexer's keys: room for the scores of all blocks.
    scores: Option<Rows>,
    shared: Option<SharedCache>,
}

impl LayerCache {
    fn format(self) -> UnitFormat {
        UnitFormat { unit: self.unit, is_on_card: self.device != Device::Cpu }
    }

    /// The first unit that it has in `part`, and its bytes there.
    fn share_of(self, part: Part) -> Option<(usize, usize)> {
        match (self.units_per_sequence, part) {
            (None, Part::Page(page)) => Some((page as usize, self.cache.unit_bytes)),
            (Some(units), Part::State(sequence)) if !self.kind.serves_speculation() => {
                Some((sequence * units, units * self.cache.unit_bytes))
            }
            _ => None,
        }
    }
}

pub struct Caches {
    pub capacity: Capacity,
    layers: Vec<LayerCache>,
    /// The rows of each history that are only room for drafted tokens.
    spare_history_rows: usize,
    /// A row of page numbers for each sequence, if runs bring page tables.
    page_tables: Option<Rows<u32>>,
    /// The devices that hold a cache, and so need the page tables.
    holders: Vec<Device>,
    /// For each sequence: whether its next run may be rolled back.
    may_roll_back: Vec<bool>,
    /// For each sequence: the positions of its last run.
    last_runs: Vec<Range<usize>>,
    /// For each sequence: the positions whose hidden states the MTP head has saved.
    hidden_states: Vec<Range<usize>>,
}

impl Caches {
    pub(super) fn new(
        requests: &[CacheRequest],
        stages: &mut [Stage],
        capacity: Capacity,
        drafting: Drafting,
        devices: &mut Devices,
        ledger: &mut Ledger,
    ) -> Result<Self> {
        let has_cache = |device: &Device| requests.iter().any(|request| request.device == *device);
        let holders: Vec<_> = devices.all().filter(has_cache).collect();
        let page_tables = capacity.lists_pages.then(|| {
            let table_length = capacity.context.div_ceil(PAGE);
            for &device in &holders {
                devices.backend(device).reserve(Need::Transfer { words: table_length });
            }
            devices.scratch(&holders, Buffer::PageTables, capacity.sequences, table_length)
        });

        let mut layers = Vec::new();
        for &CacheRequest { kind, stage, device, shared, .. } in requests {
            let stage = &mut stages[stage];
            let types = if stage.is_draft { drafting.types } else { capacity.types };
            let unit = kind.unit(types, &layers);
            let units_per_sequence = kind.units_per_sequence(capacity);
            let units = units_per_sequence.map_or(capacity.pages(), |units| units * capacity.sequences);
            let cache = match (device, units_per_sequence) {
                (Device::Gpu(card), None) => devices.gpus[card].pooled_cache(unit, units),
                _ => devices.backend(device).cache(ledger, unit, units)?,
            };

            let total = |unit_bytes: usize| (units as u64).saturating_mul(unit_bytes as u64);
            if device == stage.device {
                stage.bytes = stage.bytes.saturating_add(total(unpadded_bytes(unit, cache)));
            }
            if kind.serves_speculation() {
                devices.relabel(device, [unit.item(), Item::DraftScratch], total(cache.unit_bytes));
            } else if stage.is_draft {
                devices.relabel(device, [unit.item(), Item::DraftCache], total(cache.unit_bytes));
            }
            let mut scores = None;
            if let CacheKind::IndexerKeys { block_size, .. } = kind {
                let blocks = capacity.context / block_size;
                scores =
                    Some(devices.scratch(&[device], Buffer::Scores, IndexerTopK::MAX_SELECTIONS, blocks));
            }
            layers.push(LayerCache { kind, unit, cache, device, units_per_sequence, scores, shared });
        }
        Ok(Self {
            capacity,
            layers,
            spare_history_rows: drafting.tokens,
            page_tables,
            holders,
            may_roll_back: vec![false; capacity.sequences],
            last_runs: vec![0..0; capacity.sequences],
            hidden_states: vec![0..0; capacity.sequences],
        })
    }

    /// A cache that has one unit for each sequence.
    pub(super) fn state(&self, id: CacheId) -> Cache {
        self.layers[id.0].cache
    }

    pub(super) fn paged(&self, id: CacheId) -> PagedCache {
        let LayerCache { cache, units_per_sequence, .. } = self.layers[id.0];
        let paging = match units_per_sequence {
            Some(pages) => Paging::Rings { pages },
            None => Paging::Pool { pages: self.capacity.pages(), tables: self.page_tables },
        };
        PagedCache { cache, paging }
    }

    pub(super) fn history(&self, id: CacheId) -> History {
        let LayerCache { kind, cache, .. } = self.layers[id.0];
        let (CacheKind::History { length, .. } | CacheKind::DraftHistory { length, .. }) = kind else {
            unreachable!("the cache is a history")
        };
        History { cache, length }
    }

    /// The room for the scores of the indexer whose keys these are.
    pub(super) fn indexer_scores(&self, keys: CacheId) -> Rows {
        self.layers[keys.0].scores.expect("the cache has an indexer's keys")
    }

    /// Says that the sequence's next run may be partly rolled back. [`Model::keep`](super::Model::keep) must follow it.
    pub fn allow_roll_back(&mut self, sequence: usize) {
        self.may_roll_back[sequence] = true;
    }

    pub(super) fn may_roll_back(&self) -> &[bool] {
        &self.may_roll_back
    }

    /// Takes that permission back, and returns the positions of the run.
    pub(super) fn end_roll_back(&mut self, sequence: usize) -> Range<usize> {
        self.may_roll_back[sequence] = false;
        self.last_runs[sequence].clone()
    }

    pub(super) fn note_runs(&mut self, runs: &[Run]) {
        for run in runs {
            self.last_runs[run.sequence] = run.position..run.end();
        }
    }

    /// Notes that the MTP head is about to save a run's hidden states, in a ring of `length`. Returns whether that
    /// ring still has the hidden state from just before the run.
    pub(super) fn note_hidden_states(&mut self, run: &Run, length: usize) -> bool {
        let saved = &mut self.hidden_states[run.sequence];
        let has_previous = run.position.checked_sub(1).is_some_and(|previous| saved.contains(&previous));
        let start = if has_previous { saved.start } else { run.position };
        *saved = start.max(run.end().saturating_sub(length))..run.end();
        has_previous
    }

    pub(super) fn write_page_tables(&self, devices: &mut Devices, runs: &[Run]) -> Result<()> {
        for run in runs.iter().filter(|run| !run.pages.is_empty()) {
            let tables = self.page_tables.expect("the capacity has room for page tables");
            let cells = tables.slice(run.sequence..run.sequence + 1).split(1).take(run.pages.len());
            for &device in &self.holders {
                devices.backend(device).set(cells, run.pages)?;
            }
        }
        Ok(())
    }

    /// The size of a part. That of a state is 0 if the model has none.
    pub fn bytes(&self, part: Part) -> usize {
        self.layers.iter().filter_map(|layer| layer.share_of(part)).map(|(_, bytes)| bytes).sum()
    }

    /// What the host's bytes of such a part hold.
    pub fn saved_layout(&self, part: Part) -> SavedLayout {
        let layers: Vec<_> = self.layers.iter().filter(|layer| layer.share_of(part).is_some()).collect();
        let share = |(index, layer): (usize, &&LayerCache)| {
            let is_original =
                |earlier: &&LayerCache| layer.shared.is_some() && earlier.shared == layer.shared;
            if let Some(original) = layers[..index].iter().position(is_original) {
                return Share::Mirror { format: layer.format(), original };
            }
            match layer.kind {
                CacheKind::History { width, length } => Share::History {
                    row_bytes: width * size_of::<u32>(),
                    length,
                    needed: length - self.spare_history_rows,
                },
                _ => Share::Units { format: layer.format(), count: layer.units_per_sequence.unwrap_or(1) },
            }
        };
        SavedLayout { shares: layers.iter().enumerate().map(share).collect() }
    }

    /// Saves or restores a part. Each layer's share of the host's bytes follows that of the layer before.
    pub fn exchange(&self, devices: &mut Devices, part: Part, mut bytes: Exchange) -> Result<()> {
        let mut start = 0;
        for layer in &self.layers {
            let Some((first_unit, length)) = layer.share_of(part) else { continue };
            let share = match &mut bytes {
                Exchange::Save(bytes) => Exchange::Save(&mut bytes[start..][..length]),
                Exchange::Restore(bytes) => Exchange::Restore(&bytes[start..][..length]),
            };
            devices.backend(layer.device).exchange(layer.cache, first_unit, share)?;
            start += length;
        }
        Ok(())
    }
}
