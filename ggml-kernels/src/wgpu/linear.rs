//! A Linear on packed weights.

use std::ops::Range;

use super::device::launch::{Cost, Launch};
use super::device::recorder::Recorder;
use super::device::span::{Span, Target};
use super::gemm::{Epilogue, Rows};
use super::norm::RowNorm;
use super::panel::{Decoding, Rounding};
use super::plan::layout::{Scratch, pieces, whole_cells};
use super::plan::linear::{LinearPlan, Panels};
use super::plan::settings::Operand;
use super::shaders::catalog::{self, Ending};
use super::weights::{Adapted, Weights};
use crate::backend::kernels::LinearWork;
use crate::gpu::layout::ROTATION;
use crate::gpu::threads::lock;
use crate::{Element, Result};

/// The outputs of one item of `finish.wgsl`.
const FINISHED_OUTPUTS: usize = 256;

/// All of a Linear but its weights.
pub struct Matmul {
    pub x: Span,
    pub element: Element,
    pub norm: Option<RowNorm>,
    pub bias: Option<Span>,
    pub ending: Ending,
    pub out: Target,
}

impl Matmul {
    /// The matrix's rows that are multiplied with those of `outputs`, if it is gated.
    fn up_rows(&self, outputs: &Range<usize>) -> Option<Range<usize>> {
        let half = self.out.span.cols;
        self.ending
            .gated
            .then(|| half + outputs.start..half + outputs.end)
    }

    fn epilogue(&self, outputs: Range<usize>) -> Epilogue {
        let bias_of = |rows| Some(self.bias.as_ref()?.slice_cols(rows));
        Epilogue {
            ending: self.ending,
            bias: bias_of(outputs.clone()),
            up_bias: self.up_rows(&outputs).and_then(bias_of),
            out: self.out.slice_cols(outputs),
        }
    }
}

impl Recorder<'_> {
    pub fn linear(&mut self, weights: &Weights, matmul: &Matmul) -> Result<()> {
        let adapted = lock(&weights.adapted).clone();
        let work = LinearWork {
            tokens: matmul.x.rows,
            element: matmul.element,
            parts: &weights.parts,
            placement: weights.placement,
            updates: &adapted.updates,
            normed: matmul.norm.is_some(),
            activation: matmul.ending.activation,
            gated: matmul.ending.gated,
        };
        let plan = LinearPlan::new(self.settings, work);
        self.reserve(&plan.scratch)?;
        match plan.panels {
            Some(panels) => self.multiply_by_panels(weights, &adapted, panels, matmul),
            None => self.multiply_few_tokens(weights, matmul),
        }
    }

    /// The input in F32, after any norm.
    fn float_input(&mut self, Matmul { x, norm, .. }: &Matmul) -> Result<Span> {
        let Some(norm) = norm else {
            return Ok(x.clone());
        };
        let normed = Span::dense(&self.scratch(Scratch::Input), x.rows, whole_cells(x.cols));
        self.norm(x, norm, &Target::replacing(normed.clone()))?;
        Ok(normed)
    }

    fn multiply_few_tokens(&mut self, weights: &Weights, matmul: &Matmul) -> Result<()> {
        let x = self.float_input(matmul)?;
        let rows = weights.slabs.last().map_or(0, |slab| slab.rows().end);
        let sums = Span::dense(&self.scratch(Scratch::Sums), x.rows, rows);
        for slab in &weights.slabs {
            let run = self.fetch(slab, slab.rows())?;
            let launch = Launch::new(catalog::few_tokens(self.settings, run.format()))
                .packed(&run)
                .tensor("x", &x)
                .buffer("sums", &sums.buffer)
                .number("first_output", slab.first_row)
                .number("outputs", rows);
            self.run(launch, run.rows.len(), Cost::Moves(x.cols))?;
        }

        let outputs = 0..matmul.out.span.cols;
        let items = x.rows * outputs.len().div_ceil(FINISHED_OUTPUTS);
        let launch = Launch::new(catalog::finish(matmul.ending))
            .tensor("sums", &sums.slice_cols(outputs.clone()))
            .tensor(
                "up_sums",
                &matmul.up_rows(&outputs).map(|rows| sums.slice_cols(rows)),
            )
            .epilogue(&matmul.epilogue(outputs));
        self.run(launch, items, Cost::Moves(FINISHED_OUTPUTS))
    }

    fn multiply_by_panels(
        &mut self,
        weights: &Weights,
        adapted: &Adapted,
        plan: Panels,
        matmul: &Matmul,
    ) -> Result<()> {
        let is_balanced = plan.operand == Operand::Int8 && plan.stored_rotation.is_none();
        let (boosts, reciprocals) = match weights.boosts(adapted).filter(|_| is_balanced) {
            Some([boosts, reciprocals]) => (Some(boosts), Some(reciprocals)),
            None => (None, None),
        };
        let x = if plan.operand == Operand::F32 {
            Rows::floats(self.float_input(matmul)?)
        } else {
            let rounded =
                self.scratch_rows(plan, matmul.x.rows, Scratch::Input, Scratch::TokenScales);
            let rounding = Rounding {
                norm: matmul.norm.as_ref(),
                boosts: reciprocals.as_ref(),
                rotation: plan.stored_rotation.unwrap_or(ROTATION),
            };
            self.round(&matmul.x, rounding, &rounded, 0)?;
            rounded
        };

        let decoding = Decoding {
            weights,
            adapted,
            plan,
            boosts,
        };
        for outputs in pieces(0..matmul.out.span.cols, plan.outputs) {
            // The up rows start at a whole cell of the rows' scales.
            let half = whole_cells(outputs.len());
            let up_rows = matmul.up_rows(&outputs);
            let rows = if up_rows.is_some() {
                2 * half
            } else {
                outputs.len()
            };
            let panel = self.scratch_rows(plan, rows, Scratch::Panel, Scratch::RowScales);
            self.fill_panel(&decoding, outputs.clone(), &panel, 0)?;
            if let Some(up_rows) = up_rows {
                self.fill_panel(&decoding, up_rows, &panel, half)?;
            }
            self.multiply(&x, &panel, &matmul.epilogue(outputs))?;
        }
        Ok(())
    }

    fn scratch_rows(&self, plan: Panels, rows: usize, values: Scratch, scales: Scratch) -> Rows {
        Rows {
            scales: (plan.operand != Operand::F32).then(|| self.scratch(scales)),
            ..Rows::dense(plan.operand, &self.scratch(values), rows, plan.depth)
        }
    }
}
