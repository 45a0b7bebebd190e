//! The tools that a request offers, and what their JSON schemas say about the types of their arguments.

use std::cell::Cell;

use serde_json::Value;

use super::schema::{Document, FUEL, Mode, Outline, Place, Types, size_of_json};
use crate::error::{Result, fail};

/// The fuel for finding a tool's types, for each byte of its schema. Only a schema that multiplies runs out of it.
const FUEL_PER_BYTE: usize = 64;

/// What the parser knows about a tool.
#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    pub(super) outline: Outline,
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
        Ok(Self { name: name.into(), outline: Outline::new(&mut document) })
    }

    /// What messages call the schema of the tool of this name.
    pub(super) fn schema_name(name: &str) -> String {
        format!("the schema of the tool {name:?}")
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.outline.keys()
    }

    /// The types that the argument may have, if the schema lists it.
    pub(super) fn types(&self, key: &str) -> Option<Types> {
        self.outline.listed(Place::ROOT, key).map(|place| self.outline.types(place))
    }

    pub(super) fn heap_bytes(&self) -> usize {
        Outline::allocation_bytes(self.name.len()) + self.outline.heap_bytes()
    }
}
