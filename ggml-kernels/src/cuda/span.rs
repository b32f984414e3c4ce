//! Rectangles of device memory.

use std::ops::Range;

use super::arguments::Rows;
use super::driver::call::Address;
use crate::Element;
use crate::cuda_plan::layout::value_bytes;
use crate::gpu::layout::padded;

/// A view without its borrow. It must not outlive the operation that was given the view.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: Address,
    pub rows: usize,
    pub cols: usize,
    /// The values from one row to the next.
    pub stride: usize,
    pub element: Element,
}

impl Span {
    /// Rows that are padded to whole runs of eight, one after another.
    pub fn padded(address: Address, rows: usize, cols: usize, element: Element) -> Self {
        Self {
            address,
            rows,
            cols,
            stride: padded(cols),
            element,
        }
    }

    /// The bytes from one row to the next.
    pub fn pitch(self) -> usize {
        self.stride * value_bytes(self.element)
    }

    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        Self {
            address: self.address + (rows.start * self.pitch()) as u64,
            rows: rows.len(),
            ..self
        }
    }

    pub fn slice_cols(self, cols: Range<usize>) -> Self {
        let skipped_bytes = cols.start * value_bytes(self.element);
        Self {
            address: self.address + skipped_bytes as u64,
            cols: cols.len(),
            ..self
        }
    }

    /// One row, repeated.
    pub fn repeated(self, rows: usize) -> Self {
        Self {
            rows,
            stride: 0,
            ..self
        }
    }

    /// Whether kernels can move it 16 bytes at a time.
    pub fn is_aligned(self) -> bool {
        self.address.is_multiple_of(16)
            && self.pitch().is_multiple_of(16)
            && self.cols.is_multiple_of(8)
    }

    pub fn argument(self) -> Rows {
        Rows {
            data: self.address,
            stride: self.stride as i64,
            f32: i32::from(self.element == Element::F32),
        }
    }
}

/// An [`Output`](crate::Output) as spans.
#[derive(Clone, Copy)]
pub struct Target {
    pub span: Span,
    pub gate: Option<Span>,
    pub residual: bool,
}

impl From<Span> for Target {
    fn from(span: Span) -> Self {
        Self {
            span,
            gate: None,
            residual: false,
        }
    }
}
