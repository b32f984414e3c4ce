//! One step of the online softmax, down the columns of a panel of scores. Scores are powers of two.

use super::math::{ROUNDER, exp2_vector};
use super::shorts;
use super::simd::{Isa, Simd, dispatch};

/// The integer weight of a block's highest score.
pub const MAX_WEIGHT: f32 = 16_384.0;

/// What each column carries from one block of scores to the next.
pub struct Columns<'a> {
    /// The highest score so far.
    pub maxima: &'a mut [f32],
    /// The sum of the weights so far, relative to the highest score's.
    pub totals: &'a mut [f32],
    /// Set to the factor by which earlier weights shrink. Its length is the number of columns.
    pub fading: &'a mut [f32],
}

impl Columns<'_> {
    /// The new maxima of the vector of columns at `col`, if the block's are `block_max`.
    #[inline(always)]
    fn raise<S: Simd>(&mut self, simd: S, col: usize, block_max: S::Floats) -> S::Floats {
        let old = simd.load(&self.maxima[col..]);
        let new = simd.max(old, block_max);
        let fading = exp2_vector(simd, simd.sub(old, new));
        simd.store(fading, &mut self.fading[col..]);
        simd.store(new, &mut self.maxima[col..]);
        new
    }

    #[inline(always)]
    fn count<S: Simd>(&mut self, simd: S, col: usize, added: S::Floats) {
        let total = simd.mul_add(
            simd.load(&self.totals[col..]),
            simd.load(&self.fading[col..]),
            added,
        );
        simd.store(total, &mut self.totals[col..]);
    }
}

/// Turns `count` rows of `scores` into weights, relative to each column's new maximum.
pub fn weigh(isa: Isa, scores: &mut [f32], count: usize, columns: Columns<'_>) {
    dispatch!(isa, simd => weigh_floats(simd, scores, count, columns));
}

/// As [`weigh`], but leaves pairs of shorts in the first half of the rows, and each column's scale
/// in `scales`.
///
/// They are rounded against the block's own maximum. Against the column's, one key that draws most
/// of the attention would round all others to zero, however many they are.
pub fn weigh_as_shorts(
    isa: Isa,
    scores: &mut [f32],
    count: usize,
    columns: Columns<'_>,
    scales: &mut [f32],
) {
    dispatch!(isa, simd => weigh_shorts(simd, scores, count, columns, scales));
}

#[inline(always)]
fn weigh_floats<S: Simd>(simd: S, scores: &mut [f32], count: usize, mut columns: Columns<'_>) {
    let scores = &mut scores[..count * S::PANEL];
    for col in (0..columns.fading.len()).step_by(S::LANES) {
        let max = columns.raise(simd, col, highest(simd, scores, col));
        let mut added = simd.splat(0.0);
        for row in scores.chunks_exact_mut(S::PANEL) {
            let weight = exp2_vector(simd, simd.sub(simd.load(&row[col..]), max));
            simd.store(weight, &mut row[col..]);
            added = simd.add(added, weight);
        }
        columns.count(simd, col, added);
    }
}

#[inline(always)]
fn weigh_shorts<S: Simd>(
    simd: S,
    scores: &mut [f32],
    count: usize,
    mut columns: Columns<'_>,
    scales: &mut [f32],
) {
    let scores = &mut scores[..count.next_multiple_of(2) * S::PANEL];
    scores[count * S::PANEL..].fill(f32::NEG_INFINITY);
    let rounder = simd.splat(ROUNDER);
    for col in (0..columns.fading.len()).step_by(S::LANES) {
        let block_max = highest(simd, scores, col);
        let mut added = simd.splat(0.0);
        let (lows, highs) = scores.split_at_mut(scores.len() / 2);
        for (low, high) in lows
            .chunks_exact_mut(S::PANEL)
            .zip(highs.chunks_exact(S::PANEL))
        {
            let mut pair = [simd.load(&low[col..]), simd.load(&high[col..])];
            for score in &mut pair {
                let weight = exp2_vector(simd, simd.sub(*score, block_max));
                *score = simd.mul_add(weight, simd.splat(MAX_WEIGHT), rounder);
            }
            let [first, second] = pair;
            let shorts = shorts::pair(simd, first, second);
            simd.store(shorts, &mut low[col..]);
            // The rounded weights are counted, so that those that are used sum to one.
            let rounded = simd.add(simd.sub(first, rounder), simd.sub(second, rounder));
            added = simd.add(added, rounded);
        }
        let drop = simd.sub(block_max, columns.raise(simd, col, block_max));
        let scale = simd.mul(exp2_vector(simd, drop), simd.splat(MAX_WEIGHT.recip()));
        simd.store(scale, &mut scales[col..]);
        columns.count(simd, col, simd.mul(added, scale));
    }
}

/// Of the vector of columns at `col`.
#[inline(always)]
fn highest<S: Simd>(simd: S, scores: &[f32], col: usize) -> S::Floats {
    // They take turns, so that no comparison waits for the one before it.
    let mut maxima = [simd.splat(f32::NEG_INFINITY); 4];
    for row in scores.chunks_exact(S::PANEL) {
        let [first, second, third, fourth] = maxima;
        maxima = [
            second,
            third,
            fourth,
            simd.max(first, simd.load(&row[col..])),
        ];
    }
    let [first, second, third, fourth] = maxima;
    simd.max(simd.max(first, second), simd.max(third, fourth))
}
