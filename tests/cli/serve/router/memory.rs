//! Several models within one budget.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::super::{CHAT, COMPLETIONS, Client, MESSAGES, Server, chat, streamed, with};
use super::{question, router, with_models};
use crate::support::MIB;
use crate::support::model::Model;
use crate::support::process::wait_until;
use crate::support::sandbox::Sandbox;
use crate::support::system::{Memory, Signal};

const NAMES: [&str; 3] = ["a", "b", "c"];
const CLIENTS: usize = 8;
const REQUESTS: usize = 200;
const PROMPTS: usize = 4;
/// Logits that are this near may change places in a batch of another size, or on another device.
const NEAR_TIE: f64 = 0.05;
const EXPERT_BYTES: u64 = 192 * 1024;

/// Three models, each with about 55 MiB of experts.
fn large_models() -> Sandbox {
    let model = |experts| Model::with_large_experts(experts);
    with_models(&[("a", model(96)), ("b", model(98)), ("c", model(100))])
}

#[track_caller]
fn assert_peak_within(server: &Server, ram_bytes: u64) {
    let peak = server.process.memory_bytes(Memory::Peak);
    assert!(peak <= ram_bytes, "the peak was {} MiB", peak / MIB);
}

/// Each greedy token's id, with its lead over the second best.
fn greedy(client: &Client, model: &str, seed: usize) -> Vec<(u64, f64)> {
    let answer = client.post("/completion", &with(question(model, seed, 6), json!({ "n_probs": 2 }))).json();
    let step = |step: &Value| {
        let logprob = |rank: usize| step["top_logprobs"][rank]["logprob"].as_f64().unwrap();
        (step["id"].as_u64().unwrap(), logprob(0) - logprob(1))
    };
    answer["completion_probabilities"].as_array().unwrap().iter().map(step).collect()
}

/// Sends the requests from all clients at once, in four protocols. Returns the most models that were loaded together.
fn send_mixed_requests(sandbox: &Sandbox, server: &Client, flags_alone: &str) -> usize {
    let alone = NAMES.map(|name| {
        let server = Server::start(sandbox, &format!("-m models/{name}.gguf {flags_alone}"));
        Vec::from_iter((0..PROMPTS).map(|seed| greedy(&server, name, seed)))
    });
    let most_loaded = AtomicUsize::new(0);
    let send = |random: &mut ChaCha8Rng| {
        let model = random.random_range(0..NAMES.len());
        let name = NAMES[model];
        let seed = random.random_range(0..PROMPTS);
        let short_chat = chat(json!({ "model": name, "max_tokens": 4, "ignore_eos": true }));
        match random.random_range(0..6) {
            0 => assert_eq!(server.post(CHAT, &streamed(short_chat)).events().last().unwrap()["model"], name),
            1 => assert_eq!(server.post(MESSAGES, &short_chat).json()["usage"]["output_tokens"], 4),
            2 => assert_eq!(server.post(COMPLETIONS, &question(name, seed, 4)).json()["model"], name),
            _ => {
                let (found, expected) = (greedy(server, name, seed), &alone[model][seed]);
                assert_eq!(found.len(), expected.len());
                if let Some((_, (_, lead))) =
                    found.iter().zip(expected).find(|(found, expected)| found.0 != expected.0)
                {
                    assert!(*lead < NEAR_TIE, "{name} gave {found:?} for {expected:?}");
                }
                most_loaded.fetch_max(server.loaded().len(), Relaxed);
            }
        }
    };
    std::thread::scope(|scope| {
        for client in 0..CLIENTS {
            let mut random = ChaCha8Rng::seed_from_u64(client as u64);
            scope.spawn(move || (0..REQUESTS / CLIENTS).for_each(|_| send(&mut random)));
        }
    });
    most_loaded.into_inner()
}

#[test]
fn mixed_requests_over_three_models_of_which_two_fit_are_all_answered_within_the_budget() {
    crate::only_if_thorough!();
    const RAM_BYTES: u64 = 310 * MIB;
    let sandbox = large_models();
    sandbox.write("p.ini", "[b]\nno-mmap = true\n[c]\nno-mmap = true\n");
    let server = router(&sandbox, &format!("--ram {RAM_BYTES} --models-preset p.ini --no-warmup"));
    assert_eq!(send_mixed_requests(&sandbox, &server, "--no-warmup"), 2);
    assert_peak_within(&server, RAM_BYTES);
}

#[test]
fn so_they_are_on_cards_with_experts_on_the_cpu_an_mtp_head_and_idle_sleep() {
    crate::only_if_thorough!();
    const RAM_BYTES: u64 = 400 * MIB;
    const VRAM_BYTES: u64 = 3 * MIB;
    let models =
        [("a", Model::small()), ("b", Model::recorded("qwen35moe")), ("c", Model::recorded("qwen3moe"))];
    let sandbox = with_models(&models.map(|(name, model)| (name, model.with_all_experts_used())));
    let Some(sandbox) = sandbox.with_fake_cards("64M,64M") else { return };
    let preset = "[*]\nc = 256\nub = 32\nsleep-idle-seconds = 2\n[a]\ncpu-moe = true\nno-mmap = true\n\
                  [b]\nspec-type = draft-mtp\n";
    sandbox.write("p.ini", preset);
    let server = router(&sandbox, &format!("--ram {RAM_BYTES} --vram {VRAM_BYTES} --models-preset p.ini"));
    assert_eq!(send_mixed_requests(&sandbox, &server, "-dev none"), 2);
    assert!(server.metric(r#"drafted_tokens_total{model="b"}"#) > 0.0);
    assert_peak_within(&server, RAM_BYTES);

    wait_until("all sleep", || server.loaded().is_empty() && !server.listed(Some("sleeping")).is_empty());
    server.ask("b");
    server.process.signal(Signal::Terminate);
    assert!(server.process.finish().0.success());
    let peaks = sandbox.report().by_card("peak_bytes");
    assert!(peaks.iter().all(|&peak| peak <= VRAM_BYTES) && peaks.iter().any(|&peak| peak > 0), "{peaks:?}");
}

#[test]
fn a_model_that_yields_keeps_its_hottest_experts_and_reads_only_the_others_again() {
    const RAM_BYTES: u64 = 213 * MIB;
    let sandbox = large_models();
    let server = router(&sandbox, &format!("--ram {RAM_BYTES} --no-mmap --no-warmup"));
    let reads = || server.metric(r#"tier_moves_total{model="a",tier="RAM"}"#) as u64;
    let answer = server.ask("a");
    let hot = reads();
    // Other prompts, once each, bring in experts that are colder.
    (0..9).for_each(|_| {
        _ = server.post(COMPLETIONS, &with(question("a", 1, 8), json!({ "cache_prompt": false })))
    });
    (2..12).for_each(|seed| _ = server.post(COMPLETIONS, &question("a", seed, 8)));
    let used = reads();

    server.ask("b");
    assert_eq!(server.loaded(), ["b"]);
    let kept = server.status_of("a")["kept_experts"].as_u64().unwrap();
    assert!(hot < kept && kept < used, "{hot} are hot, {kept} were kept, and {used} were used");
    assert_eq!(server.ask("a")["choices"], answer["choices"]);
    assert!(reads() - used < hot / 4, "{} were read again, of {hot}", reads() - used);
    assert_peak_within(&server, RAM_BYTES);

    let before = server.process.memory_bytes(Memory::Anonymous);
    let kept = server.status_of("b")["kept_experts"].as_u64().unwrap();
    server.post("/models/unload", &json!({ "model": "b" })).json();
    assert!(before - server.process.memory_bytes(Memory::Anonymous) >= kept * EXPERT_BYTES * 3 / 4);
}

#[test]
fn a_model_that_yields_brings_its_hot_experts_back_from_vram() {
    crate::only_if_thorough!();
    let Some(sandbox) = large_models().with_fake_cards("64M") else { return };
    // The host has slots for fewer than all experts, so those in VRAM have no copy there.
    let server = router(&sandbox, "--models-max 1 -c 256 --expert-ram 40M --expert-vram 30M --no-warmup");
    let moves = |tier: &str| server.metric(&format!(r#"tier_moves_total{{model="a",tier="{tier}"}}"#)) as u64;
    let answer = server.ask("a");
    let used = moves("RAM");
    assert!(moves("CUDA0") > used / 4, "{} of {used} were promoted", moves("CUDA0"));
    server.ask("b");
    assert_eq!(server.status_of("a")["kept_experts"], used);
    assert_eq!(server.ask("a")["choices"], answer["choices"]);
    assert_eq!(moves("RAM"), used);
}

#[test]
fn a_small_model_comes_to_run_beside_one_that_could_use_all_memory() {
    crate::only_if_thorough!();
    const RAM_BYTES: u64 = 320 * MIB;
    let sandbox = with_models(&[("large", Model::with_large_experts(384)), ("small", Model::small())]);
    let server = router(&sandbox, &format!("--ram {RAM_BYTES}"));
    let reads = || server.metric(r#"tier_moves_total{model="large",tier="RAM"}"#);
    let answer = server.ask("large");
    let first_reads = reads();
    for _ in 0..3 {
        server.ask("small");
        assert_eq!(server.ask("large")["choices"], answer["choices"]);
        assert_eq!(server.loaded(), ["large", "small"]);
    }
    // Its arena is smaller now, and has taken over the experts of the first.
    assert!(reads() < first_reads * 1.25, "{} reads, after {first_reads}", reads());
    assert_peak_within(&server, RAM_BYTES);
}
