//! How tensors, filters and scratch lie in an adapter's memory.

use std::ops::Range;

use super::settings::{Operand, Settings};
use crate::backend::filter::Window;
use crate::backend::kernels::{AttentionWork, Workspace};
use crate::gpu::layout::{PartLayout, ROTATION, aligned_bytes};
use crate::{Packed, Precision};

/// Kernels move this many values at a time.
pub const CELL: usize = 4;
/// The widest head that attention takes on cooperative matrices, and the output channels of one item in F32.
pub const HEAD_SLICE: usize = 128;

/// wgpu's allocator packs buffers into blocks of this size, its least, and gives a larger buffer memory of its own.
pub const BLOCK_BYTES: usize = 4 << 20;

/// The bytes of `len` F32 values, which activations are too.
pub fn float_bytes(len: usize) -> usize {
    aligned_bytes(4 * len)
}

pub fn whole_cells(cols: usize) -> usize {
    cols.next_multiple_of(CELL)
}

/// `range` in pieces of at most `len`.
pub fn pieces(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range
        .step_by(len)
        .map(move |start| start..end.min(start + len))
}

/// A buffer that is kept between operations. Each is bound whole, so none serves twice in one dispatch.
#[derive(Clone, Copy, Debug)]
pub enum Scratch {
    /// A matmul's left operand, normalized or rounded.
    Input,
    TokenScales,
    /// Some rows of a matrix, as a GEMM reads them.
    Panel,
    RowScales,
    /// Some of those rows in F32, before they are rounded.
    Floats,
    /// The two halves of an elementwise product.
    FirstFactor,
    SecondFactor,
    /// Packed rows that live on the host.
    Streamed,
    Sums,
    Absmax,
    Runs,
    Moments,
}

impl Scratch {
    pub fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::TokenScales => "token scales",
            Self::Panel => "panel",
            Self::RowScales => "row scales",
            Self::Floats => "floats",
            Self::FirstFactor => "first factor",
            Self::SecondFactor => "second factor",
            Self::Streamed => "streamed",
            Self::Sums => "sums",
            Self::Absmax => "absmax",
            Self::Runs => "runs",
            Self::Moments => "moments",
        }
    }

    pub fn of(self, bytes: usize) -> Workspace {
        Workspace {
            name: self.name(),
            bytes: aligned_bytes(bytes) as u64,
        }
    }
}

/// The absmax of up to three tensors.
pub fn absmax_scratch() -> Workspace {
    Scratch::Absmax.of(3 * 4)
}

impl Operand {
    /// The values of a row of `cols`, padded with zeros.
    pub fn depth(self, cols: usize) -> usize {
        match self {
            Self::F32 | Self::F16 => whole_cells(cols),
            Self::Int8 => cols.next_multiple_of(ROTATION),
        }
    }

    pub fn value_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 => 2,
            Self::Int8 => 1,
        }
    }
}

/// The rows of `parts`, cut so that each piece fits a buffer.
pub fn slabs(settings: &Settings, parts: &[Packed]) -> Vec<Packed> {
    let mut slabs = Vec::new();
    for part in parts {
        let layout = PartLayout::of(part);
        let row_bytes = layout.pitch + layout.scales_per_row * layout.scale_bytes;
        let other_bytes = layout.tables.bytes() + 3 * aligned_bytes(0);
        let most_rows = settings.panel_bytes.saturating_sub(other_bytes) / row_bytes;
        let slab = |rows| part.slice_rows(rows).expect("they are the part's rows");
        slabs.extend(pieces(0..part.rows(), most_rows.max(1)).map(slab));
    }
    slabs
}

/// The memory of a slab that stays on the device. A block that holds only a few has a gap, which they are counted with.
pub fn resident_bytes(settings: &Settings, slab: &Packed) -> usize {
    let bytes = PartLayout::of(slab).bytes;
    match BLOCK_BYTES / bytes {
        in_block @ 1..16 => (BLOCK_BYTES / in_block / 256 * 256)
            .min(settings.largest_buffer)
            .max(bytes),
        _ => bytes,
    }
}

/// The boosts of a matrix's columns, and then their reciprocals.
pub fn boosts_bytes(cols: usize) -> usize {
    float_bytes(2 * whole_cells(cols))
}

/// A filter's window as a GEMM's right operand.
#[derive(Clone, Copy)]
pub struct FilterLayout {
    pub operand: Operand,
    /// The channels of one tap, padded with zeros so that no step of the GEMM has two taps.
    pub tap_depth: usize,
    pub depth: usize,
    pub bytes: usize,
    /// Those of the rows' scales, which only F16 has.
    pub scales_bytes: Option<usize>,
}

impl FilterLayout {
    pub fn new(settings: &Settings, window: &Window) -> Self {
        let operand = settings.operand(Precision::Exact, window.outputs, window.depth());
        let is_scaled = operand == Operand::F16;
        let step = if is_scaled { 32 } else { 16 };
        let tap_depth = window.inputs.next_multiple_of(step);
        let depth = window.side * window.side * tap_depth;
        Self {
            operand,
            tap_depth,
            depth,
            bytes: aligned_bytes(window.outputs * depth * operand.value_bytes()),
            scales_bytes: is_scaled.then(|| float_bytes(window.outputs)),
        }
    }

    pub fn scratch(self) -> Option<Workspace> {
        self.scales_bytes.map(|_| absmax_scratch())
    }
}

pub fn attends_cooperatively(settings: &Settings, work: AttentionWork<'_>) -> bool {
    settings.cooperative_attention && !work.masked && work.head_size <= HEAD_SLICE
}

/// How a group norm cuts an image into runs of pixels, each of which one thread sums for four channels.
#[derive(Clone, Copy)]
pub struct Runs {
    pub count: usize,
    pub pixels: usize,
    pub pitch: usize,
}

impl Runs {
    pub fn new(image_pixels: usize, channels: usize) -> Self {
        const MOST_RUNS: usize = 4096;
        let pixels = image_pixels.div_ceil(MOST_RUNS).max(32);
        Self {
            count: image_pixels.div_ceil(pixels),
            pixels,
            pitch: whole_cells(channels),
        }
    }

    pub fn scratch(self) -> [Workspace; 2] {
        [
            Scratch::Runs.of(float_bytes(2 * self.count * self.pitch)),
            Scratch::Moments.of(float_bytes(2 * self.pitch)),
        ]
    }
}
