//! Experts move to the cards during decode, and VRAM adds to RAM.

use serde_json::{Value, json};

use super::{EXPERT_BYTES, assert_agrees_with_the_cpu, or_skip, small_on};
use crate::support::cards::{SCHEDULES, numbers};
use crate::support::generated::Shape;
use crate::support::sandbox::{Sandbox, varied_tokens};
use crate::support::{assert_mentions, number};

/// Makes the profile say that each layer has only ever used these experts.
fn plant_profile(sandbox: &Sandbox, hot: std::ops::Range<u32>) {
    sandbox.generate("-dev none --profile heat.json").succeeds();
    let mut profile: Value = serde_json::from_slice(&sandbox.read("heat.json")).unwrap();
    profile["uses"] =
        json!(vec![(0..12).map(|expert| if hot.contains(&expert) { 750 } else { 0 }).collect::<Vec<_>>(); 4]);
    profile["tokens"] = 1000.into();
    sandbox.write("heat.json", profile.to_string());
}

#[test]
fn both_cards_are_promoted_to_and_the_hit_rate_recovers_after_the_routing_shifts() {
    crate::only_if_thorough!();
    // Routers of zeros always choose experts 0, 1 and 2.
    let model = Shape::SMALL.model().with_fixed_routing();
    let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("64M,32M"));
    // A third of the experts fit. With -ts 1,0 the second card has no layer of its own.
    for (schedule, flags) in SCHEDULES
        .into_iter()
        .flat_map(|schedule| ["", "-ts 1,0", "-ngl 0", "--expert-ram 800K"].map(|flags| (schedule, flags)))
    {
        let flags = format!("{schedule} {flags} --expert-vram {} --profile heat.json", 8 * EXPERT_BYTES);
        plant_profile(&sandbox, 0..4);
        let warmed = sandbox.generate(&flags).json();
        assert_eq!(warmed["experts"]["decode_vram_hit_rate"], 1.0, "{flags}");
        assert_eq!(numbers(&warmed["experts"]["promotions"]), [0, 0], "{flags}");

        plant_profile(&sandbox, 8..12);
        let chat = format!(
            "run --json --temp 0 --ignore-eos -n 150 -c 1024 --chat-template {{{{messages[-1].content}}}} {flags}"
        );
        let output = sandbox.on_model(&chat).stdin("a\nb\n").succeeds();
        let [first, second]: [Value; 2] = std::array::from_fn(|turn| {
            serde_json::from_str(output.stdout.lines().nth(turn).unwrap()).unwrap()
        });
        let first = &first["experts"];
        let second = &second["experts"];
        let promotions =
            [0, 1].map(|card| numbers(&first["promotions"])[card] + numbers(&second["promotions"])[card]);
        assert!(
            number(&first["decode_vram_hit_rate"]) < 0.85 && number(&second["decode_vram_hit_rate"]) > 0.9,
            "{flags}: {first} {second}"
        );
        assert!(
            promotions.iter().all(|&count| count > 0)
                && matches!(numbers(&second["uses"])[..], [(1..), (1..)]),
            "{flags}: {first} {second}"
        );
    }
}

#[test]
fn vram_adds_to_ram_and_a_demoted_expert_is_copied_back() {
    crate::only_if_thorough!();
    let sandbox = or_skip!(small_on("64M,32M"));
    for schedule in SCHEDULES {
        // 16 experts in VRAM and 40 in RAM, of 48. The spare slots are for those that are on their way.
        let flags = format!(
            "{schedule} --expert-vram {} --expert-ram {} --profile heat.json",
            8 * EXPERT_BYTES,
            40 * EXPERT_BYTES
        );
        plant_profile(&sandbox, 8..12);
        let output = sandbox.generate(&format!("{flags} -n 300")).succeeds();
        assert_mentions(&output.stderr, &["48 of 48 experts run, 48 resident"]);
        let experts = &output.json()["experts"];
        // Without the copy, each demoted expert would be read from disk again.
        let promotions = numbers(&experts["promotions"]).iter().sum::<u64>();
        let misses = (1.0 - number(&experts["decode_hit_rate"])) * 299.0 * 12.0;
        assert!(promotions > 8 && misses < promotions as f64 / 2.0, "{experts}");

        sandbox.write_tokens(&(0..300).map(|index| index / 50 * 37).collect::<Vec<_>>());
        assert_agrees_with_the_cpu(&sandbox, &format!("{flags} -ub 1"));
    }
}

#[test]
fn the_smallest_arena_promotes_and_never_stalls() {
    crate::only_if_thorough!();
    let sandbox = or_skip!(small_on("64M,32M"));
    for (schedule, slots) in
        SCHEDULES.into_iter().flat_map(|schedule| [2, 3, 9].map(|slots| (schedule, slots)))
    {
        for batch in [1, 20] {
            let flags = format!(
                "--expert-ram {} --expert-vram 100K --no-warmup --upload-tokens 5",
                slots * EXPERT_BYTES
            );
            assert_agrees_with_the_cpu(&sandbox, &format!("{schedule} {flags} -ub {batch}"));
        }
    }
}

#[test]
fn a_prompt_seeds_vram_before_the_first_decoded_token() {
    // Routers of zeros always choose experts 0, 1 and 2.
    let model = Shape::SMALL.model().with_fixed_routing();
    let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("64M,32M"));
    for schedule in SCHEDULES {
        let flags = format!("{schedule} --expert-vram {} --no-profile --no-warmup", 8 * EXPERT_BYTES);
        let line = format!("run --raw -p {} -n 4 --ignore-eos --json {flags}", "0123456789".repeat(10));
        assert_eq!(sandbox.on_model(&line).json()["experts"]["decode_vram_hit_rate"], 1.0, "{schedule}");
    }
}

#[test]
fn experts_borrow_the_kv_pool_and_give_it_back_as_the_context_fills() {
    crate::only_if_thorough!();
    let model =
        Shape { blocks: 2, heads: 2, kv_heads: 2, head_width: 64, experts: 40, ..Shape::SMALL }.model();
    let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("64M")).without_tensor_cores();
    let plan = |flags: &str| sandbox.on_model(&format!("plan --json {flags}")).json()["gpus"][0].clone();
    let dense_bytes = number(&plan("-c 512 -ub 16 --long-batch 0 --cpu-moe")["total_bytes"]) as u64;
    let flags = format!("-c 512 -ub 16 --long-batch 0 --vram {}", dense_bytes + 12 * EXPERT_BYTES);
    let card = plan(&flags);
    let [kept, at_first] = ["experts", "experts_with_empty_context"].map(|key| number(&card[key]));
    assert!(kept > 0.0 && at_first >= kept + 10.0 && at_first < 80.0, "{card}");
    let uploaded = |flags: &str| {
        sandbox.on_model(&format!("run --raw -p a -n 0 --upload-tokens 50 --no-profile {flags}")).succeeds();
        sandbox.report().by_card("bytes_uploaded")[0]
    };
    let warmed = (uploaded(&flags) - uploaded("-c 512 --cpu-moe")) / EXPERT_BYTES;
    // The two runs also differ by a few small uploads.
    assert!(warmed.abs_diff(at_first as u64) <= 1, "{warmed} {card}");

    sandbox.write_tokens(&varied_tokens(512));
    for schedule in SCHEDULES {
        assert_agrees_with_the_cpu(&sandbox, &format!("{schedule} {flags}"));
        assert!(sandbox.report().by_card("peak_bytes")[0] <= number(&card["budget_bytes"]) as u64);
    }
}
