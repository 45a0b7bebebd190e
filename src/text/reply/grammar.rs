//! Writes the grammar of a constrained reply, in llguidance's dialect of Lark.
//!
//! Its lexer takes the longest match and never goes back. So where one text is the start of another that may
//! stand in its place, the two must differ in the very next character.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::Thinking;
use super::calls::{MAX_WORD_BYTES, ends_name, quoted};
use super::formats::{Format, GEMMA_QUOTE, Pairs, Step, channel};
use super::tools::{Tool, constants, narrowed, types};
use crate::error::{Result, fail};
use crate::size::{MIB, Size};

const MAX_GRAMMAR: Size = Size(MIB);
/// How deep a schema for Gemma's syntax may be, through its references.
const MAX_DEPTH: usize = 64;
/// The key of an argument that the schema does not list.
const ANY_KEY: &str = "/[a-zA-Z0-9_.-]{1,64}/";

/// What a reply must be, after any reasoning: JSON that fits the schema, or calls of these tools.
pub struct Demand<'a> {
    pub schema: Option<&'a Value>,
    pub tools: &'a [Tool],
    pub allows_several: bool,
}

impl Demand<'_> {
    /// Without a format, the reply is raw text.
    pub fn grammar(&self, format: Option<&Format>, thinking: Thinking) -> Result<String> {
        let mut grammar = Grammar::default();
        let has_channels = format.is_some_and(|format| format.has_channels);
        let mut answers = Vec::new();
        if let Some(schema) = self.schema {
            let json = match schema {
                Value::Object(schema) => grammar.json(schema.clone())?,
                Value::Bool(true) => grammar.json(Map::new())?,
                _ => fail!(Input, "a JSON schema must be an object"),
            };
            answers.push(literal(if has_channels { channel::FINAL } else { "" }) + &json);
        }
        let mut reasoning = String::new();
        if let Some(format) = format {
            if !self.tools.is_empty() {
                answers.push(grammar.calls(format, self.tools, self.allows_several)?);
            }
            if thinking != Thinking::Over {
                let [open, close] = format.thinking;
                let gap = if has_channels { literal(channel::START) } else { r"/[ \n]{1,2}/?".into() };
                reasoning = format!("{} {gap}", grammar.raw_text(&Value::Null, close)?);
                if thinking == Thinking::Possible {
                    // GLM 4.5 starts its turn with a new line.
                    let lead = if has_channels { "" } else { r#""\n"? "# };
                    reasoning = format!("{lead}({}{reasoning})?", literal(open));
                }
            }
        }
        Ok(format!("start: {reasoning} ({})\n{}", answers.join(" | "), grammar.rules))
    }
}

#[derive(Default)]
struct Grammar {
    rules: String,
    count: usize,
    /// Of all rules, with those that were written before, so that this bounds the time too.
    bytes: u64,
    /// The rules by their bodies, so that none is written twice.
    names: HashMap<String, String>,
    /// The rules for Gemma's values, by the address of their schema, since one may refer to itself.
    values: HashMap<*const Value, String>,
}

impl Grammar {
    fn new_name(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    fn define(&mut self, head: &str, body: &str) -> Result<()> {
        self.rules += &format!("{head}: {body}\n");
        self.charge(body)
    }

    fn charge(&mut self, body: &str) -> Result<()> {
        self.bytes += body.len() as u64;
        if self.bytes > MAX_GRAMMAR.0 {
            fail!(Input, "the schemas to enforce take more than {MAX_GRAMMAR}; send fewer or smaller ones");
        }
        Ok(())
    }

    fn rule(&mut self, options: &str, body: String) -> Result<String> {
        if let Some(name) = self.names.get(&body).cloned() {
            return self.charge(&body).map(|()| name);
        }
        let name = self.new_name();
        self.define(&format!("{name}{options}"), &body)?;
        self.names.insert(body, name.clone());
        Ok(name)
    }

    /// JSON on one line. Where whitespace is free, a small model may write nothing else.
    fn json(&mut self, mut schema: Map<String, Value>) -> Result<String> {
        let style = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
        schema.insert("x-guidance".into(), style);
        self.rule("", format!("%json {}", Value::Object(schema)))
    }

    /// JSON for a part of a tool's schema, with the definitions that it may refer to.
    fn json_part(&mut self, tool: &Tool, schema: &Value) -> Result<String> {
        let mut part = schema.as_object().cloned().unwrap_or_default();
        if schema.to_string().contains("\"$ref\"") {
            for key in ["$defs", "definitions"] {
                part.extend(tool.parameters.get(key).map(|definitions| (key.into(), definitions.clone())));
            }
        }
        self.json(part)
    }

    /// Any text of the schema's length, and then the first `end`.
    fn raw_text(&mut self, schema: &Value, end: &str) -> Result<String> {
        let least = schema["minLength"].as_u64().unwrap_or(0);
        let most = schema["maxLength"].as_u64().map(|most| most.to_string()).unwrap_or_default();
        self.rule("[lazy]", format!("/(?s:.{{{least},{most}}})/ {}", literal(end)))
    }

    fn calls(&mut self, format: &Format, tools: &[Tool], allows_several: bool) -> Result<String> {
        let calls: Vec<String> = tools.iter().map(|tool| self.call(format, tool)).collect::<Result<_>>()?;
        let call = self.rule("", calls.join(" | "))?;
        let opener = literal(format.openers.first().unwrap_or(&""));
        let [open, close] = format.list.unwrap_or_default().map(literal);
        let more = format.between.filter(|_| allows_several).map(|between| {
            format!("({}{}{call})*", literal(between), if format.list.is_some() { "" } else { &opener })
        });
        Ok(format!("{opener}{open}{call} {} {close}", more.unwrap_or_default()))
    }

    fn call(&mut self, format: &Format, tool: &Tool) -> Result<String> {
        let name = &tool.name;
        let mut steps = Vec::new();
        for step in format.call {
            steps.push(match step {
                Step::Text(text) | Step::Close(text) => literal(text),
                Step::Name(end) => {
                    if name.len() > MAX_WORD_BYTES || name.contains(|next| ends_name(next, *end)) {
                        fail!(
                            Input,
                            "this model cannot write the tool name {name:?}; use letters, digits, _ and -"
                        );
                    }
                    literal(name)
                }
                Step::Id(_, lark) => (*lark).into(),
                Step::Header => literal(channel::JSON_BODY),
                Step::Json => self.json(arguments_schema(tool))?,
                // Cut as JSON is, since JSON content may start in the same way.
                Step::Object(key) => {
                    let start = ["{", "\"name\"", ": ", &quoted(name), ", ", &quoted(key), ": "];
                    format!("{}{} \"}}\"", start.map(literal).concat(), self.json(arguments_schema(tool))?)
                }
                Step::Pairs(tags) => self.pairs(tags, tool)?,
                Step::Gemma => self.gemma_object(tool, listed_arguments(tool)?, 0)?,
            });
        }
        Ok(steps.join(" "))
    }

    fn pairs(&mut self, tags: &Pairs, tool: &Tool) -> Result<String> {
        let root = listed_arguments(tool)?;
        let end = literal(tags.end);
        let Some(properties) = root["properties"].as_object() else {
            let value = self.tagged_value(tags, tool, "", &Value::Null)?;
            return Ok(format!("({}{ANY_KEY} ({value}))* {end}", literal(tags.before_key)));
        };
        let mut pairs = String::new();
        for (key, schema) in properties {
            let pair = self.tagged_value(tags, tool, &[tags.before_key, key].concat(), schema)?;
            pairs += &format!("({pair}){} ", if is_required(root, key) { "" } else { "?" });
        }
        Ok(pairs + &end)
    }

    /// A value with its tags. `lead` is written with the first, so that no key is the start of another.
    fn tagged_value(&mut self, tags: &Pairs, tool: &Tool, lead: &str, schema: &Value) -> Result<String> {
        let alternatives = tool.alternatives(schema);
        let narrow =
            |is_text| Vec::from_iter(alternatives.iter().filter_map(|plain| narrowed(plain, is_text)));
        let ways = match tags.before_json {
            Some(before_json) => vec![(tags.before_value, narrow(true)), (before_json, narrow(false))],
            None => vec![(tags.before_value, alternatives.iter().copied().cloned().collect())],
        };
        let mut written = Vec::new();
        for (before, schemas) in ways.iter().filter(|(_, schemas)| !schemas.is_empty()) {
            let values = self.values_before(tags.after_value, tool, schemas)?;
            written.push(literal(&[lead, before].concat()) + &self.rule("", choice(tool, &values)?)?);
        }
        choice(tool, &written)
    }

    /// The values of some plain schemas, raw if they are strings, each with `end` after it.
    fn values_before(&mut self, end: &str, tool: &Tool, schemas: &[Value]) -> Result<Vec<String>> {
        let is_text = |plain: &&Value| constants(plain).is_none() && types(plain).contains(&"string");
        // Raw text covers every other value, and the lexer could not tell them apart.
        if let Some(text) = schemas.iter().find(is_text) {
            return Ok(vec![self.raw_text(text, end)?]);
        }
        let mut values = Vec::new();
        for plain in schemas {
            match constants(plain) {
                Some(constants) => values.extend(constants.iter().map(|constant| {
                    literal(&(constant.as_str().map_or_else(|| constant.to_string(), String::from) + end))
                })),
                None => values.push(format!("{} {}", self.json_part(tool, plain)?, literal(end))),
            }
        }
        Ok(values)
    }

    fn gemma_value(&mut self, tool: &Tool, schema: &Value, depth: usize) -> Result<String> {
        if depth > MAX_DEPTH {
            fail!(
                Input,
                "the schema of the tool {:?} is over {MAX_DEPTH} levels deep; flatten it",
                tool.name
            );
        }
        let mut names = Vec::new();
        for plain in tool.alternatives(schema) {
            // Every absent schema is the same one, which allows anything.
            let address = if plain.is_object() { std::ptr::from_ref(plain) } else { std::ptr::null() };
            if !self.values.contains_key(&address) {
                let name = self.new_name();
                self.values.insert(address, name.clone());
                let values = match constants(plain) {
                    Some(constants) => constants.iter().map(|value| literal(&gemma_text(value))).collect(),
                    None => self.gemma_types(tool, plain, depth)?,
                };
                self.define(&name, &choice(tool, &values)?)?;
            }
            names.push(self.values[&address].clone());
        }
        Ok(format!("({})", choice(tool, &names)?))
    }

    fn gemma_types(&mut self, tool: &Tool, schema: &Value, depth: usize) -> Result<Vec<String>> {
        let value = |name| match name {
            "string" => Ok(literal(GEMMA_QUOTE) + &self.raw_text(schema, GEMMA_QUOTE)?),
            "object" => self.gemma_object(tool, schema, depth),
            "array" => {
                let item = self.gemma_value(tool, &schema["items"], depth + 1)?;
                let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
                let more = match most {
                    Some(0) => return Ok("\"[\" \"]\"".into()),
                    Some(1) => String::new(),
                    Some(most) => format!("(\",\" {item}){{{},{}}}", least.saturating_sub(1), most - 1),
                    None => format!("(\",\" {item}){{{},}}", least.saturating_sub(1)),
                };
                Ok(format!("\"[\" ({item} {more}){} \"]\"", if least == 0 { "?" } else { "" }))
            }
            scalar => {
                let mut schema = schema.as_object().cloned().unwrap_or_default();
                schema.insert("type".into(), scalar.into());
                self.json_part(tool, &schema.into())
            }
        };
        types(schema).into_iter().map(value).collect()
    }

    fn gemma_object(&mut self, tool: &Tool, schema: &Value, depth: usize) -> Result<String> {
        let Some(properties) = schema["properties"].as_object() else {
            let value = self.gemma_value(tool, &schema["additionalProperties"], depth + 1)?;
            return Ok(format!("\"{{\" ({ANY_KEY} \":\" {value} (\",\" {ANY_KEY} \":\" {value})*)? \"}}\""));
        };
        // The template sorts the keys. From the last: what may come first, and what after another member.
        let mut properties = Vec::from_iter(properties);
        properties.sort_by_key(|(key, _)| key.to_lowercase());
        let (mut first, mut later) = (literal("}"), literal("}"));
        for (key, property) in properties.into_iter().rev() {
            let value = self.gemma_value(tool, property, depth + 1)?;
            let member = format!("{}{value} {later}", literal(&format!("{key}:")));
            let or = |rest: &str| if is_required(schema, key) { String::new() } else { format!(" | {rest}") };
            first = self.rule("", format!("{member}{}", or(&first)))?;
            later = self.rule("", format!("\",\" {member}{}", or(&later)))?;
        }
        Ok(format!("\"{{\" {first}"))
    }
}

/// A text as an item of a rule, with a space after it.
fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { quoted(text) + " " }
}

fn choice(tool: &Tool, alternatives: &[String]) -> Result<String> {
    if alternatives.is_empty() {
        fail!(Input, "the schema of the tool {:?} has a part that no value fits", tool.name);
    }
    Ok(alternatives.join(" | "))
}

fn is_required(schema: &Value, key: &str) -> bool {
    schema["required"].as_array().is_some_and(|keys| keys.iter().any(|required| required == key))
}

/// Whether `properties` tells all that there is to know about the keys.
fn lists_all_keys(schema: &Value) -> bool {
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    ["anyOf", "oneOf", "allOf", "$ref"].iter().all(|key| schema.get(key).is_none())
        && required.all(|key| schema["properties"].get(key).is_some())
}

/// The schema of the arguments, for a syntax that is not JSON.
fn listed_arguments(tool: &Tool) -> Result<&Value> {
    if !lists_all_keys(tool.root()) {
        fail!(Input, "for this model, the tool {:?} must list its arguments in `properties`", tool.name);
    }
    Ok(tool.root())
}

/// The schema of the arguments: an object, and without keys that the tool does not know.
fn arguments_schema(tool: &Tool) -> Map<String, Value> {
    let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
    schema.insert("type".into(), "object".into());
    if schema.contains_key("properties") && lists_all_keys(&tool.parameters) {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema
}

fn gemma_text(value: &Value) -> String {
    match value {
        Value::String(text) => [GEMMA_QUOTE, text, GEMMA_QUOTE].concat(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(gemma_text)).join(",")),
        Value::Object(members) => {
            let members = members.iter().map(|(key, value)| format!("{key}:{}", gemma_text(value)));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
        scalar => scalar.to_string(),
    }
}
