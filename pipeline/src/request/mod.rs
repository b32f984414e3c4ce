//! What is asked for, the same with every default filled in, the limits on both, and what comes
//! back.

mod asked;
mod events;
mod gallery;
pub(crate) mod image;
pub(crate) mod limits;
mod lora;
mod names;
pub(crate) mod prompt;
mod record;
mod sampler;
mod scheduler;
mod settings;
mod size;

pub(crate) use asked::PictureRole;
pub use asked::Request;
pub use events::Event;
pub(crate) use events::Observer;
pub use image::{Image, ImageReport, Memory, Seconds};
pub use lora::{Lora, LoraTarget};
pub use sampler::Sampler;
pub use scheduler::Scheduler;
pub use settings::Settings;
pub(crate) use settings::record_key;
pub use size::parse_size;
