//! Adapters on the CPU.

use std::ops::Range;
use std::sync::Arc;

use super::buffer::{Buffer, Pool};
use super::math::{combine, sum_pairs};
use super::rows::pieces;
use super::simd::{Isa, dispatch};
use crate::backend::update::{self, Factors, Update};
use crate::{Packed, Result};

/// The values of a low-rank matrix's row that are summed at once, in registers.
const SPAN: usize = 64;

/// The decoded changes to one run of rows.
///
/// Low-rank terms are two thin matmuls beside the main one. All else is done to rows as they are
/// decoded.
pub struct Adapters {
    pub rows: Range<usize>,
    pub rank: usize,
    /// Where this run's ranks lie among those of all the matrix's runs.
    pub ranks: Range<usize>,
    scaling: Option<Scaling>,
    low_rank: LowRank,
    hadamard: Vec<[LowRank; 2]>,
    kronecker: Vec<Kronecker>,
}

struct LowRank {
    /// `[rows, rank]`.
    up: Factor,
    /// `[rank, cols]`.
    down: Factor,
}

impl LowRank {
    fn new(pool: &Arc<Pool>, factors: &Factors, rows: usize) -> Result<Self> {
        Ok(Self {
            up: Factor::new(pool, &factors.up, rows)?,
            down: Factor::new(pool, &factors.down, factors.rank)?,
        })
    }

    /// The product's values in `row` from `start` on, and zeros past its last column.
    #[inline(always)]
    fn span(&self, row: usize, start: usize) -> [f32; SPAN] {
        let mut sums = [0.0; SPAN];
        let terms = self.up.row(row).iter().enumerate();
        if start + SPAN <= self.down.cols {
            // With its length known, the inner loop is unrolled.
            for (rank, up) in terms {
                let down = &self.down.row(rank)[start..][..SPAN];
                combine(&mut sums, down, |sum, down| sum + up * down);
            }
            return sums;
        }
        let mut last_sums = [0.0; SPAN];
        for (rank, up) in terms {
            let down = &self.down.row(rank)[start..];
            combine(&mut last_sums, down, |sum, down| sum + up * down);
        }
        last_sums
    }
}

struct Kronecker {
    first_row: usize,
    scale: f32,
    left: Factor,
    right: Factor,
    scaling: Option<Scaling>,
}

/// An [`update::Scaling`] in the pool's memory.
struct Scaling {
    rows: Buffer,
    columns: Buffer,
}

impl Scaling {
    fn load(pool: &Arc<Pool>, scaling: Option<&update::Scaling>) -> Result<Option<Self>> {
        let Some(scaling) = scaling else {
            return Ok(None);
        };
        Ok(Some(Self {
            rows: pool.copy(&scaling.rows)?,
            columns: pool.copy(&scaling.columns)?,
        }))
    }
}

/// A small dense matrix.
struct Factor {
    values: Buffer,
    rows: usize,
    cols: usize,
}

impl Factor {
    fn new(pool: &Arc<Pool>, values: &[f32], rows: usize) -> Result<Self> {
        let cols = values.len().checked_div(rows).unwrap_or(0);
        Ok(Self {
            values: pool.copy(values)?,
            rows,
            cols,
        })
    }

    fn decoded(pool: &Arc<Pool>, packed: &Packed) -> Result<Self> {
        Self::new(pool, &packed.decode()?, packed.rows())
    }

    fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }
}

/// Moves each rank's magnitude from `down` to `up`, by a power of two, which is exact. Trainers
/// split it as they like, and one adapter's projections must not drown another's when they are
/// rounded to integers together.
fn normalize_down(up: &mut [f32], down: &mut [f32], rank: usize) {
    for index in 0..rank {
        let cols = down.len() / rank;
        let row = &mut down[index * cols..][..cols];
        let length = sum_pairs(row, row, |a, b| a * b).sqrt();
        if !length.is_normal() {
            continue;
        }
        let power = f32::from_bits(length.to_bits() & f32::INFINITY.to_bits());
        for value in row {
            *value /= power;
        }
        for value in up[index..].iter_mut().step_by(rank) {
            *value *= power;
        }
    }
}

impl Adapters {
    /// Whether it has terms of LoHa or LoKr, which are worked out for each weight.
    pub fn has_products(&self) -> bool {
        !self.hadamard.is_empty() || !self.kronecker.is_empty()
    }

    /// Whether [`Self::amend`] changes anything.
    pub fn amends(&self) -> bool {
        self.scaling.is_some() || self.has_products()
    }

    /// The floats that [`Self::load`] takes for one update.
    pub fn len(update: &Update, cols: usize) -> usize {
        let hadamard = update.hadamard.iter().flatten();
        let ranks = update.rank() + hadamard.map(|product| product.rank()).sum::<usize>();
        let terms = update.kronecker.iter();
        let factors = terms.flat_map(|term| [&term.left, &term.right]);
        let kronecker: usize = factors.map(|factor| factor.rows() * factor.cols()).sum();
        (ranks + update.scalings()) * (update.rows.len() + cols) + kronecker
    }

    /// One run for each of `updates`.
    pub fn load(pool: &Arc<Pool>, updates: &[Update]) -> Result<Vec<Self>> {
        let mut runs = Vec::new();
        let mut first_rank = 0;
        for update in updates {
            let rank = update.rank();
            let rows = update.rows.len();
            let mut factors = update.concatenated()?;
            normalize_down(&mut factors.up, &mut factors.down, rank);

            let mut hadamard = Vec::new();
            for [first, second] in &update.hadamard {
                hadamard.push([
                    LowRank::new(pool, &first.decode()?, rows)?,
                    LowRank::new(pool, &second.decode()?, rows)?,
                ]);
            }
            let mut kronecker = Vec::new();
            for term in &update.kronecker {
                kronecker.push(Kronecker {
                    first_row: term.first_row,
                    scale: term.scale,
                    left: Factor::decoded(pool, &term.left)?,
                    right: Factor::decoded(pool, &term.right)?,
                    scaling: Scaling::load(pool, term.scaling.as_ref())?,
                });
            }
            runs.push(Self {
                rows: update.rows.clone(),
                rank,
                ranks: first_rank..first_rank + rank,
                scaling: Scaling::load(pool, update.scaling.as_ref())?,
                low_rank: LowRank::new(pool, &factors, rows)?,
                hadamard,
                kronecker,
            });
            first_rank += rank;
        }
        Ok(runs)
    }

    /// The row of `up` for the matrix's `row`, if that is in this run.
    pub fn up_row(&self, row: usize) -> Option<&[f32]> {
        self.rows
            .contains(&row)
            .then(|| self.low_rank.up.row(row - self.rows.start))
    }

    /// The row of `down` for `rank`, which counts through all runs, if that is one of this run's.
    pub fn down_row(&self, rank: usize) -> Option<&[f32]> {
        self.ranks
            .contains(&rank)
            .then(|| self.low_rank.down.row(rank - self.ranks.start))
    }

    /// Makes all changes but the low-rank terms to the values of the matrix's `row` from `start`
    /// on.
    pub fn amend(&self, isa: Isa, row: usize, start: usize, out: &mut [f32]) {
        if !self.rows.contains(&row) {
            return;
        }
        let own_row = row - self.rows.start;
        if let Some(Scaling { rows, columns }) = &self.scaling {
            let of_row = rows[own_row];
            dispatch!(isa, _ => combine(out, &columns[start..], |weight, of_column| weight * of_row * of_column));
        }
        for [first, second] in &self.hadamard {
            dispatch!(isa, _ => for (start, out) in (start..).step_by(SPAN).zip(out.chunks_mut(SPAN)) {
                let mut product = first.span(own_row, start);
                combine(&mut product, &second.span(own_row, start), |a, b| a * b);
                combine(out, &product, |weight, product| weight + product);
            });
        }
        for term in &self.kronecker {
            term.add(isa, row, own_row, start, out);
        }
    }

    /// Adds the low-rank terms to all values of the matrix's `row`.
    pub fn add_low_rank(&self, isa: Isa, row: usize, out: &mut [f32]) {
        if self.rank == 0 || !self.rows.contains(&row) {
            return;
        }
        dispatch!(isa, _ => for (index, out) in out.chunks_mut(SPAN).enumerate() {
            let product = self.low_rank.span(row - self.rows.start, index * SPAN);
            combine(out, &product, |weight, product| weight + product);
        });
    }
}

impl Kronecker {
    /// Adds its values in the matrix's `row`, which is `row_in_run` of its run, from `start` on.
    fn add(&self, isa: Isa, row: usize, row_in_run: usize, start: usize, out: &mut [f32]) {
        let row = row - self.first_row;
        let left = self.left.row(row / self.right.rows);
        let right = self.right.row(row % self.right.rows);
        dispatch!(isa, _ => for piece in pieces(out, start, right.len()) {
            let factor = self.scale * left[piece.tile];
            let first_col = piece.tile * right.len() + piece.offset;
            let right = &right[piece.offset..];
            let Some(Scaling { rows, columns }) = &self.scaling else {
                combine(piece.values, right, |weight, right| weight + factor * right);
                continue;
            };
            let factor = factor * rows[row_in_run];
            let terms = right.iter().zip(&columns[first_col..]);
            for (weight, (right, of_column)) in piece.values.iter_mut().zip(terms) {
                *weight += factor * right * of_column;
            }
        });
    }
}
