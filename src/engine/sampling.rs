//! Chooses the next token from the logits.
//!
//! The stages are llama.cpp's, in its order: penalties, top-k, top-p, min-p, temperature, a random draw.
//! What a seed gives is part of the interface. So ties go to the lower id, no result depends on how the
//! standard library selects or sorts, and a draw takes one 64-bit word from ChaCha8.

mod model_defaults;
mod order;

use std::cmp::Ordering;
use std::collections::VecDeque;

use rand::rngs::OsRng;
use rand::{RngCore, SeedableRng, TryRngCore};
use rand_chacha::ChaCha8Rng;

use crate::backend::{Candidate, Detail, Logits, TOP_LOGITS};
use crate::error::{IoContext, RequestCause, Result, fail};
pub use model_defaults::ModelSampling;
pub use order::SamplerOrder;

/// The longest window for the penalties, since it is allocated at the start.
const MAX_WINDOW_TOKENS: i32 = 1 << 22;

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

impl Sampling {
    /// Refuses the first parameter whose value has no meaning.
    pub(crate) fn check(&self) -> Result<()> {
        type Rule = (fn(f32) -> bool, &'static str);
        let finite: Rule = (f32::is_finite, "a finite number");
        let probability: Rule = (|value| (0.0..=1.0).contains(&value), "from 0 to 1");
        let factor: Rule = (|value| value.is_normal() && value > 0.0, "a finite number above 0");
        let refuse = |parameter, value, expected| {
            Err(RequestCause::InvalidSampling { parameter, value, expected }.into())
        };
        for (parameter, value, (is_valid, expected)) in [
            ("temperature", self.temperature, finite),
            ("top_p", self.top_p, probability),
            ("min_p", self.min_p, probability),
            ("repeat_penalty", self.repeat_penalty, factor),
            ("presence_penalty", self.presence_penalty, finite),
            ("frequency_penalty", self.frequency_penalty, finite),
        ] {
            if !is_valid(value) {
                return refuse(parameter, value.to_string(), expected.into());
            }
        }
        if !(-1..=MAX_WINDOW_TOKENS).contains(&self.repeat_last_n) {
            let expected = format!("from 0 to {MAX_WINDOW_TOKENS}, or -1 for all");
            return refuse("repeat_last_n", self.repeat_last_n.to_string(), expected);
        }
        Ok(())
    }

    fn penalizes(&self) -> bool {
        let has_penalty =
            self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0;
        has_penalty && self.repeat_last_n != 0
    }

    /// Whether a card's best logits are sure to hold all that pass top-k, with so many tokens banned and so many recent.
    /// That needs penalties which raise no logit, since one that rose might come from anywhere.
    pub(crate) fn detail(&self, banned: usize, recent: usize) -> Detail {
        let penalized = if self.penalizes() { recent } else { 0 };
        let only_lowers =
            self.repeat_penalty >= 1.0 && self.presence_penalty >= 0.0 && self.frequency_penalty >= 0.0;
        let is_covered = self.keep(usize::MAX) <= TOP_LOGITS.saturating_sub(banned + penalized);
        if is_covered && (penalized == 0 || only_lowers) { Detail::Top } else { Detail::All }
    }

    /// How many tokens pass top-k.
    fn keep(&self, vocabulary: usize) -> usize {
        match self.top_k {
            _ if self.temperature <= 0.0 => 1,
            ..=0 => vocabulary,
            top_k => vocabulary.min(top_k as usize),
        }
    }

    fn penalize(&self, logit: f32, count: u32) -> f32 {
        if !logit.is_finite() {
            return logit;
        }
        let scaled = if logit > 0.0 { logit / self.repeat_penalty } else { logit * self.repeat_penalty };
        let limit = |value: f32| value.clamp(f32::MIN, f32::MAX);
        // A huge penalty must not overflow, because an infinite logit is reported as a damaged model.
        limit(limit(scaled) - (count as f32 * self.frequency_penalty + self.presence_penalty))
    }
}

/// The sampling state of one sequence. It allocates only in [`Sampler::new`]: up to 20 bytes for each token of
/// the vocabulary, and 4 for each of the window.
#[derive(Debug)]
pub struct Sampler {
    settings: Sampling,
    vocabulary: usize,
    banned: Vec<u32>,
    /// `None` if there are no penalties.
    recent: Option<PenaltyWindow>,
    /// The logits after bans and penalties.
    adjusted: Vec<f32>,
    /// How many tokens pass top-k.
    keep: usize,
    candidates: Vec<Candidate>,
    random: ChaCha8Rng,
}

impl Sampler {
    /// A sampler for rows of `vocabulary` logits that never chooses a `banned` token.
    pub fn new(settings: Sampling, vocabulary: usize, banned: &[u32]) -> Result<Self> {
        settings.check()?;
        let seed = match settings.seed {
            Some(seed) => seed,
            None => {
                OsRng.try_next_u64().map_err(std::io::Error::other).doing(|| "get a random seed".into())?
            }
        };
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        let keep = settings.keep(vocabulary);
        let adjusts = settings.penalizes() || !banned.is_empty();
        Ok(Self {
            settings,
            vocabulary,
            banned: banned.iter().copied().filter(|&token| (token as usize) < vocabulary).collect(),
            recent: settings
                .penalizes()
                .then(|| PenaltyWindow::new(settings.repeat_last_n.try_into().ok(), vocabulary)),
            adjusted: Vec::with_capacity(if adjusts { vocabulary } else { 0 }),
            keep,
            candidates: Vec::with_capacity(vocabulary.min(TOP_LOGITS.max(2 * keep + BLOCK))),
            random: ChaCha8Rng::from_seed(key),
        })
    }

    /// Counts a token of the prompt or of the reply for the penalties. [`Self::sample`] does not count its own.
    pub fn accept(&mut self, token: u32) {
        if let Some(recent) = &mut self.recent
            && (token as usize) < self.vocabulary
        {
            recent.push(token);
        }
    }

    pub fn check_length(&self, logits: &[f32]) -> Result<()> {
        if logits.len() != self.vocabulary {
            fail!(Model, "the model gave {} logits for a vocabulary of {}", logits.len(), self.vocabulary);
        }
        Ok(())
    }

    /// How much of the logits the next token needs.
    pub fn detail(&self) -> Detail {
        self.settings.detail(self.banned.len(), self.recent.as_ref().map_or(0, |recent| recent.counts.len()))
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
            if let Some(recent) = &self.recent
                && let Ok(position) = recent.position(token)
            {
                logit = self.settings.penalize(logit, recent.counts[position].1);
            }
            if logit > f32::NEG_INFINITY && !self.banned.contains(&token) {
                self.candidates.push(Candidate { logit: logit + 0.0, token });
            }
        }
        sort_best(&mut self.candidates, self.keep);
        self.candidates.truncate(self.keep);
        self.choose_among_candidates()
    }

    /// Chooses a token. A logit of minus infinity rules its token out; NaN or plus infinity is an error.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        self.check_length(logits)?;
        let logits = if self.recent.is_some() || !self.banned.is_empty() {
            logits.clone_into(&mut self.adjusted);
            for &(token, count) in self.recent.iter().flat_map(|recent| &recent.counts) {
                self.adjusted[token as usize] = self.settings.penalize(logits[token as usize], count);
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
        let Some(best) = self.candidates.iter().copied().min_by(Candidate::order) else {
            fail!(Input, "no token can be chosen: every one is banned or impossible");
        };
        if self.keep == 1 {
            return Ok(best.token);
        }
        self.filter(best);
        Ok(self.draw(best))
    }

    /// Applies top-p and min-p. Each keeps a prefix of the ranking, so min-p can go first and spare top-p
    /// most of its sorting, as long as top-p's total is taken before.
    fn filter(&mut self, best: Candidate) {
        let Sampling { top_p, min_p, .. } = self.settings;
        let wanted = (top_p < 1.0).then(|| f64::from(top_p) * total_weight(&self.candidates, best, 1.0));
        let floor = best.logit + min_p.ln();
        self.candidates.retain(|candidate| candidate.logit >= floor);
        let Some(mut wanted) = wanted else { return };

        let mut sorted = 0;
        for position in 0..self.candidates.len() {
            if position == sorted {
                let more = (4 * sorted).max(BLOCK);
                sort_best(&mut self.candidates[sorted..], more);
                sorted += more;
            }
            wanted -= self.candidates[position].weight(best, 1.0);
            if wanted <= 0.0 {
                return self.candidates.truncate(position + 1);
            }
        }
    }

    fn draw(&mut self, best: Candidate) -> u32 {
        let temperature = self.settings.temperature;
        let uniform = (self.random.next_u64() >> 11) as f64 / (1u64 << 53) as f64;
        let mut remaining = uniform * total_weight(&self.candidates, best, temperature);
        let drawn = self.candidates.iter().find(|candidate| {
            remaining -= candidate.weight(best, temperature);
            remaining < 0.0
        });
        drawn.unwrap_or(&best).token
    }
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

/// How often each token occurs in the window of the penalties.
#[derive(Debug)]
struct PenaltyWindow {
    /// `None` if no token is ever forgotten.
    window: Option<usize>,
    tokens: VecDeque<u32>,
    /// Tokens in ascending order, each with a count above zero.
    counts: Vec<(u32, u32)>,
}

impl PenaltyWindow {
    fn new(window: Option<usize>, vocabulary: usize) -> Self {
        let distinct = window.map_or(vocabulary, |window| window.min(vocabulary));
        Self {
            window,
            tokens: VecDeque::with_capacity(window.unwrap_or(0)),
            counts: Vec::with_capacity(distinct),
        }
    }

    fn push(&mut self, token: u32) {
        if let Some(window) = self.window {
            if self.tokens.len() == window
                && let Some(Ok(position)) = self.tokens.pop_front().map(|oldest| self.position(oldest))
            {
                self.counts[position].1 -= 1;
                if self.counts[position].1 == 0 {
                    self.counts.remove(position);
                }
            }
            self.tokens.push_back(token);
        }
        match self.position(token) {
            Ok(position) => self.counts[position].1 += 1,
            Err(position) => self.counts.insert(position, (token, 1)),
        }
    }

    fn position(&self, token: u32) -> Result<usize, usize> {
        self.counts.binary_search_by_key(&token, |&(token, _)| token)
    }
}

impl Candidate {
    /// Orders the likelier token first, and among equals the one with the lower id.
    fn order(&self, other: &Self) -> Ordering {
        other.logit.total_cmp(&self.logit).then(self.token.cmp(&other.token))
    }

    /// The ratio of this token's probability to that of `best`, at this temperature.
    fn weight(self, best: Self, temperature: f32) -> f64 {
        ((self.logit - best.logit) / temperature).exp().into()
    }
}

fn total_weight(candidates: &[Candidate], best: Candidate, temperature: f32) -> f64 {
    candidates.iter().map(|candidate| candidate.weight(best, temperature)).sum()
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
        sort_best(candidates, keep);
        candidates.truncate(keep);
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

/// Moves the `count` best to the front, ranked, and leaves the rest in any order.
fn sort_best(candidates: &mut [Candidate], count: usize) {
    let best = if count < candidates.len() {
        candidates.select_nth_unstable_by(count, Candidate::order).0
    } else {
        candidates
    };
    best.sort_unstable_by(Candidate::order);
}

#[cfg(test)]
mod tests;
