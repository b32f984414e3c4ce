//! One level of Strassen's method: seven matmuls of half the size, in place of eight.
//!
//! Each operand is four quarters. Tokens are paired with their neighbours, outputs with those half
//! the matrix further on, and the depth is cut in the middle. So what is added to what does not
//! depend on the blocks, and results do not depend on the number of threads.
//!
//! Quarters are added before they are multiplied, so a large value would drown its partner. Hence
//! the columns are [balanced](crate::balance), and each token and each row of weights is scaled to
//! length one. See Ballard and others, "Improving the Numerical Stability of Fast Matrix
//! Multiplication".

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use super::codes::SUPERBLOCK;
use super::gemm::{Block, Blocking, Finish, Line, STEP, WeightRows};
use super::lanes::{self, Lanes};
use super::math::{combine, inverse, length};
use super::rows::{Rows, RowsMut};
use super::simd::{Isa, LINE, Simd, Upcoming, dispatch};
use super::tile::ROWS;
use super::workers::{Machine, Needs, Stop, Workers, carve};

/// Adding the quarters takes a share of the time that falls with each side. Below these, it takes
/// all that is saved.
const FEWEST_TOKENS: usize = 512;
const FEWEST_CHANNELS: usize = 2048;
/// The tokens are taken a *chunk* at a time, so that their sums take bounded memory.
const MOST_PAIRS: usize = 576;

/// A quarter of an operand, with its sign.
#[derive(Clone, Copy)]
struct Term {
    sign: f32,
    /// Which of a pair: of tokens, or for the weights of outputs.
    row: usize,
    /// Which half: of the depth, or for the sums of the outputs.
    half: usize,
}

const fn plus(row: usize, half: usize) -> Term {
    Term {
        sign: 1.0,
        row,
        half,
    }
}

const fn minus(row: usize, half: usize) -> Term {
    Term {
        sign: -1.0,
        row,
        half,
    }
}

/// The sum of `inputs` times the sum of `weights`, which is added to each of `sums`.
struct Product {
    inputs: &'static [Term],
    weights: &'static [Term],
    sums: &'static [Term],
}

/// The last two finish the first token of each pair, and then the second.
const PRODUCTS: [Product; 7] = [
    Product {
        inputs: &[plus(0, 0), plus(1, 1)],
        weights: &[plus(0, 0), plus(1, 1)],
        sums: &[plus(0, 0), plus(1, 1)],
    },
    Product {
        inputs: &[plus(0, 0)],
        weights: &[plus(1, 0), minus(1, 1)],
        sums: &[plus(0, 1), plus(1, 1)],
    },
    Product {
        inputs: &[plus(1, 1)],
        weights: &[plus(0, 1), minus(0, 0)],
        sums: &[plus(0, 0), plus(1, 0)],
    },
    Product {
        inputs: &[plus(1, 0), minus(0, 0)],
        weights: &[plus(0, 0), plus(1, 0)],
        sums: &[plus(1, 1)],
    },
    Product {
        inputs: &[plus(0, 1), minus(1, 1)],
        weights: &[plus(0, 1), plus(1, 1)],
        sums: &[plus(0, 0)],
    },
    Product {
        inputs: &[plus(0, 0), plus(0, 1)],
        weights: &[plus(1, 1)],
        sums: &[minus(0, 0), plus(0, 1)],
    },
    Product {
        inputs: &[plus(1, 0), plus(1, 1)],
        weights: &[plus(0, 0)],
        sums: &[plus(1, 0), minus(1, 1)],
    },
];

/// How a matmul of some shape is cut into quarters.
#[derive(Clone, Copy)]
pub struct Strassen {
    machine: Machine,
    tokens: usize,
    outputs: usize,
    inputs: usize,
    /// The depth of a quarter: whole superblocks, which every format's block divides.
    half: usize,
}

/// The operands of one block, whose columns are some outputs and then their partners.
pub struct Operands<'a> {
    /// From [`Strassen::pair_inputs`], starting at the block's first pair.
    pub pairs: Rows<'a>,
    /// With their boosts.
    pub weights: &'a dyn WeightRows,
    /// Of the weights of each half of the columns.
    pub lengths: [&'a [f32]; 2],
}

impl Strassen {
    /// `None` where the plain method is as quick. The threads have no say in that.
    pub fn new(machine: Machine, tokens: usize, inputs: usize, outputs: usize) -> Option<Self> {
        let is_large = tokens >= FEWEST_TOKENS && inputs.min(outputs) >= FEWEST_CHANNELS;
        (is_large && outputs.is_multiple_of(2)).then_some(Self {
            machine,
            tokens,
            outputs,
            inputs,
            half: inputs / (2 * SUPERBLOCK) * SUPERBLOCK,
        })
    }

    /// The input channels that the quarters cover. Any others are left to the plain method.
    pub fn depth(&self) -> usize {
        2 * self.half
    }

    /// The tokens of each chunk, and the blocks of a quarter of its output.
    pub fn chunks(self) -> impl Iterator<Item = (Range<usize>, Blocking)> {
        let count = self.tokens.div_ceil(2 * MOST_PAIRS);
        // In whole tiles, and all about as long.
        let tiles = self.tokens.div_ceil(2 * ROWS);
        let start = move |chunk: usize| self.tokens.min(chunk * tiles / count * 2 * ROWS);
        (0..count).map(move |chunk| {
            let tokens = start(chunk)..start(chunk + 1);
            let pairs = tokens.len().div_ceil(2);
            let quarter =
                Blocking::with_long_blocks(self.machine, pairs, self.outputs / 2, MOST_PAIRS);
            (tokens, quarter)
        })
    }

    /// A thread's scratch is for a whole block, and then for [`Self::add_matmul`].
    pub fn needs(&self) -> Needs {
        let mut needs = Needs {
            private: 2 * self.inputs,
            shared: 0,
        };
        for (tokens, quarter) in self.chunks() {
            let for_a_block =
                quarter.doubled().scratch() + quarter.scratch() + STEP + 2 * MOST_PAIRS;
            needs = needs.max(Needs {
                private: for_a_block,
                shared: tokens.len().div_ceil(2) * self.pair_len(),
            });
        }
        needs
    }

    /// The floats for a pair of tokens: the input of each product, and then the two lengths.
    fn pair_len(&self) -> usize {
        PRODUCTS.len() * self.half + LINE
    }

    /// Adds up the quarters of a chunk `x`, in `to`.
    pub fn pair_inputs<'a>(
        &self,
        workers: &mut Workers<'_>,
        x: Rows<'_>,
        boosts: Option<&[f32]>,
        to: &'a mut [f32],
    ) -> Rows<'a> {
        let isa = self.machine.isa;
        let count = x.count.div_ceil(2);
        let pairs = RowsMut::dense(to, count, self.pair_len());
        workers.each_row(pairs, |pair, out, scratch| {
            let (sums, lengths) = out.split_at_mut(PRODUCTS.len() * self.half);
            let tokens = &mut scratch[..2 * x.cols];
            for (row, token) in tokens.chunks_exact_mut(x.cols).enumerate() {
                match 2 * pair + row {
                    index if index < x.count => token.copy_from_slice(x.row(index)),
                    _ => token.fill(0.0),
                }
                if let Some(boosts) = boosts {
                    dispatch!(isa, _ => combine(token, boosts, |value, boost| value / boost));
                }
                lengths[row] = length(isa, token);
                if !lengths[row].is_finite() {
                    // Its length spoils its own results, and its partner's stay good.
                    token.fill(0.0);
                }
            }

            let quarter = |term: Term| &tokens[term.row * x.cols + term.half * self.half..];
            let factor = |term: Term| term.sign * inverse(lengths[term.row]);
            for (product, sum) in PRODUCTS.iter().zip(sums.chunks_exact_mut(self.half)) {
                // A lone term is its own partner, times zero.
                let first = product.inputs[0];
                let second = product.inputs.get(1).copied();
                let second = second.unwrap_or(Term { sign: 0.0, ..first });
                let [first_factor, second_factor] = [first, second].map(factor);
                let values = quarter(first).iter().zip(quarter(second));
                dispatch!(isa, _ => for (sum, (first, second)) in sum.iter_mut().zip(values) {
                    *sum = first * first_factor + second * second_factor;
                });
            }
        });
        Rows::dense(to, count, self.pair_len())
    }

    /// Adds the matmul over [`Self::depth`] to `block`, which is twice one of `quarter`'s each way.
    pub fn add_matmul(
        &self,
        block: Block<'_>,
        quarter: Blocking,
        operands: &Operands<'_>,
        mut scratch: &mut [f32],
        finish: Finish<'_>,
        stop: &Stop<'_>,
    ) {
        let pairs = block.rows().div_ceil(2);
        // Where they lie, each pair's would be a miss in the cache.
        let token_lengths = carve(&mut scratch, 2 * pairs).as_chunks_mut().0;
        for (pair, lengths) in token_lengths[..pairs].iter_mut().enumerate() {
            let row = operands.pairs.row(pair);
            lengths.copy_from_slice(&row[PRODUCTS.len() * self.half..][..2]);
        }
        let task = Task {
            isa: self.machine.isa,
            half: self.half,
            width: operands.lengths[0].len(),
            operands,
            token_lengths,
            block: RefCell::new(block),
            spare: RefCell::new(carve(&mut scratch, STEP)),
            finish,
        };
        for (index, product) in PRODUCTS.iter().enumerate() {
            if stop.is_wanted() {
                return;
            }
            let inputs = |pair| &operands.pairs.row(pair)[index * self.half..];
            let weights = SummedWeights {
                task: &task,
                terms: product.weights,
            };
            let spread = Finish {
                write: &|pair, results| task.spread(index, pair, results),
                destination: &|pair, piece| task.destination(index, pair, piece),
            };
            let mut results = quarter.block(pairs, task.width, scratch, |_| 0.0);
            results.add_matmul(self.half, &inputs, &weights, Some(spread));
        }
    }
}

/// One block under way.
struct Task<'a, 'b> {
    isa: Isa,
    half: usize,
    /// Half of the block's columns.
    width: usize,
    operands: &'a Operands<'a>,
    token_lengths: &'a [[f32; 2]],
    block: RefCell<Block<'b>>,
    /// The second term of a sum of weights.
    spare: RefCell<&'a mut [f32]>,
    finish: Finish<'a>,
}

impl Task<'_, '_> {
    /// Adds the `results` of product number `index` to the rows of a `pair`, at their true scale.
    fn spread(&self, index: usize, pair: usize, results: &[f32]) {
        let mut block = self.block.borrow_mut();
        if index == 0 {
            block.start_rows(2 * pair..2 * pair + 2);
        }
        for term in PRODUCTS[index].sums {
            let factor = term.sign * self.token_lengths[pair][term.row];
            let lengths = self.operands.lengths[term.half];
            let sums = &mut block.sums(2 * pair + term.row)[term.half * self.width..];
            dispatch!(self.isa, _ => {
                for ((sum, result), length) in sums.iter_mut().zip(results).zip(lengths) {
                    *sum += result * length * factor;
                }
            });
        }
        if let Some(row) = finished_row(index, pair, &block) {
            (self.finish.write)(row, block.sums(row));
        }
    }

    /// The pieces of memory that [`Self::spread`] will write. The output's are the further away.
    fn destination(&self, index: usize, pair: usize, piece: usize) -> Option<Upcoming> {
        let mut block = self.block.borrow_mut();
        if let Some(row) = finished_row(index, pair, &block) {
            let in_output = (self.finish.destination)(row, piece);
            return in_output.or_else(|| (piece == 1).then(|| Upcoming::of(block.sums(row))));
        }
        let term = PRODUCTS[index].sums.get(piece)?;
        let sums = &block.sums(2 * pair + term.row)[term.half * self.width..];
        Some(Upcoming::of(&sums[..self.width]))
    }
}

/// The sum of quarters of the weights that one product takes.
struct SummedWeights<'a, 'b> {
    task: &'a Task<'a, 'b>,
    terms: &'static [Term],
}

impl SummedWeights<'_, '_> {
    /// Where `term` has its share of column `col` from `start` on: a row of the weights, and a place in it.
    fn locate(&self, term: Term, col: usize, start: usize) -> (usize, usize) {
        (
            term.row * self.task.width + col,
            term.half * self.task.half + start,
        )
    }

    /// What that share is multiplied by.
    fn factor(&self, term: Term, col: usize) -> f32 {
        term.sign * inverse(self.task.operands.lengths[term.row][col])
    }
}

impl WeightRows for SummedWeights<'_, '_> {
    fn decode(&self, col: usize, start: usize, out: &mut [f32]) {
        let decode = |term: Term, out: &mut [f32]| {
            let (row, start) = self.locate(term, col, start);
            self.task.operands.weights.decode(row, start, out);
            self.factor(term, col)
        };
        let spare = &mut self.task.spare.borrow_mut()[..out.len()];
        let first = decode(self.terms[0], out);
        let second = self.terms.get(1).map(|&term| decode(term, spare));
        dispatch!(self.task.isa, _ => match second {
            Some(second) => combine(out, spare, |a, b| a * first + b * second),
            None => out.iter_mut().for_each(|a| *a *= first),
        });
    }

    fn fill(&self, mut line: Line<'_>, span: Range<usize>) {
        if !line.is_whole() {
            return line.decode_rows(self, span);
        }
        let coded = |term| {
            let (row, start) = self.locate(term, line.cols.start, span.start);
            self.task
                .operands
                .weights
                .coded(row, start..start + span.len())
        };
        // A lone term is its own partner, and is not decoded twice.
        let first = self.terms[0];
        let second = self.terms[self.terms.len() - 1];
        let (Some(first_codes), Some(second_codes)) = (coded(first), coded(second)) else {
            return line.decode_rows(self, span);
        };
        let factors =
            |term| from_fn::<_, LINE, _>(|lane| self.factor(term, line.cols.start + lane));
        let [of_first, of_second] = [first, second].map(factors);

        let isa = line.isa;
        let first = Lanes::new(isa, &first_codes, &mut line.staging);
        if self.terms.len() == 1 {
            return dispatch!(isa, simd => lanes::join(
                simd,
                [first.starting_at(0)],
                span.len(),
                line.panel,
                #[inline(always)]
                |lane, [a]| simd.mul(a, simd.load(&of_first[lane..])),
            ));
        }
        let second = Lanes::new(isa, &second_codes, &mut line.staging);
        dispatch!(isa, simd => lanes::join(
            simd,
            [first.starting_at(0), second.starting_at(0)],
            span.len(),
            line.panel,
            #[inline(always)]
            |lane, [a, b]| {
                let a = simd.mul(a, simd.load(&of_first[lane..]));
                simd.mul_add(b, simd.load(&of_second[lane..]), a)
            },
        ));
    }
}

/// The row of `pair` to which product number `index` is the last to add, if there is one.
fn finished_row(index: usize, pair: usize, block: &Block<'_>) -> Option<usize> {
    let row = 2 * pair + index.checked_sub(PRODUCTS.len() - 2)?;
    (row < block.rows()).then_some(row)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::InstructionSet;

    /// A video's tokens make a hundred chunks, and rounding must not leave the last one a sliver.
    #[test]
    fn chunks_cover_the_tokens_and_are_all_large() {
        let machine = Machine::new(Isa::new(InstructionSet::Portable).unwrap(), 2);
        for tokens in [512, 1152, 1153, 2305, 75_600, 115_201] {
            let strassen = Strassen::new(machine, tokens, 2048, 2048).unwrap();
            let mut covered = 0;
            for (chunk, _) in strassen.chunks() {
                assert_eq!(chunk.start, covered);
                assert!((FEWEST_TOKENS..=2 * MOST_PAIRS).contains(&chunk.len()));
                covered = chunk.end;
            }
            assert_eq!(covered, tokens);
        }
    }
}
