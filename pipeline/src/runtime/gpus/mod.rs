//! The GPU backends behind one interface, whichever of them this build has.

mod api;
#[cfg(feature = "cuda")]
mod cuda;
mod driver;
#[cfg(feature = "wgpu")]
mod wgpu;

pub(crate) use api::Api;
