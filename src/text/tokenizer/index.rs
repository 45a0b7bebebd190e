//! A list of strings that can be searched by content.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::gguf::Strings;

/// A vocabulary's tokens or merges, with a hash table from a string to its position. The table holds only the
/// positions, so nothing is allocated for each string.
pub struct StringIndex {
    strings: Strings,
    positions: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl StringIndex {
    /// If a string occurs twice, [`Self::find`] gives its first position.
    pub fn new(strings: &Strings) -> Self {
        let hasher = DefaultHashBuilder::default();
        let mut positions = HashTable::with_capacity(strings.len());
        let at = |position: &u32| strings.get(*position as usize).unwrap_or_default();
        for (position, string) in (0..).zip(strings.iter()) {
            let hash = hasher.hash_one(string);
            positions
                .entry(hash, |other| at(other) == string, |other| hasher.hash_one(at(other)))
                .or_insert(position);
        }
        Self { strings: strings.clone(), positions, hasher }
    }

    /// The bytes that [`Self::new`] allocates beside its copy of the strings.
    pub fn table_bytes(count: usize) -> usize {
        // A hashbrown table has a power of two of buckets, is at most 7/8 full, and adds a control byte to each.
        (count * 8 / 7).next_power_of_two() * (size_of::<u32>() + 1)
    }

    pub fn find(&self, string: &[u8]) -> Option<u32> {
        self.positions.find(self.hasher.hash_one(string), |&position| self.get(position) == string).copied()
    }

    /// The string at `position`, or an empty one if that is beyond the end of the list.
    pub fn get(&self, position: u32) -> &[u8] {
        self.strings.get(position as usize).unwrap_or_default()
    }
}
