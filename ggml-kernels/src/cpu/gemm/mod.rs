//! The cache-blocked matmul behind linear layers and convolutions.
//!
//! The output is cut into *blocks* of about a thousand rows by a few hundred columns, one task
//! each. A task walks along the depth of the matmul. At each step it decodes that slice of its
//! columns' weights into panels, which then stay in the core's L2 cache while all of the block's
//! rows pass by them. So a weight is decoded once for a thousand uses, no decoded matrix ever
//! exists, and threads never wait for each other. Each sum is taken in the same order however the
//! output is cut, which makes results independent of the number of threads.

mod block;
mod blocking;
mod floats;
mod integers;
mod weight_rows;

pub use block::{Block, Finish};
pub use blocking::Blocking;
pub use floats::FEW_ROWS;
pub use weight_rows::{Line, STEP, WeightRows};
