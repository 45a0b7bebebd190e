//! One sequence's guesses, and how often they have lately been right.

use super::lookup::Lookup;
use crate::settings::Speculation;

const KINDS: usize = 7;
/// Before anything is known: for matches of 1, 2, 4, … 64 tokens, and for the head's first, second, … guess.
const LOOKUP_CHANCES: [f64; KINDS] = [0.2, 0.35, 0.6, 0.8, 0.9, 0.95, 0.97];
const HEAD_CHANCES: [f64; KINDS] = [0.75, 0.7, 0.65, 0.6, 0.6, 0.6, 0.6];
/// What is left of a count after each token. So a head that was given up gets another try.
const FADING: f64 = 1.0 - 1.0 / 256.0;
/// `--spec-draft-p-min` is a share of so many of the likeliest tokens, as in llama.cpp.
const RIVALS: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    Lookup,
    Head,
}

/// For each kind of guess: how many were made, and how many were wrong.
#[derive(Default)]
struct Record([(f64, f64); KINDS]);

impl Record {
    fn add(&mut self, kind: usize, was_right: bool) {
        let (made, wrong) = &mut self.0[kind.min(KINDS - 1)];
        (*made, *wrong) = (*made + 1.0, *wrong + f64::from(!was_right));
    }

    /// The chance that was expected counts as a run of guesses that ends in one wrong one.
    fn chance(&self, kind: usize, expected: &[f64; KINDS]) -> f64 {
        let kind = kind.min(KINDS - 1);
        let (made, wrong) = self.0[kind];
        1.0 - (wrong + 1.0) / (made + 1.0 / (1.0 - expected[kind]))
    }
}

pub struct Guesser {
    lookup: Option<Lookup>,
    by_match: Record,
    by_depth: Record,
    /// What the next pass verifies.
    pub draft: Vec<u32>,
    pub origin: Origin,
}

impl Guesser {
    /// For a sequence that starts with `tokens`, and will have up to `context`.
    pub fn new(settings: &Speculation, tokens: &[u32], context: usize) -> Self {
        let mut lookup = settings.lookup.map(|settings| Lookup::new(settings, context));
        lookup.iter_mut().for_each(|lookup| lookup.advance(tokens));
        let (by_match, by_depth, origin) = Default::default();
        Self { lookup, by_match, by_depth, draft: Vec::with_capacity(settings.most_tokens()), origin }
    }

    pub fn has_match(&self) -> bool {
        self.lookup.as_ref().is_some_and(|lookup| lookup.found().is_some())
    }

    /// The chance that a draft's token at `index` is right, if those before it are.
    pub fn chance(&self, origin: Origin, index: usize) -> f64 {
        match (origin, self.lookup.as_ref().and_then(Lookup::found)) {
            (Origin::Head, _) => self.by_depth.chance(index, &HEAD_CHANCES),
            (_, Some(found)) => {
                self.by_match.chance((found.length + index).ilog2() as usize, &LOOKUP_CHANCES)
            }
            (_, None) => 0.0,
        }
    }

    /// Drafts `length` tokens from the match.
    pub fn copy(&mut self, tokens: &[u32], length: usize) {
        let found = self.lookup.as_ref().and_then(Lookup::found);
        self.draft.extend(found.into_iter().flat_map(|found| found.continuation(tokens)).take(length));
    }

    /// Event: the last of `tokens` was chosen from the pass's logits at `index`. Returns whether the draft has it there.
    ///
    /// The lookup's guess is scored even if it was not drafted, so learning of it costs no pass.
    pub fn learn(&mut self, tokens: &[u32], index: usize) -> bool {
        let token = tokens[tokens.len() - 1];
        for (made, wrong) in self.by_match.0.iter_mut().chain(&mut self.by_depth.0) {
            (*made, *wrong) = (*made * FADING, *wrong * FADING);
        }
        if let Some(lookup) = &mut self.lookup {
            if let Some(found) = lookup.found() {
                self.by_match.add(found.length.ilog2() as usize, tokens[found.next] == token);
            }
            lookup.advance(tokens);
        }
        let was_right = self.draft.get(index).map(|&guess| guess == token);
        if let (Some(was_right), Origin::Head) = (was_right, self.origin) {
            self.by_depth.add(index, was_right);
        }
        was_right == Some(true)
    }
}

/// The head's guess, unless it is less sure of it than `least_probability`.
pub fn likeliest(logits: &[f32], least_probability: f32) -> Option<u32> {
    let mut best = [(f32::NEG_INFINITY, 0); RIVALS];
    for (token, &logit) in (0..).zip(logits) {
        if logit > best[RIVALS - 1].0 {
            let rank = best.partition_point(|rival| rival.0 >= logit);
            best[rank..].rotate_right(1);
            best[rank] = (logit, token);
        }
    }
    // Without a finite best logit, this is NaN and there is no guess.
    let probability = 1.0 / best.iter().map(|rival| (rival.0 - best[0].0).exp()).sum::<f32>();
    (probability >= least_probability).then_some(best[0].1)
}
