//! Writes the grammar of a constrained reply, in llguidance's dialect of Lark.
//!
//! llguidance's lexer takes the longest match and never backtracks. So if two literals may stand at the same place
//! and one is a prefix of the other, what follows the shorter one must differ from the longer in its very first
//! character. Several rules below join or split literals for that reason alone.
//!
//! The builder's methods return Lark expressions as text, and add the rules that those refer to.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::Thinking;
use super::calls::{MAX_WORD_BYTES, ends_name, quoted};
use super::formats::{ArgumentTags, Element, Format, GEMMA_QUOTE, channel};
use super::tools::{Tool, constants, narrowed, types};
use crate::error::{Result, fail};
use crate::size::{MIB, Size};

const MAX_GRAMMAR: Size = Size(MIB);
/// The limit on the nesting of a schema that is translated to Gemma's syntax, with its references followed.
const MAX_DEPTH: usize = 64;
/// The pattern for an argument's key where the schema lists none.
const ANY_KEY: &str = "/[a-zA-Z0-9_.-]{1,64}/";

/// What a constrained reply must be, after any reasoning: JSON that fits the schema, or calls of these tools.
pub struct GrammarSpec<'a> {
    pub schema: Option<&'a Value>,
    pub tools: &'a [Tool],
    /// Whether the reply may have more than one call.
    pub parallel_calls: bool,
}

impl GrammarSpec<'_> {
    /// The grammar's text. `format` is `None` for a raw completion, which has neither reasoning nor calls.
    pub fn to_lark(&self, format: Option<&Format>, thinking: Thinking) -> Result<String> {
        let mut builder = GrammarBuilder::default();
        let mut answers = Vec::new();
        if let Some(schema) = self.schema {
            let json = match schema {
                Value::Object(schema) => builder.json(schema.clone())?,
                Value::Bool(true) => builder.json(Map::new())?,
                _ => fail!(Input, "a JSON schema must be an object"),
            };
            let has_channels = format.is_some_and(|format| format.has_channels);
            let header = if has_channels { channel::FINAL } else { "" };
            answers.push(literal(header) + &json);
        }
        let mut reasoning = String::new();
        if let Some(format) = format {
            if !self.tools.is_empty() {
                answers.push(builder.calls(format, self.tools, self.parallel_calls)?);
            }
            reasoning = builder.reasoning(format, thinking)?;
        }
        Ok(format!("start: {reasoning} ({})\n{}", answers.join(" | "), builder.rules))
    }
}

#[derive(Default)]
struct GrammarBuilder {
    /// The rules so far, one on each line.
    rules: String,
    rule_count: usize,
    /// The size of all rule bodies that were built, duplicates included, so that its limit bounds the time as well.
    bytes: u64,
    /// Each rule's name by its body, so that no rule is written twice.
    names_by_body: HashMap<String, String>,
    /// The names of the rules for values in Gemma's syntax, by the address of their schema. A name is entered before
    /// its rule is built, because a schema may refer to itself.
    gemma_rules: HashMap<*const Value, String>,
}

impl GrammarBuilder {
    fn new_name(&mut self) -> String {
        self.rule_count += 1;
        format!("r{}", self.rule_count)
    }

    fn define(&mut self, head: &str, body: &str) -> Result<()> {
        self.rules += &format!("{head}: {body}\n");
        self.count_bytes(body)
    }

    fn count_bytes(&mut self, body: &str) -> Result<()> {
        self.bytes += body.len() as u64;
        if self.bytes > MAX_GRAMMAR.0 {
            fail!(Input, "the schemas to enforce take more than {MAX_GRAMMAR}; send fewer or smaller ones");
        }
        Ok(())
    }

    /// The name of a rule with this body, which is added unless it exists. `options` is empty or like `[lazy]`.
    fn rule(&mut self, options: &str, body: String) -> Result<String> {
        if let Some(name) = self.names_by_body.get(&body).cloned() {
            self.count_bytes(&body)?;
            return Ok(name);
        }
        let name = self.new_name();
        self.define(&format!("{name}{options}"), &body)?;
        self.names_by_body.insert(body, name.clone());
        Ok(name)
    }

    /// The free text that may come before the answer, given the state in which the prompt left the reasoning block.
    fn reasoning(&mut self, format: &Format, thinking: Thinking) -> Result<String> {
        if thinking == Thinking::Over {
            return Ok(String::new());
        }
        let [open, close] = format.thinking;
        let gap = if format.has_channels { literal(channel::START) } else { r"/[ \n]{1,2}/?".into() };
        let rest_of_block = format!("{} {gap}", self.raw_text(&Value::Null, close)?);
        if thinking == Thinking::Open {
            return Ok(rest_of_block);
        }
        // GLM 4.5 starts its turn with a newline.
        let newline = if format.has_channels { "" } else { r#""\n"? "# };
        Ok(format!("{newline}({}{rest_of_block})?", literal(open)))
    }

    /// JSON that fits `schema`, on one line. If whitespace were free, a small model might write nothing else.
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
                if let Some(definitions) = tool.parameters.get(key) {
                    part.insert(key.into(), definitions.clone());
                }
            }
        }
        self.json(part)
    }

    /// Any text within the schema's limits on length, up to and including the first occurrence of `end`.
    fn raw_text(&mut self, schema: &Value, end: &str) -> Result<String> {
        let min = schema["minLength"].as_u64().unwrap_or(0);
        let max = schema["maxLength"].as_u64().map(|max| max.to_string()).unwrap_or_default();
        self.rule("[lazy]", format!("/(?s:.{{{min},{max}}})/ {}", literal(end)))
    }

    fn calls(&mut self, format: &Format, tools: &[Tool], parallel_calls: bool) -> Result<String> {
        let calls: Vec<String> = tools.iter().map(|tool| self.call(format, tool)).collect::<Result<_>>()?;
        let call = self.rule("", calls.join(" | "))?;
        let opener = literal(format.openers.first().unwrap_or(&""));
        let [open, close] = format.list_brackets.unwrap_or_default().map(literal);
        let further_calls = match format.separator {
            Some(separator) if parallel_calls => {
                // Outside a list, each call has an opener of its own.
                let repeated_opener = if format.list_brackets.is_some() { "" } else { &opener };
                format!("({}{repeated_opener}{call})*", literal(separator))
            }
            _ => String::new(),
        };
        Ok(format!("{opener}{open}{call} {further_calls} {close}"))
    }

    fn call(&mut self, format: &Format, tool: &Tool) -> Result<String> {
        let name = &tool.name;
        let mut items = Vec::new();
        for element in format.call {
            items.push(match element {
                Element::Text(text) | Element::Closing(text) => literal(text),
                Element::Name(end) => {
                    if name.len() > MAX_WORD_BYTES || name.contains(|next| ends_name(next, *end)) {
                        fail!(
                            Input,
                            "this model cannot write the tool name {name:?}; use letters, digits, _ and -"
                        );
                    }
                    literal(name)
                }
                Element::Id(_, lark) => (*lark).into(),
                Element::ChannelHeader => literal(channel::JSON_BODY),
                Element::JsonArguments => self.json(arguments_schema(tool))?,
                // The literals are split where JSON's lexemes are, because the other choice may be JSON content that
                // starts with the same characters.
                Element::JsonCall(key) => {
                    let start = ["{", "\"name\"", ": ", &quoted(name), ", ", &quoted(key), ": "];
                    format!("{}{} \"}}\"", start.map(literal).concat(), self.json(arguments_schema(tool))?)
                }
                Element::TaggedArguments(tags) => self.tagged_arguments(tags, tool)?,
                Element::GemmaArguments => self.gemma_object(tool, listed_arguments(tool)?, 0)?,
            });
        }
        Ok(items.join(" "))
    }

    /// The tool's arguments in tags, in the order of its schema.
    fn tagged_arguments(&mut self, tags: &ArgumentTags, tool: &Tool) -> Result<String> {
        let root = listed_arguments(tool)?;
        let end = literal(tags.end);
        let Some(properties) = root["properties"].as_object() else {
            let value = self.tagged_value(tags, tool, "", &Value::Null)?;
            return Ok(format!("({}{ANY_KEY} ({value}))* {end}", literal(tags.before_key)));
        };
        let mut arguments = String::new();
        for (key, schema) in properties {
            let argument = self.tagged_value(tags, tool, &[tags.before_key, key].concat(), schema)?;
            let optional = if is_required(root, key) { "" } else { "?" };
            arguments += &format!("({argument}){optional} ");
        }
        Ok(arguments + &end)
    }

    /// An argument's value with the tags around it. `prefix`, which ends with the key, becomes one literal with the
    /// tag before the value, so that a key such as `path` is not a prefix of one such as `paths`.
    fn tagged_value(
        &mut self,
        tags: &ArgumentTags,
        tool: &Tool,
        prefix: &str,
        schema: &Value,
    ) -> Result<String> {
        let leaves = tool.alternatives(schema);
        let narrow =
            |keep_strings| Vec::from_iter(leaves.iter().filter_map(|leaf| narrowed(leaf, keep_strings)));
        // Each opening tag, with the schemas of the values that may follow it.
        let schemas_by_tag = match tags.before_json {
            Some(before_json) => vec![(tags.before_value, narrow(true)), (before_json, narrow(false))],
            None => vec![(tags.before_value, leaves.iter().copied().cloned().collect())],
        };
        let mut alternatives = Vec::new();
        for (tag, schemas) in schemas_by_tag.iter().filter(|(_, schemas)| !schemas.is_empty()) {
            let values = self.values_before(tags.after_value, tool, schemas)?;
            let value = self.rule("", any_of(tool, &values)?)?;
            alternatives.push(literal(&[prefix, tag].concat()) + &value);
        }
        any_of(tool, &alternatives)
    }

    /// One expression for each kind of value that these leaf schemas allow, each followed by `end`. Strings are
    /// written without quotes.
    fn values_before(&mut self, end: &str, tool: &Tool, schemas: &[Value]) -> Result<Vec<String>> {
        let is_any_string = |leaf: &&Value| constants(leaf).is_none() && types(leaf).contains(&"string");
        // An unquoted string can spell any other value, and the lexer could not tell the two apart.
        if let Some(schema) = schemas.iter().find(is_any_string) {
            return Ok(vec![self.raw_text(schema, end)?]);
        }
        let mut values = Vec::new();
        for leaf in schemas {
            let Some(constants) = constants(leaf) else {
                values.push(format!("{} {}", self.json_part(tool, leaf)?, literal(end)));
                continue;
            };
            for constant in constants {
                let text = match constant {
                    Value::String(text) => text.clone(),
                    other => other.to_string(),
                };
                values.push(literal(&(text + end)));
            }
        }
        Ok(values)
    }

    /// A value in Gemma's syntax that fits `schema`.
    fn gemma_value(&mut self, tool: &Tool, schema: &Value, depth: usize) -> Result<String> {
        if depth > MAX_DEPTH {
            fail!(
                Input,
                "the schema of the tool {:?} is over {MAX_DEPTH} levels deep; flatten it",
                tool.name
            );
        }
        let mut names = Vec::new();
        for leaf in tool.alternatives(schema) {
            // An absent schema allows anything. All of those share one rule, which ends the recursion into them.
            let address = if leaf.is_object() { std::ptr::from_ref(leaf) } else { std::ptr::null() };
            if !self.gemma_rules.contains_key(&address) {
                let name = self.new_name();
                self.gemma_rules.insert(address, name.clone());
                let values = match constants(leaf) {
                    Some(constants) => constants.iter().map(|value| literal(&gemma_text(value))).collect(),
                    None => self.gemma_types(tool, leaf, depth)?,
                };
                self.define(&name, &any_of(tool, &values)?)?;
            }
            names.push(self.gemma_rules[&address].clone());
        }
        Ok(format!("({})", any_of(tool, &names)?))
    }

    /// One expression in Gemma's syntax for each type that a leaf schema allows.
    fn gemma_types(&mut self, tool: &Tool, schema: &Value, depth: usize) -> Result<Vec<String>> {
        let mut values = Vec::new();
        for name in types(schema) {
            values.push(match name {
                "string" => literal(GEMMA_QUOTE) + &self.raw_text(schema, GEMMA_QUOTE)?,
                "object" => self.gemma_object(tool, schema, depth)?,
                "array" => self.gemma_array(tool, schema, depth)?,
                // Numbers, booleans and null are written as in JSON.
                scalar => {
                    let mut schema = schema.as_object().cloned().unwrap_or_default();
                    schema.insert("type".into(), scalar.into());
                    self.json_part(tool, &schema.into())?
                }
            });
        }
        Ok(values)
    }

    fn gemma_array(&mut self, tool: &Tool, schema: &Value, depth: usize) -> Result<String> {
        let item = self.gemma_value(tool, &schema["items"], depth + 1)?;
        let min = schema["minItems"].as_u64().unwrap_or(0);
        let further_items = match schema["maxItems"].as_u64() {
            Some(0) => return Ok("\"[\" \"]\"".into()),
            Some(1) => String::new(),
            Some(max) => format!("(\",\" {item}){{{},{}}}", min.saturating_sub(1), max - 1),
            None => format!("(\",\" {item}){{{},}}", min.saturating_sub(1)),
        };
        let optional = if min == 0 { "?" } else { "" };
        Ok(format!("\"[\" ({item} {further_items}){optional} \"]\""))
    }

    fn gemma_object(&mut self, tool: &Tool, schema: &Value, depth: usize) -> Result<String> {
        let Some(properties) = schema["properties"].as_object() else {
            let value = self.gemma_value(tool, &schema["additionalProperties"], depth + 1)?;
            return Ok(format!("\"{{\" ({ANY_KEY} \":\" {value} (\",\" {ANY_KEY} \":\" {value})*)? \"}}\""));
        };
        // Gemma's template sorts the keys, so the model expects them in that order.
        let mut properties = Vec::from_iter(properties);
        properties.sort_by_key(|(key, _)| key.to_lowercase());
        // Any member may be optional, and only the first one written has no comma before it. So the rules are built
        // from the last member backwards, in two versions of "the rest of the object": `as_first` for when no member
        // has been written yet, and `after_member` for when one has.
        let mut as_first = literal("}");
        let mut after_member = literal("}");
        for (key, property) in properties.into_iter().rev() {
            let value = self.gemma_value(tool, property, depth + 1)?;
            let member = format!("{}{value} {after_member}", literal(&format!("{key}:")));
            let or_skip_to =
                |rest: &str| if is_required(schema, key) { String::new() } else { format!(" | {rest}") };
            as_first = self.rule("", format!("{member}{}", or_skip_to(&as_first)))?;
            after_member = self.rule("", format!("\",\" {member}{}", or_skip_to(&after_member)))?;
        }
        Ok(format!("\"{{\" {as_first}"))
    }
}

/// `text` as a Lark literal followed by a space, or nothing if it is empty.
fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { quoted(text) + " " }
}

/// A choice among `alternatives`. If there are none, the tool's schema cannot be satisfied.
fn any_of(tool: &Tool, alternatives: &[String]) -> Result<String> {
    if alternatives.is_empty() {
        fail!(Input, "the schema of the tool {:?} has a part that no value fits", tool.name);
    }
    Ok(alternatives.join(" | "))
}

fn is_required(schema: &Value, key: &str) -> bool {
    schema["required"].as_array().is_some_and(|keys| keys.iter().any(|required| required == key))
}

/// Whether an object's keys are all in its `properties`: no other is required, or comes from a union or a reference.
fn lists_all_keys(schema: &Value) -> bool {
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    ["anyOf", "oneOf", "allOf", "$ref"].iter().all(|key| schema.get(key).is_none())
        && required.all(|key| schema["properties"].get(key).is_some())
}

/// The schema of the arguments, for a syntax that is not JSON. The grammar then has to spell out each key itself.
fn listed_arguments(tool: &Tool) -> Result<&Value> {
    if !lists_all_keys(tool.root()) {
        fail!(Input, "for this model, the tool {:?} must list its arguments in `properties`", tool.name);
    }
    Ok(tool.root())
}

/// The schema of the arguments, tightened so that they are an object, and have no keys but those that it lists.
fn arguments_schema(tool: &Tool) -> Map<String, Value> {
    let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
    schema.insert("type".into(), "object".into());
    if schema.contains_key("properties") && lists_all_keys(&tool.parameters) {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema
}

/// A constant value in Gemma's syntax.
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
