//! Writes tool calls as a model writes them, for templates that leave them out. It is the inverse of the reply parser.

use serde_json::Value;

use super::json::to_text;
use super::message::{arguments_as_object, function_name};
use crate::text::reply::{Element, Format, GEMMA_QUOTE, Types, channel, nested};

/// The text of one turn's calls, which are in OpenAI's format.
pub fn write(calls: &[Value], format: &Format) -> String {
    let opener = format.openers.first().copied().unwrap_or_default();
    let separator = format.separator.unwrap_or("\n");
    let calls: Vec<String> = calls.iter().map(|call| write_call(call, format)).collect();
    match format.list_brackets {
        Some([open, close]) => format!("{opener}{open}{}{close}", calls.join(separator)),
        None => format!("{opener}{}", calls.join(&format!("{separator}{opener}"))),
    }
}

fn write_call(call: &Value, format: &Format) -> String {
    let name = function_name(call);
    let arguments = Value::Object(arguments_as_object(call));
    let mut text = String::new();
    for element in format.call {
        match element {
            Element::Text(fixed) | Element::Closing(fixed) => text += fixed,
            Element::Name(_) => text += name,
            Element::Id(..) => {}
            Element::ChannelHeader => text += channel::JSON_BODY,
            Element::JsonArguments => text += &to_text(&arguments),
            Element::JsonCall(key) => text += &to_text(&serde_json::json!({"name": name, *key: arguments})),
            Element::TaggedArguments(tags) => {
                for (key, value) in arguments.as_object().into_iter().flatten() {
                    let (before, value) = match value {
                        Value::String(string) => (tags.before_value, string.clone()),
                        _ => {
                            let typed =
                                tags.before_json.iter().find(|(_, types)| types.overlaps(Types::of(value)));
                            (typed.map_or(tags.before_value, |(tag, _)| tag), to_text(value))
                        }
                    };
                    text.extend([tags.before_key, key.as_str(), before, value.as_str(), tags.after_value]);
                }
                text += tags.end;
            }
            Element::GemmaArguments => text += &gemma_value(&arguments),
            Element::PythonArguments => {
                let pairs = arguments.as_object().into_iter().flatten();
                let pairs =
                    Vec::from_iter(pairs.map(|(key, value)| format!("{key}={}", python_value(value))));
                text += &format!("({})", pairs.join(", "));
            }
            Element::NestedArguments => text.extend([&nested_value(&arguments), nested::END]),
        }
    }
    text
}

fn python_value(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        _ => to_text(value),
    }
}

fn nested_value(value: &Value) -> String {
    let element =
        |name: &str, value| format!("{0}<{name}>{1}{0}</{name}>", nested::PREFIX, nested_value(value));
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(|item| element(nested::ITEM, item)).collect(),
        Value::Object(members) => members.iter().map(|(key, value)| element(key, value)).collect(),
        _ => to_text(value),
    }
}

fn gemma_value(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
        Value::Array(items) => format!("[{}]", items.iter().map(gemma_value).collect::<Vec<_>>().join(",")),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| format!("{key}:{}", gemma_value(value)));
            format!("{{{}}}", fields.collect::<Vec<_>>().join(","))
        }
        _ => value.to_string(),
    }
}
