//! The forms in which logits reach the host: whole rows, or only the best of each, which a card has picked out.

use bytemuck::{Pod, Zeroable};

use super::Rows;

/// How many of a row's best logits a card returns. That covers a top-k of 40 after penalties on 200 tokens.
pub const TOP_LOGITS: usize = 256;
/// A card first finds the best of each part of so many logits, and then the best of those.
const PART_LOGITS: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Candidate {
    pub logit: f32,
    pub token: u32,
}

/// How much of each row of logits is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    All,
    /// The best [`TOP_LOGITS`] are enough. All may be given instead.
    Top,
}

/// The logits of one token or of several.
#[derive(Clone, Copy, Debug)]
pub enum Logits<'a> {
    All(&'a [f32]),
    /// [`TOP_LOGITS`] for each token, in any order. Among equal logits the lower ids are taken, and a NaN counts as
    /// the best.
    Top(&'a [Candidate]),
}

impl<'a> Logits<'a> {
    pub fn rows(self, vocabulary: usize) -> impl Iterator<Item = Self> + Clone {
        let (all, top): (&[f32], &[Candidate]) = match self {
            Self::All(all) => (all, &[]),
            Self::Top(top) => (&[], top),
        };
        all.chunks(vocabulary).map(Self::All).chain(top.chunks(TOP_LOGITS).map(Self::Top))
    }

    /// The logits of one row that are present, each with its token.
    pub fn candidates(self) -> impl Iterator<Item = Candidate> {
        let (all, top): (&[f32], &[Candidate]) = match self {
            Self::All(all) => (all, &[]),
            Self::Top(top) => (&[], top),
        };
        (0..).zip(all).map(|(token, &logit)| Candidate { logit, token }).chain(top.iter().copied())
    }

    /// The values, for a caller that asked for [`Detail::All`].
    pub fn all(self) -> &'a [f32] {
        match self {
            Self::All(all) => all,
            Self::Top(_) => unreachable!("all logits were asked for"),
        }
    }
}

/// The operation that picks the best of each row of `logits`. Only cards run it: the CPU's logits need no download.
#[derive(Clone, Copy, Debug)]
pub struct TopLogits {
    pub logits: Rows,
    /// Room for the best of each part of each row.
    pub parts: Rows<Candidate>,
    pub output: Rows<Candidate>,
}

impl TopLogits {
    /// The parts that a row is cut into. Each has at least [`TOP_LOGITS`]. If there are none, the row is so short
    /// that it is no larger than its best would be.
    pub fn part_count(vocabulary: usize) -> usize {
        if vocabulary <= 2 * TOP_LOGITS { 0 } else { vocabulary.div_ceil(PART_LOGITS) }
    }

    /// The same for the first `count` rows.
    pub fn take(self, count: usize) -> Self {
        Self {
            logits: self.logits.take(count),
            parts: self.parts.take(count),
            output: self.output.take(count),
        }
    }
}
