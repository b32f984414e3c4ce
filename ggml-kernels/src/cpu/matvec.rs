//! One token times quantized weights, on their codes as they are stored.
//!
//! With a single token, turning each weight into a float costs more than multiplying by it. So the
//! token becomes integers instead, with a scale for each group of 32, written in base 256 or 128:
//! one *digit* for `fast`, and for `exact` three, which come within 2⁻²¹ of the group's largest
//! value. Each digit takes one 8-bit dot product.

use std::hint::black_box;

use super::codes::{GROUP, GROUPS, Gathered, SUPERBLOCK, Superblock};
use super::math::{ROUNDER, inverse};
use super::simd::{IntKernel, IntRange, Isa, STRAIGHT_ON, Simd, fetch_ahead, unrolled};
use crate::format::bytes::blocks;
use crate::format::{k_quant, legacy};
use crate::{Format, Precision};

const MOST_DIGITS: usize = 3;

/// The part of a token that meets one superblock of weights.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Split {
    /// The most significant come first.
    digits: [[i8; SUPERBLOCK]; MOST_DIGITS],
    scales: [f32; GROUPS],
    /// Each group's sum, which its minimum multiplies.
    sums: [f32; GROUPS],
}

/// The floats that hold a split token of `cols` values, or 0 if those are no whole superblocks.
pub fn split_len(cols: usize) -> usize {
    if cols.is_multiple_of(SUPERBLOCK) {
        cols / SUPERBLOCK * size_of::<Split>() / size_of::<f32>()
    } else {
        0
    }
}

fn digit_count(precision: Precision) -> usize {
    match precision {
        Precision::Exact => MOST_DIGITS,
        Precision::Fast => 1,
    }
}

/// A dot product that saturates takes whole bytes of weights only with inputs within ±64.
fn digit_bits(range: IntRange) -> usize {
    if range.limit < 127 { 7 } else { 8 }
}

/// Writes `values` as digits, into [`split_len`] floats.
pub fn split(range: IntRange, precision: Precision, values: &[f32], out: &mut [f32]) {
    let count = digit_count(precision);
    let bits = digit_bits(range);
    // Three digits stop below 2²¹, so that four products with whole bytes fit in a lane.
    let limit = ((1 << (count * bits - 1).min(21)) - 1) as f32;
    let splits: &mut [Split] = bytemuck::cast_slice_mut(out);
    for (superblock, split) in values.chunks_exact(SUPERBLOCK).zip(splits) {
        for (group, values) in superblock.as_chunks::<GROUP>().0.iter().enumerate() {
            // Magnitudes order as their bits do, with NaN on top.
            let absmax = values
                .iter()
                .fold(0, |max, value| value.abs().to_bits().max(max));
            let scale = f32::from_bits(absmax) / limit;
            let inverse = inverse(scale);
            let mut integers = values.map(|value| (value * inverse + ROUNDER - ROUNDER) as i32);
            split.scales[group] = scale;
            split.sums[group] = scale * integers.iter().sum::<i32>() as f32;

            // Signed digits come off the low end, and the first is what remains.
            for place in split.digits[1..count].iter_mut().rev() {
                for (digit, integer) in place[group * GROUP..].iter_mut().zip(&mut integers) {
                    let higher = (*integer + (1 << (bits - 1))) >> bits;
                    *digit = (*integer - (higher << bits)) as i8;
                    *integer = higher;
                }
            }
            let first_digits = integers.map(|integer| integer as i8);
            split.digits[0][group * GROUP..][..GROUP].copy_from_slice(&first_digits);
        }
    }
}

/// The dot product of a `row` of blocks with a split `token`, if there is a kernel for the format.
#[inline(always)]
pub fn dot(
    isa: Isa,
    precision: Precision,
    format: Format,
    row: &[u8],
    token: &[f32],
) -> Option<f32> {
    let token = Token {
        precision,
        digit_bits: digit_bits(isa.int_range()?),
        splits: bytemuck::cast_slice(token),
    };
    Some(match format {
        Format::Q4_0 => token.times::<[legacy::Q4_0; GROUPS]>(isa, row),
        Format::Q4_1 => token.times::<[legacy::Q4_1; GROUPS]>(isa, row),
        Format::Q5_0 => token.times::<[legacy::Q5_0; GROUPS]>(isa, row),
        Format::Q5_1 => token.times::<[legacy::Q5_1; GROUPS]>(isa, row),
        Format::Q8_0 => token.times::<[legacy::Q8_0; GROUPS]>(isa, row),
        Format::Q4_K => token.times::<k_quant::Q4_K>(isa, row),
        Format::Q5_K => token.times::<k_quant::Q5_K>(isa, row),
        _ => return None,
    })
}

#[derive(Clone, Copy)]
struct Token<'a> {
    precision: Precision,
    digit_bits: usize,
    splits: &'a [Split],
}

impl Token<'_> {
    #[inline(always)]
    fn times<W: Superblock>(self, isa: Isa, row: &[u8]) -> f32 {
        let row = blocks::<W>(row);
        match self.precision {
            Precision::Exact => isa.run_narrow(Dot::<W, MOST_DIGITS> { row, token: self }),
            Precision::Fast => isa.run_narrow(Dot::<W, 1> { row, token: self }),
        }
    }
}

struct Dot<'a, W, const DIGITS: usize> {
    row: &'a [W],
    token: Token<'a>,
}

impl<W: Superblock, const DIGITS: usize> IntKernel for Dot<'_, W, DIGITS> {
    type Output = f32;

    /// Three passes over a few superblocks at a time, which hand on their results through memory:
    /// moving a value from a general register to a vector, or from one lane to all, would take the
    /// shuffle units' time.
    #[inline(always)]
    fn run<S: Simd>(
        self,
        simd: S,
        dot: impl Fn(S::Floats, S::Floats, S::Floats) -> S::Floats,
    ) -> f32 {
        const AHEAD: usize = 8;
        let mut gathered: [Gathered; AHEAD] = [[0; _]; AHEAD];
        let mut scales = [[0.0; GROUPS]; AHEAD];
        let mut sums = [simd.splat(0.0); 4];
        for (weights, splits) in self.row.chunks(AHEAD).zip(self.token.splits.chunks(AHEAD)) {
            for (weights, gathered) in weights.iter().zip(&mut gathered) {
                weights.gather(gathered);
            }

            // The minimums are summed now, and each scale of the weights is joined with the
            // token's.
            let operands = weights.iter().zip(splits).zip(black_box(&gathered));
            for (((weights, split), gathered), scales) in operands.zip(&mut scales) {
                for first in (0..GROUPS).step_by(S::LANES) {
                    let factors = weights.factors(simd, gathered, first);
                    let joined = simd.mul(factors.scales, simd.load(&split.scales[first..]));
                    simd.store(joined, &mut scales[first..]);
                    sums[3] = simd.mul_add(factors.mins, simd.load(&split.sums[first..]), sums[3]);
                }
            }

            // Codes times digits.
            for ((weights, split), scales) in weights.iter().zip(splits).zip(black_box(&scales)) {
                fetch_ahead(bytemuck::bytes_of(weights), STRAIGHT_ON);
                unrolled!(group in 0 1 2 3 4 5 6 7 => for at in (0..GROUP).step_by(4 * S::LANES) {
                    let codes = weights.codes(simd, group, at);
                    let mut ints = simd.splat(0.0);
                    for place in &split.digits[..DIGITS] {
                        let digits = bytemuck::cast_slice(&place[group * GROUP + at..]);
                        let higher = simd.shift_left(ints, self.token.digit_bits);
                        ints = dot(higher, codes, simd.load_bytes(digits));
                    }
                    let sum = &mut sums[group % 4];
                    *sum = simd.mul_add(simd.convert_ints(ints), simd.splat(scales[group]), *sum);
                });
            }
        }
        simd.total(sums)
    }
}
