//! The stages that change a token's logit because of the tokens before it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::dry::Dry;
use super::order::Stage;
use super::{Sampling, Steps};

/// The state of the repetition penalties and of DRY. Each is `None` if it is off.
#[derive(Debug)]
pub(super) struct Penalties {
    settings: Sampling,
    recent: Option<PenaltyWindow>,
    dry: Option<Dry>,
}

impl Penalties {
    pub fn new(steps: &Steps, vocabulary: usize) -> Self {
        let settings = steps.sampling;
        let [_, dry_window] = steps.windows();
        let new_dry = |breakers| Dry::new(&steps.chain.dry, Arc::clone(breakers), dry_window, vocabulary);
        Self {
            settings,
            recent: settings
                .penalizes()
                .then(|| PenaltyWindow::new(settings.repeat_last_n.try_into().ok(), vocabulary)),
            dry: steps.breakers.as_ref().map(new_dry),
        }
    }

    pub fn accept(&mut self, tokens: &[u32], vocabulary: usize) {
        if let Some(recent) = &mut self.recent {
            tokens
                .iter()
                .filter(|&&token| (token as usize) < vocabulary)
                .for_each(|&token| recent.push(token));
        }
        if let Some(dry) = &mut self.dry {
            dry.accept(tokens);
        }
    }

    fn counts(&self) -> &[(u32, u32)] {
        self.recent.as_ref().map_or(&[], |recent| &recent.counts)
    }

    fn repeating(&self) -> &[u32] {
        self.dry.as_ref().map_or(&[], |dry| &dry.repeating)
    }

    /// How many logits the penalties change, and how many DRY does.
    pub fn changed_tokens(&self) -> [usize; 2] {
        [self.counts().len(), self.repeating().len()]
    }

    /// A token's logit after one of the two stages.
    pub fn apply(&self, stage: Stage, token: u32, logit: f32) -> f32 {
        match (stage, &self.recent, &self.dry) {
            (Stage::Penalties, Some(recent), _) => recent
                .position(token)
                .map_or(logit, |position| self.penalize(logit, recent.counts[position].1)),
            (Stage::Dry, _, Some(dry)) => dry.penalize(token, logit),
            _ => logit,
        }
    }

    /// The same for a whole row.
    pub fn apply_to_all(&self, stage: Stage, logits: &mut [f32]) {
        if stage == Stage::Penalties {
            for &(token, count) in self.counts() {
                logits[token as usize] = self.penalize(logits[token as usize], count);
            }
        } else {
            for &token in self.repeating() {
                logits[token as usize] = self.apply(stage, token, logits[token as usize]);
            }
        }
    }

    fn penalize(&self, logit: f32, count: u32) -> f32 {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        if !logit.is_finite() {
            return logit;
        }
        let scaled = if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
        let limit = |value: f32| value.clamp(f32::MIN, f32::MAX);
        // A huge penalty must not overflow, because an infinite logit is reported as a damaged model.
        limit(limit(scaled) - (count as f32 * frequency_penalty + presence_penalty))
    }

    /// The memory that grows as tokens are accepted.
    pub fn growing_bytes(&self) -> usize {
        self.dry.as_ref().map_or(0, Dry::heap_bytes)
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
