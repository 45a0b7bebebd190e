//! What the fake driver counts: memory against the plan, the kernels that run at the start, and uploads.

use super::{EXPERT_BYTES, or_skip, small_on};
use crate::support::cards::{SCHEDULES, column};
use crate::support::generated::Shape;
use crate::support::sandbox::Sandbox;

#[test]
fn each_cards_peak_is_its_plan_through_a_full_context() {
    crate::only_if_thorough!();
    let sandbox = or_skip!(small_on("3M,2M,64M"));
    for (schedule, flags) in SCHEDULES.into_iter().zip([
        "-c 200 -ts 1,1,2",
        "-c 200 -ub 16 --vram 600K,300K,900K",
        "-c 200 -ub 8 --expert-vram 100K --upload-tokens 2",
    ]) {
        let plan = sandbox.on_model(&format!("plan --json {flags}")).json();
        let output = sandbox
            .on_model(&format!("run --raw -p {} --ignore-eos {schedule} {flags}", "hello".repeat(12)))
            .succeeds();
        output.warning("the end of the context");
        let report = sandbox.report();
        let planned = column(&plan["gpus"], "total_bytes");
        assert_eq!(report.by_card("peak_bytes"), planned, "{flags}");
        assert!(
            planned
                .iter()
                .zip(column(&plan["gpus"], "budget_bytes"))
                .all(|(&bytes, budget)| (1..=budget).contains(&bytes))
        );
        assert_eq!(report.by_card("allocations"), [1; 3]);
        assert_eq!(report.by_card("allocations_after_first_launch"), [0; 3]);
    }
}

#[test]
fn the_self_test_and_warmup_run_the_kernels_on_every_card() {
    let sandbox = or_skip!(small_on("64M,32M"));
    sandbox.generate("-ts 1,0 --expert-vram 200K -n 0").succeeds();
    let kernels = "project_one project_few activate_one activate_few project_down_one project_down_few route \
                   group_choices activate_rows combine multiply_tensor multiply_plain rms_norm add rope append \
                   attend_plain_8 attend_plain_16 attend_tensor_16 attend_tensor_32 attend_tensor_64 elementwise \
                   delta_steps delta_prepare delta_scan layer_norm compress score_blocks top_k_blocks sinkhorn \
                   gather_streams scatter_streams top_logits fetch_inputs send receive";
    let report = sandbox.report();
    for kernel in kernels.split(' ') {
        assert!(matches!(report.launches_of(&[kernel])[..], [(1..), (1..)]), "{kernel}: {report:?}");
    }
}

#[test]
fn a_projection_has_no_more_blocks_than_the_driver_says_can_run_at_once() {
    const MULTIPROCESSORS: u64 = 4;
    let sandbox =
        or_skip!(Sandbox::new(&Shape { width: 512, ..Shape::SMALL }.model()).with_fake_cards("64M"));
    for occupancy in [1, 5] {
        let report_of = |tokens: u64| {
            sandbox.generate(&format!("FAKE_CUDA_OCCUPANCY={occupancy} -n {tokens}")).succeeds();
            sandbox.report()
        };
        let report = report_of(4);
        // The head's 320 rows are work for 20 blocks.
        assert_eq!(
            report.0["cards"][0]["widest_grids"]["project_one"],
            occupancy * MULTIPROCESSORS,
            "{report:?}"
        );
        assert_eq!(report_of(40).by_card("occupancy_queries"), report.by_card("occupancy_queries"));
    }
}

#[test]
fn prefill_uploads_only_the_experts_with_tokens_enough() {
    let sandbox = or_skip!(small_on("64M"));
    let uploaded = |tokens: u32| {
        sandbox.logits(&format!("--expert-vram 0 --upload-tokens {tokens}"));
        sandbox.report().by_card("bytes_uploaded")[0]
    };
    let [all, some, none] = [1, 24, 97].map(uploaded);
    assert!(
        all > some + EXPERT_BYTES && some > none + EXPERT_BYTES && all - none <= 48 * EXPERT_BYTES,
        "{all}, {some}, {none}"
    );
}

#[test]
fn kernels_and_speeds_are_cached_and_a_damaged_cache_is_rebuilt() {
    let sandbox = or_skip!(small_on("64M"));
    let compiles = || sandbox.generate("--expert-vram 100K").succeeds().stderr.contains("compiling");
    let files = |folder| {
        sandbox.path(folder).read_dir().unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>()
    };
    assert!(compiles());
    let measuring = sandbox.report().by_card("bytes_uploaded")[0];
    assert!(!compiles() && sandbox.report().by_card("bytes_uploaded")[0] < measuring);
    for path in [files("cache/kernels"), files("cache/speeds")].concat() {
        let bytes = std::fs::read(&path).unwrap();
        std::fs::write(path, &bytes[..bytes.len() - 1]).unwrap();
    }
    assert!(compiles() && !compiles());
}
