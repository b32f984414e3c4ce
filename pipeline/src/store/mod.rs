//! Installed models, the hub that they come from, and the search for a transformer's other files.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use ggdit::store::{Catalogue, Hub, Store};
//! use ggdit::{ModelFiles, Options, Pipeline};
//!
//! let store = Store::from_env()?;
//! let catalogue = Catalogue::builtin();
//! let starter = catalogue.get("z-image-turbo").ok_or("no such starter")?;
//! store.install(starter, &starter.components, &Hub::from_env(), |_, _| ControlFlow::Continue(()))?;
//! let pipeline = Pipeline::open(&store.files(starter, ModelFiles::default()), &Options::default())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backoff;
mod candidates;
mod checksum;
mod discovery;
mod download;
mod error;
mod folder;
mod http;
mod hub;
mod hub_settings;
mod install;
mod proxy;
mod resolve;
mod starter_files;
mod survey;
mod tokenizers;

pub use discovery::{Found, discover, discover_preview_vae};
pub use download::Progress;
pub use error::{Error, Result};
pub use folder::Store;
pub use hub::Hub;
pub use model_probe::starters::{Catalogue, Component, Starter};
pub use resolve::{Resolution, catalogue_from_env, open_header, resolve};
pub use survey::{Surveyed, survey};
