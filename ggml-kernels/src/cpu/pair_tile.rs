//! The integer tile for Arm's i8mm, whose instruction takes two rows and two columns at once.
//!
//! So both operands are *paired*: two neighbouring rows, or columns, share their vectors.
//!
//! ```text
//! row 0:  a₀ a₁ a₂ a₃ …        a₀ b₀ a₂ b₂ …       each letter is eight codes
//! row 1:  b₀ b₁ b₂ b₃ …   →    a₁ b₁ a₃ b₃ …
//! ```
//!
//! Weights are paired as they are packed, and inputs once for all the panels of a block, which
//! leaves no shuffles in the loop. The results are those of [`tile`](super::tile), bit for bit.

use std::convert::identity;

use super::simd::{I8mm, LINE, Simd, prefetch_at};
use super::tile::{IntTile, ROWS};

/// The floats in a vector, each of which holds four codes.
const LANES: usize = 4;
/// A panel is one [`LINE`] wide.
const COL_PAIRS: usize = LINE / 2;

/// Pairs `len` floats of each of [`LINE`] rows of `staged` weights, which lie `stride` apart. The
/// panel becomes `[depth / 8, LINE, 8]` codes.
pub fn pair_weights(i8mm: I8mm, staged: &[f32], stride: usize, len: usize, panel: &mut [f32]) {
    let simd = i8mm.neon();
    let steps = panel[..len * LINE].chunks_exact_mut(LANES * LINE);
    for (at, step) in (0..len).step_by(LANES).zip(steps) {
        let mut cols = [simd.splat(0.0); LINE];
        simd.load_strided(&staged[at..], stride, &mut cols);
        let (first_half, second_half) = step.split_at_mut(LANES * COL_PAIRS);
        for pair in 0..COL_PAIRS {
            let [first, second] = simd.interleave_halves(cols[2 * pair], cols[2 * pair + 1]);
            simd.store(first, &mut first_half[LANES * pair..]);
            simd.store(second, &mut second_half[LANES * pair..]);
        }
    }
}

/// Pairs a tile's `inputs` into `spare`, as in the drawing above.
pub fn pair_inputs<'a>(
    i8mm: I8mm,
    inputs: [&[f32]; ROWS],
    spare: &'a mut [f32],
) -> [&'a [f32]; ROWS] {
    let simd = i8mm.neon();
    let len = inputs[0].len();
    let row_pairs = inputs.as_chunks().0;
    for ([upper, lower], paired) in row_pairs.iter().zip(spare.chunks_exact_mut(2 * len)) {
        let (firsts, seconds) = paired.split_at_mut(len);
        let from = upper.chunks_exact(LANES).zip(lower.chunks_exact(LANES));
        let to = firsts
            .chunks_exact_mut(LANES)
            .zip(seconds.chunks_exact_mut(LANES));
        for ((upper, lower), (first, second)) in from.zip(to) {
            let halves = simd.interleave_halves(simd.load(upper), simd.load(lower));
            simd.store(halves[0], first);
            simd.store(halves[1], second);
        }
    }
    std::array::from_fn(|row| &spare[row * len..][..len])
}

/// Multiplies paired operands. Weights have no offset on Arm, so the tile's `starts` are zero.
pub fn multiply(i8mm: I8mm, int_tile: IntTile<'_, '_>) {
    let simd = i8mm.neon();
    let tile = int_tile.tile;
    for row in 0..ROWS {
        prefetch_at(tile.sums, row * tile.stride);
    }
    let mut sums = [[simd.splat(0.0); COL_PAIRS]; ROWS / 2];
    i8mm.sum_products(&tile.inputs, tile.upcoming, tile.panel, &mut sums);

    let col_scales = &int_tile.col_scales[..LINE];
    let row_scales = &int_tile.row_scales[..ROWS];
    let finished = identity(
        #[inline(always)]
        |row: usize, vector: usize| {
            let pairs = &sums[row / 2];
            let ints = simd.interleave_halves(pairs[2 * vector], pairs[2 * vector + 1])[row % 2];
            let scale = simd.mul(
                simd.splat(row_scales[row]),
                simd.load(&col_scales[LANES * vector..]),
            );
            simd.mul(simd.convert_ints(ints), scale)
        },
    );
    int_tile
        .merge
        .apply::<_, { LINE / LANES }>(simd, tile.sums, tile.stride, finished);
}
