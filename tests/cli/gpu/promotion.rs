//! Experts move to the cards during decode, and VRAM adds to RAM.

use serde_json::{Value, json};

use super::{EXPERT_BYTES, assert_agrees_with_the_cpu, or_skip, small_on};
use crate::support::cards::{SCHEDULES, numbers};
use crate::support::generated::Shape;
use crate::support::sandbox::Sandbox;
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
    // Routers of zeros always choose experts 0, 1 and 2.
    let mut model = Shape::SMALL.model();
    for block in 0..4 {
        model.tensor(&format!("blk.{block}.ffn_gate_inp.weight")).1.fill(0);
    }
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
