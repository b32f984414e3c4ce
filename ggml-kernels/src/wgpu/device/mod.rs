//! Adapters, their memory, and the submissions that carry work to them.

pub mod adapters;
pub mod context;
pub mod download;
pub mod launch;
pub mod memory;
mod native;
mod pace;
mod pipelines;
pub mod recorder;
pub mod span;
mod stream;
mod tally;
