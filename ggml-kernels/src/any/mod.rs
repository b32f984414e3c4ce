//! One type for every backend, so that a model is compiled once and its device chosen at run time.

mod dispatch;
mod operands;

#[cfg(feature = "cuda")]
use crate::Cuda;
#[cfg(feature = "wgpu")]
use crate::Wgpu;
use crate::{Cpu, DryRun};

/// A backend that is chosen at run time. It gives the results of the one inside it.
///
/// Generic code is compiled once for each backend that it is used with. A program that offers
/// several can use this one instead, at the price of a `match` for each coarse operation.
///
/// ```
/// use ggml_kernels::{AnyBackend, Backend, Cpu, DryRun, Element};
///
/// for backend in [AnyBackend::from(Cpu::new()?), DryRun::cpu().into()] {
///     let _zeros = backend.zeros(16, 64, Element::F32)?;
///     assert!(backend.memory().in_use >= 16 * 64 * 4);
/// }
/// # Ok::<(), ggml_kernels::Error>(())
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub enum AnyBackend {
    /// The CPU.
    Cpu(Cpu),
    /// An NVIDIA GPU.
    #[cfg(feature = "cuda")]
    Cuda(Cuda),
    /// Any GPU.
    #[cfg(feature = "wgpu")]
    Wgpu(Wgpu),
    /// No device.
    DryRun(DryRun),
}

impl From<Cpu> for AnyBackend {
    fn from(backend: Cpu) -> Self {
        Self::Cpu(backend)
    }
}

#[cfg(feature = "cuda")]
impl From<Cuda> for AnyBackend {
    fn from(backend: Cuda) -> Self {
        Self::Cuda(backend)
    }
}

#[cfg(feature = "wgpu")]
impl From<Wgpu> for AnyBackend {
    fn from(backend: Wgpu) -> Self {
        Self::Wgpu(backend)
    }
}

impl From<DryRun> for AnyBackend {
    fn from(backend: DryRun) -> Self {
        Self::DryRun(backend)
    }
}
