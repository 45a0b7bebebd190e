//! Faults that are planted must show, and faults of the driver must end in a message.

use super::{EXPERT_BYTES, FLOAT_TOLERANCE, assert_agrees_with_the_cpu, or_skip, small_on};
use crate::support::cards::{SCHEDULES, column, in_terms_of_make, numbers};
use crate::support::generated::Shape;
use crate::support::model::Model;
use crate::support::reference::Reference;
use crate::support::sandbox::{Sandbox, differences, npy_parts, words};
use crate::support::{MIB, assert_mentions};

#[test]
fn a_missing_wait_an_early_reuse_and_a_missing_barrier_are_each_caught() {
    let sandbox = or_skip!(small_on("8M,4M"));
    let expected = sandbox.logits("-dev none");
    let flags = "--expert-vram 100K --upload-tokens 1 -ub 48";
    let is_right = |variables: String| {
        let line = format!("logits --tokens tokens.json --out planted.npy {flags} {variables}");
        let (status, output) = sandbox.on_model(&line).start().finish();
        if !status.success() {
            // A run that fails for another reason has not caught the fault.
            let signs =
                ["fails the self-test", "NaN", "expert that does not exist", "CUDA_ERROR_ILLEGAL_ADDRESS"];
            assert_eq!(status.code(), Some(1), "{variables}: {output}");
            assert!(
                signs.iter().any(|sign| output.contains(&in_terms_of_make(sign))),
                "{variables}: {output}"
            );
            return false;
        }
        let found = words(npy_parts(&sandbox.read("planted.npy")).1);
        found.iter().all(|&bits| f32::from_bits(bits).is_finite())
            && differences(&found, &expected).iter().all(|&difference| difference < FLOAT_TOLERANCE)
    };
    assert!(SCHEDULES.into_iter().all(|schedule| is_right(schedule.into())));
    for fault in ["missing-wait", "early-reuse", "missing-barrier"] {
        assert!(
            !SCHEDULES.into_iter().all(|schedule| is_right(format!("{schedule} FAKE_CUDA_PLANT={fault}"))),
            "{fault}"
        );
    }
}

#[test]
fn wrong_tensor_cores_and_old_cards_take_the_plain_path() {
    crate::only_if_thorough!();
    let reference = Reference::named("qwen3moe-mixed");
    let sandbox = or_skip!(reference.sandbox().with_fake_cards("64M"));
    sandbox.generate("FAKE_CUDA_PLANT=wrong-mma").succeeds().warning("tensor cores");
    for variable in ["FAKE_CUDA_PLANT=wrong-mma", "FAKE_CUDA_CAPABILITY=61"] {
        reference.check(&sandbox, variable);
        let [plain, tensor] =
            ["multiply_plain", "multiply_tensor"].map(|kernel| sandbox.report().launches_of(&[kernel])[0]);
        assert!(plain > 20 && tensor <= 7, "{variable}: {plain} and {tensor}");
    }
}

#[test]
fn a_driver_error_in_decode_is_a_message() {
    let sandbox = or_skip!(small_on("64M,32M"));
    let flags = "--expert-vram 150K --no-warmup --no-profile --upload-tokens 50 --expert-ram 500K -n 200";
    for schedule in crate::support::needs::sample(SCHEDULES) {
        for failure in [
            "cuGraphLaunch:100",
            "cuLaunchKernel:900 --no-gpu-graphs",
            "cuGraphInstantiateWithFlags:2",
            "cuEventQuery:700",
            "cuMemcpyHtoDAsync:120",
            "cuStreamWaitEvent:100",
        ] {
            sandbox
                .generate(&format!("{schedule} FAKE_CUDA_FAIL={failure} {flags}"))
                .fails(&["CUDA_ERROR_LAUNCH_FAILED", "doctor"]);
        }
    }
    sandbox.generate("FAKE_CUDA_FAIL=cuMemAlloc:2").fails(&["CUDA1", "OUT_OF_MEMORY", "--fit-target"]);
}

#[test]
fn a_card_that_another_process_has_filled_is_left_out() {
    let sandbox = or_skip!(small_on("64M,64M"));
    for taken in ["64M", "61M"] {
        let output = sandbox.generate(&format!("FAKE_CUDA_TAKEN={taken},0")).succeeds();
        output.warning("leaving CUDA0 out");
        assert!(matches!(numbers(&output.json()["experts"]["uses"])[..], [0, uses] if uses > 0));
        assert_eq!(sandbox.report().by_card("allocations"), [0, 1]);
    }
    sandbox.generate("-dev CUDA1").succeeds();
    let cards = &sandbox.report().0["cards"];
    assert_eq!(cards[0]["opened"], false);
    assert_eq!(cards[1]["opened"], true);
    // The driver is not even started, and so leaves no report.
    std::fs::remove_file(sandbox.path("report.json")).unwrap();
    sandbox.generate("-dev none").succeeds();
    assert!(!sandbox.path("report.json").exists());
}

#[test]
fn a_refusal_to_page_lock_is_one_warning_and_the_same_tokens() {
    crate::only_if_thorough!();
    let model = Model::with_large_experts(16);
    let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("64M,32M"));
    let flags = "--no-mmap --expert-vram 1M --upload-tokens 1 --no-profile -c 64";
    let expected = sandbox.generate(flags).json();
    let all = sandbox.report().count("pinned_peak_bytes");
    let chunks = sandbox.report().count("pinned_chunks");
    // Each card locks four staging buffers, and the arena is locked in eight parts or more.
    assert!(all > model.expert_bytes() && chunks >= 2 * 4 + 8, "{all} in {chunks}");
    for limit in [0, MIB, all - model.expert_bytes() / 2] {
        for schedule in SCHEDULES {
            let output =
                sandbox.generate(&format!("{schedule} FAKE_CUDA_PIN_LIMIT={limit} {flags}")).succeeds();
            output.warning("page-lock");
            assert_eq!(output.json()["tokens"], expected["tokens"], "{limit}");
        }
    }
}

#[test]
fn without_a_driver_or_a_compiler_it_runs_on_the_cpu() {
    let sandbox = Sandbox::new(&Shape::SMALL.model());
    let plain = sandbox.generate("").succeeds();
    assert!(
        !plain.stderr.contains("warning") && numbers(&plain.json()["experts"]["uses"]).is_empty(),
        "{}",
        plain.stderr
    );
    sandbox.generate("-ngl 99").succeeds().warning("running on the CPU");
    sandbox.generate("-dev CUDA0").fails(&["-dev", "driver"]);
    assert_mentions(&sandbox.preheat("doctor").succeeds().stdout, &["CPU only", "disk speed"]);

    let sandbox = or_skip!(sandbox.with_fake_cards("64M"));
    for (variable, subject, detail) in [
        ("PREHEAT_NVRTC=nowhere.so", "running on the CPU", "pip install"),
        ("FAKE_CUDA_FAIL=cuModuleLoadData:1", "leaving CUDA0 out", "preheat doctor"),
        ("FAKE_CUDA_CAPABILITY=52", "leaving CUDA0 out", "older"),
    ] {
        let output = sandbox.generate(variable).succeeds();
        assert_mentions(output.warning(subject), &[detail]);
        assert_eq!(output.json()["tokens"], plain.json()["tokens"]);
    }
}

#[test]
fn a_shape_that_the_kernels_lack_is_refused_at_the_start() {
    let sandbox = or_skip!(
        Sandbox::new(&Shape { heads: 2, head_width: 640, blocks: 1, ..Shape::SMALL }.model())
            .with_fake_cards("64M")
    );
    sandbox.generate("").fails(&["heads", "-dev none"]);
    assert_agrees_with_the_cpu(&sandbox, "-ngl 1");
}

#[test]
fn warmup_names_an_expert_in_vram_that_gives_nan() {
    let mut model = Shape::SMALL.model();
    model.tensor("blk.2.ffn_up_exps.weight").1[7 * EXPERT_BYTES as usize / 3..][..4]
        .copy_from_slice(&f32::NAN.to_le_bytes());
    let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("64M,32M"));
    assert_eq!(column(&sandbox.on_model("plan --json").json()["gpus"], "experts").iter().sum::<u64>(), 48);
    sandbox.generate("").fails(&["NaN: expert 7 of layer 2;"]);
}
