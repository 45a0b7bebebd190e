//! A forward pass allocates nothing, on any thread. The count is global, so this binary has only one test.

#[path = "cli/support/fill.rs"]
mod fill;
#[allow(dead_code, reason = "the other binary uses the rest")]
#[path = "cli/support/model.rs"]
mod model;
#[path = "cli/support/needs.rs"]
mod needs;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use preheat::unstable::{decoder, feeder};
use tempfile::NamedTempFile;

use model::{Model, all_recorded_names};

/// A thread allocates when it starts and when it first waits, which on a busy machine may be after the first passes.
/// So a case with several threads may take this many rounds to reach one without allocations.
const MAX_ROUNDS: usize = 8;

struct Counting(AtomicUsize);

thread_local! {
    static OWN_ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: the system's allocator does the work. Growing and zeroing go through `alloc` by default.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, SeqCst);
        OWN_ALLOCATIONS.set(OWN_ALLOCATIONS.get() + 1);
        // SAFETY: `System.alloc` requires what this method requires of its caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `System.dealloc` requires what this method requires of its caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATIONS: Counting = Counting(AtomicUsize::new(0));

/// The allocations that all threads make while `work` runs.
fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.0.load(SeqCst);
    work();
    ALLOCATIONS.0.load(SeqCst) - before
}

/// The allocations that this thread makes while it runs `work`.
fn own_allocations_in(work: impl FnOnce()) -> usize {
    let before = OWN_ALLOCATIONS.get();
    work();
    OWN_ALLOCATIONS.get() - before
}

fn write(model: &Model) -> NamedTempFile {
    let file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    model.write(file.path());
    file
}

fn command_line<'a>(file: &'a NamedTempFile, flags: &'a str) -> impl Iterator<Item = &'a str> {
    let path = file.path().to_str().unwrap();
    ["-m", path, "--no-profile", "--device", "none"].into_iter().chain(flags.split_whitespace())
}

fn tokens() -> [u32; 48] {
    std::array::from_fn(|index| index as u32 * 37 % 320)
}

/// The architectures in `src/model/arch`, which the loader lists when it refuses another.
fn supported_architectures() -> BTreeSet<String> {
    let mut model = Model::small();
    for (key, value) in model.metadata.clone().iter() {
        model.metadata.set(&key.replace("granitemoe", "abacus"), value.clone());
    }
    model.metadata.set("general.architecture", "abacus");
    let file = write(&model);
    let refusal = feeder(command_line(&file, "")).err().unwrap().to_string();
    let (_, list) = refusal.split_once("preheat runs ").unwrap_or_else(|| panic!("{refusal}"));
    list.split(", ").map(String::from).collect()
}

/// With `-t 1`, the calling thread runs the whole pass. It allocates nothing from the very first one on.
fn check_every_architecture() {
    // Decode and prefill alternate until the context is beyond its first page of 128 positions. By then every sliding
    // window is full, every indexer has to select, and DeepSeek-V4 has compressed a block of 128.
    const BATCHES: [usize; 9] = [1, 48, 1, 3, 48, 26, 1, 1, 16];
    let mut models: Vec<_> = all_recorded_names().iter().map(|name| Model::recorded(name)).collect();
    for (name, architecture) in [
        ("ernie4_5-moe", "ernie4_5"),
        ("lfm2moe", "lfm2"),
        ("nemotron_h_moe", "nemotron_h"),
        ("qwen35moe", "qwen35"),
        ("qwen3vlmoe", "qwen3vl"),
    ] {
        models.push(Model::dense(name, architecture));
    }
    // An encoder gives no logits. Its passes allocate the embeddings that they return.
    let encoders = ["bert", "nomic-bert", "nomic-bert-moe"];
    let covered: BTreeSet<_> =
        models.iter().map(Model::architecture).chain(encoders).map(String::from).collect();
    assert_eq!(covered, supported_architectures(), "each architecture needs a model in tests/data/models");

    let tokens = tokens();
    for model in &models {
        let file = write(model);
        let mut feed = feeder(command_line(&file, "-t 1")).unwrap();
        let counts = BATCHES.map(|batch| own_allocations_in(|| feed(&tokens[..batch]).unwrap()));
        assert_eq!(counts, [0; BATCHES.len()], "{} in batches of {BATCHES:?}", model.architecture());
    }
}

fn check_threads_and_paging() {
    let tokens = tokens();
    for name in ["granitemoe", "qwen3moe-mixed"] {
        let model = Model::recorded(name);
        let file = write(&model);
        let paged = format!("--expert-ram {}", model.expert_bytes() / 3);
        for flags in
            ["", "--no-mmap", &paged, &format!("{paged} --io pread"), &format!("{paged} --load-mode mmap")]
        {
            let flags = format!("-t 2 {flags}");
            let mut feed = feeder(command_line(&file, &flags)).unwrap();
            let mut count_in_batches_of = |size: usize| {
                allocations_in(|| tokens[..32].chunks(size).for_each(|batch| feed(batch).unwrap()))
            };
            let mut rounds = Vec::with_capacity(MAX_ROUNDS);
            while rounds.last() != Some(&[0, 0]) {
                assert!(rounds.len() < MAX_ROUNDS, "decode and prefill of {name} with {flags}: {rounds:?}");
                rounds.push([1, 16].map(&mut count_in_batches_of));
            }
        }
    }
}

/// The scheduler's steps, with drafts from a network and from n-grams. They stay within the context's first page,
/// since the prompt cache allocates a node for each further one.
fn check_speculation(network: &str) {
    let flags = format!("-t 2 --spec-type {network},ngram-mod --spec-adapt off --spec-ngram-mod-n-max 3");
    let file = write(&Model::recorded("qwen35moe"));
    let draft = ["--spec-draft-model", file.path().to_str().unwrap()];
    let mut step = decoder(command_line(&file, &flags).chain(draft)).unwrap();
    let mut rounds = Vec::with_capacity(MAX_ROUNDS);
    let mut drafted_tokens = 0;
    while rounds.last() != Some(&0) || drafted_tokens < 10 {
        assert!(rounds.len() < MAX_ROUNDS, "{drafted_tokens} drafted tokens, and allocations of {rounds:?}");
        rounds.push(allocations_in(|| {
            for _ in 0..3 {
                drafted_tokens = step().unwrap();
            }
        }));
    }
}

#[test]
fn decode_and_prefill_allocate_nothing() {
    let allocate = || drop(std::hint::black_box(Box::new(0)));
    assert!(allocations_in(allocate) > 0 && own_allocations_in(allocate) == 1, "nothing is being counted");
    check_every_architecture();
    check_threads_and_paging();
    check_speculation("draft-mtp");
    check_speculation("draft-simple");
}
