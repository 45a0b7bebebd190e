//! Reads JSON schemas. It follows their references, unions and conditions, and gives the plain alternatives that are
//! left, each a [`Shape`].
//!
//! Invariant: every value that fits a shape fits the schemas, but for the keywords given to [`Document::skip`]. A few
//! values that fit the schemas may fit no shape. All work is paid from a store of fuel, which bounds time and memory.

mod keywords;
mod outline;
mod references;
mod shape;

use std::cell::Cell;
use std::hash::{Hash, Hasher};

use serde_json::Value;

pub use keywords::identity;
pub use outline::{Outline, Place};
pub use shape::{Counts, Shape, Types};

use crate::error::{RequestCause, Result, fail};

/// The fuel for the schemas of one request. A unit takes up to about 16 bytes.
pub const FUEL: usize = 1 << 20;
/// The limit on the nesting of a schema's JSON. It is the one that `serde_json` has.
const MAX_JSON_DEPTH: usize = 128;
/// The limit on a chain of `$ref`, `allOf`, `anyOf` and the like that all describe the same value.
const MAX_CHAIN: usize = 64;

/// A schema that a value must fit, or must not. Two terms are equal if they are the same place in a document.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub schema: &'a Value,
    pub is_negated: bool,
}

impl<'a> Term<'a> {
    pub fn new(schema: &'a Value) -> Self {
        Self { schema, is_negated: false }
    }

    fn negated(schema: &'a Value) -> Self {
        Self { schema, is_negated: true }
    }
}

impl PartialEq for Term<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.schema, other.schema) && self.is_negated == other.is_negated
    }
}

impl Eq for Term<'_> {}

impl Hash for Term<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.schema, state);
    }
}

/// What is done about a keyword that cannot be enforced.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// It is an error.
    Strict,
    /// It is ignored.
    Lenient,
    /// It is ignored, and so are all conditions and negations, which can multiply the alternatives.
    Loose,
}

/// A whole schema, with the definitions that its parts refer to.
pub struct Document<'a> {
    pub root: &'a Value,
    /// What messages call it, as in "the schema".
    pub name: String,
    pub mode: Mode,
    fuel: &'a Cell<usize>,
    /// The terms that are being applied, outermost first.
    chain: Vec<Term<'a>>,
    /// Whether the shapes of an object's member are being found, only to see if there are any.
    is_probing: bool,
}

impl<'a> Document<'a> {
    pub fn new(root: &'a Value, name: String, mode: Mode, fuel: &'a Cell<usize>) -> Result<Self> {
        if !is_within_depth(root, MAX_JSON_DEPTH) {
            fail!(Input, "{name} is nested more than {MAX_JSON_DEPTH} levels deep; flatten it");
        }
        Ok(Self { root, name, mode, fuel, chain: Vec::new(), is_probing: false })
    }

    /// The alternatives for a value of one of these types that fits all of `terms`.
    pub fn shapes(&mut self, terms: &[Term<'a>], types: Types) -> Result<Vec<Shape<'a>>> {
        let shape = Shape::new(types);
        self.spend(shape.weight())?;
        terms.iter().try_fold(vec![shape], |shapes, &term| self.apply(shapes, term))
    }

    pub fn spend(&self, units: usize) -> Result<()> {
        let Some(left) = self.fuel.get().checked_sub(units) else {
            fail!(Input, "{} has too many parts or combinations of parts to enforce; simplify it", self.name);
        };
        self.fuel.set(left);
        Ok(())
    }

    /// Pays for comparing or writing some values.
    pub fn spend_on_values<'v>(&self, values: impl Iterator<Item = &'v Value>) -> Result<()> {
        self.spend(values.map(|value| 4 + size_of_json(value) / 16).sum())
    }

    /// Passes over a keyword of `schema` that cannot be enforced. That is an error only if the document is strict.
    pub fn skip(&self, keyword: &str, schema: &Value) -> Result<()> {
        if self.mode != Mode::Strict {
            return Ok(());
        }
        let place = self.place_of(schema);
        Err(RequestCause::UnenforceableKeyword { schema: self.name.clone(), keyword: keyword.into(), place }
            .into())
    }

    /// Narrows `shapes` to the values that also fit `term`.
    fn apply(&mut self, mut shapes: Vec<Shape<'a>>, term: Term<'a>) -> Result<Vec<Shape<'a>>> {
        self.spend(1)?;
        let Value::Object(keywords) = term.schema else {
            let allows_all = (*term.schema != false) != term.is_negated;
            return Ok(if allows_all { shapes } else { Vec::new() });
        };
        // A cycle of references that never goes into an object or an array adds no value.
        if shapes.is_empty() || self.chain.contains(&term) {
            return Ok(Vec::new());
        }
        if self.chain.len() >= MAX_CHAIN {
            fail!(Input, "{} chains more than {MAX_CHAIN} references or unions; flatten it", self.name);
        }
        self.spend(keywords.len() * shapes.len())?;
        self.chain.push(term);
        if term.is_negated {
            // A value fails a schema if it fails any one keyword.
            let mut failing = Vec::new();
            for (keyword, argument) in keywords {
                failing.extend(self.violate(&shapes, term.schema, keyword, argument)?);
            }
            shapes = failing;
        } else {
            // Conditions come last, when most is known about the value.
            let (late, early): (Vec<_>, Vec<_>) =
                keywords.iter().partition(|(keyword, _)| keywords::is_late(keyword));
            for (keyword, argument) in early.into_iter().chain(late) {
                shapes = self.satisfy(shapes, term.schema, keyword, argument)?;
            }
        }
        self.chain.pop();
        shapes.retain(|shape| shape.types != Types::NONE);
        Ok(shapes)
    }

    fn copy(&self, shapes: &[Shape<'a>]) -> Result<Vec<Shape<'a>>> {
        self.spend(shapes.iter().map(Shape::weight).sum())?;
        Ok(shapes.to_vec())
    }

    /// The values of `shapes` that fit at least one of `terms`.
    fn apply_any(
        &mut self,
        shapes: &[Shape<'a>],
        terms: impl Iterator<Item = Term<'a>>,
    ) -> Result<Vec<Shape<'a>>> {
        let mut union = Vec::new();
        for term in terms {
            union.extend(self.apply(self.copy(shapes)?, term)?);
        }
        Ok(union)
    }

    /// Drops the shapes that are objects and need a member for which no value is left.
    fn prune(&mut self, shapes: Vec<Shape<'a>>) -> Result<Vec<Shape<'a>>> {
        if self.is_probing {
            return Ok(shapes);
        }
        self.is_probing = true;
        let mut kept = Vec::new();
        for mut shape in shapes {
            for key in &shape.required {
                self.spend(shape.objects.len() + shape.members.len())?;
                if self.shapes(&shape.own_terms(key), Types::ALL)?.is_empty() {
                    shape.types = shape.types.without(Types::OBJECT);
                    break;
                }
            }
            if shape.types != Types::NONE {
                kept.push(shape);
            }
        }
        self.is_probing = false;
        Ok(kept)
    }
}

fn is_within_depth(value: &Value, depth: usize) -> bool {
    match value {
        Value::Array(items) => depth > 0 && items.iter().all(|item| is_within_depth(item, depth - 1)),
        Value::Object(members) => depth > 0 && members.values().all(|item| is_within_depth(item, depth - 1)),
        _ => true,
    }
}

/// About the length of a value's text. Its depth must have been checked.
pub fn size_of_json(value: &Value) -> usize {
    match value {
        Value::Array(items) => 2 + items.iter().map(size_of_json).sum::<usize>(),
        Value::Object(members) => {
            2 + members.iter().map(|(key, item)| key.len() + size_of_json(item)).sum::<usize>()
        }
        Value::String(text) => 3 + text.len(),
        _ => 4,
    }
}
