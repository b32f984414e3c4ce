//! Tiles one above another, which share a panel. Attention's matmuls are made of these.

use super::rows::Rows;
use super::simd::{IntKernel, Isa, Simd, Upcoming};
use super::tile::{IntTile, Merge, ROWS, Tile, strip};

/// As a [`Tile`], with any number of rows.
pub struct Stack<'a> {
    pub inputs: Rows<'a>,
    /// One of these is fetched for each row of the inputs.
    pub upcoming: Option<Rows<'a>>,
    pub panel: &'a [f32],
    pub cols: usize,
    /// `[rows, PANEL]`, in whole tiles.
    pub sums: &'a mut [f32],
    pub merge: Merge<'a>,
}

impl<'a> Stack<'a> {
    pub fn multiply(self, isa: Isa) {
        let merge = self.merge;
        self.each_tile(isa.panel(), |_, tile| tile.multiply(isa, merge));
    }

    pub fn multiply_shorts(self, isa: Isa, row_scales: &'a [f32], col_scales: &'a [f32]) {
        isa.run_shorts(IntStack {
            stack: self,
            row_scales,
            col_scales,
        });
    }

    /// Calls `multiply` with each tile's first row, and the tile.
    #[inline(always)]
    fn each_tile(self, stride: usize, multiply: impl Fn(usize, &mut Tile<'_>)) {
        for first in (0..self.inputs.count).step_by(ROWS) {
            let upcoming = match self.upcoming {
                Some(rows) => strip(first, rows.count, |row| rows.upcoming(row)),
                None => [Upcoming::NOTHING; ROWS],
            };
            let tile = &mut Tile {
                inputs: strip(first, self.inputs.count, |row| self.inputs.row(row)),
                upcoming: &upcoming,
                panel: self.panel,
                cols: self.cols,
                sums: &mut self.sums[first * stride..],
                stride,
            };
            multiply(first, tile);
        }
    }
}

/// Its tiles are so short that a call for each would show.
struct IntStack<'a> {
    stack: Stack<'a>,
    row_scales: &'a [f32],
    col_scales: &'a [f32],
}

impl IntKernel for IntStack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S, dot: impl Fn(S::Floats, S::Floats, S::Floats) -> S::Floats) {
        let merge = self.stack.merge;
        self.stack.each_tile(
            S::PANEL,
            #[inline(always)]
            |first, tile| {
                let tile = IntTile {
                    tile,
                    starts: &[0.0; ROWS],
                    row_scales: &self.row_scales[first..],
                    col_scales: self.col_scales,
                    merge,
                };
                tile.run(
                    simd,
                    #[inline(always)]
                    |sums, weights, inputs| dot(sums, weights, inputs),
                );
            },
        );
    }
}
