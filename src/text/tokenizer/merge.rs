//! The loop that BPE and SentencePiece share: join the best pair of neighbours until none is left.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Marks a byte at which no symbol starts, and the lack of a symbol before the first.
const NONE: u32 = u32::MAX;

/// Where the symbol that starts at a byte ends, and where the one before it starts.
#[derive(Clone, Copy)]
struct Symbol {
    previous: u32,
    end: u32,
}

/// Two neighbours that may be joined. The order of the fields puts the leftmost of the best rank first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    rank: u32,
    start: u32,
    end: u32,
}

/// Scratch space, kept from word to word. The heap makes a word of n bytes cost n log n.
#[derive(Default)]
pub struct Merger {
    symbols: Vec<Symbol>,
    pairs: BinaryHeap<Reverse<Pair>>,
}

impl Merger {
    /// Cuts `word`, which is under 4 GiB, into characters, joins them, and returns the symbols that remain.
    ///
    /// `rank` gets the bytes of two neighbours and the length of the first. The lowest rank is joined first.
    pub fn merge<'a>(
        &'a mut self,
        word: &'a str,
        mut rank: impl FnMut(&[u8], usize) -> Option<u32>,
    ) -> impl Iterator<Item = &'a [u8]> {
        let Self { symbols, pairs } = self;
        let bytes = word.as_bytes();
        // A `start` of `NONE` is out of range, and so gives no pair.
        let mut pair = |start: u32, middle: u32, end: u32| {
            let rank = rank(bytes.get(start as usize..end as usize)?, (middle - start) as usize)?;
            Some(Reverse(Pair { rank, start, end }))
        };

        symbols.clear();
        symbols.resize(bytes.len(), Symbol { previous: NONE, end: NONE });
        let mut previous = NONE;
        for (start, character) in word.char_indices() {
            let end = (start + character.len_utf8()) as u32;
            symbols[start] = Symbol { previous, end };
            pairs.extend(pair(previous, start as u32, end));
            previous = start as u32;
        }

        while let Some(Reverse(Pair { start, end, .. })) = pairs.pop() {
            let Symbol { previous, end: middle } = symbols[start as usize];
            // A pair stays in the heap after one of its halves has joined another neighbour.
            let Some(right) = symbols.get_mut(middle as usize).filter(|right| right.end == end) else {
                continue;
            };
            right.end = NONE;
            symbols[start as usize].end = end;
            pairs.extend(pair(previous, start, end));
            if let Some(next) = symbols.get_mut(end as usize) {
                next.previous = start;
                pairs.extend(pair(start, end, next.end));
            }
        }

        let live = symbols.iter().enumerate().filter(|(_, symbol)| symbol.end != NONE);
        live.map(move |(start, symbol)| &bytes[start..symbol.end as usize])
    }
}
