//! Which experts live in VRAM, and on which card. Like the host's policy it has no clock, thread or card in it,
//! and it ranks by the same heat.
//!
//! An expert that missed takes a free slot, or that of one whose decayed count of uses it leads by a margin.
//! Swaps spend a credit that grows with the bytes used, which bounds the traffic whatever the routing does.

use super::heat::Heat;
use super::table::{ExpertId, Grid};
use super::victims::Victims;
use super::vram_slots::VramSlots;

/// The lead, in uses, for which an expert displaces another.
const HYSTERESIS_USES: f64 = 1.5;
/// In choosing a card, these count as so many uses of the expert that would leave: not being the layer's own
/// card, and having all of the recent load.
const GUEST_USES: f64 = 1.0;
const LOAD_USES: f64 = 1.0;
/// Of the bytes that tokens use, the share that swaps may move.
const TRAFFIC_SHARE: f64 = 0.025;
/// The credit at the start and at most, in experts of the largest size.
const FIRST_CREDIT: f64 = 4.0;
const MOST_CREDIT: f64 = 256.0;
/// What remains of the load after each batch.
const LOAD_DECAY: f64 = 0.97;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VramSlot {
    pub card: usize,
    /// In bytes, among the card's slots.
    pub offset: u64,
}

/// Answered by [`Promoter::vacated`] if there is an expert to demote, and then by [`Promoter::arrived`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Promotion {
    pub expert: ExpertId,
    pub slot: VramSlot,
    /// It stays usable until the slot is vacated.
    pub demoted: Option<ExpertId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Seat {
    None,
    /// It missed in this batch.
    Wished,
    Promised,
    Taken(VramSlot),
}

pub struct Promoter {
    slots: VramSlots,
    seats: Vec<Seat>,
    /// These two have an entry for each card and class.
    free: Vec<Vec<u64>>,
    victims: Victims,
    wishes: Vec<ExpertId>,
    /// By card: uses served, decayed.
    loads: Vec<f64>,
    credit_bytes: f64,
}

impl Promoter {
    /// An upper bound on what the tables take for each expert.
    pub const BYTES_PER_EXPERT: u64 = 64;

    pub fn new(slots: &VramSlots) -> Self {
        let (mut free, experts) = (Vec::new(), slots.grid.count());
        for counts in &slots.counts {
            let mut end = 0;
            for (&count, class) in counts.iter().zip(&slots.classes) {
                free.push(
                    (0..count as u64).rev().map(|index| end + index * class.slot_bytes).collect::<Vec<_>>(),
                );
                end += count as u64 * class.slot_bytes;
            }
        }
        Self {
            seats: vec![Seat::None; experts],
            victims: Victims::new(experts, free.iter().map(Vec::len)),
            free,
            wishes: Vec::with_capacity(experts),
            loads: vec![0.0; slots.counts.len()],
            credit_bytes: FIRST_CREDIT * largest_bytes(slots),
            slots: slots.clone(),
        }
    }

    pub fn grid(&self) -> Grid {
        self.slots.grid
    }

    pub fn slot_of(&self, expert: ExpertId) -> Option<VramSlot> {
        if let Seat::Taken(slot) = self.seats[expert.index()] { Some(slot) } else { None }
    }

    fn class_of(&self, expert: ExpertId) -> usize {
        self.slots.class_by_layer[self.grid().layer_of(expert)]
    }

    fn pool(&self, card: usize, expert: ExpertId) -> usize {
        card * self.slots.classes.len() + self.class_of(expert)
    }

    fn bytes_of(&self, expert: ExpertId) -> f64 {
        self.slots.classes[self.class_of(expert)].expert_bytes as f64
    }

    /// Event: a batch used `expert` `uses` times.
    pub fn used(&mut self, expert: ExpertId, uses: usize) {
        self.credit_bytes += TRAFFIC_SHARE * uses as f64 * self.bytes_of(expert);
        match self.seats[expert.index()] {
            Seat::Taken(slot) => self.loads[slot.card] += uses as f64,
            Seat::None => {
                self.seats[expert.index()] = Seat::Wished;
                self.wishes.push(expert);
            }
            Seat::Wished | Seat::Promised => {}
        }
    }

    /// Event: a batch is over. Offers promotions to `start`, the hottest first, which says whether it takes each.
    pub fn batch_finished<C>(
        &mut self,
        context: &mut C,
        heat: impl Fn(&C) -> &Heat,
        mut start: impl FnMut(&mut C, Promotion) -> bool,
    ) {
        self.credit_bytes = self.credit_bytes.min(MOST_CREDIT * largest_bytes(&self.slots));
        self.loads.iter_mut().for_each(|load| *load *= LOAD_DECAY);
        self.wishes.sort_unstable_by(|&a, &b| heat(context).level(a).total_cmp(&heat(context).level(b)));
        while let Some(expert) = self.wishes.pop() {
            self.seats[expert.index()] = Seat::None;
            if let Some(promotion) = self.propose(expert, heat(context))
                && start(context, promotion)
            {
                self.promise(promotion);
            }
        }
    }

    fn propose(&mut self, expert: ExpertId, heat: &Heat) -> Option<Promotion> {
        let (cards, all_load) =
            (self.slots.layers[self.grid().layer_of(expert)], self.loads.iter().sum::<f64>());
        let mut best: Option<(f64, Promotion)> = None;
        for card in (0..self.loads.len()).filter(|&card| cards.allows(card)) {
            let pool = self.pool(card, expert);
            let (loss, offset, demoted) = match self.free[pool].last() {
                // Better than displacing any expert.
                Some(&offset) => (-GUEST_USES - LOAD_USES, offset, None),
                None if self.credit_bytes < self.bytes_of(expert) => continue,
                None => match self.coldest(pool, heat) {
                    Some((victim, slot)) if heat.uses(expert) >= heat.uses(victim) + HYSTERESIS_USES => {
                        (heat.uses(victim), slot.offset, Some(victim))
                    }
                    _ => continue,
                },
            };
            let guest = if cards.own == Some(card) { 0.0 } else { GUEST_USES };
            let cost = loss + guest + LOAD_USES * self.loads[card] / all_load.max(1.0);
            if best.is_none_or(|best| cost < best.0) {
                best = Some((cost, Promotion { expert, slot: VramSlot { card, offset }, demoted }));
            }
        }
        best.map(|best| best.1)
    }

    /// A level only ever rises, so the heap is brought up to date only at its top.
    fn coldest(&mut self, pool: usize, heat: &Heat) -> Option<(ExpertId, VramSlot)> {
        loop {
            let (level, expert) = self.victims.coldest(pool)?;
            if level == heat.level(expert) {
                return Some((expert, self.slot_of(expert)?));
            }
            self.victims.remove(pool, expert);
            self.victims.insert(pool, expert, heat.level(expert));
        }
    }

    fn promise(&mut self, Promotion { expert, slot, demoted }: Promotion) {
        let pool = self.pool(slot.card, expert);
        self.seats[expert.index()] = Seat::Promised;
        match demoted {
            Some(victim) => {
                self.victims.remove(pool, victim);
                self.credit_bytes -= self.bytes_of(expert);
            }
            None => _ = self.free[pool].pop(),
        }
    }

    /// Event: the demoted expert has left the slot table.
    pub fn vacated(&mut self, demoted: ExpertId) {
        self.seats[demoted.index()] = Seat::None;
    }

    /// Event: the expert is in its slot, and in the slot table.
    pub fn arrived(&mut self, Promotion { expert, slot, .. }: Promotion) {
        self.seats[expert.index()] = Seat::Taken(slot);
        self.victims.insert(self.pool(slot.card, expert), expert, f64::NEG_INFINITY);
    }

    /// Event: warmup fills the free slots with the first of `ranking` that there are slots for.
    pub fn seat(&mut self, ranking: &[ExpertId]) -> Vec<Promotion> {
        let (grid, cards) = (self.grid(), self.loads.len());
        let mut room: Vec<usize> = vec![0; self.slots.classes.len()];
        self.free.iter().zip((0..room.len()).cycle()).for_each(|(free, class)| room[class] += free.len());
        let is_candidate = |&&expert: &&ExpertId| {
            self.seats[expert.index()] == Seat::None && self.slots.layers[grid.layer_of(expert)].allowed != 0
        };
        let (chosen, others): (Vec<ExpertId>, Vec<_>) =
            ranking.iter().filter(is_candidate).partition(|&&expert| {
                let room = &mut room[self.class_of(expert)];
                room.checked_sub(1).map(|left| *room = left).is_some()
            });

        // Own cards first, so that no guest takes such a place. The others fill what restrictions left empty.
        let mut promotions = Vec::new();
        for (experts, own_only) in [(&chosen, true), (&chosen, false), (&others, false)] {
            for &expert in experts {
                let layer = self.slots.layers[grid.layer_of(expert)];
                let is_open = |&card: &usize| layer.allows(card) && (!own_only || layer.own == Some(card));
                let emptiest =
                    (0..cards).filter(is_open).max_by_key(|&card| self.free[self.pool(card, expert)].len());
                if let Some(card) = emptiest.filter(|_| self.seats[expert.index()] == Seat::None)
                    && let Some(&offset) = self.free[self.pool(card, expert)].last()
                {
                    promotions.push(Promotion { expert, slot: VramSlot { card, offset }, demoted: None });
                    self.promise(promotions[promotions.len() - 1]);
                }
            }
        }
        promotions
    }
}

fn largest_bytes(slots: &VramSlots) -> f64 {
    slots.classes.last().map_or(0.0, |class| class.expert_bytes as f64)
}
