//! The plan holds: what it promises is not exceeded, and what it refuses comes with flags that fit.

mod bench;
mod context;
mod large_pages;
mod mapping;
mod reserves;
mod wsl;

use serde_json::{Value, json};

use crate::support::machine::{MADE_UP, Machine};
use crate::support::model::Model;
use crate::support::page_cache::PageCache;
use crate::support::sandbox::Sandbox;
use crate::support::system::{Memory, Resource, lacks_linux};
use crate::support::{GIB, MIB, assert_mentions, between, number, ram_beside_program};

/// 36 MiB of experts, trained for a long context.
fn large_model() -> Model {
    let mut model = Model::with_large_experts(64);
    model.metadata.set("granitemoe.context_length", 1u32 << 17);
    model
}

/// The flag for [`ram_beside_program`].
fn ram_flag(spare_mib: u64) -> String {
    format!("--ram {}", ram_beside_program(spare_mib))
}

#[test]
fn the_plan_lists_all_that_it_adds_up() {
    let model = Model::recorded("qwen3moe-mixed");
    let sandbox = Sandbox::new(&model);
    let plan = sandbox.on_model("plan --json -c 256").json();
    let host = &plan["host"];
    let items = host["items"].as_array().unwrap();
    assert_eq!(plan["context"], 256);
    assert_eq!(plan["gpus"], json!([]));
    assert_eq!(host["expert_bytes"], model.expert_bytes());
    assert_eq!(number(&host["total_bytes"]), items.iter().map(|item| number(&item["bytes"])).sum::<f64>());
    let cache = items.iter().find(|item| item["name"] == "KV cache").unwrap();
    let layers = 3;
    let keys_and_values = 2 * 128;
    assert_eq!(cache["bytes"], 256 * layers * keys_and_values * size_of::<u16>());
    assert_mentions(
        &sandbox.on_model("plan --ram 4T").succeeds().stdout,
        &["KV cache", "all 24", "of 4.00 TiB"],
    );
}

fn plan(sandbox: &Sandbox, flags: &str) -> Value {
    sandbox.on_model(&format!("plan --json {flags}")).json()
}

/// The bytes of one line of a device's plan.
fn line_bytes(device: &Value, name: &str) -> u64 {
    let line = device["items"].as_array().unwrap().iter().find(|item| item["name"] == name);
    line.map_or(0, |line| line["bytes"].as_u64().unwrap())
}

#[test]
fn the_plan_divides_each_device_into_reserved_and_reclaimable_bytes() {
    const EXPERT_BYTES: u64 = 192 * 1024;
    let sandbox = Sandbox::new(&large_model());
    let flags = "-c 4096 --cache-ram 3 --vram 64M --expert-vram 6M --expert-ram 12M";
    let plan = sandbox.on_model(&format!("plan --json {flags}")).json();
    assert!(line_bytes(&plan["gpus"][0], "KV cache") > 0, "{plan}");
    // The host cannot run without two slots, but a card needs none.
    let devices = [(&plan["host"], 12 * MIB - 2 * EXPERT_BYTES, 3 * MIB), (&plan["gpus"][0], 6 * MIB, 0)];
    for (device, expert_bytes, prompt_bytes) in devices {
        let in_order = json!([{ "name": "experts", "bytes": expert_bytes }, { "name": "saved prompts", "bytes": prompt_bytes }]);
        assert_eq!(device["reclaimable"], in_order);
        for (end, unused_bytes) in [("empty_context", line_bytes(device, "KV cache")), ("full_context", 0)] {
            let expected = json!({
                "reserved_bytes": device["total_bytes"].as_u64().unwrap() - expert_bytes - prompt_bytes,
                "unused_bytes": unused_bytes,
                "reclaimable_bytes": expert_bytes + prompt_bytes,
            });
            assert_eq!(device[end], expected);
        }
    }
    let text = sandbox.on_model(&format!("plan {flags}")).succeeds().stdout;
    assert_mentions(&text, &["with an empty one", "6.00 MiB is reclaimable", "14.6 MiB is reclaimable"]);
}

#[test]
fn the_plan_lists_an_n_gram_table_as_on_disk() {
    let text = Sandbox::new(&Model::recorded("qwen4exp")).on_model("plan").succeeds().stdout;
    assert_mentions(text.split_once("\nDisk\n").unwrap().1, &["embedding", "n-gram table"]);
}

#[test]
fn one_byte_short_shrinks_the_plan() {
    let sandbox = Sandbox::new(&large_model());
    let total = |flags: &str| {
        number(&sandbox.on_model(&format!("plan --json {flags}")).json()["host"]["total_bytes"])
    };
    for flags in ["", "-c 512", "-c 512 -ub 64 --no-mmap"] {
        let whole = total(flags);
        assert_eq!(total(&format!("{flags} --ram {whole}")), whole);
        assert!(total(&format!("{flags} --ram {}", whole - 1.0)) < whole);
    }
}

#[test]
fn a_refusal_names_the_shortfall_and_flags_that_fit() {
    let sandbox = Sandbox::new(&large_model());
    let cache = PageCache::cold(&sandbox.model());
    let asked = ["-c 100000", "-c 8192 -ub 8192"].map(|flags| format!("{} {flags}", ram_flag(8)));
    let refusals = asked
        .each_ref()
        .map(|flags| sandbox.generate(flags).fails(&["does not fit", "MiB short", "-c ", "--ram "]));
    assert!(cache.is_none_or(|cache| cache.resident_experts().is_empty()));
    for (flags, refusal) in asked.iter().zip(&refusals) {
        for remedy in [between(refusal, "would fit with ", ", or"), between(refusal, "or with ", " on a")] {
            sandbox.generate(&format!("{flags} {remedy}")).succeeds();
        }
    }
    let hopeless = sandbox.generate("--ram 1M").fails(&["short"]);
    sandbox.generate(between(&hopeless, "would fit with ", " on a")).succeeds();
}

#[test]
fn the_peak_at_full_context_is_within_the_plan() {
    let sandbox = Sandbox::new(&large_model());
    // Each of these is one token, and the answer fills what the prompt leaves.
    sandbox.write("prompt.txt", "#".repeat(2000));
    let paged = ram_flag(12);
    let mapped = format!("{} --load-mode mmap", ram_flag(20));
    for flags in ["", "--no-mmap", &paged, &format!("{paged} --io pread"), &mapped] {
        let plan = sandbox.on_model(&format!("plan --json -c 2048 {flags}")).json();
        let chat = "run -c 2048 -f prompt.txt -i --ignore-eos --json --chat-template {{messages[0].content}}";
        let mut chat = sandbox.on_model(&format!("{chat} {flags}")).start();
        chat.wait_for("end of the context");
        let peak_bytes = chat.memory_bytes(Memory::Peak) + chat.memory_bytes(Memory::PageTables);
        assert!(peak_bytes as f64 <= number(&plan["host"]["total_bytes"]), "{flags}: {peak_bytes} in {plan}");
    }
}

#[test]
fn a_model_larger_than_the_memory_gives_the_same_tokens() {
    let sandbox = Sandbox::new(&large_model());
    Machine::new(&sandbox, 2).available(ram_beside_program(14));
    let expected = sandbox.generate("").json();
    assert_eq!(expected["experts"]["decode_hit_rate"], 1.0);
    for flags in [&ram_flag(10), MADE_UP] {
        if flags == MADE_UP && lacks_linux() {
            continue;
        }
        let output = sandbox.generate(&format!("--no-profile {flags}")).succeeds();
        let warmed: u64 = between(&output.stderr, " s: ", " of 192 experts run").parse().unwrap();
        assert!((1..96).contains(&warmed), "{}", output.stderr);
        assert_eq!(output.json()["tokens"], expected["tokens"]);
        assert!(number(&output.json()["experts"]["decode_hit_rate"]) < 1.0);
    }
}

#[test]
fn a_low_lock_limit_is_a_warning_with_both_sizes() {
    if lacks_linux() {
        return;
    }
    let model = Model::small();
    let sandbox = Sandbox::new(&model);
    let expected = sandbox.generate("").json();
    for limit_bytes in [0, 64 * 1024] {
        for flags in ["--mlock", "--mlock --no-mmap"] {
            let run = sandbox.generate(&format!("--no-profile {flags}"));
            let output = run.limit(Resource::LockedBytes, limit_bytes).unprivileged().succeeds();
            let warning = output.warning("cannot lock");
            assert_mentions(warning, &[&format!("limit is {limit_bytes} bytes"), "ulimit -l"]);
            assert!(
                between(warning, "cannot lock ", " bytes").parse::<u64>().unwrap() >= model.expert_bytes()
            );
            assert_eq!(output.json()["tokens"], expected["tokens"]);
        }
    }
}

#[test]
fn weights_are_spread_over_four_nodes_and_not_copied() {
    if lacks_linux() {
        return;
    }
    let model = large_model();
    let sandbox = Sandbox::new(&model);
    let host =
        |flags| sandbox.on_model(&format!("plan --json -c 512 {MADE_UP} {flags}")).json()["host"].take();
    Machine::with_nodes(&sandbox, &[GIB; 4]);
    let spread = host("--numa distribute");
    let unspread = host("");
    assert_eq!(spread["expert_bytes"], model.expert_bytes());
    assert!(number(&spread["total_bytes"]) < number(&unspread["total_bytes"]) + MIB as f64);
    let mut chat = sandbox.on_model(&format!("run -c 512 {MADE_UP} --numa distribute --no-mmap")).start();
    chat.wait_for("192 resident");
    assert!(chat.memory_bytes(Memory::Peak) as f64 <= number(&spread["total_bytes"]));

    Machine::with_nodes(&sandbox, &[GIB, GIB, 11 * MIB, GIB]);
    let tight = host("--numa distribute");
    let nodes = tight["nodes"].as_array().unwrap();
    assert_eq!(nodes.len(), 4);
    assert!(nodes.iter().all(|node| number(&node["total_bytes"]) <= (11 * MIB) as f64), "{tight}");
}

/// An arena, and a card that holds few of the experts and streams the others in prefill.
const ARENA_AND_CARD: &str = "--no-mmap --expert-vram 1M --upload-tokens 1 --no-profile -c 64";

#[test]
fn an_arena_is_placed_on_its_nodes_before_it_is_page_locked() {
    crate::only_if_thorough!();
    let model = large_model();
    let Some(sandbox) = Sandbox::new(&model).with_fake_cards("64M") else { return };
    Machine::with_nodes(&sandbox, &[GIB; 2]);
    // Without an arena, only the staging buffers are locked. No thread owns their pages.
    let expected = sandbox.generate(&ARENA_AND_CARD.replace("--no-mmap", "")).json();
    let staging_bytes = sandbox.report().count("pinned_peak_bytes");
    for flags in ["", "--no-warmup", "--numa distribute", "--numa distribute --no-warmup"] {
        let answer = sandbox.generate(&format!("{MADE_UP} {ARENA_AND_CARD} {flags}")).json();
        let report = sandbox.report();
        assert!(
            report.count("pinned_peak_bytes") >= staging_bytes + model.expert_bytes(),
            "{flags}: {report:?}"
        );
        assert!(report.count("pinned_absent_bytes") < staging_bytes + MIB, "{flags}: {report:?}");
        assert_eq!(answer["tokens"], expected["tokens"], "{flags}");
    }
}

#[test]
fn no_more_than_half_of_the_memory_is_page_locked_for_an_arena() {
    // 144 MiB of experts.
    let model = Model::with_large_experts(256);
    let Some(sandbox) = Sandbox::new(&model).with_fake_cards("64M") else { return };
    let run = |memory_bytes: u64| {
        let meminfo = format!("MemTotal: {0} kB\nMemAvailable: {0} kB", memory_bytes / 1024);
        Machine::new(&sandbox, 2).file("proc/meminfo", meminfo);
        let output = sandbox.generate(&format!("{MADE_UP} {ARENA_AND_CARD} --no-warmup")).succeeds();
        (output, sandbox.report().count("pinned_peak_bytes"))
    };
    let (uncapped, all_bytes) = run(GIB);
    assert!(!uncapped.stderr.contains("page-locked"), "{}", uncapped.stderr);
    let (capped, capped_bytes) = run(256 * MIB);
    assert_mentions(&capped.stderr, &["of the 153.0 MiB", "page-locked"]);
    assert!((25 * MIB..26 * MIB).contains(&(all_bytes - capped_bytes)), "{all_bytes} and {capped_bytes}");
    assert_eq!(capped.json()["tokens"], uncapped.json()["tokens"]);
}
