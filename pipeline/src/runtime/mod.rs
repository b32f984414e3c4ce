//! The device, its memory and the weights on it, and the planning and running of an image there.

mod budget;
mod cache;
mod device;
mod engine;
mod gpus;
pub(crate) mod host_memory;
mod job;
mod options;
pub(crate) mod outpaint_advice;
mod overhead;
mod plan;
mod probe;
mod resident;
mod run;
mod shape;
mod shared;
mod speed;
mod stages;
#[cfg(test)]
#[cfg(all(feature = "batch", feature = "demo"))]
mod tests;
mod weights;

pub use device::DeviceInfo;
pub(crate) use device::{free_memory, open_device};
pub(crate) use engine::joined;
pub(crate) use gpus::Api;
pub(crate) use job::Job;
pub use options::{Device, Options};
pub(crate) use plan::LastPlan;
pub use plan::{Plan, StagePlan};
pub use probe::{Estimate, Report, probe};
pub use shared::Runtime;
pub(crate) use stages::fit_images::FittedImages;
