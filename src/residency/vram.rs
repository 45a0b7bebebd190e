//! Carries out promotions, between batches. Decode never waits for one.
//!
//! While a card's upload worker copies an expert, the expert keeps its host slot. The card's slot table changes
//! only when the worker reports that the copy has ended.
//!
//! If RAM cannot hold all experts, the tiers are *exclusive*: an expert that arrives in VRAM gives up its host slot,
//! and one that is demoted is first downloaded, provided that the host has a free slot or a colder expert.
//!
//! A card that reads in place needs no copy: a promoted expert is entered in its slot table at once, and keeps its host
//! slot until it is demoted.

use super::policy::{Policy, Slot};
use super::promoter::{Promoter, Promotion, VramSlot};
use super::store::Store;
use super::table::{ExpertId, ExpertTable};
use super::vram_slots::VramSlots;
use crate::backend::Gated;
use crate::backend::gpu::{Address, Gpu, MAX_UPLOAD_JOBS, PageLock, UploadJob, UploadWorker};
use crate::error::Result;
use crate::settings::MAX_GPUS;

/// The host's side of a promotion.
pub struct Host<'a> {
    pub policy: &'a mut Policy,
    pub store: &'a Store,
    pub table: &'a ExpertTable,
}

impl Host<'_> {
    /// Where a card finds `expert` in the host's memory, if it is resident there and the card can reach it.
    pub fn addresses_for(&self, gpu: &Gpu, expert: ExpertId) -> Option<Gated<Address>> {
        gpu.addresses_in_place(
            self.store.bytes(self.table.extents(expert), self.policy.resident_slot(expert)?),
        )
    }
}

/// Running totals for each card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VramStats {
    /// How often a token chose an expert that the card held.
    pub uses: [u64; MAX_GPUS],
    pub promotions: [u64; MAX_GPUS],
}

pub struct Vram {
    pub promoter: Promoter,
    pub stats: VramStats,
    /// One for each card.
    queues: Vec<JobQueue>,
    is_exclusive: bool,
    /// The experts in a mapped file stay page-locked for the cards that read them in place.
    _mapping_locks: Vec<PageLock>,
}

/// One card's upload worker, and the promotions for which it has a job.
struct JobQueue {
    /// `None` if the card has no slots of its own.
    worker: Option<UploadWorker>,
    /// The job of a promotion that still names a demoted expert is that expert's download.
    in_flight: Vec<Promotion>,
}

impl Vram {
    pub fn new(
        slots: &VramSlots,
        gpus: &mut [Gpu],
        is_exclusive: bool,
        mapping_locks: Vec<PageLock>,
    ) -> Result<Self> {
        let mut queues = Vec::new();
        for gpu in gpus {
            let worker = gpu.start_upload_worker()?;
            queues.push(JobQueue { worker, in_flight: Vec::with_capacity(MAX_UPLOAD_JOBS) });
        }
        let promoter = Promoter::new(slots);
        Ok(Self {
            promoter,
            stats: VramStats::default(),
            queues,
            is_exclusive,
            _mapping_locks: mapping_locks,
        })
    }

    pub fn is_exclusive(&self) -> bool {
        self.is_exclusive
    }

    /// Event: a batch used `expert` `uses` times.
    pub fn used(&mut self, expert: ExpertId, uses: usize) {
        self.promoter.used(expert, uses);
        if let Some(slot) = self.promoter.slot_of(expert) {
            self.stats.uses[slot.card] += uses as u64;
        }
    }

    /// Applies the jobs that have finished, and starts the promotions that the last batch has earned.
    pub fn advance(&mut self, mut host: Host, gpus: &mut [Gpu]) -> Result<()> {
        self.promoter.batch_finished(host.policy.heat());
        self.start_promotions(&mut host, gpus)?;
        gpus.iter_mut().try_for_each(Gpu::publish_slots)
    }

    /// Goes on with promotions until none is left.
    pub fn settle(&mut self, mut host: Host, gpus: &mut [Gpu]) -> Result<()> {
        self.start_promotions(&mut host, gpus)?;
        while let Some(card) = self.busy_card() {
            self.wait_for_a_job(&mut host, card, &mut gpus[card])?;
            self.start_promotions(&mut host, gpus)?;
        }
        gpus.iter_mut().try_for_each(Gpu::publish_slots)
    }

    /// Takes the first `pages` of each card's KV pool back. The experts there are dropped, not saved.
    pub fn reclaim(&mut self, pages: usize, mut host: Host, gpus: &mut [Gpu]) -> Result<()> {
        for (card, gpu) in gpus.iter_mut().enumerate() {
            let Some(bytes) = self.promoter.lent_within(card, pages) else { continue };
            while self.queues[card].in_flight.iter().any(|promotion| promotion.slot.offset < bytes) {
                self.wait_for_a_job(&mut host, card, gpu)?;
            }
            self.promoter.reclaim(card, bytes, |expert| gpu.set_slot(expert.index(), None));
            gpu.publish_slots()?;
        }
        Ok(())
    }

    /// Downloads the experts that only a card has, the hottest first, as far as the host has free slots or colder
    /// experts. The cards keep them too.
    pub fn save(&mut self, mut host: Host, gpus: &mut [Gpu]) -> Result<()> {
        self.settle_jobs(&mut host, gpus)?;
        let ids = host.table.grid.ids();
        let mut held: Vec<_> =
            ids.filter_map(|expert| Some((expert, self.promoter.slot_of(expert)?))).collect();
        let heat = host.policy.heat();
        held.sort_by(|a, b| heat.score(b.0).total_cmp(&heat.score(a.0)));
        for (expert, slot) in held {
            let demotion = Promotion { expert, slot, demoted: Some(expert) };
            if self.start_download(&mut host, &gpus[slot.card], demotion) {
                self.queues[slot.card].next_finished(true)?;
                host.policy.download_finished(expert);
            }
        }
        Ok(())
    }

    /// Waits for the promotions that are under way, and starts no others.
    fn settle_jobs(&mut self, host: &mut Host, gpus: &mut [Gpu]) -> Result<()> {
        while let Some(card) = self.busy_card() {
            self.wait_for_a_job(host, card, &mut gpus[card])?;
        }
        Ok(())
    }

    /// The first card that has a promotion under way.
    fn busy_card(&self) -> Option<usize> {
        self.queues.iter().position(|queue| !queue.in_flight.is_empty())
    }

    fn wait_for_a_job(&mut self, host: &mut Host, card: usize, gpu: &mut Gpu) -> Result<()> {
        let promotion = self.queues[card].next_finished(true)?.expect("a worker reports each of its jobs");
        self.job_finished(host, gpu, promotion)
    }

    fn start_promotions(&mut self, host: &mut Host, gpus: &mut [Gpu]) -> Result<()> {
        for (card, gpu) in gpus.iter_mut().enumerate() {
            while let Some(promotion) = self.queues[card].next_finished(false)? {
                self.job_finished(host, gpu, promotion)?;
            }
        }
        while let Some(promotion) = self.promoter.next_promotion(host.policy.heat()) {
            let card = promotion.slot.card;
            if self.promoter.is_in_place(card) {
                self.promote_in_place(host, &mut gpus[card], promotion)?;
                continue;
            }
            if self.queues[card].in_flight.len() == MAX_UPLOAD_JOBS {
                self.promoter.postponed(promotion);
                break;
            }
            if host.policy.begin_upload(promotion.expert) {
                self.promoter.started(promotion);
                if !self.start_download(host, &gpus[card], promotion) {
                    self.start_upload(host, &mut gpus[card], promotion)?;
                }
            }
        }
        Ok(())
    }

    /// Ends one of warmup's promotions, whose expert the host has read and holds for the card.
    pub fn enter_in_place(&mut self, host: Host, gpu: &mut Gpu, promotion: Promotion) {
        if let Some(addresses) = host.addresses_for(gpu, promotion.expert) {
            gpu.set_slot(promotion.expert.index(), Some(addresses));
            self.promoter.arrived(promotion);
        } else {
            host.policy.release_from_card(promotion.expert);
            self.promoter.cancelled(promotion);
        }
    }

    fn promote_in_place(&mut self, host: &mut Host, gpu: &mut Gpu, promotion: Promotion) -> Result<()> {
        let Promotion { expert, slot, demoted } = promotion;
        let Some(addresses) = host.addresses_for(gpu, expert) else { return Ok(()) };
        if let Some(demoted) = demoted {
            // Another expert may be read into its slot from now on, and a batch of prefill may still be running.
            gpu.drain()?;
            gpu.set_slot(demoted.index(), None);
            self.promoter.vacated(demoted);
            host.policy.release_from_card(demoted);
        }
        self.promoter.started(promotion);
        host.policy.hold_for_card(expert);
        gpu.set_slot(expert.index(), Some(addresses));
        self.promoter.arrived(promotion);
        self.stats.promotions[slot.card] += 1;
        Ok(())
    }

    fn job_finished(&mut self, host: &mut Host, gpu: &mut Gpu, promotion: Promotion) -> Result<()> {
        let Promotion { expert, slot, demoted } = promotion;
        if let Some(demoted) = demoted {
            host.policy.download_finished(demoted);
            return self.start_upload(host, gpu, promotion);
        }
        gpu.set_slot(expert.index(), Some(gpu.addresses(slot.offset, host.table.layer_of(expert).matrices)));
        self.promoter.arrived(promotion);
        host.policy.upload_finished(expert);
        if self.is_exclusive {
            host.policy.evict(expert);
        }
        self.stats.promotions[slot.card] += 1;
        Ok(())
    }

    /// Starts saving the demoted expert to the host, if that is possible and worth it. Returns whether it did.
    fn start_download(&mut self, host: &mut Host, gpu: &Gpu, promotion: Promotion) -> bool {
        if self.is_exclusive
            && host.store.is_arena()
            && let Some(demoted) = promotion.demoted
            && let Some(host_slot) = host.policy.begin_download(demoted)
        {
            let matrices = job_matrices(host, gpu, demoted, host_slot, promotion.slot);
            self.queues[promotion.slot.card].submit(host.store, promotion, matrices, false);
            return true;
        }
        false
    }

    /// Takes the demoted expert out of the card's slot table, and starts uploading the promoted one.
    fn start_upload(&mut self, host: &Host, gpu: &mut Gpu, promotion: Promotion) -> Result<()> {
        let Promotion { expert, slot, demoted } = promotion;
        if let Some(demoted) = demoted {
            gpu.set_slot(demoted.index(), None);
            gpu.publish_slots()?;
            self.promoter.vacated(demoted);
        }
        let host_slot = host.policy.resident_slot(expert).expect("it keeps its slot during the upload");
        let matrices = job_matrices(host, gpu, expert, host_slot, slot);
        self.queues[slot.card].submit(host.store, Promotion { demoted: None, ..promotion }, matrices, true);
        Ok(())
    }
}

impl JobQueue {
    fn submit(
        &mut self,
        store: &Store,
        promotion: Promotion,
        matrices: [(*mut [u8], u64); 3],
        to_card: bool,
    ) {
        self.in_flight.push(promotion);
        let worker = self.worker.as_ref().expect("a card with slots has an upload worker");
        // SAFETY: the matrices lie in the store's memory, which its owner keeps mapped. The policy gives the host slot
        // to no other expert until it is told that the copy has finished.
        // A download writes only to an arena's slot, which nothing reads before then.
        unsafe { worker.submit(UploadJob { tag: promotion.expert.0, matrices, to_card }, store.owner()) };
    }

    /// A promotion whose job has finished, if there is one. With `waits`, a job must be under way.
    fn next_finished(&mut self, waits: bool) -> Result<Option<Promotion>> {
        let Some((tag, result)) = self.worker.as_ref().and_then(|worker| worker.report(waits)) else {
            return Ok(None);
        };
        let position = self.in_flight.iter().position(|promotion| promotion.expert.0 == tag);
        let promotion =
            self.in_flight.swap_remove(position.expect("a worker reports only the jobs that it was given"));
        result.map(|()| Some(promotion))
    }
}

/// Pairs the host memory of each of an expert's matrices with its address on the card.
fn job_matrices(
    host: &Host,
    gpu: &Gpu,
    expert: ExpertId,
    host_slot: Slot,
    slot: VramSlot,
) -> [(*mut [u8], u64); 3] {
    let memory = host.store.memory(host.table.extents(expert), host_slot).into_array();
    let addresses = gpu.addresses(slot.offset, host.table.layer_of(expert).matrices).into_array();
    std::array::from_fn(|matrix| (memory[matrix], addresses[matrix]))
}
