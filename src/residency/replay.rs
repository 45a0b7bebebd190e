//! Plays a recorded routing against a cache of any size: through the real policy, and for comparison through
//! least-recently-used and through Belady's optimum. Each starts empty.

use std::collections::BTreeSet;

use super::heat::{Counts, Heat};
use super::policy::{Command, Found, Policy};
use super::promoter::{Promoter, Promotion};
use super::slots::Slots;
use super::table::{ExpertId, Grid, MAX_EXPERTS};
use super::vram_slots::{LayerCards, SlotSize, VramSlots};
use crate::backend::gpu::MAX_UPLOAD_JOBS;
use crate::storage::Priority;

/// How promotion did.
#[derive(Clone, Debug)]
pub struct VramOutcome {
    /// By card: the share of all uses that it served.
    pub hit_rates: Vec<f64>,
    /// Promotions for each use.
    pub moved_share: f64,
}

impl VramOutcome {
    /// Over all cards.
    pub fn hit_rate(&self) -> f64 {
        self.hit_rates.iter().sum()
    }
}

/// The experts that a run chose.
pub struct Trace {
    grid: Grid,
    /// `[tokens, layers, top_k]` indices within the layer, each below `per_layer` and none twice in a choice.
    choices: Vec<u16>,
}

impl Trace {
    /// Checks an array against the model's grid. Without one, the highest index tells how many experts there
    /// are. An error completes the sentence "FILE …".
    pub fn new(shape: &[usize], choices: Vec<u16>, model: Option<Grid>) -> Result<Self, String> {
        let (&[_, layers, top_k], Some(&highest)) = (shape, choices.iter().max()) else {
            return Err(format!("has the shape {shape:?}, not [tokens, routed layers, top-k]"));
        };
        let seen = Grid { layers, per_layer: usize::from(highest) + 1, top_k };
        let grid = model.unwrap_or(seen);
        let repeats = |choice: &[u16]| choice.iter().collect::<BTreeSet<_>>().len() < top_k;
        if (grid.layers, grid.top_k) != (layers, top_k) || grid.per_layer < seen.per_layer {
            Err(format!(
                "has the shape {shape:?} and experts up to {highest}, which is not this model's routing"
            ))
        } else if grid.count() > MAX_EXPERTS {
            Err(format!("implies {} experts, and the limit is {MAX_EXPERTS}", grid.count()))
        } else if choices.chunks(top_k).any(repeats) {
            Err("routes a token to one expert twice".into())
        } else {
            Ok(Self { grid, choices })
        }
    }

    /// The experts that there were to choose from.
    pub fn grid(&self) -> Grid {
        self.grid
    }

    /// How many tokens were routed.
    pub fn tokens(&self) -> usize {
        self.choices.len() / (self.grid.layers * self.grid.top_k)
    }

    fn uses(&self) -> impl DoubleEndedIterator<Item = ExpertId> + ExactSizeIterator {
        let grid = self.grid;
        self.choices
            .iter()
            .enumerate()
            .map(move |(at, &index)| grid.id(at / grid.top_k % grid.layers, index.into()))
    }

    /// The share of uses that preheat's policy finds in `slots` slots.
    pub fn hit_rate(&self, slots: usize) -> f64 {
        self.hit_rate_with_guesses(slots, None)
    }

    /// The same, while the choices in `guesses`, a trace of this shape, are prefetched one layer ahead. An
    /// expert that was prefetched is no hit.
    pub fn hit_rate_with_guesses(&self, slots: usize, guesses: Option<&Self>) -> f64 {
        let (grid, mut hits) = (self.grid, 0);
        let mut policy = Policy::new(&Slots::uniform(grid, slots), Counts::new(grid));
        let mut guesses = guesses.into_iter().flat_map(Self::uses).skip(grid.top_k);
        for token in self.choices.chunks(grid.layers * grid.top_k) {
            for (layer, choices) in token.chunks(grid.top_k).enumerate() {
                for expert in choices.iter().map(|&index| grid.id(layer, index.into())) {
                    hits += usize::from(policy.lease(expert) == Found::Resident);
                    policy.used(expert, 1, 1);
                }
                policy.layer_routed();
                // Nothing is guessed for the first layer of the next token.
                for expert in guesses.by_ref().take(grid.top_k).filter(|_| layer + 1 < grid.layers) {
                    policy.predicted(expert, Priority::Guessed);
                }
                // Every read lands at once, and compute takes no time.
                loop {
                    match policy.next_command() {
                        Some(Command::Read(expert, ..)) => policy.read_finished(expert, true),
                        Some(_) => {}
                        None => match policy.next_ready() {
                            Some((expert, _)) => policy.release(expert),
                            None => break,
                        },
                    }
                }
            }
            policy.batch_finished(1);
        }
        hits as f64 / self.choices.len() as f64
    }

    /// Promotes to cards with so many slots each, which own equal runs of the layers. An upload takes a token.
    pub fn in_vram(&self, slots: &[usize]) -> VramOutcome {
        let (grid, size) =
            (self.grid, |&slots: &usize| SlotSize { expert_bytes: slots as u64, slot_bytes: slots as u64 });
        let layers = (0..grid.layers)
            .map(|layer| LayerCards { own: Some(layer * slots.len() / grid.layers), allowed: u32::MAX });
        let budgets: Vec<_> = slots.iter().map(size).collect();
        let mut promoter =
            Promoter::new(&VramSlots::new(grid, &vec![size(&1); grid.layers], layers.collect(), &budgets));
        let (mut heat, mut hits, mut moves) = (Heat::new(grid, Counts::new(grid)), vec![0; slots.len()], 0);
        let (mut uses, mut under_way) = (self.uses(), Vec::<Promotion>::new());
        for _ in 0..self.tokens() {
            for expert in uses.by_ref().take(grid.layers * grid.top_k) {
                promoter.slot_of(expert).into_iter().for_each(|slot| hits[slot.card] += 1);
                promoter.used(expert, 1);
                heat.record(expert, 1, 1);
            }
            heat.advance(1);
            under_way.drain(..).for_each(|promotion| promoter.arrived(promotion));
            promoter.batch_finished(
                &mut heat,
                |heat| heat,
                |_, promotion| {
                    let is_taken =
                        under_way.iter().filter(|other| other.slot.card == promotion.slot.card).count()
                            < MAX_UPLOAD_JOBS;
                    under_way.extend(is_taken.then_some(promotion));
                    is_taken
                },
            );
            under_way
                .iter()
                .filter_map(|promotion| promotion.demoted)
                .for_each(|demoted| promoter.vacated(demoted));
            moves += under_way.len();
        }
        let share = |count: usize| count as f64 / self.choices.len() as f64;
        VramOutcome { hit_rates: hits.into_iter().map(share).collect(), moved_share: share(moves) }
    }

    /// The hit rate of one least-recently-used list over all layers.
    pub fn lru_hit_rate(&self, slots: usize) -> f64 {
        self.hit_rate_keeping(slots, 0..self.choices.len())
    }

    /// What no policy can beat: it evicts the expert whose next use is furthest away.
    pub fn optimal_hit_rate(&self, slots: usize) -> f64 {
        let mut next_use = vec![usize::MAX; self.grid.count()];
        let soonness = |(at, expert): (usize, ExpertId)| {
            usize::MAX - std::mem::replace(&mut next_use[expert.index()], at)
        };
        let backwards: Vec<_> = self.uses().enumerate().rev().map(soonness).collect();
        self.hit_rate_keeping(slots, backwards.into_iter().rev())
    }

    /// The hit rate of a cache that keeps the experts whose latest use has the highest worth.
    fn hit_rate_keeping(&self, slots: usize, worths: impl Iterator<Item = usize>) -> f64 {
        let (mut kept, mut worth_of, mut hits) = (BTreeSet::new(), vec![0; self.grid.count()], 0);
        for (expert, worth) in self.uses().zip(worths) {
            if kept.remove(&(worth_of[expert.index()], expert)) {
                hits += 1;
            } else if kept.len() >= slots {
                kept.pop_first();
            }
            worth_of[expert.index()] = worth;
            kept.insert((worth, expert));
        }
        f64::from(hits) / self.choices.len() as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_layer(choices: &[u16]) -> Trace {
        Trace { grid: Grid { layers: 1, per_layer: 8, top_k: 1 }, choices: choices.to_vec() }
    }

    #[test]
    fn the_textbook_string_gives_the_textbook_faults() {
        // With three frames it has 12 faults under LRU, and 9 at best.
        let trace = one_layer(&[7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]);
        assert_eq!((trace.lru_hit_rate(3), trace.optimal_hit_rate(3)), (8.0 / 20.0, 11.0 / 20.0));
    }

    #[test]
    fn guesses_take_slots_and_are_no_hits() {
        let trace = |choices: [u16; 4]| Trace::new(&[2, 2, 1], choices.to_vec(), None).unwrap();
        let chosen = trace([3, 1, 3, 2]);
        assert_eq!(chosen.hit_rate_with_guesses(8, Some(&chosen)), 0.25);
        // The wrong guess for the first token is what the second wants.
        assert_eq!(chosen.hit_rate_with_guesses(8, Some(&trace([3, 2, 3, 0]))), 0.5);
    }

    #[test]
    fn the_policy_keeps_a_hot_set_through_the_scans_that_defeat_lru() {
        let round = [0, 1, 0, 1, 2, 3, 4, 5, 6, 7];
        let trace = one_layer(&round.repeat(50));
        assert_eq!(trace.lru_hit_rate(3), 0.2);
        assert!((0.39..=trace.optimal_hit_rate(3)).contains(&trace.hit_rate(3)));
    }
}
