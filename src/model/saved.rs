//! How a saved page or state is written to a file, so that a model with another plan can read it.
//!
//! The layers follow each other. A KV page or a recurrent state is written as its device lays it out, after a byte that
//! says which kind of device that was, and is converted if another kind reads it. Nothing is written that the sequence
//! itself did not put there.

use std::io::{self, Read, Write};

use crate::backend::{PAGE, UnitFormat};

/// Raise this whenever a layout of a cache changes, or the values that a model computes for it.
pub const LAYOUT_VERSION: u32 = 1;

/// What one layer has in a saved page or state.
#[derive(Clone, Copy, Debug)]
pub(super) enum Share {
    /// A page of the pool, a sliding window's ring of pages, or a recurrent state.
    Units { format: UnitFormat, count: usize },
    /// A ring of `length` rows. Only the last `needed` are read again; the others are room for drafts.
    History { row_bytes: usize, length: usize, needed: usize },
    /// One unit that mirrors the share with the index `original` on another device. Only some plans have it, so it is
    /// not written, and is made from that share when the file is read.
    Mirror { format: UnitFormat, original: usize },
}

impl Share {
    fn bytes(&self) -> usize {
        match *self {
            Self::Units { format, count } => count * format.bytes(),
            Self::History { row_bytes, length, .. } => length * row_bytes,
            Self::Mirror { format, .. } => format.bytes(),
        }
    }
}

/// A part of a saved page or state that is written as a whole.
enum Section {
    /// `tokens` is how many of the sequence's tokens have gone into it.
    Unit {
        format: UnitFormat,
        tokens: usize,
    },
    Row {
        bytes: usize,
    },
}

impl Section {
    fn bytes(&self) -> usize {
        match *self {
            Self::Unit { format, .. } => format.bytes(),
            Self::Row { bytes } => bytes,
        }
    }
}

/// The layout of a saved page, or that of a saved state.
#[derive(Clone, Debug, Default)]
pub struct SavedLayout {
    pub(super) shares: Vec<Share>,
}

impl SavedLayout {
    /// The sections that `tokens` have filled, each with its offset in the host's bytes.
    fn sections(&self, tokens: usize) -> Vec<(usize, Section)> {
        let mut sections = Vec::new();
        let mut start = 0;
        for &share in &self.shares {
            match share {
                Share::Units { format, count } => {
                    for index in 0..count.min(tokens.div_ceil(PAGE)) {
                        let section = Section::Unit { format, tokens: tokens - index * PAGE };
                        sections.push((start + index * format.bytes(), section));
                    }
                }
                Share::History { row_bytes, length, needed } => {
                    for position in tokens.saturating_sub(needed)..tokens {
                        sections
                            .push((start + position % length * row_bytes, Section::Row { bytes: row_bytes }));
                    }
                }
                Share::Mirror { .. } => {}
            }
            start += share.bytes();
        }
        sections
    }

    /// How much [`write`](Self::write) writes.
    pub fn written_bytes(&self, tokens: usize) -> usize {
        let written =
            |section: &Section| section.bytes() + usize::from(matches!(section, Section::Unit { .. }));
        self.sections(tokens).iter().map(|(_, section)| written(section)).sum()
    }

    /// The most memory that [`read`](Self::read) takes for converting.
    pub fn scratch_bytes(&self) -> usize {
        let bytes = |share: &Share| match share {
            Share::Units { format, .. } => format.other().bytes(),
            Share::History { .. } | Share::Mirror { .. } => 0,
        };
        self.shares.iter().map(bytes).max().unwrap_or(0)
    }

    /// Writes a page with so many tokens in it, or a state after so many. It may clear the rest of `bytes`.
    pub fn write(&self, tokens: usize, bytes: &mut [u8], out: &mut dyn Write) -> io::Result<()> {
        for (start, section) in self.sections(tokens) {
            let bytes = &mut bytes[start..][..section.bytes()];
            if let Section::Unit { format, tokens } = section {
                format.clear_after(tokens, bytes);
                out.write_all(&[format.is_on_card.into()])?;
            }
            out.write_all(bytes)?;
        }
        Ok(())
    }

    /// Reads what a model with the same weights and cache types has written for these `tokens`.
    pub fn read(&self, tokens: usize, input: &mut dyn Read, bytes: &mut [u8]) -> io::Result<()> {
        let mut scratch = Vec::new();
        for (start, section) in self.sections(tokens) {
            let bytes = &mut bytes[start..][..section.bytes()];
            if let Section::Unit { format, .. } = section {
                let mut was_on_card = [0];
                input.read_exact(&mut was_on_card)?;
                if (was_on_card != [0]) != format.is_on_card {
                    scratch.clear();
                    scratch.reserve_exact(self.scratch_bytes());
                    scratch.resize(format.other().bytes(), 0);
                    input.read_exact(&mut scratch)?;
                    format.convert(&scratch, bytes);
                    continue;
                }
            }
            input.read_exact(bytes)?;
        }
        self.fill_mirrors(bytes);
        Ok(())
    }

    fn fill_mirrors(&self, bytes: &mut [u8]) {
        let start_of = |index: usize| self.shares[..index].iter().map(Share::bytes).sum();
        for (index, &share) in self.shares.iter().enumerate() {
            let Share::Mirror { format, original } = share else { continue };
            let (earlier, rest) = bytes.split_at_mut(start_of(index));
            let mirror = &mut rest[..share.bytes()];
            let source = &earlier[start_of(original)..start_of(original + 1)];
            match self.shares[original] {
                Share::Units { format: other, .. } if other.is_on_card != format.is_on_card => {
                    format.convert(source, mirror);
                }
                _ => mirror.copy_from_slice(source),
            }
        }
    }

    /// A layout of so many 32-bit values that are written as they are.
    #[cfg(test)]
    pub fn of_words(words: usize) -> Self {
        let format = UnitFormat { unit: crate::backend::CacheUnit::Words(words), is_on_card: false };
        Self { shares: Vec::from_iter((words > 0).then_some(Share::Units { format, count: 1 })) }
    }
}
