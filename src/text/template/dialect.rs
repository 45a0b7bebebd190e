//! Makes MiniJinja behave as Python's Jinja2 does under `transformers`, for which chat templates are written.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Value, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, functions};

use super::list::MutableList;

/// The message that a template passed to `raise_exception`, by which it rejects a chat.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RaisedException(String);

/// An environment with the settings, filters, functions and tests that chat templates rely on.
pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", super::json::tojson);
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
