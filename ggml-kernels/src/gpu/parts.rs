//! The bytes of a packed part, as a GPU keeps them.

use super::layout::PartLayout;
use super::source::{Source, write_bf16, write_f32};
use crate::{Format, Packed, Result};

/// Calls `send` on the part's rows, its scales and its tables, each with its offset in the [`PartLayout`].
pub fn send_part(
    packed: &Packed,
    send: &mut dyn FnMut(usize, Source<'_>) -> Result<()>,
) -> Result<()> {
    let layout = PartLayout::of(packed);
    let rows = packed.rows();
    let fill_rows = |first: usize, bytes: &mut [u8]| {
        let mut rows = (first..).zip(bytes.chunks_exact_mut(layout.pitch));
        rows.try_for_each(|(row, to)| write_row(packed, layout, row, to))
    };
    let scales_pitch = layout.scale_bytes * layout.scales_per_row;
    let fill_scales = |first: usize, bytes: &mut [u8]| {
        for (row, to) in (first..).zip(bytes.chunks_exact_mut(scales_pitch)) {
            write_scales(packed, layout, row, to);
        }
        Ok(())
    };
    let fill_tables = |_, bytes: &mut [u8]| {
        write_f32(&table_values(packed), bytes);
        Ok(())
    };
    let codes = Source {
        rows,
        pitch: layout.pitch,
        fill: &fill_rows,
    };
    let scales = Source {
        rows,
        pitch: scales_pitch,
        fill: &fill_scales,
    };
    let tables = Source {
        rows: 1,
        pitch: layout.tables.bytes(),
        fill: &fill_tables,
    };
    send(0, codes)?;
    send(layout.scales_at, scales)?;
    send(layout.tables_at, tables)
}

/// The values of a part's [`Tables`](super::layout::Tables), in their order.
fn table_values(packed: &Packed) -> Vec<f32> {
    let mut values = Vec::new();
    match packed.codebook() {
        Some(codebook) => values.extend(codebook.levels),
        None if packed.format() == Format::U4 => values.extend((0..16u8).map(f32::from)),
        None => {}
    }
    values.extend(packed.scale_levels().into_iter().flatten());
    values.extend(packed.column_factors().unwrap_or_default());
    values
}

/// Writes one row's scales side by side, in whatever order the file has them.
fn write_scales(packed: &Packed, layout: PartLayout, row: usize, to: &mut [u8]) {
    let Some(scales) = packed.row_scales(row) else {
        return;
    };
    if layout.scale_bytes == 1 {
        return scales.copy_bytes(to);
    }
    for (at, to) in to.as_chunks_mut().0.iter_mut().enumerate() {
        *to = scales.get(at).to_le_bytes();
    }
}

/// Writes one row as the device keeps it: as it is, or in BF16 if no kernel decodes its format.
fn write_row(packed: &Packed, layout: PartLayout, row: usize, to: &mut [u8]) -> Result<()> {
    let used = if !layout.transcoded {
        to[..packed.row_bytes()].copy_from_slice(packed.row(row));
        packed.row_bytes()
    } else {
        let values = packed.slice_rows(row..row + 1)?.decode()?;
        write_bf16(&values, to);
        2 * values.len()
    };
    to[used..].fill(0);
    Ok(())
}
