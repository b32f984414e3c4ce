//! What this machine has, whether it computes correctly, and how quickly. Nothing here needs a download.

mod doctor;
mod gpus;
mod precisions;
mod report;
mod size;
mod speed;
mod step_model;

pub use doctor::doctor;
pub use precisions::compare_precisions;
pub use report::{Check, Comparison, DeviceReport, Finding, KernelRate, Speed, StepTime, Trial};
pub use speed::measure_speed;
