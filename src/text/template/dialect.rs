//! Makes MiniJinja behave as Python's Jinja2 does under `transformers`, for which chat templates are written.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, Value, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, filters, functions};

use super::list::MutableList;

/// llama.cpp lets a template call any method as a filter. These are the methods that are not filters in Jinja2.
const METHODS_AS_FILTERS: [&str; 9] =
    ["strip", "lstrip", "rstrip", "startswith", "endswith", "rsplit", "get", "keys", "values"];

/// The message that a template passed to `raise_exception`, by which it rejects a chat.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RaisedException(String);

/// An environment with the settings, filters, functions and tests that chat templates rely on.
pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(call_method);
    environment.add_filter("tojson", super::json::tojson);
    environment.add_filter("from_json", super::json::from_json);
    environment.add_filter("fromjson", super::json::from_json);
    for name in METHODS_AS_FILTERS {
        environment.add_filter(name, move |state: &mut State, value: &Value, arguments: Rest<Value>| {
            value.call_method(state, name, &arguments)
        });
    }
    // llama.cpp leaves `tools` undefined where `transformers` makes it none, so its templates may take the length.
    environment
        .add_filter("length", |value: &Value| if value.is_none() { Ok(0) } else { filters::length(value) });
    environment.add_filter("string", |value: &Value| with_python_floats(value).to_string());
    environment.set_formatter(|out, state, value| {
        minijinja::escape_formatter(out, state, &with_python_floats(value))
    });
    environment.add_function("namespace", namespace);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    // In Python a boolean is a number, none is not iterable, and all that has a length and items is a sequence.
    environment
        .add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    Ok(environment)
}

/// Rewrites a template's source for MiniJinja.
///
/// Every line ending becomes `\n`, as in Jinja2. The `generation` block of `transformers` becomes a `with` block:
/// it marks the assistant's text for training, and in a prompt it is only a scope.
pub fn translate(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let is_padding = |character: char| character.is_whitespace() || matches!(character, '-' | '+');
    let mut translated = String::with_capacity(source.len());
    // Each part but the first begins just inside a `{%` tag.
    for part in source.split_inclusive("{%") {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(is_padding));
        if matches!(tag, Some("generation" | "endgeneration")) {
            translated += &part.replacen("generation", "with", 1);
        } else {
            translated += part;
        }
    }
    translated
}

/// Python's methods of strings, lists and dictionaries. MiniJinja's companion crate has most of them.
fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), method) {
        (Some(text), "rsplit") => {
            let (separator, max_splits): (Option<&str>, Option<i64>) = from_args(arguments)?;
            let max_splits = max_splits.and_then(|count| usize::try_from(count).ok());
            rsplit(text, separator, max_splits.unwrap_or(usize::MAX))
        }
        (Some(text), "removeprefix") => {
            let (prefix,): (&str,) = from_args(arguments)?;
            Ok(text.strip_prefix(prefix).unwrap_or(text).into())
        }
        (Some(text), "removesuffix") => {
            let (suffix,): (&str,) = from_args(arguments)?;
            Ok(text.strip_suffix(suffix).unwrap_or(text).into())
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

/// Python's `str.rsplit`. Without a separator, it splits at runs of whitespace.
fn rsplit(text: &str, separator: Option<&str>, max_splits: usize) -> Result<Value, Error> {
    let mut pieces: Vec<&str> = Vec::new();
    match separator {
        Some("") => return Err(invalid("rsplit needs a separator that is not empty")),
        Some(separator) => pieces.extend(text.rsplitn(max_splits.saturating_add(1), separator)),
        None => {
            let mut rest = text.trim_end();
            while pieces.len() < max_splits
                && let Some((before, word)) = rest.rsplit_once(char::is_whitespace)
            {
                pieces.push(word);
                rest = before.trim_end();
            }
            pieces.extend(Some(rest).filter(|rest| !rest.is_empty()));
        }
    }
    Ok(Value::from(pieces.into_iter().rev().map(Value::from).collect::<Vec<_>>()))
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Turns a float into the text that Python prints for it, which has an exponent if the number is very small or
/// very large. Any other value stays as it is.
fn with_python_floats(value: &Value) -> Value {
    if value.kind() == ValueKind::Number
        && !value.is_integer()
        && let Ok(number) = f64::try_from(value.clone())
        && number.is_finite()
    {
        return super::json::python_float(number).into();
    }
    value.clone()
}

/// Jinja's `namespace()`, except that a field that starts as an empty list becomes a [`MutableList`].
fn namespace(fields: Option<ValueOrKwargs>) -> Result<Value, Error> {
    let Some(fields) = fields.map(ValueOrKwargs::into_value) else { return functions::namespace(None) };
    let pairs = fields.as_object().and_then(|fields| fields.try_iter_pairs());
    let pairs = pairs.ok_or_else(|| invalid("namespace takes names with values"))?;
    let pairs = pairs.map(|(name, value)| match (value.kind(), value.len()) {
        (ValueKind::Seq, Some(0)) => (name, Value::from_object(MutableList::default())),
        _ => (name, value),
    });
    let (fields,) = from_args(&[Value::from(BTreeMap::from_iter(pairs))])?;
    functions::namespace(fields)
}

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(invalid("raise_exception was called").with_source(RaisedException(message.to_string())))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().naive_local().format(format))
        .map_err(|_| invalid(format!("strftime_now does not know the format {format:?}")))?;
    Ok(text)
}
