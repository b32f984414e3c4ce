//! The [`Backend`] trait: a dozen coarse, fused operations on `[tokens, channels]` tensors.

pub(crate) mod adapter;
pub(crate) mod filter;
pub(crate) mod kernels;
pub(crate) mod matrix;
pub(crate) mod options;
pub(crate) mod tensor;
pub(crate) mod update;

use std::cell::OnceCell;
use std::sync::Arc;

pub use adapter::{Adapter, Gains, SquaredLengths};
pub use filter::{Conv, Filter, Size};
pub use matrix::{Matrix, Precision, Role};
pub use options::{Activation, Attention, GroupNorm, Linear, Norm, Output, Pairing, Rope};
pub use tensor::{Element, Tensor, View, ViewMut};

use crate::error::require;
use crate::{Cancel, DryRun, Memory, Packed, Result};
use kernels::{ConvPass, Kernels, Map, MatrixView, Operations};
use tensor::Layout;
use update::Update;

/// A device that can run a diffusion model. It is a cheap handle: clones share the device.
///
/// Operations run in the order they are called, and may return before the device has done them: a download or
/// [`Self::synchronize`] waits. Operands must come from this backend or from a clone of it.
///
/// The trait is sealed, so that it can gain operations, and its supertraits' methods are private:
///
/// ```compile_fail,E0624
/// fn unchecked(backend: &impl ggml_kernels::Backend) {
///     backend.wait();
/// }
/// ```
#[expect(private_bounds, reason = "that is the seal")]
pub trait Backend: Clone + Send + Sync + 'static + Kernels + Operations<Self> {
    /// The device in words, such as `NVIDIA GeForce RTX 4090` or `CPU (AVX2, 8 threads)`.
    fn name(&self) -> String;

    /// The bytes that this backend can still allocate, leaving room for what its driver will need.
    ///
    /// It is `None` for a backend that has no memory of its own: the CPU, and a dry run.
    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Whether [`Self::free_memory`] comes out of the host's, as on an integrated GPU. The host may then have less.
    fn shares_host_memory(&self) -> bool {
        false
    }

    /// The most bytes that one tensor, or one buffer of scratch, may take, if there is such a limit. A dry run answers as
    /// the backend that it stands for, and goes on past the limit: see [`Memory::largest`].
    fn largest_buffer(&self) -> Option<u64> {
        self.footprint().largest_buffer()
    }

    /// Lets the CUDA backend keep up to `bytes` of decoded [`Role::Block`] matrices, so that later steps neither decode them nor
    /// expand their adapters. Results do not change. It keeps none until this is called.
    ///
    /// That memory still counts as [free](Self::free_memory): an allocation that would fail takes it back.
    fn keep_decoded(&self, _bytes: u64) {}

    /// Whether the caller can get a whole step ahead of the device, as on CUDA. A dry run answers as the backend that it
    /// stands for.
    fn queues_work(&self) -> bool {
        self.footprint().queues_work()
    }

    /// Does now what the first operations would otherwise wait for, such as loading a GPU's kernels. That takes seconds
    /// until the driver has cached them, so call this on a spare thread.
    fn warm_up(&self) -> Result<()> {
        Ok(())
    }

    /// A handle whose operations, transfers and loads return [`Error::Cancelled`](crate::Error::Cancelled) while `cancel`
    /// is set. The CPU and wgpu also stop in the middle of an operation. A GPU finishes what is queued.
    ///
    /// The backend stays usable, and so do its matrices and filters.
    fn with_cancel(&self, cancel: Cancel) -> Self {
        let mut handle = self.clone();
        handle.policy_mut().cancel = cancel;
        handle
    }

    /// A handle through which [`Role::Block`] matrices are made with `precision`.
    fn with_precision(&self, precision: Precision) -> Self {
        let mut handle = self.clone();
        handle.policy_mut().precision = precision;
        handle
    }

    /// A handle through which at least `share` (0 to 1) of the bytes of [`Role::Block`] matrices stay on the host and
    /// are sent ahead of each use. Results do not change. The CPU, which never copies weights, ignores this.
    fn with_streaming(&self, share: f64) -> Self {
        let mut handle = self.clone();
        handle.policy_mut().stream(share);
        handle
    }

    /// A backend that computes nothing, and counts from zero what this one would allocate with its precision and
    /// streaming.
    fn dry_run(&self) -> DryRun {
        let policy = self.policy();
        DryRun::with_footprint(self.footprint())
            .with_precision(policy.precision)
            .with_streaming(policy.streamed_share)
    }

    /// The bytes that this backend and its clones hold.
    fn memory(&self) -> Memory {
        self.meter().read()
    }

    /// Starts measuring [`Memory::peak`] anew.
    fn reset_peak(&self) {
        self.meter().reset_peak();
    }

    /// Frees the scratch that is kept between operations. Call it between a pipeline's stages.
    fn trim(&self) -> Result<()> {
        self.release_scratch()
    }

    /// Waits until every operation so far is done.
    fn synchronize(&self) -> Result<()> {
        self.wait()
    }

    /// A tensor to be written, whose values are unspecified until then.
    fn empty(&self, rows: usize, cols: usize, element: Element) -> Result<Tensor<Self>> {
        let len = rows.checked_mul(cols).filter(|&len| len <= usize::MAX >> 8);
        require!(
            len.is_some(),
            "tensor",
            "[{rows}, {cols}] is more than can be addressed"
        );
        let buffer = self.allocate(rows * cols, element)?;
        Ok(whole(buffer, rows, cols, element))
    }

    /// A tensor of zeros.
    fn zeros(&self, rows: usize, cols: usize, element: Element) -> Result<Tensor<Self>> {
        let mut tensor = self.empty(rows, cols, element)?;
        let zero_row = self.upload(&vec![0.0; cols], 1, cols, element)?;
        self.copy(&zero_row, &mut tensor)?;
        Ok(tensor)
    }

    /// A tensor of the row-major `values`.
    fn upload(
        &self,
        values: &[f32],
        rows: usize,
        cols: usize,
        element: Element,
    ) -> Result<Tensor<Self>> {
        let len = values.len();
        require!(
            rows.checked_mul(cols) == Some(len),
            "upload",
            "{len} values cannot be [{rows}, {cols}]"
        );
        self.policy().cancel.check()?;
        let buffer = self.send(values, element)?;
        Ok(whole(buffer, rows, cols, element))
    }

    /// A tensor of the decoded `rows`. With [`Packed::pick_rows`] this is an embedding lookup, for which no other row
    /// of the table is ever read.
    fn decode(&self, rows: &Packed, element: Element) -> Result<Tensor<Self>> {
        self.policy().cancel.check()?;
        let buffer = self.send_packed(rows, element)?;
        Ok(whole(buffer, rows.rows(), rows.cols(), element))
    }

    /// The row-major values of `x`.
    fn download<'a>(&self, x: impl Into<View<'a, Self>>) -> Result<Vec<f32>> {
        self.start_download(x)?.finish()
    }

    /// Queues a download of `x` as it is now, so that the caller can queue more work before waiting for it.
    fn start_download<'a>(&self, x: impl Into<View<'a, Self>>) -> Result<Download<Self>> {
        self.policy().cancel.check()?;
        Ok(Download {
            backend: self.clone(),
            transfer: self.start_transfer(x.into())?,
        })
    }

    /// A matrix whose rows are those of `parts`, each in its own format, with `bias` (one F32 row) if there is one.
    fn matrix(
        &self,
        parts: &[Packed],
        bias: Option<Tensor<Self>>,
        role: Role,
    ) -> Result<Matrix<Self>> {
        let rows = parts.iter().map(Packed::rows).sum();
        let cols = parts.first().map_or(0, Packed::cols);
        require!(
            cols > 0 && parts.iter().all(|part| part.cols() == cols),
            "matrix",
            "{parts:?} cannot be stacked"
        );
        if let Some(bias) = &bias {
            bias.view().require_f32("matrix", "bias", 1, rows)?;
        }
        self.policy().cancel.check()?;
        let bytes = parts.iter().map(|part| part.byte_len() as u64).sum();
        let mut placement = self.policy().place(role, bytes);
        // Such a file is `fast` without being asked, so nothing more is rounded than its makers meant.
        placement.may_use_shorts &= parts.iter().all(|part| part.convrot_group().is_none());
        let weights = self.load_weights(parts, placement)?;
        Ok(Matrix(Arc::new(matrix::Stored {
            rows,
            cols,
            precision: placement.precision,
            may_use_shorts: placement.may_use_shorts,
            weights,
            bias,
        })))
    }

    /// Makes `matrix` act as its packed weights under `adapters`, in place of any earlier ones.
    fn adapt(&self, matrix: &Matrix<Self>, adapters: &[Adapter]) -> Result<()> {
        let updates = Update::from_adapters(adapters, matrix.rows(), matrix.cols())?;
        self.policy().cancel.check()?;
        self.load_updates(&matrix.0.weights, &updates)
    }

    /// The squared lengths of the rows and of the columns that `weights` have under `adapters`, which DoRA divides by.
    ///
    /// The host measures them, so they are the same for every backend. A dry run reads no weight, and gives `None`.
    fn squared_lengths(
        &self,
        weights: &Packed,
        adapters: &[Adapter],
    ) -> Result<Option<SquaredLengths>> {
        self.policy().cancel.check()?;
        self.measure_lengths(weights, adapters)
    }

    /// A convolution with `weights` in PyTorch's order, whatever their rows, and `bias` (one F32 row) if there is one.
    fn filter(
        &self,
        conv: Conv,
        weights: &Packed,
        bias: Option<Tensor<Self>>,
    ) -> Result<Filter<Self>> {
        conv.check(weights)?;
        self.policy().cancel.check()?;
        // Decoded once for all windows, and never by a dry run.
        let decoded = OnceCell::new();
        let mut passes = Vec::new();
        for window in conv.windows() {
            let values = || {
                if decoded.get().is_none() {
                    _ = decoded.set(weights.decode()?);
                }
                let stored = decoded.get().expect("it was just set");
                Ok(conv.window_weights(stored, &window))
            };
            passes.push((window, self.load_conv_weights(&window, &values)?));
        }
        let filter = Filter { passes, bias };
        if let Some(bias) = &filter.bias {
            bias.view()
                .require_f32("conv2d", "bias", 1, filter.outputs())?;
        }
        Ok(filter)
    }

    /// `x · matrixᵀ + bias`, with whatever is `fused` before and after it.
    ///
    /// The result has the element type of `x`. An F32 input, meant for a few rows of conditioning, is always exact.
    fn linear<'a>(
        &self,
        x: impl Into<View<'a, Self>>,
        matrix: &Matrix<Self>,
        fused: Linear<'_, Self>,
    ) -> Result<Tensor<Self>> {
        let x = x.into();
        let mut out = self.empty(x.rows(), fused.output_cols(matrix.rows()), x.element())?;
        self.linear_into(x, matrix, fused, &mut out)?;
        Ok(out)
    }

    /// [`Self::linear`] into an existing tensor, perhaps as a gated residual.
    fn linear_into<'a, 'b>(
        &self,
        x: impl Into<View<'a, Self>>,
        matrix: &Matrix<Self>,
        fused: Linear<'_, Self>,
        out: impl Into<Output<'b, Self>>,
    ) -> Result<()> {
        let x = x.into();
        let out = out.into();
        require!(
            x.cols() == matrix.cols(),
            "linear",
            "{x:?} cannot be multiplied by {matrix:?}"
        );
        require!(
            !fused.gated || matrix.rows().is_multiple_of(2),
            "linear",
            "{matrix:?} has no two halves"
        );
        if let Some(norm) = fused.norm {
            norm.check(x.cols())?;
        }
        out.check("linear", x, fused.output_cols(matrix.rows()))?;
        launch(self, x.layout, || {
            self.run_linear(x, matrix.view(), fused, out)
        })
    }

    /// Normalizes each row.
    fn norm<'a>(&self, x: impl Into<View<'a, Self>>, norm: Norm<'_, Self>) -> Result<Tensor<Self>> {
        let x = x.into();
        let mut out = self.empty(x.rows(), x.cols(), x.element())?;
        self.norm_into(x, norm, &mut out)?;
        Ok(out)
    }

    /// [`Self::norm`] into an existing tensor, perhaps as a gated residual.
    fn norm_into<'a, 'b>(
        &self,
        x: impl Into<View<'a, Self>>,
        norm: Norm<'_, Self>,
        out: impl Into<Output<'b, Self>>,
    ) -> Result<()> {
        let x = x.into();
        let out = out.into();
        norm.check(x.cols())?;
        out.check("norm", x, x.cols())?;
        launch(self, x.layout, || self.run_norm(x, norm, out))
    }

    /// Normalizes and rotates each head of `x`, in place.
    fn rope<'a>(&self, x: impl Into<ViewMut<'a, Self>>, rope: Rope<'_, Self>) -> Result<()> {
        let x = x.into();
        require_activations("rope", [x.view()])?;
        rope.check(x.view())?;
        launch(self, x.layout, || self.run_rope(x, rope))
    }

    /// `softmax(q·kᵀ · scale + bias) · v` for each head, without ever holding the scores. Heads lie side by side.
    fn attention(
        &self,
        qkv: [View<'_, Self>; 3],
        attention: Attention<'_, Self>,
    ) -> Result<Tensor<Self>> {
        let [q, ..] = qkv;
        let mut out = self.empty(q.rows(), q.cols(), Element::Activation)?;
        self.attention_into(qkv, attention, &mut out)?;
        Ok(out)
    }

    /// [`Self::attention`] into an existing tensor.
    fn attention_into<'a>(
        &self,
        [q, k, v]: [View<'_, Self>; 3],
        attention: Attention<'_, Self>,
        out: impl Into<ViewMut<'a, Self>>,
    ) -> Result<()> {
        let attention = attention.checked(q, k, v)?;
        let out = Output::from(out.into());
        require_activations("attention", [q, k, v])?;
        out.check("attention", q, q.cols())?;
        launch(self, q.layout, || {
            self.run_attention([q, k, v], &attention, out.view)
        })
    }

    /// Convolves the channels-last image `x`. The result's size is [`Filter::output_size`].
    fn conv2d<'a>(
        &self,
        x: impl Into<View<'a, Self>>,
        size: Size,
        filter: &Filter<Self>,
    ) -> Result<Tensor<Self>> {
        let x = x.into();
        require_image(x, size)?;
        let (height, width) = filter.output_size(size);
        let mut out = self.empty(height * width, filter.outputs(), Element::Activation)?;
        self.conv2d_into(x, size, filter, &mut out)?;
        Ok(out)
    }

    /// [`Self::conv2d`] into an existing tensor, perhaps as a residual without a gate.
    fn conv2d_into<'a, 'b>(
        &self,
        x: impl Into<View<'a, Self>>,
        size: Size,
        filter: &Filter<Self>,
        out: impl Into<Output<'b, Self>>,
    ) -> Result<()> {
        let x = x.into();
        let mut out = out.into();
        require_image(x, size)?;
        let (height, width) = filter.output_size(size);
        require_activations("conv2d", [x, out.view.view()])?;
        require!(out.gate.is_none(), "conv2d", "its residual cannot be gated");
        let fits = x.cols() == filter.inputs()
            && out.view.rows() == height * width
            && out.view.cols() == filter.outputs();
        require!(
            fits,
            "conv2d",
            "{filter:?} cannot turn {x:?} of size {size:?} into {:?}",
            out.view
        );
        let bias = filter.bias.as_ref().map(Tensor::view);
        for (window, weights) in &filter.passes {
            let pass = ConvPass {
                size,
                window,
                weights,
                bias,
            };
            let out = Output {
                view: out.view.view_mut(),
                residual: out.residual,
                gate: None,
            };
            launch(self, out.view.layout, || self.run_conv(x, pass, out))?;
        }
        Ok(())
    }

    /// Normalizes the channels-last image `x` by groups of channels.
    fn group_norm<'a>(
        &self,
        x: impl Into<View<'a, Self>>,
        norm: GroupNorm<'_, Self>,
    ) -> Result<Tensor<Self>> {
        let x = x.into();
        require_activations("group_norm", [x])?;
        norm.check(x)?;
        let mut out = self.empty(x.rows(), x.cols(), Element::Activation)?;
        launch(self, x.layout, || {
            self.run_group_norm(x, norm, out.view_mut())
        })?;
        Ok(out)
    }

    /// `out = x`. Element types may differ, and an `x` of one row is repeated.
    fn copy<'a, 'b>(
        &self,
        x: impl Into<View<'a, Self>>,
        out: impl Into<ViewMut<'b, Self>>,
    ) -> Result<()> {
        map(self, "copy", Map::of(x.into()), out.into())
    }

    /// `out += factor · x`. Element types may differ, and an `x` of one row is repeated.
    fn add<'a, 'b>(
        &self,
        x: impl Into<View<'a, Self>>,
        factor: f32,
        out: impl Into<ViewMut<'b, Self>>,
    ) -> Result<()> {
        let sum = Map {
            factor,
            residual: true,
            ..Map::of(x.into())
        };
        map(self, "add", sum, out.into())
    }

    /// `factor · x` in a new tensor of `element`.
    fn convert<'a>(
        &self,
        x: impl Into<View<'a, Self>>,
        factor: f32,
        element: Element,
    ) -> Result<Tensor<Self>> {
        let scaled = Map {
            factor,
            ..Map::of(x.into())
        };
        mapped(self, "convert", scaled, element)
    }

    /// `activation(x)`.
    fn activate<'a>(
        &self,
        x: impl Into<View<'a, Self>>,
        activation: Activation,
    ) -> Result<Tensor<Self>> {
        let x = x.into();
        let activated = Map {
            activation,
            ..Map::of(x)
        };
        mapped(self, "activate", activated, x.element())
    }

    /// `activation(x) · times`, in the element type of `x`. A `times` of one row is repeated.
    fn multiply<'a>(
        &self,
        x: impl Into<View<'a, Self>>,
        activation: Activation,
        times: impl Into<View<'a, Self>>,
    ) -> Result<Tensor<Self>> {
        let x = x.into();
        let product = Map {
            activation,
            times: Some(times.into()),
            ..Map::of(x)
        };
        mapped(self, "multiply", product, x.element())
    }
}

/// Values on their way from the device. See [`Backend::start_download`].
#[must_use]
pub struct Download<B: Backend> {
    backend: B,
    transfer: B::Transfer,
}

impl<B: Backend> Download<B> {
    /// Waits for the values, but not for operations that were queued after them.
    pub fn finish(self) -> Result<Vec<f32>> {
        self.backend.finish_transfer(self.transfer)
    }
}

impl<B: Backend> Matrix<B> {
    fn view(&self) -> MatrixView<'_, B> {
        MatrixView {
            rows: self.rows(),
            cols: self.cols(),
            precision: self.precision(),
            may_use_shorts: self.0.may_use_shorts,
            weights: &self.0.weights,
            bias: self.0.bias.as_ref().map(Tensor::view),
        }
    }
}

impl<'a, B: Backend> Map<'a, B> {
    pub(crate) fn of(x: View<'a, B>) -> Self {
        Self {
            x,
            activation: Activation::Identity,
            factor: 1.0,
            times: None,
            residual: false,
        }
    }
}

fn whole<B: Backend>(buffer: B::Buffer, rows: usize, cols: usize, element: Element) -> Tensor<B> {
    Tensor {
        buffer,
        layout: Layout {
            offset: 0,
            rows,
            cols,
            stride: cols,
            element,
        },
    }
}

fn map<B: Backend>(
    backend: &B,
    operation: &'static str,
    map: Map<'_, B>,
    out: ViewMut<'_, B>,
) -> Result<()> {
    let x = map.x.broadcast(operation, out.rows(), out.cols())?;
    let times = map
        .times
        .map(|times| times.broadcast(operation, out.rows(), out.cols()))
        .transpose()?;
    launch(backend, x.layout, || {
        backend.run_map(Map { x, times, ..map }, out)
    })
}

fn mapped<B: Backend>(
    backend: &B,
    operation: &'static str,
    of: Map<'_, B>,
    element: Element,
) -> Result<Tensor<B>> {
    let mut out = backend.empty(of.x.rows(), of.x.cols(), element)?;
    map(backend, operation, of, out.view_mut())?;
    Ok(out)
}

/// Runs a checked operation on an `operand`, unless that is empty or the handle is cancelled.
fn launch<B: Backend>(
    backend: &B,
    operand: Layout,
    run: impl FnOnce() -> Result<()>,
) -> Result<()> {
    backend.policy().cancel.check()?;
    if operand.rows == 0 || operand.cols == 0 {
        return Ok(());
    }
    run()
}

fn require_image<B: Backend>(x: View<'_, B>, size: Size) -> Result<()> {
    let (height, width) = size;
    require!(
        x.rows() > 0 && height.checked_mul(width) == Some(x.rows()),
        "conv2d",
        "{x:?} is no image of {size:?}"
    );
    Ok(())
}

fn require_activations<B: Backend, const N: usize>(
    operation: &'static str,
    operands: [View<'_, B>; N],
) -> Result<()> {
    for x in operands {
        require!(
            x.element() == Element::Activation,
            operation,
            "{x:?} does not hold activations"
        );
    }
    Ok(())
}
