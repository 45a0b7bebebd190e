//! The rules for constants, numbers and strings.

use std::collections::HashSet;

use llguidance::derivre::RegexAst::{self, Concat, Literal, Not};
use serde_json::Value;

use super::numbers::{Divisor, in_range};
use super::regexes::{MAX_INTERSECTED, Spelling, all_of, format_pattern, one_of};
use super::rules::Rule;
use super::values::{Syntax, Values};
use crate::error::Result;
use crate::text::reply::formats::{GEMMA_QUOTE, nested};
use crate::text::reply::schema::{Counts, Mode, Shape, Types, identity};

static KEYWORDS: [Value; 3] = [Value::Null, Value::Bool(true), Value::Bool(false)];
/// A lexeme that counts characters takes memory for each. So a plain JSON string with a greater `maxLength` than
/// this is made of blocks of this length, which all take the same memory.
const BLOCK_CHARS: usize = 512;
/// Any other string has no limit if its `maxLength` is above this, unless the schema is strict.
const MAX_COUNTED_CHARS: usize = 4096;

impl<'a> Values<'a, '_> {
    /// The values of a shape that are listed, or that can be: `null` and the booleans.
    pub(super) fn constants(&mut self, shape: &Shape<'a>) -> Result<Vec<&'a Value>> {
        let is_possible = |value: &&Value| shape.types.overlaps(Types::of(value));
        let Some(listed) = &shape.constants else {
            return Ok(KEYWORDS
                .iter()
                .filter(is_possible)
                .filter(|value| !shape.excluded.contains(value))
                .collect());
        };
        self.document.spend_on_values(listed.iter().chain(&shape.excluded).copied())?;
        let excluded: HashSet<String> = shape.excluded.iter().copied().map(identity).collect();
        // A `format` beside an `enum` only describes the constants.
        let patterns = all_of(self.patterns(shape, Spelling::Plain, &["pattern"])?);
        let divisors = self.divisors(shape)?;
        let mut fitting = Vec::new();
        for value in listed.iter().copied().filter(is_possible) {
            let fits = match value {
                _ if !excluded.is_empty() && excluded.contains(&identity(value)) => false,
                Value::String(text) => {
                    shape.length.contains(text.chars().count())
                        && self.automata.matches(&patterns, text, &self.document)?
                }
                Value::Number(number) => number.as_f64().is_some_and(|number| {
                    (shape.range[0]..=shape.range[1]).contains(&number)
                        && divisors.iter().all(|one| one.divides(number))
                }),
                Value::Array(items) => shape.item_count.contains(items.len()),
                Value::Object(members) => {
                    shape.member_count.contains(members.len())
                        && shape.required.iter().all(|&key| members.contains_key(key))
                }
                _ => true,
            };
            fitting.extend(fits.then_some(value));
        }
        Ok(fitting)
    }

    /// The rule for one of these values.
    pub(super) fn listed(&mut self, constants: &[&'a Value], syntax: Syntax) -> Result<Rule> {
        self.document.spend_on_values(constants.iter().copied())?;
        let regex = one_of(constants.iter().flat_map(|value| syntax.texts_of(value)));
        let regex =
            if let Syntax::Raw(end) = syntax { Concat(vec![regex, Literal(end.into())]) } else { regex };
        Ok(self.rules.terminal(&regex, false))
    }

    fn divisors(&self, shape: &Shape<'a>) -> Result<Vec<Divisor>> {
        let mut divisors = Vec::new();
        for term in shape.with("multipleOf").filter(|_| shape.types.overlaps(Types::NUMBER)) {
            match term.schema["multipleOf"].as_f64().and_then(Divisor::new) {
                Some(divisor) => divisors.push(divisor),
                None => self.document.skip("multipleOf", term.schema)?,
            }
        }
        Ok(divisors)
    }

    pub(super) fn number(&mut self, shape: &Shape<'a>) -> Result<Rule> {
        self.document.spend(shape.excluded.len() * 64)?;
        let excluded = Vec::from_iter(shape.excluded.iter().filter_map(|value| value.as_f64()));
        match self.divisors(shape)?[..] {
            [] => {}
            [divisor] if excluded.is_empty() && shape.types.overlaps(Types::INTEGER) => {
                let schema = divisor.schema(shape.types, shape.range);
                return Ok(schema.map_or(self.rules.any_of(&[]), |schema| {
                    self.rules.schema(&schema, divisor.remainders())
                }));
            }
            _ => self.skip_all(shape, "multipleOf")?,
        }
        // The excluded numbers cut the range into pieces.
        let [mut min, max] = shape.range;
        let mut gaps = excluded;
        gaps.sort_by(f64::total_cmp);
        let mut pieces = Vec::new();
        for gap in gaps.into_iter().map(Some).chain([None]) {
            let regex = in_range(shape.types, [min, gap.map_or(max, |gap| max.min(gap.next_down()))]);
            if self.automata.is_empty(&regex, &self.document)? != Some(true) {
                pieces.push(self.rules.terminal(&regex, false));
            }
            min = gap.map_or(min, |gap| min.max(gap.next_up()));
        }
        Ok(self.rules.any_of(&pieces))
    }

    /// The regexes for these keywords of a shape, which may be `pattern` and `format`.
    fn patterns(
        &mut self,
        shape: &Shape<'a>,
        spelling: Spelling,
        keywords: &[&str],
    ) -> Result<Vec<RegexAst>> {
        let mut regexes = Vec::new();
        for &(keyword, term) in shape.deferred.iter().filter(|(keyword, _)| keywords.contains(keyword)) {
            let argument = term.schema[keyword].as_str();
            let pattern = if keyword == "format" {
                argument.and_then(format_pattern)
            } else {
                argument.map(String::from)
            };
            match self.pattern(pattern.as_deref().filter(|_| regexes.len() < MAX_INTERSECTED), spelling)? {
                Some(regex) => regexes.push(if term.is_negated { Not(regex.into()) } else { regex }),
                None if shape.types.overlaps(Types::STRING) => self.document.skip(keyword, term.schema)?,
                None => {}
            }
        }
        Ok(regexes)
    }

    /// The regex for a pattern, if it can be enforced.
    pub(super) fn pattern(&mut self, pattern: Option<&str>, spelling: Spelling) -> Result<Option<RegexAst>> {
        let Some(pattern) = pattern else { return Ok(None) };
        // Classes of Unicode and the folding of case take far more than their text suggests.
        let classes = pattern.matches(r"\p").count() + pattern.matches(r"\P").count();
        let folding = if pattern.contains("(?i") { 16 } else { 1 };
        self.document.spend(pattern.len().min(1 << 13) * folding + classes * 2000)?;
        let Some(regex) = spelling.pattern(pattern) else { return Ok(None) };
        Ok(self.automata.is_empty(&regex, &self.document)?.map(|_| regex))
    }

    /// The regex for the characters of a string that is not a listed constant.
    pub(super) fn characters(&mut self, shape: &Shape<'a>, spelling: Spelling) -> Result<RegexAst> {
        let mut length = shape.length;
        if length.max > MAX_COUNTED_CHARS && self.document.mode != Mode::Strict {
            length.max = Counts::UNLIMITED;
        }
        let mut plain = vec![spelling.text(length)];
        if shape.excluded.iter().any(|value| value.is_string()) {
            self.document.spend_on_values(shape.excluded.iter().copied())?;
            let excluded = shape.excluded.iter().filter_map(|value| Some(spelling.spell(value.as_str()?)));
            plain.push(Not(one_of(excluded).into()));
        }
        let mut conditions = self.patterns(shape, spelling, &["pattern", "format"])?;
        if conditions.is_empty() && plain.len() == 1 {
            return Ok(all_of(plain));
        }
        // A pattern that is not negated allows only well-formed text by itself.
        let is_implied = length == Counts::ANY && conditions.iter().any(|regex| !matches!(regex, Not(_)));
        conditions.extend_from_slice(&plain[usize::from(is_implied)..]);
        let regex = all_of(conditions);
        match self.automata.is_empty(&regex, &self.document)? {
            Some(is_empty) => Ok(if is_empty { RegexAst::NoMatch } else { regex }),
            None => {
                self.skip_all(shape, "pattern")?;
                self.skip_all(shape, "format")?;
                Ok(all_of(plain))
            }
        }
    }

    pub(super) fn string(&mut self, shape: &Shape<'a>, syntax: Syntax) -> Result<Rule> {
        let is_plain =
            shape.excluded.is_empty() && shape.with("pattern").chain(shape.with("format")).count() == 0;
        let Counts { min, max } = shape.length;
        if syntax == Syntax::Json
            && is_plain
            && min < BLOCK_CHARS
            && (BLOCK_CHARS..Counts::UNLIMITED).contains(&max)
        {
            return Ok(self.string_of_blocks(shape.length));
        }
        let end = match syntax {
            Syntax::Json => return self.quoted(shape, Spelling::Json),
            Syntax::Python => {
                let either = [self.string(shape, Syntax::Json)?, self.quoted(shape, Spelling::SingleQuoted)?];
                return Ok(self.rules.any_of(&either));
            }
            Syntax::Gemma => GEMMA_QUOTE,
            Syntax::Nested => nested::PREFIX,
            Syntax::Raw(end) => end,
        };
        let mut text = self.characters(shape, Spelling::Plain)?;
        if matches!(text, RegexAst::NoMatch) {
            return Ok(self.rules.any_of(&[]));
        }
        if min > 0 || !is_plain {
            // The parser ends the string at the first marker, so the grammar must not pass over one.
            let any = || Spelling::Plain.text(Counts::ANY);
            let unmarked =
                all_of(vec![text.clone(), Not(Concat(vec![any(), Literal(end.into()), any()]).into())]);
            if self.automata.is_empty(&unmarked, &self.document)? == Some(false) {
                text = unmarked;
            }
        }
        let rest = self.rules.terminal(&Concat(vec![text, Literal(end.into())]), true);
        if syntax != Syntax::Gemma {
            return Ok(rest);
        }
        let start = self.rules.literal(GEMMA_QUOTE);
        Ok(self.rules.sequence(&[start, rest]))
    }

    /// The rule for a string between the quotes of this spelling.
    fn quoted(&mut self, shape: &Shape<'a>, spelling: Spelling) -> Result<Rule> {
        let quote = || Literal(String::from_iter(spelling.quote()));
        Ok(match self.characters(shape, spelling)? {
            RegexAst::NoMatch => self.rules.any_of(&[]),
            characters => self.rules.terminal(&Concat(vec![quote(), characters, quote()]), false),
        })
    }

    fn string_of_blocks(&mut self, Counts { min, max }: Counts) -> Rule {
        let text = |min, max| Spelling::Json.text(Counts { min, max });
        let [short, first, block, rest, last] = [
            vec![quote(), text(min, BLOCK_CHARS - 1), quote()],
            vec![quote(), text(BLOCK_CHARS, BLOCK_CHARS)],
            vec![text(BLOCK_CHARS, BLOCK_CHARS)],
            vec![text(0, BLOCK_CHARS - 1), quote()],
            vec![text(0, max % BLOCK_CHARS), quote()],
        ]
        .map(|parts| self.rules.terminal(&Concat(parts), false));
        let further = max / BLOCK_CHARS - 1;
        let all = self.rules.repeat(&[block], Counts { min: further, max: further });
        let mut alternatives = vec![vec![short], vec![first, all, last]];
        if further > 0 {
            alternatives.push(vec![
                first,
                self.rules.repeat(&[block], Counts { min: 0, max: further - 1 }),
                rest,
            ]);
        }
        self.rules.choice(alternatives)
    }
}

fn quote() -> RegexAst {
    Literal("\"".into())
}
