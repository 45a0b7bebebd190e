//! Mixtral's first files, which have a tensor for each matrix of each expert.

use preheat::unstable::{TensorSpec, TensorType};

use crate::support::model::Model;
use crate::support::reference::Reference;
use crate::support::sandbox::Sandbox;

fn with_separate_experts(mut model: Model) -> Model {
    let mut separate = Vec::new();
    for (spec, bytes) in model.tensors.extract_if(.., |(spec, _)| spec.name.contains("_exps")) {
        for (expert, bytes) in bytes.chunks(bytes.len() / spec.shape[2] as usize).enumerate() {
            let name = spec.name.replace("_exps", &format!(".{expert}"));
            let spec = TensorSpec { name, kind: spec.kind, shape: spec.shape[..2].into() };
            separate.push((expert, (spec, bytes.to_vec())));
        }
    }
    // In this order, no stride leads from one expert to the next.
    separate.sort_by_key(|(expert, _)| expert * 3 % 8);
    model.tensors.extend(separate.into_iter().map(|(_, tensor)| tensor));
    model
}

#[test]
fn separate_experts_give_the_same_logits_in_every_tier() {
    let reference = Reference::named("llama-moe");
    let sandbox = reference.sandbox();
    let expected = reference.check(&sandbox, "");
    let old = with_separate_experts(reference.model.clone());
    old.write(&sandbox.path("old.gguf"));
    let shards = old.write_shards(sandbox.folder(), 4);
    for file in ["old.gguf", &shards[0]] {
        for flags in ["", "--no-mmap", "--expert-ram 160K", "--expert-ram 160K --load-mode mmap"] {
            assert!(sandbox.logits(&format!("-m {file} {flags}")) == expected, "{file} {flags}");
        }
    }
    sandbox.preheat("warmup -m old.gguf").succeeds();

    let Some(sandbox) = sandbox.with_fake_cards("64M,32M") else { return };
    for flags in ["", "--n-cpu-moe 1 --expert-ram 160K"] {
        reference.check(&sandbox, &format!("-m old.gguf {flags}"));
    }
}

#[test]
fn an_expert_that_is_missing_extra_or_unlike_the_others_is_named() {
    const NAME: &str = "blk.1.ffn_up.5.weight";
    let old = with_separate_experts(Model::recorded("llama-moe"));
    let mut missing = old.clone();
    missing.tensors.retain(|(spec, _)| spec.name != NAME);
    let mut retyped = old.clone();
    retyped.retype(NAME, TensorType::F16);
    let mut reshaped = old.clone();
    reshaped.tensor(NAME).0.shape.reverse();
    let mut extra = old;
    extra.add("blk.1.ffn_up.8.weight", &[64, 32]);
    for (model, name) in [(missing, NAME), (retyped, NAME), (reshaped, NAME), (extra, "ffn_up.8")] {
        Sandbox::new(&model).on_model("plan").fails(&[name]);
    }
}
