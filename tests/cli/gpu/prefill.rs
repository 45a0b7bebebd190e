//! Prefill with a quarter of the experts in VRAM: what it uploads, and an estimate of how well that overlaps.

use super::{EXPERT_BYTES, assert_agrees_with_the_cpu, or_skip};
use crate::support::cards::SCHEDULES;
use crate::support::generated::Shape;
use crate::support::number;
use crate::support::sandbox::{Sandbox, varied_text, varied_tokens};
use crate::support::shaped::{SHAPES, Shaped};

#[test]
fn a_long_batch_agrees_with_the_cpu_wherever_the_layers_and_experts_are() {
    crate::only_if_thorough!();
    let sandbox =
        or_skip!(Sandbox::new(&Shape { extras: true, ..Shape::SMALL }.model()).with_fake_cards("64M,32M"));
    sandbox.write_tokens(&varied_tokens(150));
    let paged = format!("--expert-ram {}", 5 * EXPERT_BYTES);
    let placements = ["", "-ngl 0", "-ngl 3", "--no-mmap", &paged, "--long-batch 64", "--upload-tokens 500"];
    for (placement, schedule) in placements.into_iter().zip(SCHEDULES.into_iter().cycle()) {
        assert_agrees_with_the_cpu(
            &sandbox,
            &format!("{schedule} -ub 20 --expert-vram 150K --upload-tokens 2 {placement}"),
        );
    }
}

#[test]
fn a_long_prompt_uploads_each_expert_about_once_whatever_the_batch() {
    crate::only_if_thorough!();
    let mut model =
        Shape { blocks: 3, heads: 1, kv_heads: 1, experts: 64, top_k: 1, inner: 256, ..Shape::SMALL }.model();
    model.set("context_length", 8192u32);
    let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("256M"));
    for batch in [100, 2048] {
        let uploaded = |command: &str| {
            let flags = format!(
                "-c 8192 -ub {batch} --expert-vram {} --upload-tokens 5 --no-profile",
                model.expert_bytes() / 4
            );
            sandbox.on_model(&format!("{command} {flags}")).succeeds();
            sandbox.report().by_card("bytes_uploaded")[0] as f64
        };
        sandbox.write("prompt.txt", varied_text(8190));
        let share = (uploaded("run --raw -f prompt.txt -n 1") - uploaded("run --raw -p a -n 0"))
            / model.expert_bytes() as f64;
        println!("-ub {batch}: {share:.3} of the experts' bytes");
        // The last layer needs its experts only for the last token.
        assert!((0.5..=1.1).contains(&share), "-ub {batch}: {share}");
    }
}

#[test]
fn the_estimated_critical_path_is_close_to_the_busier_of_link_and_card() {
    crate::only_if_thorough!();
    /// The weights of a real expert, for each of the shapes.
    const EXPERT_WEIGHTS: [f64; 3] = [3.0 * 2048.0 * 512.0, 3.0 * 2880.0 * 2880.0, 3.0 * 7168.0 * 2048.0];
    for (name, weights) in SHAPES.into_iter().zip(EXPERT_WEIGHTS) {
        let model = Shaped::narrow(name).blocks(6).model();
        let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("256M"));
        sandbox.write("prompt.txt", varied_text(768));
        // The speeds shrink as the experts have, so that an expert takes as long as a real one of 4.5 bits a weight.
        let scale = (model.expert_bytes() / model.expert_count()) as f64 / (weights * 4.5 / 8.0);
        let speeds = format!("FAKE_CUDA_ESTIMATE={:.0},{:.0},5000", 1e12 * scale, 25e9 * scale);
        let flags = format!(
            "-c 1024 -ub 256 --expert-vram {} --upload-tokens 1 --no-profile {speeds}",
            model.expert_bytes() / 4
        );
        let [load, whole] = ["-p a -n 0", "-f prompt.txt -n 1"].map(|prompt| {
            sandbox.on_model(&format!("run --raw {prompt} {flags}")).succeeds();
            let estimate = &sandbox.report().0["estimate"];
            let busy = |resource: &str| &estimate["cards"][0][resource]["busy_seconds"];
            [&estimate["critical_path_seconds"], busy("upload"), busy("kernels")].map(number)
        });
        let [path, link, card] = [0, 1, 2].map(|index| whole[index] - load[index]);
        let case =
            format!("{name}: an estimated {path:.4} s, with {link:.4} s of link and {card:.4} s of kernels");
        println!("{case}");
        assert!(link.min(card) > 0.0 && path <= 1.15 * link.max(card), "{case}");
    }
}
