//! The formats whose values are `scale · code + min`, read as vectors of codes, one to a byte.

use std::ops::Range;

use bytemuck::Pod;

use super::simd::Simd;
use crate::format::k_quant::{Place, Q2_K, Q3_K, Q6_K, WithMins};
use crate::format::legacy::{Legacy, Q8_0};

/// The values that are read together: one block of a K-quant, or eight of the other formats.
pub const SUPERBLOCK: usize = 256;
pub const GROUP: usize = 32;
pub const GROUPS: usize = SUPERBLOCK / GROUP;

/// The groups' scales and minimums side by side, in whatever form their format stores them.
pub type Gathered = [u8; 4 * GROUPS];
/// Where the minimums start, if both are F16s.
const HALF_MINS: usize = 2 * GROUPS;

/// One lane for each group.
pub struct Factors<S: Simd> {
    pub scales: S::Floats,
    pub mins: S::Floats,
}

/// A superblock of some format, to be read with vectors of at most a group's bytes.
pub trait Codes: Pod {
    /// Zero, unless the codes are signed bytes.
    const LOWEST: i8 = 0;

    /// The codes of `group`, from its value number `at`.
    fn codes<S: Simd>(&self, simd: S, group: usize, at: usize) -> S::Floats;
}

/// One with a scale and a minimum for each group.
pub trait Superblock: Codes {
    /// Collects the scattered bits of the groups' scales and minimums.
    fn gather(&self, gathered: &mut Gathered);
    /// Of the groups from `first` on.
    fn factors<S: Simd>(&self, simd: S, gathered: &Gathered, first: usize) -> Factors<S>;
}

/// `bytes & mask`, for each byte.
#[inline(always)]
fn masked_bytes<S: Simd>(simd: S, bytes: S::Floats, mask: u8) -> S::Floats {
    simd.and(bytes, simd.splat(f32::from_ne_bytes([mask; 4])))
}

/// What lies at `place`, moved to these `bits` of each byte.
#[inline(always)]
fn field<S: Simd>(simd: S, bytes: &[u8], place: Place, bits: Range<usize>) -> S::Floats {
    let bytes = simd.load_bytes(&bytes[place.at..]);
    let moved = match place.shift.checked_sub(bits.start) {
        Some(down) => simd.shift_right(bytes, down),
        None => simd.shift_left(bytes, bits.start - place.shift),
    };
    masked_bytes(simd, moved, (1 << bits.end) - (1 << bits.start))
}

impl<FifthBits: Pod> Superblock for WithMins<FifthBits> {
    #[inline(always)]
    fn gather(&self, gathered: &mut Gathered) {
        gathered[..2 * GROUPS].copy_from_slice(&self.scales_and_mins());
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S, gathered: &Gathered, first: usize) -> Factors<S> {
        let scales = simd.convert_ints(simd.widen(&gathered[first..]));
        let mins = simd.convert_ints(simd.widen(&gathered[GROUPS + first..]));
        // This format subtracts its minimums.
        let min_unit = simd.xor(simd.splat_half(self.min_unit), simd.splat(-0.0));
        Factors {
            scales: simd.mul(scales, simd.splat_half(self.scale_unit)),
            mins: simd.mul(mins, min_unit),
        }
    }
}

impl<FifthBits: Pod> Codes for WithMins<FifthBits> {
    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, at: usize) -> S::Floats {
        let low = field(simd, &self.nibbles[at..], Self::nibble_place(group), 0..4);
        if !Self::HAS_FIFTH_BIT {
            return low;
        }
        let place = Self::fifth_bit_place(group);
        simd.xor(low, field(simd, &self.fifth_bits()[at..], place, 4..5))
    }
}

// These three have two scales for each group. The bytes of its halves lie side by side.

impl Codes for Q2_K {
    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, at: usize) -> S::Floats {
        field(simd, &self.codes[at..], Place::of_two_bits(2 * group), 0..2)
    }
}

impl Codes for Q3_K {
    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, at: usize) -> S::Floats {
        let place = Place::of_two_bits(2 * group);
        let low = field(simd, &self.low_bits[at..], place, 0..2);
        let place = Self::third_bit_place(2 * group);
        simd.xor(low, field(simd, &self.third_bits[at..], place, 2..3))
    }
}

impl Codes for Q6_K {
    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, at: usize) -> S::Floats {
        let place = Self::nibble_place(2 * group);
        let low = field(simd, &self.nibbles[at..], place, 0..4);
        let place = Place::of_two_bits(2 * group);
        simd.xor(low, field(simd, &self.high_bits[at..], place, 4..6))
    }
}

impl<Min: Pod, FifthBits: Pod> Superblock for [Legacy<Min, FifthBits>; GROUPS] {
    #[inline(always)]
    fn gather(&self, gathered: &mut Gathered) {
        for (group, block) in self.iter().enumerate() {
            gathered[2 * group..][..2].copy_from_slice(&block.scale.0);
            if Legacy::<Min, FifthBits>::HAS_MIN {
                gathered[HALF_MINS + 2 * group..][..2].copy_from_slice(&block.min().0);
            }
        }
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S, gathered: &Gathered, first: usize) -> Factors<S> {
        let scales = simd.widen_halves(&gathered[2 * first..]);
        let mins = if Legacy::<Min, FifthBits>::HAS_MIN {
            simd.widen_halves(&gathered[HALF_MINS + 2 * first..])
        } else {
            let centre = f32::from(Legacy::<Min, FifthBits>::CENTRE);
            simd.mul(scales, simd.splat(-centre))
        };
        Factors { scales, mins }
    }
}

impl<Min: Pod, FifthBits: Pod> Codes for [Legacy<Min, FifthBits>; GROUPS] {
    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, at: usize) -> S::Floats {
        // A lane has four codes.
        const NIBBLE_OF_LANE: [u32; 8] = [0, 0, 0, 0, 4, 4, 4, 4];
        const BITS_OF_LANE: [u32; 8] = [0, 4, 8, 12, 16, 20, 24, 28];
        // Multiplying by this moves bit `i` of a nibble to bit 4 of byte `i`.
        const SPREAD: u32 = 0x0204_0810;

        let block = &self[group];
        let twice = [block.nibbles; 2];
        let bytes = simd.load_bytes(&twice.as_flattened()[at..]);
        let low = masked_bytes(
            simd,
            simd.shift_each_right(bytes, &NIBBLE_OF_LANE[at / 4..]),
            15,
        );
        if !Legacy::<Min, FifthBits>::HAS_FIFTH_BIT {
            return low;
        }
        let all_bits = simd.splat(f32::from_bits(block.fifth_bits()));
        let bits = simd.shift_each_right(all_bits, &BITS_OF_LANE[at / 4..]);
        let spread = simd.mul_ints(simd.and(bits, simd.splat(f32::from_bits(15))), SPREAD);
        simd.xor(low, masked_bytes(simd, spread, 16))
    }
}

/// What Q8_0's signed codes are shifted up by: x86 multiplies signed bytes by unsigned ones only.
const Q8_OFFSET: u8 = if cfg!(target_arch = "x86_64") { 128 } else { 0 };

impl Superblock for [Q8_0; GROUPS] {
    #[inline(always)]
    fn gather(&self, gathered: &mut Gathered) {
        for (group, block) in self.iter().enumerate() {
            gathered[2 * group..][..2].copy_from_slice(&block.scale.0);
        }
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S, gathered: &Gathered, first: usize) -> Factors<S> {
        let scales = simd.widen_halves(&gathered[2 * first..]);
        let mins = simd.mul(scales, simd.splat(-f32::from(Q8_OFFSET)));
        Factors { scales, mins }
    }
}

impl Codes for [Q8_0; GROUPS] {
    const LOWEST: i8 = i8::MIN.wrapping_add_unsigned(Q8_OFFSET);

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, at: usize) -> S::Floats {
        let signed = simd.load_bytes(&self[group].codes[at..]);
        simd.xor(signed, simd.splat(f32::from_ne_bytes([Q8_OFFSET; 4])))
    }
}
