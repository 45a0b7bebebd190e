//! The flags for RoPE and for the KV cache's types give what they give in llama.cpp.

use serde::Deserialize;

use crate::support::assert_mentions;
use crate::support::model::{Model, project_path};
use crate::support::sandbox::{Sandbox, VOCABULARY, differences, words};

/// What `scripts/record_options.py` wrote. Each case has the logits of the last token.
#[derive(Deserialize)]
struct Recording {
    tokens: Vec<u32>,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    model: String,
    overrides: String,
    flags: String,
}

/// Calls `check` with each case whose flags start so, and with how far the logits are from llama.cpp's: with those flags,
/// and without them.
fn check_cases(start: &str, check: impl Fn(&str, f32, f32) -> bool) {
    let read = |name: &str| std::fs::read(project_path("tests/data/options").join(name)).unwrap();
    let Recording { tokens, cases } = serde_json::from_slice(&read("cases.json")).unwrap();
    let logits = words(&read("logits.f32"));
    let mut outcomes = Vec::new();
    for (case, expected) in cases.iter().zip(logits.chunks(VOCABULARY)) {
        let Case { model, overrides, flags } = case;
        if flags.starts_with(start) {
            let sandbox = Sandbox::new(&Model::recorded(model).dequantized());
            sandbox.write_tokens(&tokens);
            let [error, change] = [flags, ""].map(|flags| {
                let found = sandbox.logits(&format!("-ub 47 {overrides} {flags}"));
                differences(&found[found.len() - VOCABULARY..], expected)[0]
            });
            outcomes.push((check(flags, error, change), format!("{model} {flags}: {error} and {change}")));
        }
    }
    eprintln!("{outcomes:#?}");
    assert!(!outcomes.is_empty() && outcomes.iter().all(|(passed, _)| *passed), "{outcomes:#?}");
}

#[test]
fn the_flags_for_rope_mean_what_they_do_in_llama_cpp() {
    check_cases("--rope", |_, error, change| error < 0.02 && change > 0.1);
}

#[test]
fn a_cache_in_q4_0_or_bf16_is_rounded_as_in_llama_cpp() {
    // llama.cpp also rounds the queries, so that some values of later blocks get the next code.
    check_cases(
        "-ctk",
        |flags, error, change| if flags.contains("q4_0") { error < change / 2.0 } else { error < 0.02 },
    );
}

#[test]
fn a_scaled_context_may_be_longer_than_the_trained_one() {
    let sandbox = Sandbox::new(&Model::recorded("qwen3moe"));
    let notices = |flags: &str| sandbox.generate(flags).succeeds().stderr;
    assert_mentions(&notices("-c 2048"), &["longer than the 512"]);
    assert!(!notices("-c 2048 --rope-scaling yarn LLAMA_ARG_ROPE_SCALE=4").contains("longer than"));
    assert_mentions(&notices("-c 2048 --rope-freq-scale 0.5"), &["longer than the 1024"]);
    let unset =
        "--rope-freq-base 0 --rope-freq-scale 0 --yarn-orig-ctx 0 --yarn-ext-factor -1 --yarn-beta-fast -1";
    assert!(sandbox.logits(unset) == sandbox.logits(""));
    let refusal =
        sandbox.generate("--rope-scale inf --rope-freq-base 1 --rope-scaling ntk").exits_with(2).stderr;
    assert_mentions(&refusal, &["--rope-scale inf (", "above 1", "linear or yarn"]);
}
