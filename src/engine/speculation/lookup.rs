//! N-gram lookup: finds where the end of a sequence has occurred before, since it is likely to go on in the same way.
//!
//! Positions whose preceding tokens have the same hash form a chain, and only the latest few of a chain are compared.
//! So the cost of a token does not grow with the context.

use std::cmp::Reverse;

use crate::settings::LookupSettings;

const CHAINS: usize = 1 << 15;
const HASHED_TOKENS: usize = 8;
const CANDIDATES: usize = 32;
/// Matches of this length are all equally good.
const LONG_MATCH: usize = 64;

/// An earlier occurrence of the sequence's last `length` tokens. `next` is the position that follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub next: usize,
    pub length: usize,
}

impl Match {
    /// The tokens that followed the match. At the end of `tokens` they repeat, as the sequence then would.
    pub fn continuation(self, tokens: &[u32]) -> impl Iterator<Item = u32> {
        tokens[self.next..].iter().copied().cycle()
    }
}

pub struct Lookup {
    settings: LookupSettings,
    /// The latest position of each chain.
    latest: Vec<u32>,
    /// For each position, the one before it in its chain. 0 ends a chain.
    earlier: Vec<u32>,
    found: Option<Match>,
}

impl Lookup {
    /// The memory that a lookup takes for a sequence of up to `context` tokens.
    pub fn bytes(context: usize) -> u64 {
        ((CHAINS + context + 1) * size_of::<u32>()) as u64
    }

    pub fn new(settings: LookupSettings, context: usize) -> Self {
        Self { settings, latest: vec![0; CHAINS], earlier: Vec::with_capacity(context + 1), found: None }
    }

    pub fn found(&self) -> Option<Match> {
        self.found
    }

    /// Indexes the tokens that were appended since the last call, and finds the best match for the new end.
    pub fn advance(&mut self, tokens: &[u32]) {
        let hashed = self.settings.match_tokens.min(HASHED_TOKENS);
        let appended = tokens.len() + 1 - self.earlier.len();
        for end in self.earlier.len()..=tokens.len() {
            let mut earlier = 0;
            if end >= hashed {
                let chain = chain_of(&tokens[end - hashed..end]);
                earlier = std::mem::replace(&mut self.latest[chain], end as u32);
            }
            self.earlier.push(earlier);
        }

        // Among matches of equal length, the one that is being copied wins, and after it the latest.
        let followed = self.found.and_then(|found| self.match_at(tokens, found.next + appended));
        let best =
            followed.into_iter().chain(self.candidates(tokens)).min_by_key(|found| Reverse(found.length));
        self.found = best.filter(|&best| self.has_enough_hits(tokens, best));
    }

    /// The match that ends before position `next`, if it is long enough.
    fn match_at(&self, tokens: &[u32], next: usize) -> Option<Match> {
        let min_length = self.settings.match_tokens;
        let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(LONG_MATCH.max(min_length)).take_while(|(a, b)| a == b).count();
        (length >= min_length).then_some(Match { next, length })
    }

    /// The matches among the latest positions in the chain of the sequence's end.
    fn candidates(&self, tokens: &[u32]) -> impl Iterator<Item = Match> {
        let before = |&position: &usize| Some(self.earlier[position] as usize).filter(|&earlier| earlier > 0);
        let chain = std::iter::successors(before(&tokens.len()), before);
        chain.take(CANDIDATES).filter_map(|next| self.match_at(tokens, next))
    }

    /// Whether enough matches go on with the same token as `best`.
    fn has_enough_hits(&self, tokens: &[u32], best: Match) -> bool {
        let hits = self.candidates(tokens).filter(|other| tokens[other.next] == tokens[best.next]);
        self.settings.min_hits == 1 || hits.count() >= self.settings.min_hits
    }
}

fn chain_of(tokens: &[u32]) -> usize {
    let mix = |hash: u64, &token: &u32| {
        (hash.rotate_left(23) ^ u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    };
    (tokens.iter().fold(1, mix) >> (u64::BITS - CHAINS.ilog2())) as usize
}
