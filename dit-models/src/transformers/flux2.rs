//! FLUX.2 klein: FLUX.1's blocks with a SwiGLU and no biases, one modulation for all of them, and
//! references as further tokens of the image.

use ggml_kernels::{Activation, Backend, Element, Linear, Matrix, Norm, Pairing, Tensor};

use super::flux_blocks::{BlockSpec, DoubleBlock, EPS, Mlp, SingleBlock, Streams, one_by_one};
use super::flux_layout::{SHARED_RULES, layout};
use super::{Conditioning, Denoiser, Transformer, denoiser, latent_tokens};
use crate::checkpoint::{Bias, Checkpoint, Cursor, Rule};
use crate::geometry::{Blocks, constant, other_side, rope_axes};
use crate::layers::{BlockConfig, Embedder, EmbedderSpec, Heads, Rotary, RotaryTable, Sinusoid};
use crate::{Bound, Grid, Result, bind};

/// A 2 × 2 patch of the FLUX.2 VAE's 32 channels.
const CHANNELS: usize = 128;
const SINUSOID_WIDTH: usize = 256;
const MLP_RATIO: usize = 3;
/// On the first rotary axis, from the image to the first reference and from each to the next.
const REFERENCE_SPACING: usize = 10;

/// Upstream's names, which published GGUFs keep. The last rule is for diffusers' names too.
const LAYOUT: &[Rule] = &layout::<{ SHARED_RULES.len() + OWN_RULES.len() }>(OWN_RULES);
const OWN_RULES: &[Rule] = &[
    Rule::Rename("^time_in", "^time_guidance_embed.timestep_embedder"),
    Rule::Rename(
        "^double_stream_modulation_img.lin",
        "^double_stream_modulation_img.linear",
    ),
    Rule::Rename(
        "^double_stream_modulation_txt.lin",
        "^double_stream_modulation_txt.linear",
    ),
    Rule::Rename(
        "^single_stream_modulation.lin",
        "^single_stream_modulation.linear",
    ),
    Rule::Rename("img_mlp.0", "ff.linear_in"),
    Rule::Rename("img_mlp.2", "ff.linear_out"),
    Rule::Rename("txt_mlp.0", "ff_context.linear_in"),
    Rule::Rename("txt_mlp.2", "ff_context.linear_out"),
    Rule::Rename(
        "^single_blocks.#.linear1",
        "^single_blocks.#.attn.to_qkv_mlp_proj",
    ),
    Rule::Rename("^single_blocks.#.linear2", "^single_blocks.#.attn.to_out"),
    Rule::Rename("^single_blocks", "^single_transformer_blocks"),
    // With its own matrix, the MLP has its SwiGLU fused into the matmul.
    Rule::Split(
        "^single_transformer_blocks.#.attn.to_qkv_mlp_proj",
        &[
            ("^single_transformer_blocks.#.attn.to_q", 1),
            ("^single_transformer_blocks.#.attn.to_k", 1),
            ("^single_transformer_blocks.#.attn.to_v", 1),
            ("^single_transformer_blocks.#.proj_mlp", 2 * MLP_RATIO),
        ],
    ),
];

const BLOCKS: BlockSpec = BlockSpec {
    bias: Bias::No,
    mlp: Mlp::SwiGlu,
    single_out: "attn.to_out",
};

struct Config {
    block: BlockConfig,
    double_blocks: usize,
    single_blocks: usize,
    text_width: usize,
    rotary: Rotary,
}

impl Config {
    fn read(file: &Checkpoint) -> Result<Self> {
        let blocks = Blocks::new(file, "transformer_blocks");
        let square = blocks.length(&["attn.to_out.0", "attn.to_add_out", "attn.to_q"])?;
        let width = square.isqrt();
        let head = blocks.length(&["attn.norm_q", "attn.norm_k", "attn.norm_added_q"])?;
        let axes = rope_axes(file, "axes_dims_rope", [32; 4], head)?;
        let theta = constant(file, "rope_theta", 2000.0)?;
        Ok(Self {
            block: BlockConfig {
                width,
                heads: Heads::new(file, head, width, width)?,
                mlp_width: MLP_RATIO * width,
                eps: EPS,
            },
            double_blocks: blocks.count,
            single_blocks: file.count("single_transformer_blocks"),
            text_width: other_side(file, "context_embedder.weight", width)?,
            rotary: Rotary::axial(theta, axes, Pairing::Adjacent),
        })
    }
}

/// `file` in the model's own names. It takes two steps, so that a message spells a tensor of a
/// diffusers file as diffusers does.
fn canonical(file: &Checkpoint) -> Result<Checkpoint> {
    let (to_diffusers, unfusing) = LAYOUT.split_at(LAYOUT.len() - 1);
    let file = file.with_layout(to_diffusers)?.with_layout(unfusing)?;
    Ok(file.known_in(&[LAYOUT]))
}

/// The transformer of FLUX.2 klein 4B and 9B, which draws and edits.
pub struct Flux2<B: Backend> {
    x_embedder: Matrix<B>,
    context_embedder: Matrix<B>,
    timestep_embedder: Embedder<B>,
    double_modulation: Streams<Matrix<B>>,
    single_modulation: Matrix<B>,
    double_blocks: Vec<DoubleBlock<B>>,
    single_blocks: Vec<SingleBlock<B>>,
    final_modulation: Matrix<B>,
    proj_out: Matrix<B>,
    rotary: Rotary,
}

/// One prompt.
struct Pass<B: Backend> {
    /// `[text, width]`.
    text: Tensor<B>,
    /// The image's rows, then the references', then the text's.
    table: RotaryTable<B>,
}

/// What one timestep gives every block, under every prompt. Each part is one F32 row.
struct Modulation<B: Backend> {
    double: Streams<Tensor<B>>,
    single: Tensor<B>,
    last: Tensor<B>,
}

impl<B: Backend> Flux2<B> {
    /// How upstream's key layout differs from the model's own, which is diffusers' with each single
    /// block's first Linear in four parts.
    pub const LAYOUT: &[Rule<'static>] = LAYOUT;

    /// Checks every tensor of `checkpoint`, in upstream's names or diffusers', then gives the
    /// weights to `backend`.
    pub fn bind(checkpoint: &Checkpoint, backend: &B) -> Result<Bound<Self, B>> {
        let checkpoint = canonical(checkpoint)?;
        let config = Config::read(&checkpoint)?;
        bind!(checkpoint, backend, |w| Flux2::new(w, &config))
    }

    fn new(w: &Cursor<B>, config: &Config) -> Result<Self> {
        let width = config.block.width;
        let time = &w.at("time_guidance_embed.timestep_embedder");
        let modulation =
            |name: &str, parts: usize| w.at(name).linear_no_bias("linear", [parts * width, width]);
        let double = |w: &Cursor<B>| DoubleBlock::new(w, BLOCKS, config.block);
        let single = |w: &Cursor<B>| SingleBlock::new(w, BLOCKS, config.block);
        Ok(Self {
            x_embedder: w.linear_no_bias("x_embedder", [width, CHANNELS])?,
            context_embedder: w.linear_no_bias("context_embedder", [width, config.text_width])?,
            timestep_embedder: Embedder::without_bias(
                time,
                EmbedderSpec::SILU,
                SINUSOID_WIDTH,
                width,
            )?,
            double_modulation: Streams {
                image: modulation("double_stream_modulation_img", 6)?,
                text: modulation("double_stream_modulation_txt", 6)?,
            },
            single_modulation: modulation("single_stream_modulation", 3)?,
            double_blocks: w.blocks("transformer_blocks", config.double_blocks, double)?,
            single_blocks: w.blocks("single_transformer_blocks", config.single_blocks, single)?,
            final_modulation: modulation("norm_out", 2)?,
            proj_out: w.linear_no_bias("proj_out", [CHANNELS, width])?,
            rotary: config.rotary.clone(),
        })
    }

    fn modulation(&self, b: &B, sigma: f32) -> Result<Modulation<B>> {
        let embedder = &self.timestep_embedder;
        let time = embedder.embed(b, Sinusoid::CosSin, 1000.0 * sigma)?;
        let time = b.activate(&time, Activation::Silu)?; // [1, width]
        let project = |matrix| b.linear(&time, matrix, Linear::plain());
        Ok(Modulation {
            double: Streams {
                image: project(&self.double_modulation.image)?,
                text: project(&self.double_modulation.text)?,
            },
            single: project(&self.single_modulation)?,
            last: project(&self.final_modulation)?,
        })
    }

    /// The velocity under one prompt. `patches` and each of `references` are `[tokens, channels]`.
    fn forward(
        &self,
        b: &B,
        pass: &Pass<B>,
        patches: &Tensor<B>,
        references: &[Tensor<B>],
        modulation: &Modulation<B>,
    ) -> Result<Tensor<B>> {
        let Pass { text, table } = pass;
        let tokens = patches.rows();
        let image_rows = tokens + references.iter().map(Tensor::rows).sum::<usize>();
        let rows = image_rows + text.rows();

        // The image, the references, then the text: [rows, width]. A reference is embedded anew at
        // each step, which costs about what a copy would and keeps nothing wide.
        let mut x = b.empty(rows, text.cols(), Element::Activation)?;
        let mut start = 0;
        for latent in [patches].into_iter().chain(references) {
            let own = x.slice_rows_mut(start..start + latent.rows());
            b.linear_into(latent, &self.x_embedder, Linear::plain(), own)?;
            start += latent.rows();
        }
        b.copy(text, x.slice_rows_mut(image_rows..))?;

        for block in &self.double_blocks {
            block.forward(b, &mut x, image_rows, &modulation.double, table)?;
        }
        if let Some((last, others)) = self.single_blocks.split_last() {
            for block in others {
                block.forward(b, &mut x, rows, &modulation.single, table)?;
            }
            // Nothing reads the references or the text after this.
            last.forward(b, &mut x, tokens, &modulation.single, table)?;
        }

        // The image's rows become patches again: [tokens, channels].
        let [scale, shift] = modulation.last.chunks();
        let norm = Norm::layer(EPS).scale(scale).shift(shift);
        Ok(b.linear(x.slice_rows(..tokens), &self.proj_out, Linear::normed(norm))?)
    }
}

impl<B: Backend> Transformer<B> for Flux2<B> {
    fn channels(&self) -> usize {
        CHANNELS
    }

    fn text_width(&self) -> usize {
        self.context_embedder.cols()
    }

    fn takes_references(&self) -> bool {
        true
    }

    fn prepare<'a>(
        &'a self,
        b: &'a B,
        conditioning: &Conditioning<'_, B>,
    ) -> Result<Box<dyn Denoiser<B> + 'a>> {
        let embed = |text| Ok(b.linear(&text, &self.context_embedder, Linear::plain())?);
        let texts = conditioning.embed_prompts(b, self, embed)?;

        let mut grids = vec![conditioning.grid];
        let mut references = Vec::new();
        for reference in &conditioning.references {
            grids.push(reference.grid);
            references.push(b.convert(reference.latent, 1.0, Element::Activation)?);
        }
        let mut passes = Vec::new();
        for text in texts {
            let table = self.rotary.table_at(b, &positions(&grids, text.rows()))?;
            passes.push(Pass { text, table });
        }

        let tokens = conditioning.grid.tokens();
        Ok(denoiser(move |latent, sigma| {
            let patches = latent_tokens(b, self, latent, tokens)?;
            let modulation = self.modulation(b, sigma)?;
            one_by_one(b, &passes, &patches, |pass| {
                self.forward(b, pass, &patches, &references, &modulation)
            })
        }))
    }
}

/// Each row's (picture, y, x, place in the text). `grids` are the image's and then the references'.
fn positions(grids: &[Grid], text_rows: usize) -> Vec<[f32; 4]> {
    let mut positions = Vec::new();
    for (index, grid) in grids.iter().enumerate() {
        let tokens = grid.positions(index * REFERENCE_SPACING);
        positions.extend(tokens.map(|[picture, y, x]| [picture, y, x, 0]));
    }
    positions.extend((0..text_rows).map(|place| [0, 0, 0, place]));
    let as_floats = |position: [usize; 4]| position.map(|coordinate| coordinate as f32);
    positions.into_iter().map(as_floats).collect()
}
