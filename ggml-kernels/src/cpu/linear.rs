//! Linear layers: the input is normalized and quantized once, then each block of the output is
//! summed and finished.

use std::ops::Range;

use super::adapters::Adapters;
use super::boosts::Boosted;
use super::columns::{Columns, Epilogue};
use super::device::Cpu;
use super::gemm::{Block, Blocking, FEW_ROWS, Finish, Line, WeightRows};
use super::math::combine;
use super::matvec;
use super::norm::RowNorm;
use super::quantize::{SHORTEST_SPAN, quantize_for_convrot, quantize_inputs, quantized_len};
use super::remainder::{KQuants, Remainder};
use super::rows::{Rows, RowsMut, SharedRows, Store};
use super::shorts;
use super::simd::{IntRange, Isa, LINE, dispatch};
use super::strassen::{Operands, Strassen};
use super::weights::Adapted;
use super::workers::{Machine, Needs, Workers, carve};
use crate::{Element, Linear, Output, Precision};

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
    /// See [`decode_quickly`](super::weights::decode_quickly).
    pub decodes_quickly: bool,
    /// If the matrix is made of them, and no adapter changes its decoded rows.
    pub k_quants: Option<KQuants>,
    /// Of all low-rank adapters together.
    pub rank: usize,
    pub normed: bool,
}

/// What the input becomes before it is multiplied.
#[derive(Clone, Copy)]
enum Input {
    /// It is read where it lies.
    Unchanged,
    /// Floats, after the norm.
    Normalized,
    /// Rotated 8-bit integers. See [`quantize`](super::quantize).
    Quantized(IntRange),
    /// 16-bit integers. See [`shorts`].
    Shorts,
    /// One token, as floats and then as digits. See [`matvec`].
    Digits(IntRange, Precision),
}

/// Everything about a layer but its input and output.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub matrix: &'a Adapted,
    /// The matrix's, if it has any and the plan [wants them](Plan::wants_boosts).
    pub boosts: Option<&'a [f32]>,
    /// Of the matrix's rows, if the plan [wants them](Plan::wants_lengths).
    pub lengths: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub fused: Linear<'a, Cpu>,
}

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

/// How a linear layer of some shape is computed.
pub struct Plan {
    isa: Isa,
    shape: Shape,
    input: Input,
    main: Blocking,
    /// Of the adapters' first matmul.
    down: Blocking,
    /// Takes the place of `main` in a large matmul of floats.
    strassen: Option<Strassen>,
    /// Takes the place of both, unless the matrix turns out to have boosts.
    remainder: Option<Remainder>,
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
    fn remainder_for(&self, boosts: Option<&[f32]>) -> Option<Remainder> {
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

    /// The floats in a row of the prepared input.
    fn prepared_cols(&self) -> usize {
        let inputs = self.shape.inputs;
        match self.input {
            Input::Unchanged => 0,
            Input::Normalized => inputs,
            Input::Quantized(_) => quantized_len(inputs),
            Input::Shorts => shorts::rounded_len(inputs),
            Input::Digits(..) => inputs + matvec::split_len(inputs),
        }
    }

    /// The precision of a single token's digits, if it has any.
    fn digits(&self, layer: Layer<'_>) -> Option<Precision> {
        match self.input {
            // Stored codes cannot be boosted. Three digits have room for outlier channels, and one
            // has not.
            Input::Digits(..) if layer.boosts.is_some() => Some(Precision::Exact),
            Input::Digits(_, precision) => Some(precision),
            _ => None,
        }
    }

    /// The input as the plan wants it, in `to` unless it is unchanged.
    fn prepare<'a>(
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

    /// The input times every adapter's `down`, side by side, and quantized in place for those that
    /// then use integers.
    fn project_down<'a>(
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
    fn project_up(&self, block: &mut Block<'_>, columns: &Columns<'_>, reduced: Rows<'_>) {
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

    /// Adds `x · weightsᵀ`, where `x` is the prepared input.
    fn add_input_matmul(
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

    fn boosted<'a>(&self, weights: &'a dyn WeightRows, boosts: Option<&'a [f32]>) -> Boosted<'a> {
        Boosted {
            isa: self.isa,
            weights,
            boosts,
        }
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
