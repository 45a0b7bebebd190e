//! A request in no particular API, and its way to a prompt of tokens.

use serde_json::{Map, Value};

use super::Server;
use super::failure::{Failure, Outcome, refuse};
use super::fields::Fields;
use crate::engine::reply::{Reply, ReplyOptions};
use crate::engine::sampling::Sampling;
use crate::size::KIB;
use crate::text::{Chat, Special, Tokenizer};

/// A longer text is first counted in pieces of this size, so that one far beyond the context costs little memory.
const PIECE_BYTES: usize = 256 * KIB as usize;
/// A cut between two pieces adds fewer tokens than this.
const TOKENS_PER_CUT: usize = 32;
/// A message is found in the prompt by so much of its start, with a control token at most so many tokens before.
const OPENING_BYTES: usize = 48;
const HEADER_TOKENS: usize = 8;

pub enum Prompt {
    /// In OpenAI's shape, with each content a string.
    Chat(Vec<Value>),
    Text(String),
    Tokens(Vec<u32>),
}

pub struct Question {
    pub prompt: Prompt,
    pub options: ReplyOptions,
    /// For the chat template.
    pub variables: Map<String, Value>,
    pub is_streamed: bool,
}

pub struct Prepared {
    pub tokens: Vec<u32>,
    pub marks: Vec<usize>,
    pub reply: Reply,
    pub is_streamed: bool,
}

impl Question {
    /// Reads the fields that all the APIs share.
    pub fn new(server: &Server, fields: &mut Fields, prompt: Prompt) -> Outcome<Self> {
        fields.check_supported()?;
        let defaults = &server.config.defaults;
        // A negative number is no limit.
        let most_tokens = fields.take_any::<i64>(&["max_completion_tokens", "max_tokens", "n_predict"])?;
        let budget = fields.take_any::<i64>(&["reasoning_budget_tokens", "thinking_budget_tokens"])?;
        let options = ReplyOptions {
            sampling: sampling(fields, defaults.sampling)?,
            most_tokens: most_tokens
                .map_or(defaults.most_tokens, |most| most.try_into().unwrap_or(usize::MAX)),
            ignore_eos: fields.take("ignore_eos")?.unwrap_or(defaults.ignore_eos),
            logit_bias: logit_bias(fields)?,
            stops: stops(fields)?,
            is_chat: matches!(prompt, Prompt::Chat(_)),
            schema: fields.take("json_schema")?,
            reasoning_budget: budget.map_or(defaults.reasoning_budget, |budget| budget.try_into().ok()),
            reasoning_budget_message: defaults.reasoning_budget_message.clone(),
            ..ReplyOptions::default()
        };
        let mut variables = defaults.variables.clone();
        variables.extend(fields.take::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
        Ok(Self { prompt, options, variables, is_streamed: fields.take("stream")?.unwrap_or(false) })
    }

    pub fn set_reasoning_effort(&mut self, effort: Option<String>) {
        match effort.as_deref() {
            None => None,
            Some("none") => self.variables.insert("enable_thinking".into(), false.into()),
            Some(effort) => self.variables.insert("reasoning_effort".into(), effort.into()),
        };
    }

    /// The prompt as text. A last message of the assistant's is left open, for the model to go on with.
    pub fn text(&self, server: &Server) -> Outcome<String> {
        let messages = match &self.prompt {
            Prompt::Chat(messages) => messages,
            Prompt::Text(text) => return Ok(text.clone()),
            Prompt::Tokens(tokens) => return Ok(spell(&server.tokenizer, tokens)),
        };
        let Some(last) = messages.last() else {
            refuse!("`messages` is missing or empty; send at least one")
        };
        let is_open = last["role"] == "assistant" && last["tool_calls"].as_array().is_none_or(Vec::is_empty);
        let begun = if is_open { content(last) } else { "" };
        let messages = &messages[..messages.len() - usize::from(is_open && begun.is_empty())];
        let chat = Chat { messages, tools: &self.options.tools, variables: &self.variables };
        let mut text = server.template.render_chat(&chat, begun.is_empty())?;
        let Some(start) = text.rfind(begun) else {
            refuse!("the chat template rewrites the assistant's last message, so it cannot be continued")
        };
        text.truncate(start + begun.len());
        Ok(text)
    }

    pub fn prepare(self, server: &Server) -> Outcome<Prepared> {
        let (tokenizer, context) = (&*server.tokenizer, server.status().context);
        let text = self.text(server)?;
        let tokens = match &self.prompt {
            Prompt::Tokens(tokens) => check_ids(tokenizer, tokens).map(|()| tokens.clone())?,
            _ => encode(tokenizer, &text, context)?,
        };
        if tokens.is_empty() {
            refuse!("the prompt is empty; give some text");
        }
        Failure::check_length(tokens.len(), context)?;
        let marks = match self.prompt {
            Prompt::Chat(messages) => marks(tokenizer, &tokens, &messages),
            _ => Vec::new(),
        };
        let replier = server.replier.get().expect("a request waits until the model is loaded");
        let reply = replier.start(self.options, &tokens, &text)?;
        Ok(Prepared { tokens, marks, reply, is_streamed: self.is_streamed })
    }
}

fn sampling(fields: &mut Fields, usual: Sampling) -> Outcome<Sampling> {
    let sampling = Sampling {
        temperature: fields.take("temperature")?.unwrap_or(usual.temperature),
        top_k: fields.take("top_k")?.unwrap_or(usual.top_k),
        top_p: fields.take("top_p")?.unwrap_or(usual.top_p),
        min_p: fields.take("min_p")?.unwrap_or(usual.min_p),
        repeat_penalty: fields
            .take_any(&["repeat_penalty", "repetition_penalty"])?
            .unwrap_or(usual.repeat_penalty),
        repeat_last_n: fields.take("repeat_last_n")?.unwrap_or(usual.repeat_last_n),
        presence_penalty: fields.take("presence_penalty")?.unwrap_or(usual.presence_penalty),
        frequency_penalty: fields.take("frequency_penalty")?.unwrap_or(usual.frequency_penalty),
        // Only -1 asks for a random one. Other negative seeds are seeds to OpenAI's clients.
        seed: fields.take::<i128>("seed")?.map_or(usual.seed, |seed| (seed != -1).then_some(seed as u64)),
    };
    // The message begins with the name of a flag.
    sampling.validate().map_err(|error| {
        let message = error.to_string();
        let (flag, rest) = message.split_once(' ').unwrap_or_default();
        let field = flag.trim_start_matches('-').replace('-', "_").replace("temp", "temperature");
        Failure::bad_request(format!("`{field}` {rest}"))
    })?;
    Ok(sampling)
}

fn stops(fields: &mut Fields) -> Outcome<Vec<String>> {
    Ok(match fields.peek("stop") {
        Some(Value::String(_)) => vec![fields.require("stop")?],
        _ => fields.take_any(&["stop", "stop_sequences"])?.unwrap_or_default(),
    })
}

/// OpenAI's object from ids to numbers, or llama-server's list of pairs, in which `false` bans a token.
fn logit_bias(fields: &mut Fields) -> Outcome<Vec<(u32, f32)>> {
    let pairs: Vec<(Value, Value)> = match fields.peek("logit_bias") {
        Some(Value::Object(_)) => {
            let biases: Map<_, _> = fields.require("logit_bias")?;
            biases.into_iter().map(|(id, bias)| (id.parse::<u32>().ok().into(), bias)).collect()
        }
        _ => fields.take("logit_bias")?.unwrap_or_default(),
    };
    let read = |(id, bias): (Value, Value)| {
        let number = || bias.as_f64().map(|bias| bias as f32).filter(|bias| bias.is_finite());
        Some((id.as_u64()?.try_into().ok()?, if bias == false { f32::NEG_INFINITY } else { number()? }))
    };
    let biases = pairs.into_iter().map(read).collect::<Option<_>>();
    biases.ok_or_else(|| Failure::bad_request("`logit_bias` is wrong: write it as in {\"50256\": -100}"))
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default().trim()
}

pub fn check_ids(tokenizer: &Tokenizer, tokens: &[u32]) -> Outcome<()> {
    match tokens.iter().find(|&&token| token as usize >= tokenizer.len()) {
        Some(token) => {
            refuse!("there is no token {token}: this model's ids go from 0 to {}", tokenizer.len() - 1)
        }
        None => Ok(()),
    }
}

pub fn spell(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    let bytes: Vec<u8> = tokens.iter().flat_map(|&token| tokenizer.spelling(token)).copied().collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn encode(tokenizer: &Tokenizer, text: &str, context: usize) -> Outcome<Vec<u32>> {
    if text.len() > PIECE_BYTES {
        let (mut rest, mut count) = (text, 0);
        while !rest.is_empty() {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            (rest, count) = (after, count + tokenizer.encode(piece, Special::Parse)?.len());
        }
        if count > context + TOKENS_PER_CUT * text.len().div_ceil(PIECE_BYTES) {
            Failure::check_length(count, context)?;
        }
    }
    Ok(tokenizer.encode_prompt(text)?)
}

/// Where the system part ends and where the last message begins: after the control token that opens the first
/// other message, and after the one that opens the last. Later prompts are likely to part from this one there.
fn marks(tokenizer: &Tokenizer, tokens: &[u32], messages: &[Value]) -> Vec<usize> {
    let text = spell(tokenizer, tokens);
    let lengths = tokens.iter().map(|&token| tokenizer.spelling(token).len());
    let ends: Vec<_> =
        lengths.scan(0, |end, length| Some(*end + length).inspect(|sum| *end = *sum)).collect();
    let token_at = |offset: usize| ends.partition_point(|&end| end <= offset);
    let after_control = |offset: usize| {
        let mut before = (0..token_at(offset)).rev().take(HEADER_TOKENS);
        before.find(|&index| tokenizer.is_control(tokens[index])).map(|index| index + 1)
    };
    fn opening(message: &Value) -> Option<&str> {
        let content = content(message);
        Some(&content[..content.floor_char_boundary(OPENING_BYTES)]).filter(|opening| !opening.is_empty())
    }

    let is_system = |message: &&Value| message["role"] == "system" || message["role"] == "developer";
    let first = messages.iter().find(|message| !is_system(message)).and_then(opening).and_then(|opening| {
        let mut places = text.match_indices(opening).map(|(offset, _)| offset);
        places.find_map(after_control).or_else(|| text.find(opening).map(token_at))
    });
    let last = messages.last().and_then(opening).and_then(|opening| {
        let mut places = text.rmatch_indices(opening).map(|(offset, _)| offset);
        places.find_map(after_control).or_else(|| text.rfind(opening).map(token_at))
    });
    first.into_iter().chain(last).collect()
}
