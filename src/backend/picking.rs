//! What the operations of sparse attention are told. Each token attends to a few *lines* of a cache, which it picks.

use std::ops::Range;

use super::{AttentionShape, Cache, Pages, Rows, Vector};
use crate::settings::CacheTypes;

/// A page of lines. A line is the keys and values of a position or of a block of them, and lies in one piece.
#[derive(Clone, Copy, Debug)]
pub struct LineShape {
    pub shape: AttentionShape,
    pub types: CacheTypes,
    pub per_page: usize,
}

/// The lines of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Lines {
    pub cache: Cache,
    pub pages: Pages,
}

/// What a token attends to: the *near* positions, and the *far* lines of some whole blocks of positions. The methods
/// take the token's `end`, which is one more than its position.
#[derive(Clone, Copy, Debug)]
pub struct Sight {
    /// The near positions. Without it, they are those after the last whole block.
    pub window: Option<usize>,
    /// The positions in a block.
    pub ratio: usize,
    /// The blocks that a token takes. If there are more, it must pick.
    pub most: usize,
    /// The lines of a block: one, or one for each position.
    pub spread: usize,
}

impl Sight {
    pub fn near(self, end: usize) -> Range<usize> {
        end - self.window.unwrap_or(end % self.ratio).min(end)..end
    }

    pub fn must_pick(self, end: usize) -> bool {
        end / self.ratio > self.most
    }

    /// Near and far together.
    pub fn lines(self, end: usize) -> usize {
        self.near(end).len() + (end / self.ratio).min(self.most) * self.spread
    }
}

/// For each of some consecutive tokens that must pick: its best blocks, in the order of their positions.
///
/// A block's score is the weighted sum, over the heads, of the positive part of the query times the block's key. Of
/// equal scores the earlier wins.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    /// A line for each block.
    pub keys: Lines,
    pub sight: Sight,
    /// Of the first token.
    pub position: usize,
    pub queries: Rows,
    /// For each head. Without them, all are 1.
    pub weights: Option<Rows>,
    /// Room for each token's scores.
    pub scores: Rows,
    /// Each as the bits of a float.
    pub picks: Rows,
}

impl Pick {
    pub const MAX_TOKENS: usize = 32;
}

/// Attention for consecutive tokens of one sequence, whose lines have been stored.
#[derive(Clone, Copy, Debug)]
pub struct AttendPicked {
    pub scale: f32,
    pub sight: Sight,
    /// These differ at most in the lines of a page.
    pub near: Lines,
    pub far: Lines,
    /// A row for each token, if any must pick.
    pub picks: Option<Rows>,
    pub sinks: Option<Vector>,
    /// Of the first token.
    pub position: usize,
    pub queries: Rows,
    pub output: Rows,
}

/// Makes one row of each block of `ratio` rows: in each column, their mean, or their sum under a softmax of gates.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    /// If they are twice as wide as the output, a block takes its own second halves and the first halves of the
    /// block before it. They then start a block early, unless that would be before the sequence.
    pub values: Rows,
    /// Shaped as the values, with a row of biases for each place in a block.
    pub gates: Option<(Rows, Vector)>,
    pub ratio: usize,
    pub output: Rows,
}

impl Pool {
    pub const MAX_RATIO: usize = super::PAGE;

    /// The row and the first column of all that goes into a block.
    pub fn sources(&self, block: usize) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
        let (ratio, second_half) = (self.ratio, self.values.width - self.output.width);
        let first = self.values.count - (self.output.count - block) * ratio;
        let start = if second_half > 0 { first.saturating_sub(ratio) } else { first };
        (start..first + ratio).map(move |row| (row, if row < first { 0 } else { second_half }))
    }
}
