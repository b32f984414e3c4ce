//! Each kernel's variants.

use super::shader::Shader;
use super::sources::SOURCES;
use crate::gpu::layout::{DEVICE_FORMATS, ROTATION};
use crate::wgpu::plan::layout::HEAD_SLICE;
use crate::wgpu::plan::settings::{Operand, Settings, Tile};
use crate::{Activation, Format, Precision};

/// The threads of a workgroup that takes a cell each, as `cells.wgsl` has them.
pub const CELL_THREADS: usize = 256;
/// The cells of one thread in `absmax.wgsl`.
pub const ABSMAX_CELLS: usize = 16;
/// The queries of one item of attention.
pub const QUERIES: usize = 64;

/// A hash (FNV-1a) of the sources, by which verdicts on other shaders are told apart.
pub fn build() -> String {
    let bytes = SOURCES.iter().flat_map(|(_, text)| text.bytes());
    let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    format!("{hash:016x}")
}

/// What follows a matmul's sums.
#[derive(Clone, Copy, Default)]
pub struct Ending {
    pub activation: Activation,
    pub gated: bool,
}

impl Shader {
    fn activation(self, activation: Activation) -> Self {
        self.flag(match activation {
            Activation::Identity => "IDENTITY",
            Activation::Silu => "SILU",
            Activation::Gelu => "GELU",
            Activation::GeluTanh => "GELU_TANH",
            Activation::QuickGelu => "QUICK_GELU",
            Activation::Sigmoid => "SIGMOID",
            Activation::Tanh => "TANH",
        })
    }

    fn ending(self, ending: Ending) -> Self {
        self.activation(ending.activation)
            .flag_if(ending.gated, "GATED")
    }

    fn operand(self, operand: Operand) -> Self {
        self.flag(match operand {
            Operand::F32 => "OF_F32",
            Operand::F16 => "OF_F16",
            Operand::Int8 => "OF_INT8",
        })
    }

    fn format(self, format: Format) -> Self {
        let name = match format {
            Format::I8 => Some("I8"),
            Format::U4 => Some("U4"),
            _ => DEVICE_FORMATS
                .iter()
                .find(|(known, _)| *known == format)
                .map(|(_, name)| *name),
        };
        self.flag(name.expect("other formats are transcoded as they are uploaded"))
            .constant("BLOCK_VALUES", format.block_len())
            .constant("BLOCK_BYTES", format.block_bytes())
    }

    fn subgroups(self, settings: &Settings) -> Self {
        match settings.subgroups {
            Some(sizes) => self
                .flag("SUBGROUPS")
                .constant("LEAST_SUBGROUP", sizes.least)
                .constant("LARGEST_SUBGROUP", sizes.largest),
            None => self,
        }
    }

    fn cooperative(self, settings: &Settings) -> Self {
        let is_small = settings.card.fragment_side == Some(8);
        self.subgroups(settings).flag_if(is_small, "SIDE_IS_8")
    }

    /// For a workgroup that takes a row of `cols`.
    fn row_threads(self, cols: usize) -> Self {
        self.constant("THREADS", if cols <= 1024 { 64 } else { 256 })
    }
}

pub fn map(activation: Activation) -> Shader {
    Shader::new("map").activation(activation)
}

pub fn absmax(settings: &Settings) -> Shader {
    Shader::new("absmax")
        .subgroups(settings)
        .constant("THREAD_CELLS", ABSMAX_CELLS)
}

pub fn tally() -> Shader {
    Shader::new("tally")
}

pub fn kronecker() -> Shader {
    Shader::new("kronecker")
}

pub fn norm(settings: &Settings, cols: usize, activation: Activation) -> Shader {
    Shader::new("norm")
        .subgroups(settings)
        .row_threads(cols)
        .activation(activation)
}

pub fn rope() -> Shader {
    Shader::new("rope")
}

/// Its three passes.
pub fn group_norm(settings: &Settings, activation: Activation) -> [Shader; 3] {
    [
        Shader::new("group_runs"),
        Shader::new("group_moments").subgroups(settings),
        Shader::new("group_norm").activation(activation),
    ]
}

/// It undoes a `rotation` in groups of that many.
pub fn decode(settings: &Settings, format: Format, rotation: usize) -> Shader {
    Shader::new("decode")
        .format(format)
        .subgroups(settings)
        .constant("ROTATION", rotation)
}

pub fn copy_codes() -> Shader {
    Shader::new("copy_codes").format(Format::I8)
}

/// Only int8 is given the `rotation`.
pub fn round(
    settings: &Settings,
    operand: Operand,
    cols: usize,
    rotation: usize,
    activation: Activation,
) -> Shader {
    let shader = Shader::new("round")
        .operand(operand)
        .subgroups(settings)
        .row_threads(cols);
    shader.constant("ROTATION", rotation).activation(activation)
}

pub fn round_packed(settings: &Settings, operand: Operand, format: Format) -> Shader {
    let shader = Shader::new("round")
        .flag("PACKED")
        .format(format)
        .operand(operand);
    shader
        .subgroups(settings)
        .constant("THREADS", 256)
        .constant("ROTATION", ROTATION)
}

pub fn few_tokens(settings: &Settings, format: Format) -> Shader {
    Shader::new("few_tokens").format(format).subgroups(settings)
}

pub fn finish(ending: Ending) -> Shader {
    Shader::new("finish").ending(ending)
}

pub fn gemm(settings: &Settings, operand: Operand, tile: Tile, ending: Ending) -> Shader {
    let shader = match operand {
        Operand::F16 => Shader::new("gemm_cooperative")
            .cooperative(settings)
            .constant("PATCH_ROWS", tile.own_tokens),
        Operand::F32 | Operand::Int8 => {
            Shader::new("gemm").constant("THREAD_ROWS", tile.own_tokens)
        }
    };
    shader
        .operand(operand)
        .ending(ending)
        .constant("TILE_ROWS", tile.tokens)
        .constant("TILE_COLS", tile.outputs)
}

pub fn conv(settings: &Settings, operand: Operand, tile: Tile) -> Shader {
    gemm(settings, operand, tile, Ending::default()).flag("CONV")
}

/// The output channels of one item of attention.
pub fn slice(head_size: usize) -> usize {
    if head_size <= HEAD_SLICE / 2 {
        HEAD_SLICE / 2
    } else {
        HEAD_SLICE
    }
}

pub fn attention(settings: &Settings, head_size: usize, is_cooperative: bool) -> Shader {
    let shader = if is_cooperative {
        Shader::new("attention_cooperative")
            .operand(Operand::F16)
            .cooperative(settings)
    } else {
        // Eight threads share each query's softmax.
        let shuffles = settings.subgroups.is_some_and(|sizes| sizes.least >= 8);
        Shader::new("attention")
            .subgroups(settings)
            .flag_if(shuffles, "SHUFFLES")
            .constant("THREAD_ROWS", settings.own_queries)
    };
    shader
        .constant("QUERIES", QUERIES)
        .constant("SLICE", slice(head_size))
}

/// The kernels that take longest to compile, of those that a text encoder, a transformer and an autoencoder run.
pub fn usual(settings: &Settings, precision: Precision) -> Vec<Shader> {
    const WIDTH: usize = 4096;
    let exact = settings.operand(Precision::Exact, WIDTH, WIDTH);
    let swiglu = Ending {
        activation: Activation::Silu,
        gated: true,
    };
    let mut shaders = vec![attention(settings, HEAD_SLICE, false)];
    for operand in [exact, settings.operand(precision, WIDTH, WIDTH)] {
        let tile = settings.large_tile(operand);
        shaders.extend(
            [Ending::default(), swiglu].map(|ending| gemm(settings, operand, tile, ending)),
        );
    }
    shaders.push(attention(
        settings,
        HEAD_SLICE,
        settings.cooperative_attention,
    ));
    shaders.push(conv(settings, exact, settings.large_tile(exact)));
    shaders
}

/// Every kernel that reads `format`.
pub fn of_format(settings: &Settings, format: Format) -> Vec<Shader> {
    let mut shaders = vec![decode(settings, format, 1), few_tokens(settings, format)];
    shaders.extend(
        settings
            .cooperative_matmul
            .then(|| round_packed(settings, Operand::F16, format)),
    );
    shaders.extend(
        settings
            .int8_matmul
            .then(|| round_packed(settings, Operand::Int8, format)),
    );
    shaders
}
