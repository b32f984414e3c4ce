//! The K-quants. A *superblock* has 256 values in groups of 16 or 32, whose scales are small
//! integers times one half-precision unit.
#![allow(non_camel_case_types, reason = "these are ggml's names")]

use std::mem::offset_of;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::bytes::bytes_at;
use super::float::F16;

/// Where some bits of a group's codes lie: in consecutive bytes from `at`, one for each code,
/// `shift` bits up.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub at: usize,
    pub shift: usize,
}

impl Place {
    /// The `bits` bits of code number `i`.
    #[inline(always)]
    fn read(self, bytes: &[u8], i: usize, bits: usize) -> i32 {
        i32::from(bytes[self.at + i]) >> self.shift & ((1 << bits) - 1)
    }

    /// Stores a `value` for code number `i`, where there are still zeros.
    pub fn write(self, bytes: &mut [u8], i: usize, value: u8) {
        bytes[self.at + i] |= value << self.shift;
    }

    /// Two bits for each of a group of 16: each half of the superblock has 32 bytes.
    #[inline(always)]
    pub fn of_two_bits(group: usize) -> Self {
        Self {
            at: group / 8 * 32 + group % 2 * 16,
            shift: group / 2 % 4 * 2,
        }
    }
}

/// 16 groups of 16.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q2_K {
    /// Each group's scale in the low nibble, and its minimum in the high one.
    pub factors: [u8; 16],
    pub codes: [u8; 64],
    pub scale_unit: F16,
    pub min_unit: F16,
}

impl Q2_K {
    #[inline(always)]
    pub fn decode(&self, out: &mut [f32; 256]) {
        for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let scale = self.scale_unit.get() * f32::from(self.factors[group] & 15);
            let min = self.min_unit.get() * f32::from(self.factors[group] >> 4);
            for (i, out) in out.iter_mut().enumerate() {
                let code = Place::of_two_bits(group).read(&self.codes, i, 2);
                *out = scale * code as f32 - min;
            }
        }
    }
}

/// 16 groups of 16, with codes that are centred on 4.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q3_K {
    pub third_bits: [u8; 32],
    pub low_bits: [u8; 64],
    /// The low four and the high two bits of each group's scale.
    scale_lows: [u8; 8],
    scale_highs: [u8; 4],
    pub unit: F16,
}

impl Q3_K {
    /// The code that stands for zero.
    pub const CENTRE: u8 = 4;

    #[inline(always)]
    pub fn third_bit_place(group: usize) -> Place {
        Place {
            at: group % 2 * 16,
            shift: group / 2,
        }
    }

    #[inline(always)]
    pub fn scale(&self, group: usize) -> i8 {
        let low = self.scale_lows[group % 8] >> (group / 8 * 4) & 15;
        let high = self.scale_highs[group % 4] >> (group / 4 * 2) & 3;
        (low | high << 4) as i8 - 32
    }

    #[inline(always)]
    pub fn decode(&self, out: &mut [f32; 256]) {
        for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let scale = self.unit.get() * f32::from(self.scale(group));
            for (i, out) in out.iter_mut().enumerate() {
                let low = Place::of_two_bits(group).read(&self.low_bits, i, 2);
                let third = Self::third_bit_place(group).read(&self.third_bits, i, 1);
                *out = scale * ((low | third << 2) - i32::from(Self::CENTRE)) as f32;
            }
        }
    }
}

/// 8 groups of 32, each with a scale and a minimum.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(crate) struct WithMins<FifthBits> {
    pub scale_unit: F16,
    pub min_unit: F16,
    /// Eight scales and eight minimums of six bits. The first four of each have a byte to
    /// themselves. The last four share the remaining bytes' nibbles, and borrow the two spare top
    /// bits of the first four.
    factors: [u8; 12],
    /// Bit `group` of byte `i` is the top bit of that group's code `i`.
    fifth_bits: FifthBits,
    pub nibbles: [u8; 128],
}

pub(crate) type Q4_K = WithMins<()>;
pub(crate) type Q5_K = WithMins<[u8; 32]>;

impl<FifthBits: Pod> WithMins<FifthBits> {
    pub const HAS_FIFTH_BIT: bool = size_of::<FifthBits>() > 0;

    /// Rust lends no generic field of a packed struct, so that one is reached through the struct's
    /// bytes.
    const FIFTH_BITS: Range<usize> = offset_of!(Self, fifth_bits)..offset_of!(Self, nibbles);

    #[inline(always)]
    pub fn fifth_bits(&self) -> &[u8] {
        &bytemuck::bytes_of(self)[Self::FIFTH_BITS]
    }

    pub fn fifth_bits_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::bytes_of_mut(self)[Self::FIFTH_BITS]
    }

    /// Two groups share the nibbles of 32 bytes.
    #[inline(always)]
    pub fn nibble_place(group: usize) -> Place {
        Place {
            at: group / 2 * 32,
            shift: group % 2 * 4,
        }
    }

    #[inline(always)]
    pub fn fifth_bit_place(group: usize) -> Place {
        Place {
            at: 0,
            shift: group,
        }
    }

    /// The eight scales, then the eight minimums.
    #[inline(always)]
    pub fn scales_and_mins(&self) -> [u8; 16] {
        let word = |at| u32::from_le_bytes(*bytes_at(&self.factors, at));
        let first_four = |own: u32| own & 0x3f3f_3f3f;
        let last_four = |own: u32, nibbles: u32| nibbles & 0x0f0f_0f0f | own >> 2 & 0x3030_3030;
        let scales = word(0);
        let mins = word(4);
        let shared = word(8);
        let words = [
            first_four(scales),
            last_four(scales, shared),
            first_four(mins),
            last_four(mins, shared >> 4),
        ];
        bytemuck::cast(words.map(u32::to_le))
    }

    /// The inverse of [`Self::scales_and_mins`] for one group, where there are still zeros.
    pub fn set_scale_and_min(&mut self, group: usize, scale: u8, min: u8) {
        let slot = group % 4;
        if group < 4 {
            self.factors[slot] |= scale;
            self.factors[4 + slot] |= min;
        } else {
            self.factors[slot] |= scale >> 4 << 6;
            self.factors[4 + slot] |= min >> 4 << 6;
            self.factors[8 + slot] = scale & 15 | min << 4;
        }
    }

    #[inline(always)]
    pub fn decode(&self, out: &mut [f32; 256]) {
        let factors = self.scales_and_mins();
        for (group, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let scale = self.scale_unit.get() * f32::from(factors[group]);
            let min = self.min_unit.get() * f32::from(factors[8 + group]);
            for (i, out) in out.iter_mut().enumerate() {
                let mut code = Self::nibble_place(group).read(&self.nibbles, i, 4);
                if Self::HAS_FIFTH_BIT {
                    code |= Self::fifth_bit_place(group).read(self.fifth_bits(), i, 1) << 4;
                }
                *out = scale * code as f32 - min;
            }
        }
    }
}

/// 16 groups of 16, with codes that are centred on 32.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q6_K {
    pub nibbles: [u8; 128],
    /// The top two bits of each code.
    pub high_bits: [u8; 64],
    /// Signed.
    pub scales: [u8; 16],
    pub unit: F16,
}

impl Q6_K {
    /// The code that stands for zero.
    pub const CENTRE: u8 = 32;

    /// Each half of the superblock has 64 bytes.
    #[inline(always)]
    pub fn nibble_place(group: usize) -> Place {
        Place {
            at: group / 8 * 64 + group % 4 * 16,
            shift: group % 8 / 4 * 4,
        }
    }

    #[inline(always)]
    pub fn decode(&self, out: &mut [f32; 256]) {
        for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let scale = self.unit.get() * f32::from(self.scales[group] as i8);
            for (i, out) in out.iter_mut().enumerate() {
                let low = Self::nibble_place(group).read(&self.nibbles, i, 4);
                let high = Place::of_two_bits(group).read(&self.high_bits, i, 2);
                *out = scale * ((low | high << 4) - i32::from(Self::CENTRE)) as f32;
            }
        }
    }
}
