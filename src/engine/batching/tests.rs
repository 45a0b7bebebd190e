//! The scheduler, over a model that only hashes its tokens.

mod hash_model;
mod on_disk;
mod with_draft_model;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::hash_model::*;
use super::*;
use crate::backend::{Candidate, TOP_LOGITS};
use crate::settings::{DraftLengths, DraftSettings, LookupSettings};

/// The vocabulary is tiny, so that answers repeat themselves.
const VOCABULARY: u32 = 3;
/// Each request asks for a checkpoint this far before the end of its prompt, as a session's do.
const REWRITTEN_TOKENS: usize = 8;

#[derive(Default)]
struct Record {
    tokens: Vec<u32>,
    reused: Option<usize>,
    scored: usize,
    drafts: DraftStats,
    ending: Option<&'static str>,
}

#[derive(Clone, Default)]
struct Checker {
    record: Arc<Mutex<Record>>,
    is_cancelled: Arc<AtomicBool>,
    length: usize,
}

impl Checker {
    fn outcome(&self) -> (Option<usize>, Option<&'static str>) {
        let record = self.record.lock().unwrap();
        (record.reused, record.ending)
    }

    fn tokens(&self) -> Vec<u32> {
        self.record.lock().unwrap().tokens.clone()
    }
}

impl Client for Checker {
    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    fn start(&mut self, reused_tokens: usize) {
        assert!(self.record.lock().unwrap().reused.replace(reused_tokens).is_none());
    }

    fn scored(&mut self, token: u32, logits: &[f32]) {
        let Record { tokens, scored, .. } = &mut *self.record.lock().unwrap();
        *scored += 1;
        let seen = tokens[..*scored].iter().copied().fold(0, hash);
        assert_eq!((token, logits[0]), (tokens[*scored], seen as f32));
    }

    fn tokens_left(&self) -> usize {
        self.length - self.record.lock().unwrap().tokens.len()
    }

    fn verified(&mut self, drafts: DraftStats) {
        self.record.lock().unwrap().drafts += drafts;
    }

    /// Now and then it needs all logits, as when a grammar starts.
    fn detail(&self) -> Detail {
        if self.record.lock().unwrap().tokens.len() % 23 == 5 { Detail::All } else { Detail::Top }
    }

    fn next_token(&mut self, logits: Logits) -> Option<u32> {
        assert!(self.detail() == Detail::Top || logits.all().len() == VOCABULARY as usize);
        let tokens = &mut self.record.lock().unwrap().tokens;
        let seen = tokens.iter().copied().fold(0, hash);
        assert!(logits.candidates().count() > 0 && logits.candidates().all(|each| each.logit == seen as f32));
        tokens.push(answer(seen));
        tokens.last().copied().filter(|_| tokens.len() < self.length)
    }

    fn end(self: Box<Self>, ending: Ending) {
        self.record.lock().unwrap().ending = Some(match ending {
            Ending::Done => "done",
            Ending::Cancelled => "cancelled",
            Ending::ContextFull => "full",
            Ending::Failed(_) => "failed",
        });
    }
}

struct Harness {
    scheduler: Scheduler,
    model: HashModel,
}

/// A prompt cache with room for this many pages or states, each of which is smaller than a page of memory.
fn room_for(count: u64) -> u64 {
    count * saving_cost(1)
}

impl Harness {
    fn new(sequences: usize, has_state: bool, cache_bytes: u64) -> Self {
        Self::speculating(sequences, has_state, cache_bytes, Speculation::default())
    }

    fn speculating(sequences: usize, has_state: bool, cache_bytes: u64, speculation: Speculation) -> Self {
        let limits = Limits {
            context: 8 * PAGE,
            batch: 300,
            long_batch: 0,
            shortest_long_batch: 301,
            sequences,
            pages: 8 + sequences - 1,
            page_bytes: 4 * PAGE,
            state_bytes: if has_state { 4 } else { 0 },
            cache_bytes,
            vocabulary: VOCABULARY as usize,
            logit_rows: sequences + speculation.most_tokens(),
            speculation,
            draft_model: None,
            estimate: Estimate { token: 0.1, drafting: 0.1, catching_up: 0.02, ..Estimate::default() },
        };
        let model = HashModel {
            limits,
            pool: vec![[u32::MAX; PAGE]; limits.pages],
            states: vec![1; sequences],
            held: vec![None; sequences],
            checkpoints: vec![Vec::new(); sequences],
            draft_model: None,
            is_draft_model: false,
            outputs: Vec::new(),
            logits: Vec::new(),
            best: Vec::new(),
            batches: Vec::new(),
            long_batch: None,
            fails: false,
        };
        Self { scheduler: Scheduler::new(limits), model }
    }

    fn with_long_batches(mut self, tokens: usize) -> Self {
        self.model.limits.long_batch = tokens;
        Self { scheduler: Scheduler::new(self.model.limits), ..self }
    }

    fn submit(&mut self, prompt: &[u32], answer_tokens: usize) -> Checker {
        self.submit_with(prompt, answer_tokens, |_| {})
    }

    fn submit_with(&mut self, prompt: &[u32], answer_tokens: usize, change: fn(&mut Request)) -> Checker {
        let checker = Checker { length: prompt.len() + answer_tokens, ..Checker::default() };
        checker.record.lock().unwrap().tokens = prompt.to_vec();
        let mut request = Request::new(prompt.to_vec(), Box::new(checker.clone()));
        request.checkpoints.push(prompt.len().saturating_sub(REWRITTEN_TOKENS));
        request.is_seeded = true;
        change(&mut request);
        self.scheduler.submit(request);
        checker
    }

    fn step(&mut self) {
        self.scheduler.step(&mut self.model).unwrap();
        assert!(self.scheduler.stats().saved_bytes <= self.model.limits.cache_bytes);
    }

    fn drain(&mut self) {
        for _ in 0..100_000 {
            if self.scheduler.is_idle() {
                return assert_eq!(self.scheduler.stats().pages_in_use, 0);
            }
            self.step();
        }
        panic!("the requests do not end");
    }

    /// Sends requests that continue, fork and cancel those in `checkers`, with some steps between them.
    fn send_traffic(&mut self, random: &mut ChaCha8Rng, checkers: &mut Vec<Checker>, requests: usize) {
        for _ in 0..requests {
            let earlier = checkers.get(random.random_range(0..=checkers.len())).cloned();
            let mut prompt = earlier.as_ref().map(Checker::tokens).unwrap_or_default();
            prompt.truncate(
                [usize::MAX, PAGE * random.random_range(0..5), random.random_range(0..600)]
                    [random.random_range(0..3)],
            );
            prompt.extend(text(random.random(), random.random_range(0..3) * random.random_range(0..200)));
            prompt.resize(prompt.len().clamp(1, 8 * PAGE), 9);
            checkers.push(self.submit(&prompt, random.random_range(1..300)));
            if let Some(earlier) = earlier {
                earlier.is_cancelled.store(random.random_ratio(1, 5), Relaxed);
            }
            for _ in 0..random.random_range(0..3) * random.random_range(0..120) {
                self.step();
            }
        }
    }

    /// Answers one request, and returns the tokens that it reused.
    fn reused(&mut self, prompt: &[u32]) -> usize {
        let checker = self.submit(prompt, 3);
        self.drain();
        checker.outcome().0.unwrap()
    }
}

fn text(seed: u32, length: usize) -> Vec<u32> {
    (0..length as u32).map(|index| hash(seed, index * 31) + 50).collect()
}

fn speculation(has_lookup: bool, has_head: bool, is_fixed: bool) -> Speculation {
    let lookup = LookupSettings { lengths: DraftLengths { least: 0, most: 7 }, match_tokens: 3, min_hits: 1 };
    Speculation {
        lookup: has_lookup.then_some(lookup),
        head: has_head.then_some(DraftSettings::of_length(4)),
        model: None,
        is_fixed,
    }
}

#[test]
fn any_traffic_gets_the_right_logits_and_ends() {
    for seed in crate::needs::sample(0..60) {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let kind = seed % 5;
        let mut harness = Harness::speculating(
            1 + seed as usize % 4,
            seed / 4 % 2 == 1,
            [0, room_for(3), room_for(40)][seed as usize / 8 % 3],
            speculation(kind == 1 || kind > 2, kind > 1, kind < 4),
        )
        .with_long_batches([0, 400, 8 * PAGE][seed as usize % 3]);
        let mut checkers: Vec<Checker> = Vec::new();
        harness.send_traffic(random, &mut checkers, 60);
        harness.drain();
        assert!(checkers.iter().all(|checker| checker.outcome().1.is_some_and(|ending| ending != "failed")));
        let Limits { state_bytes, cache_bytes, .. } = harness.model.limits;
        assert!(
            harness.scheduler.stats().cached_tokens > 0 || state_bytes as u64 > cache_bytes,
            "seed {seed}"
        );
        let DraftStats { drafted, accepted } = harness.scheduler.stats().drafts;
        let mut told = DraftStats::default();
        for checker in &checkers {
            told += checker.record.lock().unwrap().drafts;
        }
        assert_eq!(told, harness.scheduler.stats().drafts);
        assert!(if kind == 0 { drafted == 0 } else { 0 < accepted && accepted < drafted }, "seed {seed}");
    }
}

#[test]
fn a_prefix_is_reused_to_the_token_and_comes_back_from_host_memory() {
    for (cache_bytes, after_eviction) in [(0, 0), (room_for(20), 699)] {
        let mut harness = Harness::new(1, false, cache_bytes);
        let prompt = text(1, 700);
        assert_eq!(harness.reused(&prompt), 0);
        assert_eq!(harness.reused(&[&prompt[..333], &text(2, 9)].concat()), 333);
        assert_eq!(harness.reused(&prompt), 699);
        assert_eq!(harness.reused(&text(3, 1000)), 0);
        assert_eq!(harness.reused(&prompt), after_eviction);
    }
}

#[test]
fn a_state_resumes_at_its_checkpoints() {
    let mut harness = Harness::new(2, true, room_for(20));
    let prompt = text(1, 400);
    let fork = |seed| [&prompt[..200], &text(seed, 30)].concat();
    assert_eq!(
        [&prompt, &prompt, &fork(2), &fork(3)].map(|prompt| harness.reused(prompt)),
        [0, 400 - REWRITTEN_TOKENS, 0, 200]
    );

    // One that is larger than the cache is not saved, but an idle sequence still has it.
    let mut harness = Harness::new(2, true, room_for(1) - 1);
    let first = harness.submit(&prompt, 20);
    harness.drain();
    assert_eq!([text(4, 50), first.tokens(), prompt].map(|prompt| harness.reused(&prompt)), [0, 419, 0]);
}

#[test]
fn requests_that_fit_only_alone_take_turns() {
    let mut harness = Harness::new(2, false, 0);
    let checkers = [(1, 900, 50), (2, 900, 50), (3, 10, 800), (4, 10, 5000)]
        .map(|(seed, prompt, answer)| harness.submit(&text(seed, prompt), answer));
    harness.drain();
    assert_eq!(checkers.map(|checker| checker.outcome().1.unwrap()), ["done", "done", "done", "full"]);
    assert!(harness.scheduler.stats().preemptions > 0);
}

#[test]
fn decode_goes_on_through_a_long_prefill_which_a_twin_waits_for() {
    let mut harness = Harness::new(3, false, 0);
    harness.submit(&text(1, 5), 100);
    harness.step();
    let [_, twin] = [(); 2].map(|()| harness.submit(&text(2, 600), 9));
    harness.drain();
    assert!(harness.model.batches[1..7].iter().all(|batch| batch == &[1, 75]), "{:?}", harness.model.batches);
    assert!(twin.outcome().0 > Some(600 - PAGE) && harness.model.batches.contains(&vec![1, 1, 1]));
}

#[test]
fn decode_goes_on_between_the_layers_of_a_long_batch() {
    let mut harness = Harness::new(2, false, 0).with_long_batches(8 * PAGE);
    harness.submit(&text(1, 5), 100);
    harness.step();
    harness.submit(&text(2, 600), 9);
    harness.drain();
    assert_eq!(harness.model.batches[1..6], [&[1][..], &[1], &[1], &[600], &[1, 1]]);
}

#[test]
fn a_long_batch_that_is_cancelled_ends_after_a_layer_and_leaves_no_wrong_state() {
    let mut harness = Harness::new(1, true, 0).with_long_batches(8 * PAGE);
    let first = harness.submit(&text(1, 100), 1);
    harness.drain();
    let prompt = [first.tokens(), text(2, 700)].concat();
    let cancelled = harness.submit(&prompt, 9);
    harness.step();
    cancelled.is_cancelled.store(true, Relaxed);
    harness.step();
    assert_eq!(cancelled.outcome(), (Some(100), Some("cancelled")));
    assert_eq!(harness.reused(&prompt), 0);
}

#[test]
fn work_stops_at_once_when_a_client_leaves_or_the_model_fails() {
    let mut harness = Harness::new(1, true, 0);
    let checkers = [1, 2, 3, 4].map(|seed| harness.submit(&text(seed, 900), 9));
    harness.step();
    for checker in &checkers[..2] {
        checker.is_cancelled.store(true, Relaxed);
    }
    harness.model.fails = true;
    assert!(
        harness.scheduler.step(&mut harness.model).is_err()
            && harness.scheduler.is_idle()
            && harness.model.batches.len() == 2
    );
    assert_eq!(
        checkers.map(|checker| checker.outcome().1.unwrap()),
        ["cancelled", "cancelled", "failed", "failed"]
    );
    harness.model.fails = false;
    assert_eq!(harness.reused(&text(3, 900)), 0);
}

#[test]
fn a_draft_keeps_within_its_lengths_and_the_answer() {
    let lengths = DraftLengths { least: 2, most: 4 };
    let head = DraftSettings { lengths, min_probability: 0.7, ..DraftSettings::of_length(4) };
    let mut harness = Harness::speculating(
        1,
        true,
        0,
        Speculation { head: Some(head), is_fixed: true, ..Speculation::default() },
    );
    let checker = harness.submit(&text(1, 20), 900);
    harness.drain();
    let mut sizes = harness.model.batches[1..].concat();
    assert_eq!(
        sizes.iter().sum::<usize>() as u64,
        sizes.len() as u64 + harness.scheduler.stats().drafts.drafted
    );
    assert_eq!(1 + sizes.len() as u64 + harness.scheduler.stats().drafts.accepted, 900);
    sizes.sort();
    sizes.dedup();
    assert_eq!((sizes, checker.outcome().1), (vec![1, 3, 4, 5], Some("done")));
}

#[test]
fn the_only_checkpoint_of_a_lone_sequence_is_near_the_end_of_its_prompt() {
    let mut harness = Harness::new(1, true, room_for(1));
    let prompt = text(1, 400);
    assert_eq!([(); 2].map(|()| harness.reused(&prompt)), [0, 400 - REWRITTEN_TOKENS]);
}

#[test]
fn a_checkpoint_outlives_the_page_that_it_was_made_in() {
    // Each prompt fills the pool, so copying the page in which it diverges evicts the original.
    let mut harness = Harness::new(1, true, room_for(1));
    let shared = text(1, 8 * PAGE - 20);
    let prompt = |seed| [shared.clone(), text(seed, REWRITTEN_TOKENS)].concat();
    let reused = [2, 3, 4, 5].map(|seed| harness.reused(&prompt(seed)));
    assert_eq!(reused, [0, shared.len(), shared.len(), shared.len()]);
}

#[test]
fn a_request_without_the_cache_gets_the_same_batches_whatever_came_before() {
    let uncached: fn(&mut Request) = |request| request.max_cached_tokens = 0;
    let prompt = text(1, 700);
    for has_state in [false, true] {
        let batches = [None, Some(700), Some(333)].map(|earlier_length| {
            let mut harness = Harness::new(2, has_state, room_for(40));
            if let Some(length) = earlier_length {
                harness.reused(&[&prompt[..length], &text(2, 50)].concat());
            }
            harness.model.batches.clear();
            let checker = harness.submit_with(&prompt, 3, uncached);
            harness.drain();
            assert_eq!(checker.outcome(), (Some(0), Some("done")));
            harness.model.batches
        });
        assert!(batches.iter().all(|other| *other == batches[0]), "{batches:?}");
    }

    // Nor does it wait for a page that it may not use.
    let mut harness = Harness::new(2, false, 0);
    harness.submit(&prompt[..400], 3);
    harness.submit_with(&prompt[..400], 3, uncached);
    harness.step();
    assert_eq!(harness.model.batches, [[150, 150]]);
}

#[test]
fn a_scored_prompt_gets_each_row_once_beside_other_requests_and_after_preemption() {
    for has_state in [false, true] {
        let mut harness = Harness::new(3, has_state, room_for(40));
        harness.reused(&text(1, 500));
        // These two outgrow the pool while the long prompt is being answered, which preempts it.
        let others = [2, 3].map(|seed| harness.submit(&text(seed, 2 * PAGE - 6), 300));
        for _ in 0..3 {
            harness.step();
        }
        let scored = [500, 1, 2]
            .map(|length| (length, harness.submit_with(&text(1, length), 200, Request::score_prompt)));
        harness.drain();
        for (length, checker) in scored {
            assert_eq!(checker.outcome(), (Some(0), Some("done")));
            assert_eq!(checker.record.lock().unwrap().scored, length - 1);
        }
        assert!(others.iter().all(|checker| checker.record.lock().unwrap().scored == 0));
        assert!(harness.scheduler.stats().preemptions > 0);
    }
}
