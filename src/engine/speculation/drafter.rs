//! The drafter of one sequence: its present draft, and how often its recent drafts were accepted.

use super::lookup::Lookup;
use crate::backend::{Candidate, Logits};
use crate::settings::Speculation;

/// Acceptance is tracked in buckets: for the lookup by the length of its match (1, 2, 4, … 64 tokens), and for the MTP
/// head by the token's index in the draft. A draft model predicts as well at any index, so it has one bucket.
const BUCKETS: usize = 7;
/// The acceptance rates that are assumed before any has been observed.
const LOOKUP_PRIORS: [f64; BUCKETS] = [0.2, 0.35, 0.6, 0.8, 0.9, 0.95, 0.97];
const HEAD_PRIORS: [f64; BUCKETS] = [0.75, 0.7, 0.65, 0.6, 0.6, 0.6, 0.6];
const MODEL_PRIORS: [f64; BUCKETS] = [0.85; BUCKETS];
/// The counts are multiplied by this after each token, so that a head that was given up is tried again in time.
const DECAY: f64 = 1.0 - 1.0 / 256.0;
/// A network's confidence is its token's share of the probability of this many likeliest tokens, as in llama.cpp.
const CONFIDENCE_TOP_K: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DraftSource {
    /// An n-gram lookup in the sequence itself.
    #[default]
    Lookup,
    /// The model's MTP head.
    Head,
    /// A draft model.
    Model,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    drafted: f64,
    rejected: f64,
}

/// The decayed counts of one source, for each bucket. The last bucket also takes all that lie beyond it.
#[derive(Default)]
struct Acceptance([Counts; BUCKETS]);

impl Acceptance {
    fn record(&mut self, bucket: usize, is_accepted: bool) {
        let counts = &mut self.0[bucket.min(BUCKETS - 1)];
        counts.drafted += 1.0;
        counts.rejected += f64::from(!is_accepted);
    }

    fn decay(&mut self) {
        for counts in &mut self.0 {
            counts.drafted *= DECAY;
            counts.rejected *= DECAY;
        }
    }

    /// The prior weighs as much as a run of observed tokens that has its rate and exactly one rejection.
    fn rate(&self, bucket: usize, priors: &[f64; BUCKETS]) -> f64 {
        let bucket = bucket.min(BUCKETS - 1);
        let Counts { drafted, rejected } = self.0[bucket];
        1.0 - (rejected + 1.0) / (drafted + 1.0 / (1.0 - priors[bucket]))
    }
}

pub struct Drafter {
    lookup: Option<Lookup>,
    lookup_acceptance: Acceptance,
    /// That of the MTP head or the draft model.
    network_acceptance: Acceptance,
    /// How many tokens have been chosen since it was made.
    pub answer_tokens: usize,
    /// How many tokens the draft model would first have to catch up on.
    pub backlog: usize,
    /// The tokens that the next pass verifies.
    pub draft: Vec<u32>,
    pub source: DraftSource,
}

impl Drafter {
    /// A drafter for a sequence that starts with `tokens`, and may grow to `max_length`.
    pub fn new(settings: &Speculation, tokens: &[u32], max_length: usize) -> Self {
        let mut lookup = settings.lookup.map(|settings| Lookup::new(settings, max_length));
        if let Some(lookup) = &mut lookup {
            lookup.advance(tokens);
        }
        Self {
            lookup,
            lookup_acceptance: Acceptance::default(),
            network_acceptance: Acceptance::default(),
            answer_tokens: 0,
            backlog: 0,
            draft: Vec::with_capacity(settings.most_tokens()),
            source: DraftSource::default(),
        }
    }

    pub fn has_match(&self) -> bool {
        self.lookup.as_ref().and_then(Lookup::found).is_some()
    }

    /// The probability that a draft's token at `index` is accepted, if those before it are.
    pub fn acceptance(&self, source: DraftSource, index: usize) -> f64 {
        match (source, self.lookup.as_ref().and_then(Lookup::found)) {
            (DraftSource::Head, _) => self.network_acceptance.rate(index, &HEAD_PRIORS),
            (DraftSource::Model, _) => self.network_acceptance.rate(0, &MODEL_PRIORS),
            (DraftSource::Lookup, Some(found)) => {
                self.lookup_acceptance.rate((found.length + index).ilog2() as usize, &LOOKUP_PRIORS)
            }
            (DraftSource::Lookup, None) => 0.0,
        }
    }

    /// Drafts the `length` tokens that followed the lookup's match.
    pub fn draft_from_lookup(&mut self, tokens: &[u32], length: usize) {
        if let Some(found) = self.lookup.as_ref().and_then(Lookup::found) {
            self.draft.extend(found.continuation(tokens).take(length));
        }
    }

    /// Learns that the last of `tokens` was chosen from the pass's row of logits at `index`, and returns whether the
    /// draft has the same token there.
    ///
    /// The lookup's prediction is scored even if it was not drafted, so learning its acceptance costs no pass.
    pub fn observe(&mut self, tokens: &[u32], index: usize) -> bool {
        let token = tokens[tokens.len() - 1];
        self.lookup_acceptance.decay();
        self.network_acceptance.decay();
        self.answer_tokens += 1;
        if let Some(lookup) = &mut self.lookup {
            if let Some(found) = lookup.found() {
                self.lookup_acceptance.record(found.length.ilog2() as usize, tokens[found.next] == token);
            }
            lookup.advance(tokens);
        }
        let Some(&drafted) = self.draft.get(index) else { return false };
        match self.source {
            DraftSource::Lookup => {}
            DraftSource::Head => self.network_acceptance.record(index, drafted == token),
            DraftSource::Model => self.network_acceptance.record(0, drafted == token),
        }
        drafted == token
    }
}

/// The likeliest token of a network's logits, unless its confidence in it is below `min_probability`.
pub fn confident_token(logits: Logits, min_probability: f32) -> Option<u32> {
    let mut top_logits = [f32::NEG_INFINITY; CONFIDENCE_TOP_K];
    let mut best_token = 0;
    for Candidate { logit, token } in logits.candidates() {
        if logit == top_logits[0] {
            best_token = best_token.min(token);
        }
        if logit > top_logits[CONFIDENCE_TOP_K - 1] {
            let rank = top_logits.partition_point(|&other| other >= logit);
            top_logits[rank..].rotate_right(1);
            top_logits[rank] = logit;
            if rank == 0 {
                best_token = token;
            }
        }
    }
    // If the best logit is not finite, the probability is NaN and nothing is drafted.
    let probability = 1.0 / top_logits.iter().map(|logit| (logit - top_logits[0]).exp()).sum::<f32>();
    (probability >= min_probability).then_some(best_token)
}
