//! Diffusion transformers, text encoders and autoencoders over packed weights.
//!
//! Each model is written once, generic over [`ggml_kernels::Backend`], and never sees a storage
//! type or a device. Its `bind` reads the geometry from a [`Checkpoint`](checkpoint::Checkpoint)'s
//! shapes, checks every tensor by name and shape, and gives the weights to the backend, still
//! packed.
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
//! The models are written with this crate's public API alone, and yours can be too:
//!
//! | To | Use |
//! |---|---|
//! | read sizes from a file | [`geometry`] |
//! | accept its other key layouts | [`Rule`](checkpoint::Rule) |
//! | take weights by name and shape | [`bind!`] and [`Cursor`](checkpoint::Cursor) |
//! | build blocks | [`layers`] |
//! | fit a sampler | [`Transformer`](transformers::Transformer) or [`Autoencoder`](autoencoders::Autoencoder) |
//!
//! The example `own_transformer` does so from end to end.
//!
//! The backends are re-exported as [`ggml_kernels`]. The `cuda` and `wgpu` features, off by default,
//! add those for GPUs.

pub mod autoencoders;
mod bound;
pub mod checkpoint;
mod error;
pub mod geometry;
mod grid;
pub mod layers;
pub mod lora;
pub mod text_encoders;
pub mod transformers;

pub use bound::Bound;
pub use error::{Error, Result};
pub use ggml_kernels;
pub use grid::Grid;
