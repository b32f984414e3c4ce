//! How tensors and matrices lie in a GPU's memory.

use crate::Element;
use crate::gpu::layout::{ROTATION, aligned_bytes, padded};

/// The driver's pools take memory from the card in pages of this size.
pub const PAGE_BYTES: usize = 32 << 20;
/// From this size on, a tensor or a scratch buffer takes whole pages. It then shares no page with a neighbour that
/// outlives it, so what is freed is really free.
pub const PAGED_FROM: usize = 4 << 20;
/// The most blocks that sum a group norm's statistics.
pub const GROUP_NORM_BLOCKS: usize = 1024;
/// Adapters are expanded this many bytes at a time, which a large L2 cache holds until they are read back.
const DELTA_BYTES: usize = 24 << 20;

/// The memory that a tensor or a scratch buffer of `bytes` takes.
pub fn allocated_bytes(bytes: usize) -> usize {
    if bytes < PAGED_FROM {
        aligned_bytes(bytes)
    } else {
        bytes.next_multiple_of(PAGE_BYTES)
    }
}

/// The memory that weights of `bytes` take. The driver packs small blocks into its own pages of 2 MiB.
pub fn lasting_bytes(bytes: usize) -> usize {
    const DRIVER_PAGE: usize = 2 << 20;
    if bytes <= DRIVER_PAGE / 2 {
        aligned_bytes(bytes).next_power_of_two()
    } else {
        bytes.next_multiple_of(DRIVER_PAGE)
    }
}

/// Lays buffers out one after another in one allocation.
#[derive(Default)]
pub struct Regions {
    pub bytes: usize,
}

impl Regions {
    /// The offset of a new buffer.
    pub fn add(&mut self, bytes: usize) -> u64 {
        let offset = self.bytes;
        self.bytes += aligned_bytes(bytes);
        offset as u64
    }
}

pub fn value_bytes(element: Element) -> usize {
    match element {
        Element::F32 => 4,
        Element::Activation => 2,
    }
}

pub fn padded_bytes(rows: usize, cols: usize, element: Element) -> usize {
    rows * padded(cols) * value_bytes(element)
}

/// What the tensor cores are fed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Bf16,
    /// Rows are scaled to a norm that no F16 sum can overflow with.
    F16,
    /// Rows are rotated, then scaled by their absmax.
    Int8,
}

impl Operand {
    pub const ALL: [Self; 3] = [Self::Bf16, Self::F16, Self::Int8];

    /// As in the kernels' variants and in the settings.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::Int8 => "int8",
        }
    }

    pub fn value_bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::Int8 => 1,
        }
    }

    /// Whether each row has a scale, and each column a boost.
    pub fn is_scaled(self) -> bool {
        self != Self::Bf16
    }

    /// The bytes of a row of `cols` values, padded with zeros to whole steps of a GEMM.
    pub fn pitch(self, cols: usize) -> usize {
        match self {
            Self::Bf16 | Self::F16 => (2 * cols).next_multiple_of(128),
            Self::Int8 => cols.next_multiple_of(ROTATION),
        }
    }

    /// The values of such a row.
    pub fn padded_cols(self, cols: usize) -> usize {
        self.pitch(cols) / self.value_bytes()
    }
}

/// A matrix as the GEMMs read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decoding {
    pub operand: Operand,
    pub gated: bool,
}

impl Decoding {
    /// Rows are reordered within runs of 32, and a gated matrix's halves are padded separately.
    pub fn rows(self, rows: usize) -> usize {
        if self.gated {
            2 * (rows / 2).next_multiple_of(32)
        } else {
            rows.next_multiple_of(32)
        }
    }

    pub fn bytes(self, rows: usize, cols: usize) -> usize {
        aligned_bytes(self.rows(rows) * self.operand.pitch(cols))
    }
}

/// The bytes of a dense right-hand operand of `rows` rows, each of `taps` runs of `cols` BF16 values.
pub fn dense_operand_bytes(rows: usize, taps: usize, cols: usize) -> usize {
    rows.next_multiple_of(32) * taps * Operand::Bf16.pitch(cols)
}

/// Where a matrix's lasting data lies in its allocation.
#[derive(Clone, Copy)]
pub struct WeightsLayout {
    /// `None` if they are streamed.
    pub parts: Option<u64>,
    /// `None` if the matrix is not rounded.
    pub scales: Option<ScalesLayout>,
    pub bytes: usize,
}

/// A cut and a boost for each column (see `balance.rs`), and a scale for each row.
#[derive(Clone, Copy)]
pub struct ScalesLayout {
    pub cuts: u64,
    pub boosts: u64,
    pub rows: u64,
}

impl ScalesLayout {
    pub fn new(regions: &mut Regions, rows: usize, cols: usize) -> Self {
        let column_bytes = 4 * cols.next_multiple_of(ROTATION);
        // Each half of a gated matrix is padded to a multiple of 32 rows.
        let most_rows = rows + 2 * 32;
        Self {
            cuts: regions.add(column_bytes),
            boosts: regions.add(column_bytes),
            rows: regions.add(4 * most_rows),
        }
    }
}

/// How many rows of a matrix have their adapters expanded at once.
pub fn delta_rows(cols: usize) -> usize {
    (DELTA_BYTES / (2 * padded(cols)) / 128).max(1) * 128
}

pub fn group_norm_bytes(channels: usize) -> usize {
    (GROUP_NORM_BLOCKS + 1) * padded(channels) * 8
}
