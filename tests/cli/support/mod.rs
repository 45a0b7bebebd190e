//! What the tests share: model files, a folder to run the program in, and references to compare with.

pub mod cards;
pub mod fill;
pub mod generated;
pub mod hollow;
pub mod machine;
pub mod model;
pub mod needs;
pub mod page_cache;
pub mod process;
pub mod reference;
pub mod sandbox;
pub mod shaped;

pub use model::{bundle, project_path};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(&cards::in_terms_of_make(part)), "{part:?} is not in:\n{text}");
    }
}

/// The part of a message between `start` and the next `end`.
#[track_caller]
pub fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let part = text.split_once(start).and_then(|(_, rest)| rest.split_once(end));
    part.unwrap_or_else(|| panic!("{start:?} and then {end:?} are not in:\n{text}")).0
}

/// A JSON number. JSON has no NaN, so one that was written as null fails here.
#[track_caller]
pub fn number(value: &serde_json::Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}
