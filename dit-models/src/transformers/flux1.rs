//! FLUX.1: blocks with separate weights for the image and the text, then blocks that treat them as
//! one stream.

use std::iter::repeat_n;

use ggml_kernels::{Activation, Backend, Element, Linear, Matrix, Norm, Pairing, Tensor};

use super::flux_blocks::{BlockSpec, DoubleBlock, EPS, Mlp, SingleBlock, Streams, one_by_one};
use super::flux_layout::{SHARED_RULES, layout};
use super::{Conditioning, Denoiser, Prompt, Transformer, denoiser, latent_tokens};
use crate::checkpoint::{Bias, Checkpoint, Cursor, Rule};
use crate::error::require;
use crate::geometry::{Blocks, other_side, rope_axes};
use crate::layers::{BlockConfig, Embedder, EmbedderSpec, Heads, Rotary, RotaryTable, Sinusoid};
use crate::{Bound, Error, Result, bind};

/// A 2 × 2 patch of the FLUX.1 VAE's 16 channels.
const CHANNELS: usize = 64;
const SINUSOID_WIDTH: usize = 256;
const MLP_RATIO: usize = 4;

/// Upstream's names, which published GGUFs keep.
const LAYOUT: &[Rule] = &layout::<{ SHARED_RULES.len() + OWN_RULES.len() }>(OWN_RULES);
const OWN_RULES: &[Rule] = &[
    Rule::Rename("^time_in", "^time_text_embed.timestep_embedder"),
    Rule::Rename("^vector_in", "^time_text_embed.text_embedder"),
    Rule::Rename("^guidance_in", "^time_text_embed.guidance_embedder"),
    Rule::Rename("img_mod.lin", "norm1.linear"),
    Rule::Rename("img_mlp.0", "ff.net.0.proj"),
    Rule::Rename("img_mlp.2", "ff.net.2"),
    Rule::Rename("txt_mod.lin", "norm1_context.linear"),
    Rule::Rename("txt_mlp.0", "ff_context.net.0.proj"),
    Rule::Rename("txt_mlp.2", "ff_context.net.2"),
    Rule::Rename("modulation.lin", "norm.linear"),
    Rule::Split(
        "^single_blocks.#.linear1",
        &[
            ("^single_blocks.#.attn.to_q", 1),
            ("^single_blocks.#.attn.to_k", 1),
            ("^single_blocks.#.attn.to_v", 1),
            ("^single_blocks.#.proj_mlp", MLP_RATIO),
        ],
    ),
    Rule::Rename("^single_blocks.#.linear2", "^single_blocks.#.proj_out"),
    Rule::Rename("^single_blocks", "^single_transformer_blocks"),
];

const BLOCKS: BlockSpec = BlockSpec {
    bias: Bias::Yes,
    mlp: Mlp::Gelu,
    single_out: "proj_out",
};

struct Config {
    block: BlockConfig,
    double_blocks: usize,
    single_blocks: usize,
    text_width: usize,
    pooled_width: usize,
    takes_guidance: bool,
    rotary: Rotary,
}

impl Config {
    fn read(file: &Checkpoint) -> Result<Self> {
        let blocks = Blocks::new(file, "transformer_blocks");
        let square = blocks.length(&["attn.to_out.0", "attn.to_add_out", "attn.to_q"])?;
        let width = square.isqrt();
        let head = blocks.length(&["attn.norm_q", "attn.norm_k", "attn.norm_added_q"])?;
        let axes = rope_axes(file, "axes_dims_rope", [16, 56, 56], head)?;
        let pooled_embedder = "time_text_embed.text_embedder.linear_1.weight";
        Ok(Self {
            block: BlockConfig {
                width,
                heads: Heads::new(file, head, width, width)?,
                mlp_width: MLP_RATIO * width,
                eps: EPS,
            },
            double_blocks: blocks.count,
            single_blocks: file.count("single_transformer_blocks"),
            // Some conversions lost their stems. With the published sizes, binding goes on to list
            // them all.
            text_width: other_side(file, "context_embedder.weight", width).unwrap_or(4096),
            pooled_width: other_side(file, pooled_embedder, width).unwrap_or(768),
            takes_guidance: file.contains_under("time_text_embed.guidance_embedder"),
            rotary: Rotary::axial(10_000.0, axes, Pairing::Adjacent),
        })
    }
}

/// The transformer of FLUX.1 dev and schnell. Each [`Prompt`] needs its `pooled` row, and dev needs
/// a guidance value.
pub struct Flux1<B: Backend> {
    x_embedder: Matrix<B>,
    context_embedder: Matrix<B>,
    timestep_embedder: Embedder<B>,
    guidance_embedder: Option<Embedder<B>>,
    pooled_embedder: Embedder<B>,
    double_blocks: Vec<Double<B>>,
    single_blocks: Vec<Single<B>>,
    final_modulation: Matrix<B>,
    proj_out: Matrix<B>,
    rotary: Rotary,
}

/// A double block with its modulation. A quarter of the model is those: as a block's matrix one can
/// be streamed, and on an F32 row it is always exact.
struct Double<B: Backend> {
    modulation: Streams<Matrix<B>>,
    block: DoubleBlock<B>,
}

/// A single block with its modulation.
struct Single<B: Backend> {
    modulation: Matrix<B>,
    block: SingleBlock<B>,
}

/// One prompt. Its pooled embedding modulates every block, so two prompts cannot share a matmul.
struct Pass<B: Backend> {
    /// `[text, width]`.
    text: Tensor<B>,
    /// `[1, width]`, with the guidance's embedding.
    pooled: Tensor<B>,
    /// The image's rows, then the text's.
    table: RotaryTable<B>,
}

impl<B: Backend> Flux1<B> {
    /// How upstream's key layout differs from diffusers'.
    pub const LAYOUT: &[Rule<'static>] = LAYOUT;

    /// Checks every tensor of `checkpoint`, in upstream's names or diffusers', then gives the
    /// weights to `backend`.
    pub fn bind(checkpoint: &Checkpoint, backend: &B) -> Result<Bound<Self, B>> {
        let checkpoint = checkpoint.with_layout(LAYOUT)?;
        let config = Config::read(&checkpoint)?;
        bind!(checkpoint, backend, |w| Flux1::new(w, &config))
    }

    fn new(w: &Cursor<B>, config: &Config) -> Result<Self> {
        let width = config.block.width;
        let embedders = w.at("time_text_embed");
        let embedder = |name: &str, inputs: usize| {
            Embedder::new(&embedders.at(name), EmbedderSpec::SILU, inputs, width)
        };
        let double = |w: &Cursor<B>| -> Result<_> {
            Ok(Double {
                modulation: Streams {
                    image: w.linear("norm1.linear", [6 * width, width])?,
                    text: w.linear("norm1_context.linear", [6 * width, width])?,
                },
                block: DoubleBlock::new(w, BLOCKS, config.block)?,
            })
        };
        let single = |w: &Cursor<B>| -> Result<_> {
            Ok(Single {
                modulation: w.linear("norm.linear", [3 * width, width])?,
                block: SingleBlock::new(w, BLOCKS, config.block)?,
            })
        };
        Ok(Self {
            x_embedder: w.linear("x_embedder", [width, CHANNELS])?,
            context_embedder: w.linear("context_embedder", [width, config.text_width])?,
            timestep_embedder: embedder("timestep_embedder", SINUSOID_WIDTH)?,
            guidance_embedder: match config.takes_guidance {
                true => Some(embedder("guidance_embedder", SINUSOID_WIDTH)?),
                false => None,
            },
            pooled_embedder: embedder("text_embedder", config.pooled_width)?,
            double_blocks: w.blocks("transformer_blocks", config.double_blocks, double)?,
            single_blocks: w.blocks("single_transformer_blocks", config.single_blocks, single)?,
            final_modulation: w.linear("norm_out.linear", [2 * width, width])?,
            proj_out: w.linear("proj_out", [CHANNELS, width])?,
            rotary: config.rotary.clone(),
        })
    }

    /// What joins the timestep's embedding at every step: `[1, width]`.
    fn embed_pooled(
        &self,
        b: &B,
        prompt: &Prompt<'_, B>,
        guidance: Option<f32>,
    ) -> Result<Tensor<B>> {
        let lacking = |what: &str| Error::Input(what.into());
        let Some(pooled) = prompt.pooled else {
            return Err(lacking("FLUX.1 needs each prompt's pooled embedding"));
        };
        require!(
            pooled.rows() == 1,
            "the pooled embedding is {pooled:?}, not one row"
        );
        let pooled = b.convert(pooled, 1.0, Element::F32)?;
        let mut sum = self.pooled_embedder.forward(b, pooled.view())?;
        if let Some(embedder) = &self.guidance_embedder {
            let guidance = guidance.ok_or_else(|| lacking("FLUX.1 dev needs a guidance value"))?;
            let embedded = embedder.embed(b, Sinusoid::CosSin, 1000.0 * guidance)?;
            b.add(&embedded, 1.0, &mut sum)?;
        }
        Ok(sum)
    }

    /// The velocity under one prompt.
    fn forward(&self, b: &B, pass: &Pass<B>, patches: &Tensor<B>, sigma: f32) -> Result<Tensor<B>> {
        // What every modulation is made from: [1, width].
        let timestep = 1000.0 * sigma;
        let mut time = self
            .timestep_embedder
            .embed(b, Sinusoid::CosSin, timestep)?;
        b.add(&pass.pooled, 1.0, &mut time)?;
        let time = b.activate(&time, Activation::Silu)?;

        // The image, then the text: [tokens + text, width].
        let tokens = patches.rows();
        let text = &pass.text;
        let mut x = b.empty(tokens + text.rows(), text.cols(), Element::Activation)?;
        let image = x.slice_rows_mut(..tokens);
        b.linear_into(patches, &self.x_embedder, Linear::plain(), image)?;
        b.copy(text, x.slice_rows_mut(tokens..))?;

        let modulate = |matrix| b.linear(&time, matrix, Linear::plain());
        for Double { modulation, block } in &self.double_blocks {
            let modulation = Streams {
                image: modulate(&modulation.image)?,
                text: modulate(&modulation.text)?,
            };
            block.forward(b, &mut x, tokens, &modulation, &pass.table)?;
        }
        let rows = x.rows();
        for Single { modulation, block } in &self.single_blocks {
            block.forward(b, &mut x, rows, &modulate(modulation)?, &pass.table)?;
        }

        // The image's rows become patches again: [tokens, channels].
        let last = modulate(&self.final_modulation)?;
        let [scale, shift] = last.chunks();
        let norm = Norm::layer(EPS).scale(scale).shift(shift);
        Ok(b.linear(x.slice_rows(..tokens), &self.proj_out, Linear::normed(norm))?)
    }
}

impl<B: Backend> Transformer<B> for Flux1<B> {
    fn channels(&self) -> usize {
        CHANNELS
    }

    fn text_width(&self) -> usize {
        self.context_embedder.cols()
    }

    fn prepare<'a>(
        &'a self,
        b: &'a B,
        conditioning: &Conditioning<'_, B>,
    ) -> Result<Box<dyn Denoiser<B> + 'a>> {
        let grid = conditioning.grid;
        let embed = |text| Ok(b.linear(&text, &self.context_embedder, Linear::plain())?);
        let texts = conditioning.embed_prompts(b, self, embed)?;
        let mut passes = Vec::new();
        for (text, prompt) in texts.into_iter().zip(&conditioning.prompts) {
            // All of the text lies at the origin.
            let positions = grid.positions(0).chain(repeat_n([0; 3], text.rows()));
            passes.push(Pass {
                text,
                pooled: self.embed_pooled(b, prompt, conditioning.guidance)?,
                table: self.rotary.table(b, positions)?,
            });
        }

        let tokens = grid.tokens();
        Ok(denoiser(move |latent, sigma| {
            let patches = latent_tokens(b, self, latent, tokens)?;
            one_by_one(b, &passes, &patches, |pass| {
                self.forward(b, pass, &patches, sigma)
            })
        }))
    }
}
