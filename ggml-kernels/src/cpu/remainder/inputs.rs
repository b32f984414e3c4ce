//! Taking a token apart: into its rounded values, their sums, and the remainder.

use super::weights::KQuants;
use crate::cpu::codes::GROUP;
use crate::cpu::math::{ROUNDER, absmax, inverse, length};
use crate::cpu::quantize::{quantize_inputs, quantized_len};
use crate::cpu::shorts;
use crate::cpu::simd::{IntRange, Isa, LINE, STRAIGHT_ON, Simd, dispatch, fetch_ahead, unrolled};

/// How the tokens of one matmul are taken apart. The three parts lie in a row, in that order.
#[derive(Clone, Copy)]
pub struct Split {
    pub isa: Isa,
    pub range: IntRange,
    /// Of a token.
    pub cols: usize,
    pub weights: KQuants,
}

impl Split {
    pub fn sums_at(&self) -> usize {
        shorts::rounded_len(self.cols)
    }

    pub fn remainder_at(&self) -> usize {
        self.sums_at() + (self.cols / GROUP).next_multiple_of(LINE)
    }

    /// The floats of all three.
    pub fn len(&self) -> usize {
        self.remainder_at() + quantized_len(self.cols)
    }

    /// Writes the parts of `token` to `out`, with `scratch` as long as the token.
    pub fn write(&self, token: &[f32], out: &mut [f32], scratch: &mut [f32]) {
        let (front, quantized) = out.split_at_mut(self.remainder_at());
        let (rounded, sums) = front.split_at_mut(self.sums_at());
        let remainder = &mut scratch[..self.cols];

        let len = self.weights.values_per_scale();
        let mut start = 0;
        for span in shorts::spans_mut(rounded) {
            for (scale, codes) in span
                .scales
                .iter_mut()
                .zip(span.codes.chunks_exact_mut(len / 2))
            {
                let values = &token[start..][..len];
                fetch_ahead(bytemuck::cast_slice(values), STRAIGHT_ON);
                *scale = self.scale_for(values);

                let own_sums = &mut sums[start / GROUP..];
                let own_remainder = &mut remainder[start..];
                dispatch!(self.isa, simd => round(simd, values, *scale, codes, own_sums, own_remainder));
                start += len;
            }
        }
        quantize_inputs(self.isa, self.range, remainder, quantized);
    }

    /// The least scale at which `values` fit 16 bits, and their dot products 32. A NaN among them
    /// reaches the results through the remainder.
    fn scale_for(&self, values: &[f32]) -> f32 {
        let for_values = absmax(self.isa, values) / shorts::FULL_LENGTH;
        let for_products = length(self.isa, values) / self.weights.longest_input();
        for_values.max(for_products)
    }
}

/// Rounds `values` to multiples of `scale`, and writes their parts.
#[inline(always)]
fn round<S: Simd>(
    simd: S,
    values: &[f32],
    scale: f32,
    codes: &mut [f32],
    sums: &mut [f32],
    remainder: &mut [f32],
) {
    let inverse = simd.splat(inverse(scale));
    let scale = simd.splat(scale);
    let rounder = simd.splat(ROUNDER);
    let zero = simd.splat(0.0);
    // Each value of the first half is paired with its counterpart in the second.
    let half_len = values.len() / 2;
    for first in (0..half_len).step_by(GROUP) {
        let mut totals = [zero; 2];
        for at in (first..first + GROUP).step_by(S::LANES) {
            let mut rounded = [zero; 2];
            unrolled!(half in 0 1 => {
                let at = half * half_len + at;
                let value = simd.load(&values[at..]);
                rounded[half] = simd.mul_add(value, inverse, rounder);
                let negated = simd.sub(rounder, rounded[half]);
                simd.store(simd.mul_add(negated, scale, value), &mut remainder[at..]);
                totals[half] = simd.sub(totals[half], negated);
            });
            simd.store(shorts::pair(simd, rounded[0], rounded[1]), &mut codes[at..]);
        }
        unrolled!(half in 0 1 => {
            let scaled = simd.mul(totals[half], scale);
            sums[(half * half_len + first) / GROUP] = simd.total([scaled, zero, zero, zero]);
        });
    }
}
