//! Which of a model's bytes it must keep, and which it could give up.

use std::ops::AddAssign;

/// Memory that only makes a model faster. What it holds can be read from the file or computed again, so giving it
/// up needs no allocation and cannot fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reclaimable {
    /// The expert slots beyond the fewest that work. They can give way while their model is idle.
    Experts,
    /// The prompt cache.
    SavedPrompts,
}

impl Reclaimable {
    /// All kinds, in the order in which they give way.
    const IN_ORDER: [Self; 2] = [Self::Experts, Self::SavedPrompts];

    pub fn name(self) -> &'static str {
        match self {
            Self::Experts => "experts",
            Self::SavedPrompts => "saved prompts",
        }
    }
}

/// The bytes held on one device. Each is either reserved or reclaimable.
///
/// Reserved bytes are those that a model needs in order to run: dense weights, scratch, the fewest expert slots
/// that work, requests at their limits, and the KV cache of its whole context, filled or not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Balance {
    reserved_bytes: u64,
    /// In the order of [`Reclaimable::IN_ORDER`].
    reclaimable_bytes: [u64; Reclaimable::IN_ORDER.len()],
}

impl Balance {
    /// Whatever of `total_bytes` is not reclaimable is reserved.
    pub(super) fn new(total_bytes: u64, reclaimable_bytes: impl Fn(Reclaimable) -> u64) -> Self {
        let reclaimable_bytes = Reclaimable::IN_ORDER.map(reclaimable_bytes);
        let reserved_bytes = reclaimable_bytes.into_iter().fold(total_bytes, u64::saturating_sub);
        Self { reserved_bytes, reclaimable_bytes }
    }

    pub fn reserved_bytes(self) -> u64 {
        self.reserved_bytes
    }

    /// The bytes of each kind, in the order in which they give way.
    pub fn reclaimable(self) -> impl Iterator<Item = (Reclaimable, u64)> {
        Reclaimable::IN_ORDER.into_iter().zip(self.reclaimable_bytes)
    }

    pub fn reclaimable_bytes(self) -> u64 {
        self.reclaimable_bytes.into_iter().fold(0, u64::saturating_add)
    }

    pub fn total_bytes(self) -> u64 {
        self.reserved_bytes.saturating_add(self.reclaimable_bytes())
    }
}

impl AddAssign for Balance {
    fn add_assign(&mut self, other: Self) {
        self.reserved_bytes += other.reserved_bytes;
        for (own, added) in self.reclaimable_bytes.iter_mut().zip(other.reclaimable_bytes) {
            *own += added;
        }
    }
}
