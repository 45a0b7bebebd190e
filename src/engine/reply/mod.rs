//! From logits to the events of a reply: sampling, constraints, the reasoning budget, parsing and stopping.

mod constraint;
#[cfg(test)]
mod tests;
mod transcript;

use std::sync::{Arc, OnceLock};

use constraint::{Constraint, Trie};
use serde_json::Value;
use transcript::Transcript;

use super::sampling::{Logprobs, Sampler, Sampling};
use crate::error::{Error, Result, fail};
use crate::text::reply::{Demand, Format, Parser, Stops, Thinking, Tool};
use crate::text::{Special, Tokenizer};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
}

#[derive(Clone, Debug)]
pub struct ReplyOptions {
    pub sampling: Sampling,
    pub most_tokens: usize,
    /// Never chooses an end token, unless there is a schema or a call to enforce.
    pub ignore_eos: bool,
    /// Added to the logits. Minus infinity bans a token.
    pub logit_bias: Vec<(u32, f32)>,
    /// They are looked for in the content, and not in reasoning or calls.
    pub stops: Vec<String>,
    /// How many alternatives to report with each token.
    pub logprobs: Option<usize>,
    /// If not, the reply is raw text and nothing is parsed.
    pub is_chat: bool,
    /// In OpenAI's shape.
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    pub parallel_tool_calls: bool,
    /// The JSON schema of the content.
    pub schema: Option<Value>,
    /// After this many tokens of reasoning, the message and the closing marker are written for the model.
    pub reasoning_budget: Option<usize>,
    pub reasoning_budget_message: String,
}

impl Default for ReplyOptions {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            most_tokens: usize::MAX,
            ignore_eos: false,
            logit_bias: Vec::new(),
            stops: Vec::new(),
            logprobs: None,
            is_chat: true,
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            schema: None,
            reasoning_budget: None,
            reasoning_budget_message: String::new(),
        }
    }
}

impl ReplyOptions {
    /// The tools that may be called, and whether one must be.
    fn callable(&self) -> Result<(Vec<Tool>, bool)> {
        if !self.is_chat || self.tool_choice == ToolChoice::None {
            return Ok((Vec::new(), false));
        }
        let mut tools = self.tools.iter().map(Tool::new).collect::<Result<Vec<_>>>()?;
        if let ToolChoice::Named(name) = &self.tool_choice {
            tools.retain(|tool| tool.name == *name);
            if tools.is_empty() {
                fail!(Input, "tool_choice names {name:?}, which is not among the tools");
            }
        } else if self.tool_choice == ToolChoice::Required && tools.is_empty() {
            fail!(Input, "tool_choice requires a call, but there are no tools");
        }
        Ok((tools, self.tool_choice != ToolChoice::Auto))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    End,
    Length,
    /// With the stop string that was found.
    Stop(String),
    ToolCalls,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    Token(u32),
    End(Finish),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Reasoning(String),
    Content(String),
    /// A whole call. Its arguments are the text of a JSON object.
    ToolCall {
        name: String,
        arguments: String,
    },
    /// For each token but an end token, before any text that it completes.
    Logprobs {
        chosen: (u32, f32),
        best: Vec<(u32, f32)>,
    },
}

/// What the replies of one model share.
pub struct Replier {
    tokenizer: Arc<Tokenizer>,
    vocabulary: usize,
    format: &'static Format,
    /// Whether the template knows of reasoning, so that a grammar should leave room for it.
    may_think: bool,
    /// The tokens that are a whole marker: of reasoning or content, and of anything.
    prose_markers: Arc<[u32]>,
    markers: Arc<[u32]>,
    /// Built for the first constraint.
    trie: OnceLock<Result<Trie, String>>,
}

impl Replier {
    /// The peak memory of the trie, for each token of the vocabulary. Four real ones took from 391 to 438.
    pub const BYTES_PER_WORD: u64 = 480;

    /// `vocabulary` is the length of a row of logits.
    pub fn new(tokenizer: Arc<Tokenizer>, template_source: &str, vocabulary: usize) -> Result<Self> {
        let format = Format::detect(template_source);
        tracing::debug!("replies are read in the format of {}", format.name);
        let is_marker = |&token: &u32| {
            let spelling = tokenizer.spelling(token);
            // DeepSeek's is only the middle of a tag.
            let is_tag = matches!(spelling, [b'<', _, .., b'>'] | [b'[', _, .., b']'])
                || spelling == "｜DSML｜".as_bytes();
            is_tag && (token as usize) < vocabulary && !tokenizer.end_tokens().contains(&token)
        };
        let tokens_in = |texts: &[&str]| -> Result<Arc<[u32]>> {
            Ok(tokenizer.encode(&texts.join(" "), Special::Parse)?.into_iter().filter(is_marker).collect())
        };
        let prose_markers = tokens_in(&format.prose_markers())?;
        let markers = tokens_in(&[format.prose_markers(), format.call_markers()].concat())?;
        let may_think = format.thinking.iter().any(|marker| template_source.contains(marker));
        Ok(Self { tokenizer, vocabulary, format, may_think, prose_markers, markers, trie: OnceLock::new() })
    }

    /// Prepares the reply to a prompt. This may take a while if there is a grammar to compile.
    pub fn start(&self, options: ReplyOptions, prompt: &[u32], prompt_text: &str) -> Result<Reply> {
        for &(token, bias) in &options.logit_bias {
            if token as usize >= self.vocabulary {
                fail!(Input, "logit_bias names token {token}, but the model has only {}", self.vocabulary);
            } else if bias.is_nan() || bias == f32::INFINITY {
                fail!(Input, "the logit_bias of token {token} is {bias} but must be a finite number");
            }
        }
        let (tools, must_call) = options.callable()?;
        let allows_several =
            options.parallel_tool_calls && !matches!(options.tool_choice, ToolChoice::Named(_));
        let thinking = self.format.thinking_after(prompt_text);
        let schema = options.schema.as_ref().filter(|_| !must_call);
        let constraint = (must_call || schema.is_some())
            .then(|| {
                self.constrain(&Demand { schema, tools: &tools, allows_several }, options.is_chat, thinking)
            })
            .transpose()?;

        let is_endless = options.ignore_eos && constraint.is_none();
        let ends = if is_endless { self.tokenizer.end_tokens() } else { &[] };
        let banned = [ends, self.tokenizer.suppressed_tokens()].concat();
        let mut sampler = Sampler::new(options.sampling, self.vocabulary, &banned)?;
        prompt.iter().for_each(|&token| sampler.accept(token));
        let markers = match options.is_chat {
            _ if constraint.is_some() || !tools.is_empty() => self.markers.clone(),
            true => self.prose_markers.clone(),
            false => Arc::default(),
        };
        let budget = options.reasoning_budget.filter(|_| options.is_chat);
        let budget =
            budget.map(|left| self.budget(left, &options.reasoning_budget_message, !tools.is_empty()));
        let parser = options.is_chat.then(|| Parser::new(self.format, thinking, tools, constraint.is_some()));
        Ok(Reply {
            tokenizer: self.tokenizer.clone(),
            markers,
            sampler,
            logit_bias: options.logit_bias,
            adjusted: Vec::new(),
            constraint,
            budget: budget.transpose()?,
            logprobs: options.logprobs,
            transcript: Transcript::new(parser, Stops::new(options.stops)?, allows_several),
            is_seeded: options.sampling.seed.is_some(),
            written: None,
            tokens: 0,
            most_tokens: options.most_tokens,
        })
    }

    fn constrain(&self, demand: &Demand, is_chat: bool, thinking: Thinking) -> Result<Constraint> {
        let thinking = if self.may_think || thinking == Thinking::Open { thinking } else { Thinking::Over };
        let grammar = demand.grammar(is_chat.then_some(self.format), thinking)?;
        let trie = self.trie.get_or_init(|| Trie::new(&self.tokenizer, self.vocabulary, &self.markers));
        let unfit = |cause| Error::Input(format!("no schema can be enforced with this vocabulary: {cause}"));
        Constraint::new(trie.as_ref().map_err(unfit)?, grammar)
    }

    fn budget(&self, left: usize, message: &str, may_call: bool) -> Result<Budget> {
        let closer = self.format.thinking[1];
        if message.contains(closer) {
            fail!(Input, "the reasoning budget's message holds {closer}; leave that out, since it is added");
        }
        let mut ending = self.tokenizer.encode(message, Special::AsText)?;
        ending.extend(self.tokenizer.encode(&self.format.end_of_thinking(may_call), Special::Parse)?);
        if let Some(token) = ending.iter().find(|&&token| token as usize >= self.vocabulary) {
            fail!(Input, "the reasoning budget's message needs token {token}, which the model cannot write");
        }
        Ok(Budget { left, ending, written: 0 })
    }
}

struct Budget {
    /// Tokens of reasoning.
    left: usize,
    /// The message and the closing marker.
    ending: Vec<u32>,
    /// How much of the ending is out, while it is being written.
    written: usize,
}

impl Budget {
    /// Counts the next token, and dictates it if the budget is spent.
    fn next(&mut self, transcript: &Transcript) -> Option<u32> {
        if self.written == 0 {
            if !transcript.is_reasoning() {
                return None;
            } else if self.left > 0 || transcript.is_undecided() {
                self.left = self.left.saturating_sub(1);
                return None;
            }
        }
        let token = *self.ending.get(self.written)?;
        self.written = (self.written + 1) % self.ending.len();
        Some(token)
    }
}

/// One reply as it is generated.
pub struct Reply {
    tokenizer: Arc<Tokenizer>,
    /// The tokens that are read as their text even if they are control tokens.
    markers: Arc<[u32]>,
    sampler: Sampler,
    logit_bias: Vec<(u32, f32)>,
    /// The logits after the bias and the constraint.
    adjusted: Vec<f32>,
    constraint: Option<Constraint>,
    budget: Option<Budget>,
    logprobs: Option<usize>,
    transcript: Transcript,
    is_seeded: bool,
    written: Option<u32>,
    tokens: usize,
    most_tokens: usize,
}

impl Reply {
    /// Chooses a token from the logits, and adds the events that it settles.
    pub fn advance(&mut self, logits: &[f32], events: &mut Vec<Event>) -> Result<Next> {
        self.written = None;
        if self.tokens == self.most_tokens {
            return Ok(Next::End(self.transcript.end(Finish::Length, events)));
        }
        self.sampler.check_length(logits)?;
        let dictated = self.budget.as_mut().and_then(|budget| budget.next(&self.transcript));
        let token = dictated.map_or_else(|| self.sample(logits), Ok)?;
        self.tokens += 1;
        if self.tokenizer.end_tokens().contains(&token) {
            return Ok(Next::End(self.transcript.end(Finish::End, events)));
        }
        self.sampler.accept(token);
        self.written = Some(token);
        let is_complete =
            self.constraint.as_mut().map_or(Ok(false), |constraint| constraint.accept(token))?;
        if let Some(count) = self.logprobs {
            let logprobs = Logprobs::new(logits);
            events.push(Event::Logprobs { chosen: (token, logprobs.of(token)), best: logprobs.best(count)? });
        }
        let is_marker = self.markers.contains(&token);
        let bytes = if is_marker { self.tokenizer.spelling(token) } else { self.tokenizer.piece(token) };
        Ok(match self.transcript.push(bytes, events) {
            Some(finish) => Next::End(finish),
            None if is_complete => Next::End(self.transcript.end(Finish::End, events)),
            None if self.tokens == self.most_tokens => Next::End(self.transcript.end(Finish::Length, events)),
            None => Next::Token(token),
        })
    }

    fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        if self.logit_bias.is_empty() && self.constraint.is_none() {
            return self.sampler.sample(logits);
        }
        logits.clone_into(&mut self.adjusted);
        for &(token, bias) in &self.logit_bias {
            // A huge bias must not pass for a broken model.
            let logit = &mut self.adjusted[token as usize];
            *logit = (*logit + bias).clamp(f32::NEG_INFINITY, f32::MAX);
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.restrict(&mut self.adjusted, &self.tokenizer, &self.markers)?;
        }
        self.sampler.sample(&self.adjusted)
    }

    /// Ends the reply where it is, and adds the events for what was held back.
    pub fn cut_short(&mut self, events: &mut Vec<Event>) {
        self.transcript.end(Finish::Length, events);
    }

    pub fn is_seeded(&self) -> bool {
        self.is_seeded
    }

    /// The token that the last [`advance`](Self::advance) added to the text, even if the reply ended with it.
    pub fn written(&self) -> Option<u32> {
        self.written
    }

    pub fn tokens_left(&self) -> usize {
        self.most_tokens - self.tokens
    }

    /// How many tokens were generated, with the one that ended the reply.
    pub fn tokens(&self) -> usize {
        self.tokens
    }
}
