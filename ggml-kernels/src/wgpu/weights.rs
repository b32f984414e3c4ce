//! A matrix on the device: its packed rows, its boosts and its adapters.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::device::launch::{Cost, Launch};
use super::device::memory::{Allocation, Pool, Purpose};
use super::device::recorder::Recorder;
use super::device::span::Span;
use super::plan::layout::{CELL, Scratch, float_bytes, resident_bytes, whole_cells};
use super::shaders::catalog::{self, CELL_THREADS};
use super::update::DeviceUpdate;
use crate::backend::matrix::Placement;
use crate::backend::update::Update;
use crate::gpu::layout::{PartLayout, decoded_on_host, padded};
use crate::gpu::parts::send_part;
use crate::{Format, Packed, Result};

pub struct Weights {
    pub(super) parts: Vec<Packed>,
    pub(super) placement: Placement,
    pub(super) slabs: Vec<Slab>,
    /// Room for them, if the matrix is multiplied in int8.
    pub(super) boosts: Option<Allocation>,
    pub(super) adapted: Mutex<Arc<Adapted>>,
    pub(super) pool: Arc<Pool>,
}

/// Rows of one part that share a buffer.
pub struct Slab {
    pub packed: Packed,
    /// Where they start in their matrix.
    pub first_row: usize,
    /// `None` if they are streamed.
    pub memory: Option<Allocation>,
}

/// What changes with a matrix's adapters.
#[derive(Default)]
pub struct Adapted {
    pub updates: Vec<Update>,
    pub on_device: Vec<DeviceUpdate>,
    pub has_boosts: bool,
}

/// Some rows of a slab, where a kernel can read them.
pub struct PackedRows {
    /// All that the buffer holds.
    packed: Packed,
    layout: PartLayout,
    buffer: wgpu::Buffer,
    /// Among those.
    pub rows: Range<usize>,
}

impl Slab {
    /// The matrix's rows that it has.
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.packed.rows()
    }
}

impl Weights {
    /// The boosts, and their reciprocals.
    pub(super) fn boosts(&self, adapted: &Adapted) -> Option<[Span; 2]> {
        let memory = self.boosts.as_ref().filter(|_| adapted.has_boosts)?;
        let both = Span::dense(&memory.buffer, 2, whole_cells(self.parts[0].cols()));
        Some([both.slice_rows(0..1), both.slice_rows(1..2)])
    }
}

impl PackedRows {
    /// That of the bytes on the device.
    pub fn format(&self) -> Format {
        if self.layout.transcoded {
            Format::BF16
        } else {
            self.packed.format()
        }
    }

    /// The group of the rotation that a decoder must undo, if any.
    pub fn rotation(&self) -> Option<usize> {
        self.packed
            .convrot_group()
            .filter(|_| !self.layout.transcoded)
    }
}

impl Launch {
    /// The operands of `packed.wgsl`.
    pub fn packed(self, run: &PackedRows) -> Self {
        let PackedRows { packed, layout, .. } = run;
        let if_any = |len: usize, offset: usize| if len > 0 { offset } else { 0 };
        let tables = layout.tables;
        let scale_levels_at = layout.scale_levels_at();
        let column_factors_at = layout.column_factors_at();
        let high_first = packed.codebook().is_some_and(|book| book.high_first);
        self.buffer("part", &run.buffer)
            .number("first_row", run.rows.start)
            .number("cols", packed.cols())
            .number("pitch", layout.pitch)
            .number("scales_per_row", layout.scales_per_row)
            .number("scale_width", packed.scale_width().map_or(1, padded))
            .number("high_first", high_first.into())
            .number("scales_at", if_any(layout.scales_per_row, layout.scales_at))
            .number("levels_at", layout.tables_at)
            .number(
                "scale_levels_at",
                if_any(tables.scale_levels, scale_levels_at),
            )
            .number(
                "column_factors_at",
                if_any(tables.column_factors, column_factors_at),
            )
    }
}

impl Recorder<'_> {
    pub fn upload_part(&mut self, packed: &Packed) -> Result<Allocation> {
        let memory = self.allocate(Purpose::Lasting, resident_bytes(self.settings, packed))?;
        send_part(packed, &mut |offset, source| {
            self.send(&memory.buffer, offset, source)
        })?;
        Ok(memory)
    }

    /// Sends `packed` to the workspace for streamed rows.
    fn stream(&mut self, packed: Packed) -> Result<PackedRows> {
        let buffer = self.scratch(Scratch::Streamed);
        send_part(&packed, &mut |offset, source| {
            self.send(&buffer, offset, source)
        })?;
        Ok(PackedRows {
            layout: PartLayout::of(&packed),
            buffer,
            rows: 0..packed.rows(),
            packed,
        })
    }

    /// The matrix's `rows`, which are among those of `slab`. If they are streamed, they last until the next such call.
    pub fn fetch(&mut self, slab: &Slab, rows: Range<usize>) -> Result<PackedRows> {
        let rows = rows.start - slab.first_row..rows.end - slab.first_row;
        match &slab.memory {
            None => self.stream(slab.packed.slice_rows(rows)?),
            Some(memory) => Ok(PackedRows {
                packed: slab.packed.clone(),
                layout: PartLayout::of(&slab.packed),
                buffer: memory.buffer.clone(),
                rows,
            }),
        }
    }

    /// Writes the weights of `run` to `out`, and zeros to any further columns.
    pub fn decode(&mut self, run: &PackedRows, out: &Span) -> Result<()> {
        const ITEM_VALUES: usize = CELL * CELL_THREADS;
        let shader = catalog::decode(self.settings, run.format(), run.rotation().unwrap_or(1));
        let launch = Launch::new(shader).packed(run).tensor("out", out);
        self.run(
            launch,
            out.rows * out.cols.div_ceil(ITEM_VALUES),
            Cost::Moves(ITEM_VALUES),
        )
    }

    /// A new tensor of the decoded `rows`.
    pub fn decode_rows(&mut self, rows: &Packed) -> Result<Allocation> {
        rows.require_data()?;
        if decoded_on_host(rows) {
            return self.upload(Purpose::Passing, &rows.decode()?);
        }
        let memory = self.allocate(Purpose::Passing, float_bytes(rows.rows() * rows.cols()))?;
        self.reserve(&[Scratch::Streamed.of(PartLayout::of(rows).bytes)])?;
        let run = self.stream(rows.clone())?;
        self.decode(&run, &Span::dense(&memory.buffer, rows.rows(), rows.cols()))?;
        Ok(memory)
    }
}
