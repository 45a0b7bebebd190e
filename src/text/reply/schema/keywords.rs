//! What each keyword of JSON Schema, from draft 4 to 2020-12, demands of a value that fits it, or that fails it.

use std::collections::HashSet;

use serde_json::Value;

use super::{Counts, Document, Mode, Shape, Term, Types};
use crate::error::Result;

static FALSE: Value = Value::Bool(false);

/// The keywords that only a grammar can make sense of.
const DEFERRED: &[&str] = &[
    "pattern",
    "format",
    "multipleOf",
    "uniqueItems",
    "contains",
    "propertyNames",
    "unevaluatedProperties",
    "unevaluatedItems",
];
const OF_ARRAYS: &[&str] = &["items", "prefixItems"];
const OF_OBJECTS: &[&str] = &["properties", "patternProperties", "additionalProperties"];
const CONDITIONS: &[&str] = &["if", "not", "dependencies", "dependentRequired", "dependentSchemas"];
const DYNAMIC: &[&str] = &["$dynamicRef", "$recursiveRef"];

pub fn is_late(keyword: &str) -> bool {
    keyword == "oneOf" || CONDITIONS.contains(&keyword)
}

/// A keyword that sets a least or a greatest value.
#[derive(Clone, Copy)]
struct Limit<'a> {
    schema: &'a Value,
    /// The type that it is about.
    types: Types,
    is_least: bool,
    /// The last value that fits.
    value: f64,
}

impl<'a> Limit<'a> {
    fn new(schema: &'a Value, keyword: &str) -> Option<Self> {
        let (types, is_least) = match keyword {
            "minimum" | "exclusiveMinimum" => (Types::NUMBER, true),
            "maximum" | "exclusiveMaximum" => (Types::NUMBER, false),
            "minLength" | "maxLength" => (Types::STRING, keyword == "minLength"),
            "minItems" | "maxItems" => (Types::ARRAY, keyword == "minItems"),
            "minProperties" | "maxProperties" => (Types::OBJECT, keyword == "minProperties"),
            _ => return None,
        };
        let value = schema[keyword].as_f64()?;
        // In draft 4, a flag beside the limit says that it is exclusive. A large integer may have been rounded.
        let flag = if is_least { "exclusiveMinimum" } else { "exclusiveMaximum" };
        let is_exclusive = keyword == flag || schema[flag] == true || value.abs() >= 2f64.powi(53);
        let inside = if is_least { value.next_up() } else { value.next_down() };
        Some(Self {
            schema,
            types,
            is_least,
            value: if types == Types::NUMBER && is_exclusive { inside } else { value },
        })
    }

    fn opposite(self) -> Self {
        let value = if self.is_least { self.value.next_down() } else { self.value.next_up() };
        Self { is_least: !self.is_least, value, ..self }
    }

    fn narrow(self, shape: &mut Shape<'a>) {
        let counts = match self.types {
            Types::STRING => &mut shape.length,
            Types::ARRAY => &mut shape.item_count,
            Types::OBJECT => {
                shape.counted_by = self.schema;
                &mut shape.member_count
            }
            _ => {
                let [min, max] = shape.range;
                shape.range =
                    if self.is_least { [min.max(self.value), max] } else { [min, max.min(self.value)] };
                if shape.range[0] > shape.range[1] {
                    shape.types = shape.types.without(self.types);
                }
                return;
            }
        };
        if self.is_least {
            counts.min = counts.min.max(self.value.ceil() as usize);
        } else {
            counts.max = counts.max.min(self.value as usize);
        }
        if counts.min > counts.max || counts.min >= Counts::UNLIMITED || !self.is_least && self.value < 0.0 {
            shape.types = shape.types.without(self.types);
        }
    }
}

/// Changes each shape.
fn each<'a>(mut shapes: Vec<Shape<'a>>, change: impl Fn(&mut Shape<'a>)) -> Vec<Shape<'a>> {
    shapes.iter_mut().for_each(change);
    shapes.retain(|shape| shape.types != Types::NONE);
    shapes
}

fn add_once<'a>(schemas: &mut Vec<&'a Value>, schema: &'a Value) {
    if !schemas.last().is_some_and(|&last| std::ptr::eq(last, schema)) {
        schemas.push(schema);
    }
}

fn constants<'a>(keyword: &str, argument: &'a Value) -> Option<&'a [Value]> {
    match keyword {
        "const" => Some(std::slice::from_ref(argument)),
        "enum" => argument.as_array().map(Vec::as_slice),
        _ => None,
    }
}

/// A text that equal values share. In JSON Schema, 1 and 1.0 are equal.
pub fn identity(value: &Value) -> String {
    value.as_f64().map_or_else(|| value.to_string(), |number| (number + 0.0).to_string())
}

impl<'a> Document<'a> {
    /// Narrows `shapes` to the values that fit one keyword of `schema`. An unknown keyword is an annotation.
    pub(super) fn satisfy(
        &mut self,
        shapes: Vec<Shape<'a>>,
        schema: &'a Value,
        keyword: &'a str,
        argument: &'a Value,
    ) -> Result<Vec<Shape<'a>>> {
        match (keyword, argument) {
            _ if self.mode == Mode::Loose && CONDITIONS.contains(&keyword) => Ok(shapes),
            ("$ref", Value::String(reference)) => match self.resolve(reference)? {
                Some(target) => self.apply(shapes, Term::new(target)),
                None => self.skip(keyword, schema).map(|()| shapes),
            },
            ("allOf", Value::Array(all)) => {
                all.iter().try_fold(shapes, |shapes, one| self.apply(shapes, Term::new(one)))
            }
            ("anyOf", Value::Array(any)) => self.apply_any(&shapes, any.iter().map(Term::new)),
            ("oneOf", Value::Array(any)) => self.one_of(&shapes, schema, any),
            ("not", _) => self.apply(shapes, Term::negated(argument)),
            ("if", _) => self.condition(shapes, schema),
            (_, Value::Object(rules)) if CONDITIONS.contains(&keyword) => {
                rules.iter().try_fold(shapes, |shapes, (key, demand)| self.dependency(shapes, key, demand))
            }
            _ => self.narrow(shapes, schema, keyword, argument),
        }
    }

    /// Does that for a keyword that has no other schema for the same value.
    fn narrow(
        &self,
        shapes: Vec<Shape<'a>>,
        schema: &'a Value,
        keyword: &'a str,
        argument: &'a Value,
    ) -> Result<Vec<Shape<'a>>> {
        if let Some(limit) = Limit::new(schema, keyword) {
            return Ok(each(shapes, |shape| limit.narrow(shape)));
        }
        if let Some(constants) = constants(keyword, argument) {
            return self.keep_constants(shapes, constants);
        }
        if keyword == "type"
            && let Some(types) = Types::named(argument)
        {
            // This is OpenAPI's way to allow null.
            let types = if schema["nullable"] == true { types.or(Types::NULL) } else { types };
            return Ok(each(shapes, |shape| shape.types = shape.types.and(types)));
        }
        Ok(match (keyword, argument) {
            ("required", Value::Array(keys)) => self.require(shapes, keys)?,
            _ if DEFERRED.contains(&keyword) => {
                each(shapes, |shape| shape.deferred.push((keyword, Term::new(schema))))
            }
            _ if OF_ARRAYS.contains(&keyword) => each(shapes, |shape| add_once(&mut shape.arrays, schema)),
            _ if OF_OBJECTS.contains(&keyword) => each(shapes, |shape| add_once(&mut shape.objects, schema)),
            _ if keyword == "type" || DYNAMIC.contains(&keyword) => {
                self.skip(keyword, schema).map(|()| shapes)?
            }
            _ => shapes,
        })
    }

    fn require(&self, shapes: Vec<Shape<'a>>, keys: &'a [Value]) -> Result<Vec<Shape<'a>>> {
        self.spend(keys.len() * shapes.len())?;
        Ok(each(shapes, |shape| shape.required.extend(keys.iter().filter_map(Value::as_str))))
    }

    fn keep_constants(&self, mut shapes: Vec<Shape<'a>>, constants: &'a [Value]) -> Result<Vec<Shape<'a>>> {
        for shape in &mut shapes {
            self.spend(constants.len())?;
            let kept = match &shape.constants {
                None => constants.iter().collect(),
                Some(earlier) => {
                    self.spend_on_values(earlier.iter().copied().chain(constants))?;
                    let allowed: HashSet<String> = constants.iter().map(identity).collect();
                    earlier.iter().copied().filter(|value| allowed.contains(&identity(value))).collect()
                }
            };
            shape.constants = Some(kept);
            shape.types = shape.value_types();
        }
        Ok(each(shapes, |_| {}))
    }

    /// A grammar cannot see whether a value fits a second alternative too. That does not matter if none overlap.
    fn one_of(
        &mut self,
        shapes: &[Shape<'a>],
        schema: &'a Value,
        all: &'a [Value],
    ) -> Result<Vec<Shape<'a>>> {
        let only_requires = |one: &Value| one.as_object().is_some_and(|one| one.keys().eq(["required"]));
        let are_exclusive = self.mode != Mode::Loose && all.iter().all(only_requires);
        self.spend_on_values(all.iter().map(|one| &one["const"]))?;
        let constants: HashSet<String> =
            all.iter().filter_map(|one| one.get("const")).map(identity).collect();
        let must_check = self.mode == Mode::Strict && !are_exclusive && constants.len() < all.len();
        let mut union = Vec::new();
        for (index, one) in all.iter().enumerate() {
            let mut fitting = self.apply(self.copy(shapes)?, Term::new(one))?;
            if are_exclusive {
                for other in all[..index].iter().chain(&all[index + 1..]) {
                    fitting = self.apply(fitting, Term::negated(other))?;
                }
            }
            for other in all[..index].iter().filter(|_| must_check) {
                let both = self.apply(self.copy(&fitting)?, Term::new(other))?;
                if !self.prune(both)?.is_empty() {
                    self.skip("oneOf", schema)?;
                }
            }
            union.extend(fitting);
        }
        Ok(union)
    }

    fn condition(&mut self, shapes: Vec<Shape<'a>>, schema: &'a Value) -> Result<Vec<Shape<'a>>> {
        if schema.get("then").is_none() && schema.get("else").is_none() {
            return Ok(shapes);
        }
        let mut union = Vec::new();
        for (test, branch) in [(Term::new(&schema["if"]), "then"), (Term::negated(&schema["if"]), "else")] {
            let tested = self.apply(self.copy(&shapes)?, test)?;
            union.extend(self.apply(tested, Term::new(&schema[branch]))?);
        }
        self.prune(union)
    }

    /// If an object has `key`, it must have the keys that `demand` lists, or fit it if it is a schema.
    fn dependency(
        &mut self,
        shapes: Vec<Shape<'a>>,
        key: &'a str,
        demand: &'a Value,
    ) -> Result<Vec<Shape<'a>>> {
        let with_key = self.having(&shapes, key)?;
        let mut union = match demand {
            Value::Array(keys) => self.require(with_key, keys)?,
            _ => self.apply(with_key, Term::new(demand))?,
        };
        union.extend(each(shapes, |shape| shape.members.push((key, Term::new(&FALSE)))));
        self.prune(union)
    }

    fn only(&self, shapes: &[Shape<'a>], types: Types) -> Result<Vec<Shape<'a>>> {
        Ok(each(self.copy(shapes)?, |shape| shape.types = shape.types.and(types)))
    }

    /// The objects that have this key.
    fn having(&self, shapes: &[Shape<'a>], key: &'a str) -> Result<Vec<Shape<'a>>> {
        Ok(each(self.only(shapes, Types::OBJECT)?, |shape| shape.required.push(key)))
    }

    /// The values of `shapes` that fail one keyword of `schema`.
    pub(super) fn violate(
        &mut self,
        shapes: &[Shape<'a>],
        schema: &'a Value,
        keyword: &'a str,
        argument: &'a Value,
    ) -> Result<Vec<Shape<'a>>> {
        match (keyword, argument) {
            ("$ref", Value::String(reference)) => match self.resolve(reference)? {
                Some(target) => self.apply(self.copy(shapes)?, Term::negated(target)),
                None => self.outside(shapes, schema, keyword, argument),
            },
            ("allOf", Value::Array(all)) => self.apply_any(shapes, all.iter().map(Term::negated)),
            ("anyOf", Value::Array(any)) => {
                any.iter().try_fold(self.copy(shapes)?, |shapes, one| self.apply(shapes, Term::negated(one)))
            }
            ("not", _) => self.apply(self.copy(shapes)?, Term::new(argument)),
            _ => self.outside(shapes, schema, keyword, argument),
        }
    }

    /// Does that for a keyword that has no other schema for the same value.
    fn outside(
        &self,
        shapes: &[Shape<'a>],
        schema: &'a Value,
        keyword: &'a str,
        argument: &'a Value,
    ) -> Result<Vec<Shape<'a>>> {
        if let Some(limit) = Limit::new(schema, keyword) {
            return Ok(each(self.only(shapes, limit.types)?, |shape| limit.opposite().narrow(shape)));
        }
        let is_scalar = |value: &Value| !value.is_array() && !value.is_object();
        if let Some(constants) = constants(keyword, argument).filter(|all| all.iter().all(is_scalar)) {
            for shape in shapes {
                self.spend_on_values(
                    shape.constants.iter().flat_map(|all| all.iter().copied()).chain(constants),
                )?;
            }
            return Ok(each(self.copy(shapes)?, |shape| shape.exclude(constants)));
        }
        let mut union = Vec::new();
        match (keyword, argument) {
            ("type", _) => {
                union =
                    self.only(shapes, Types::ALL.without(Types::named(argument).unwrap_or(Types::NONE)))?
            }
            ("pattern", _) => {
                let strings = self.only(shapes, Types::STRING)?;
                union = each(strings, |shape| shape.deferred.push((keyword, Term::negated(schema))));
            }
            ("required", Value::Array(keys)) => {
                for key in keys.iter().filter_map(Value::as_str) {
                    let objects = self.only(shapes, Types::OBJECT)?.into_iter();
                    let lacking = objects.filter(|shape| !shape.required.contains(&key)).collect();
                    union.extend(each(lacking, |shape| shape.members.push((key, Term::new(&FALSE)))));
                }
            }
            ("properties", Value::Object(properties)) => {
                for (key, property) in properties {
                    let objects = self.having(shapes, key)?;
                    union.extend(each(objects, |shape| shape.members.push((key, Term::negated(property)))));
                }
            }
            _ => {
                let others = ["const", "enum", "oneOf", "$ref"];
                if [DEFERRED, OF_ARRAYS, OF_OBJECTS, CONDITIONS, DYNAMIC, &others].concat().contains(&keyword)
                {
                    self.skip(keyword, schema)?;
                    union = self.copy(shapes)?;
                }
            }
        }
        Ok(union)
    }
}

impl<'a> Shape<'a> {
    fn exclude(&mut self, values: &'a [Value]) {
        self.excluded.extend(values);
        if let Some(constants) = &self.constants {
            let excluded: HashSet<String> = values.iter().map(identity).collect();
            self.constants = Some(
                constants.iter().copied().filter(|value| !excluded.contains(&identity(value))).collect(),
            );
            self.types = self.value_types();
        }
    }
}
