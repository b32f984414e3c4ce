//! ERNIE-Image: one stream of identical blocks, which all share one adaLN modulation.

use ggml_kernels::{
    Activation, Backend, Element, Linear, Matrix, Norm, Pairing, Role, Tensor, View,
};

use super::{Conditioning, Denoiser, JointBatch, Transformer, denoiser, latent_tokens};
use crate::checkpoint::{Bias, Checkpoint, Cursor};
use crate::geometry::{Blocks, constant, other_side, rope_axes};
use crate::layers::{
    AdaLn, AttentionSpec, BlockConfig, Embedder, EmbedderSpec, FeedForward, FeedForwardSpec, Heads,
    Residual, RmsNorm, Rotary, SelfAttention, Sequences, Sinusoid, modulation,
};
use crate::{Bound, Result, bind};

/// A 2 × 2 patch of the FLUX.2 VAE's 32 channels.
const CHANNELS: usize = 128;

const MLP: FeedForwardSpec = FeedForwardSpec {
    gate: Some("gate_proj"),
    up: "up_proj",
    down: "linear_fc2",
    bias: Bias::No,
    activation: Activation::Gelu,
};

struct Config {
    block: BlockConfig,
    layers: usize,
    /// `None` if the text is as wide as the model, and needs no projection.
    text_width: Option<usize>,
    rotary: Rotary,
}

impl Config {
    fn read(file: &Checkpoint) -> Result<Self> {
        let blocks = Blocks::new(file, "layers");
        let width = blocks.length(&["adaLN_sa_ln", "adaLN_mlp_ln"])?;
        let head = blocks.length(&["self_attention.norm_q", "self_attention.norm_k"])?;
        let axes = rope_axes(file, "rope_axes_dim", [32, 48, 48], head)?;
        let theta = constant(file, "rope_theta", 256.0)?;
        let mlp = ["mlp.gate_proj", "mlp.up_proj", "mlp.linear_fc2"];
        Ok(Self {
            block: BlockConfig {
                width,
                mlp_width: blocks.other_side(&mlp, width)?,
                heads: Heads::new(file, head, width, width)?,
                eps: constant(file, "eps", 1e-6)? as f32,
            },
            layers: blocks.count,
            text_width: other_side(file, "text_proj.weight", width).ok(),
            // Neighbours share an angle, yet channels are paired across the halves of a head. That
            // is no rotation, but it is what the model was trained with.
            rotary: Rotary::axial(theta, axes, Pairing::HalfSplit),
        })
    }
}

/// The transformer of ERNIE-Image and ERNIE-Image Turbo.
pub struct ErnieImage<B: Backend> {
    x_embedder: Matrix<B>,
    text_proj: Option<Matrix<B>>,
    time_embedding: Embedder<B>,
    modulation: Matrix<B>,
    layers: Vec<Block<B>>,
    final_modulation: Matrix<B>,
    final_linear: Matrix<B>,
    rotary: Rotary,
    eps: f32,
}

impl<B: Backend> ErnieImage<B> {
    /// Checks every tensor of `checkpoint`, then gives the weights to `backend`.
    pub fn bind(checkpoint: &Checkpoint, backend: &B) -> Result<Bound<Self, B>> {
        let config = Config::read(checkpoint)?;
        bind!(checkpoint, backend, |w| ErnieImage::new(w, &config))
    }

    fn new(w: &Cursor<B>, config: &Config) -> Result<Self> {
        let width = config.block.width;
        let text_proj = match config.text_width {
            Some(text_width) => Some(w.linear_no_bias("text_proj", [width, text_width])?),
            None => None,
        };
        let block = |index: usize| {
            // Published 8-bit builds do not round the first block.
            let role = match index {
                0 => Role::SensitiveBlock,
                _ => Role::Block,
            };
            Block::new(&w.at("layers").at(index).with_role(role), config.block)
        };
        let time = w.at("time_embedding");
        Ok(Self {
            x_embedder: w.patch_embedding("x_embedder.proj", &[width, CHANNELS, 1, 1])?,
            text_proj,
            time_embedding: Embedder::new(&time, EmbedderSpec::SILU, width, width)?,
            modulation: w.linear("adaLN_modulation.1", [6 * width, width])?,
            layers: (0..config.layers).map(block).collect::<Result<_>>()?,
            final_modulation: w.linear("final_norm.linear", [2 * width, width])?,
            final_linear: w.linear("final_linear", [CHANNELS, width])?,
            rotary: config.rotary.clone(),
            eps: config.block.eps,
        })
    }

    fn forward(
        &self,
        b: &B,
        batch: &JointBatch<B>,
        latent: View<'_, B>,
        sigma: f32,
    ) -> Result<Tensor<B>> {
        // The timestep gives the modulation of all blocks: [1, 6 · width].
        let timestep = 1000.0 * sigma;
        let time = self.time_embedding.embed(b, Sinusoid::SinCos, timestep)?;
        let shared = modulation(b, &time, Activation::Silu, &self.modulation)?;

        // The image joins each prompt's text: [prompts · (tokens + text), width].
        let tokens = batch.image_rows();
        let patches = latent_tokens(b, self, latent, tokens)?;
        let image = b.linear(&patches, &self.x_embedder, Linear::plain())?;
        let mut x = batch.join(b, image)?;
        for block in &self.layers {
            block.forward(b, &mut x, &shared, batch.sequences())?;
        }

        // The image's rows become patches again: [prompts · tokens, channels].
        let last = b.linear(&time, &self.final_modulation, Linear::plain())?;
        let [scale, shift] = last.chunks();
        let norm = Norm::layer(self.eps).scale(scale).shift(shift);
        let velocity = batch.project(b, &x, tokens, norm, &self.final_linear)?;
        Ok(b.convert(&velocity, 1.0, Element::F32)?)
    }
}

impl<B: Backend> Transformer<B> for ErnieImage<B> {
    fn channels(&self) -> usize {
        CHANNELS
    }

    fn text_width(&self) -> usize {
        match &self.text_proj {
            Some(projection) => projection.cols(),
            None => self.x_embedder.rows(),
        }
    }

    fn prepare<'a>(
        &'a self,
        b: &'a B,
        conditioning: &Conditioning<'_, B>,
    ) -> Result<Box<dyn Denoiser<B> + 'a>> {
        let grid = conditioning.grid;
        let texts = conditioning.embed_prompts(b, self, |text| match &self.text_proj {
            Some(projection) => Ok(b.linear(&text, projection, Linear::plain())?),
            None => Ok(text),
        })?;
        // On the first axis the image comes after the text.
        let positions = |text_len| {
            let text = (0..text_len).map(|index| [index, 0, 0]);
            grid.positions(text_len).chain(text)
        };
        let batch = JointBatch::new(b, grid.tokens(), texts, &self.rotary, positions)?;
        Ok(denoiser(move |latent, sigma| {
            self.forward(b, &batch, latent, sigma)
        }))
    }
}

struct Block<B: Backend> {
    attention_norm: RmsNorm<B>,
    attention: SelfAttention<B>,
    mlp_norm: RmsNorm<B>,
    mlp: FeedForward<B>,
}

impl<B: Backend> Block<B> {
    fn new(w: &Cursor<B>, config: BlockConfig) -> Result<Self> {
        let attention = w.at("self_attention");
        Ok(Self {
            attention_norm: config.rms_norm(&w.at("adaLN_sa_ln"))?,
            attention: SelfAttention::new(&attention, AttentionSpec::DIFFUSERS, config)?,
            mlp_norm: config.rms_norm(&w.at("adaLN_mlp_ln"))?,
            mlp: FeedForward::new(&w.at("mlp"), MLP, config)?,
        })
    }

    fn forward(
        &self,
        b: &B,
        x: &mut Tensor<B>,
        modulation: &Tensor<B>,
        sequences: &Sequences<B>,
    ) -> Result<()> {
        let [for_attention, for_mlp] = AdaLn::split(modulation);
        let residual = Residual::modulated(self.attention_norm.norm(), for_attention);
        self.attention.add_to(b, x, residual, sequences)?;
        let residual = Residual::modulated(self.mlp_norm.norm(), for_mlp);
        self.mlp.add_to(b, x, residual)
    }
}
