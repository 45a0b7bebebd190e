//! The vector primitives over which every kernel is written once.
//!
//! An instruction set is a token that only detection can make, so holding one makes its instructions safe.
//! Kernels and primitives are all `#[inline(always)]`, and become real code only inside [`Simd::run`].

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
pub mod scalar;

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
    /// Adds to each lane its four products of unsigned `codes` and signed `inputs`. Without `WIDE_SUMS`, each
    /// half of a lane sums two of them in 16 bits, and `SIGNED` makes the codes signed.
    fn add_products<const SIGNED: bool>(
        self,
        partial: Self::Ints,
        codes: Self::Ints,
        inputs: Self::Ints,
    ) -> Self::Ints;
    fn close_sum(self, total: Self::Ints, partial: Self::Ints) -> Self::Ints;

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
}

/// Repeats `$body` with `$index` as a constant from 0 to 7, so that offsets and shifts fold.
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
pub(super) use eight_times;

/// Defines trait methods whose bodies are intrinsics of the implementing token's instruction set.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident$(<const $flag:ident: bool>)?($($argument:ident: $kind:ty),*) -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        fn $name$(<const $flag: bool>)?(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the CPU has these instructions.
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
#[cfg(target_arch = "x86_64")]
use intrinsics;

/// Writes a token's `detect` and its `target_feature` wrapper from one list of features.
#[cfg(target_arch = "x86_64")]
macro_rules! features {
    ($token:ident = $value:expr, $($feature:tt),+) => {
        impl $token {
            pub fn detect() -> Option<Self> {
                ($(std::arch::is_x86_feature_detected!($feature))&&+).then_some($value)
            }

            #[inline(never)]
            $(#[target_feature(enable = $feature)])+
            fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
        }
    };
}
#[cfg(target_arch = "x86_64")]
use features;
