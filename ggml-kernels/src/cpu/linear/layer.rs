//! A linear layer's operands.

use crate::Linear;
use crate::cpu::device::Cpu;
use crate::cpu::weights::Adapted;

/// Everything about a layer but its input and output.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub matrix: &'a Adapted,
    /// The matrix's, if it has any and the plan wants them.
    pub boosts: Option<&'a [f32]>,
    /// Of the matrix's rows, if the plan wants them.
    pub lengths: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub fused: Linear<'a, Cpu>,
}
