//! What `bench` reports on a card. The fake's times mean nothing, so only bytes, hits and where time went are checked.

use super::{EXPERT_BYTES, or_skip, small_on};
use crate::support::generated::Shape;
use crate::support::{assert_mentions, number};

#[test]
fn bench_reports_the_bytes_that_the_card_reads_its_hits_and_the_waits() {
    crate::only_if_thorough!();
    const TOKENS: f64 = 8.0;
    let sandbox = or_skip!(small_on("64M"));
    let bench = |flags: &str| format!("bench -p 0 -n {TOKENS} -r 1 -c 128 --no-profile {flags}");
    let measure = |flags: &str| sandbox.on_model(&bench(&format!("--json {flags}"))).json()[0]["gpu"].clone();
    let token_bytes =
        |gpu: &serde_json::Value| number(&gpu["vram_bytes_per_second"]) * number(&gpu["seconds"]) / TOKENS;

    let whole = measure("");
    let none = measure("--cpu-moe");
    let chosen_bytes = f64::from(Shape::SMALL.blocks * Shape::SMALL.top_k) * EXPERT_BYTES as f64;
    assert!((token_bytes(&whole) - token_bytes(&none) - chosen_bytes).abs() < 1.0, "{whole} {none}");
    // The rest is the dense matrices and a few positions of the cache.
    let tensors = Shape::SMALL.model().tensors.into_iter().filter(|(spec, _)| spec.shape.len() == 2);
    let dense_bytes = tensors.map(|(_, bytes)| bytes.len() as f64).sum::<f64>();
    assert!((1.0..1.02).contains(&(token_bytes(&none) / dense_bytes)), "{none} for {dense_bytes}");
    assert_eq!([&whole, &none].map(|gpu| number(&gpu["vram_hit_rate"])), [1.0, 0.0]);
    assert!(number(&whole["share_of_bandwidth"]) > 0.0 && number(&whole["card_seconds"]) > 0.0, "{whole}");
    assert!(number(&whole["cpu_seconds"]) == 0.0 && number(&none["cpu_seconds"]) > 0.0, "{whole} {none}");
    assert!(number(&none["disk_seconds"]) == 0.0, "{none}");
    let paged = measure(&format!("--cpu-moe --no-mmap --expert-ram {}", 6 * EXPERT_BYTES));
    assert!(number(&paged["disk_seconds"]) > 0.0, "{paged}");

    let table = sandbox.on_model(&bench("")).succeeds().stdout;
    assert_mentions(
        &table,
        &["VRAM hits", "of VRAM's speed", "CPU wait", "link wait", "disk wait", "100.0%"],
    );
    assert!(measure("-dev none").is_null());
}
