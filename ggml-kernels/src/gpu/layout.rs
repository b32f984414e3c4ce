//! How a matrix's packed parts lie in a GPU's memory, and which formats its kernels decode.

use crate::{Format, Packed};

/// The self-contained formats that kernels decode, with their names in `kernels/formats.cuh` and
/// `shaders/formats.wgsl`.
pub const DEVICE_FORMATS: [(Format, &str); 17] = [
    (Format::F32, "F32"),
    (Format::F16, "F16"),
    (Format::BF16, "BF16"),
    (Format::F8E4M3, "F8E4M3"),
    (Format::F8E5M2, "F8E5M2"),
    (Format::Q4_0, "Q4_0"),
    (Format::Q4_1, "Q4_1"),
    (Format::Q5_0, "Q5_0"),
    (Format::Q5_1, "Q5_1"),
    (Format::Q8_0, "Q8_0"),
    (Format::Q2_K, "Q2_K"),
    (Format::Q3_K, "Q3_K"),
    (Format::Q4_K, "Q4_K"),
    (Format::Q5_K, "Q5_K"),
    (Format::Q6_K, "Q6_K"),
    (Format::IQ4_NL, "IQ4_NL"),
    (Format::IQ4_XS, "IQ4_XS"),
];

/// The decoders of codes whose scales, codebook or rotation lie apart.
pub const INT8_DECODER: &str = "I8";
pub const FOUR_BIT_DECODER: &str = "U4";
pub const MXFP8_DECODER: &str = "MXFP8";

/// The number of input channels that int8 matmuls rotate together.
pub const ROTATION: usize = 256;

/// The room for `bytes` among other data. Kernels may read, but not use, up to the next 16 bytes.
pub fn aligned_bytes(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(256)
}

/// Kernels move eight values at a time, so a temporary's rows are padded to that.
pub fn padded(cols: usize) -> usize {
    cols.next_multiple_of(8)
}

/// The decoder of `part` as it is stored, if there is one.
fn decoder_of(part: &Packed) -> Option<&'static str> {
    let cols = part.cols();
    // A thread decodes eight values with one scale, and a warp undoes a rotation.
    let scales_cover_eights = part
        .scale_width()
        .is_none_or(|width| width == cols || width.is_multiple_of(8));
    if !scales_cover_eights || part.convrot_group() > Some(ROTATION) {
        return None;
    }
    let needs_packing = part.scale_levels().is_some() || part.column_factors().is_some();
    let decoder = match part.format() {
        Format::I8 => INT8_DECODER,
        Format::U4 => FOUR_BIT_DECODER,
        Format::F8E4M3 if needs_packing => MXFP8_DECODER,
        _ if needs_packing => return None,
        format => {
            let native = DEVICE_FORMATS.iter().find(|(known, _)| *known == format);
            return native.map(|&(_, decoder)| decoder);
        }
    };
    // A code of 0 need not stand for 0, so these rows cannot be padded.
    cols.is_multiple_of(8).then_some(decoder)
}

/// How one [`Packed`] lies on the device: its rows, then its scales, then its tables.
#[derive(Clone, Copy)]
pub struct PartLayout {
    /// Whether no kernel decodes the part, so that it becomes plain BF16 as it is uploaded.
    pub transcoded: bool,
    /// The decoder of what is on the device.
    pub decoder: &'static str,
    pub pitch: usize,
    pub scales_at: usize,
    pub scales_per_row: usize,
    /// Of one scale: a byte if the part has it so, and else an F32.
    pub scale_bytes: usize,
    pub tables_at: usize,
    pub tables: Tables,
    pub bytes: usize,
}

/// The lengths of a part's tables of F32, in their order. Most parts have none.
#[derive(Clone, Copy, Default)]
pub struct Tables {
    pub levels: usize,
    pub scale_levels: usize,
    pub column_factors: usize,
}

impl Tables {
    fn of(part: &Packed) -> Self {
        Self {
            levels: if part.format() == Format::U4 { 16 } else { 0 },
            scale_levels: part.scale_levels().map_or(0, |levels| levels.len()),
            column_factors: part.column_factors().map_or(0, <[f32]>::len),
        }
    }

    pub fn bytes(self) -> usize {
        4 * (self.levels + self.scale_levels + self.column_factors)
    }
}

impl PartLayout {
    pub fn scale_levels_at(self) -> usize {
        self.tables_at + 4 * self.tables.levels
    }

    pub fn column_factors_at(self) -> usize {
        self.scale_levels_at() + 4 * self.tables.scale_levels
    }

    pub fn of(part: &Packed) -> Self {
        let decoder = decoder_of(part);
        let format = decoder.map_or(Format::BF16, |_| part.format());
        let tables = decoder.map_or(Tables::default(), |_| Tables::of(part));
        let pitch = padded(part.cols()) / format.block_len() * format.block_bytes();
        let scales_per_row = decoder
            .and(part.scale_width())
            .map_or(0, |width| part.cols().div_ceil(width));
        let scale_bytes = if tables.scale_levels > 0 { 1 } else { 4 };
        let scales_at = aligned_bytes(part.rows() * pitch);
        let tables_at = aligned_bytes(scales_at + part.rows() * scales_per_row * scale_bytes);
        Self {
            transcoded: decoder.is_none(),
            decoder: decoder.unwrap_or("BF16"),
            pitch,
            scales_at,
            scales_per_row,
            scale_bytes,
            tables_at,
            tables,
            bytes: aligned_bytes(tables_at + tables.bytes()),
        }
    }
}

/// Whether a kernel must undo a rotation to decode any of `parts`.
pub fn is_rotated(parts: &[Packed]) -> bool {
    let is_rotated = |part: &Packed| part.convrot_group().is_some() && decoder_of(part).is_some();
    parts.iter().any(is_rotated)
}

/// The group of the rotation that `parts` were stored with, if an 8-bit matmul can take their codes as they are.
pub fn stored_rotation(parts: &[Packed]) -> Option<usize> {
    Packed::shared_convrot(parts).filter(|_| is_rotated(parts))
}

pub fn packed_bytes(parts: &[Packed]) -> usize {
    parts.iter().map(|part| PartLayout::of(part).bytes).sum()
}

/// Whether `rows` reach a tensor by way of the host's decoder.
pub fn decoded_on_host(rows: &Packed) -> bool {
    let transcoded = PartLayout::of(rows).transcoded;
    transcoded || rows.format() == Format::F32 || !rows.cols().is_multiple_of(8)
}
