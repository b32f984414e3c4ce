//! Adapters on the device. They are folded into the decoding of a matrix, so the matmuls that follow cost what they
//! did without them, and `fast` rounds the adapted weights just as it would a dense merge.

use std::ops::Range;

use super::aligned::Aligned;
use super::arguments;
use super::device::Device;
use super::driver::memory::{Allocation, Purpose};
use super::gemm::{Dense, Gemm};
use super::parts::Run;
use super::pointwise::Mapping;
use super::span::Span;
use super::upload::write_values;
use crate::backend::update::{self, Factors, Update};
use crate::gpu::layout::padded;
use crate::gpu::source::Source;
use crate::{Element, Result};

const KRONECKER_THREADS: usize = 256;

/// An [`Update`] on the device.
pub struct DeviceUpdate {
    pub rows: Range<usize>,
    /// One less than the factors of the packed weights: what a delta must add of them.
    growth: Option<Scaling>,
    low_rank: Option<LowRank>,
    hadamard: Vec<[LowRank; 2]>,
    kronecker: Vec<(Kronecker, Option<Scaling>)>,
}

/// The operands of `up · down`: `up` as activations, and the transposed `down` as weights.
struct LowRank {
    /// The matrix's rows that `up` has.
    rows: Range<usize>,
    rank: usize,
    up: Allocation,
    down: Allocation,
}

struct Kronecker {
    first_row: usize,
    scale: f32,
    left: Factor,
    right: Factor,
}

/// Dense F32.
struct Factor {
    values: Allocation,
    rows: usize,
    cols: usize,
}

/// `rows[r] · columns[c] - offset`, as `(columns[c] - offset) + (rows[r] - 1) · columns[c]`. Gains lie near 1, and BF16
/// would round their differences from it away.
struct Scaling {
    every_row: Factor,
    rest: Kronecker,
}

impl Device {
    /// For a matrix of `cols` columns.
    pub fn upload_update(&self, update: &Update, cols: usize) -> Result<DeviceUpdate> {
        let low_rank = |factors| self.upload_low_rank(factors, update.rows.clone(), cols);
        let scaling = |scaling: &Option<update::Scaling>, offset| {
            let upload = |scaling| self.upload_scaling(scaling, update.rows.start, offset);
            scaling.as_ref().map(upload).transpose()
        };
        let mut hadamard = Vec::new();
        for [first, second] in &update.hadamard {
            hadamard.push([low_rank(first.decode()?)?, low_rank(second.decode()?)?]);
        }
        let mut kronecker = Vec::new();
        for term in &update.kronecker {
            let product = Kronecker {
                first_row: term.first_row,
                scale: term.scale,
                left: self.upload_factor(&term.left.decode()?, term.left.rows())?,
                right: self.upload_factor(&term.right.decode()?, term.right.rows())?,
            };
            kronecker.push((product, scaling(&term.scaling, 0.0)?));
        }
        Ok(DeviceUpdate {
            rows: update.rows.clone(),
            growth: scaling(&update.scaling, 1.0)?,
            low_rank: match update.rank() {
                0 => None,
                _ => Some(low_rank(update.concatenated()?)?),
            },
            hadamard,
            kronecker,
        })
    }

    fn upload_low_rank(
        &self,
        factors: Factors,
        rows: Range<usize>,
        cols: usize,
    ) -> Result<LowRank> {
        let Factors { up, down, rank } = factors;
        let pitch = 2 * padded(rank);
        let fill = |first_row: usize, bytes: &mut [u8]| {
            bytes.fill(0);
            let rows = up[first_row * rank..].chunks_exact(rank);
            for (to, row) in bytes.chunks_exact_mut(pitch).zip(rows) {
                write_values(row, Element::Activation, to);
            }
            Ok(())
        };
        let source = Source {
            rows: rows.len(),
            pitch,
            fill: &fill,
        };
        let column = |col: usize| down[col..].iter().step_by(cols).copied();
        let transposed: Vec<f32> = (0..cols).flat_map(column).collect();
        Ok(LowRank {
            rows,
            rank,
            up: self.upload(Purpose::Lasting, source)?,
            down: self.upload_dense(&transposed, 1, rank)?,
        })
    }

    fn upload_scaling(
        &self,
        scaling: &update::Scaling,
        first_row: usize,
        offset: f32,
    ) -> Result<Scaling> {
        let less = |gains: &[f32], offset: f32| -> Vec<f32> {
            gains.iter().map(|gain| gain - offset).collect()
        };
        let update::Scaling { rows, columns } = scaling;
        Ok(Scaling {
            every_row: self.upload_factor(&less(columns, offset), 1)?,
            rest: Kronecker {
                first_row,
                scale: 1.0,
                left: self.upload_factor(&less(rows, 1.0), rows.len())?,
                right: self.upload_factor(columns, 1)?,
            },
        })
    }

    fn upload_factor(&self, values: &[f32], rows: usize) -> Result<Factor> {
        Ok(Factor {
            values: self.upload_values(Purpose::Lasting, values, Element::F32)?,
            rows,
            cols: values.len() / rows,
        })
    }

    /// What `update` adds to the weights of `run`, whose rows are among its own, as dense BF16.
    pub fn expand(&self, update: &DeviceUpdate, run: Run, cols: usize) -> Result<Aligned> {
        let rows = &run.rows();
        let delta = match &update.low_rank {
            Some(low_rank) => self.expand_low_rank(low_rank, rows, cols)?,
            None => self.zeroed_temporary(rows.len(), cols, Element::Activation)?,
        };
        let add_product = |x: Aligned, times: Aligned| {
            let product = Mapping {
                times: Some(*times),
                residual: true,
                ..Mapping::copy(*x)
            };
            self.map(product, *delta)
        };
        for [first, second] in &update.hadamard {
            let first = self.expand_low_rank(first, rows, cols)?;
            add_product(first, self.expand_low_rank(second, rows, cols)?)?;
        }
        for (term, scaling) in &update.kronecker {
            let Some(scaling) = scaling else {
                self.add_kronecker(term, rows, *delta)?;
                continue;
            };
            let unscaled = self.zeroed_temporary(rows.len(), cols, Element::Activation)?;
            self.add_kronecker(term, rows, *unscaled)?;
            add_product(unscaled, self.expand_scaling(scaling, rows)?)?;
        }
        if let Some(growth) = &update.growth {
            let weights = self.temporary(rows.len(), cols, Element::Activation)?;
            self.decode_run(run, *weights)?;
            add_product(weights, self.expand_scaling(growth, rows)?)?;
        }
        Ok(delta)
    }

    fn expand_low_rank(&self, term: &LowRank, rows: &Range<usize>, cols: usize) -> Result<Aligned> {
        let out = self.temporary(rows.len(), cols, Element::Activation)?;
        let up = Span::padded(
            term.up.address,
            term.rows.len(),
            term.rank,
            Element::Activation,
        );
        let up = up.slice_rows(rows.start - term.rows.start..rows.end - term.rows.start);
        let gemm = Gemm::matmul(
            up.into(),
            Dense::uploaded(&term.down, cols, term.rank),
            *out,
        );
        // SAFETY: `upload_low_rank` gave the factors these shapes, and the output has their product's.
        unsafe { self.multiply(&gemm) }?;
        Ok(out)
    }

    fn expand_scaling(&self, scaling: &Scaling, rows: &Range<usize>) -> Result<Aligned> {
        let Factor { values, cols, .. } = &scaling.every_row;
        let out = self.temporary(rows.len(), *cols, Element::Activation)?;
        let every_row = Span::padded(values.address, 1, *cols, Element::F32);
        self.map(Mapping::copy(every_row.repeated(rows.len())), *out)?;
        self.add_kronecker(&scaling.rest, rows, *out)?;
        Ok(out)
    }

    /// Adds what `term` has for the matrix's `rows` to `out`.
    fn add_kronecker(&self, term: &Kronecker, rows: &Range<usize>, out: Span) -> Result<()> {
        let argument = arguments::Kronecker {
            left: term.left.values.address,
            right: term.right.values.address,
            left_cols: term.left.cols as i32,
            right_rows: term.right.rows as i32,
            right_cols: term.right.cols as i32,
            first_row: (rows.start - term.first_row) as i32,
            scale: term.scale,
        };
        let launch = self.launch_plain("pointwise", "add_kronecker", rows.len(), KRONECKER_THREADS);
        let launch = launch.grid_y(out.cols.div_ceil(KRONECKER_THREADS));
        // SAFETY: `Update::from_adapters` checked that the product covers these rows and has this width.
        unsafe { launch.run(&[&argument, &out.argument()]) }
    }
}
