//! Self-attention over a batch of sequences that lie one after another.

use ggml_kernels::{Activation, Attention, Backend, Linear, Matrix, Rope, Tensor, ViewMut};

use super::{BlockConfig, Heads, Residual, RmsNorm, RotaryTable};
use crate::Result;
use crate::checkpoint::{Bias, Cursor};

/// What a family's attention consists of, and what it calls the parts.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpec {
    /// The Linear that makes the queries.
    pub query: &'static str,
    /// The Linear that makes the keys.
    pub key: &'static str,
    /// The Linear that makes the values.
    pub value: &'static str,
    /// A Linear whose sigmoid multiplies the attended values, in gated attention.
    pub gate: Option<&'static str>,
    /// The Linear that takes the attended values.
    pub out: &'static str,
    /// Of all its Linears.
    pub bias: Bias,
    /// The norms of each query head and key head.
    pub qk_norm: Option<QkNormSpec>,
}

/// The names of a [`QkNorm`].
#[derive(Clone, Copy, Debug)]
pub struct QkNormSpec {
    /// The queries' norm.
    pub query: &'static str,
    /// The keys' norm.
    pub key: &'static str,
}

impl QkNormSpec {
    /// As diffusers' `Attention` has them.
    pub const DIFFUSERS: Self = Self {
        query: "norm_q",
        key: "norm_k",
    };
}

impl AttentionSpec {
    /// diffusers' `Attention` with QK-norm and no biases.
    pub const DIFFUSERS: Self = Self {
        query: "to_q",
        key: "to_k",
        value: "to_v",
        gate: None,
        out: "to_out.0",
        bias: Bias::No,
        qk_norm: Some(QkNormSpec::DIFFUSERS),
    };

    /// That of transformers' language models, with no QK-norm and no biases.
    pub const LLAMA: Self = Self {
        query: "q_proj",
        key: "k_proj",
        value: "v_proj",
        gate: None,
        out: "o_proj",
        bias: Bias::No,
        qk_norm: None,
    };

    /// Binds the queries', keys' and values' Linears, and then any gate's, as one matrix.
    pub fn bind_qkv<B: Backend>(self, w: &Cursor<B>, config: BlockConfig) -> Result<Matrix<B>> {
        let heads = config.heads;
        let mut parts = vec![
            (self.query, heads.queries),
            (self.key, heads.keys),
            (self.value, heads.keys),
        ];
        parts.extend(self.gate.map(|gate| (gate, heads.queries)));
        Ok(w.stack(&parts, config.width, self.bias)?)
    }
}

/// QK-norm: an RMS norm of each query head, and one of each key head.
pub struct QkNorm<B: Backend> {
    /// As wide as one head.
    pub query: RmsNorm<B>,
    /// As wide as one head.
    pub key: RmsNorm<B>,
}

impl<B: Backend> QkNorm<B> {
    /// Binds the norms that `spec` names.
    pub fn new(w: &Cursor<B>, spec: QkNormSpec, config: BlockConfig) -> Result<Self> {
        Ok(Self {
            query: RmsNorm::new(&w.at(spec.query), config.heads.size, config.eps)?,
            key: RmsNorm::new(&w.at(spec.key), config.heads.size, config.eps)?,
        })
    }

    /// Normalizes and rotates, in place, the queries and keys that each row of `qkv` starts with.
    ///
    /// # Panics
    /// If `qkv` has fewer columns than those.
    pub fn apply_with_rope(
        &self,
        b: &B,
        heads: Heads,
        mut qkv: ViewMut<'_, B>,
        rope: Rope<'_, B>,
    ) -> Result<()> {
        let queries = qkv.view_mut().slice_cols(..heads.queries);
        b.rope(queries, rope.norm(&self.query.weight, self.query.eps))?;
        let keys = qkv.slice_cols(heads.queries..heads.queries + heads.keys);
        b.rope(keys, rope.norm(&self.key.weight, self.key.eps))?;
        Ok(())
    }
}

/// Which rows of a batch see each other, and where they are.
#[non_exhaustive]
pub struct Sequences<B: Backend> {
    /// The rows of each sequence.
    pub lengths: Vec<usize>,
    /// The RoPE of every row, for a model that has one.
    pub table: Option<RotaryTable<B>>,
    /// Whether a row sees only itself and those before it.
    pub causal: bool,
    /// The last rows of the last sequence that no row sees, not even they themselves: masked padding.
    pub unseen_rows: usize,
}

impl<B: Backend> Sequences<B> {
    /// Sequences in which every row sees every other.
    pub fn new(lengths: Vec<usize>, table: Option<RotaryTable<B>>) -> Self {
        Self {
            lengths,
            table,
            causal: false,
            unseen_rows: 0,
        }
    }

    /// The same with a causal mask.
    pub fn causal(self) -> Self {
        Self {
            causal: true,
            ..self
        }
    }

    /// The numbers of queries and of keys in each sequence.
    fn extents(&self) -> Vec<(usize, usize)> {
        let mut extents: Vec<_> = self.lengths.iter().map(|&rows| (rows, rows)).collect();
        if let Some((_, keys)) = extents.last_mut() {
            *keys = keys.saturating_sub(self.unseen_rows);
        }
        extents
    }
}

/// Multi-head self-attention, with optional QK-norm, RoPE, grouped queries and a gate.
///
/// [`Self::add_to`] runs all of it. A block that attends in its own way takes the parts.
#[non_exhaustive]
pub struct SelfAttention<B: Backend> {
    /// Its widths.
    pub heads: Heads,
    /// Makes the queries, the keys, the values and any gate, side by side.
    pub qkv: Matrix<B>,
    /// Its QK-norm.
    pub qk_norm: Option<QkNorm<B>>,
    /// Takes the attended values.
    pub out: Matrix<B>,
    is_gated: bool,
}

impl<B: Backend> SelfAttention<B> {
    /// Binds the parts that `spec` names.
    pub fn new(w: &Cursor<B>, spec: AttentionSpec, config: BlockConfig) -> Result<Self> {
        let heads = config.heads;
        let qk_norm = |names| QkNorm::new(w, names, config);
        Ok(Self {
            heads,
            qkv: spec.bind_qkv(w, config)?,
            qk_norm: spec.qk_norm.map(qk_norm).transpose()?,
            out: w.stack(&[(spec.out, config.width)], heads.queries, spec.bias)?,
            is_gated: spec.gate.is_some(),
        })
    }

    /// Adds the attention of `x`, `[tokens, width]`, to `x`.
    pub fn add_to(
        &self,
        b: &B,
        x: &mut Tensor<B>,
        residual: Residual<'_, B>,
        sequences: &Sequences<B>,
    ) -> Result<()> {
        let qkv = b.linear(x.view(), &self.qkv, residual.pre_norm())?;
        let attended = self.attend(b, qkv, sequences)?; // [tokens, queries]
        residual.add_output(b, attended.view(), &self.out, x.view_mut())
    }

    /// The attention of `x`, `[tokens, width]`, with no norm before it and no residual.
    pub fn forward(&self, b: &B, x: &Tensor<B>, sequences: &Sequences<B>) -> Result<Tensor<B>> {
        let qkv = b.linear(x, &self.qkv, Linear::plain())?;
        let attended = self.attend(b, qkv, sequences)?; // [tokens, queries]
        Ok(b.linear(&attended, &self.out, Linear::plain())?)
    }

    /// Applies any QK-norm and then `rope`, in place, to a result of [`Self::qkv`].
    pub fn qk_norm_rope(&self, b: &B, qkv: ViewMut<'_, B>, rope: Rope<'_, B>) -> Result<()> {
        let heads = self.heads;
        match &self.qk_norm {
            Some(qk_norm) => qk_norm.apply_with_rope(b, heads, qkv, rope),
            None => Ok(b.rope(qkv.slice_cols(..heads.queries + heads.keys), rope)?),
        }
    }

    /// The options of its [`Backend::attention`], for one unmasked sequence. The precision is that
    /// of its matrices.
    pub fn options<'a>(&self) -> Attention<'a, B> {
        Attention::new(self.heads.size).precision_of(&self.qkv)
    }

    /// It takes `qkv`, so that this is freed before the last matmul.
    fn attend(&self, b: &B, mut qkv: Tensor<B>, sequences: &Sequences<B>) -> Result<Tensor<B>> {
        let heads = self.heads;
        if let Some(table) = &sequences.table {
            self.qk_norm_rope(b, qkv.view_mut(), table.rope())?;
        } else if self.qk_norm.is_some() {
            self.qk_norm_rope(b, qkv.view_mut(), Rope::new(heads.size))?;
        }

        let gate_start = heads.queries + 2 * heads.keys;
        let q = qkv.slice_cols(..heads.queries);
        let seen = qkv.slice_rows(..qkv.rows().saturating_sub(sequences.unseen_rows));
        let [k, v] = seen.slice_cols(heads.queries..gate_start).chunks();
        let mut options = self.options().cross_sequences(sequences.extents());
        if sequences.causal {
            options = options.causal();
        }
        let attended = b.attention([q, k, v], options)?;
        if !self.is_gated {
            return Ok(attended);
        }
        let gate = qkv.slice_cols(gate_start..);
        Ok(b.multiply(gate, Activation::Sigmoid, &attended)?)
    }
}
