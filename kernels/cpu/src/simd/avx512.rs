//! AVX-512 with VNNI: Intel's server CPUs since Cascade Lake, and AMD's since Zen 4. The BF16 instructions are
//! used too if the CPU has them.

use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::{MAX_LANES, Simd, Words, eight_times, features, intrinsics, read_words};

#[derive(Clone, Copy)]
pub struct Avx512 {
    narrow: Avx2,
    has_amx: bool,
}

features!(
    Avx512 = Avx512 { narrow: Avx2::<false>::detect()?, has_amx: false },
    is_x86_feature_detected:
    "avx512f",
    "avx512bw",
    "avx512dq",
    "avx512vl",
    "avx512vnni",
    "bmi1",
    "bmi2"
);

impl Avx512 {
    /// # Safety
    /// This process must be able to run AMX's instructions for bytes.
    pub unsafe fn with_amx(self) -> Self {
        Self { has_amx: true, ..self }
    }
}

impl Simd for Avx512 {
    const NAME: &'static str = "avx512";
    const LANES: usize = 16;
    const WIDE_SUMS: bool = true;
    const SIGNED_QUANTS: bool = false;
    const MAY_HAVE_BF16_DOT: bool = true;
    const PERMUTES_WORDS: bool = true;

    type Floats = __m512;
    type Ints = __m512i;
    type Narrow = Avx2;
    type Base = Self;

    #[inline(always)]
    fn narrow(self) -> Avx2 {
        self.narrow
    }

    #[inline(always)]
    fn base(self) -> Self {
        self
    }

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { Self::with_features(kernel) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.narrow.prefetch(address);
    }

    #[inline(always)]
    fn has_amx(self) -> bool {
        self.has_amx
    }

    #[inline(always)]
    fn has_bf16_dot(self) -> bool {
        is_x86_feature_detected!("avx512bf16")
    }

    /// One permutation looks in 64 entries. Each higher bit of the indices then chooses between two sets of results.
    #[inline(always)]
    fn look_up_words<const LENGTH: usize>(self, table: &Words<LENGTH>, indices: __m512i) -> __m512i {
        const { assert!(LENGTH.is_power_of_two() && LENGTH >= 64 && LENGTH <= 512) };
        let parts: &[[__m512i; 2]] = bytemuck::cast_slice(&table.0);
        let mut found = [indices; 8];
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            for (found, &[low, high]) in found.iter_mut().zip(parts) {
                *found = _mm512_permutex2var_epi16(low, indices, high);
            }
            eight_times!(|round| {
                let has_bit = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64 << round));
                for pair in 0..parts.len() >> (round + 1) {
                    found[pair] = _mm512_mask_blend_epi16(has_bit, found[2 * pair], found[2 * pair + 1]);
                }
            });
        }
        found[0]
    }

    #[inline(always)]
    fn open_sum(self, total: __m512i) -> __m512i {
        total
    }

    #[inline(always)]
    fn close_sum(self, _total: __m512i, partial: __m512i) -> __m512i {
        partial
    }

    intrinsics! {
        unsafe fn load(from: *const f32) -> __m512 { _mm512_loadu_ps(from) }
        unsafe fn load_f16(from: *const u16) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        unsafe fn load_bf16(from: *const u16) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
        }
        unsafe fn load_signed_bytes(from: *const i8) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
        }
        unsafe fn load_as_bf16(from: *const f32) -> __m512i { round_to_bf16(_mm512_loadu_ps(from), _mm512_loadu_ps(from.add(16))) }
        unsafe fn add_bf16_dot(sums: __m512, a: __m512i, b: __m512i) -> __m512 { add_bf16_dot(sums, a, b) }
        unsafe fn store(to: *mut f32, values: __m512) -> () { _mm512_storeu_ps(to, values) }
        unsafe fn load_ints(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        unsafe fn load_groups(from: [*const u8; 2]) -> __m512i {
            if from[1] == from[0].wrapping_add(32) {
                _mm512_loadu_si512(from[0].cast())
            } else {
                let first = _mm512_castsi256_si512(_mm256_loadu_si256(from[0].cast()));
                _mm512_inserti64x4::<1>(first, _mm256_loadu_si256(from[1].cast()))
            }
        }
        unsafe fn load_columns(from: *const u8, stride: usize) -> [__m512i; 4] {
            let rows = load_quarters(from, stride);
            let low = [_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpacklo_epi32(rows[2], rows[3])];
            let high = [_mm512_unpackhi_epi32(rows[0], rows[1]), _mm512_unpackhi_epi32(rows[2], rows[3])];
            [
                _mm512_unpacklo_epi64(low[0], low[1]),
                _mm512_unpackhi_epi64(low[0], low[1]),
                _mm512_unpacklo_epi64(high[0], high[1]),
                _mm512_unpackhi_epi64(high[0], high[1]),
            ]
        }
        unsafe fn gather_words(from: *const u8, offsets: [usize; 8], length: usize) -> [u16; 8] {
            // One permutation does it if two vectors cover the words, four each.
            if offsets[3] >= offsets[0] + 64 || offsets[7] >= offsets[4] + 64 || offsets[4] + 64 > length {
                return read_words(from, offsets);
            }
            let mut indices = [0u16; 32];
            for index in 0..8 {
                indices[index] = (index / 4 * 32 + (offsets[index] - offsets[index / 4 * 4]) / 2) as u16;
            }
            let first = load_apart(from.add(offsets[0]));
            let second = load_apart(from.add(offsets[4]));
            let words = _mm512_permutex2var_epi16(first, bytemuck::cast(indices), second);
            bytemuck::cast(_mm512_castsi512_si128(words))
        }
        unsafe fn store_ints(to: *mut u8, ints: __m512i) -> () { _mm512_storeu_si512(to.cast(), ints) }
    }

    intrinsics! {
        fn prefetch_for_later(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn accumulate(a: __m512, b: __m512, sum: __m512) -> __m512 { accumulate(a, b, sum) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn fold(values: __m512) -> __m256 {
            _mm256_add_ps(_mm512_castps512_ps256(values), _mm512_extractf32x8_ps::<1>(values))
        }
        fn reduce_max(values: __m512) -> f32 { _mm512_reduce_max_ps(values) }
        fn broadcast_scales<const HALF_SCALES: bool>(scales: &[[f32; 8]; 2], group: usize) -> __m512 {
            let first = group as i32;
            let second = first + if HALF_SCALES { 8 } else { 0 };
            let quarters = [[first; 4], [second; 4], [first + 1; 4], [second + 1; 4]];
            let indices = bytemuck::cast(quarters);
            _mm512_permutexvar_ps(if HALF_SCALES { opaque(indices) } else { indices }, bytemuck::cast(*scales))
        }

        fn barrier(ints: __m512i) -> __m512i { pass_through_register(ints) }

        fn to_floats(ints: __m512i) -> __m512 { _mm512_cvtepi32_ps(ints) }
        fn round(values: __m512) -> __m512i { _mm512_cvtps_epi32(values) }
        fn to_bits(values: __m512) -> __m512i { _mm512_castps_si512(values) }
        fn as_floats(bits: __m512i) -> __m512 { _mm512_castsi512_ps(bits) }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn join(groups: [__m256i; 2]) -> __m512i { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(groups[0]), groups[1]) }
        fn add_ints(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(ints: __m512i, bits: u32) -> __m512i { _mm512_sllv_epi32(ints, _mm512_set1_epi32(bits as i32)) }
        fn shift_groups(ints: __m512i, bits: [i32; 2]) -> __m512i {
            _mm512_rorv_epi32(ints, bytemuck::cast([[bits[0] & 31; 8], [bits[1] & 31; 8]]))
        }
        fn shift_right(ints: __m512i, bits: __m512i) -> __m512i { _mm512_srlv_epi32(ints, bits) }
        fn broadcast_bytes(bytes: [u8; 16]) -> __m512i { _mm512_broadcast_i32x4(bytemuck::cast(bytes)) }
        fn shuffle_bytes(table: __m512i, indices: __m512i) -> __m512i { _mm512_shuffle_epi8(table, indices) }
        fn multiply_words<const HIGH: bool>(a: __m512i, b: __m512i) -> __m512i {
            if HIGH { _mm512_mulhi_epu16(a, b) } else { _mm512_mullo_epi16(a, b) }
        }
        fn widen_low_f16(ints: __m512i) -> __m512 { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(ints)) }
        fn set_where(bytes: __m512i, words: [u32; 2], value: u8) -> __m512i {
            _mm512_mask_add_epi8(bytes, bytemuck::cast(words), bytes, _mm512_set1_epi8(value as i8))
        }
        fn transpose(square: &mut [__m512i; MAX_LANES]) -> () {
            // Four rounds of the perfect shuffle, each of which moves one bit of the row index into the column index.
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            for _ in 0..4 {
                let before = *square;
                for row in 0..8 {
                    square[2 * row] = _mm512_permutex2var_epi32(before[row], low, before[row + 8]);
                    square[2 * row + 1] = _mm512_permutex2var_epi32(before[row], high, before[row + 8]);
                }
            }
        }

        fn add_products<const SIGNED: bool>(partial: __m512i, quants: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(partial, quants, inputs)
        }
    }
}

/// An empty piece of assembly that needs `ints` in a register, and that the compiler cannot move or see through.
#[inline]
#[target_feature(enable = "avx512f")]
fn pass_through_register(mut ints: __m512i) -> __m512i {
    // SAFETY: the assembly is only a comment.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) ints, options(nomem, nostack, preserves_flags)) };
    ints
}

/// Hides a constant from the compiler, which would turn one permutation by it into several.
#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut ints: __m512i) -> __m512i {
    // SAFETY: the assembly is only a comment.
    unsafe {
        std::arch::asm!("/* {0} */", inout(zmm_reg) ints, options(pure, nomem, nostack, preserves_flags))
    };
    ints
}

/// It is assembly, because the compiler would overwrite a factor, and then have to move the result back.
#[inline]
#[target_feature(enable = "avx512f")]
fn accumulate(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
    // SAFETY: the instruction touches only its registers.
    unsafe {
        std::arch::asm!(
            "vfmadd231ps {0}, {1}, {2}",
            inout(zmm_reg) sum,
            in(zmm_reg) a,
            in(zmm_reg) b,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Loads 16 bytes from each of 16 rows. Quarter `q` of vector `v` is from row `4 * q + v`.
///
/// It is assembly, because the compiler would keep an address for each row, most of them on the stack. It would also turn
/// the masked loads, which two ports run, into shuffles, which only one does.
///
/// # Safety
/// The bytes must be valid.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn load_quarters(from: *const u8, stride: usize) -> [__m512i; 4] {
    let mut rows = [_mm512_undefined_epi32(); 4];
    macro_rules! load_quarter {
        ($mask:literal) => {
            concat!(
                "vbroadcasti32x4 {0}",
                $mask,
                ", [{at}]\n",
                "vbroadcasti32x4 {1}",
                $mask,
                ", [{at} + {stride}]\n",
                "vbroadcasti32x4 {2}",
                $mask,
                ", [{at} + 2 * {stride}]\n",
                "vbroadcasti32x4 {3}",
                $mask,
                ", [{at} + {three_strides}]",
            )
        };
    }
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        std::arch::asm!(
            load_quarter!(""),
            "lea {at}, [{at} + 4 * {stride}]",
            load_quarter!(" {{{second}}}"),
            "lea {at}, [{at} + 4 * {stride}]",
            load_quarter!(" {{{third}}}"),
            "lea {at}, [{at} + 4 * {stride}]",
            load_quarter!(" {{{fourth}}}"),
            out(zmm_reg) rows[0],
            out(zmm_reg) rows[1],
            out(zmm_reg) rows[2],
            out(zmm_reg) rows[3],
            at = inout(reg) from => _,
            stride = in(reg) stride,
            three_strides = in(reg) 3 * stride,
            second = in(kreg) 0x00f0u16,
            third = in(kreg) 0x0f00u16,
            fourth = in(kreg) 0xf000u16,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    rows
}

/// Loads a vector with an instruction of its own. The compiler would otherwise take later, smaller loads of the same
/// bytes out of that vector, which is slower.
///
/// # Safety
/// The bytes must be valid.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn load_apart(from: *const u8) -> __m512i {
    let ints;
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        std::arch::asm!(
            "vmovdqu64 {0}, [{1}]",
            lateout(zmm_reg) ints,
            in(reg) from,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    ints
}

/// This and the next function are assembly, because the intrinsics would not be inlined into kernels that are compiled
/// without the BF16 feature.
///
/// # Safety
/// The CPU must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn round_to_bf16(low: __m512, high: __m512) -> __m512i {
    let rounded;
    // SAFETY: the caller vouches for the instruction, which touches only its registers.
    unsafe {
        std::arch::asm!("vcvtne2ps2bf16 {0}, {1}, {2}", lateout(zmm_reg) rounded, in(zmm_reg) high, in(zmm_reg) low, options(pure, nomem, nostack, preserves_flags));
    }
    rounded
}

/// # Safety
/// The CPU must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn add_bf16_dot(mut sums: __m512, a: __m512i, b: __m512i) -> __m512 {
    // SAFETY: the caller vouches for the instruction, which touches only its registers.
    unsafe {
        std::arch::asm!("vdpbf16ps {0}, {1}, {2}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}
