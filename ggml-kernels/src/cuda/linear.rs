//! A Linear on packed weights: in registers for few tokens, otherwise decoded once and multiplied densely.

use std::sync::Arc;

use super::aligned::{Aligned, address_of};
use super::arguments::{self, Curve, Epilogue, activation_code};
use super::decode::scales_of;
use super::device::Device;
use super::driver::ordering::Access;
use super::gemm::{Dense, Gemm, Input};
use super::handle::Cuda;
use super::lookahead::Lookahead;
use super::norm::Rounding;
use super::span::{Span, Target};
use super::weights::Weights;
use crate::cuda_plan::layout::Decoding;
use crate::cuda_plan::linear::{FEW_TOKENS, LinearPlan, LinearShape};
use crate::gpu::layout::is_rotated;
use crate::{Activation, Element, Linear, Result};

/// As in `packed.cu`: the threads of both kernels for few tokens, and the weight rows of a block of each.
const FEW_THREADS: usize = 256;
const FEW_TOKENS_ROWS: usize = 16;
const FEW_FLOATS_ROWS: usize = FEW_THREADS / 32;

/// One call of a Linear. It holds the lookahead throughout, so that no other thread changes the adapters meanwhile.
pub struct Call<'a> {
    pub device: &'a Device,
    pub lookahead: &'a mut Lookahead,
    pub weights: &'a Arc<Weights>,
    pub bias: Option<Span>,
}

impl Call<'_> {
    pub fn run(&mut self, x: Span, fused: Linear<'_, Cuda>, out: Target) -> Result<()> {
        let shape = LinearShape {
            tokens: x.rows,
            element: x.element,
            cols: x.cols,
            precision: self.weights.placement.precision,
            rotated: is_rotated(&self.weights.parts),
            normed: fused.norm.is_some(),
            activation: fused.activation,
            gated: fused.gated,
        };
        let plan = LinearPlan::new(&self.device.settings, shape);
        if let Some(element) = plan.unfused {
            let sums = self.device.temporary(x.rows, self.weights.rows, element)?;
            self.run(x, fused.activation(Activation::Identity), (*sums).into())?;
            return self
                .device
                .finish_unfused(*sums, fused.activation, fused.gated, out);
        }
        match plan.decoding {
            None => {
                let x = self.input(x, fused)?;
                self.in_registers(*x, fused.activation, out)
            }
            Some(decoding) if decoding.operand.is_scaled() => {
                self.rounded(x, fused, &plan, decoding, out)
            }
            Some(decoding) => {
                let x = self.input(x, fused)?;
                self.dense((*x).into(), 0, fused, decoding, out)
            }
        }
    }

    /// `x` after its norm, aligned.
    fn input(&self, x: Span, fused: Linear<'_, Cuda>) -> Result<Aligned> {
        match fused.norm {
            Some(norm) => self.device.normed(x, norm),
            None => self.device.aligned(x),
        }
    }

    /// For the aligned `x`.
    fn in_registers(&mut self, x: Span, activation: Activation, out: Target) -> Result<()> {
        let Self {
            device,
            weights,
            bias,
            ..
        } = *self;
        let (name, block_rows, batches) = match x.element {
            Element::F32 => ("few_floats", FEW_FLOATS_ROWS, x.rows.min(FEW_TOKENS)),
            Element::Activation => ("few_tokens", FEW_TOKENS_ROWS, x.rows.div_ceil(FEW_TOKENS)),
        };
        let tokens = x.rows as i32;
        let activation = activation_code(activation);
        self.lookahead.with_packed(device, weights, |packed| {
            device.context.main.note(Access::Read, packed, 1);
            device.for_each_run(weights, packed, |run| {
                let own = |vector: Option<Span>| {
                    vector.map_or(0, |vector| vector.slice_cols(run.rows()).address)
                };
                let out = arguments::Output {
                    rows: out.span.slice_cols(run.rows()).argument(),
                    gate: own(out.gate),
                    residual: out.residual.into(),
                };
                let launch = device
                    .launch(run.module, name, run.rows().len().div_ceil(block_rows))
                    .threads(FEW_THREADS)
                    .grid_y(batches)
                    .multiply_adds(x.rows as f64 * (run.rows().len() * x.cols) as f64);
                // SAFETY: `x` is aligned and as wide as the run, and the bias, gate and output have a column a row.
                unsafe {
                    launch.run(&[
                        &run.part,
                        &x.argument(),
                        &tokens,
                        &own(bias),
                        &activation,
                        &out,
                    ])
                }
            })
        })
    }

    /// In int8 or in scaled F16.
    fn rounded(
        &mut self,
        x: Span,
        fused: Linear<'_, Cuda>,
        plan: &LinearPlan,
        decoding: Decoding,
        out: Target,
    ) -> Result<()> {
        let memory = self.device.allocate(plan.input_bytes)?;
        self.lookahead
            .measure(self.device, self.weights, decoding)?;
        let rounding = Rounding {
            operand: decoding.operand,
            convrot_group: self.weights.stored_convrot(decoding),
            boosts: scales_of(self.weights).boosts,
            out: memory.address,
            token_scales: memory.address + plan.token_scales_at,
        };
        // SAFETY: the boosts were just measured, and the plan laid the memory out for `x`.
        unsafe { self.device.round(x, fused.norm, rounding) }?;
        let pitch = decoding.operand.pitch(x.cols);
        let input = Input {
            address: memory.address,
            rows: x.rows,
            row_bytes: pitch,
            pitch,
        };
        self.dense(input, rounding.token_scales, fused, decoding, out)
    }

    /// The GEMM on the decoded matrix. `token_scales` is 0 for BF16.
    fn dense(
        &mut self,
        x: Input,
        token_scales: u64,
        fused: Linear<'_, Cuda>,
        decoding: Decoding,
        out: Target,
    ) -> Result<()> {
        let Self {
            device, weights, ..
        } = *self;
        let cols = out.span.cols;
        let bias = device.aligned_vector(self.bias.map(|bias| bias.slice_cols(0..cols)))?;
        let up_bias = self
            .bias
            .filter(|_| fused.gated)
            .map(|bias| bias.slice_cols(cols..2 * cols));
        let up_bias = device.aligned_vector(up_bias)?;
        let gate = device.aligned_vector(out.gate)?;
        device.update_aligned(out.span, |span| {
            self.lookahead
                .with_decoded(device, weights, decoding, |address| {
                    let operand = decoding.operand;
                    let decoded = Dense {
                        address,
                        operand,
                        rows: decoding.rows(weights.rows),
                        tap_bytes: operand.pitch(weights.cols),
                    };
                    let mut gemm = Gemm::matmul(x, decoded, span);
                    gemm.epilogue = Epilogue {
                        bias: address_of(&bias),
                        up_bias: address_of(&up_bias),
                        gate: address_of(&gate),
                        weight_scales: scales_of(weights).rows,
                        token_scales,
                        curve: Curve::of(fused.activation)
                            .expect("the plan fuses only what has a curve"),
                        gated: fused.gated.into(),
                        residual: out.residual.into(),
                        ..gemm.epilogue
                    };
                    // SAFETY: every operand is aligned, and `linear_into` matched their shapes to the matrix's.
                    unsafe { device.multiply(&gemm) }
                })
        })
    }
}
