//! The three matmuls, and their memory.

use std::ops::Range;

use super::inputs::Split;
use super::weights::{KQuants, decode_offsets, fill_with_integers};
use crate::cpu::codes::GROUP;
use crate::cpu::columns::Columns;
use crate::cpu::gemm::{Block, Blocking, Finish, Line};
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::workers::{Machine, Needs, Workers};

/// The weights are prepared twice, which fewer tokens do not pay for.
const FEWEST_TOKENS: usize = 192;
/// The tokens are taken a *chunk* at a time, so that their parts take bounded memory.
const MOST_TOKENS: usize = 2304;

/// The method, for a matmul of some shape.
#[derive(Clone, Copy)]
pub struct Remainder {
    machine: Machine,
    split: Split,
    tokens: usize,
    outputs: usize,
}

impl Remainder {
    /// `None` where floats are as quick. The threads have no say in that.
    pub fn new(
        machine: Machine,
        weights: KQuants,
        tokens: usize,
        inputs: usize,
        outputs: usize,
    ) -> Option<Self> {
        let isa = machine.isa;
        let split = Split {
            isa,
            range: isa.int_range()?,
            cols: inputs,
            weights,
        };
        (isa.has_vnni() && tokens >= FEWEST_TOKENS).then_some(Self {
            machine,
            split,
            tokens,
            outputs,
        })
    }

    /// The tokens of each chunk, and the blocks of its output.
    pub fn chunks(self) -> impl Iterator<Item = (Range<usize>, Blocking)> {
        let count = self.tokens.div_ceil(MOST_TOKENS);
        (0..count).map(move |chunk| {
            let tokens = chunk * self.tokens / count..(chunk + 1) * self.tokens / count;
            let blocking =
                Blocking::with_long_blocks(self.machine, tokens.len(), self.outputs, MOST_TOKENS);
            (tokens, blocking)
        })
    }

    pub fn needs(&self) -> Needs {
        let for_a_token = Needs {
            private: self.split.cols,
            shared: 0,
        };
        let for_chunks = self.chunks().map(|(tokens, blocking)| Needs {
            private: blocking.scratch(),
            shared: tokens.len() * self.split.len(),
        });
        for_chunks.fold(for_a_token, Needs::max)
    }

    /// Takes each token of a chunk `x` apart, in `to`.
    pub fn split_inputs<'a>(
        &self,
        workers: &mut Workers<'_>,
        x: Rows<'_>,
        to: &'a mut [f32],
    ) -> Rows<'a> {
        let len = self.split.len();
        workers.each_row(RowsMut::dense(to, x.count, len), |row, out, scratch| {
            self.split.write(x.row(row), out, scratch)
        });
        Rows::dense(to, x.count, len)
    }

    /// Adds the matmul of `tokens`, which are from [`Self::split_inputs`], to `block`.
    pub fn add_matmul(
        &self,
        block: &mut Block<'_>,
        tokens: Rows<'_>,
        columns: &Columns<'_>,
        finish: Finish<'_>,
    ) {
        let Split {
            range,
            cols: depth,
            weights,
            ..
        } = self.split;
        let remainders = tokens.skip(0, self.split.remainder_at());
        block.add_int_matmul(range, depth, remainders, columns, None);

        if weights.has_offsets {
            let sums = tokens.skip(0, self.split.sums_at());
            let offsets = |col, first, out: &mut [f32]| decode_offsets(columns, col, first, out);
            block.add_matmul(depth / GROUP, &|row| sums.row(row), &offsets, None);
        }

        let values_per_scale = weights.values_per_scale();
        let integers =
            |line: Line<'_>, span| fill_with_integers(line, columns, span, values_per_scale);
        block.add_short_matmul(depth, values_per_scale, tokens, &integers, Some(finish));
    }
}
