//! The small text formats of `/proc` and `/sys`. Whatever is missing or garbled reads as an empty text, an empty list or `None`.

use std::path::Path;

use crate::size::KIB;

/// Linux can be built for 8,192 CPUs; a number far beyond that is garbage.
pub(super) const MAX_CPUS: usize = 1 << 16;

/// A file's text, empty if it cannot be read.
pub(super) fn read_text(path: impl AsRef<Path>) -> String {
    // One mount point in another encoding must not hide the rest of the table.
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// The number that is a file's whole content. The spellings of "no limit", `max` and `-1`, give `None`.
pub(super) fn read_number(path: impl AsRef<Path>) -> Option<u64> {
    read_text(path).trim().parse().ok()
}

/// The CPUs or nodes that a file lists.
pub(super) fn read_list(path: impl AsRef<Path>) -> Vec<usize> {
    parse_list(&read_text(path)).unwrap_or_default()
}

/// Expands a list such as `0-3,8`.
pub(super) fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut members = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        members.extend(first.parse().ok()?..=last.parse().ok().filter(|&last: &usize| last < MAX_CPUS)?);
    }
    Some(members)
}

/// What follows `key` on its line, in a table whose lines are `key value` or `key: value`.
pub(super) fn field<'a>(table: &'a str, key: &str) -> Option<&'a str> {
    table.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix([':', ' ', '\t'])?.trim()))
}

/// The first number after `key`, as bytes: it is scaled if `kB` follows it.
pub(super) fn field_bytes(table: &str, key: &str) -> Option<u64> {
    let mut words = field(table, key)?.split_whitespace();
    let number: u64 = words.next()?.parse().ok()?;
    number.checked_mul(if words.next() == Some("kB") { KIB } else { 1 })
}

/// The sum of those of `keys` that the table has.
pub(super) fn sum_bytes(table: &str, keys: &[&str]) -> u64 {
    keys.iter().filter_map(|key| field_bytes(table, key)).fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_expand_or_are_refused_whole() {
        assert_eq!(parse_list("0-2,8,1030-1031\n"), Some(vec![0, 1, 2, 8, 1030, 1031]));
        for text in ["", "0,x", "-1", "0-99999999999"] {
            assert_eq!(parse_list(text), None, "{text}");
        }
    }

    #[test]
    fn a_key_does_not_match_a_longer_one() {
        let table = "file_mapped 1\nfile 2\nActive(file):  3 kB\nActive:\t4 kB\n";
        assert_eq!(field_bytes(table, "file"), Some(2));
        assert_eq!(field_bytes(table, "Active"), Some(4096));
        assert_eq!(field_bytes(table, "mapped"), None);
    }
}
