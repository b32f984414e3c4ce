//! The ways to reach a GPU.

use ggml_kernels::{DryRun, Error::NoDevice, GpuOptions, Result};

use super::driver::Driver;
use crate::runtime::options::Device;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    Cuda,
    Wgpu,
}

impl Api {
    /// In the order that [`Device::Auto`] tries them.
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Wgpu];

    /// The way to `device` and its number there, if it is a GPU.
    pub fn of(device: Device) -> Option<(Self, usize)> {
        match device {
            Device::Auto | Device::Cpu => None,
            Device::Cuda(ordinal) => Some((Self::Cuda, ordinal)),
            Device::Wgpu(ordinal) => Some((Self::Wgpu, ordinal)),
        }
    }

    pub fn device(self, ordinal: usize) -> Device {
        match self {
            Self::Cuda => Device::Cuda(ordinal),
            Self::Wgpu => Device::Wgpu(ordinal),
        }
    }

    /// That of its devices, of its feature and of its folder.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
        }
    }

    pub fn driver(self) -> Result<&'static dyn Driver> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(&super::cuda::CudaDriver),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Ok(&super::wgpu::WgpuDriver),
            #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
            _ => Err(self.not_built()),
        }
    }

    /// A dry run on a typical card, which need not be there.
    pub fn dry_run(self) -> Result<DryRun> {
        match self {
            Self::Cuda => Ok(DryRun::cuda()),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Ok(DryRun::wgpu()),
            #[cfg(not(feature = "wgpu"))]
            Self::Wgpu => Err(self.not_built()),
        }
    }

    #[cfg_attr(all(feature = "cuda", feature = "wgpu"), expect(dead_code))]
    fn not_built(self) -> ggml_kernels::Error {
        NoDevice(format!("this build lacks the `{}` feature", self.name()))
    }

    /// The user's settings, with verdicts and tuned settings in a folder of the store.
    pub fn options(self) -> Result<GpuOptions> {
        let options = GpuOptions::from_env(self.driver()?.variable());
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        if let Some(home) = crate::home::folder() {
            return Ok(options.remembering_in(home.join(self.name())));
        }
        Ok(options)
    }
}
