//! Checks a request's options, and sets up the sampler, the grammar and the parser of its reply.

use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use super::constraint::{Constraint, Trie, guarded};
use super::{LazyConstraint, LazySampler, ReasoningBudget, Reply, Transcript};
use crate::error::{Result, fail};
use crate::session::{RequestOptions, ToolChoice};
use crate::text::reply::{Format, Gbnf, Grammar, GrammarSpec, Parser, Stops, Thinking, Tool};
use crate::text::{Special, Tokenizer};

/// The text of a chat's prompt.
#[derive(Clone, Copy)]
pub struct ChatText<'a> {
    /// The messages, up to the end of the generation prompt.
    pub prompt: &'a str,
    /// The start of the assistant's turn that follows, with its markers. It is usually empty.
    pub prefill: &'a str,
}

/// What all replies of one model share.
pub struct ReplyFactory {
    pub(super) tokenizer: Arc<Tokenizer>,
    /// The length of a row of logits.
    pub(super) vocabulary: usize,
    format: &'static Format,
    /// Whether the chat template has markers for reasoning, so that a grammar should leave room for it.
    may_reason: bool,
    /// The tokens that are a whole marker of reasoning or content.
    prose_markers: Arc<[u32]>,
    /// Those, and the tokens that are a whole marker of a tool call.
    all_markers: Arc<[u32]>,
    /// It is large, so it is only built for the first request that needs a grammar.
    trie: OnceLock<Result<Arc<Trie>, String>>,
}

impl ReplyFactory {
    pub fn new(tokenizer: Arc<Tokenizer>, template_source: &str, vocabulary: usize) -> Result<Self> {
        let format = Format::detect(template_source);
        tracing::debug!("replies are read in the format of {}", format.name);
        let is_marker = |&token: &u32| {
            Format::is_tag(tokenizer.piece_with_special(token))
                && (token as usize) < vocabulary
                && !tokenizer.end_tokens().contains(&token)
        };
        let markers_in = |texts: &[&str]| -> Result<Arc<[u32]>> {
            Ok(tokenizer.encode(&texts.join(" "), Special::Parse)?.into_iter().filter(is_marker).collect())
        };
        Ok(Self {
            prose_markers: markers_in(&format.prose_markers())?,
            all_markers: markers_in(&[format.prose_markers(), format.call_markers()].concat())?,
            may_reason: format.is_reasoning_in(template_source),
            tokenizer,
            vocabulary,
            format,
            trie: OnceLock::new(),
        })
    }

    /// Sets up the reply to a prompt. `chat_text` is the prompt's text if it is a chat. Without it, the reply is raw
    /// text, in which neither reasoning nor tool calls are looked for.
    pub fn start(
        &self,
        options: RequestOptions,
        prompt: &[u32],
        chat_text: Option<ChatText>,
    ) -> Result<Reply> {
        self.check_logit_bias(&options.logit_bias)?;
        let is_chat = chat_text.is_some();
        let (offered, tools): (Vec<_>, Vec<_>) =
            if is_chat { callable_tools(&options)? } else { Vec::new() }.into_iter().unzip();
        let must_call = is_chat && options.requires_tool_call();
        let parallel_calls =
            options.parallel_tool_calls && !matches!(options.tool_choice, ToolChoice::Named(_));
        let (mut thinking, content) = chat_text
            .map_or((Thinking::Possible, ""), |text| self.format.after_prefill(text.prompt, text.prefill));

        let schema = options.schema.as_ref().filter(|_| !must_call);
        let mut constraint = None;
        if let Some(grammar) = &options.grammar {
            if options.schema.is_some() {
                fail!(Input, "a grammar and a JSON schema cannot both be enforced; leave one out");
            }
            if !tools.is_empty() {
                fail!(
                    Input,
                    "a grammar leaves the model no way to call a tool; leave out the grammar or the tools"
                );
            }
            let is_continued = thinking == Thinking::Answering;
            let constraint = constraint.insert(self.gbnf_constraint(grammar, is_chat, &mut thinking)?);
            if is_continued {
                constraint.start_with(content)?;
            }
        } else if must_call || schema.is_some() {
            let is_answering = thinking == Thinking::Answering;
            let constraint = constraint.insert(self.constraint(&GrammarSpec {
                schema,
                is_schema_strict: options.is_schema_strict,
                tools: if is_answering && !must_call { &[] } else { &offered },
                parallel_calls,
                format: is_chat.then_some(self.format),
                thinking: if thinking == Thinking::Possible && !self.may_reason {
                    Thinking::Over
                } else {
                    thinking
                },
            })?);
            // A prefill that is the start of the JSON is continued. After any other, the constrained text starts anew.
            if is_answering && (must_call || !constraint.start_with(content)?) {
                thinking = Thinking::Over;
            }
        }

        let lazy_constraint = match constraint {
            None => self.strict_calls(&offered, parallel_calls)?,
            Some(_) => None,
        };

        let mut banned = self.tokenizer.suppressed_tokens().to_vec();
        if options.ignore_eos && constraint.is_none() && lazy_constraint.is_none() {
            banned.extend(self.tokenizer.end_tokens());
        }
        let sampler = LazySampler::new(&options, &self.tokenizer, self.vocabulary, banned, prompt)?;

        let markers = if constraint.is_some() || !tools.is_empty() {
            Arc::clone(&self.all_markers)
        } else if is_chat {
            Arc::clone(&self.prose_markers)
        } else {
            Arc::default()
        };
        let mut budget = None;
        if is_chat && let Some(tokens) = options.reasoning_budget {
            let ending = self.reasoning_ending(&options.reasoning_budget_message, !tools.is_empty())?;
            budget = Some(ReasoningBudget::new(tokens, ending));
        }
        let parser = is_chat.then(|| Parser::new(self.format, thinking, tools, constraint.is_some()));
        Ok(Reply {
            tokenizer: Arc::clone(&self.tokenizer),
            markers,
            sampler,
            logit_bias: options.logit_bias,
            adjusted: Vec::new(),
            constraint,
            lazy_constraint,
            budget,
            logprobs: options.logprobs,
            reports_tokens: options.reports_tokens,
            transcript: Transcript::new(parser, Stops::new(options.stops)?, parallel_calls),
            is_seeded: options.sampling.seed.is_some(),
            last_token: None,
            end_token: None,
            generated_tokens: 0,
            max_tokens: options.max_tokens,
        })
    }

    fn check_logit_bias(&self, biases: &[(u32, f32)]) -> Result<()> {
        for &(token, bias) in biases {
            if token as usize >= self.vocabulary {
                fail!(Input, "a logit bias names token {token}, but the model has only {}", self.vocabulary);
            }
            if bias.is_nan() || bias == f32::INFINITY {
                fail!(Input, "the logit bias of token {token} is {bias} but must be a finite number");
            }
        }
        Ok(())
    }

    /// If a tool is `strict`, the grammar for calls that the model makes by its own choice. The other tools take any
    /// arguments in it, so that their schemas cannot make the request fail.
    fn strict_calls(&self, tools: &[&Value], parallel_calls: bool) -> Result<Option<LazyConstraint>> {
        let is_strict = |tool: &Value| tool["function"]["strict"] == true;
        if !tools.iter().copied().any(is_strict) {
            return Ok(None);
        }
        let loosen = |&tool: &&Value| match is_strict(tool) {
            true => tool.clone(),
            false => {
                json!({ "function": { "name": tool["function"]["name"], "parameters": { "type": "object" } } })
            }
        };
        let tools: Vec<_> = tools.iter().map(loosen).collect();
        let constraint = self.constraint(&GrammarSpec {
            schema: None,
            is_schema_strict: false,
            tools: &tools.iter().collect::<Vec<_>>(),
            parallel_calls,
            format: Some(self.format),
            thinking: Thinking::Over,
        })?;
        Ok(Some(LazyConstraint::new(constraint)))
    }

    fn constraint(&self, spec: &GrammarSpec) -> Result<Constraint> {
        self.compile(guarded(|| spec.build())?)
    }

    /// As in llama.cpp, the grammar applies from the first token. Reasoning that the prompt has opened, or that the
    /// format has a channel for, comes before it, unless the grammar itself has the marker that ends reasoning.
    /// `thinking` is changed to the state in which the parser must begin.
    fn gbnf_constraint(&self, text: &str, is_chat: bool, thinking: &mut Thinking) -> Result<Constraint> {
        let [_, closer] = self.format.thinking;
        let mut after_reasoning = None;
        if is_chat && !text.contains(closer) {
            let is_open = matches!(thinking, Thinking::Open | Thinking::Reasoning);
            if is_open || (self.format.has_channels && *thinking != Thinking::Answering) {
                after_reasoning = Some((self.format, *thinking));
            } else {
                *thinking = Thinking::Answering;
            }
        }
        let grammar = Gbnf::parse(text)?;
        let build = |tries_one_lexeme| {
            grammar.build(&self.tokenizer, self.vocabulary, after_reasoning, tries_one_lexeme)
        };
        // A long row of optional items is too much for the lexer, and not for the parser.
        self.compile(build(true)?).or_else(|_| self.compile(build(false)?))
    }

    fn compile(&self, grammar: Grammar) -> Result<Constraint> {
        match self
            .trie
            .get_or_init(|| Trie::new(&self.tokenizer, self.vocabulary, &self.all_markers).map(Arc::new))
        {
            Ok(trie) => Constraint::new(Arc::clone(trie), grammar),
            Err(cause) => fail!(Input, "no schema or grammar can be enforced with this vocabulary: {cause}"),
        }
    }

    /// The tokens that are forced on a model whose reasoning budget is spent.
    fn reasoning_ending(&self, message: &str, may_call: bool) -> Result<Vec<u32>> {
        let closer = self.format.thinking[1];
        if message.contains(closer) {
            fail!(Input, "the reasoning budget's message holds {closer}; leave that out, since it is added");
        }
        let mut ending = self.tokenizer.encode(message, Special::AsText)?;
        ending.extend(self.tokenizer.encode(&self.format.end_of_thinking(may_call), Special::Parse)?);
        if let Some(token) = ending.iter().find(|&&token| token as usize >= self.vocabulary) {
            fail!(Input, "the reasoning budget's message needs token {token}, which the model cannot write");
        }
        Ok(ending)
    }
}

/// The tools that the tool choice allows the model to call, as they were sent and as the parser knows them.
fn callable_tools(options: &RequestOptions) -> Result<Vec<(&Value, Tool)>> {
    if options.tool_choice == ToolChoice::None {
        return Ok(Vec::new());
    }
    let mut tools =
        options.tools.iter().map(|tool| Ok((tool, Tool::new(tool)?))).collect::<Result<Vec<_>>>()?;
    if let ToolChoice::Named(name) = &options.tool_choice {
        tools.retain(|(_, tool)| tool.name == *name);
        if tools.is_empty() {
            fail!(Input, "the tool choice names {name:?}, which is not among the tools");
        }
    } else if options.tool_choice == ToolChoice::Required && tools.is_empty() {
        fail!(Input, "the tool choice requires a call, but there are no tools");
    }
    Ok(tools)
}
