//! `plan` for a whole repository, before anything of it is downloaded.

use std::fs;
use std::path::Path;

use preheat::unstable::{Strings, TensorType, shard_name};
use serde_json::{Value, json};

use super::mock_hub::MockHub;
use crate::support::hollow::Hollow;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::{MIB, assert_mentions, number};

fn sandbox_with_hub() -> (Sandbox, MockHub) {
    let sandbox = Sandbox::new(&Model::small());
    fs::create_dir(sandbox.path("repository")).unwrap();
    let hub = MockHub::of(sandbox.path("repository"));
    (sandbox, hub)
}

/// Gives the model so many tokens and merges, each of which begins with `prefix`.
fn add_vocabulary(hollow: &mut Hollow, [tokens, merges]: [usize; 2], prefix: &str) {
    let words = Strings::from_iter((0..tokens).map(|id| format!("{prefix}{id}")));
    let merges = Strings::from_iter((0..merges).map(|rank| format!("{prefix} {rank}")));
    hollow.metadata.set("tokenizer.ggml.tokens", words);
    hollow.metadata.set("tokenizer.ggml.token_type", &vec![1i32; tokens][..]);
    hollow.metadata.set("tokenizer.ggml.merges", merges);
}

/// Puts the model in the repository as sparse shards whose matrices have this type. Returns the first one's path.
fn publish(sandbox: &Sandbox, hollow: &mut Hollow, name: &str, kind: TensorType, shards: usize) -> String {
    for tensor in hollow.tensors.iter_mut().filter(|tensor| tensor.kind != TensorType::F32) {
        tensor.kind = kind;
    }
    // The vocabulary then lies at another offset in each quant.
    hollow.metadata.set("general.name", name.repeat(shards).as_str());
    let first = hollow.write(sandbox, shards);
    let stem = first.strip_suffix(&shard_name("", 1, shards)).unwrap();
    let published = |number| format!("repository/{}", shard_name(&format!("model-{name}"), number, shards));
    for number in 1..=shards {
        fs::rename(sandbox.path(&shard_name(stem, number, shards)), sandbox.path(&published(number)))
            .unwrap();
    }
    published(1)
}

fn bytes_under(path: &Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| bytes_under(&entry.unwrap().path())).sum(),
        Err(_) => path.metadata().map_or(0, |metadata| metadata.len()),
    }
}

fn field_of_each(plan: &Value, pointer: &str) -> Vec<Value> {
    let quants = plan["quants"].as_array().unwrap().iter();
    quants.map(|quant| quant.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[test]
fn a_repository_of_400_gb_is_planned_from_a_few_megabytes() {
    use TensorType::{Q2_K, Q4_0, Q4_1, Q5_0, Q6_K, Q8_0};
    let (sandbox, hub) = sandbox_with_hub();
    let mut hollow = Hollow::named("qwen3-235b-unsloth");
    hollow.tensors.retain(|tensor| {
        tensor
            .name
            .strip_prefix("blk.")
            .is_none_or(|rest| rest.split('.').next().unwrap().parse::<u32>().unwrap() < 39)
    });
    hollow.metadata.set("qwen3moe.block_count", 39u32);
    // It is as large as Gemma's, which is the largest in use.
    add_vocabulary(&mut hollow, [262_144, 514_906], "word");
    let kinds = [Q2_K, Q4_0, Q4_1, Q5_0, Q6_K, Q8_0];
    let shards = kinds.iter().zip(3..);
    let paths = Vec::from_iter(
        shards.map(|(&kind, shards)| publish(&sandbox, &mut hollow, &kind.to_string(), kind, shards)),
    );
    let repository_bytes = bytes_under(&sandbox.path("repository"));
    assert!(repository_bytes > 400_000_000_000, "{repository_bytes}");

    const FLAGS: &str = "--json --ram 60G -c 4096 -t 2";
    let mut plan =
        sandbox.preheat(&format!("plan -hf user/model --measure {FLAGS} {}", hub.variables)).json();
    // One header has 14 MiB, and the other five share its vocabulary.
    let sent_bytes = hub.take_sent_bytes();
    assert!((14 * MIB..24 * MIB).contains(&sent_bytes), "{sent_bytes}");
    assert_eq!(bytes_under(&sandbox.path("hub")), 0);
    assert!(bytes_under(&sandbox.path("cache")) < MIB);

    assert_eq!(field_of_each(&plan, "/name"), kinds.map(|kind| kind.to_string()));
    assert_eq!(field_of_each(&plan, "/bytes").iter().map(number).sum::<f64>(), repository_bytes as f64);
    let is_paged = field_of_each(&plan, "/experts/disk").into_iter().map(|count| number(&count) > 0.0);
    assert_eq!(Vec::from_iter(is_paged), [false, false, false, true, true, true]);
    let hit_rates = Vec::from_iter(field_of_each(&plan, "/estimate/hit_rate_range/0").iter().map(number));
    assert!(hit_rates[2] == 1.0 && hit_rates[2..].is_sorted_by(|a, b| a > b), "{hit_rates:?}");
    for speed in ["decode", "prefill"] {
        assert!(
            field_of_each(&plan, &format!("/estimate/{speed}_per_second"))
                .iter()
                .all(|speed| number(speed) > 0.0)
        );
    }

    // Beside the list is the plan that the recommended quant will have once it is downloaded.
    let marks = field_of_each(&plan, "/recommended");
    assert_eq!(marks.iter().filter(|mark| **mark == true).count(), 1);
    let best = marks.iter().position(|mark| *mark == true).unwrap();
    assert_eq!(plan["estimate"], plan["quants"][best]["estimate"]);
    assert_eq!(plan["quants"][best]["command"], format!("preheat run -hf user/model:{}", kinds[best]));
    plan.as_object_mut().unwrap().retain(|key, _| key != "quants" && key != "estimate");
    assert_eq!(plan, sandbox.preheat(&format!("plan -m {} {FLAGS}", paths[best])).json());
}

#[test]
fn a_quant_with_another_vocabulary_is_read_whole() {
    let (sandbox, hub) = sandbox_with_hub();
    // This is the default, whose vocabulary is tried on the other. It does not fit, so the other's plan is shown.
    let mut hollow = Hollow::named("qwen3-30b");
    add_vocabulary(&mut hollow, [30_000, 30_000], "word");
    publish(&sandbox, &mut hollow, "Q4_K_M", TensorType::BF16, 1);
    // The merges come first, so these are the same, begin otherwise, and end otherwise.
    for (tokens, prefix) in [(30_000, "word"), (30_000, "longer word"), (20_000, "word")] {
        add_vocabulary(&mut hollow, [tokens, 30_000], prefix);
        let path = publish(&sandbox, &mut hollow, "Q2_K", TensorType::Q2_K, 1);
        const FLAGS: &str = "--json --ram 2G -c 256";
        let plan = sandbox.preheat(&format!("plan -hf user/model {FLAGS} {}", hub.variables)).json();
        assert_eq!(field_of_each(&plan, "/recommended"), [true, false], "{plan}");
        assert_eq!(plan["host"], sandbox.preheat(&format!("plan -m {path} {FLAGS}")).json()["host"]);
    }
}

#[test]
fn what_cannot_run_is_listed_with_its_reason() {
    let (sandbox, hub) = sandbox_with_hub();
    let plan = |flags: &str| sandbox.preheat(&format!("plan -hf user/model {flags} {}", hub.variables));
    plan("").fails(&["has no model"]);
    sandbox
        .preheat(&format!("plan -hf user/other {}", hub.variables))
        .fails(&["user/other", "does not exist"]);

    let whole = sandbox.read("model.gguf");
    sandbox.write("repository/model-Q4_K_M.gguf", &whole[..whole.len() / 2]);
    plan("").fails(&["model-Q4_K_M.gguf", "ends before its tensors"]);

    let mut other = Model::small();
    other.rename_architecture("abacus");
    other.write(&sandbox.path("repository/model-Q5_K_M.gguf"));
    other.rename_architecture("dflash");
    other.write(&sandbox.path("repository/helper-Q6_K.gguf"));
    sandbox.write("repository/mmproj-F16.gguf", "a projector");
    sandbox.write("repository/model-Q8_0.gguf", &whole);
    sandbox.write("repository/old-model-Q8_0.gguf", &whole);
    let text = plan("--measure").succeeds().stdout;
    assert_mentions(
        &text,
        &["cannot be read", "cannot run", "\"abacus\"", "all RAM", "run -hf user/model:Q8_0\n"],
    );
    assert_mentions(&text, &["old-model-Q8_0.gguf", "memory at "]);
    assert!(!text.contains("Q6_K") && !text.contains("F16"), "{text}");
    plan("--ram 2M").fails(&[]);
}

#[test]
fn a_named_quant_is_downloaded_and_then_stands_in_for_the_hub() {
    let (sandbox, hub) = sandbox_with_hub();
    for name in ["Q4_K_M", "Q8_0"] {
        let mut model = Model::small();
        model.metadata.set("general.name", name);
        model.write(&sandbox.path(&format!("repository/model-{name}.gguf")));
    }
    let plan =
        |flags: &str| sandbox.preheat(&format!("plan --json --ram 1G {flags} {}", hub.variables)).json();
    assert_eq!(field_of_each(&plan("-hf user/model"), "/downloaded"), [false, false]);
    let named = plan("-hf user/model:Q8_0");
    assert_eq!((&named["quants"], &named["gpus"]), (&Value::Null, &json!([])));
    assert_eq!(plan("-hf user/model -hff model-Q8_0.gguf"), named);

    let listed = plan("-hf user/model");
    let downloaded = listed["quants"].as_array().unwrap().iter().filter(|quant| quant["downloaded"] == true);
    assert_eq!(Vec::from_iter(downloaded.map(|quant| &quant["name"])), ["Q8_0"]);
    hub.take_sent_bytes();
    assert_eq!(plan("-hf user/model --offline"), named);
    assert_eq!(hub.take_sent_bytes(), 0);
}
