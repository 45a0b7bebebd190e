//! Carries out promotions, between batches and without ever waiting for one.
//!
//! A promotion holds the expert's host copy while a courier uploads it, and the slot table changes only when the
//! courier reports. Where RAM is short the tiers are exclusive: an expert that arrives gives up its host copy,
//! and one that is demoted is first copied back, if the host has a colder one to make room.

use super::policy::Policy;
use super::promoter::{Promoter, Promotion, VramSlot};
use super::store::Store;
use super::table::{ExpertId, ExpertTable};
use super::vram_slots::VramSlots;
use crate::backend::gpu::{Gpu, MAX_UPLOAD_JOBS, PageLock, UploadJob, UploadWorker};
use crate::error::Result;
use crate::settings::MAX_GPUS;

/// The host's side of a promotion.
pub struct Host<'a> {
    pub policy: &'a mut Policy,
    pub store: &'a Store,
    pub table: &'a ExpertTable,
}

/// Running totals, by card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VramTally {
    /// Choices of an expert that the card held.
    pub uses: [u64; MAX_GPUS],
    pub promotions: [u64; MAX_GPUS],
}

pub struct Vram {
    pub promoter: Promoter,
    pub tally: VramTally,
    moves: Moves,
    /// After the couriers, which copy from what they lock.
    _locks: Vec<PageLock>,
}

struct Moves {
    /// By card, with its promotions under way.
    couriers: Vec<(Option<UploadWorker>, Vec<Promotion>)>,
    exclusive: bool,
}

impl Vram {
    pub fn new(slots: &VramSlots, store: &Store, gpus: &mut [Gpu], exclusive: bool) -> Result<Self> {
        let card = gpus.iter().filter(|gpu| gpu.takes_experts()).find_map(Gpu::card);
        // SAFETY: the pager drops this before its store.
        let (locks, locked) = card.map_or((Vec::new(), 0..0), |card| unsafe { store.page_lock(card) });
        let courier = |gpu: &mut Gpu| {
            Ok((gpu.start_upload_worker(locked.clone())?, Vec::with_capacity(MAX_UPLOAD_JOBS)))
        };
        let moves = Moves { couriers: gpus.iter_mut().map(courier).collect::<Result<_>>()?, exclusive };
        Ok(Self { promoter: Promoter::new(slots), tally: VramTally::default(), moves, _locks: locks })
    }

    pub fn is_exclusive(&self) -> bool {
        self.moves.exclusive
    }

    /// A batch used `expert` `uses` times.
    pub fn used(&mut self, expert: ExpertId, uses: usize) {
        self.promoter.used(expert, uses);
        self.promoter.slot_of(expert).into_iter().for_each(|slot| self.tally.uses[slot.card] += uses as u64);
    }

    /// Takes in what the couriers have done, and sends them out again.
    pub fn advance(&mut self, mut host: Host, gpus: &mut [Gpu]) -> Result<()> {
        let Self { promoter, moves, tally, .. } = self;
        for (card, gpu) in gpus.iter_mut().enumerate() {
            while let Some((tag, result)) = moves.couriers[card].0.as_ref().and_then(UploadWorker::report) {
                result?;
                let under_way = &mut moves.couriers[card].1;
                let at = under_way.iter().position(|each| each.expert.0 == tag).expect("it was sent");
                let promotion = under_way.swap_remove(at);
                if let Some(demoted) = promotion.demoted {
                    host.policy.taken_in(demoted);
                    promoter.vacated(demoted);
                    moves.upload(&host, gpu, promotion)?;
                } else {
                    gpu.set_slot(promotion.expert.index(), Some(promotion.slot.offset))?;
                    promoter.arrived(promotion);
                    host.policy.let_go(promotion.expert, moves.exclusive);
                    tally.promotions[card] += 1;
                }
            }
        }

        let (mut vacated, mut count, mut result) = ([ExpertId(0); MAX_GPUS * MAX_UPLOAD_JOBS], 0, Ok(()));
        promoter.batch_finished(
            &mut host,
            |host| host.policy.heat(),
            |host, promotion| {
                let card = promotion.slot.card;
                if result.is_err()
                    || moves.couriers[card].1.len() == MAX_UPLOAD_JOBS
                    || !host.policy.hold(promotion.expert)
                {
                    return false;
                }
                if !moves.copy_back(host, &gpus[card], promotion) {
                    result = moves.upload(host, &mut gpus[card], promotion);
                    promotion
                        .demoted
                        .into_iter()
                        .for_each(|demoted| (vacated[count], count) = (demoted, count + 1));
                }
                true
            },
        );
        vacated[..count].iter().for_each(|&demoted| promoter.vacated(demoted));
        result
    }
}

impl Moves {
    /// Starts saving the demoted expert to the host, if that is possible and worth it.
    fn copy_back(&mut self, host: &mut Host, gpu: &Gpu, promotion: Promotion) -> bool {
        let wanted = promotion.demoted.filter(|_| self.exclusive && matches!(host.store, Store::Pinned(_)));
        let Some((demoted, slot)) = wanted.and_then(|demoted| Some((demoted, host.policy.take_in(demoted)?)))
        else {
            return false;
        };
        let memory = host.store.memory(host.table.extents(demoted), slot);
        self.send(
            promotion,
            errand_matrices(host.table, gpu, demoted, promotion.slot, memory.into_array()),
            false,
        );
        true
    }

    /// Takes the demoted expert out of the slot table, and starts the upload of the held one.
    fn upload(
        &mut self,
        host: &Host,
        gpu: &mut Gpu,
        promotion @ Promotion { expert, slot, demoted }: Promotion,
    ) -> Result<()> {
        demoted.map_or(Ok(()), |demoted| gpu.set_slot(demoted.index(), None))?;
        let held = host.policy.resident_slot(expert).expect("it is held");
        let memory = host.store.memory(host.table.extents(expert), held);
        self.send(
            Promotion { demoted: None, ..promotion },
            errand_matrices(host.table, gpu, expert, slot, memory.into_array()),
            true,
        );
        Ok(())
    }

    fn send(&mut self, promotion: Promotion, matrices: [(*mut [u8], u64); 3], to_card: bool) {
        let (courier, under_way) = &mut self.couriers[promotion.slot.card];
        under_way.push(promotion);
        let errand = UploadJob { tag: promotion.expert.0, matrices, to_card };
        // SAFETY: the policy gives the host slot to no other expert until it is let go or taken in, and only an
        // arena's slot, which nothing reads before then, is ever written to.
        unsafe { courier.as_ref().expect("a card with slots has a courier").send(errand) };
    }
}

fn errand_matrices(
    table: &ExpertTable,
    gpu: &Gpu,
    expert: ExpertId,
    slot: VramSlot,
    memory: [*mut [u8]; 3],
) -> [(*mut [u8], u64); 3] {
    let addresses = gpu.addresses(slot.offset, table.layer_of(expert).matrices).into_array();
    std::array::from_fn(|matrix| (memory[matrix], addresses[matrix]))
}
