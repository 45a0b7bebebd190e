//! The vector primitives over which every kernel is written once.
//!
//! An instruction set is a token type that only feature detection can construct, so holding a token makes its
//! instructions safe to use. Primitives and the inner loops of kernels are `#[inline(always)]`, and become machine
//! code only inside [`compiled!`]. Every use of that macro is compiled again for each set of generic arguments, so
//! code around the inner loops stays outside it and is generic over as little as possible.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod scalar;

use half::bf16;
use half::slice::HalfFloatSliceExt;

/// The number of 32-bit lanes in the widest vector.
pub const MAX_LANES: usize = 16;

/// A vector of eight floats on the instruction set `S`, whatever the width of its own vectors.
pub type NarrowFloats<S> = <<S as Simd>::Narrow as Simd>::Floats;
/// A vector of eight integers, or of 32 bytes, on the instruction set `S`.
pub type NarrowInts<S> = <<S as Simd>::Narrow as Simd>::Ints;

/// A table for [`Simd::look_up_words`]. It is aligned so that no vector of it lies in two cache lines.
#[repr(align(64))]
pub struct Words<const LENGTH: usize>(pub [u16; LENGTH]);

/// An instruction set with vectors of `LANES` 32-bit lanes. Read as bytes, a vector holds one or two groups of 32.
///
/// The `unsafe` methods need their pointer to be valid for a whole vector. It need not be aligned.
pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    const LANES: usize;
    /// Whether products of bytes are summed in 32 bits. If not, a partial sum must fit in 16 bits.
    const WIDE_SUMS: bool;
    /// Whether [`add_products`](Self::add_products) takes signed quants. If not, it takes any unsigned ones.
    const SIGNED_QUANTS: bool;
    /// Whether [`has_bf16_dot`](Self::has_bf16_dot) can ever be true. If not, the kernel that needs it is not compiled.
    const MAY_HAVE_BF16_DOT: bool = false;
    /// Whether the instruction set has [`look_up_words`](Self::look_up_words).
    const PERMUTES_WORDS: bool = false;
    /// Whether [`eight_steps!`] is unrolled. For the scalar set, that would multiply the build time.
    const UNROLLS: bool = true;

    type Floats: Copy;
    type Ints: Copy;
    /// The same CPU with vectors of eight lanes, which is the shape of a span's scales.
    type Narrow: NarrowSimd;
    /// The instruction set that runs the kernels which do not multiply bytes. AVX-VNNI adds only that one instruction
    /// to AVX2, so it shares those kernels with it. Every other set is its own base.
    type Base: Simd<Floats = Self::Floats, Ints = Self::Ints>;

    fn narrow(self) -> Self::Narrow;
    fn base(self) -> Self::Base;
    /// Calls `kernel`, an `#[inline(always)]` closure, from a function that is compiled for this instruction set.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// Starts loading the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);
    /// The same for a line that is not needed soon, and so should not displace any in the L1 cache.
    #[inline(always)]
    fn prefetch_for_later(self, address: *const u8) {
        self.prefetch(address);
    }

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
    /// [`mul_add`](Self::mul_add) for a sum that is to stay in its register throughout a loop.
    #[inline(always)]
    fn accumulate(self, a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats {
        self.mul_add(a, b, sum)
    }
    /// In each lane the larger value, or `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// In each lane the smaller value, or `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Adds the halves of a 16-lane vector, so that eight lanes with the same sum remain.
    fn fold(self, values: Self::Floats) -> NarrowFloats<Self>;
    /// The largest lane.
    fn reduce_max(self, values: Self::Floats) -> f32;
    /// The scale of each lane of a vector that starts at `group`. It is `scales[0][group]` throughout a group, except
    /// that with `HALF_SCALES` the second half of a group gets `scales[1][group]`.
    fn broadcast_scales<const HALF_SCALES: bool>(self, scales: &[[f32; 8]; 2], group: usize) -> Self::Floats;

    fn to_floats(self, ints: Self::Ints) -> Self::Floats;
    /// Rounds to the nearest integer, ties to even.
    fn round(self, values: Self::Floats) -> Self::Ints;
    fn to_bits(self, values: Self::Floats) -> Self::Ints;
    fn as_floats(self, bits: Self::Ints) -> Self::Floats;

    fn splat_int(self, value: i32) -> Self::Ints;
    /// Concatenates two groups. A vector of eight lanes takes only the first.
    fn join(self, groups: [NarrowInts<Self>; 2]) -> Self::Ints;
    unsafe fn load_ints(self, from: *const u8) -> Self::Ints;
    /// Loads 32 bytes for each group of the vector. A vector of eight lanes does not read `from[1]`.
    unsafe fn load_groups(self, from: [*const u8; 2]) -> Self::Ints;
    unsafe fn store_ints(self, to: *mut u8, ints: Self::Ints);
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, ints: Self::Ints, bits: u32) -> Self::Ints;
    /// Shifts each group's lanes right by that group's count, or left if it is negative. The bits that come in are
    /// arbitrary, so the caller masks them.
    fn shift_groups(self, ints: Self::Ints, bits: [i32; 2]) -> Self::Ints;
    /// Shifts each lane right by its own count, which must be below 32, and fills with zeros.
    fn shift_right(self, ints: Self::Ints, bits: Self::Ints) -> Self::Ints;
    /// Puts the same 16 bytes in every 16 of a vector.
    fn broadcast_bytes(self, bytes: [u8; 16]) -> Self::Ints;
    /// Replaces each byte of `indices`, which must be below 16, with that byte of the same 16 of `table`.
    fn shuffle_bytes(self, table: Self::Ints, indices: Self::Ints) -> Self::Ints;
    /// Multiplies unsigned 16-bit words, and keeps the high or the low 16 bits of each product.
    fn multiply_words<const HIGH: bool>(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Converts the f16 in the low half of each lane.
    fn widen_low_f16(self, ints: Self::Ints) -> Self::Floats;
    /// Loads 16 bytes from each of `LANES` rows that lie `stride` bytes apart. Vector `i` gets word `i` of each row.
    unsafe fn load_columns(self, from: *const u8, stride: usize) -> [Self::Ints; 4];
    /// Transposes the square matrix whose rows are the first `LANES` vectors.
    fn transpose(self, square: &mut [Self::Ints; MAX_LANES]);

    /// [`shift_right`](Self::shift_right) with the counts for a group's eight lanes in an array.
    #[inline(always)]
    fn shift_lanes(self, ints: Self::Ints, bits: [u32; 8]) -> Self::Ints {
        // SAFETY: the arrays are at least one vector long.
        self.shift_right(ints, unsafe { self.load_ints([bits; 2].as_ptr().cast()) })
    }

    /// Sets the bits of `value` in those bytes whose own bit is set in their group's word. No byte may have any of
    /// those bits already.
    #[inline(always)]
    fn set_where(self, bytes: Self::Ints, words: [u32; 2], value: u8) -> Self::Ints {
        let first = where_bits(self.narrow(), words[0], value);
        let second = where_bits(self.narrow(), words[1], value);
        self.xor(bytes, self.join([first, second]))
    }

    /// Loads eight 16-bit words that lie at these even offsets, in rising order.
    ///
    /// # Safety
    /// The first `length` bytes at `from` must be valid, and must include the words.
    #[inline(always)]
    unsafe fn gather_words(self, from: *const u8, offsets: [usize; 8], _length: usize) -> [u16; 8] {
        // SAFETY: the caller vouches for the words.
        unsafe { read_words(from, offsets) }
    }

    /// Replaces each 16-bit word of `indices` with that entry of `table`, whose length is a power of two from 64 to
    /// 512. The bits of an index that are beyond that length are ignored.
    #[inline(always)]
    fn look_up_words<const LENGTH: usize>(self, _table: &Words<LENGTH>, _indices: Self::Ints) -> Self::Ints {
        unreachable!("{} does not permute words", Self::NAME)
    }

    /// Starts a partial sum that [`close_sum`](Self::close_sum) will add to `total`.
    fn open_sum(self, total: Self::Ints) -> Self::Ints;
    /// Adds to each lane of `partial` the four products of that lane's `quants` and signed `inputs`.
    ///
    /// Without `WIDE_SUMS`, each 16-bit half of a lane takes two of the products. With `SIGNED_QUANTS`, the quants are
    /// signed if `SIGNED`, and must otherwise be below 128.
    fn add_products<const SIGNED: bool>(
        self,
        partial: Self::Ints,
        quants: Self::Ints,
        inputs: Self::Ints,
    ) -> Self::Ints;
    /// Returns `total` plus the products that went into `partial` since [`open_sum`](Self::open_sum).
    fn close_sum(self, total: Self::Ints, partial: Self::Ints) -> Self::Ints;

    /// Reduces the partial sums of eight groups to a vector with each group's total in its own lane. Only an
    /// instruction set without `WIDE_SUMS` has this; on the others it is faster to scale each partial sum.
    ///
    /// With `HALF_SCALES`, the results are the totals of the groups' first halves and of their second halves. Otherwise
    /// both are the totals of whole groups. `safe_steps` is how many partial sums can be added without overflow.
    #[inline(always)]
    fn group_totals<const HALF_SCALES: bool>(
        self,
        _partials: [Self::Ints; 8],
        _safe_steps: usize,
    ) -> [NarrowFloats<Self>; 2] {
        unreachable!("{} sums products in 32 bits", Self::NAME)
    }

    /// Whether prefill is to use AMX.
    #[inline(always)]
    fn has_amx(self) -> bool {
        false
    }

    /// Whether the CPU has a BF16 dot product, without which the next two methods must not be called. It multiplies
    /// BF16 weights faster than widening them does, but rounds the inputs to BF16.
    #[inline(always)]
    fn has_bf16_dot(self) -> bool {
        Self::MAY_HAVE_BF16_DOT
    }

    /// Loads `2 * LANES` floats and rounds each to the nearest BF16.
    #[inline(always)]
    unsafe fn load_as_bf16(self, from: *const f32) -> Self::Ints {
        let mut rounded = [bf16::ZERO; 2 * MAX_LANES];
        // SAFETY: the caller guarantees two vectors at `from`, and the array is at least one vector long.
        unsafe {
            rounded[..2 * Self::LANES]
                .convert_from_f32_slice(std::slice::from_raw_parts(from, 2 * Self::LANES));
            self.load_ints(rounded.as_ptr().cast())
        }
    }

    /// Adds to each lane of `sums` the dot product of that lane's two BF16 values in `a` and in `b`.
    #[inline(always)]
    unsafe fn add_bf16_dot(self, sums: Self::Floats, a: Self::Ints, b: Self::Ints) -> Self::Floats {
        let low = |pairs| self.as_floats(self.shift_left(pairs, 16));
        let high = |pairs| self.as_floats(self.and(pairs, self.splat_int(!0xffff)));
        self.mul_add(low(a), low(b), self.mul_add(high(a), high(b), sums))
    }

    /// Returns `ints`, and forces the compiler to have computed it at this point of the code.
    ///
    /// The kernels interleave their sums so that they fit in the registers. Without this barrier, the compiler reorders
    /// them into one long chain after another, and spills.
    #[inline(always)]
    fn barrier(self, ints: Self::Ints) -> Self::Ints {
        ints
    }

    /// The sum of all lanes.
    #[inline(always)]
    fn reduce_sum(self, values: Self::Floats) -> f32 {
        self.narrow().sum_eight(self.fold(values))
    }
}

/// The primitives that only vectors of eight lanes need.
pub trait NarrowSimd: Simd {
    fn sum_eight(self, values: Self::Floats) -> f32;
    /// The largest absolute value of the 32 floats, or NaN if one of them is NaN.
    fn abs_max(self, values: [Self::Floats; 4]) -> f32;
    /// Packs 32 integers, each of which fits in a signed byte, into bytes in the same order.
    fn pack_bytes(self, ints: [Self::Ints; 4]) -> Self::Ints;
    /// Builds a vector from values that have just been loaded from scattered places.
    #[inline(always)]
    fn assemble_longs(self, longs: [u64; 4]) -> Self::Ints {
        // SAFETY: the array is one vector long.
        unsafe { self.load_ints(longs.as_ptr().cast()) }
    }
    /// The same with eight values.
    #[inline(always)]
    fn assemble_ints(self, ints: [u32; 8]) -> Self::Ints {
        // SAFETY: the array is one vector long.
        unsafe { self.load_ints(ints.as_ptr().cast()) }
    }
    /// Packs 32 words of 16 bits, each of which is below 128, into bytes in the same order.
    fn pack_words(self, words: [Self::Ints; 2]) -> Self::Ints;
    /// Converts eight signed bytes to floats. The lowest byte goes to the first lane.
    fn widen_bytes(self, bytes: u64) -> Self::Floats;
    /// Converts signed bytes to floats: those at even indices to the first vector, and the others to the second.
    fn widen_alternate_bytes(self, bytes: [u8; 16]) -> [Self::Floats; 2];
    fn splat_f16(self, bits: u16) -> Self::Floats;

    /// Gives 0xff in each byte that is the same in both vectors, and 0 in the others.
    fn equal_bytes(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
}

/// # Safety
/// There must be a word at each offset.
#[inline(always)]
unsafe fn read_words(from: *const u8, offsets: [usize; 8]) -> [u16; 8] {
    let mut words = [0; 8];
    eight_times!(|index| {
        // SAFETY: the caller vouches for the words.
        words[index] = unsafe { from.add(offsets[index]).cast::<u16>().read_unaligned() }
    });
    words
}

/// Expands bits to bytes. Each byte is `value` if its own bit of `word` is set, and 0 if not.
#[inline(always)]
fn where_bits<N: NarrowSimd>(simd: N, word: u32, value: u8) -> N::Ints {
    const EACH_BYTE: u64 = u64::MAX / 255;
    let order = [0, EACH_BYTE, 2 * EACH_BYTE, 3 * EACH_BYTE];
    let masks = [[1u8, 2, 4, 8, 16, 32, 64, 128]; 4];
    // SAFETY: each array is one narrow vector long.
    let [order, masks] =
        unsafe { [simd.load_ints(order.as_ptr().cast()), simd.load_ints(masks.as_ptr().cast())] };
    let bytes = simd.shuffle_bytes(simd.splat_int(word as i32), order);
    simd.and(simd.equal_bytes(simd.and(bytes, masks), masks), simd.splat_int(i32::from_ne_bytes([value; 4])))
}

/// Evaluates `$kernel` in a function of its own that is compiled for the instruction set of the token `$simd`.
macro_rules! compiled {
    ($simd:expr, $kernel:expr) => {
        $simd.run(
            #[inline(always)]
            move || $kernel,
        )
    };
}
pub(crate) use compiled;

/// Unrolls `$body` for `$index` from 0 to 7, so that the offsets and shifts that depend on it become constants.
macro_rules! eight_times {
    (|$index:ident| $body:block) => {
        $crate::simd::eight_times!($index, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $body:block, $($value:literal)+) => {{
        $({
            let $index: usize = $value;
            $body
        })+
    }};
}
pub(crate) use eight_times;

/// Like [`eight_times!`], but a plain loop on an instruction set without [`Simd::UNROLLS`]. It is for long bodies.
macro_rules! eight_steps {
    ($set:ty, |$index:ident| $body:block) => {
        if <$set>::UNROLLS {
            $crate::simd::eight_times!(|$index| $body)
        } else {
            for $index in 0..8usize $body
        }
    };
}
pub(crate) use eight_steps;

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

/// Defines a token's `detect` and its `target_feature` wrapper from one list of features.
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
