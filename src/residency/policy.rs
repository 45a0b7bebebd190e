//! What moves next: a state machine from events to commands, with no clock, thread or file in it.
//!
//! An expert that compute wants is *leased* until it is released. Only an expert that is resident and that
//! nothing has a claim on can be evicted, and the coldest goes first. Each event costs a logarithm of the
//! number of slots.

use std::collections::VecDeque;

use super::heat::{Counts, Heat};
use super::slots::Slots;
use super::table::{ExpertId, Grid};
use super::victims::Victims;
use crate::storage::Priority;

/// A layer's misses stream through at most this many slots, if that is enough for one token.
const RING_SLOTS: usize = 16;
/// Reads under way at which warmup adds no more.
const PRELOAD_READS: usize = 96;
/// Sets what warmup chose above the experts that were never used, so that a scan evicts its own kind.
const PRELOAD_USES: f64 = 1e-6;

/// A slot's place among those of all classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Answered by [`Policy::read_finished`].
    Read(ExpertId, Slot, Priority),
    /// Compute now waits for this read.
    Hurry(ExpertId),
    /// This read was a wrong guess. It is answered all the same.
    Cancel(ExpertId),
    Evict(ExpertId),
}

/// Where a routed expert was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Resident,
    /// Resident because it was guessed for this very use.
    Prefetched,
    Missing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Disk,
    Loading(Slot),
    Resident(Slot),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Claim {
    None,
    /// Kept for the next layer, which may want it.
    Guessed,
    /// Kept for a later layer of this batch.
    Expected,
    Leased,
    /// Leased, and read for this use into one of the ring's slots.
    Streamed,
}

pub struct Policy {
    grid: Grid,
    heat: Heat,
    places: Vec<Place>,
    claims: Vec<Claim>,
    /// Whether a copy to a card is reading it.
    held: Vec<bool>,
    class_by_layer: Vec<usize>,
    /// By class.
    slot_counts: Vec<usize>,
    /// Slots that copies to and from cards are using.
    lent_counts: Vec<usize>,
    free: Vec<Vec<Slot>>,
    victims: Victims,

    /// Leased experts that have no slot yet.
    waiting: VecDeque<ExpertId>,
    /// Leased experts that compute has yet to take.
    ready: VecDeque<ExpertId>,
    guesses: Vec<ExpertId>,
    preloads: VecDeque<ExpertId>,
    /// A batch's uses, which count only at its end. Were they counted at once, its first layers would look
    /// hotter than all that it is about to need.
    batch_uses: Vec<(ExpertId, u32)>,
    streamed: usize,
    loading: usize,
    commands: VecDeque<Command>,
}

impl Policy {
    /// An upper bound on what the tables take for each expert.
    pub const BYTES_PER_EXPERT: u64 = 96;

    pub fn new(slots: &Slots, counts: Counts) -> Self {
        let grid = slots.grid;
        let slot_counts: Vec<_> = slots.classes.iter().map(|class| class.slots).collect();
        let mut numbers = (0..).map(Slot);
        Self {
            grid,
            heat: Heat::new(grid, counts),
            places: vec![Place::Disk; grid.count()],
            claims: vec![Claim::None; grid.count()],
            held: vec![false; grid.count()],
            class_by_layer: slots.class_by_layer(),
            lent_counts: vec![0; slot_counts.len()],
            free: slot_counts.iter().map(|&count| numbers.by_ref().take(count).collect()).collect(),
            victims: Victims::new(grid.count(), slot_counts.iter().copied()),
            slot_counts,
            waiting: VecDeque::with_capacity(grid.per_layer),
            ready: VecDeque::with_capacity(grid.per_layer),
            guesses: Vec::with_capacity(grid.per_layer),
            preloads: VecDeque::new(),
            batch_uses: Vec::with_capacity(grid.count()),
            streamed: 0,
            loading: 0,
            commands: VecDeque::with_capacity(4 * grid.per_layer + 8 * PRELOAD_READS),
        }
    }

    pub fn heat(&self) -> &Heat {
        &self.heat
    }

    pub fn resident_slot(&self, expert: ExpertId) -> Option<Slot> {
        if let Place::Resident(slot) = self.places[expert.index()] { Some(slot) } else { None }
    }

    pub fn next_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    /// A leased expert that can be computed with.
    pub fn next_ready(&mut self) -> Option<(ExpertId, Slot)> {
        self.ready.pop_front().and_then(|expert| Some((expert, self.resident_slot(expert)?)))
    }

    /// The first of `wishes` that there are slots for, in their order.
    pub fn those_that_fit(&self, wishes: impl Iterator<Item = ExpertId>) -> Vec<ExpertId> {
        let mut room = self.slot_counts.clone();
        let mut take_room =
            |class: usize| room[class].checked_sub(1).map(|left| room[class] = left).is_some();
        wishes.filter(|&expert| take_room(self.class_of(expert))).collect()
    }

    /// Event: a batch of `tokens` used `expert` `uses` times.
    pub fn used(&mut self, expert: ExpertId, uses: usize, tokens: usize) {
        match tokens {
            1 => self.reheat(expert, |heat| heat.record(expert, 1, 1)),
            _ => self.batch_uses.push((expert, uses as u32)),
        }
    }

    /// Event: a batch is through all layers.
    pub fn batch_finished(&mut self, tokens: usize) {
        self.drop_guesses(Claim::Expected);
        self.heat.advance(tokens);
        self.count_uses(tokens);
    }

    /// Event: a batch is through the MTP block. No time passes, since the model has yet to see its tokens.
    pub fn count_uses(&mut self, tokens: usize) {
        while let Some((expert, uses)) = self.batch_uses.pop() {
            self.reheat(expert, |heat| heat.record(expert, uses as usize, tokens));
        }
    }

    /// Event: the router chose `expert`. After all of a layer's, [`layer_routed`](Self::layer_routed) follows.
    pub fn lease(&mut self, expert: ExpertId) -> Found {
        let claim = std::mem::replace(&mut self.claims[expert.index()], Claim::Leased);
        let was_guessed = matches!(claim, Claim::Guessed | Claim::Expected);
        match self.places[expert.index()] {
            Place::Resident(_) => {
                self.victims.remove(self.class_of(expert), expert);
                self.ready.push_back(expert);
                return if was_guessed { Found::Prefetched } else { Found::Resident };
            }
            Place::Loading(_) => self.commands.push_back(Command::Hurry(expert)),
            Place::Disk => self.waiting.push_back(expert),
        }
        Found::Missing
    }

    /// Event: the layer's choices are complete, so the guesses that it did not lease were wrong.
    pub fn layer_routed(&mut self) {
        self.drop_guesses(Claim::Guessed);
        self.start_reads();
    }

    /// Drops the early claims of this kind, and forgets all but those for later layers.
    fn drop_guesses(&mut self, kind: Claim) {
        for index in (0..self.guesses.len()).rev() {
            let expert = self.guesses[index];
            if self.claims[expert.index()] == kind {
                if let Place::Loading(_) = self.places[expert.index()] {
                    self.commands.push_back(Command::Cancel(expert));
                }
                self.drop_claim(expert);
            }
        }
        self.guesses.retain(|expert| self.claims[expert.index()] == Claim::Expected);
    }

    /// Event: the next layer may want `expert`. It gets a slot only from a colder one than a use would make it.
    pub fn predicted(&mut self, expert: ExpertId, priority: Priority) {
        self.read_early(expert, priority, self.heat.level_with(expert, 1.0), Claim::Guessed);
    }

    /// Event: a layer of this batch will want `expert`.
    pub fn expected(&mut self, expert: ExpertId) {
        self.read_early(expert, Priority::Expected, f64::INFINITY, Claim::Expected);
    }

    fn read_early(&mut self, expert: ExpertId, priority: Priority, level: f64, claim: Claim) {
        let limit = self.ring_slots(expert).min(self.slot_counts[self.class_of(expert)] / 4);
        if self.places[expert.index()] == Place::Disk
            && self.guesses.len() < limit
            && self.read(expert, priority, level)
        {
            self.claims[expert.index()] = claim;
            self.guesses.push(expert);
        }
    }

    /// Event: warmup wants these, in this order. They take free slots, or those of colder experts.
    pub fn preload(&mut self, experts: &[ExpertId]) {
        for &expert in experts {
            self.reheat(expert, |heat| heat.warm(expert, PRELOAD_USES));
        }
        self.preloads.extend(experts);
        self.start_reads();
    }

    /// Event: a read is over, whole or not. If it failed for a leased expert, the lease is gone.
    pub fn read_finished(&mut self, expert: ExpertId, whole: bool) {
        let Place::Loading(slot) = self.places[expert.index()] else {
            unreachable!("only a read can finish")
        };
        self.loading -= 1;
        self.places[expert.index()] = if whole { Place::Resident(slot) } else { Place::Disk };
        if !whole {
            let class = self.class_of(expert);
            self.free[class].push(slot);
        }
        match self.claims[expert.index()] {
            Claim::Leased | Claim::Streamed if whole => self.ready.push_back(expert),
            Claim::Guessed | Claim::Expected if whole => {}
            _ => self.drop_claim(expert),
        }
        self.start_reads();
    }

    /// Event: compute is done with `expert`.
    pub fn release(&mut self, expert: ExpertId) {
        self.drop_claim(expert);
        self.start_reads();
    }

    /// Event, between batches: a card wants to copy `expert`. Returns whether it is here, and will stay until it
    /// is [let go](Self::let_go).
    pub fn hold(&mut self, expert: ExpertId) -> bool {
        let class = self.class_of(expert);
        let can_hold = self.can_lend(class) && self.victims.remove(class, expert);
        self.held[expert.index()] |= can_hold;
        self.lent_counts[class] += usize::from(can_hold);
        can_hold
    }

    /// Event, between batches: the card has `expert`. With `forget`, the host no longer needs it.
    pub fn let_go(&mut self, expert: ExpertId, forget: bool) {
        let class = self.class_of(expert);
        self.held[expert.index()] = false;
        self.lent_counts[class] -= 1;
        self.drop_claim(expert);
        if forget {
            self.forget(expert);
        }
    }

    /// Event: `expert`, unless something has a claim on it, is not worth its slot any more.
    pub fn forget(&mut self, expert: ExpertId) {
        let class = self.class_of(expert);
        let slot = self.evict(class, expert);
        self.free[class].extend(slot);
    }

    /// Event: a card is giving `expert` up. If it is worth a slot, this returns one for the card to copy it to,
    /// after which it is [taken in](Self::taken_in). Until then it must be neither leased nor predicted.
    pub fn take_in(&mut self, expert: ExpertId) -> Option<Slot> {
        let class = self.class_of(expert);
        if self.places[expert.index()] != Place::Disk || !self.can_lend(class) {
            return None;
        }
        let slot = self.free[class].pop().or_else(|| self.evict_below(class, self.heat.level(expert)))?;
        self.places[expert.index()] = Place::Loading(slot);
        self.lent_counts[class] += 1;
        Some(slot)
    }

    pub fn taken_in(&mut self, expert: ExpertId) {
        let Place::Loading(slot) = self.places[expert.index()] else { unreachable!("it was given a slot") };
        self.places[expert.index()] = Place::Resident(slot);
        self.let_go(expert, false);
    }

    /// Half of a class stays with compute, which therefore never waits for a card's copy.
    fn can_lend(&self, class: usize) -> bool {
        self.lent_counts[class] < self.slot_counts[class] / 2
    }

    /// Event: the batch failed, so all that it held is given up. Reads under way still finish.
    pub fn abandon(&mut self) {
        for expert in self.grid.ids() {
            if self.claims[expert.index()] != Claim::None {
                self.drop_claim(expert);
            }
        }
        self.waiting.clear();
        self.ready.clear();
        self.guesses.clear();
        self.preloads.clear();
        self.batch_uses.clear();
    }

    fn class_of(&self, expert: ExpertId) -> usize {
        self.class_by_layer[self.grid.layer_of(expert)]
    }

    fn ring_slots(&self, expert: ExpertId) -> usize {
        RING_SLOTS.min(self.slot_counts[self.class_of(expert)] / 8).max(self.grid.top_k)
    }

    fn reheat(&mut self, expert: ExpertId, change: impl FnOnce(&mut Heat)) {
        let class = self.class_of(expert);
        change(&mut self.heat);
        if self.victims.remove(class, expert) {
            self.victims.insert(class, expert, self.heat.level(expert));
        }
    }

    fn drop_claim(&mut self, expert: ExpertId) {
        let claim = std::mem::replace(&mut self.claims[expert.index()], Claim::None);
        self.streamed -= usize::from(claim == Claim::Streamed);
        if self.resident_slot(expert).is_some() && !self.held[expert.index()] {
            self.victims.insert(self.class_of(expert), expert, self.heat.level(expert));
        }
    }

    fn start_reads(&mut self) {
        while let Some(&expert) = self.waiting.front() {
            let displaces = self.free[self.class_of(expert)].is_empty();
            let limit = if displaces { self.ring_slots(expert) } else { PRELOAD_READS };
            if self.streamed >= limit || !self.read(expert, Priority::Needed, f64::INFINITY) {
                return;
            }
            self.waiting.pop_front();
            self.claims[expert.index()] = Claim::Streamed;
            self.streamed += 1;
        }
        while self.loading < PRELOAD_READS
            && let Some(expert) = self.preloads.pop_front()
        {
            if self.places[expert.index()] == Place::Disk {
                self.read(expert, Priority::Expected, self.heat.level(expert));
            }
        }
    }

    /// Starts a read into a free slot, or into that of an expert below `level`. Returns whether there was one.
    fn read(&mut self, expert: ExpertId, priority: Priority, level: f64) -> bool {
        let class = self.class_of(expert);
        let Some(slot) = self.free[class].pop().or_else(|| self.evict_below(class, level)) else {
            return false;
        };
        self.places[expert.index()] = Place::Loading(slot);
        self.loading += 1;
        self.commands.push_back(Command::Read(expert, slot, priority));
        true
    }

    fn evict_below(&mut self, class: usize, level: f64) -> Option<Slot> {
        let (_, victim) = self.victims.coldest(class).filter(|coldest| coldest.0 < level)?;
        self.evict(class, victim)
    }

    fn evict(&mut self, class: usize, victim: ExpertId) -> Option<Slot> {
        let slot = self.victims.remove(class, victim).then(|| self.resident_slot(victim))?;
        self.places[victim.index()] = Place::Disk;
        self.commands.push_back(Command::Evict(victim));
        slot
    }
}
