//! Carries out the policy's commands, and hands each expert to compute as soon as it is in memory.
//!
//! This file and [`waves`] have what a forward pass calls. [`long_batch`] has prefill layer by layer, and [`warmup`] has
//! what loading and warmup call.

mod keeping;
mod long_batch;
mod warmup;
mod waves;

use std::sync::Arc;

pub use waves::Delivery;

use super::governor::PrefetchGovernor;
use super::heat::Counts;
use super::page_lock::{PageLockOptions, lock_mapped_experts};
use super::policy::{Command, Found, Policy};
use super::promoter::{Holders, VramSlot};
use super::slots::Slots;
use super::store::Store;
use super::table::{ExpertId, ExpertTable};
use super::vram::{Host, Vram, VramStats};
use super::vram_slots::VramSlots;
use crate::backend::gpu::Gpu;
use crate::backend::{Routing, Site};
use crate::error::Result;
use crate::storage::{Completion, Files, Outcome, Priority, Reader};

/// About how much faster memory is than a disk. It converts the cost of a prediction into disk time.
const MEMORY_TO_DISK_SPEED: u64 = 10;

/// Running totals since the load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PagerStats {
    /// How often a token chose an expert.
    pub uses: u64,
    /// The uses that found their expert in RAM or VRAM, and not thanks to a prefetch.
    pub hits: u64,
    /// How often an expert was read into the host's memory.
    pub reads: u64,
    pub disk_bytes: u64,
    pub vram: VramStats,
}

pub struct Pager {
    reader: Reader,
    /// `None` if no card takes experts.
    vram: Option<Vram>,
    store: Store,
    files: Arc<Files>,
    table: Arc<ExpertTable>,
    policy: Policy,
    /// `None` if prefetch is switched off, or every expert has a slot.
    governor: Option<PrefetchGovernor>,
    /// For each expert, whether it has been read before. An arena's first read takes it out of the page cache.
    was_read: Vec<bool>,
    /// Whether every expert has a slot on the host.
    holds_all: bool,
    long: long_batch::LongBatch,
    stats: PagerStats,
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
            governor: (prefetch && !slots.holds_all()).then(PrefetchGovernor::default),
            was_read: vec![false; table.grid.count()],
            holds_all: slots.holds_all(),
            long: long_batch::LongBatch::new(table.grid),
            stats: PagerStats::default(),
        }
    }

    /// Adds the cards' slots as a tier above the host's. It page-locks an arena for them, or a mapping's experts if a card
    /// reads those in place. It must be called before any expert is read.
    pub fn add_cards(
        &mut self,
        host_slots: &Slots,
        slots: &VramSlots,
        gpus: &mut [Gpu],
        page_lock: PageLockOptions,
    ) -> Result<()> {
        let takers = || gpus.iter().filter(|gpu| gpu.takes_experts());
        let reader_in_place = takers().filter(|gpu| gpu.reads_in_place()).find_map(Gpu::card);
        let mut mapping_locks = Vec::new();
        match (&mut self.store, reader_in_place) {
            // The arena then stands for the card's own memory, which the system could not have swapped either.
            (Store::Pinned(arena), Some(card)) => arena.page_lock(
                card,
                &self.table,
                host_slots,
                PageLockOptions { cap_bytes: u64::MAX, ..page_lock },
            ),
            (Store::Pinned(arena), None) => {
                if let Some(card) = takers().find_map(Gpu::card) {
                    arena.page_lock(card, &self.table, host_slots, page_lock);
                }
            }
            (Store::PageCache(mapping), Some(card)) => {
                mapping_locks = lock_mapped_experts(card, mapping, &self.table)
            }
            (Store::PageCache(_), None) => {}
        }
        self.vram = Some(Vram::new(slots, gpus, !host_slots.holds_all(), mapping_locks)?);
        if host_slots.count() + slots.count_beyond_host() >= slots.grid.count() {
            self.governor = None;
        }
        Ok(())
    }

    pub fn stats(&self) -> PagerStats {
        let vram = self.vram.as_ref().map(|vram| vram.stats).unwrap_or_default();
        PagerStats { disk_bytes: self.reader.disk_bytes(), vram, ..self.stats }
    }

    /// The name of the way in which it reads, such as "pread".
    pub fn method(&self) -> &'static str {
        self.reader.method()
    }

    /// The long-term counts of uses, for the profile.
    pub fn counts(&self) -> &Counts {
        &self.policy.heat().counts
    }

    /// The decayed count of an expert's uses.
    pub fn recent_uses(&self, expert: ExpertId) -> f64 {
        self.policy.heat().uses(expert)
    }

    /// Whether `expert` is in one of the host's slots. The kernel is not asked whether it has kept the pages.
    pub fn holds(&self, expert: ExpertId) -> bool {
        self.policy.resident_slot(expert).is_some()
    }

    /// The card that holds `expert`, if any.
    pub fn card_of(&self, expert: ExpertId) -> Option<usize> {
        self.vram_slot(expert).map(|slot| slot.card)
    }

    /// The cards that may have a routed layer's experts. That changes only between batches.
    pub fn holders(&self, layer: usize) -> Holders {
        self.vram.as_ref().map(|vram| vram.promoter.holders(layer)).unwrap_or_default()
    }

    /// A number that changes whenever the holders of any layer do.
    pub fn holders_version(&self) -> usize {
        self.vram.as_ref().map_or(0, |vram| vram.promoter.holders_version())
    }

    fn vram_slot(&self, expert: ExpertId) -> Option<VramSlot> {
        self.vram.as_ref()?.promoter.slot_of(expert)
    }

    /// Whether all of `expert` is in the page cache. `None` if the kernel will not say.
    pub fn is_cached(&self, expert: ExpertId) -> Option<bool> {
        self.table.all_of(expert, |extent| self.files.is_cached(extent))
    }

    /// Assigns each expert of a layer's routing to the card that holds it, or else to the CPU.
    pub fn locate(&self, layer: usize, routing: &mut Routing) {
        routing.place(|group| match self.vram_slot(self.table.grid.id(layer, group.expert)) {
            Some(VramSlot { card, .. }) => Site::Resident { card },
            None => Site::Cpu,
        });
    }

    /// Leases those of a layer's experts that no card holds, and starts reading the misses.
    ///
    /// `tokens` is the size of the batch. It is `None` if the routing was forced, and so says nothing about heat.
    pub fn request(&mut self, layer: usize, routing: &Routing, tokens: Option<usize>) -> Result<()> {
        // Prefetches that have finished in the meantime must not count as misses.
        self.poll()?;
        for group in routing.groups() {
            let expert = self.table.grid.id(layer, group.expert);
            let found =
                if group.site.needs_host_copy() { self.policy.lease(expert) } else { Found::Resident };
            if found == Found::Prefetched
                && let Some(governor) = &mut self.governor
            {
                governor.gained(self.table.layer_of(expert).expert_bytes());
            }
            if let Some(tokens) = tokens {
                self.record_uses(expert, found, group.rows.len(), tokens);
            }
        }
        self.policy.layer_routed(layer);
        self.poll()
    }

    fn record_uses(&mut self, expert: ExpertId, found: Found, uses: usize, tokens: usize) {
        let is_hit = match found {
            Found::Resident => true,
            Found::Prefetched => false,
            // A mapped expert needs no read if another process has left it in the page cache.
            Found::Missing => !self.store.is_arena() && self.is_cached(expert) == Some(true),
        };
        self.stats.uses += uses as u64;
        if is_hit {
            self.stats.hits += uses as u64;
        }
        self.policy.used(expert, uses, tokens);
        if let Some(vram) = &mut self.vram {
            vram.used(expert, uses);
        }
    }

    /// Whether predicting the next layer's routing is worth its cost at present.
    pub fn wants_predictions(&self) -> bool {
        self.governor.as_ref().is_some_and(PrefetchGovernor::is_on)
    }

    /// Prefetches by a prediction of `layer`'s routing. Making it took a pass over `router_bytes` of weights.
    pub fn predict(&mut self, layer: usize, routing: &Routing, router_bytes: u64) {
        let grid = self.table.grid;
        let is_one_token = routing.choices().len() == grid.top_k;
        if is_one_token {
            for choice in routing.choices() {
                self.predict_one(grid.id(layer, choice.expert), Priority::Predicted);
            }
        } else {
            // An expert that is predicted for several tokens is almost certain to be chosen by one of them.
            for group in routing.groups().iter().filter(|group| group.rows.len() > 1) {
                self.predict_one(grid.id(layer, group.expert), Priority::Expected);
            }
        }
        if let Some(governor) = &mut self.governor {
            governor.lost(router_bytes / MEMORY_TO_DISK_SPEED);
        }
    }

    fn predict_one(&mut self, expert: ExpertId, priority: Priority) {
        if self.vram_slot(expert).is_none() {
            self.policy.predicted(expert, priority);
        }
    }

    /// Starts reading experts that `layer` is certain to choose in this batch, as a layer that routes by a hash of
    /// the token is.
    pub fn prefetch(&mut self, layer: usize, experts: impl Iterator<Item = u32>) -> Result<()> {
        for index in experts {
            let expert = self.table.grid.id(layer, index);
            if self.governor.is_some() && self.vram_slot(expert).is_none() {
                self.policy.expected(expert);
            }
        }
        self.poll()
    }

    /// Ends a batch of `tokens`, or one whose routing was forced. It fails if the batch may have seen wrong weights.
    pub fn finish_batch(&mut self, tokens: Option<usize>) -> Result<()> {
        if let Some(tokens) = tokens {
            self.policy.batch_finished(tokens);
            if let Some(governor) = &mut self.governor {
                governor.batch_finished();
            }
        }
        self.check()
    }

    /// The same for a batch that went through the MTP block alone.
    pub fn finish_draft(&mut self, tokens: usize) -> Result<()> {
        self.policy.count_uses(tokens);
        self.check()
    }

    /// Fails if a mapped file has shrunk or become unreadable while in use.
    pub fn check(&self) -> Result<()> {
        match &self.store {
            Store::PageCache(mapping) => mapping.check(),
            Store::Pinned(_) => self.files.check_unchanged(),
        }
    }

    /// Gives up the leases of a batch that failed, so that another can follow.
    pub fn abandon_batch(&mut self) {
        self.run_commands();
        self.policy.abandon();
        self.abandon_long_batch();
    }

    /// Between batches: enters finished promotions in the cards' slot tables, and starts new ones.
    pub fn promote(&mut self, gpus: &mut [Gpu]) -> Result<()> {
        self.with_vram(|vram, host| vram.advance(host, gpus))
    }

    /// Between a prompt and its answer: waits until all promotions that have been earned are done. The prompt's heat
    /// then fades, since an answer's first tokens say more of its routing than the prompt does.
    pub fn finish_promotions(&mut self, gpus: &mut [Gpu]) -> Result<()> {
        self.with_vram(|vram, host| vram.settle(host, gpus))?;
        if self.vram.is_some() {
            self.policy.fade_heat();
        }
        Ok(())
    }

    /// Between batches: takes the first `pages` of each card's KV pool back from the experts that were lent them.
    pub fn reclaim_pages(&mut self, pages: usize, gpus: &mut [Gpu]) -> Result<()> {
        self.with_vram(|vram, host| vram.reclaim(pages, host, gpus))
    }

    fn with_vram(&mut self, work: impl FnOnce(&mut Vram, Host) -> Result<()>) -> Result<()> {
        let Self { vram: Some(vram), policy, store, table, .. } = self else { return Ok(()) };
        let result = work(vram, Host { policy, store, table });
        self.run_commands();
        result
    }

    /// Waits until no read is under way.
    pub fn wait_for_reads(&mut self) -> Result<()> {
        self.poll()?;
        while self.reader.pending_requests() > 0 {
            self.wait_for_one_read()?;
        }
        Ok(())
    }

    /// Passes commands to the reader and finished reads to the policy, until there are none. It does not block.
    fn poll(&mut self) -> Result<()> {
        loop {
            self.run_commands();
            let Some(completion) = self.reader.complete(false) else { return Ok(()) };
            self.read_finished(completion)?;
        }
    }

    /// Blocks until a read has finished, and then [polls](Self::poll).
    fn wait_for_one_read(&mut self) -> Result<()> {
        self.run_commands();
        if let Some(completion) = self.reader.complete(true) {
            self.read_finished(completion)?;
        }
        self.poll()
    }

    fn read_finished(&mut self, Completion { id, outcome, buffer }: Completion) -> Result<()> {
        self.store.put_back(buffer);
        let succeeded = matches!(outcome, Outcome::Done);
        if !succeeded {
            // The expert loses its slot, and so must not keep the pages that had already arrived.
            self.free_pages(ExpertId(id));
        }
        self.policy.read_finished(ExpertId(id), succeeded);
        match outcome {
            Outcome::Done | Outcome::Cancelled => Ok(()),
            Outcome::Failed(error) => Err(error),
        }
    }

    fn run_commands(&mut self) {
        while let Some(command) = self.policy.next_command() {
            match command {
                Command::Read(expert, slot, priority) => {
                    self.stats.reads += 1;
                    let is_first_read = !self.was_read[expert.index()];
                    self.was_read[expert.index()] = true;
                    // If the kernel will not say what is cached, a first read assumes that the expert is.
                    let adopt =
                        self.store.is_arena() && is_first_read && self.is_cached(expert) != Some(false);
                    let request = self.store.read_request(self.table.extents(expert), slot, adopt);
                    self.reader.submit(expert.0, request, priority);
                }
                Command::Prioritize(expert) => {
                    let arrived_bytes = self.reader.hurry(expert.0);
                    if let Some(governor) = &mut self.governor {
                        governor.gained(arrived_bytes);
                    }
                }
                Command::Cancel(expert) => {
                    let in_flight_bytes = self.reader.cancel(expert.0);
                    if let Some(governor) = &mut self.governor {
                        governor.lost(in_flight_bytes);
                    }
                }
                Command::Evict(expert) => self.free_pages(expert),
            }
        }
    }

    /// Frees the pages of an expert that loses its slot, with those that it shares with neighbours that have none.
    fn free_pages(&self, expert: ExpertId) {
        let nearby = expert.0.saturating_sub(1)..(expert.0 + 2).min(self.table.grid.count() as u32);
        let unused = nearby.map(ExpertId).filter(|&other| other == expert || !self.policy.has_slot(other));
        let unused_matrices = unused.flat_map(|other| self.table.extents(other).into_array());
        self.store.evict(self.table.extents(expert), unused_matrices);
    }
}
