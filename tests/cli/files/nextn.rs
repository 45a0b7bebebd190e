//! The tensors, and not the counts, say which blocks are MTP blocks. No other tensor goes unused.

use crate::support::model::{Model, recorded_names};
use crate::support::reference::Reference;
use crate::support::sandbox::Sandbox;

const MTP: &str = "--spec-type draft-mtp";

fn count(model: &Model, name: &str) -> u32 {
    model.metadata.get(&model.key(name)).unwrap().unwrap_or(0)
}

/// The model without any MTP block, and with counts that say so.
fn without_mtp(mut model: Model) -> Model {
    let blocks = count(&model, "block_count") - count(&model, "nextn_predict_layers");
    model.tensors.retain(|(spec, _)| !spec.name.starts_with(&format!("blk.{blocks}.")));
    model.set("block_count", blocks);
    model.metadata.remove(&model.key("nextn_predict_layers"));
    model
}

#[test]
fn every_block_runs_whatever_nextn_predict_layers_says() {
    for name in recorded_names() {
        let reference = Reference::named(&name);
        let sandbox = reference.sandbox();
        let mut model = without_mtp(reference.model.clone());
        // The file neither holds nor counts an MTP block, as the first ones of DeepSeek-V4-Flash.
        model.set("nextn_predict_layers", 1u32);
        model.write(&sandbox.path("uncounted.gguf"));
        let logits = reference.check(&sandbox, "-m uncounted.gguf");
        // The block was stripped, but is still counted. Per-block lists are then an entry short.
        model.set("block_count", count(&model, "block_count") + 1);
        model.write(&sandbox.path("stripped.gguf"));
        assert!(sandbox.logits("-m stripped.gguf") == logits, "{name}");
    }
}

#[test]
fn an_mtp_block_drafts_however_it_is_counted() {
    for name in ["glm4moe", "qwen35moe"] {
        let model = Model::recorded(name);
        let blocks = count(&model, "block_count");
        let draft = |model: &Model| {
            let sandbox = Sandbox::new(model);
            let plan = sandbox.on_model(&format!("plan --json --ram 1G {MTP}")).json();
            let items = plan["host"]["items"].as_array().unwrap();
            let weights = items.iter().find(|item| item["name"] == "draft weights").unwrap()["bytes"].clone();
            (weights, sandbox.generate(MTP).json()["tokens"].clone(), sandbox.logits(""))
        };
        let expected = draft(&model);

        let mut beyond_the_count = model.clone();
        beyond_the_count.set("block_count", blocks - 1);
        let mut unstated = model.clone();
        unstated.metadata.remove(&model.key("nextn_predict_layers"));
        let mut short_list = model.clone();
        let kv_heads = vec![count(&model, "attention.head_count_kv"); blocks as usize - 1];
        short_list.set("attention.head_count_kv", &kv_heads[..]);
        for (case, model) in [beyond_the_count, unstated, short_list].iter().enumerate() {
            assert!(draft(model) == expected, "{name}, case {case}");
        }
    }
}

#[test]
fn a_tensor_that_nothing_uses_is_named_wherever_it_is() {
    // The model has three blocks of its own, and then an MTP block.
    let model = Model::recorded("glm4moe");
    for (name, flags) in [
        ("stray.weight", ""),
        ("blk.1.nextn.enorm.weight", ""),
        ("blk.2.stray.weight", ""),
        ("blk.3.stray.weight", MTP),
        ("blk.4.attn_norm.weight", ""),
    ] {
        let mut model = model.clone();
        model.add(name, &[64]);
        Sandbox::new(&model).on_model(&format!("plan {flags}")).fails(&[name]);
    }
}

#[test]
fn a_missing_block_is_not_taken_for_a_stripped_mtp_block() {
    let mut model = without_mtp(Model::recorded("glm4moe"));
    model.set("block_count", 4u32);
    Sandbox::new(&model).on_model("plan").fails(&["blk.3.attn_norm.weight"]);
    model.set("block_count", 5u32);
    model.set("nextn_predict_layers", 1u32);
    Sandbox::new(&model).on_model("plan").fails(&["blk.3.attn_norm.weight"]);
}

#[test]
fn a_file_with_only_an_mtp_block_is_called_a_drafter() {
    let mut model = Model::recorded("qwen35moe");
    model.tensors.retain(|(spec, _)| !spec.name.starts_with("blk.") || spec.name.starts_with("blk.4."));
    Sandbox::new(&model).on_model("plan").fails(&["only a drafter"]);
}
