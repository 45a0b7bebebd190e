//! What is particular to the families of models. `logits` and `gpu` compare each with its reference.

use preheat::unstable::{TensorSpec, TensorType};
use serde_json::Value;

use crate::support::hollow::write_hollow;
use crate::support::model::Model;
use crate::support::number;
use crate::support::reference::Reference;
use crate::support::sandbox::{Sandbox, differences};

/// The model as converters wrote it before the two absorbed matrices were split.
fn with_one_expansion(mut model: Model) -> Model {
    let names: Vec<_> = model
        .tensors
        .iter()
        .map(|(spec, _)| spec.name.clone())
        .filter(|name| name.contains("attn_k_b"))
        .collect();
    for name in names {
        let (keys, key_bytes) = model.tensor(&name).clone();
        let (values, value_bytes) = model.tensor(&name.replace("k_b", "v_b")).clone();
        let [unturned, latent, heads] = [0, 1, 2].map(|index| keys.shape[index] as usize);
        let (key_words, mut bytes) = (key_bytes.as_chunks::<4>().0, Vec::new());
        for (head, values) in
            key_words.chunks(unturned * latent).zip(value_bytes.chunks(value_bytes.len() / heads))
        {
            (0..unturned).for_each(|row| bytes.extend(head[row..].iter().step_by(unturned).flatten()));
            bytes.extend(values);
        }
        let shape = vec![latent as u64, heads as u64 * (keys.shape[0] + values.shape[1])];
        model.tensors.retain(|(spec, _)| *spec != keys && *spec != values);
        model
            .tensors
            .push((TensorSpec { name: name.replace("k_b", "kv_b"), kind: TensorType::F32, shape }, bytes));
    }
    for key in ["deepseek2.attention.key_length", "deepseek2.attention.value_length"] {
        let width = model.metadata.remove(&format!("{key}_mla")).unwrap();
        model.metadata.set(key, width);
    }
    model.metadata.set("deepseek2.attention.head_count_kv", 4u32);
    model
}

fn worst(found: &[u32], expected: &[u32]) -> f32 {
    differences(found, expected).into_iter().max_by(f32::total_cmp).unwrap()
}

#[test]
fn an_older_deepseek_file_gives_the_same_logits() {
    let reference =
        Reference::recorded().into_iter().find(|reference| reference.name == "deepseek2").unwrap();
    let sandbox = reference.sandbox();
    with_one_expansion(reference.model.clone()).write(&sandbox.path("old.gguf"));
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
fn quantized_latent_attention_agrees_between_layouts_and_devices() {
    // Every token takes every expert, so that no rounding can change the routing.
    let mut model = Model::recorded("deepseek2");
    model.metadata.set("deepseek2.expert_used_count", 16u32);
    model.metadata.set("deepseek2.expert_group_used_count", 4u32);
    let mut sandbox = Sandbox::new(&model);
    let exact = sandbox.logits("-dev none");
    for (file, mut model) in [("old.gguf", with_one_expansion(model.clone())), ("new.gguf", model)] {
        model.quantize(|name| ["attn_k_b", "attn_v_b", "attn_kv_b"].iter().any(|part| name.contains(part)));
        model.write(&sandbox.path(file));
    }
    for _ in 0..2 {
        for flags in ["-m old.gguf -ub 47", "-m new.gguf -ub 47", "-m new.gguf -ub 93 -ctk q8_0"] {
            // Rounding these sharp scores costs llama.cpp as much.
            let errors = differences(&sandbox.logits(flags), &exact);
            let mean = errors.iter().sum::<f32>() / errors.len() as f32;
            assert!(
                mean > 0.001 && mean < 0.15 && errors.iter().all(|&error| error < 0.5),
                "{flags}: {errors:?}"
            );
        }
        let Some(with_cards) = sandbox.with_fake_cards("64M") else { return };
        sandbox = with_cards;
    }
}

fn item_bytes(plan: &Value, name: &str) -> u64 {
    let devices = plan["gpus"].as_array().unwrap().iter().chain([&plan["host"]]);
    let items = devices.flat_map(|device| device["items"].as_array().unwrap());
    items.filter(|item| item["name"] == name).map(|item| number(&item["bytes"]) as u64).sum()
}

#[test]
fn a_window_wraps_around_its_ring_alike_in_any_batch_and_on_a_card() {
    for (name, key) in [("gpt-oss", "gpt-oss.expert_used_count"), ("gemma4", "gemma4.expert_used_count")] {
        // Every token takes every expert, so that no rounding can change the routing.
        let mut model = Model::recorded(name);
        model.metadata.set(key, 8u32);
        let (sandbox, tokens) =
            (Sandbox::new(&model), (0..420).map(|index| index * 37 % 320).collect::<Vec<_>>());
        sandbox.write_tokens(&tokens);
        let expected = sandbox.logits("-ub 420");
        assert!(worst(&sandbox.logits("-ub 1"), &expected) < 0.02, "{name}");
        let Some(sandbox) = sandbox.with_fake_cards("64M") else { continue };
        assert!(worst(&sandbox.logits("-ub 139"), &expected) < 0.02, "{name}");
    }
}

#[test]
fn a_chat_goes_on_from_a_checkpoint_as_from_the_start() {
    // It leaves the answers out, so each prompt parts from what was generated.
    const TEMPLATE: &str = "{% for turn in messages if turn.role == 'user' %}{{ turn.content }}{% endfor %}>";
    let turns = ["the quick brown fox jumps over the lazy dog. ".repeat(7), "and then?".into()];
    for name in ["qwen35moe", "gemma4"] {
        let sandbox = Sandbox::new(&Model::recorded(name));
        sandbox.write("template", TEMPLATE);
        let run = "run --chat-template-file template -n 12 --temp 0 --ignore-eos --json";
        let chat = sandbox.on_model(run).stdin(&turns.join("\n")).succeeds();
        let second: Value = serde_json::from_str(chat.stdout.lines().nth(1).unwrap()).unwrap();
        sandbox.write("prompt", turns.concat());
        assert_eq!(
            second["tokens"],
            sandbox.on_model(&format!("{run} -f prompt")).json()["tokens"],
            "{name}"
        );
        let computed: f64 =
            chat.stderr.rsplit_once("prefill ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
        assert!(computed < 25.0 && number(&second["prompt_tokens"]) > 100.0, "{name}: {}", chat.stderr);
    }
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (name, key, value) in [
        ("gemma4", "attention.shared_kv_layers", 2u32),
        ("gemma4", "embedding_length_per_layer_input", 256),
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
    model.tensors.push((
        TensorSpec { name: "blk.1.attn_sinks.weight".into(), kind: TensorType::F32, shape: vec![4] },
        vec![0; 16],
    ));
    Sandbox::new(&model).on_model("plan").fails(&["blk.1.attn_sinks.weight"]);
}

#[test]
fn plans_for_the_published_shapes_are_exact() {
    const CARDS: &str = "--ram 64G --vram 16G,16G,32G,32G -c 262144";
    // A delta net's matrices, and three tokens of its convolution's inputs.
    let state = |value_heads: u64| 4 * (value_heads * 128 * 128 + 3 * (2 * 16 + value_heads) * 128);
    for (name, shards, flags, cache_bytes, state_bytes) in [
        ("deepseek-v3", 1, "--ram 768G -dev none", 61 * 32_768 * (512 + 64) * 2, 0),
        ("mistral-small-4", 4, "--ram 128G --vram 32G", 36 * 32_768 * (256 + 64) * 2, 0),
        ("qwen3.6-27b", 1, CARDS, 16 * 262_144 * 4 * (256 + 256) * 2, 48 * state(48)),
        // A window of 1,024 takes a page more.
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
        // Gemma's norm of the values gets weights of 1.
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
