//! Rows of weights as a file stores them.

mod codebook;
pub(crate) mod convrot;
mod scales;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::error::require;
use crate::{Error, Format, Result};
pub use codebook::Codebook;
use codebook::Pairs;
pub use scales::{BlockScales, NestedScales, SharedBytes};
use scales::{RowScales, Scales};

/// A matrix in a block format, on the host. Cloning, slicing and reordering rows copy no weights.
///
/// ggml's blocks hold all that their values need. In safetensors files that lies apart, and is
/// attached: a weight is its code's value in the codebook, rotated, times its column's factor,
/// times its scale.
#[derive(Clone)]
pub struct Packed {
    format: Format,
    cols: usize,
    row_bytes: usize,
    /// The bytes, and where stored row 0 starts in them.
    data: Option<(SharedBytes, usize)>,
    rows: Rows,
    codebook: Option<Arc<Pairs>>,
    convrot_group: Option<usize>,
    column_factors: Option<Arc<[f32]>>,
    scales: Option<Scales>,
}

/// Which stored rows a matrix consists of.
#[derive(Clone)]
enum Rows {
    Run(Range<usize>),
    Picked(Arc<[usize]>),
}

impl Packed {
    /// A `rows` × `cols` matrix that fills `bytes`.
    pub fn new(
        format: Format,
        rows: usize,
        cols: usize,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        let len = bytes.as_ref().len();
        let packed = Self::shared(format, rows, cols, Arc::new(bytes), 0)?;
        let needed = packed.byte_len();
        require!(
            len == needed,
            "packed",
            "{rows} x {cols} values in {format} take {needed} bytes, not {len}"
        );
        Ok(packed)
    }

    /// A `rows` × `cols` matrix that starts `offset` bytes into `bytes`, at any alignment.
    pub fn shared(
        format: Format,
        rows: usize,
        cols: usize,
        bytes: SharedBytes,
        offset: usize,
    ) -> Result<Self> {
        let packed = Self::without_data(format, rows, cols)?;
        let needed = packed.byte_len();
        let present = (*bytes).as_ref().len().saturating_sub(offset);
        require!(
            needed <= present,
            "packed",
            "{rows} x {cols} values in {format} take {needed} bytes, not {present}"
        );
        Ok(Self {
            data: Some((bytes, offset)),
            ..packed
        })
    }

    /// A shape with no bytes, which only the dry-run backend can take.
    pub fn without_data(format: Format, rows: usize, cols: usize) -> Result<Self> {
        let row_bytes = format.bytes_for(cols).unwrap_or(0);
        require!(
            rows > 0 && row_bytes > 0,
            "packed",
            "{rows} x {cols} values do not make rows of whole {format} blocks"
        );
        let fits = rows
            .checked_mul(row_bytes.max(cols))
            .is_some_and(|size| size <= usize::MAX >> 8);
        require!(
            fits,
            "packed",
            "{rows} x {cols} values are more than can be addressed"
        );
        Ok(Self {
            format,
            cols,
            row_bytes,
            data: None,
            rows: Rows::Run(0..rows),
            codebook: None,
            convrot_group: None,
            column_factors: None,
            scales: None,
        })
    }

    /// Encodes row-major `values` in `format`.
    pub fn encode(format: Format, rows: usize, cols: usize, values: &[f32]) -> Result<Self> {
        Self::new(format, rows, cols, format.encode(values)?)
    }

    /// Multiplies each `tile_rows` × `tile_cols` tile by its own entry of the row-major `values`.
    ///
    /// One tile may cover the matrix, or a row. Scales are attached before rows are sliced or
    /// picked.
    pub fn with_scales(self, values: Vec<f32>, tile_rows: usize, tile_cols: usize) -> Result<Self> {
        let rows = self.rows();
        let cols = self.cols;
        let found = values.len();
        self.require_first_rows()?;
        let whole_groups = tile_cols >= cols || (tile_cols > 0 && tile_cols.is_multiple_of(8));
        require!(
            tile_rows > 0 && whole_groups,
            "scales",
            "a tile of {tile_rows} x {tile_cols} is not supported"
        );
        let needed = rows.div_ceil(tile_rows) * cols.div_ceil(tile_cols);
        require!(
            found == needed,
            "scales",
            "{rows} x {cols} values need {needed} scales, not {found}"
        );
        Ok(Self {
            scales: Some(Scales::Tiles {
                values: values.into(),
                tile_rows,
                tile_cols,
            }),
            ..self
        })
    }

    /// Multiplies each block of values by its own scale. Scales are attached before rows are sliced
    /// or picked.
    pub fn with_block_scales(self, scales: BlockScales) -> Result<Self> {
        self.require_first_rows()?;
        scales.check([self.rows(), self.cols], self.has_data())?;
        Ok(Self {
            scales: Some(Scales::Blocks(scales)),
            ..self
        })
    }

    /// Says what the codes of a [`Format::U4`] matrix stand for.
    pub fn with_codebook(self, codebook: Codebook) -> Result<Self> {
        require!(
            self.format == Format::U4,
            "codebook",
            "{self:?} has no four-bit codes"
        );
        Ok(Self {
            codebook: Some(Arc::new(Pairs::new(codebook))),
            ..self
        })
    }

    /// Says that each `group` of a [`Format::I8`] row was rotated before it was rounded, as in INT8
    /// ConvRot files. Decoding undoes that. [`Precision::Fast`](crate::Precision) rotates the
    /// input instead, and multiplies by the codes as they are.
    pub fn with_convrot(self, group: usize) -> Result<Self> {
        let divides = convrot::is_group_len(group) && self.cols.is_multiple_of(group);
        require!(
            self.format == Format::I8 && divides,
            "ConvRot",
            "{self:?} cannot be rotated in groups of {group}"
        );
        Ok(Self {
            convrot_group: Some(group),
            ..self
        })
    }

    /// Multiplies each column by its own factor, which is what AWQ does to a layer's input.
    pub fn with_column_factors(self, factors: Vec<f32>) -> Result<Self> {
        let found = factors.len();
        require!(
            found == self.cols,
            "scales",
            "{self:?} cannot have {found} factors for its columns"
        );
        Ok(Self {
            column_factors: Some(factors.into()),
            ..self
        })
    }

    /// A range of the rows.
    pub fn slice_rows(&self, range: Range<usize>) -> Result<Self> {
        let count = self.rows();
        require!(
            range.start < range.end && range.end <= count,
            "packed",
            "{range:?} is not within {count} rows"
        );
        let rows = match &self.rows {
            Rows::Run(run) => Rows::Run(run.start + range.start..run.start + range.end),
            Rows::Picked(picked) => Rows::Picked(picked[range].into()),
        };
        Ok(Self {
            rows,
            ..self.clone()
        })
    }

    /// The given rows, in the given order: an embedding lookup, or the undoing of a permutation.
    pub fn pick_rows(&self, rows: impl IntoIterator<Item = usize>) -> Result<Self> {
        let count = self.rows();
        let pick = |row| {
            require!(
                row < count,
                "packed",
                "row {row} is not within {count} rows"
            );
            Ok(self.stored_row(row))
        };
        let picked = rows
            .into_iter()
            .map(pick)
            .collect::<Result<Arc<[usize]>>>()?;
        require!(!picked.is_empty(), "packed", "no row was picked");
        Ok(Self {
            rows: Rows::Picked(picked),
            ..self.clone()
        })
    }

    /// The block format.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of rows: a Linear's outputs.
    pub fn rows(&self) -> usize {
        match &self.rows {
            Rows::Run(run) => run.len(),
            Rows::Picked(picked) => picked.len(),
        }
    }

    /// The number of values in a row: a Linear's inputs.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The size of the packed rows.
    pub fn byte_len(&self) -> usize {
        self.rows() * self.row_bytes
    }

    /// Whether there are bytes behind the shape.
    pub fn has_data(&self) -> bool {
        self.data.is_some()
    }

    /// All values, row-major, with all that is attached applied.
    pub fn decode(&self) -> Result<Vec<f32>> {
        self.require_data()?;
        let mut values = vec![0.0; self.rows() * self.cols];
        for (row, out) in values.chunks_exact_mut(self.cols).enumerate() {
            if !self.look_up(self.row(row), out) {
                self.format.decode(self.row(row), out)?;
            }
            self.finish_values(row, 0, out);
        }
        Ok(values)
    }

    pub(crate) fn require_data(&self) -> Result<()> {
        if self.has_data() {
            Ok(())
        } else {
            Err(Error::NoData)
        }
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    /// One row's bytes. The caller has checked [`Self::require_data`].
    #[inline]
    pub(crate) fn row(&self, row: usize) -> &[u8] {
        let (bytes, offset) = self
            .data
            .as_ref()
            .expect("backends check for data when they take weights");
        &(**bytes).as_ref()[offset + self.stored_row(row) * self.row_bytes..][..self.row_bytes]
    }

    /// Whether the format's decoder alone gives the values.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.scales.is_none()
            && self.codebook.is_none()
            && self.convrot_group.is_none()
            && self.column_factors.is_none()
    }

    /// Decodes some of a row's `bytes` by the codebook, if there is one.
    #[inline]
    pub(crate) fn look_up(&self, bytes: &[u8], out: &mut [f32]) -> bool {
        if let Some(pairs) = &self.codebook {
            pairs.look_up(bytes, out);
        }
        self.codebook.is_some()
    }

    /// Turns the decoded codes of `row`, from column `start` on, into weights. They are whole groups
    /// of any rotation.
    #[inline(always)]
    pub(crate) fn finish_values(&self, row: usize, start: usize, values: &mut [f32]) {
        if let Some(group) = self.convrot_group {
            convrot::rotate(values, group);
        }
        if let Some(factors) = &self.column_factors {
            for (value, factor) in values.iter_mut().zip(&factors[start..]) {
                *value *= factor;
            }
        }
        if let Some(scales) = self.row_scales(row) {
            scales.apply(start, values);
        }
    }

    pub(crate) fn codebook(&self) -> Option<Codebook> {
        Some(self.codebook.as_ref()?.codebook)
    }

    pub(crate) fn convrot_group(&self) -> Option<usize> {
        self.convrot_group
    }

    pub(crate) fn column_factors(&self) -> Option<&[f32]> {
        self.column_factors.as_deref()
    }

    /// How many consecutive values have one scale, if there are scales.
    pub(crate) fn scale_width(&self) -> Option<usize> {
        Some(self.scales.as_ref()?.width(self.cols))
    }

    /// What each byte stands for, if the scales are bytes.
    pub(crate) fn scale_levels(&self) -> Option<&[f32; 256]> {
        self.scales.as_ref()?.levels()
    }

    #[inline(always)]
    pub(crate) fn row_scales(&self, row: usize) -> Option<RowScales<'_>> {
        let scales = self.scales.as_ref()?;
        Some(scales.of_row(self.stored_row(row), self.cols))
    }

    /// The group of the rotation that `parts` share, if their stored codes can be an operand of an
    /// 8-bit matmul: they are rotated alike, and a row has one F32 scale.
    pub(crate) fn shared_convrot(parts: &[Self]) -> Option<usize> {
        let group = parts.first()?.convrot_group?;
        let is_operand = |part: &Self| {
            part.convrot_group == Some(group)
                && part.column_factors.is_none()
                && part.scale_levels().is_none()
                && part.scale_width().is_none_or(|width| width == part.cols)
        };
        parts.iter().all(is_operand).then_some(group)
    }

    fn require_first_rows(&self) -> Result<()> {
        require!(
            matches!(&self.rows, Rows::Run(run) if run.start == 0),
            "scales",
            "rows were already selected"
        );
        Ok(())
    }

    fn stored_row(&self, row: usize) -> usize {
        match &self.rows {
            Rows::Run(run) => run.start + row,
            Rows::Picked(picked) => picked[row],
        }
    }
}

impl fmt::Debug for Packed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packed({} x {} {})", self.rows(), self.cols, self.format)
    }
}
