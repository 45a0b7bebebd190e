//! The merge loop that BPE and SentencePiece share. A word starts as one *symbol* for each character. The best-ranked
//! pair of adjacent symbols, a *bigram*, is merged into one symbol, again and again until no bigram has a rank.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// An offset that stands for "no symbol".
const NONE: u32 = u32::MAX;

/// For a word of up to this many bytes, a plain heap is the fastest queue.
const SHORT_WORD_BYTES: usize = 128;

/// The symbols form a doubly linked list, in an array that is indexed by the byte offset at which each starts.
#[derive(Clone, Copy)]
struct Symbol {
    /// Where the symbol before this one starts, or [`NONE`] for the first.
    previous: u32,
    /// Where this symbol ends and the next starts, or [`NONE`] if no symbol starts at this offset.
    end: u32,
}

/// Two adjacent symbols that may be merged. The derived order puts the lowest rank first, and then the leftmost.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Bigram {
    rank: u32,
    start: u32,
    end: u32,
}

/// A priority queue of bigrams whose cost for each one does not grow with the length of the word.
///
/// A single heap would take logarithmic time. Here, bigrams wait in one bucket for each rank, and a bucket is sorted
/// when it is reached. That takes linear time, because a bucket consists of sorted runs whose number depends on the
/// vocabulary and not on the text.
#[derive(Default)]
struct BigramQueue {
    /// The rank of the bucket that is being emptied.
    rank: u32,
    /// What is left of that bucket, sorted so that the next bigram is last.
    current: Vec<Bigram>,
    /// Bigrams of that rank or a lower one that arrived after the bucket was sorted.
    heap: BinaryHeap<Reverse<Bigram>>,
    /// The buckets of the higher ranks.
    later: BTreeMap<u32, Vec<Bigram>>,
}

impl BigramQueue {
    /// Takes an `Option`, because most callers have two symbols that may or may not form a bigram.
    fn push(&mut self, bigram: Option<Bigram>) {
        match bigram {
            Some(bigram) if bigram.rank <= self.rank => self.heap.push(Reverse(bigram)),
            Some(bigram) => self.later.entry(bigram.rank).or_default().push(bigram),
            None => {}
        }
    }

    fn pop(&mut self) -> Option<Bigram> {
        if self.current.is_empty() && self.heap.is_empty() {
            let (rank, bucket) = self.later.pop_first()?;
            self.rank = rank;
            self.current = bucket;
            self.current.sort_by(|a, b| b.cmp(a));
        }
        match (self.current.last(), self.heap.peek()) {
            (Some(current), Some(Reverse(top))) if current < top => self.current.pop(),
            (_, Some(_)) => self.heap.pop().map(|Reverse(bigram)| bigram),
            (_, None) => self.current.pop(),
        }
    }
}

/// The buffers of the merge loop, which are reused from word to word.
#[derive(Default)]
pub struct Merger {
    symbols: Vec<Symbol>,
    queue: BigramQueue,
}

impl Merger {
    /// Merges the characters of `word`, which must be under 4 GiB, and returns the symbols that remain.
    ///
    /// `rank` gets the bytes of a bigram and the length of its left symbol. It returns `None` if the two cannot be
    /// merged, and otherwise their rank, of which the lowest is merged first.
    pub fn merge<'a>(
        &'a mut self,
        word: &'a str,
        mut rank: impl FnMut(&[u8], usize) -> Option<u32>,
    ) -> impl Iterator<Item = &'a [u8]> {
        let Self { symbols, queue } = self;
        let bytes = word.as_bytes();
        // A `start` of `NONE` is out of range, and so gives no bigram.
        let mut bigram = |start: u32, middle: u32, end: u32| {
            let rank = rank(bytes.get(start as usize..end as usize)?, (middle - start) as usize)?;
            Some(Bigram { rank: rank + 1, start, end })
        };

        // With the highest rank, every bigram goes to the heap. With 0, all start in the buckets, since the ranks
        // above were shifted to begin at 1.
        queue.rank = if bytes.len() <= SHORT_WORD_BYTES { u32::MAX } else { 0 };
        symbols.clear();
        symbols.resize(bytes.len(), Symbol { previous: NONE, end: NONE });
        let mut previous = NONE;
        for (start, character) in word.char_indices() {
            let end = (start + character.len_utf8()) as u32;
            symbols[start] = Symbol { previous, end };
            queue.push(bigram(previous, start as u32, end));
            previous = start as u32;
        }

        while let Some(Bigram { start, end, .. }) = queue.pop() {
            let Symbol { previous, end: middle } = symbols[start as usize];
            // The bigram is stale if one of its symbols has been merged with another neighbour since it was queued.
            let Some(right) = symbols.get_mut(middle as usize).filter(|right| right.end == end) else {
                continue;
            };
            right.end = NONE;
            symbols[start as usize].end = end;
            queue.push(bigram(previous, start, end));
            if let Some(next) = symbols.get_mut(end as usize) {
                next.previous = start;
                queue.push(bigram(start, end, next.end));
            }
        }

        let live = symbols.iter().enumerate().filter(|(_, symbol)| symbol.end != NONE);
        live.map(move |(start, symbol)| &bytes[start..symbol.end as usize])
    }
}
