//! Diffusion transformers, text encoders and autoencoders over packed weights.
//!
//! Each model is written once, generic over [`ggml_kernels::Backend`], and never sees a storage type or a device. Its
//! `bind` reads the geometry from a [`Checkpoint`](checkpoint::Checkpoint)'s shapes, checks every tensor by name and
//! shape, and gives the weights to the backend, still packed.
//!
//! On the dry-run backend the same code tells what a step will cost, from a file's header alone:
//!
//! ```no_run
//! use dit_models::checkpoint::Checkpoint;
//! use dit_models::transformers::{Conditioning, ErnieImage, Prompt, Transformer};
//! use dit_models::Grid;
//! use dit_models::ggml_kernels::{Backend, DryRun, Element};
//!
//! let backend = DryRun::cuda();
//! let model = ErnieImage::bind(&Checkpoint::open("ernie-image-turbo-Q4_K_M.gguf")?, &backend)?.model;
//!
//! let grid = Grid::image(64, 64);
//! let text = backend.zeros(100, model.text_width(), Element::Activation)?;
//! let denoiser = model.prepare(&backend, &Conditioning::new(grid, vec![Prompt::new(&text)]))?;
//!
//! let latent = backend.zeros(grid.tokens(), model.channels(), Element::F32)?;
//! let velocity = denoiser.velocity(latent.view(), 1.0)?;
//! println!("{velocity:?} takes {} bytes at most", backend.memory().peak);
//! # Ok::<(), dit_models::Error>(())
//! ```
//!
//! The backends are re-exported as [`ggml_kernels`]. The `cuda` feature, off by default, adds the one for NVIDIA GPUs.

pub mod autoencoders;
mod bound;
pub mod checkpoint;
mod error;
mod geometry;
mod grid;
mod layers;
pub mod lora;
mod sealed;
pub mod text_encoders;
pub mod transformers;

pub use bound::Bound;
pub use error::{Error, Result};
pub use ggml_kernels;
pub use grid::Grid;
