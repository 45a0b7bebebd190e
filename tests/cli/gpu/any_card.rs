//! The cards give the reference's logits and the CPU's. `scripts/gpu-check` runs these on real ones.

use preheat::unstable::TensorType;

use super::{FLOAT_TOLERANCE, or_skip};
use crate::support::cards::{self, SCHEDULES, column, numbers};
use crate::support::generated::Shape;
use crate::support::needs::Need;
use crate::support::reference::Reference;
use crate::support::sandbox::{Sandbox, assert_close, differences, varied_tokens};
use crate::support::{assert_mentions, bundle};

/// Fails unless the last command, with these flags, gave every card in the plan its work.
#[track_caller]
fn assert_the_cards_worked(sandbox: &Sandbox, flags: &str) {
    let report = (!cards::are_real()).then(|| sandbox.report());
    let plan = sandbox.on_model(&format!("plan --json -c 96 {flags}")).json();
    assert!(
        plan["host"]["layers"].as_array().unwrap().is_empty() && !plan["gpus"].as_array().unwrap().is_empty(),
        "{plan}"
    );
    let Some(report) = report else { return };
    // The self-test launches each of these once, and warmup a few times for each layer.
    let decode = report.launches_of(&["project_down"]);
    let prefill = report.launches_of(&["combine"]);
    for (card, gpu) in plan["gpus"].as_array().unwrap().iter().enumerate() {
        let has_dense = gpu["head"] == true || !gpu["layers"].as_array().unwrap().is_empty();
        assert!(!has_dense || report.launches_of(&["project", "multiply"])[card] > 1, "{flags}: {report:?}");
        assert!(gpu["experts"] == 0 || decode[card] + prefill[card] > 2, "{flags}: {report:?}");
    }
    assert!(
        report.launches_of(&["attend"]).iter().sum::<u64>() > 3 * decode.len() as u64,
        "{flags}: {report:?}"
    );
}

/// Runs the references with none, some and all of their experts in VRAM. The fake driver's schedules take turns.
fn check_references(references: &[Reference], sizes: &str) {
    let card_count = sizes.split(',').count();
    if card_count > 1 {
        // The machine's own cards are the same whatever sizes are asked for.
        if bundle().is_some() {
            return Need::Checkout.skip();
        }
        crate::only_if_thorough!();
    }
    // Every architecture runs on two cards. Other numbers of cards test placement, for which a few models are enough.
    let is_chosen = |reference: &&Reference| {
        bundle().is_some()
            || card_count == 2
            || ["granitemoe", "llama", "qwen3moe-mixed"].iter().any(|name| reference.name.ends_with(name))
    };
    let chosen: Vec<_> = references.iter().filter(is_chosen).collect();
    assert_eq!(chosen.is_empty(), references.is_empty());
    for (place, reference) in chosen.into_iter().enumerate() {
        let sandbox = or_skip!(reference.sandbox().with_any_cards(sizes));
        let some = reference.model.expert_bytes() / 3 / card_count as u64;
        let schedules = if cards::are_real() { &SCHEDULES[..1] } else { &SCHEDULES };
        for (turn, cap) in [0, some, 1 << 30].into_iter().enumerate() {
            let schedule = schedules[(place + turn) % schedules.len()];
            // Every batch size meets every count of cards, and every share of experts.
            let batch = [1, 7, 96][(turn + card_count.ilog2() as usize) % 3];
            let flags = format!("{schedule} --expert-vram {cap} -ub {batch} --upload-tokens 5");
            reference.check(&sandbox, &flags);
            assert_the_cards_worked(&sandbox, &flags);
        }
    }
}

macro_rules! on_cards {
    ($($name:ident: $sizes:literal),+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn recorded_models_match_with_none_some_and_all_experts_in_vram() {
                check_references(&Reference::recorded(), $sizes);
            }

            #[test]
            fn fixtures_match_with_none_some_and_all_experts_in_vram() {
                check_references(&Reference::fixtures(), $sizes);
            }
        }
    )+};
}

on_cards!(one_card: "64M", two_unequal_cards: "64M,32M", four_cards: "32M,32M,64M,64M");

#[test]
#[ignore = "it takes many minutes; scripts/check-back-ends runs it"]
fn every_reference_matches_at_each_batch_size_all_in_vram_and_paged() {
    for reference in Reference::recorded().into_iter().chain(Reference::fixtures()) {
        let sandbox = or_skip!(reference.sandbox().with_any_cards("64M"));
        let quarter = reference.model.expert_bytes() / 4;
        let paged = format!("--expert-vram {quarter} --expert-ram {} --upload-tokens 5", 2 * quarter);
        for placement in ["", &paged].into_iter().take(if quarter > 0 { 2 } else { 1 }) {
            for batch in [1, 7, 96] {
                reference.check(&sandbox, &format!("-ub {batch} {placement}"));
            }
        }
        println!("{} matches", reference.name);
    }
}

#[test]
fn ragged_shapes_wide_heads_and_long_contexts_agree_with_the_cpu() {
    crate::only_if_thorough!();
    let small = Shape { blocks: 2, extras: true, ..Shape::SMALL };
    for (shape, tokens) in [
        (Shape { width: 52, heads: 3, kv_heads: 3, head_width: 10, inner: 21, experts: 37, ..small }, 150),
        (
            Shape {
                kind: TensorType::F16,
                width: 136,
                heads: 10,
                kv_heads: 1,
                head_width: 128,
                top_k: 4,
                experts: 4,
                ..small
            },
            270,
        ),
        (Shape { heads: 2, head_width: 264, experts: 2, top_k: 2, inner: 160, ..small }, 140),
    ] {
        let sandbox = or_skip!(Sandbox::new(&shape.model()).with_any_cards("64M,32M"));
        sandbox.write_tokens(&varied_tokens(tokens));
        let expected = sandbox.logits("-dev none");
        // The last batch of each has a few tokens, whose context is cut into segments.
        for batch in [tokens - 1, tokens / 2 - 2] {
            let flags =
                format!("-ub {batch} --expert-vram {} --upload-tokens 9", shape.model().expert_bytes() / 4);
            // Tensor cores round queries, and the inputs of an f16 matrix, to the precision of f16.
            assert_close(&sandbox.logits(&flags), &expected, 3.0 * FLOAT_TOLERANCE, &flags);
            assert_the_cards_worked(&sandbox, &flags);
        }
    }
}

#[test]
fn quantized_rows_of_any_length_agree_with_the_cpu() {
    crate::only_if_thorough!();
    // Every token takes every expert, so that no rounding can change the routing.
    let small = Shape { blocks: 1, experts: 2, top_k: 2, head_width: 64, ..Shape::SMALL };
    let odd = [(32, 288), (96, 160), (1056, 32)].map(|(width, inner)| Shape {
        kind: TensorType::Q8_0,
        width,
        inner,
        ..small
    });
    let whole = [TensorType::Q4_K, TensorType::Q5_K, TensorType::Q6_K].map(|kind| Shape {
        kind,
        width: 768,
        inner: 256,
        ..small
    });
    for shape in odd.into_iter().chain(whole) {
        let sandbox = or_skip!(Sandbox::new(&shape.model()).with_any_cards("64M"));
        sandbox.write_tokens(&varied_tokens(70));
        let expected = sandbox.logits("-dev none");
        let flags = "-ub 67 --vram 32M";
        assert_close(&sandbox.logits(flags), &expected, 0.05, &format!("{shape:?}"));
        assert_the_cards_worked(&sandbox, flags);
    }
}

#[test]
fn decode_with_promotions_and_paging_gives_the_cpus_tokens() {
    crate::only_if_thorough!();
    let model = Shape { extras: true, ..Shape::SMALL }.model();
    let sandbox = or_skip!(Sandbox::new(&model).with_any_cards("64M,32M"));
    let expected = sandbox.generate("-dev none --no-profile").json();
    let third = model.expert_bytes() / 3;
    for flags in [
        "",
        "--no-mmap",
        &format!("--expert-ram {third}"),
        &format!("--expert-ram {third} --load-mode mmap"),
        "-ngl 0",
        "-ngl 2",
    ] {
        // Without warmup only promotions fill the cards, and none need have ended within so few tokens.
        for warmup in ["", "--no-warmup"] {
            let answer = sandbox
                .generate(&format!("--no-profile {warmup} --expert-vram {} {flags}", third / 2))
                .json();
            assert_eq!(answer["tokens"], expected["tokens"], "{warmup} {flags}");
            assert!(
                !warmup.is_empty() || numbers(&answer["experts"]["uses"]).iter().sum::<u64>() > 0,
                "{flags}: {answer}"
            );
        }
    }
}

#[test]
fn doctor_passes_each_card() {
    crate::only_if_thorough!();
    let sandbox = or_skip!(Sandbox::new(&Shape::SMALL.model()).with_any_cards("64M,32M"));
    let plan = sandbox.on_model("plan --json").json();
    let cards = column(&plan["gpus"], "budget_bytes").len();
    assert!(cards > 0);
    // A software device is tested only when it is named.
    let is_software = plan["gpus"][0]["name"].as_str().unwrap().contains("llvmpipe");
    let output = sandbox
        .on_model(if is_software { "doctor -dev Vulkan0,Vulkan1" } else { "doctor" })
        .succeeds()
        .stdout;
    let link = format!("{} link", plan["gpus"][0]["device"].as_str().unwrap());
    assert_mentions(&output, &["CPU", "io_uring", "memory speed", "disk speed", "GPU driver", &link]);
    // A card that two platforms see is tested under both.
    let passed = output.lines().filter(|line| line.contains(" self-test ") && line.contains(" passed"));
    assert!(passed.count() >= cards, "{output}");
    assert!(!output.contains("CPU only"), "{output}");
}

#[test]
fn a_q4_0_or_bf16_cache_agrees_with_the_cpus() {
    crate::only_if_thorough!();
    // Heads of 128 get Hadamard transforms, and heads of 72 are padded.
    for (head_width, flags) in
        [(128, "-ctk q4_0 -ctv q4_0"), (72, "-ctk q4_0 -ctv bf16"), (64, "-ctk bf16 -ctv q4_0")]
    {
        // With one block, both devices round nearly the same keys and values.
        let shape = Shape { blocks: 1, head_width, experts: 2, top_k: 2, ..Shape::SMALL };
        let sandbox = or_skip!(Sandbox::new(&shape.model()).with_any_cards("64M"));
        sandbox.write_tokens(&varied_tokens(41));
        let flags = format!("-ub 40 {flags}");
        let found = sandbox.logits(&flags);
        let [error, rounding] = [format!("-dev none {flags}"), "-dev none".into()]
            .map(|flags| differences(&found, &sandbox.logits(&flags)).iter().sum::<f32>());
        assert!(error < rounding / 10.0, "{flags}: {error} and {rounding}");
        assert_the_cards_worked(&sandbox, &flags);
    }
}

#[test]
fn a_q8_0_cache_agrees_with_the_cpus() {
    let shape = Shape { blocks: 2, head_width: 72, experts: 2, top_k: 2, ..Shape::SMALL };
    let sandbox = or_skip!(Sandbox::new(&shape.model()).with_any_cards("64M"));
    sandbox.write_tokens(&varied_tokens(141));
    let exact = sandbox.logits("-dev none");
    for flags in ["-ub 70 -ctk q8_0 -ctv q8_0", "-ub 69 -ctk q8_0", "-ub 140 -ctv q8_0"] {
        let expected = sandbox.logits(&format!("-dev none {flags}"));
        let found = sandbox.logits(flags);
        assert_close(&found, &expected, 0.05, flags);
        // A few values round the other way than on the CPU, which costs far less than rounding to q8_0 at all.
        let [error, rounding] =
            [&expected, &exact].map(|other| differences(&found, other).iter().sum::<f32>());
        assert!(error < rounding / 2.0 && rounding < 141.0 * 0.05, "{flags}: {error} and {rounding}");
        assert_the_cards_worked(&sandbox, flags);
    }
}
