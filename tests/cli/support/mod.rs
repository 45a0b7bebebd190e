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
pub mod system;
pub mod terminal;

pub use model::{bundle, project_path};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A size of RAM that leaves `spare_mib` beside what the plan allows for the program itself, which depends on the build.
pub const fn ram_beside_program(spare_mib: u64) -> u64 {
    preheat::unstable::PROGRAM_BYTES + spare_mib * MIB
}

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

/// The same text with a byte-order mark, with CRLF, in UTF-16, and with no last line end.
pub fn saved_otherwise(text: &str) -> [Vec<u8>; 5] {
    let windows = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    [
        format!("\u{FEFF}{text}").into(),
        text.replace('\n', "\r\n").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        text.trim_end().into(),
    ]
}

/// Returns from a slow test unless the run is thorough. The skip is reported.
#[macro_export]
macro_rules! only_if_thorough {
    () => {
        if !$crate::support::needs::is_thorough() {
            return;
        }
    };
}
