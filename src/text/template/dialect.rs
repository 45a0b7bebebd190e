//! Where Jinja2, as `transformers` sets it up, differs from MiniJinja.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind};

/// What a template passed to `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", super::json::tojson);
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

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(invalid("raise_exception was called").with_source(Refusal(message.to_string())))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().naive_local().format(format))
        .map_err(|_| invalid(format!("strftime_now does not know the format {format:?}")))?;
    Ok(text)
}
