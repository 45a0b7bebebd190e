//! Prefill layer by layer on the CPU, where most experts are on disk.

use crate::support::generated::Shape;
use crate::support::number;
use crate::support::page_cache::PageCache;
use crate::support::reference::Reference;
use crate::support::sandbox::{Sandbox, varied_text};

#[test]
fn every_architecture_gives_the_same_bits_layer_by_layer() {
    for reference in Reference::recorded().into_iter().chain(Reference::fixtures()) {
        if reference.model.expert_count() == 0 {
            continue;
        }
        let sandbox = reference.sandbox();
        let flags = format!("-ub 7 --no-mmap --expert-ram {}", reference.model.expert_bytes() / 3);
        assert!(number(&sandbox.on_model(&format!("plan --json {flags}")).json()["long_batch"]) > 40.0);
        let expected = sandbox.logits("-ub 7");
        for size in ["", "--long-batch 42"] {
            assert!(sandbox.logits(&format!("{flags} {size}")) == expected, "{} {size}", reference.name);
        }
    }
}

#[test]
fn a_long_prompt_reads_each_expert_about_once_whatever_the_batch() {
    let mut model =
        Shape { blocks: 3, heads: 1, kv_heads: 1, experts: 32, top_k: 2, inner: 256, ..Shape::SMALL }.model();
    model.set("context_length", 8192u32);
    let sandbox = Sandbox::new(&model);
    sandbox.write("prompt.txt", varied_text(8190));
    let Some(cache) = PageCache::cold(&sandbox.model()) else { return };
    let run = |flags: &str| {
        cache.evict();
        let memory =
            format!("-c 8192 --no-mmap --no-warmup --no-profile --expert-ram {}", model.expert_bytes() / 4);
        let answer = sandbox
            .on_model(&format!("run --raw -f prompt.txt -n 1 --temp 0 --json {memory} {flags}"))
            .json();
        assert!(number(&answer["prompt_tokens"]) >= 8190.0, "{answer}");
        (number(&answer["experts"]["disk_bytes"]) / model.expert_bytes() as f64, answer["tokens"].clone())
    };
    let (without, expected) = run("-ub 512 --long-batch 0");
    assert!(without > 5.0, "{without}");
    for batch in [32, 512, 4096] {
        let (share, tokens) = run(&format!("-ub {batch}"));
        println!("-ub {batch}: {share:.3} of the experts' bytes");
        assert!((0.6..=1.1).contains(&share) && tokens == expected, "-ub {batch}: {share}");
    }
}
