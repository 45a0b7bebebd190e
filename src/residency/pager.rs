//! The mover: carries out the policy's commands, and hands compute each expert as it lands.

use std::sync::Arc;

use super::governor::Governor;
use super::heat::Counts;
use super::policy::{Command, Found, Policy};
use super::promoter::{Promotion, VramSlot};
use super::slots::Slots;
use super::store::Store;
use super::table::{ExpertId, ExpertTable};
use super::vram::{Host, Vram, VramTally};
use super::vram_slots::VramSlots;
use crate::backend::gpu::Gpu;
use crate::backend::{ExpertWork, MAX_WAVE, Routing, Site};
use crate::error::Result;
use crate::size::MIB;
use crate::storage::{self, Files, Finished, Outcome, Priority, Reader};

/// While reads are under way, a wave ends after this much work, so that the queue is topped up in time.
const WAVE_BYTES: u64 = 48 * MIB;
/// Tokens that cost about as much time to multiply as their expert takes to stream from memory.
const TOKENS_PER_STREAM: u64 = 4;
/// About how much faster memory is than a disk: the price of a router's bytes in the governor's account.
const MEMORY_TO_DISK_SPEED: u64 = 10;

/// Running totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Choices of an expert by a token.
    pub uses: u64,
    /// Those that found it in memory, and not thanks to a prefetch.
    pub hits: u64,
    /// Of an expert into the host's memory.
    pub reads: u64,
    pub disk_bytes: u64,
    pub vram: VramTally,
}

pub struct Pager {
    /// These two before the store, so that reads and copies have ended when its memory goes.
    reader: Reader,
    vram: Option<Vram>,
    store: Store,
    files: Arc<Files>,
    table: Arc<ExpertTable>,
    policy: Policy,
    /// `None` if there is to be no prefetch.
    governor: Option<Governor>,
    /// By expert: whether it has been read before, after which the page cache no longer has it.
    was_read: Vec<bool>,
    tally: Tally,
}

impl Pager {
    pub fn new(
        files: &Arc<Files>,
        table: &Arc<ExpertTable>,
        slots: &Slots,
        store: Store,
        reader: Reader,
        counts: Counts,
        prefetch: bool,
    ) -> Self {
        Self {
            reader,
            vram: None,
            store,
            files: Arc::clone(files),
            table: Arc::clone(table),
            policy: Policy::new(slots, counts),
            governor: (prefetch && !slots.holds_all()).then(Governor::default),
            was_read: vec![false; table.grid.count()],
            tally: Tally::default(),
        }
    }

    /// Adds the cards' slots as a tier above the host's, and page-locks an arena for them.
    pub fn add_cards(&mut self, host_slots: &Slots, slots: &VramSlots, gpus: &mut [Gpu]) -> Result<()> {
        self.vram = Some(Vram::new(slots, &self.store, gpus, !host_slots.holds_all())?);
        self.governor.take_if(|_| host_slots.count() + slots.count() >= slots.grid.count());
        Ok(())
    }

    pub fn tally(&self) -> Tally {
        let vram = self.vram.as_ref().map(|vram| vram.tally).unwrap_or_default();
        Tally { disk_bytes: self.reader.disk_bytes(), vram, ..self.tally }
    }

    fn vram_slot(&self, expert: ExpertId) -> Option<VramSlot> {
        self.vram.as_ref()?.promoter.slot_of(expert)
    }

    pub fn card_of(&self, expert: ExpertId) -> Option<usize> {
        self.vram_slot(expert).map(|slot| slot.card)
    }

    /// Whether the host has `expert`, by our own account.
    pub fn holds(&self, expert: ExpertId) -> bool {
        self.policy.resident_slot(expert).is_some()
    }

    pub fn recent_uses(&self, expert: ExpertId) -> f64 {
        self.policy.heat().uses(expert)
    }

    /// Marks the experts of a layer's routing that are in VRAM.
    pub fn locate(&self, layer: usize, routing: &mut Routing) {
        let site = |VramSlot { card, offset }| Site::Resident { card, slot: offset };
        routing
            .place(|group| self.vram_slot(self.table.grid.id(layer, group.expert)).map_or(Site::Cpu, site));
    }

    /// Between batches: makes finished promotions known to the cards, and starts others.
    pub fn promote(&mut self, gpus: &mut [Gpu]) -> Result<()> {
        let Self { vram: Some(vram), policy, store, table, .. } = self else { return Ok(()) };
        let result = vram.advance(Host { policy, store, table }, gpus);
        self.obey();
        result
    }

    /// How it reads, for people.
    pub fn method(&self) -> &'static str {
        self.reader.method()
    }

    pub fn counts(&self) -> &Counts {
        &self.policy.heat().counts
    }

    /// Leases those of a layer's experts that no card has, and starts reading the misses. `tokens` is the size of the batch, or `None` if
    /// the routing was forced and says nothing about heat.
    pub fn request(&mut self, layer: usize, routing: &Routing, tokens: Option<usize>) -> Result<()> {
        // What has landed in the meantime is no longer a read to wait for.
        self.advance(false)?;
        for group in routing.groups() {
            let (expert, uses) = (self.table.grid.id(layer, group.expert), group.rows.len());
            let found =
                if group.site.needs_host_copy() { self.policy.lease(expert) } else { Found::Resident };
            if let (Found::Prefetched, Some(governor)) = (found, &mut self.governor) {
                governor.gained(self.table.layer_of(expert).expert_bytes());
            }
            if let Some(tokens) = tokens {
                let cached =
                    || matches!(self.store, Store::PageCache(_)) && self.is_cached(expert) == Some(true);
                let hit = found == Found::Resident || found == Found::Missing && cached();
                self.tally.uses += uses as u64;
                self.tally.hits += if hit { uses as u64 } else { 0 };
                self.policy.used(expert, uses, tokens);
                self.vram.iter_mut().for_each(|vram| vram.used(expert, uses));
            }
        }
        self.policy.layer_routed();
        self.advance(false)
    }

    pub fn wants_predictions(&self) -> bool {
        self.governor.as_ref().is_some_and(Governor::is_on)
    }

    /// Offers a guess at the next layer's routing, for which `router_bytes` were multiplied.
    pub fn predict(&mut self, layer: usize, routing: &Routing, router_bytes: u64) {
        let grid = self.table.grid;
        if routing.choices().len() == grid.top_k {
            for choice in routing.choices() {
                self.predict_one(grid.id(layer, choice.expert), Priority::Guessed);
            }
        } else {
            // An expert that several tokens are guessed to want is as good as certain.
            for group in routing.groups().iter().filter(|group| group.rows.len() > 1) {
                self.predict_one(grid.id(layer, group.expert), Priority::Expected);
            }
        }
        if let Some(governor) = &mut self.governor {
            governor.lost(router_bytes / MEMORY_TO_DISK_SPEED);
        }
    }

    /// Starts reading experts that a layer of this batch is sure to choose.
    pub fn expect(&mut self, layer: usize, experts: impl Iterator<Item = u32>) -> Result<()> {
        for expert in experts.map(|expert| self.table.grid.id(layer, expert)) {
            if self.governor.is_some() && self.vram_slot(expert).is_none() {
                self.policy.expected(expert);
            }
        }
        self.advance(false)
    }

    fn predict_one(&mut self, expert: ExpertId, priority: Priority) {
        if self.vram_slot(expert).is_none() {
            self.policy.predicted(expert, priority);
        }
    }

    /// Calls `compute` with the leased experts in waves, hits first, and releases them.
    pub fn serve(
        &mut self,
        routing: &Routing,
        mut compute: impl FnMut(&[ExpertWork]) -> Result<()>,
    ) -> Result<()> {
        let (groups, grid) = (routing.groups(), self.table.grid);
        let mut left = groups.iter().filter(|group| group.site.needs_host_copy()).count();
        while left > 0 {
            self.advance(false)?;
            let (mut wave, mut experts) = ([ExpertWork::default(); MAX_WAVE], [ExpertId(0); MAX_WAVE]);
            let (mut count, mut work_bytes) = (0, 0);
            while count < MAX_WAVE
                && (work_bytes < WAVE_BYTES || self.reader.jobs() == 0)
                && let Some((expert, slot)) = self.policy.next_ready()
            {
                let group = groups.partition_point(|group| group.expert < grid.index_in_layer(expert));
                // SAFETY: the slot is leased until the release below, so the policy starts no read into it.
                let bytes = unsafe { self.store.bytes(self.table.extents(expert), slot) };
                (wave[count], experts[count]) = (ExpertWork { group, bytes }, expert);
                let streams = (groups[group].rows.len() as u64).div_ceil(TOKENS_PER_STREAM);
                work_bytes += streams * self.table.layer_of(expert).expert_bytes();
                count += 1;
            }
            if count == 0 {
                assert!(self.reader.jobs() > 0, "a leased expert is neither at hand nor on its way");
                self.advance(true)?;
                continue;
            }
            compute(&wave[..count])?;
            experts[..count].iter().for_each(|&expert| self.policy.release(expert));
            left -= count;
        }
        self.advance(false)
    }

    /// Ends a batch of `tokens`, or a forced one, and fails if any of its weights may have been wrong.
    pub fn finish_batch(&mut self, tokens: Option<usize>) -> Result<()> {
        if let Some(tokens) = tokens {
            self.policy.batch_finished(tokens);
            self.governor.iter_mut().for_each(Governor::batch_finished);
        }
        self.check()
    }

    /// The same for a batch that went through the MTP block alone.
    pub fn finish_draft(&mut self, tokens: usize) -> Result<()> {
        self.policy.count_uses(tokens);
        self.check()
    }

    /// Fails if a mapped file has changed under us.
    pub fn check(&self) -> Result<()> {
        if let Store::PageCache(mapping) = &self.store { mapping.check() } else { Ok(()) }
    }

    /// Gives up the leases of a batch that failed, so that another can follow.
    pub fn abandon_batch(&mut self) {
        self.obey();
        self.policy.abandon();
    }

    /// What warmup should put in VRAM, and what it should keep on the host. Each is the hottest that fit, and of
    /// equals some from every layer. An arena first takes what is in the page cache, which is where an earlier
    /// warmup left its choice.
    pub fn worth_keeping(&mut self) -> (Vec<Promotion>, Vec<ExpertId>) {
        let (grid, counts) = (self.table.grid, self.counts());
        let mut experts: Vec<_> = grid.ids().collect();
        experts.sort_by_key(|&expert| {
            (std::cmp::Reverse(counts.uses[expert.index()]), grid.index_in_layer(expert))
        });
        let mut promotions = self.vram.as_mut().map_or(Vec::new(), |vram| vram.promoter.seat(&experts));
        promotions.sort_by_key(|promotion| promotion.expert);
        if self.vram.as_ref().is_some_and(Vram::is_exclusive) {
            experts.retain(|expert| {
                promotions.binary_search_by_key(expert, |promotion| promotion.expert).is_err()
            });
        }
        if matches!(self.store, Store::Pinned(_)) {
            experts.sort_by_cached_key(|&expert| self.is_cached(expert) != Some(true));
        }
        (promotions, self.policy.those_that_fit(experts.into_iter()))
    }

    /// Reads and uploads the experts of `promotions`, which are sorted, while no batch is under way.
    pub fn fill_vram(&mut self, promotions: &[Promotion], gpus: &mut [Gpu]) -> Result<()> {
        let (grid, mut routing) = (self.table.grid, Routing::default());
        for promotions in promotions.chunk_by(|a, b| grid.layer_of(a.expert) == grid.layer_of(b.expert)) {
            let (layer, matrices) =
                (grid.layer_of(promotions[0].expert), self.table.layer_of(promotions[0].expert).matrices);
            routing.force(
                &promotions.iter().map(|promotion| grid.index_in_layer(promotion.expert)).collect::<Vec<_>>(),
            );
            self.request(layer, &routing, None)?;
            self.serve(&routing, |wave| {
                gpus.iter_mut().enumerate().filter(|(_, gpu)| gpu.takes_experts()).try_for_each(
                    |(card, gpu)| {
                        let work = wave.iter().map(|work| (promotions[work.group].slot, work.bytes));
                        gpu.fill_slots(
                            matrices,
                            work.filter(|work| work.0.card == card).map(|(slot, bytes)| (slot.offset, bytes)),
                        )
                    },
                )
            })?;
            let vram = self.vram.as_mut().expect("it chose them");
            for &promotion @ Promotion { expert, slot, .. } in promotions {
                gpus[slot.card].set_slot(expert.index(), Some(slot.offset))?;
                vram.promoter.arrived(promotion);
                if vram.is_exclusive() {
                    self.policy.forget(expert);
                }
            }
        }
        self.advance(false)
    }

    /// Starts reading `experts` in this order, behind whatever compute needs.
    pub fn preload(&mut self, experts: &[ExpertId]) -> Result<()> {
        self.policy.preload(experts);
        self.advance(false)
    }

    /// Asks the kernel whether `expert` is both ours and in memory, unless only a card has it. `None` if it will
    /// not say.
    pub fn is_resident(&self, expert: ExpertId) -> Option<bool> {
        let Some(slot) = self.policy.resident_slot(expert) else {
            return Some(self.vram_slot(expert).is_some());
        };
        // SAFETY: no read goes into the slot of a resident expert.
        unsafe { self.store.is_resident(self.table.extents(expert), slot) }
    }

    /// Those of `experts` that are ours, and that the kernel has taken out of memory.
    pub fn evicted(&self, experts: impl Iterator<Item = ExpertId>) -> Vec<ExpertId> {
        let is_gone = |&expert: &ExpertId| {
            self.policy.resident_slot(expert).is_some() && self.is_resident(expert) == Some(false)
        };
        experts.filter(is_gone).collect()
    }

    /// Reads resident experts into their slots again.
    pub fn restore(&mut self, experts: &[ExpertId]) -> Result<()> {
        self.settle()?;
        let transfers = |&expert| {
            Some(self.store.transfers(self.table.extents(expert), self.policy.resident_slot(expert)?, false))
        };
        let transfers: Vec<_> = experts.iter().filter_map(transfers).flatten().collect();
        // SAFETY: nothing is leased between batches, and nothing else is being read.
        unsafe { self.reader.load(&transfers) }
    }

    /// The reader, once it has nothing left to do for the experts.
    pub fn idle_reader(&mut self) -> Result<&mut Reader> {
        self.settle().map(|()| &mut self.reader)
    }

    /// Locks the store and `other` memory in RAM, or warns.
    pub fn lock_with(&mut self, other: &[u8]) -> Result<()> {
        self.settle()?;
        // SAFETY: nothing is being read.
        storage::lock_when_touched(&[unsafe { self.store.regions() }, vec![other]].concat());
        Ok(())
    }

    /// Waits for every read.
    pub fn settle(&mut self) -> Result<()> {
        self.advance(false)?;
        while self.reader.jobs() > 0 {
            self.advance(true)?;
        }
        Ok(())
    }

    /// Whether all of `expert` is in the page cache. `None` if the kernel will not say.
    pub fn is_cached(&self, expert: ExpertId) -> Option<bool> {
        self.table.all_of(expert, |extent| self.files.is_cached(extent))
    }

    /// Passes commands and finished reads back and forth until there are none. With `wait`, it waits for one read.
    fn advance(&mut self, mut wait: bool) -> Result<()> {
        loop {
            self.obey();
            let Some(Finished { id, outcome }) = self.reader.poll(std::mem::take(&mut wait)) else {
                return Ok(());
            };
            self.policy.read_finished(ExpertId(id), matches!(outcome, Outcome::Done));
            if let Outcome::Failed(error) = outcome {
                return Err(error);
            }
        }
    }

    fn obey(&mut self) {
        while let Some(command) = self.policy.next_command() {
            match command {
                Command::Read(expert, slot, priority) => {
                    self.tally.reads += 1;
                    let first_time = !std::mem::replace(&mut self.was_read[expert.index()], true);
                    // Where the kernel will not say, a first read goes through the page cache in case it is there.
                    let pinned = matches!(self.store, Store::Pinned(_));
                    let adopt = pinned && first_time && self.is_cached(expert) != Some(false);
                    let transfers = self.store.transfers(self.table.extents(expert), slot, adopt);
                    // SAFETY: the policy gives a slot to one expert, and leases it only once it is read.
                    unsafe { self.reader.start(expert.0, &transfers, priority) };
                }
                Command::Hurry(expert) => {
                    let bytes = self.reader.hurry(expert.0);
                    self.governor.iter_mut().for_each(|governor| governor.gained(bytes));
                }
                Command::Cancel(expert) => {
                    let bytes = self.reader.cancel(expert.0);
                    self.governor.iter_mut().for_each(|governor| governor.lost(bytes));
                }
                Command::Evict(expert) => self.store.evict(self.table.extents(expert)),
            }
        }
    }
}
