//! Images from GGUF diffusion transformers, on an NVIDIA GPU or the CPU.
//!
//! Open a [`Pipeline`] once and give it any number of [`Request`]s. The picture is the one that diffusers makes from the
//! same weights, prompt and seed, and its memory is [planned](Plan) before any weight is read. Nothing here prints.
//!
//! ```
//! # #[cfg(feature = "demo")] {
//! use std::ops::ControlFlow;
//!
//! use ggdit::{ModelFiles, Options, Pipeline, Request};
//!
//! let mut pipeline = Pipeline::open(&ModelFiles::demo(), &Options::default())?;
//! let mut request = Request::new("a red circle on a blue background");
//! request.seed = Some(0);
//! let image = pipeline.generate(&request, |_| ControlFlow::Continue(()))?;
//! assert_eq!(image.pixels.len(), 256 * 256 * 3);
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("circle.png");
//! image.save(path)?;
//! # }
//! # Ok::<(), ggdit::Error>(())
//! ```
//!
//! | Feature (all on by default) | Gives |
//! |---|---|
//! | `cuda` | NVIDIA GPUs, with no toolkit needed to build or to run |
//! | `demo` | `ModelFiles::demo`, a toy model of 7 MB inside the program |
//! | `store` | `ggdit::store`: starters, downloads, remote headers and the search for components |
//! | `cli` | the `ggdit` command |

mod control;
mod device;
mod edit;
mod engine;
mod error;
mod files;
mod host_memory;
mod image;
mod job;
mod latent;
mod lora;
mod model;
mod mp4;
mod noise;
mod output;
mod picture;
mod pipeline;
mod plan;
mod preview;
mod probe;
mod progress;
pub mod quantize;
mod recipes;
mod record;
mod request;
mod samplers;
mod schedule;
mod sources;
mod stages;
#[cfg(feature = "store")]
pub mod store;
mod tokenizer;
mod video;

pub use device::{Device, DeviceInfo, Options};
pub use dit_models::checkpoint::Checkpoint;
pub use error::{Error, Result};
pub use files::ModelFiles;
pub use ggml_kernels::Precision;
pub use image::{Image, Memory, Seconds};
pub use lora::Lora;
pub use model::ModelInfo;
pub use model_probe::{Identity, Need};
pub use output::check_writable;
pub use picture::Picture;
pub use pipeline::Pipeline;
pub use plan::{Plan, StagePlan};
pub use preview::Preview;
pub use probe::{Estimate, Report, probe};
pub use progress::{Event, Stage};
pub use request::{Request, Settings};
pub use samplers::Sampler;

/// A thread's result. If it panicked, so does the caller.
fn join<T>(joined: std::thread::Result<T>) -> T {
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
