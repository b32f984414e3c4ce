//! How a Linear on packed weights runs, and the scratch that it takes.

use super::layout::{CELL, Scratch, float_bytes, slabs, whole_cells};
use super::settings::{Operand, Settings};
use crate::backend::kernels::{LinearWork, Workspace};
use crate::gpu::layout::{PartLayout, is_rotated, stored_rotation};
use crate::{Element, Packed};

/// Up to this many tokens, weights are decoded in registers.
const FEW_TOKENS: usize = 4;
/// The widest tile of any GEMM.
const TILE_OUTPUTS: usize = 128;

pub struct LinearPlan {
    /// `None` if the weights are decoded in registers.
    pub panels: Option<Panels>,
    pub scratch: Vec<Workspace>,
}

/// How a matrix is decoded for a GEMM, some rows at a time.
#[derive(Clone, Copy)]
pub struct Panels {
    pub operand: Operand,
    /// The values of a decoded row.
    pub depth: usize,
    /// The most outputs of one panel, which is a multiple of four. A gated one has twice as many rows.
    pub outputs: usize,
    /// The group of the rotation that the matrix was stored with, if its codes are only copied. An adapted matrix is
    /// decoded and rounded anew, as its dense merge would be.
    pub stored_rotation: Option<usize>,
    /// The most rows that are adapted, or turned back from their stored rotation, at once.
    pub float_rows: usize,
}

impl LinearPlan {
    pub fn new(settings: &Settings, work: LinearWork<'_>) -> Self {
        let rows: usize = work.parts.iter().map(Packed::rows).sum();
        let cols = work.parts[0].cols();
        let needs_floats = is_rotated(work.parts) || !work.updates.is_empty();
        let normed_input = Scratch::Input.of(float_bytes(work.tokens * whole_cells(cols)));

        let mut scratch = Vec::new();
        if work.placement.streamed {
            let slabs = slabs(settings, work.parts);
            let largest = slabs.iter().map(|slab| PartLayout::of(slab).bytes).max();
            scratch.extend(largest.map(|bytes| Scratch::Streamed.of(bytes)));
        }
        if work.tokens <= FEW_TOKENS && !needs_floats {
            scratch.extend(work.normed.then_some(normed_input));
            scratch.push(Scratch::Sums.of(float_bytes(work.tokens * rows)));
            return Self {
                panels: None,
                scratch,
            };
        }

        let panels = Panels::new(settings, work, rows);
        let panel_rows = panels.outputs * if work.gated { 2 } else { 1 };
        let pitch = panels.depth * panels.operand.value_bytes();
        let floats_bytes = float_bytes(panels.float_rows * whole_cells(cols));
        scratch.push(Scratch::Panel.of(panel_rows * pitch));
        if panels.operand == Operand::F32 {
            scratch.extend(work.normed.then_some(normed_input));
        } else {
            scratch.push(Scratch::Input.of(work.tokens * pitch));
            scratch.push(Scratch::TokenScales.of(float_bytes(work.tokens)));
            scratch.push(Scratch::RowScales.of(float_bytes(panel_rows)));
            if needs_floats && panels.stored_rotation.is_none() {
                scratch.push(Scratch::Floats.of(floats_bytes));
            }
        }
        if work
            .updates
            .iter()
            .any(|update| !update.hadamard.is_empty())
        {
            scratch.push(Scratch::FirstFactor.of(floats_bytes));
            scratch.push(Scratch::SecondFactor.of(floats_bytes));
        }
        Self {
            panels: Some(panels),
            scratch,
        }
    }
}

impl Panels {
    fn new(settings: &Settings, work: LinearWork<'_>, rows: usize) -> Self {
        let cols = work.parts[0].cols();
        let halves = if work.gated { 2 } else { 1 };
        let all_outputs = rows / halves;
        let operand = match work.element {
            Element::F32 => Operand::F32,
            Element::Activation => settings.operand(work.placement.precision, all_outputs, cols),
        };
        let depth = operand.depth(cols);

        // Equally large panels, of whole tiles if they are large enough.
        let fitting = settings.panel_bytes / (halves * depth * operand.value_bytes());
        let unit = if fitting.min(all_outputs) >= TILE_OUTPUTS {
            TILE_OUTPUTS
        } else {
            CELL
        };
        let all_units = all_outputs.div_ceil(unit);
        let count = all_units.div_ceil((fitting / unit).max(1));
        let outputs = all_units.div_ceil(count) * unit;

        let is_copied = operand == Operand::Int8 && work.updates.is_empty();
        // A quarter of a panel, since up to three such buffers are needed beside it.
        let float_rows = settings.panel_bytes / 4 / float_bytes(cols);
        Self {
            operand,
            depth,
            outputs,
            stored_rotation: stored_rotation(work.parts).filter(|_| is_copied),
            float_rows: float_rows.clamp(1, outputs),
        }
    }
}
