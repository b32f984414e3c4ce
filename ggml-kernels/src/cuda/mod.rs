//! The CUDA backend. `docs/contributing/cuda.md` explains its kernels, whose sources are under `kernels/`.
//!
//! Which kernel runs on which grid is decided in `cuda_plan`. The modules here carry that out.
#![allow(unsafe_code)]

// The driver, and an open GPU.
mod device;
mod download;
mod driver;
mod launch;
mod modules;
mod profile;
mod staging;
mod upload;

// Operands, and a launcher for each kind of kernel.
mod aligned;
mod arguments;
mod attention;
mod conv;
mod gemm;
mod group_norm;
mod linear;
mod norm;
mod pointwise;
mod rope;
mod span;

// Matrices, from their packed parts to a GEMM's operand.
mod decode;
mod kept;
mod lookahead;
mod parts;
#[cfg(test)]
mod races;
mod streaming;
mod update;
mod weights;
mod workspace;

// The public face.
mod backend;
mod checks;
mod choices;
mod handle;
mod interop;
mod open;
mod operations;

pub use driver::gpu::GpuInfo;
pub use handle::Cuda;
pub use interop::{Borrowed, BorrowedMut};
