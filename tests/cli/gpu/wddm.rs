//! Windows' limits on a GPU, which the fake imposes on a made-up WSL machine: its budgets, and its watchdog.

use super::{assert_agrees_with_the_cpu, or_skip, small_on};
use crate::support::cards::{FREE, SCHEDULES, column, numbers};
use crate::support::machine::{MADE_UP, Machine};
use crate::support::model::Model;
use crate::support::reference::Reference;
use crate::support::sandbox::{Sandbox, varied_tokens};
use crate::support::{MIB, assert_mentions};

/// Commands with [`MADE_UP`] then run under WSL.
fn under_wsl(sandbox: Sandbox) -> Sandbox {
    Machine::new(&sandbox, 2).file("dev/dxg", "");
    sandbox
}

#[test]
fn mistral_small_4_runs_with_experts_on_the_cpu_when_a_large_pinned_allocation_fails() {
    let fixture = Reference::fixtures().into_iter().filter(|each| each.name == "the fixture mistral4");
    for reference in fixture.chain([Reference::named("mistral4")]) {
        let sandbox = under_wsl(or_skip!(reference.sandbox().with_fake_cards("64M")));
        let flags = format!("{MADE_UP} --n-cpu-moe 1 --no-mmap --upload-tokens 5");
        reference.check(&sandbox, &flags);
        let all_bytes = sandbox.report().count("pinned_peak_bytes");
        // The largest ranges fail; then all but the smallest; then all; and last, those that come after the first few.
        let faults = [
            "FAKE_CUDA_LARGEST_PIN=512K",
            "FAKE_CUDA_LARGEST_PIN=48K",
            "FAKE_CUDA_LARGEST_PIN=0",
            "FAKE_CUDA_FAIL=cuMemHostRegister:7",
        ];
        for (fault, batch) in faults.into_iter().zip([96, 1, 7, 96]) {
            let flags = format!("{flags} {fault} -ub {batch}");
            reference.check(&sandbox, &flags);
            let report = sandbox.report();
            assert!(report.count("pinned_peak_bytes") < all_bytes, "{flags}: {report:?}");
            assert!(report.by_card("launches")[0] > 100, "{flags}: {report:?}");
            sandbox.generate(&format!("{flags} -n 3")).succeeds().warning("will not page-lock");
        }
    }
}

#[test]
fn host_memory_that_a_card_cannot_map_only_costs_speed() {
    let sandbox = or_skip!(small_on("64M,32M"));
    let flags = "FAKE_CUDA_FAIL=cuMemHostGetDevicePointer:2 -ts 1,1 -ub 4";
    sandbox.generate(flags).succeeds().warning("cannot map host memory");
    assert_agrees_with_the_cpu(&sandbox, flags);
}

#[test]
fn the_plan_keeps_within_each_cards_budget() {
    crate::only_if_thorough!();
    // CUDA's adapters are found by their LUIDs, and HIP's by their places on the bus.
    for capability in ["86", "gfx906"] {
        let sandbox =
            under_wsl(or_skip!(Sandbox::new(&Model::with_large_experts(32)).with_fake_cards("32M,32M")));
        let flags = format!("FAKE_CUDA_CAPABILITY={capability} FAKE_CUDA_BUDGET=6M,9M --fit-target 1 -c 64");
        let budgets = |flags: &str| {
            column(&sandbox.on_model(&format!("plan --json {flags}")).json()["gpus"], "budget_bytes")
        };
        // The context and the kernels take 1 MiB, and so does the margin.
        assert_eq!(budgets(&flags), [30 * MIB; 2], "Linux has no budget");
        let flags = format!("{MADE_UP} {flags}");
        assert_eq!(budgets(&flags), [4 * MIB, 7 * MIB]);
        let plan = sandbox.on_model(&format!("plan {flags}")).succeeds().stdout;
        assert_mentions(&plan, &["5.00 MiB free within Windows' budget"]);

        let output = sandbox.generate(&format!("{flags} --vram 20M,3M -n 2")).succeeds();
        output.warning("within Windows' budget");
        assert!(!output.stderr.contains("over the budget"), "{}", output.stderr);
        let peaks = sandbox.report().by_card("peak_bytes");
        assert!((3 * MIB..=4 * MIB).contains(&peaks[0]) && peaks[1] <= 3 * MIB, "{peaks:?}");
    }
}

#[test]
fn a_budget_that_shrinks_after_the_plan_is_a_warning() {
    let sandbox = under_wsl(or_skip!(small_on("64M")));
    let output = sandbox.generate(&format!("{MADE_UP} FAKE_CUDA_LATER_BUDGET=2M")).succeeds();
    assert_mentions(output.warning("over the budget"), &["system RAM", "--fit-target"]);
}

#[test]
fn no_more_is_page_locked_than_windows_grants() {
    let model = Model::with_large_experts(32);
    let sandbox = under_wsl(or_skip!(Sandbox::new(&model).with_fake_cards("64M")));
    let flags = "--no-mmap --cpu-moe --upload-tokens 1 --no-profile -c 64 -n 4";
    let expected = sandbox.generate(flags).json();
    let limit_bytes = sandbox.report().count("pinned_peak_bytes") - model.expert_bytes() / 4;
    let flags = format!("{flags} FAKE_CUDA_PIN_LIMIT={limit_bytes}");
    sandbox.generate(&flags).succeeds();
    assert!(sandbox.report().count("pinned_refusals") > 0, "without the budget, it meets the limit");

    let output = sandbox.generate(&format!("{MADE_UP} {flags}")).succeeds();
    assert_mentions(&output.stderr, &["of experts in RAM are page-locked"]);
    assert_eq!(output.json()["tokens"], expected["tokens"]);
    let report = sandbox.report();
    assert_eq!(report.count("pinned_refusals"), 0);
    let locked_bytes = report.count("pinned_peak_bytes");
    assert!(
        (limit_bytes * 3 / 4..=limit_bytes * 7 / 8).contains(&locked_bytes),
        "{locked_bytes} of {limit_bytes}"
    );
}

#[test]
fn no_kernel_waits_for_a_flag_even_if_that_is_asked_for() {
    let sandbox = under_wsl(or_skip!(small_on("64M")));
    // With flags a token is one graph, and with events it is cut at each layer.
    let graphs = |flags: &str| {
        let output = sandbox.generate(&format!("{FREE} --cpu-moe {flags}")).succeeds();
        (sandbox.report().by_card("graph_launches")[0], output)
    };
    let by_events = graphs("--gpu-hand-off events").0;
    assert!(graphs("").0 * 4 < by_events);
    assert_eq!(graphs(MADE_UP).0, by_events);
    let (launches, output) = graphs(&format!("{MADE_UP} --gpu-hand-off flags"));
    assert_eq!(launches, by_events);
    output.warning("the hand-off is by events");
}

#[test]
fn launches_that_are_cut_for_the_watchdog_give_the_same_logits() {
    // These have latent, sparse and sliding-window attention, and quantized experts.
    for (name, schedule) in ["mistral4", "deepseek32", "gpt-oss"].into_iter().zip(SCHEDULES) {
        let reference = Reference::named(name);
        let sandbox = under_wsl(or_skip!(reference.sandbox().with_fake_cards("64M")).without_tensor_cores());
        let launches = |flags: &str| {
            reference.check(&sandbox, &format!("{MADE_UP} {schedule} {flags}"));
            ["attend", "multiply"].map(|kernel| sandbox.report().launches_of(&[kernel])[0])
        };
        let whole = launches("");
        let cut = launches("PREHEAT_GPU_LAUNCH_WORK=1");
        assert!(cut[0] > whole[0] && cut[1] > whole[1], "{name}: {cut:?} and {whole:?}");
    }
}

#[test]
fn attention_is_cut_finer_as_the_context_fills() {
    let sandbox = under_wsl(or_skip!(small_on("64M")));
    sandbox.write_tokens(&varied_tokens(256));
    // For each position, a token has 4 heads with keys and values of 16, and the card has 4 multiprocessors. So a
    // launch takes 64 tokens that see 64 positions, but only 16 tokens that see 256.
    let flags = format!("{MADE_UP} {FREE} -ub 64 --no-warmup");
    let launches = |flags: &str| {
        assert_agrees_with_the_cpu(&sandbox, flags);
        sandbox.report().launches_of(&["attend"])[0]
    };
    let added =
        launches(&format!("{flags} PREHEAT_GPU_LAUNCH_WORK={}", 64 * 64 * 4 * 32 / 4)) - launches(&flags);
    // In each of the 4 layers, the four batches take 1, 2, 4 and 4 launches in place of one.
    assert_eq!(added, 4 * (1 + 3 + 3));
}

#[test]
fn vulkan_submits_the_parts_of_a_long_launch_one_by_one() {
    let reference = Reference::named("qwen3moe-mixed");
    let sandbox = or_skip!(reference.sandbox().with_watched_lavapipe());
    let submissions = |flags: &str| {
        reference.check(&sandbox, &format!("--no-warmup {flags}"));
        numbers(&serde_json::from_slice(&sandbox.read("calls.txt")).unwrap())[4]
    };
    let whole = submissions("");
    let cut = submissions("PREHEAT_GPU_LAUNCH_WORK=1");
    assert!(cut > whole + 50, "{cut} and {whole}");
}

#[test]
fn under_wsl_the_driver_is_windows_own_and_its_absence_says_so() {
    crate::only_if_thorough!();
    let mut sandbox = under_wsl(or_skip!(small_on("64M")));
    let listing = sandbox
        .preheat(&format!("doctor {MADE_UP} FAKE_CUDA_BUDGET=48M FAKE_CUDA_PIN_LIMIT=1G -m model.gguf"));
    assert_mentions(
        &listing.succeeds().stdout,
        &["Windows grants 48.0 MiB of its memory, and 1.00 GiB of page-locked"],
    );

    // Any library that loads, and is not the driver, shows which one was taken.
    sandbox.write("machine/usr/lib/wsl/lib/libcuda.so.1", sandbox.fake_nvrtc());
    let flags = "FAKE_CUDA_CAPABILITY=86 --device=cuda0";
    sandbox.generate(&format!("{MADE_UP} {flags}")).fails(&["the NVIDIA driver lacks"]);
    sandbox.generate(flags).succeeds();

    std::fs::remove_dir_all(sandbox.path("machine/usr")).unwrap();
    sandbox = sandbox.without_variable("LD_LIBRARY_PATH");
    let output = sandbox.generate(&format!("{MADE_UP} {flags} CUDA_VISIBLE_DEVICES=")).fails(&["driver"]);
    let machine_has_its_own = output.contains("sees no card");
    assert!(output.contains("driver in Windows and not in WSL") || machine_has_its_own, "{output}");
}
