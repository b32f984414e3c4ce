//! What the GPU backends share: how packed weights reach a device, the checks before a kernel's first use, and the tuner.
//!
//! It builds with neither backend, because a plan for CUDA can be made on any machine.
#![cfg_attr(not(all(feature = "cuda", feature = "wgpu")), allow(dead_code))]

pub mod candidate;
mod examiner;
pub mod layout;
pub mod options;
pub mod parts;
pub mod problems;
pub mod profile;
pub mod proof;
pub mod source;
pub mod threads;
pub mod tune;
pub mod verdicts;
