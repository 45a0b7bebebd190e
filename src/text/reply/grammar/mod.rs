//! Writes the grammar of a constrained reply, for llguidance.

mod automata;
mod gbnf;
mod numbers;
mod objects;
mod regexes;
mod rules;
mod scalars;
mod values;

use std::cell::Cell;

use llguidance::derivre::RegexAst::{Concat, Literal};
use serde_json::{Value, json};

use automata::Automata;
pub use gbnf::Gbnf;
use regexes::Spelling;
use rules::{Rule, Rules};
use values::{Syntax, Values};

use super::calls::{MAX_WORD_BYTES, ends_name, quoted};
use super::formats::{Element, Format, channel, nested};
use super::schema::{Counts, Document, FUEL, Mode};
use super::start::Thinking;
use super::tools::Tool;
use crate::error::{Result, fail};

pub struct Grammar {
    /// The rules, in llguidance's dialect of Lark.
    pub text: String,
    /// An upper estimate of the memory that compiling them takes.
    pub compile_bytes: usize,
}

/// What a constrained reply must be, after any reasoning: JSON that fits the schema, or calls of these tools.
pub struct GrammarSpec<'a> {
    pub schema: Option<&'a Value>,
    /// Whether a keyword of the schema that cannot be enforced is an error.
    pub is_schema_strict: bool,
    /// The tools in OpenAI's format, which [`Tool::new`] has accepted.
    pub tools: &'a [&'a Value],
    /// Whether the reply may have more than one call.
    pub parallel_calls: bool,
    /// It is `None` for a raw completion, which has neither reasoning nor calls.
    pub format: Option<&'static Format>,
    pub thinking: Thinking,
}

impl GrammarSpec<'_> {
    pub fn build(&self) -> Result<Grammar> {
        // Conditions can multiply the rules beyond the limits. What is not strict can do without them.
        self.build_in(Mode::Lenient).or_else(|_| self.build_in(Mode::Loose))
    }

    /// `mode` is that of the schemas that are not strict.
    fn build_in(&self, mode: Mode) -> Result<Grammar> {
        let fuel = Cell::new(FUEL);
        let mut builder =
            Builder { rules: Rules::default(), automata: Automata::default(), fuel: &fuel, mode };
        let mut answers = Vec::new();
        if let Some(schema) = self.schema {
            if !schema.is_object() && !schema.is_boolean() {
                fail!(Input, "a JSON schema must be an object");
            }
            let needs_header =
                self.format.is_some_and(|format| format.has_channels) && self.thinking != Thinking::Answering;
            let header = builder.rules.literal(if needs_header { channel::FINAL } else { "" });
            let json = builder.values(schema, "the schema".into(), self.is_schema_strict)?.content()?;
            answers.push(vec![header, json]);
        }
        let mut before = builder.rules.sequence(&[]);
        if let Some(format) = self.format {
            if !self.tools.is_empty() {
                answers.push(builder.calls(format, self)?);
            }
            before = reasoning(&mut builder.rules, format, self.thinking);
        }
        let answer = builder.rules.choice(answers);
        let start = builder.rules.sequence(&[before, answer]);
        match builder.rules.finish(start)? {
            Some(grammar) => Ok(grammar),
            None => fail!(
                Input,
                "no value fits the schema; look for limits, types or references that contradict each other"
            ),
        }
    }
}

/// The free text that may come before the answer, given the state in which the prompt left the turn.
fn reasoning(rules: &mut Rules, format: &Format, thinking: Thinking) -> Rule {
    let [open, close] = format.thinking;
    let gap = if format.has_channels {
        rules.literal(channel::START)
    } else if let Some(marker) = format.after_reasoning {
        rules.literal(marker)
    } else {
        let whitespace = rules.regex(r"[ \n]{1,2}");
        rules.optional(&[whitespace])
    };
    let text = rules.terminal(&Concat(vec![Spelling::Plain.text(Counts::ANY), Literal(close.into())]), true);
    match thinking {
        Thinking::Over if format.has_channels => gap,
        Thinking::Over | Thinking::Answering => rules.sequence(&[]),
        Thinking::Open | Thinking::Reasoning => rules.sequence(&[text, gap]),
        Thinking::Possible => {
            // GLM 4.5 starts its turn with a newline.
            let newline = rules.literal(if format.has_channels { "" } else { "\n" });
            let open = rules.literal(open);
            let mut blocks = vec![vec![open, text, gap], Vec::new()];
            blocks.extend(format.closes_absent_reasoning.then(|| vec![rules.literal(close), gap]));
            let parts = [rules.optional(&[newline]), rules.choice(blocks)];
            rules.sequence(&parts)
        }
    }
}

struct Builder<'a> {
    rules: Rules,
    automata: Automata,
    fuel: &'a Cell<usize>,
    mode: Mode,
}

impl<'a> Builder<'a> {
    fn values<'s>(&mut self, schema: &'s Value, name: String, is_strict: bool) -> Result<Values<'s, '_>>
    where
        'a: 's,
    {
        let document =
            Document::new(schema, name, if is_strict { Mode::Strict } else { self.mode }, self.fuel)?;
        Ok(Values::new(document, &mut self.rules, &mut self.automata))
    }

    fn calls(&mut self, format: &'static Format, spec: &GrammarSpec) -> Result<Vec<Rule>> {
        let calls =
            spec.tools.iter().map(|tool| self.call(format, &tool["function"])).collect::<Result<_>>()?;
        let rules = &mut self.rules;
        let call = rules.choice(calls);
        // A message of gpt-oss that the prompt has begun must end before a call.
        let is_in_message = format.has_channels && spec.thinking == Thinking::Answering;
        let restart = rules.literal(&if is_in_message {
            [channel::END, channel::START].concat()
        } else {
            String::new()
        });
        let opener = rules.literal(format.openers.first().unwrap_or(&""));
        let [open, close] = format.list_brackets.unwrap_or_default().map(|bracket| rules.literal(bracket));
        let mut sequence = vec![restart, opener, open, call];
        if let Some(separator) = format.separator.filter(|_| spec.parallel_calls) {
            // Outside a list, each call has an opener of its own.
            let repeated_opener = if format.list_brackets.is_some() { rules.sequence(&[]) } else { opener };
            if separator == "\n" && format.list_brackets.is_none() {
                // Some of these families write no newline between calls, some several, and some one after each call.
                // If a newline could only lead to another call, the last would have to invent one.
                let newlines = rules.regex(r"\n{1,3}");
                let gap = rules.optional(&[newlines]);
                sequence.extend([rules.repeat(&[gap, opener, call], Counts::ANY), gap]);
            } else {
                let separator = rules.literal(separator);
                sequence.push(rules.repeat(&[separator, repeated_opener, call], Counts::ANY));
            }
        }
        sequence.push(close);
        Ok(sequence)
    }

    fn call(&mut self, format: &'static Format, function: &Value) -> Result<Vec<Rule>> {
        let name = function["name"].as_str().unwrap_or_default();
        let mut sequence = Vec::new();
        for element in format.call {
            let rule = match element {
                Element::Text(text) | Element::Closing(text) => self.rules.literal(text),
                Element::Name(end) => {
                    if name.len() > MAX_WORD_BYTES || name.contains(|next| ends_name(next, *end)) {
                        fail!(
                            Input,
                            "this model cannot write the tool name {name:?}; use letters, digits, _ and -"
                        );
                    }
                    self.rules.literal(name)
                }
                Element::Id(_, regex) => match regex.strip_suffix('?') {
                    Some(id) => {
                        let id = self.rules.regex(id);
                        self.rules.optional(&[id])
                    }
                    None => self.rules.regex(regex),
                },
                Element::ChannelHeader => self.rules.literal(channel::JSON_BODY),
                // The literals are split where JSON's lexemes are, because the other choice may be JSON content that
                // starts with the same characters.
                Element::JsonCall(key) => {
                    let start = ["{", "\"name\"", ": ", &quoted(name), ", ", &quoted(key), ": "];
                    sequence.extend(start.map(|text| self.rules.literal(text)));
                    sequence.push(self.arguments(function, element)?);
                    self.rules.literal("}")
                }
                Element::NestedArguments => {
                    sequence.push(self.arguments(function, element)?);
                    self.rules.literal(&nested::END[nested::PREFIX.len()..])
                }
                Element::JsonArguments
                | Element::TaggedArguments(_)
                | Element::GemmaArguments
                | Element::PythonArguments => self.arguments(function, element)?,
            };
            sequence.push(rule);
        }
        self.rules.check_size()?;
        Ok(sequence)
    }

    fn arguments(&mut self, function: &Value, element: &'static Element) -> Result<Rule> {
        let no_arguments = json!({"properties": {}});
        let schema =
            Some(&function["parameters"]).filter(|schema| !schema.is_null()).unwrap_or(&no_arguments);
        let name = Tool::schema_name(function["name"].as_str().unwrap_or_default());
        let values = self.values(schema, name, function["strict"] == true)?;
        match element {
            Element::TaggedArguments(tags) => values.arguments(Syntax::Json, Some(tags)),
            Element::GemmaArguments => values.arguments(Syntax::Gemma, None),
            Element::PythonArguments => values.arguments(Syntax::Python, None),
            Element::NestedArguments => values.arguments(Syntax::Nested, None),
            _ => values.arguments(Syntax::Json, None),
        }
    }
}
