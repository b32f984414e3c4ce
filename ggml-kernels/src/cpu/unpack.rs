//! The common block formats, decoded straight into vector registers.
//!
//! These are the fast versions of the decoders in `format`, and give the same bits: every product
//! of a scale and a code is exact in F32, so fusing it with an addition changes nothing. Each hands
//! its vectors, in order, to a sink that either stores them or multiplies them by an input.

use std::convert::identity;
use std::hint::black_box;
use std::mem::take;

use bytemuck::{Pod, bytes_of};

use super::simd::{Isa, STRAIGHT_ON, Simd, dispatch, fetch_ahead};
use crate::Format;
use crate::format::bytes::blocks;
use crate::format::float::F16;
use crate::format::k_quant::{self, Place, Q2_K, Q3_K, Q6_K, WithMins};
use crate::format::legacy::{self, Legacy, Q8_0};

/// Decodes whole blocks of any format, and meanwhile fetches the bytes that lie `ahead` of them.
pub fn decode(isa: Isa, format: Format, bytes: &[u8], ahead: usize, out: &mut [f32]) {
    let is_common = dispatch!(isa, simd => {
        let mut sink = Stored { simd, block: &mut [], rest: out };
        unpack(simd, format, bytes, ahead, &mut sink)
    });
    if !is_common {
        fetch_ahead(bytes, ahead);
        dispatch!(isa, _ => format.decode_blocks(bytes, out));
    }
}

/// The dot product of a row of blocks with `input`, if the format is one of the common ones.
pub fn dot(isa: Isa, format: Format, bytes: &[u8], input: &[f32]) -> Option<f32> {
    dispatch!(isa, simd => {
        let mut sink = Multiplied { simd, block: &[], rest: input, sums: [simd.splat(0.0); 4] };
        let known = unpack(simd, format, bytes, STRAIGHT_ON, &mut sink);
        known.then_some(simd.total(sink.sums))
    })
}

/// Whether `format` is one of the common ones.
pub fn is_common(isa: Isa, format: Format) -> bool {
    dot(isa, format, &[], &[]).is_some()
}

/// Where the decoded vectors go, in order.
pub trait Sink<S: Simd> {
    /// Announces a block of `len` values, so that one bounds check serves all of its vectors.
    fn begin(&mut self, len: usize);
    fn put(&mut self, values: S::Floats);
}

struct Stored<'a, S> {
    simd: S,
    block: &'a mut [f32],
    rest: &'a mut [f32],
}

impl<S: Simd> Sink<S> for Stored<'_, S> {
    #[inline(always)]
    fn begin(&mut self, len: usize) {
        (self.block, self.rest) = take(&mut self.rest).split_at_mut(len);
    }

    #[inline(always)]
    fn put(&mut self, values: S::Floats) {
        self.simd.store(values, self.block);
        self.block = &mut take(&mut self.block)[S::LANES..];
    }
}

struct Multiplied<'a, S: Simd> {
    simd: S,
    block: &'a [f32],
    rest: &'a [f32],
    /// They take turns, so that no addition waits for the one before it.
    sums: [S::Floats; 4],
}

impl<S: Simd> Sink<S> for Multiplied<'_, S> {
    #[inline(always)]
    fn begin(&mut self, len: usize) {
        (self.block, self.rest) = self.rest.split_at(len);
    }

    #[inline(always)]
    fn put(&mut self, weights: S::Floats) {
        let [first, second, third, fourth] = self.sums;
        let first = self
            .simd
            .mul_add(weights, self.simd.load(self.block), first);
        self.sums = [second, third, fourth, first];
        self.block = &self.block[S::LANES..];
    }
}

/// Returns `false`, having done nothing, for a format that is not one of the common ones.
#[inline(always)]
fn unpack<S: Simd>(
    simd: S,
    format: Format,
    bytes: &[u8],
    ahead: usize,
    sink: &mut impl Sink<S>,
) -> bool {
    match format {
        Format::Q4_0 => small_blocks::<S, legacy::Q4_0>(simd, bytes, ahead, sink),
        Format::Q4_1 => small_blocks::<S, legacy::Q4_1>(simd, bytes, ahead, sink),
        Format::Q5_0 => small_blocks::<S, legacy::Q5_0>(simd, bytes, ahead, sink),
        Format::Q5_1 => small_blocks::<S, legacy::Q5_1>(simd, bytes, ahead, sink),
        Format::Q8_0 => small_blocks::<S, Q8_0>(simd, bytes, ahead, sink),
        Format::Q2_K => superblocks::<S, Q2_K>(simd, bytes, ahead, sink),
        Format::Q3_K => superblocks::<S, Q3_K>(simd, bytes, ahead, sink),
        Format::Q4_K => superblocks::<S, k_quant::Q4_K>(simd, bytes, ahead, sink),
        Format::Q5_K => superblocks::<S, k_quant::Q5_K>(simd, bytes, ahead, sink),
        Format::Q6_K => superblocks::<S, Q6_K>(simd, bytes, ahead, sink),
        Format::BF16 | Format::F16 if bytes.len().is_multiple_of(64) => {
            for line in bytes.as_chunks::<64>().0 {
                fetch_ahead(line, ahead);
                sink.begin(32);
                if format == Format::F16 {
                    halves(simd, line, sink)
                } else {
                    brain_floats(simd, line, sink)
                }
            }
        }
        _ => return false,
    }
    true
}

#[inline(always)]
fn halves<S: Simd>(simd: S, line: &[u8; 64], sink: &mut impl Sink<S>) {
    for first in (0..32).step_by(S::LANES) {
        sink.put(simd.widen_halves(&line[2 * first..]));
    }
}

#[inline(always)]
fn brain_floats<S: Simd>(simd: S, line: &[u8; 64], sink: &mut impl Sink<S>) {
    for first in (0..32).step_by(S::LANES) {
        sink.put(simd.shift_left(simd.widen_shorts(&line[2 * first..]), 16));
    }
}

/// A block of 32 values.
trait SmallBlock: Pod {
    fn unpack<S: Simd>(&self, simd: S, sink: &mut impl Sink<S>);
}

#[inline(always)]
fn small_blocks<S: Simd, B: SmallBlock>(
    simd: S,
    bytes: &[u8],
    ahead: usize,
    sink: &mut impl Sink<S>,
) {
    for block in blocks::<B>(bytes) {
        fetch_ahead(bytes_of(block), ahead);
        sink.begin(32);
        block.unpack(simd, sink);
    }
}

impl<Min: Pod, FifthBits: Pod> SmallBlock for Legacy<Min, FifthBits> {
    #[inline(always)]
    fn unpack<S: Simd>(&self, simd: S, sink: &mut impl Sink<S>) {
        let scale = simd.splat_half(self.scale);
        let min = simd.splat_half(self.min());
        let centre = simd.splat(Self::CENTRE.into());
        let fifth_bits = self.fifth_bits();
        let value = identity(
            #[inline(always)]
            |code| match Self::HAS_MIN {
                true => simd.mul_add(code, scale, min),
                false => simd.mul(simd.sub(code, centre), scale),
            },
        );
        for vector in 0..32 / S::LANES {
            let first = vector * S::LANES;
            let codes = simd.shift_right(simd.widen(&self.nibbles[first % 16..]), first / 16 * 4);
            sink.put(if Self::HAS_FIFTH_BIT {
                value(simd.add_sixteens(simd.masked(codes, 15), fifth_bits >> first))
            } else {
                simd.map_nibbles(codes, value)
            });
        }
    }
}

impl SmallBlock for Q8_0 {
    #[inline(always)]
    fn unpack<S: Simd>(&self, simd: S, sink: &mut impl Sink<S>) {
        let scale = simd.splat_half(self.scale);
        for vector in 0..32 / S::LANES {
            let codes = simd.widen_signed(&self.codes[vector * S::LANES..]);
            sink.put(simd.mul(simd.convert_ints(codes), scale));
        }
    }
}

/// A superblock's scales and negated minimums, one of each for a group.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Factors {
    pub scales: [f32; 16],
    pub mins: [f32; 16],
}

impl Factors {
    pub const ZERO: Self = Self {
        scales: [0.0; 16],
        mins: [0.0; 16],
    };
}

/// A K-quant's 256 values.
pub trait Superblock: Pod {
    fn find_factors<S: Simd>(&self, simd: S, factors: &mut Factors);
    fn unpack<S: Simd>(&self, simd: S, factors: &Factors, sink: &mut impl Sink<S>);
}

/// Factors are found for several superblocks ahead, because they end a long chain of dependent
/// instructions, and are left in memory, from where a broadcast costs no shuffle.
#[inline(always)]
fn superblocks<S: Simd, B: Superblock>(
    simd: S,
    bytes: &[u8],
    ahead: usize,
    sink: &mut impl Sink<S>,
) {
    let mut factors = [Factors::ZERO; 4];
    for blocks in blocks::<B>(bytes).chunks(factors.len()) {
        for (block, factors) in blocks.iter().zip(&mut factors) {
            block.find_factors(simd, factors);
        }
        for (block, factors) in blocks.iter().zip(black_box(&factors)) {
            fetch_ahead(bytes_of(block), ahead);
            sink.begin(256);
            block.unpack(simd, factors, sink);
        }
    }
}

/// `out = integers · unit`, for signed bytes.
#[inline(always)]
fn times_unit<S: Simd>(simd: S, integers: &[u8; 16], unit: F16, out: &mut [f32; 16]) {
    let unit = simd.splat_half(unit);
    for first in (0..16).step_by(S::LANES) {
        let integers = simd.convert_ints(simd.widen_signed(&integers[first..]));
        simd.store(simd.mul(integers, unit), &mut out[first..]);
    }
}

/// The ints whose low bits are those at `place`, for the codes of a group's vector number `vector`.
#[inline(always)]
fn bits_at<S: Simd>(simd: S, bytes: &[u8], place: Place, vector: usize) -> S::Floats {
    simd.shift_right(
        simd.widen(&bytes[place.at + vector * S::LANES..]),
        place.shift,
    )
}

impl Superblock for Q2_K {
    #[inline(always)]
    fn find_factors<S: Simd>(&self, simd: S, factors: &mut Factors) {
        const LOW_NIBBLES: u128 = u128::from_le_bytes([15; 16]);
        let pairs = u128::from_le_bytes(self.factors);
        let scales = (pairs & LOW_NIBBLES).to_le_bytes();
        let mins = (pairs >> 4 & LOW_NIBBLES).to_le_bytes();
        times_unit(simd, &scales, self.scale_unit, &mut factors.scales);
        times_unit(simd, &mins, self.min_unit.negated(), &mut factors.mins);
    }

    #[inline(always)]
    fn unpack<S: Simd>(&self, simd: S, factors: &Factors, sink: &mut impl Sink<S>) {
        for group in 0..16 {
            let scale = simd.splat(factors.scales[group]);
            let min = simd.splat(factors.mins[group]);
            for vector in 0..16 / S::LANES {
                let codes = bits_at(simd, &self.codes, Place::of_two_bits(group), vector);
                sink.put(simd.mul_add(simd.masked(codes, 3), scale, min));
            }
        }
    }
}

impl Superblock for Q3_K {
    #[inline(always)]
    fn find_factors<S: Simd>(&self, simd: S, factors: &mut Factors) {
        let scales = std::array::from_fn(|group| self.scale(group) as u8);
        times_unit(simd, &scales, self.unit, &mut factors.scales);
    }

    #[inline(always)]
    fn unpack<S: Simd>(&self, simd: S, factors: &Factors, sink: &mut impl Sink<S>) {
        let four = simd.splat(4.0);
        for group in 0..16 {
            for vector in 0..16 / S::LANES {
                let low = bits_at(simd, &self.low_bits, Place::of_two_bits(group), vector);
                let third = bits_at(simd, &self.third_bits, Self::third_bit_place(group), vector);
                let centred_low = simd.sub(simd.masked(low, 3), four);
                let code = simd.mul_add(simd.masked(third, 1), four, centred_low);
                sink.put(simd.mul(code, simd.splat(factors.scales[group])));
            }
        }
    }
}

impl<FifthBits: Pod> Superblock for WithMins<FifthBits> {
    /// The eight minimums land in the second half of `mins`, which takes no shuffle.
    #[inline(always)]
    fn find_factors<S: Simd>(&self, simd: S, factors: &mut Factors) {
        let integers = self.scales_and_mins();
        times_unit(simd, &integers, self.scale_unit, &mut factors.scales);
        times_unit(simd, &integers, self.min_unit.negated(), &mut factors.mins);
    }

    #[inline(always)]
    #[allow(
        clippy::needless_range_loop,
        reason = "constant bounds are what keeps the bytes in registers"
    )]
    fn unpack<S: Simd>(&self, simd: S, factors: &Factors, sink: &mut impl Sink<S>) {
        for (pair, nibbles) in self.nibbles.as_chunks::<32>().0.iter().enumerate() {
            // Two groups share these bytes.
            let mut bytes = [simd.splat(0.0); 8];
            for vector in 0..32 / S::LANES {
                bytes[vector] = simd.widen(&nibbles[vector * S::LANES..]);
            }
            for half in 0..2 {
                let group = 2 * pair + half;
                let scale = simd.splat(factors.scales[group]);
                let min = simd.splat(factors.mins[8 + group]);
                let value = identity(
                    #[inline(always)]
                    |code| simd.mul_add(code, scale, min),
                );
                for vector in 0..32 / S::LANES {
                    let low = simd.shift_right(bytes[vector], Self::nibble_place(half).shift);
                    sink.put(if Self::HAS_FIFTH_BIT {
                        let fifth = bits_at(
                            simd,
                            self.fifth_bits(),
                            Self::fifth_bit_place(group),
                            vector,
                        );
                        let fifth = simd.masked(fifth, 1);
                        value(simd.mul_add(fifth, simd.splat(16.0), simd.masked(low, 15)))
                    } else {
                        simd.map_nibbles(low, value)
                    });
                }
            }
        }
    }
}

impl Superblock for Q6_K {
    #[inline(always)]
    fn find_factors<S: Simd>(&self, simd: S, factors: &mut Factors) {
        times_unit(simd, &self.scales, self.unit, &mut factors.scales);
    }

    #[inline(always)]
    fn unpack<S: Simd>(&self, simd: S, factors: &Factors, sink: &mut impl Sink<S>) {
        let centred = identity(
            #[inline(always)]
            |code| simd.sub(code, simd.splat(32.0)),
        );
        for half in 0..2 {
            for group in 8 * half..8 * half + 8 {
                // The high bits stay where they are, and their factor makes up for that.
                let high_place = Place::of_two_bits(group);
                let high_factor = simd.splat(16.0 / (1 << high_place.shift) as f32);
                for vector in 0..16 / S::LANES {
                    let low = bits_at(simd, &self.nibbles, Self::nibble_place(group), vector);
                    let high = simd.widen(&self.high_bits[high_place.at + vector * S::LANES..]);
                    let high = simd.masked(high, 3 << high_place.shift);
                    let code = simd.mul_add(high, high_factor, simd.map_nibbles(low, centred));
                    sink.put(simd.mul(code, simd.splat(factors.scales[group])));
                }
            }
        }
    }
}
