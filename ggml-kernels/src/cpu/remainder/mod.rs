//! A K-quant's matmul in integers, about as accurate as F32, with 78% of its multiplications.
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
//! What remains of a value is at most 2⁻¹⁵ of its superblock's length, and the last matmul errs by a
//! hundredth. So a result errs by about 10⁻⁶ of the token's length times a typical weight of its row,
//! as with [Strassen's method](super::strassen), even if that row ignores the token's largest value.

mod inputs;
mod plan;
mod weights;

pub use plan::Remainder;
pub use weights::KQuants;
