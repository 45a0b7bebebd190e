//! A length of time, with what it is spent on.

use std::iter::Sum;
use std::ops::{Add, Mul};

/// What a pass may have to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// The bandwidth of RAM.
    Memory,
    /// The CPU's arithmetic.
    Cpu,
    Disk,
    /// A card's memory or arithmetic.
    Gpu,
    /// The link from the host to a card.
    Link,
}

const LIMITS: [Limit; 5] = [Limit::Memory, Limit::Cpu, Limit::Disk, Limit::Gpu, Limit::Link];

/// The seconds of each [`Limit`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Time([f64; LIMITS.len()]);

impl Time {
    pub fn of(limit: Limit, seconds: f64) -> Self {
        Self(LIMITS.map(|each| if each == limit { seconds } else { 0.0 }))
    }

    pub fn seconds(self) -> f64 {
        self.0.iter().sum()
    }

    /// What most of it is spent on.
    pub fn limit(self) -> Limit {
        let longest = self.0.into_iter().zip(LIMITS).max_by(|a, b| a.0.total_cmp(&b.0));
        longest.map_or(Limit::Cpu, |(_, limit)| limit)
    }

    /// The time of two things that are done at once.
    pub fn beside(self, other: Self) -> Self {
        if other.seconds() > self.seconds() { other } else { self }
    }

    /// The time of the faster of two ways.
    pub fn or(self, other: Self) -> Self {
        if other.seconds() < self.seconds() { other } else { self }
    }
}

impl Add for Time {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] + other.0[index]))
    }
}

impl Mul<f64> for Time {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(self.0.map(|seconds| seconds * factor))
    }
}

impl Sum for Time {
    fn sum<I: Iterator<Item = Self>>(times: I) -> Self {
        times.fold(Self::default(), Add::add)
    }
}
