//! Which device runs the models, and how much of its memory may be used.

use std::fmt;
use std::str::FromStr;

use ggml_kernels::Precision;

use crate::error::refuse_setting;
use crate::{Error, Result};

/// Where to compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first NVIDIA GPU that can be used, or else the best GPU of any make, or else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The NVIDIA GPU of this number.
    Cuda(usize),
    /// The adapter of this number, through Vulkan, Metal or DirectX 12. The best is 0.
    Wgpu(usize),
}

/// Reads `auto`, `cpu`, `cuda`, `cuda:N`, `wgpu` or `wgpu:N`.
impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, ordinal) = text.split_once(':').unwrap_or((text, "0"));
        match (name, ordinal.parse()) {
            _ if text == "auto" => Ok(Self::Auto),
            _ if text == "cpu" => Ok(Self::Cpu),
            ("cuda", Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
            ("wgpu", Ok(ordinal)) => Ok(Self::Wgpu(ordinal)),
            _ => refuse_setting!(
                "device",
                "the device must be auto, cpu, cuda, cuda:N, wgpu or wgpu:N"
            ),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(0) => f.write_str("cuda"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Wgpu(0) => f.write_str("wgpu"),
            Self::Wgpu(ordinal) => write!(f, "wgpu:{ordinal}"),
        }
    }
}

/// How a pipeline uses the machine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Where to compute.
    pub device: Device,
    /// How the transformer's main blocks are multiplied. Everything else is always exact. The
    /// default is `Fast` for a transformer that is stored as INT8 ConvRot, and else `Exact`.
    pub precision: Option<Precision>,
    /// A limit in bytes on ggdit's own allocations on the device. Free memory is a limit in any
    /// case.
    pub max_memory: Option<u64>,
    /// Whether `max_memory`, on the CPU, is for the whole process: the program, its tokenizers and
    /// the pictures too. Mapped weights still do not count.
    pub limits_process: bool,
    /// The CPU's threads. The default is one a core.
    pub threads: Option<usize>,
}
