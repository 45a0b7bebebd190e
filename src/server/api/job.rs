//! All that one HTTP request asks for: its prompts, how many answers each gets, and how they are delivered.

use std::iter::repeat_n;
use std::time::Duration;

use axum::http::StatusCode;
use serde_json::Value;

use super::{Fields, check_text_size, options};
use crate::engine::{check_prompt_length, check_token_ids};
use crate::server::Model;
use crate::server::failure::{Outcome, refuse};
use crate::server::limits::work_bytes;
use crate::session::{Event, PreparedRequest, Prompt, Request, RequestOptions};
use crate::text::Special;

/// How often the text of a prompt of ids exists while it is prepared: as bytes, as a string, and as the echo.
const TEXT_COPIES: usize = 3;
/// A chat that is shortened leaves the context divided by this for its answer.
const ANSWER_SHARE_DIVISOR: usize = 8;

pub struct Job {
    prompts: Vec<Prompt>,
    pub options: RequestOptions,
    /// The API's `n`.
    pub choices_per_prompt: usize,
    /// Whether each answer begins with its prompt or, in a chat, with the message that it continues.
    echoes: bool,
    pub delivery: Delivery,
}

#[derive(Clone, Copy)]
pub struct Delivery {
    pub is_streamed: bool,
    /// Whether a stream reports the progress of the prefill.
    pub reports_progress: bool,
    pub ping_interval: Option<Duration>,
}

/// One choice of the answer, ready to run.
pub struct PreparedChoice {
    pub request: PreparedRequest,
    /// The events that come before the model's.
    pub echo: Vec<Event>,
}

impl Job {
    /// A chat of messages in OpenAI's shape. If the last is the assistant's, the model usually continues it.
    pub fn chat(model: &Model, fields: &mut Fields, mut messages: Vec<Value>) -> Outcome<Self> {
        // The arguments of tool calls are JSON in a string, which the template parses, so the limits apply to them too.
        let calls = messages.iter().filter_map(|message| message["tool_calls"].as_array()).flatten();
        work_bytes(calls.filter_map(|call| call["function"]["arguments"].as_str()).map(str::as_bytes))?;
        let Some(last) = messages.last_mut() else {
            refuse!("`messages` is missing or empty; send at least one")
        };
        let has_calls = last["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty());
        let can_continue = last["role"] == "assistant" && !has_calls;
        let add_generation_prompt = fields.take::<bool>("add_generation_prompt")?;
        let continues = match fields.take_raw("continue_final_message") {
            Value::Null => {
                can_continue && model.config.prefill_assistant && add_generation_prompt != Some(true)
            }
            Value::Bool(continues) => continues,
            part if part == "content" => {
                last["continue"] = part;
                true
            }
            part if part == "reasoning_content" => {
                last["content"] = "".into();
                true
            }
            _ => {
                refuse!("`continue_final_message` must be true, false, \"content\" or \"reasoning_content\"")
            }
        };
        if continues && !can_continue {
            refuse!(
                "`continue_final_message` needs a last message that is the assistant's and has no tool calls"
            );
        }
        if continues && add_generation_prompt == Some(true) {
            refuse!(
                "`continue_final_message` and `add_generation_prompt` contradict each other; leave one out"
            );
        }
        let prompt = if continues { Prompt::OpenChat(messages) } else { Prompt::Chat(messages) };
        let mut job = Self::new(model, fields, vec![prompt])?;
        job.options.add_generation_prompt = continues || add_generation_prompt != Some(false);
        Ok(job)
    }

    /// A text completion, of one prompt or of a list of them.
    pub fn text(model: &Model, fields: &mut Fields) -> Outcome<Self> {
        let prompts = match fields.require("prompt")? {
            Value::Array(list) if !list.is_empty() && !list.iter().any(Value::is_number) => list,
            prompt => vec![prompt],
        };
        let prompts = prompts.into_iter().map(|prompt| text_prompt(model, prompt)).collect::<Outcome<_>>()?;
        Self::new(model, fields, prompts)
    }

    fn new(model: &Model, fields: &mut Fields, prompts: Vec<Prompt>) -> Outcome<Self> {
        let choices_per_prompt = fields.take_any::<usize>(&["n", "n_cmpl"])?.unwrap_or(1);
        let count = prompts.len().saturating_mul(choices_per_prompt);
        let limit = model.config.capacity.requests();
        if count == 0 {
            refuse!("`n` is 0 but must be at least 1");
        }
        if count > limit {
            refuse!(
                "`n` and the prompts ask for {count} answers, and {limit} can run or wait at once; \
                 send them in several requests, or raise --queue"
            );
        }
        let ping_interval = match fields.take::<i32>("sse_ping_interval")? {
            None => Some(model.config.ping_interval),
            Some(..=0) => None,
            Some(seconds) => Some(Duration::from_secs(seconds as u64)),
        };
        Ok(Self {
            prompts,
            options: options::read(model, fields)?,
            choices_per_prompt,
            echoes: fields.take("echo")?.unwrap_or(false),
            delivery: Delivery {
                is_streamed: fields.take("stream")?.unwrap_or(false),
                reports_progress: fields.take("return_progress")?.unwrap_or(false),
                ping_interval,
            },
        })
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.choices_per_prompt
    }

    /// The messages of a chat.
    pub fn messages(&self) -> &[Value] {
        self.prompts[0].messages().unwrap_or_default()
    }

    /// Drops a chat's oldest turns, each from a user's message to the next, until it has at most `max_tokens` and leaves
    /// some of the context for the answer. System messages and the last turn always stay.
    pub fn drop_oldest_turns(&mut self, model: &Model, max_tokens: usize) {
        let context = model.status().context;
        let max_tokens =
            max_tokens.min(context - self.options.max_tokens.min(context / ANSWER_SHARE_DIVISOR));
        let messages = self.messages();
        let mut starts =
            Vec::from_iter((0..messages.len()).filter(|&index| messages[index]["role"] == "user"));
        if starts.len() < 2 || context == 0 {
            return;
        }
        starts[0] = 0;
        let from = |start: usize| {
            let is_system = |message: &&Value| message["role"] == "system" || message["role"] == "developer";
            let kept =
                messages[..start].iter().filter(is_system).chain(&messages[start..]).cloned().collect();
            if matches!(self.prompts[0], Prompt::OpenChat(_)) {
                Prompt::OpenChat(kept)
            } else {
                Prompt::Chat(kept)
            }
        };
        // Any other error comes again when the prompt is prepared.
        let is_too_long = |&start: &usize| match count_tokens(
            model,
            &Request { prompt: from(start), options: self.options.clone() },
        ) {
            Ok(count) => count > max_tokens,
            Err(failure) => failure.status == StatusCode::PAYLOAD_TOO_LARGE,
        };
        if is_too_long(&0) {
            let start = starts[1 + starts[1..starts.len() - 1].partition_point(is_too_long)];
            self.prompts[0] = from(start);
        }
    }

    /// The text of the first prompt, with the chat template applied.
    pub fn render(mut self, model: &Model) -> Outcome<String> {
        let request = Request { prompt: self.prompts.swap_remove(0), options: self.options };
        model.preprocessor.render(&request).map_err(|error| model.refusal(error))
    }

    pub fn count_tokens(mut self, model: &Model) -> Outcome<usize> {
        count_tokens(model, &Request { prompt: self.prompts.swap_remove(0), options: self.options })
    }

    /// Prepares one choice after the other, so that the caller can count the memory of each before the next is made.
    pub fn prepare(self, model: &Model) -> impl Iterator<Item = Outcome<PreparedChoice>> {
        let all_options = repeat_n(self.options, self.prompts.len() * self.choices_per_prompt);
        let prompts = self.prompts.into_iter();
        let prompts = prompts.flat_map(move |prompt| repeat_n(prompt, self.choices_per_prompt).zip(0..));
        prompts.zip(all_options).map(move |((prompt, choice), mut options)| {
            // As in llama-server, each choice of a prompt has the next seed.
            options.sampling.seed = options.sampling.seed.map(|seed| seed.wrapping_add(choice));
            prepare_choice(model, Request { prompt, options }, self.echoes)
        })
    }
}

fn count_tokens(model: &Model, request: &Request) -> Outcome<usize> {
    let text = model.preprocessor.render(request).map_err(|error| model.refusal(error))?;
    check_text_size(&text)?;
    let tokens = model.preprocessor.tokenizer().encode_prompt(&text);
    Ok(tokens.map_err(|error| model.refusal(error))?.len())
}

fn prepare_choice(model: &Model, request: Request, echoes: bool) -> Outcome<PreparedChoice> {
    let refusal = |error| model.refusal(error);
    let context = model.status().context;
    // Ids are spelled out, for the echo and for the reply, and their text may be far longer than the request.
    let mut text_memory = model.pools.reserve(0)?;
    if let Prompt::Tokens(tokens) = &request.prompt {
        let tokenizer = model.preprocessor.tokenizer();
        check_prompt_length(tokens.len(), context).map_err(refusal)?;
        check_token_ids(tokens, tokenizer.len()).map_err(refusal)?;
        let text_bytes: usize = tokens.iter().map(|&token| tokenizer.piece_with_special(token).len()).sum();
        text_memory.grow(TEXT_COPIES * text_bytes)?;
    }

    let mut echo = Vec::new();
    let mut prompt_logprobs = None;
    match &request.prompt {
        Prompt::Text(_) | Prompt::Tokens(_) if echoes => {
            echo.push(Event::Content(model.preprocessor.render(&request).map_err(refusal)?));
            prompt_logprobs = request.options.logprobs;
        }
        Prompt::OpenChat(messages) if echoes => {
            let text =
                |key: &str| Some(messages.last()?[key].as_str().filter(|text| !text.is_empty())?.to_owned());
            echo.extend(text("reasoning_content").map(Event::Reasoning));
            echo.extend(text("content").map(Event::Content));
        }
        _ => {}
    }
    let mut request = model.preprocessor.prepare(request, context).map_err(refusal)?;
    if let Some(alternatives) = prompt_logprobs {
        request.score_prompt(alternatives);
        // Nothing comes before the first token, so it has no probability.
        echo.push(Event::Logprobs { chosen: (request.tokens()[0], f32::NAN), best: Vec::new() });
    }
    Ok(PreparedChoice { request, echo })
}

/// Reads a text, a list of token ids, or llama-server's list of both.
fn text_prompt(model: &Model, mut prompt: Value) -> Outcome<Prompt> {
    if let Some(inner) = prompt.get_mut("prompt_string") {
        prompt = inner.take();
    }
    let pieces = match prompt {
        Value::String(text) => return Ok(Prompt::Text(text)),
        Value::Array(pieces) => pieces,
        _ => refuse!("`prompt` must be a text, a list of token ids, or a list of such prompts"),
    };
    let tokenizer = model.preprocessor.tokenizer();
    let mut tokens = Vec::new();
    for piece in pieces {
        if let Some(text) = piece.as_str() {
            check_text_size(text)?;
            let more = if tokens.is_empty() {
                tokenizer.encode_prompt(text)
            } else {
                tokenizer.encode(text, Special::Parse)
            };
            tokens.extend(more.map_err(|error| model.refusal(error))?);
        } else if let Some(token) = piece.as_u64().and_then(|id| u32::try_from(id).ok()) {
            tokens.push(token);
        } else {
            refuse!("`prompt` has {piece} among its tokens, which is neither an id nor a text");
        }
    }
    Ok(Prompt::Tokens(tokens))
}
