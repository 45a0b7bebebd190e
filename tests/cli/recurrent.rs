//! What is particular to the families with a delta net, Mamba-2 or a short convolution.

use preheat::unstable::TensorSpec;

use crate::support::model::Model;
use crate::support::reference::Reference;
use crate::support::sandbox::{Sandbox, assert_close, varied_tokens};

/// The key heads of the recorded Qwen3-Next, whose first block is its one delta net.
const KEY_HEADS: usize = 2;

fn take_matrix(model: &mut Model, part: &str) -> (TensorSpec, Vec<u8>) {
    let matrix = model.tensor(&format!("blk.0.{part}.weight")).clone();
    model.tensors.retain(|(spec, _)| *spec != matrix.0);
    matrix
}

/// Adds a matrix whose rows are as wide as those of `like`.
fn add_matrix(model: &mut Model, part: &str, like: &TensorSpec, bytes: Vec<u8>) {
    let width = like.shape[0];
    let rows = bytes.len() / like.kind.bytes_for(width as usize);
    let name = format!("blk.0.{part}.weight");
    model.tensors.push((TensorSpec { name, kind: like.kind, shape: vec![width, rows as u64] }, bytes));
}

/// Asserts that a rewritten Qwen3-Next gives the bits of the recorded one, and is as close to llama.cpp on a card.
fn assert_runs_alike(model: &Model) {
    let reference = Reference::named("qwen3next");
    let sandbox = reference.sandbox();
    model.write(&sandbox.path("other.gguf"));
    for flags in ["-ub 1", "-ub 7", "-ub 96"] {
        let found = reference.check(&sandbox, &format!("-m other.gguf {flags}"));
        assert!(found == sandbox.logits(flags), "{flags}");
    }
    let Some(sandbox) = sandbox.with_fake_cards("64M") else { return };
    reference.check(&sandbox, "-m other.gguf -ub 47");
}

#[test]
fn an_older_qwen3_next_has_queries_keys_values_and_gates_in_one_matrix() {
    let mut model = Model::recorded("qwen3next");
    let (spec, inputs) = take_matrix(&mut model, "attn_qkv");
    let (_, gates) = take_matrix(&mut model, "attn_gate");
    let (queries_and_keys, values) = inputs.split_at(inputs.len() - gates.len());
    let (queries, keys) = queries_and_keys.split_at(queries_and_keys.len() / 2);
    let mut fused = Vec::new();
    for head in 0..KEY_HEADS {
        for part in [queries, keys, values, &gates] {
            fused.extend(part.chunks(part.len() / KEY_HEADS).nth(head).unwrap());
        }
    }
    add_matrix(&mut model, "ssm_in", &spec, fused);
    assert_runs_alike(&model);
}

#[test]
fn a_key_says_that_value_heads_with_separate_betas_and_alphas_were_not_reordered() {
    let mut model = Model::recorded("qwen3next");
    let (spec, fused) = take_matrix(&mut model, "ssm_ba");
    for (first, part) in ["ssm_beta", "ssm_alpha"].into_iter().enumerate() {
        let rows = fused.chunks(fused.len() / (2 * KEY_HEADS)).skip(first).step_by(2);
        add_matrix(&mut model, part, &spec, rows.flatten().copied().collect());
    }
    model.set("ssm.v_head_reordered", false);
    assert_runs_alike(&model);
}

#[test]
fn the_published_shape_of_a_mamba_head_agrees_between_batches_and_devices() {
    // The logits have a standard deviation of 1, and a few keys and values of attention round to another f16.
    const TOLERANCE: f32 = 0.01;
    const STATE: u64 = 128;
    const HEADS: u64 = 4;
    const GROUPS: u64 = 2;
    const INNER: u64 = 64 * HEADS;
    const CHANNELS: u64 = INNER + 2 * GROUPS * STATE;
    let mut model = Model::recorded("nemotron_h_moe").with_all_experts_used();
    let width = model.tensor("output_norm.weight").0.shape[0];
    for (key, size) in
        [("state_size", STATE), ("time_step_rank", HEADS), ("group_count", GROUPS), ("inner_size", INNER)]
    {
        model.set(&format!("ssm.{key}"), size as u32);
    }
    let names = model.names_ending_in("ssm_a");
    model.tensors.retain(|(spec, _)| !spec.name.contains(".ssm_"));
    for name in names {
        for (part, shape) in [
            ("in.weight", &[width, INNER + CHANNELS + HEADS][..]),
            ("conv1d.weight", &[4, CHANNELS]),
            ("conv1d.bias", &[CHANNELS]),
            ("dt.bias", &[HEADS]),
            ("a", &[1, HEADS]),
            ("d", &[1, HEADS]),
            ("norm.weight", &[INNER / GROUPS, GROUPS]),
            ("out.weight", &[INNER, width]),
        ] {
            model.add(&name.replace("ssm_a", &format!("ssm_{part}")), shape);
        }
    }
    // The seeded weights of the norm are small, and would hide the layer.
    for name in model.names_ending_in("ssm_norm.weight") {
        model.scale(&name, || 10.0);
    }
    let sandbox = || {
        let sandbox = Sandbox::new(&model);
        sandbox.write_tokens(&varied_tokens(70));
        sandbox
    };
    let on_cpu = sandbox();
    let expected = on_cpu.logits("-ub 1");
    for sandbox in
        [Some(on_cpu), sandbox().with_fake_cards("64M"), sandbox().with_lavapipe(1)].iter().flatten()
    {
        // On a card, the first batch takes the chunked form, in two parts, and the second does not.
        assert_close(&sandbox.logits("-ub 65"), &expected, TOLERANCE, "-ub 65");
    }
}

#[test]
fn nemotron_may_have_only_a_layer_norms_epsilon() {
    let reference = Reference::named("nemotron_h_moe");
    let sandbox = reference.sandbox();
    let mut model = reference.model.clone();
    model.metadata.remove(&model.key("attention.layer_norm_rms_epsilon")).unwrap();
    model.write(&sandbox.path("other.gguf"));
    assert!(reference.check(&sandbox, "-m other.gguf") == sandbox.logits(""));
}

#[test]
fn granite_has_rope_only_if_a_key_says_so() {
    let logits = |has_rope: bool, base: f32| {
        let mut model = Model::recorded("granitehybrid");
        model.set("rope.scaling.finetuned", has_rope);
        model.set("rope.freq_base", base);
        Sandbox::new(&model).logits("")
    };
    assert!(logits(false, 100.0) == logits(false, 1000.0));
    assert!(logits(true, 100.0) != logits(true, 1000.0));
}

#[test]
fn keys_that_do_not_fit_the_tensors_are_refused_by_name() {
    for (name, key, value, cause) in [
        ("granitehybrid", "ssm.group_count", 3u32, "ssm.group_count"),
        ("granitehybrid", "ssm.state_size", 32, "ssm_conv1d.weight"),
        ("nemotron_h_moe", "ssm.conv_kernel", 9, "ssm.conv_kernel"),
        ("lfm2moe", "shortconv.l_cache", 0, "shortconv.l_cache"),
        ("lfm2moe", "shortconv.l_cache", 4, "shortconv.conv.weight"),
    ] {
        let mut model = Model::recorded(name);
        model.set(key, value);
        Sandbox::new(&model).on_model("plan").fails(&[cause]);
    }
}
