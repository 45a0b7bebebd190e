//! A forward pass allocates nothing, on any thread. The count is global, so this binary has only one test.

#[path = "cli/support/fill.rs"]
mod fill;
#[allow(dead_code, reason = "the other binary uses the rest")]
#[path = "cli/support/model.rs"]
mod model;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use model::Model;

const MAX_ROUNDS: usize = 8;

struct Counting(AtomicUsize);

// SAFETY: the system's allocator does the work. Growing and zeroing go through `alloc` by default.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, SeqCst);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATIONS: Counting = Counting(AtomicUsize::new(0));

#[test]
fn decode_and_prefill_allocate_nothing() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let tokens: Vec<u32> = (0..32).map(|index| index * 37 % 320).collect();
    for name in ["granitemoe", "qwen3moe-mixed"] {
        let (model, path) = (Model::recorded(name), folder.path().join(name));
        model.write(&path);
        let paged = format!("--expert-ram {}", model.expert_bytes() / 3);
        for flags in
            ["", "--no-mmap", &paged, &format!("{paged} --io pread"), &format!("{paged} --load-mode mmap")]
        {
            let start = ALLOCATIONS.0.load(SeqCst);
            let line = ["-m", path.to_str().unwrap(), "-t", "2", "--no-profile", "--device", "none"];
            let mut feed =
                preheat::unstable::feeder(line.into_iter().chain(flags.split_whitespace())).unwrap();
            assert!(ALLOCATIONS.0.load(SeqCst) > start, "loading allocates, so nothing is being counted");

            let mut count_in = |batch: usize| {
                let before = ALLOCATIONS.0.load(SeqCst);
                tokens.chunks(batch).for_each(|batch| feed(batch).unwrap());
                ALLOCATIONS.0.load(SeqCst) - before
            };
            // A thread allocates when it starts and when it first waits, which on a busy machine may be late.
            let mut rounds = Vec::with_capacity(MAX_ROUNDS);
            while rounds.last() != Some(&[0, 0]) {
                assert!(rounds.len() < MAX_ROUNDS, "decode and prefill of {name} with {flags:?}: {rounds:?}");
                rounds.push([count_in(1), count_in(16)]);
            }
        }
    }

    // With drafts from both sources, within the first page of the context.
    let path = folder.path().join("qwen35moe");
    Model::recorded("qwen35moe").write(&path);
    let flags = "-t 2 --no-profile --device none --spec-type draft-mtp,ngram-mod --spec-adapt off \
                 --spec-ngram-mod-n-max 3";
    let mut step =
        preheat::unstable::decoder(["-m", path.to_str().unwrap()].into_iter().chain(flags.split(' ')))
            .unwrap();
    let mut rounds = Vec::with_capacity(MAX_ROUNDS);
    while !matches!(rounds.last(), Some((0, 10..))) {
        assert!(rounds.len() < MAX_ROUNDS, "allocations and drafted tokens: {rounds:?}");
        let before = ALLOCATIONS.0.load(SeqCst);
        let drafted = [(); 3].map(|()| step().unwrap())[2];
        rounds.push((ALLOCATIONS.0.load(SeqCst) - before, drafted));
    }
}
