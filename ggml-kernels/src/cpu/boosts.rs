//! Finding a matrix's boosts, by the rule of [`balance`], and applying them.

use std::ops::Range;
use std::sync::Mutex;

use super::gemm::WeightRows;
use super::lanes::Coded;
use super::math::{combine, length};
use super::simd::{Isa, dispatch};
use super::sync::lock;
use super::weights::Adapted;
use super::workers::Workers;
use crate::Result;
use crate::balance::{self, ColumnMaxima, root_mean_square};

/// The first task settles most matrices.
const ROWS_IN_TASK: usize = 64;

/// What some of the matrix's rows have shown.
struct Survey<'a> {
    columns: ColumnMaxima<'a>,
    /// For each rank, the largest of its `up` values, each as a multiple of its row's root mean
    /// square.
    gains: Vec<f32>,
}

/// The boosts of `matrix`, or `None` if all are 1. The result means nothing if the workers were
/// stopped.
pub fn find(workers: &mut Workers<'_>, matrix: &Adapted) -> Result<Option<Vec<f32>>> {
    let isa = workers.machine.isa;
    let rows = matrix.rows();
    let cuts = balance::cuts(&matrix.parts)?;
    let empty_survey = || Survey {
        columns: ColumnMaxima::new(&cuts),
        gains: vec![0.0; matrix.rank()],
    };

    let whole = Mutex::new(empty_survey());
    let tasks = (0..rows).step_by(ROWS_IN_TASK);
    let needed_tasks = tasks.take_while(|_| !lock(&whole).columns.is_settled());
    workers.run(needed_tasks, |first, _| {
        let mut own = empty_survey();
        let mut values = vec![0.0; cuts.len()];
        for row in first..rows.min(first + ROWS_IN_TASK) {
            matrix.decode(isa, row, 0, &mut values);
            let rms = root_mean_square(&values, &cuts);
            own.columns.add_row(&values, rms);
            for run in &matrix.adapters {
                let gains = &mut own.gains[run.ranks.clone()];
                let up = run.up_row(row).unwrap_or_default();
                combine(gains, up, |gain, up| gain.max(up.abs() / rms));
            }
        }
        let mut whole = lock(&whole);
        whole.columns.merge(&own.columns);
        combine(&mut whole.gains, &own.gains, f32::max);
    });

    // The rows of `down` meet the same rounded activations, so they count as rows too. Each is
    // measured against the weights that it adds to, where those are the larger: a faint adapter
    // must not undo the boosts that they need.
    let Survey { columns, gains } = &mut *lock(&whole);
    for (rank, gain) in gains.iter().enumerate() {
        let row = matrix.down_row(rank);
        columns.add_row(row, root_mean_square(row, &cuts).max(gain.recip()));
    }
    Ok(columns.boosts())
}

/// Weights with each column multiplied by its boost.
pub struct Boosted<'a> {
    pub isa: Isa,
    pub weights: &'a dyn WeightRows,
    pub boosts: Option<&'a [f32]>,
}

impl WeightRows for Boosted<'_> {
    fn decode(&self, row: usize, start: usize, out: &mut [f32]) {
        self.weights.decode(row, start, out);
        if let Some(boosts) = self.boosts {
            let boosts = &boosts[start..];
            dispatch!(self.isa, _ => combine(out, boosts, |weight, boost| weight * boost));
        }
    }

    fn coded(&self, first: usize, span: Range<usize>) -> Option<Coded<'_>> {
        match self.boosts {
            Some(_) => None,
            None => self.weights.coded(first, span),
        }
    }

    fn stored_codes(&self, row: usize, span: Range<usize>) -> Option<(&[u8], f32)> {
        let codes = self.weights.stored_codes(row, span);
        codes.filter(|_| self.boosts.is_none())
    }
}

/// The length of each row of `matrix` with its `boosts`. They mean nothing if the workers were
/// stopped.
pub fn row_lengths(
    workers: &mut Workers<'_>,
    matrix: &Adapted,
    boosts: Option<&[f32]>,
) -> Vec<f32> {
    let isa = workers.machine.isa;
    let mut lengths = vec![0.0; matrix.rows()];
    workers.run(
        lengths.chunks_mut(ROWS_IN_TASK).enumerate(),
        |(task, lengths), _| {
            let weights = &|row, start, out: &mut [f32]| matrix.decode(isa, row, start, out);
            let boosted = Boosted {
                isa,
                weights,
                boosts,
            };
            let mut values = vec![0.0; matrix.parts[0].cols()];
            for (row, own) in (task * ROWS_IN_TASK..).zip(lengths) {
                boosted.decode(row, 0, &mut values);
                *own = length(isa, &values);
            }
        },
    );
    lengths
}
