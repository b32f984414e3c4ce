//! A block's matmuls in F32.

use super::block::{Block, Finish};
use super::weight_rows::{STEP, WeightRows};
use crate::cpu::layout::Layout;
use crate::cpu::math::sum_pairs;
use crate::cpu::quantize::SPAN;
use crate::cpu::simd::dispatch;

/// Up to this many rows are multiplied by each row of weights as it is decoded, with no panels.
pub const FEW_ROWS: usize = 4;

impl Block<'_> {
    /// Adds `inputs · weightsᵀ`, where `inputs(row)` has `depth` values, of which there is at least
    /// one.
    pub fn add_matmul<'i>(
        &mut self,
        depth: usize,
        inputs: &dyn Fn(usize) -> &'i [f32],
        weights: &dyn WeightRows,
        finish: Option<Finish<'_>>,
    ) {
        if self.has_few_rows {
            self.start_rows(0..self.rows);
            self.is_started = true;
            self.add_dot_products(depth, inputs, weights);
            return self.finish_rows(0..self.rows, finish);
        }
        let isa = self.isa;
        let layout = Layout::Transposed(isa);
        for start in (0..depth).step_by(STEP) {
            let step = start..depth.min(start + STEP);
            self.pack(|line| weights.fill(line, step.clone()));
            let inputs = |row| &inputs(row)[step.clone()];
            let finish = finish.filter(|_| step.end == depth);
            self.sweep(
                layout,
                &inputs,
                finish,
                |_| (),
                |(), _, tile, merge| tile.multiply(isa, merge),
            );
        }
    }

    fn add_dot_products<'i>(
        &mut self,
        depth: usize,
        inputs: &dyn Fn(usize) -> &'i [f32],
        weights: &dyn WeightRows,
    ) {
        for col in 0..self.cols {
            if self.rows == 1
                && let Some(product) = weights.dot(col, inputs(0))
            {
                self.scratch.sums[col] += product;
                continue;
            }
            for start in (0..depth).step_by(SPAN) {
                let decoded = &mut self.scratch.span[..SPAN.min(depth - start)];
                weights.decode(col, start, decoded);
                for row in 0..self.rows {
                    let input = &inputs(row)[start..];
                    self.scratch.sums[row * self.stride + col] +=
                        dispatch!(self.isa, _ => sum_pairs(decoded, input, |a, b| a * b));
                }
            }
        }
    }
}
