//! The sums of one block, and the walk of its tiles over one step's panels.

use std::ops::Range;

use super::weight_rows::{Line, STEP};
use crate::cpu::layout::Layout;
use crate::cpu::shorts::MOST_SCALES;
use crate::cpu::simd::{Isa, LINE, Upcoming};
use crate::cpu::tile::{Merge, ROWS, Tile, strip};

/// A thread's scratch.
pub struct Scratch<T> {
    /// `[rows, stride]`.
    pub sums: T,
    /// What every row of sums starts as.
    pub biases: T,
    /// One step's weights: `[cols / PANEL, STEP, PANEL]`.
    pub panels: T,
    /// Of this step's integer weights: `[cols / PANEL, MOST_SCALES, PANEL]`.
    pub scales: T,
    /// [`LINE`] rows of weights on their way into a panel, and then any inputs that are rearranged.
    pub staging: T,
    /// Decoded weights on their way to being quantized, or multiplied by a few rows.
    pub span: T,
}

/// Takes a block's finished rows. It comes with the block's last matmul, which hands over each row
/// while that is still in the cache, and so spreads the writing of the output over its arithmetic.
#[derive(Clone, Copy)]
pub struct Finish<'a> {
    /// Takes a row's number and its sums.
    pub write: &'a dyn Fn(usize, &mut [f32]),
    /// For a row's number and a count from zero, a piece of the memory that `write` will fill. The
    /// last tiles before it fetch those.
    pub destination: &'a dyn Fn(usize, usize) -> Option<Upcoming>,
}

impl Finish<'_> {
    /// One `piece` of the destination of each row in the tile that starts at `first` of `rows`.
    fn for_tile(self, first: usize, rows: usize, piece: usize) -> Option<[Upcoming; ROWS]> {
        let of_first = (self.destination)(first, piece)?;
        let of_row = |row| (self.destination)(row, piece).unwrap_or(of_first);
        Some(strip(first, rows, of_row))
    }
}

/// The sums of one block, to which any number of matmuls can be added.
pub struct Block<'a> {
    pub(super) isa: Isa,
    pub(super) has_few_rows: bool,
    /// Whether a matmul has put anything in the sums.
    pub(super) is_started: bool,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) stride: usize,
    pub(super) scratch: Scratch<&'a mut [f32]>,
}

impl Block<'_> {
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Of one `row`, which must have been [started](Self::start_rows).
    pub fn sums(&mut self, row: usize) -> &mut [f32] {
        &mut self.scratch.sums[row * self.stride..][..self.cols]
    }

    /// Has each line of the panels filled.
    pub(super) fn pack(&mut self, fill: impl Fn(Line<'_>)) {
        let width = self.isa.panel();
        for first in (0..self.cols).step_by(LINE) {
            let panel = first / width;
            let col = first % width;
            fill(Line {
                isa: self.isa,
                cols: first..self.cols.min(first + LINE),
                panel: &mut self.scratch.panels[panel * STEP * width + col..],
                scales: &mut self.scratch.scales[panel * MOST_SCALES * width + col..],
                staging: self.scratch.staging,
                spare: self.scratch.span,
            });
        }
    }

    /// Calls `multiply` with each tile's `numbers(first row)`, its columns' scales, its
    /// operands and how to merge its results.
    pub(super) fn sweep<'i, T>(
        &mut self,
        layout: Layout,
        inputs: &dyn Fn(usize) -> &'i [f32],
        finish: Option<Finish<'_>>,
        numbers: impl Fn(usize) -> T,
        multiply: impl Fn(&T, &[f32], &mut Tile<'_>, Merge<'_>),
    ) {
        let panel = self.isa.panel();
        let all_sums = Upcoming::of(self.scratch.sums);
        let stride = self.stride;
        let sums_of = |row| all_sums.part(row * stride, stride);
        let mut next = strip(0, self.rows, inputs);
        for row in (0..self.rows).step_by(ROWS) {
            let current = next;
            next = strip(row + ROWS, self.rows, inputs);
            let next_inputs = next.map(Upcoming::of);
            let numbers = numbers(row);
            let current = layout.arrange(current, self.scratch.staging);
            for (index, col) in (0..self.cols).step_by(panel).enumerate() {
                // The tiles take turns to fetch what the rest of the sweep will want.
                let other = match (index, finish) {
                    (1, _) => Some(strip(row + ROWS, self.rows, sums_of)),
                    (2.., Some(finish)) => finish.for_tile(row, self.rows, index - 2),
                    _ => None,
                };
                let merge = match self.is_started {
                    true => Merge::Add,
                    false => Merge::Onto(&self.scratch.biases[col..]),
                };
                let tile = &mut Tile {
                    inputs: current,
                    upcoming: other.as_ref().unwrap_or(&next_inputs),
                    panel: &self.scratch.panels[col * STEP..],
                    cols: panel.min(self.cols - col),
                    sums: &mut self.scratch.sums[row * self.stride + col..],
                    stride: self.stride,
                };
                multiply(
                    &numbers,
                    &self.scratch.scales[col * MOST_SCALES..],
                    tile,
                    merge,
                );
            }
            self.finish_rows(row..self.rows.min(row + ROWS), finish);
        }
        self.is_started = true;
    }

    /// Sets `rows` to the biases, unless a matmul has been added.
    pub fn start_rows(&mut self, rows: Range<usize>) {
        if self.is_started {
            return;
        }
        let biases = &self.scratch.biases[..self.stride];
        for row in rows {
            self.scratch.sums[row * self.stride..][..self.stride].copy_from_slice(biases);
        }
    }

    pub(super) fn finish_rows(&mut self, rows: Range<usize>, finish: Option<Finish<'_>>) {
        let Some(finish) = finish else { return };
        for row in rows {
            (finish.write)(row, self.sums(row));
        }
    }
}
