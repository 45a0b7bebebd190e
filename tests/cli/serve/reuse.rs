//! Reused prompts and shared batches give the probabilities of a cold run of one sequence.

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, Client, Server, chat, completion, tokens, with};
use crate::support::model::Model;
use crate::support::number;
use crate::support::reference::Reference;
use crate::support::sandbox::{Sandbox, VOCABULARY};

const ANSWER_TOKENS: usize = 4;

pub struct Answer {
    /// The prompt, and what was generated.
    pub tokens: Vec<u32>,
    pub cached: usize,
    pub logprobs: Vec<Value>,
}

pub fn ask(client: &Client, prompt: &[u32]) -> Answer {
    let answer = client
        .post(COMPLETIONS, &with(completion(prompt, ANSWER_TOKENS as i64), json!({ "logprobs": 8 })))
        .json();
    let logprobs = answer["choices"][0]["logprobs"]["content"].as_array().unwrap().clone();
    assert_eq!(logprobs.len(), ANSWER_TOKENS);
    let tokens =
        prompt.iter().copied().chain(logprobs.iter().map(|token| number(&token["id"]) as u32)).collect();
    Answer {
        tokens,
        cached: number(&answer["usage"]["prompt_tokens_details"]["cached_tokens"]) as usize,
        logprobs,
    }
}

impl Answer {
    /// The largest difference from what `preheat logits` gives on the CPU.
    pub fn error(&self, sandbox: &Sandbox) -> f64 {
        sandbox.write_tokens(&self.tokens[..self.tokens.len() - 1]);
        let logits: Vec<_> =
            sandbox.logits("-dev none -t 1").into_iter().map(|bits| f32::from_bits(bits) as f64).collect();
        assert_eq!(logits.len(), (self.tokens.len() - 1) * VOCABULARY);
        let rows = logits.chunks(VOCABULARY).rev().zip(self.logprobs.iter().rev());
        let errors = rows.flat_map(|(row, token)| {
            let total = row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
            let error = move |best: &Value| {
                (row[number(&best["id"]) as usize] - total - number(&best["logprob"])).abs()
            };
            let best = token["top_logprobs"].as_array().unwrap();
            assert_eq!(best.len(), 8);
            best.iter().map(error)
        });
        errors.max_by(f64::total_cmp).unwrap()
    }
}

fn check(reference: &Reference, sandbox: &Sandbox, cards: usize) {
    let flags = if cards > 0 { "-ts 1,1" } else { "" };
    let server = Server::start(sandbox, &format!("-c 256 -np 3 --cache-ram 64 {flags}"));
    let client = &server.client;
    let name = &reference.name;
    // This prompt is longer than one page of the KV cache.
    let first = ask(client, &tokens(0, 140));
    let next_turn = ask(client, &[first.tokens.clone(), tokens(1, 5)].concat());
    let other_end = ask(client, &[tokens(0, 135), tokens(2, 5)].concat());
    assert!(first.cached == 0 && next_turn.cached >= 143 && other_end.cached >= 132, "{name}");

    // Alone, each request would take a batch for each token, so fewer batches show that they shared some.
    let together = (1..50).find_map(|round| {
        let before = client.metric("batches_total");
        let answers = std::thread::scope(|scope| {
            let threads =
                [3, 4, 5].map(|seed| scope.spawn(move || ask(client, &tokens(3 * round + seed, seed))));
            threads.map(|thread| thread.join().unwrap())
        });
        client.wait_for_metric("requests_running", 0);
        (client.metric("batches_total") - before < 3.0 * ANSWER_TOKENS as f64).then_some(answers)
    });
    // Each takes a page, so that the first prompts have to come back from the cache.
    for token in 10..18 {
        client.post(COMPLETIONS, &completion(&[token], 1)).json();
    }
    assert!(client.metric("prompt_cache_bytes") > 0.0, "{name}: nothing was pushed out of the pool");
    let again = ask(client, &next_turn.tokens);
    assert!(again.cached >= 140, "{name}: {}", again.cached);

    let together = together.expect("some requests share a batch");
    for (index, answer) in [first, next_turn, other_end, again].iter().chain(&together).enumerate() {
        let error = answer.error(sandbox);
        assert!(error <= reference.tolerance().into(), "{name}: answer {index} is off by {error}");
    }
    let plan = &client.get("/props").json()["plan"];
    let busy_cards = plan["gpus"].as_array().unwrap().iter().filter(|gpu| gpu["layers"] != json!([]));
    assert_eq!(busy_cards.count(), cards, "{name}: {plan}");
}

pub fn references() -> impl Iterator<Item = Reference> {
    let is_chosen = |fixture: &Reference| {
        ["qwen35moe", "gpt-oss", "gemma4", "deepseek2-v3"]
            .iter()
            .any(|name| fixture.name.ends_with(&format!(" {name}")))
    };
    // This model has BF16 weights. With AVX-512 BF16, prefill rounds their inputs and decode does not, which decides a
    // near-tie in a router.
    let without_ties = |mut reference: Reference| {
        if reference.name == "qwen3moe-mixed" {
            reference.model = reference.model.with_all_experts_used();
        }
        reference
    };
    let fixtures = Reference::fixtures().into_iter().filter(is_chosen);
    Reference::recorded().into_iter().map(without_ties).chain(fixtures)
}

#[test]
fn on_the_cpu() {
    for reference in references() {
        check(&reference, &reference.sandbox(), 0);
    }
}

#[test]
fn on_two_cards() {
    crate::only_if_thorough!();
    for reference in references() {
        let Some(sandbox) = reference.sandbox().with_fake_cards("64M,64M") else { return };
        let has_ties = reference.model.expert_count() > 0;
        check(&reference, &if has_ties { sandbox.without_tensor_cores() } else { sandbox }, 2);
    }
}

#[test]
fn a_recurrent_model_resumes_after_the_system_part_and_before_the_last_message() {
    let sandbox = Sandbox::new(&Model::recorded("qwen35moe"));
    sandbox
        .write("template", "{% for message in messages %}<|user|>{{ message.content }}{% endfor %}<|user|>");
    let cached = |server: &Server, texts: &[&str]| {
        let roles = ["system", "user", "assistant", "user"].iter().zip(texts);
        let messages: Vec<_> =
            roles.map(|(role, text)| json!({ "role": role, "content": text.repeat(30) })).collect();
        let answer = server.post(CHAT, &chat(json!({ "messages": messages, "max_tokens": 1 }))).json();
        (number(&answer["timings"]["cache_n"]), answer["choices"].clone())
    };
    // Each message is a control token and 30 others.
    let chats: [&[&str]; 3] = [&["1", "2", "3", "4"], &["1", "2", "3", "5"], &["1", "6"]];
    let server = Server::start(&sandbox, "--chat-template-file template");
    let reused = chats.map(|texts| cached(&server, texts));
    assert_eq!(reused.each_ref().map(|answer| answer.0), [0.0, 94.0, 32.0]);

    // A state that is larger than the cache is not saved, and the answers are the same.
    let server = Server::start(&sandbox, "--chat-template-file template --cache-ram 8K");
    assert_eq!(chats.map(|texts| cached(&server, texts)), reused.map(|answer| (0.0, answer.1)));
    assert_eq!(server.metric("prompt_cache_bytes"), 0.0);
}

#[test]
fn without_the_cache_a_seeded_request_is_the_same_whatever_came_before() {
    let sandbox = Sandbox::new(&Model::recorded("qwen35moe"));
    let server = Server::start(&sandbox, "-c 256 -np 2");
    let prompt = tokens(0, 140);
    let ask = |cache_prompt: bool| {
        let more = json!({ "temperature": 1.5, "seed": 7, "logprobs": 2, "cache_prompt": cache_prompt });
        let mut answer = server.post(COMPLETIONS, &with(completion(&prompt, 8), more)).json();
        (number(&answer["timings"]["cache_n"]), answer["choices"].take())
    };
    let first = ask(false);
    assert_eq!(first.0, 0.0);
    assert!(ask(true).0 > 0.0);
    server.post(COMPLETIONS, &completion(&[&prompt[..70], &tokens(1, 30)].concat(), 1)).json();
    assert_eq!(ask(false), first);
}

#[test]
fn echo_scores_each_token_of_each_prompt_as_a_cold_run_does() {
    let reference = Reference::named("qwen35moe");
    let sandbox = reference.sandbox();
    // The prompts take several batches, which they share, and are in the cache by the second round.
    let server = Server::start(&sandbox, "-c 256 -np 2 -ub 32");
    let prompts = [tokens(0, 70), tokens(1, 9)];
    for max_tokens in [0, 1] {
        let more = json!({ "prompt": prompts, "echo": true, "logprobs": 8 });
        let answer = server.post(COMPLETIONS, &with(completion(&[], max_tokens), more)).json();
        for (index, prompt) in prompts.iter().enumerate() {
            let lists = &answer["choices"][index]["logprobs"];
            let all = lists["content"].as_array().unwrap();
            let tokens: Vec<_> = all.iter().map(|token| number(&token["id"]) as u32).collect();
            assert!(tokens.starts_with(prompt) && tokens.len() == prompt.len() + max_tokens as usize);
            assert!(lists["token_logprobs"][0].is_null() && lists["top_logprobs"][0].is_null());

            // Each token takes the place of its likeliest alternative, so that its own score is checked too.
            let mut logprobs = all[1..].to_vec();
            for (token, score) in logprobs.iter_mut().zip(&lists["token_logprobs"].as_array().unwrap()[1..]) {
                token["top_logprobs"][0] = json!({ "id": token["id"], "logprob": score });
            }
            let error = Answer { tokens, cached: 0, logprobs }.error(&sandbox);
            assert!(error <= reference.tolerance().into(), "prompt {index} is off by {error}");
        }
    }
}
