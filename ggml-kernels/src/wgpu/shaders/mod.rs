//! From the sources under `shaders/` to the WGSL of one kernel.

pub mod catalog;
pub mod preprocess;
pub mod shader;
mod sources;
#[cfg(test)]
mod translation;
