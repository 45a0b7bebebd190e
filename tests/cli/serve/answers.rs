//! What the routes say, on models that recite a given answer.

use preheat::unstable::{Gguf, TensorSpec, TensorType};
use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, MESSAGES, Server, chat, streamed, with};
use crate::support::generated::Shape;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::{assert_mentions, number};

const TEMPLATE: &str = "{% if tools %}<tool_call>{{ tools | map(attribute='function.name') | join }}{% endif %}\
    {% for message in messages %}<|user|>{{ message.role }}:{{ message.content }}\
    {% for call in message.tool_calls %}({{ call.function.name }} {{ call.function.arguments | tojson }}){% endfor %}\
    {% endfor %}{% if add_generation_prompt %}<|user|>{% if enable_thinking %}<think>{% endif %}{% endif %}";

/// How a vocabulary of bytes spells them: those that do not print move up to 256 and on.
fn spell(bytes: &[u8]) -> String {
    let prints = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    let moved = |byte: u8| 256 + (0..byte).filter(|byte| !prints(byte)).count() as u32;
    bytes
        .iter()
        .map(|byte| char::from_u32(if prints(byte) { (*byte).into() } else { moved(*byte) }).unwrap())
        .collect()
}

/// A list of strings, read from a GGUF file that has nothing else.
fn strings(list: &[String]) -> preheat::unstable::Value {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let mut bytes =
        [&b"GGUF\x03\0\0\0"[..], &0u64.to_le_bytes(), &1u64.to_le_bytes(), &string("list")].concat();
    bytes.extend([9, 0, 0, 0, 8, 0, 0, 0].into_iter().chain((list.len() as u64).to_le_bytes()));
    bytes.extend(list.iter().flat_map(|text| string(text)));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Gguf::open(file.path()).unwrap().metadata.remove("list").unwrap()
}

/// A server whose model answers any prompt with these pieces, a token each. Its layers add nothing, each piece's
/// embedding is an axis of its own, and the head leads from that to the next.
fn reciting(pieces: &[&[u8]], flags: &str) -> (Server, Sandbox) {
    const END: usize = 1;
    let (mut model, width) = (Shape::SMALL.model(), Shape::SMALL.width as usize);
    model
        .tensors
        .iter_mut()
        .filter(|(spec, _)| spec.name.starts_with("blk."))
        .for_each(|(_, bytes)| bytes.fill(0));
    let mut all = Vec::from(["<s>", "</s>", "<|user|>", "qq"].map(String::from));
    all.extend((0..=255).map(|byte| spell(&[byte])));
    let (first, count) = (all.len(), all.len() + pieces.len());
    all.extend(pieces.iter().map(|piece| spell(piece)));
    let kinds: Vec<i32> = (0..count).map(|token| if token < 3 { 3 } else { 1 }).collect();
    model.metadata.set("tokenizer.ggml.tokens", strings(&all));
    model.metadata.set("tokenizer.ggml.merges", strings(&["q q".into()]));
    model.metadata.set("tokenizer.ggml.token_type", &kinds[..]);
    model.metadata.set("tokenizer.chat_template", TEMPLATE);
    model.metadata.remove("granitemoe.vocab_size");

    let (mut embedding, mut head) = (vec![0f32; count * width], vec![0f32; count * width]);
    (0..count).for_each(|token| embedding[token * width + (token + 1).saturating_sub(first)] = 1.0);
    (first..count).chain([END]).enumerate().for_each(|(axis, token)| head[token * width + axis] = 100.0);
    for (name, values) in [("token_embd", embedding), ("output", head), ("output_norm", vec![1.0; width])] {
        let shape =
            [width, count][..1 + usize::from(values.len() > width)].iter().map(|&size| size as u64).collect();
        let spec = TensorSpec { name: format!("{name}.weight"), kind: TensorType::F32, shape };
        model.tensors.retain(|(other, _)| other.name != spec.name);
        model.tensors.push((spec, bytemuck::cast_slice(&values).into()));
    }
    let sandbox = Sandbox::new(&model);
    (Server::start(&sandbox, flags), sandbox)
}

#[derive(Debug, Default, PartialEq)]
struct Said {
    reasoning: String,
    content: String,
    /// Each as its name and its arguments.
    calls: Vec<Value>,
}

impl Said {
    fn add_text(&mut self, reasoning: &Value, content: &Value) {
        self.reasoning += reasoning.as_str().unwrap_or_default();
        self.content += content.as_str().unwrap_or_default();
    }

    fn add_call(&mut self, name: &Value, arguments: &Value) {
        self.calls.push(json!([name, serde_json::from_str::<Value>(arguments.as_str().unwrap()).unwrap()]));
    }

    fn from_openai<'a>(messages: impl Iterator<Item = &'a Value>) -> Self {
        let mut said = Self::default();
        for message in messages {
            said.add_text(&message["reasoning_content"], &message["content"]);
            for call in message["tool_calls"].as_array().into_iter().flatten() {
                assert!(call["index"].is_null() || call["index"] == said.calls.len());
                said.add_call(&call["function"]["name"], &call["function"]["arguments"]);
            }
        }
        said
    }
}

/// Asks in both APIs, streamed and not, and checks that all four say the same. Returns that, and the two reasons.
#[track_caller]
fn ask(server: &Server, more: Value) -> (Said, [Value; 2]) {
    let tool =
        json!({ "name": "note", "parameters": { "type": "object" }, "input_schema": { "type": "object" } });
    let body = with(chat(more.clone()), json!({ "tools": [{ "type": "function", "function": tool }] }));
    let (whole, events) = (server.post(CHAT, &body).json(), server.post(CHAT, &streamed(body)).events());
    let (choice, last) = (&whole["choices"][0], events.last().unwrap());
    let said = Said::from_openai([&choice["message"]].into_iter());
    assert_eq!(Said::from_openai(events.iter().map(|event| &event["choices"][0]["delta"])), said);
    assert_eq!(last["choices"][0]["finish_reason"], choice["finish_reason"]);
    assert_eq!(last["usage"]["total_tokens"], whole["usage"]["total_tokens"]);

    let body = with(chat(more), json!({ "tools": [tool] }));
    let (message, events) =
        (server.post(MESSAGES, &body).json(), server.post(MESSAGES, &streamed(body)).events());
    let (mut blocks, mut deltas, mut open) = (Said::default(), Said::default(), &Value::Null);
    for block in message["content"].as_array().unwrap() {
        blocks.add_text(&block["thinking"], &block["text"]);
        blocks.calls.extend((block["type"] == "tool_use").then(|| json!([block["name"], block["input"]])));
    }
    for event in &events {
        let delta = &event["delta"];
        match event["type"].as_str().unwrap() {
            "content_block_start" => assert!(std::mem::replace(&mut open, event).is_null()),
            "content_block_stop" => {
                assert_eq!(std::mem::replace(&mut open, &Value::Null)["index"], event["index"])
            }
            "message_delta" => assert_eq!(delta["stop_reason"], message["stop_reason"]),
            _ if delta["type"] == "input_json_delta" => {
                deltas.add_call(&open["content_block"]["name"], &delta["partial_json"])
            }
            _ => deltas.add_text(&delta["thinking"], &delta["text"]),
        }
    }
    assert!(open.is_null() && events.last().unwrap()["type"] == "message_stop");
    assert_eq!((&blocks, &deltas), (&said, &said));
    (said, [choice["finish_reason"].clone(), message["stop_reason"].clone()])
}

#[test]
fn split_characters_and_stop_strings_give_exact_text() {
    let pieces: [&[u8]; 7] = [b"a\xF0\x9F", b"\xA6\x80b", b"\x80c", b"one EN", b"D O", b"F it", b" EN"];
    let (server, _sandbox) = reciting(&pieces, "");
    for (more, text, reasons) in [
        (json!({}), "a🦀b\u{FFFD}cone END OF it EN", ["stop", "end_turn"]),
        (json!({ "max_tokens": 1 }), "a\u{FFFD}", ["length", "max_tokens"]),
        (json!({ "max_tokens": 0 }), "", ["length", "max_tokens"]),
        (json!({ "stop": "END OF" }), "a🦀b\u{FFFD}cone ", ["stop", "stop_sequence"]),
        (json!({ "stop_sequences": ["it END"] }), "a🦀b\u{FFFD}cone END OF it EN", ["stop", "end_turn"]),
    ] {
        let (said, found) = ask(&server, more);
        assert_eq!((&*said.content, found), (text, reasons.map(Value::from)));
    }

    let body = json!({ "prompt": "x", "temperature": 0, "max_tokens": 2, "logprobs": 2 });
    let choice = &server.post(COMPLETIONS, &body).json()["choices"][0];
    assert_eq!((&choice["text"], &choice["logprobs"]["text_offset"]), (&json!("a🦀b"), &json!([0, 2])));
    assert_eq!(choice["logprobs"]["content"][0]["bytes"], json!(pieces[0]));
    let events = server.post(COMPLETIONS, &streamed(body)).events();
    assert_eq!(
        events.iter().map(|event| event["choices"][0]["text"].as_str().unwrap()).collect::<String>(),
        "a🦀b"
    );
}

#[test]
fn tool_calls_come_after_thought_and_prose_with_their_arguments_exact() {
    let pieces: [&[u8]; 6] = [
        b"<think>Hm.",
        b"</think>I will.",
        b"<tool_call>\n{\"name\": \"note\", \"arguments\": {\"text\": \"a<b && ",
        b"</tool_call> <think>\"}}\n</tool_call>",
        b"\n<tool_call>\n{\"name\": \"note\", ",
        b"\"arguments\": {}}\n</tool_call>",
    ];
    let (server, _sandbox) = reciting(&pieces, "");
    let calls = vec![json!(["note", { "text": "a<b && </tool_call> <think>" }]), json!(["note", {}])];
    let (said, reasons) = ask(&server, json!({}));
    assert_eq!(said, Said { reasoning: "Hm.".into(), content: "I will.".into(), calls: calls.clone() });
    assert_eq!(reasons, ["tool_calls", "tool_use"]);
    let (cut, reasons) = ask(&server, json!({ "max_tokens": 3 }));
    assert!(cut.calls.is_empty() && reasons == ["length", "max_tokens"], "{cut:?}");

    // The template opens a thought that the model never closes.
    let (server, _sandbox) = reciting(&[&[b"Hm.".as_slice()], &pieces[2..]].concat(), "--reasoning on");
    assert_eq!(ask(&server, json!({})).0, Said { reasoning: "Hm.".into(), content: String::new(), calls });
}

#[test]
fn both_apis_give_the_template_the_same_history() {
    let (server, _sandbox) = reciting(&[b"ok"], r#"--chat-template-kwargs {"enable_thinking":true}"#);
    let call = json!({ "id": "1", "function": { "name": "note", "arguments": "{\"a\": 1}" } });
    let mut messages = vec![
        json!({ "role": "developer", "content": "S" }),
        json!({ "role": "user", "content": [{ "type": "text", "text": "U" }] }),
        json!({ "role": "assistant", "content": null, "tool_calls": [call] }),
        json!({ "role": "tool", "tool_call_id": "1", "content": "R" }),
    ];
    let prompt =
        |body: Value| server.post("/apply-template", &body).json()["prompt"].as_str().unwrap().to_owned();
    let history = r#"<|user|>system:S<|user|>user:U<|user|>assistant:(note {"a": 1})<|user|>tool:R<|user|>"#;
    assert_eq!(prompt(json!({ "messages": messages })), format!("{history}<think>"));
    let off = json!({ "messages": messages, "chat_template_kwargs": { "enable_thinking": false } });
    assert_eq!(prompt(off.clone()), history);
    messages.push(json!({ "role": "assistant", "content": "It is" }));
    assert_eq!(prompt(json!({ "messages": messages })), format!("{history}assistant:It is"));

    // All but the last token is reused only if the two prompts are the same.
    let count = number(&server.post(CHAT, &off).json()["usage"]["prompt_tokens"]) as u64;
    let system =
        ["x-anthropic-billing-header: cch=1;", "S"].map(|text| json!({ "type": "text", "text": text }));
    let body = json!({ "system": system, "thinking": { "type": "disabled" }, "messages": [
        { "role": "user", "content": "U" },
        { "role": "assistant", "content": [{ "type": "tool_use", "id": "1", "name": "note", "input": { "a": 1 } }] },
        { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "1", "content": "R" }] },
    ] });
    let usage = &server.post(MESSAGES, &body).json()["usage"];
    assert_eq!((&usage["input_tokens"], &usage["cache_read_input_tokens"]), (&json!(1), &json!(count - 1)));
    assert_eq!(server.post("/v1/messages/count_tokens", &body).json()["input_tokens"], count);
}

#[test]
fn the_model_is_described_and_sampled_as_by_the_other_commands() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-a tiny -c 256 -np 2 --temp 1.5 --top-k 7 -n 24 --ignore-eos");
    assert_eq!(server.get("/v1/models").json()["data"][0]["id"], "tiny");
    let props = server.get("/props").json();
    assert_eq!(
        (&props["total_slots"], &props["default_generation_settings"]["n_ctx"]),
        (&json!(2), &json!(256))
    );
    let plan = sandbox.on_model("plan --json -t 1 -c 256 -np 2 --ram 1G").json();
    let served = Server::start(&sandbox, "-c 256 -np 2 --ram 1G").get("/props").json();
    assert_eq!(served["plan"], plan);

    let text = "<|user|>the é 🦀";
    sandbox.write("text", text);
    let ids = server.post("/tokenize", &json!({ "content": text })).json();
    assert_eq!(ids["tokens"], sandbox.on_model("tokenize -f text").json());
    assert_eq!(server.post("/detokenize", &ids).json()["content"], text);
    let pieces = server.post("/tokenize", &json!({ "content": text, "with_pieces": true })).json();
    assert_eq!(pieces["tokens"][0], json!({ "id": 4, "piece": "<|user|>" }));

    let ran = sandbox.generate("--temp 1.5 --top-k 7 -s 5").json();
    let answer = |seed| server.post(COMPLETIONS, &json!({ "prompt": "hello", "seed": seed })).json();
    assert_eq!(
        (&answer(5)["choices"][0]["text"], &answer(5)["timings"]["predicted_n"]),
        (&ran["text"], &json!(24))
    );
    assert_ne!(answer(6)["choices"][0]["text"], ran["text"]);

    let format = json!({ "type": "json_schema", "json_schema": { "schema": { "enum": ["yes", "no"] } } });
    let answer = server.post(CHAT, &chat(json!({ "response_format": format, "max_tokens": 99 }))).json();
    let said: String =
        serde_json::from_str(answer["choices"][0]["message"]["content"].as_str().unwrap()).unwrap();
    assert!(said == "yes" || said == "no", "{said}");
    assert_mentions(&server.get("/metrics").text, &["preheat_first_token_seconds_count 4", "# EOF"]);
}

#[test]
fn the_rarer_parts_of_openais_reference_hold() {
    let (server, _sandbox) = reciting(&[b"Hi"], "");
    let whole = server.post(CHAT, &chat(json!({ "logprobs": true }))).json();
    assert!(
        ["message", "logprobs"]
            .iter()
            .all(|key| whole["choices"][0][key].get("refusal") == Some(&Value::Null))
    );
    let chunks =
        server.post(CHAT, &streamed(chat(json!({ "stream_options": { "include_usage": true } })))).events();
    let (last, others) = chunks.split_last().unwrap();
    assert!(last["usage"].is_object() && others.iter().all(|chunk| chunk.get("usage") == Some(&Value::Null)));

    let tool = |name: &str| json!({ "type": "function", "function": { "name": name } });
    let body = json!({
        "messages": [
            { "role": "assistant", "content": [{ "type": "refusal", "refusal": "No." }] },
            { "role": "user", "content": "Please" },
        ],
        "tools": [tool("one"), tool("two"), tool("six")],
        "tool_choice": { "type": "allowed_tools", "allowed_tools": { "mode": "auto", "tools": [tool("two")] } },
    });
    let prompt = server.post("/apply-template", &body).json();
    assert_mentions(prompt["prompt"].as_str().unwrap(), &["<tool_call>two<|user|>assistant:No."]);
}

#[test]
fn run_keeps_reasoning_apart_from_the_answer() {
    let (_, sandbox) = reciting(&[b"<think>", b"Hm", b"</think>", b"Gr\xC3", b"\xBCn"], "");
    let answer = sandbox.on_model("run -p hello --temp 0 --json").json();
    assert_eq!(json!([answer["reasoning"], answer["content"]]), json!(["Hm", "Grün"]));
    assert_eq!(answer["tokens"].as_array().unwrap().len(), 5);
    let shown = sandbox.on_model("run -p hello --temp 0").succeeds();
    assert!(shown.stdout == "Grün\n" && shown.stderr.contains("Hm"));

    sandbox.write(
        "template",
        "{% for turn in messages %}{{ turn.reasoning_content or '' }}{% endfor %}<|user|>",
    );
    let chat =
        sandbox.on_model("run --temp 0 --json --chat-template-file template").stdin("a\nb\n").succeeds();
    let count = |line| number(&serde_json::from_str::<Value>(line).unwrap()["prompt_tokens"]);
    let counts: Vec<_> = chat.stdout.lines().map(count).collect();
    assert_eq!(counts[1], counts[0] + "Hm".len() as f64);
}
