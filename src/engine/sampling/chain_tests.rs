//! Whole chains against what `scripts/record_samplers.py` recorded from llama.cpp, and DRY against its definition.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use super::*;
use crate::gguf::Gguf;
use crate::text::{Special, Tokenizer};

const VOCABULARY: usize = 320;

fn data(path: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(path)).unwrap()
}

fn tokenizer() -> Arc<Tokenizer> {
    let padded = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&padded, data("models/llama/header.gguf")).unwrap();
    padded.as_file().set_len(1 << 23).unwrap();
    Arc::new(Tokenizer::from_metadata(&Gguf::open(padded.path()).unwrap().metadata).unwrap())
}

/// Each word of `samplers` is a letter and its numbers, and `breakers` has texts between vertical bars.
fn sampler(tokenizer: &Arc<Tokenizer>, samplers: &str, breakers: &str) -> Sampler {
    let mut sampling = Sampling { seed: Some(1), ..Sampling::default() };
    let letters: String = samplers.split(' ').map(|word| &word[..1]).collect();
    let mut chain = Chain { order: SamplerOrder::from_letters(&letters).unwrap(), ..Chain::default() };
    for word in samplers.split(' ') {
        let numbers: Vec<f32> = word[1..].split(',').map(|number| number.parse().unwrap()).collect();
        match (&word[..1], &numbers[..]) {
            ("e", &[last_n, repeat_penalty, frequency_penalty, presence_penalty]) => {
                let repeat_last_n = last_n as i32;
                sampling = Sampling {
                    repeat_last_n,
                    repeat_penalty,
                    frequency_penalty,
                    presence_penalty,
                    ..sampling
                };
            }
            ("d", &[multiplier, base, allowed, last_n]) => {
                let [allowed_length, penalty_last_n] = [allowed as i32, last_n as i32];
                let breakers = breakers.split('|').map(String::from).collect();
                chain.dry = DrySettings { multiplier, base, allowed_length, penalty_last_n, breakers };
            }
            ("s", &[deviations]) => chain.top_n_sigma = deviations,
            ("k", &[count]) => sampling.top_k = count as i32,
            ("y", &[share]) => chain.typical_p = share,
            ("p", &[share]) => sampling.top_p = share,
            ("m", &[share]) => sampling.min_p = share,
            ("x", &[chance, threshold]) => [chain.xtc_probability, chain.xtc_threshold] = [chance, threshold],
            ("t", &[temperature]) => sampling.temperature = temperature,
            _ => panic!("{word} is no sampler"),
        }
    }
    Sampler::with_steps(Steps::new(sampling, &chain, Some(tokenizer)).unwrap(), VOCABULARY, &[]).unwrap()
}

#[derive(Deserialize)]
struct Recording {
    logits: Vec<f32>,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    text: String,
    breakers: String,
    samplers: String,
    /// The tokens that may be drawn, with their probabilities.
    left: Vec<(u32, f64)>,
}

fn recording() -> Recording {
    serde_json::from_slice(&data("options/samplers.json")).unwrap()
}

fn best_logits(logits: &[f32]) -> Vec<Candidate> {
    let mut top: Vec<_> = Logits::All(logits).candidates().collect();
    filters::top_k(&mut top, TOP_LOGITS);
    top.reverse();
    top
}

#[test]
fn chains_leave_the_probabilities_that_llama_cpp_does() {
    let tokenizer = tokenizer();
    let Recording { logits, cases } = recording();
    let top = best_logits(&logits);
    let mut from_top = 0;
    for Case { text, breakers, samplers, left } in &cases {
        let tokens = tokenizer.encode(text, Special::AsText).unwrap();
        // The text comes at once as a prompt does, or token by token as a reply does.
        for piece in [usize::MAX, 1] {
            let mut sampler = sampler(&tokenizer, samplers, breakers);
            tokens.chunks(piece).for_each(|tokens| sampler.accept_all(tokens));
            let takes_top = piece == 1 && sampler.detail() == Detail::Top;
            from_top += usize::from(takes_top);
            sampler.choose(if takes_top { Logits::Top(&top) } else { Logits::All(&logits) }).unwrap();

            let Sampler { mut candidates, steps: Steps { temperature, .. }, .. } = sampler;
            candidates.sort_by_key(|candidate| candidate.token);
            let best = best_of(&candidates);
            let total = total_weight(&candidates, best, temperature);
            assert_eq!(candidates.len(), left.len(), "{samplers} after {text:?}");
            for (candidate, &(token, expected)) in candidates.iter().zip(left) {
                let found = candidate.weight(best, temperature) / total;
                let is_same = candidate.token == token && (found - expected).abs() < 3e-6;
                assert!(is_same, "{samplers} with {breakers:?}: token {token} has {found}, not {expected}");
            }
        }
    }
    // Five cases have a stage that needs the whole row, and in one DRY raises logits.
    assert_eq!(from_top, cases.len() - 6);
}

#[test]
fn xtc_acts_as_often_as_its_probability_says() {
    let mut logits = [f32::NEG_INFINITY; VOCABULARY];
    logits[..2].copy_from_slice(&[0.5, 0.0]);
    let mut sampler = sampler(&tokenizer(), "x0.25,0.1 t0", "");
    let second: u32 = (0..2000).map(|_| sampler.sample(&logits).unwrap()).sum();
    assert!((420..580).contains(&second), "{second}");
}

#[test]
fn dry_finds_the_repetitions_that_a_plain_search_does() {
    const WINDOW: usize = 37;
    let tokenizer = tokenizer();
    let alphabet = tokenizer.encode("qzx:", Special::AsText).unwrap();
    let mut sampler = sampler(&tokenizer, &format!("d1,2,1,{WINDOW}"), ":");
    let mut random = ChaCha8Rng::from_seed([2; 32]);
    let mut tokens = Vec::new();
    for _ in 0..600 {
        let token = alphabet[match random.next_u32() % 40 {
            0 => 3,
            1..4 => 2,
            4..12 => 1,
            _ => 0,
        }];
        tokens.push(token);
        sampler.accept(token);
        let window = &tokens[tokens.len().saturating_sub(WINDOW)..];
        for &next in &alphabet {
            let repeated = |end: usize| {
                let pairs = window[..end].iter().rev().zip(window.iter().rev());
                pairs.take_while(|(earlier, later)| earlier == later && **later != alphabet[3]).count()
            };
            let longest =
                (0..window.len()).filter(|&end| window[end] == next).map(repeated).max().unwrap_or(0);
            let expected =
                if longest == 0 || next == alphabet[3] { 0.0 } else { -(2f32.powi(longest as i32 - 1)) };
            assert_eq!(sampler.penalties.apply(Stage::Dry, next, 0.0), expected, "{next} after {window:?}");
        }
    }
    assert!(sampler.growing_bytes() < 32 * WINDOW);
}

/// A search that compares each earlier run anew would take 10^11 steps here.
#[test]
fn dry_takes_one_pass_over_a_long_loop_and_never_rules_a_token_out() {
    let mut sampler = sampler(&tokenizer(), "d0.8,1.75,2,-1 k40 y0.9 t0.5", "\n|qqqqz");
    sampler.accept_all(&vec![7; 1 << 18]);
    let mut logits = [f32::NEG_INFINITY; VOCABULARY];
    logits[7] = 50.0;
    for _ in 0..3 {
        sampler.accept(7);
        assert_eq!(sampler.sample(&logits).unwrap(), 7);
    }
    logits[8] = -50.0;
    assert_eq!(sampler.sample(&logits).unwrap(), 8);
}
