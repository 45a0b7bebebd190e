//! The sampler against distributions that are worked out by hand, and against a full sort.

use super::*;

const GREEDY: Sampling = Sampling { temperature: 0.0, ..UNFILTERED };
const UNFILTERED: Sampling = Sampling {
    temperature: 1.0,
    top_k: 0,
    top_p: 1.0,
    min_p: 0.0,
    repeat_penalty: 1.0,
    repeat_last_n: 64,
    presence_penalty: 0.0,
    frequency_penalty: 0.0,
    seed: Some(7),
};

fn draws(settings: Sampling, logits: &[f32], count: usize) -> Vec<u32> {
    let mut sampler = Sampler::new(settings, logits.len(), &[]).unwrap();
    (0..count).map(|_| sampler.sample(logits).unwrap()).collect()
}

/// Logits in no order, with many ties.
fn scattered(count: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::from_seed([1; 32]);
    (0..count).map(|_| (random.next_u32() % 64) as f32 / 8.0 - 4.0).collect()
}

#[test]
fn draws_follow_the_distribution() {
    const DRAWS: usize = 20_000;
    let logits = [0.15f32, 0.4, 0.0, 0.05, 0.3, 0.1].map(f32::ln);
    let cases: [(Sampling, [f64; 6]); 7] = [
        (UNFILTERED, [15.0, 40.0, 0.0, 5.0, 30.0, 10.0]),
        (Sampling { temperature: 0.5, ..UNFILTERED }, [2.25, 16.0, 0.0, 0.25, 9.0, 1.0]),
        (Sampling { top_k: 3, ..UNFILTERED }, [15.0, 40.0, 0.0, 0.0, 30.0, 0.0]),
        (Sampling { min_p: 0.2, ..UNFILTERED }, [15.0, 40.0, 0.0, 0.0, 30.0, 10.0]),
        // Top-p sees what top-k left, but neither min-p nor the temperature.
        (Sampling { top_k: 3, top_p: 0.8, ..UNFILTERED }, [0.0, 40.0, 0.0, 0.0, 30.0, 0.0]),
        (Sampling { top_p: 0.8, min_p: 0.3, ..UNFILTERED }, [15.0, 40.0, 0.0, 0.0, 30.0, 0.0]),
        (Sampling { top_p: 0.8, temperature: 0.5, ..UNFILTERED }, [2.25, 16.0, 0.0, 0.0, 9.0, 0.0]),
    ];
    for (settings, weights) in cases {
        let drawn = draws(settings, &logits, DRAWS);
        for (token, weight) in (0..).zip(weights) {
            let share = weight / weights.iter().sum::<f64>();
            let count = drawn.iter().filter(|&&other| other == token).count() as f64;
            let deviation = (DRAWS as f64 * share * (1.0 - share)).sqrt();
            assert!(
                (count - DRAWS as f64 * share).abs() <= 4.0 * deviation,
                "{token}: {count}, {settings:?}"
            );
        }
    }
}

#[test]
fn filters_keep_what_a_full_sort_keeps_within_the_reserved_candidates() {
    let logits = scattered(5000);
    let mut ranking: Vec<u32> = (0..5000).collect();
    ranking.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    for (top_k, top_p) in [(1, 1.0), (40, 1.0), (3000, 0.9), (9999, 0.99), (0, 0.5), (-1, 0.0)] {
        let kept = &ranking[..if top_k > 0 { ranking.len().min(top_k as usize) } else { ranking.len() }];
        let weights = kept.iter().map(|&token| f64::from(logits[token as usize]).exp());
        let wanted = f64::from(top_p) * weights.clone().sum::<f64>();
        let sums = weights.scan(0.0, |sum, weight| {
            *sum += weight;
            Some(*sum)
        });
        let count = 1 + sums.take_while(|&sum| sum < wanted).count();

        let mut sampler = Sampler::new(Sampling { top_k, top_p, ..UNFILTERED }, 5000, &[]).unwrap();
        let capacity = sampler.candidates.capacity();
        sampler.sample(&logits).unwrap();
        let found: Vec<u32> = sampler.candidates.iter().map(|candidate| candidate.token).collect();
        assert_eq!(found, kept[..count], "top-k {top_k}, top-p {top_p}");
        assert_eq!(sampler.candidates.capacity(), capacity);
    }
}

#[test]
fn a_seed_gives_the_same_tokens_in_every_release() {
    let run = |seed| draws(Sampling { seed, ..Sampling::default() }, &scattered(1000), 12);
    assert_eq!(run(Some(42)), [449, 323, 611, 458, 493, 65, 611, 311, 582, 462, 10, 493]);
    assert_ne!(run(Some(42)), run(Some(43)));
    assert_ne!(run(None), run(None));
}

#[test]
fn every_bit_of_a_seed_matters() {
    let run = |seed| draws(Sampling { seed: Some(seed), ..UNFILTERED }, &[0.0; 1000], 4);
    for bit in 0..u64::BITS {
        assert_ne!(run(1 << bit), run(0), "bit {bit}");
    }
}

/// The different tokens among many draws, in order.
fn reachable(settings: Sampling, logits: &[f32]) -> Vec<u32> {
    Vec::from_iter(std::collections::BTreeSet::from_iter(draws(settings, logits, 200)))
}

#[test]
fn top_p_stops_at_the_token_that_reaches_it_exactly() {
    assert_eq!(reachable(Sampling { top_p: 0.5, ..UNFILTERED }, &[0.0; 4]), [0, 1]);
    assert_eq!(reachable(Sampling { top_p: 0.51, ..UNFILTERED }, &[0.0; 4]), [0, 1, 2]);
}

#[test]
fn min_p_keeps_a_token_that_is_exactly_at_the_threshold() {
    assert_eq!(reachable(Sampling { min_p: 1.0, ..UNFILTERED }, &[2.0, 1.9, 2.0]), [0, 2]);
}

#[test]
fn penalties_count_the_window() {
    let choice = |settings, history: &[u32], logits: &[f32]| {
        let mut sampler = Sampler::new(settings, logits.len(), &[]).unwrap();
        for &token in history {
            sampler.accept(token);
        }
        sampler.sample(logits).unwrap()
    };
    let repeat = Sampling { repeat_penalty: 2.0, ..GREEDY };
    assert_eq!(choice(repeat, &[0, 99], &[3.0, 1.6]), 1);
    assert_eq!(choice(repeat, &[0, 0], &[3.0, 1.4]), 0);
    assert_eq!(choice(repeat, &[0], &[-1.0, -1.9]), 1);
    assert_eq!(choice(Sampling { repeat_penalty: 1e-37, ..GREEDY }, &[1], &[99.0, 98.0]), 1);
    assert_eq!(choice(Sampling { presence_penalty: 1.0, ..GREEDY }, &[0, 0], &[3.0, 1.5]), 0);
    assert_eq!(choice(Sampling { presence_penalty: 2.0, ..GREEDY }, &[0], &[3.0, 1.5]), 1);
    for (repeat_last_n, expected) in [(0, 0), (1, 0), (2, 0), (3, 1), (-1, 1)] {
        let settings = Sampling { frequency_penalty: 1.0, repeat_last_n, ..GREEDY };
        assert_eq!(choice(settings, &[0, 0, 2], &[3.0, 1.5, 0.0]), expected, "window {repeat_last_n}");
    }
}

#[test]
fn banned_tokens_are_never_chosen() {
    assert_eq!(Sampler::new(GREEDY, 3, &[1, 7]).unwrap().sample(&[0.0, 9.0, 1.0]).unwrap(), 2);
    assert!(Sampler::new(UNFILTERED, 2, &[0, 1]).unwrap().sample(&[0.0, 9.0]).is_err());
}

#[test]
fn broken_logits_are_an_error() {
    for (settings, banned) in [(GREEDY, &[][..]), (Sampling::default(), &[]), (UNFILTERED, &[900])] {
        let mut sampler = Sampler::new(settings, 1000, banned).unwrap();
        for broken in [f32::NAN, f32::INFINITY] {
            let mut logits = scattered(1000);
            logits[900] = broken;
            assert!(sampler.sample(&logits).unwrap_err().to_string().contains("token 900"));
        }
        assert!(sampler.sample(&[0.0]).is_err());
    }
}

#[test]
fn bad_settings_are_refused_by_name() {
    for (settings, name) in [
        (Sampling { temperature: f32::NAN, ..GREEDY }, "temperature"),
        (Sampling { top_p: 1.5, ..GREEDY }, "top_p"),
        (Sampling { min_p: f32::NAN, ..GREEDY }, "min_p"),
        (Sampling { repeat_penalty: 0.0, ..GREEDY }, "repeat_penalty"),
        (Sampling { repeat_last_n: -2, ..GREEDY }, "repeat_last_n"),
        (Sampling { presence_penalty: f32::INFINITY, ..GREEDY }, "presence_penalty"),
        (Sampling { frequency_penalty: f32::NAN, ..GREEDY }, "frequency_penalty"),
    ] {
        assert!(Sampler::new(settings, 2, &[]).unwrap_err().to_string().starts_with(name));
    }
}

#[test]
fn the_best_logits_give_the_same_tokens_as_all_wherever_they_are_said_to_be_enough() {
    const VOCABULARY: usize = 900;
    let usual = Sampling { seed: Some(1), temperature: 3.0, min_p: 0.0, ..Sampling::default() };
    let penalized = Sampling { repeat_penalty: 9.0, presence_penalty: 5.0, ..usual };
    for (settings, expected_steps) in [
        (usual, 300..=300),
        (Sampling { temperature: 0.0, top_k: 0, ..penalized }, 300..=300),
        (penalized, 300..=300),
        (Sampling { repeat_last_n: -1, ..penalized }, 214..=299),
        (Sampling { presence_penalty: -5.0, ..usual }, 1..=1),
        (Sampling { top_k: 254, ..usual }, 300..=300),
        (Sampling { top_k: 255, ..usual }, 0..=0),
        (Sampling { top_k: 0, ..usual }, 0..=0),
    ] {
        let [mut whole, mut partial] = [(); 2].map(|()| Sampler::new(settings, VOCABULARY, &[0, 7]).unwrap());
        let mut steps = 0;
        while steps < 300 && partial.detail() == Detail::Top {
            // The same tokens stay the best, with many ties, so that the penalties push them all down.
            let logits: Vec<_> = (0..VOCABULARY).map(|token| 3.0 - (token % 450 / 3) as f32 / 64.0).collect();
            let mut top: Vec<_> = Logits::All(&logits).candidates().collect();
            top.sort_by(Candidate::order);
            top.truncate(TOP_LOGITS);
            top.reverse();
            let token = whole.sample(&logits).unwrap();
            assert_eq!(partial.choose(Logits::Top(&top)).unwrap(), token, "{settings:?} at {steps}");
            whole.accept(token);
            partial.accept(token);
            steps += 1;
        }
        assert!(expected_steps.contains(&steps), "{settings:?}: {steps}");
    }
    let damaged = [Candidate { logit: f32::NAN, token: 7 }];
    assert!(Sampler::new(usual, VOCABULARY, &[7]).unwrap().choose(Logits::Top(&damaged)).is_err());
}
