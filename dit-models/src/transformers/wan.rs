//! Wan 2.1 and 2.2: all the frames' tokens attend to each other, and to the text by cross-attention.
//!
//! A picture enters in one of two ways. I2V A14B takes it as extra channels of every token. TI2V 5B
//! takes it as the latent's first frame, which is clean and has the timestep 0.

use std::ops::Range;

use ggml_kernels::{
    Activation, Attention, Backend, Element, Linear, Matrix, Norm, Output, Pairing, Precision,
    Tensor, View,
};

use super::{Conditioning, Denoiser, Transformer, latent_tokens};
use crate::checkpoint::{Bias, Checkpoint, Cursor, Rule};
use crate::error::require;
use crate::geometry::{Blocks, constant, length, other_side};
use crate::layers::{
    AdaLn, BlockConfig, Embedder, EmbedderSpec, FeedForward, FeedForwardSpec, Heads, LayerNorm,
    Residual, RmsNorm, Rotary, RotaryTable, Sinusoid, interleave, modulation,
    modulation_from_table,
};
use crate::{Bound, Result, bind};

/// The latent pixels of a token: 1 × 2 × 2.
const PATCH: usize = 4;
/// No shape tells it, since the query and key norms span all heads.
const HEAD: usize = 128;
/// Every prompt is padded with zeros to this length, and the padding is attended to.
const TEXT_LEN: usize = 512;
const TIMESTEP_WIDTH: usize = 256;
/// What image-to-video adds to each latent pixel: 4 channels of mask, and 16 of the given frames.
const GIVEN_CHANNELS: usize = 4 + 16;
/// Beyond this many tokens a second prompt in the batch would double the memory and save no time.
const MAX_BATCHED_TOKENS: usize = 6144;

/// Upstream's names, which published GGUFs keep.
const LAYOUT: &[Rule] = &[
    Rule::Rename(
        "^time_embedding.0",
        "^condition_embedder.time_embedder.linear_1",
    ),
    Rule::Rename(
        "^time_embedding.2",
        "^condition_embedder.time_embedder.linear_2",
    ),
    Rule::Rename("^time_projection.1", "^condition_embedder.time_proj"),
    Rule::Rename(
        "^text_embedding.0",
        "^condition_embedder.text_embedder.linear_1",
    ),
    Rule::Rename(
        "^text_embedding.2",
        "^condition_embedder.text_embedder.linear_2",
    ),
    Rule::Rename("^blocks.#.modulation", "^blocks.#.scale_shift_table"),
    Rule::Rename("self_attn", "attn1"),
    Rule::Rename("cross_attn", "attn2"),
    Rule::Rename("q", "to_q"),
    Rule::Rename("k", "to_k"),
    Rule::Rename("v", "to_v"),
    Rule::Rename("o", "to_out.0"),
    Rule::Rename("norm3", "norm2"),
    Rule::Rename("ffn.0", "ffn.net.0.proj"),
    Rule::Rename("ffn.2", "ffn.net.2"),
    Rule::Rename("^head.modulation", "^scale_shift_table"),
    Rule::Rename("^head.head", "^proj_out"),
];

#[derive(Clone, Copy)]
struct Config {
    block: BlockConfig,
    layers: usize,
    latent_channels: usize,
    /// Of a latent pixel on its way in, after its own.
    extra_channels: usize,
    text_width: usize,
}

impl Config {
    fn read(file: &Checkpoint) -> Result<Self> {
        let blocks = Blocks::new(file, "blocks");
        let width = blocks.length(&["attn1.norm_q", "attn1.norm_k", "attn2.norm_q"])?;
        let text_embedder = "condition_embedder.text_embedder.linear_1.weight";
        let latent_channels = length(file, "proj_out.bias")? / PATCH;
        // If it is missing or has any other shape, binding says so.
        let inputs = other_side(file, "patch_embedding.weight", PATCH * width).ok();
        let takes_frames = inputs == Some(latent_channels + GIVEN_CHANNELS);
        Ok(Self {
            block: BlockConfig {
                width,
                heads: Heads::new(file, HEAD, width, width)?,
                mlp_width: blocks.other_side(&["ffn.net.0.proj", "ffn.net.2"], width)?,
                eps: constant(file, "eps", 1e-6)? as f32,
            },
            layers: blocks.count,
            latent_channels,
            extra_channels: if takes_frames { GIVEN_CHANNELS } else { 0 },
            text_width: other_side(file, text_embedder, width)?,
        })
    }
}

/// The transformer of a Wan model, or one expert of A14B. A token is ordered `(channel, dy, dx)`.
pub struct Wan<B: Backend> {
    patch_embedding: Matrix<B>,
    time_embedder: Embedder<B>,
    time_proj: Matrix<B>,
    text_embedder: Embedder<B>,
    blocks: Vec<Block<B>>,
    final_table: Tensor<B>,
    proj_out: Matrix<B>,
    config: Config,
}

impl<B: Backend> Wan<B> {
    /// How upstream's key layout differs from diffusers'.
    pub const LAYOUT: &[Rule<'static>] = LAYOUT;

    /// Checks every tensor of `checkpoint`, in upstream's names or diffusers', then gives the
    /// weights to `backend`.
    pub fn bind(checkpoint: &Checkpoint, backend: &B) -> Result<Bound<Self, B>> {
        let checkpoint = checkpoint.with_layout(LAYOUT)?;
        let config = Config::read(&checkpoint)?;
        bind!(checkpoint, backend, |w| Wan::new(w, config))
    }

    fn new(w: &Cursor<B>, config: Config) -> Result<Self> {
        let width = config.block.width;
        let channels = config.latent_channels;
        let inputs = channels + config.extra_channels;
        let embedders = w.at("condition_embedder");
        let time = embedders.at("time_embedder");
        let text = embedders.at("text_embedder");
        Ok(Self {
            patch_embedding: w.patch_embedding("patch_embedding", &[width, inputs, 1, 2, 2])?,
            time_embedder: Embedder::new(&time, EmbedderSpec::SILU, TIMESTEP_WIDTH, width)?,
            time_proj: embedders.linear("time_proj", [6 * width, width])?,
            text_embedder: Embedder::new(&text, EmbedderSpec::GELU, config.text_width, width)?,
            blocks: w.blocks("blocks", config.layers, |w| Block::new(w, config.block))?,
            final_table: w.dense("scale_shift_table", &[1, 2, width])?,
            proj_out: w.linear("proj_out", [PATCH * channels, width])?,
            config,
        })
    }

    /// The text's rows, and one more that stands for all its padding.
    fn embed_text(&self, b: &B, text: Tensor<B>) -> Result<Tensor<B>> {
        let tokens = text.rows();
        require!(
            tokens <= TEXT_LEN,
            "a prompt has {tokens} tokens, and Wan takes {TEXT_LEN}"
        );
        let mut padded = b.zeros(TEXT_LEN.min(tokens + 1), text.cols(), Element::Activation)?;
        b.copy(&text, padded.slice_rows_mut(..tokens))?;
        self.text_embedder.forward(b, padded.view())
    }

    fn embed_time(&self, b: &B, sigma: f32) -> Result<Time<B>> {
        // Wan's schedulers keep the timestep an integer.
        let timestep = (1000.0 * sigma).floor();
        let embedding = self.time_embedder.embed(b, Sinusoid::CosSin, timestep)?;
        let shared = modulation(b, &embedding, Activation::Silu, &self.time_proj)?;
        Ok(Time {
            for_blocks: shared.reshape(6, embedding.cols())?,
            embedding,
        })
    }
}

impl<B: Backend> Transformer<B> for Wan<B> {
    fn channels(&self) -> usize {
        self.proj_out.rows()
    }

    fn text_width(&self) -> usize {
        self.config.text_width
    }

    fn makes_video(&self) -> bool {
        true
    }

    fn extra_channels(&self) -> usize {
        PATCH * self.config.extra_channels
    }

    fn prepare<'a>(
        &'a self,
        b: &'a B,
        conditioning: &Conditioning<'_, B>,
    ) -> Result<Box<dyn Denoiser<B> + 'a>> {
        let grid = conditioning.grid;
        let texts = conditioning.embed_prompts(b, self, |text| self.embed_text(b, text))?;
        let mut contexts = Vec::new();
        for block in &self.blocks {
            let of_prompts = texts.iter().map(|text| block.attn2.context(b, text));
            contexts.push(of_prompts.collect::<Result<_>>()?);
        }

        let batch = match grid.tokens() {
            ..=MAX_BATCHED_TOKENS => texts.len(),
            _ => 1,
        };
        let rotary = Rotary::axial(10_000.0, [44, 42, 42], Pairing::Adjacent);
        let table = rotary.table(b, (0..batch).flat_map(|_| grid.positions(0)))?;

        let keep = |extra| b.convert(extra, 1.0, Element::Activation);
        let clean_tokens = conditioning.clean_frames * grid.height * grid.width;
        let clean_time = (clean_tokens > 0).then(|| self.embed_time(b, 0.0));
        Ok(Box::new(Prepared {
            model: self,
            backend: b,
            tokens: grid.tokens(),
            extra: conditioning.extra_channels.map(keep).transpose()?,
            clean_tokens,
            clean_time: clean_time.transpose()?,
            prompts: texts.len(),
            batch,
            contexts,
            table,
        }))
    }
}

/// What a timestep gives.
struct Time<B: Backend> {
    /// One row, which modulates the last norm.
    embedding: Tensor<B>,
    /// `[6, width]`, which each block adds its own table to.
    for_blocks: Tensor<B>,
}

/// Rows of the residual stream that have one timestep, and what it does to them.
struct Span<T> {
    rows: Range<usize>,
    modulation: T,
}

struct Prepared<'a, B: Backend> {
    model: &'a Wan<B>,
    backend: &'a B,
    tokens: usize,
    /// `[tokens, extra channels]`
    extra: Option<Tensor<B>>,
    /// The first tokens, which have no noise, and their timestep.
    clean_tokens: usize,
    clean_time: Option<Time<B>>,
    prompts: usize,
    /// The prompts that go through the blocks together.
    batch: usize,
    /// For each block and each prompt, the keys and values of its text.
    contexts: Vec<Vec<Tensor<B>>>,
    table: RotaryTable<B>,
}

impl<B: Backend> Denoiser<B> for Prepared<'_, B> {
    fn velocity(&self, latent: View<'_, B>, sigma: f32) -> Result<Tensor<B>> {
        let model = self.model;
        let b = self.backend;
        let tokens = self.tokens;

        let time = model.embed_time(b, sigma)?;
        let spans = self.spans(&time);

        // The timestep also modulates the last norm.
        let last = modulation_from_table(b, &model.final_table, &time.embedding)?;
        let [shift, scale] = last.chunks();
        let eps = model.config.block.eps;
        let norm = Norm::layer(eps).scale(scale).shift(shift);

        // Each batch of prompts fills its rows of the result: [prompts · tokens, channels].
        let patches = self.patches(latent)?;
        let mut out = b.empty(self.prompts * tokens, latent.cols(), Element::Activation)?;
        for first in (0..self.prompts).step_by(self.batch) {
            let prompts = first..first + self.batch;
            let own = out.slice_rows_mut(prompts.start * tokens..prompts.end * tokens);
            let x = self.run_blocks(&patches, &spans, prompts)?;
            b.linear_into(&x, &model.proj_out, Linear::normed(norm), own)?;
        }

        // Clean frames do not move.
        if self.clean_tokens > 0 {
            let at_rest = b.zeros(1, out.cols(), Element::Activation)?;
            for start in (0..out.rows()).step_by(tokens) {
                b.copy(
                    &at_rest,
                    out.slice_rows_mut(start..start + self.clean_tokens),
                )?;
            }
        }
        // The last layer's order is (dy, dx, channel), unlike the first's.
        interleave(b, out.view(), PATCH, Element::F32)
    }
}

impl<B: Backend> Prepared<'_, B> {
    /// The first layer's input: `[tokens, channels + extra channels]`.
    fn patches(&self, latent: View<'_, B>) -> Result<Tensor<B>> {
        let b = self.backend;
        let noisy = latent_tokens(b, self.model, latent, self.tokens)?;
        let Some(extra) = &self.extra else {
            return Ok(noisy);
        };
        let channels = noisy.cols();
        let mut both = b.empty(self.tokens, channels + extra.cols(), Element::Activation)?;
        b.copy(&noisy, both.slice_cols_mut(..channels))?;
        b.copy(extra, both.slice_cols_mut(channels..))?;
        Ok(both)
    }

    /// The rows of a batch by their timesteps: `time`, except in each video's clean frames.
    fn spans<'a>(&'a self, time: &'a Time<B>) -> Vec<Span<&'a Tensor<B>>> {
        let span = |rows, time: &'a Time<B>| Span {
            rows,
            modulation: &time.for_blocks,
        };
        let rows = self.batch * self.tokens;
        let Some(clean_time) = &self.clean_time else {
            return vec![span(0..rows, time)];
        };
        let mut spans = Vec::new();
        for start in (0..rows).step_by(self.tokens) {
            let first_noisy = start + self.clean_tokens;
            spans.push(span(start..first_noisy, clean_time));
            spans.push(span(first_noisy..start + self.tokens, time));
        }
        spans
    }

    /// The residual stream after the last block, with the video once for each of `prompts`:
    /// `[batch · tokens, width]`.
    fn run_blocks(
        &self,
        patches: &Tensor<B>,
        spans: &[Span<&Tensor<B>>],
        prompts: Range<usize>,
    ) -> Result<Tensor<B>> {
        let b = self.backend;
        let tokens = self.tokens;
        let embedding = &self.model.patch_embedding;
        let mut x = b.empty(self.batch * tokens, embedding.rows(), Element::Activation)?;
        for copy in 0..self.batch {
            let video = x.slice_rows_mut(copy * tokens..(copy + 1) * tokens);
            b.linear_into(patches, embedding, Linear::plain(), video)?;
        }
        for (block, contexts) in self.model.blocks.iter().zip(&self.contexts) {
            block.forward(b, &mut x, spans, &contexts[prompts.clone()], &self.table)?;
        }
        Ok(x)
    }
}

struct Block<B: Backend> {
    /// `[6, width]`, which is added to the shared modulation.
    table: Tensor<B>,
    attn1: VideoAttention<B>,
    norm2: LayerNorm<B>,
    attn2: CrossAttention<B>,
    ffn: FeedForward<B>,
    eps: f32,
}

impl<B: Backend> Block<B> {
    fn new(w: &Cursor<B>, config: BlockConfig) -> Result<Self> {
        Ok(Self {
            table: w.dense("scale_shift_table", &[1, 6, config.width])?,
            attn1: VideoAttention::new(&w.at("attn1"), config)?,
            norm2: config.layer_norm(&w.at("norm2"))?,
            attn2: CrossAttention::new(&w.at("attn2"), config)?,
            ffn: FeedForward::new(&w.at("ffn"), FeedForwardSpec::DIFFUSERS, config)?,
            eps: config.eps,
        })
    }

    /// `x` holds one sequence for each of `contexts`.
    fn forward(
        &self,
        b: &B,
        x: &mut Tensor<B>,
        spans: &[Span<&Tensor<B>>],
        contexts: &[Tensor<B>],
        table: &RotaryTable<B>,
    ) -> Result<()> {
        // Each span has its own shifts, scales and gates.
        let mut modulations = Vec::new();
        for span in spans {
            modulations.push(modulation_from_table(b, &self.table, span.modulation)?);
        }
        let mut around_attn1 = Vec::new();
        let mut around_ffn = Vec::new();
        for (span, modulation) in spans.iter().zip(&modulations) {
            let around = |adaln| Span {
                rows: span.rows.clone(),
                modulation: Residual::modulated(Norm::layer(self.eps), adaln),
            };
            let [for_attn1, for_ffn] = AdaLn::split(modulation);
            around_attn1.push(around(for_attn1));
            around_ffn.push(around(for_ffn));
        }

        self.attn1
            .add_to(b, x, &around_attn1, contexts.len(), table)?;
        self.attn2.add_to(b, x, self.norm2.norm(), contexts)?;
        for Span { rows, modulation } in around_ffn {
            self.ffn.add_to(b, x.slice_rows_mut(rows), modulation)?;
        }
        Ok(())
    }
}

/// Self-attention whose QK-norm spans all heads.
///
/// Its projections are not stacked: a video's q, k and v in one tensor would pass the largest
/// buffer of many GPUs.
struct VideoAttention<B: Backend> {
    q: Matrix<B>,
    k: Matrix<B>,
    v: Matrix<B>,
    norm_q: RmsNorm<B>,
    norm_k: RmsNorm<B>,
    out: Matrix<B>,
}

impl<B: Backend> VideoAttention<B> {
    fn new(w: &Cursor<B>, config: BlockConfig) -> Result<Self> {
        let width = config.width;
        Ok(Self {
            q: w.linear("to_q", [width, width])?,
            k: w.linear("to_k", [width, width])?,
            v: w.linear("to_v", [width, width])?,
            norm_q: config.rms_norm(&w.at("norm_q"))?,
            norm_k: config.rms_norm(&w.at("norm_k"))?,
            out: w.linear("to_out.0", [width, width])?,
        })
    }

    fn add_to(
        &self,
        b: &B,
        x: &mut Tensor<B>,
        spans: &[Span<Residual<'_, B>>],
        sequences: usize,
        table: &RotaryTable<B>,
    ) -> Result<()> {
        let attended = self.attend(b, x, spans, sequences, table)?; // [rows, width]
        for Span { rows, modulation } in spans {
            let own = attended.slice_rows(rows.clone());
            modulation.add_output(b, own, &self.out, x.slice_rows_mut(rows.clone()))?;
        }
        Ok(())
    }

    /// A function of its own, so that q, k and v are freed before the last matmul.
    fn attend(
        &self,
        b: &B,
        x: &Tensor<B>,
        spans: &[Span<Residual<'_, B>>],
        sequences: usize,
        table: &RotaryTable<B>,
    ) -> Result<Tensor<B>> {
        let project = |matrix| -> Result<Tensor<B>> {
            let mut projected = b.empty(x.rows(), x.cols(), Element::Activation)?;
            for Span { rows, modulation } in spans {
                let own = projected.slice_rows_mut(rows.clone());
                b.linear_into(
                    x.slice_rows(rows.clone()),
                    matrix,
                    modulation.pre_norm(),
                    own,
                )?;
            }
            Ok(projected)
        };
        let mut q = b.norm(&project(&self.q)?, self.norm_q.norm())?;
        b.rope(&mut q, table.rope())?;
        let mut k = b.norm(&project(&self.k)?, self.norm_k.norm())?;
        b.rope(&mut k, table.rope())?;
        let v = project(&self.v)?;

        let lengths = vec![x.rows() / sequences; sequences];
        let options = Attention::new(HEAD).precision_of(self.most_exact());
        Ok(b.attention([q.view(), k.view(), v.view()], options.sequences(lengths))?)
    }

    /// Of the three projections. A file may keep just one of them unrounded.
    fn most_exact(&self) -> &Matrix<B> {
        let is_exact = |matrix: &&Matrix<B>| matrix.precision() == Precision::Exact;
        [&self.k, &self.v]
            .into_iter()
            .find(is_exact)
            .unwrap_or(&self.q)
    }
}

/// The video's queries attend to the text's keys and values.
struct CrossAttention<B: Backend> {
    q: Matrix<B>,
    kv: Matrix<B>,
    norm_q: RmsNorm<B>,
    norm_k: RmsNorm<B>,
    out: Matrix<B>,
}

impl<B: Backend> CrossAttention<B> {
    fn new(w: &Cursor<B>, config: BlockConfig) -> Result<Self> {
        let width = config.width;
        Ok(Self {
            q: w.linear("to_q", [width, width])?,
            kv: w.stack(&[("to_k", width), ("to_v", width)], width, Bias::Yes)?,
            norm_q: config.rms_norm(&w.at("norm_q"))?,
            norm_k: config.rms_norm(&w.at("norm_k"))?,
            out: w.linear("to_out.0", [width, width])?,
        })
    }

    /// The text's keys and values side by side, which no step changes: `[text, 2 · width]`.
    fn context(&self, b: &B, text: &Tensor<B>) -> Result<Tensor<B>> {
        let width = text.cols();
        let mut context = b.linear(text, &self.kv, Linear::plain())?;
        let keys = b.norm(context.slice_cols(..width), self.norm_k.norm())?;
        b.copy(&keys, context.slice_cols_mut(..width))?;
        Ok(context)
    }

    fn add_to(
        &self,
        b: &B,
        x: &mut Tensor<B>,
        norm: Norm<'_, B>,
        contexts: &[Tensor<B>],
    ) -> Result<()> {
        // The padding's rows are all alike, so a context keeps only one of them between steps.
        // Here it is repeated: [sequences · TEXT_LEN, 2 · width].
        let sequences = contexts.len();
        let mut padded = b.empty(sequences * TEXT_LEN, 2 * x.cols(), Element::Activation)?;
        for (index, context) in contexts.iter().enumerate() {
            let mut own = padded.slice_rows_mut(index * TEXT_LEN..(index + 1) * TEXT_LEN);
            let kept = context.rows();
            b.copy(context, own.view_mut().slice_rows(..kept))?;
            b.copy(context.slice_rows(kept - 1..), own.slice_rows(kept..))?;
        }
        let [k, v] = padded.chunks();

        // [rows, width]
        let mut q = b.linear(x.view(), &self.q, Linear::normed(norm))?;
        q = b.norm(&q, self.norm_q.norm())?;

        let lengths = vec![(x.rows() / sequences, TEXT_LEN); sequences];
        let options = Attention::new(HEAD).precision_of(&self.q);
        let attended = b.attention([q.view(), k, v], options.cross_sequences(lengths))?;
        Ok(b.linear_into(&attended, &self.out, Linear::plain(), Output::residual(x))?)
    }
}
