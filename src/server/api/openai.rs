//! OpenAI's chat completions and text completions, with llama-server's additions.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use axum::extract::State;
use axum::response::{Response, sse};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Api, Fields, llama_server, options};
use crate::server::Server;
use crate::server::failure::{Outcome, json_response, json_text, refuse};
use crate::server::limits::work_bytes;
use crate::session::{
    Event, FinishReason, Logprob, ParsedReply, Prompt, Request, ToolCall, ToolChoice, Usage, random_id,
};

const MAX_TOP_LOGPROBS: usize = 64;

pub struct OpenAi<const IS_CHAT: bool> {
    server: Arc<Server>,
    id: String,
    created: i64,
    wants_usage: bool,
    /// How many tool calls have been streamed.
    calls: usize,
    /// How many characters the tokens with log probabilities have had so far, for `text_offset`.
    offset: usize,
}

pub type Chat = OpenAi<true>;
pub type Completion = OpenAi<false>;

/// An answer can have very many log probabilities. These types hold them in far less memory than a [`Value`].
#[derive(Serialize)]
struct Envelope<'a> {
    #[serde(flatten)]
    rest: Value,
    choices: Vec<Choice<'a>>,
}

#[derive(Serialize)]
struct Choice<'a> {
    #[serde(flatten)]
    rest: Value,
    logprobs: Option<Logprobs<'a>>,
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: Vec<Token<'a>>,
    /// OpenAI always sends this field, and here it is always null.
    refusal: (),
    /// Text completions have the same data again, as parallel lists.
    #[serde(flatten)]
    lists: Option<Value>,
}

#[derive(Serialize)]
struct Token<'a> {
    id: u32,
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Token<'a>>>,
}

fn messages(fields: &mut Fields) -> Outcome<Vec<Value>> {
    let read = |mut message: Fields| {
        let content = message.text("content")?;
        message.set("content", content);
        Ok(message.into_value())
    };
    let messages = fields.objects("messages")?.into_iter().map(read).collect::<Outcome<Vec<_>>>()?;
    // The arguments of tool calls are JSON in a string, which the template parses, so the limits apply to them too.
    let calls = messages.iter().filter_map(|message| message["tool_calls"].as_array()).flatten();
    work_bytes(calls.filter_map(|call| call["function"]["arguments"].as_str()).map(str::as_bytes))?;
    Ok(messages)
}

fn prompt(fields: &mut Fields) -> Outcome<Prompt> {
    let prompt = match fields.require("prompt")? {
        Value::Array(mut list) if list.len() == 1 && !list[0].is_number() => list.remove(0),
        prompt => prompt,
    };
    match prompt {
        Value::String(text) => Ok(Prompt::Text(text)),
        other => match serde_json::from_value(other) {
            Ok(tokens) => Ok(Prompt::Tokens(tokens)),
            Err(_) => refuse!("`prompt` must be one text or one list of token ids; send a request for each"),
        },
    }
}

fn tools(fields: &mut Fields) -> Outcome<Vec<Value>> {
    let check = |tool: Fields| match tool.peek("function") {
        Some(function) if function["name"].is_string() => Ok(tool.into_value()),
        _ => refuse!("{} is missing: only functions are supported as tools", tool.name("function.name")),
    };
    fields.objects("tools")?.into_iter().map(check).collect()
}

/// Reads the tool choice. If it lists the allowed tools, the others are removed from `tools`.
fn tool_choice(fields: &mut Fields, tools: &mut Vec<Value>) -> Outcome<ToolChoice> {
    let mode = if fields.peek("tool_choice").is_some_and(Value::is_object) {
        let mut choice = fields.object("tool_choice")?;
        if choice.peek("allowed_tools").is_none() {
            return Ok(ToolChoice::Named(choice.object("function")?.require("name")?));
        }
        let mut allowed = choice.object("allowed_tools")?;
        let name = |mut tool: Fields| tool.object("function")?.require("name");
        let names = allowed.objects("tools")?.into_iter().map(name).collect::<Outcome<HashSet<String>>>()?;
        tools.retain(|tool| tool["function"]["name"].as_str().is_some_and(|name| names.contains(name)));
        allowed.take::<String>("mode")?
    } else {
        fields.take("tool_choice")?
    };
    match mode.as_deref() {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        Some(other) => refuse!("`tool_choice` is {other:?} but must be none, auto, required or a function"),
    }
}

fn schema(fields: &mut Fields) -> Outcome<Option<Value>> {
    let mut format = fields.object("response_format")?;
    match format.take::<String>("type")?.as_deref() {
        None | Some("text") => Ok(None),
        Some("json_object" | "json_schema") => {
            let schema = format.object("json_schema")?.take("schema")?.or(format.take("schema")?);
            Ok(Some(schema.unwrap_or_else(|| json!({ "type": "object" }))))
        }
        Some(other) => {
            refuse!("`response_format.type` is {other:?} but must be text, json_object or json_schema")
        }
    }
}

/// If log probabilities are wanted, the number of alternatives to report for each token.
fn top_logprobs(fields: &mut Fields) -> Outcome<Option<usize>> {
    let count = if fields.peek("logprobs").is_some_and(Value::is_number) {
        fields.take("logprobs")?
    } else {
        let is_wanted = fields.take("logprobs")? == Some(true);
        is_wanted.then_some(fields.take("top_logprobs")?.unwrap_or(0))
    };
    if let Some(count) = count.filter(|&count| count > MAX_TOP_LOGPROBS) {
        refuse!("`logprobs` asks for {count} alternatives, and the limit is {MAX_TOP_LOGPROBS}");
    }
    Ok(count)
}

fn finish_reason(finish: &FinishReason) -> &'static str {
    match finish {
        FinishReason::End | FinishReason::Stop(_) => "stop",
        FinishReason::Length | FinishReason::ContextFull | FinishReason::Cancelled => "length",
        FinishReason::ToolCalls => "tool_calls",
    }
}

fn add_usage(envelope: &mut Envelope, usage: Usage) {
    envelope.rest["usage"] = json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": { "cached_tokens": usage.cached_tokens },
    });
    envelope.rest["timings"] = llama_server::timings(&usage);
}

fn data(value: impl Serialize) -> sse::Event {
    sse::Event::default().data(json_text(value))
}

impl<const IS_CHAT: bool> OpenAi<IS_CHAT> {
    /// The JSON object of a whole answer, or of one chunk of a stream.
    fn envelope<'a>(
        &mut self,
        server: &'a Server,
        is_whole: bool,
        reply: ParsedReply,
        finish: Option<&FinishReason>,
    ) -> Envelope<'a> {
        let logprobs = self.logprobs(server, &reply.logprobs);
        let mut choice = json!({ "index": 0, "finish_reason": finish.map(finish_reason) });
        if IS_CHAT {
            let key = if is_whole { "message" } else { "delta" };
            choice[key] = self.message(reply, is_whole);
        } else {
            choice["text"] = reply.content.into();
        }
        let object = match (IS_CHAT, is_whole) {
            (true, true) => "chat.completion",
            (true, false) => "chat.completion.chunk",
            (false, _) => "text_completion",
        };
        let mut rest =
            json!({ "id": self.id, "object": object, "created": self.created, "model": server.config.name });
        if self.wants_usage {
            rest["usage"] = Value::Null;
        }
        Envelope { rest, choices: vec![Choice { rest: choice, logprobs }] }
    }

    fn message(&mut self, reply: ParsedReply, is_whole: bool) -> Value {
        let ParsedReply { reasoning, content, tool_calls: calls, .. } = reply;
        let mut message = if is_whole {
            json!({ "role": "assistant", "content": null, "refusal": null })
        } else {
            json!({})
        };
        if !content.is_empty() || is_whole && calls.is_empty() {
            message["content"] = content.into();
        }
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        let to_json = |call: ToolCall| {
            let mut call = call.to_json();
            if !is_whole {
                call["index"] = self.calls.into();
                self.calls += 1;
            }
            call
        };
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(to_json).collect();
        }
        message
    }

    fn logprobs<'a>(&mut self, server: &'a Server, all: &[(Logprob, Vec<Logprob>)]) -> Option<Logprobs<'a>> {
        let token = |&(id, logprob): &Logprob| {
            let bytes = server.preprocessor.tokenizer().piece_with_special(id);
            // JSON has no infinity.
            let logprob = logprob.max(f32::MIN);
            Token { id, token: String::from_utf8_lossy(bytes), logprob, bytes, top_logprobs: None }
        };
        let with_best = |(chosen, best): &(Logprob, Vec<Logprob>)| Token {
            top_logprobs: Some(best.iter().map(token).collect()),
            ..token(chosen)
        };
        let content: Vec<_> = all.iter().map(with_best).collect();
        let lists = (!IS_CHAT).then(|| {
            // The likeliest is inserted last, so that it wins if two tokens have the same text.
            let best = |token: &Token| -> Map<_, _> {
                let best = token.top_logprobs.iter().flatten().rev();
                best.map(|token| (token.token.to_string(), token.logprob.into())).collect()
            };
            let offset = |token: &Token| {
                let start = self.offset;
                self.offset += token.token.chars().count();
                start
            };
            json!({
                "tokens": content.iter().map(|token| &token.token).collect::<Vec<_>>(),
                "token_logprobs": content.iter().map(|token| token.logprob).collect::<Vec<_>>(),
                "top_logprobs": content.iter().map(best).collect::<Vec<_>>(),
                "text_offset": content.iter().map(offset).collect::<Vec<_>>(),
            })
        });
        (!content.is_empty()).then_some(Logprobs { content, refusal: (), lists })
    }
}

impl<const IS_CHAT: bool> Api for OpenAi<IS_CHAT> {
    fn read(server: &Arc<Server>, mut fields: Fields) -> Outcome<(Self, Request)> {
        let fields = &mut fields;
        let prompt = if IS_CHAT { options::chat_prompt(messages(fields)?)? } else { prompt(fields)? };
        let mut options = options::read(server, fields)?;
        match fields.take::<String>("reasoning_effort")?.as_deref() {
            None => {}
            Some("none") => options.set_reasoning(false),
            Some(effort) => options.set_reasoning_effort(effort),
        }
        options.logprobs = top_logprobs(fields)?;
        options.schema = schema(fields)?.or(options.schema);
        if IS_CHAT {
            options.tools = tools(fields)?;
            options.tool_choice = tool_choice(fields, &mut options.tools)?;
            options.parallel_tool_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
        }
        let api = Self {
            server: Arc::clone(server),
            id: format!("{}-{}{}", if IS_CHAT { "chatcmpl" } else { "cmpl" }, random_id(), random_id()),
            created: chrono::Utc::now().timestamp(),
            wants_usage: fields.object("stream_options")?.take("include_usage")?.unwrap_or(false),
            calls: 0,
            offset: 0,
        };
        Ok((api, Request { prompt, options }))
    }

    fn response(mut self, reply: ParsedReply, finish: FinishReason, usage: Usage) -> Response {
        let server = Arc::clone(&self.server);
        let mut envelope = self.envelope(&server, true, reply, Some(&finish));
        add_usage(&mut envelope, usage);
        json_response(envelope)
    }

    fn stream_start(&mut self, _: usize) -> Vec<sse::Event> {
        if !IS_CHAT {
            return Vec::new();
        }
        let server = Arc::clone(&self.server);
        let mut envelope = self.envelope(&server, false, ParsedReply::default(), None);
        envelope.choices[0].rest["delta"] = json!({ "role": "assistant", "content": "" });
        vec![data(envelope)]
    }

    fn stream_event(&mut self, event: Event) -> Vec<sse::Event> {
        if matches!(event, Event::Progress(_) | Event::ToolCallStart { .. } | Event::ToolCallArguments(_)) {
            return Vec::new();
        }
        let server = Arc::clone(&self.server);
        let mut part = ParsedReply::default();
        part.add(event);
        vec![data(self.envelope(&server, false, part, None))]
    }

    fn stream_end(&mut self, end: Outcome<(FinishReason, Usage)>) -> Vec<sse::Event> {
        let server = Arc::clone(&self.server);
        let (finish, usage) = match end {
            Ok(end) => end,
            Err(failure) => return vec![data(failure.for_openai())],
        };
        let mut envelope = self.envelope(&server, false, ParsedReply::default(), Some(&finish));
        let mut events = Vec::new();
        if self.wants_usage {
            events.push(data(&envelope));
            envelope.choices.clear();
        }
        add_usage(&mut envelope, usage);
        events.extend([data(envelope), sse::Event::default().data("[DONE]")]);
        events
    }
}

fn describe_model(server: &Server) -> Value {
    let meta = json!({ "n_ctx": server.status().context, "n_vocab": server.preprocessor.tokenizer().len() });
    json!({
        "id": server.config.name,
        "aliases": server.config.aliases,
        "object": "model",
        "created": 0,
        "owned_by": "preheat",
        "meta": meta,
    })
}

/// Describes the one model, under whichever name it is asked for.
pub async fn model(State(server): State<Arc<Server>>) -> Response {
    json_response(describe_model(&server))
}

pub async fn models(State(server): State<Arc<Server>>) -> Response {
    json_response(json!({ "object": "list", "data": [describe_model(&server)] }))
}
