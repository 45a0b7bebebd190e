//! What is particular to the families of models. `logits` and `gpu` compare each with its reference.

use preheat::unstable::{TensorSpec, TensorType};
use serde_json::Value;

use crate::support::hollow::write_hollow;
use crate::support::model::Model;
use crate::support::number;
use crate::support::reference::Reference;
use crate::support::sandbox::{Sandbox, assert_close, varied_tokens};

/// The model in the layout of older converters, which wrote one `attn_kv_b` for `attn_k_b` and `attn_v_b`.
fn with_joined_kv_b(mut model: Model) -> Model {
    for name in model.names_ending_in("attn_k_b.weight") {
        let (keys, key_bytes) = model.tensor(&name).clone();
        let (values, value_bytes) = model.tensor(&name.replace("k_b", "v_b")).clone();
        let [nope_width, latent, heads] = [0, 1, 2].map(|index| keys.shape[index] as usize);
        let key_heads = key_bytes.as_chunks::<4>().0.chunks(nope_width * latent);
        let value_heads = value_bytes.chunks(value_bytes.len() / heads);
        let mut bytes = Vec::new();
        for (key_head, value_head) in key_heads.zip(value_heads) {
            // `attn_k_b` holds each head's matrix transposed.
            for row in 0..nope_width {
                bytes.extend(key_head[row..].iter().step_by(nope_width).flatten());
            }
            bytes.extend(value_head);
        }
        let shape = vec![latent as u64, heads as u64 * (keys.shape[0] + values.shape[1])];
        let joined = TensorSpec { name: name.replace("k_b", "kv_b"), kind: TensorType::F32, shape };
        model.tensors.retain(|(spec, _)| *spec != keys && *spec != values);
        model.tensors.push((joined, bytes));
    }
    for key in ["deepseek2.attention.key_length", "deepseek2.attention.value_length"] {
        let width = model.metadata.remove(&format!("{key}_mla")).unwrap();
        model.metadata.set(key, width);
    }
    model.metadata.set("deepseek2.attention.head_count_kv", 4u32);
    model
}

#[test]
fn an_older_deepseek_file_gives_the_same_logits() {
    let reference = Reference::named("deepseek2");
    let sandbox = reference.sandbox();
    with_joined_kv_b(reference.model.clone()).write(&sandbox.path("old.gguf"));
    for flags in ["-ub 1", "-ub 7 --no-mmap", "-ub 96"] {
        assert!(
            reference.check(&sandbox, &format!("-m old.gguf {flags}")) == sandbox.logits(flags),
            "{flags}"
        );
    }
    let Some(sandbox) = sandbox.with_fake_cards("64M,32M") else { return };
    reference.check(&sandbox, "-m old.gguf -ub 47");
}

#[test]
fn a_deepseek_file_from_ik_llama_cpp_gives_the_same_logits() {
    // It has the older file's keys and `attn_kv_b`, and also both parts of that, each as one plain matrix.
    let reference = Reference::named("deepseek2");
    let mut model = with_joined_kv_b(reference.model.clone());
    for (spec, bytes) in &reference.model.tensors {
        if spec.name.contains("attn_k_b") || spec.name.contains("attn_v_b") {
            let shape = vec![spec.shape[0], spec.shape[1] * spec.shape[2]];
            model.tensors.push((TensorSpec { shape, ..spec.clone() }, bytes.clone()));
        }
    }
    let sandbox = reference.sandbox();
    model.write(&sandbox.path("ik.gguf"));
    assert!(reference.check(&sandbox, "-m ik.gguf") == sandbox.logits(""));
}

#[test]
fn quantized_latent_attention_agrees_between_layouts_and_devices() {
    crate::only_if_thorough!();
    // What is left to differ is the rounding of activations, and of the cache, to 8 bits. That moves a logit by up
    // to 0.1. The logits have a standard deviation of 1.
    const TOLERANCE: f32 = 0.15;
    let mut model = Model::recorded("deepseek2").with_all_experts_used();
    // YaRN makes this model's attention scores so large that they would magnify the rounding several times.
    for name in model.names_ending_in("attn_q_b.weight") {
        model.scale(&name, || 0.25);
    }
    let old = with_joined_kv_b(model.clone());
    for (mut model, cases) in [(old, &["-ub 47"][..]), (model, &["-ub 47", "-ub 93 -ctk q8_0"])] {
        model.quantize(|name| ["attn_k_b", "attn_v_b", "attn_kv_b"].iter().any(|part| name.contains(part)));
        let exact = Sandbox::new(&model.clone().dequantized()).logits("");
        let on_cpu = Some(Sandbox::new(&model));
        let on_card = Sandbox::new(&model).with_fake_cards("64M");
        for sandbox in on_cpu.iter().chain(&on_card) {
            for flags in cases {
                let found = sandbox.logits(flags);
                assert!(found != exact, "{flags} rounds nothing");
                assert_close(&found, &exact, TOLERANCE, flags);
            }
        }
    }
}

fn item_bytes(plan: &Value, name: &str) -> u64 {
    let devices = plan["gpus"].as_array().unwrap().iter().chain([&plan["host"]]);
    let items = devices.flat_map(|device| device["items"].as_array().unwrap());
    items.filter(|item| item["name"] == name).map(|item| number(&item["bytes"]) as u64).sum()
}

#[test]
fn a_window_wraps_around_its_ring_alike_in_any_batch_and_on_a_card() {
    crate::only_if_thorough!();
    // A few keys and values round to another f16 when sums are added in another order.
    const TOLERANCE: f32 = 0.01;
    for name in ["gpt-oss", "gemma4"] {
        let sandbox = Sandbox::new(&Model::recorded(name).with_all_experts_used());
        sandbox.write_tokens(&varied_tokens(420));
        let expected = sandbox.logits("-ub 420");
        assert_close(&sandbox.logits("-ub 1"), &expected, TOLERANCE, name);
        let Some(sandbox) = sandbox.with_fake_cards("64M") else { continue };
        // Tensor cores round the queries and the weights to f16 too.
        assert_close(&sandbox.logits("-ub 139"), &expected, 2.0 * TOLERANCE, name);
    }
}

#[test]
fn a_token_sees_only_its_own_chunk() {
    // RoPE is relative, but a few keys round to another f16 at other positions.
    const TOLERANCE: f32 = 0.02;
    const CHUNK: usize = 100;
    let mut model = Model::recorded("llama4").with_all_experts_used();
    // The fourth block is the one that sees the whole context.
    model.tensors.retain(|(spec, _)| !spec.name.starts_with("blk.3."));
    model.set("block_count", 3u32);
    model.set("attention.chunk_size", CHUNK as u32);
    let sandbox = Sandbox::new(&model);
    let tokens = varied_tokens(420);
    let mut expected = Vec::new();
    for chunk in tokens.chunks(CHUNK) {
        sandbox.write_tokens(chunk);
        expected.extend(sandbox.logits(""));
    }
    let check = |sandbox: Sandbox, cases: &[&str]| {
        sandbox.write_tokens(&tokens);
        for flags in cases {
            assert_close(&sandbox.logits(flags), &expected, TOLERANCE, flags);
        }
    };
    check(sandbox, &["-ub 1", "-ub 139"]);
    let cards = [Sandbox::new(&model).with_fake_cards("64M"), Sandbox::new(&model).with_lavapipe(1)];
    for sandbox in cards.into_iter().flatten() {
        check(sandbox, &["-ub 139"]);
    }
}

#[test]
fn blocks_that_share_a_cache_see_a_long_batch_and_its_last_token_alike() {
    // A few keys and values round to another f16 when sums are added in another order.
    const TOLERANCE: f32 = 0.02;
    let sandbox = Sandbox::new(&Model::recorded("gemma4-edge"));
    sandbox.write_tokens(&varied_tokens(420));
    assert_close(&sandbox.logits("-ub 420"), &sandbox.logits("-ub 1"), TOLERANCE, "one batch");
    // Of a prompt, only the last token goes through those blocks.
    sandbox.write("prompt", "the quick brown fox jumps over the lazy dog. ".repeat(7));
    let answer = |sandbox: &Sandbox, flags: &str| {
        let run = format!("run --raw -f prompt -n 8 --temp 0 --ignore-eos --json {flags}");
        sandbox.on_model(&run).json()["tokens"].clone()
    };
    let expected = answer(&sandbox, "-ub 1");
    assert_eq!(expected.as_array().unwrap().len(), 8);
    assert_eq!(answer(&sandbox, ""), expected);
    let Some(sandbox) = sandbox.with_fake_cards("64M") else { return };
    assert_eq!(answer(&sandbox, "-ngl 3"), expected);
}

#[test]
fn a_chat_goes_on_from_a_checkpoint_as_from_the_start() {
    // The template leaves the answers out, so the second prompt differs from what was generated after the first.
    const TEMPLATE: &str = "{% for turn in messages if turn.role == 'user' %}{{ turn.content }}{% endfor %}>";
    let turns = ["the quick brown fox jumps over the lazy dog. ".repeat(7), "and then?".into()];
    for name in ["qwen35moe", "gemma4"] {
        let sandbox = Sandbox::new(&Model::recorded(name));
        sandbox.write("template", TEMPLATE);
        let run = "run --chat-template-file template -n 12 --temp 0 --ignore-eos --json";
        let chat = sandbox.on_model(run).stdin(&turns.join("\n")).succeeds();
        let second: Value = serde_json::from_str(chat.stdout.lines().nth(1).unwrap()).unwrap();
        sandbox.write("prompt", turns.concat());
        assert_eq!(second["tokens"].as_array().unwrap().len(), 12, "{name}");
        assert_eq!(
            second["tokens"],
            sandbox.on_model(&format!("{run} -f prompt")).json()["tokens"],
            "{name}"
        );
        let last_prefill = chat.stderr.rsplit_once("prefill ").unwrap().1;
        let computed_tokens: usize = last_prefill.split(' ').next().unwrap().parse().unwrap();
        assert!(computed_tokens < 25 && number(&second["prompt_tokens"]) > 100.0, "{name}: {}", chat.stderr);
    }
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (name, key, value) in [
        ("gemma4", "attention.shared_kv_layers", 99u32),
        ("gemma4", "attn_logit_softcapping", 50),
        ("deepseek2", "attention.indexer.top_k", 2048),
        ("deepseek2", "expert_gating_func", 5),
        ("deepseek2", "expert_group_count", 5),
        ("deepseek2", "rope.dimension_count", 48),
        ("glm4moe", "nextn_predict_layers", 4),
        ("glm4moe", "attention.sliding_window", 16),
        ("qwen35moe", "ssm.conv_kernel", 9),
        ("qwen35moe", "ssm.time_step_rank", 3),
        ("llama", "rope.scaling.yarn_log_multiplier", 1),
    ] {
        let mut model = Model::recorded(name);
        model.metadata.set(&format!("{name}.{key}"), value);
        Sandbox::new(&model).on_model("plan").fails(&[key]);
    }
    let mut model = Model::recorded("minimax-m2");
    model.metadata.set("minimax-m2.trainers_remark", 1u32);
    Sandbox::new(&model).generate("").succeeds().warning("minimax-m2.trainers_remark");
    model.add("blk.1.attn_sinks.weight", &[4]);
    Sandbox::new(&model).on_model("plan").fails(&["blk.1.attn_sinks.weight"]);
}

#[test]
fn plans_for_the_published_shapes_are_exact() {
    const CARDS: &str = "--ram 64G --vram 16G,16G,32G,32G -c 262144";
    // A delta net's state is its matrices, and the last three inputs of its convolution.
    let state = |value_heads: u64| 4 * (value_heads * 128 * 128 + 3 * (2 * 16 + value_heads) * 128);
    for (name, shards, flags, cache_bytes, state_bytes) in [
        ("deepseek-v3", 1, "--ram 768G -dev none -c 32768", 61 * 32_768 * (512 + 64) * 2, 0),
        ("mistral-small-4", 4, "--ram 128G --vram 32G", 36 * 32_768 * (256 + 64) * 2, 0),
        ("qwen3.6-27b", 1, CARDS, 16 * 262_144 * 4 * (256 + 256) * 2, 48 * state(48)),
        // The ring of a sliding window of 1,024 positions has one more page of 128.
        (
            "gemma-4-31b",
            1,
            CARDS,
            10 * 262_144 * 4 * (512 + 512) * 2 + 50 * (1024 + 128) * 16 * (256 + 256) * 2,
            0,
        ),
        (
            "qwen3.6-35b-a3b",
            1,
            "--ram 64G --vram 16G,12G -c 229376 -ctk q8_0 -ctv q8_0",
            10 * 229_376 * 2 * (256 + 256) / 32 * 34,
            30 * state(32),
        ),
    ] {
        let sandbox = Sandbox::new(&Model::small());
        let (file, dense_bytes) = write_hollow(&sandbox, name, shards);
        let plan = sandbox.on_model(&format!("plan --json -m {file} {flags}")).json();
        assert_eq!(
            ["KV cache", "recurrent state"].map(|item| item_bytes(&plan, item)),
            [cache_bytes, state_bytes],
            "{name}"
        );
        // Gemma normalizes its values without weights, so the loader adds vectors of ones.
        let ones = if name == "gemma-4-31b" { 4 * (50 * 256 + 10 * 512) } else { 0 };
        assert_eq!(item_bytes(&plan, "dense weights"), dense_bytes + ones, "{name}");
        let gpus = plan["gpus"].as_array().unwrap();
        assert!(
            gpus.iter()
                .chain([&plan["host"]])
                .all(|device| number(&device["total_bytes"]) <= number(&device["budget_bytes"])),
            "{plan}"
        );
        assert!(gpus.is_empty() || plan["host"]["layers"].as_array().unwrap().is_empty(), "{plan}");
    }
}
