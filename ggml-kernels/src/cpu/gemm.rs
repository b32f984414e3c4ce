//! The cache-blocked matmul behind linear layers and convolutions.
//!
//! The output is cut into *blocks* of about a thousand rows by a few hundred columns, one task
//! each. A task walks along the depth of the matmul. At each step it decodes that slice of its
//! columns' weights into panels, which then stay in the core's L2 cache while all of the block's
//! rows pass by them. So a weight is decoded once for a thousand uses, no decoded matrix ever
//! exists, and threads never wait for each other. Each sum is taken in the same order however the
//! output is cut, which makes results independent of the number of threads.

use std::ops::Range;

use super::layout::Layout;
use super::math::sum_pairs;
use super::quantize::{SPAN, copy_codes, quantize_span, quantized_span, spans};
use super::rows::Rows;
use super::shorts;
use super::simd::{IntRange, Isa, LINE, Upcoming, dispatch, prefetch_at};
use super::tile::{IntTile, Merge, ROWS, Tile, strip};
use super::workers::{Machine, carve};

/// The depth of a step: 512 floats, or a span of bytes. A multiple of every format's block.
pub const STEP: usize = SPAN / 4;
const _: () = assert!(shorts::SPAN == 2 * STEP);
/// One line longer than a step, so that the staged rows do not compete for the same cache sets.
const STAGING_STRIDE: usize = STEP + LINE;
/// Up to this many rows are multiplied by each row of weights as it is decoded, with no panels.
pub const FEW_ROWS: usize = 4;

/// The weights of a block, one row for each of its columns.
pub trait WeightRows {
    /// Writes the values of `row` that start at `start`. Both ends are on a boundary of the
    /// format's blocks.
    fn decode(&self, row: usize, start: usize, out: &mut [f32]);

    /// The dot product of all of `row` with `input`, if that can be had faster than by decoding it.
    fn dot(&self, _row: usize, _input: &[f32]) -> Option<f32> {
        None
    }

    /// The values `span` of `row` as signed bytes, and their scale, if they are stored with the
    /// rotation that the quantized inputs were given.
    fn stored_codes(&self, _row: usize, _span: Range<usize>) -> Option<(&[u8], f32)> {
        None
    }
}

impl<F: Fn(usize, usize, &mut [f32])> WeightRows for F {
    fn decode(&self, row: usize, start: usize, out: &mut [f32]) {
        self(row, start, out);
    }
}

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
            scales: part(self.block_cols),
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

/// A thread's scratch.
struct Scratch<T> {
    /// `[rows, stride]`.
    sums: T,
    /// What every row of sums starts as.
    biases: T,
    /// One step's weights: `[cols / PANEL, STEP, PANEL]`.
    panels: T,
    /// The scale of each column's integer weights in this step.
    scales: T,
    /// [`LINE`] rows of weights on their way into a panel, and then any inputs that are rearranged.
    staging: T,
    /// Decoded weights on their way to being quantized, or multiplied by a few rows.
    span: T,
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
    isa: Isa,
    has_few_rows: bool,
    /// Whether a matmul has put anything in the sums.
    is_started: bool,
    rows: usize,
    cols: usize,
    stride: usize,
    scratch: Scratch<&'a mut [f32]>,
}

/// What the quantized inputs of a tile's rows come with.
struct RowNumbers {
    scales: [f32; ROWS],
    starts: [f32; ROWS],
}

impl Block<'_> {
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Of one `row`, which must have been [started](Self::start_rows).
    pub fn sums(&mut self, row: usize) -> &mut [f32] {
        &mut self.scratch.sums[row * self.stride..][..self.cols]
    }

    /// Adds `inputs · weightsᵀ`, where `inputs(row)` has `depth` values, of which there is at least
    /// one.
    pub fn add_matmul<'i>(
        &mut self,
        depth: usize,
        inputs: &dyn Fn(usize) -> &'i [f32],
        weights: &dyn WeightRows,
        finish: Option<Finish<'_>>,
    ) {
        if self.has_few_rows {
            self.start_rows(0..self.rows);
            self.is_started = true;
            self.add_dot_products(depth, inputs, weights);
            return self.finish_rows(0..self.rows, finish);
        }
        let isa = self.isa;
        let layout = Layout::Lanes(isa);
        for start in (0..depth).step_by(STEP) {
            let step = start..depth.min(start + STEP);
            self.pack(layout, step.len(), |col, staged, _| {
                weights.decode(col, start, staged);
                1.0
            });
            let inputs = |row| &inputs(row)[step.clone()];
            let finish = finish.filter(|_| step.end == depth);
            self.sweep(
                layout,
                &inputs,
                finish,
                |_| (),
                |(), _, tile, merge| tile.multiply(isa, merge),
            );
        }
    }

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
            self.pack(layout, span.len() / 4, |col, staged, spare| {
                if let Some((codes, scale)) = weights.stored_codes(col, span.clone()) {
                    copy_codes(isa, range, codes, staged);
                    return scale;
                }
                let decoded = &mut spare[..span.len()];
                weights.decode(col, span.start, decoded);
                quantize_span(isa, range, decoded, staged)
            });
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

    /// Adds `inputs · weightsᵀ` in 16-bit integers, where each row of `inputs` is `depth` values
    /// after [`shorts::round_inputs`].
    pub fn add_short_matmul(
        &mut self,
        depth: usize,
        inputs: Rows<'_>,
        weights: &dyn WeightRows,
        finish: Option<Finish<'_>>,
    ) {
        let isa = self.isa;
        let layout = Layout::Lanes(isa);
        let rows = self.rows;
        for (index, start) in (0..depth).step_by(shorts::SPAN).enumerate() {
            let span = start..depth.min(start + shorts::SPAN);
            self.pack(layout, span.len() / 2, |col, staged, spare| {
                let decoded = &mut spare[..span.len()];
                weights.decode(col, start, decoded);
                shorts::round_span(isa, decoded, staged)
            });
            let codes = |row| &inputs.row(row)[span.start / 2..span.end / 2];
            let scales = |first| {
                fetch_next_tile(inputs, first, depth / 2 + index);
                strip(first, rows, |row| inputs.row(row)[depth / 2 + index])
            };
            let multiply = |row_scales: &[f32; ROWS],
                            col_scales: &[f32],
                            tile: &mut Tile<'_>,
                            merge: Merge<'_>| {
                isa.run_shorts(IntTile {
                    tile,
                    starts: &[0.0; ROWS],
                    row_scales,
                    col_scales,
                    merge,
                })
            };
            let finish = finish.filter(|_| span.end == depth);
            self.sweep(layout, &codes, finish, scales, multiply);
        }
    }

    /// Fills the panels with `len` floats a column. `stage(col, staged, spare)` writes those and
    /// returns their scale.
    fn pack(
        &mut self,
        layout: Layout,
        len: usize,
        stage: impl Fn(usize, &mut [f32], &mut [f32]) -> f32,
    ) {
        let panel = self.isa.panel();
        for first in (0..self.cols).step_by(LINE) {
            for (col, staged) in
                (first..).zip(self.scratch.staging.chunks_exact_mut(STAGING_STRIDE))
            {
                if col < self.cols {
                    self.scratch.scales[col] = stage(col, &mut staged[..len], self.scratch.span);
                } else {
                    // Unwanted columns are computed too, and stale subnormals in them would be
                    // slow.
                    staged[..len].fill(0.0);
                    self.scratch.scales[col] = 0.0;
                }
            }
            let to = &mut self.scratch.panels[first / panel * STEP * panel + first % panel..];
            layout.fill_panel(self.scratch.staging, STAGING_STRIDE, len, to);
        }
    }

    /// Calls `multiply` with each tile's `numbers(first row)`, its columns' scales, its
    /// operands and how to merge its results.
    fn sweep<'i, T>(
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
                multiply(&numbers, &self.scratch.scales[col..], tile, merge);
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

    fn finish_rows(&mut self, rows: Range<usize>, finish: Option<Finish<'_>>) {
        let Some(finish) = finish else { return };
        for row in rows {
            (finish.write)(row, self.sums(row));
        }
    }

    fn add_dot_products<'i>(
        &mut self,
        depth: usize,
        inputs: &dyn Fn(usize) -> &'i [f32],
        weights: &dyn WeightRows,
    ) {
        for col in 0..self.cols {
            if self.rows == 1
                && let Some(product) = weights.dot(col, inputs(0))
            {
                self.scratch.sums[col] += product;
                continue;
            }
            for start in (0..depth).step_by(SPAN) {
                let decoded = &mut self.scratch.span[..SPAN.min(depth - start)];
                weights.decode(col, start, decoded);
                for row in 0..self.rows {
                    let input = &inputs(row)[start..];
                    self.scratch.sums[row * self.stride + col] +=
                        dispatch!(self.isa, _ => sum_pairs(decoded, input, |a, b| a * b));
                }
            }
        }
    }
}

/// Fetches column `col` of `inputs` for the tile after the one that starts at `first`.
fn fetch_next_tile(inputs: Rows<'_>, first: usize, col: usize) {
    for row in first + ROWS..first + 2 * ROWS {
        prefetch_at(inputs.values, row * inputs.stride + col);
    }
}
