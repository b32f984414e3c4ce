//! The blocks of FLUX.1 and FLUX.2. In both, the residual stream has the image's rows first and the
//! text's last.
//!
//! A block is given its modulation: FLUX.1 makes one for each block, and FLUX.2 one for all.

use std::ops::Range;

use ggml_kernels::{Activation, Attention, Backend, Element, Matrix, Norm, Tensor};

use crate::Result;
use crate::checkpoint::{Bias, Cursor};
use crate::layers::{
    AdaLn, AttentionSpec, BlockConfig, FeedForward, FeedForwardSpec, Heads, QkNorm, QkNormSpec,
    Residual, RotaryTable, SelfAttention,
};

/// Of every norm.
pub(super) const EPS: f32 = 1e-6;

/// What sets one model's blocks apart from the other's.
#[derive(Clone, Copy)]
pub(super) struct BlockSpec {
    /// Of all their Linears.
    pub bias: Bias,
    pub mlp: Mlp,
    /// The name of a single block's last Linear.
    pub single_out: &'static str,
}

#[derive(Clone, Copy)]
pub(super) enum Mlp {
    Gelu,
    /// Its first Linear has the gate's rows and then its own.
    SwiGlu,
}

impl BlockSpec {
    fn image_attention(self) -> AttentionSpec {
        AttentionSpec {
            bias: self.bias,
            ..AttentionSpec::DIFFUSERS
        }
    }

    fn text_attention(self) -> AttentionSpec {
        AttentionSpec {
            query: "add_q_proj",
            key: "add_k_proj",
            value: "add_v_proj",
            out: "to_add_out",
            qk_norm: Some(QkNormSpec {
                query: "norm_added_q",
                key: "norm_added_k",
            }),
            ..self.image_attention()
        }
    }
}

/// One of something for each stream of a double block.
pub(super) struct Streams<T> {
    pub image: T,
    pub text: T,
}

/// The image and the text have their own weights, and meet in attention.
pub(super) struct DoubleBlock<B: Backend>(Streams<Stream<B>>);

impl<B: Backend> DoubleBlock<B> {
    pub fn new(w: &Cursor<B>, spec: BlockSpec, config: BlockConfig) -> Result<Self> {
        let stream = |attention, mlp: &str| -> Result<_> {
            let attention = SelfAttention::new(&w.at("attn"), attention, config)?;
            let w = &w.at(mlp);
            let mlp = match spec.mlp {
                Mlp::Gelu => FeedForward::new(w, FeedForwardSpec::DIFFUSERS, config)?,
                Mlp::SwiGlu => FeedForward::fused_swiglu(w, "linear_in", "linear_out", config)?,
            };
            Ok(Stream { attention, mlp })
        };
        Ok(Self(Streams {
            image: stream(spec.image_attention(), "ff")?,
            text: stream(spec.text_attention(), "ff_context")?,
        }))
    }

    /// The first `image_rows` of `x` are the image's. Each modulation is `[1, 6 · width]`: the
    /// attention's adaLN, then the MLP's.
    pub fn forward(
        &self,
        b: &B,
        x: &mut Tensor<B>,
        image_rows: usize,
        modulation: &Streams<Tensor<B>>,
        table: &RotaryTable<B>,
    ) -> Result<()> {
        let Streams { image, text } = &self.0;
        let options = image.attention.options();
        let image = image.modulated(&modulation.image, 0..image_rows);
        let text = text.modulated(&modulation.text, image_rows..x.rows());

        // Each stream makes its own queries, keys and values: [rows, 3 · width].
        let mut qkv = b.empty(x.rows(), 3 * x.cols(), Element::Activation)?;
        image.write_qkv(b, x, table, &mut qkv)?;
        text.write_qkv(b, x, table, &mut qkv)?;

        // They attend together: [rows, width].
        let attended = b.attention(qkv.chunks(), options)?;
        drop(qkv);

        // Each takes its own rows of that, and then runs its own MLP.
        image.add_attended(b, x, &attended)?;
        image.add_mlp(b, x)?;
        text.add_attended(b, x, &attended)?;
        text.add_mlp(b, x)
    }
}

/// A double block's weights for the image, or for the text.
struct Stream<B: Backend> {
    attention: SelfAttention<B>,
    mlp: FeedForward<B>,
}

impl<B: Backend> Stream<B> {
    fn modulated<'a>(&'a self, modulation: &'a Tensor<B>, rows: Range<usize>) -> Modulated<'a, B> {
        Modulated {
            stream: self,
            rows,
            modulation,
        }
    }
}

/// A [`Stream`] at one timestep, which works on its own `rows` of each tensor.
struct Modulated<'a, B: Backend> {
    stream: &'a Stream<B>,
    rows: Range<usize>,
    modulation: &'a Tensor<B>,
}

impl<B: Backend> Modulated<'_, B> {
    fn write_qkv(
        &self,
        b: &B,
        x: &Tensor<B>,
        table: &RotaryTable<B>,
        qkv: &mut Tensor<B>,
    ) -> Result<()> {
        let [residual, _] = residuals(self.modulation);
        let attention = &self.stream.attention;
        let x = x.slice_rows(self.rows.clone());
        let mut qkv = qkv.slice_rows_mut(self.rows.clone());
        b.linear_into(x, &attention.qkv, residual.pre_norm(), qkv.view_mut())?;
        attention.qk_norm_rope(b, qkv, table.rope_of(self.rows.clone()))
    }

    fn add_attended(&self, b: &B, x: &mut Tensor<B>, attended: &Tensor<B>) -> Result<()> {
        let [residual, _] = residuals(self.modulation);
        let attended = attended.slice_rows(self.rows.clone());
        let x = x.slice_rows_mut(self.rows.clone());
        residual.add_output(b, attended, &self.stream.attention.out, x)
    }

    fn add_mlp(&self, b: &B, x: &mut Tensor<B>) -> Result<()> {
        let [_, residual] = residuals(self.modulation);
        let x = x.slice_rows_mut(self.rows.clone());
        self.stream.mlp.add_to(b, x, residual)
    }
}

/// Attention and the MLP read the same input, and one matrix projects both their results.
pub(super) struct SingleBlock<B: Backend> {
    heads: Heads,
    qkv: Matrix<B>,
    qk_norm: QkNorm<B>,
    mlp: Mlp,
    proj_mlp: Matrix<B>,
    out: Matrix<B>,
}

impl<B: Backend> SingleBlock<B> {
    pub fn new(w: &Cursor<B>, spec: BlockSpec, config: BlockConfig) -> Result<Self> {
        let width = config.width;
        let mlp_rows = match spec.mlp {
            Mlp::Gelu => config.mlp_width,
            Mlp::SwiGlu => 2 * config.mlp_width,
        };
        let linear = |name, outputs, inputs| w.stack(&[(name, outputs)], inputs, spec.bias);
        Ok(Self {
            heads: config.heads,
            qkv: spec.image_attention().bind_qkv(&w.at("attn"), config)?,
            qk_norm: QkNorm::new(&w.at("attn"), QkNormSpec::DIFFUSERS, config)?,
            mlp: spec.mlp,
            proj_mlp: linear("proj_mlp", mlp_rows, width)?,
            out: linear(spec.single_out, width, width + config.mlp_width)?,
        })
    }

    /// Changes the first `rows` of `x`, which see all of it. `modulation` is `[1, 3 · width]`.
    pub fn forward(
        &self,
        b: &B,
        x: &mut Tensor<B>,
        rows: usize,
        modulation: &Tensor<B>,
        table: &RotaryTable<B>,
    ) -> Result<()> {
        let [residual] = residuals(modulation);
        let width = x.cols();
        // Both results are written side by side, so nothing is concatenated: [rows, width +
        // mlp_width].
        let mut hidden = b.empty(rows, self.out.cols(), Element::Activation)?;

        // Attention fills the first columns.
        let mut qkv = b.linear(x.view(), &self.qkv, residual.pre_norm())?;
        let qk_norm = &self.qk_norm;
        qk_norm.apply_with_rope(b, self.heads, qkv.view_mut(), table.rope())?;
        let [q, k, v] = qkv.chunks();
        let options = Attention::new(self.heads.size).precision_of(&self.qkv);
        let attended = hidden.slice_cols_mut(..width);
        b.attention_into([q.slice_rows(..rows), k, v], options, attended)?;
        drop(qkv);

        // The MLP's hidden layer fills the rest.
        let fused = match self.mlp {
            Mlp::Gelu => residual.pre_norm().activation(Activation::GeluTanh),
            Mlp::SwiGlu => residual.pre_norm().gated(Activation::Silu),
        };
        let rest = hidden.slice_cols_mut(width..);
        b.linear_into(x.slice_rows(..rows), &self.proj_mlp, fused, rest)?;
        residual.add_output(b, hidden.view(), &self.out, x.slice_rows_mut(..rows))
    }
}

/// The velocities of all `passes`, one below the other: F32 `[passes · tokens, channels]`.
///
/// A pass has hundreds of rows of text alone, so two in one batch would save little decoding and
/// take twice the memory.
pub(super) fn one_by_one<B: Backend, P>(
    b: &B,
    passes: &[P],
    patches: &Tensor<B>,
    velocity: impl Fn(&P) -> Result<Tensor<B>>,
) -> Result<Tensor<B>> {
    let tokens = patches.rows();
    let mut velocities = b.empty(passes.len() * tokens, patches.cols(), Element::F32)?;
    for (index, pass) in passes.iter().enumerate() {
        let own = velocities.slice_rows_mut(index * tokens..(index + 1) * tokens);
        b.copy(&velocity(pass)?, own)?;
    }
    Ok(velocities)
}

/// What surrounds each of a block's `N` sublayers. Their norms have no weights.
fn residuals<B: Backend, const N: usize>(modulation: &Tensor<B>) -> [Residual<'_, B>; N] {
    AdaLn::split(modulation).map(|adaln| Residual::modulated(Norm::layer(EPS), adaln))
}
