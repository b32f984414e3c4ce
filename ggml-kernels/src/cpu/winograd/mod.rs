//! Convolution by Winograd's minimal filtering. See Lavin and Gray, "Fast Algorithms for
//! Convolutional Neural Networks".
//!
//! The image is cut into overlapping *patches* of 6 × 6 pixels. A patch and a filter are each
//! transformed into 36 *points*, where convolving is multiplying, and the products are transformed
//! back. That gives 4 × 4 results of a 3 × 3 window for a quarter of the multiplications, or 5 × 5
//! of a 2 × 2 window for 36%. Summed over the input channels, each point is a matmul.
//!
//! A task is a band of the image. It takes a *batch* of patches through all three stages at a time,
//! so the transformed image never leaves the caches. A patch's results do not depend on its batch,
//! and so not on the number of threads.

mod filters;
mod plan;
mod transforms;

pub use plan::Plan;
