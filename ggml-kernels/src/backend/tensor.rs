//! Row-major `[rows, cols]` values on a device, and borrowed rectangles of them.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};

use super::Backend;
use crate::Result;
use crate::error::require;

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// The backend's working type: BF16 on CUDA, and F32 on the CPU and on wgpu.
    Activation,
    /// F32 on every backend: for norm weights, modulation, tables and the sampler's latent.
    F32,
}

/// Where a rectangle lies in a buffer, counted in values.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub offset: usize,
    pub rows: usize,
    pub cols: usize,
    /// From one row to the next. Zero in an operand whose one row is repeated.
    pub stride: usize,
    pub element: Element,
}

impl Layout {
    fn slice_rows(self, range: impl RangeBounds<usize>) -> Self {
        let range = within(range, self.rows);
        Self {
            offset: self.offset + range.start * self.stride,
            rows: range.len(),
            ..self
        }
    }

    fn slice_cols(self, range: impl RangeBounds<usize>) -> Self {
        let range = within(range, self.cols);
        Self {
            offset: self.offset + range.start,
            cols: range.len(),
            ..self
        }
    }

    fn reshape(self, rows: usize, cols: usize) -> Result<Self> {
        require!(
            self.rows <= 1 || self.stride == self.cols,
            "reshape",
            "the rows of {self} are not adjacent"
        );
        require!(
            rows.checked_mul(cols) == Some(self.rows * self.cols),
            "reshape",
            "{self} cannot be [{rows}, {cols}]"
        );
        Ok(Self {
            rows,
            cols,
            stride: cols,
            ..self
        })
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}, {}]", self.rows, self.cols)?;
        if self.element == Element::F32 {
            f.write_str(" F32")?;
        }
        Ok(())
    }
}

fn within(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end + 1,
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    assert!(
        start <= end && end <= len,
        "{start}..{end} is not within 0..{len}"
    );
    start..end
}

/// Values on a device: `[tokens, channels]`, or `[pixels, channels]` for an image. Dropping it
/// frees them.
pub struct Tensor<B: Backend> {
    pub(crate) buffer: B::Buffer,
    pub(crate) layout: Layout,
}

/// A rectangle of a [`Tensor`], to read. Slicing past its edge panics, as it does for a slice.
pub struct View<'a, B: Backend> {
    pub(crate) buffer: &'a B::Buffer,
    pub(crate) layout: Layout,
}

/// A rectangle of a [`Tensor`], to write. Slicing past its edge panics, as it does for a slice.
pub struct ViewMut<'a, B: Backend> {
    pub(crate) buffer: &'a mut B::Buffer,
    pub(crate) layout: Layout,
}

macro_rules! shape_accessors {
    ($($type:ty),+) => {$(
        impl<B: Backend> $type {
            /// The number of rows.
            pub fn rows(&self) -> usize {
                self.layout.rows
            }

            /// The number of values in a row.
            pub fn cols(&self) -> usize {
                self.layout.cols
            }

            /// How the values are stored.
            pub fn element(&self) -> Element {
                self.layout.element
            }

            /// The same values in another shape. The rows must be adjacent in memory.
            pub fn reshape(self, rows: usize, cols: usize) -> Result<Self> {
                Ok(Self { layout: self.layout.reshape(rows, cols)?, buffer: self.buffer })
            }
        }

        impl<B: Backend> fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.layout, f)
            }
        }
    )+};
}
shape_accessors!(Tensor<B>, View<'_, B>, ViewMut<'_, B>);

impl<B: Backend> Tensor<B> {
    /// All of it, to read.
    pub fn view(&self) -> View<'_, B> {
        View {
            buffer: &self.buffer,
            layout: self.layout,
        }
    }

    /// All of it, to write.
    pub fn view_mut(&mut self) -> ViewMut<'_, B> {
        ViewMut {
            buffer: &mut self.buffer,
            layout: self.layout,
        }
    }

    /// A range of rows, to read.
    pub fn slice_rows(&self, range: impl RangeBounds<usize>) -> View<'_, B> {
        self.view().slice_rows(range)
    }

    /// A range of columns, to read.
    pub fn slice_cols(&self, range: impl RangeBounds<usize>) -> View<'_, B> {
        self.view().slice_cols(range)
    }

    /// A range of rows, to write.
    pub fn slice_rows_mut(&mut self, range: impl RangeBounds<usize>) -> ViewMut<'_, B> {
        self.view_mut().slice_rows(range)
    }

    /// A range of columns, to write.
    pub fn slice_cols_mut(&mut self, range: impl RangeBounds<usize>) -> ViewMut<'_, B> {
        self.view_mut().slice_cols(range)
    }

    /// The columns in `N` equal ranges. It panics if they do not divide.
    pub fn chunks<const N: usize>(&self) -> [View<'_, B>; N] {
        self.view().chunks()
    }
}

impl<B: Backend> View<'_, B> {
    /// A range of rows.
    pub fn slice_rows(self, range: impl RangeBounds<usize>) -> Self {
        Self {
            layout: self.layout.slice_rows(range),
            ..self
        }
    }

    /// A range of columns.
    pub fn slice_cols(self, range: impl RangeBounds<usize>) -> Self {
        Self {
            layout: self.layout.slice_cols(range),
            ..self
        }
    }

    /// The columns in `N` equal ranges. It panics if they do not divide.
    pub fn chunks<const N: usize>(self) -> [Self; N] {
        assert!(
            self.cols().is_multiple_of(N),
            "{self:?} has no {N} equal ranges of columns"
        );
        let width = self.cols() / N;
        std::array::from_fn(|i| self.slice_cols(i * width..(i + 1) * width))
    }

    /// This view as an operand of `rows` × `cols`: as it is, or with its one row repeated.
    pub(crate) fn broadcast(
        self,
        operation: &'static str,
        rows: usize,
        cols: usize,
    ) -> Result<Self> {
        let fits = self.cols() == cols && (self.rows() == rows || self.rows() == 1);
        require!(
            fits,
            operation,
            "{self:?} is neither [{rows}, {cols}] nor one such row"
        );
        let stride = if self.rows() == rows {
            self.layout.stride
        } else {
            0
        };
        Ok(Self {
            layout: Layout {
                rows,
                stride,
                ..self.layout
            },
            ..self
        })
    }

    pub(crate) fn require_f32(
        self,
        operation: &'static str,
        what: &str,
        rows: usize,
        cols: usize,
    ) -> Result<()> {
        let fits = self.rows() == rows && self.cols() == cols && self.element() == Element::F32;
        require!(
            fits,
            operation,
            "the {what} is {self:?}, not [{rows}, {cols}] F32"
        );
        Ok(())
    }
}

impl<B: Backend> ViewMut<'_, B> {
    /// A range of rows.
    pub fn slice_rows(self, range: impl RangeBounds<usize>) -> Self {
        Self {
            layout: self.layout.slice_rows(range),
            ..self
        }
    }

    /// A range of columns.
    pub fn slice_cols(self, range: impl RangeBounds<usize>) -> Self {
        Self {
            layout: self.layout.slice_cols(range),
            ..self
        }
    }

    /// The same rectangle, to read.
    pub fn view(&self) -> View<'_, B> {
        View {
            buffer: self.buffer,
            layout: self.layout,
        }
    }

    /// The same rectangle for a shorter time, so that this view can be used again.
    pub fn view_mut(&mut self) -> ViewMut<'_, B> {
        ViewMut {
            buffer: self.buffer,
            layout: self.layout,
        }
    }
}

impl<B: Backend> Clone for View<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend> Copy for View<'_, B> {}

impl<'a, B: Backend> From<&'a Tensor<B>> for View<'a, B> {
    fn from(tensor: &'a Tensor<B>) -> Self {
        tensor.view()
    }
}

impl<'a, B: Backend> From<&'a mut Tensor<B>> for ViewMut<'a, B> {
    fn from(tensor: &'a mut Tensor<B>) -> Self {
        tensor.view_mut()
    }
}
