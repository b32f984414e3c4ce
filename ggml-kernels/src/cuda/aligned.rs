//! Temporaries, and aligned stand-ins for the spans that kernels cannot move 16 bytes at a time.

use std::ops::Deref;

use super::device::Device;
use super::driver::call::Address;
use super::driver::memory::Allocation;
use super::pointwise::Mapping;
use super::span::Span;
use crate::cuda_plan::layout::padded_bytes;
use crate::gpu::layout::padded;
use crate::{Element, Result};

/// A span that starts on 16 bytes and has such a pitch, and whose rows may be read up to a multiple of eight values.
pub struct Aligned {
    span: Span,
    _memory: Option<Allocation>,
}

impl Deref for Aligned {
    type Target = Span;

    fn deref(&self) -> &Span {
        &self.span
    }
}

/// Kernels take 0 for an operand that is absent.
pub fn address_of(vector: &Option<Aligned>) -> Address {
    vector.as_ref().map_or(0, |vector| vector.address)
}

impl Device {
    /// A new span, whose values are unspecified and whose padding is zero.
    pub fn temporary(&self, rows: usize, cols: usize, element: Element) -> Result<Aligned> {
        self.new_span(rows, cols, element, cols != padded(cols))
    }

    pub fn zeroed_temporary(&self, rows: usize, cols: usize, element: Element) -> Result<Aligned> {
        self.new_span(rows, cols, element, true)
    }

    fn new_span(
        &self,
        rows: usize,
        cols: usize,
        element: Element,
        zeroed: bool,
    ) -> Result<Aligned> {
        let bytes = padded_bytes(rows, cols, element);
        let memory = self.allocate(bytes)?;
        if zeroed {
            memory.clear(bytes)?;
        }
        Ok(Aligned {
            span: Span::padded(memory.address, rows, cols, element),
            _memory: Some(memory),
        })
    }

    /// `span`, or a copy of it that is padded with zeros.
    pub fn aligned(&self, span: impl Into<Span>) -> Result<Aligned> {
        let span = span.into();
        if span.is_aligned() {
            return Ok(Aligned {
                span,
                _memory: None,
            });
        }
        let copy = self.temporary(span.rows, span.cols, span.element)?;
        self.map(Mapping::copy(span), *copy)?;
        Ok(copy)
    }

    pub fn aligned_vector(&self, vector: Option<impl Into<Span>>) -> Result<Option<Aligned>> {
        vector.map(|vector| self.aligned(vector)).transpose()
    }

    /// Lets `update` read and write `span`, or an aligned copy of it that is then copied back.
    pub fn update_aligned(
        &self,
        span: Span,
        update: impl FnOnce(Span) -> Result<()>,
    ) -> Result<()> {
        let stand_in = self.aligned(span)?;
        update(*stand_in)?;
        if span.is_aligned() {
            return Ok(());
        }
        self.map(Mapping::copy(*stand_in), span)
    }
}
