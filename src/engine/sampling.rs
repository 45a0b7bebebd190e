//! Chooses the next token from the logits.
//!
//! The stages are llama.cpp's, and a random draw follows them.
//! What a seed gives is part of the interface. So ties go to the lower id, no result depends on how the
//! standard library selects or sorts, and a draw takes one 64-bit word from ChaCha8.

mod chain;
mod dry;
mod filters;
mod model_defaults;
mod order;
mod penalties;

use rand::rngs::OsRng;
use rand::{RngCore, SeedableRng, TryRngCore};
use rand_chacha::ChaCha8Rng;

use crate::backend::{Candidate, Detail, Logits, TOP_LOGITS};
use crate::error::{IoContext, RequestCause, Result, fail};
pub use chain::{Chain, Steps};
pub use dry::DrySettings;
use filters::{best_of, total_weight};
pub use model_defaults::ModelSampling;
pub use order::SamplerOrder;
use order::Stage;
use penalties::Penalties;

/// The longest window for the penalties, since it is allocated at the start.
const MAX_WINDOW_TOKENS: i32 = 1 << 22;
/// llama.cpp keeps its seed in 32 bits, so it and its clients also write -1 as this.
pub const RANDOM_SEED: u64 = u32::MAX as u64;

/// How to choose tokens. The names, meanings and defaults are llama.cpp's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits that the filters kept. At 0 or less, the most likely token is taken.
    pub temperature: f32,
    /// Keeps this many of the most likely tokens; 0 or less keeps all.
    pub top_k: i32,
    /// Keeps the fewest tokens that have this share of the probability; 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens with at least this share of the best one's probability; 0 keeps all.
    pub min_p: f32,
    /// Divides the positive logit of a recent token, and multiplies a negative one; 1 changes nothing.
    pub repeat_penalty: f32,
    /// How many tokens count as recent; 0 turns the penalties off, and -1 means all.
    pub repeat_last_n: i32,
    /// Is subtracted from the logit of a recent token.
    pub presence_penalty: f32,
    /// Is subtracted for each time that the token occurred recently.
    pub frequency_penalty: f32,
    /// `None` takes one from the operating system.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            repeat_last_n: 64,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: None,
        }
    }
}

/// A test of a number, and what the number must be to pass it.
type Rule = (fn(f32) -> bool, &'static str);
const FINITE: Rule = (f32::is_finite, "a finite number");

fn invalid(parameter: &'static str, value: impl ToString, expected: impl Into<String>) -> Result<()> {
    Err(RequestCause::InvalidSampling { parameter, value: value.to_string(), expected: expected.into() }
        .into())
}

fn check_numbers(numbers: &[(&'static str, f32, Rule)]) -> Result<()> {
    let wrong = numbers.iter().find(|(_, value, (is_valid, _))| !is_valid(*value));
    wrong.map_or(Ok(()), |&(parameter, value, (_, expected))| invalid(parameter, value, expected))
}

impl Sampling {
    /// Refuses the first parameter whose value has no meaning.
    pub(crate) fn check(&self) -> Result<()> {
        let probability: Rule = (|value| (0.0..=1.0).contains(&value), "from 0 to 1");
        let factor: Rule = (|value| value.is_normal() && value > 0.0, "a finite number above 0");
        check_numbers(&[
            ("temperature", self.temperature, FINITE),
            ("top_p", self.top_p, probability),
            ("min_p", self.min_p, probability),
            ("repeat_penalty", self.repeat_penalty, factor),
            ("presence_penalty", self.presence_penalty, FINITE),
            ("frequency_penalty", self.frequency_penalty, FINITE),
        ])?;
        if !(-1..=MAX_WINDOW_TOKENS).contains(&self.repeat_last_n) {
            let expected = format!("from 0 to {MAX_WINDOW_TOKENS}, or -1 for all");
            return invalid("repeat_last_n", self.repeat_last_n, expected);
        }
        Ok(())
    }

    fn penalizes(&self) -> bool {
        let has_penalty =
            self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0;
        has_penalty && self.repeat_last_n != 0
    }
}

/// The sampling state of one sequence. It takes up to 24 bytes for each token of the vocabulary, and 4 for each of the
/// penalties' window. Only DRY allocates later, as its window fills.
#[derive(Debug)]
pub struct Sampler {
    steps: Steps,
    vocabulary: usize,
    banned: Vec<u32>,
    penalties: Penalties,
    /// The logits after bans and penalties.
    adjusted: Vec<f32>,
    /// How many tokens become candidates.
    keep: usize,
    candidates: Vec<Candidate>,
    random: ChaCha8Rng,
}

impl Sampler {
    /// A sampler for rows of `vocabulary` logits that never chooses a `banned` token.
    pub fn new(settings: Sampling, vocabulary: usize, banned: &[u32]) -> Result<Self> {
        Self::with_steps(Steps::new(settings, &Chain::default(), None)?, vocabulary, banned)
    }

    /// The same for any chain of samplers.
    pub fn with_steps(steps: Steps, vocabulary: usize, banned: &[u32]) -> Result<Self> {
        let seed = match steps.sampling.seed {
            Some(seed) => seed,
            None => {
                OsRng.try_next_u64().map_err(std::io::Error::other).doing(|| "get a random seed".into())?
            }
        };
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        let keep = steps.keep.min(vocabulary);
        let adjusts = !steps.leading.is_empty() || !banned.is_empty();
        Ok(Self {
            penalties: Penalties::new(&steps, vocabulary),
            steps,
            vocabulary,
            banned: banned.iter().copied().filter(|&token| (token as usize) < vocabulary).collect(),
            adjusted: Vec::with_capacity(if adjusts { vocabulary } else { 0 }),
            keep,
            candidates: Vec::with_capacity(vocabulary.min(TOP_LOGITS.max(2 * keep + BLOCK))),
            random: ChaCha8Rng::from_seed(key),
        })
    }

    /// Counts a token of the reply for the penalties. [`Self::sample`] does not count its own.
    pub fn accept(&mut self, token: u32) {
        self.accept_all(&[token]);
    }

    /// The same for many tokens, such as a prompt's.
    pub fn accept_all(&mut self, tokens: &[u32]) {
        self.penalties.accept(tokens, self.vocabulary);
    }

    /// The memory that grows as tokens are accepted.
    pub fn growing_bytes(&self) -> usize {
        self.penalties.growing_bytes()
    }

    pub fn check_length(&self, logits: &[f32]) -> Result<()> {
        if logits.len() != self.vocabulary {
            fail!(Model, "the model gave {} logits for a vocabulary of {}", logits.len(), self.vocabulary);
        }
        Ok(())
    }

    /// How much of the logits the next token needs.
    pub fn detail(&self) -> Detail {
        self.steps.detail(self.banned.len(), self.penalties.changed_tokens())
    }

    /// Chooses a token from as much of a row as [`Self::detail`] asked for. It is the one that the whole row would give.
    pub fn choose(&mut self, logits: Logits) -> Result<u32> {
        let top = match logits {
            Logits::All(all) => return self.sample(all),
            Logits::Top(top) => top,
        };
        self.candidates.clear();
        for &Candidate { mut logit, token } in top {
            check_finite(logit, token)?;
            for &stage in &self.steps.leading {
                logit = self.penalties.apply(stage, token, logit);
            }
            if logit > f32::NEG_INFINITY && !self.banned.contains(&token) {
                self.candidates.push(Candidate { logit: logit + 0.0, token });
            }
        }
        filters::top_k(&mut self.candidates, self.keep);
        self.choose_among_candidates()
    }

    /// Chooses a token. A logit of minus infinity rules its token out; NaN or plus infinity is an error.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        self.check_length(logits)?;
        let logits = if !self.steps.leading.is_empty() || !self.banned.is_empty() {
            logits.clone_into(&mut self.adjusted);
            for &stage in &self.steps.leading {
                self.penalties.apply_to_all(stage, &mut self.adjusted);
            }
            // Unlike assigning, subtracting keeps a NaN, so that it is still reported.
            for &token in &self.banned {
                self.adjusted[token as usize] -= f32::INFINITY;
            }
            &self.adjusted
        } else {
            logits
        };
        gather_best(logits, self.keep, &mut self.candidates)?;
        self.choose_among_candidates()
    }

    fn choose_among_candidates(&mut self) -> Result<u32> {
        if self.candidates.is_empty() {
            fail!(Input, "no token can be chosen: every one is banned or impossible");
        }
        self.apply_later_stages();
        Ok(self.draw())
    }

    fn apply_later_stages(&mut self) {
        let Steps { sampling, chain, later, .. } = &self.steps;
        let candidates = &mut self.candidates;
        let mut stages = later.iter().copied().peekable();
        while let Some(stage) = stages.next() {
            match stage {
                Stage::Penalties | Stage::Dry => {
                    for Candidate { logit, token } in candidates.iter_mut() {
                        *logit = self.penalties.apply(stage, *token, *logit) + 0.0;
                    }
                }
                Stage::TopNSigma => filters::top_n_sigma(candidates, chain.top_n_sigma),
                Stage::TopK => filters::top_k(candidates, sampling.top_k as usize),
                Stage::Typical => filters::typical(candidates, chain.typical_p),
                Stage::TopP => {
                    let min_p = stages.next_if_eq(&Stage::MinP).map_or(0.0, |_| sampling.min_p);
                    filters::top_p(candidates, sampling.top_p, min_p);
                }
                Stage::MinP => filters::min_p(candidates, sampling.min_p),
                Stage::Xtc if uniform(&mut self.random) >= chain.xtc_probability.into() => {}
                Stage::Xtc => filters::exclude_top_choices(candidates, chain.xtc_threshold),
                Stage::Temperature if sampling.temperature <= 0.0 => filters::top_k(candidates, 1),
                Stage::Temperature => {
                    for Candidate { logit, .. } in candidates.iter_mut() {
                        *logit = (*logit / sampling.temperature).clamp(f32::MIN, f32::MAX);
                    }
                }
            }
        }
    }

    fn draw(&mut self) -> u32 {
        let best = best_of(&self.candidates);
        let temperature = self.steps.temperature;
        let mut remaining = uniform(&mut self.random) * total_weight(&self.candidates, best, temperature);
        let drawn = self.candidates.iter().find(|candidate| {
            remaining -= candidate.weight(best, temperature);
            remaining < 0.0
        });
        drawn.unwrap_or(&best).token
    }
}

/// A number from 0 up to 1.
fn uniform(random: &mut ChaCha8Rng) -> f64 {
    (random.next_u64() >> 11) as f64 / (1u64 << 53) as f64
}

/// The logarithms of the probabilities that the model itself gives, before any setting changes them.
pub struct Logprobs<'a> {
    logits: &'a [f32],
    log_total: f64,
}

impl<'a> Logprobs<'a> {
    /// What OpenAI reports for an impossible token, since JSON has no infinity.
    const LEAST: f32 = -9999.0;

    pub fn new(logits: &'a [f32]) -> Self {
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - top).exp())).sum();
        Self { logits, log_total: f64::from(top) + total.ln() }
    }

    pub fn of(&self, token: u32) -> f32 {
        ((f64::from(self.logits[token as usize]) - self.log_total) as f32).max(Self::LEAST)
    }

    /// The most likely tokens, ranked.
    pub fn best(&self, count: usize) -> Result<Vec<(u32, f32)>> {
        let mut candidates = Vec::new();
        gather_best(self.logits, count.min(self.logits.len()).max(1), &mut candidates)?;
        candidates.sort_unstable_by(Candidate::order);
        Ok(candidates.iter().take(count).map(|best| (best.token, self.of(best.token))).collect())
    }
}

/// The search for the best tokens tests this many logits at once, and skips them if none is good enough.
const BLOCK: usize = 64;

/// Leaves the `keep` best tokens in `candidates`: ranked, or by id if `keep` is the whole vocabulary.
fn gather_best(logits: &[f32], keep: usize, candidates: &mut Vec<Candidate>) -> Result<()> {
    candidates.clear();
    let mut threshold = f32::NEG_INFINITY;
    for (first, block) in (0..).step_by(BLOCK).zip(logits.chunks(BLOCK)) {
        // Few blocks have a logit above the threshold. This test has no early exit, so the compiler vectorizes it.
        // A NaN fails it, and is reported below.
        if block.iter().fold(true, |below, &logit| below & (logit <= threshold)) {
            continue;
        }
        for (token, &logit) in (first..).zip(block) {
            check_finite(logit, token)?;
            if logit > threshold {
                // Adding zero turns -0 into 0, which `total_cmp` would rank apart.
                candidates.push(Candidate { logit: logit + 0.0, token });
            }
        }
        if candidates.len() >= 2 * keep {
            threshold = candidates.select_nth_unstable_by(keep - 1, Candidate::order).1.logit;
            candidates.truncate(keep);
        }
    }
    if keep < logits.len() {
        filters::top_k(candidates, keep);
    }
    Ok(())
}

/// Minus infinity passes, since it only rules its token out.
fn check_finite(logit: f32, token: u32) -> Result<()> {
    if logit.is_nan() || logit == f32::INFINITY {
        fail!(
            Model,
            "the logit of token {token} is not finite; the file may be damaged, so download it again"
        );
    }
    Ok(())
}

#[cfg(test)]
mod chain_tests;
#[cfg(test)]
mod tests;
