//! Drafts for several requests at once, on every architecture.

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, Server, chat, completion, with};
use crate::speculation::heads::{has_head, sidecar};
use crate::speculation::{EAGER, FEW_WORDS, with_few_words};
use crate::support::model::Model;
use crate::support::number;
use crate::support::reference::Reference;
use crate::support::sandbox::{Sandbox, VOCABULARY};

/// The flags with which the model's own drafters draft.
fn own_drafts(reference: &Reference) -> String {
    let head = "--spec-type draft-mtp,ngram-mod --spec-ngram-mod-n-match 4";
    match sidecar(&reference.name) {
        Some(_) => format!("{head} -md mtp.gguf"),
        None if has_head(&reference.name) => head.into(),
        None => "--spec-type ngram-mod".into(),
    }
}

/// Answers a greedy and a sampled request together, and checks each token against the logits of a plain pass.
fn check(reference: &Reference, sandbox: &Sandbox, drafts: &str, prompt_tokens: usize, answer_tokens: i64) {
    let name = &reference.name;
    let tolerance = f64::from(reference.tolerance());
    let server = Server::start(sandbox, &format!("-np 2 -c 1024 {EAGER} {drafts}"));
    let answers = std::thread::scope(|scope| {
        let ask = |temperature: usize| {
            let word = |at: usize| FEW_WORDS[(at * at / 7 + at / 5 + temperature) % FEW_WORDS.len()];
            let prompt: Vec<_> = (0..prompt_tokens).map(word).collect();
            let client = server.client.clone();
            let more = json!({
                "logit_bias": FEW_WORDS.map(|word| (word, 100)), "logprobs": 0, "temperature": 2 * temperature, "seed": 1
            });
            scope.spawn(move || {
                (client.post(COMPLETIONS, &with(completion(&prompt, answer_tokens), more)).json(), prompt)
            })
        };
        [0, 1].map(ask).map(|thread| thread.join().unwrap())
    });
    let total = |key: &str| answers.iter().map(|answer| number(&answer.0["timings"][key])).sum::<f64>();
    let drafted = total("draft_n");
    let accepted = total("draft_n_accepted");
    assert!(0.0 < accepted && accepted < drafted, "{name}: {accepted} of {drafted}");
    server.wait_for_metric("drafted_tokens_total", drafted as u64);
    server.wait_for_metric("accepted_tokens_total", accepted as u64);

    for (is_greedy, (answer, prompt)) in [true, false].into_iter().zip(&answers) {
        let chosen = answer["choices"][0]["logprobs"]["content"].as_array().unwrap();
        assert_eq!(chosen.len() as i64, answer_tokens);
        let tokens: Vec<_> = chosen.iter().map(|token| number(&token["id"]) as u32).collect();
        sandbox.write_tokens(&[&prompt[..], &tokens].concat());
        let logits: Vec<f64> =
            sandbox.logits("-dev none").into_iter().map(|bits| f32::from_bits(bits).into()).collect();
        assert_eq!(logits.len(), (prompt.len() + tokens.len()) * VOCABULARY);
        let rows = logits.chunks(VOCABULARY).skip(prompt.len() - 1);
        let is_right = |((row, token), chosen): &((&[f64], u32), &Value)| {
            let logit = row[*token as usize];
            let logprob = logit - row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
            let is_best = FEW_WORDS.iter().all(|&word| row[word as usize] <= logit + tolerance);
            (logprob - number(&chosen["logprob"])).abs() <= tolerance && (is_best || !is_greedy)
        };
        let wrong: Vec<_> =
            rows.zip(tokens).zip(chosen).filter(|token| !is_right(token)).map(|token| token.1).collect();
        assert!(wrong.is_empty(), "{name}: {wrong:?}");
    }
}

fn sandbox_of(reference: &Reference) -> Sandbox {
    // These tokens could meet a near-tie in a router, which passes of different sizes would decide differently.
    let model = reference.model.clone().with_all_experts_used();
    let sandbox = Sandbox::new(&if has_head(&reference.name) { with_few_words(model) } else { model });
    if let Some(sidecar) = sidecar(&reference.name) {
        sidecar.write(&sandbox.path("mtp.gguf"));
    }
    sandbox
}

#[test]
fn every_architecture_takes_a_wrong_draft_back() {
    // The answer crosses into a third page, where a window's ring wraps around.
    for reference in &Reference::recorded() {
        check(reference, &sandbox_of(reference), &own_drafts(reference), 230, 64);
    }
}

#[test]
fn so_do_recurrent_and_windowed_ones_on_two_cards() {
    let names = ["qwen35moe", "gemma4", "kimi-linear", "deepseek4", "qwen4exp", "nemotron_h_moe", "lfm2moe"];
    for reference in Reference::recorded().iter().filter(|each| names.contains(&&*each.name)) {
        let Some(sandbox) = sandbox_of(reference).with_fake_cards("64M,32M") else { return };
        check(reference, &sandbox, &own_drafts(reference), 30, 24);
    }
}

#[test]
fn a_draft_model_drafts_for_several_requests_at_once() {
    let reference = Reference::named("glm4moe");
    let sandbox = sandbox_of(&reference);
    for name in ["llama", "qwen35moe"] {
        with_few_words(Model::recorded(name)).write(&sandbox.path("draft.gguf"));
        check(&reference, &sandbox, "-md draft.gguf", 300, 48);
    }
    let Some(sandbox) = sandbox.with_fake_cards("64M") else { return };
    check(&reference, &sandbox, "-md draft.gguf", 30, 24);
}

#[test]
fn schemas_stop_strings_and_budgets_hold_within_a_draft() {
    let sandbox = Sandbox::new(&with_few_words(Model::recorded("qwen35moe")));
    sandbox.write("template", "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}");
    let answers = |flags: &str| {
        let server = Server::start(&sandbox, &format!("--chat-template-file template -n 90 {flags}"));
        let words =
            server.post("/detokenize", &json!({ "tokens": [41, 41, 42, 40] })).json()["content"].take();
        let schema =
            json!({ "type": "array", "items": { "enum": [words, "b"] }, "minItems": 6, "maxItems": 6 });
        let thinking = json!({ "enable_thinking": true });
        [
            json!({ "json_schema": schema, "reasoning_budget_tokens": 5 }),
            json!({ "stop": words, "presence_penalty": 0.5 }),
            json!({ "chat_template_kwargs": thinking, "reasoning_budget_tokens": 33 }),
        ]
        .map(|more| {
            let sampled =
                json!({ "temperature": 3, "seed": 2, "logit_bias": FEW_WORDS.map(|word| (word, 100)) });
            server.post(CHAT, &chat(with(sampled, more))).json()
        })
    };
    let plain = answers("");
    let drafted = answers(&format!("--spec-type draft-mtp,ngram-mod {EAGER}"));
    for (plain, drafted) in plain.iter().zip(&drafted) {
        assert!(plain["choices"].is_array() && plain["usage"].is_object());
        assert_eq!([&drafted["choices"], &drafted["usage"]], [&plain["choices"], &plain["usage"]]);
        assert!(
            number(&drafted["timings"]["draft_n_accepted"]) > 0.0 && plain["timings"]["draft_n"].is_null()
        );
    }
    let [schema, stop, budget] = drafted.map(|mut answer| answer["choices"][0].take());
    assert_eq!([&schema["finish_reason"], &stop["finish_reason"]], ["stop"; 2], "{schema} {stop}");
    assert_eq!(budget["message"]["reasoning_content"].as_str().unwrap().len(), 33, "{budget}");
}
