//! What the residency policy costs a token at the size of the largest models: `cargo bench --bench policy`.
//!
//! Reads land at once and compute takes no time, so all that is timed is the policy, from a cold start. The
//! smaller models have as many uses a token, and show how the cost grows with the number of experts.

use std::time::Instant;

use preheat::unstable::Trace;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const LAYERS: usize = 65;
const EXPERTS_PER_LAYER: [usize; 3] = [48, 128, 384];
const TOP_K: usize = 8;
const TOKENS: usize = 4000;
/// The chance that a prediction is right, as measured one layer ahead on Granite MoE.
const PREDICTION_ACCURACY: f64 = 0.89;
/// The chance, for each token and layer, that two experts trade their popularity.
const DRIFT: f64 = 0.5;
const ROUNDS: usize = 5;

/// Fills `chosen` up to `TOP_K` different experts. The first quarter of `by_popularity` gets 63% of the draws.
fn choose(chosen: &mut Vec<u16>, by_popularity: &[u16], random: &mut impl Rng) {
    while chosen.len() < TOP_K {
        let expert = by_popularity[(random.random::<f64>().powi(3) * by_popularity.len() as f64) as usize];
        if !chosen.contains(&expert) {
            chosen.push(expert);
        }
    }
}

/// The routers' choices, and the predictions of them.
fn traces(per_layer: usize) -> [Trace; 2] {
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let mut layers = vec![(0..per_layer as u16).collect::<Vec<_>>(); LAYERS];
    for by_popularity in &mut layers {
        by_popularity.shuffle(random);
    }
    let mut choices = Vec::new();
    let mut predictions = Vec::new();
    for _ in 0..TOKENS {
        for by_popularity in &mut layers {
            if random.random_bool(DRIFT) {
                by_popularity.swap(random.random_range(0..per_layer), random.random_range(0..per_layer));
            }
            let mut chosen = Vec::new();
            choose(&mut chosen, by_popularity, random);
            choices.extend_from_slice(&chosen);
            chosen.retain(|_| random.random_bool(PREDICTION_ACCURACY));
            choose(&mut chosen, by_popularity, random);
            predictions.extend(chosen);
        }
    }
    [choices, predictions]
        .map(|experts| Trace::new(&[TOKENS, LAYERS, TOP_K], experts, None).expect("it is valid"))
}

fn main() {
    println!("{LAYERS} layers, top-{TOP_K}, a quarter resident, {TOKENS} tokens, median of {ROUNDS} rounds");
    for per_layer in EXPERTS_PER_LAYER {
        let [choices, predictions] = traces(per_layer);
        let experts = LAYERS * per_layer;
        let mut rounds = [(); ROUNDS].map(|()| {
            let start = Instant::now();
            let hit_rate = choices.hit_rate_with_predictions(experts / 4, Some(&predictions));
            (start.elapsed(), hit_rate)
        });
        rounds.sort_by_key(|round| round.0);
        let (time, hit_rate) = rounds[ROUNDS / 2];
        let microseconds = time.as_secs_f64() * 1e6 / TOKENS as f64;
        println!("{experts:6} experts: {microseconds:7.1} µs a token, {:4.1}% hits", 100.0 * hit_rate);
    }
}
