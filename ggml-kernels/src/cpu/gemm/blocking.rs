//! Cutting an output into blocks.

use std::ops::Range;

use super::block::{Block, Scratch};
use super::floats::FEW_ROWS;
use super::weight_rows::{STAGING_STRIDE, STEP};
use crate::cpu::quantize::SPAN;
use crate::cpu::shorts::MOST_SCALES;
use crate::cpu::simd::{Isa, LINE};
use crate::cpu::tile::ROWS;
use crate::cpu::workers::{Machine, carve};

/// How an output is cut into blocks.
#[derive(Clone, Copy)]
pub struct Blocking {
    isa: Isa,
    rows: usize,
    cols: usize,
    block_rows: usize,
    block_cols: usize,
}

impl Blocking {
    /// Blocks of at most `most_rows`, smaller where the threads would otherwise run out of them.
    pub fn new(machine: Machine, rows: usize, cols: usize, most_rows: usize) -> Self {
        Self::with_least_blocks(machine, rows, cols, most_rows, 4 * (machine.threads - 1))
    }

    /// As [`Self::new`], for weights that are dear to decode. Each further chunk of rows decodes them again, so rows are
    /// cut only to give every thread a block.
    pub fn with_long_blocks(machine: Machine, rows: usize, cols: usize, most_rows: usize) -> Self {
        Self::with_least_blocks(machine, rows, cols, most_rows, machine.threads)
    }

    /// Rows are cut further while there are fewer than `least_blocks`.
    fn with_least_blocks(
        machine: Machine,
        rows: usize,
        cols: usize,
        most_rows: usize,
        least_blocks: usize,
    ) -> Self {
        let isa = machine.isa;
        // A step's panels take 512 KB where there is AVX-512, which comes with 1 MB of L2 or more,
        // and else 256 KB.
        let mut block_cols = if isa.panel() > LINE { 256 } else { 128 };
        let mut row_chunks = rows.div_ceil(most_rows);
        let wanted_blocks = 4 * (machine.threads - 1);
        let blocks = |row_chunks: usize, block_cols| row_chunks * cols.div_ceil(block_cols);
        while block_cols > 64
            && (blocks(row_chunks, block_cols) < wanted_blocks || cols <= block_cols / 2)
        {
            block_cols /= 2;
        }
        while blocks(row_chunks, block_cols) < least_blocks && rows / row_chunks >= 192 {
            row_chunks *= 2;
        }
        Self {
            isa,
            rows,
            cols,
            block_rows: rows.div_ceil(row_chunks).next_multiple_of(ROWS),
            block_cols,
        }
    }

    /// For an output and blocks that are twice as large each way.
    pub fn doubled(self) -> Self {
        Self {
            isa: self.isa,
            rows: 2 * self.rows,
            cols: 2 * self.cols,
            block_rows: 2 * self.block_rows,
            block_cols: 2 * self.block_cols,
        }
    }

    /// The rows and columns of each block. Neighbours in this order read the same inputs.
    pub fn blocks(self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let cut = |len: usize, size: usize| {
            (0..len)
                .step_by(size)
                .map(move |start| start..len.min(start + size))
        };
        cut(self.rows, self.block_rows).flat_map(move |rows| {
            cut(self.cols, self.block_cols).map(move |cols| (rows.clone(), cols))
        })
    }

    /// The floats of scratch that a thread needs.
    pub fn scratch(self) -> usize {
        let mut total = 0;
        self.scratch_parts(|len| total += len.next_multiple_of(LINE));
        total
    }

    /// Makes each part from its length in floats.
    fn scratch_parts<T>(self, mut part: impl FnMut(usize) -> T) -> Scratch<T> {
        Scratch {
            sums: part(self.block_rows * self.block_cols),
            biases: part(self.block_cols),
            panels: part(STEP * self.block_cols),
            scales: part(MOST_SCALES * self.block_cols),
            staging: part(LINE * STAGING_STRIDE),
            span: part(SPAN),
        }
    }

    /// A block of `rows` × `cols` sums in `scratch`, each column starting at its `bias`.
    pub fn block(
        self,
        rows: usize,
        cols: usize,
        mut scratch: &mut [f32],
        bias: impl Fn(usize) -> f32,
    ) -> Block<'_> {
        let scratch = self.scratch_parts(|len| carve(&mut scratch, len));
        let stride = cols.next_multiple_of(LINE);
        for (col, sum) in scratch.biases[..stride].iter_mut().enumerate() {
            *sum = if col < cols { bias(col) } else { 0.0 };
        }
        Block {
            isa: self.isa,
            has_few_rows: self.rows <= FEW_ROWS,
            is_started: false,
            rows,
            cols,
            stride,
            scratch,
        }
    }
}
