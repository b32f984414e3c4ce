//! The CPU backend. Activations are F32, and weights are read from the caller's bytes, never
//! copied.
//!
//! `operations` is the way in. `simd` holds all that is particular to an instruction set, and
//! `tile` the one multiplying loop that is built from it. Only Arm's i8mm needs a `layout` and a
//! tile of its own.
//!
//! | Operation | Its way to the tile |
//! |---|---|
//! | `linear` | `gemm`, which blocks the loop for the caches. Weights come through `lanes`, or row by row through `unpack`. A large exact one is first made into cheaper matmuls, by `remainder` or `strassen` |
//! | `linear` of one token | none: `matvec` |
//! | `conv` | `winograd`, or `gemm` |
//! | `attention` | `tile_column` |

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
mod strassen;
mod sync;
mod tile;
mod tile_column;
mod unpack;
mod views;
mod weights;
mod winograd;
mod workers;

pub use device::Cpu;
pub use simd::InstructionSet;
