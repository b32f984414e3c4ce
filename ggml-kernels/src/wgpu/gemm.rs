//! Dense matmuls, with their epilogue.

use super::device::launch::{Cost, Launch};
use super::device::recorder::Recorder;
use super::device::span::{Span, Target};
use super::plan::layout::whole_cells;
use super::plan::settings::{Operand, Tile};
use super::shaders::catalog::{self, Ending};
use crate::Result;

/// One side of a GEMM.
#[derive(Clone)]
pub struct Rows {
    pub operand: Operand,
    /// Columns of int8 are counted in words of four.
    pub span: Span,
    /// One for each row, unless they are F32.
    pub scales: Option<wgpu::Buffer>,
}

/// What follows the sums.
pub struct Epilogue {
    pub ending: Ending,
    pub bias: Option<Span>,
    /// That of a gated matrix's second half.
    pub up_bias: Option<Span>,
    pub out: Target,
}

impl Rows {
    pub fn floats(span: Span) -> Self {
        Self {
            operand: Operand::F32,
            span,
            scales: None,
        }
    }

    /// `rows` of `depth` values each, from the start of `buffer`.
    pub fn dense(operand: Operand, buffer: &wgpu::Buffer, rows: usize, depth: usize) -> Self {
        let cols = if operand == Operand::Int8 {
            depth / 4
        } else {
            depth
        };
        Self {
            operand,
            span: Span::dense(buffer, rows, cols),
            scales: None,
        }
    }

    /// The values of a row.
    pub fn depth(&self) -> usize {
        self.span.cols * if self.operand == Operand::Int8 { 4 } else { 1 }
    }
}

impl Epilogue {
    pub fn plain(out: Target) -> Self {
        Self {
            ending: Ending::default(),
            bias: None,
            up_bias: None,
            out,
        }
    }
}

impl Launch {
    /// The operands of `epilogue.wgsl`.
    pub fn epilogue(self, epilogue: &Epilogue) -> Self {
        self.tensor("bias", &epilogue.bias)
            .tensor("up_bias", &epilogue.up_bias)
            .target(&epilogue.out)
    }
}

impl Recorder<'_> {
    /// `x · weightsᵀ`. The two halves of gated `weights` are equally high.
    pub fn multiply(&mut self, x: &Rows, weights: &Rows, epilogue: &Epilogue) -> Result<()> {
        let tokens = x.span.rows;
        let tile = self
            .settings
            .tile(x.operand, tokens, epilogue.out.span.cols);
        let mut launch = Launch::new(catalog::gemm(
            self.settings,
            x.operand,
            tile,
            epilogue.ending,
        ))
        .tensor("x", &x.span);
        if let Some(scales) = &x.scales {
            launch = launch.buffer("token_scales", scales);
        }
        self.run_tiles(launch, tile, tokens, weights, epilogue)
    }

    /// Runs a GEMM whose `launch` has its left operand already.
    pub fn run_tiles(
        &mut self,
        launch: Launch,
        tile: Tile,
        tokens: usize,
        weights: &Rows,
        epilogue: &Epilogue,
    ) -> Result<()> {
        let rows = weights.span.rows;
        let row_scales = weights
            .scales
            .as_ref()
            .map(|scales| Span::dense(scales, 1, whole_cells(rows)));
        let launch = launch
            .tensor("weights", &weights.span)
            .tensor("row_scales", &row_scales)
            .number("tokens", tokens)
            .number("up_rows", rows / 2)
            .epilogue(epilogue);
        let tile_outputs = if epilogue.ending.gated {
            tile.outputs / 2
        } else {
            tile.outputs
        };
        let tiles = tokens.div_ceil(tile.tokens) * epilogue.out.span.cols.div_ceil(tile_outputs);
        self.run(
            launch,
            tiles,
            Cost::MultiplyAdds(tile.tokens * tile.outputs * weights.depth()),
        )
    }
}
