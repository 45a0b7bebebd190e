//! Finds the part of a schema that a `$ref` names, and the name of a part.

use serde_json::Value;

use super::{Document, Mode, Shape, Term};
use crate::error::Result;

/// A place's name in a message is cut to this length.
const MAX_PLACE_BYTES: usize = 200;

impl<'a> Document<'a> {
    /// The schema that a reference names, if that is in this document. Nothing is fetched.
    pub(super) fn resolve(&self, reference: &str) -> Result<Option<&'a Value>> {
        self.spend(reference.len() / 8)?;
        let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let fragment = percent_decoded(fragment);
        let id = |schema: &'a Value| schema["$id"].as_str().or(schema["id"].as_str()).unwrap_or_default();
        let resource = if address.is_empty() {
            Some(self.root)
        } else {
            // Either name may be relative.
            let is_end_of = |end: &str, whole: &str| {
                whole.strip_suffix(end).is_some_and(|base| base.is_empty() || base.ends_with('/'))
            };
            let is_named = |id: &str| !id.is_empty() && (is_end_of(address, id) || is_end_of(id, address));
            self.search(self.root, &|schema| is_named(id(schema).trim_end_matches('#')))?
        };
        match resource {
            Some(resource) if fragment.is_empty() || fragment.starts_with('/') => {
                Ok(resource.pointer(&fragment))
            }
            Some(resource) => self.search(resource, &|schema| {
                schema["$anchor"] == *fragment || id(schema).strip_prefix('#') == Some(&fragment)
            }),
            None => Ok(None),
        }
    }

    fn search(&self, within: &'a Value, is_wanted: &dyn Fn(&'a Value) -> bool) -> Result<Option<&'a Value>> {
        let mut to_visit = vec![within];
        while let Some(value) = to_visit.pop() {
            self.spend(1)?;
            match value {
                Value::Object(_) if is_wanted(value) => return Ok(Some(value)),
                Value::Object(members) => to_visit.extend(members.values()),
                Value::Array(items) => to_visit.extend(items),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Checks `unevaluatedProperties` or `unevaluatedItems`. Grammars apply it to what none of `describing` covers, and
    /// that is exact only if those schemas all lie within its own.
    pub fn check_scope(&self, shape: &Shape<'a>, keyword: &str, describing: &[&'a Value]) -> Result<()> {
        for Term { schema, .. } in
            shape.with(keyword).filter(|term| self.mode == Mode::Strict && term.schema[keyword] != true)
        {
            for &part in describing {
                if schema.get("not").is_some()
                    || self.search(schema, &|inner| std::ptr::eq(inner, part))?.is_none()
                {
                    self.skip(keyword, schema)?;
                }
            }
        }
        Ok(())
    }

    /// The JSON pointer of a part of this document, as a `$ref` would have it.
    pub(super) fn place_of(&self, part: &Value) -> String {
        let place = pointer_to(part, self.root).unwrap_or_default();
        format!("#{}", &place[..place.floor_char_boundary(MAX_PLACE_BYTES)])
    }
}

fn pointer_to(part: &Value, within: &Value) -> Option<String> {
    match within {
        _ if std::ptr::eq(part, within) => Some(String::new()),
        Value::Object(members) => members.iter().find_map(|(key, member)| {
            let rest = pointer_to(part, member)?;
            Some(format!("/{}{rest}", key.replace('~', "~0").replace('/', "~1")))
        }),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| Some(format!("/{index}{}", pointer_to(part, item)?))),
        _ => None,
    }
}

fn percent_decoded(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([&[byte], &piece.as_bytes()[2..]].concat()),
            None => bytes.extend([b"%", piece.as_bytes()].concat()),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
