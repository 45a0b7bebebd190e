//! The vector primitives over which every kernel is written once.
//!
//! An instruction set is a token that only detection can make, so holding one makes its instructions safe.
//! Kernels and primitives are all `#[inline(always)]`, and become real code only inside [`Simd::run`].

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod scalar;

use half::bf16;
use half::slice::HalfFloatSliceExt;

/// The widest vector, in 32-bit lanes.
pub const MAX_LANES: usize = 16;

/// Eight floats of an instruction set, whatever its width.
pub type Eight<S> = <<S as Simd>::Narrow as Simd>::Floats;

/// A vector of `LANES` 32-bit lanes. Read as bytes, it holds one or two *groups* of 32.
///
/// The `unsafe` methods need their pointer to be valid for a whole vector, and nothing else: no alignment.
pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    const LANES: usize;
    /// Whether products of bytes are summed in 32 bits. If not, a partial sum must stay within 16.
    const WIDE_SUMS: bool;
    /// Whether codes may be signed bytes. If not, they may be any unsigned ones.
    const SIGNED_CODES: bool;

    type Floats: Copy;
    type Ints: Copy;
    /// The same CPU at eight lanes, which is the shape of a block's scales.
    type Narrow: NarrowSimd;

    fn narrow(self) -> Self::Narrow;
    /// Calls `kernel`, an `#[inline(always)]` closure, compiled for this instruction set.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// Starts loading the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);

    fn splat(self, value: f32) -> Self::Floats;
    unsafe fn load(self, from: *const f32) -> Self::Floats;
    unsafe fn load_f16(self, from: *const u16) -> Self::Floats;
    unsafe fn load_bf16(self, from: *const u16) -> Self::Floats;
    unsafe fn load_signed_bytes(self, from: *const i8) -> Self::Floats;
    unsafe fn store(self, to: *mut f32, values: Self::Floats);
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The larger, or `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The smaller, or `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Eight lanes with the same sum.
    fn fold(self, values: Self::Floats) -> Eight<Self>;
    /// The largest lane.
    fn largest(self, values: Self::Floats) -> f32;
    /// For the groups from `group` on, the scale of each lane: `scales[0]` in the first half of a group and
    /// `scales[1]` in the second if `HALVES`, and `scales[0]` throughout if not.
    fn spread<const HALVES: bool>(self, scales: &[[f32; 8]; 2], group: usize) -> Self::Floats;

    fn to_floats(self, ints: Self::Ints) -> Self::Floats;
    /// To the nearest integer, ties to even.
    fn round(self, values: Self::Floats) -> Self::Ints;
    fn bits(self, values: Self::Floats) -> Self::Ints;
    fn as_floats(self, bits: Self::Ints) -> Self::Floats;

    fn splat_int(self, value: i32) -> Self::Ints;
    /// One vector from groups. A narrow one is the first.
    fn join(self, groups: [<Self::Narrow as Simd>::Ints; 2]) -> Self::Ints;
    unsafe fn load_ints(self, from: *const u8) -> Self::Ints;
    /// 32 bytes for each group of the vector. A narrow vector does not read `from[1]`.
    unsafe fn load_groups(self, from: [*const u8; 2]) -> Self::Ints;
    unsafe fn store_ints(self, to: *mut u8, ints: Self::Ints);
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, ints: Self::Ints, bits: u32) -> Self::Ints;
    /// Moves the bits of each group's lanes down (up, if negative). What moves in is arbitrary.
    fn shift_groups(self, ints: Self::Ints, bits: [i32; 2]) -> Self::Ints;
    /// Transposes the square of the first `LANES` vectors.
    fn transpose(self, square: &mut [Self::Ints; MAX_LANES]);

    /// Starts a partial sum that [`close_sum`](Self::close_sum) will add to `total`.
    fn open_sum(self, total: Self::Ints) -> Self::Ints;
    /// Adds to each lane its four products of `codes` and signed `inputs`. Without `WIDE_SUMS`, each half of a
    /// lane sums two of them in 16 bits. With `SIGNED_CODES`, a code is signed if `SIGNED`, and else below 128.
    fn add_products<const SIGNED: bool>(
        self,
        partial: Self::Ints,
        codes: Self::Ints,
        inputs: Self::Ints,
    ) -> Self::Ints;
    fn close_sum(self, total: Self::Ints, partial: Self::Ints) -> Self::Ints;

    /// From a partial sum for each of eight groups, the total of each group in its own lane: of the first halves
    /// and of the second if `HALVES`, and of the whole groups in both if not. `room` partial sums can be added
    /// without overflow. It is `None` where scaling each partial sum is quicker.
    #[inline(always)]
    fn group_totals<const HALVES: bool>(
        self,
        _partials: [Self::Ints; 8],
        _room: usize,
    ) -> Option<[Eight<Self>; 2]> {
        None
    }

    /// Whether the two methods below may be called. They multiply BF16 weights faster, but round the inputs.
    #[inline(always)]
    fn has_bf16_pairs(self) -> bool {
        false
    }

    /// `2 * LANES` floats in order, each rounded to the nearest BF16.
    #[inline(always)]
    unsafe fn load_as_bf16(self, from: *const f32) -> Self::Ints {
        let mut rounded = [bf16::ZERO; 2 * MAX_LANES];
        // SAFETY: the caller vouches for two vectors, and the array is at least one.
        unsafe {
            rounded[..2 * Self::LANES]
                .convert_from_f32_slice(std::slice::from_raw_parts(from, 2 * Self::LANES));
            self.load_ints(rounded.as_ptr().cast())
        }
    }

    /// Adds to each lane the products of its two BF16 values in `a` and in `b`.
    #[inline(always)]
    unsafe fn add_bf16_pairs(self, sums: Self::Floats, a: Self::Ints, b: Self::Ints) -> Self::Floats {
        let (low, high) = (
            |pairs| self.as_floats(self.shift_left(pairs, 16)),
            |pairs| self.as_floats(self.and(pairs, self.splat_int(!0xffff))),
        );
        self.mul_add(low(a), low(b), self.mul_add(high(a), high(b), sums))
    }

    /// `ints`, computed at this point of the code. Left free, the compiler turns sums that were interleaved to
    /// fit the registers into one long chain after another, and spills.
    #[inline(always)]
    fn in_order(self, ints: Self::Ints) -> Self::Ints {
        ints
    }

    #[inline(always)]
    fn sum(self, values: Self::Floats) -> f32 {
        self.narrow().sum_eight(self.fold(values))
    }
}

/// What only eight-lane vectors need.
pub trait NarrowSimd: Simd {
    fn sum_eight(self, values: Self::Floats) -> f32;
    /// The largest absolute value of all 32, or NaN if one is NaN.
    fn magnitude(self, values: [Self::Floats; 4]) -> f32;
    /// 32 integers that fit a signed byte, as bytes in order.
    fn pack_bytes(self, ints: [Self::Ints; 4]) -> Self::Ints;
    /// Eight signed bytes, the first in the lowest.
    fn widen_bytes(self, bytes: u64) -> Self::Floats;
    /// The bytes at even places and those at odd places, as signed numbers.
    fn widen_alternate_bytes(self, bytes: [u8; 16]) -> [Self::Floats; 2];
    fn splat_f16(self, bits: u16) -> Self::Floats;

    /// These bytes in both halves.
    fn twice(self, bytes: [u8; 16]) -> Self::Ints;
    /// For each byte of `indices`, which is below 16, that byte of the same half of `table`.
    fn look_up(self, table: Self::Ints, indices: Self::Ints) -> Self::Ints;
    /// All ones in each byte that is the same in both, and zeros in the others.
    fn equal_bytes(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Moves each lane's bits down by its own count, which is below 32. Zeros move in.
    fn shift_by(self, ints: Self::Ints, bits: Self::Ints) -> Self::Ints;
    /// The low or the high 16 bits of the products of unsigned 16-bit words.
    fn multiply_words<const HIGH: bool>(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;

    #[inline(always)]
    fn shift_lanes(self, ints: Self::Ints, bits: [u32; 8]) -> Self::Ints {
        // SAFETY: the array is one vector.
        self.shift_by(ints, unsafe { self.load_ints(bits.as_ptr().cast()) })
    }
}

/// Repeats `$body` with `$index` as a constant from 0 to 7, so that offsets and shifts fold.
#[cfg(not(debug_assertions))]
macro_rules! eight_times {
    (|$index:ident| $body:block) => {
        eight_times!($index, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $body:block, $($value:literal)+) => {{
        $({
            let $index: usize = $value;
            $body
        })+
    }};
}
/// A debug build has the same as a loop, which compiles several times sooner.
#[cfg(debug_assertions)]
macro_rules! eight_times {
    (|$index:ident| $body:block) => {
        #[allow(clippy::needless_range_loop)]
        for $index in 0..8usize $body
    };
}
pub(super) use eight_times;

/// Defines trait methods whose bodies are intrinsics of the implementing token's instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident$(<const $flag:ident: bool>)?($($argument:ident: $kind:ty),*) -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        fn $name$(<const $flag: bool>)?(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the CPU has these instructions.
            #[allow(unused_unsafe, reason = "some bodies only move values")]
            unsafe { $body }
        }
    )+};
    ($(unsafe fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        unsafe fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the CPU has these instructions, and the caller vouches for the pointer.
            unsafe { $body }
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// Writes a token's `detect` and its `target_feature` wrapper from one list of features.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! features {
    ($token:ty = $value:expr, $detected:ident: $($feature:tt),+) => {
        impl $token {
            pub fn detect() -> Option<Self> {
                ($(std::arch::$detected!($feature))&&+).then_some($value)
            }

            #[inline(never)]
            $(#[target_feature(enable = $feature)])+
            fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use features;
