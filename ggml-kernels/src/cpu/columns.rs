//! The columns of one block of a linear layer: where their weights come from, and where their
//! results go.

use std::ops::Range;

use super::gemm::WeightRows;
use super::lanes::Coded;
use super::math::{activate, combine};
use super::rows::{SharedRows, Store};
use super::simd::{Isa, LINE, Upcoming, dispatch};
use super::weights::Adapted;
use crate::{Activation, Format, Precision};

/// The rows of the matrix that make a block's columns: `wanted`, then perhaps the same rows of the
/// second half. A gated layer needs both halves, and so does Strassen's method.
pub struct Columns<'a> {
    pub isa: Isa,
    pub matrix: &'a Adapted,
    pub digits: Option<Precision>,
    pub has_stored_codes: bool,
    pub wanted: Range<usize>,
    /// The row at which that starts.
    pub second_half: Option<usize>,
}

impl Columns<'_> {
    pub fn count(&self) -> usize {
        match self.second_half {
            Some(_) => 2 * self.wanted.len(),
            None => self.wanted.len(),
        }
    }

    pub fn matrix_row(&self, col: usize) -> usize {
        match self.second_half.zip(col.checked_sub(self.wanted.len())) {
            Some((second_half, col)) => second_half + self.wanted.start + col,
            None => self.wanted.start + col,
        }
    }

    /// The format of column `col`, and the bytes of its `values`.
    pub fn stored(&self, col: usize, values: Range<usize>) -> (Format, &[u8]) {
        self.matrix.stored(self.matrix_row(col), values)
    }

    /// The matrix's rows in the block's first `half` or its second.
    pub fn matrix_rows(&self, half: usize) -> Range<usize> {
        let first = self.matrix_row(half * self.wanted.len());
        first..first + self.wanted.len()
    }
}

impl WeightRows for Columns<'_> {
    fn decode(&self, col: usize, start: usize, out: &mut [f32]) {
        self.matrix
            .decode(self.isa, self.matrix_row(col), start, out);
    }

    fn coded(&self, first: usize, span: Range<usize>) -> Option<Coded<'_>> {
        // Which rows share a line would otherwise depend on the blocks, and so on the threads.
        match self.second_half {
            Some(row) if !row.is_multiple_of(LINE) => None,
            _ => self.matrix.coded(self.matrix_row(first), span),
        }
    }

    fn dot(&self, col: usize, input: &[f32]) -> Option<f32> {
        self.matrix
            .dot(self.isa, self.matrix_row(col), input, self.digits)
    }

    fn stored_codes(&self, col: usize, span: Range<usize>) -> Option<(&[u8], f32)> {
        self.has_stored_codes
            .then(|| self.matrix.stored_codes(self.matrix_row(col), span))
    }
}

/// What becomes of a layer's finished sums.
pub struct Epilogue<'a> {
    pub activation: Activation,
    pub gated: bool,
    pub store: Store<'a>,
    pub out: SharedRows<'a>,
}

impl Epilogue<'_> {
    /// Finishes the `sums` of one `token` in `columns`.
    pub fn write(&self, columns: &Columns<'_>, token: usize, mut sums: &mut [f32]) {
        let isa = columns.isa;
        let width = columns.wanted.len();
        if self.gated {
            let (gates, values) = sums.split_at_mut(width);
            activate(isa, self.activation, gates);
            dispatch!(isa, _ => combine(gates, values, |gate, value| gate * value));
            sums = gates;
        } else {
            activate(isa, self.activation, sums);
        }
        self.out.write(token, |out| {
            for (half, results) in sums.chunks_exact(width).enumerate() {
                let first = columns.matrix_rows(half).start;
                self.store.put(isa, results, out, first);
            }
        });
    }

    /// What [`Self::write`] will write for a `half` of the columns.
    pub fn destination(
        &self,
        columns: &Columns<'_>,
        token: usize,
        half: usize,
    ) -> Option<Upcoming> {
        let has_two = columns.second_half.is_some() && !self.gated;
        let is_written = half == 0 || (half == 1 && has_two);
        is_written.then(|| self.out.upcoming(token, columns.matrix_rows(half)))
    }
}
