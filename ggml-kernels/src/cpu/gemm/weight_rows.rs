//! Where a block's weights come from, and how they reach its panels.

use std::ops::Range;

use crate::cpu::lanes::{self, Coded, Lanes};
use crate::cpu::layout::Layout;
use crate::cpu::quantize::SPAN;
use crate::cpu::shorts;
use crate::cpu::simd::{Isa, LINE, dispatch};

/// The depth of a step: 512 floats, or a span of bytes. A multiple of every format's block.
pub const STEP: usize = SPAN / 4;
const _: () = assert!(shorts::SPAN == 2 * STEP);
/// One line longer than a step, so that the staged rows do not compete for the same cache sets.
pub const STAGING_STRIDE: usize = STEP + LINE;
// The most that goes through lanes at once is a span of shorts, or a step of two terms.
const _: () = assert!(Lanes::scratch(2 * STEP) <= LINE * STAGING_STRIDE);

/// The weights of a block, one row for each of its columns.
pub trait WeightRows {
    /// Writes the values of `row` that start at `start`. Both ends are on a boundary of the
    /// format's blocks.
    fn decode(&self, row: usize, start: usize, out: &mut [f32]);

    /// The values `span` of the [`LINE`] rows from `first`, if their stored codes are all there is
    /// to them.
    fn coded(&self, _first: usize, _span: Range<usize>) -> Option<Coded<'_>> {
        None
    }

    /// Fills `line` with the values `span` of its columns, as floats.
    fn fill(&self, line: Line<'_>, span: Range<usize>) {
        let Some(coded) = line.coded(self, span.clone()) else {
            return line.decode_rows(self, span);
        };
        let Line {
            isa,
            panel,
            mut staging,
            ..
        } = line;
        let lanes = Lanes::new(isa, &coded, &mut staging);
        dispatch!(isa, simd => lanes::join(
            simd,
            [lanes.starting_at(0)],
            span.len(),
            panel,
            #[inline(always)]
            |_, [value]| value,
        ));
    }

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

/// The place of [`LINE`] columns in a panel, which is to be filled.
pub struct Line<'a> {
    pub isa: Isa,
    /// Of the block. There are fewer than a line of them at its edge.
    pub cols: Range<usize>,
    /// `[STEP, PANEL]`, from the first of the columns on.
    pub panel: &'a mut [f32],
    /// Of integer weights: `[MOST_SCALES, PANEL]`, likewise.
    pub scales: &'a mut [f32],
    /// `[LINE, STAGING_STRIDE]`.
    pub staging: &'a mut [f32],
    /// Room for one decoded span.
    pub spare: &'a mut [f32],
}

impl Line<'_> {
    pub fn is_whole(&self) -> bool {
        self.cols.len() == LINE
    }

    /// The values `span` of its columns, if they can go the quick way, by [`lanes`].
    pub fn coded<'w>(
        &self,
        weights: &'w (impl WeightRows + ?Sized),
        span: Range<usize>,
    ) -> Option<Coded<'w>> {
        if !self.is_whole() {
            return None;
        }
        weights.coded(self.cols.start, span)
    }

    /// [`WeightRows::fill`] the way that is open to any weights.
    pub fn decode_rows(self, weights: &(impl WeightRows + ?Sized), span: Range<usize>) {
        let layout = Layout::Transposed(self.isa);
        self.stage_rows(layout, span.len(), |col, staged, _| {
            weights.decode(col, span.start, staged);
            1.0
        });
    }

    /// Fills it with the values `span` of `weights` as 16-bit integers, with one scale a column.
    pub fn round_to_shorts(mut self, weights: &dyn WeightRows, span: Range<usize>) {
        let isa = self.isa;
        if let Some(coded) = self.coded(weights, span.clone()) {
            let lanes = Lanes::new(isa, &coded, &mut self.staging);
            return shorts::round_line(isa, &lanes, self.panel, self.scales);
        }
        self.stage_rows(
            Layout::Transposed(isa),
            span.len() / 2,
            |col, staged, spare| {
                let decoded = &mut spare[..span.len()];
                weights.decode(col, span.start, decoded);
                shorts::round_span(isa, decoded, staged)
            },
        );
    }

    /// Fills it with `len` floats a column. `stage(col, staged, spare)` writes those and returns
    /// their scale.
    pub fn stage_rows(
        self,
        layout: Layout,
        len: usize,
        stage: impl Fn(usize, &mut [f32], &mut [f32]) -> f32,
    ) {
        let rows = self
            .staging
            .chunks_exact_mut(STAGING_STRIDE)
            .zip(self.scales);
        for (col, (staged, scale)) in (self.cols.start..).zip(rows) {
            if col < self.cols.end {
                *scale = stage(col, &mut staged[..len], self.spare);
            } else {
                // Unwanted columns are computed too, and stale subnormals in them would be slow.
                staged[..len].fill(0.0);
                *scale = 0.0;
            }
        }
        layout.fill_panel(self.staging, STAGING_STRIDE, len, self.panel);
    }
}
