//! DRY ("don't repeat yourself"), which penalizes a token that would continue an earlier run of tokens.

use std::fmt;
use std::sync::Arc;

use super::{FINITE, check_numbers, invalid};
use crate::error::Result;
use crate::text::{Special, Tokenizer};

const MAX_BREAKERS: usize = 128;
/// As in llama.cpp, a longer breaker is cut, and so is the part of it that follows its first token.
const MAX_BREAKER_BYTES: usize = 40;
const MAX_TAIL_TOKENS: usize = 20;

/// The names, meanings and defaults are llama.cpp's.
#[derive(Clone, Debug, PartialEq)]
pub struct DrySettings {
    /// The penalty is `multiplier * base ^ (length - allowed_length)`, for a repetition that is `length` tokens long
    /// before the token. At 0, DRY is off.
    pub multiplier: f32,
    pub base: f32,
    pub allowed_length: i32,
    /// How many of the latest tokens are searched; -1 is all.
    pub penalty_last_n: i32,
    /// No repetition reaches back across one of these texts.
    pub breakers: Arc<[String]>,
}

impl Default for DrySettings {
    fn default() -> Self {
        let breakers = ["\n", ":", "\"", "*"].map(String::from).into();
        Self { multiplier: 0.0, base: 1.75, allowed_length: 2, penalty_last_n: 64, breakers }
    }
}

impl DrySettings {
    pub(super) fn is_on(&self) -> bool {
        self.multiplier != 0.0 && self.penalty_last_n != 0
    }

    /// As in llama.cpp, a base below 1 leaves the present one.
    pub fn base_or(&self, base: Option<f32>) -> f32 {
        base.filter(|&base| base >= 1.0 || base.is_nan()).unwrap_or(self.base)
    }

    pub(super) fn check(&self) -> Result<()> {
        check_numbers(&[("dry_multiplier", self.multiplier, FINITE), ("dry_base", self.base, FINITE)])?;
        if !self.is_on() {
            return Ok(());
        } else if self.allowed_length < 0 {
            return invalid("dry_allowed_length", self.allowed_length, "0 or more");
        } else if self.penalty_last_n < -1 {
            return invalid("dry_penalty_last_n", self.penalty_last_n, "0 or more, or -1 for all");
        } else if self.breakers.len() > MAX_BREAKERS {
            let given = format!("a list of {}", self.breakers.len());
            return invalid("dry_sequence_breakers", given, format!("one of at most {MAX_BREAKERS}"));
        }
        Ok(())
    }
}

/// A breaker that begins at the end of one token, and goes on in others.
struct Split {
    start: Vec<u8>,
    /// The tokens of the rest, of which there is at least one.
    tail: Vec<u32>,
}

/// Finds the sequence breakers among tokens. It reads their texts as it meets them, so no request has to go through the
/// vocabulary.
pub(super) struct Breakers {
    tokenizer: Arc<Tokenizer>,
    texts: Vec<Vec<u8>>,
    /// In the order of their last tokens.
    splits: Vec<Split>,
}

impl fmt::Debug for Breakers {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.texts.fmt(out)
    }
}

impl Breakers {
    pub fn new(breakers: &[String], tokenizer: &Arc<Tokenizer>) -> Result<Self> {
        let mut texts = Vec::new();
        let mut splits = Vec::new();
        for breaker in breakers.iter().filter(|breaker| !breaker.is_empty()) {
            let text = &breaker[..breaker.floor_char_boundary(MAX_BREAKER_BYTES)];
            for (start, rest) in text.char_indices().skip(1).map(|(index, _)| text.split_at(index)) {
                let tokens = tokenizer.encode(rest, Special::AsText)?;
                let tail = tokens[..tokens.len().min(MAX_TAIL_TOKENS)].to_vec();
                splits.extend((!tail.is_empty()).then(|| Split { start: start.into(), tail }));
            }
            texts.push(text.into());
        }
        splits.sort_by_key(|split| split.tail.last().copied());
        Ok(Self { tokenizer: Arc::clone(tokenizer), texts, splits })
    }

    fn is_within(&self, token: u32) -> bool {
        let piece = self.tokenizer.piece_with_special(token);
        self.texts.iter().any(|text| piece.windows(text.len()).any(|part| part == text))
    }

    /// The position of the first token of the shortest breaker that `tokens` end with.
    fn start_of_last(&self, tokens: &[u32]) -> Option<usize> {
        let last = tokens.last()?;
        if self.is_within(*last) {
            return Some(tokens.len() - 1);
        }
        let splits = &self.splits[self.splits.partition_point(|split| split.tail.last() < Some(last))..];
        let start_of = |split: &Split| {
            let (first, before) = tokens.strip_suffix(&split.tail[..])?.split_last()?;
            self.tokenizer.piece_with_special(*first).ends_with(&split.start).then_some(before.len())
        };
        splits.iter().take_while(|split| split.tail.last() == Some(last)).filter_map(start_of).max()
    }

    pub fn heap_bytes(&self) -> usize {
        let split_bytes = size_of::<Split>() + MAX_BREAKER_BYTES + MAX_TAIL_TOKENS * size_of::<u32>();
        (self.splits.capacity() + self.texts.capacity()) * split_bytes
    }
}

/// The repetitions of one sequence. A new token costs one pass over the window, whatever that holds.
#[derive(Debug)]
pub(super) struct Dry {
    settings: DrySettings,
    breakers: Arc<Breakers>,
    window: usize,
    /// The latest tokens. Those before the window are dropped from time to time.
    tokens: Vec<u32>,
    /// The positions in `tokens` of the breaker that starts last: that of its first token, and that after its last.
    breaker: Option<(usize, usize)>,
    /// For each distance from 1 on, the length of the run that ends so far back and equals the end of `tokens`.
    matches: Vec<u32>,
    /// For each token of the vocabulary, one more than the longest repetition that it would continue, or else 0.
    longest: Vec<u32>,
    /// The tokens for which that is not 0.
    pub repeating: Vec<u32>,
}

impl Dry {
    pub fn new(settings: &DrySettings, breakers: Arc<Breakers>, window: usize, vocabulary: usize) -> Self {
        Self {
            settings: settings.clone(),
            breakers,
            window,
            tokens: Vec::new(),
            breaker: None,
            matches: Vec::new(),
            longest: vec![0; vocabulary],
            repeating: Vec::new(),
        }
    }

    pub fn accept(&mut self, tokens: &[u32]) {
        if self.tokens.len() / 2 >= self.window {
            let dropped = self.tokens.len() - self.window;
            self.tokens.drain(..dropped);
            self.breaker =
                self.breaker.and_then(|(start, end)| Some((start.checked_sub(dropped)?, end - dropped)));
        }
        self.tokens.extend(tokens);
        for end in (self.tokens.len() - tokens.len() + 1..=self.tokens.len()).rev() {
            if self.breaker.is_some_and(|(start, _)| end <= start) {
                break;
            }
            let found = self.breakers.start_of_last(&self.tokens[..end]).map(|start| (start, end));
            self.breaker = self.breaker.max(found);
        }
        self.find_repetitions();
    }

    fn find_repetitions(&mut self) {
        for token in self.repeating.drain(..) {
            self.longest[token as usize] = 0;
        }
        let first = self.tokens.len().saturating_sub(self.window);
        let window = &self.tokens[first..];
        let breaker_end = self.breaker.filter(|&(start, _)| start >= first).map_or(first, |(_, end)| end);
        let limit = self.tokens.len() - breaker_end;
        let allowed = self.settings.allowed_length as usize;
        if window.len() <= allowed || limit < allowed {
            return;
        }

        // This is the Z algorithm, backwards. The match at `furthest`, which reaches furthest back, is a copy of
        // the end, so what is known of the end holds within it.
        let back = |distance: usize| window[window.len() - 1 - distance];
        self.matches.clear();
        self.matches.push(0);
        let (mut furthest, mut reach) = (0, 0);
        for distance in 1..window.len() {
            let mut length = 0;
            if distance < reach {
                length = (self.matches[distance - furthest] as usize).min(reach - distance);
            }
            while length < limit
                && distance + length < window.len()
                && back(length) == back(distance + length)
            {
                length += 1;
            }
            if distance + length > reach {
                (furthest, reach) = (distance, distance + length);
            }
            self.matches.push(length as u32);
            let next = back(distance - 1);
            if length >= allowed
                && let Some(longest) = self.longest.get_mut(next as usize)
            {
                if *longest == 0 {
                    self.repeating.push(next);
                }
                *longest = (*longest).max(length as u32 + 1);
            }
        }
        for token in self.repeating.extract_if(.., |token| self.breakers.is_within(*token)) {
            self.longest[token as usize] = 0;
        }
    }

    /// A finite logit stays finite, so a grammar may still force the token.
    pub fn penalize(&self, token: u32, logit: f32) -> f32 {
        let DrySettings { multiplier, base, allowed_length, .. } = self.settings;
        match self.longest[token as usize].checked_sub(1) {
            Some(length) if logit.is_finite() => {
                let penalty = f64::from(multiplier) * f64::from(base).powi(length as i32 - allowed_length);
                (logit - penalty as f32).clamp(f32::MIN, f32::MAX)
            }
            _ => logit,
        }
    }

    /// Its memory, but for the tables that grow with the vocabulary.
    pub fn heap_bytes(&self) -> usize {
        (self.tokens.capacity() + self.matches.capacity() + self.repeating.capacity()) * size_of::<u32>()
    }
}
