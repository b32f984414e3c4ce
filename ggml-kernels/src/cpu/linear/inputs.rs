//! A linear layer's input: bringing it to the plan's form, and multiplying it in that form.

use super::layer::Layer;
use super::plan::{Input, Plan};
use crate::Precision;
use crate::cpu::boosts::Boosted;
use crate::cpu::gemm::{Block, Finish, Line, WeightRows};
use crate::cpu::math::combine;
use crate::cpu::norm::RowNorm;
use crate::cpu::quantize::{quantize_for_convrot, quantize_inputs};
use crate::cpu::rows::{Rows, RowsMut, Store};
use crate::cpu::simd::dispatch;
use crate::cpu::workers::Workers;
use crate::cpu::{matvec, shorts};

impl Plan {
    /// The precision of a single token's digits, if it has any.
    pub(super) fn digits(&self, layer: Layer<'_>) -> Option<Precision> {
        match self.input {
            // Stored codes cannot be boosted. Three digits have room for outlier channels, and one
            // has not.
            Input::Digits(..) if layer.boosts.is_some() => Some(Precision::Exact),
            Input::Digits(_, precision) => Some(precision),
            _ => None,
        }
    }

    /// The input as the plan wants it, in `to` unless it is unchanged.
    pub(super) fn prepare<'a>(
        &self,
        workers: &mut Workers<'_>,
        x: Rows<'a>,
        layer: Layer<'_>,
        to: &'a mut [f32],
    ) -> Rows<'a> {
        if let Input::Unchanged = self.input {
            return x;
        }
        let isa = self.isa;
        let norm = layer.fused.norm.map(RowNorm::from);
        let normalize = |row, out: &mut [f32]| match norm {
            Some(norm) => norm.apply(isa, x.row(row), Store::Overwrite, out),
            None => out.copy_from_slice(x.row(row)),
        };
        let balance = |row, out: &mut [f32]| {
            normalize(row, out);
            if let Some(boosts) = layer.boosts {
                dispatch!(isa, _ => combine(out, boosts, |value, boost| value / boost));
            }
        };
        let cols = self.prepared_cols();
        let stored_convrot = layer.matrix.stored_convrot();
        workers.each_row(
            RowsMut::dense(to, x.count, cols),
            |row, out, scratch| match self.input {
                Input::Unchanged | Input::Normalized => normalize(row, out),
                Input::Quantized(range) => {
                    let values = &mut scratch[..x.cols];
                    balance(row, values);
                    match stored_convrot {
                        Some(group) => quantize_for_convrot(isa, range, group, values, out),
                        None => quantize_inputs(isa, range, values, out),
                    }
                }
                Input::Shorts => {
                    let values = &mut scratch[..x.cols];
                    balance(row, values);
                    shorts::round_inputs(isa, values, out);
                }
                Input::Digits(range, precision) => {
                    let (values, digits) = out.split_at_mut(x.cols);
                    normalize(row, values);
                    matvec::split(
                        range,
                        self.digits(layer).unwrap_or(precision),
                        values,
                        digits,
                    );
                }
            },
        );
        Rows::dense(to, x.count, cols)
    }

    /// Adds `x · weightsᵀ`, where `x` is the prepared input.
    pub(super) fn add_input_matmul(
        &self,
        block: &mut Block<'_>,
        x: Rows<'_>,
        weights: &dyn WeightRows,
        boosts: Option<&[f32]>,
        finish: Finish<'_>,
    ) {
        let depth = self.shape.inputs;
        let boosted = self.boosted(weights, boosts);
        let finish = Some(finish);
        match self.input {
            Input::Quantized(range) => block.add_int_matmul(range, depth, x, &boosted, finish),
            Input::Shorts => {
                let fill = |line: Line<'_>, span| line.round_to_shorts(&boosted, span);
                block.add_short_matmul(depth, shorts::SPAN, x, &fill, finish)
            }
            _ => block.add_matmul(depth, &|row| x.row(row), weights, finish),
        }
    }

    pub(super) fn boosted<'a>(
        &self,
        weights: &'a dyn WeightRows,
        boosts: Option<&'a [f32]>,
    ) -> Boosted<'a> {
        Boosted {
            isa: self.isa,
            weights,
            boosts,
        }
    }
}
