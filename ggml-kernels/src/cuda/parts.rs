//! A matrix's packed parts on the device, one after another.

use std::ops::Range;

use super::arguments::{Packing, Part};
use super::device::Device;
use super::driver::call::Address;
use super::driver::stream::Stream;
use crate::cuda_plan::catalog::Module;
use crate::gpu::layout::{PartLayout, padded};
use crate::gpu::parts::send_part;
use crate::{Packed, Result};

/// Rows of one part, as a kernel takes them.
#[derive(Clone, Copy)]
pub struct Run {
    /// The kernels of its format.
    pub module: &'static Module,
    pub part: Part,
    /// Where the rows start in their matrix.
    pub first_row: usize,
}

impl Run {
    /// The matrix's rows that this run has.
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.part.rows as usize
    }

    /// The part of this run that has the matrix's `rows`.
    pub fn slice(mut self, rows: Range<usize>) -> Self {
        let skipped = (rows.start - self.first_row) as u64;
        self.part.data += skipped * self.part.pitch as u64;
        let skipped_scales = skipped * self.part.scales_per_row as u64;
        if self.part.packing.scale_bytes == 0 {
            self.part.scales += 4 * skipped_scales;
        } else {
            self.part.packing.scale_bytes += skipped_scales;
        }
        self.part.rows = rows.len() as i32;
        self.first_row = rows.start;
        self
    }
}

/// The `address` of something that is there only if it `exists`.
fn if_any(exists: bool, address: Address) -> Address {
    if exists { address } else { 0 }
}

fn part_at(packed: &Packed, layout: PartLayout, address: Address) -> Part {
    let has_float_scales = layout.scales_per_row > 0 && layout.scale_bytes == 4;
    Part {
        data: address,
        pitch: layout.pitch as i64,
        scales: if_any(has_float_scales, address + layout.scales_at as u64),
        scale_width: packed.scale_width().map_or(1, padded) as i32,
        scales_per_row: layout.scales_per_row as i32,
        rows: packed.rows() as i32,
        cols: padded(packed.cols()) as i32,
        delta: 0,
        packing: packing_at(packed, layout, address),
    }
}

fn packing_at(packed: &Packed, layout: PartLayout, address: Address) -> Packing {
    if layout.transcoded {
        return Packing::default();
    }
    let tables = layout.tables;
    let levels = address + layout.tables_at as u64;
    let scale_levels = address + layout.scale_levels_at() as u64;
    let column_factors = address + layout.column_factors_at() as u64;
    let high_first = packed.codebook().is_some_and(|book| book.high_first);
    Packing {
        levels: if_any(tables.levels > 0, levels),
        column_factors: if_any(tables.column_factors > 0, column_factors),
        scale_bytes: if_any(layout.scale_bytes == 1, address + layout.scales_at as u64),
        scale_levels: if_any(tables.scale_levels > 0, scale_levels),
        high_first: high_first.into(),
        convrot_group: packed.convrot_group().unwrap_or(0) as i32,
    }
}

impl Device {
    /// Each of `parts`, which lie from `address` on.
    pub fn runs(&self, parts: &[Packed], mut address: Address) -> Vec<Run> {
        let mut runs = Vec::with_capacity(parts.len());
        let mut first_row = 0;
        for packed in parts {
            let layout = PartLayout::of(packed);
            let module = self.settings.module("packed", layout.decoder);
            runs.push(Run {
                module,
                part: part_at(packed, layout, address),
                first_row,
            });
            address += layout.bytes as u64;
            first_row += packed.rows();
        }
        runs
    }

    /// # Safety
    /// `packed_bytes(parts)` at `address` must be device memory which `stream` may write.
    pub unsafe fn upload_parts(
        &self,
        stream: &Stream,
        parts: &[Packed],
        address: Address,
    ) -> Result<()> {
        for (packed, Run { part, .. }) in parts.iter().zip(self.runs(parts, address)) {
            send_part(packed, &mut |offset, source| {
                // SAFETY: `runs` lays each part out within the bytes that the caller vouches for.
                unsafe { self.upload_to(stream, part.data + offset as u64, source) }
            })?;
        }
        Ok(())
    }
}
