//! For `scripts/gpu-check`: prints `bench` on a generated model, wholly in VRAM and with half of its experts.

use preheat::unstable::TensorType;

use super::or_skip;
use crate::support::generated::Shape;
use crate::support::sandbox::Sandbox;
use crate::support::{assert_mentions, bundle, cards, skip};

#[test]
fn a_model_with_the_layers_of_qwen3_30b_is_measured() {
    if bundle().is_none() {
        return skip("only scripts/gpu-check runs it");
    }
    let real = Shape {
        kind: TensorType::Q4_K,
        blocks: 6,
        width: 2048,
        heads: 32,
        kv_heads: 4,
        head_width: 128,
        experts: 128,
        top_k: 8,
        inner: 768,
        extras: false,
    };
    let (model, sizes) = if cards::are_real() {
        (real.model(), "-p 512,4096 -n 128 -d 0,8192")
    } else {
        (Shape::SMALL.model(), "-p 16 -n 4")
    };
    let sandbox = or_skip!(Sandbox::new(&model).with_any_cards(""));
    for flags in [String::new(), format!("-dev CUDA0 --expert-vram {}", model.expert_bytes() / 2)] {
        let output = sandbox.on_model(&format!("bench {sizes} -r 3 {flags}")).succeeds();
        println!("{}{}", output.stderr, output.stdout);
        assert_mentions(&output.stderr, &["CUDA0 holds"]);
    }
}
