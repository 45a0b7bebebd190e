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
        let (report, planned) = (sandbox.report(), column(&plan["gpus"], "total_bytes"));
        assert_eq!(report.by_card("peak_bytes"), planned, "{flags}");
        assert!(
            planned
                .iter()
                .zip(column(&plan["gpus"], "budget_bytes"))
                .all(|(&bytes, budget)| (1..=budget).contains(&bytes))
        );
        assert_eq!(
            (report.by_card("allocations"), report.by_card("allocations_after_first_launch")),
            (vec![1; 3], vec![0; 3])
        );
    }
}

#[test]
fn a_decoded_token_costs_one_wait_and_at_most_twelve_launches_a_layer() {
    const TOKENS: u64 = 100;
    let (layers, mut schedules) = (u64::from(Shape::SMALL.blocks), SCHEDULES.into_iter().cycle());
    for (sizes, flags) in
        [("64M", ""), ("64M,32M", ""), ("32M,32M,64M,64M", ""), ("64M,32M", "-ngl 0"), ("64M,32M", "-ts 1,0")]
    {
        let sandbox = or_skip!(small_on(sizes));
        for (cap, schedule) in [0, 6, 48].map(|cap| cap * EXPERT_BYTES).into_iter().zip(&mut schedules) {
            let costs = |tokens: u64| {
                sandbox
                    .generate(&format!(
                        "{schedule} {flags} --expert-vram {cap} --upload-tokens 5 --no-profile -n {tokens}"
                    ))
                    .succeeds();
                (
                    sandbox.report().count("host_synchronizations"),
                    sandbox.report().by_card("launches").iter().sum::<u64>(),
                )
            };
            // The context passes 128, from where attention takes one more launch.
            let (before, after) = (costs(60), costs(60 + TOKENS));
            let (waits, launches) = (after.0.saturating_sub(before.0), after.1 - before.1);
            let case = format!("{sizes} {flags} {schedule} {cap}: {waits} waits and {launches} launches");
            // One more wait is for the logits. The division drops the few by which two loads differ.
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
    for kernel in kernels.split(' ') {
        assert!(!sandbox.report().launches_of(&[kernel]).contains(&0), "{kernel}: {:?}", sandbox.report());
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
