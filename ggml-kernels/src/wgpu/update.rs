//! Adapters on the device. They are merged into each panel as it is decoded, so the GEMM costs what it did without them,
//! and `fast` rounds the adapted weights just as it would a dense merge.

use std::ops::Range;

use super::device::launch::Launch;
use super::device::memory::{Allocation, Purpose};
use super::device::recorder::Recorder;
use super::device::span::{Span, Target};
use super::gemm::{Epilogue, Rows};
use super::plan::layout::{Scratch, whole_cells};
use super::pointwise::Formula;
use super::shaders::catalog;
use crate::backend::update::{self, Factors, Update};
use crate::{Activation, Result};

/// An [`Update`], and its values on the device.
pub struct DeviceUpdate {
    pub rows: Range<usize>,
    gains: Option<Gains>,
    low_rank: Option<LowRank>,
    hadamard: Vec<[LowRank; 2]>,
    kronecker: Vec<Kronecker>,
}

/// The operands of `up · down`: `up`, and `down` transposed. The rank is padded with zeros.
struct LowRank {
    rank: usize,
    up: Allocation,
    down: Allocation,
}

struct Kronecker {
    term: update::Kronecker,
    left: Allocation,
    right: Allocation,
    gains: Option<Gains>,
}

struct Gains {
    rows: Allocation,
    columns: Allocation,
}

impl Launch {
    /// The gains of `out`, which starts at an update's row `first`.
    fn gains(self, gains: &Gains, first: usize, out: &Span) -> Self {
        self.buffer("row_gains", &gains.rows.buffer)
            .tensor(
                "column_gains",
                &Span::dense(&gains.columns.buffer, 1, out.cols),
            )
            .number("first_gain", first)
    }
}

impl Recorder<'_> {
    pub fn upload_update(&mut self, update: &Update) -> Result<DeviceUpdate> {
        let mut hadamard = Vec::new();
        for [first, second] in &update.hadamard {
            hadamard.push([
                self.upload_low_rank(first.decode()?)?,
                self.upload_low_rank(second.decode()?)?,
            ]);
        }
        let mut kronecker = Vec::new();
        for term in &update.kronecker {
            kronecker.push(Kronecker {
                term: term.clone(),
                left: self.upload(Purpose::Lasting, &term.left.decode()?)?,
                right: self.upload(Purpose::Lasting, &term.right.decode()?)?,
                gains: self.upload_gains(term.scaling.as_ref())?,
            });
        }
        Ok(DeviceUpdate {
            rows: update.rows.clone(),
            gains: self.upload_gains(update.scaling.as_ref())?,
            low_rank: match update.rank() {
                0 => None,
                _ => Some(self.upload_low_rank(update.concatenated()?)?),
            },
            hadamard,
            kronecker,
        })
    }

    fn upload_low_rank(&mut self, Factors { up, down, rank }: Factors) -> Result<LowRank> {
        let padded_rank = whole_cells(rank);
        let mut padded_up = vec![0.0; up.len() / rank * padded_rank];
        for (to, row) in padded_up
            .chunks_exact_mut(padded_rank)
            .zip(up.chunks_exact(rank))
        {
            to[..rank].copy_from_slice(row);
        }
        let cols = down.len() / rank;
        let mut transposed = vec![0.0; cols * padded_rank];
        for (col, to) in transposed.chunks_exact_mut(padded_rank).enumerate() {
            for (to, row) in to.iter_mut().zip(down.chunks_exact(cols)) {
                *to = row[col];
            }
        }
        Ok(LowRank {
            rank: padded_rank,
            up: self.upload(Purpose::Lasting, &padded_up)?,
            down: self.upload(Purpose::Lasting, &transposed)?,
        })
    }

    fn upload_gains(&mut self, scaling: Option<&update::Scaling>) -> Result<Option<Gains>> {
        let Some(scaling) = scaling else {
            return Ok(None);
        };
        Ok(Some(Gains {
            rows: self.upload(Purpose::Lasting, &scaling.rows)?,
            columns: self.upload(Purpose::Lasting, &scaling.columns)?,
        }))
    }

    /// Merges `update` into `weights`, which are the matrix's rows from `first_row` on and are all among its own.
    pub fn merge(&mut self, update: &DeviceUpdate, first_row: usize, weights: &Span) -> Result<()> {
        let first = first_row - update.rows.start;
        let on_weights = || Launch::new(catalog::kronecker()).tensor("out", weights);
        if let Some(gains) = &update.gains {
            self.run_on_cells(on_weights().gains(gains, first, weights), weights)?;
        }
        if let Some(term) = &update.low_rank {
            self.expand(term, first, Target::adding_to(weights.clone()))?;
        }
        for [first_term, second_term] in &update.hadamard {
            let factor = |scratch| Span::dense(&self.scratch(scratch), weights.rows, weights.cols);
            let [x, times] = [Scratch::FirstFactor, Scratch::SecondFactor].map(factor);
            self.expand(first_term, first, Target::replacing(x.clone()))?;
            self.expand(second_term, first, Target::replacing(times.clone()))?;
            let product = Formula {
                x,
                activation: Activation::Identity,
                factor: 1.0,
                times: Some(times),
            };
            self.map(&product, &Target::adding_to(weights.clone()))?;
        }
        for Kronecker {
            term,
            left,
            right,
            gains,
        } in &update.kronecker
        {
            let mut launch = on_weights()
                .buffer("left", &left.buffer)
                .buffer("right", &right.buffer)
                .number("first_product_row", first_row - term.first_row)
                .number("right_rows", term.right.rows())
                .number("right_cols", term.right.cols())
                .float("scale", term.scale);
            if let Some(gains) = gains {
                launch = launch.gains(gains, first, weights);
            }
            self.run_on_cells(launch, weights)?;
        }
        Ok(())
    }

    /// The rows of `up · down` from `first` on.
    fn expand(&mut self, term: &LowRank, first: usize, out: Target) -> Result<()> {
        let end = first + out.span.rows;
        let up = Span::dense(&term.up.buffer, end, term.rank).slice_rows(first..end);
        let down = Span::dense(&term.down.buffer, out.span.cols, term.rank);
        self.multiply(
            &Rows::floats(up),
            &Rows::floats(down),
            &Epilogue::plain(out),
        )
    }
}
