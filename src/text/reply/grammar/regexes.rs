//! Regexes for the text of a string, from a schema's `pattern`, `format`, lengths and constants.

use std::collections::BTreeSet;

use llguidance::derivre::RegexAst;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use crate::text::reply::calls::push_escaped;
use crate::text::reply::schema::Counts;

/// The limits on a `pattern`: its length, its nesting, and its length once classes such as `\p{L}` are spelled out.
const MAX_PATTERN_BYTES: usize = 4096;
const MAX_PATTERN_DEPTH: u32 = 48;
const MAX_REGEX_BYTES: usize = 1 << 16;
/// The limit on the look-aheads of a pattern, on the patterns of a string, and on those of an object's keys.
pub const MAX_INTERSECTED: usize = 16;
/// Parsing a regex takes much memory for each byte, so a long list of constants is cut into regexes of this size.
const CHUNK_BYTES: usize = 4096;

/// How the characters of a string are written.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Spelling {
    Plain,
    /// With JSON's escapes. Each character has one spelling, so that the complement of a regex is right too.
    Json,
    /// The same between Python's single quotes, where `'` is escaped instead of `"`.
    SingleQuoted,
}

impl Spelling {
    /// The regex for any one character.
    pub fn any(self) -> &'static str {
        match self {
            Self::Plain => "(?s:.)",
            Self::Json => r#"(?:[^"\\\x00-\x1F]|\\(?:["\\bfnrt]|u00(?:0[0-7bef]|1[0-9a-f])))"#,
            Self::SingleQuoted => r"(?:[^'\\\x00-\x1F]|\\(?:['\\bfnrt]|u00(?:0[0-7bef]|1[0-9a-f])))",
        }
    }

    pub fn spell(self, text: &str) -> String {
        let mut spelled = String::new();
        match self {
            Self::Plain => spelled.push_str(text),
            Self::Json => push_escaped(&mut spelled, text),
            Self::SingleQuoted => {
                let parts = text.split('"').map(|part| Self::Json.spell(part).replace('\'', r"\'"));
                spelled = Vec::from_iter(parts).join("\"");
            }
        }
        spelled
    }

    /// The character around a string that is spelled so, if there is one.
    pub fn quote(self) -> Option<char> {
        match self {
            Self::Plain => None,
            Self::Json => Some('"'),
            Self::SingleQuoted => Some('\''),
        }
    }

    /// Any text of such a length.
    pub fn text(self, length: Counts) -> RegexAst {
        RegexAst::Regex(format!("{}{}", self.any(), length.suffix()))
    }

    /// The texts in which `pattern`, a regex of JavaScript, finds a match. Look-aheads are understood at its very
    /// start. It is `None` for any other look-around, for a back-reference, and for a pattern beyond the limits.
    pub fn pattern(self, pattern: &str) -> Option<RegexAst> {
        if pattern.len() > MAX_PATTERN_BYTES {
            return None;
        }
        let mut rest = &translated(pattern)[..];
        let mut conditions = Vec::new();
        let mut anchor = "";
        if rest.starts_with("^(?=") || rest.starts_with("^(?!") {
            (anchor, rest) = rest.split_at(1);
            while rest.starts_with("(?=") || rest.starts_with("(?!") {
                let end = 3 + outermost(&rest[3..], ')')?;
                let ahead = self.search(&format!("^(?:{})", &rest[3..end]))?;
                conditions.push(if rest.starts_with("(?=") { ahead } else { RegexAst::Not(ahead.into()) });
                rest = &rest[end + 1..];
            }
            if outermost(rest, '|').is_some() || conditions.len() > MAX_INTERSECTED {
                return None;
            }
        }
        conditions.push(self.search(&[anchor, rest].concat())?);
        Some(all_of(conditions))
    }

    /// The texts in which a regex in Rust's syntax finds a match.
    fn search(self, regex: &str) -> Option<RegexAst> {
        let hir = ParserBuilder::new().nest_limit(MAX_PATTERN_DEPTH).build().parse(regex).ok()?;
        let mut text = String::new();
        self.write(&hir, [true, true], &mut text)?;
        Some(RegexAst::Regex(format!("(?:{text})")))
    }

    /// Writes a regex. `is_open` says whether any text may come before it, and after it, unless it has an anchor there.
    fn write(self, hir: &Hir, is_open: [bool; 2], text: &mut String) -> Option<()> {
        let mut padding = is_open;
        let mut inner = String::new();
        match hir.kind() {
            HirKind::Capture(group) => return self.write(&group.sub, is_open, text),
            HirKind::Concat(parts) => {
                return parts.iter().enumerate().try_for_each(|(index, part)| {
                    self.write(part, [is_open[0] && index == 0, is_open[1] && index + 1 == parts.len()], text)
                });
            }
            HirKind::Alternation(parts) => {
                for (index, part) in parts.iter().enumerate() {
                    text.push_str(if index == 0 { "(?:" } else { "|" });
                    self.write(part, is_open, text)?;
                }
                text.push(')');
                return Some(());
            }
            HirKind::Look(Look::Start) if is_open[0] => padding[0] = false,
            HirKind::Look(Look::End) if is_open[1] => padding[1] = false,
            HirKind::Look(_) => return None,
            HirKind::Empty => {}
            HirKind::Literal(literal) => inner = escaped(&self.spell(str::from_utf8(&literal.0).ok()?)),
            HirKind::Class(Class::Unicode(class)) => inner = self.class(class.clone()),
            HirKind::Class(Class::Bytes(class)) => inner = self.class(class.to_unicode_class()?),
            HirKind::Repetition(repetition) => {
                self.write(&repetition.sub, [false, false], &mut inner)?;
                let max = repetition.max.map_or(Counts::UNLIMITED, |max| Counts::UNLIMITED.min(max as usize));
                let min = Some(repetition.min as usize).filter(|&min| min < Counts::UNLIMITED)?;
                inner = format!("(?:{inner}){}", Counts { min, max }.suffix());
            }
        }
        let [before, after] =
            padding.map(|is_open| if is_open { [self.any(), "*"].concat() } else { String::new() });
        text.extend([before, inner, after]);
        (text.len() <= MAX_REGEX_BYTES).then_some(())
    }

    fn class(self, mut class: ClassUnicode) -> String {
        let mut alternatives = Vec::new();
        if let Some(quote) = self.quote() {
            let ranges = [('\0', '\x1F'), (quote, quote), ('\\', '\\')];
            let mut special =
                ClassUnicode::new(ranges.map(|(first, last)| ClassUnicodeRange::new(first, last)));
            special.intersect(&class);
            class.difference(&special);
            let characters = special.iter().flat_map(|range| range.start()..=range.end());
            alternatives.extend(characters.map(|character| escaped(&self.spell(&character.to_string()))));
        }
        let ranges = class
            .iter()
            .map(|range| [range.start(), range.end()].map(|end| escaped(&end.to_string())).join("-"));
        alternatives.push(if class.ranges().is_empty() {
            r"[^\s\S]".into()
        } else {
            format!("[{}]", String::from_iter(ranges))
        });
        format!("(?:{})", alternatives.join("|"))
    }
}

/// A regex that matches exactly `text`.
fn escaped(text: &str) -> String {
    let escape = |next: char| match next.is_ascii() && !next.is_ascii_alphanumeric() {
        true => format!(r"\x{:02X}", next as u8),
        false => next.into(),
    };
    text.chars().map(escape).collect()
}

pub fn all_of(mut regexes: Vec<RegexAst>) -> RegexAst {
    if regexes.len() == 1 { regexes.remove(0) } else { RegexAst::And(regexes) }
}

pub fn any_of(mut regexes: Vec<RegexAst>) -> RegexAst {
    match regexes.len() {
        0 => RegexAst::NoMatch,
        1 => regexes.remove(0),
        _ => RegexAst::Or(regexes),
    }
}

/// The regex that matches exactly these texts.
pub fn one_of(texts: impl Iterator<Item = String>) -> RegexAst {
    let mut regexes = Vec::new();
    let mut chunk = Vec::new();
    let mut chunk_bytes = 0;
    // In this order, the texts with a common start are in few chunks, which makes the lexer's work small.
    let mut texts = BTreeSet::from_iter(texts).into_iter().peekable();
    while let Some(text) = texts.next() {
        if text.len() > CHUNK_BYTES {
            regexes.push(RegexAst::Literal(text));
        } else {
            chunk_bytes += text.len() + 1;
            chunk.push(regex_syntax::escape(&text).replace('\n', r"\n"));
        }
        if !chunk.is_empty() && (chunk_bytes > CHUNK_BYTES || texts.peek().is_none()) {
            regexes.push(RegexAst::Regex(format!("(?:{})", std::mem::take(&mut chunk).join("|"))));
            chunk_bytes = 0;
        }
    }
    any_of(regexes)
}

/// The offset of the first `wanted` in a regex that is not escaped, in a class or in a group.
fn outermost(regex: &str, wanted: char) -> Option<usize> {
    let (mut groups, mut classes) = (0, 0);
    let mut characters = regex.char_indices();
    while let Some((at, next)) = characters.next() {
        match next {
            '\\' => drop(characters.next()),
            '[' => classes += 1,
            ']' if classes > 0 => classes -= 1,
            _ if classes > 0 => {}
            _ if next == wanted && groups == 0 => return Some(at),
            '(' => groups += 1,
            ')' => groups -= 1,
            _ => {}
        }
    }
    None
}

/// A regex of JavaScript in the syntax of Rust's.
fn translated(pattern: &str) -> String {
    let is_class_escape =
        |text: &str| matches!(text.as_bytes(), [b'\\', b'd' | b'D' | b'w' | b'W' | b's' | b'S', ..]);
    let mut regex = String::new();
    let mut is_in_class = false;
    let mut previous = "";
    let mut rest = pattern;
    while !rest.is_empty() {
        let length = match rest.as_bytes() {
            [b'\\', b'p' | b'P' | b'u' | b'x', b'{', ..] => rest.find('}').map_or(2, |end| end + 1),
            [b'[', b':', ..] if is_in_class => rest.find(":]").map_or(1, |end| end + 2),
            [b'[', b'^', b']', ..] if !is_in_class => 3,
            [b'\\', _, ..] => rest.ceil_char_boundary(2),
            _ => rest.ceil_char_boundary(1),
        };
        let piece;
        (piece, rest) = rest.split_at(length);
        regex += match piece {
            r"\d" => "[0-9]",
            r"\D" => "[^0-9]",
            r"\w" => "[0-9A-Z_a-z]",
            r"\W" => "[^0-9A-Z_a-z]",
            r"\0" => r"\x00",
            r"\Z" => "$",
            r"\<" | r"\>" => &piece[1..],
            "[^]" => "(?s:.)",
            "[" if is_in_class => r"\[",
            "&" if is_in_class => r"\&",
            "~" if is_in_class => r"\~",
            "-" if is_in_class && (is_class_escape(previous) || is_class_escape(rest)) => r"\-",
            "{" if !rest.starts_with(|next: char| next.is_ascii_digit()) => r"\{",
            _ => piece,
        };
        is_in_class = piece == "[" || is_in_class && piece != "]";
        previous = piece;
    }
    regex
}

/// The pattern for one of the values of `format`, if it is known. Some allow only the common forms.
pub fn format_pattern(format: &str) -> Option<String> {
    let leap_year = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)";
    let day = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
    let date = format!(r"(([1-9]\d{{3}}|0[1-9]\d\d)-{day}|{leap_year}-02-29)");
    let time = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
    let label = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*";
    let host = format!(r"{label}(\.{label})*");
    let byte = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    let group = "[0-9A-Fa-f]{1,4}";
    let atom = r"[\w!#$%&'*+/=?^`{|}~-]+";
    let uri_char = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})";
    let uri_end = format!("([/?]{uri_char}*)?(#{uri_char}*)?");
    let uri = format!(
        r"[A-Za-z][A-Za-z0-9+.-]*:(//([\w.~:-]+@)?[\w.~-]*(:\d{{1,5}})?|/?[\w.~!$&'()*+,;=:@-]+){uri_end}"
    );
    let clock = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
    let pattern = match format {
        "date" => date,
        "time" => time.into(),
        "date-time" => format!("{date}T{time}"),
        "duration" => format!(r"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({clock})?|{clock}|\d+W)"),
        "email" | "idn-email" => format!(r"{atom}(\.{atom})*@{host}"),
        "hostname" | "idn-hostname" => host,
        "ipv4" => format!(r"{byte}(\.{byte}){{3}}"),
        "ipv6" => {
            let up_to = |count: usize| match count {
                0 => String::new(),
                _ => format!("({group}(:{group}){{0,{}}})?", count - 1),
            };
            let short = (0..8).map(|before| format!("|{}::{}", up_to(before), up_to(7 - before)));
            format!("{group}(:{group}){{7}}{}", String::from_iter(short))
        }
        "uuid" => "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}".into(),
        "uri" | "iri" | "url" => uri,
        _ => return None,
    };
    Some(format!("^({pattern})$"))
}
