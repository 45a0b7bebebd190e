//! The estimate of a plan. Speeds are measured once and then replaced in the cache folder, so no test depends on a clock.

use std::fs;

use serde_json::{Value, json};

use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::system::{lacks_linux, set_mode};
use crate::support::{assert_mentions, number};

const ON: &str = "PREHEAT_NO_ESTIMATE=0 -t 1 -c 256";
/// Bytes a second at which all other times vanish.
const SLOW: f64 = 1000.0;

fn estimate(sandbox: &Sandbox, flags: &str) -> Value {
    sandbox.on_model(&format!("plan --json {ON} {flags}")).json()["estimate"].take()
}

/// Sets each stored speed whose subject has this part. Returns their number.
fn set_speeds(sandbox: &Sandbox, part: &str, per_second: f64) -> usize {
    let mut count = 0;
    for path in sandbox.path("cache/speeds").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let mut stored: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        assert_eq!((&stored["format"], &stored["version"]), (&json!("preheat-speed"), &json!(1)));
        if stored["subject"].as_str().unwrap().contains(part) {
            stored["per_second"] = per_second.into();
            fs::write(path, stored.to_string()).unwrap();
            count += 1;
        }
    }
    count
}

#[track_caller]
fn assert_near(found: &Value, expected: f64) {
    assert!((number(found) / expected - 1.0).abs() < 0.01, "{found} is not {expected}");
}

/// The bytes of the matrices that a token uses, with `expert_share` of the experts.
fn token_bytes(model: &Model, expert_share: f64) -> f64 {
    let is_tied = model.names_ending_in("output.weight").iter().all(|name| name != "output.weight");
    let matrices = model.tensors.iter().filter(|(spec, _)| spec.shape.len() == 2);
    let dense = matrices.filter(|(spec, _)| is_tied || spec.name != "token_embd.weight");
    dense.map(|(_, bytes)| bytes.len() as f64).sum::<f64>() + expert_share * model.expert_bytes() as f64
}

fn used_share(model: &Model) -> f64 {
    let count = |name| f64::from(model.metadata.require::<u32>(&model.key(name)).unwrap());
    count("expert_used_count") / count("expert_count")
}

#[test]
fn decode_follows_from_a_tokens_bytes_and_the_stored_speeds() {
    let model = Model::small();
    let sandbox = Sandbox::new(&model);
    assert!(estimate(&sandbox, "--no-estimate").is_null() && !sandbox.path("cache").exists());
    let measured = estimate(&sandbox, "");
    assert_eq!(estimate(&sandbox, ""), measured);
    assert!(measured["speeds"]["disk_bytes_per_second"].is_null());

    assert!(set_speeds(&sandbox, "bytes in decode", SLOW) > 0);
    let slow = estimate(&sandbox, "");
    assert_near(&slow["decode_per_second"], SLOW / token_bytes(&model, used_share(&model)));
    assert_near(
        &slow["decode_per_second"],
        number(&slow["decode_range"][0]).midpoint(number(&slow["decode_range"][1])),
    );
    assert_eq!(slow["decode_limit"], "cpu");
    set_speeds(&sandbox, "bytes of memory", SLOW);
    assert_eq!(estimate(&sandbox, "")["decode_limit"], "memory");
    assert!(number(&estimate(&sandbox, "--measure")["speeds"]["memory_bytes_per_second"]) > SLOW);
}

#[test]
fn a_fused_matrix_counts_once_and_an_mtp_block_not_at_all() {
    let mut model = Model::recorded("mimo2");
    assert!(!model.names_ending_in("attn_qkv.weight").is_empty());
    let sandbox = Sandbox::new(&model);
    estimate(&sandbox, "");
    set_speeds(&sandbox, "bytes in decode", SLOW);
    model.tensors.retain(|(spec, _)| !spec.name.starts_with("blk.3."));
    assert_near(&estimate(&sandbox, "")["decode_per_second"], SLOW / token_bytes(&model, used_share(&model)));
}

#[test]
fn paged_experts_wait_for_the_disk_as_the_routing_says() {
    let model = Model::with_large_experts(64);
    let sandbox = Sandbox::new(&model);
    let quarter = format!("--expert-ram {}", model.expert_bytes() / 4);
    estimate(&sandbox, &quarter);
    assert_eq!(set_speeds(&sandbox, "in bursts", SLOW), 1);
    let paged = estimate(&sandbox, &quarter);
    assert_eq!([&paged["decode_limit"], &paged["prefill_limit"]], ["disk"; 2]);
    assert_near(&paged["hit_rate_range"][0], 0.25);
    assert_near(
        &paged["decode_range"][0],
        0.85 * SLOW / (0.75 * used_share(&model) * model.expert_bytes() as f64),
    );
    let mean_misses = 1.0 - 0.25f64.midpoint(number(&paged["hit_rate_range"][1]));
    assert_near(
        &paged["decode_per_second"],
        SLOW / (mean_misses * used_share(&model) * model.expert_bytes() as f64),
    );
    let disk =
        paged["upgrades"].as_array().unwrap().iter().find(|upgrade| upgrade["resource"] == "disk").unwrap();
    assert_near(&disk["estimate"]["decode_per_second"], 2.0 * number(&paged["decode_per_second"]));
    let text = |flags: &str| sandbox.on_model(&format!("plan {ON} {quarter} {flags}")).succeeds().stdout;
    assert_mentions(
        &text(""),
        &["limited by the disk", "25.0% to ", "between even and", "a disk of", "(2.0x)"],
    );

    // In this profile, a quarter of each layer's experts get nine uses in ten.
    sandbox.generate("--profile heat.json").succeeds();
    let mut profile: Value = serde_json::from_slice(&sandbox.read("heat.json")).unwrap();
    profile["tokens"] = 10_000.into();
    for layer in profile["uses"].as_array_mut().unwrap() {
        *layer = Value::from_iter((0..64).map(|expert| if expert % 4 == 0 { 2700 } else { 100 }));
    }
    sandbox.write("heat.json", profile.to_string());
    assert_near(&estimate(&sandbox, &format!("{quarter} --profile heat.json"))["hit_rate_range"][0], 0.9);
    assert_mentions(&text("--profile heat.json"), &["as in the profile's 10000 tokens"]);
}

#[test]
fn a_step_of_memory_has_the_estimate_of_a_plan_with_that_much() {
    let model = Model::with_large_experts(64);
    let sandbox = Sandbox::new(&model);
    let plan = sandbox.on_model("plan --json -t 1 -c 256").json();
    let ram = format!("--ram {}", plan["host"]["total_bytes"].as_u64().unwrap() - model.expert_bytes() / 2);
    for (flags, resource, rates) in [(&*ram, "ram", "hit_rate_range"), ("", "vram", "vram_hit_rate_range")] {
        let now = estimate(&sandbox, flags);
        let upgrade = &now["upgrades"][0];
        assert_eq!(upgrade["resource"], resource, "{now}");
        assert!(number(&upgrade["estimate"][rates][0]) > number(&now[rates][0]), "{now}");
        let then = estimate(&sandbox, &format!("--{resource} {}", upgrade["bytes"]));
        assert_eq!(upgrade["estimate"][rates], then[rates]);
    }
    let in_vram = estimate(&sandbox, "--vram 1G");
    assert_eq!(
        (&in_vram["upgrades"], &in_vram["speeds"]["gpus"][0]["measured"]),
        (&json!([]), &json!(false))
    );
}

#[test]
fn a_card_and_its_link_are_measured() {
    let Some(sandbox) = Sandbox::new(&Model::small()).with_fake_cards("64M") else { return };
    assert_eq!(estimate(&sandbox, "--cpu-moe")["speeds"]["gpus"][0]["measured"], true);
    // Whatever the CPU's speeds are, these are slower.
    assert_eq!(set_speeds(&sandbox, " on bus ", SLOW), 3);
    assert_eq!(estimate(&sandbox, "--cpu-moe")["decode_limit"], "gpu");
    assert_eq!(sandbox.report().by_card("bytes_uploaded"), [0]);
}

#[test]
fn a_measurement_that_fails_leaves_the_plan() {
    if lacks_linux() {
        return;
    }
    // The model is too small to measure its disk with, and the file for that cannot be written.
    let sandbox = Sandbox::new(&Model::small());
    set_mode(sandbox.folder(), 0o555);
    let output = sandbox.on_model(&format!("plan --json --expert-ram 100K {ON}")).unprivileged().succeeds();
    set_mode(sandbox.folder(), 0o755);
    output.warning("no speed is estimated");
    assert_eq!((&output.json()["estimate"], &output.json()["context"]), (&Value::Null, &json!(256)));
}
