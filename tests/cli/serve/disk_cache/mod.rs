//! The prompt cache on disk: what comes back after a restart gives the probabilities of a cold run.

mod faults;
mod keys;
mod warmup;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::json;

use super::reuse::{Answer, ask, references};
use super::{COMPLETIONS, Server, completion, tokens, with};
use crate::speculation::{EAGER, FEW_WORDS, with_few_words};
use crate::support::model::Model;
use crate::support::process::wait_until;
use crate::support::reference::Reference;
use crate::support::sandbox::Sandbox;
use crate::support::system::Signal;
use crate::support::{assert_mentions, number};

const FOLDER: &str = "cache/prompt-cache";
/// One full page and a part of the next.
const PROMPT_TOKENS: usize = 180;
/// A prompt's last checkpoint is so many tokens before its end.
const RECOMPUTED_TOKENS: usize = 8;
const RESTORED_TOKENS: usize = PROMPT_TOKENS - RECOMPUTED_TOKENS;

fn start(sandbox: &Sandbox, flags: &str) -> Server {
    Server::start(sandbox, &format!("-c 512 --cache-disk 1G {flags}"))
}

/// Waits until the server has nothing left to do.
fn settle(server: &Server) {
    server.wait_for_metric("requests_waiting", 0);
    server.wait_for_metric("requests_running", 0);
    server.wait_for_metric("disk_cache_pending", 0);
}

/// Starts a server for one prompt, and kills it once it is idle.
fn ask_new_server(sandbox: &Sandbox, flags: &str, prompt: &[u32]) -> Answer {
    let server = start(sandbox, flags);
    let answer = ask(&server, prompt);
    settle(&server);
    assert_eq!(server.metric("disk_cache_failures_total"), 0.0);
    answer
}

/// The entries' paths, from the first page to the deepest entry.
fn entries(sandbox: &Sandbox) -> Vec<PathBuf> {
    let paths = sandbox.path(FOLDER).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut paths = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|end| end == "kv")));
    paths.sort();
    paths
}

/// Each entry's contents, by its name.
fn contents(sandbox: &Sandbox) -> BTreeMap<PathBuf, Vec<u8>> {
    let named = |path: PathBuf| (path.file_name().unwrap().into(), std::fs::read(path).unwrap());
    entries(sandbox).into_iter().map(named).collect()
}

#[track_caller]
fn check_restored(reference: &Reference, sandbox: &Sandbox, answer: &Answer, case: &str) {
    let name = &reference.name;
    assert_eq!(answer.cached, RESTORED_TOKENS, "{name}, {case}");
    let error = answer.error(sandbox);
    assert!(error <= reference.tolerance().into(), "{name}, {case}: it is off by {error}");
}

#[test]
fn each_architecture_resumes_after_a_kill_with_another_plan() {
    crate::only_if_thorough!();
    let prompt = tokens(0, PROMPT_TOKENS);
    for reference in references() {
        let sandbox = reference.sandbox();
        let computed = ask_new_server(&sandbox, "-np 3 --spec-type ngram-mod", &prompt);
        assert_eq!(computed.cached, 0);
        // This context is no longer than a sliding window's ring, and without drafts the histories are shorter.
        let restored = ask_new_server(&sandbox, "-c 256 -np 1 --cache-ram 0 --no-mmap --ram 2G", &prompt);
        check_restored(&reference, &sandbox, &restored, "on the CPU");
    }
}

/// A server that has layers on each of the sandbox's cards.
fn start_on_cards(sandbox: &Sandbox, flags: &str) -> Server {
    let server = start(sandbox, flags);
    let plan = &server.get("/props").json()["plan"];
    let cards = plan["gpus"].as_array().unwrap();
    assert!(!cards.is_empty() && cards.iter().all(|card| card["layers"] != json!([])), "{plan}");
    server
}

fn check_moves(reference: &Reference, sandbox: &Sandbox, all_layers: &str) {
    let prompts = [0, 1].map(|seed| tokens(seed, PROMPT_TOKENS));
    ask_new_server(sandbox, "-dev none", &prompts[0]);
    let server = start_on_cards(sandbox, all_layers);
    check_restored(reference, sandbox, &ask(&server, &prompts[0]), "from the CPU to cards");
    ask(&server, &prompts[1]);
    settle(&server);
    drop(server);
    for flags in ["-dev none", "-ngl 2"] {
        let restored = ask_new_server(sandbox, flags, &prompts[1]);
        check_restored(reference, sandbox, &restored, &format!("from cards to {flags}"));
    }
}

#[test]
fn entries_move_between_the_cpu_and_cards() {
    crate::only_if_thorough!();
    // These have each kind of cache: dense, sliding-window, latent, sparse, compressed, and both kinds of delta net.
    // DeepSeek-V4.1 has a mirror of its shared cache under some of these plans.
    let names = [
        "gemma4",
        "deepseek2",
        "deepseek4",
        "deepseek41",
        "qwen35moe",
        "qwen4exp",
        "kimi-linear",
        "granitehybrid",
        "lfm2moe",
    ];
    for reference in names.map(Reference::named) {
        let Some(sandbox) = reference.sandbox().with_fake_cards("64M,64M") else { return };
        check_moves(&reference, &sandbox.without_tensor_cores(), "-ts 1,1");
    }
}

#[test]
fn the_vulkan_kernels_have_the_same_layouts() {
    let reference = Reference::named("qwen4exp");
    let Some(sandbox) = reference.sandbox().with_lavapipe(1) else { return };
    check_moves(&reference, &sandbox, "-ngl 99");
}

#[test]
fn a_quantized_cache_moves_between_the_cpu_and_a_card() {
    let prompt = tokens(0, PROMPT_TOKENS);
    for (name, types) in [
        ("gemma4", "-ctk q4_0 -ctv q8_0"),
        ("deepseek2", "-ctk q8_0 -ctv q8_0"),
        ("deepseek4", "-ctk q8_0 -ctv q8_0"),
        ("qwen4exp", "-ctk bf16 -ctv q4_0"),
    ] {
        let model = Model::recorded(name).with_all_experts_used();
        let Some(sandbox) = Sandbox::new(&model).with_fake_cards("64M") else { return };
        let computed = ask_new_server(&sandbox, &format!("{types} -dev none"), &prompt);
        let sandbox = sandbox.without_tensor_cores();
        let restored = ask(&start_on_cards(&sandbox, &format!("{types} -ngl 99")), &prompt);
        assert_eq!(restored.cached, RESTORED_TOKENS);
        // Only the last eight tokens are rounded differently.
        let best = |answer: &Answer| answer.logprobs[0]["top_logprobs"].as_array().unwrap().clone();
        for (found, expected) in best(&restored).iter().zip(best(&computed)) {
            let error = (number(&found["logprob"]) - number(&expected["logprob"])).abs();
            assert!(error < 0.06, "{name} is off by {error}");
        }
    }
}

#[test]
fn the_mtp_block_drafts_from_a_restored_prompt_as_from_one_in_memory() {
    let prompt = tokens(0, PROMPT_TOKENS);
    let flags = format!("{EAGER} --spec-type draft-mtp");
    for name in ["qwen35moe", "glm4moe"] {
        let reference = Reference::named(name);
        let sandbox = Sandbox::new(&with_few_words(Model::recorded(name)));
        let drafts = |server: &Server| {
            let more = json!({ "logit_bias": FEW_WORDS.map(|word| (word, 100)), "seed": 1 });
            let answer = server.post(COMPLETIONS, &with(completion(&prompt, 40), more)).json();
            settle(server);
            ["cache_n", "draft_n", "draft_n_accepted"].map(|key| number(&answer["timings"][key]))
        };
        let [_, drafted, accepted] = drafts(&start(&sandbox, &flags));
        assert!(accepted > 0.0, "{name}");
        let server = start(&sandbox, &flags);
        assert_eq!(drafts(&server), [RESTORED_TOKENS as f64, drafted, accepted], "{name}");
        let error = ask(&server, &prompt).error(&sandbox);
        assert!(error <= reference.tolerance().into(), "{name} is off by {error}");
    }
}

#[test]
fn a_prompt_survives_sleep_and_the_metrics_show_it() {
    let reference = Reference::named("qwen35moe");
    let sandbox = reference.sandbox();
    let mut server = start(&sandbox, "--sleep-idle-seconds 0.05");
    let prompt = tokens(0, PROMPT_TOKENS);
    ask(&server, &prompt);
    wait_until("it sleeps", || server.get("/health").json()["state"] == "sleeping");
    let bytes: usize = contents(&sandbox).values().map(Vec::len).sum();
    assert_eq!(server.metric("disk_cache_written_bytes_total"), bytes as f64);

    check_restored(&reference, &sandbox, &ask(&server, &prompt), "after sleep");
    server.wait_for_metric("disk_cache_hits_total", 1);
    server.wait_for_metric("disk_cache_restored_tokens_total", RESTORED_TOKENS as u64);
    server.wait_for_metric("disk_cache_read_bytes_total", bytes as u64);
    server.process.wait_for("sleeping");
}

#[test]
fn a_server_that_is_told_to_stop_writes_what_is_left() {
    let sandbox = Sandbox::new(&Model::recorded("qwen35moe"));
    let server = start(&sandbox, "");
    settle(&server);
    // While another holds the folder's lock, nothing can be written.
    let lock = std::fs::File::open(sandbox.path(FOLDER).join("lock")).unwrap();
    lock.lock().unwrap();
    let prompt = tokens(0, PROMPT_TOKENS);
    ask(&server, &prompt);
    server.process.signal(Signal::Terminate);
    assert!(entries(&sandbox).is_empty());
    drop(lock);
    assert!(server.process.finish().0.success());
    assert_eq!(ask_new_server(&sandbox, "", &prompt).cached, RESTORED_TOKENS);
}

#[test]
fn nothing_is_written_without_the_flag_and_a_request_can_opt_out() {
    let model = Model::recorded("gemma4");
    let sandbox = Sandbox::new(&model);
    let prompt = tokens(0, PROMPT_TOKENS);
    ask(&Server::start(&sandbox, "-c 512"), &prompt);
    assert!(!sandbox.path(FOLDER).exists());

    let uncached = |server: &Server, prompt: &[u32]| {
        let answer =
            server.post(COMPLETIONS, &with(completion(prompt, 4), json!({ "cache_prompt": false }))).json();
        settle(server);
        assert_eq!(answer["timings"]["cache_n"], 0);
    };
    // The private prompt fills the pool and the only ring. No trace of it may be in the entries of the next prompt.
    let server = start(&sandbox, "-np 1 --cache-ram 0");
    uncached(&server, &tokens(1, 500));
    assert!(entries(&sandbox).is_empty());
    ask(&server, &prompt);
    settle(&server);
    let untouched = Sandbox::new(&model);
    ask_new_server(&untouched, "-np 1", &prompt);
    assert!(entries(&sandbox).len() == 2 && contents(&sandbox) == contents(&untouched));

    let server = start(&sandbox, "");
    uncached(&server, &prompt);
    assert_eq!(server.metric("disk_cache_read_bytes_total"), 0.0);
}

#[test]
fn the_plan_counts_the_buffers_and_shows_the_cap() {
    let sandbox = Sandbox::new(&Model::recorded("qwen35moe"));
    let plan = |flags: &str| sandbox.on_model(&format!("plan {flags}")).succeeds().stdout;
    assert_mentions(&plan("--cache-disk 2048"), &["disk buffers", "2.00 GiB  at most"]);
    assert!(!plan("--cache-disk 0").contains("disk buffers") && !sandbox.path(FOLDER).exists());
}
