//! Development tasks, run as `cargo xtask COMMAND`.
//!
//! Each command is a module with an `Args` and a `run`. They form a library so that tests can make
//! their own fixtures.

pub mod bench;
pub mod compare;
pub mod fixtures;
#[cfg(feature = "ggml")]
pub mod ggml;
pub mod kernels;
pub mod oracle;
mod programs;
pub mod synth;
mod synthetic;
pub mod verify_headers;

pub use synthetic::{ModelFiles, families};
