//! A matrix's adapters as a backend takes them: by runs of rows, with their order resolved.

use std::ops::Range;

use super::adapter::{Adapter, Gains, LowRank, Term};
use crate::error::require;
use crate::{Packed, Result};

/// One run of a matrix's rows, which act as the packed weights times `scaling`, plus some terms.
#[derive(Clone, Debug)]
pub struct Update {
    pub rows: Range<usize>,
    pub scaling: Option<Scaling>,
    low_rank: Vec<Product>,
    /// The two factors of each elementwise product.
    pub hadamard: Vec<[Product; 2]>,
    pub kronecker: Vec<Kronecker>,
}

/// The value in row `r` of a run and column `c` is multiplied by `rows[r] · columns[c]`.
#[derive(Clone, Debug)]
pub struct Scaling {
    pub rows: Vec<f32>,
    pub columns: Vec<f32>,
}

/// A run's rows of a low-rank matrix.
#[derive(Clone, Debug)]
pub struct Product {
    up: Packed,
    down: Packed,
    scale: f32,
    scaling: Option<Scaling>,
}

/// Row `r` of the matrix gets row `r - first_row` of `scale · (left ⊗ right)`, times `scaling`.
#[derive(Clone, Debug)]
pub struct Kronecker {
    pub first_row: usize,
    pub scale: f32,
    pub left: Packed,
    pub right: Packed,
    pub scaling: Option<Scaling>,
}

/// A low-rank matrix, decoded: `up` is `[rows, rank]`, and `down` is `[rank, cols]`.
pub struct Factors {
    pub up: Vec<f32>,
    pub down: Vec<f32>,
    pub rank: usize,
}

impl Update {
    /// Cuts `adapters` into runs of rows that do not overlap, in order.
    pub(crate) fn from_adapters(
        adapters: &[Adapter],
        rows: usize,
        cols: usize,
    ) -> Result<Vec<Self>> {
        let mut edges = Vec::new();
        for adapter in adapters {
            let reach = adapter.rows();
            let width = adapter.cols();
            require!(
                reach.end <= rows && width == cols,
                "adapter",
                "rows {reach:?} of {width} columns do not fit a {rows} x {cols} matrix"
            );
            edges.extend([reach.start, reach.end]);
        }
        edges.sort_unstable();
        edges.dedup();

        let mut updates = Vec::new();
        for edge in edges.windows(2) {
            let covers = |adapter: &&Adapter| adapter.rows().contains(&edge[0]);
            let covering: Vec<_> = adapters.iter().filter(covers).collect();
            if !covering.is_empty() {
                updates.push(Self::new(edge[0]..edge[1], &covering)?);
            }
        }
        Ok(updates)
    }

    fn new(rows: Range<usize>, adapters: &[&Adapter]) -> Result<Self> {
        let mut update = Self {
            rows: rows.clone(),
            scaling: None,
            low_rank: Vec::new(),
            hadamard: Vec::new(),
            kronecker: Vec::new(),
        };
        // From the last to the first, so that each term meets all the rescalings that follow it.
        for adapter in adapters.iter().rev() {
            let own_rows = rows.start - adapter.first_row..rows.end - adapter.first_row;
            let scaling = Scaling::times(update.scaling.clone(), adapter, own_rows.clone());
            let product = |LowRank { up, down }: &LowRank, scale, scaling| -> Result<_> {
                Ok(Product {
                    up: up.slice_rows(own_rows.clone())?,
                    down: down.clone(),
                    scale,
                    scaling,
                })
            };
            match &adapter.term {
                Term::Rescale { .. } => update.scaling = scaling,
                Term::LowRank(only) => {
                    let term = product(only, adapter.scale, scaling)?;
                    update.low_rank.insert(0, term);
                }
                Term::Hadamard(products) => {
                    let [first, second] = &**products;
                    let first = product(first, adapter.scale, scaling)?;
                    let second = product(second, 1.0, None)?;
                    update.hadamard.insert(0, [first, second]);
                }
                Term::Kronecker { left, right } => {
                    let term = Kronecker {
                        first_row: adapter.first_row,
                        scale: adapter.scale,
                        left: left.clone(),
                        right: right.clone(),
                        scaling,
                    };
                    update.kronecker.insert(0, term);
                }
            }
        }
        Ok(update)
    }

    /// The ranks of the low-rank terms, added up.
    pub(crate) fn rank(&self) -> usize {
        self.low_rank.iter().map(Product::rank).sum()
    }

    /// Whether it has terms of LoHa or LoKr, which are worked out for each weight.
    pub(crate) fn has_products(&self) -> bool {
        !self.hadamard.is_empty() || !self.kronecker.is_empty()
    }

    /// Whether it changes the weights themselves, and does not only add low-rank terms.
    pub(crate) fn amends(&self) -> bool {
        self.scaling.is_some() || self.has_products()
    }

    /// The low-rank terms as one.
    pub(crate) fn concatenated(&self) -> Result<Factors> {
        let rank = self.rank();
        let mut up = vec![0.0; self.rows.len() * rank];
        let mut down = Vec::new();
        let mut first_rank = 0;
        for term in &self.low_rank {
            let own = term.decode()?;
            let own_rows = own.up.chunks_exact(own.rank);
            for (row, own_row) in up.chunks_exact_mut(rank).zip(own_rows) {
                row[first_rank..][..own.rank].copy_from_slice(own_row);
            }
            down.extend(own.down);
            first_rank += own.rank;
        }
        Ok(Factors { up, down, rank })
    }

    /// How many [`Scaling`]s a backend holds. Those of low-rank terms become part of the factors.
    pub(crate) fn scalings(&self) -> usize {
        let of_terms = self.kronecker.iter().flat_map(|term| &term.scaling);
        of_terms.chain(&self.scaling).count()
    }
}

impl Scaling {
    /// `scaling` times any gains that `adapter` has for `own_rows` of its rows.
    fn times(scaling: Option<Self>, adapter: &Adapter, own_rows: Range<usize>) -> Option<Self> {
        let Some(gains) = &adapter.gains else {
            return scaling;
        };
        let mut scaling = scaling.unwrap_or_else(|| Self {
            rows: vec![1.0; own_rows.len()],
            columns: vec![1.0; adapter.cols()],
        });
        match gains {
            Gains::Rows(gains) => multiply(&mut scaling.rows, &gains[own_rows]),
            Gains::Columns(gains) => multiply(&mut scaling.columns, gains),
        }
        Some(scaling)
    }
}

impl Product {
    pub(crate) fn rank(&self) -> usize {
        self.down.rows()
    }

    /// Its factors, which carry its scale and its scaling.
    pub(crate) fn decode(&self) -> Result<Factors> {
        let rank = self.rank();
        let mut up = self.up.decode()?;
        let mut down = self.down.decode()?;
        for (index, row) in up.chunks_exact_mut(rank).enumerate() {
            let gain = self.scaling.as_ref().map_or(1.0, |own| own.rows[index]);
            row.iter_mut().for_each(|value| *value *= self.scale * gain);
        }
        if let Some(Scaling { columns, .. }) = &self.scaling {
            for row in down.chunks_exact_mut(columns.len()) {
                multiply(row, columns);
            }
        }
        Ok(Factors { up, down, rank })
    }
}

fn multiply(values: &mut [f32], factors: &[f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}
