//! The way in: operands are checked to belong to this device, and then lose their borrows.

use std::sync::Arc;

use super::device::Device;
use super::download::Transfer;
use super::driver::context::Context;
use super::handle::Cuda;
use super::linear::Call;
use super::pointwise::Mapping;
use super::span::Span;
use crate::backend::kernels::{ConvPass, Map, MatrixView, Operations};
use crate::error::require;
use crate::gpu::threads::lock;
use crate::{Attention, GroupNorm, Linear, Norm, Output, Result, Rope, View, ViewMut};

type Operand<'a> = Option<View<'a, Cuda>>;

fn vectors(norm: Option<Norm<'_, Cuda>>) -> [Operand<'_>; 3] {
    norm.map_or([None; 3], |norm| [norm.weight, norm.scale, norm.shift])
}

impl Cuda {
    /// Another backend's memory is written and freed in the order of another stream, perhaps on another GPU.
    pub(super) fn require_own(&self, owner: &Arc<Context>) -> Result<()> {
        require!(
            Arc::ptr_eq(owner, &self.device.context),
            "CUDA",
            "an operand was made by another backend"
        );
        Ok(())
    }

    fn enter_with(&self, views: &[View<'_, Self>], optional: &[Operand<'_>]) -> Result<&Device> {
        for view in views.iter().chain(optional.iter().flatten()) {
            self.require_own(&view.buffer.context)?;
            require!(
                view.rows().max(view.cols()) < 1 << 30,
                "CUDA",
                "a side of {view:?} is too long for the kernels"
            );
        }
        self.enter()
    }
}

impl Operations<Self> for Cuda {
    fn start_transfer(&self, x: View<'_, Self>) -> Result<Transfer> {
        self.enter_with(&[x], &[])?.start_download(x.into())
    }

    fn run_map(&self, map: Map<'_, Self>, out: ViewMut<'_, Self>) -> Result<()> {
        let Map {
            x,
            activation,
            factor,
            times,
            residual,
        } = map;
        let mapping = Mapping {
            x: x.into(),
            activation,
            factor,
            times: times.map(Span::from),
            residual,
        };
        self.enter_with(&[x, out.view()], &[times])?
            .map(mapping, out.view().into())
    }

    fn run_linear(
        &self,
        x: View<'_, Self>,
        matrix: MatrixView<'_, Self>,
        fused: Linear<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        let MatrixView { weights, bias, .. } = matrix;
        let [weight, scale, shift] = vectors(fused.norm);
        self.require_own(&weights.context)?;
        let device = self.enter_with(
            &[x, out.view.view()],
            &[bias, out.gate, weight, scale, shift],
        )?;
        let mut call = Call {
            device,
            lookahead: &mut lock(&self.lookahead),
            weights,
            bias: bias.map(Span::from),
        };
        call.run(x.into(), fused, out.into())
    }

    fn run_norm(
        &self,
        x: View<'_, Self>,
        norm: Norm<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        let optional = [out.gate, norm.weight, norm.scale, norm.shift];
        self.enter_with(&[x, out.view.view()], &optional)?
            .norm(x.into(), norm, out.into())
    }

    fn run_rope(&self, x: ViewMut<'_, Self>, rope: Rope<'_, Self>) -> Result<()> {
        let (cos, sin) = rope.rotation.map(|turn| (turn.cos, turn.sin)).unzip();
        self.enter_with(&[x.view()], &[rope.norm.map(|norm| norm.weight), cos, sin])?
            .rope(x.view().into(), rope)
    }

    fn run_attention(
        &self,
        qkv: [View<'_, Self>; 3],
        attention: &Attention<'_, Self>,
        out: ViewMut<'_, Self>,
    ) -> Result<()> {
        let device = self.enter_with(&qkv, &[Some(out.view()), attention.bias])?;
        device.attention(qkv.map(Span::from), attention, out.view().into())
    }

    fn run_conv(
        &self,
        x: View<'_, Self>,
        pass: ConvPass<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        self.require_own(&pass.weights.context)?;
        self.enter_with(&[x, out.view.view()], &[pass.bias])?
            .conv(x.into(), pass, out.into())
    }

    fn run_group_norm(
        &self,
        x: View<'_, Self>,
        norm: GroupNorm<'_, Self>,
        out: ViewMut<'_, Self>,
    ) -> Result<()> {
        self.enter_with(&[x, norm.weight, norm.bias], &[])?
            .group_norm(x.into(), norm, out.view().into())
    }
}
