//! Rounds ranges of bytes to whole pages, or to any other unit.
//!
//! The unit is always a parameter. A page has 4 KiB on x86, but often 16 or 64 KiB on Arm, and the alignment of
//! direct reads is a different number again.

use std::ops::Range;

/// The smallest run of whole units that contains `range`.
pub fn align_outward(range: Range<u64>, unit_bytes: u64) -> Range<u64> {
    range.start / unit_bytes * unit_bytes..range.end.next_multiple_of(unit_bytes)
}

/// The largest run of whole units within `range`, or `None` if not even one fits.
pub fn align_inward(range: Range<u64>, unit_bytes: u64) -> Option<Range<u64>> {
    let start = range.start.next_multiple_of(unit_bytes);
    let end = range.end / unit_bytes * unit_bytes;
    (start < end).then_some(start..end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::KIB;

    #[test]
    fn ranges_round_to_pages_of_any_size() {
        let range = 20 * KIB + 1..132 * KIB + 1;
        for (page_kib, outer_kib, inner_kib) in
            [(4, 20..136, 24..132), (16, 16..144, 32..128), (64, 0..192, 64..128)]
        {
            let page_bytes = page_kib * KIB;
            let outer = outer_kib.start * KIB..outer_kib.end * KIB;
            let inner = inner_kib.start * KIB..inner_kib.end * KIB;
            assert_eq!(align_outward(range.clone(), page_bytes), outer);
            assert_eq!(align_inward(range.clone(), page_bytes), Some(inner));
            assert_eq!(align_outward(outer.clone(), page_bytes), outer);
            assert_eq!(align_inward(outer.clone(), page_bytes), Some(outer));
            assert_eq!(align_inward(1..page_bytes - 1, page_bytes), None);
            assert_eq!(align_inward(1..2 * page_bytes - 1, page_bytes), None);
        }
    }
}
