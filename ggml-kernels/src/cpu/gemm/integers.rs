//! A block's matmuls in integers of 8 and of 16 bits.

use std::ops::Range;

use super::block::{Block, Finish};
use super::weight_rows::{Line, WeightRows};
use crate::cpu::layout::Layout;
use crate::cpu::quantize::{copy_codes, quantize_span, quantized_span, spans};
use crate::cpu::rows::Rows;
use crate::cpu::shorts::{self, MOST_SCALES};
use crate::cpu::simd::{IntRange, prefetch_at};
use crate::cpu::tile::{IntTile, Merge, ROWS, Tile, strip};

/// What the quantized inputs of a tile's rows come with.
struct RowNumbers {
    scales: [f32; ROWS],
    starts: [f32; ROWS],
}

impl Block<'_> {
    /// Adds `inputs · weightsᵀ` in 8-bit integers, where each row of `inputs` is `depth` quantized
    /// values.
    pub fn add_int_matmul(
        &mut self,
        range: IntRange,
        depth: usize,
        inputs: Rows<'_>,
        weights: &dyn WeightRows,
        finish: Option<Finish<'_>>,
    ) {
        let isa = self.isa;
        let layout = Layout::of_codes(isa);
        let rows = self.rows;
        for (index, span) in spans(depth).enumerate() {
            let stage = |col, staged: &mut [f32], spare: &mut [f32]| {
                if let Some((codes, scale)) = weights.stored_codes(col, span.clone()) {
                    copy_codes(isa, range, codes, staged);
                    return scale;
                }
                let decoded = &mut spare[..span.len()];
                weights.decode(col, span.start, decoded);
                quantize_span(isa, range, decoded, staged)
            };
            self.pack(|line| line.stage_rows(layout, span.len() / 4, stage));
            let input = |row| quantized_span(inputs.row(row), depth, index, &span);
            let numbers = |first| {
                fetch_next_tile(inputs, first, depth / 4 + 2 * index);
                RowNumbers {
                    scales: strip(first, rows, |row| input(row).scale),
                    starts: strip(first, rows, |row| input(row).start),
                }
            };
            let multiply = |numbers: &RowNumbers,
                            col_scales: &[f32],
                            tile: &mut Tile<'_>,
                            merge: Merge<'_>| {
                layout.multiply_codes(IntTile {
                    tile,
                    starts: &numbers.starts,
                    row_scales: &numbers.scales,
                    col_scales,
                    merge,
                })
            };
            let finish = finish.filter(|_| span.end == depth);
            self.sweep(layout, &|row| input(row).codes, finish, numbers, multiply);
        }
    }

    /// Adds `inputs · weightsᵀ` in 16-bit integers, with a scale for every `values_per_scale` values.
    /// Each row of `inputs` is `depth` values in [spans](shorts::span). `fill(line, span)` packs
    /// the weights.
    pub fn add_short_matmul(
        &mut self,
        depth: usize,
        values_per_scale: usize,
        inputs: Rows<'_>,
        fill: &dyn Fn(Line<'_>, Range<usize>),
        finish: Option<Finish<'_>>,
    ) {
        let isa = self.isa;
        let width = isa.panel();
        let rows = self.rows;
        for start in (0..depth).step_by(shorts::SPAN) {
            let span = start..depth.min(start + shorts::SPAN);
            self.pack(|line| fill(line, span.clone()));
            let input = |row| shorts::span(inputs.row(row), &span);
            let scales = |first| {
                let by_row = strip(first, rows, |row| input(row).scales);
                std::array::from_fn(|part| by_row.map(|scales| scales[part]))
            };
            let multiply = |row_scales: &[[f32; ROWS]; MOST_SCALES],
                            col_scales: &[f32],
                            tile: &mut Tile<'_>,
                            merge: Merge<'_>| {
                for (part, first) in (0..span.len()).step_by(values_per_scale).enumerate() {
                    let floats = first / 2..span.len().min(first + values_per_scale) / 2;
                    let upcoming = tile.upcoming.map(|row| row.skip(floats.start));
                    isa.run_shorts(IntTile {
                        tile: &mut tile.part(floats, width, &upcoming),
                        starts: &[0.0; ROWS],
                        row_scales: &row_scales[part],
                        col_scales: &col_scales[part * width..],
                        merge: if part == 0 { merge } else { Merge::Add },
                    });
                }
                // Some tiles fetch the next rows' codes, just before which their scales lie.
                tile.upcoming
                    .iter()
                    .for_each(|row| row.fetch_previous_line());
            };
            let finish = finish.filter(|_| span.end == depth);
            self.sweep(
                Layout::Transposed(isa),
                &|row| input(row).codes,
                finish,
                scales,
                multiply,
            );
        }
    }
}

/// Fetches column `col` of `inputs` for the tile after the one that starts at `first`.
fn fetch_next_tile(inputs: Rows<'_>, first: usize, col: usize) {
    for row in first + ROWS..first + 2 * ROWS {
        prefetch_at(inputs.values, row * inputs.stride + col);
    }
}
