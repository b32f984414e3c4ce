//! ggml's block formats, and fused CPU and GPU kernels that compute on them.
//!
//! - [`Format`] decodes bytes to the same floats as ggml, and encodes the common types.
//! - [`Packed`] is a matrix of such bytes, which may be a file's mapping.
//! - [`Backend`] multiplies by it, and has the norms, attention and convolutions of a diffusion model. Code that is generic
//!   over it runs on [`Cpu`], on `Cuda`, on `Wgpu`, and on [`DryRun`], which only counts memory and arithmetic. [`AnyBackend`] is
//!   any one of them.
//!
//! ```
//! use ggml_kernels::{Backend, Cpu, Element, Format, Linear, Packed, Result, Role};
//!
//! /// `x · weightsᵀ` for one row, on any device.
//! fn multiply(backend: &impl Backend, x: &[f32], weights: Packed) -> Result<Vec<f32>> {
//!     let matrix = backend.matrix(&[weights], None, Role::Block)?;
//!     let x = backend.upload(x, 1, x.len(), Element::Activation)?;
//!     backend.download(&backend.linear(&x, &matrix, Linear::plain())?)
//! }
//!
//! // One Q8_0 block, as a GGUF stores it: the scale 0.5 as an f16, then 32 codes.
//! let bytes: Vec<u8> = [0x00, 0x38].into_iter().chain(0..32).collect();
//! let mut values = [0.0; 32];
//! Format::Q8_0.decode(&bytes, &mut values)?;
//! assert_eq!(values[..3], [0.0, 0.5, 1.0]);
//!
//! let weights = Packed::new(Format::Q8_0, 1, 32, bytes)?;
//! // Or `&Cuda::new(0)?`.
//! assert_eq!(multiply(&Cpu::new()?, &[1.0; 32], weights)?, [248.0]);
//! # Ok::<(), ggml_kernels::Error>(())
//! ```
//!
//! The `cuda` feature, on by default, needs no toolkit to build and only NVIDIA's driver to run. The `wgpu` feature, also
//! on by default, runs on any GPU through Vulkan, Metal or DirectX 12.

mod any;
mod backend;
mod balance;
mod benchmark;
mod cancel;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod cuda_plan;
mod dry_run;
mod error;
mod format;
mod gpu;
mod gpu_setup;
mod memory;
mod noise;
mod packed;
mod resample;
#[cfg(feature = "wgpu")]
mod wgpu;

#[cfg(feature = "wgpu")]
pub use self::wgpu::{AdapterInfo, AdapterKind, Wgpu};
pub use any::AnyBackend;
pub use backend::{
    Activation, Adapter, Attention, Backend, Conv, Download, Element, Filter, Gains, GroupNorm,
    Linear, Matrix, Norm, Output, Pairing, Precision, Role, Rope, Size, SquaredLengths, Tensor,
    View, ViewMut,
};
pub use benchmark::{Benchmark, Prepared, Timing};
pub use cancel::Cancel;
pub use cpu::{Cpu, InstructionSet};
#[cfg(feature = "cuda")]
pub use cuda::{Borrowed, BorrowedMut, Cuda, GpuInfo};
/// The release of cudarc whose buffers [`Cuda::borrow`] takes.
#[cfg(feature = "cuda")]
pub use cudarc;
pub use dry_run::DryRun;
pub use error::{Error, Result};
pub use format::{Format, FormatError};
pub use gpu::profile::KernelTime;
pub use gpu_setup::options::GpuOptions;
pub use gpu_setup::tune::Trial;
pub use gpu_setup::verdicts::Verdict;
pub use memory::Memory;
pub use packed::{BlockScales, Codebook, NestedScales, Packed, SharedBytes};
pub use resample::{ResampleFilter, Resampler};
