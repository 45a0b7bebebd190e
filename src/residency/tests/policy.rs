//! The policy alone, with its events in any order that a pager could give them, against a model of the slots.

use std::collections::{BTreeMap, BTreeSet};

use rand::Rng;
use rand::seq::{IteratorRandom, SliceRandom};

use super::super::policy::{Command, Found, Policy, Slot};
use super::super::slots::SizeClass;
use super::super::{Counts, ExpertId, Grid, Slots};
use super::{for_seeds, one_of};
use crate::storage::Priority;

const GRID: Grid = Grid { layers: 4, per_layer: 40, top_k: 3 };

/// What the commands so far have done. Even layers are one size class, and odd layers another.
struct World {
    policy: Policy,
    slots_by_class: [std::ops::Range<u32>; 2],
    holders: BTreeMap<u32, ExpertId>,
    loading: BTreeSet<ExpertId>,
    cancelled: BTreeSet<ExpertId>,
    leased: BTreeSet<ExpertId>,
    /// The leased experts that compute has taken.
    computing: BTreeSet<ExpertId>,
}

impl World {
    fn new(random: &mut impl Rng) -> Self {
        let counts = [(); 2].map(|()| one_of(&[2, 3, 4, 9, 30, 80], random));
        let class = |index: usize| SizeClass {
            layers: vec![index, index + 2],
            expert_bytes: 1 + index as u64,
            slot_bytes: 1 + index as u64,
            slots: counts[index] as usize,
        };
        Self {
            policy: Policy::new(&Slots { grid: GRID, classes: vec![class(0), class(1)] }, Counts::new(GRID)),
            slots_by_class: [0..counts[0], counts[0]..counts[0] + counts[1]],
            holders: BTreeMap::new(),
            loading: BTreeSet::new(),
            cancelled: BTreeSet::new(),
            leased: BTreeSet::new(),
            computing: BTreeSet::new(),
        }
    }

    fn slot_of(&self, expert: ExpertId) -> Option<u32> {
        self.holders.iter().find(|entry| *entry.1 == expert).map(|entry| *entry.0)
    }

    fn vacate(&mut self, expert: ExpertId) {
        self.holders.remove(&self.slot_of(expert).expect("it has a slot"));
    }

    /// Checks and carries out the commands, and returns who was evicted.
    fn obey(&mut self) -> Vec<ExpertId> {
        let mut evicted = Vec::new();
        while let Some(command) = self.policy.next_command() {
            match command {
                Command::Read(expert, Slot(slot), priority) => {
                    assert!(self.slots_by_class[GRID.layer_of(expert) % 2].contains(&slot), "{command:?}");
                    assert_eq!(self.slot_of(expert), None, "{command:?} for an expert that has a slot");
                    assert_eq!(self.holders.insert(slot, expert), None, "{command:?} into a slot in use");
                    assert_eq!(priority == Priority::Needed, self.leased.contains(&expert), "{command:?}");
                    self.loading.insert(expert);
                }
                Command::Hurry(expert) => {
                    assert!(self.loading.contains(&expert) && self.leased.contains(&expert), "{command:?}");
                    self.cancelled.remove(&expert);
                }
                Command::Cancel(expert) => {
                    assert!(self.loading.contains(&expert) && !self.leased.contains(&expert), "{command:?}");
                    self.cancelled.insert(expert);
                }
                Command::Evict(expert) => {
                    assert!(!self.loading.contains(&expert) && !self.leased.contains(&expert), "{command:?}");
                    self.vacate(expert);
                    evicted.push(expert);
                }
            }
        }
        evicted
    }

    fn route(&mut self, experts: &[ExpertId], tokens: usize) {
        for &expert in experts {
            let is_at_hand = self.slot_of(expert).is_some() && !self.loading.contains(&expert);
            assert_eq!(self.policy.lease(expert) != Found::Missing, is_at_hand);
            self.policy.used(expert, 1, tokens);
            self.leased.insert(expert);
        }
        self.policy.layer_routed();
        self.obey();
    }

    fn guess(&mut self, expert: ExpertId, priority: Priority) {
        self.policy.predicted(expert, priority);
        for victim in self.obey() {
            let heat = self.policy.heat();
            assert!(heat.level(victim) < heat.level_with(expert, 1.0), "a guess evicted a hotter expert");
        }
    }

    /// Lets reads land and compute work in any order, until nothing is leased or a read fails.
    fn serve(&mut self, random: &mut impl Rng) {
        while !self.leased.is_empty() {
            while let Some((expert, Slot(slot))) = self.policy.next_ready() {
                assert!(self.holders.get(&slot) == Some(&expert) && !self.loading.contains(&expert));
                assert!(self.leased.contains(&expert) && self.computing.insert(expert));
            }
            let expert =
                *self.loading.iter().chain(&self.computing).choose(random).expect("it is a deadlock");
            if self.computing.remove(&expert) {
                self.leased.remove(&expert);
                self.policy.release(expert);
            } else {
                let has_failed = random.random_ratio(1, 200);
                let is_whole = !(has_failed || self.cancelled.remove(&expert) && random.random());
                self.loading.remove(&expert);
                if !is_whole {
                    self.cancelled.remove(&expert);
                    self.vacate(expert);
                }
                self.policy.read_finished(expert, is_whole);
                if has_failed {
                    self.obey();
                    self.policy.abandon();
                    self.leased.clear();
                    self.computing.clear();
                }
            }
            self.obey();
        }
    }
}

/// Different experts of a layer, mostly of its first few.
fn some_experts(layer: usize, count: usize, random: &mut impl Rng) -> Vec<ExpertId> {
    let among = one_of(&[6, 6, GRID.per_layer], random).max(count) as u32;
    (0..among).map(|index| GRID.id(layer, index)).choose_multiple(random, count)
}

#[test]
fn no_slot_is_reused_while_leased_or_in_flight_and_every_lease_is_served() {
    for_seeds(400, |random| {
        let mut world = World::new(random);
        for _ in 0..30 {
            if random.random_ratio(1, 15) {
                let mut wishes: Vec<_> = GRID.ids().collect();
                wishes.shuffle(random);
                world.policy.preload(&world.policy.those_that_fit(wishes.into_iter()));
                world.obey();
            }
            let (tokens, count, priority) = match random.random_ratio(1, 5) {
                true => (64, random.random_range(GRID.top_k..=GRID.per_layer), Priority::Expected),
                false => (1, GRID.top_k, Priority::Guessed),
            };
            let chosen = [0, 1, 2, 3].map(|layer| some_experts(layer, count, random));
            // Hashed layers, of which the last may not need all that it announced.
            let announced = [&chosen[0], &chosen[2], &some_experts(3, count, random)];
            for &expert in announced.into_iter().flatten().filter(|_| random.random()) {
                world.policy.expected(expert);
                world.obey();
            }
            for (layer, experts) in chosen.iter().enumerate() {
                world.route(experts, tokens);
                if layer + 1 < GRID.layers {
                    some_experts(layer + 1, count, random)
                        .into_iter()
                        .for_each(|id| world.guess(id, priority));
                }
                world.serve(random);
            }
            world.policy.batch_finished(tokens);
            world.obey();
        }
    });
}

#[test]
fn an_expert_that_a_later_layer_is_sure_to_want_is_read_at_once_and_kept() {
    let class = SizeClass { layers: vec![0, 1, 2, 3], expert_bytes: 1, slot_bytes: 1, slots: 16 };
    let mut policy = Policy::new(&Slots { grid: GRID, classes: vec![class] }, Counts::new(GRID));
    let [guessed, sure] = [1, 2].map(|layer| GRID.id(layer, 0));
    policy.expected(sure);
    policy.predicted(guessed, Priority::Guessed);
    policy.layer_routed();
    let commands: Vec<_> = std::iter::from_fn(|| policy.next_command()).collect();
    assert!(
        matches!(commands[..], [Command::Read(first, ..), _, Command::Cancel(last)] if (first, last) == (sure, guessed))
    );
    policy.read_finished(sure, true);
    policy.layer_routed();
    assert_eq!(policy.lease(sure), Found::Prefetched);
}
