//! The backend's handle.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::device::adapters::AdapterInfo;
use super::device::memory::Pool;
use super::device::recorder::{Device, Recorder};
use super::plan::settings::Settings;
use crate::backend::matrix::Policy;
use crate::error::require;
use crate::gpu::profile::add_up;
use crate::{Cpu, KernelTime, Result, Verdict};

/// A GPU of any make, through Vulkan, Metal or DirectX 12. It needs only its driver. Any thread may use it.
///
/// Activations are F32, and no tensor may be larger than [`Backend::largest_buffer`](crate::Backend::largest_buffer).
#[derive(Clone)]
pub struct Wgpu {
    pub(super) device: Arc<Device>,
    pub(super) settings: Arc<Settings>,
    pub(super) policy: Policy,
    pub(super) fallbacks: Arc<[Verdict]>,
    /// It measures weights, and is made when it first has to.
    host: Arc<OnceLock<Cpu>>,
}

impl Wgpu {
    /// Opens an adapter with the best known settings for its kind, and checks nothing.
    pub(super) fn unchecked(ordinal: usize) -> Result<Self> {
        let device = Device::open(ordinal)?;
        Ok(Self {
            settings: Arc::new(Settings::new(device.context.card)),
            device: Arc::new(device),
            policy: Policy::default(),
            fallbacks: Arc::new([]),
            host: Arc::default(),
        })
    }

    pub(super) fn record(&self) -> Result<Recorder<'_>> {
        self.device.record(&self.settings, &self.policy.cancel)
    }

    pub(super) fn host(&self) -> Result<Cpu> {
        use crate::Backend;

        let cpu = match self.host.get() {
            Some(cpu) => cpu,
            None => {
                let cpu = Cpu::new()?;
                self.host.get_or_init(|| cpu)
            }
        };
        Ok(cpu.with_cancel(self.policy.cancel.clone()))
    }

    /// Fails unless memory from `pool` is this adapter's.
    pub(super) fn require_own(&self, pool: &Arc<Pool>) -> Result<()> {
        require!(
            Arc::ptr_eq(pool, &self.device.pool),
            "wgpu",
            "an operand comes from another backend"
        );
        Ok(())
    }

    /// What the driver says about this adapter.
    pub fn info(&self) -> &AdapterInfo {
        &self.device.context.info
    }

    /// The kernels that failed their check on this adapter, and what runs in their place. Tell the user of them.
    pub fn fallbacks(&self) -> &[Verdict] {
        &self.fallbacks
    }

    /// Runs `work`, and times every kernel that it launches by waiting for it. The slowest kernel comes first.
    pub fn profile<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Vec<KernelTime>)> {
        self.record()?.state.profile = Some(Vec::new());
        let outcome = work();
        let launches = self.record()?.state.profile.take();
        Ok((outcome, add_up(launches.unwrap_or_default())))
    }
}

impl fmt::Debug for Wgpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Wgpu({})", self.info().name)
    }
}
