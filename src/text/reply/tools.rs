//! The tools that a request offers, and what their schemas say about an argument's type.

use serde_json::{Value, json};

use crate::error::{Result, fail};

/// How many schemas are looked at for one argument, since references can form a loop.
const MAX_ALTERNATIVES: usize = 256;

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
}

impl Tool {
    /// Reads a tool in OpenAI's shape.
    pub fn new(tool: &Value) -> Result<Self> {
        let function = &tool["function"];
        let Some(name) = function["name"].as_str().filter(|name| !name.is_empty()) else {
            fail!(Input, "a tool's function has no name; give it one");
        };
        let parameters = match &function["parameters"] {
            Value::Null => json!({"type": "object", "properties": {}}),
            schema @ Value::Object(_) => schema.clone(),
            _ => {
                fail!(Input, "the parameters of the tool {name:?} must be a JSON schema, which is an object")
            }
        };
        Ok(Self { name: name.into(), parameters })
    }

    /// What a part of the schema refers to, if it is a reference.
    pub fn target(&self, schema: &Value) -> Option<&Value> {
        self.parameters.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
    }

    /// The schema that lists the arguments.
    pub fn root(&self) -> &Value {
        self.target(&self.parameters).unwrap_or(&self.parameters)
    }

    /// The plain schemas among which a part of the schema chooses, through references and unions.
    pub fn alternatives<'a>(&'a self, schema: &'a Value) -> Vec<&'a Value> {
        let (mut open, mut plain) = (vec![schema], Vec::<&Value>::new());
        for _ in 0..MAX_ALTERNATIVES {
            let Some(schema) = open.pop() else { break };
            let only = schema["allOf"].as_array().filter(|parts| parts.len() == 1);
            match (self.target(schema), schema["anyOf"].as_array().or(schema["oneOf"].as_array()).or(only)) {
                (Some(target), _) => open.push(target),
                (None, Some(union)) if schema["type"].is_null() => open.extend(union.iter().rev()),
                _ if plain.iter().any(|&seen| std::ptr::eq(seen, schema)) => {}
                _ => plain.push(schema),
            }
        }
        plain
    }

    /// Whether the schema lets an argument have the type of `value`.
    pub fn allows(&self, key: &str, value: &Value) -> bool {
        let allows = |schema| match constants(schema) {
            Some(constants) => constants.iter().any(|constant| type_of(constant) == type_of(value)),
            None => types(schema).iter().any(|name| name.replace("integer", "number") == type_of(value)),
        };
        self.alternatives(&self.root()["properties"][key]).into_iter().any(allows)
    }
}

/// The values that a plain schema lists, if it does.
pub fn constants(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The types that a plain schema allows.
pub fn types(schema: &Value) -> Vec<&str> {
    match &schema["type"] {
        Value::String(name) => vec![name],
        Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
        _ if schema["properties"].is_object() => vec!["object"],
        _ => vec!["string", "number", "boolean", "null", "array", "object"],
    }
}

/// What is left of a plain schema if only its strings are allowed, or only its other values.
pub fn narrowed(schema: &Value, is_text: bool) -> Option<Value> {
    let (key, kept): (_, Vec<Value>) = match constants(schema) {
        Some(all) => ("enum", all.iter().filter(|value| value.is_string() == is_text).cloned().collect()),
        None => {
            let names = types(schema).into_iter().filter(|&name| (name == "string") == is_text);
            ("type", names.map(Value::from).collect())
        }
    };
    if kept.is_empty() {
        return None;
    }
    let mut part = schema.as_object().cloned().unwrap_or_default();
    part.remove("const");
    part.insert(key.into(), kept.into());
    Some(part.into())
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
