//! The MTP heads of all families, in the model's file and beside it.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use super::{EAGER, assert_some_drafts_were_wrong, with_few_words};
use crate::support::model::{Model, recorded_folder, recorded_names};
use crate::support::sandbox::{Sandbox, VOCABULARY, differences, words};
use crate::support::{needs, project_path};

fn heads_path(file: &str) -> PathBuf {
    project_path("tests/data/heads").join(file)
}

/// Whether llama.cpp's logits were recorded for an MTP head of this recorded model.
pub fn has_head(name: &str) -> bool {
    heads_path(&format!("{name}.f32")).exists()
}

/// The `mtp-*.gguf` of a recorded model whose head is not in its own file.
pub fn sidecar(name: &str) -> Option<Model> {
    Some(heads_path(&format!("{name}.gguf"))).filter(|path| path.exists()).map(|path| Model::seeded(&path))
}

/// The one file that has both.
fn joined(model: Model, mut sidecar: Model) -> Model {
    sidecar.tensors.retain(|(spec, _)| spec.name.starts_with("blk."));
    sidecar.tensors.extend(model.tensors);
    sidecar
}

/// The model without its MTP block, and that block's own file.
fn parted(name: &str, block: usize) -> [Model; 2] {
    let mut model = with_few_words(Model::recorded(name));
    let mut sidecar = model.clone();
    let prefix = format!("blk.{block}.");
    sidecar.tensors.retain(|(spec, _)| !spec.name.starts_with("blk.") || spec.name.starts_with(&prefix));
    model.tensors.retain(|(spec, _)| !spec.name.starts_with(&prefix));
    model.set("block_count", block as u32);
    model.metadata.remove(&model.key("nextn_predict_layers"));
    [model, sidecar]
}

fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn check_logits(name: &str, model: Model, tokens: Value) {
    let expected = words(&fs::read(heads_path(&format!("{name}.f32"))).unwrap());
    let sandbox = Sandbox::new(&model);
    let tokens: Vec<u32> = serde_json::from_value(tokens).unwrap();
    sandbox.write_tokens(&tokens[..expected.len() / VOCABULARY]);
    let check = |sandbox: &Sandbox, flags: &str| {
        let errors = differences(&sandbox.logits(&format!("--mtp -ub 3 {flags}")), &expected);
        assert!(errors.iter().all(|&error| error < 0.02), "{name} {flags}: {errors:?}");
    };
    let paged = format!("--expert-ram {}", model.expert_bytes() / 3);
    let mut beside = "";
    if let Some(sidecar) = sidecar(name) {
        beside = "-md mtp.gguf";
        sidecar.write(&sandbox.path("mtp.gguf"));
        joined(model, sidecar).write(&sandbox.path("joined.gguf"));
        check(&sandbox, "-m joined.gguf");
    } else {
        check(&sandbox, "");
    }
    check(&sandbox, &format!("{beside} {paged}"));
    if let Some(sandbox) = sandbox.with_fake_cards("64M,32M") {
        check(&sandbox, &format!("{beside} -ts 1,1"));
    }
}

#[test]
fn the_heads_logits_are_those_of_llama_cpp() {
    let files = fs::read_dir(heads_path("")).unwrap().map(|entry| entry.unwrap().file_name());
    assert!(files.filter(|name| name.to_str().unwrap().ends_with(".f32")).count() >= 15);
    for name in recorded_names().iter().filter(|name| has_head(name)) {
        let tokens = read_json(recorded_folder().join(name).join("reference.json"))["tokens"].take();
        check_logits(name, Model::recorded(name), tokens);
    }
    let Some(root) = needs::fixtures_folder() else { return };
    for name in ["glm4moe", "qwen35moe-mtp"] {
        let model = Model::read(&root.join(name).join("model.gguf"));
        check_logits(&format!("fixture-{name}"), model, read_json(root.join(name).join("tokens.json")));
    }
}

#[test]
fn a_head_beside_the_model_drafts_as_one_within_it_does() {
    let [model, sidecar] = parted("qwen35moe", 4);
    let sandbox = Sandbox::new(&model);
    sidecar.write(&sandbox.path("mtp.gguf"));
    with_few_words(Model::recorded("qwen35moe")).write(&sandbox.path("whole.gguf"));
    let commit = "a".repeat(40);
    sandbox.write("hub/models--u--m/refs/main", &commit);
    for (name, file) in [("m-Q4_K_M.gguf", "model.gguf"), ("mtp-m-Q8_0.gguf", "mtp.gguf")] {
        sandbox.write(&format!("hub/models--u--m/snapshots/{commit}/{name}"), sandbox.read(file));
    }
    let answer = |flags: &str| {
        let run = format!(
            "run --raw -p hello -n 40 --temp 2 -s 1 --top-k 3 --ignore-eos --json --offline HF_HUB_CACHE=hub {EAGER}"
        );
        let answer = sandbox.preheat(&format!("{run} {flags}")).json();
        assert_some_drafts_were_wrong(&answer);
        ["tokens", "drafted_tokens", "accepted_tokens"].map(|key| answer[key].clone())
    };
    let expected = answer("-m whole.gguf --spec-type draft-mtp");
    for flags in [
        "-m model.gguf -md mtp.gguf",
        "-m whole.gguf -md mtp.gguf",
        "-m model.gguf -md whole.gguf --spec-type draft-mtp",
        "-m model.gguf -hfd u/m",
        "-m model.gguf -hfd u/m -md mtp-m-Q8_0.gguf",
        "-hf u/m --spec-type draft-mtp",
    ] {
        assert_eq!(answer(flags), expected, "{flags}");
    }
}

#[test]
fn the_last_hyper_connection_in_the_file_of_a_deepseek_v4_head_is_its_own() {
    let sandbox = Sandbox::new(&Model::recorded("deepseek4"));
    sandbox.write_tokens(&[5, 6, 7]);
    let logits = |changed: &str| {
        let mut sidecar = sidecar("deepseek4").unwrap();
        sidecar.scale(changed, || -1.0);
        sidecar.write(&sandbox.path("mtp.gguf"));
        sandbox.logits("--mtp -md mtp.gguf")
    };
    let unchanged = logits("output.weight");
    assert!(logits("output_norm.weight") == unchanged && logits("output_hc_fn.weight") != unchanged);
}

#[test]
fn the_head_of_another_model_is_refused() {
    let [_, sidecar] = parted("glm4moe", 3);
    let sandbox = Sandbox::new(&Model::small());
    sidecar.write(&sandbox.path("mtp.gguf"));
    sandbox
        .generate("-md mtp.gguf")
        .fails(&["mtp.gguf is the MTP head of a glm4moe with 3 blocks", "granitemoe"]);
    sandbox.generate("-md model.gguf --spec-type draft-mtp").fails(&["model.gguf has no MTP block"]);
}
