//! JSON in templates: mainly the `tojson` filter of `transformers`, which is Python's `json.dumps`. Models were
//! trained on JSON with exactly that spacing and escaping, and MiniJinja's own filter differs in both.

use std::io::{self, Write};

use minijinja::Error;
use minijinja::value::{Kwargs, Serde, Value, ValueKind};

use super::dialect::invalid;
use super::output::LimitedOutput;
use crate::size::MIB;

/// The limit on nesting. It also ends the recursion into a namespace that contains itself.
const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 1024;
const MAX_TEXT_BYTES: u64 = 64 * MIB;

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let option =
        |name| options.get::<Option<Value>>(name).map(|value| value.filter(|value| !value.is_none()));
    let indent = option("indent")?.map(|indent| match indent.as_i64() {
        Some(width) => " ".repeat(width.clamp(0, MAX_INDENT as i64) as usize),
        None => indent.to_string(),
    });
    let flag = |name| option(name).map(|value| value.is_some_and(|value| value.is_true()));
    let mut style = Style {
        item_separator: if indent.is_some() { "," } else { ", " }.to_owned(),
        key_separator: ": ".to_owned(),
        indent,
        ensure_ascii: flag("ensure_ascii")?,
        sort_keys: flag("sort_keys")?,
    };
    if let Some(separators) = option("separators")? {
        style.item_separator = separators.get_item_by_index(0)?.to_string();
        style.key_separator = separators.get_item_by_index(1)?.to_string();
    }
    options.assert_all_used()?;

    let mut out = LimitedOutput::new(MAX_TEXT_BYTES);
    style.write(value, 0, &mut out).map_err(|error| invalid(format!("tojson cannot write {error}")))?;
    Ok(out.into_string())
}

/// What `tojson` makes of a value, with no options. Beyond that filter's limits, the text is compact JSON.
pub fn to_text(value: &serde_json::Value) -> String {
    let options = Kwargs::from_iter::<[(&str, Value); 0]>([]);
    tojson(&Value::from(Serde(value)), options).unwrap_or_else(|_| value.to_string())
}

/// The filter `from_json`, which llama.cpp's templates for DeepSeek use.
pub fn from_json(text: &str) -> Result<Value, Error> {
    let value: serde_json::Value = serde_json::from_str(text)
        .map_err(|error| invalid(format!("from_json cannot read its text: {error}")))?;
    Ok(Value::from(Serde(&value)))
}

/// The options of `json.dumps`, under its names.
struct Style {
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut impl Write) -> io::Result<()> {
        match value.kind() {
            ValueKind::String => self.write_string(&value.to_string(), out),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.write_container(value, depth, out),
            _ => out.write_all(scalar(value)?.as_bytes()),
        }
    }

    fn write_container(&self, value: &Value, depth: usize, out: &mut impl Write) -> io::Result<()> {
        if depth == MAX_DEPTH {
            return Err(io::Error::other(format!("a value that is nested more than {MAX_DEPTH} deep")));
        }
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter().map_err(io::Error::other)?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        out.write_all(if is_map { b"{" } else { b"[" })?;
        for (position, item) in items.iter().enumerate() {
            if position > 0 {
                out.write_all(self.item_separator.as_bytes())?;
            }
            self.break_line(depth + 1, out)?;
            if is_map {
                let key = match item.as_str() {
                    Some(key) => key.to_owned(),
                    None => scalar(item)?,
                };
                self.write_string(&key, out)?;
                out.write_all(self.key_separator.as_bytes())?;
                self.write(&value.get_item(item).map_err(io::Error::other)?, depth + 1, out)?;
            } else {
                self.write(item, depth + 1, out)?;
            }
        }
        if !items.is_empty() {
            self.break_line(depth, out)?;
        }
        out.write_all(if is_map { b"}" } else { b"]" })
    }

    fn break_line(&self, depth: usize, out: &mut impl Write) -> io::Result<()> {
        let Some(indent) = &self.indent else { return Ok(()) };
        out.write_all(b"\n")?;
        for _ in 0..depth {
            out.write_all(indent.as_bytes())?;
        }
        Ok(())
    }

    fn write_string(&self, text: &str, out: &mut impl Write) -> io::Result<()> {
        let quoted = serde_json::to_string(text)?;
        if !self.ensure_ascii {
            return out.write_all(quoted.as_bytes());
        }
        for unit in quoted.encode_utf16() {
            match unit {
                ..0x7F => out.write_all(&[unit as u8])?,
                _ => write!(out, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> io::Result<String> {
    Ok(match value.kind() {
        ValueKind::None => "null".to_owned(),
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::Number if value.is_integer() => value.to_string(),
        ValueKind::Number => python_float(f64::try_from(value.clone()).map_err(io::Error::other)?),
        kind => return Err(io::Error::other(format!("a value of the type {kind}"))),
    })
}

/// A float as Python prints it. Rust's `{:?}` has the same digits and notation, but Python gives the exponent a sign
/// and at least two digits.
pub fn python_float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    match exponent.strip_prefix('-') {
        Some(magnitude) => format!("{digits}e-{magnitude:0>2}"),
        None => format!("{digits}e+{exponent:0>2}"),
    }
}
