//! NEON.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::{cast, cast_slice};

use super::vectors::{IntKernel, Simd};
use crate::format::bytes::bytes_at;

/// 32 registers of 4 floats: 24 hold a tile's sums.
#[derive(Clone, Copy)]
pub struct Neon(());

/// The 8-bit dot product of Armv8.2.
#[derive(Clone, Copy)]
pub struct DotProduct(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    /// The first halves of `a` and `b`, and their second halves.
    #[inline(always)]
    pub fn interleave_halves(self, a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
        let [a, b]: [uint64x2_t; 2] = cast([a, b]);
        cast(intrinsic!([vzip1q_u64(a, b), vzip2q_u64(a, b)]))
    }
}

impl DotProduct {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }

    pub fn run<K: IntKernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "neon,dotprod")]
        fn enabled<K: IntKernel>(kernel: K) -> K::Output {
            kernel.run(Neon(()), |mut sums, weights, inputs| {
                // SAFETY: the feature is enabled and only registers are used. The intrinsic is not
                // yet stable.
                unsafe {
                    asm!(
                        "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                        inout(vreg) sums, in(vreg) weights, in(vreg) inputs,
                        options(pure, nomem, nostack, preserves_flags),
                    );
                }
                sums
            })
        }
        // SAFETY: `detect` found the feature.
        unsafe { enabled(kernel) }
    }
}

impl Simd for Neon {
    type Floats = float32x4_t;
    const PANEL: usize = 16;
    type Narrow = Self;

    #[inline(always)]
    fn narrow(self) -> Self {
        self
    }

    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> float32x4_t {
        intrinsic!(vdupq_n_f32(value))
    }

    #[inline(always)]
    fn add(self, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        intrinsic!(vaddq_f32(a, b))
    }

    #[inline(always)]
    fn sub(self, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        intrinsic!(vsubq_f32(a, b))
    }

    #[inline(always)]
    fn mul(self, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        intrinsic!(vmulq_f32(a, b))
    }

    #[inline(always)]
    fn max(self, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        intrinsic!(vmaxq_f32(a, b))
    }

    #[inline(always)]
    fn mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
        intrinsic!(vfmaq_f32(c, a, b))
    }

    #[inline(always)]
    fn convert_ints(self, ints: float32x4_t) -> float32x4_t {
        intrinsic!(vcvtq_f32_s32(cast(ints)))
    }

    #[inline(always)]
    fn and(self, ints: float32x4_t, mask: float32x4_t) -> float32x4_t {
        cast(intrinsic!(vandq_u32(cast(ints), cast(mask))))
    }

    #[inline(always)]
    fn xor(self, ints: float32x4_t, bits: float32x4_t) -> float32x4_t {
        cast(intrinsic!(veorq_u32(cast(ints), cast(bits))))
    }

    #[inline(always)]
    fn shift_left(self, ints: float32x4_t, bits: usize) -> float32x4_t {
        cast(intrinsic!(vshlq_u32(cast(ints), vdupq_n_s32(bits as i32))))
    }

    #[inline(always)]
    fn shift_each_right(self, ints: float32x4_t, bits: &[u32]) -> float32x4_t {
        let bits = self.load(cast_slice(bits));
        cast(intrinsic!(vshlq_u32(cast(ints), vnegq_s32(cast(bits)))))
    }

    #[inline(always)]
    fn max_ints(self, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        cast(intrinsic!(vmaxq_u32(cast(a), cast(b))))
    }

    #[inline(always)]
    fn mul_ints(self, ints: float32x4_t, factor: u32) -> float32x4_t {
        cast(intrinsic!(vmulq_n_u32(cast(ints), factor)))
    }

    #[inline(always)]
    fn widen(self, bytes: &[u8]) -> float32x4_t {
        let bytes = cast([*bytes_at::<4>(bytes, 0), [0; 4]]);
        cast(intrinsic!(vmovl_u16(vget_low_u16(vmovl_u8(bytes)))))
    }

    #[inline(always)]
    fn widen_shorts(self, bytes: &[u8]) -> float32x4_t {
        let bytes = cast(*bytes_at::<8>(bytes, 0));
        cast(intrinsic!(vmovl_u16(bytes)))
    }

    #[inline(always)]
    fn widen_signed(self, bytes: &[u8]) -> float32x4_t {
        let bytes = cast([*bytes_at::<4>(bytes, 0), [0; 4]]);
        cast(intrinsic!(vmovl_s16(vget_low_s16(vmovl_s8(bytes)))))
    }

    #[inline(always)]
    fn interleave(self, a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
        intrinsic!([vzip1q_f32(a, b), vzip2q_f32(a, b)])
    }
}
