//! The loop that BPE and SentencePiece share: join the best pair of neighbours until none is left.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// Marks a byte at which no symbol starts, and the lack of a symbol before the first.
const NONE: u32 = u32::MAX;

/// Up to this many bytes, one heap is the quickest queue for a word.
const SHORT_WORD: usize = 128;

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

/// Gives pairs in their order. With one heap for a long word, each would cost more the longer the word is. So
/// pairs wait in a list for each rank, which is sorted when its turn comes: it is made of sorted runs, whose
/// number depends on the vocabulary and not on the text.
#[derive(Default)]
struct Queue {
    /// The rank whose turn it is, and its pairs with the first at the end.
    rank: u32,
    current: Vec<Pair>,
    /// New pairs of that rank or a better one.
    urgent: BinaryHeap<Reverse<Pair>>,
    later: BTreeMap<u32, Vec<Pair>>,
}

impl Queue {
    fn push(&mut self, pair: Option<Pair>) {
        match pair {
            Some(pair) if pair.rank <= self.rank => self.urgent.push(Reverse(pair)),
            Some(pair) => self.later.entry(pair.rank).or_default().push(pair),
            None => {}
        }
    }

    fn pop(&mut self) -> Option<Pair> {
        if self.current.is_empty() && self.urgent.is_empty() {
            (self.rank, self.current) = self.later.pop_first()?;
            self.current.sort_by(|a, b| b.cmp(a));
        }
        match (self.current.last(), self.urgent.peek()) {
            (Some(current), Some(Reverse(urgent))) if current < urgent => self.current.pop(),
            (_, Some(_)) => self.urgent.pop().map(|Reverse(pair)| pair),
            (_, None) => self.current.pop(),
        }
    }
}

/// Scratch space, kept from word to word.
#[derive(Default)]
pub struct Merger {
    symbols: Vec<Symbol>,
    pairs: Queue,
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
            // Ranks start at 1 here, so that a long word begins with all of its pairs in the lists.
            let rank = rank(bytes.get(start as usize..end as usize)?, (middle - start) as usize)?;
            Some(Pair { rank: rank + 1, start, end })
        };

        pairs.rank = if bytes.len() <= SHORT_WORD { u32::MAX } else { 0 };
        symbols.clear();
        symbols.resize(bytes.len(), Symbol { previous: NONE, end: NONE });
        let mut previous = NONE;
        for (start, character) in word.char_indices() {
            let end = (start + character.len_utf8()) as u32;
            symbols[start] = Symbol { previous, end };
            pairs.push(pair(previous, start as u32, end));
            previous = start as u32;
        }

        while let Some(Pair { start, end, .. }) = pairs.pop() {
            let Symbol { previous, end: middle } = symbols[start as usize];
            // A pair stays in the queue after one of its halves has joined another neighbour.
            let Some(right) = symbols.get_mut(middle as usize).filter(|right| right.end == end) else {
                continue;
            };
            right.end = NONE;
            symbols[start as usize].end = end;
            pairs.push(pair(previous, start, end));
            if let Some(next) = symbols.get_mut(end as usize) {
                next.previous = start;
                pairs.push(pair(start, end, next.end));
            }
        }

        let live = symbols.iter().enumerate().filter(|(_, symbol)| symbol.end != NONE);
        live.map(move |(start, symbol)| &bytes[start..symbol.end as usize])
    }
}
