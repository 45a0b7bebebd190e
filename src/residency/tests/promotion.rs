//! The promotion policy on made-up routing, through the same replay that users run.

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::super::Trace;

const LAYERS: usize = 12;
const EXPERTS: usize = 32;
const TOP_K: usize = 4;

/// Each token takes `hot` of its experts from eight favourites, which change after each `phase` tokens.
fn trace(tokens: usize, phase: usize, hot: usize) -> Trace {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut choices = Vec::new();
    for token in 0..tokens {
        for _ in 0..LAYERS {
            let mut experts: Vec<_> =
                (0..EXPERTS).map(|index| ((index + token / phase * 8) % EXPERTS) as u16).collect();
            experts[..8].shuffle(&mut random);
            for place in hot..TOP_K {
                experts.swap(place, random.random_range(place..EXPERTS));
            }
            choices.extend(&experts[..TOP_K]);
        }
    }
    Trace::new(&[tokens, LAYERS, TOP_K], choices, None).unwrap()
}

#[test]
fn it_follows_a_hot_set_that_shifts_and_shares_the_load() {
    let outcome = trace(4000, 1000, TOP_K).in_vram(&[LAYERS * 4; 2]);
    assert!(outcome.hit_rate() > 0.9 && outcome.moved_share < 0.005, "{outcome:?}");
    assert_eq!(outcome.hit_rates.len(), 2);
    assert!(outcome.hit_rates.iter().all(|rate| (0.4..0.6).contains(rate)), "{outcome:?}");
}

#[test]
fn routing_without_favourites_cannot_make_it_thrash() {
    for (phase, hot) in [(usize::MAX, 0), (20, TOP_K)] {
        let outcome = trace(2000, phase, hot).in_vram(&[LAYERS * 8]);
        assert!(outcome.hit_rate() > 0.15 && outcome.moved_share < 0.03, "{outcome:?}");
    }
}
