//! Linear layers: the input is normalized and quantized once, then each block of the output is
//! summed and finished.

mod blocks;
mod inputs;
mod layer;
mod low_rank;
mod plan;

pub use layer::Layer;
pub use plan::{Plan, Shape};
