//! Scales that lie apart from their weights, as they do in safetensors files.

use std::fmt;
use std::sync::Arc;

use crate::error::require;
use crate::{Format, Result};

/// Bytes that several [`Packed`](crate::Packed) matrices can share: a file's mapping, a `Vec<u8>`
/// or a `&'static [u8]`.
pub type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// cuBLAS's tile of block scales: this many rows by this many blocks.
const TILE_ROWS: usize = 128;
const TILE_BLOCKS: usize = 4;

/// A scale for each block of consecutive weights, as nvfp4, mxfp8 and NF4 have. Like the weights,
/// the scales stay where they are and as small as they are.
///
/// ```
/// use std::sync::Arc;
///
/// use ggml_kernels::{BlockScales, Format, Packed};
///
/// // mxfp8: 64 ones in fp8, and a power of two for each 32 of them.
/// let scales = BlockScales::powers_of_two(32).stored_in(Arc::new([127u8, 130]), 0);
/// let weights = Packed::encode(Format::F8E4M3, 1, 64, &[1.0; 64])?.with_block_scales(scales)?;
/// assert_eq!(weights.decode()?[31..33], [1.0, 8.0]);
/// # Ok::<(), ggml_kernels::Error>(())
/// ```
#[derive(Clone)]
pub struct BlockScales {
    block_len: usize,
    coding: Coding,
    tiled: bool,
    /// The bytes, and where the first scale starts in them.
    data: Option<(SharedBytes, usize)>,
}

/// How one scale is stored.
#[derive(Clone)]
enum Coding {
    F32,
    /// As a byte, which picks one of these values.
    Byte(Arc<[f32; 256]>),
    Nested(Arc<NestedScales>),
}

/// bitsandbytes' scales that are themselves quantized: block `j` has the scale
/// `levels[byte] · factors[j / run] + offset`.
#[derive(Clone, Debug)]
pub struct NestedScales {
    /// The value of each byte.
    pub levels: [f32; 256],
    /// One for each `run` of blocks.
    pub factors: Vec<f32>,
    /// The blocks that share a factor.
    pub run: usize,
    /// What is added to every scale.
    pub offset: f32,
}

impl BlockScales {
    fn new(block_len: usize, coding: Coding) -> Self {
        Self {
            block_len,
            coding,
            tiled: false,
            data: None,
        }
    }

    /// An F32 for each `block_len` weights, as in NF4.
    pub fn floats(block_len: usize) -> Self {
        Self::new(block_len, Coding::F32)
    }

    /// A byte for each `block_len` weights, as in NF4 with nested statistics.
    pub fn nested(block_len: usize, nested: NestedScales) -> Self {
        Self::new(block_len, Coding::Nested(Arc::new(nested)))
    }

    /// An fp8 E4M3 for each `block_len` weights, times one `factor` for all, as in nvfp4.
    pub fn fp8(block_len: usize, factor: f32) -> Self {
        let bytes: [u8; 256] = std::array::from_fn(|byte| byte as u8);
        let mut levels = [0.0; 256];
        Format::F8E4M3.decode_blocks(&bytes, &mut levels);
        let levels = levels.map(|level| level * factor);
        Self::new(block_len, Coding::Byte(Arc::new(levels)))
    }

    /// An E8M0 for each `block_len` weights, as in mxfp8: 2 to the power of the byte less 127.
    pub fn powers_of_two(block_len: usize) -> Self {
        let power = |byte: usize| match byte {
            0 => f32::MIN_POSITIVE / 2.0,
            255 => f32::NAN,
            _ => f32::from_bits((byte as u32) << 23),
        };
        let levels = std::array::from_fn(power);
        Self::new(block_len, Coding::Byte(Arc::new(levels)))
    }

    /// The scales lie in cuBLAS's tiles of 128 rows by 4 blocks, as ComfyUI stores them. Otherwise
    /// they follow the flattened matrix, and a block may straddle rows.
    pub fn tiled(self) -> Self {
        Self {
            tiled: true,
            ..self
        }
    }

    /// The scales start `offset` bytes into `bytes`. A matrix with no data needs none.
    pub fn stored_in(self, bytes: SharedBytes, offset: usize) -> Self {
        Self {
            data: Some((bytes, offset)),
            ..self
        }
    }

    /// Fails unless these can be the scales of a `rows` × `cols` matrix.
    pub(super) fn check(&self, [rows, cols]: [usize; 2], needs_data: bool) -> Result<()> {
        let len = self.block_len;
        require!(
            len.is_power_of_two() && (!self.tiled || cols.is_multiple_of(len)),
            "scales",
            "rows of {cols} values cannot have blocks of {len}"
        );
        let count = match self.tiled {
            true => rows.next_multiple_of(TILE_ROWS) * (cols / len).next_multiple_of(TILE_BLOCKS),
            false => (rows * cols).div_ceil(len),
        };
        if let Coding::Nested(nested) = &self.coding {
            let found = nested.factors.len();
            require!(
                found.saturating_mul(nested.run) >= count,
                "scales",
                "{found} factors are too few for {count} scales"
            );
        }
        let needed = match self.coding {
            Coding::F32 => 4 * count,
            Coding::Byte(_) | Coding::Nested(_) => count,
        };
        let present = self.bytes().len();
        require!(
            !needs_data || needed <= present,
            "scales",
            "those of {rows} x {cols} values take {needed} bytes, not {present}"
        );
        Ok(())
    }

    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        match &self.data {
            Some((bytes, offset)) => (**bytes).as_ref().get(*offset..).unwrap_or_default(),
            None => &[],
        }
    }

    /// Which of the stored scales is that of the weight at `row` and `col`.
    #[inline(always)]
    fn index(&self, cols: usize, row: usize, col: usize) -> usize {
        let shift = self.block_len.trailing_zeros();
        if !self.tiled {
            return (row * cols + col) >> shift;
        }
        let block = col >> shift;
        let tiles_across = (cols >> shift).div_ceil(TILE_BLOCKS);
        let tile = row / TILE_ROWS * tiles_across + block / TILE_BLOCKS;
        // Within a tile, rows that are 32 apart lie side by side.
        let line = row % 32 * 4 + row % TILE_ROWS / 32;
        (tile * TILE_ROWS + line) * TILE_BLOCKS + block % TILE_BLOCKS
    }
}

impl fmt::Debug for BlockScales {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BlockScales(one for {} values)", self.block_len)
    }
}

/// A matrix's scales, of either kind.
#[derive(Clone)]
pub enum Scales {
    /// One factor for each tile of the stored matrix, as scaled fp8 and INT8 files have.
    Tiles {
        values: Arc<[f32]>,
        tile_rows: usize,
        tile_cols: usize,
    },
    Blocks(BlockScales),
}

impl Scales {
    /// How many consecutive values of any row of `cols` have one scale.
    #[inline(always)]
    pub fn width(&self, cols: usize) -> usize {
        match self {
            Self::Tiles { tile_cols, .. } => cols.min(*tile_cols),
            Self::Blocks(blocks) => blocks.block_len.min(1 << cols.trailing_zeros()),
        }
    }

    /// What each byte stands for, if a scale is a byte and nothing else.
    pub fn levels(&self) -> Option<&[f32; 256]> {
        match self {
            Self::Blocks(BlockScales {
                coding: Coding::Byte(levels),
                ..
            }) => Some(levels),
            _ => None,
        }
    }

    /// Those of the stored `row`, which has `cols` values.
    #[inline(always)]
    pub fn of_row(&self, row: usize, cols: usize) -> RowScales<'_> {
        let width = self.width(cols);
        let source = match self {
            Self::Tiles {
                values, tile_rows, ..
            } => Source::Floats(&values[row / tile_rows * cols.div_ceil(width)..]),
            Self::Blocks(blocks) => Source::Blocks(blocks, blocks.bytes()),
        };
        RowScales {
            source,
            row,
            cols,
            width,
        }
    }
}

/// One row's scales: one for each `width` of its values.
pub struct RowScales<'a> {
    source: Source<'a>,
    row: usize,
    cols: usize,
    width: usize,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Floats(&'a [f32]),
    Blocks(&'a BlockScales, &'a [u8]),
}

impl RowScales<'_> {
    /// Scale number `at` of the row.
    #[inline(always)]
    pub fn get(&self, at: usize) -> f32 {
        let (blocks, bytes) = match self.source {
            Source::Floats(values) => return values[at],
            Source::Blocks(blocks, bytes) => (blocks, bytes),
        };
        let index = blocks.index(self.cols, self.row, at * self.width);
        match &blocks.coding {
            Coding::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Coding::Byte(levels) => levels[usize::from(bytes[index])],
            Coding::Nested(nested) => {
                let level = nested.levels[usize::from(bytes[index])];
                level * nested.factors[index / nested.run] + nested.offset
            }
        }
    }

    /// The stored bytes of the row's first scales. Only for scales that have [`Scales::levels`].
    pub fn copy_bytes(&self, out: &mut [u8]) {
        if let Source::Blocks(blocks, bytes) = self.source {
            for (at, out) in out.iter_mut().enumerate() {
                *out = bytes[blocks.index(self.cols, self.row, at * self.width)];
            }
        }
    }

    /// Multiplies the row's `values` from column `start` on by their scales.
    #[inline(always)]
    pub fn apply(&self, start: usize, mut values: &mut [f32]) {
        let mut at = start / self.width;
        let mut len = self.width - start % self.width;
        while !values.is_empty() {
            let (own, rest) = values.split_at_mut(len.min(values.len()));
            let scale = self.get(at);
            // Blocks are short, and a loop of a known length has no prologue.
            let (sixteens, others) = own.as_chunks_mut::<16>();
            for sixteen in sixteens {
                sixteen.iter_mut().for_each(|value| *value *= scale);
            }
            others.iter_mut().for_each(|value| *value *= scale);
            values = rest;
            len = self.width;
            at += 1;
        }
    }
}
