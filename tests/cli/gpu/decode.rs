//! The fixed cost of a decoded token, for the layers of large published models.

use super::{FLOAT_TOLERANCE, or_skip, small_on};
use crate::support::cards::{FREE, Report, SCHEDULES};
use crate::support::sandbox::{Sandbox, assert_close, varied_tokens};
use crate::support::shaped::{QWEN, SHAPES, Shaped};

/// The tokens over which costs are averaged.
const TOKENS: u64 = 3;

/// What the fake driver counts for two runs that differ by [`TOKENS`] replayed tokens.
struct Cost([Report; 2]);

impl Cost {
    fn of(sandbox: &Sandbox, flags: &str) -> Self {
        Self([3, 3 + TOKENS].map(|tokens| {
            let line =
                format!("run --raw -p a --ignore-eos --seed 1 -c 128 --upload-tokens 50 -n {tokens} {flags}");
            sandbox.on_model(&line).succeeds();
            sandbox.report()
        }))
    }

    /// For each card: how much a count grows with each token.
    fn per_token(&self, key: &str) -> Vec<f64> {
        let [short, long] = self.0.each_ref().map(|report| report.by_card(key));
        short
            .into_iter()
            .zip(long)
            .map(|(short, long)| (long as f64 - short as f64) / TOKENS as f64)
            .collect()
    }

    fn waits(&self) -> f64 {
        let [short, long] = self.0.each_ref().map(|report| report.count("host_synchronizations") as f64);
        (long - short) / TOKENS as f64
    }
}

#[test]
fn all_in_vram_a_token_is_one_graph_one_wait_and_a_small_download() {
    for (name, schedule) in SHAPES.into_iter().zip(SCHEDULES) {
        // All of its logits would be twice the limit.
        let model = Shaped::narrow(name).experts(16).vocabulary(4096).model();
        let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("256M"));
        let cost = Cost::of(&sandbox, &format!("{schedule} --no-profile"));
        let [graphs, kernels, copied, mapped] =
            ["graph_launches", "launches", "bytes_downloaded", "mapped_bytes_written"]
                .map(|key| cost.per_token(key)[0]);
        let case = format!(
            "{name}: {graphs} graphs, {kernels} kernels, {} waits, {} bytes",
            cost.waits(),
            copied + mapped
        );
        println!("{case}");
        assert!(graphs == 1.0 && cost.waits() <= 1.0 && (1.0..8192.0).contains(&(copied + mapped)), "{case}");
        assert!(name != QWEN || kernels <= 260.0, "{case}");
    }
}

#[test]
fn with_a_quarter_in_vram_a_token_takes_at_most_four_driver_calls_a_card() {
    crate::only_if_thorough!();
    for name in SHAPES {
        let model = Shaped::narrow(name).blocks(8).experts(16).model().with_fixed_routing();
        for cards in [1, 2] {
            let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards(&vec!["64M"; cards].join(",")));
            // With a profile, the right experts are in VRAM from the start, and nothing is promoted.
            sandbox.generate("-dev none --profile heat.json -n 200").succeeds();
            let flags = format!(
                "{FREE} --profile heat.json --expert-vram {}",
                model.expert_bytes() / 4 / cards as u64
            );
            let calls = Cost::of(&sandbox, &flags).per_token("driver_calls");
            println!("{name}: {calls:?} driver calls");
            assert!(
                calls.len() == cards && calls.iter().all(|calls| (1.0..=4.0).contains(calls)),
                "{name}: {calls:?}"
            );
        }
    }
}

#[test]
fn graphs_flags_and_events_give_the_same_logits() {
    crate::only_if_thorough!();
    for (index, name) in SHAPES.into_iter().enumerate() {
        let model = Shaped::narrow(name).blocks(4).experts(16).model().dequantized();
        let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards(["64M,32M", "64M"][index % 2]));
        sandbox.write_tokens(&varied_tokens(9));
        let expected = sandbox.logits("-dev none");
        let direct = sandbox.logits("-ub 1 --no-gpu-graphs");
        assert_eq!(sandbox.report().by_card("graph_launches")[0], 0);
        assert_close(&direct, &expected, FLOAT_TOLERANCE, name);
        assert!(sandbox.logits(&format!("-ub 1 {FREE}")) == direct, "{name}");
        assert!(sandbox.report().by_card("graph_launches")[0] >= 8);

        let events = SCHEDULES.map(|schedule| format!("{schedule} --gpu-hand-off events"));
        for (batch, hand_off) in
            [1, 3].into_iter().cycle().zip(events.iter().map(String::as_str).chain([FREE; 2]))
        {
            let flags = format!("-ub {batch} {hand_off} --expert-vram {}", model.expert_bytes() / 4);
            assert_close(&sandbox.logits(&flags), &expected, FLOAT_TOLERANCE, &format!("{name} {flags}"));
        }
    }
}

#[test]
fn by_events_the_host_waits_once_for_each_layer_that_it_helps_with() {
    let sandbox = or_skip!(small_on("64M"));
    // Under the free schedule, timing decides how many events have passed before the host would wait for them.
    for schedule in SCHEDULES.into_iter().filter(|&schedule| schedule != FREE) {
        let cost = Cost::of(&sandbox, &format!("{schedule} --gpu-hand-off events --cpu-moe --no-profile"));
        // The last wait is for the logits.
        assert!(
            cost.waits() <= 4.0 + 1.0 && cost.per_token("graph_launches")[0] >= 5.0,
            "{schedule}: {}",
            cost.waits()
        );
    }
}

#[test]
fn a_cpu_that_never_answers_is_an_error_and_not_a_hung_card() {
    for sizes in ["64M", "64M,32M"] {
        let sandbox = or_skip!(small_on(sizes));
        sandbox
            .generate(&format!("{FREE} FAKE_CUDA_PLANT=silent-host --expert-vram 100K"))
            .fails(&["--gpu-hand-off events"]);
    }
}
