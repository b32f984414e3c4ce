//! What the GPU backends share as they are opened: options, the checks before a kernel's first use, and the tuner.
#![cfg_attr(not(all(feature = "cuda", feature = "wgpu")), allow(dead_code))]

pub mod candidate;
mod examiner;
pub mod options;
pub mod problems;
pub mod proof;
pub mod tune;
pub mod verdicts;
