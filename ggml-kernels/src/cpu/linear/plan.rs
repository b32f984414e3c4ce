//! Choosing how a linear layer of some shape is computed, and the scratch for that.

use crate::cpu::gemm::{Blocking, FEW_ROWS};
use crate::cpu::quantize::{SHORTEST_SPAN, quantized_len};
use crate::cpu::remainder::{KQuants, Remainder};
use crate::cpu::simd::{IntRange, Isa, LINE};
use crate::cpu::strassen::Strassen;
use crate::cpu::weights::Adapted;
use crate::cpu::workers::{Machine, Needs};
use crate::cpu::{matvec, shorts};
use crate::{Element, Precision};

/// Enough rows that decoding takes a hundredth of the time, and few enough that a block's sums take
/// about 1 MB.
const MOST_BLOCK_ROWS: usize = 1152;

/// What the scratch of a linear layer depends on.
#[derive(Clone, Copy)]
pub struct Shape {
    pub tokens: usize,
    pub element: Element,
    pub inputs: usize,
    pub outputs: usize,
    pub precision: Precision,
    /// Whether 16-bit integers will do where `precision` is exact.
    pub may_use_shorts: bool,
    /// See [`decode_quickly`](crate::cpu::weights::decode_quickly).
    pub decodes_quickly: bool,
    /// If the matrix is made of them, and no adapter changes its decoded rows.
    pub k_quants: Option<KQuants>,
    /// Of all low-rank adapters together.
    pub rank: usize,
    pub normed: bool,
}

/// What the input becomes before it is multiplied.
#[derive(Clone, Copy)]
pub(super) enum Input {
    /// It is read where it lies.
    Unchanged,
    /// Floats, after the norm.
    Normalized,
    /// Rotated 8-bit integers. See [`quantize`](crate::cpu::quantize).
    Quantized(IntRange),
    /// 16-bit integers. See [`shorts`].
    Shorts,
    /// One token, as floats and then as digits. See [`matvec`].
    Digits(IntRange, Precision),
}

/// How a linear layer of some shape is computed.
pub struct Plan {
    pub(super) isa: Isa,
    pub(super) shape: Shape,
    pub(super) input: Input,
    pub(super) main: Blocking,
    /// Of the adapters' first matmul.
    pub(super) down: Blocking,
    /// Takes the place of `main` in a large matmul of floats.
    pub(super) strassen: Option<Strassen>,
    /// Takes the place of both, unless the matrix turns out to have boosts.
    pub(super) remainder: Option<Remainder>,
}

impl Plan {
    pub fn new(machine: Machine, shape: Shape) -> Self {
        let Shape { tokens, inputs, .. } = shape;
        let precision = match shape.element {
            Element::Activation => shape.precision,
            Element::F32 => Precision::Exact,
        };
        let fills_int_tiles = tokens > FEW_ROWS && inputs.is_multiple_of(SHORTEST_SPAN);
        let has_digits = tokens == 1 && matvec::split_len(inputs) > 0;
        let takes_shorts = shape.may_use_shorts && shape.element == Element::Activation;
        let input = match machine.isa.int_range() {
            Some(range) if precision == Precision::Fast && fills_int_tiles => {
                Input::Quantized(range)
            }
            _ if takes_shorts && fills_int_tiles && machine.isa.has_short_dot() => Input::Shorts,
            Some(range) if has_digits => Input::Digits(range, precision),
            _ if shape.normed => Input::Normalized,
            _ => Input::Unchanged,
        };
        let most_rows = match input {
            // Integer weights take longer to prepare and less time to multiply, so they are shared
            // by more rows.
            Input::Quantized(_) | Input::Shorts => 2 * MOST_BLOCK_ROWS,
            _ => MOST_BLOCK_ROWS,
        };
        let strassen = match input {
            Input::Unchanged | Input::Normalized if shape.decodes_quickly => {
                Strassen::new(machine, tokens, inputs, shape.outputs)
            }
            _ => None,
        };
        let remainder = match (input, shape.k_quants) {
            (Input::Unchanged | Input::Normalized, Some(weights)) => {
                Remainder::new(machine, weights, tokens, inputs, shape.outputs)
            }
            _ => None,
        };
        Self {
            remainder,
            isa: machine.isa,
            shape,
            input,
            main: Blocking::new(machine, tokens, shape.outputs, most_rows),
            down: Blocking::new(machine, tokens, shape.rank, most_rows),
            strassen,
        }
    }

    /// Whether outlier channels would cost the others their accuracy.
    pub fn wants_boosts(&self, matrix: &Adapted) -> bool {
        match self.input {
            // Stored codes cannot be boosted.
            Input::Quantized(_) | Input::Digits(_, Precision::Fast) => {
                matrix.stored_convrot().is_none()
            }
            Input::Shorts => true,
            _ => self.strassen.is_some() || self.remainder.is_some(),
        }
    }

    pub fn wants_lengths(&self, boosts: Option<&[f32]>) -> bool {
        self.strassen.is_some() && self.remainder_for(boosts).is_none()
    }

    /// Stored integers cannot be boosted.
    pub(super) fn remainder_for(&self, boosts: Option<&[f32]>) -> Option<Remainder> {
        self.remainder.filter(|_| boosts.is_none())
    }

    pub fn needs(&self) -> Needs {
        let Shape {
            tokens,
            inputs,
            rank,
            ..
        } = self.shape;
        let main = match self.strassen {
            Some(strassen) => strassen.needs(),
            None => Needs {
                private: self.main.scratch(),
                shared: 0,
            },
        };
        let main = self
            .remainder
            .map_or(main, |remainder| main.max(remainder.needs()));
        let for_a_block = main.private.max(self.down.scratch());
        let for_a_row = inputs.max(rank);
        let prepared = (tokens * self.prepared_cols()).next_multiple_of(LINE);
        let reduced = (tokens * rank).next_multiple_of(LINE);
        Needs {
            private: for_a_block.max(for_a_row),
            shared: prepared + reduced + main.shared,
        }
    }

    /// The floats in a row of the prepared input.
    pub(super) fn prepared_cols(&self) -> usize {
        let inputs = self.shape.inputs;
        match self.input {
            Input::Unchanged => 0,
            Input::Normalized => inputs,
            Input::Quantized(_) => quantized_len(inputs),
            Input::Shorts => shorts::rounded_len(inputs),
            Input::Digits(..) => inputs + matvec::split_len(inputs),
        }
    }
}
