//! A request's tools, in a form that the template takes, or as text for a template that leaves them out.

use serde_json::{Map, Value, json};

use super::calls;
use super::capabilities::{Capabilities, Workaround};
use super::json::to_text;
use super::message::append_paragraph;
use crate::text::reply::Format;

/// Gemma 4's template leaves out a parameter that has one of these names.
const KEYWORD_NAMES: [&str; 5] = ["description", "type", "properties", "required", "nullable"];

/// The tools that the template is given.
pub fn adapt(tools: &[Value], capabilities: &Capabilities) -> Vec<Value> {
    if capabilities.needs(Workaround::ToolsAsText) {
        return Vec::new();
    }
    let mut tools = tools.to_vec();
    for function in tools.iter_mut().filter_map(|tool| tool.get_mut("function")).filter(|it| it.is_object()) {
        let parameters = function["parameters"]["properties"].as_object();
        let has_boolean = parameters.is_some_and(|parameters| parameters.values().any(Value::is_boolean));
        let simplifies = capabilities.needs(Workaround::SimplifySchemas)
            || (has_boolean && capabilities.needs(Workaround::SimplifyBooleanSchemas));
        if capabilities.requires_tool_defaults || simplifies {
            let no_parameters = json!({"type": "object", "properties": {}});
            for (name, empty) in [("description", json!("")), ("parameters", no_parameters)] {
                if function[name].is_null() {
                    function[name] = empty;
                }
            }
        }
        if capabilities.needs(Workaround::DescribeKeywordParameters) {
            describe_keyword_parameters(function);
        }
        if simplifies {
            simplify(&mut function["parameters"]);
        }
    }
    tools
}

/// The part of a system message that lists the tools, and shows a call in the format in which replies are read.
pub fn describe(tools: &[Value], format: &Format) -> String {
    let list: Vec<String> = tools.iter().map(|tool| to_text(tool.get("function").unwrap_or(tool))).collect();
    let example = json!({"function": {"name": "function_name", "arguments": {"parameter_name": "value"}}});
    format!(
        "# Tools\n\nYou can call these functions. Each is given with the JSON schema of its parameters.\n\n{}\n\n\
         To call a function, write the call in exactly this form, and then wait for its result:\n\n{}",
        list.join("\n"),
        calls::write(&[example], format),
    )
}

fn describe_keyword_parameters(function: &mut Value) {
    let mut found = Map::new();
    find_keyword_parameters(&function["parameters"], "", &mut found);
    if !found.is_empty() {
        let mut description = function["description"].as_str().unwrap_or_default().to_owned();
        append_paragraph(&mut description, &format!("Further parameters: {}", to_text(&found.into())));
        function["description"] = description.into();
    }
}

/// Collects the schemas of the properties that are named like keywords, each under a path such as `edits[].type`.
fn find_keyword_parameters(schema: &Value, path: &str, found: &mut Map<String, Value>) {
    if let Some(items) = schema.get("items") {
        find_keyword_parameters(items, &format!("{path}[]"), found);
    }
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        if KEYWORD_NAMES.contains(&name.as_str()) {
            found.insert(path, property.clone());
        } else {
            find_keyword_parameters(property, &path, found);
        }
    }
}

/// Gives a schema and those within it the shapes that templates take for granted. This changes only what the model
/// reads: a grammar is built from the request's own schema.
fn simplify(schema: &mut Value) {
    let Value::Object(keywords) = schema else {
        // A schema may also be `true` or `false`, and `items` may be a list of schemas.
        *schema = if schema.is_array() { json!({"anyOf": schema.take()}) } else { json!({}) };
        return simplify(schema);
    };
    keywords.retain(|keyword, value| match keyword.as_str() {
        "required" | "enum" | "examples" | "oneOf" | "anyOf" | "allOf" => value.is_array(),
        "properties" => value.is_object(),
        "default" | "const" => true,
        _ => !value.is_null(),
    });
    keywords.entry("description").or_insert("".into());
    if keywords.get("type").is_some_and(|kind| kind == "object") {
        keywords.entry("properties").or_insert(json!({}));
    }
    // gpt-oss's template adds the default of a choice to a string.
    let is_choice = keywords.contains_key("enum") || keywords.contains_key("oneOf");
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("default", value) if is_choice && !value.is_string() => *value = to_text(value).into(),
            ("description", value) if !value.is_string() => *value = to_text(value).into(),
            ("properties", Value::Object(properties)) => properties.values_mut().for_each(simplify),
            ("oneOf" | "anyOf" | "allOf", Value::Array(members)) => members.iter_mut().for_each(simplify),
            ("items", value) => simplify(value),
            _ => {}
        }
    }
}
