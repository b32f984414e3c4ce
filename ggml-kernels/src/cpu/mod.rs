//! The CPU backend. Activations are F32, and weights are read from the caller's bytes, never
//! copied.
//!
//! `simd` holds all that is particular to an instruction set, and `tile` the one multiplying loop
//! that is built from it. `gemm` blocks that loop for the caches on behalf of `linear` and `conv`;
//! `attention` and `winograd` drive it directly. `strassen` makes a large `linear` out of smaller
//! matmuls. A single token has no use for tiles, and goes to `matvec`. Only Arm's i8mm needs a
//! `layout` and a tile of its own. `operations` is the way in.

mod adapters;
mod attention;
mod boosts;
mod buffer;
mod codes;
mod columns;
mod conv;
mod device;
mod footprint;
mod gemm;
mod lanes;
mod layout;
mod linear;
mod math;
mod matvec;
mod merge;
mod norm;
mod operations;
#[cfg(target_arch = "aarch64")]
mod pair_tile;
mod quantize;
mod remainder;
mod rows;
mod shorts;
mod simd;
mod softmax;
mod stack;
mod strassen;
mod sync;
mod tile;
mod unpack;
mod views;
mod weights;
mod winograd;
mod workers;

pub use device::Cpu;
pub use simd::InstructionSet;
