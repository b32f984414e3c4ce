//! The two thin matmuls of a linear layer's low-rank adapters.

use super::layer::Layer;
use super::plan::{Input, Plan, Shape};
use crate::cpu::adapters::Adapters;
use crate::cpu::columns::Columns;
use crate::cpu::gemm::{Block, Finish};
use crate::cpu::quantize::{SHORTEST_SPAN, quantize_inputs};
use crate::cpu::rows::{Rows, RowsMut, SharedRows};
use crate::cpu::simd::IntRange;
use crate::cpu::workers::Workers;

impl Plan {
    /// The input times every adapter's `down`, side by side, and quantized in place for those that
    /// then use integers.
    pub(super) fn project_down<'a>(
        &self,
        workers: &mut Workers<'_>,
        x: Rows<'_>,
        layer: Layer<'_>,
        to: &'a mut [f32],
    ) -> Rows<'a> {
        let Shape { tokens, rank, .. } = self.shape;
        if rank == 0 {
            return Rows::dense(to, tokens, 0);
        }
        let out = SharedRows::new(RowsMut::dense(to, tokens, rank));
        workers.run(self.down.blocks(), |(rows, cols), scratch| {
            let down = |col: usize, start: usize, out: &mut [f32]| {
                let row = layer.matrix.down_row(cols.start + col);
                out.copy_from_slice(&row[start..][..out.len()]);
            };
            let write = |row: usize, sums: &mut [f32]| {
                out.write(rows.start + row, |out| {
                    out[cols.clone()].copy_from_slice(sums)
                });
            };
            let finish = Finish {
                write: &write,
                destination: &|_, _| None,
            };
            let mut block = self.down.block(rows.len(), cols.len(), scratch, |_| 0.0);
            let x = x.skip(rows.start, 0);
            self.add_input_matmul(&mut block, x, &down, layer.boosts, finish);
        });

        if let Input::Quantized(_) = self.input {
            workers.each_row(RowsMut::dense(to, tokens, rank), |_, row, scratch| {
                for run in &layer.matrix.adapters {
                    if let Some(range) = self.int_range_for(run) {
                        let own = &mut row[run.ranks.clone()];
                        let values = &mut scratch[..run.rank];
                        values.copy_from_slice(own);
                        quantize_inputs(self.isa, range, values, own);
                    }
                }
            });
        }
        Rows::dense(to, tokens, rank)
    }

    /// Adds the `reduced` input times each adapter's `up`, which is zero outside its rows.
    pub(super) fn project_up(
        &self,
        block: &mut Block<'_>,
        columns: &Columns<'_>,
        reduced: Rows<'_>,
    ) {
        for run in &columns.matrix.adapters {
            let up_row = |col| run.up_row(columns.matrix_row(col));
            if run.rank == 0 || (0..columns.count()).all(|col| up_row(col).is_none()) {
                continue;
            }
            let up = |col: usize, start: usize, out: &mut [f32]| match up_row(col) {
                Some(row) => out.copy_from_slice(&row[start..][..out.len()]),
                None => out.fill(0.0),
            };
            let own = reduced.skip(0, run.ranks.start);
            match self.int_range_for(run) {
                Some(range) => block.add_int_matmul(range, run.rank, own, &up, None),
                None => block.add_matmul(run.rank, &|row| own.row(row), &up, None),
            }
        }
    }

    /// The integers of an adapter's second matmul, unless that is in floats.
    fn int_range_for(&self, run: &Adapters) -> Option<IntRange> {
        match self.input {
            Input::Quantized(range) if run.rank.is_multiple_of(SHORTEST_SPAN) => Some(range),
            _ => None,
        }
    }
}
