//! The wgpu backend, for any GPU with Vulkan, Metal or DirectX 12. `docs/contributing/wgpu.md` explains its kernels,
//! whose sources are under `shaders/`.

// What runs and what it allocates, with no GPU.
mod plan;
mod shaders;

// Adapters, memory and submissions.
mod device;

// A launcher for each kind of kernel.
mod attention;
mod conv;
mod gemm;
mod linear;
mod norm;
mod panel;
mod pointwise;
mod update;
mod weights;

// The public face.
mod backend;
mod checks;
mod handle;
mod open;
mod operations;

pub use device::adapters::AdapterInfo;
pub use handle::Wgpu;
pub use plan::card::AdapterKind;
