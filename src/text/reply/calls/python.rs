//! Translates Python's keyword arguments to JSON as they arrive. A value must be a literal, of Python or of JSON.

use serde_json::Value;

use super::bare::allows;
use super::cursor::{Cursor, Ending, ParseError, Parsed, require};
use super::json::{MAX_DEPTH, parse_json, push_escaped, quoted};
use crate::text::reply::schema::Types;
use crate::text::reply::tools::Tool;

/// The longer ones come first.
const QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Arguments,
    Dictionary,
    List,
    Tuple,
}

impl Kind {
    /// The closing bracket in Python and in JSON.
    fn closers(self) -> [&'static str; 2] {
        match self {
            Self::Arguments => [")", "}"],
            Self::Dictionary => ["}", "}"],
            Self::List => ["]", "]"],
            Self::Tuple => [")", "]"],
        }
    }
}

/// A string that is being read.
struct Text {
    quote: &'static str,
    /// Whether it is a whole argument, and not a part of one.
    is_argument: bool,
    /// How many quotes without an escape have been taken for text.
    inner_quotes: usize,
}

pub struct PythonReader {
    /// Each bracket that is open, with the number of values in it. A dictionary's keys count too.
    open: Vec<(Kind, usize)>,
    text: Option<Text>,
    /// If that is an argument which may not be a string: its types, and the string so far as JSON, which is held back.
    held: Option<(Types, String)>,
}

impl PythonReader {
    /// A reader for what follows the opening parenthesis.
    pub fn new() -> Self {
        Self::inside(Kind::Arguments)
    }

    fn inside(kind: Kind) -> Self {
        Self { open: vec![(kind, 0)], text: None, held: None }
    }

    /// Reads a little more, and says whether the arguments are complete.
    pub fn step(
        &mut self,
        cursor: &mut Cursor,
        tools: &[Tool],
        tool: Option<&Tool>,
        json: &mut String,
    ) -> Parsed<bool> {
        if let Some(text) = &mut self.text {
            if text.step(cursor, tools, self.held.as_mut().map_or(json, |(_, string)| string))? {
                if let Some((types, string)) = self.held.take() {
                    json.push_str(&unquoted(&string, types).unwrap_or(string));
                }
                self.text = None;
            }
            return Ok(false);
        }
        let Some(&(kind, count)) = self.open.last() else { return Ok(true) };
        if kind == Kind::Dictionary && count % 2 == 1 {
            cursor.expect(":")?;
            return self.start_value(cursor, ": ", Types::ALL, json);
        }
        let has_comma = count > 0 && cursor.eat(",")?;
        let [closer, json_closer] = kind.closers();
        if cursor.eat(closer)? {
            // Without a comma, parentheses around one value make no tuple.
            require(kind != Kind::Tuple || count != 1 || has_comma)?;
            json.push_str(json_closer);
            self.open.pop();
            return Ok(false);
        }
        require(count == 0 || has_comma)?;
        let comma = if has_comma { ", " } else { "" };
        if kind != Kind::Arguments {
            return self.start_value(cursor, comma, Types::ALL, json);
        }
        let key = take_keyword(cursor)?.ok_or(ParseError::Mismatch)?;
        let types = tool.and_then(|tool| tool.types(key)).unwrap_or(Types::ALL);
        self.start_value(cursor, &format!("{comma}{}: ", quoted(key)), types, json)
    }

    /// Reads a number or a constant, or the start of another value. `before` is the JSON that leads up to it.
    fn start_value(
        &mut self,
        cursor: &mut Cursor,
        before: &str,
        types: Types,
        json: &mut String,
    ) -> Parsed<bool> {
        let (start, kind) = match cursor.next_char()? {
            Some('{') => ("{", Some(Kind::Dictionary)),
            Some('[') => ("[", Some(Kind::List)),
            Some('(') => ("[", Some(Kind::Tuple)),
            Some('"' | '\'') => {
                let quote = take_quote(cursor)?;
                let is_argument = matches!(self.open[..], [(Kind::Arguments, _)]);
                self.text = Some(Text { quote, is_argument, inner_quotes: 0 });
                self.held = (!types.overlaps(Types::STRING)).then(|| (types, "\"".into()));
                (if self.held.is_some() { "" } else { "\"" }, None)
            }
            _ => {
                let word = cursor.word(|next| !next.is_alphanumeric() && !"+-.".contains(next))?;
                (parse_json(word).ok_or(ParseError::Mismatch)?.0, None)
            }
        };
        json.extend([before, start]);
        if let Some((_, count)) = self.open.last_mut() {
            *count += 1;
        }
        if let Some(kind) = kind {
            cursor.skip_whitespace();
            cursor.at += 1;
            self.open.push((kind, 0));
        }
        require(self.open.len() <= MAX_DEPTH).map(|()| false)
    }
}

fn take_quote(cursor: &mut Cursor) -> Parsed<&'static str> {
    for quote in QUOTES {
        if cursor.eat(quote)? {
            return Ok(quote);
        }
    }
    Err(ParseError::Mismatch)
}

/// Takes a keyword and its `=`, if they come next.
fn take_keyword<'a>(cursor: &mut Cursor<'a>) -> Parsed<Option<&'a str>> {
    let key = match cursor.word(|next| "=,()'\"\n".contains(next)) {
        Err(ParseError::Mismatch) => return Ok(None),
        key => key?,
    };
    Ok(cursor.eat("=")?.then_some(key.trim_end()))
}

impl Text {
    /// Appends a little more of the string to `json`, and says whether it is complete.
    fn step(&mut self, cursor: &mut Cursor, tools: &[Tool], json: &mut String) -> Parsed<bool> {
        let quote = self.quote;
        let rest = cursor.rest();
        let plain = rest.find(|next| next == '\\' || quote.starts_with(next)).unwrap_or(rest.len());
        if plain > 0 {
            push_escaped(json, &rest[..plain]);
            cursor.at += plain;
            return Ok(false);
        }
        if rest.starts_with('\\') {
            return read_escape(cursor, json).map(|()| false);
        }
        if quote.starts_with(rest) {
            // Not even a whole quote ends a call.
            return Err(cursor.end_of_input());
        }
        if rest.starts_with(quote) {
            let after = Cursor { at: cursor.at + quote.len(), ..*cursor };
            if !self.is_argument || self.ends_argument(after, tools)? {
                json.push('"');
                *cursor = after;
                return Ok(true);
            }
            // What looks like the next argument, or like a sum of strings, is not taken for text.
            let before = cursor.text[..cursor.at].trim_end();
            let starts_argument =
                before.ends_with('=') || before.ends_with(',') && self.inner_quotes % 2 == 1;
            require(!starts_argument && !after.sees("+")?)?;
            self.inner_quotes += 1;
        }
        push_escaped(json, &rest[..1]);
        cursor.at += 1;
        Ok(false)
    }

    /// Whether the call goes on after a quote. Some of LFM2's templates escape nothing, so the model may write
    /// `'it's'` or `'print('a')'`.
    fn ends_argument(&self, mut cursor: Cursor, tools: &[Tool]) -> Parsed<bool> {
        let has_comma = cursor.eat(",")?;
        if !cursor.eat(")")? {
            return Ok(has_comma && take_keyword(&mut cursor)?.is_some());
        }
        if self.inner_quotes == 0 {
            return Ok(true);
        }
        if cursor.eat(",")? {
            return cursor.eat_any(tools.iter().map(|tool| &tool.name[..]));
        }
        Ok(cursor.eat("]")? && matches!(cursor.next_char()?, None | Some('<')))
    }
}

/// Translates the backslash at the cursor, and what belongs to it.
fn read_escape(cursor: &mut Cursor, json: &mut String) -> Parsed<()> {
    let rest = &cursor.rest()[1..];
    let letter = rest.chars().next().ok_or(cursor.end_of_input())?;
    let digit_count = match letter {
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => 0,
    };
    let after = &rest[letter.len_utf8()..];
    let digits = &after[..after.bytes().take(digit_count).take_while(u8::is_ascii_hexdigit).count()];
    if digits.len() < digit_count && digits.len() == after.len() {
        return Err(cursor.end_of_input());
    }
    let code = u32::from_str_radix(digits, 16).ok().filter(|_| digits.len() == digit_count);
    match (letter, code) {
        ('"' | '\\' | 'b' | 'f' | 'n' | 'r' | 't', _) => json.extend(['\\', letter]),
        ('\'', _) => json.push(letter),
        ('\n', _) => {}
        // JSON has this form too, and joins two surrogates.
        ('u', Some(_)) => json.extend(["\\u", digits]),
        (_, Some(code)) => push_escaped(json, &char::from_u32(code).ok_or(ParseError::Mismatch)?.to_string()),
        _ => {
            // As in Python, the backslash of an unknown escape such as `\d` stays.
            json.push_str("\\\\");
            cursor.at += 1;
            return Ok(());
        }
    }
    cursor.at += 2 + digits.len();
    Ok(())
}

/// The JSON of the literal that a string holds, if it has one of these types. Some of Llama 4's templates put every
/// value in quotes, and the model imitates them.
fn unquoted(string: &str, types: Types) -> Option<String> {
    let text = serde_json::from_str::<String>(string).ok()? + "]";
    let mut cursor = Cursor { text: &text, at: 0, ending: Ending::Done };
    let mut reader = PythonReader::inside(Kind::List);
    let mut json = String::new();
    while !reader.step(&mut cursor, &[], None, &mut json).ok()? {}
    json.pop();
    let value: Value = serde_json::from_str(&json).ok()?;
    (cursor.rest().is_empty() && allows(types, &value)).then_some(json)
}
