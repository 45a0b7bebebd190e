//! The rules for the values that fit a schema. A value's rule is declared when it is first needed and built later, so
//! that no depth of references leads to recursion.

use std::collections::{HashMap, HashSet, VecDeque};

use llguidance::derivre::RegexAst::Literal;
use serde_json::Value;

use super::automata::Automata;
use super::regexes::Spelling;
use super::rules::{Rule, Rules};
use crate::error::Result;
use crate::text::reply::formats::{ArgumentTags, GEMMA_QUOTE, nested};
use crate::text::reply::schema::{Counts, Document, Shape, Term, Types};

/// `uniqueItems` is enforced for items that are one of at most this many constants. It takes a rule for each subset.
const MAX_UNIQUE_CONSTANTS: usize = 7;

/// How a value is written.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Syntax {
    /// On one line, with at most one space after `,` and `:`. If whitespace were free, a model might write nothing else.
    Json,
    Gemma,
    /// A keyword argument of Python. It is JSON, or else a string in single quotes or one of Python's constants.
    Python,
    /// MiniMax-M3's elements. Here each [`nested::PREFIX`] counts as the end of what comes before it, so that a value
    /// ends with the prefix of its closing tag.
    Nested,
    /// A string without quotes or escapes, followed by this marker.
    Raw(&'static str),
}

impl Syntax {
    /// The ways in which a constant may be written.
    pub fn texts_of(self, value: &Value) -> impl Iterator<Item = String> {
        let python = (self == Self::Python).then(|| match value {
            Value::Null => "None".into(),
            Value::Bool(true) => "True".into(),
            Value::Bool(false) => "False".into(),
            Value::String(text) => format!("'{}'", Spelling::SingleQuoted.spell(text)),
            _ => value.to_string(),
        });
        python.into_iter().chain([self.text_of(value)])
    }

    fn text_of(self, value: &Value) -> String {
        let element =
            |name: &str, value| format!("<{name}>{}</{name}>{}", self.text_of(value), nested::PREFIX);
        match (self, value) {
            (Self::Nested, Value::Array(items)) => items
                .iter()
                .fold(nested::PREFIX.into(), |text: String, item| text + &element(nested::ITEM, item)),
            (Self::Nested, Value::Object(members)) => members
                .iter()
                .fold(nested::PREFIX.into(), |text: String, (key, value)| text + &element(key, value)),
            (Self::Nested, Value::String(text)) => [text, nested::PREFIX].concat(),
            (Self::Nested, _) => format!("{value}{}", nested::PREFIX),
            (Self::Raw(_), Value::String(text)) => text.clone(),
            (Self::Gemma, Value::String(text)) => [GEMMA_QUOTE, text, GEMMA_QUOTE].concat(),
            (Self::Gemma, Value::Array(items)) => {
                format!("[{}]", Vec::from_iter(items.iter().map(|item| self.text_of(item))).join(","))
            }
            (Self::Gemma, Value::Object(members)) => {
                let members = members.iter().map(|(key, value)| format!("{key}:{}", self.text_of(value)));
                format!("{{{}}}", Vec::from_iter(members).join(","))
            }
            _ => value.to_string(),
        }
    }
}

/// A value that a rule is needed for.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Wanted<'a> {
    terms: Vec<Term<'a>>,
    types: Types,
    syntax: Syntax,
}

/// Builds the rules for one schema.
pub struct Values<'a, 'r> {
    pub(super) document: Document<'a>,
    pub(super) rules: &'r mut Rules,
    pub(super) automata: &'r mut Automata,
    declared: HashMap<Wanted<'a>, Rule>,
    to_build: VecDeque<(Wanted<'a>, Rule)>,
}

impl<'a, 'r> Values<'a, 'r> {
    pub fn new(document: Document<'a>, rules: &'r mut Rules, automata: &'r mut Automata) -> Self {
        Self { document, rules, automata, declared: HashMap::new(), to_build: VecDeque::new() }
    }

    /// The rule for JSON that fits the whole schema.
    pub fn content(mut self) -> Result<Rule> {
        let rule = self.value(&[Term::new(self.document.root)], Types::ALL, Syntax::Json)?;
        self.build_all().map(|()| rule)
    }

    /// The rule for a call's arguments, which are an object with no keys but those that the schema lists, if it lists
    /// any. With `tags`, they are in those, and `syntax` is that of the values that are not strings.
    pub fn arguments(mut self, syntax: Syntax, tags: Option<&'static ArgumentTags>) -> Result<Rule> {
        let mut objects = Vec::new();
        for shape in self.document.shapes(&[Term::new(self.document.root)], Types::OBJECT)? {
            objects.push(self.object(&shape, syntax, tags, true)?);
        }
        self.build_all()?;
        Ok(self.rules.any_of(&objects))
    }

    /// The rule for a value of one of these types that fits all of `terms`.
    pub(super) fn value(&mut self, terms: &[Term<'a>], types: Types, syntax: Syntax) -> Result<Rule> {
        self.document.spend(8 + 2 * terms.len())?;
        // All schemas that are absent share one rule, which ends the recursion into them.
        let mut seen = HashSet::new();
        let terms =
            terms.iter().filter(|&&term| (term.is_negated || !term.schema.is_null()) && seen.insert(term));
        let wanted = Wanted { terms: terms.copied().collect(), types, syntax };
        Ok(*self.declared.entry(wanted).or_insert_with_key(|wanted| {
            let rule = self.rules.declare();
            self.to_build.push_back((wanted.clone(), rule));
            rule
        }))
    }

    fn build_all(&mut self) -> Result<()> {
        while let Some((Wanted { terms, types, syntax }, rule)) = self.to_build.pop_front() {
            let mut alternatives = Vec::new();
            // The constants of all alternatives make one lexeme.
            let mut constants = Vec::new();
            for shape in self.document.shapes(&terms, types)? {
                constants.extend(self.constants(&shape)?);
                if shape.constants.is_none() {
                    alternatives.extend(self.open_values(&shape, syntax)?);
                }
                self.rules.check_size()?;
            }
            if !constants.is_empty() {
                alternatives.push(self.listed(&constants, syntax)?);
            }
            self.rules.define(rule, alternatives);
            self.rules.check_size()?;
        }
        Ok(())
    }

    /// The rules for those types of a shape that have too many values to list.
    fn open_values(&mut self, shape: &Shape<'a>, syntax: Syntax) -> Result<Vec<Rule>> {
        let mut rules = Vec::new();
        if shape.types.overlaps(Types::NUMBER) {
            let end = self.rules.literal(if syntax == Syntax::Nested { nested::PREFIX } else { "" });
            let number = self.number(shape)?;
            rules.push(self.rules.sequence(&[number, end]));
        }
        if shape.types.overlaps(Types::STRING) {
            rules.push(self.string(shape, syntax)?);
        }
        let syntax = if syntax == Syntax::Python { Syntax::Json } else { syntax };
        if shape.types.overlaps(Types::ARRAY) {
            rules.push(self.array(shape, syntax)?);
        }
        if shape.types.overlaps(Types::OBJECT) {
            rules.push(self.object(shape, syntax, None, false)?);
        }
        Ok(rules)
    }

    /// Passes over a deferred keyword wherever the shape has it.
    pub(super) fn skip_all(&self, shape: &Shape<'a>, keyword: &str) -> Result<()> {
        shape.with(keyword).try_for_each(|term| self.document.skip(keyword, term.schema))
    }

    /// The rules for what opens and closes an array or an object, which has these brackets in JSON.
    pub(super) fn brackets(&mut self, json: [&str; 2], syntax: Syntax) -> [Rule; 2] {
        if syntax != Syntax::Nested {
            return json.map(|bracket| self.rules.literal(bracket));
        }
        // An empty string is the same text. That lexeme is lazy, and would win over one that is not.
        [self.rules.terminal(&Literal(nested::PREFIX.into()), true), self.rules.sequence(&[])]
    }

    /// The rule for what stands between items or members.
    pub(super) fn comma(&mut self, syntax: Syntax) -> Rule {
        match syntax {
            Syntax::Json | Syntax::Python => self.rules.regex(", ?"),
            Syntax::Nested => self.rules.sequence(&[]),
            Syntax::Gemma | Syntax::Raw(_) => self.rules.regex(","),
        }
    }

    /// The rule for an array's item that has this value.
    fn item(&mut self, value: Rule, syntax: Syntax) -> Rule {
        if syntax != Syntax::Nested {
            return value;
        }
        let open = self.rules.literal(&format!("<{}>", nested::ITEM));
        let close = self.rules.literal(&format!("</{}>{}", nested::ITEM, nested::PREFIX));
        self.rules.sequence(&[open, value, close])
    }

    fn array(&mut self, shape: &Shape<'a>, syntax: Syntax) -> Result<Rule> {
        self.skip_all(shape, "contains")?;
        self.document.check_scope(shape, "unevaluatedItems", &shape.arrays)?;
        let counts = shape.item_count;
        let places = shape.tuple_length().min(counts.max);
        let [open, close] = self.brackets(["[", "]"], syntax);
        let comma = self.comma(syntax);

        let unique =
            shape.with("uniqueItems").find(|term| term.schema["uniqueItems"] == true && counts.max > 1);
        if let Some(unique) = unique {
            match self.few_constants(&shape.item_terms(0))? {
                Some(constants) if places == 0 => {
                    let items = self.distinct_items(&constants, counts, comma, syntax)?;
                    return Ok(self.rules.sequence(&[open, items, close]));
                }
                _ => self.document.skip("uniqueItems", unique.schema)?,
            }
        }

        // The rule is built from the last place backwards, and each step gives the items from there on.
        let value = self.value(&shape.item_terms(places), Types::ALL, syntax)?;
        let item = self.item(value, syntax);
        let mut items = self.rules.list(item, comma, counts.after(places));
        for place in (0..places).rev() {
            let value = self.value(&shape.item_terms(place), Types::ALL, syntax)?;
            let item = self.item(value, syntax);
            let may_end = (place + 1 >= counts.min).then(|| vec![item]);
            items = self.rules.choice([vec![item, comma, items]].into_iter().chain(may_end).collect());
            self.rules.check_size()?;
        }
        let empty = (counts.min == 0).then(|| vec![open, close]);
        Ok(self.rules.choice([vec![open, items, close]].into_iter().chain(empty).collect()))
    }

    /// The values that fit `terms`, if they are few.
    fn few_constants(&mut self, terms: &[Term<'a>]) -> Result<Option<Vec<&'a Value>>> {
        let mut all = Vec::new();
        for shape in self.document.shapes(terms, Types::ALL)? {
            if shape.constants.is_none() && shape.types.without(Types::NULL.or(Types::BOOLEAN)) != Types::NONE
            {
                return Ok(None);
            }
            for constant in self.constants(&shape)? {
                if !all.contains(&constant) {
                    all.push(constant);
                }
                if all.len() > MAX_UNIQUE_CONSTANTS {
                    return Ok(None);
                }
            }
        }
        Ok(Some(all))
    }

    /// The items of an array in which no constant comes twice.
    fn distinct_items(
        &mut self,
        constants: &[&'a Value],
        counts: Counts,
        comma: Rule,
        syntax: Syntax,
    ) -> Result<Rule> {
        let item = |&constant| self.listed(&[constant], syntax).map(|value| self.item(value, syntax));
        let items = constants.iter().map(item).collect::<Result<Vec<_>>>()?;
        // For each set of constants that have been written, the rule for the rest.
        let mut rests = vec![self.rules.sequence(&[]); 1 << items.len()];
        for written in (0..rests.len()).rev() {
            let count = written.count_ones() as usize;
            let mut alternatives = Vec::from_iter(counts.contains(count).then(Vec::new));
            for (index, &item) in items.iter().enumerate().filter(|(index, _)| written & 1 << index == 0) {
                let sequence = [comma, item, rests[written | 1 << index]];
                alternatives.push(sequence[usize::from(count == 0)..].to_vec());
            }
            rests[written] = self.rules.choice(alternatives);
        }
        Ok(rests[0])
    }
}
