//! Vulkan on Mesa's lavapipe, under the validation layers. `scripts/check-back-ends` runs all of `any_card` there too.

use super::{assert_agrees_with_the_cpu, or_skip};
use crate::support::cards::numbers;
use crate::support::generated::Shape;
use crate::support::machine::{MADE_UP, Machine};
use crate::support::reference::Reference;
use crate::support::sandbox::Sandbox;
use crate::support::{MIB, assert_mentions, number};

#[test]
fn a_reference_matches_all_in_vram_and_with_a_quarter_on_two_devices() {
    let reference = Reference::named("qwen3moe-mixed");
    let sandbox = or_skip!(reference.sandbox().with_lavapipe(2));
    let quarter = format!("--expert-vram {} --upload-tokens 5", reference.model.expert_bytes() / 8);
    for flags in ["-dev vulkan0 -ub 96".into(), format!("-ub 1 {quarter}"), format!("-ub 7 {quarter}")] {
        reference.check(&sandbox, &flags);
    }
    let answer = sandbox.generate(&format!("{quarter} --no-warmup --no-profile")).json();
    assert!(numbers(&answer["experts"]["promotions"]).iter().all(|&count| count > 0), "{answer}");
}

#[test]
fn a_token_is_one_submission_and_one_wait_and_a_lost_device_is_a_message() {
    const TOKENS: u64 = 40;
    let sandbox = or_skip!(Reference::named("qwen3moe-mixed").sandbox().with_watched_lavapipe());
    let [short, long] = [4, 4 + TOKENS].map(|tokens| {
        sandbox.generate(&format!("-n {tokens}")).succeeds();
        numbers(&serde_json::from_slice(&sandbox.read("calls.txt")).unwrap())
    });
    let [recorded, submissions, waits] = [0, 1, 2].map(|index| long[index].saturating_sub(short[index]));
    // A wait is left out if the token has ended already, and so two runs may differ by the short one's.
    assert!(recorded == 0 && submissions == TOKENS && waits <= TOKENS + 3, "{short:?} {long:?}");
    sandbox.generate("WATCHED_LOSS=5").fails(&["Vulkan0", "VK_ERROR_DEVICE_LOST", "doctor"]);
}

#[test]
fn a_slab_may_be_larger_than_the_driver_allocates_at_once() {
    // The dense weights, the KV pool and the slots each exceed the limit.
    let shape = Shape { width: 256, head_width: 64, inner: 64, ..Shape::SMALL };
    let sandbox = or_skip!(Sandbox::new(&shape.model()).with_watched_lavapipe());
    let flags = format!("WATCHED_LARGEST={} -c 2048", 5 * MIB / 2);
    for placement in ["-ub 16", "-ub 16 --expert-vram 1G", "-ub 4 --expert-vram 5M"] {
        assert_agrees_with_the_cpu(&sandbox, &format!("{flags} {placement}"));
    }
    sandbox
        .generate(&format!("{flags} --expert-vram 1G GGML_VK_FORCE_MAX_ALLOCATION_SIZE=1G"))
        .fails(&["vkAllocateMemory"]);
}

#[test]
fn a_software_device_is_used_only_when_named() {
    let sandbox = or_skip!(Sandbox::new(&Shape::SMALL.model()).with_lavapipe(1));
    let listed = sandbox.preheat("--list-devices").succeeds().stdout;
    assert_mentions(&listed, &["  Vulkan0: llvmpipe", " MiB free), used only when named"]);
    // With a card on the bus, Vulkan is asked for its devices.
    Machine::new(&sandbox, 1)
        .file("sys/bus/pci/devices/0/class", "0x030000")
        .file("sys/bus/pci/devices/0/vendor", "0x8086");
    let plan =
        sandbox.without_variable("LLAMA_ARG_DEVICE").on_model(&format!("plan --json {MADE_UP}")).json();
    assert_eq!(plan["gpus"], serde_json::json!([]));
}

#[test]
fn slots_of_a_card_that_shares_the_hosts_memory_are_counted_once() {
    let model = Shape { experts: 64, inner: 1024, ..Shape::SMALL }.model();
    let sandbox = or_skip!(Sandbox::new(&model).with_lavapipe(1));
    let plan =
        |flags: &str| sandbox.on_model(&format!("plan --json -c 256 -ub 16 --expert-vram 1G {flags}")).json();
    let sum = |plan: &serde_json::Value, key: &str| {
        (number(&plan["host"][key]) + number(&plan["gpus"][0][key])) as u64
    };

    let roomy = plan("");
    assert_eq!(roomy["gpus"][0]["experts"], 256);
    assert!(sum(&roomy, "expert_bytes") < model.expert_bytes() * 11 / 10, "{roomy}");
    let ram = sum(&roomy, "total_bytes") - 100 * MIB;
    let tight = plan(&format!("--ram {ram}"));
    assert!((ram - 8 * MIB..=ram).contains(&sum(&tight, "total_bytes")), "{ram} {tight}");
    assert!((64.0..160.0).contains(&number(&tight["gpus"][0]["experts"])), "{tight}");
}
