//! Answers questions about regexes while a grammar is built, within a schema's fuel.

use std::collections::{HashMap, HashSet};

use llguidance::derivre::{Regex, RegexAst, RegexBuilder};

use super::regexes::Spelling;
use super::rules::lark;
use crate::error::{Error, Result};
use crate::text::reply::schema::Document;

/// The limit on the work of finding out whether any text matches a regex, in derivre's units.
const MAX_EMPTINESS_COST: u64 = 50_000;
/// The limit on [`overlap`]. derivre multiplies out an intersection before it looks at its own limit.
const MAX_OVERLAP: usize = 100_000;
/// How many automata are kept at once, and the limit on the memory of each.
const MAX_AUTOMATA: usize = 16;
const MAX_AUTOMATON_BYTES: usize = 1 << 18;

#[derive(Default)]
pub struct Automata {
    emptiness: HashMap<String, Option<bool>>,
    by_text: HashMap<String, Regex>,
}

impl Automata {
    /// Whether no text matches `regex`. It is `None` if that is too hard to tell, and llguidance could then not use it.
    pub fn is_empty(&mut self, regex: &RegexAst, document: &Document) -> Result<Option<bool>> {
        let text = lark(regex);
        document.spend(text.len() / 16)?;
        if let Some(&known) = self.emptiness.get(&text) {
            return Ok(known);
        }
        let automaton = if overlap(regex) <= MAX_OVERLAP { build(regex) } else { None };
        let cost = automaton.as_ref().map_or(MAX_EMPTINESS_COST, Regex::cost);
        // llguidance does the same work again, and keeps what that takes. So a hard regex is dear.
        document
            .spend((text.len() + cost as usize) / 8 + cost.saturating_sub(MAX_EMPTINESS_COST / 8) as usize)?;
        let is_empty = match automaton {
            Some(mut automaton) if starts_easily(regex, &automaton, document)? => {
                Some(automaton.always_empty())
            }
            _ => None,
        };
        self.emptiness.insert(text, is_empty);
        Ok(is_empty)
    }

    /// Whether `regex` matches all of `text`. Its parts are tried one by one, which takes a bounded time for each byte.
    pub fn matches(&mut self, regex: &RegexAst, text: &str, document: &Document) -> Result<bool> {
        document.spend(1)?;
        let source = match regex {
            RegexAst::And(parts) | RegexAst::Or(parts) => {
                let is_any = matches!(regex, RegexAst::Or(_));
                for part in parts {
                    if self.matches(part, text, document)? == is_any {
                        return Ok(is_any);
                    }
                }
                return Ok(!is_any);
            }
            RegexAst::Not(inner) => return Ok(!self.matches(inner, text, document)?),
            RegexAst::Literal(literal) => return Ok(literal == text),
            RegexAst::Regex(source) => source,
            _ => return Ok(false),
        };
        document.spend((source.len() + text.len()) / 64)?;
        let too_complex =
            || Error::Input(format!("{} has a `pattern` that is too complex; simplify it", document.name));
        if !self.by_text.contains_key(source) {
            document.spend(100 + source.len() / 4)?;
            if self.by_text.len() == MAX_AUTOMATA {
                self.by_text.clear();
            }
            self.by_text.insert(source.clone(), build(regex).ok_or_else(too_complex)?);
        }
        let automaton = self.by_text.get_mut(source).expect("it has just been added");
        let mut state = automaton.initial_state();
        for byte in text.bytes() {
            let cost = automaton.cost();
            state = automaton.transition(state, byte);
            document.spend((automaton.cost() - cost) as usize * 2)?;
        }
        let is_match = automaton.is_accepting(state);
        if automaton.num_bytes() > MAX_AUTOMATON_BYTES {
            self.by_text.remove(source);
        }
        Ok(is_match)
    }
}

/// Whether it is also easy to tell if any text matches an intersection after each first byte. llguidance asks that with
/// no limit on its work. It need not be asked of a JSON string, whose first byte is its quote.
fn starts_easily(regex: &RegexAst, automaton: &Regex, document: &Document) -> Result<bool> {
    if !matches!(regex, RegexAst::And(_)) || lark(regex).contains(Spelling::Json.any()) {
        return Ok(true);
    }
    let mut builder = RegexBuilder::new();
    let Ok(whole) = builder.mk(regex) else { return Ok(false) };
    let mut classes = HashSet::new();
    for byte in (0..=u8::MAX).filter(|&byte| classes.insert(automaton.alpha().map(byte))) {
        let start = RegexAst::Concat(vec![RegexAst::Byte(byte), RegexAst::Not(RegexAst::NoMatch.into())]);
        let started = builder.mk(&RegexAst::And(vec![RegexAst::ExprRef(whole), start]));
        let Ok(started) =
            started.and_then(|started| builder.to_regex_limited(started, MAX_EMPTINESS_COST / 4))
        else {
            return document.spend(MAX_EMPTINESS_COST as usize / 4).map(|()| false);
        };
        document.spend(10 + started.cost().saturating_sub(builder.exprset().cost()) as usize / 4)?;
    }
    Ok(true)
}

/// An upper estimate of the ways in which a regex can go on after one byte: one for each class that it has, and the
/// product of those in an intersection. A complement has only one.
fn overlap(regex: &RegexAst) -> usize {
    match regex {
        RegexAst::And(parts) => parts.iter().map(overlap).fold(1, usize::saturating_mul),
        RegexAst::Or(parts) | RegexAst::Concat(parts) => {
            parts.iter().map(overlap).fold(0, usize::saturating_add)
        }
        RegexAst::Not(inner) if overlap(inner) > MAX_OVERLAP => usize::MAX,
        RegexAst::Regex(source) => {
            let own = source.replace(Spelling::Json.any(), "");
            let classes: HashSet<_> = own.split('[').skip(1).map(|rest| rest.split(']').next()).collect();
            classes.len() + 2
        }
        _ => 1,
    }
}

fn build(regex: &RegexAst) -> Option<Regex> {
    let mut builder = RegexBuilder::new();
    let expression = builder.mk(regex).ok()?;
    builder.into_regex_limited(expression, MAX_EMPTINESS_COST).ok()
}
