//! Decides which experts the host keeps. It is a state machine from events to commands, with no clock, thread or
//! file in it.
//!
//! An expert that compute wants is *leased* until it is released. An expert can be evicted only if it is resident
//! and has no claim on it, and [`Victims`] says which goes first. The cost of an event is logarithmic in the number of a
//! layer's experts, and that of an eviction also linear in the number of layers.

use std::collections::VecDeque;

use super::heat::{Counts, Heat};
use super::slots::Slots;
use super::table::{ExpertId, Grid};
use super::victims::Victims;
use crate::storage::Priority;

/// A layer's misses stream through a ring of at most this many slots, or top-k if that is more. The limit keeps
/// prefill, which uses nearly every expert once, from evicting the hot ones.
const RING_SLOTS: usize = 16;
/// A single token's misses take at most one slot in so many at once, since each displaces a hotter expert. They always
/// get two: one in use, and one being read.
const TOKEN_RING_DIVISOR: usize = 24;
/// The most reads into free slots that are under way at once.
const MAX_FILLING_READS: usize = 96;
/// A preload counts as this many uses. That ranks what warmup chose above the experts that were never used, so that
/// a pass over all experts evicts only those.
const PRELOAD_USES: f64 = 1e-6;

/// The number of a host slot, counted over all size classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Read the expert into the slot, and answer with [`Policy::read_finished`].
    Read(ExpertId, Slot, Priority),
    /// Raise the priority of this expert's read, since compute now waits for it.
    Prioritize(ExpertId),
    /// Stop this expert's read, since its prediction was wrong. The read must still be answered.
    Cancel(ExpertId),
    /// The expert no longer has a slot.
    Evict(ExpertId),
}

/// Where an expert was when the router chose it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Resident,
    /// It is resident only because it was prefetched for this very use.
    Prefetched,
    Missing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Location {
    Disk,
    /// On its way into the slot, from the disk or from a card.
    Loading(Slot),
    Resident(Slot),
}

/// Why an expert may not be evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Claim {
    None,
    /// It is prefetched for the next layer, which is predicted to choose it.
    Predicted,
    /// It is prefetched for a later layer of this batch, which is known to choose it.
    Expected,
    /// It is read ahead, or kept, for a long batch that has yet to reach it.
    Ahead,
    Leased,
    /// It is leased, and was read for this use. It counts against the ring.
    Streamed,
}

pub struct Policy {
    grid: Grid,
    heat: Heat,
    class_by_layer: Vec<usize>,

    // These have an entry for each expert.
    locations: Vec<Location>,
    claims: Vec<Claim>,
    /// Whether a card is copying it, or reads it in place.
    is_held_for_card: Vec<bool>,

    // These have an entry for each size class.
    /// The slots, without those of the experts that a card reads in place.
    slot_counts: Vec<usize>,
    /// How many slots are in use by copies to and from the cards.
    copying_counts: Vec<usize>,
    free_slots: Vec<Vec<Slot>>,

    evictable: Victims,
    /// What the layer that is being routed has chosen so far, if its batch is one token.
    token_choices: Vec<ExpertId>,
    /// Whether the layer that was routed last had a single token.
    is_one_token: bool,
    /// Leased experts that have no slot yet.
    waiting: VecDeque<ExpertId>,
    /// Leased experts that are resident, and that compute has yet to take.
    ready: VecDeque<ExpertId>,
    /// Experts that are prefetched for a layer that has not been routed yet.
    prefetched: Vec<ExpertId>,
    /// Experts that warmup wants, and whose reads have not started.
    preloads: VecDeque<ExpertId>,
    /// A batch's uses, which count only at its end. If they counted at once, the experts of its first layers would
    /// look hotter than all those that it is about to need.
    batch_uses: Vec<(ExpertId, u32)>,
    /// How many experts have a [`Claim::Streamed`], and how many a [`Claim::Ahead`].
    streamed_count: usize,
    ahead_count: usize,
    reads_in_flight: usize,
    commands: VecDeque<Command>,
}

impl Policy {
    /// An upper bound on what its tables and the pager's take for each expert.
    pub const BYTES_PER_EXPERT: u64 = 104;

    pub fn new(slots: &Slots, counts: Counts) -> Self {
        let grid = slots.grid;
        let slot_counts: Vec<_> = slots.classes.iter().map(|class| class.slots).collect();
        Self {
            grid,
            heat: Heat::new(grid, counts),
            class_by_layer: slots.class_by_layer(),
            locations: vec![Location::Disk; grid.count()],
            claims: vec![Claim::None; grid.count()],
            is_held_for_card: vec![false; grid.count()],
            copying_counts: vec![0; slot_counts.len()],
            free_slots: slots.numbers().into_iter().map(|numbers| numbers.map(Slot).collect()).collect(),
            evictable: Victims::new(
                grid,
                slots.classes.iter().map(|class| class.layers.clone()).collect(),
                !slots.holds_all(),
            ),
            is_one_token: false,
            token_choices: Vec::with_capacity(grid.per_layer),
            slot_counts,
            waiting: VecDeque::with_capacity(grid.per_layer),
            ready: VecDeque::with_capacity(grid.per_layer),
            prefetched: Vec::with_capacity(grid.per_layer),
            preloads: VecDeque::new(),
            batch_uses: Vec::with_capacity(grid.count()),
            streamed_count: 0,
            ahead_count: 0,
            reads_in_flight: 0,
            commands: VecDeque::with_capacity(4 * grid.per_layer + 8 * MAX_FILLING_READS),
        }
    }

    pub fn heat(&self) -> &Heat {
        &self.heat
    }

    /// Event: what has been used so far is to count for less than what comes next.
    pub fn fade_heat(&mut self) {
        self.heat.fade();
    }

    pub fn resident_slot(&self, expert: ExpertId) -> Option<Slot> {
        if let Location::Resident(slot) = self.locations[expert.index()] { Some(slot) } else { None }
    }

    /// Whether `expert` is resident or on its way.
    pub fn has_slot(&self, expert: ExpertId) -> bool {
        self.locations[expert.index()] != Location::Disk
    }

    pub fn next_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    /// Hands compute the next leased expert that is resident.
    pub fn next_ready(&mut self) -> Option<(ExpertId, Slot)> {
        let expert = self.ready.pop_front()?;
        Some((expert, self.resident_slot(expert)?))
    }

    /// Hands compute this leased expert, if it is resident by now.
    pub fn take_ready(&mut self, expert: ExpertId) -> Option<Slot> {
        self.ready.remove(self.ready.iter().position(|&ready| ready == expert)?);
        self.resident_slot(expert)
    }

    pub fn is_leased(&self, expert: ExpertId) -> bool {
        matches!(self.claims[expert.index()], Claim::Leased | Claim::Streamed)
    }

    /// The first of `candidates`, in their order, that would fit if all slots were free.
    pub fn those_that_fit(&self, candidates: impl Iterator<Item = ExpertId>) -> Vec<ExpertId> {
        let mut slots_left = self.slot_counts.clone();
        let mut fitting = Vec::new();
        for expert in candidates {
            let class = self.class_of(expert);
            if slots_left[class] > 0 {
                slots_left[class] -= 1;
                fitting.push(expert);
            }
        }
        fitting
    }

    /// Event: a batch of `tokens` used `expert` `uses` times.
    pub fn used(&mut self, expert: ExpertId, uses: usize, tokens: usize) {
        match tokens {
            1 => {
                self.update_score(expert, |heat| heat.record(expert, 1, 1));
                self.token_choices.push(expert);
            }
            _ => self.batch_uses.push((expert, uses as u32)),
        }
    }

    /// Event: a batch has gone through all layers.
    pub fn batch_finished(&mut self, tokens: usize) {
        self.end_prefetches(Claim::Expected);
        self.heat.advance(tokens);
        self.count_uses(tokens);
    }

    /// Event: a batch has gone through the MTP block. No heat decays, since the model has yet to see its tokens.
    pub fn count_uses(&mut self, tokens: usize) {
        while let Some((expert, uses)) = self.batch_uses.pop() {
            self.update_score(expert, |heat| heat.record(expert, uses as usize, tokens));
        }
    }

    /// Event: the router chose `expert`. [`layer_routed`](Self::layer_routed) must follow the layer's last lease.
    pub fn lease(&mut self, expert: ExpertId) -> Found {
        let earlier_claim = std::mem::replace(&mut self.claims[expert.index()], Claim::Leased);
        self.ahead_count -= usize::from(earlier_claim == Claim::Ahead);
        match self.locations[expert.index()] {
            Location::Resident(_) => {
                self.evictable.remove(expert);
                self.ready.push_back(expert);
                let was_prefetched = matches!(earlier_claim, Claim::Predicted | Claim::Expected);
                if was_prefetched { Found::Prefetched } else { Found::Resident }
            }
            Location::Loading(_) => {
                self.commands.push_back(Command::Prioritize(expert));
                Found::Missing
            }
            Location::Disk => {
                self.waiting.push_back(expert);
                Found::Missing
            }
        }
    }

    /// Event: the layer has leased all its experts, so any other prediction for it was wrong.
    pub fn layer_routed(&mut self, layer: usize) {
        self.evictable.layer_routed(layer, &self.token_choices, &self.heat);
        self.is_one_token = !self.token_choices.is_empty();
        self.token_choices.clear();
        self.end_prefetches(Claim::Predicted);
        self.start_reads();
    }

    /// Cancels the prefetches that still have a claim of this kind. Only those for later layers stay on the list.
    fn end_prefetches(&mut self, kind: Claim) {
        for index in (0..self.prefetched.len()).rev() {
            let expert = self.prefetched[index];
            if self.claims[expert.index()] == kind {
                if let Location::Loading(_) = self.locations[expert.index()] {
                    self.commands.push_back(Command::Cancel(expert));
                }
                self.drop_claim(expert);
            }
        }
        self.prefetched.retain(|expert| self.claims[expert.index()] == Claim::Expected);
    }

    /// Event: the next layer is predicted to choose `expert`. It may evict only an expert that is colder than it
    /// would be after that use.
    pub fn predicted(&mut self, expert: ExpertId, priority: Priority) {
        self.prefetch(expert, priority, self.heat.score_with(expert, 1.0), Claim::Predicted);
    }

    /// Event: a later layer of this batch is known to choose `expert`.
    pub fn expected(&mut self, expert: ExpertId) {
        self.prefetch(expert, Priority::Expected, f64::INFINITY, Claim::Expected);
    }

    fn prefetch(&mut self, expert: ExpertId, priority: Priority, score: f64, claim: Claim) {
        if self.locations[expert.index()] == Location::Disk
            && self.prefetched.len() < self.most_claims(expert)
            && self.start_read(expert, priority, score)
        {
            self.claims[expert.index()] = claim;
            self.prefetched.push(expert);
        }
    }

    /// Event: a long batch will need `expert`. Returns whether it is now kept or being read for that. Such experts
    /// take up to a layer's worth of slots, and at most a quarter of them.
    pub fn read_ahead(&mut self, expert: ExpertId) -> bool {
        let class = self.class_of(expert);
        if self.claims[expert.index()] != Claim::None {
            return true;
        }
        if self.ahead_count >= self.grid.per_layer.min(self.slot_counts[class] / 4) {
            return false;
        }
        if self.has_slot(expert) {
            self.evictable.remove(expert);
        } else if self.reads_in_flight >= MAX_FILLING_READS
            || !self.start_read(expert, Priority::Expected, f64::INFINITY)
        {
            return false;
        }
        self.claims[expert.index()] = Claim::Ahead;
        self.ahead_count += 1;
        true
    }

    /// Event: the long batch does not need `expert` after all.
    pub fn pass_over(&mut self, expert: ExpertId) {
        if self.claims[expert.index()] == Claim::Ahead {
            self.drop_claim(expert);
        }
    }

    /// How many experts of this one's size can be leased one after another, without any being released.
    pub fn most_leases(&self, expert: ExpertId) -> usize {
        self.most_claims(expert).max(1)
    }

    /// How many slots of this expert's size prefetches or a long batch's leases may take. It is the ring's worth, and
    /// at most a quarter of them.
    fn most_claims(&self, expert: ExpertId) -> usize {
        self.ring_slots(expert).min(self.slot_counts[self.class_of(expert)] / 4)
    }

    /// Event: a long batch of `tokens`, whose decay has been applied, used `expert` `uses` times.
    pub fn used_by_long_batch(&mut self, expert: ExpertId, uses: usize, tokens: usize) {
        self.update_score(expert, |heat| heat.record(expert, uses, tokens));
    }

    /// Event: warmup wants these experts, in this order. They take free slots, or those of colder experts.
    pub fn preload(&mut self, experts: &[ExpertId]) {
        for &expert in experts {
            self.update_score(expert, |heat| heat.add_uses(expert, PRELOAD_USES));
        }
        self.preloads.extend(experts);
        self.start_reads();
    }

    /// Event, before any other: these experts are in these slots already, since an earlier load has kept them.
    pub fn adopt(&mut self, experts: &[(ExpertId, Slot)]) {
        let mut is_taken = vec![false; self.slot_counts.iter().sum()];
        for &(expert, slot) in experts {
            is_taken[slot.0 as usize] = true;
            self.locations[expert.index()] = Location::Resident(slot);
            self.drop_claim(expert);
        }
        for slots in &mut self.free_slots {
            slots.retain(|slot| !is_taken[slot.0 as usize]);
        }
    }

    /// Event: a read has ended. If it failed or was cancelled, the expert loses its slot and any lease.
    pub fn read_finished(&mut self, expert: ExpertId, succeeded: bool) {
        let Location::Loading(slot) = self.locations[expert.index()] else {
            unreachable!("only a read that was started can finish")
        };
        self.reads_in_flight -= 1;
        if succeeded {
            self.locations[expert.index()] = Location::Resident(slot);
            match self.claims[expert.index()] {
                Claim::Leased | Claim::Streamed => self.ready.push_back(expert),
                Claim::Predicted | Claim::Expected | Claim::Ahead => {}
                Claim::None => self.drop_claim(expert),
            }
        } else {
            let class = self.class_of(expert);
            self.locations[expert.index()] = Location::Disk;
            self.free_slots[class].push(slot);
            self.drop_claim(expert);
        }
        self.start_reads();
    }

    /// Event: compute is done with `expert`.
    pub fn release(&mut self, expert: ExpertId) {
        self.drop_claim(expert);
        self.start_reads();
    }

    /// Event, between batches: a card wants to upload `expert`. Returns whether it may, in which case the expert
    /// keeps its slot until [`upload_finished`](Self::upload_finished).
    pub fn begin_upload(&mut self, expert: ExpertId) -> bool {
        let class = self.class_of(expert);
        if !self.has_slot_for_a_copy(class) || !self.evictable.remove(expert) {
            return false;
        }
        self.is_held_for_card[expert.index()] = true;
        self.copying_counts[class] += 1;
        true
    }

    /// Event, between batches: the card has `expert`, so the host may evict it again.
    pub fn upload_finished(&mut self, expert: ExpertId) {
        let class = self.class_of(expert);
        self.is_held_for_card[expert.index()] = false;
        self.copying_counts[class] -= 1;
        self.drop_claim(expert);
    }

    /// Event: a card is demoting `expert`. If it is worth a host slot, this returns the slot to download it into.
    /// It must be neither leased nor predicted until [`download_finished`](Self::download_finished).
    pub fn begin_download(&mut self, expert: ExpertId) -> Option<Slot> {
        let class = self.class_of(expert);
        if self.locations[expert.index()] != Location::Disk || !self.has_slot_for_a_copy(class) {
            return None;
        }
        let slot = self.take_slot(class, self.heat.score(expert))?;
        self.locations[expert.index()] = Location::Loading(slot);
        self.copying_counts[class] += 1;
        Some(slot)
    }

    /// Event, between batches: the demoted `expert` is in its host slot.
    pub fn download_finished(&mut self, expert: ExpertId) {
        let Location::Loading(slot) = self.locations[expert.index()] else {
            unreachable!("only a download that was begun can finish")
        };
        let class = self.class_of(expert);
        self.locations[expert.index()] = Location::Resident(slot);
        self.copying_counts[class] -= 1;
        self.drop_claim(expert);
    }

    /// Event, between batches: a card will read `expert` in place. Once it is resident, it keeps its slot until
    /// [`release_from_card`](Self::release_from_card).
    pub fn hold_for_card(&mut self, expert: ExpertId) {
        let class = self.class_of(expert);
        self.evictable.remove(expert);
        self.is_held_for_card[expert.index()] = true;
        self.slot_counts[class] -= 1;
    }

    /// Event, between batches: no card reads `expert` in place any more, so the host may evict it again.
    pub fn release_from_card(&mut self, expert: ExpertId) {
        let class = self.class_of(expert);
        self.is_held_for_card[expert.index()] = false;
        self.slot_counts[class] += 1;
        self.drop_claim(expert);
    }

    /// Copies may use only half of a class's slots, so that compute never has to wait for one.
    fn has_slot_for_a_copy(&self, class: usize) -> bool {
        self.copying_counts[class] < self.slot_counts[class] / 2
    }

    /// Event: the host no longer needs `expert`. Its slot becomes free, unless the expert is in use.
    pub fn evict(&mut self, expert: ExpertId) {
        let class = self.class_of(expert);
        if let Some(slot) = self.take_slot_of(expert) {
            self.free_slots[class].push(slot);
        }
    }

    /// Event: the batch failed, so all its claims are dropped. The reads that are under way still finish.
    pub fn abandon(&mut self) {
        for expert in self.grid.ids() {
            if self.claims[expert.index()] != Claim::None {
                self.drop_claim(expert);
            }
        }
        self.waiting.clear();
        self.ready.clear();
        self.prefetched.clear();
        self.preloads.clear();
        self.batch_uses.clear();
        self.token_choices.clear();
    }

    fn class_of(&self, expert: ExpertId) -> usize {
        self.class_by_layer[self.grid.layer_of(expert)]
    }

    fn ring_slots(&self, expert: ExpertId) -> usize {
        RING_SLOTS.min(self.slot_counts[self.class_of(expert)] / 8).max(self.grid.top_k)
    }

    /// How many of a layer's misses may have a slot at once, where each must evict for it.
    fn streaming_slots(&self, expert: ExpertId) -> usize {
        let for_one_token = (self.slot_counts[self.class_of(expert)] / TOKEN_RING_DIVISOR).max(2);
        self.ring_slots(expert).min(if self.is_one_token { for_one_token } else { usize::MAX })
    }

    /// Changes an expert's heat, and its place in the eviction order with it.
    fn update_score(&mut self, expert: ExpertId, change: impl FnOnce(&mut Heat)) {
        change(&mut self.heat);
        self.evictable.update(expert, &self.heat);
    }

    /// Clears an expert's claim, and makes it evictable if it is resident and no card needs it.
    fn drop_claim(&mut self, expert: ExpertId) {
        if self.claims[expert.index()] == Claim::Streamed {
            self.streamed_count -= 1;
        }
        self.ahead_count -= usize::from(self.claims[expert.index()] == Claim::Ahead);
        self.claims[expert.index()] = Claim::None;
        if self.resident_slot(expert).is_some() && !self.is_held_for_card[expert.index()] {
            self.evictable.insert(expert, &self.heat);
        }
    }

    /// Starts the reads of leased experts as far as there are slots, and then those of warmup.
    fn start_reads(&mut self) {
        while let Some(&expert) = self.waiting.front() {
            let would_evict = self.free_slots[self.class_of(expert)].is_empty();
            let limit = if would_evict { self.streaming_slots(expert) } else { MAX_FILLING_READS };
            if self.streamed_count >= limit || !self.start_read(expert, Priority::Needed, f64::INFINITY) {
                return;
            }
            self.waiting.pop_front();
            self.claims[expert.index()] = Claim::Streamed;
            self.streamed_count += 1;
        }
        while self.reads_in_flight < MAX_FILLING_READS
            && let Some(expert) = self.preloads.pop_front()
        {
            if self.locations[expert.index()] == Location::Disk {
                self.start_read(expert, Priority::Expected, self.heat.score(expert));
            }
        }
    }

    /// Starts a read if a slot can be had for an expert with `score`, and returns whether it did.
    fn start_read(&mut self, expert: ExpertId, priority: Priority, score: f64) -> bool {
        let Some(slot) = self.take_slot(self.class_of(expert), score) else { return false };
        self.locations[expert.index()] = Location::Loading(slot);
        self.reads_in_flight += 1;
        self.commands.push_back(Command::Read(expert, slot, priority));
        true
    }

    /// Takes a free slot, or else evicts an expert whose score is below `score`.
    fn take_slot(&mut self, class: usize, score: f64) -> Option<Slot> {
        if let Some(slot) = self.free_slots[class].pop() {
            return Some(slot);
        }
        self.take_slot_of(self.evictable.choose(class, score, &self.heat)?)
    }

    /// Evicts `victim` if it is evictable, and returns the slot that it had.
    fn take_slot_of(&mut self, victim: ExpertId) -> Option<Slot> {
        if !self.evictable.remove(victim) {
            return None;
        }
        let slot = self.resident_slot(victim);
        self.locations[victim.index()] = Location::Disk;
        self.commands.push_back(Command::Evict(victim));
        slot
    }
}
