//! What the GPU backends share as they run: how packed weights reach a device, their threads and their profiles.
//!
//! It builds with neither backend, because a plan for CUDA can be made on any machine.
#![cfg_attr(not(all(feature = "cuda", feature = "wgpu")), allow(dead_code))]

pub mod layout;
pub mod parts;
pub mod profile;
pub mod source;
pub mod threads;
