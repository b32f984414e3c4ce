//! Matrices as plain slices, and the ways in which threads share an output.

use std::ops::Range;
use std::sync::Mutex;

use super::math::combine;
use super::simd::{Isa, Upcoming, dispatch};
use super::sync::lock;

/// Rows to read.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub values: &'a [f32],
    pub count: usize,
    pub cols: usize,
    pub stride: usize,
}

impl<'a> Rows<'a> {
    /// Rows with no gaps between them.
    pub fn dense(values: &'a [f32], count: usize, cols: usize) -> Self {
        Self {
            values,
            count,
            cols,
            stride: cols,
        }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.cols]
    }

    /// The address of `row`.
    #[inline(always)]
    pub fn upcoming(&self, row: usize) -> Upcoming {
        Upcoming::of(self.values).part(row * self.stride, self.cols)
    }

    /// Without the first `rows` rows and `cols` columns. Some of each remain.
    pub fn skip(self, rows: usize, cols: usize) -> Self {
        let values = &self.values[rows * self.stride + cols..];
        Self {
            values,
            count: self.count - rows,
            cols: self.cols - cols,
            ..self
        }
    }
}

/// Rows to write. There is at least one, and it is not empty.
pub struct RowsMut<'a> {
    pub values: &'a mut [f32],
    pub count: usize,
    pub cols: usize,
    pub stride: usize,
}

impl<'a> RowsMut<'a> {
    /// Rows with no gaps between them.
    pub fn dense(values: &'a mut [f32], count: usize, cols: usize) -> Self {
        Self {
            values,
            count,
            cols,
            stride: cols,
        }
    }

    /// The same rows in chunks of `height`, of which the last may be lower.
    pub fn chunks(self, height: usize) -> impl Iterator<Item = RowsMut<'a>> {
        let firsts = (0..self.count).step_by(height);
        let chunks = self.values.chunks_mut(height * self.stride).zip(firsts);
        chunks.map(move |(values, first)| RowsMut {
            values,
            count: height.min(self.count - first),
            cols: self.cols,
            stride: self.stride,
        })
    }

    pub fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.cols]
    }
}

/// The part of a row that lies in one tile of columns.
pub struct Piece<'a> {
    /// The tile's number.
    pub tile: usize,
    /// Where the piece starts in the tile.
    pub offset: usize,
    pub values: &'a mut [f32],
}

/// Cuts `values`, which start at column `start`, at each multiple of `width`.
pub fn pieces(
    mut values: &mut [f32],
    mut start: usize,
    width: usize,
) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || {
        let tile = start / width;
        let offset = start % width;
        let len = values.len().min(width - offset);
        start += len;
        let values = values.split_off_mut(..len)?;
        (len > 0).then_some(Piece {
            tile,
            offset,
            values,
        })
    })
}

/// Rows that several threads fill, each with its own range of columns.
///
/// Borrows cannot be split by column, so each chunk of rows has a lock. It is held for one row's
/// copy.
pub struct SharedRows<'a> {
    chunks: [Option<Mutex<RowsMut<'a>>>; CHUNKS],
    height: usize,
    all: Upcoming,
    stride: usize,
}

const CHUNKS: usize = 64;

impl<'a> SharedRows<'a> {
    pub fn new(rows: RowsMut<'a>) -> Self {
        let height = rows.count.div_ceil(CHUNKS);
        let all = Upcoming::of(rows.values);
        let stride = rows.stride;
        let mut chunks = rows.chunks(height);
        Self {
            chunks: std::array::from_fn(|_| chunks.next().map(Mutex::new)),
            height,
            all,
            stride,
        }
    }

    pub fn write(&self, row: usize, write: impl FnOnce(&mut [f32])) {
        let chunk = self.chunks[row / self.height]
            .as_ref()
            .expect("the row exists");
        write(lock(chunk).row(row % self.height));
    }

    /// These columns of `row`, which need not exist.
    pub fn upcoming(&self, row: usize, cols: Range<usize>) -> Upcoming {
        self.all.part(row * self.stride + cols.start, cols.len())
    }
}

/// How results meet what is in the output already.
#[derive(Clone, Copy)]
pub enum Store<'a> {
    Overwrite,
    Add,
    /// Added after each column is multiplied by its own factor.
    AddGated(&'a [f32]),
}

impl Store<'_> {
    /// Puts into `row` what `compute(first column, results)` gives, in pieces that stay in the L1
    /// cache.
    pub fn compute(self, isa: Isa, row: &mut [f32], compute: impl Fn(usize, &mut [f32])) {
        const PIECE: usize = 512;
        if let Self::Overwrite = self {
            for (index, piece) in row.chunks_mut(PIECE).enumerate() {
                compute(index * PIECE, piece);
            }
            return;
        }
        let mut results = [0.0; PIECE];
        for first in (0..row.len()).step_by(PIECE) {
            let results = &mut results[..PIECE.min(row.len() - first)];
            compute(first, results);
            self.put(isa, results, row, first);
        }
    }

    /// Puts `results` into `row`, from column `first`.
    pub fn put(self, isa: Isa, results: &[f32], row: &mut [f32], first: usize) {
        let out = &mut row[first..][..results.len()];
        match self {
            Self::Overwrite => out.copy_from_slice(results),
            Self::Add => dispatch!(isa, _ => combine(out, results, |old, new| old + new)),
            Self::AddGated(gate) => dispatch!(isa, _ => {
                for ((out, result), gate) in out.iter_mut().zip(results).zip(&gate[first..]) {
                    *out += gate * result;
                }
            }),
        }
    }
}
