//! Translates arguments in MiniMax-M3's nested elements to JSON as they arrive.

use std::collections::HashSet;

use super::Context;
use super::bare::BareValue;
use super::cursor::{Cursor, ParseError, Parsed, require};
use super::json::{MAX_DEPTH, quoted};
use crate::text::reply::formats::nested::{CALL, CALLS, ITEM, PREFIX};
use crate::text::reply::schema::{Outline, Place, Types};
use crate::text::reply::tools::Tool;

#[derive(Clone, Copy)]
enum Tag<'a> {
    Opening(&'a str),
    Closing(&'a str),
}

impl<'a> Tag<'a> {
    fn take(cursor: &mut Cursor<'a>) -> Parsed<Self> {
        cursor.expect(PREFIX)?;
        // The prefix may be doubled.
        cursor.eat(PREFIX)?;
        cursor.expect("<")?;
        let is_closing = cursor.eat("/")?;
        let name = cursor.word(|next| "<>\n".contains(next))?.trim_end();
        cursor.expect(">")?;
        Ok(if is_closing { Self::Closing(name) } else { Self::Opening(name) })
    }

    /// Whether it can only come after the present call: it starts the next one, or ends them all.
    fn follows_call(self) -> bool {
        match self {
            Self::Opening(name) => name.strip_prefix(CALL).is_some_and(|rest| rest.starts_with(" name=")),
            Self::Closing(name) => name == CALLS,
        }
    }
}

/// An element that holds others.
struct Container {
    name: String,
    place: Place,
    is_array: bool,
    count: usize,
    /// The names of its elements so far.
    children: HashSet<String>,
}

impl Container {
    fn new(name: &str, place: Place, is_array: bool) -> Self {
        Self { name: name.into(), place, is_array, count: 0, children: HashSet::new() }
    }
}

/// An element that holds text.
struct Leaf {
    name: String,
    /// The offset at which the text starts.
    start: usize,
    value: BareValue,
}

pub struct NestedReader {
    /// The elements that are open. The first is that of the call.
    open: Vec<Container>,
    leaf: Option<Leaf>,
}

impl NestedReader {
    pub fn new() -> Self {
        Self { open: vec![Container::new(CALL, Place::ROOT, false)], leaf: None }
    }

    /// Reads a little more, and says whether the call is complete.
    pub fn step(
        &mut self,
        cursor: &mut Cursor,
        context: &Context,
        tool: Option<&Tool>,
        json: &mut String,
    ) -> Parsed<bool> {
        let unknown = Outline::default();
        let outline = tool.map_or(&unknown, |tool| &tool.outline);
        let is_outermost = self.open.len() == 1;
        let Some(parent) = self.open.last_mut() else { return Ok(true) };
        if let Some(leaf) = &mut self.leaf {
            if leaf.step(cursor, context, outline, parent, json)? {
                self.leaf = None;
            }
            return Ok(false);
        }
        let mut after = *cursor;
        match Tag::take(&mut after)? {
            Tag::Closing(name) if name == parent.name || context.is_constrained => {
                json.push(if parent.is_array { ']' } else { '}' });
                self.open.pop();
            }
            // A closing tag may be doubled.
            Tag::Closing(name) if parent.children.contains(name) => {}
            tag if tag.follows_call() => {
                require(is_outermost && parent.count > 0)?;
                json.push('}');
                return Ok(true);
            }
            Tag::Closing(_) => return Err(ParseError::Mismatch),
            Tag::Opening(name) => {
                let is_new = !parent.children.contains(name);
                require(
                    context.is_constrained
                        || if parent.is_array { !is_new || parent.count == 0 } else { is_new },
                )?;
                let place = match parent.is_array {
                    true => outline.item(parent.place, parent.count),
                    false => outline.member(parent.place, name),
                };
                let container = container_at(after, name, place, outline)?;
                json.push_str(if parent.count > 0 { ", " } else { "" });
                if !parent.is_array {
                    json.extend([&quoted(name), ": "]);
                }
                parent.count += 1;
                parent.children.insert(name.into());
                if let Some(container) = container {
                    json.push(if container.is_array { '[' } else { '{' });
                    self.open.push(container);
                    require(self.open.len() <= MAX_DEPTH)?;
                } else {
                    let value = BareValue::new(outline.types(place));
                    self.leaf = Some(Leaf { name: name.into(), start: after.at, value });
                }
            }
        }
        *cursor = after;
        Ok(false)
    }
}

/// The element whose opening tag the cursor is after, if it holds others.
fn container_at(
    mut cursor: Cursor,
    name: &str,
    place: Place,
    outline: &Outline,
) -> Parsed<Option<Container>> {
    let types = outline.types(place);
    if !types.overlaps(Types::ARRAY.or(Types::OBJECT)) || !cursor.sees(PREFIX)? {
        return Ok(None);
    }
    let Tag::Opening(first) = Tag::take(&mut cursor)? else { return Ok(None) };
    let is_item = first == ITEM && outline.listed(place, ITEM).is_none();
    let is_array = types.overlaps(Types::ARRAY) && (is_item || !types.overlaps(Types::OBJECT));
    Ok(Some(Container::new(name, place, is_array)))
}

impl Leaf {
    /// Reads a little more, and says whether the element is complete.
    fn step(
        &mut self,
        cursor: &mut Cursor,
        context: &Context,
        outline: &Outline,
        parent: &Container,
        json: &mut String,
    ) -> Parsed<bool> {
        let mut after = *cursor;
        if !cursor.rest().starts_with(PREFIX) {
            cursor.at += after.toward(PREFIX)?.0.len();
            self.value.write_certain(&cursor.text[self.start..cursor.at], json);
            return Ok(false);
        }
        let text = &cursor.text[self.start..cursor.at];
        let has_tag = |start: &str, name: &str| text.contains(&format!("{start}{name}>"));
        match Tag::take(&mut after)? {
            Tag::Closing(name) if name == self.name || context.is_constrained => *cursor = after,
            // The element has ended, and its tag has lost the prefix.
            _ if has_tag("</", &self.name) => return Err(ParseError::Mismatch),
            Tag::Closing(name) if name != parent.name && name != CALLS => {
                // The name is misspelled, unless it is that of another element whose start was lost.
                require(!has_tag("<", name) && name != ITEM && outline.listed(parent.place, name).is_none())?;
                *cursor = after;
            }
            // The closing tag is missing.
            _ => {}
        }
        let empty = [(Types::ARRAY, "[]"), (Types::OBJECT, "{}"), (Types::NULL, "null")];
        let types = self.value.types;
        let is_empty = text.trim_ascii().is_empty() && !types.overlaps(Types::STRING);
        match empty.iter().find(|(one, _)| is_empty && types.overlaps(*one)) {
            Some((_, empty)) => json.push_str(empty),
            None => self.value.finish(text, false, json),
        }
        Ok(true)
    }
}
