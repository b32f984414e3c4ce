//! What each backend implements. [`Backend`] checks the operands and allocates the results, so a kernel sees only
//! shapes that fit and are not empty, and every backend allocates the same tensors in the same order.

use std::sync::Arc;

use super::filter::Window;
use super::matrix::{Placement, Policy};
use super::update::Update;
use super::{
    Activation, Adapter, Attention, Backend, Element, GroupNorm, Linear, Norm, Output, Precision,
    Rope, Size, SquaredLengths, View, ViewMut,
};
use crate::memory::Meter;
use crate::{Packed, Result};

/// The private half of [`Backend`], which also seals it. Were it `pub`, a bound on `Backend` would let any crate call
/// these methods, past the checks, even though it cannot name the trait.
pub(crate) trait Kernels: Clone + Send + Sync + 'static {
    /// A tensor's memory.
    type Buffer: Send + Sync;
    /// A matrix's packed parts, and its adapters.
    type Weights: Send + Sync;
    /// One window of a filter.
    type ConvWeights: Send + Sync;
    /// Values on their way to the host.
    type Transfer: Send;

    fn meter(&self) -> &Arc<Meter>;
    fn policy(&self) -> &Policy;
    fn policy_mut(&mut self) -> &mut Policy;
    fn footprint(&self) -> Arc<dyn Footprint>;

    /// Room for `len` values, whose contents are unspecified.
    fn allocate(&self, len: usize, element: Element) -> Result<Self::Buffer>;
    /// A new buffer that holds `values`.
    fn send(&self, values: &[f32], element: Element) -> Result<Self::Buffer>;
    /// A new buffer that holds the decoded `rows`.
    fn send_packed(&self, rows: &Packed, element: Element) -> Result<Self::Buffer>;
    fn finish_transfer(&self, transfer: Self::Transfer) -> Result<Vec<f32>>;

    /// Takes `parts`, which have equal widths, as the rows of one matrix.
    fn load_weights(&self, parts: &[Packed], placement: Placement) -> Result<Self::Weights>;
    /// Replaces the adapters of `weights`.
    fn load_updates(&self, weights: &Self::Weights, updates: &[Update]) -> Result<()>;
    fn measure_lengths(
        &self,
        weights: &Packed,
        adapters: &[Adapter],
    ) -> Result<Option<SquaredLengths>>;
    /// `values` gives `[outputs, side, side, inputs]`. It is a function so that a dry run need not call it.
    fn load_conv_weights(
        &self,
        window: &Window,
        values: &dyn Fn() -> Result<Vec<f32>>,
    ) -> Result<Self::ConvWeights>;

    fn wait(&self) -> Result<()>;
    fn release_scratch(&self) -> Result<()>;
}

/// The operations proper. They are apart from [`Kernels`] only because their operands are generic over a [`Backend`].
pub(crate) trait Operations<B: Backend> {
    fn start_transfer(&self, x: View<'_, B>) -> Result<B::Transfer>;
    fn run_map(&self, map: Map<'_, B>, out: ViewMut<'_, B>) -> Result<()>;
    /// The output has the input's element type. An F32 input is always multiplied exactly.
    fn run_linear(
        &self,
        x: View<'_, B>,
        matrix: MatrixView<'_, B>,
        fused: Linear<'_, B>,
        out: Output<'_, B>,
    ) -> Result<()>;
    fn run_norm(&self, x: View<'_, B>, norm: Norm<'_, B>, out: Output<'_, B>) -> Result<()>;
    fn run_rope(&self, x: ViewMut<'_, B>, rope: Rope<'_, B>) -> Result<()>;
    fn run_attention(
        &self,
        qkv: [View<'_, B>; 3],
        attention: &Attention<'_, B>,
        out: ViewMut<'_, B>,
    ) -> Result<()>;
    /// `out` is the whole output image, and has no gate.
    fn run_conv(&self, x: View<'_, B>, pass: ConvPass<'_, B>, out: Output<'_, B>) -> Result<()>;
    fn run_group_norm(
        &self,
        x: View<'_, B>,
        norm: GroupNorm<'_, B>,
        out: ViewMut<'_, B>,
    ) -> Result<()>;
}

/// `out = factor · activation(x) · times`, plus the old `out` if `residual`.
///
/// The operands have the output's shape, perhaps with a stride of 0, and any mix of element types.
pub struct Map<'a, B: Backend> {
    pub x: View<'a, B>,
    pub activation: Activation,
    pub factor: f32,
    pub times: Option<View<'a, B>>,
    pub residual: bool,
}

/// A matrix, borrowed for one matmul.
pub struct MatrixView<'a, B: Backend> {
    pub rows: usize,
    pub cols: usize,
    pub precision: Precision,
    /// As in its [`Placement`].
    pub may_use_shorts: bool,
    pub weights: &'a B::Weights,
    pub bias: Option<View<'a, B>>,
}

/// One window of a filter, on an image of `size`.
pub struct ConvPass<'a, B: Backend> {
    pub size: Size,
    pub window: &'a Window,
    pub weights: &'a B::ConvWeights,
    pub bias: Option<View<'a, B>>,
}

/// What a real backend would allocate, as pure functions of shapes. The dry-run backend asks these.
pub trait Footprint: Send + Sync {
    /// See [`Backend::queues_work`]: results that are still queued hold memory.
    fn queues_work(&self) -> bool;
    /// See [`Backend::largest_buffer`].
    fn largest_buffer(&self) -> Option<u64> {
        None
    }
    fn tensor(&self, len: usize, element: Element) -> u64;
    fn weights(&self, parts: &[Packed], placement: Placement) -> u64;
    fn updates(&self, cols: usize, updates: &[Update]) -> u64;
    fn conv_weights(&self, window: &Window) -> u64;
    fn scratch(&self, work: Work<'_>) -> Scratch;
}

/// An operation, as far as its scratch depends on it.
#[derive(Clone, Copy)]
pub enum Work<'a> {
    Decode { rows: &'a Packed },
    Linear(LinearWork<'a>),
    Attention(AttentionWork<'a>),
    Conv { size: Size, window: &'a Window },
    GroupNorm { pixels: usize, channels: usize },
}

#[derive(Clone, Copy)]
pub struct LinearWork<'a> {
    pub tokens: usize,
    pub element: Element,
    pub parts: &'a [Packed],
    pub placement: Placement,
    pub updates: &'a [Update],
    pub normed: bool,
    pub activation: Activation,
    pub gated: bool,
}

#[derive(Clone, Copy)]
pub struct AttentionWork<'a> {
    pub head_size: usize,
    pub heads: usize,
    pub key_heads: usize,
    /// The queries and the keys of each.
    pub sequences: &'a [(usize, usize)],
    /// Whether it is causal or has a bias.
    pub masked: bool,
    pub precision: Precision,
}

impl<B: Backend> Attention<'_, B> {
    /// This attention on a q and a k of these widths.
    pub(crate) fn work(&self, q_cols: usize, k_cols: usize) -> AttentionWork<'_> {
        AttentionWork {
            head_size: self.head_size,
            heads: q_cols / self.head_size,
            key_heads: k_cols / self.head_size,
            sequences: &self.sequences,
            masked: self.causal || self.bias.is_some(),
            precision: self.precision,
        }
    }
}

/// The memory that an operation needs beside its operands.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scratch {
    /// Freed when the operation is done.
    pub passing: u64,
    /// The least size of each workspace that the operation uses.
    pub kept: Vec<Workspace>,
    /// What its matrix would take if it were kept decoded.
    pub decoded: u64,
}

/// A buffer that a backend keeps between operations. It only grows, until [`Backend::trim`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workspace {
    /// Operations that give the same name share the buffer.
    pub name: &'static str,
    pub bytes: u64,
}
