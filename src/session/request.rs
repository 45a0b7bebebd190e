//! What a front end asks of the model, in no particular API.

use serde_json::{Map, Value};

use super::LiveUsage;
use super::reply::Reply;
use crate::engine::sampling::{Chain, Sampling};

pub struct Request {
    pub prompt: Prompt,
    pub options: RequestOptions,
}

#[derive(Clone)]
pub enum Prompt {
    /// Messages in OpenAI's shape, each with a string as its content. The model writes the assistant's next turn.
    Chat(Vec<Value>),
    /// The same, but the last message is the start of the assistant's turn, and the model continues it.
    OpenChat(Vec<Value>),
    /// Text that the model continues. No template is applied, and the reply is not parsed.
    Text(String),
    /// The same, as token ids.
    Tokens(Vec<u32>),
}

impl Prompt {
    /// The messages, if the prompt is a chat.
    pub fn messages(&self) -> Option<&[Value]> {
        match self {
            Self::Chat(messages) | Self::OpenChat(messages) => Some(messages),
            Self::Text(_) | Self::Tokens(_) => None,
        }
    }
}

/// Whether the model may or must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model sees the tools, but its answer is not searched for calls.
    None,
    /// The model decides.
    #[default]
    Auto,
    /// The model must call at least one of the tools, with arguments that fit the tool's schema.
    Required,
    /// The model must call the tool of this name once, with arguments that fit its schema.
    Named(String),
}

#[derive(Clone, Debug)]
pub struct RequestOptions {
    pub sampling: Sampling,
    pub chain: Chain,
    pub max_tokens: usize,
    /// Bans the end tokens, unless there is a schema, a grammar or a tool call to enforce.
    pub ignore_eos: bool,
    /// Each number is added to the logit of its token. Minus infinity bans the token.
    pub logit_bias: Vec<(u32, f32)>,
    /// Strings that end the reply. They are looked for in the content, and not in reasoning or tool calls.
    pub stops: Vec<String>,
    /// If given, each token's log probability is reported, with those of this many likeliest tokens.
    pub logprobs: Option<usize>,
    /// Whether each token's id is reported.
    pub reports_tokens: bool,
    /// The tools, in OpenAI's shape.
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    pub parallel_tool_calls: bool,
    /// The JSON schema that the content must fit.
    pub schema: Option<Value>,
    /// Whether a keyword of the schema that cannot be enforced is an error. A tool says so with its field `strict`.
    pub is_schema_strict: bool,
    /// A grammar in GBNF that the reply must fit. It excludes a schema, and tools that may be called.
    pub grammar: Option<String>,
    /// Messages that go before those of a chat. A system message among them gives way to the chat's own.
    pub preset_messages: Vec<Value>,
    /// Whether the start of the prompt may come from the prompt cache.
    pub cache_prompt: bool,
    /// After this many tokens of reasoning, the message below and the closing marker are written for the model.
    pub reasoning_budget: Option<usize>,
    pub reasoning_budget_message: String,
    /// What the chat template sees besides the messages and the tools.
    pub template_variables: Map<String, Value>,
    /// Whether the chat template opens the assistant's turn after the messages of a [`Prompt::Chat`].
    pub add_generation_prompt: bool,
}

impl Default for RequestOptions {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            chain: Chain::default(),
            max_tokens: usize::MAX,
            ignore_eos: false,
            logit_bias: Vec::new(),
            stops: Vec::new(),
            logprobs: None,
            reports_tokens: false,
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            schema: None,
            is_schema_strict: false,
            grammar: None,
            preset_messages: Vec::new(),
            cache_prompt: true,
            reasoning_budget: None,
            reasoning_budget_message: String::new(),
            template_variables: Map::new(),
            add_generation_prompt: true,
        }
    }
}

impl RequestOptions {
    /// Tells the chat template whether to ask the model to reason before it answers.
    pub fn set_reasoning(&mut self, is_enabled: bool) {
        self.template_variables.insert("enable_thinking".into(), is_enabled.into());
    }

    /// Tells the chat template how much reasoning to ask for, as in "low" or "high".
    pub fn set_reasoning_effort(&mut self, effort: &str) {
        self.template_variables.insert("reasoning_effort".into(), effort.into());
    }

    /// Tells the chat template whether to keep the reasoning of earlier turns in the prompt.
    pub fn set_reasoning_preserved(&mut self, is_preserved: bool) {
        // Each family of templates has its own name for this.
        self.template_variables.insert("preserve_thinking".into(), is_preserved.into());
        for name in ["clear_thinking", "truncate_history_thinking", "drop_thinking"] {
            self.template_variables.insert(name.into(), (!is_preserved).into());
        }
    }

    pub fn requires_tool_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// Whether the reply is kept within a grammar, which takes [`GRAMMAR_BYTES_PER_TOKEN`](super::GRAMMAR_BYTES_PER_TOKEN).
    pub fn needs_grammar(&self) -> bool {
        self.schema.is_some() || self.grammar.is_some() || self.requires_tool_call()
    }
}

/// A request that has been checked and tokenized, and is ready for a session.
pub struct PreparedRequest {
    pub(super) tokens: Vec<u32>,
    /// The positions in `tokens` at which later prompts are likely to diverge from this one.
    pub(super) message_starts: Vec<usize>,
    pub(super) cache_prompt: bool,
    pub(super) reply: Reply,
    /// If the prompt is scored, the number of alternatives to report for each of its tokens.
    pub(super) prompt_logprobs: Option<usize>,
    pub(super) usage: LiveUsage,
}

impl PreparedRequest {
    pub(super) fn new(
        tokens: Vec<u32>,
        message_starts: Vec<usize>,
        cache_prompt: bool,
        reply: Reply,
    ) -> Self {
        Self {
            tokens,
            message_starts,
            cache_prompt,
            reply,
            prompt_logprobs: None,
            usage: LiveUsage::default(),
        }
    }

    /// Has [`Event::Logprobs`](super::Event::Logprobs) come also for each token of the prompt but the first, and for an
    /// end token, each with this many alternatives.
    pub fn score_prompt(&mut self, alternatives: usize) {
        self.prompt_logprobs = Some(alternatives);
    }

    pub fn live_usage(&self) -> LiveUsage {
        self.usage.clone()
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn prompt_tokens(&self) -> usize {
        self.tokens.len()
    }

    /// The most memory that the request holds while it waits and runs, beyond what the plan counts for each slot.
    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.tokens) + self.reply.heap_bytes()
    }
}
