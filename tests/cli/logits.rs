//! Logits agree with llama.cpp's, and neither a file's layout nor the placement of its weights changes a bit.

mod options;

use crate::support::generated::Shape;
use crate::support::machine::{MADE_UP, Machine};
use crate::support::model::{Model, all_recorded_names};
use crate::support::reference::Reference;
use crate::support::sandbox::{Sandbox, assert_close, varied_tokens};
use crate::support::{GIB, between};

/// The instruction sets of this CPU, which the program lists when it is asked for one that does not exist.
fn instruction_sets() -> Vec<String> {
    let refusal = Sandbox::new(&Model::small()).on_model("plan PREHEAT_ISA=mmx").fails(&[
        "PREHEAT_ISA",
        "\"mmx\"",
        "one of scalar",
    ]);
    #[cfg(target_arch = "x86_64")]
    assert_eq!(refusal.contains("avx2"), is_x86_feature_detected!("avx2"), "{refusal}");
    between(&refusal, "one of ", "\n").split(", ").map(String::from).collect()
}

fn check_kernels(references: &[Reference]) {
    let sets = instruction_sets();
    for reference in references {
        let sandbox = reference.sandbox();
        for set in &sets {
            for batch in [1, 7, 96] {
                reference.check(&sandbox, &format!("PREHEAT_ISA={set} -ub {batch}"));
            }
        }
        let half = reference.model.expert_bytes() / 2;
        for batch in [1, 7, 96].into_iter().filter(|_| half > 0) {
            let whole = format!("-ub {batch} -t 1");
            let paged = format!("-ub {batch} -t 3 --expert-ram {half}");
            assert!(
                reference.check(&sandbox, &paged) == sandbox.logits(&whole),
                "{} with {paged}",
                reference.name
            );
        }
    }
}

fn check_layouts(references: &[Reference]) {
    let mut fused_models = 0;
    for reference in references {
        let sandbox = reference.sandbox();
        let mut files = reference.model.write_shards(sandbox.folder(), 3);
        // Any shard names the model. The first and the last are tried.
        files.remove(1);
        if let Some(fused) = reference.model.fused() {
            fused.write(&sandbox.path("fused.gguf"));
            files.push("fused.gguf".into());
            fused_models += 1;
        }
        for flags in ["-ub 1", "-ub 7 --no-mmap", "-ub 96"] {
            let whole = reference.check(&sandbox, flags);
            for file in &files {
                let same = sandbox.logits(&format!("-m {file} {flags}")) == whole;
                assert!(same, "{} differs as {file} with {flags}", reference.name);
            }
        }
    }
    assert!(fused_models > 0 || references.is_empty());
}

#[test]
fn every_recorded_model_matches() {
    for reference in all_recorded_names().iter().map(|name| Reference::named(name)) {
        reference.check(&reference.sandbox(), "-ub 7");
    }
}

#[test]
fn recorded_models_match_paged_or_not_at_every_batch_size_and_instruction_set() {
    check_kernels(&Reference::recorded());
}

#[test]
fn recorded_models_match_when_split_or_fused() {
    check_layouts(&Reference::recorded());
}

#[test]
fn fixtures_match_paged_or_not_at_every_batch_size_and_instruction_set() {
    check_kernels(&Reference::fixtures());
}

#[test]
fn fixtures_match_when_split_or_fused() {
    check_layouts(&Reference::fixtures());
}

fn check_placements(model: &Model) {
    let sandbox = Sandbox::new(model);
    Machine::with_nodes(&sandbox, &[GIB; 4]);
    let refusal = sandbox.on_model("plan --expert-ram 1").fails(&["--expert-ram"]);
    let smallest = between(&refusal, "use at least ", "K\n").parse::<u64>().unwrap() * 1024;
    let all = model.expert_bytes();
    sandbox.on_model(&format!("plan --expert-ram {}", smallest - 1024)).fails(&["--expert-ram"]);

    let mut placements: Vec<_> = [
        "-t 2",
        "-t 3",
        "-t 1 -tb 5",
        "--no-warmup",
        "--no-mmap",
        "--mlock",
        "--load-mode mmap",
        "--load-mode none --io pread",
        "--load-mode mlock",
        "--load-mode mmap+mlock",
    ]
    .map(String::from)
    .into();
    // `auto` is io_uring wherever that is allowed.
    let ways = ["--io auto -t 3", "--io pread", "--no-prefetch --no-warmup -t 1", "--load-mode mmap"];
    for bytes in [all, all / 2, smallest.max(all / 8), smallest] {
        placements.extend(ways.map(|way| format!("--expert-ram {bytes} {way}")));
    }
    let on_nodes = ["-t 4", "-t 3 --no-mmap", &format!("-t 5 --expert-ram {}", all / 2)];
    placements.extend(on_nodes.map(|flags| format!("{MADE_UP} --numa distribute {flags}")));

    for batch in [1, 40] {
        let expected = sandbox.logits(&format!("-ub {batch} -t 1"));
        for placement in &placements {
            assert!(
                sandbox.logits(&format!("-ub {batch} {placement}")) == expected,
                "-ub {batch} {placement}"
            );
        }
    }
}

#[test]
fn placement_changes_no_bit_of_a_float_model() {
    check_placements(&Model::small());
}

#[test]
fn placement_changes_no_bit_of_a_model_whose_experts_differ_in_size() {
    crate::only_if_thorough!();
    check_placements(&Model::recorded("qwen3moe-mixed"));
}

#[test]
fn a_q8_0_cache_is_half_the_size_and_changes_the_logits_only_a_little() {
    // Rounding both keys and values moves a logit by up to 0.032. The logits have a standard deviation of 0.7.
    const TOLERANCE: f32 = 0.05;
    // Every token takes every expert, so that no rounding can change the routing.
    let mut model = Shape { head_width: 64, experts: 2, top_k: 2, ..Shape::SMALL }.model();
    // This is the usual scale for heads of 64. The small model's own would magnify the rounding six times.
    model.metadata.set("granitemoe.attention.scale", 0.125f32);
    let sandbox = Sandbox::new(&model);
    sandbox.write_tokens(&varied_tokens(300));
    let exact = sandbox.logits("-ub 99");
    // A head takes 128 bytes in f16, and two blocks of 34 in q8_0.
    for (flags, bytes) in
        [("-ctk q8_0 -ctv q8_0", 68 + 68), ("-ctk q8_0", 68 + 128), ("--cache-type-v q8_0", 128 + 68)]
    {
        let items = sandbox.on_model(&format!("plan --json -c 512 {flags}")).json()["host"]["items"].clone();
        let cache = items.as_array().unwrap().iter().find(|item| item["name"] == "KV cache").unwrap();
        assert_eq!(cache["bytes"], 4 * 512 * 2 * bytes);
        let found = sandbox.logits(&format!("-ub 99 -t 1 {flags}"));
        assert!(found != exact, "{flags} rounds nothing");
        assert_close(&found, &exact, TOLERANCE, flags);
        assert!(found == sandbox.logits(&format!("-ub 99 -t 3 --expert-ram 100K {flags}")), "{flags}");
    }
}
