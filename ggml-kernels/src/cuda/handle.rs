//! The backend's handle.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::device::Device;
use super::driver::gpu::GpuInfo;
use super::lookahead::Lookahead;
use super::profile::summarize;
use super::span::{Span, Target};
use crate::backend::matrix::Policy;
use crate::cuda_plan::layout::value_bytes;
use crate::cuda_plan::settings::Settings;
use crate::gpu::profile::KernelTime;
use crate::gpu::threads::lock;
use crate::gpu_setup::verdicts::Verdict;
use crate::{Output, Result, View};

/// An NVIDIA GPU of compute capability 7.5 or later. It needs a driver of release 550 or later, and no toolkit.
///
/// Any thread may use it. Using or dropping it, or what it made, leaves the GPU's primary context current on that thread.
#[derive(Clone)]
pub struct Cuda {
    pub(super) device: Device,
    pub(super) lookahead: Arc<Mutex<Lookahead>>,
    pub(super) policy: Policy,
    pub(super) fallbacks: Arc<[Verdict]>,
}

impl Cuda {
    /// Opens a GPU with the best known settings for its kind, and checks nothing.
    pub(super) fn unchecked(ordinal: usize) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let lookahead = Lookahead::new(&device.context.gpu)?;
        Ok(Self {
            device,
            lookahead: Arc::new(Mutex::new(lookahead)),
            policy: Policy::default(),
            fallbacks: Arc::new([]),
        })
    }

    /// A handle to the same device with other settings. Matrices pass between the two only if both round them alike.
    pub(super) fn using(&self, settings: Settings) -> Self {
        let mut handle = self.clone();
        handle.device.settings = Arc::new(settings);
        handle
    }

    /// Makes the calling thread's driver calls go to this GPU.
    pub(super) fn enter(&self) -> Result<&Device> {
        self.device.context.gpu.enter()?;
        Ok(&self.device)
    }

    /// What the driver says about this GPU.
    pub fn info(&self) -> &GpuInfo {
        &self.device.context.gpu.info
    }

    /// The kernels that failed their check on this GPU, and what runs in their place. Tell the user of them.
    pub fn fallbacks(&self) -> &[Verdict] {
        &self.fallbacks
    }

    /// Runs `work`, and times every kernel that it launches. The slowest kernel comes first.
    pub fn profile<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Vec<KernelTime>)> {
        *lock(&self.device.profile) = Some(Vec::new());
        let outcome = work();
        let launches = lock(&self.device.profile).take().unwrap_or_default();
        self.enter()?.context.synchronize()?;
        Ok((outcome, summarize(launches)?))
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cuda({})", self.info().name)
    }
}

impl From<View<'_, Cuda>> for Span {
    fn from(view: View<'_, Cuda>) -> Self {
        let layout = view.layout;
        let skipped_bytes = layout.offset * value_bytes(layout.element);
        Self {
            address: view.buffer.address + skipped_bytes as u64,
            rows: layout.rows,
            cols: layout.cols,
            stride: layout.stride,
            element: layout.element,
        }
    }
}

impl From<Output<'_, Cuda>> for Target {
    fn from(out: Output<'_, Cuda>) -> Self {
        Self {
            span: out.view.view().into(),
            gate: out.gate.map(Span::from),
            residual: out.residual,
        }
    }
}
