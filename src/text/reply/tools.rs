//! The tools that a request offers, and what their JSON schemas say about an argument's type.
//!
//! A *leaf* schema is one that describes values itself, and is not a `$ref` or a union of other schemas.

use serde_json::{Value, json};

use crate::error::{Result, fail};

/// The limit on the schemas that are visited for one argument. It is needed because references can form a cycle.
const MAX_ALTERNATIVES: usize = 256;

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
}

impl Tool {
    /// Reads a tool in OpenAI's format.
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

    /// The schema that `schema` refers to, if it is a `$ref` to another part of this tool's parameters.
    pub fn resolve_ref(&self, schema: &Value) -> Option<&Value> {
        self.parameters.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
    }

    /// The schema that lists the arguments.
    pub fn root(&self) -> &Value {
        self.resolve_ref(&self.parameters).unwrap_or(&self.parameters)
    }

    /// The leaf schemas of which a value must match one, found by following the references and unions in `schema`.
    pub fn alternatives<'a>(&'a self, schema: &'a Value) -> Vec<&'a Value> {
        let mut to_visit = vec![schema];
        let mut leaves: Vec<&Value> = Vec::new();
        for _ in 0..MAX_ALTERNATIVES {
            let Some(schema) = to_visit.pop() else { break };
            if let Some(target) = self.resolve_ref(schema) {
                to_visit.push(target);
            } else if let Some(members) = union_members(schema) {
                to_visit.extend(members.iter().rev());
            } else if !leaves.iter().any(|&leaf| std::ptr::eq(leaf, schema)) {
                leaves.push(schema);
            }
        }
        leaves
    }

    /// Whether the schema lets the argument `key` have the JSON type that `value` has.
    pub fn allows(&self, key: &str, value: &Value) -> bool {
        let allows = |leaf| match constants(leaf) {
            Some(constants) => constants.iter().any(|constant| type_of(constant) == type_of(value)),
            None => types(leaf).iter().any(|name| name.replace("integer", "number") == type_of(value)),
        };
        self.alternatives(&self.root()["properties"][key]).into_iter().any(allows)
    }
}

/// The members of an `anyOf` or a `oneOf`, or the only member of an `allOf`. A schema with a `type` of its own is
/// taken as a leaf, whatever else it has.
fn union_members(schema: &Value) -> Option<&Vec<Value>> {
    if !schema["type"].is_null() {
        return None;
    }
    let single_all_of = schema["allOf"].as_array().filter(|members| members.len() == 1);
    schema["anyOf"].as_array().or(schema["oneOf"].as_array()).or(single_all_of)
}

/// The values in a leaf schema's `const` or `enum`, if it has one.
pub fn constants(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The names of the types that a leaf schema allows.
pub fn types(schema: &Value) -> Vec<&str> {
    match &schema["type"] {
        Value::String(name) => vec![name],
        Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
        _ if schema["properties"].is_object() => vec!["object"],
        _ => vec!["string", "number", "boolean", "null", "array", "object"],
    }
}

/// A leaf schema restricted to its strings if `keep_strings`, and otherwise to its values that are not strings.
/// Returns `None` if no value is left.
pub fn narrowed(schema: &Value, keep_strings: bool) -> Option<Value> {
    let (keyword, kept): (&str, Vec<Value>) = match constants(schema) {
        Some(all) => {
            ("enum", all.iter().filter(|value| value.is_string() == keep_strings).cloned().collect())
        }
        None => {
            let names = types(schema).into_iter().filter(|&name| (name == "string") == keep_strings);
            ("type", names.map(Value::from).collect())
        }
    };
    if kept.is_empty() {
        return None;
    }
    let mut narrowed = schema.as_object().cloned().unwrap_or_default();
    narrowed.remove("const");
    narrowed.insert(keyword.into(), kept.into());
    Some(narrowed.into())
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
