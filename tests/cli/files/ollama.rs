//! Ollama's own files. Each test rewrites a reference model as Ollama's converter writes that family.

use preheat::unstable::{TensorType, Value};

use crate::support::assert_mentions;
use crate::support::model::Model;
use crate::support::reference::Reference;
use crate::support::sandbox::Sandbox;

/// Ollama names a file by its hash, without an extension.
const BLOB: &str = "sha256-6be6d66a3f546d8c19b130dc41dc24b2fc159f84ffbc76a0ee0676205083cf5a";

/// Asserts that the rewritten model gives the reference's logits and tokens, and runs without a warning of its own.
#[track_caller]
fn assert_runs_alike(name: &str, rewrite: impl FnOnce(&mut Model)) -> Sandbox {
    let reference = Reference::named(name);
    let sandbox = reference.sandbox();
    let mut model = reference.model.clone();
    rewrite(&mut model);
    model.write(&sandbox.path(BLOB));
    assert!(reference.check(&sandbox, &format!("-m {BLOB}")) == sandbox.logits(""), "{name}");

    let tokenize =
        |file: &str| sandbox.preheat(&format!("tokenize -m {file} -p it's/the12345The(the")).json();
    assert_eq!(tokenize(BLOB), tokenize("model.gguf"), "{name}");
    let warnings =
        |file: &str| sandbox.generate(&format!("-m {file}")).succeeds().stderr.matches("warning").count();
    assert_eq!(warnings(BLOB), warnings("model.gguf"), "{name}");
    sandbox
}

#[track_caller]
fn rename_tensors(model: &mut Model, old: &str, new: &str) {
    assert!(model.tensors.iter().any(|(spec, _)| spec.name.contains(old)), "{old}");
    for (spec, _) in &mut model.tensors {
        spec.name = spec.name.replace(old, new);
    }
}

#[track_caller]
fn take(model: &mut Model, name: &str) -> Value {
    model.metadata.remove(&model.key(name)).unwrap()
}

#[track_caller]
fn rename_key(model: &mut Model, old: &str, new: &str) {
    let value = take(model, old);
    model.set(new, value);
}

fn add_vision_encoder(model: &mut Model) {
    model.set("vision.block_count", 1u32);
    model.set("vision.attention.head_count", 4u32);
    model.set("vision.rope.freq_base", 10_000f32);
    model.add("v.blk.0.attn_out.weight", &[32, 32]);
    model.add("mm.input_projection.weight", &[32, 64]);
}

fn as_gptoss(model: &mut Model) {
    model.rename_architecture("gptoss");
    for name in ["type", "yarn_beta_fast", "yarn_beta_slow"] {
        take(model, &format!("rope.scaling.{name}"));
    }
    take(model, "expert_feed_forward_length");
    model.metadata.set("tokenizer.ggml.pre", "default");
    rename_tensors(model, "attn_output", "attn_out");
    rename_tensors(model, "attn_sinks.weight", "attn_sinks");
    rename_tensors(model, "post_attention_norm", "ffn_norm");
}

#[test]
fn gpt_oss() {
    let sandbox = assert_runs_alike("gpt-oss", as_gptoss);
    let report = sandbox.preheat(&format!("inspect -m {BLOB}")).succeeds().stdout;
    assert_mentions(&report, &["can run it", "\"gpt-4o\"", "\"yarn\""]);
}

#[test]
fn gpt_oss_with_one_matrix_for_q_k_and_v() {
    assert_runs_alike("gpt-oss", |model| {
        as_gptoss(model);
        for query in [model.names_ending_in("attn_q.weight"), model.names_ending_in("attn_q.bias")].concat() {
            for part in ["attn_k", "attn_v"] {
                let name = query.replace("attn_q", part);
                let (spec, bytes) = model.tensor(&name).clone();
                model.tensors.retain(|(spec, _)| spec.name != name);
                let (fused, fused_bytes) = model.tensor(&query);
                *fused.shape.last_mut().unwrap() += spec.shape.last().unwrap();
                fused_bytes.extend(bytes);
            }
        }
        rename_tensors(model, "attn_q.", "attn_qkv.");
    });
}

#[test]
fn the_early_layouts_of_gpt_oss_are_refused_and_not_misread() {
    const NAME: &str = "blk.0.ffn_down_exps.weight";
    let mut model = Model::recorded("gpt-oss");
    as_gptoss(&mut model);
    Sandbox::new(&model.fused().unwrap()).on_model("plan").fails(&["interleaved", "pull the model again"]);

    model.retype(NAME, TensorType::MXFP4);
    let sandbox = Sandbox::new(&model);
    let mut bytes = sandbox.read("model.gguf");
    let type_offset = super::end_of(&bytes, NAME) + size_of::<u32>() + 3 * size_of::<u64>();
    bytes[type_offset] = 4;
    sandbox.write("model.gguf", bytes);
    sandbox.on_model("plan").fails(&["MXFP4 layout of Ollama's own", "pull the model again"]);
}

#[test]
fn qwen3_5() {
    assert_runs_alike("qwen35moe", |model| {
        add_vision_encoder(model);
        rename_tensors(model, "ssm_dt.bias", "ssm_dt");
        // The MTP block keeps its names from the safetensors, and is not counted.
        rename_tensors(model, "blk.4.nextn.eh_proj", "mtp.fc");
        rename_tensors(model, "blk.4.", "mtp.layers.0.");
        take(model, "nextn_predict_layers");
        take(model, "attention.recurrent_layers");
        model.set("block_count", 4u32);
        model.set("attention.head_count_kv", &[0u32, 0, 0, 2][..]);
        for name in ["mrope_sections", "rope.mrope_section", "rope.dimension_sections"] {
            model.set(name, &[2i32, 1, 1][..]);
        }
        for name in ["rope.mrope_interleaved", "ssm.v_head_reordered", "norm_top_k_prob"] {
            model.set(name, true);
        }
        for name in ["image_token_id", "vision_start_token_id", "vision_end_token_id"] {
            model.set(name, 300u32);
        }
    });
}

#[test]
fn qwen3_moe() {
    let sandbox = assert_runs_alike("qwen3moe", |model| model.set("norm_top_k_prob", true));
    let logits_without = |name: &str| {
        let mut model = Model::recorded("qwen3moe");
        model.set(name, false);
        model.write(&sandbox.path(BLOB));
        sandbox.logits(&format!("-m {BLOB}"))
    };
    let unnormalized = logits_without("norm_top_k_prob");
    assert!(unnormalized == logits_without("expert_weights_norm") && unnormalized != sandbox.logits(""));
}

#[test]
fn gemma_4() {
    assert_runs_alike("gemma4", |model| {
        add_vision_encoder(model);
        model.set("audio.attention.head_count", 8u32);
        model.add("a.blk.0.attn_q.weight", &[32, 32]);
        model.add("model.vision_tower.std_bias", &[32]);
        rename_tensors(model, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale");
        model.metadata.set("tokenizer.ggml.model", "llama");
        model.metadata.set("tokenizer.ggml.pre", "gemma4");
    });
}

#[test]
fn ministral_3() {
    assert_runs_alike("mistral3", |model| {
        add_vision_encoder(model);
        rename_key(model, "rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast");
        rename_key(model, "rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow");
        rename_key(model, "rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim");
        rename_key(model, "attention.temperature_scale", "rope.scaling_beta");
        model.set("rope.scaling.mscale", 1f32);
        model.set("image_token_index", 10u32);
        model.set("spatial_merge_size", 2u32);
        model.set("mm.projector_hidden_act", "gelu");
        model.metadata.set("tokenizer.ggml.pre", "default");
    });
}

#[test]
fn glm_4_7_flash() {
    assert_runs_alike("deepseek2", |model| {
        model.rename_architecture("glm4moelite");
        model.set("attention.head_count_kv", 4u32);
        for name in ["attention.key_length", "attention.value_length"] {
            let latent_size = take(model, name);
            rename_key(model, &format!("{name}_mla"), name);
            model.set(&format!("{name}_mla"), latent_size);
        }
    });
}

#[test]
fn llama_with_a_head_dim_and_a_blank_type_of_scaling() {
    assert_runs_alike("llama-moe", |model| {
        model.set("attention.head_dim", 16u32);
        model.set("rope.scaling.type", "");
        model.set("rope.scaling.factor", 0f32);
    });
}

#[test]
fn a_model_is_found_by_its_name_in_ollama_and_takes_defaults_from_its_modelfile() {
    let sandbox = Reference::named("llama").sandbox();
    let parameters = r#"{"temperature": 0, "num_predict": 5, "presence_penalty": 1.5, "num_ctx": 2048}"#;
    let modelfile = [("params", parameters), ("system", "Briefly")];
    sandbox.add_to_ollama("hf.co/user/repo/Q4_K_M", &modelfile);
    sandbox.add_to_ollama("registry.ollama.ai/library/tiny/latest", &modelfile);
    sandbox.add_to_ollama("registry.ollama.ai/library/tiny/lora", &[("adapter", "")]);
    let run = |flags: &str| sandbox.preheat(&format!("run -p hello --ignore-eos {flags}"));
    let by_path = "-m model.gguf --temp 0 --presence-penalty 1.5";

    let expected = run(&format!("{by_path} -n 5 -sys Briefly")).succeeds().stdout;
    assert_ne!(run(&format!("{by_path} -n 5")).succeeds().stdout, expected);
    for name in ["-m tiny", "Tiny:latest", "-m hf.co/user/repo:q4_k_m"] {
        assert_eq!(run(name).succeeds().stdout, expected, "{name}");
    }
    let own = "-n 9 -sys Other";
    assert_eq!(
        run(&format!("-m tiny {own}")).succeeds().stdout,
        run(&format!("{by_path} {own}")).succeeds().stdout
    );

    run("-m tiny:30b").fails(&["has not downloaded tiny:30b", "tiny:latest"]);
    run("-m other:30b").fails(&["ollama pull other:30b"]);
    run("-m tiny:lora").fails(&["LoRA"]);
    sandbox.write("ollama/manifests/registry.ollama.ai/library/tiny/latest", "{");
    run("-m tiny").fails(&["damaged", "ollama pull tiny:latest"]);
}

#[test]
fn a_modelfile_asks_for_a_random_seed_as_llama_cpp_does() {
    let sandbox = Reference::named("llama").sandbox();
    for (seed, repeats) in [(7, true), (-1, false), (i64::from(u32::MAX), false)] {
        let parameters = format!(r#"{{"temperature": 5, "num_predict": 24, "seed": {seed}}}"#);
        sandbox.add_to_ollama("registry.ollama.ai/library/tiny/latest", &[("params", &parameters)]);
        let answer = || sandbox.preheat("run -m tiny -p hello --ignore-eos").succeeds().stdout;
        assert_eq!(answer() == answer(), repeats, "{seed}");
    }
}
