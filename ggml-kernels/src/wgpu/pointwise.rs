//! The kernels that take each cell by itself.

use super::device::launch::{Cost, Launch};
use super::device::recorder::Recorder;
use super::device::span::{Span, Target};
use super::plan::layout::{CELL, Scratch, absmax_scratch};
use super::shaders::catalog::{self, ABSMAX_CELLS, CELL_THREADS};
use crate::{Activation, Result};

/// `factor · activation(x) · times`.
pub struct Formula {
    pub x: Span,
    pub activation: Activation,
    pub factor: f32,
    pub times: Option<Span>,
}

impl Recorder<'_> {
    /// Runs a kernel that includes `cells.wgsl` on each cell of `span`.
    pub fn run_on_cells(&mut self, launch: Launch, span: &Span) -> Result<()> {
        self.run(
            launch,
            span.cells().div_ceil(CELL_THREADS),
            Cost::Moves(CELL * CELL_THREADS),
        )
    }

    pub fn map(&mut self, formula: &Formula, out: &Target) -> Result<()> {
        let launch = Launch::new(catalog::map(formula.activation))
            .tensor("x", &formula.x)
            .tensor("times", &formula.times)
            .float("factor", formula.factor)
            .target(out);
        self.run_on_cells(launch, &out.span)
    }

    /// A buffer with the bits of each tensor's largest magnitude, by which a kernel scales it into F16.
    pub fn absmax(&mut self, tensors: &[&Span]) -> Result<wgpu::Buffer> {
        const ITEM_CELLS: usize = ABSMAX_CELLS * CELL_THREADS;
        self.reserve(&[absmax_scratch()])?;
        let absmax = self.scratch(Scratch::Absmax);
        self.clear(&absmax);
        for (slot, &x) in tensors.iter().enumerate() {
            let launch = Launch::new(catalog::absmax(self.settings))
                .tensor("x", x)
                .buffer("absmax", &absmax)
                .number("slot", slot);
            self.run(
                launch,
                x.cells().div_ceil(ITEM_CELLS),
                Cost::Moves(CELL * ITEM_CELLS),
            )?;
        }
        Ok(absmax)
    }
}
