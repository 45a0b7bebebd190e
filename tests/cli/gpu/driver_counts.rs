//! What the fake driver counts: memory against the plan, and the fixed cost of a token.

use super::{EXPERT_BYTES, or_skip, small_on};
use crate::support::cards::{SCHEDULES, column};
use crate::support::generated::Shape;

#[test]
fn each_cards_peak_is_its_plan_through_a_full_context() {
    let sandbox = or_skip!(small_on("3M,2M,64M"));
    for (schedule, flags) in
        SCHEDULES.into_iter().zip(["-c 200 -ts 1,1,2", "-c 200 -ub 16 --vram 600K,300K,900K"])
    {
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
fn a_decoded_token_costs_one_wait_and_at_most_twelve_launches_a_layer() {
    const TOKENS: u64 = 100;
    let layers = u64::from(Shape::SMALL.blocks);
    let mut schedules = SCHEDULES.into_iter().cycle();
    for (sizes, flags) in
        [("64M", ""), ("64M,32M", ""), ("32M,32M,64M,64M", ""), ("64M,32M", "-ngl 0"), ("64M,32M", "-ts 1,0")]
    {
        let sandbox = or_skip!(small_on(sizes));
        for (cap, schedule) in [0, 6, 48].map(|cap| cap * EXPERT_BYTES).into_iter().zip(&mut schedules) {
            let report_of = |tokens: u64| {
                sandbox
                    .generate(&format!(
                        "{schedule} {flags} --expert-vram {cap} --upload-tokens 5 --no-profile -n {tokens}"
                    ))
                    .succeeds();
                sandbox.report()
            };
            // The context passes 128, from where attention takes one more launch.
            let short = report_of(60);
            let long = report_of(60 + TOKENS);
            let waits =
                long.count("host_synchronizations").saturating_sub(short.count("host_synchronizations"));
            let launches =
                long.by_card("launches").iter().sum::<u64>() - short.by_card("launches").iter().sum::<u64>();
            let case = format!("{sizes} {flags} {schedule} {cap}: {waits} waits and {launches} launches");
            // One more wait is for the logits. Rounding down drops the few waits by which two loads may differ.
            assert!(waits / TOKENS <= layers + 1 && launches <= TOKENS * layers * 12, "{case}");
            assert!(launches > 0 || (flags, cap) == ("-ngl 0", 0), "{case}");
        }
    }
}

#[test]
fn warmup_runs_every_kernel_on_every_card() {
    let sandbox = or_skip!(small_on("64M,32M"));
    sandbox.generate("-ts 1,0 --expert-vram 200K -n 0").succeeds();
    let kernels = "project activate project_down route prepare multiply_tensor multiply_plain rms_norm add combine \
                   rope append attend_8 attend_16 merge elementwise convolve delta_net layer_norm append_entries \
                   attend_sparse pool score_blocks top_k_blocks sinkhorn gather_streams scatter_streams";
    let report = sandbox.report();
    for kernel in kernels.split(' ') {
        assert!(matches!(report.launches_of(&[kernel])[..], [(1..), (1..)]), "{kernel}: {report:?}");
    }
}

#[test]
fn a_projection_has_no_more_blocks_than_the_driver_says_can_run_at_once() {
    const MULTIPROCESSORS: u64 = 4;
    let sandbox = or_skip!(small_on("64M"));
    for occupancy in [1, 5] {
        let report_of = |tokens: u64| {
            sandbox.generate(&format!("FAKE_CUDA_OCCUPANCY={occupancy} -n {tokens}")).succeeds();
            sandbox.report()
        };
        let report = report_of(4);
        // The head's 320 rows are work for 20 blocks.
        assert_eq!(
            report.0["cards"][0]["widest_grids"]["project"],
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
