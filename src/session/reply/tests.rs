//! Replies from scripted and random logits.

mod constrained;
mod gbnf;
mod limits;
mod real;
mod schemas;

use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::engine::sampling::Sampling;
use crate::error::Kind;
use crate::gguf::{Gguf, Metadata, Strings};
use crate::session::{RequestOptions, ToolChoice};
use crate::text::Special;
use crate::text::reply::Format;
use crate::text::reply::samples::recorded;

/// The test models' 320 tokens, among which are the control tokens `<s>` and `<|user|>`.
fn tiny_vocabulary() -> Metadata {
    let header = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/models/qwen3moe/header.gguf");
    let padded = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&padded, std::fs::read(header).unwrap()).unwrap();
    padded.as_file().set_len(1 << 26).unwrap();
    Gguf::open(padded.path()).unwrap().metadata
}

/// With `has_tags`, each tag of the format is one more control token; without, it takes several tokens.
fn factory(format: &str, has_tags: bool) -> ReplyFactory {
    let format = Format::named(format);
    let mut metadata = tiny_vocabulary();
    if has_tags {
        let mut tokens = metadata.require::<&Strings>("tokenizer.ggml.tokens").unwrap().clone();
        let mut kinds: Vec<u32> = metadata.require("tokenizer.ggml.token_type").unwrap();
        // The tokenizer recognizes gpt-oss's vocabulary by the last two, and then `<|end|>` ends no reply.
        let markers = [format.prose_markers(), format.call_markers(), vec!["<|call|><|return|>"]];
        let markers = markers.concat().join(" ");
        for tag in regex_automata::meta::Regex::new(r"\]<\]minimax\[>\[|<[^<> ]+>|\[[A-Z_/]+\]")
            .unwrap()
            .find_iter(&markers)
        {
            let tag = markers[tag.range()].as_bytes();
            if tokens.iter().all(|token| token != tag) {
                tokens.push(tag);
                kinds.push(3);
            }
        }
        metadata.set("tokenizer.ggml.tokens", tokens);
        metadata.set("tokenizer.ggml.token_type", &kinds[..]);
    }
    let tokenizer = Arc::new(Tokenizer::from_metadata(&metadata).unwrap());
    ReplyFactory::new(tokenizer.clone(), &format.template(), tokenizer.len()).unwrap()
}

fn chat(prompt: &str) -> Option<ChatText<'_>> {
    Some(ChatText { prompt, prefill: "" })
}

fn greedy() -> RequestOptions {
    let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
    RequestOptions { sampling, max_tokens: 2000, ..RequestOptions::default() }
}

#[derive(Debug, Default)]
struct Outcome {
    reasoning: String,
    content: String,
    names: Vec<String>,
    arguments: Vec<Value>,
    logprobs: Vec<Event>,
    finish: Option<FinishReason>,
    /// The tokens that were fed back to the model, which the last is not.
    tokens: Vec<u32>,
    count: usize,
}

/// Runs a reply to its end. `model` gives the logits after the tokens so far.
fn run(mut reply: Reply, mut model: impl FnMut(&[u32]) -> Vec<f32>) -> Outcome {
    let mut outcome = Outcome::default();
    let mut events = Vec::new();
    while outcome.finish.is_none() {
        match reply.advance(Logits::All(&model(&outcome.tokens)), &mut events).unwrap() {
            Next::Token(token) => outcome.tokens.push(token),
            Next::End(finish) => outcome.finish = Some(finish),
        }
    }
    let mut streamed = ToolCall::default();
    for event in events {
        match event {
            Event::Reasoning(text) => outcome.reasoning += &text,
            Event::Content(text) => outcome.content += &text,
            Event::ToolCallStart { id, name } => streamed = ToolCall { id, name, arguments: String::new() },
            Event::ToolCallArguments(text) => streamed.arguments += &text,
            Event::ToolCall(call) => {
                assert_eq!(call, streamed);
                outcome.names.push(call.name);
                outcome.arguments.push(serde_json::from_str(&call.arguments).unwrap());
            }
            Event::Progress(_) | Event::Token(_) => {}
            Event::Logprobs { .. } => outcome.logprobs.push(event),
        }
    }
    Outcome { count: reply.generated_tokens(), ..outcome }
}

impl ReplyFactory {
    fn ids(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode(text, Special::Parse).unwrap()
    }

    /// The logits of a model that wants this token, or else to end.
    fn wanting(&self, token: Option<&u32>) -> Vec<f32> {
        let mut logits = vec![0.0; self.vocabulary];
        logits[*token.unwrap_or(&self.tokenizer.end_tokens()[0]) as usize] = 9.0;
        logits
    }

    fn follow(&self, options: RequestOptions, prompt: &str, script: &[u32]) -> Outcome {
        self.follow_prompt(options, Some(prompt), script)
    }

    /// Without `chat_text`, the reply is raw text.
    fn follow_prompt(&self, options: RequestOptions, chat_text: Option<&str>, script: &[u32]) -> Outcome {
        run(self.start(options, &[], chat_text.and_then(chat)).unwrap(), |tokens| {
            self.wanting(script.get(tokens.len()))
        })
    }

    fn say(&self, options: RequestOptions, text: &str) -> Outcome {
        self.follow(options, "", &self.ids(text))
    }

    fn refusal(&self, options: RequestOptions) -> String {
        match self.start(options, &[], chat("")) {
            Err(error) if error.kind() == Kind::Input => error.to_string(),
            other => panic!("expected a refusal, not {:?}", other.err()),
        }
    }
}

#[test]
fn markers_may_be_control_tokens_or_plain_text() {
    let recorded = recorded();
    assert!(!recorded.samples.is_empty());
    for (sample, has_tags) in recorded.samples.iter().flat_map(|sample| [(sample, false), (sample, true)]) {
        let factory = factory(&sample.format, has_tags);
        let options = RequestOptions { tools: vec![recorded.tool.clone()], ..greedy() };
        let found = factory.follow(options, &sample.prompt, &factory.ids(&sample.text));
        let finish = if sample.arguments.is_empty() { FinishReason::End } else { FinishReason::ToolCalls };
        assert_eq!(
            (&found.reasoning, &found.content, &found.arguments, found.finish),
            (&sample.reasoning, &sample.content, &sample.arguments, Some(finish)),
            "{}",
            sample.template
        );
    }
}

#[test]
fn other_control_tokens_do_not_show() {
    let factory = factory("Granite 3", true);
    assert_eq!(factory.say(greedy(), "a<s>b<|tool_call|>c").content, "abc");
    let raw = factory.follow_prompt(greedy(), None, &factory.ids("<think>a</think> b"));
    assert_eq!((&*raw.reasoning, &*raw.content), ("", "a b"));
}

#[test]
fn tool_choice_and_parallel_calls_limit_what_is_parsed() {
    let factory = factory("Hermes", false);
    let call = r#"<tool_call>{"name": "write"}</tool_call>"#;
    let options = RequestOptions { tools: vec![recorded().tool], ..greedy() };
    let none = factory.say(RequestOptions { tool_choice: ToolChoice::None, ..options.clone() }, call);
    assert_eq!((&*none.content, none.finish), (call, Some(FinishReason::End)));
    let one = factory.say(RequestOptions { parallel_tool_calls: false, ..options }, &call.repeat(2));
    assert_eq!(
        (one.names.len(), one.count, one.finish),
        (1, factory.ids(call).len(), Some(FinishReason::ToolCalls))
    );
}

#[test]
fn the_limit_may_cut_a_character_or_allow_nothing() {
    let factory = factory("Hermes", false);
    for (max_tokens, text, count, finish) in [
        (0, "", 0, FinishReason::Length),
        (3, "a\u{FFFD}", 3, FinishReason::Length),
        (5, "a🦀", 5, FinishReason::Length),
        (9, "a🦀", 6, FinishReason::End),
    ] {
        let found = factory.say(RequestOptions { max_tokens, ..greedy() }, "a🦀");
        assert_eq!((&*found.content, found.count, found.finish), (text, count, Some(finish)));
    }
    let lone = [factory.ids("é")[1], factory.ids("a")[0]];
    assert_eq!(factory.follow(greedy(), "", &lone).content, "\u{FFFD}a");
    let endless = factory.say(RequestOptions { max_tokens: 4, ignore_eos: true, ..greedy() }, "");
    assert_eq!((endless.count, endless.finish), (4, Some(FinishReason::Length)));
}

#[test]
fn stop_strings_end_the_content_only() {
    let factory = factory("Hermes", false);
    let options = RequestOptions { stops: vec!["XYZ".into()], ..greedy() };
    let found = factory.say(options.clone(), "<think>XYZ</think>aXYZb");
    assert_eq!((&*found.reasoning, &*found.content), ("XYZ", "a"));
    assert_eq!(found.finish, Some(FinishReason::Stop("XYZ".into())));
    assert_eq!(factory.say(options.clone(), "aXY").content, "aXY");

    let mut reply = factory.start(options, &[], chat("")).unwrap();
    let mut events = Vec::new();
    reply.advance(Logits::All(&factory.wanting(factory.ids("X").first())), &mut events).unwrap();
    assert_eq!(events, []);
    reply.cut_short(&mut events);
    assert_eq!(events, [Event::Content("X".into())]);
}

#[test]
fn a_bias_changes_the_choice_but_not_the_logprobs() {
    let factory = factory("Hermes", false);
    let options =
        RequestOptions { logit_bias: vec![(70, 5.0)], logprobs: Some(2), max_tokens: 1, ..greedy() };
    let mut logits = vec![f32::NEG_INFINITY; 320];
    logits[70..73].copy_from_slice(&[1f32, 6.0, 3.0].map(|weight| 100.0 + weight.ln()));
    let found = run(factory.start(options, &[], chat("")).unwrap(), |_| logits.clone());
    let [Event::Logprobs { chosen, best }] = &found.logprobs[..] else { panic!("{found:?}") };
    assert_eq!(best.len(), 2);
    for (found, (token, share)) in
        [*chosen, best[0], best[1]].into_iter().zip([(70, 0.1), (71, 0.6), (72, 0.3)])
    {
        assert!(found.0 == token && (found.1.exp() - share).abs() < 1e-4, "{found:?}");
    }
    assert!(factory.refusal(RequestOptions { logit_bias: vec![(320, 1.0)], ..greedy() }).contains("320"));
}

#[test]
fn the_budget_closes_the_reasoning() {
    for (format, has_tags) in Format::all().flat_map(|format| [(format, false), (format, true)]) {
        let factory = factory(format.name, has_tags);
        let opener = factory.ids(format.thinking[0]);
        let letter = factory.ids("7");
        for (budget, prompt, schema) in
            [(0, format.thinking[0], None), (3, "", None), (3, "", Some(json!({})))]
        {
            let options = RequestOptions {
                reasoning_budget: Some(budget),
                reasoning_budget_message: "Enough.".into(),
                max_tokens: 120,
                schema,
                ..greedy()
            };
            let start = if prompt.is_empty() { &opener[..] } else { &[] };
            let found = factory.follow(options, prompt, &[start, &letter.repeat(120)].concat());
            assert_eq!(found.reasoning, "7".repeat(budget) + "Enough.", "{}", format.name);
            assert!(found.content.starts_with("777"), "{}: {found:?}", format.name);
        }
    }
}

#[test]
fn a_prefill_is_continued_in_its_channel() {
    for format in Format::all() {
        let factory = factory(format.name, true);
        let open = format.thinking[0];
        let close = format.end_of_thinking(false);
        // Markers in the user's text mean nothing.
        let prompt = format!("{close} and {open} are markers.\nassistant\n");
        let answer = |prefill: &str, options: RequestOptions, text: &str| {
            let reply = factory.start(options, &[], Some(ChatText { prompt: &prompt, prefill })).unwrap();
            let script = factory.ids(text);
            run(reply, |tokens| factory.wanting(script.get(tokens.len())))
        };
        let schema = json!({"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2});
        for (prefill, schema, text, reasoning, content) in [
            (format!("{open}I"), None, format!(" see.{close}Yes"), " see.", "Yes"),
            (format!("{open}I see.{close}"), None, "Yes".into(), "", "Yes"),
            (format!("{open}I see.{close}Say {open} to"), None, " think".into(), "", " think"),
            ("Well".into(), None, ", yes".into(), "", ", yes"),
            (format!("{open}I"), Some(&schema), format!(" see.{close}[1,2]"), " see.", "[1,2]"),
            (format!("{open}I see.{close}[1,"), Some(&schema), " 2]".into(), "", " 2]"),
            (format!("{open}I see.{close}Here:"), Some(&schema), "[1,2]".into(), "", "[1,2]"),
        ] {
            let found = answer(&prefill, RequestOptions { schema: schema.cloned(), ..greedy() }, &text);
            assert_eq!(
                (&*found.reasoning, &*found.content),
                (reasoning, content),
                "{}: {prefill}",
                format.name
            );
        }
        let tools = vec![json!({"function": {"name": "f"}})];
        let required = RequestOptions { tools, tool_choice: ToolChoice::Named("f".into()), ..greedy() };
        for prefill in [format!("{open}Hm.{}", format.thinking[1]), format!("{open}Hm.{close}I will")] {
            let found = answer(&prefill, required.clone(), "");
            assert_eq!(
                (&*found.content, &found.names[..]),
                ("", &["f".to_owned()][..]),
                "{}: {prefill}",
                format.name
            );
        }
    }
}

#[test]
fn the_budget_cuts_no_character() {
    let options = RequestOptions { reasoning_budget: Some(2), ..greedy() };
    assert_eq!(factory("Hermes", true).say(options, "<think>🦀🦀").reasoning, "🦀");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn any_tokens_give_the_text_of_their_bytes(script in vec(6..320u32, 0..60), is_chat: bool) {
        let factory = factory("Hermes", false);
        let bytes = Vec::from_iter(script.iter().flat_map(|&token| factory.tokenizer.piece(token)).copied());
        let found = factory.follow_prompt(greedy(), is_chat.then_some(""), &script);
        prop_assert_eq!(found.content, String::from_utf8_lossy(&bytes));
    }
}
