//! Tiles one above another, which share a panel. Attention's matmuls are made of these.

use super::rows::Rows;
use super::simd::{Isa, Upcoming};
use super::tile::{IntTile, Merge, ROWS, Tile, strip};

/// As a [`Tile`], with any number of rows.
pub struct TileColumn<'a> {
    pub inputs: Rows<'a>,
    /// One of these is fetched for each row of the inputs.
    pub upcoming: Option<Rows<'a>>,
    pub panel: &'a [f32],
    pub cols: usize,
    /// `[rows, PANEL]`, in whole tiles.
    pub sums: &'a mut [f32],
    pub merge: Merge<'a>,
}

impl TileColumn<'_> {
    pub fn multiply(self, isa: Isa) {
        let merge = self.merge;
        self.each_tile(isa.panel(), |_, tile| tile.multiply(isa, merge));
    }

    pub fn multiply_shorts(self, isa: Isa, row_scales: &[f32], col_scales: &[f32]) {
        let merge = self.merge;
        self.each_tile(isa.panel(), |first, tile| {
            isa.run_shorts(IntTile {
                tile,
                starts: &[0.0; ROWS],
                row_scales: &row_scales[first..],
                col_scales,
                merge,
            })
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
