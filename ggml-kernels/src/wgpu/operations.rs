//! [`Wgpu`]'s operations: from views of tensors to the launchers' spans.

use super::attention::Scoring;
use super::device::download::Transfer;
use super::device::span::{Span, Target};
use super::gemm::Epilogue;
use super::handle::Wgpu;
use super::linear::Matmul;
use super::norm::{HeadTurn, ImageNorm, RowNorm};
use super::pointwise::Formula;
use super::shaders::catalog::Ending;
use crate::backend::kernels::{ConvPass, Map, MatrixView, Operations};
use crate::{Attention, GroupNorm, Linear, Norm, Output, Result, Rope, View, ViewMut};

impl Wgpu {
    fn span(&self, view: View<'_, Self>) -> Result<Span> {
        self.require_own(&view.buffer.pool)?;
        Ok(Span {
            buffer: view.buffer.buffer.clone(),
            offset: view.layout.offset,
            stride: view.layout.stride,
            rows: view.layout.rows,
            cols: view.layout.cols,
        })
    }

    fn optional(&self, view: Option<View<'_, Self>>) -> Result<Option<Span>> {
        view.map(|view| self.span(view)).transpose()
    }

    fn target(&self, out: Output<'_, Self>) -> Result<Target> {
        Ok(Target {
            span: self.span(out.view.view())?,
            gate: self.optional(out.gate)?,
            residual: out.residual,
        })
    }

    fn row_norm(&self, norm: Norm<'_, Self>) -> Result<RowNorm> {
        Ok(RowNorm {
            centered: norm.centered,
            eps: norm.eps,
            weight: self.optional(norm.weight)?,
            scale: self.optional(norm.scale)?,
            shift: self.optional(norm.shift)?,
            activation: norm.activation,
        })
    }
}

impl Operations<Self> for Wgpu {
    fn start_transfer(&self, x: View<'_, Self>) -> Result<Transfer> {
        self.record()?.start_download(self.span(x)?)
    }

    fn run_map(&self, map: Map<'_, Self>, out: ViewMut<'_, Self>) -> Result<()> {
        let formula = Formula {
            x: self.span(map.x)?,
            activation: map.activation,
            factor: map.factor,
            times: self.optional(map.times)?,
        };
        let target = Target {
            residual: map.residual,
            ..self.target(out.into())?
        };
        self.record()?.map(&formula, &target)
    }

    fn run_linear(
        &self,
        x: View<'_, Self>,
        matrix: MatrixView<'_, Self>,
        fused: Linear<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        self.require_own(&matrix.weights.pool)?;
        let matmul = Matmul {
            x: self.span(x)?,
            element: x.element(),
            norm: fused.norm.map(|norm| self.row_norm(norm)).transpose()?,
            bias: self.optional(matrix.bias)?,
            ending: Ending {
                activation: fused.activation,
                gated: fused.gated,
            },
            out: self.target(out)?,
        };
        self.record()?.linear(matrix.weights, &matmul)
    }

    fn run_norm(
        &self,
        x: View<'_, Self>,
        norm: Norm<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        self.record()?
            .norm(&self.span(x)?, &self.row_norm(norm)?, &self.target(out)?)
    }

    fn run_rope(&self, x: ViewMut<'_, Self>, rope: Rope<'_, Self>) -> Result<()> {
        let weight = self.optional(rope.norm.map(|norm| norm.weight))?;
        let turn = HeadTurn {
            head_size: rope.head_size,
            norm: weight.zip(rope.norm.map(|norm| norm.eps)),
            cosines: self.optional(rope.rotation.map(|rotation| rotation.cos))?,
            sines: self.optional(rope.rotation.map(|rotation| rotation.sin))?,
            pairing: rope.rotation.map(|rotation| rotation.pairing),
        };
        self.record()?.rope(&self.span(x.view())?, &turn)
    }

    fn run_attention(
        &self,
        [q, k, v]: [View<'_, Self>; 3],
        attention: &Attention<'_, Self>,
        out: ViewMut<'_, Self>,
    ) -> Result<()> {
        let work = attention.work(q.cols(), k.cols());
        let qkv = [self.span(q)?, self.span(k)?, self.span(v)?];
        let scoring = Scoring {
            scale: attention.scale,
            causal: attention.causal,
            bias: self.optional(attention.bias)?,
        };
        self.record()?
            .attend(&qkv, work, &scoring, &self.span(out.view())?)
    }

    fn run_conv(
        &self,
        x: View<'_, Self>,
        pass: ConvPass<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        self.require_own(&pass.weights.values.pool)?;
        let epilogue = Epilogue {
            bias: self.optional(pass.bias)?,
            ..Epilogue::plain(self.target(out)?)
        };
        self.record()?.convolve(
            &self.span(x)?,
            pass.size,
            pass.window,
            pass.weights,
            &epilogue,
        )
    }

    fn run_group_norm(
        &self,
        x: View<'_, Self>,
        norm: GroupNorm<'_, Self>,
        out: ViewMut<'_, Self>,
    ) -> Result<()> {
        let norm = ImageNorm {
            groups: norm.groups,
            eps: norm.eps,
            weight: self.span(norm.weight)?,
            bias: self.span(norm.bias)?,
            activation: norm.activation,
        };
        self.record()?
            .group_norm(&self.span(x)?, &norm, &self.span(out.view())?)
    }
}
