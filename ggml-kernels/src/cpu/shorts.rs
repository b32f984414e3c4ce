//! Vectors as 16-bit integers, two to a float.
//!
//! A vector is scaled to a given Euclidean length. By the Cauchy-Schwarz inequality that bounds
//! every dot product, so none overflows, and the error of rounding is a fixed share of the
//! length. An outlier that makes up most of the length leaves the other values few bits.
//! Each value of the first half is paired with its counterpart in the second, which takes
//! no shuffles.

use super::math::{ROUNDER, sum_pairs};
use super::simd::{Isa, LINE, dispatch};

/// A shorter vector counts as zero, since its squares underflow.
const LEAST_LENGTH: f32 = 1e-15;

/// The length of both operands of a dot product. Each value then fits 16 bits, and the result 32.
pub const FULL_LENGTH: f32 = 32_000.0;
/// A linear layer's rows have one scale for this many values.
pub const SPAN: usize = 1024;

/// The floats that hold a row of `cols` inputs: its codes, two to a float, then each span's scale.
pub fn rounded_len(cols: usize) -> usize {
    (cols / 2 + cols.div_ceil(SPAN)).next_multiple_of(LINE)
}

/// Rounds an even number of `values` into [`rounded_len`] floats.
pub fn round_inputs(isa: Isa, values: &[f32], out: &mut [f32]) {
    let (codes, scales) = out.split_at_mut(values.len() / 2);
    let spans = values.chunks(SPAN).zip(codes.chunks_mut(SPAN / 2));
    for ((values, codes), scale) in spans.zip(scales) {
        *scale = round_span(isa, values, codes);
    }
}

/// Rounds an even number of `values` into `codes`, and returns their scale.
pub fn round_span(isa: Isa, values: &[f32], codes: &mut [f32]) -> f32 {
    dispatch!(isa, _ => {
        let (factor, scale) = factor_and_scale(FULL_LENGTH, values);
        let (lows, highs) = values.split_at(values.len() / 2);
        for ((code, &low), &high) in codes.iter_mut().zip(lows).zip(highs) {
            *code = round_pair(low, high, factor);
        }
        scale
    })
}

/// Rounds the first `len` values of each of `rows`, which are `stride` apart, into their own first
/// half. There is one row for each of the `scales` that this sets.
pub fn round_rows(
    isa: Isa,
    length: f32,
    rows: &mut [f32],
    stride: usize,
    len: usize,
    scales: &mut [f32],
) {
    dispatch!(isa, _ => for (row, scale) in rows.chunks_exact_mut(stride).zip(scales) {
        let factor;
        (factor, *scale) = factor_and_scale(length, &row[..len]);

        let row = &mut row[..len.next_multiple_of(2)];
        row[len..].fill(0.0);
        let (lows, highs) = row.split_at_mut(row.len() / 2);
        for (low, high) in lows.iter_mut().zip(highs) {
            *low = round_pair(*low, *high, factor);
        }
    });
}

/// What gives `values` this `length`, and what undoes that.
#[inline(always)]
fn factor_and_scale(length: f32, values: &[f32]) -> (f32, f32) {
    let own_length = sum_pairs(values, values, |a, b| a * b).sqrt();
    let factor = if own_length > LEAST_LENGTH {
        length / own_length
    } else {
        0.0
    };
    (factor, own_length / length)
}

#[inline(always)]
fn round_pair(low: f32, high: f32, factor: f32) -> f32 {
    let low = low.mul_add(factor, ROUNDER);
    let high = high.mul_add(factor, ROUNDER);
    f32::from_bits(low.to_bits() & 0xffff | high.to_bits() << 16)
}
