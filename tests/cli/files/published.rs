//! Published models, whose headers were rebuilt from public load logs.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::hollow::{Hollow, hollow_names};
use crate::support::model::Model;
use crate::support::reference::Reference;
use crate::support::sandbox::Sandbox;

#[test]
fn each_rebuilt_header_has_the_totals_of_its_log() {
    let mut checked = 0;
    for name in hollow_names() {
        let Hollow { tensors, totals, .. } = Hollow::named(&name);
        let mut counts = BTreeMap::from([("tensors".to_owned(), tensors.len())]);
        for tensor in &tensors {
            *counts.entry(tensor.kind.to_string().to_lowercase()).or_default() += 1;
        }
        let billions =
            tensors.iter().map(|tensor| tensor.shape.iter().product::<u64>()).sum::<u64>() as f64 / 1e9;
        for (what, logged) in totals {
            let found = match logged.strip_suffix(" B").and_then(|number| number.split_once('.')) {
                Some((_, decimals)) => format!("{billions:.0$} B", decimals.len()),
                None => counts.get(&what.to_lowercase()).unwrap_or(&0).to_string(),
            };
            assert_eq!(found, logged, "{name}: {what}");
            checked += 1;
        }
    }
    assert!(checked >= 40, "{checked}");
}

#[test]
fn each_published_model_is_planned_with_all_of_its_blocks() {
    let small = Model::small();
    let sandbox = Sandbox::new(&small);
    for name in crate::support::needs::sample(hollow_names()) {
        let hollow = Hollow::named(&name);
        let file = hollow.write(&sandbox, 1);
        let output =
            sandbox.preheat(&format!("plan --json -m {file} --ram 2048G -dev none -c 4096")).succeeds();
        assert!(!output.stderr.contains("does not know"), "{name}: {}", output.stderr);

        let names = || hollow.tensors.iter().map(|tensor| &tensor.name);
        let blocks_with = |part: &str| {
            BTreeSet::from_iter(
                names().filter_map(|name| Some(name.strip_prefix("blk.")?.split_once(part)?.0)),
            )
        };
        let routed_blocks =
            blocks_with(".ffn_gate_inp.weight").difference(&blocks_with(".nextn.eh_proj.")).count();
        let report = sandbox.preheat(&format!("inspect -m {file}")).succeeds().stdout;
        assert!(
            routed_blocks == 0 || report.contains(&format!(": {routed_blocks} routed layers")),
            "{name}: {report}"
        );

        // A log has no vocabulary, so the small model's stands in to show that the pre-tokenizer is known.
        if let Some(pre_tokenizer) = hollow.metadata.get::<&str>("tokenizer.ggml.pre").unwrap() {
            let mut model = small.clone();
            model.metadata.set("tokenizer.ggml.pre", pre_tokenizer);
            model.write(&sandbox.model());
            sandbox.on_model("tokenize -p hello").succeeds();
        }
        std::fs::remove_file(sandbox.path(&file)).unwrap();
    }
}

#[test]
fn unsloths_name_for_glm_5_3_flash_gives_the_same_logits() {
    let reference = Reference::named("glm5-next");
    let sandbox = reference.sandbox();
    let mut model = reference.model.clone();
    model.rename_architecture("glm5next");
    model.write(&sandbox.path("unsloth.gguf"));
    reference.check(&sandbox, "-m unsloth.gguf");
}
