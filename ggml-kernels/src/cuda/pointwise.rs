//! Element-wise operations.

use super::arguments::{self, Rows, activation_code};
use super::device::Device;
use super::driver::call::Address;
use super::span::{Span, Target};
use crate::gpu::layout::padded;
use crate::{Activation, Result};

const THREADS: usize = 256;

/// `factor · activation(x) · times`, added to the output if `residual`.
#[derive(Clone, Copy)]
pub struct Mapping {
    pub x: Span,
    pub activation: Activation,
    pub factor: f32,
    pub times: Option<Span>,
    pub residual: bool,
}

impl Mapping {
    pub fn copy(x: Span) -> Self {
        Self {
            x,
            activation: Activation::Identity,
            factor: 1.0,
            times: None,
            residual: false,
        }
    }
}

impl Device {
    pub fn map(&self, mapping: Mapping, out: Span) -> Result<()> {
        let Mapping { x, times, .. } = mapping;
        let aligned = x.is_aligned() && out.is_aligned() && times.is_none_or(Span::is_aligned);
        let (name, values_a_thread) = if aligned {
            ("map_eights", 8)
        } else {
            ("map_values", 1)
        };
        let map = arguments::Map {
            x: x.argument(),
            times: times.map_or_else(Rows::default, Span::argument),
            out: out.argument(),
            rows: out.rows as i64,
            cols: out.cols as i32,
            activation: activation_code(mapping.activation),
            factor: mapping.factor,
            residual: mapping.residual.into(),
        };
        let blocks = (out.rows * out.cols / values_a_thread).div_ceil(THREADS);
        let launch = self.launch_plain("pointwise", name, blocks, THREADS);
        // SAFETY: all three spans have the output's shape, and the wide kernel is chosen only if all are aligned.
        unsafe { launch.run(&[&map]) }
    }

    /// An epilogue as separate passes, for what a kernel cannot fuse. `sums` is overwritten.
    pub fn finish_unfused(
        &self,
        sums: Span,
        activation: Activation,
        gated: bool,
        out: Target,
    ) -> Result<()> {
        let cols = out.span.cols;
        let x = sums.slice_cols(0..cols);
        let times = gated.then(|| sums.slice_cols(cols..2 * cols));
        let mut last = Mapping {
            activation,
            times,
            ..Mapping::copy(x)
        };
        if let Some(gate) = out.gate {
            self.map(last, x)?;
            last = Mapping {
                times: Some(gate.repeated(x.rows)),
                ..Mapping::copy(x)
            };
        }
        last.residual = out.residual;
        self.map(last, out.span)
    }

    /// Writes the absmax of each of the aligned BF16 `operands`, as F32, to `out`. See `Bf16Scale` in `mma.cuh`.
    ///
    /// # Safety
    /// The main stream must be free to write four bytes for each operand at `out`.
    pub unsafe fn find_absmax(&self, operands: &[Span], out: Address) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.context.main.fill(out, 4 * operands.len(), 0) }?;
        for (x, out) in operands.iter().zip((out..).step_by(4)) {
            let cols = padded(x.cols);
            let enough_to_fill_the_gpu = 4 * self.settings.card.multiprocessors;
            let blocks = (x.rows * cols / 8)
                .div_ceil(THREADS)
                .min(enough_to_fill_the_gpu);
            let launch = self.launch_plain("pointwise", "absmax", blocks, THREADS);
            // SAFETY: the operand is aligned, and the caller vouches for `out`.
            unsafe { launch.run(&[&x.argument(), &(x.rows as i64), &(cols as i32), &out]) }?;
        }
        Ok(())
    }
}
