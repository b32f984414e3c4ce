//! Rows as 8-bit integers, for [`Precision::Fast`](crate::Precision).
//!
//! A row is cut into *spans*, each a power of two long, with one scale. Before rounding, a span is
//! multiplied by fixed random signs and a Hadamard matrix, which spreads an outlier over up to 128
//! values. Inputs and weights get the same rotation, so their dot product is unchanged. Only values
//! that lie whole cache lines apart are mixed: that takes no shuffles, and it is the same rotation
//! with every instruction set.
//!
//! ConvRot's weights were rotated and rounded by their maker. Their codes are used as they are, and
//! the inputs get that rotation in place of this one.

use std::hint::black_box;
use std::ops::Range;

use super::math::{ROUNDER, absmax, inverse};
use super::simd::{IntRange, Isa, LINE, Simd, dispatch};
use crate::packed::convrot;

/// The longest span.
pub const SPAN: usize = 2048;
/// The shortest span. Rows that are no multiple of it are multiplied exactly.
pub const SHORTEST_SPAN: usize = 32;

/// One for each line of a span. Without them the rotation would gather a span's mean into one line,
/// as an outlier.
const SIGNS: [f32; SPAN / LINE] = {
    let mut signs = [1.0; SPAN / LINE];
    let mut line = 0;
    while line < signs.len() {
        if 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c834_u128 >> line & 1 == 1 {
            signs[line] = -1.0;
        }
        line += 1;
    }
    signs
};

/// The spans of a row of `cols` values. They never cut a format's block, whose length divides
/// `cols`.
pub fn spans(cols: usize) -> impl Iterator<Item = Range<usize>> {
    let from = move |start: usize| {
        (cols - start)
            .checked_ilog2()
            .map(|bits| start..start + SPAN.min(1 << bits))
    };
    std::iter::successors(from(0), move |span| from(span.end))
}

/// The floats that hold a quantized row of inputs: its codes, four to a float, then two numbers for
/// each span.
pub fn quantized_len(cols: usize) -> usize {
    (cols / 4 + 2 * spans(cols).count()).next_multiple_of(LINE)
}

/// One span of a row of inputs.
pub struct QuantizedSpan<'a> {
    /// Four to a float.
    pub codes: &'a [f32],
    pub scale: f32,
    /// The bits of the integer that its sums start from, which cancels the weights' offset.
    pub start: f32,
}

/// Span number `index` in a row of `cols` quantized inputs.
#[inline(always)]
pub fn quantized_span<'a>(
    row: &'a [f32],
    cols: usize,
    index: usize,
    span: &Range<usize>,
) -> QuantizedSpan<'a> {
    let at = cols / 4 + 2 * index;
    QuantizedSpan {
        codes: &row[span.start / 4..span.end / 4],
        scale: row[at],
        start: row[at + 1],
    }
}

/// Quantizes a row of inputs, which is left rotated, into [`quantized_len`] floats.
pub fn quantize_inputs(isa: Isa, range: IntRange, values: &mut [f32], out: &mut [f32]) {
    quantize_spans(isa, range, values, out, |signed, values, codes| {
        // The matrix of ±1 stretches each operand by the square root of its order.
        let order = (values.len() / LINE) as f32;
        quantize_span(isa, signed, values, codes) / order
    });
}

/// [`quantize_inputs`] for weights that are stored with a ConvRot of `group`.
pub fn quantize_for_convrot(
    isa: Isa,
    range: IntRange,
    group: usize,
    values: &mut [f32],
    out: &mut [f32],
) {
    dispatch!(isa, _ => convrot::rotate(values, group));
    let range = range.beside_whole_bytes();
    quantize_spans(isa, range, values, out, |signed, values, codes| {
        let absmax = absmax(isa, values);
        dispatch!(isa, _ => round(signed, absmax, values, codes))
    });
}

/// Copies ConvRot's `stored` codes, with the shift that the dot product wants of weights.
pub fn copy_codes(isa: Isa, range: IntRange, stored: &[u8], codes: &mut [f32]) {
    let offset = range.beside_whole_bytes().offset as u8;
    let codes = bytemuck::cast_slice_mut::<f32, u8>(codes);
    dispatch!(isa, _ => for (code, stored) in codes.iter_mut().zip(stored) {
        *code = stored.wrapping_add(offset);
    });
}

/// Lays out a row of inputs. `quantize(range, values, codes)` rounds a span and returns its scale.
fn quantize_spans(
    isa: Isa,
    range: IntRange,
    values: &mut [f32],
    out: &mut [f32],
    quantize: impl Fn(IntRange, &mut [f32], &mut [f32]) -> f32,
) {
    let (codes, numbers) = out.split_at_mut(values.len() / 4);
    let signed = IntRange { offset: 0, ..range };
    for (span, [scale, start]) in spans(values.len()).zip(numbers.as_chunks_mut().0) {
        let codes = &mut codes[span.start / 4..span.end / 4];
        *scale = quantize(signed, &mut values[span], codes);
        let total = dispatch!(isa, _ => {
            let mut total = 0;
            for &code in bytemuck::cast_slice::<f32, i8>(codes) {
                total += i32::from(code);
            }
            total
        });
        *start = f32::from_bits((-range.offset * total) as u32);
    }
}

/// Rotates one span in place, rounds it into `codes`, and returns its scale.
pub fn quantize_span(isa: Isa, range: IntRange, values: &mut [f32], codes: &mut [f32]) -> f32 {
    dispatch!(isa, simd => {
        let absmax = rotate(simd, values);
        round(range, absmax, values, codes)
    })
}

/// Rounds `values`, whose largest magnitude is `absmax`, into `codes`, and returns their scale.
#[inline(always)]
fn round(range: IntRange, absmax: f32, values: &[f32], codes: &mut [f32]) -> f32 {
    let scale = absmax / range.limit as f32;
    let inverse = inverse(scale);
    let shift = ROUNDER + range.offset as f32;
    let codes = bytemuck::cast_slice_mut::<f32, u8>(codes);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = value.mul_add(inverse, shift).to_bits() as u8;
    }
    scale
}

/// The fast Walsh-Hadamard transform over a span's lines, in one or two passes. Returns the absmax.
#[inline(always)]
fn rotate<S: Simd>(simd: S, values: &mut [f32]) -> f32 {
    const FAR: usize = 8 * LINE;
    if values.len() > FAR {
        butterflies::<S, 8, LINE>(simd, values);
    }
    let absmax = match values.len() / LINE {
        2 => butterflies::<S, 2, LINE>(simd, values),
        4 => butterflies::<S, 4, LINE>(simd, values),
        8 => butterflies::<S, 8, LINE>(simd, values),
        16 => butterflies::<S, 2, FAR>(simd, values),
        32 => butterflies::<S, 4, FAR>(simd, values),
        64 => butterflies::<S, 8, FAR>(simd, values),
        _ => butterflies::<S, 16, FAR>(simd, values),
    };
    let lanes = [absmax];
    let lanes: &[u32] = bytemuck::cast_slice(&lanes);
    f32::from_bits(lanes.iter().fold(0, |max, &bits| max.max(bits)))
}

/// Mixes each `N` values that lie `DISTANCE` apart, and returns each lane's absmax.
#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "constant bounds are what keeps the values in registers"
)]
fn butterflies<S: Simd, const N: usize, const DISTANCE: usize>(
    simd: S,
    values: &mut [f32],
) -> S::Floats {
    // Sums go through the multipliers, as `a · 1 + b`, because some cores have those beside their
    // adders.
    let one = simd.splat(black_box(1.0));
    let all_but_sign = simd.splat(f32::from_bits(u32::MAX >> 1));
    let mut absmax = simd.splat(0.0);
    for (group, signs) in values
        .chunks_exact_mut(N * DISTANCE)
        .zip(SIGNS.as_chunks::<N>().0)
    {
        for at in (0..DISTANCE).step_by(S::LANES) {
            let mut vectors = [simd.splat(0.0); N];
            simd.load_strided(&group[at..], DISTANCE, &mut vectors);
            if DISTANCE == LINE {
                for i in 0..N {
                    vectors[i] = simd.mul(vectors[i], simd.splat(signs[i]));
                }
            }
            for _ in 0..N.ilog2() {
                let before = vectors;
                for i in 0..N / 2 {
                    let a = before[2 * i];
                    let b = before[2 * i + 1];
                    vectors[i] = simd.mul_add(a, one, b);
                    vectors[i + N / 2] = simd.sub(a, b);
                }
            }
            simd.store_strided(&vectors, &mut group[at..], DISTANCE);
            // Magnitudes order as their bits do, with NaN on top, so that a NaN reaches the result
            // through the scale.
            for i in 0..N {
                absmax = simd.max_ints(absmax, simd.and(vectors[i], all_but_sign));
            }
        }
    }
    absmax
}
