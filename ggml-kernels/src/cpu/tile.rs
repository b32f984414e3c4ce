//! The innermost loop of every matmul: six rows of inputs times one panel of weights, summed in
//! registers.
//!
//! A *panel* holds [`Simd::PANEL`] outputs' weights, transposed, so that each step loads up to four
//! vectors from it and multiplies each by six broadcast inputs. That is 24 multiply-adds for 10
//! loads (12 for 8 with AVX2), which keeps the arithmetic units full, and the inputs are read where
//! they lie. See Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication".

use std::ops::Range;

use super::simd::{
    IntKernel, Isa, LINE, Simd, Upcoming, dispatch, prefetch_at, prefetch_near, unrolled,
};

/// The rows of a tile.
pub const ROWS: usize = 6;

macro_rules! each_row {
    ($row:ident => $body:expr) => { unrolled!($row in 0 1 2 3 4 5 => $body) };
}

/// The operands of one tile. With integers, each `f32` is only a container for four bytes or two
/// shorts.
pub struct Tile<'a> {
    /// Of equal lengths, which is the depth of the matmul.
    pub inputs: [&'a [f32]; ROWS],
    /// Rows of equal lengths that are fetched meanwhile, as far as the depth: a later tile's inputs,
    /// or outputs. They are too short for the hardware to notice in time.
    pub upcoming: &'a [Upcoming; ROWS],
    /// `[depth, PANEL]`.
    pub panel: &'a [f32],
    /// How many of the panel's columns are wanted. They are computed in whole [`LINE`]s.
    pub cols: usize,
    /// [`ROWS`] rows, `stride` apart.
    pub sums: &'a mut [f32],
    pub stride: usize,
}

/// What becomes of the sums that were there before.
#[derive(Clone, Copy)]
pub enum Merge<'a> {
    Overwrite,
    /// Overwritten, with each column starting from its own bias.
    Onto(&'a [f32]),
    Add,
    /// Added to, after each column is multiplied by its own factor.
    Rescale(&'a [f32]),
}

impl Merge<'_> {
    /// Merges `new(row, vector)` into the first `VECTORS` of each row of a tile's `sums`.
    ///
    /// The four ways come down to two, and each has its own loop, so that the choice is made once
    /// for a tile and not for each vector.
    #[inline(always)]
    pub fn apply<S: Simd, const VECTORS: usize>(
        self,
        simd: S,
        sums: &mut [f32],
        stride: usize,
        new: impl Fn(usize, usize) -> S::Floats,
    ) {
        let mut by_column = [simd.splat(0.0); VECTORS];
        match self {
            Self::Overwrite => {}
            Self::Add => by_column = [simd.splat(1.0); VECTORS],
            Self::Onto(values) | Self::Rescale(values) => {
                simd.load_strided(values, S::LANES, &mut by_column)
            }
        }
        let mut merged = by_column;
        if let Self::Overwrite | Self::Onto(_) = self {
            each_row!(row => {
                for vector in 0..VECTORS {
                    merged[vector] = simd.add(by_column[vector], new(row, vector));
                }
                simd.store_strided(&merged, &mut sums[row * stride..], S::LANES);
            });
        } else {
            each_row!(row => {
                let out = &mut sums[row * stride..];
                simd.load_strided(out, S::LANES, &mut merged);
                for vector in 0..VECTORS {
                    merged[vector] = simd.mul_add(merged[vector], by_column[vector], new(row, vector));
                }
                simd.store_strided(&merged, out, S::LANES);
            });
        }
    }
}

/// A tile of integer operands, and what turns its integer sums into floats.
pub struct IntTile<'a, 't> {
    pub tile: &'a mut Tile<'t>,
    /// For each row, the bits of the integer that its sums start from, which cancels the weights'
    /// offset.
    pub starts: &'a [f32; ROWS],
    pub row_scales: &'a [f32],
    pub col_scales: &'a [f32],
    pub merge: Merge<'a>,
}

/// `row` for the [`ROWS`] rows from `first`. Past the last of `count` rows, that one is repeated.
#[inline(always)]
pub fn strip<T>(first: usize, count: usize, row: impl Fn(usize) -> T) -> [T; ROWS] {
    std::array::from_fn(|i| row((first + i).min(count - 1)))
}

impl Tile<'_> {
    pub fn multiply(&mut self, isa: Isa, merge: Merge<'_>) {
        dispatch!(isa, simd => self.multiply_floats(simd, merge, |_| ()));
    }

    /// As [`Self::multiply`], and meanwhile fetches `later`, up to two lines in every four steps.
    /// All at once, they would wait for each other.
    pub fn multiply_and_fetch(&mut self, isa: Isa, merge: Merge<'_>, later: &[f32]) {
        let pace = later.len().div_ceil(self.inputs[0].len() / 2);
        let fetch = |quad: usize| {
            prefetch_at(later, 2 * quad * pace);
            prefetch_at(later, (2 * quad + 1) * pace);
        };
        dispatch!(isa, simd => self.multiply_floats(simd, merge, fetch));
    }

    /// The same tile over a part of its `depth`, in panels of this `width`.
    #[inline(always)]
    pub fn part<'p>(
        &'p mut self,
        depth: Range<usize>,
        width: usize,
        upcoming: &'p [Upcoming; ROWS],
    ) -> Tile<'p> {
        Tile {
            inputs: self.inputs.map(|row| &row[depth.clone()]),
            upcoming,
            panel: &self.panel[depth.start * width..],
            cols: self.cols,
            sums: self.sums,
            stride: self.stride,
        }
    }

    #[inline(always)]
    fn multiply_floats<S: Simd>(&mut self, simd: S, merge: Merge<'_>, fetch: impl Fn(usize)) {
        self.run(
            simd,
            [0.0; ROWS],
            fetch,
            #[inline(always)]
            |sums, weights, inputs| simd.mul_add(weights, inputs, sums),
            #[inline(always)]
            |_, _, sums| sums,
            merge,
        );
    }

    /// Each row's sums begin at its `start`, grow by `step(sums, weights, inputs)`, and are merged
    /// as `finish(row, col, sums)`. `fetch(quad)` is called before every four steps.
    #[inline(always)]
    fn run<S: Simd>(
        &mut self,
        simd: S,
        start: [f32; ROWS],
        fetch: impl Fn(usize),
        step: impl Fn(S::Floats, S::Floats, S::Floats) -> S::Floats,
        finish: impl Fn(usize, usize, S::Floats) -> S::Floats,
        merge: Merge<'_>,
    ) {
        // Each width is a large function, so `const` keeps a set from compiling those that it never
        // runs.
        if const { S::PANEL == LINE && S::LANES == 4 } {
            self.run_vectors::<S, 4>(simd, start, fetch, step, finish, merge)
        } else if const { S::PANEL == LINE && S::LANES == 8 } {
            self.run_vectors::<S, 2>(simd, start, fetch, step, finish, merge)
        } else {
            match self.cols.next_multiple_of(LINE) / S::LANES {
                1 => self.run_vectors::<S, 1>(simd, start, fetch, step, finish, merge),
                2 => self.run_vectors::<S, 2>(simd, start, fetch, step, finish, merge),
                3 => self.run_vectors::<S, 3>(simd, start, fetch, step, finish, merge),
                _ => self.run_vectors::<S, 4>(simd, start, fetch, step, finish, merge),
            }
        }
    }

    #[inline(always)]
    #[allow(
        clippy::needless_range_loop,
        reason = "constant bounds are what keeps the sums in registers"
    )]
    fn run_vectors<S: Simd, const VECTORS: usize>(
        &mut self,
        simd: S,
        start: [f32; ROWS],
        fetch: impl Fn(usize),
        step: impl Fn(S::Floats, S::Floats, S::Floats) -> S::Floats,
        finish: impl Fn(usize, usize, S::Floats) -> S::Floats,
        merge: Merge<'_>,
    ) {
        let depth = self.inputs[0].len();
        let mut inputs = self.inputs;
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        each_row!(row => {
            inputs[row] = &inputs[row][..depth];
            sums[row] = [simd.splat(start[row]); VECTORS];
        });

        // One step along the depth.
        macro_rules! advance {
            ($weights:expr, $row:ident => $input:expr) => {
                each_row!($row => for vector in 0..VECTORS {
                    let weights = simd.load(&$weights[vector * S::LANES..]);
                    sums[$row][vector] = step(sums[$row][vector], weights, simd.splat($input));
                })
            };
        }

        // Four steps at a time, or AVX2's short ones would spend a fifth of their instructions on
        // the loop.
        let panel = &self.panel[..depth * S::PANEL];
        let quads = depth / 4;
        let near_the_end = quads.saturating_sub(LINE).next_multiple_of(LINE / 4);
        let mut fours = [inputs[0].as_chunks::<4>().0; ROWS];
        each_row!(row => fours[row] = &inputs[row].as_chunks().0[..quads]);
        for (quad, weights) in (0..quads).zip(panel.chunks_exact(4 * S::PANEL)) {
            fetch(quad);
            if quad % (LINE / 4) == 0 {
                if 4 * quad < self.upcoming[0].floats {
                    each_row!(row => self.upcoming[row].fetch(4 * quad));
                }
                if quad == near_the_end {
                    // Any earlier, and the panel would push them out of the L1 cache again.
                    each_row!(row => prefetch_near(self.sums, row * self.stride, VECTORS * S::LANES));
                }
            }
            unrolled!(k in 0 1 2 3 => advance!(weights[k * S::PANEL..], row => fours[row][quad][k]));
        }
        for k in 4 * quads..depth {
            advance!(panel[k * S::PANEL..][..S::PANEL], row => inputs[row][k]);
        }

        merge.apply::<S, VECTORS>(
            simd,
            self.sums,
            self.stride,
            #[inline(always)]
            |row, vector| finish(row, vector * S::LANES, sums[row][vector]),
        );
    }
}

impl IntKernel for IntTile<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S, dot: impl Fn(S::Floats, S::Floats, S::Floats) -> S::Floats) {
        let row_scales = &self.row_scales[..ROWS];
        let col_scales = &self.col_scales[..S::PANEL];
        self.tile.run(
            simd,
            *self.starts,
            |_| (),
            dot,
            #[inline(always)]
            |row, col, sums| {
                let scale = simd.mul(simd.splat(row_scales[row]), simd.load(&col_scales[col..]));
                simd.mul(simd.convert_ints(sums), scale)
            },
            self.merge,
        );
    }
}

/// Transposes [`LINE`] rows of `cols` values, which may be rounded up to whole lines.
pub fn transpose(
    isa: Isa,
    from: &[f32],
    from_stride: usize,
    cols: usize,
    to: &mut [f32],
    to_stride: usize,
) {
    dispatch!(isa, simd => transpose_squares(simd, from, from_stride, cols, to, to_stride));
}

#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "constant bounds are what keeps the square in registers"
)]
fn transpose_squares<S: Simd>(
    simd: S,
    from: &[f32],
    from_stride: usize,
    cols: usize,
    to: &mut [f32],
    to_stride: usize,
) {
    for col in (0..cols).step_by(S::LANES) {
        for row in (0..LINE).step_by(S::LANES) {
            let mut square = [simd.splat(0.0); LINE];
            simd.load_strided(
                &from[row * from_stride + col..],
                from_stride,
                &mut square[..S::LANES],
            );
            // A perfect shuffle rotates the bits of a value's index by one, so log₂ of them swap
            // row and column.
            for _ in 0..S::LANES.ilog2() {
                let before = square;
                for i in 0..S::LANES / 2 {
                    [square[2 * i], square[2 * i + 1]] =
                        simd.interleave(before[i], before[i + S::LANES / 2]);
                }
            }
            simd.store_strided(
                &square[..S::LANES],
                &mut to[col * to_stride + row..],
                to_stride,
            );
        }
    }
}
