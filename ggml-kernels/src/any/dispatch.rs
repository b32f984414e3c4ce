//! Passes each of an [`AnyBackend`]'s operations to the backend inside it.

use std::sync::Arc;

use super::AnyBackend;
use super::operands::{self, Handle, inner};
use crate::backend::filter::Window;
use crate::backend::kernels::{ConvPass, Footprint, Kernels, Map, MatrixView, Operations};
use crate::backend::matrix::{Placement, Policy};
use crate::backend::update::Update;
use crate::memory::Meter;
use crate::{
    Adapter, Attention, Backend, Element, GroupNorm, Linear, Norm, Output, Packed, Result, Rope,
    SquaredLengths, View, ViewMut,
};

/// Evaluates `$body` with `$inner` as the backend inside `$any`.
macro_rules! dispatch {
    ($any:expr, |$inner:ident| $body:expr) => {
        match $any {
            AnyBackend::Cpu($inner) => $body,
            #[cfg(feature = "cuda")]
            AnyBackend::Cuda($inner) => $body,
            #[cfg(feature = "wgpu")]
            AnyBackend::Wgpu($inner) => $body,
            AnyBackend::DryRun($inner) => $body,
        }
    };
}

impl Backend for AnyBackend {
    fn name(&self) -> String {
        dispatch!(self, |b| b.name())
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        dispatch!(self, |b| b.free_memory())
    }

    fn shares_host_memory(&self) -> bool {
        dispatch!(self, |b| b.shares_host_memory())
    }

    fn keep_decoded(&self, bytes: u64) {
        dispatch!(self, |b| b.keep_decoded(bytes))
    }

    fn warm_up(&self) -> Result<()> {
        dispatch!(self, |b| b.warm_up())
    }
}

impl Kernels for AnyBackend {
    type Buffer = Handle;
    type Weights = Handle;
    type ConvWeights = Handle;
    type Transfer = operands::Transfer;

    fn meter(&self) -> &Arc<Meter> {
        dispatch!(self, |b| b.meter())
    }

    fn policy(&self) -> &Policy {
        dispatch!(self, |b| b.policy())
    }

    fn policy_mut(&mut self) -> &mut Policy {
        dispatch!(self, |b| b.policy_mut())
    }

    fn footprint(&self) -> Arc<dyn Footprint> {
        dispatch!(self, |b| b.footprint())
    }

    fn allocate(&self, len: usize, element: Element) -> Result<Handle> {
        dispatch!(self, |b| Ok(Box::new(b.allocate(len, element)?)))
    }

    fn send(&self, values: &[f32], element: Element) -> Result<Handle> {
        dispatch!(self, |b| Ok(Box::new(b.send(values, element)?)))
    }

    fn send_packed(&self, rows: &Packed, element: Element) -> Result<Handle> {
        dispatch!(self, |b| Ok(Box::new(b.send_packed(rows, element)?)))
    }

    fn finish_transfer(&self, transfer: Self::Transfer) -> Result<Vec<f32>> {
        dispatch!(self, |b| b.finish_transfer(operands::transfer(transfer)?))
    }

    fn load_weights(&self, parts: &[Packed], placement: Placement) -> Result<Handle> {
        dispatch!(self, |b| Ok(Box::new(b.load_weights(parts, placement)?)))
    }

    fn load_updates(&self, weights: &Handle, updates: &[Update]) -> Result<()> {
        dispatch!(self, |b| b.load_updates(inner(weights)?, updates))
    }

    fn measure_lengths(
        &self,
        weights: &Packed,
        adapters: &[Adapter],
    ) -> Result<Option<SquaredLengths>> {
        dispatch!(self, |b| b.measure_lengths(weights, adapters))
    }

    fn load_conv_weights(
        &self,
        window: &Window,
        values: &dyn Fn() -> Result<Vec<f32>>,
    ) -> Result<Handle> {
        dispatch!(self, |b| Ok(Box::new(b.load_conv_weights(window, values)?)))
    }

    fn wait(&self) -> Result<()> {
        dispatch!(self, |b| b.wait())
    }

    fn release_scratch(&self) -> Result<()> {
        dispatch!(self, |b| b.release_scratch())
    }
}

impl Operations<Self> for AnyBackend {
    fn start_transfer(&self, x: View<'_, Self>) -> Result<operands::Transfer> {
        dispatch!(self, |b| Ok(Box::new(b.start_transfer(x.inner()?)?)))
    }

    fn run_map(&self, map: Map<'_, Self>, out: ViewMut<'_, Self>) -> Result<()> {
        dispatch!(self, |b| b.run_map(map.inner()?, out.inner()?))
    }

    fn run_linear(
        &self,
        x: View<'_, Self>,
        matrix: MatrixView<'_, Self>,
        fused: Linear<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        dispatch!(self, |b| {
            b.run_linear(x.inner()?, matrix.inner()?, fused.inner()?, out.inner()?)
        })
    }

    fn run_norm(
        &self,
        x: View<'_, Self>,
        norm: Norm<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        dispatch!(self, |b| {
            b.run_norm(x.inner()?, norm.inner()?, out.inner()?)
        })
    }

    fn run_rope(&self, x: ViewMut<'_, Self>, rope: Rope<'_, Self>) -> Result<()> {
        dispatch!(self, |b| b.run_rope(x.inner()?, rope.inner()?))
    }

    fn run_attention(
        &self,
        [q, k, v]: [View<'_, Self>; 3],
        attention: &Attention<'_, Self>,
        out: ViewMut<'_, Self>,
    ) -> Result<()> {
        dispatch!(self, |b| {
            let qkv = [q.inner()?, k.inner()?, v.inner()?];
            b.run_attention(qkv, &attention.inner()?, out.inner()?)
        })
    }

    fn run_conv(
        &self,
        x: View<'_, Self>,
        pass: ConvPass<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        dispatch!(self, |b| {
            b.run_conv(x.inner()?, pass.inner()?, out.inner()?)
        })
    }

    fn run_group_norm(
        &self,
        x: View<'_, Self>,
        norm: GroupNorm<'_, Self>,
        out: ViewMut<'_, Self>,
    ) -> Result<()> {
        dispatch!(self, |b| {
            b.run_group_norm(x.inner()?, norm.inner()?, out.inner()?)
        })
    }
}
