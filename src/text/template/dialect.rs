//! Where Jinja2, as `transformers` sets it up, differs from MiniJinja.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Value, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, functions};

use super::list::List;

/// What a template passed to `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", super::json::tojson);
    environment.add_filter("string", |value: &Value| as_python_writes(value).to_string());
    environment
        .set_formatter(|out, state, value| minijinja::escape_formatter(out, state, &as_python_writes(value)));
    environment.add_function("namespace", namespace);
    environment
        .add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    Ok(environment)
}

/// Gives every line the end `\n`, as Jinja2 does, and replaces the `generation` block. That block marks the
/// assistant's text for training; in a prompt it is only a scope, like `with`.
pub fn translate(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let is_padding = |character: char| character.is_whitespace() || matches!(character, '-' | '+');
    let translate_tag = |part: &str| match part.split_once("%}").map(|(tag, _)| tag.trim_matches(is_padding))
    {
        Some("generation" | "endgeneration") => part.replacen("generation", "with", 1),
        _ => part.to_owned(),
    };
    source.split_inclusive("{%").map(translate_tag).collect()
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Python gives very small and very large numbers an exponent.
fn as_python_writes(value: &Value) -> Value {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    match is_float.then(|| f64::try_from(value.clone())) {
        Some(Ok(number)) if number.is_finite() => super::json::float(number).into(),
        _ => value.clone(),
    }
}

/// A namespace whose lists, if they start empty, have `append` and `pop`.
fn namespace(fields: Option<ValueOrKwargs>) -> Result<Value, Error> {
    let Some(fields) = fields.map(ValueOrKwargs::into_value) else { return functions::namespace(None) };
    let pairs = fields.as_object().and_then(|fields| fields.try_iter_pairs());
    let pairs = pairs.ok_or_else(|| invalid("namespace takes names with values"))?;
    let pairs = pairs.map(|(name, value)| match (value.kind(), value.len()) {
        (ValueKind::Seq, Some(0)) => (name, Value::from_object(List::default())),
        _ => (name, value),
    });
    let (fields,) = from_args(&[Value::from(BTreeMap::from_iter(pairs))])?;
    functions::namespace(fields)
}

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(invalid("raise_exception was called").with_source(Refusal(message.to_string())))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().naive_local().format(format))
        .map_err(|_| invalid(format!("strftime_now does not know the format {format:?}")))?;
    Ok(text)
}
