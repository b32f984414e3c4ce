//! Vectors as 16-bit integers, two to a float.
//!
//! A vector is scaled to a given Euclidean length. By the Cauchy-Schwarz inequality that bounds
//! every dot product, so none overflows, and the error of rounding is a fixed share of the
//! length. An outlier that makes up most of the length leaves the other values few bits.
//! Each value of the first half is paired with its counterpart in the second, which takes
//! no shuffles.

use std::ops::Range;

use super::lanes::{self, Lanes};
use super::math::{ROUNDER, sum_pairs};
use super::simd::{Isa, LINE, Simd, dispatch};

/// A shorter vector counts as zero, since its squares underflow.
const LEAST_LENGTH: f32 = 1e-15;

/// The length of both operands of a dot product. Each value then fits 16 bits, and the result 32.
pub const FULL_LENGTH: f32 = 32_000.0;
/// A linear layer's rows are cut into spans of this many values.
pub const SPAN: usize = 1024;
/// The most scales that a span has.
pub const MOST_SCALES: usize = 8;
/// A row of inputs holds each span as a line with its scales, and then its codes.
const SPAN_FLOATS: usize = LINE + SPAN / 2;

/// One span of a row of inputs.
pub struct Span<Scales, Codes> {
    pub scales: Scales,
    /// Two to a float.
    pub codes: Codes,
}

/// The floats that hold a row of `cols` inputs, which are a multiple of two lines.
pub fn rounded_len(cols: usize) -> usize {
    cols.div_ceil(SPAN) * LINE + cols / 2
}

/// The span with these `values` in a `row` of inputs.
#[inline(always)]
pub fn span<'a>(row: &'a [f32], values: &Range<usize>) -> Span<&'a [f32; LINE], &'a [f32]> {
    let own = &row[values.start / SPAN * SPAN_FLOATS..][..LINE + values.len() / 2];
    let (scales, codes) = own.split_first_chunk().expect("a span has its scales");
    Span { scales, codes }
}

/// The spans of a `row` of [`rounded_len`] floats, to be written.
pub fn spans_mut(row: &mut [f32]) -> impl Iterator<Item = Span<&mut [f32], &mut [f32]>> {
    row.chunks_mut(SPAN_FLOATS).map(|span| {
        let (scales, codes) = span.split_at_mut(LINE);
        Span { scales, codes }
    })
}

/// Rounds `values` into [`rounded_len`] floats, with one scale for each span.
pub fn round_inputs(isa: Isa, values: &[f32], out: &mut [f32]) {
    for (values, span) in values.chunks(SPAN).zip(spans_mut(out)) {
        span.scales[0] = round_span(isa, values, span.codes);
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

/// As [`round_span`], for all values of a line of rows, whose codes go into `panel`.
pub fn round_line(isa: Isa, lanes: &Lanes<'_>, panel: &mut [f32], scales: &mut [f32]) {
    let mut factors = dispatch!(isa, simd => lanes.squared_lengths(simd));
    for (factor, scale) in factors.iter_mut().zip(scales) {
        (*factor, *scale) = scaling(FULL_LENGTH, factor.sqrt());
    }
    round_lanes(isa, lanes, 0..lanes.len(), &factors, panel);
}

/// Multiplies these `values` of each of a line of rows by its factor, and rounds them into `panel`.
pub fn round_lanes(
    isa: Isa,
    lanes: &Lanes<'_>,
    values: Range<usize>,
    factors: &[f32; LINE],
    panel: &mut [f32],
) {
    let half = values.len() / 2;
    let halves = [
        lanes.starting_at(values.start),
        lanes.starting_at(values.start + half),
    ];
    dispatch!(isa, simd => {
        let rounder = simd.splat(ROUNDER);
        lanes::join(simd, halves, half, panel, #[inline(always)] |lane, [low, high]| {
            let factor = simd.load(&factors[lane..]);
            pair(simd, simd.mul_add(low, factor, rounder), simd.mul_add(high, factor, rounder))
        });
    });
}

/// The low halves of `low` and `high`, side by side.
#[inline(always)]
pub fn pair<S: Simd>(simd: S, low: S::Floats, high: S::Floats) -> S::Floats {
    let low_half = simd.splat(f32::from_bits(0xffff));
    simd.xor(simd.and(low, low_half), simd.shift_left(high, 16))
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
    scaling(length, sum_pairs(values, values, |a, b| a * b).sqrt())
}

#[inline(always)]
fn scaling(length: f32, own_length: f32) -> (f32, f32) {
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
