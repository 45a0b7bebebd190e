//! The lookup, and the controller on made-up texts and machines.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::backend::Logits;
use crate::settings::{DraftLengths, DraftSettings, LookupSettings, MAX_DRAFT, Speculation};

const LOOKUP: LookupSettings =
    LookupSettings { lengths: DraftLengths { least: 0, most: MAX_DRAFT }, match_tokens: 4, min_hits: 1 };
/// Granite's shape.
const ESTIMATE: Estimate = Estimate {
    experts: 0.67,
    active: 0.25,
    token: 0.3,
    drafting: 0.15,
    catching_up: 0.03,
    draft_seconds: None,
};

fn noise(seed: u64, length: usize) -> Vec<u32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..length).map(|_| random.random_range(0..50_000)).collect()
}

fn lookup_draft(settings: LookupSettings, tokens: &[u32]) -> Vec<u32> {
    let mut lookup = Lookup::new(settings, tokens.len());
    lookup.advance(tokens);
    lookup.found().into_iter().flat_map(|found| found.continuation(tokens)).take(5).collect()
}

#[test]
fn the_longest_match_is_continued() {
    let short = LookupSettings { match_tokens: 2, ..LOOKUP };
    assert_eq!(lookup_draft(short, &[1, 2, 3, 4, 5, 6, 7, 9, 2, 3, 8, 1, 2, 3]), [4, 5, 6, 7, 9]);
    assert_eq!(lookup_draft(short, &[9, 1, 2, 1, 2]), [1, 2, 1, 2, 1]);
    assert!(
        lookup_draft(LOOKUP, &[1, 2, 3, 4, 9, 1, 2, 3]).is_empty() && lookup_draft(LOOKUP, &[1]).is_empty()
    );

    let twice = LookupSettings { min_hits: 2, ..short };
    assert!(lookup_draft(twice, &[1, 2, 3, 1, 2, 4, 1, 2]).is_empty());
    assert_eq!(lookup_draft(twice, &[1, 2, 4, 5, 1, 2, 4, 6, 1, 2])[..2], [4, 6]);

    let long = noise(1, 300_000);
    assert_eq!(lookup_draft(LOOKUP, &[&long[..], &long[10..14]].concat()), long[14..19]);
}

#[test]
fn the_head_drafts_only_what_it_is_sure_of() {
    // Only the ten likeliest tokens count, so the best one has 9 of 18 parts.
    let logits = [[0.0; 15].as_slice(), &[9f32.ln()]].concat();
    assert_eq!([0.49, 0.51].map(|least| confident_token(Logits::All(&logits), least)), [Some(15), None]);
    assert_eq!(
        [f32::NAN, f32::INFINITY].map(|logit| confident_token(Logits::All(&[logit; 4]), 0.0)),
        [None; 2]
    );
}

/// A model that answers with a given text, on a machine whose passes take `seconds(tokens)`.
struct Simulation {
    settings: Speculation,
    controller: Controller,
    is_seeded: bool,
    /// The length of the draft in each pass.
    lengths: Vec<usize>,
    /// The time of drafting a token and of catching up on one, as shares of a pass of one token.
    draft_shares: [f64; 2],
}

impl Simulation {
    fn new(lookup: Option<LookupSettings>, head: Option<DraftSettings>) -> Self {
        let settings = Speculation { lookup, head, ..Speculation::default() };
        Self {
            settings,
            controller: Controller::new(settings, ESTIMATE),
            is_seeded: false,
            lengths: Vec::new(),
            draft_shares: [0.05, 0.0],
        }
    }

    /// With a draft model that warmup has timed, on a machine whose passes of one token take `seconds`.
    fn with_draft_model(draft_shares: [f64; 2], shape: Estimate, seconds: f64) -> Self {
        let settings = Speculation { model: Some(DraftSettings::of_length(3)), ..Speculation::default() };
        let [pass, token] = draft_shares.map(|share| share * seconds);
        let estimate = Estimate { draft_seconds: Some(DraftSeconds { pass, token }), ..shape };
        Self {
            settings,
            controller: Controller::new(settings, estimate),
            draft_shares,
            ..Self::new(None, None)
        }
    }

    /// Returns how many times faster the answer came than without drafts. The head is right where `is_right` says.
    fn speedup(
        &mut self,
        prompt: &[u32],
        answer: &[u32],
        seconds: impl Fn(usize) -> f64,
        is_right: impl Fn(usize) -> bool,
    ) -> f64 {
        let text = [prompt, answer].concat();
        let mut length = prompt.len();
        let mut total = 0.0;
        let mut drafter = Drafter::new(&self.settings, prompt, text.len());
        let random = &mut ChaCha8Rng::seed_from_u64(0);
        let [drafting, catching_up] = self.draft_shares.map(|share| share * seconds(1));
        let mut caught_up = 0;
        while length < text.len() {
            drafter.backlog = Some(length - caught_up).filter(|&tokens| tokens > 4).unwrap_or(0);
            let pass = &mut PlannedPass::new(1, MAX_DRAFT + 1);
            let (source, count) =
                self.controller.choose(&drafter, self.is_seeded, text.len() - length - 1, pass);
            drafter.source = source;
            drafter.draft.clear();
            if source == DraftSource::Lookup {
                drafter.draft_from_lookup(&text[..length], count);
            } else if source == DraftSource::Model {
                total += drafter.backlog as f64 * catching_up;
                caught_up = length;
            }
            for (at, token) in (length..).zip(&text[length..length + count]).skip(drafter.draft.len()) {
                drafter.draft.push(token + u32::from(!is_right(at)));
                total += drafting;
                self.controller.measured.record_drafting(drafting);
            }
            let timed = seconds(1 + count) * random.random_range(0.8..1.2);
            self.controller.measured.record_pass(1 + count, count > 0, timed);
            length +=
                1 + (0..).take_while(|&index| drafter.observe(&text[..length + index + 1], index)).count();
            total += seconds(1 + count);
            self.lengths.push(count);
        }
        let speedup = answer.len() as f64 * seconds(1) / total;
        assert!(speedup.is_finite());
        speedup
    }
}

fn like_granite(tokens: usize) -> f64 {
    0.01 * (1.0 + 0.67 * (3.0 - 4.0 * 0.75f64.powi(tokens as i32)) + 0.3 * (tokens - 1) as f64)
}

/// `text` with one token in every `interval` changed.
fn edited(text: &[u32], interval: usize) -> Vec<u32> {
    text.iter().enumerate().map(|(at, &token)| token + u32::from(at % interval == interval - 1)).collect()
}

#[test]
fn a_copy_is_drafted_and_short_echoes_are_not() {
    let prompt = noise(1, 1000);
    let mut simulation = Simulation::new(Some(LOOKUP), None);
    let speedup = simulation.speedup(&prompt, &edited(&prompt, 100), like_granite, |_| false);
    assert!(speedup > 1.6, "{speedup}");
    for interval in [5, 6, 8, 10, 14] {
        let speedup = simulation.speedup(&prompt, &edited(&prompt, interval), like_granite, |_| false);
        assert!(speedup > 0.97, "{interval}: {speedup}");
    }
}

#[test]
fn the_measured_cost_overrules_the_estimate_both_ways() {
    let text = noise(1, 6000);
    let mut simulation = Simulation::new(None, Some(DraftSettings::of_length(3)));
    let often = |at: usize| text[at] % 10 < 7;
    let cheap = |tokens| 1.0 + 0.05 * tokens as f64;
    let speedups = [
        simulation.speedup(&[0], &text[1..], cheap, often),
        simulation.speedup(&[0], &text[1..], |tokens| 1.2 * tokens as f64 - 0.2, often),
        simulation.speedup(&[0], &text[1..], cheap, often),
    ];
    assert!(speedups[0] > 1.7 && speedups[1] > 0.97 && speedups[2] > 1.6, "{speedups:?}");
}

#[test]
fn a_head_that_is_wrong_is_given_up_and_tried_again() {
    let text = noise(1, 4000);
    let mut simulation = Simulation::new(None, Some(DraftSettings::of_length(3)));
    let seconds = |tokens| 0.7 + 0.3 * tokens as f64;
    let never = simulation.speedup(&[0], &text, seconds, |_| false);
    let later = simulation.speedup(&[0], &text, seconds, |at| at > 2000);
    assert!((0.97..1.0).contains(&never) && later > 1.2, "{never}, {later}");
}

#[test]
fn a_draft_model_is_used_where_it_pays_for_its_catching_up_too() {
    let speedup = |mut simulation: Simulation,
                   seconds: fn(usize) -> f64,
                   [prompt, answer, percent_right]: [usize; 3]| {
        let text = noise(1, prompt + answer);
        simulation
            .speedup(&text[..prompt], &text[prompt..], seconds, |at| text[at] as usize % 100 < percent_right)
    };
    let small = [0.05, 0.01];
    let dense = Simulation::with_draft_model(small, Estimate { experts: 0.0, ..ESTIMATE }, 1.0);
    let gain = speedup(dense, |tokens| 0.9 + 0.1 * tokens as f64, [500, 300, 80]);
    assert!(gain > 1.6, "{gain}");
    // A quant of the model itself takes a third of the model's time, or a tenth if the model is paged.
    for shares in [small, [0.33, 0.06], [0.1, 0.02]] {
        for case in [[30, 100, 90], [30, 200, 60], [400, 50, 90], [4000, 30, 90], [4000, 1000, 60]] {
            let ratio =
                speedup(Simulation::with_draft_model(shares, ESTIMATE, like_granite(1)), like_granite, case);
            assert!(ratio > 0.97, "{shares:?} {case:?}: {ratio}");
        }
    }
}

#[test]
fn the_drafts_of_a_seeded_request_do_not_depend_on_the_clock() {
    let prompt = noise(1, 1000);
    let lengths = |is_seeded, token_cost: f64| {
        let mut simulation = Simulation { is_seeded, ..Simulation::new(Some(LOOKUP), None) };
        simulation.speedup(
            &prompt,
            &edited(&prompt, 50),
            |tokens| 1.0 + token_cost * tokens as f64,
            |_| false,
        );
        simulation.lengths
    };
    assert!(lengths(true, 0.01) == lengths(true, 9.0) && lengths(true, 9.0).len() < 500);
    assert!(lengths(false, 0.01) != lengths(false, 9.0));
}
