//! Reads Ollama's chats and generations into OpenAI's shapes, which are what chat templates expect.

use std::collections::VecDeque;

use serde_json::{Value, json};

use crate::engine::check_token_ids;
use crate::server::Model;
use crate::server::api::content::{Content, tool_call};
use crate::server::api::{Fields, Job, check_text_size, openai};
use crate::server::failure::{Outcome, json_text, refuse};
use crate::server::limits::work_bytes;
use crate::text::Special;

/// The `options` that have the same name and meaning in llama-server.
const SHARED_OPTIONS: [&str; 11] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repeat_penalty",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
];
/// A `context` is read up to this much text, which is the most that one is given for.
const MAX_CONTEXT_BYTES: usize = 2 << 20;

/// A request's settings, apart from its input.
struct Settings {
    /// Those that every protocol has, under llama-server's names.
    shared: Fields,
    /// If old messages may be dropped, the `num_ctx` beyond which they are.
    truncates_at: Option<usize>,
}

impl Settings {
    fn read(fields: &mut Fields) -> Outcome<Self> {
        let mut options = fields.object("options")?;
        let num_ctx = options.take::<i64>("num_ctx")?.filter(|&tokens| tokens > 0);
        let num_predict = options.take::<i64>("num_predict")?;
        let mut shared = options.take_out(&SHARED_OPTIONS);
        shared.set("n_predict", num_predict.map(|tokens| if tokens == 0 { -1 } else { tokens }));
        shared.set("stream", fields.take("stream")?.unwrap_or(true));
        shared.set("logprobs", fields.take("logprobs")?.unwrap_or(false));
        shared.set("top_logprobs", fields.take::<usize>("top_logprobs")?);
        match fields.take_raw("format") {
            Value::Null => {}
            format if format == "" => {}
            format if format == "json" => shared.set("json_schema", json!({ "type": "object" })),
            schema @ Value::Object(_) => shared.set("json_schema", schema),
            other => refuse!("`format` is {other} but must be \"json\" or a JSON schema"),
        }
        match fields.take_raw("think") {
            Value::Null => {}
            Value::Bool(thinks) => shared.set("enable_thinking", thinks),
            Value::String(level) => {
                shared.set("enable_thinking", true);
                shared.set("reasoning_effort", level);
            }
            other => refuse!("`think` is {other} but must be true, false, or a level such as \"high\""),
        }
        let truncates = fields.take("truncate")?.unwrap_or(true);
        Ok(Self {
            shared,
            truncates_at: truncates.then(|| num_ctx.map_or(usize::MAX, |tokens| tokens as usize)),
        })
    }

    fn chat(mut self, model: &Model, messages: Vec<Value>, tools: Vec<Value>) -> Outcome<Job> {
        let mut job = Job::chat(model, &mut self.shared, messages)?;
        job.options.tools = tools;
        if let Some(tokens) = self.truncates_at {
            job.drop_oldest_turns(model, tokens);
        }
        Ok(job)
    }
}

pub fn chat(model: &Model, mut fields: Fields) -> Outcome<Job> {
    let settings = Settings::read(&mut fields)?;
    let messages = messages(&mut fields)?;
    settings.chat(model, messages, openai::tools(&mut fields)?)
}

/// Returns the job and, unless it is raw, its `context` up to the prompt.
pub fn generation(model: &Model, mut fields: Fields) -> Outcome<(Job, Option<Vec<u32>>)> {
    let mut settings = Settings::read(&mut fields)?;
    let mut text = |key| Outcome::Ok(fields.take::<String>(key)?.unwrap_or_default());
    let system = text("system")?;
    let template = text("template")?;
    if !text("suffix")?.is_empty() {
        refuse!(
            "`suffix` is not supported; set `raw`, and write the model's own tokens for filling in into the prompt"
        );
    }
    // Clients send this template to have the prompt passed on as it is.
    let is_plain_template = template.replace(' ', "") == "{{.Prompt}}";
    if !template.is_empty() && !is_plain_template {
        refuse!("`template` is not supported; set `raw` and write the whole prompt, or use --chat-template");
    }
    let context: Vec<u32> = fields.take("context")?.unwrap_or_default();
    let prompt: String = fields.require("prompt")?;
    let is_raw = fields.take("raw")? == Some(true);
    if is_raw && !(system.is_empty() && context.is_empty()) {
        refuse!("a `raw` prompt takes neither `system` nor `context`; write all of it in `prompt`");
    }
    if is_raw || is_plain_template {
        settings.shared.set("prompt", prompt);
        return Ok((Job::text(model, &mut settings.shared)?, None));
    }

    let mut messages = decode_context(model, &context)?;
    if !system.is_empty() {
        messages.retain(|message| message["role"] != "system");
        messages.insert(0, json!({ "role": "system", "content": system }));
    }
    let mut content = Content::default();
    content.add_text(prompt);
    add_image_notes(&mut fields, &mut content)?;
    messages.push(json!({ "role": "user", "content": content.text() }));
    let job = settings.chat(model, messages, Vec::new())?;
    let context = encode_context(model, job.messages())?;
    Ok((job, Some(context)))
}

/// A `context` is the tokens of the messages so far, each as JSON. The chat template can then be applied to them
/// again, which the tokens of the prompt would not allow.
pub fn encode_context(model: &Model, messages: &[Value]) -> Outcome<Vec<u32>> {
    // As an escape, `<` cannot begin the text of a special token.
    let text = String::from_iter(messages.iter().map(json_text)).replace('<', "\\u003c");
    check_text_size(&text)?;
    model.preprocessor.tokenizer().encode(&text, Special::AsText).map_err(|error| model.refusal(error))
}

fn decode_context(model: &Model, context: &[u32]) -> Outcome<Vec<Value>> {
    let tokenizer = model.preprocessor.tokenizer();
    check_token_ids(context, tokenizer.len()).map_err(|error| model.refusal(error))?;
    let pieces = context.iter().flat_map(|&token| tokenizer.piece_with_special(token));
    let text: Vec<u8> = pieces.copied().take(MAX_CONTEXT_BYTES).collect();
    work_bytes([&text[..]])?;
    let is_message = |message: &Value| message["role"].is_string() && message["content"].is_string();
    match serde_json::Deserializer::from_slice(&text).into_iter().collect::<Result<Vec<_>, _>>() {
        Ok(messages) if messages.iter().all(is_message) => Ok(messages),
        _ => refuse!(
            "`context` is not one that this server gave for this model; leave it out, or use /api/chat"
        ),
    }
}

fn add_image_notes(fields: &mut Fields, content: &mut Content) -> Outcome<()> {
    for _ in fields.take::<Vec<Value>>("images")?.unwrap_or_default() {
        content.add_note("An image");
    }
    Ok(())
}

fn messages(fields: &mut Fields) -> Outcome<Vec<Value>> {
    let mut messages = Vec::new();
    // The ids and the names of the last message's calls that have no result yet. Most clients send no ids.
    let mut unanswered: VecDeque<(String, String)> = VecDeque::new();
    let mut call_count = 0;
    for mut turn in fields.objects("messages")? {
        let role = turn.require::<String>("role")?.to_lowercase();
        let mut content = Content::read(&mut turn, "content")?;
        add_image_notes(&mut turn, &mut content)?;
        if let Some(reasoning) = turn.take("thinking")? {
            content.add_reasoning(reasoning);
        }

        let mut calls = Vec::new();
        if role == "assistant" {
            unanswered.clear();
        }
        for mut call in turn.objects("tool_calls")? {
            call_count += 1;
            let id = call.take::<String>("id")?.filter(|id| !id.is_empty());
            let id = id.unwrap_or_else(|| format!("call{call_count:05}"));
            let mut function = call.object("function")?;
            let name: String = function.require("name")?;
            calls.push(tool_call(&id, &name, function.take_raw("arguments")));
            unanswered.push_back((id, name));
        }

        let mut message = content.into_message(&role, calls);
        if role == "tool" {
            let id: Option<String> = turn.take("tool_call_id")?;
            let name: Option<String> = turn.take_any(&["tool_name", "name"])?;
            let by_id = unanswered.iter().position(|call| Some(&call.0) == id.as_ref());
            let position =
                by_id.or_else(|| unanswered.iter().position(|call| Some(&call.1) == name.as_ref()));
            if let Some((id, name)) = unanswered.remove(position.unwrap_or(0)) {
                message["tool_call_id"] = id.into();
                message["name"] = name.into();
            }
        }
        messages.push(message);
    }
    Ok(messages)
}
