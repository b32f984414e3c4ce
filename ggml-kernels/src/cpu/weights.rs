//! A matrix on the CPU: its packed rows, wherever the caller keeps them, and its adapters.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use super::adapters::Adapters;
use super::codes::SUPERBLOCK;
use super::lanes::Coded;
use super::simd::{Isa, LINE, dispatch, fetch_ahead};
use super::sync::lock;
use super::{matvec, unpack};
use crate::{Format, Packed, Precision};

/// A matrix's handle. An operation takes the current version, so adapters can be changed while it
/// runs.
pub struct Weights {
    current: Mutex<Arc<Adapted>>,
}

/// A matrix with one set of adapters.
pub struct Adapted {
    pub parts: Vec<Packed>,
    pub adapters: Vec<Adapters>,
    /// See [`balance`](crate::balance). They are found by the first matmul that needs them, and
    /// most matrices have none.
    pub boosts: OnceLock<Option<Vec<f32>>>,
    /// Of each row with its boosts. They are found by the first matmul by Strassen's method.
    pub lengths: OnceLock<Vec<f32>>,
}

impl Weights {
    pub fn new(parts: &[Packed]) -> Self {
        Self {
            current: Mutex::new(Adapted::new(parts, Vec::new())),
        }
    }

    pub fn current(&self) -> Arc<Adapted> {
        lock(&self.current).clone()
    }

    pub fn set_adapters(&self, adapters: Vec<Adapters>) {
        let mut current = lock(&self.current);
        *current = Adapted::new(&current.parts, adapters);
    }
}

impl Adapted {
    pub fn new(parts: &[Packed], adapters: Vec<Adapters>) -> Arc<Self> {
        Arc::new(Self {
            parts: parts.to_vec(),
            adapters,
            boosts: OnceLock::new(),
            lengths: OnceLock::new(),
        })
    }

    pub fn rows(&self) -> usize {
        self.parts.iter().map(Packed::rows).sum()
    }

    /// Of all low-rank adapters together.
    pub fn rank(&self) -> usize {
        self.adapters.iter().map(|run| run.rank).sum()
    }

    /// Decodes the values of `row` from `start` on, with all of their adapters but the low-rank
    /// terms.
    pub fn decode(&self, isa: Isa, row: usize, start: usize, out: &mut [f32]) {
        let (part, row_in_part) = self.locate(row);
        decode_row(isa, part, row_in_part, start, out);
        for run in &self.adapters {
            run.amend(isa, row, start, out);
        }
    }

    /// The values `span` of the [`LINE`] rows from `first`, if their stored codes are all there is to
    /// them.
    pub fn coded(&self, first: usize, span: Range<usize>) -> Option<Coded<'_>> {
        let (part, first) = self.locate(first);
        let is_whole = first + LINE <= part.rows() && span.len().is_multiple_of(SUPERBLOCK);
        if !is_whole || !part.is_plain() || self.adapters.iter().any(Adapters::amends) {
            return None;
        }
        let row = |lane| row_bytes(part, first + lane, span.clone());
        Coded::new(part.format(), part.row_bytes(), row)
    }

    /// The format of `row`, and the bytes of its `values`.
    pub fn stored(&self, row: usize, values: Range<usize>) -> (Format, &[u8]) {
        let (part, row) = self.locate(row);
        (part.format(), row_bytes(part, row, values))
    }

    /// A row of the adapters' `down` factors, which count as one matrix of [`Self::rank`] rows.
    pub fn down_row(&self, rank: usize) -> &[f32] {
        let row = self.adapters.iter().find_map(|run| run.down_row(rank));
        row.expect("some run has that rank")
    }

    /// The dot product of `row` with `input`, if it can be had without storing the decoded row.
    /// After its values, `input` has its `digits` if it was split for some precision.
    #[inline(always)]
    pub fn dot(
        &self,
        isa: Isa,
        row: usize,
        input: &[f32],
        digits: Option<Precision>,
    ) -> Option<f32> {
        let (part, row) = self.locate(row);
        if !self.adapters.is_empty() || !part.is_plain() {
            return None;
        }
        let format = part.format();
        let bytes = part.row(row);
        let (values, split) = input.split_at(part.cols());
        let in_integers =
            digits.and_then(|precision| matvec::dot(isa, precision, format, bytes, split));
        in_integers.or_else(|| unpack::dot(isa, format, bytes, values))
    }

    /// The group of the rotation that the matrix was stored with, if its codes can be multiplied as
    /// they are. An adapted matrix is decoded and rounded anew, as its dense merge would be.
    pub fn stored_convrot(&self) -> Option<usize> {
        Packed::shared_convrot(&self.parts).filter(|_| self.adapters.is_empty())
    }

    /// The stored codes `span` of `row`, and their scale. Only with [`Self::stored_convrot`].
    pub fn stored_codes(&self, row: usize, span: Range<usize>) -> (&[u8], f32) {
        let (part, row) = self.locate(row);
        let scale = part.row_scales(row).map_or(1.0, |scales| scales.get(0));
        (&part.row(row)[span], scale)
    }

    /// The part that has `row` of the matrix, and the row's index in it.
    fn locate(&self, mut row: usize) -> (&Packed, usize) {
        for part in &self.parts {
            if row < part.rows() {
                return (part, row);
            }
            row -= part.rows();
        }
        unreachable!("the row is in the matrix")
    }
}

/// Whether `parts` cost so little to decode that it pays to do so more than once. They do not if decoding also
/// `expands_products`, those of LoHa or LoKr.
pub fn decode_quickly(isa: Isa, parts: &[Packed], expands_products: bool) -> bool {
    let is_quick = |part: &Packed| part.is_plain() && unpack::is_common(isa, part.format());
    !expands_products && parts.iter().all(is_quick)
}

/// The bytes of the values `range` of `row`.
#[inline(always)]
fn row_bytes(packed: &Packed, row: usize, range: Range<usize>) -> &[u8] {
    let format = packed.format();
    // A block's length is a power of two, and a shift is cheaper than a division.
    let at = |col: usize| (col >> format.block_len().trailing_zeros()) * format.block_bytes();
    &packed.row(row)[at(range.start)..at(range.end)]
}

/// Decodes the values of `row` from `start` on, with their rotation undone and their scales applied.
pub fn decode_row(isa: Isa, packed: &Packed, row: usize, start: usize, out: &mut [f32]) {
    let end = start + out.len();
    if let Some(group) = packed.convrot_group()
        && !(start.is_multiple_of(group) && end.is_multiple_of(group))
    {
        // Only a group that is longer than a matmul's step is cut.
        let first = start - start % group;
        let mut whole = vec![0.0; end.next_multiple_of(group) - first];
        decode_row(isa, packed, row, first, &mut whole);
        return out.copy_from_slice(&whole[start - first..end - first]);
    }
    let bytes = row_bytes(packed, row, start..end);
    // The same values of the next rows are wanted next, and the hardware does not foresee that.
    let ahead = 3 * packed.row(row).len();
    if packed.look_up(bytes, out) {
        fetch_ahead(bytes, ahead);
    } else {
        unpack::decode(isa, packed.format(), bytes, ahead, out);
    }
    if !packed.is_plain() {
        dispatch!(isa, _ => packed.finish_values(row, start, out));
    }
}
