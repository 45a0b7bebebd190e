//! The books on a draft model, which here is a second hash model that is wrong about once in 11 times.

use super::*;

const MOST_TOKENS: usize = 4;

fn harness(sequences: usize, is_recurrent: bool, batch: usize, is_fixed: bool) -> Harness {
    let model = Some(DraftSettings::of_length(MOST_TOKENS));
    let speculation = Speculation { model, is_fixed, ..Speculation::default() };
    let [mut harness, Harness { model: mut draft, .. }] = [false, is_recurrent]
        .map(|has_state| Harness::speculating(sequences, has_state, room_for(40), speculation));
    draft.limits.batch = batch;
    draft.is_draft_model = true;
    let pages = draft.limits.pages;
    // Prompts have any tokens.
    let vocabulary = usize::MAX;
    harness.model.limits.draft_model =
        Some(DraftLimits { batch, pages, vocabulary, has_state: is_recurrent, is_recurrent });
    harness.model.draft_model = Some(Box::new(draft));
    Harness { scheduler: Scheduler::new(harness.model.limits), ..harness }
}

fn computed_tokens(harness: &mut Harness) -> usize {
    harness.model.draft_model().batches.drain(..).flatten().sum()
}

#[test]
fn under_any_traffic_it_drafts_from_the_right_tokens() {
    for seed in crate::needs::sample(0..24) {
        let batch = [5, 64, 300][seed as usize / 8];
        let mut harness = harness(1 + seed as usize % 4, seed / 4 % 2 == 1, batch, true);
        let mut checkers = Vec::new();
        harness.send_traffic(&mut ChaCha8Rng::seed_from_u64(seed), &mut checkers, 60);
        harness.drain();
        assert!(checkers.iter().all(|checker| checker.outcome().1.is_some_and(|ending| ending != "failed")));
        // From the right tokens, four fifths of a draft are accepted. From any others, an eighth would be.
        let DraftStats { drafted, accepted } = harness.scheduler.stats().drafts;
        assert!(drafted > 100 && accepted > drafted * 2 / 3, "seed {seed}: {accepted} of {drafted}");
    }
}

#[test]
fn it_computes_no_prompt_twice() {
    for is_recurrent in [false, true] {
        let mut harness = harness(1, is_recurrent, 64, true);
        let first = harness.submit(&text(1, 500), 100);
        harness.drain();
        assert!((590..700).contains(&computed_tokens(&mut harness)));
        harness.submit(&[first.tokens(), text(2, 50)].concat(), 20);
        harness.drain();
        assert!((60..100).contains(&computed_tokens(&mut harness)));
    }
}

#[test]
fn it_catches_up_only_for_an_answer_that_can_pay_for_that() {
    let mut harness = harness(1, false, 64, false);
    harness.submit(&text(1, 700), 12);
    harness.drain();
    assert_eq!(computed_tokens(&mut harness), 0);
    harness.submit(&text(1, 700), 300);
    harness.drain();
    assert!(harness.scheduler.stats().drafts.accepted > 100);
}
