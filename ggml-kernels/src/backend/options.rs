//! What can be fused into each operation.

use super::{Backend, Matrix, Precision, Tensor, View, ViewMut};
use crate::Result;
use crate::error::require;

/// A function applied to each value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    #[default]
    Identity,
    /// `x · sigmoid(x)`.
    Silu,
    /// GELU by the error function.
    Gelu,
    /// GELU by the tanh approximation.
    GeluTanh,
    /// `x · sigmoid(1.702 x)`, as in CLIP.
    QuickGelu,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
}

/// Where a result goes, and whether it replaces or joins what is there.
///
/// A `&mut Tensor` or a [`ViewMut`] converts into an output that is overwritten.
pub struct Output<'a, B: Backend> {
    pub(crate) view: ViewMut<'a, B>,
    pub(crate) residual: bool,
    pub(crate) gate: Option<View<'a, B>>,
}

impl<'a, B: Backend> Output<'a, B> {
    /// `stream += result`.
    pub fn residual(stream: impl Into<ViewMut<'a, B>>) -> Self {
        Self {
            view: stream.into(),
            residual: true,
            gate: None,
        }
    }

    /// `stream += gate · result`, where `gate` is one F32 row.
    pub fn gated_residual(stream: impl Into<ViewMut<'a, B>>, gate: impl Into<View<'a, B>>) -> Self {
        Self {
            view: stream.into(),
            residual: true,
            gate: Some(gate.into()),
        }
    }

    /// Checks that this takes `cols` results for each row of `x`, in the same element type.
    pub(crate) fn check(&self, operation: &'static str, x: View<'_, B>, cols: usize) -> Result<()> {
        let out = &self.view;
        let fits = out.rows() == x.rows() && out.cols() == cols && out.element() == x.element();
        require!(
            fits,
            operation,
            "the output is {out:?}, but the input {x:?} gives {cols} columns"
        );
        if let Some(gate) = self.gate {
            gate.require_f32(operation, "gate", 1, cols)?;
        }
        Ok(())
    }
}

impl<'a, B: Backend> From<ViewMut<'a, B>> for Output<'a, B> {
    fn from(view: ViewMut<'a, B>) -> Self {
        Self {
            view,
            residual: false,
            gate: None,
        }
    }
}

impl<'a, B: Backend> From<&'a mut Tensor<B>> for Output<'a, B> {
    fn from(tensor: &'a mut Tensor<B>) -> Self {
        tensor.view_mut().into()
    }
}

/// `activation(normalized(x) · weight · (1 + scale) + shift)` for each row. The vectors are single
/// F32 rows.
pub struct Norm<'a, B: Backend> {
    /// Whether the mean is taken off first, as in a layer norm.
    pub(crate) centered: bool,
    pub(crate) eps: f32,
    pub(crate) weight: Option<View<'a, B>>,
    pub(crate) scale: Option<View<'a, B>>,
    pub(crate) shift: Option<View<'a, B>>,
    pub(crate) activation: Activation,
}

impl<'a, B: Backend> Norm<'a, B> {
    /// Divides each row by its root mean square.
    pub fn rms(eps: f32) -> Self {
        Self {
            centered: false,
            eps,
            weight: None,
            scale: None,
            shift: None,
            activation: Activation::Identity,
        }
    }

    /// Gives each row mean 0 and variance 1.
    pub fn layer(eps: f32) -> Self {
        Self {
            centered: true,
            ..Self::rms(eps)
        }
    }

    /// Multiplies by `weight`.
    pub fn weight(self, weight: impl Into<View<'a, B>>) -> Self {
        Self {
            weight: Some(weight.into()),
            ..self
        }
    }

    /// Multiplies by `1 + scale`.
    pub fn scale(self, scale: impl Into<View<'a, B>>) -> Self {
        Self {
            scale: Some(scale.into()),
            ..self
        }
    }

    /// Adds `shift`: a modulation's, or a layer norm's bias.
    pub fn shift(self, shift: impl Into<View<'a, B>>) -> Self {
        Self {
            shift: Some(shift.into()),
            ..self
        }
    }

    /// Ends with `activation`.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    pub(crate) fn check(&self, cols: usize) -> Result<()> {
        let vectors = [
            ("weight", self.weight),
            ("scale", self.scale),
            ("shift", self.shift),
        ];
        for (what, vector) in vectors {
            if let Some(vector) = vector {
                vector.require_f32("norm", what, 1, cols)?;
            }
        }
        Ok(())
    }
}

/// What happens before and after the matmul in [`Backend::linear`].
pub struct Linear<'a, B: Backend> {
    pub(crate) norm: Option<Norm<'a, B>>,
    pub(crate) activation: Activation,
    pub(crate) gated: bool,
}

impl<'a, B: Backend> Linear<'a, B> {
    /// The matmul and the matrix's bias, and nothing else.
    pub fn plain() -> Self {
        Self {
            norm: None,
            activation: Activation::Identity,
            gated: false,
        }
    }

    /// Normalizes the input first. On the fast path the same pass quantizes it.
    pub fn normed(norm: Norm<'a, B>) -> Self {
        Self {
            norm: Some(norm),
            ..Self::plain()
        }
    }

    /// Applies `activation` to the result.
    pub fn activation(self, activation: Activation) -> Self {
        Self {
            activation,
            gated: false,
            ..self
        }
    }

    /// Gives `activation(first half) · second half` of the matrix's outputs: SwiGLU or GeGLU.
    pub fn gated(self, activation: Activation) -> Self {
        Self {
            activation,
            gated: true,
            ..self
        }
    }

    pub(crate) fn output_cols(&self, matrix_rows: usize) -> usize {
        if self.gated {
            matrix_rows / 2
        } else {
            matrix_rows
        }
    }
}

/// Which two channels of a head a rotary embedding turns together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pairing {
    /// Channels `2i` and `2i + 1`.
    Adjacent,
    /// Channels `i` and `i + head_size / 2`.
    HalfSplit,
}

/// What [`Backend::rope`] does to each head: an RMS norm, then a rotation. Either may be left out.
pub struct Rope<'a, B: Backend> {
    pub(crate) head_size: usize,
    pub(crate) norm: Option<HeadNorm<'a, B>>,
    pub(crate) rotation: Option<Rotation<'a, B>>,
}

pub(crate) struct HeadNorm<'a, B: Backend> {
    pub weight: View<'a, B>,
    pub eps: f32,
}

pub(crate) struct Rotation<'a, B: Backend> {
    pub cos: View<'a, B>,
    pub sin: View<'a, B>,
    pub pairing: Pairing,
}

impl<'a, B: Backend> Rope<'a, B> {
    /// For heads of 32, 64, 128 or 256 channels.
    pub fn new(head_size: usize) -> Self {
        Self {
            head_size,
            norm: None,
            rotation: None,
        }
    }

    /// Normalizes each head and multiplies it by `weight`, one F32 row of the head's size.
    pub fn norm(self, weight: impl Into<View<'a, B>>, eps: f32) -> Self {
        Self {
            norm: Some(HeadNorm {
                weight: weight.into(),
                eps,
            }),
            ..self
        }
    }

    /// Turns each pair `(a, b)` into `(a·cos − b·sin, b·cos + a·sin)`.
    ///
    /// The tables are `[tokens, head_size]` F32, and each output channel takes its own entries, so
    /// the two channels of a pair need not share an angle.
    pub fn rotate(
        self,
        cos: impl Into<View<'a, B>>,
        sin: impl Into<View<'a, B>>,
        pairing: Pairing,
    ) -> Self {
        Self {
            rotation: Some(Rotation {
                cos: cos.into(),
                sin: sin.into(),
                pairing,
            }),
            ..self
        }
    }

    pub(crate) fn check(&self, x: View<'_, B>) -> Result<()> {
        let size = self.head_size;
        require!(
            matches!(size, 32 | 64 | 128 | 256),
            "rope",
            "a head of {size} channels is not 32, 64, 128 or 256"
        );
        require!(
            x.cols().is_multiple_of(size),
            "rope",
            "{x:?} does not split into heads of {size}"
        );
        if let Some(HeadNorm { weight, .. }) = self.norm {
            weight.require_f32("rope", "norm weight", 1, size)?;
        }
        if let Some(Rotation { cos, sin, .. }) = self.rotation {
            cos.require_f32("rope", "cosine table", x.rows(), size)?;
            sin.require_f32("rope", "sine table", x.rows(), size)?;
        }
        Ok(())
    }
}

/// How [`Backend::attention`] reads its operands. With fewer key heads than query heads,
/// consecutive query heads share one.
pub struct Attention<'a, B: Backend> {
    pub(crate) head_size: usize,
    pub(crate) scale: f32,
    pub(crate) causal: bool,
    pub(crate) precision: Precision,
    /// Whether 16-bit integers will do. It means nothing to a GPU.
    pub(crate) may_use_shorts: bool,
    pub(crate) bias: Option<View<'a, B>>,
    /// The query rows and key rows of each sequence. Never empty by the time a backend sees it.
    pub(crate) sequences: Vec<(usize, usize)>,
}

impl<'a, B: Backend> Attention<'a, B> {
    /// One sequence, unmasked, with scores scaled by `1 / sqrt(head_size)`. The size is a multiple
    /// of 8.
    pub fn new(head_size: usize) -> Self {
        let scale = (head_size as f32).sqrt().recip();
        Self {
            head_size,
            scale,
            causal: false,
            precision: Precision::Exact,
            may_use_shorts: false,
            bias: None,
            sequences: Vec::new(),
        }
    }

    /// With [`Precision::Fast`], a backend may multiply in a narrower type than its activations
    /// have.
    pub fn precision(self, precision: Precision) -> Self {
        Self {
            precision,
            may_use_shorts: precision == Precision::Fast,
            ..self
        }
    }

    /// Rounds no more coarsely than `matrix` does, by its [`Role`](crate::Role) and its precision.
    pub fn precision_of(self, matrix: &Matrix<B>) -> Self {
        let options = self.precision(matrix.precision());
        Self {
            may_use_shorts: options.may_use_shorts || matrix.0.may_use_shorts,
            ..options
        }
    }

    /// Scales the scores by `scale`, which is positive, instead.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Lets query `i` of a sequence see keys `0..=i` alone.
    pub fn causal(self) -> Self {
        Self {
            causal: true,
            ..self
        }
    }

    /// Adds `bias`, `[heads · queries, keys]` F32 and finite, to the scaled scores of every
    /// sequence.
    pub fn bias(self, bias: impl Into<View<'a, B>>) -> Self {
        Self {
            bias: Some(bias.into()),
            ..self
        }
    }

    /// Treats the rows as consecutive sequences of these lengths, which do not see each other.
    pub fn sequences(self, lengths: impl IntoIterator<Item = usize>) -> Self {
        self.cross_sequences(lengths.into_iter().map(|length| (length, length)))
    }

    /// As [`Self::sequences`], with each sequence's numbers of queries and of keys.
    pub fn cross_sequences(self, lengths: impl IntoIterator<Item = (usize, usize)>) -> Self {
        Self {
            sequences: lengths.into_iter().collect(),
            ..self
        }
    }

    /// Checks the operands, and fills in the one sequence if none was given.
    pub(crate) fn checked(
        mut self,
        q: View<'_, B>,
        k: View<'_, B>,
        v: View<'_, B>,
    ) -> Result<Self> {
        let size = self.head_size;
        require!(
            size > 0 && size.is_multiple_of(8),
            "attention",
            "a head of {size} channels is not a multiple of 8"
        );
        let positive = self.scale > 0.0;
        require!(
            positive,
            "attention",
            "the scale {} is not positive",
            self.scale
        );
        let grouped =
            k.cols() > 0 && k.cols().is_multiple_of(size) && q.cols().is_multiple_of(k.cols());
        let paired = k.rows() == v.rows() && k.cols() == v.cols();
        require!(
            grouped && paired,
            "attention",
            "q {q:?}, k {k:?} and v {v:?} do not split into heads of {size}"
        );
        if self.sequences.is_empty() {
            self.sequences.push((q.rows(), k.rows()));
        }
        let heads = q.cols() / size;
        let mut all_queries = 0_usize;
        let mut all_keys = 0_usize;
        for &(queries, keys) in &self.sequences {
            require!(
                queries > 0 && keys > 0,
                "attention",
                "a sequence has {queries} queries and {keys} keys"
            );
            if let Some(bias) = self.bias {
                bias.require_f32("attention", "bias", heads.saturating_mul(queries), keys)?;
            }
            all_queries = all_queries.saturating_add(queries);
            all_keys = all_keys.saturating_add(keys);
        }
        require!(
            all_queries == q.rows() && all_keys == k.rows(),
            "attention",
            "the sequences cover ({all_queries}, {all_keys}) rows of {q:?} and {k:?}"
        );
        Ok(self)
    }
}

/// `activation(normalized(x) · weight + bias)`, where statistics are over all pixels of a group of
/// channels.
pub struct GroupNorm<'a, B: Backend> {
    pub(crate) groups: usize,
    pub(crate) eps: f32,
    pub(crate) weight: View<'a, B>,
    pub(crate) bias: View<'a, B>,
    pub(crate) activation: Activation,
}

impl<'a, B: Backend> GroupNorm<'a, B> {
    /// `weight` and `bias` are single F32 rows.
    pub fn new(
        groups: usize,
        eps: f32,
        weight: impl Into<View<'a, B>>,
        bias: impl Into<View<'a, B>>,
    ) -> Self {
        Self {
            groups,
            eps,
            weight: weight.into(),
            bias: bias.into(),
            activation: Activation::Identity,
        }
    }

    /// Ends with `activation`.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    pub(crate) fn check(&self, x: View<'_, B>) -> Result<()> {
        let groups = self.groups;
        require!(
            groups > 0 && x.cols().is_multiple_of(groups),
            "group_norm",
            "{x:?} has no {groups} equal groups"
        );
        self.weight
            .require_f32("group_norm", "weight", 1, x.cols())?;
        self.bias.require_f32("group_norm", "bias", 1, x.cols())
    }
}

macro_rules! copy_for_every_backend {
    ($($type:ident),+) => {$(
        impl<B: Backend> Clone for $type<'_, B> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<B: Backend> Copy for $type<'_, B> {}
    )+};
}
copy_for_every_backend!(Norm, Linear, Rope, HeadNorm, Rotation, GroupNorm);
