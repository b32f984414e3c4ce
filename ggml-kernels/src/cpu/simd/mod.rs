//! Choosing an instruction set at run time.
//!
//! Each set is a token that implements [`Simd`] and can be made only where the CPU has that set, so
//! holding one is the proof that its intrinsics are sound. [`dispatch!`] compiles a body once for
//! each token. Plain loops in the body are vectorized for that set too, provided that every
//! function on the way to them is `inline(always)`.

#![allow(unsafe_code)]

/// Calls an intrinsic from a method of its token.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsic {
    ($call:expr) => {
        // SAFETY: the method's `self` proves that the CPU has the instruction, which accesses no
        // memory.
        unsafe { $call }
    };
}

#[cfg(target_arch = "aarch64")]
mod arm;
#[cfg(target_arch = "aarch64")]
mod i8mm;
mod portable;
mod prefetch;
mod vectors;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;

#[cfg(target_arch = "aarch64")]
pub use i8mm::I8mm;
pub use prefetch::{STRAIGHT_ON, Upcoming, fetch_ahead, prefetch, prefetch_at, prefetch_near};
pub use vectors::{IntKernel, LINE, Simd};

/// The vector instructions that the CPU backend computes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Whatever the compiler makes of plain Rust. [`Precision::Fast`](crate::Precision) is exact
    /// here.
    Portable,
    /// AVX2 with FMA and F16C: Haswell, Zen and later.
    Avx2,
    /// AVX2 with AVX-VNNI's 8-bit dot product: Alder Lake and later.
    AvxVnni,
    /// AVX-512 F, BW, DQ and VL: Skylake-X and Skylake-SP.
    Avx512,
    /// AVX-512 with VNNI's dot products: Cascade Lake, Zen 4 and later.
    Avx512Vnni,
    /// Any 64-bit Arm. [`Precision::Fast`](crate::Precision) is exact here.
    Neon,
    /// NEON with its 8-bit dot product: Apple silicon, Cortex-A55, Neoverse and later.
    NeonDot,
    /// NEON with i8mm's 8-bit matrix product too: Apple's M2, Cortex-A510, Neoverse V1, N2 and later.
    NeonI8mm,
}

impl InstructionSet {
    /// The sets that this CPU has, from the slowest to the fastest.
    pub fn available() -> Vec<Self> {
        let all = [
            Self::Portable,
            Self::Avx2,
            Self::AvxVnni,
            Self::Avx512,
            Self::Avx512Vnni,
            Self::Neon,
            Self::NeonDot,
            Self::NeonI8mm,
        ];
        all.into_iter()
            .filter(|&set| Isa::new(set).is_some())
            .collect()
    }

    pub(super) fn fastest() -> Self {
        Self::available().pop().unwrap_or(Self::Portable)
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Avx2 => "AVX2",
            Self::AvxVnni => "AVX-VNNI",
            Self::Avx512 => "AVX-512",
            Self::Avx512Vnni => "AVX-512+VNNI",
            Self::Neon => "NEON",
            Self::NeonDot => "NEON+dotprod",
            Self::NeonI8mm => "NEON+i8mm",
        })
    }
}

/// One of the tokens, with the extensions that add 8-bit products to it if the CPU has those.
#[derive(Clone, Copy)]
pub enum Isa {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2, Option<x86::AvxVnni>),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512, Option<x86::Avx512Vnni>),
    #[cfg(target_arch = "aarch64")]
    Neon(arm::Neon, Option<arm::DotProduct>, Option<I8mm>),
}

/// Evaluates `body` compiled for the instruction set `isa`, with its token bound to the pattern.
macro_rules! dispatch {
    ($isa:expr, $simd:pat => $body:expr) => {
        match $isa {
            $crate::cpu::simd::Isa::Portable(token) => $crate::cpu::simd::dispatch!(@token, $simd => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx2(token, _) => $crate::cpu::simd::dispatch!(@token, $simd => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx512(token, _) => $crate::cpu::simd::dispatch!(@token, $simd => $body),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Isa::Neon(token, ..) => $crate::cpu::simd::dispatch!(@token, $simd => $body),
        }
    };
    (@$token:ident, $simd:pat => $body:expr) => {
        $crate::cpu::simd::Simd::enter($token, #[inline(always)] || {
            let $simd = $token;
            $body
        })
    };
}
pub(super) use dispatch;

/// A loop that is certain to be unrolled. If one over an array of sums were not, they would live in
/// memory.
macro_rules! unrolled {
    ($name:ident in $($index:literal)+ => $body:expr) => {{ $({ let $name = $index; $body })+ }};
}
pub(super) use unrolled;

/// The integers that a set's 8-bit dot product takes. Inputs are signed; weights are shifted up by
/// `offset`.
#[derive(Clone, Copy)]
pub struct IntRange {
    /// The greatest magnitude of an input, or of a weight before its shift.
    pub limit: i32,
    /// x86 multiplies signed bytes by unsigned ones only.
    pub offset: i32,
}

impl IntRange {
    /// For weights that take all of a signed byte, as stored codes do. `limit` is then the inputs'.
    pub fn beside_whole_bytes(self) -> Self {
        Self {
            // Where two products are added in 16 bits, 2 · 255 · 64 is the most that fits.
            limit: if self.limit < 127 { 64 } else { 127 },
            offset: if self.offset == 0 { 0 } else { 128 },
        }
    }
}

impl Isa {
    /// `None` if this CPU lacks `set`.
    pub fn new(set: InstructionSet) -> Option<Self> {
        Some(match set {
            InstructionSet::Portable => Self::Portable(portable::Portable),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => Self::Avx2(x86::Avx2::detect()?, None),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::AvxVnni => {
                Self::Avx2(x86::Avx2::detect()?, Some(x86::AvxVnni::detect()?))
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => Self::Avx512(x86::Avx512::detect()?, None),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Vnni => {
                Self::Avx512(x86::Avx512::detect()?, Some(x86::Avx512Vnni::detect()?))
            }
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => Self::Neon(arm::Neon::detect()?, None, None),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::NeonDot => {
                Self::Neon(arm::Neon::detect()?, Some(arm::DotProduct::detect()?), None)
            }
            #[cfg(target_arch = "aarch64")]
            InstructionSet::NeonI8mm => Self::Neon(
                arm::Neon::detect()?,
                Some(arm::DotProduct::detect()?),
                Some(I8mm::detect()?),
            ),
            _ => return None,
        })
    }

    /// [`Simd::PANEL`].
    pub fn panel(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            S::PANEL
        }
        dispatch!(self, simd => of(simd))
    }

    /// `None` if integers would be no faster than floats.
    pub fn int_range(self) -> Option<IntRange> {
        match self {
            // Two products are added in 16 bits with saturation, which 2 · 180 · 90 stays below.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_, None) | Self::Avx512(_, None) => Some(IntRange {
                limit: 90,
                offset: 90,
            }),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_, Some(_)) | Self::Avx512(_, Some(_)) => Some(IntRange {
                limit: 127,
                offset: 128,
            }),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_, Some(_), _) => Some(IntRange {
                limit: 127,
                offset: 0,
            }),
            _ => None,
        }
    }

    /// Runs `kernel` with this set's dot product. Only for a set that has an [`IntRange`].
    #[cfg_attr(
        not(any(target_arch = "x86_64", target_arch = "aarch64")),
        allow(unused_variables)
    )]
    #[inline(always)]
    pub fn run<K: IntKernel>(self, kernel: K) -> K::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd, None) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_, Some(vnni)) => vnni.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd, None) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_, Some(vnni)) => vnni.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_, Some(dot), _) => dot.run(kernel),
            _ => unreachable!("inputs are quantized only where there is a dot product"),
        }
    }

    /// As [`Self::run`], on vectors of at most 32 bytes. Every arm compiles the kernel anew, so
    /// none falls back on `run`.
    #[cfg_attr(
        not(any(target_arch = "x86_64", target_arch = "aarch64")),
        allow(unused_variables)
    )]
    #[inline(always)]
    pub fn run_narrow<K: IntKernel>(self, kernel: K) -> K::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd, None) => simd.run_narrow(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_, Some(vnni)) => vnni.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd, None) => simd.run_narrow(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_, Some(vnni)) => vnni.run_narrow(kernel),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_, Some(dot), _) => dot.run(kernel),
            _ => unreachable!("inputs are quantized only where there is a dot product"),
        }
    }

    /// Whether 16-bit integers are faster than floats. NEON, and AVX-512 without VNNI, multiply
    /// either at the same rate.
    pub fn has_short_dot(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(..) | Self::Avx512(_, Some(_)) => true,
            _ => false,
        }
    }

    /// Whether 16-bit integers are twice as fast as floats, and 8-bit ones four times.
    pub fn has_vnni(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_, Some(_)) | Self::Avx512(_, Some(_)) => true,
            _ => false,
        }
    }

    /// Runs `kernel` with the dot product of signed 16-bit integers. Only for a set that [has
    /// one](Self::has_short_dot).
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    #[inline(always)]
    pub fn run_shorts<K: IntKernel>(self, kernel: K) -> K::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd, None) => simd.run_shorts(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_, Some(vnni)) => vnni.run_shorts(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_, Some(vnni)) => vnni.run_shorts(kernel),
            _ => unreachable!("operands are rounded only where there is a dot product"),
        }
    }
}
