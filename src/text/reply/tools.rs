//! The tools that a request offers, and what their JSON schemas say about the types of their arguments.

use std::cell::Cell;
use std::collections::BTreeMap;

use serde_json::Value;

use super::schema::{Document, FUEL, Mode, Term, Types, size_of_json};
use crate::error::{Result, fail};

/// The fuel for finding a tool's types, for each byte of its schema. Only a schema that multiplies runs out of it.
const FUEL_PER_BYTE: usize = 64;

/// What the parser knows about a tool.
#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The keys of its arguments in ascending order, each with the types that it may have.
    arguments: Box<[(Box<str>, Types)]>,
}

impl Tool {
    /// Reads a tool in OpenAI's format.
    pub fn new(tool: &Value) -> Result<Self> {
        let function = &tool["function"];
        let Some(name) = function["name"].as_str().filter(|name| !name.is_empty()) else {
            fail!(Input, "a tool's function has no name; give it one");
        };
        let parameters = &function["parameters"];
        if !parameters.is_object() && !parameters.is_null() {
            fail!(Input, "the parameters of the tool {name:?} must be a JSON schema, which is an object");
        }
        let fuel = Cell::new(0);
        let mut document = Document::new(parameters, Self::schema_name(name), Mode::Loose, &fuel)?;
        fuel.set(FUEL.min(FUEL_PER_BYTE * size_of_json(parameters)));
        let mut arguments = BTreeMap::new();
        // A call can be read without the types, so a schema that is too complex gives only those found so far.
        find_types(&mut document, &mut arguments).ok();
        let arguments = arguments.into_iter().map(|(key, types)| (key.into(), types)).collect();
        Ok(Self { name: name.into(), arguments })
    }

    /// What messages call the schema of the tool of this name.
    pub(super) fn schema_name(name: &str) -> String {
        format!("the schema of the tool {name:?}")
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.arguments.iter().map(|(key, _)| &key[..])
    }

    /// The types that the argument may have, if the schema lists it.
    pub(super) fn types(&self, key: &str) -> Option<Types> {
        self.arguments.binary_search_by_key(&key, |(key, _)| key).ok().map(|index| self.arguments[index].1)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        // An allocation takes up to this much more than it asks for.
        const OVERHEAD_BYTES: usize = 32;
        let texts = self.keys().chain([&self.name[..]]).map(|text| text.len() + OVERHEAD_BYTES);
        size_of_val(&*self.arguments) + OVERHEAD_BYTES + texts.sum::<usize>()
    }
}

fn find_types<'a>(document: &mut Document<'a>, arguments: &mut BTreeMap<&'a str, Types>) -> Result<()> {
    for shape in document.shapes(&[Term::new(document.root)], Types::OBJECT)? {
        for key in shape.keys() {
            document.spend(shape.objects.len())?;
            let values = document.shapes(&shape.own_terms(key), Types::ALL)?;
            let types = arguments.entry(key).or_insert(Types::NONE);
            *types = values.iter().fold(*types, |types, value| types.or(value.types));
        }
    }
    Ok(())
}
