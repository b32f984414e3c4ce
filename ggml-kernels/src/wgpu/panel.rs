//! Rows of a matrix, or of activations, as a GEMM's operand.

use std::ops::Range;

use super::device::launch::{Cost, Launch};
use super::device::recorder::Recorder;
use super::device::span::Span;
use super::gemm::Rows;
use super::norm::RowNorm;
use super::plan::layout::{Scratch, whole_cells};
use super::plan::linear::Panels;
use super::plan::settings::Operand;
use super::shaders::catalog;
use super::update::DeviceUpdate;
use super::weights::{Adapted, PackedRows, Weights};
use crate::gpu::layout::ROTATION;
use crate::{Activation, Result};

/// What is done to rows of F32 before they are rounded.
pub struct Rounding<'a> {
    pub norm: Option<&'a RowNorm>,
    /// For int8, a factor for each column, and then the group of the rotation.
    pub boosts: Option<&'a Span>,
    pub rotation: usize,
}

/// A matrix that is being decoded, a panel at a time.
pub struct Decoding<'a> {
    pub weights: &'a Weights,
    pub adapted: &'a Adapted,
    pub plan: Panels,
    pub boosts: Option<Span>,
}

impl Launch {
    /// Writes codes and scales to `to`, from its row `first` on.
    fn rounding_to(self, to: &Rows, first: usize) -> Self {
        let scales = to.scales.as_ref().expect("rounded rows have scales");
        self.buffer("codes", &to.span.buffer)
            .buffer("scales", scales)
            .number("first_out_row", first)
            .number("depth", to.depth())
    }
}

impl Recorder<'_> {
    /// Rounds `x` to the rows of `to` from `first` on.
    pub fn round(
        &mut self,
        x: &Span,
        rounding: Rounding<'_>,
        to: &Rows,
        first: usize,
    ) -> Result<()> {
        let activation = rounding
            .norm
            .map_or(Activation::Identity, |norm| norm.activation);
        let shader = catalog::round(
            self.settings,
            to.operand,
            x.cols,
            rounding.rotation,
            activation,
        );
        let mut launch = Launch::new(shader)
            .tensor("x", x)
            .tensor("boosts", rounding.boosts)
            .rounding_to(to, first);
        if let Some(norm) = rounding.norm {
            launch = launch.row_norm(norm).number("is_normed", 1);
        }
        self.run(launch, x.rows, Cost::Moves(2 * to.depth()))
    }

    /// Decodes the matrix's `rows` to those of `panel` from `first` on.
    pub fn fill_panel(
        &mut self,
        decoding: &Decoding<'_>,
        rows: Range<usize>,
        panel: &Rows,
        first: usize,
    ) -> Result<()> {
        let updates = &decoding.adapted.on_device;
        for slab in &decoding.weights.slabs {
            let mut rest = rows.start.max(slab.first_row)..rows.end.min(slab.rows().end);
            // Each run has one update, or none.
            while !rest.is_empty() {
                let next_update = updates.iter().find(|update| update.rows.end > rest.start);
                let update = next_update.filter(|update| update.rows.start <= rest.start);
                let mut end = match update {
                    Some(update) => update.rows.end,
                    None => next_update.map_or(rest.end, |update| update.rows.start),
                };
                let is_turned_back = slab.packed.convrot_group().is_some()
                    && decoding.plan.stored_rotation.is_none();
                if update.is_some() || is_turned_back {
                    end = end.min(rest.start + decoding.plan.float_rows);
                }
                let own = rest.start..end.min(rest.end);
                let run = self.fetch(slab, own.clone())?;
                let adapting = update.map(|update| (update, own.start));
                self.fill_rows(
                    decoding,
                    &run,
                    adapting,
                    panel,
                    first + own.start - rows.start,
                )?;
                rest.start = own.end;
            }
        }
        Ok(())
    }

    /// `adapting` has the run's update, and the run's first row in its matrix.
    fn fill_rows(
        &mut self,
        decoding: &Decoding<'_>,
        run: &PackedRows,
        adapting: Option<(&DeviceUpdate, usize)>,
        panel: &Rows,
        first: usize,
    ) -> Result<()> {
        let rows = run.rows.len();
        let cols = decoding.weights.parts[0].cols();
        let is_rounded = panel.operand != Operand::F32;

        // One kernel does it all, unless something must happen to the decoded weights.
        let in_one_pass = if decoding.plan.stored_rotation.is_some() {
            Some(Launch::new(catalog::copy_codes()))
        } else if is_rounded && adapting.is_none() && run.rotation().is_none() {
            let shader = catalog::round_packed(self.settings, panel.operand, run.format());
            Some(Launch::new(shader).tensor("boosts", &decoding.boosts))
        } else {
            None
        };
        if let Some(launch) = in_one_pass {
            return self.run(
                launch.packed(run).rounding_to(panel, first),
                rows,
                Cost::Moves(panel.depth()),
            );
        }

        let floats = match is_rounded {
            true => Span::dense(&self.scratch(Scratch::Floats), rows, whole_cells(cols)),
            false => panel.span.slice_rows(first..first + rows),
        };
        self.decode(run, &floats)?;
        if let Some((update, first_row)) = adapting {
            self.merge(update, first_row, &floats.slice_cols(0..cols))?;
        }
        if is_rounded {
            let rounding = Rounding {
                norm: None,
                boosts: decoding.boosts.as_ref(),
                rotation: ROTATION,
            };
            self.round(&floats, rounding, panel, first)?;
        }
        Ok(())
    }
}
