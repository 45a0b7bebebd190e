//! The stages that drop candidates. Each takes at least one, with finite logits, and leaves at least one.

use std::cmp::Ordering;

use crate::backend::Candidate;

/// Top-p ranks so many candidates at first, and more only if it needs them.
const FIRST_RANKED: usize = 64;

impl Candidate {
    /// Orders the likelier token first, and among equals the one with the lower id.
    pub(super) fn order(&self, other: &Self) -> Ordering {
        other.logit.total_cmp(&self.logit).then(self.token.cmp(&other.token))
    }

    /// The ratio of this token's probability to that of `best`, at this temperature.
    pub(super) fn weight(self, best: Self, temperature: f32) -> f64 {
        ((self.logit - best.logit) / temperature).exp().into()
    }
}

pub(super) fn best_of(candidates: &[Candidate]) -> Candidate {
    candidates.iter().copied().min_by(Candidate::order).expect("no stage drops every candidate")
}

pub(super) fn total_weight(candidates: &[Candidate], best: Candidate, temperature: f32) -> f64 {
    candidates.iter().map(|candidate| candidate.weight(best, temperature)).sum()
}

/// Moves the `count` best to the front, ranked, and leaves the rest in any order.
fn sort_best(candidates: &mut [Candidate], count: usize) {
    let best = if count < candidates.len() {
        candidates.select_nth_unstable_by(count, Candidate::order).0
    } else {
        candidates
    };
    best.sort_unstable_by(Candidate::order);
}

pub(super) fn top_k(candidates: &mut Vec<Candidate>, count: usize) {
    sort_best(candidates, count);
    candidates.truncate(count);
}

pub(super) fn min_p(candidates: &mut Vec<Candidate>, share: f32) {
    let floor = best_of(candidates).logit + share.ln();
    candidates.retain(|candidate| candidate.logit >= floor);
}

/// Applies top-p, and then min-p with `min_share`. Each keeps a prefix of the ranking, so min-p can go first and spare
/// top-p most of its sorting, as long as top-p's total is taken before.
pub(super) fn top_p(candidates: &mut Vec<Candidate>, share: f32, min_share: f32) {
    let best = best_of(candidates);
    let mut wanted = f64::from(share) * total_weight(candidates, best, 1.0);
    min_p(candidates, min_share);
    let mut sorted = 0;
    for position in 0..candidates.len() {
        if position == sorted {
            let more = (4 * sorted).max(FIRST_RANKED);
            sort_best(&mut candidates[sorted..], more);
            sorted += more;
        }
        wanted -= candidates[position].weight(best, 1.0);
        if wanted <= 0.0 {
            return candidates.truncate(position + 1);
        }
    }
}

pub(super) fn top_n_sigma(candidates: &mut Vec<Candidate>, deviations: f32) {
    let logits = candidates.iter().map(|candidate| f64::from(candidate.logit));
    let count = candidates.len() as f64;
    let mean = logits.clone().sum::<f64>() / count;
    let variance = logits.map(|logit| (logit - mean).powi(2)).sum::<f64>() / count;
    let floor = f64::from(best_of(candidates).logit) - f64::from(deviations) * variance.sqrt();
    candidates.retain(|candidate| f64::from(candidate.logit) >= floor);
}

/// Keeps the tokens whose surprise is nearest to the entropy, until they have more than `share` of the probability.
pub(super) fn typical(candidates: &mut Vec<Candidate>, share: f32) {
    let best = best_of(candidates);
    let total = total_weight(candidates, best, 1.0);
    // A surprise differs from the entropy by as much as its logit does from the expected logit.
    let weighted =
        candidates.iter().map(|candidate| candidate.weight(best, 1.0) * f64::from(candidate.logit));
    let expected = weighted.sum::<f64>() / total;
    let distance = |candidate: &Candidate| (f64::from(candidate.logit) - expected).abs();
    candidates
        .sort_unstable_by(|left, right| distance(left).total_cmp(&distance(right)).then(left.order(right)));
    let mut wanted = f64::from(share) * total;
    let last = candidates.iter().position(|candidate| {
        wanted -= candidate.weight(best, 1.0);
        wanted < 0.0
    });
    candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
}

/// Of the tokens whose probability reaches `threshold`, XTC ("exclude top choices") keeps only the least likely.
pub(super) fn exclude_top_choices(candidates: &mut Vec<Candidate>, threshold: f32) {
    let best = best_of(candidates);
    let floor = f64::from(threshold) * total_weight(candidates, best, 1.0);
    let likely = candidates.iter().copied().filter(|candidate| candidate.weight(best, 1.0) >= floor);
    if let Some(least) = likely.max_by(Candidate::order) {
        candidates.retain(|candidate| candidate.order(&least).is_ge());
    }
}
