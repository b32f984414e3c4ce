//! How a Linear on packed weights runs, and the scratch that it takes.

use super::layout::{Decoding, Operand, Regions, ScalesLayout, WeightsLayout, padded_bytes};
use super::settings::Settings;
use crate::backend::matrix::Placement;
use crate::gpu::layout::{ROTATION, packed_bytes};
use crate::{Activation, Element, Packed, Precision};

/// Up to this many tokens, weights are decoded in registers.
pub const FEW_TOKENS: usize = 64;
/// The widest row that the kernels which round activations can hold in shared memory.
const WIDEST_SCALED_ROW: usize = 92 * ROTATION;

/// What the choice depends on.
#[derive(Clone, Copy)]
pub struct LinearShape {
    pub tokens: usize,
    pub element: Element,
    pub cols: usize,
    pub precision: Precision,
    /// Whether decoding undoes a rotation, which the kernel for few tokens cannot.
    pub rotated: bool,
    pub normed: bool,
    pub activation: Activation,
    pub gated: bool,
}

pub struct LinearPlan {
    /// How the matrix is decoded for a GEMM. `None` if it is decoded in registers.
    pub decoding: Option<Decoding>,
    /// The type of the temporary that the sums go to, if the kernel cannot finish them itself.
    pub unfused: Option<Element>,
    /// Of the input after its norm or its rounding, or 0 if it is multiplied as it lies.
    pub input_bytes: usize,
    /// Where each token's scale lies in those bytes, if it is rounded.
    pub token_scales_at: u64,
}

/// What a matrix of `precision` is fed to the tensor cores as.
pub fn operand(settings: &Settings, precision: Precision, cols: usize) -> Operand {
    match precision {
        _ if cols > WIDEST_SCALED_ROW => Operand::Bf16,
        Precision::Fast if settings.int8_matmul => Operand::Int8,
        Precision::Fast | Precision::Exact => settings.exact_operand(),
    }
}

pub fn weights_layout(
    settings: &Settings,
    parts: &[Packed],
    placement: Placement,
) -> WeightsLayout {
    let rows = parts.iter().map(Packed::rows).sum();
    let cols = parts[0].cols();
    let is_scaled = operand(settings, placement.precision, cols).is_scaled();
    let mut regions = Regions::default();
    WeightsLayout {
        parts: (!placement.streamed).then(|| regions.add(packed_bytes(parts))),
        scales: is_scaled.then(|| ScalesLayout::new(&mut regions, rows, cols)),
        bytes: regions.bytes,
    }
}

impl LinearPlan {
    pub fn new(settings: &Settings, shape: LinearShape) -> Self {
        let LinearShape {
            tokens,
            element,
            cols,
            ..
        } = shape;
        let operand = operand(settings, shape.precision, cols);
        let is_few = tokens <= FEW_TOKENS
            && !shape.rotated
            && operand != Operand::Int8
            && !settings.is_turing();
        let in_registers = element == Element::F32 || is_few;

        let has_curve = !matches!(shape.activation, Activation::Sigmoid | Activation::Tanh);
        let unfused = if in_registers {
            // The two halves may be in different formats, and so in different launches.
            shape.gated.then_some(Element::F32)
        } else {
            (!has_curve).then_some(element)
        };
        let gated = shape.gated && unfused.is_none();

        let mut input = Regions::default();
        let mut token_scales_at = 0;
        if !in_registers && operand.is_scaled() {
            input.add(tokens * operand.pitch(cols));
            token_scales_at = input.add(tokens * 4);
        } else if shape.normed {
            input.add(padded_bytes(tokens, cols, element));
        }
        Self {
            decoding: (!in_registers).then_some(Decoding { operand, gated }),
            unfused,
            input_bytes: input.bytes,
            token_scales_at,
        }
    }
}
