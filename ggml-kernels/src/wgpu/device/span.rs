//! Rectangles of buffers, as kernels take them.

use std::ops::Range;

use crate::wgpu::plan::layout::CELL;

/// It is counted in the values of whatever type the kernel reads it as.
#[derive(Clone)]
pub struct Span {
    pub buffer: wgpu::Buffer,
    pub offset: usize,
    pub stride: usize,
    pub rows: usize,
    pub cols: usize,
}

impl Span {
    /// From the start of `buffer`, with no gap between the rows.
    pub fn dense(buffer: &wgpu::Buffer, rows: usize, cols: usize) -> Self {
        Self {
            buffer: buffer.clone(),
            offset: 0,
            stride: cols,
            rows,
            cols,
        }
    }

    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        Self {
            offset: self.offset + rows.start * self.stride,
            rows: rows.len(),
            ..self.clone()
        }
    }

    pub fn slice_cols(&self, cols: Range<usize>) -> Self {
        Self {
            offset: self.offset + cols.start,
            cols: cols.len(),
            ..self.clone()
        }
    }

    /// Whether its rows are whole cells of the buffer.
    pub fn is_aligned(&self) -> bool {
        let stride = if self.rows > 1 { self.stride } else { 0 };
        [self.offset, stride, self.cols]
            .iter()
            .all(|len| len.is_multiple_of(CELL))
    }

    pub fn cells(&self) -> usize {
        self.rows * self.cols.div_ceil(CELL)
    }
}

/// Where a result goes. See `target.wgsl`.
#[derive(Clone)]
pub struct Target {
    pub span: Span,
    pub gate: Option<Span>,
    pub residual: bool,
}

impl Target {
    pub fn replacing(span: Span) -> Self {
        Self {
            span,
            gate: None,
            residual: false,
        }
    }

    pub fn adding_to(span: Span) -> Self {
        Self {
            residual: true,
            ..Self::replacing(span)
        }
    }

    pub fn slice_cols(&self, cols: Range<usize>) -> Self {
        Self {
            span: self.span.slice_cols(cols.clone()),
            gate: self.gate.as_ref().map(|gate| gate.slice_cols(cols)),
            residual: self.residual,
        }
    }
}
