//! The same model with a prompt cache on disk, whose threads run at their own pace.

use std::path::Path;

use super::*;
use crate::model::SavedLayout;

impl Harness {
    fn with_disk(mut self, folder: &Path, cap_bytes: u64) -> Self {
        let Limits { page_bytes, state_bytes, .. } = self.model.limits;
        let page = SavedLayout::of_words(page_bytes / 4);
        let state = SavedLayout::of_words(state_bytes / 4);
        let plan =
            DiskPlan { cap_bytes, page, state, page_bytes, state_bytes, patience: Duration::from_secs(300) };
        let disk = DiskCache::open(plan, folder.join("entries"), || Ok([0; 32]));
        self.scheduler.use_disk(Some(disk.unwrap()));
        self
    }
}

fn restarted(folder: &Path, sequences: usize, has_state: bool) -> Harness {
    Harness::new(sequences, has_state, room_for(2)).with_disk(folder, u64::MAX)
}

#[test]
fn any_traffic_gets_the_right_logits_through_restarts_evictions_and_damage() {
    for seed in crate::needs::sample(0..12) {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let folder = tempfile::tempdir().unwrap();
        let mut checkers = Vec::new();
        let mut hits = 0;
        for _ in 0..4 {
            let mut harness = Harness::speculating(
                random.random_range(1..4),
                seed % 2 == 1,
                room_for([2, 20][random.random_range(0..2)]),
                speculation(random.random(), false, true),
            )
            .with_long_batches([0, 400][random.random_range(0..2)])
            .with_disk(folder.path(), [u64::MAX, 200_000][seed as usize / 2 % 2]);
            harness.send_traffic(random, &mut checkers, 12);
            harness.drain();
            hits += harness.scheduler.stats().disk.hits;
            let mut paths = Vec::from_iter(
                folder.path().join("entries").read_dir().unwrap().map(|file| file.unwrap().path()),
            );
            paths.sort();
            std::fs::write(&paths[random.random_range(0..paths.len())], [1; 4096]).unwrap();
        }
        assert!(checkers.iter().all(|checker| checker.outcome().1.is_some_and(|ending| ending != "failed")));
        assert!(hits > 0, "seed {seed}");
    }
}

#[test]
fn prompts_that_follow_each_other_at_once_are_all_saved() {
    for has_state in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        // Each fills the pool, in one batch.
        let prompts = [1, 2, 3].map(|seed| text(seed, 8 * PAGE - 20));
        let mut harness = Harness::new(1, has_state, room_for(2))
            .with_long_batches(8 * PAGE)
            .with_disk(folder.path(), u64::MAX);
        for prompt in &prompts {
            harness.submit(prompt, 3);
        }
        harness.drain();
        let mut harness = restarted(folder.path(), 1, has_state);
        assert_eq!(prompts.map(|prompt| harness.reused(&prompt)), [8 * PAGE - 20 - REWRITTEN_TOKENS; 3]);
    }
}

#[test]
fn a_prefix_is_read_once_for_twins_and_only_as_far_as_memory_lacks_it() {
    let folder = tempfile::tempdir().unwrap();
    let prompt = text(1, 700);
    restarted(folder.path(), 1, false).reused(&prompt);
    let mut harness = restarted(folder.path(), 3, false);
    assert_eq!(harness.reused(&prompt[..300]), 2 * PAGE);
    let twins = [(); 2].map(|()| harness.submit(&prompt, 3));
    harness.drain();
    assert!(twins.iter().all(|twin| twin.outcome().0 >= Some(700 - REWRITTEN_TOKENS)));
    // Five pages and a checkpoint, of one block each.
    let DiskStats { hits, read_bytes, .. } = harness.scheduler.stats().disk;
    assert_eq!((hits, read_bytes), (2, 6 * 4096));
}

#[test]
fn a_state_gets_a_checkpoint_where_a_prompt_leaves_the_pages_on_disk() {
    let folder = tempfile::tempdir().unwrap();
    let fork = |seed| [text(1, 300), text(seed, 200)].concat();
    assert_eq!([2, 3, 4].map(|seed| restarted(folder.path(), 1, true).reused(&fork(seed))), [0, 0, 2 * PAGE]);
}

#[test]
fn decode_goes_on_while_the_disk_stands_still() {
    let folder = tempfile::tempdir().unwrap();
    let mut harness = restarted(folder.path(), 2, false);
    harness.drain();
    let lock = std::fs::File::open(folder.path().join("entries/lock")).unwrap();
    lock.lock().unwrap();
    let checker = harness.submit(&text(1, 300), 300);
    while checker.outcome().1.is_none() {
        harness.step();
    }
    assert_eq!(harness.scheduler.stats().disk.written_bytes, 0);
    drop(lock);
    harness.scheduler.flush(&mut harness.model).unwrap();
    assert_eq!(restarted(folder.path(), 1, false).reused(&checker.tokens()), 599);
}

#[test]
fn nothing_of_a_failed_batch_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    let mut harness = restarted(folder.path(), 1, false);
    harness.submit(&text(1, 290), 3);
    harness.model.fails = true;
    assert!(harness.scheduler.step(&mut harness.model).is_err());
    harness.scheduler.flush(&mut harness.model).unwrap();
    assert_eq!(harness.scheduler.stats().disk.written_bytes, 0);
}
