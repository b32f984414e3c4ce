//! Running a linear layer, one block of its output to a task.

use std::ops::Range;

use super::layer::Layer;
use super::plan::Plan;
use crate::Output;
use crate::cpu::columns::{Columns, Epilogue};
use crate::cpu::device::Cpu;
use crate::cpu::gemm::{Block, Blocking, Finish, WeightRows};
use crate::cpu::remainder::Remainder;
use crate::cpu::rows::{Rows, SharedRows, Store};
use crate::cpu::strassen::{Operands, Strassen};
use crate::cpu::workers::{Workers, carve};

/// What all blocks of one matmul share.
struct Call<'a> {
    layer: Layer<'a>,
    /// The prepared input.
    x: Rows<'a>,
    /// That times the adapters' `down`: `[tokens, rank]`.
    reduced: Rows<'a>,
    epilogue: Epilogue<'a>,
}

impl Call<'_> {
    /// These `tokens` of the prepared input.
    fn chunk(&self, tokens: &Range<usize>) -> Rows<'_> {
        Rows {
            count: tokens.len(),
            ..self.x.skip(tokens.start, 0)
        }
    }

    /// Calls a block's `last_matmul` with what writes its results, from token `first` on.
    fn finishing(&self, first: usize, columns: &Columns<'_>, last_matmul: impl FnOnce(Finish<'_>)) {
        last_matmul(Finish {
            write: &|row, sums| self.epilogue.write(columns, first + row, sums),
            destination: &|row, half| self.epilogue.destination(columns, first + row, half),
        });
    }
}

impl Plan {
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        mut shared: &mut [f32],
        x: Rows<'_>,
        layer: Layer<'_>,
        out: Output<'_, Cpu>,
    ) {
        let prepared = carve(&mut shared, x.count * self.prepared_cols());
        let reduced = carve(&mut shared, x.count * self.shape.rank);
        let x = self.prepare(workers, x, layer, prepared);
        let call = Call {
            layer,
            x,
            reduced: self.project_down(workers, x, layer, reduced),
            epilogue: Epilogue {
                activation: layer.fused.activation,
                gated: layer.fused.gated,
                store: Store::from(&out),
                out: SharedRows::new(out.view.into()),
            },
        };
        match (self.remainder_for(layer.boosts), self.strassen) {
            (Some(remainder), _) => self.run_in_integers(remainder, workers, shared, &call),
            (None, Some(strassen)) => self.run_by_quarters(strassen, workers, shared, &call),
            (None, None) => self.run_by_blocks(workers, &call),
        }
    }

    fn run_by_blocks(&self, workers: &mut Workers<'_>, call: &Call<'_>) {
        let layer = call.layer;
        workers.run(self.main.blocks(), |(rows, cols), scratch| {
            let columns = self.columns_of_block(layer, cols);
            let mut block = self.start_block(self.main, call, &rows, &columns, scratch);
            let x = call.x.skip(rows.start, 0);
            call.finishing(rows.start, &columns, |finish| {
                self.add_input_matmul(&mut block, x, &columns, layer.boosts, finish)
            });
        });
    }

    fn run_in_integers(
        &self,
        remainder: Remainder,
        workers: &mut Workers<'_>,
        shared: &mut [f32],
        call: &Call<'_>,
    ) {
        for (tokens, blocking) in remainder.chunks() {
            let split = remainder.split_inputs(workers, call.chunk(&tokens), shared);
            workers.run(blocking.blocks(), |(in_chunk, cols), scratch| {
                let rows = tokens.start + in_chunk.start..tokens.start + in_chunk.end;
                let columns = self.columns_of_block(call.layer, cols);
                let mut block = self.start_block(blocking, call, &rows, &columns, scratch);
                let x = split.skip(in_chunk.start, 0);
                call.finishing(rows.start, &columns, |finish| {
                    remainder.add_matmul(&mut block, x, &columns, finish)
                });
            });
        }
    }

    fn run_by_quarters(
        &self,
        strassen: Strassen,
        workers: &mut Workers<'_>,
        shared: &mut [f32],
        call: &Call<'_>,
    ) {
        let layer = call.layer;
        let stop = workers.stop;
        for (tokens, quarter) in strassen.chunks() {
            let paired = strassen.pair_inputs(workers, call.chunk(&tokens), layer.boosts, shared);
            workers.run(quarter.blocks(), |(pairs, cols), mut scratch| {
                let rows =
                    tokens.start + 2 * pairs.start..tokens.end.min(tokens.start + 2 * pairs.end);
                let columns = self.columns_of_both_halves(layer, cols);
                let whole = quarter.doubled();
                let own_scratch = carve(&mut scratch, whole.scratch());
                let mut block = self.start_block(whole, call, &rows, &columns, own_scratch);

                let depth = strassen.depth();
                if depth < self.shape.inputs {
                    let rest = call.x.skip(rows.start, depth);
                    let weights =
                        |col, start, out: &mut [f32]| columns.decode(col, depth + start, out);
                    block.add_matmul(rest.cols, &|row| rest.row(row), &weights, None);
                }

                let operands = Operands {
                    pairs: paired.skip(pairs.start, 0),
                    weights: &self.boosted(&columns, layer.boosts),
                    lengths: [0, 1].map(|half| &layer.lengths[columns.matrix_rows(half)]),
                };
                call.finishing(rows.start, &columns, |finish| {
                    strassen.add_matmul(block, quarter, &operands, scratch, finish, stop)
                });
            });
        }
    }

    /// A block that holds the bias and the low-rank adapters' share of the results.
    fn start_block<'a>(
        &self,
        blocking: Blocking,
        call: &Call<'_>,
        rows: &Range<usize>,
        columns: &Columns<'_>,
        scratch: &'a mut [f32],
    ) -> Block<'a> {
        let bias = call.layer.bias;
        let bias = |col| bias.map_or(0.0, |bias| bias[columns.matrix_row(col)]);
        let mut block = blocking.block(rows.len(), columns.count(), scratch, bias);
        self.project_up(&mut block, columns, call.reduced.skip(rows.start, 0));
        block
    }

    fn columns<'a>(&self, layer: Layer<'a>, wanted: Range<usize>) -> Columns<'a> {
        Columns {
            isa: self.isa,
            matrix: layer.matrix,
            digits: self.digits(layer),
            has_stored_codes: layer.matrix.stored_convrot().is_some(),
            wanted,
            second_half: None,
        }
    }

    /// A gated block takes half of its columns from each half of the matrix.
    fn columns_of_block<'a>(&self, layer: Layer<'a>, cols: Range<usize>) -> Columns<'a> {
        match layer.fused.gated {
            true => self.columns_of_both_halves(layer, cols.start / 2..cols.end / 2),
            false => self.columns(layer, cols),
        }
    }

    fn columns_of_both_halves<'a>(&self, layer: Layer<'a>, wanted: Range<usize>) -> Columns<'a> {
        Columns {
            second_half: Some(self.shape.outputs / 2),
            ..self.columns(layer, wanted)
        }
    }
}
