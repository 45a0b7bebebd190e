//! The rules for objects, and for a call's arguments in tags. The keys that a schema lists come in its order, and any
//! others after them.
//!
//! llguidance's lexer takes the longest match and never backtracks. So a key is one lexeme with the text that ends it,
//! and `path` is then no prefix of `paths`.

use std::collections::HashSet;

use llguidance::derivre::RegexAst::{self, Concat, Literal, Not, Regex};
use serde_json::Value;

use super::regexes::{MAX_INTERSECTED, Spelling, all_of, any_of, one_of};
use super::rules::Rule;
use super::values::{Syntax, Values};
use crate::error::{Result, fail};
use crate::text::reply::formats::{ArgumentTags, nested};
use crate::text::reply::schema::{Counts, Shape, Term, Types};

/// The limit on the optional properties of one object. The parser considers all that are left at each key.
const MAX_OPTIONAL: usize = 1000;
/// The keys that are allowed outside JSON, where the schema lists none.
const ANY_KEY: &str = "[a-zA-Z0-9_.-]{1,64}";

/// An entry of `patternProperties`.
struct KeyPattern<'a> {
    /// The schema that has the entry.
    owner: &'a Value,
    /// The keys that it is for, spelled as the syntax has them.
    keys: RegexAst,
    schema: &'a Value,
}

/// An object whose rule is being built.
struct Object<'a, 's> {
    shape: &'s Shape<'a>,
    syntax: Syntax,
    tags: Option<&'static ArgumentTags>,
    spelling: Spelling,
    patterns: Vec<KeyPattern<'a>>,
    /// The keys that `propertyNames` allows.
    names: Option<RegexAst>,
}

impl<'a> Object<'a, '_> {
    /// The terms for a member whose key matches these patterns, and is `key` if that is listed.
    fn terms(&self, key: Option<&str>, matching: &[&KeyPattern<'a>]) -> Vec<Term<'a>> {
        let mut schemas = Vec::from_iter(matching.iter().map(|pattern| pattern.schema));
        for &owner in &self.shape.objects {
            let is_matched = matching.iter().any(|pattern| std::ptr::eq(pattern.owner, owner));
            let listed = key.and_then(|key| owner["properties"].get(key));
            schemas.extend(listed.or(owner.get("additionalProperties").filter(|_| !is_matched)));
        }
        if schemas.is_empty() {
            schemas.extend(
                self.shape.with("unevaluatedProperties").map(|term| &term.schema["unevaluatedProperties"]),
            );
        }
        let further = self.shape.members.iter().filter(|(name, _)| Some(*name) == key);
        schemas.into_iter().map(Term::new).chain(further.map(|&(_, term)| term)).collect()
    }
}

impl<'a> Values<'a, '_> {
    /// The rule for an object of this shape. If it `is_arguments`, it has no keys but those listed, if any are.
    pub(super) fn object(
        &mut self,
        shape: &Shape<'a>,
        syntax: Syntax,
        tags: Option<&'static ArgumentTags>,
        is_arguments: bool,
    ) -> Result<Rule> {
        self.document.check_scope(shape, "unevaluatedProperties", &shape.objects)?;
        let is_json = syntax == Syntax::Json && tags.is_none();
        let spelling = if is_json { Spelling::Json } else { Spelling::Plain };
        let (patterns, names) = (self.key_patterns(shape, spelling)?, self.key_names(shape, spelling)?);
        let object = Object { shape, syntax, tags, spelling, patterns, names };

        let mut taken = HashSet::new();
        let mut keys = Vec::from_iter(shape.keys().filter(|&key| taken.insert(key)));
        if syntax == Syntax::Gemma {
            // Gemma's template sorts the keys, so the model expects them in that order.
            keys.sort_by_cached_key(|key| key.to_lowercase());
        }
        let required: HashSet<&str> = shape.required.iter().copied().collect();
        if keys.len() - required.len() > MAX_OPTIONAL {
            fail!(
                Input,
                "{} has an object with over {MAX_OPTIONAL} optional properties; list fewer",
                self.document.name
            );
        }
        let mut members = Vec::new();
        for key in &keys {
            members.push((self.listed_member(&object, key)?, required.contains(key)));
            self.rules.check_size()?;
        }

        let has = |keyword| {
            shape.objects.iter().any(|schema| schema.get(keyword).is_some_and(|value| *value != false))
        };
        let is_closed = (is_arguments || !is_json) && has("properties") && !has("additionalProperties");
        keys.extend(shape.members.iter().map(|&(key, _)| key).filter(|&key| taken.insert(key)));
        if syntax == Syntax::Nested && !is_arguments && shape.types.overlaps(Types::ARRAY) {
            // The parser would take an object with this key for an array.
            keys.extend(taken.insert(nested::ITEM).then_some(nested::ITEM));
        }
        let other = self.other_member(&object, &keys, is_closed)?;

        let comma = if tags.is_some() { self.rules.sequence(&[]) } else { self.comma(syntax) };
        let (members, may_be_empty) = self.member_list(shape, members, other, comma)?;
        let brackets = match tags {
            Some(tags) => ["", tags.end],
            None if syntax == Syntax::Python => ["(", ")"],
            None => ["{", "}"],
        };
        let [open, close] = self.brackets(brackets, syntax);
        let empty = may_be_empty.then(|| vec![open, close]);
        Ok(self.rules.choice([vec![open, members, close]].into_iter().chain(empty).collect()))
    }

    fn key_patterns(&mut self, shape: &Shape<'a>, spelling: Spelling) -> Result<Vec<KeyPattern<'a>>> {
        let mut patterns = Vec::new();
        for &owner in &shape.objects {
            for (pattern, schema) in owner["patternProperties"].as_object().into_iter().flatten() {
                let keys = if patterns.len() < MAX_INTERSECTED {
                    self.pattern(Some(pattern), spelling)?
                } else {
                    None
                };
                let Some(keys) = keys else {
                    // It is not known which keys the entries are for, so any key is allowed with any value.
                    self.document.skip("patternProperties", owner)?;
                    patterns.retain(|other: &KeyPattern| !std::ptr::eq(other.owner, owner));
                    patterns.push(KeyPattern {
                        owner,
                        keys: spelling.text(Counts::ANY),
                        schema: &Value::Null,
                    });
                    break;
                };
                patterns.push(KeyPattern { owner, keys, schema });
            }
        }
        Ok(patterns)
    }

    fn key_names(&mut self, shape: &Shape<'a>, spelling: Spelling) -> Result<Option<RegexAst>> {
        let terms =
            Vec::from_iter(shape.with("propertyNames").map(|term| Term::new(&term.schema["propertyNames"])));
        if terms.is_empty() {
            return Ok(None);
        }
        let mut alternatives = Vec::new();
        for name in self.document.shapes(&terms, Types::STRING)? {
            alternatives.push(match name.constants {
                Some(_) => one_of(
                    self.constants(&name)?.iter().filter_map(|key| Some(spelling.spell(key.as_str()?))),
                ),
                None => self.characters(&name, spelling)?,
            });
        }
        Ok(Some(any_of(alternatives)))
    }

    fn listed_member(&mut self, object: &Object<'a, '_>, key: &str) -> Result<Rule> {
        let Object { shape, spelling, .. } = *object;
        self.document.spend(shape.objects.len() + shape.members.len() + key.len() / 8)?;
        let spelled = spelling.spell(key);
        if let Some(names) = &object.names
            && !self.automata.matches(names, &spelled, &self.document)?
        {
            return Ok(self.rules.any_of(&[]));
        }
        let mut matching = Vec::new();
        for pattern in &object.patterns {
            if self.automata.matches(&pattern.keys, &spelled, &self.document)? {
                matching.push(pattern);
            }
        }
        self.member(object, Literal(spelled), &object.terms(Some(key), &matching))
    }

    /// The rule for a member whose key is not among `taken`. A key that matches two patterns is never written.
    fn other_member(&mut self, object: &Object<'a, '_>, taken: &[&str], is_closed: bool) -> Result<Rule> {
        let spelling = object.spelling;
        let mut alternatives = Vec::new();
        for chosen in object.patterns.iter().map(Some).chain((!is_closed).then_some(None)) {
            let terms = object.terms(None, chosen.as_slice());
            if terms.iter().any(|term| *term.schema == false) {
                continue;
            }
            let any_key =
                if spelling == Spelling::Json { spelling.text(Counts::ANY) } else { Regex(ANY_KEY.into()) };
            let mut conditions = vec![any_key];
            conditions.extend(object.names.clone());
            for pattern in &object.patterns {
                let is_chosen = chosen.is_some_and(|chosen| std::ptr::eq(chosen, pattern));
                conditions.push(if is_chosen {
                    pattern.keys.clone()
                } else {
                    Not(pattern.keys.clone().into())
                });
            }
            let may_be_empty = conditions.len() > 1;
            if !taken.is_empty() {
                conditions.push(Not(one_of(taken.iter().map(|key| spelling.spell(key))).into()));
            }
            let key = all_of(conditions);
            if !may_be_empty || self.automata.is_empty(&key, &self.document)? == Some(false) {
                alternatives.push(self.member(object, key, &terms)?);
            }
            self.rules.check_size()?;
        }
        Ok(self.rules.any_of(&alternatives))
    }

    /// The rule for a key and its value.
    fn member(&mut self, object: &Object<'a, '_>, key: RegexAst, terms: &[Term<'a>]) -> Result<Rule> {
        let between = |before: &str, after: &str| match &key {
            Literal(key) => Literal([before, key, after].concat()),
            _ if before.is_empty() => Concat(vec![key.clone(), Literal(after.into())]),
            _ => Concat(vec![Literal(before.into()), key.clone(), Literal(after.into())]),
        };
        let Some(tags) = object.tags else {
            let mut terminal = |before, after| self.rules.terminal(&between(before, after), false);
            let (mut sequence, end) = match object.syntax {
                Syntax::Json => (vec![terminal("\"", "\""), self.rules.regex(": ?")], None),
                Syntax::Python => (vec![terminal("", "=")], None),
                // No grammar can make a closing tag repeat a key that is not listed, so the parser takes any.
                Syntax::Nested => {
                    (vec![terminal("<", ">")], Some(terminal("</", &format!(">{}", nested::PREFIX))))
                }
                Syntax::Gemma | Syntax::Raw(_) => (vec![terminal("", ":")], None),
            };
            sequence.push(self.value(terms, Types::ALL, object.syntax)?);
            sequence.extend(end);
            return Ok(self.rules.sequence(&sequence));
        };
        let before_string = self.rules.terminal(&between(tags.before_key, tags.before_value), false);
        let string = self.value(terms, Types::STRING, Syntax::Raw(tags.after_value))?;
        let mut alternatives = vec![vec![before_string, string]];
        let untyped = [(tags.before_value, Types::ALL.without(Types::STRING))];
        for &(tag, types) in if tags.before_json.is_empty() { &untyped } else { tags.before_json } {
            let before = self.rules.terminal(&between(tags.before_key, tag), false);
            let json = self.value(terms, types, object.syntax)?;
            alternatives.push(vec![before, json, self.rules.literal(tags.after_value)]);
        }
        Ok(self.rules.choice(alternatives))
    }

    /// The rule for one or more members, and whether there may be none instead. Each listed member comes with whether
    /// it is required, and `other` is any further member.
    fn member_list(
        &mut self,
        shape: &Shape<'a>,
        mut members: Vec<(Rule, bool)>,
        other: Rule,
        comma: Rule,
    ) -> Result<(Rule, bool)> {
        let counts = shape.member_count;
        let required = members.iter().filter(|(_, is_required)| *is_required).count();
        let may_be_empty = required == 0 && counts.min == 0;
        if required > counts.max {
            return Ok((self.rules.any_of(&[]), false));
        }
        if required == 0 && counts.max == 1 {
            let all = Vec::from_iter(members.iter().map(|&(member, _)| member).chain([other]));
            return Ok((self.rules.any_of(&all), may_be_empty));
        }
        if required == counts.max {
            members.retain(|(_, is_required)| *is_required);
        }
        let mut others = counts.after(members.len());
        // The grammar cannot count the optional members, nor see that two other keys differ.
        let has_optional = members.len() > required;
        if counts.min > 1 && counts.min > required && (has_optional || others.min > 1) {
            self.document.skip("minProperties", shape.counted_by)?;
        }
        if members.len() > counts.max {
            self.document.skip("maxProperties", shape.counted_by)?;
        }
        if has_optional {
            others.min = 0;
        }
        members.push((self.rules.list(other, comma, others), others.min > 0));
        Ok((self.some_of(&members, comma).0, may_be_empty))
    }

    /// The rule for at least one of `members`, in their order, and whether any is required. It halves the list, since a
    /// chain of rules would make llguidance recurse once for each member.
    fn some_of(&mut self, members: &[(Rule, bool)], comma: Rule) -> (Rule, bool) {
        if let [only] = members {
            return *only;
        }
        let (left, right) = members.split_at(members.len() / 2);
        let [(left, needs_left), (right, needs_right)] = [left, right].map(|half| self.some_of(half, comma));
        let mut alternatives = vec![vec![left, comma, right]];
        alternatives.extend((!needs_right).then(|| vec![left]));
        alternatives.extend((!needs_left).then(|| vec![right]));
        (self.rules.choice(alternatives), needs_left || needs_right)
    }
}
