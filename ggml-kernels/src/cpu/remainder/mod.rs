//! A K-quant's matmul in integers, to the accuracy of F32, with three quarters of its instructions.
//!
//! Within a superblock, a weight is `unit · integer + offset`. The integer fits 16 bits, and the
//! offset is the same for a group of 32. So only the inputs have to be rounded, and what that
//! leaves of them is so small that 8 bits do for it:
//!
//! ```text
//!                                                                              of F32's time
//! inputs · weights = rounded · integers · unit     in 16 bits, with no error   1/2
//!                  + (sums of rounded) · offsets   in F32, once for a group    1/32
//!                  + remainder · weights           in 8 bits, as in `fast`     1/4
//! ```
//!
//! The remainder is about 10⁻⁴ of the inputs or less, and its matmul errs by a hundredth.

mod inputs;
mod plan;
mod weights;

pub use plan::Remainder;
pub use weights::KQuants;
