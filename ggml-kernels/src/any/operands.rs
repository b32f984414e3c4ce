//! An [`AnyBackend`]'s operands, as those of the backend inside it.

use std::any::Any;

use super::AnyBackend;
use crate::backend::kernels::{ConvPass, Map, MatrixView};
use crate::backend::options::{HeadNorm, Rotation};
use crate::{
    Attention, Backend, Error, GroupNorm, Linear, Norm, Output, Result, Rope, View, ViewMut,
};

/// The inner backend's buffer or weights.
pub(super) type Handle = Box<dyn Any + Send + Sync>;
pub(super) type Transfer = Box<dyn Any + Send>;

pub(super) fn inner<T: 'static>(handle: &Handle) -> Result<&T> {
    handle.downcast_ref().ok_or_else(foreign)
}

pub(super) fn transfer<T: 'static>(transfer: Transfer) -> Result<T> {
    Ok(*transfer.downcast().map_err(|_| foreign())?)
}

fn foreign() -> Error {
    Error::Operands {
        operation: "dispatch",
        problem: "an operand comes from another kind of backend".into(),
    }
}

fn optional<'a, B: Backend>(view: Option<View<'a, AnyBackend>>) -> Result<Option<View<'a, B>>> {
    view.map(View::inner).transpose()
}

impl<'a> View<'a, AnyBackend> {
    pub(super) fn inner<B: Backend>(self) -> Result<View<'a, B>> {
        Ok(View {
            buffer: inner(self.buffer)?,
            layout: self.layout,
        })
    }
}

impl<'a> ViewMut<'a, AnyBackend> {
    pub(super) fn inner<B: Backend>(self) -> Result<ViewMut<'a, B>> {
        Ok(ViewMut {
            buffer: self.buffer.downcast_mut().ok_or_else(foreign)?,
            layout: self.layout,
        })
    }
}

impl<'a> Output<'a, AnyBackend> {
    pub(super) fn inner<B: Backend>(self) -> Result<Output<'a, B>> {
        Ok(Output {
            view: self.view.inner()?,
            residual: self.residual,
            gate: optional(self.gate)?,
        })
    }
}

impl<'a> Map<'a, AnyBackend> {
    pub(super) fn inner<B: Backend>(self) -> Result<Map<'a, B>> {
        Ok(Map {
            x: self.x.inner()?,
            activation: self.activation,
            factor: self.factor,
            times: optional(self.times)?,
            residual: self.residual,
        })
    }
}

impl<'a> MatrixView<'a, AnyBackend> {
    pub(super) fn inner<B: Backend>(self) -> Result<MatrixView<'a, B>> {
        Ok(MatrixView {
            rows: self.rows,
            cols: self.cols,
            precision: self.precision,
            may_use_shorts: self.may_use_shorts,
            weights: inner(self.weights)?,
            bias: optional(self.bias)?,
        })
    }
}

impl<'a> Norm<'a, AnyBackend> {
    pub(super) fn inner<B: Backend>(self) -> Result<Norm<'a, B>> {
        Ok(Norm {
            centered: self.centered,
            eps: self.eps,
            weight: optional(self.weight)?,
            scale: optional(self.scale)?,
            shift: optional(self.shift)?,
            activation: self.activation,
        })
    }
}

impl<'a> Linear<'a, AnyBackend> {
    pub(super) fn inner<B: Backend>(self) -> Result<Linear<'a, B>> {
        Ok(Linear {
            norm: self.norm.map(Norm::inner).transpose()?,
            activation: self.activation,
            gated: self.gated,
        })
    }
}

impl<'a> Rope<'a, AnyBackend> {
    pub(super) fn inner<B: Backend>(self) -> Result<Rope<'a, B>> {
        let mut rope = Rope::new(self.head_size);
        if let Some(HeadNorm { weight, eps }) = self.norm {
            rope = rope.norm(weight.inner::<B>()?, eps);
        }
        if let Some(Rotation { cos, sin, pairing }) = self.rotation {
            rope = rope.rotate(cos.inner::<B>()?, sin.inner::<B>()?, pairing);
        }
        Ok(rope)
    }
}

impl<'a> Attention<'a, AnyBackend> {
    pub(super) fn inner<B: Backend>(&self) -> Result<Attention<'a, B>> {
        Ok(Attention {
            head_size: self.head_size,
            scale: self.scale,
            causal: self.causal,
            precision: self.precision,
            may_use_shorts: self.may_use_shorts,
            bias: optional(self.bias)?,
            sequences: self.sequences.clone(),
        })
    }
}

impl<'a> ConvPass<'a, AnyBackend> {
    pub(super) fn inner<B: Backend>(self) -> Result<ConvPass<'a, B>> {
        Ok(ConvPass {
            size: self.size,
            window: self.window,
            weights: inner(self.weights)?,
            bias: optional(self.bias)?,
        })
    }
}

impl<'a> GroupNorm<'a, AnyBackend> {
    pub(super) fn inner<B: Backend>(self) -> Result<GroupNorm<'a, B>> {
        Ok(GroupNorm {
            groups: self.groups,
            eps: self.eps,
            weight: self.weight.inner()?,
            bias: self.bias.inner()?,
            activation: self.activation,
        })
    }
}
