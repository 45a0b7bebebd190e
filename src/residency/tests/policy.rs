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
struct Simulation {
    policy: Policy,
    slots_by_class: [std::ops::Range<u32>; 2],
    holders: BTreeMap<u32, ExpertId>,
    loading: BTreeSet<ExpertId>,
    cancelled: BTreeSet<ExpertId>,
    leased: BTreeSet<ExpertId>,
    /// The leased experts that compute has taken.
    computing: BTreeSet<ExpertId>,
}

impl Simulation {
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

    /// Checks and carries out the commands, and returns the experts that were evicted.
    fn run_commands(&mut self) -> Vec<ExpertId> {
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
                Command::Prioritize(expert) => {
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
            let is_resident = self.slot_of(expert).is_some() && !self.loading.contains(&expert);
            assert_eq!(self.policy.lease(expert) != Found::Missing, is_resident);
            self.policy.used(expert, 1, tokens);
            self.leased.insert(expert);
        }
        self.policy.layer_routed(GRID.layer_of(experts[0]));
        self.run_commands();
    }

    fn predict(&mut self, expert: ExpertId, priority: Priority) {
        self.policy.predicted(expert, priority);
        for victim in self.run_commands() {
            let heat = self.policy.heat();
            assert!(
                heat.score(victim) < heat.score_with(expert, 1.0),
                "a prediction evicted a hotter expert"
            );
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
                let has_succeeded = !(has_failed || self.cancelled.remove(&expert) && random.random());
                self.loading.remove(&expert);
                if !has_succeeded {
                    self.cancelled.remove(&expert);
                    self.vacate(expert);
                }
                self.policy.read_finished(expert, has_succeeded);
                if has_failed {
                    self.run_commands();
                    self.policy.abandon();
                    self.leased.clear();
                    self.computing.clear();
                }
            }
            self.run_commands();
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
        let mut simulation = Simulation::new(random);
        for _ in 0..30 {
            if random.random_ratio(1, 15) {
                let mut candidates: Vec<_> = GRID.ids().collect();
                candidates.shuffle(random);
                simulation.policy.preload(&simulation.policy.those_that_fit(candidates.into_iter()));
                simulation.run_commands();
            }
            let is_prefill = random.random_ratio(1, 5);
            let tokens = if is_prefill { 64 } else { 1 };
            let count =
                if is_prefill { random.random_range(GRID.top_k..=GRID.per_layer) } else { GRID.top_k };
            let priority = if is_prefill { Priority::Expected } else { Priority::Predicted };
            let chosen = [0, 1, 2, 3].map(|layer| some_experts(layer, count, random));
            // Layers that route by a hash announce their experts in advance. The last may not use them all.
            let announced = [&chosen[0], &chosen[2], &some_experts(3, count, random)];
            for &expert in announced.into_iter().flatten().filter(|_| random.random()) {
                simulation.policy.expected(expert);
                simulation.run_commands();
            }
            for (layer, experts) in chosen.iter().enumerate() {
                simulation.route(experts, tokens);
                if layer + 1 < GRID.layers {
                    for expert in some_experts(layer + 1, count, random) {
                        simulation.predict(expert, priority);
                    }
                }
                simulation.serve(random);
            }
            simulation.policy.batch_finished(tokens);
            simulation.run_commands();
        }
    });
}

#[test]
fn an_expert_that_a_later_layer_is_sure_to_want_is_read_at_once_and_kept() {
    let class = SizeClass { layers: vec![0, 1, 2, 3], expert_bytes: 1, slot_bytes: 1, slots: 16 };
    let mut policy = Policy::new(&Slots { grid: GRID, classes: vec![class] }, Counts::new(GRID));
    let [predicted, sure] = [1, 2].map(|layer| GRID.id(layer, 0));
    policy.expected(sure);
    policy.predicted(predicted, Priority::Predicted);
    policy.layer_routed(0);
    let commands: Vec<_> = std::iter::from_fn(|| policy.next_command()).collect();
    assert!(
        matches!(commands[..], [Command::Read(first, ..), _, Command::Cancel(last)] if first == sure && last == predicted)
    );
    policy.read_finished(sure, true);
    policy.layer_routed(1);
    assert_eq!(policy.lease(sure), Found::Prefetched);
}

/// Runs a one-token batch that uses `expert` alone, with reads that finish at once. Returns the evicted experts.
fn use_expert(policy: &mut Policy, expert: ExpertId) -> Vec<ExpertId> {
    policy.lease(expert);
    policy.used(expert, 1, 1);
    policy.layer_routed(GRID.layer_of(expert));
    let mut evicted = Vec::new();
    while let Some(command) = policy.next_command() {
        match command {
            Command::Read(expert, ..) => policy.read_finished(expert, true),
            Command::Evict(victim) => evicted.push(victim),
            other => panic!("{other:?} without a prefetch"),
        }
    }
    assert_eq!(policy.next_ready().map(|(ready, _)| ready), Some(expert));
    policy.release(expert);
    policy.batch_finished(1);
    evicted
}

#[test]
fn a_slot_is_not_reused_while_a_card_copies_from_it_or_into_it() {
    let mut policy = Policy::new(&Slots::uniform(GRID, 4), Counts::new(GRID));
    let [uploaded, downloaded, refused] = [0, 1, 2].map(ExpertId);
    // Each other expert is used three times, which leaves the two that are copied the coldest.
    let use_others = |policy: &mut Policy, indices: std::ops::Range<u32>| -> Vec<ExpertId> {
        indices.flat_map(|index| [ExpertId(index); 3]).flat_map(|other| use_expert(policy, other)).collect()
    };
    use_expert(&mut policy, uploaded);
    assert!(policy.begin_upload(uploaded));
    let download_slot = policy.begin_download(downloaded).unwrap();
    assert_eq!(policy.begin_download(refused), None, "half of the slots stay with compute");

    // Compute may use an expert during its upload. The end of that lease must not make it evictable.
    use_expert(&mut policy, uploaded);
    let evicted = use_others(&mut policy, 10..20);
    assert_eq!(evicted.len(), 8);
    assert!(!evicted.contains(&uploaded) && !evicted.contains(&downloaded), "{evicted:?}");

    policy.upload_finished(uploaded);
    policy.download_finished(downloaded);
    assert_eq!(policy.resident_slot(downloaded), Some(download_slot));
    assert_eq!(use_others(&mut policy, 20..22), [downloaded, uploaded]);
}
