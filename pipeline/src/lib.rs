//! Images from GGUF diffusion transformers, on a GPU or the CPU.
//!
//! Open a [`Pipeline`] once and give it any number of [`Request`]s. The picture is the one that
//! diffusers makes from the same weights, prompt and seed, and its memory is [planned](Plan) before
//! any weight is read. Nothing here prints.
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
//! | `wgpu` | any GPU, through Vulkan, Metal or DirectX 12 |
//! | `demo` | `ModelFiles::demo`, a toy model of 7 MB inside the program |
//! | `store` | `ggdit::store`: starters, downloads, remote headers and the search for components |
//! | `batch` | `ggdit::batch`: prompts files, shards and the names of many images |
//! | `server` | `ggdit::server`: OpenAI's and AUTOMATIC1111's calls, and a page |
//! | `cli` | the `ggdit` command |

// Each module imports only from those before it, which a test holds.
mod message;

#[cfg(any(feature = "cuda", feature = "store", feature = "wgpu"))]
mod home;

mod stage;

mod error;

mod media;

mod request;

mod sampling;

mod families;

mod load;

mod runtime;

mod pipeline;

pub mod diagnose;

#[cfg(feature = "store")]
pub mod store;

pub mod quantize;

#[cfg(feature = "batch")]
pub mod batch;

#[cfg(feature = "server")]
pub mod server;

pub use dit_models::checkpoint::Checkpoint;
pub use error::{Error, ErrorKind, Result};
pub use ggml_kernels::{Cancel, Precision};
pub use load::{FolderEntry, ModelFiles, ModelFolders, ModelInfo};
pub use media::{
    FileFormat, Margins, MaskMode, OutputGuard, Picture, Preview, check_writable, stop_writing,
};
pub use message::{Hint, Message, StarterPart, byte_size};
pub use model_probe::{Identity, Kind, Need, Slot};
pub use pipeline::Pipeline;
pub use request::{
    Event, Image, ImageReport, Lora, LoraTarget, Memory, Request, Sampler, Scheduler, Seconds,
    Settings, parse_size,
};
pub use runtime::{Device, DeviceInfo, Estimate, Options, Plan, Report, Runtime, StagePlan, probe};
pub use stage::Stage;
