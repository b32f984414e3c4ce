//! Norms of rows, of heads and of groups.

use super::device::launch::{Cost, Launch};
use super::device::recorder::Recorder;
use super::device::span::{Span, Target};
use super::plan::layout::{CELL, Runs, Scratch};
use super::shaders::catalog::{self, CELL_THREADS};
use crate::{Activation, Pairing, Result};

/// See [`Norm`](crate::Norm).
pub struct RowNorm {
    pub centered: bool,
    pub eps: f32,
    pub weight: Option<Span>,
    pub scale: Option<Span>,
    pub shift: Option<Span>,
    pub activation: Activation,
}

/// See [`Rope`](crate::Rope).
pub struct HeadTurn {
    pub head_size: usize,
    /// The norm's weight and its epsilon.
    pub norm: Option<(Span, f32)>,
    pub cosines: Option<Span>,
    pub sines: Option<Span>,
    pub pairing: Option<Pairing>,
}

/// See [`GroupNorm`](crate::GroupNorm).
pub struct ImageNorm {
    pub groups: usize,
    pub eps: f32,
    pub weight: Span,
    pub bias: Span,
    pub activation: Activation,
}

impl Launch {
    /// The operands of `normed.wgsl`, apart from `x`.
    pub fn row_norm(self, norm: &RowNorm) -> Self {
        self.tensor("weight", &norm.weight)
            .tensor("scale", &norm.scale)
            .tensor("shift", &norm.shift)
            .number("centered", norm.centered.into())
            .float("eps", norm.eps)
    }
}

impl Recorder<'_> {
    pub fn norm(&mut self, x: &Span, norm: &RowNorm, out: &Target) -> Result<()> {
        let shader = catalog::norm(self.settings, x.cols, norm.activation);
        let launch = Launch::new(shader)
            .tensor("x", x)
            .row_norm(norm)
            .target(out);
        self.run(launch, x.rows, Cost::Moves(2 * x.cols))
    }

    pub fn rope(&mut self, x: &Span, turn: &HeadTurn) -> Result<()> {
        let mut launch = Launch::new(catalog::rope())
            .tensor("x", x)
            .tensor("cosines", &turn.cosines)
            .tensor("sines", &turn.sines)
            .number("head_size", turn.head_size)
            .number(
                "half_split",
                (turn.pairing == Some(Pairing::HalfSplit)).into(),
            );
        if let Some((weight, eps)) = &turn.norm {
            launch = launch.tensor("weight", weight).float("eps", *eps);
        }
        self.run_on_cells(launch, x)
    }

    pub fn group_norm(&mut self, x: &Span, norm: &ImageNorm, out: &Span) -> Result<()> {
        let runs = Runs::new(x.rows, x.cols);
        self.reserve(&runs.scratch())?;
        let of_runs = Span::dense(&self.scratch(Scratch::Runs), 2 * runs.count, runs.pitch);
        let moments = Span::dense(&self.scratch(Scratch::Moments), 2, runs.pitch);
        let [sum_runs, join_runs, normalize] = catalog::group_norm(self.settings, norm.activation);

        let launch = Launch::new(sum_runs)
            .tensor("x", x)
            .tensor("runs", &of_runs)
            .number("run_pixels", runs.pixels);
        let threads = runs.count * runs.pitch / CELL;
        self.run(
            launch,
            threads.div_ceil(CELL_THREADS),
            Cost::Moves(runs.pixels * CELL * CELL_THREADS),
        )?;

        let group_width = x.cols / norm.groups;
        let launch = Launch::new(join_runs)
            .buffer("runs", &of_runs.buffer)
            .buffer("moments", &moments.buffer)
            .number("pitch", runs.pitch)
            .number("run_count", runs.count)
            .number("run_pixels", runs.pixels)
            .number("pixels", x.rows)
            .number("group_width", group_width)
            .float("eps", norm.eps);
        self.run(
            launch,
            norm.groups,
            Cost::Moves(2 * runs.count * group_width),
        )?;

        let launch = Launch::new(normalize)
            .tensor("x", x)
            .tensor("moments", &moments)
            .tensor("weight", &norm.weight)
            .tensor("bias", &norm.bias)
            .tensor("out", out);
        self.run_on_cells(launch, out)
    }
}
