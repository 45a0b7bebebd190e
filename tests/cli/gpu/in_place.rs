//! Cards that share the host's memory, and compute the experts where they lie.

use serde_json::Value;

use super::{assert_agrees_with_the_cpu, or_skip};
use crate::support::cards::{SCHEDULES, numbers};
use crate::support::generated::Shape;
use crate::support::reference::Reference;
use crate::support::sandbox::Sandbox;
use crate::support::{MIB, assert_mentions, number};

const INTEGRATED: &str = "FAKE_CUDA_KIND=integrated";
/// Its 48 experts are large beside all else that is sent to a card.
const SHAPE: Shape = Shape { inner: 512, ..Shape::SMALL };
const EXPERT_BYTES: u64 = 3 * 64 * 512 * 4;
const ALL_BYTES: u64 = 48 * EXPERT_BYTES;
/// More than the dense weights, the self-test, the inputs and the slot tables take, and less than two experts.
const OTHER_BYTES: u64 = 700_000;

fn on_a_fake_card() -> Option<Sandbox> {
    Sandbox::new(&SHAPE.model()).with_fake_cards("256M").map(Sandbox::without_tensor_cores)
}

fn plan(sandbox: &Sandbox, flags: &str) -> Value {
    sandbox.on_model(&format!("plan --json {flags}")).json()
}

fn total_bytes(plan: &Value) -> u64 {
    (number(&plan["host"]["total_bytes"]) + number(&plan["gpus"][0]["total_bytes"])) as u64
}

/// The share of decode's uses of experts that the card served.
fn share_on_card(answer: &Value) -> f64 {
    number(&answer["experts"]["decode_vram_hit_rate"])
}

#[test]
fn no_expert_is_uploaded_from_a_mapping_or_from_an_arena() {
    crate::only_if_thorough!();
    let sandbox = or_skip!(on_a_fake_card());
    let mapped = plan(&sandbox, "-dev none")["host"]["tier"].clone();
    for (flags, is_mapped) in [
        (INTEGRATED.to_owned(), true),
        (format!("{INTEGRATED} --no-mmap"), false),
        ("FAKE_CUDA_KIND=integrated-without-files FAKE_CUDA_CAPABILITY=gfx906".into(), false),
    ] {
        let plan = plan(&sandbox, &flags);
        let (host, card) = (&plan["host"], &plan["gpus"][0]);
        assert_eq!(host["tier"] == mapped, is_mapped, "{plan}");
        assert!(host["expert_bytes"] == ALL_BYTES && card["expert_bytes"] == 0, "{plan}");
        assert!(card["experts"] == 48 && card["experts_in_place"] == true, "{plan}");
        assert_agrees_with_the_cpu(&sandbox, &format!("{flags} -ub 20"));
        assert_eq!(share_on_card(&sandbox.generate(&flags).json()), 1.0);
        let report = sandbox.report();
        assert!(report.by_card("bytes_uploaded")[0] < OTHER_BYTES, "{report:?}");
        assert!(report.by_card("peak_bytes")[0] <= number(&card["total_bytes"]) as u64, "{report:?}");
    }
    let text = sandbox.on_model(&format!("plan {INTEGRATED}")).succeeds().stdout;
    assert_mentions(&text, &["48 of 48 (100.0%), read in place", "for a GPU that shares it"]);
}

/// The lazy schedules run a kernel as late as they may, so one whose expert has been paged out gives wrong logits.
#[test]
fn no_expert_is_uploaded_while_the_arena_pages() {
    crate::only_if_thorough!();
    let sandbox = or_skip!(on_a_fake_card());
    let passes = ["-ub 1 --no-warmup", "-ub 32 --upload-tokens 3 --long-batch 0", "-ub 24 --upload-tokens 3"];
    for slots in [4, 20] {
        let paged = format!("{INTEGRATED} --expert-ram {}", slots * EXPERT_BYTES);
        for (schedule, pass) in SCHEDULES.into_iter().cycle().skip(slots as usize).zip(passes) {
            assert_agrees_with_the_cpu(&sandbox, &format!("{paged} {schedule} {pass}"));
            let report = sandbox.report();
            assert!(report.by_card("bytes_uploaded")[0] < OTHER_BYTES, "{pass}: {report:?}");
        }
    }
    let answer = sandbox
        .generate(&format!("{INTEGRATED} --expert-ram {} -n 60 --no-profile", 20 * EXPERT_BYTES))
        .json();
    assert!(numbers(&answer["experts"]["promotions"])[0] > 0 && share_on_card(&answer) > 0.3, "{answer}");
}

#[test]
fn a_model_that_is_larger_than_ram_fills_the_budget_once() {
    crate::only_if_thorough!();
    let sandbox = or_skip!(on_a_fake_card());
    let flags = format!("{INTEGRATED} -c 256 -ub 16");
    let ram = total_bytes(&plan(&sandbox, &flags)) - ALL_BYTES / 2;
    let flags = format!("{flags} --ram {ram}");
    let tight = plan(&sandbox, &flags);
    assert!((ram - 2 * MIB..=ram).contains(&total_bytes(&tight)), "{ram} {tight}");
    let [held, on_card] = [&tight["host"], &tight["gpus"][0]].map(|device| number(&device["experts"]));
    assert!((10.0..36.0).contains(&held) && (0.8 * held..held).contains(&on_card), "{tight}");
    assert_eq!(tight["gpus"][0]["expert_bytes"], 0);
    assert_agrees_with_the_cpu(&sandbox, &flags);
    assert!(sandbox.report().by_card("bytes_uploaded")[0] < OTHER_BYTES);
}

#[test]
fn experts_are_copied_or_left_to_the_cpu_where_the_driver_refuses() {
    crate::only_if_thorough!();
    let sandbox = or_skip!(on_a_fake_card());
    let paged_mapping = format!("--load-mode mmap --expert-ram {}", ALL_BYTES / 2);
    for flags in ["FAKE_CUDA_PIN_LIMIT=0", "--expert-vram 1G", &paged_mapping] {
        let flags = format!("{INTEGRATED} {flags}");
        assert_eq!(plan(&sandbox, &flags)["gpus"][0]["expert_bytes"], ALL_BYTES);
        assert_agrees_with_the_cpu(&sandbox, &flags);
        assert!(sandbox.report().by_card("bytes_uploaded")[0] > ALL_BYTES);
    }
    // The driver locks the staging buffers, and then about half of the experts.
    let limited = format!("{INTEGRATED} FAKE_CUDA_PIN_LIMIT={} -c 256", 9 * MIB + ALL_BYTES / 2);
    let output = sandbox.generate(&limited).succeeds();
    output.warning("page-lock");
    assert!((0.1..0.9).contains(&share_on_card(&output.json())), "{}", output.stdout);
    assert_agrees_with_the_cpu(
        &sandbox,
        &format!("{limited} --expert-ram {} -ub 32 --upload-tokens 3", 44 * EXPERT_BYTES),
    );
}

#[test]
fn quantized_experts_match_the_reference_wherever_in_the_file_they_start() {
    crate::only_if_thorough!();
    let reference = Reference::named("qwen3moe-mixed");
    let sandbox = or_skip!(reference.sandbox().with_fake_cards("64M,32M"));
    let paged = format!("--expert-ram {}", reference.model.expert_bytes() / 2);
    for flags in ["-ub 96", "-ub 1", &format!("-ub 20 {paged} --upload-tokens 3")] {
        reference.check(&sandbox, &format!("{INTEGRATED} {flags}"));
    }
}

#[test]
fn a_vulkan_device_imports_the_experts_unless_it_refuses() {
    let sandbox = or_skip!(Sandbox::new(&SHAPE.model()).with_watched_lavapipe());
    let copied_bytes = |flags: &str| {
        assert_agrees_with_the_cpu(&sandbox, flags);
        numbers(&serde_json::from_slice(&sandbox.read("calls.txt")).unwrap())[3]
    };
    for flags in ["-ub 48", &format!("-ub 24 --expert-ram {} --upload-tokens 3", ALL_BYTES / 2)] {
        // The copies include the logits and the activations that go to the host.
        let bytes = copied_bytes(flags);
        assert!(bytes < 2 * OTHER_BYTES, "{flags}: {bytes}");
    }
    assert!(copied_bytes("-ub 48 WATCHED_IMPORTS=0") > ALL_BYTES);
}
