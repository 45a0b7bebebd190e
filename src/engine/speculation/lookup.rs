//! Finds where the end of a sequence has occurred before, on the guess that it goes on in the same way.
//!
//! Positions with the same hash of the tokens before them form a chain, of which only the latest few are compared. So
//! a token's cost does not grow with the context.

use crate::settings::LookupSettings;

const CHAINS: usize = 1 << 15;
const HASHED_TOKENS: usize = 8;
const CANDIDATES: usize = 32;
/// Matches of this length are all equally good.
const LONG_MATCH: usize = 64;

/// An earlier place that the sequence's last `length` tokens also lead to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub next: usize,
    pub length: usize,
}

impl Match {
    /// What followed. A copy that reaches the end of `tokens` goes on with itself.
    pub fn continuation(self, tokens: &[u32]) -> impl Iterator<Item = u32> {
        tokens[self.next..].iter().copied().cycle()
    }
}

pub struct Lookup {
    settings: LookupSettings,
    /// The latest position of each chain, and for each position the one before it. 0 ends a chain.
    latest: Vec<u32>,
    earlier: Vec<u32>,
    found: Option<Match>,
}

impl Lookup {
    pub fn bytes(context: usize) -> u64 {
        ((CHAINS + context + 1) * size_of::<u32>()) as u64
    }

    /// For a sequence of up to `context` tokens.
    pub fn new(settings: LookupSettings, context: usize) -> Self {
        Self { settings, latest: vec![0; CHAINS], earlier: Vec::with_capacity(context + 1), found: None }
    }

    pub fn found(&self) -> Option<Match> {
        self.found
    }

    /// `tokens` are those of the last call, and more.
    pub fn advance(&mut self, tokens: &[u32]) {
        let LookupSettings { match_tokens, least_hits, .. } = self.settings;
        let (hashed, seen) = (match_tokens.min(HASHED_TOKENS), self.earlier.len());
        for end in seen..=tokens.len() {
            let chain = end.checked_sub(hashed).map(|start| chain_of(&tokens[start..end]));
            self.earlier
                .push(chain.map_or(0, |chain| std::mem::replace(&mut self.latest[chain], end as u32)));
        }

        let at = |next: usize| {
            let pairs =
                tokens[..next].iter().rev().zip(tokens.iter().rev()).take(LONG_MATCH.max(match_tokens));
            Some(Match { next, length: pairs.take_while(|(a, b)| a == b).count() })
                .filter(|found| found.length >= match_tokens)
        };
        let before = |&position: &usize| Some(self.earlier[position] as usize).filter(|&earlier| earlier > 0);
        let chain = std::iter::successors(before(&tokens.len()), before).take(CANDIDATES).filter_map(at);
        // Of equals, the place that is being copied comes first, and then the latest.
        let followed = self.found.and_then(|found| at(found.next + tokens.len() + 1 - seen));
        let best =
            followed.into_iter().chain(chain.clone()).min_by_key(|found| std::cmp::Reverse(found.length));
        self.found = best.filter(|best| {
            least_hits == 1
                || chain.filter(|other| tokens[other.next] == tokens[best.next]).count() >= least_hits
        });
    }
}

fn chain_of(tokens: &[u32]) -> usize {
    let mix = |hash: u64, &token: &u32| {
        (hash.rotate_left(23) ^ u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    };
    (tokens.iter().fold(1, mix) >> (u64::BITS - CHAINS.ilog2())) as usize
}
