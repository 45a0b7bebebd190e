//! The flags that place layers and experts, and the plan for cards that are not there.

use serde_json::Value;

use super::{EXPERT_BYTES, assert_agrees_with_the_cpu, or_skip, small_on};
use crate::support::cards::{column, numbers};
use crate::support::generated::Shape;
use crate::support::sandbox::Sandbox;
use crate::support::{GIB, assert_mentions, number};

fn plan(sandbox: &Sandbox, flags: &str) -> Value {
    sandbox.on_model(&format!("plan --json {flags}")).json()
}

fn item_bytes(device: &Value, name: &str) -> u64 {
    device["items"]
        .as_array()
        .unwrap()
        .iter()
        .find(|item| item["name"] == name)
        .map_or(0, |item| number(&item["bytes"]) as u64)
}

fn dense_and_cache_bytes(plan: &Value) -> Vec<f64> {
    plan["gpus"]
        .as_array()
        .unwrap()
        .iter()
        .map(|gpu| (item_bytes(gpu, "dense weights") + item_bytes(gpu, "KV cache")) as f64)
        .collect()
}

#[test]
fn a_what_if_needs_no_gpu_and_splits_by_bytes() {
    let sandbox = Sandbox::new(&Shape { blocks: 36, ..Shape::SMALL }.model());
    let what_if = plan(&sandbox, "--vram 16G,16G,32G,32G");
    assert_eq!(column(&what_if["gpus"], "budget_bytes"), [16 * GIB, 16 * GIB, 32 * GIB, 32 * GIB]);
    assert_eq!(column(&what_if["gpus"], "expert_bytes").iter().sum::<u64>(), 36 * 12 * EXPERT_BYTES);
    for (flags, shares) in [
        ("", [1.0, 1.0, 2.0, 2.0]),
        ("-ts 3,0,2,1", [3.0, 0.0, 2.0, 1.0]),
        ("--n-cpu-moe 22", [1.0, 1.0, 2.0, 2.0]),
    ] {
        let bytes = dense_and_cache_bytes(&plan(&sandbox, &format!("--vram 16G,16G,32G,32G {flags}")));
        assert_eq!(bytes.len(), shares.len(), "{flags}");
        let all: f64 = bytes.iter().sum();
        assert!(
            bytes.iter().zip(shares).all(|(bytes, share)| (bytes / all - share / 6.0).abs() < 0.04),
            "{flags}: {bytes:?}"
        );
    }
    assert_mentions(
        &sandbox.on_model("plan --vram 1G,2G").succeeds().stdout,
        &["1 (what-if)", "and the head", "KV cache"],
    );
}

#[test]
fn no_card_overflows_whatever_its_size_and_the_rest_goes_to_the_cpu() {
    let sandbox =
        Sandbox::new(&Shape { blocks: 9, heads: 2, kv_heads: 1, head_width: 32, ..Shape::SMALL }.model());
    let cache_bytes = 9 * 4096 * 2 * 32 * 2;
    for kibibytes in [0, 1, 90, 300, 700, 1500, 4000, 9000] {
        let sizes = [1, 1, 2, 2].map(|parts| format!("{}K", parts * kibibytes)).join(",");
        let plan = plan(&sandbox, &format!("--vram {sizes} -c 4096"));
        let devices = plan["gpus"].as_array().unwrap().iter().chain([&plan["host"]]);
        assert!(
            devices.clone().all(|device| number(&device["total_bytes"]) <= number(&device["budget_bytes"])),
            "{plan}"
        );
        assert_eq!(devices.map(|device| item_bytes(device, "KV cache")).sum::<u64>(), cache_bytes);
        assert_eq!(item_bytes(&plan["host"], "KV cache") == 0, kibibytes >= 4000, "{plan}");
    }
}

#[test]
fn a_context_that_is_not_given_shrinks_before_a_layer_leaves_the_gpu() {
    let sandbox = Sandbox::new(&Shape::SMALL.model());
    let tight = number(&plan(&sandbox, "--vram 1G -c 256 -ub 4 --cpu-moe")["gpus"][0]["total_bytes"]);
    let shrunk = plan(&sandbox, &format!("--vram {tight} --fit-ctx 32 -ub 4 --cpu-moe"));
    assert_eq!(shrunk["context"], 256);
    assert!(numbers(&shrunk["host"]["layers"]).is_empty(), "{shrunk}");
    let fixed = plan(&sandbox, &format!("--vram {tight} --fit off -ub 4 --cpu-moe"));
    assert!(fixed["context"] == 512 && numbers(&fixed["host"]["layers"]).contains(&0), "{fixed}");
}

#[test]
fn layers_go_where_the_flags_say_and_the_logits_stay() {
    crate::only_if_thorough!();
    let sandbox =
        or_skip!(Sandbox::new(&Shape { extras: true, ..Shape::SMALL }.model()).with_fake_cards("64M,32M"));
    for (flags, on_host, head_card) in [
        ("-ngl 0", &[0, 1, 2, 3][..], None),
        ("-ngl 1", &[0, 1, 2, 3], Some(0)),
        ("--n_gpu_layers 3 -ts 1/1", &[0, 1], Some(1)),
        ("-ngl all -mg 0", &[], Some(0)),
        ("-ngl -1 -sm none -mg 1", &[], Some(1)),
        ("-dev CUDA1,CUDA0 -ts 1,0", &[], Some(0)),
        (r"-ot blk\.[12]\.attn_q=CPU,token_embd=CUDA0", &[1, 2], Some(0)),
    ] {
        let plan = plan(&sandbox, flags);
        let head = plan["gpus"].as_array().unwrap().iter().position(|gpu| gpu["head"] == true);
        assert_eq!(numbers(&plan["host"]["layers"]), on_host, "{flags}");
        assert_eq!(head, head_card, "{flags}");
        for batch in [3, 40] {
            assert_agrees_with_the_cpu(
                &sandbox,
                &format!("{flags} -ub {batch} --expert-vram 200K --upload-tokens 12"),
            );
        }
    }
}

#[test]
fn cpu_moe_leaves_no_expert_on_a_gpu_even_in_a_fused_file() {
    let sandbox = or_skip!(Sandbox::new(&Shape::SMALL.model().fused().unwrap()).with_fake_cards("64M"));
    for (flags, layers_on_gpu) in [
        ("--cpu-moe", 0),
        ("-ot exps=CPU", 0),
        ("-ncmoe 3", 1),
        (r"-ot blk\.1\.ffn_(up|gate)_(ch|)exps=CPU", 3),
    ] {
        assert_eq!(
            column(&plan(&sandbox, flags)["gpus"], "expert_bytes"),
            [layers_on_gpu * 12 * EXPERT_BYTES],
            "{flags}"
        );
        let output = sandbox.generate(flags).succeeds();
        assert_mentions(&output.stderr, &["never promoted", "hottest 48 of all 48"]);
        let answer = output.json();
        let uses_a_token = layers_on_gpu * 3;
        let uses = numbers(&answer["experts"]["uses"])[0];
        let tokens = number(&answer["prompt_tokens"]) as u64 + 23;
        assert!((24 * uses_a_token..=tokens * uses_a_token).contains(&uses), "{flags}: {answer}");
    }
}

#[test]
fn all_overrides_apply_the_earlier_wins_and_an_idle_one_warns() {
    let sandbox = or_skip!(small_on("64M,64M"));
    let rules = [r"blk\.0{1,2}\..*exps=CPU", r"blk\.[01]\..*exps=CUDA1", "nothing=CPU", "exps=CUDA0"];
    for flags in [format!("-ot {}", rules.join(",")), format!("-ot {}", rules.join(" --override-tensor "))] {
        let output = sandbox.on_model(&format!("plan --json {flags}")).succeeds();
        assert_mentions(output.warning("matches no tensor"), &["nothing=CPU"]);
        assert_eq!(column(&output.json()["gpus"], "experts"), [24, 12]);
        assert_agrees_with_the_cpu(&sandbox, &flags);
    }
}

#[test]
fn the_margin_is_a_tenth_unless_it_is_given() {
    let sandbox = or_skip!(small_on("64M,32M"));
    let [none, tenth, given] = ["--fit-target 0", "", "-fitt 7,2"]
        .map(|flags| column(&plan(&sandbox, flags)["gpus"], "budget_bytes"));
    assert_eq!(
        [none[0] - tenth[0], none[1] - tenth[1], none[0] - given[0], none[1] - given[1]],
        [(64 << 20) / 10, (32 << 20) / 10, 7 << 20, 2 << 20]
    );
}

#[test]
fn a_cap_near_the_free_memory_is_lowered_with_a_notice() {
    // The experts fill whatever budget the card has.
    let model = Shape { blocks: 8, experts: 48, ..Shape::SMALL }.model();
    let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("8M"));
    let budget = |flags| column(&plan(&sandbox, flags)["gpus"], "budget_bytes")[0];
    let free = budget("--fit-target 0");
    assert!(model.expert_bytes() > free);
    let peak = || sandbox.report().by_card("peak_bytes")[0];

    let usual = budget("");
    for cap in [free, free - 1024, 2 * free] {
        let output = sandbox.generate(&format!("--vram {cap} --no-warmup --upload-tokens 5")).succeeds();
        assert_mentions(output.warning("CUDA0 has only"), &["--vram", "--fit-target"]);
        assert!((usual - 2 * EXPERT_BYTES..=usual).contains(&peak()), "{cap}: {}", peak());
    }
    // A cap may still take part of the usual margin.
    let cap = (usual + free) / 2;
    let output = sandbox.generate(&format!("--vram {cap} --no-warmup --upload-tokens 5")).succeeds();
    assert!(!output.stderr.contains("has only") && (usual + 1..=cap).contains(&peak()), "{}", output.stderr);
}

#[test]
fn wrong_gpu_flags_name_the_cause() {
    let sandbox = or_skip!(small_on("64M,32M"));
    for (flags, parts) in [
        ("-dev cuda2", ["CUDA1", "-dev"]),
        ("--vram 1M,1M,1M", ["3 sizes", "--vram"]),
        ("--expert-vram 1M,1M,1M", ["3 sizes", "--expert-vram"]),
        ("--fit-target 1,1,1", ["3 sizes", "--fit-target"]),
        ("-ts 1,1,1", ["3 shares", "-ts"]),
        ("-mg 2", ["0 to 1", "-mg"]),
        ("-dev CUDA0 -ot x=CUDA1,y=CUDA_Host", ["not in use", "-ot"]),
        ("--vram 50K -ot attn=CUDA0", ["too large", "CUDA0"]),
    ] {
        sandbox.generate(flags).fails(&parts);
    }
    for (flags, part) in [
        ("-dev metal0", "--list-devices"),
        ("-dev CUDA0,CUDA0", "twice"),
        ("-ot exps", "PATTERN=CPU"),
        ("-ot (=CPU", "pattern"),
        ("-ot x=Metal", "device"),
        ("-ts 1,nan", "share"),
        ("-ngl some", "number"),
        ("--vram 8X", "size"),
    ] {
        assert_mentions(&sandbox.generate(flags).exits_with(2).stderr, &[part]);
    }
}

#[test]
fn a_card_that_can_do_next_to_nothing_leaves_the_batch_alone() {
    let sandbox = Sandbox::new(&Shape { width: 256, inner: 128, ..Shape::SMALL }.model());
    for size in ["1K", "60K", "100K"] {
        assert_eq!(plan(&sandbox, &format!("--vram {size}"))["batch"], 512, "{size}");
    }
}
