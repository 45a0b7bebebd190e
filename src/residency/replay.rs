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

/// The result of replaying promotion to VRAM.
#[derive(Clone, Debug)]
pub struct VramOutcome {
    /// For each card, the share of all uses that it served.
    pub hit_rates: Vec<f64>,
    /// The number of promotions divided by the number of uses.
    pub moved_share: f64,
}

impl VramOutcome {
    /// The share of all uses that any card served.
    pub fn hit_rate(&self) -> f64 {
        self.hit_rates.iter().sum()
    }
}

/// The experts that a run chose.
pub struct Trace {
    grid: Grid,
    /// An array of shape `[tokens, layers, top_k]`, of experts' indices within their layer. No token has the same
    /// expert twice in a layer.
    choices: Vec<u16>,
}

impl Trace {
    /// Checks an array against the model's grid. Without one, the highest index tells how many experts there
    /// are. An error completes the sentence "FILE …".
    pub fn new(shape: &[usize], choices: Vec<u16>, model: Option<Grid>) -> Result<Self, String> {
        let wrong_shape = || format!("has the shape {shape:?}, not [tokens, routed layers, top-k]");
        let &[_, layers, top_k] = shape else { return Err(wrong_shape()) };
        let &highest = choices.iter().max().ok_or_else(wrong_shape)?;
        let seen = Grid { layers, per_layer: usize::from(highest) + 1, top_k };
        let grid = model.unwrap_or(seen);
        let repeats = |choice: &[u16]| choice.iter().collect::<BTreeSet<_>>().len() < top_k;
        if grid.layers != layers || grid.top_k != top_k || grid.per_layer < seen.per_layer {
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
        self.hit_rate_with_predictions(slots, None)
    }

    /// The same, while the choices in `predictions`, a trace of this shape, are prefetched one layer ahead. An
    /// expert that was prefetched is no hit.
    pub fn hit_rate_with_predictions(&self, slots: usize, predictions: Option<&Self>) -> f64 {
        let grid = self.grid;
        let mut hits = 0;
        let mut policy = Policy::new(&Slots::uniform(grid, slots), Counts::new(grid));
        let mut predictions = predictions.into_iter().flat_map(Self::uses).skip(grid.top_k);
        for token in self.choices.chunks(grid.layers * grid.top_k) {
            for (layer, choices) in token.chunks(grid.top_k).enumerate() {
                for expert in choices.iter().map(|&index| grid.id(layer, index.into())) {
                    hits += usize::from(policy.lease(expert) == Found::Resident);
                    policy.used(expert, 1, 1);
                }
                policy.layer_routed(layer);
                // Nothing is predicted for the first layer of the next token.
                for expert in predictions.by_ref().take(grid.top_k).filter(|_| layer + 1 < grid.layers) {
                    policy.predicted(expert, Priority::Predicted);
                }
                finish_layer(&mut policy);
            }
            policy.batch_finished(1);
        }
        hits as f64 / self.choices.len() as f64
    }

    /// Replays promotion to cards with so many slots each. The layers are divided evenly between the cards, and an
    /// upload takes the time of one token.
    pub fn in_vram(&self, slots: &[usize]) -> VramOutcome {
        let grid = self.grid;
        let size = |count: usize| SlotSize { expert_bytes: count as u64, slot_bytes: count as u64 };
        let layers = (0..grid.layers)
            .map(|layer| LayerCards { own: Some(layer * slots.len() / grid.layers), allowed: u32::MAX });
        let budgets: Vec<_> = slots.iter().copied().map(size).collect();
        let mut promoter =
            Promoter::new(&VramSlots::new(grid, &vec![size(1); grid.layers], layers.collect(), &budgets));
        let mut heat = Heat::new(grid, Counts::new(grid));
        let mut hits = vec![0; slots.len()];
        let mut moves = 0;
        let mut uses = self.uses();
        let mut in_flight = Vec::<Promotion>::new();
        for _ in 0..self.tokens() {
            for expert in uses.by_ref().take(grid.layers * grid.top_k) {
                if let Some(slot) = promoter.slot_of(expert) {
                    hits[slot.card] += 1;
                }
                promoter.used(expert, 1);
                heat.record(expert, 1, 1);
            }
            heat.advance(1);
            for promotion in in_flight.drain(..) {
                promoter.arrived(promotion);
            }
            promoter.batch_finished(&heat);
            while let Some(promotion) = promoter.next_promotion(&heat) {
                let jobs = in_flight.iter().filter(|other| other.slot.card == promotion.slot.card).count();
                if jobs < MAX_UPLOAD_JOBS {
                    promoter.started(promotion);
                    if let Some(demoted) = promotion.demoted {
                        promoter.vacated(demoted);
                    }
                    in_flight.push(promotion);
                }
            }
            moves += in_flight.len();
        }
        let share = |count: usize| count as f64 / self.choices.len() as f64;
        VramOutcome { hit_rates: hits.into_iter().map(share).collect(), moved_share: share(moves) }
    }

    /// The hit rate of one least-recently-used list over all layers.
    pub fn lru_hit_rate(&self, slots: usize) -> f64 {
        self.hit_rate_keeping(slots, 0..self.choices.len())
    }

    /// The hit rate of Belady's policy, which no other can beat. It evicts the expert whose next use is furthest away.
    pub fn optimal_hit_rate(&self, slots: usize) -> f64 {
        let mut next_use = vec![usize::MAX; self.grid.count()];
        // The sooner an expert is used again, the higher the score of this use.
        let score = |(at, expert): (usize, ExpertId)| {
            usize::MAX - std::mem::replace(&mut next_use[expert.index()], at)
        };
        let backwards: Vec<_> = self.uses().enumerate().rev().map(score).collect();
        self.hit_rate_keeping(slots, backwards.into_iter().rev())
    }

    /// The hit rate of a cache that keeps the experts whose latest use has the highest score.
    fn hit_rate_keeping(&self, slots: usize, scores: impl Iterator<Item = usize>) -> f64 {
        let mut kept = BTreeSet::new();
        let mut score_of = vec![0; self.grid.count()];
        let mut hits = 0;
        for (expert, score) in self.uses().zip(scores) {
            if kept.remove(&(score_of[expert.index()], expert)) {
                hits += 1;
            } else if kept.len() >= slots {
                kept.pop_first();
            }
            score_of[expert.index()] = score;
            kept.insert((score, expert));
        }
        f64::from(hits) / self.choices.len() as f64
    }
}

/// Plays the disk and compute for one layer: every read finishes at once, and compute takes no time.
fn finish_layer(policy: &mut Policy) {
    loop {
        while let Some(command) = policy.next_command() {
            if let Command::Read(expert, ..) = command {
                policy.read_finished(expert, true);
            }
        }
        let Some((expert, _)) = policy.next_ready() else { return };
        policy.release(expert);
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
        assert_eq!(trace.lru_hit_rate(3), 8.0 / 20.0);
        assert_eq!(trace.optimal_hit_rate(3), 11.0 / 20.0);
    }

    #[test]
    fn predictions_take_slots_and_are_no_hits() {
        let trace = |choices: [u16; 4]| Trace::new(&[2, 2, 1], choices.to_vec(), None).unwrap();
        let chosen = trace([3, 1, 3, 2]);
        assert_eq!(chosen.hit_rate_with_predictions(8, Some(&chosen)), 0.25);
        // The wrong prediction for the first token is what the second wants.
        assert_eq!(chosen.hit_rate_with_predictions(8, Some(&trace([3, 2, 3, 0]))), 0.5);
    }

    #[test]
    fn the_policy_keeps_a_hot_set_through_the_scans_that_defeat_lru() {
        let round = [0, 1, 0, 1, 2, 3, 4, 5, 6, 7];
        let trace = one_layer(&round.repeat(50));
        assert_eq!(trace.lru_hit_rate(3), 0.2);
        assert!((0.39..=trace.optimal_hit_rate(3)).contains(&trace.hit_rate(3)));
    }
}
