//! Reads JSON as it arrives: a call's arguments, or a whole call.

use serde_json::Value;

use super::cursor::{Cursor, ParseError, Parsed, require};
use super::{Call, Context};

/// The limit on the nesting of arguments. It is the one that `serde_json` has.
pub const MAX_DEPTH: usize = 127;

/// Finds the end of an object, an array or a string. Python's quotes and constants, which some templates write, become
/// JSON's. It checks only enough to notice early that the model has gone on to something else, so the whole text must
/// still be parsed.
#[derive(Default)]
pub struct JsonScanner {
    depth: usize,
    /// The quote that opened the present string.
    quote: Option<char>,
    is_escaped: bool,
}

impl JsonScanner {
    /// Appends a little more of the value to `json`, and says whether it is complete.
    pub fn scan(&mut self, cursor: &mut Cursor, json: &mut String) -> Parsed<bool> {
        let Some(next) = cursor.rest().chars().next() else { return Err(cursor.end_of_input()) };
        match (self.quote, next) {
            _ if self.is_escaped => {
                json.extend((next != '\'').then_some('\\').into_iter().chain([next]));
                self.is_escaped = false;
            }
            (Some(_), '\\') => self.is_escaped = true,
            (Some(quote), _) if next == quote => {
                json.push('"');
                self.quote = None;
            }
            // Models write line breaks and tabs into strings without escaping them.
            (Some(_), '\n' | '\r' | '\t' | '"') => push_escaped(json, &cursor.rest()[..1]),
            (Some(_), _) => json.push(next),
            (None, '"' | '\'') => {
                json.push('"');
                self.quote = Some(next);
            }
            (None, 'T' | 'F' | 'N') => {
                let word = cursor.word(|next| !next.is_alphabetic())?;
                json.push_str(parse_json(word).ok_or(ParseError::Mismatch)?.0);
                return Ok(false);
            }
            (None, _) => {
                match next {
                    '{' | '[' => self.depth += 1,
                    '}' | ']' => self.depth -= 1,
                    _ => require(next.is_ascii_alphanumeric() || " \t\r\n,:+-.".contains(next))?,
                }
                require(self.depth <= MAX_DEPTH)?;
                json.push(next);
            }
        }
        cursor.at += next.len_utf8();
        Ok(self.depth == 0 && self.quote.is_none())
    }
}

/// Reads a call that is one JSON object, with a `name`, and with `arguments` or `parameters`.
#[derive(Default)]
pub struct JsonCallReader {
    has_members: bool,
    /// The member whose value is being read.
    member: Option<(Member, JsonScanner)>,
    /// The text of that value, if it is a string.
    string: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Member {
    Name,
    Arguments,
    /// Some models write the arguments as a string of JSON, as OpenAI's API does.
    QuotedArguments,
    Ignored,
}

impl JsonCallReader {
    /// Reads a little more, and says whether the object is complete. The cursor starts after its opening brace.
    pub fn step(&mut self, cursor: &mut Cursor, context: &Context, call: &mut Call) -> Parsed<bool> {
        let Some((member, scanner)) = &mut self.member else {
            return self.start_member(cursor, context, call);
        };
        let json = if *member == Member::Arguments { &mut call.arguments } else { &mut self.string };
        if scanner.scan(cursor, json)? {
            let string = serde_json::from_str::<String>(&std::mem::take(&mut self.string));
            match (member, string) {
                (Member::Arguments | Member::Ignored, _) => {}
                (Member::Name, Ok(name)) => call.name = context.tool_name(&name)?,
                (Member::QuotedArguments, Ok(arguments)) if is_object(&arguments) => {
                    call.arguments = arguments.trim().into();
                }
                _ => return Err(ParseError::Mismatch),
            }
            self.member = None;
        }
        Ok(false)
    }

    fn start_member(&mut self, cursor: &mut Cursor, context: &Context, call: &mut Call) -> Parsed<bool> {
        if cursor.eat("}")? {
            // Without an opener, an object that has only a name is more likely content than a call.
            require(!call.name.is_empty() && (context.has_opener || !call.arguments.is_empty()))?;
            if call.arguments.is_empty() {
                call.arguments = "{}".into();
            }
            return Ok(true);
        }
        if self.has_members {
            cursor.expect(",")?;
        }
        cursor.expect("\"")?;
        let key = cursor.word(|next| next == '"')?;
        cursor.expect("\" :")?;
        let is_arguments = matches!(key, "arguments" | "parameters") && call.arguments.is_empty();
        let member = match (key, cursor.next_char()?) {
            ("name", Some('"')) if call.name.is_empty() => Some(Member::Name),
            (_, Some('{')) if is_arguments => Some(Member::Arguments),
            (_, Some('"')) if is_arguments => Some(Member::QuotedArguments),
            ("id" | "type", Some('"')) => Some(Member::Ignored),
            ("id", Some('0'..='9')) => cursor.word(|next| !next.is_ascii_digit()).map(|_| None)?,
            ("id" | "arguments" | "parameters", _) => cursor.expect("null").map(|()| None)?,
            // Any other member is an argument in the wrong place, without which the call would be another.
            _ => return Err(ParseError::Mismatch),
        };
        if let Some(member) = member {
            cursor.skip_whitespace();
            self.member = Some((member, JsonScanner::default()));
        }
        self.has_members = true;
        Ok(false)
    }
}

pub fn is_object(text: &str) -> bool {
    serde_json::from_str(text).is_ok_and(|value: Value| value.is_object())
}

/// Parses JSON, or one of Python's constants, which some templates write instead. Returns the text as valid JSON, and
/// its value.
pub fn parse_json(text: &str) -> Option<(&str, Value)> {
    let json = match text.trim_ascii() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    Some((json, serde_json::from_str(json).ok()?))
}

/// `text` as a JSON string literal.
pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Appends `text` as it is written between the quotes of a JSON string.
pub fn push_escaped(json: &mut String, text: &str) {
    let quoted = quoted(text);
    json.push_str(&quoted[1..quoted.len() - 1]);
}
