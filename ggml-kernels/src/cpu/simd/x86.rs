//! AVX2 and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice};

use super::vectors::{IntKernel, Simd};
use crate::format::bytes::bytes_at;
use crate::format::float::F16;

/// 16 registers of 8 floats: 12 hold a tile's sums.
#[derive(Clone, Copy)]
pub struct Avx2(());

/// The 8-bit dot product on AVX2's registers.
#[derive(Clone, Copy)]
pub struct AvxVnni(());

/// 32 registers of 16 floats: 24 hold a tile's sums.
#[derive(Clone, Copy)]
pub struct Avx512(());

/// The integer dot products on AVX-512's registers.
#[derive(Clone, Copy)]
pub struct Avx512Vnni(());

macro_rules! detected {
    ($($feature:tt),+) => { $(is_x86_feature_detected!($feature))&&+ };
}

/// A method that runs an [`IntKernel`] on the vectors of `$simd`, with `$dot` for its dot product.
macro_rules! runner {
    ($name:ident, $simd:ident, $features:literal, $dot:expr) => {
        pub fn $name<K: IntKernel>(self, kernel: K) -> K::Output {
            #[target_feature(enable = $features)]
            fn enabled<K: IntKernel>(kernel: K) -> K::Output {
                kernel.run($simd(()), |ints, weights, inputs| {
                    cast($dot(cast(ints), cast(weights), cast(inputs)))
                })
            }
            // SAFETY: `detect` found these features.
            unsafe { enabled(kernel) }
        }
    };
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        detected!("avx2", "fma", "f16c").then_some(Self(()))
    }

    runner!(run, Avx2, "avx2,fma,f16c", dot_bytes);
    runner!(run_shorts, Avx2, "avx2,fma,f16c", dot_shorts);
    runner!(run_narrow, Avx2, "avx2,fma,f16c", dot_few_bytes);
}

/// For kernels with few sums, which the compiler is free to schedule.
#[inline]
#[target_feature(enable = "avx2")]
fn dot_few_bytes(ints: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
    _mm256_add_epi32(
        ints,
        _mm256_madd_epi16(_mm256_maddubs_epi16(weights, inputs), _mm256_set1_epi16(1)),
    )
}

// These three are assembly, and not `pure`, because the compiler would reorder a tile's sums until
// they spill.

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn dot_wide_bytes(mut ints: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
    let _pairs: __m512i;
    // SAFETY: the features are enabled and only registers are used.
    unsafe {
        asm!(
            "vpmaddubsw {pairs}, {}, {}", "vpmaddwd {pairs}, {pairs}, {}", "vpaddd {ints}, {ints}, {pairs}",
            in(zmm_reg) weights, in(zmm_reg) inputs, in(zmm_reg) _mm512_set1_epi16(1),
            pairs = out(zmm_reg) _pairs, ints = inout(zmm_reg) ints,
            options(nomem, nostack, preserves_flags),
        );
    }
    ints
}

#[inline]
#[target_feature(enable = "avx2")]
fn dot_bytes(mut ints: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
    // A tile leaves no register for them.
    #[repr(align(32))]
    struct Aligned(#[expect(dead_code, reason = "the assembly reads it")] [i16; 16]);
    static ONES: Aligned = Aligned([1; 16]);
    // SAFETY: the feature is enabled, and only a constant is read.
    unsafe {
        asm!(
            "vpmaddubsw {pairs}, {}, {}", "vpmaddwd {pairs}, {pairs}, [{}]", "vpaddd {ints}, {ints}, {pairs}",
            in(ymm_reg) weights, in(ymm_reg) inputs, in(reg) &ONES, pairs = out(ymm_reg) _, ints = inout(ymm_reg) ints,
            options(readonly, nostack, preserves_flags),
        );
    }
    ints
}

#[inline]
#[target_feature(enable = "avx2")]
fn dot_shorts(mut ints: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
    // SAFETY: the feature is enabled and only registers are used.
    unsafe {
        asm!(
            "vpmaddwd {pairs}, {}, {}", "vpaddd {ints}, {ints}, {pairs}",
            in(ymm_reg) weights, in(ymm_reg) inputs, pairs = out(ymm_reg) _, ints = inout(ymm_reg) ints,
            options(nomem, nostack, preserves_flags),
        );
    }
    ints
}

impl AvxVnni {
    pub fn detect() -> Option<Self> {
        detected!("avx2", "fma", "f16c", "avxvnni").then_some(Self(()))
    }

    runner!(run, Avx2, "avx2,fma,f16c,avxvnni", _mm256_dpbusd_avx_epi32);
    runner!(
        run_shorts,
        Avx2,
        "avx2,fma,f16c,avxvnni",
        _mm256_dpwssd_avx_epi32
    );
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        detected!(
            "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"
        )
        .then_some(Self(()))
    }

    runner!(
        run,
        Avx512,
        "avx512f,avx512bw,avx512dq,avx512vl",
        dot_wide_bytes
    );
    runner!(
        run_narrow,
        Avx2,
        "avx512f,avx512bw,avx512dq,avx512vl",
        dot_few_bytes
    );
}

impl Avx512Vnni {
    pub fn detect() -> Option<Self> {
        Avx512::detect()
            .filter(|_| detected!("avx512vnni"))
            .map(|_| Self(()))
    }

    runner!(
        run,
        Avx512,
        "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni",
        _mm512_dpbusd_epi32
    );
    runner!(
        run_shorts,
        Avx512,
        "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni",
        dot_wide_shorts
    );
    runner!(
        run_narrow,
        Avx2,
        "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni",
        _mm256_dpbusd_epi32
    );
}

/// The compiler splits this instruction's intrinsic in two, which shortens its latency and halves a
/// tile's rate.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dot_wide_shorts(mut ints: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
    // SAFETY: the feature is enabled and only registers are used.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) ints, in(zmm_reg) weights, in(zmm_reg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    ints
}

impl Simd for Avx2 {
    type Floats = __m256;
    const PANEL: usize = 16;
    type Narrow = Self;

    #[inline(always)]
    fn narrow(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        intrinsic!(_mm256_set1_ps(value))
    }

    #[inline(always)]
    fn add(self, a: __m256, b: __m256) -> __m256 {
        intrinsic!(_mm256_add_ps(a, b))
    }

    #[inline(always)]
    fn sub(self, a: __m256, b: __m256) -> __m256 {
        intrinsic!(_mm256_sub_ps(a, b))
    }

    #[inline(always)]
    fn mul(self, a: __m256, b: __m256) -> __m256 {
        intrinsic!(_mm256_mul_ps(a, b))
    }

    #[inline(always)]
    fn max(self, a: __m256, b: __m256) -> __m256 {
        intrinsic!(_mm256_max_ps(a, b))
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 {
        intrinsic!(_mm256_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn convert_ints(self, ints: __m256) -> __m256 {
        intrinsic!(_mm256_cvtepi32_ps(cast(ints)))
    }

    #[inline(always)]
    fn and(self, ints: __m256, mask: __m256) -> __m256 {
        intrinsic!(_mm256_and_ps(ints, mask))
    }

    #[inline(always)]
    fn xor(self, ints: __m256, bits: __m256) -> __m256 {
        intrinsic!(_mm256_xor_ps(ints, bits))
    }

    #[inline(always)]
    fn shift_left(self, ints: __m256, bits: usize) -> __m256 {
        cast(intrinsic!(_mm256_sllv_epi32(
            cast(ints),
            _mm256_set1_epi32(bits as i32)
        )))
    }

    #[inline(always)]
    fn shift_each_right(self, ints: __m256, bits: &[u32]) -> __m256 {
        let bits = self.load(cast_slice(bits));
        cast(intrinsic!(_mm256_srlv_epi32(cast(ints), cast(bits))))
    }

    #[inline(always)]
    fn max_ints(self, a: __m256, b: __m256) -> __m256 {
        cast(intrinsic!(_mm256_max_epu32(cast(a), cast(b))))
    }

    #[inline(always)]
    fn mul_ints(self, ints: __m256, factor: u32) -> __m256 {
        cast(intrinsic!(_mm256_mullo_epi32(
            cast(ints),
            _mm256_set1_epi32(factor as i32)
        )))
    }

    #[inline(always)]
    fn widen(self, bytes: &[u8]) -> __m256 {
        let bytes = cast([*bytes_at::<8>(bytes, 0), [0; 8]]);
        cast(intrinsic!(_mm256_cvtepu8_epi32(bytes)))
    }

    #[inline(always)]
    fn widen_shorts(self, bytes: &[u8]) -> __m256 {
        let bytes = cast(*bytes_at::<16>(bytes, 0));
        cast(intrinsic!(_mm256_cvtepu16_epi32(bytes)))
    }

    #[inline(always)]
    fn widen_signed(self, bytes: &[u8]) -> __m256 {
        let bytes = cast([*bytes_at::<8>(bytes, 0), [0; 8]]);
        cast(intrinsic!(_mm256_cvtepi8_epi32(bytes)))
    }

    #[inline(always)]
    fn widen_halves(self, bytes: &[u8]) -> __m256 {
        intrinsic!(_mm256_cvtph_ps(cast(*bytes_at::<16>(bytes, 0))))
    }

    #[inline(always)]
    fn splat_half(self, F16(bytes): F16) -> __m256 {
        intrinsic!(_mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes(bytes))))
    }

    #[inline(always)]
    fn interleave(self, a: __m256, b: __m256) -> [__m256; 2] {
        // Unpacking stays within 128-bit halves, which then change places.
        let low = intrinsic!(_mm256_unpacklo_ps(a, b));
        let high = intrinsic!(_mm256_unpackhi_ps(a, b));
        intrinsic!([
            _mm256_permute2f128_ps::<0x20>(low, high),
            _mm256_permute2f128_ps::<0x31>(low, high)
        ])
    }
}

impl Simd for Avx512 {
    type Floats = __m512;
    const PANEL: usize = 64;
    type Narrow = Avx2;

    #[inline(always)]
    fn narrow(self) -> Avx2 {
        // `detect` found its features too.
        Avx2(())
    }

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        intrinsic!(_mm512_set1_ps(value))
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        intrinsic!(_mm512_add_ps(a, b))
    }

    #[inline(always)]
    fn sub(self, a: __m512, b: __m512) -> __m512 {
        intrinsic!(_mm512_sub_ps(a, b))
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        intrinsic!(_mm512_mul_ps(a, b))
    }

    #[inline(always)]
    fn max(self, a: __m512, b: __m512) -> __m512 {
        intrinsic!(_mm512_max_ps(a, b))
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        intrinsic!(_mm512_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn convert_ints(self, ints: __m512) -> __m512 {
        intrinsic!(_mm512_cvtepi32_ps(cast(ints)))
    }

    #[inline(always)]
    fn and(self, ints: __m512, mask: __m512) -> __m512 {
        intrinsic!(_mm512_and_ps(ints, mask))
    }

    #[inline(always)]
    fn xor(self, ints: __m512, bits: __m512) -> __m512 {
        intrinsic!(_mm512_xor_ps(ints, bits))
    }

    #[inline(always)]
    fn shift_left(self, ints: __m512, bits: usize) -> __m512 {
        cast(intrinsic!(_mm512_sllv_epi32(
            cast(ints),
            _mm512_set1_epi32(bits as i32)
        )))
    }

    #[inline(always)]
    fn shift_each_right(self, ints: __m512, bits: &[u32]) -> __m512 {
        let bits = self.load(cast_slice(bits));
        cast(intrinsic!(_mm512_srlv_epi32(cast(ints), cast(bits))))
    }

    #[inline(always)]
    fn max_ints(self, a: __m512, b: __m512) -> __m512 {
        cast(intrinsic!(_mm512_max_epu32(cast(a), cast(b))))
    }

    #[inline(always)]
    fn mul_ints(self, ints: __m512, factor: u32) -> __m512 {
        cast(intrinsic!(_mm512_mullo_epi32(
            cast(ints),
            _mm512_set1_epi32(factor as i32)
        )))
    }

    #[inline(always)]
    fn widen(self, bytes: &[u8]) -> __m512 {
        let bytes = cast(*bytes_at::<16>(bytes, 0));
        cast(intrinsic!(_mm512_cvtepu8_epi32(bytes)))
    }

    #[inline(always)]
    fn widen_shorts(self, bytes: &[u8]) -> __m512 {
        let bytes = cast(*bytes_at::<32>(bytes, 0));
        cast(intrinsic!(_mm512_cvtepu16_epi32(bytes)))
    }

    #[inline(always)]
    fn widen_signed(self, bytes: &[u8]) -> __m512 {
        let bytes = cast(*bytes_at::<16>(bytes, 0));
        cast(intrinsic!(_mm512_cvtepi8_epi32(bytes)))
    }

    #[inline(always)]
    fn widen_halves(self, bytes: &[u8]) -> __m512 {
        intrinsic!(_mm512_cvtph_ps(cast(*bytes_at::<32>(bytes, 0))))
    }

    #[inline(always)]
    fn splat_half(self, F16(bytes): F16) -> __m512 {
        intrinsic!(_mm512_cvtph_ps(_mm256_set1_epi16(i16::from_le_bytes(
            bytes
        ))))
    }

    #[inline(always)]
    fn add_sixteens(self, values: __m512, bits: u32) -> __m512 {
        intrinsic!(_mm512_mask_add_ps(
            values,
            bits as u16,
            values,
            _mm512_set1_ps(16.0)
        ))
    }

    /// All sixteen values fit in one register, which a permutation then uses as a table.
    #[inline(always)]
    fn map_nibbles(self, ints: __m512, value: impl Fn(__m512) -> __m512) -> __m512 {
        let table = value(self.convert_ints(cast([
            0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15_i32,
        ])));
        intrinsic!(_mm512_permutexvar_ps(cast(ints), table))
    }

    #[inline(always)]
    fn interleave(self, a: __m512, b: __m512) -> [__m512; 2] {
        let low = cast([0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23_i32]);
        let high = cast([
            8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31_i32,
        ]);
        intrinsic!([
            _mm512_permutex2var_ps(a, low, b),
            _mm512_permutex2var_ps(a, high, b)
        ])
    }
}
