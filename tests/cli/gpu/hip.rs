//! AMD's cards on the fake driver. `scripts/check-back-ends` runs the other GPU tests on them too.

use preheat::unstable::TensorType;

use super::or_skip;
use crate::support::cards::{FREE, SCHEDULES, column};
use crate::support::hollow::Hollow;
use crate::support::model::Model;
use crate::support::reference::Reference;
use crate::support::sandbox::Sandbox;
use crate::support::system::lacks_linux;
use crate::support::{GIB, assert_mentions, number};

/// Waves of 64 lanes, and waves of 32 with matrix cores.
const AMD: &str = "FAKE_CUDA_CAPABILITY=gfx906,gfx1100";
const MIXED: &str = "FAKE_CUDA_CAPABILITY=gfx906,86";

fn two_cards() -> Option<(Reference, Sandbox)> {
    let reference = Reference::named("qwen3moe-mixed");
    let sandbox = reference.sandbox().with_fake_cards("64M,32M")?;
    Some((reference, sandbox))
}

#[test]
fn both_widths_of_wave_match_the_reference_alone_and_beside_another_make() {
    crate::only_if_thorough!();
    let (reference, sandbox) = or_skip!(two_cards());
    let some = format!("--expert-vram {} --upload-tokens 5", reference.model.expert_bytes() / 6);
    for cards in [MIXED, AMD] {
        for (schedule, batch) in SCHEDULES.into_iter().zip([96, 20, 3]) {
            reference.check(&sandbox, &format!("{cards} {schedule} -ub {batch} {some}"));
            let report = sandbox.report();
            assert!(
                report.launches_of(&["project_down", "combine"]).iter().all(|&count| count > 3),
                "{report:?}"
            );
        }
    }
    reference.check(&sandbox, &format!("{AMD} {FREE} -dev rocm1"));
    assert!(sandbox.report().launches_of(&["multiply_tensor"])[1] > 15);
    sandbox
        .generate(&format!("{AMD} -dev rocm1 FAKE_CUDA_PLANT=wrong-mma"))
        .succeeds()
        .warning("tensor cores");
}

#[test]
fn cards_are_listed_named_and_hidden() {
    crate::only_if_thorough!();
    let (_, sandbox) = or_skip!(two_cards());
    let listed = sandbox.preheat(&format!("--list-devices {MIXED}")).succeeds().stdout;
    assert_mentions(
        &listed,
        &["Available devices:\n  CUDA0: Fake GPU 1 (32 MiB, ", "\n  ROCm0: Fake GPU 0 (64 MiB, "],
    );
    assert_eq!(sandbox.preheat(&format!("serve -c 9 --list-devices {MIXED}")).succeeds().stdout, listed);
    for (flags, expected) in [
        (MIXED.to_owned(), "CUDA0 is Fake GPU 1, ROCm0 is Fake GPU 0"),
        (format!("{MIXED} -dev ROCM0,cuda0"), "ROCm0 is Fake GPU 0, CUDA0 is Fake GPU 1"),
        (format!("{AMD} HIP_VISIBLE_DEVICES=1"), "ROCm0 is Fake GPU 1"),
        (format!("{AMD} ROCR_VISIBLE_DEVICES=1,0 HIP_VISIBLE_DEVICES=1"), "ROCm0 is Fake GPU 0"),
        (format!("{AMD} HIP_VISIBLE_DEVICES=-1"), ""),
    ] {
        let plan = sandbox.on_model(&format!("plan --json {flags}")).json();
        let describe =
            |gpu: &serde_json::Value| format!("{} is {}", gpu["device"], gpu["name"]).replace('"', "");
        assert_eq!(
            plan["gpus"].as_array().unwrap().iter().map(describe).collect::<Vec<_>>().join(", "),
            expected
        );
    }
    sandbox.generate(&format!("{AMD} -dev rocm2")).fails(&["ROCm2", "the last card is ROCm1"]);
    let output = sandbox.generate(&format!("{AMD} PREHEAT_HIPRTC=nowhere.so")).succeeds();
    assert_mentions(output.warning("running on the CPU"), &["hip-runtime-amd"]);
    sandbox
        .generate(&format!("{AMD} FAKE_CUDA_FAIL=cuGraphLaunch:3"))
        .fails(&["hipGraphLaunch", "hipErrorLaunchFailure"]);
}

#[test]
fn a_missing_runtime_is_named_with_its_package() {
    // `scripts/test-windows --gpu-libraries` checks the remedies for Windows.
    if lacks_linux() {
        return;
    }
    let sandbox = Sandbox::new(&Model::small());
    sandbox.generate("-dev ROCm0").fails(&["-dev none"]);
    sandbox
        .generate("-dev Vulkan0 VK_DRIVER_FILES=nowhere.json")
        .fails(&["mesa-vulkan-drivers", "-dev none"]);
}

#[test]
fn four_unequal_cards_hold_large_dense_models_at_their_full_context() {
    let sandbox = Sandbox::new(&Model::small());
    for name in ["qwen3.6-27b", "gemma-4-31b"] {
        let mut hollow = Hollow::named(name);
        for tensor in hollow.tensors.iter_mut().filter(|tensor| tensor.kind.is_quantized()) {
            tensor.kind = TensorType::BF16;
        }
        let flags = "-dev rocm0,rocm1,rocm2,rocm3 --vram 15G,15G,31G,31G --ram 64G -c 262144";
        let plan = sandbox.preheat(&format!("plan --json -m {} {flags}", hollow.write(&sandbox, 1))).json();
        let totals = column(&plan["gpus"], "total_bytes");
        println!("{name}: {totals:?}");
        assert!(plan["context"] == 262_144 && plan["host"]["layers"] == serde_json::json!([]), "{plan}");
        assert!(
            totals.iter().zip([15, 15, 31, 31]).all(|(&total, size)| (1..=size * GIB).contains(&total)),
            "{plan}"
        );
    }
}

#[test]
fn four_unequal_cards_keep_their_plan_through_a_full_context() {
    crate::only_if_thorough!();
    for name in ["qwen35moe", "gemma4"] {
        let sandbox = or_skip!(Sandbox::new(&Model::recorded(name)).with_fake_cards("16M,16M,32M,32M"));
        let flags = "FAKE_CUDA_CAPABILITY=gfx906 -c 160 -ub 64";
        let plan = sandbox.on_model(&format!("plan --json {flags}")).json();
        let line = format!("run --raw -p {} --ignore-eos --json {flags}", "0123456789".repeat(14));
        let output = sandbox.on_model(&line).succeeds();
        output.warning("the end of the context");
        assert!(number(&output.json()["prompt_tokens"]) >= 140.0);
        assert_eq!(sandbox.report().by_card("peak_bytes"), column(&plan["gpus"], "total_bytes"), "{name}");
    }
}
