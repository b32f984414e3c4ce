//! The memory that the CUDA backend takes, added up from its plans.

use super::attention::AttentionPlan;
use super::layout::{
    Operand, allocated_bytes, delta_rows, dense_operand_bytes, group_norm_bytes, lasting_bytes,
    padded_bytes, value_bytes,
};
use super::linear::{LinearPlan, LinearShape, weights_layout};
use super::settings::Settings;
use crate::backend::filter::Window;
use crate::backend::kernels::{Footprint, LinearWork, Scratch, Work, Workspace};
use crate::backend::matrix::Placement;
use crate::backend::update::{Product, Update};
use crate::gpu::layout::{PartLayout, decoded_on_host, is_rotated, packed_bytes};
use crate::{Element, Packed};

/// The memory of a buffer that is allocated only if it has any bytes.
fn if_any(bytes: usize) -> usize {
    if bytes == 0 {
        0
    } else {
        allocated_bytes(bytes)
    }
}

/// The aligned copy that stands in for an operand whose rows are not whole runs of eight.
fn staged(rows: usize, cols: usize, element: Element) -> usize {
    if cols.is_multiple_of(8) {
        0
    } else {
        allocated_bytes(padded_bytes(rows, cols, element))
    }
}

/// Aligned copies of `count` vectors such as a bias.
fn staged_vectors(count: usize, cols: usize) -> usize {
    count * staged(1, cols, Element::F32)
}

/// The temporaries that expanding `update` takes: its delta, and the two factors of any elementwise product.
fn delta_bytes(update: &Update, cols: usize) -> usize {
    let rows = update.rows.len().min(delta_rows(cols));
    let has_products = !update.hadamard.is_empty() || update.scalings() > 0;
    let temporaries = if has_products { 3 } else { 1 };
    temporaries * allocated_bytes(padded_bytes(rows, cols, Element::Activation))
}

fn linear_scratch(settings: &Settings, work: LinearWork<'_>) -> Scratch {
    let LinearWork {
        tokens,
        element,
        parts,
        placement,
        ..
    } = work;
    let rows = parts.iter().map(Packed::rows).sum();
    let cols = parts[0].cols();
    let shape = LinearShape {
        tokens,
        element,
        cols,
        precision: placement.precision,
        rotated: is_rotated(parts),
        normed: work.normed,
        activation: work.activation,
        gated: work.gated,
    };
    let plan = LinearPlan::new(settings, shape);

    let input = if_any(plan.input_bytes) + staged(tokens, cols, element) + staged_vectors(3, cols);
    let sums = plan.unfused.map_or(0, |element| {
        allocated_bytes(padded_bytes(tokens, rows, element))
    });
    let output = plan.decoding.map_or(0, |decoding| {
        let outputs = if decoding.gated { rows / 2 } else { rows };
        staged(tokens, outputs, element) + staged_vectors(3, outputs)
    });
    let deltas = work.updates.iter().map(|update| delta_bytes(update, cols));
    let delta = deltas.max().unwrap_or(0);
    let multiplies = |update: &Update| update.rank() > 0 || !update.hadamard.is_empty();
    let has_bf16_gemm = work.updates.iter().any(multiplies)
        || plan
            .decoding
            .is_some_and(|decoding| decoding.operand == Operand::Bf16);
    let absmax = if has_bf16_gemm {
        settings.absmax_bytes()
    } else {
        0
    };

    let decoded = plan
        .decoding
        .map_or(0, |decoding| decoding.bytes(rows, cols));
    let streamed = if placement.streamed {
        packed_bytes(parts)
    } else {
        0
    };
    // Each workspace has two slots: one in use, and one being filled for the next matmul.
    let workspace = |name, slot_bytes: usize| Workspace {
        name,
        bytes: if_any(2 * slot_bytes) as u64,
    };
    Scratch {
        passing: (input + sums + output + delta + absmax) as u64,
        kept: vec![
            workspace("decoded", decoded),
            workspace("streamed", streamed),
        ],
        decoded: if placement.may_be_kept && decoded > 0 {
            lasting_bytes(decoded) as u64
        } else {
            0
        },
    }
}

impl Footprint for Settings {
    fn queues_work(&self) -> bool {
        true
    }

    fn tensor(&self, len: usize, element: Element) -> u64 {
        allocated_bytes(len * value_bytes(element)) as u64
    }

    fn weights(&self, parts: &[Packed], placement: Placement) -> u64 {
        match weights_layout(self, parts, placement).bytes {
            0 => 0,
            bytes => lasting_bytes(bytes) as u64,
        }
    }

    fn updates(&self, cols: usize, updates: &[Update]) -> u64 {
        let mut bytes = 0;
        for update in updates {
            let rows = update.rows.len();
            let hadamard = update.hadamard.iter().flatten();
            let ranks = hadamard.map(Product::rank).chain([update.rank()]);
            for rank in ranks.filter(|&rank| rank > 0) {
                bytes += lasting_bytes(padded_bytes(rows, rank, Element::Activation));
                bytes += lasting_bytes(dense_operand_bytes(cols, 1, rank));
            }
            for term in &update.kronecker {
                for factor in [&term.left, &term.right] {
                    bytes += lasting_bytes(factor.rows() * factor.cols() * 4);
                }
            }
            bytes += update.scalings() * (lasting_bytes(4 * rows) + 2 * lasting_bytes(4 * cols));
        }
        bytes as u64
    }

    fn conv_weights(&self, window: &Window) -> u64 {
        let taps = window.side * window.side;
        lasting_bytes(dense_operand_bytes(window.outputs, taps, window.inputs)) as u64
    }

    fn scratch(&self, work: Work<'_>) -> Scratch {
        let staged_image = |pixels, channels| staged(pixels, channels, Element::Activation);
        let passing = match work {
            Work::Linear(work) => return linear_scratch(self, work),
            Work::Decode { rows } if decoded_on_host(rows) => 0,
            Work::Decode { rows } => allocated_bytes(PartLayout::of(rows).bytes),
            Work::Attention(work) => {
                let plans = AttentionPlan::all(self, work);
                plans
                    .map(|plan| if_any(plan.scratch_bytes))
                    .max()
                    .unwrap_or(0)
            }
            Work::Conv { size, window } => {
                let (height, width) = window.grid(size);
                staged_image(size.0 * size.1, window.inputs)
                    + staged_image(
                        height * width * window.spread * window.spread,
                        window.outputs,
                    )
                    + staged_vectors(1, window.outputs)
                    + self.absmax_bytes()
            }
            Work::GroupNorm { pixels, channels } => {
                allocated_bytes(group_norm_bytes(channels)) + 2 * staged_image(pixels, channels)
            }
        };
        Scratch {
            passing: passing as u64,
            ..Scratch::default()
        }
    }
}
