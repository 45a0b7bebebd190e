//! Prefetches the weights that will be multiplied next, a few cache lines at a time, while others are being multiplied.
//!
//! A core's own prefetcher follows each page of memory by itself, so several pages at once load faster than one after
//! another: 31 against 23 GB/s on two Ice Lake cores. The weights are therefore prefetched in several streams that take
//! turns, although they are multiplied in order. Zen 5 is the exception: it decodes 5% to 17% faster with one stream
//! that is a short way ahead.

use std::sync::LazyLock;

use crate::simd::Simd;

pub const CACHE_LINE_BYTES: usize = 64;
/// One step prefetches a cache line in each of so many streams, or as many consecutive lines of a single stream.
const STEP_STREAMS: usize = 4;
/// The most that a step can cover.
pub const STEP_BYTES: usize = STEP_STREAMS * CACHE_LINE_BYTES;
/// The most tiles that prefetch together.
const MAX_PARTS: usize = 4;
/// From this size on, two sets of streams take turns. Below it, two streams would share a page, which is slower.
const TWO_SETS_BYTES: usize = 2 * STEP_STREAMS * 4096;

/// The way of prefetching that suits a CPU.
struct Pattern {
    has_one_stream: bool,
    /// Decode prefetches at most this much at a time, so that it is still in the L1 cache when it is needed.
    window_bytes: usize,
    /// The most that tiles prefetch together. Half of it must fit in a window.
    shared_bytes: usize,
}

static PATTERN: LazyLock<Pattern> = LazyLock::new(|| {
    if is_zen_5_or_later() {
        Pattern { has_one_stream: true, window_bytes: 14 << 10, shared_bytes: 28 << 10 }
    } else {
        Pattern { has_one_stream: false, window_bytes: 36 << 10, shared_bytes: 56 << 10 }
    }
});

#[cfg(target_arch = "x86_64")]
fn is_zen_5_or_later() -> bool {
    use std::arch::x86_64::__cpuid;
    const ZEN_5_FAMILY: u32 = 0x1a;
    let vendor = __cpuid(0);
    let signature = __cpuid(1).eax;
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    bytemuck::bytes_of(&[vendor.ebx, vendor.edx, vendor.ecx]) == b"AuthenticAMD" && family >= ZEN_5_FAMILY
}

#[cfg(not(target_arch = "x86_64"))]
fn is_zen_5_or_later() -> bool {
    false
}

/// The most that decode prefetches at a time.
#[inline]
pub fn max_window_bytes() -> usize {
    PATTERN.window_bytes
}

/// The weights that a thread will multiply after the present ones.
///
/// Small tiles make short streams, so a few consecutive tiles may share the work of prefetching as many that follow.
#[derive(Clone, Copy)]
pub struct Ahead<'a> {
    /// It may be longer than what is prefetched, and is empty if nothing follows.
    pub bytes: &'a [u8],
    /// Which of those tiles this is.
    pub part: usize,
    /// Their number, which is a power of two.
    pub parts: usize,
}

impl<'a> Ahead<'a> {
    /// For a tile that prefetches alone.
    pub const fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, part: 0, parts: 1 }
    }

    /// How many tiles of this size should share the work.
    pub fn parts_for(tile_bytes: usize) -> usize {
        1 << (PATTERN.shared_bytes / tile_bytes.max(1)).clamp(1, MAX_PARTS).ilog2()
    }

    /// What to prefetch while the first `length` bytes of `weights` are multiplied: as many of those that follow, and at
    /// the end of the weights, those ahead.
    #[inline]
    pub(crate) fn during(self, weights: &'a [u8], length: usize) -> Self {
        let next = match (weights.len() > length, self.bytes.is_empty()) {
            (true, _) => Self::new(&weights[length..]),
            (false, false) => self,
            // To prefetch an address that is not mapped takes a walk of the page tables each time.
            (false, true) => Self::new(&weights[..1]),
        };
        Self { bytes: &next.bytes[..next.bytes.len().min(length * next.parts)], ..next }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Prefetch {
    next: *const u8,
    /// The distance between the cache lines of one step.
    stride: usize,
    /// What is added to `next` after this step, and after this and the following one together.
    advance: isize,
    two_advances: isize,
}

impl Prefetch {
    /// Spreads the caller's part of `ahead` evenly over so many calls of [`step`](Self::step).
    #[inline]
    pub fn new(ahead: Ahead, steps: usize) -> Self {
        if PATTERN.has_one_stream {
            Self::one_stream(ahead, steps)
        } else {
            Self::several_streams(ahead, steps)
        }
    }

    #[inline]
    fn one_stream(Ahead { bytes, part, parts }: Ahead, steps: usize) -> Self {
        let next = bytes.as_ptr().wrapping_add((part * bytes.len()) >> parts.ilog2());
        let advance = bytes.len().div_ceil(parts * steps.max(1)) as isize;
        Self { next, stride: CACHE_LINE_BYTES, advance, two_advances: 2 * advance }
    }

    #[inline]
    fn several_streams(Ahead { bytes, part, parts }: Ahead, steps: usize) -> Self {
        let sets = if bytes.len() < TWO_SETS_BYTES { 1 } else { 2 };
        let stride = bytes.len() >> (sets * STEP_STREAMS).ilog2();
        let next = bytes.as_ptr().wrapping_add((part * stride) >> parts.ilog2());
        // How far a stream moves each time that it has its turn.
        let progress = bytes.len().div_ceil(STEP_STREAMS * parts * steps.max(1)) as isize;
        match sets {
            1 => Self { next, stride, advance: progress, two_advances: 2 * progress },
            _ => Self { next, stride, advance: (STEP_STREAMS * stride) as isize, two_advances: progress },
        }
    }

    #[inline(always)]
    pub fn step<S: Simd>(&mut self, simd: S) {
        for stream in 0..STEP_STREAMS {
            simd.prefetch(self.next.wrapping_add(stream * self.stride));
        }
        self.next = self.next.wrapping_offset(self.advance);
        self.advance = self.two_advances - self.advance;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::simd::scalar::Scalar;

    #[test]
    fn each_pattern_reaches_every_cache_line_and_little_beyond() {
        // These are the spans of Q4_K, and steps of the largest size.
        for (step_bytes, steps, parts) in
            [(144, 64, 1), (144, 64, 4), (STEP_BYTES, 32, 2), (STEP_BYTES, 128, 1)]
        {
            let bytes = vec![0; step_bytes * steps * parts];
            for pattern in [Prefetch::one_stream, Prefetch::several_streams] {
                let mut lines = BTreeSet::new();
                for part in 0..parts {
                    let mut prefetch = pattern(Ahead { bytes: &bytes, part, parts }, steps);
                    for _ in 0..steps {
                        let offset = prefetch.next.addr() - bytes.as_ptr().addr();
                        let offsets = (0..STEP_STREAMS).map(|stream| offset + stream * prefetch.stride);
                        lines.extend(offsets.map(|offset| offset / CACHE_LINE_BYTES));
                        prefetch.step(Scalar);
                    }
                }
                let line_count = bytes.len() / CACHE_LINE_BYTES;
                assert_eq!(lines.range(..line_count).count(), line_count, "{step_bytes}, {steps}, {parts}");
                assert!(lines.last() < Some(&(line_count + STEP_STREAMS)), "{step_bytes}, {steps}, {parts}");
            }
        }
    }
}
