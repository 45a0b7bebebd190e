//! OpenAI's chat completions and text completions, with llama-server's additions.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use axum::response::{Response, sse};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Server;
use super::answer::{Api, Logprob, Whole, new_id};
use super::failure::{Outcome, json_response, json_text, refuse};
use super::fields::Fields;
use super::job::Usage;
use super::limits::work_bytes;
use super::question::{Prompt, Question};
use crate::engine::reply::{Event, Finish, ToolChoice};

const MAX_ALTERNATIVES: usize = 64;

pub struct OpenAi<const IS_CHAT: bool> {
    server: Arc<Server>,
    id: String,
    created: i64,
    wants_usage: bool,
    /// The tool calls, and the characters of the tokens with probabilities, that have been written.
    calls: usize,
    offset: usize,
}

pub type Chat = OpenAi<true>;
pub type Completion = OpenAi<false>;

/// Probabilities can be many, so they are written from these, which take far less memory than a [`Value`].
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
    /// Always null.
    refusal: (),
    /// The lists that text completions have.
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
    // These are JSON within JSON, and are parsed for the template.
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

/// Takes out of `tools` those that the choice does not allow.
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

/// How many alternatives are wanted for each token, if probabilities are.
fn alternatives(fields: &mut Fields) -> Outcome<Option<usize>> {
    let count = if fields.peek("logprobs").is_some_and(Value::is_number) {
        fields.take("logprobs")?
    } else {
        let is_wanted = fields.take("logprobs")? == Some(true);
        is_wanted.then_some(fields.take("top_logprobs")?.unwrap_or(0))
    };
    if let Some(count) = count.filter(|&count| count > MAX_ALTERNATIVES) {
        refuse!("`logprobs` asks for {count} alternatives, and the limit is {MAX_ALTERNATIVES}");
    }
    Ok(count)
}

fn finish_reason(finish: &Finish) -> &'static str {
    match finish {
        Finish::End | Finish::Stop(_) => "stop",
        Finish::Length => "length",
        Finish::ToolCalls => "tool_calls",
    }
}

fn add_usage(envelope: &mut Envelope, usage: Usage) {
    envelope.rest["usage"] = json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": { "cached_tokens": usage.cached_tokens },
    });
    envelope.rest["timings"] = usage.timings();
}

fn data(value: impl Serialize) -> sse::Event {
    sse::Event::default().data(json_text(value))
}

impl<const IS_CHAT: bool> OpenAi<IS_CHAT> {
    /// All of an answer or a part of it.
    fn envelope<'a>(
        &mut self,
        server: &'a Server,
        is_whole: bool,
        answer: Whole,
        finish: Option<&Finish>,
    ) -> Envelope<'a> {
        let logprobs = self.logprobs(server, &answer.logprobs);
        let mut choice = json!({ "index": 0, "finish_reason": finish.map(finish_reason) });
        let (object, key, said) = match (IS_CHAT, is_whole) {
            (true, true) => ("chat.completion", "message", self.message(answer, true)),
            (true, false) => ("chat.completion.chunk", "delta", self.message(answer, false)),
            (false, _) => ("text_completion", "text", answer.content.into()),
        };
        choice[key] = said;
        let mut rest =
            json!({ "id": self.id, "object": object, "created": self.created, "model": server.config.name });
        if self.wants_usage {
            rest["usage"] = Value::Null;
        }
        Envelope { rest, choices: vec![Choice { rest: choice, logprobs }] }
    }

    fn message(&mut self, Whole { reasoning, content, calls, .. }: Whole, is_whole: bool) -> Value {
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
        let call = |(name, arguments): (String, String)| {
            let function = json!({ "name": name, "arguments": arguments });
            let mut call = json!({ "id": new_id(), "type": "function", "function": function });
            if !is_whole {
                call["index"] = self.calls.into();
                self.calls += 1;
            }
            call
        };
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(call).collect();
        }
        message
    }

    fn logprobs<'a>(&mut self, server: &'a Server, all: &[(Logprob, Vec<Logprob>)]) -> Option<Logprobs<'a>> {
        let token = |&(id, logprob): &Logprob| {
            let bytes = server.tokenizer.spelling(id);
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
            // The likeliest comes last, and so is kept if two have one text.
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
    fn read(server: &Arc<Server>, mut fields: Fields) -> Outcome<(Self, Question)> {
        let fields = &mut fields;
        let prompt = if IS_CHAT { Prompt::Chat(messages(fields)?) } else { prompt(fields)? };
        let mut question = Question::new(server, fields, prompt)?;
        question.set_reasoning_effort(fields.take("reasoning_effort")?);
        let options = &mut question.options;
        options.logprobs = alternatives(fields)?;
        options.schema = schema(fields)?.or(options.schema.take());
        if IS_CHAT {
            options.tools = tools(fields)?;
            options.tool_choice = tool_choice(fields, &mut options.tools)?;
            options.parallel_tool_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
        }
        let api = Self {
            server: Arc::clone(server),
            id: format!("{}-{}{}", if IS_CHAT { "chatcmpl" } else { "cmpl" }, new_id(), new_id()),
            created: chrono::Utc::now().timestamp(),
            wants_usage: fields.object("stream_options")?.take("include_usage")?.unwrap_or(false),
            calls: 0,
            offset: 0,
        };
        Ok((api, question))
    }

    fn whole(mut self, answer: Whole, finish: Finish, usage: Usage) -> Response {
        let server = Arc::clone(&self.server);
        let mut envelope = self.envelope(&server, true, answer, Some(&finish));
        add_usage(&mut envelope, usage);
        json_response(envelope)
    }

    fn open(&mut self, _: usize) -> Vec<sse::Event> {
        if !IS_CHAT {
            return Vec::new();
        }
        let server = Arc::clone(&self.server);
        let mut envelope = self.envelope(&server, false, Whole::default(), None);
        envelope.choices[0].rest["delta"] = json!({ "role": "assistant", "content": "" });
        vec![data(envelope)]
    }

    fn part(&mut self, event: Event) -> Vec<sse::Event> {
        let (server, mut part) = (Arc::clone(&self.server), Whole::default());
        part.add(event);
        vec![data(self.envelope(&server, false, part, None))]
    }

    fn close(&mut self, end: Outcome<(Finish, Usage)>) -> Vec<sse::Event> {
        let (server, (finish, usage)) = match end {
            Ok(end) => (Arc::clone(&self.server), end),
            Err(failure) => return vec![data(failure.for_openai())],
        };
        let mut envelope = self.envelope(&server, false, Whole::default(), Some(&finish));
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
