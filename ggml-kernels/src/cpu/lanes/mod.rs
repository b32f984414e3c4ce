//! Decoding a line of quantized rows at once, each in its own lane, which is a panel's layout.
//!
//! The other way into a panel is to decode each row and transpose the floats. Here the codes are
//! transposed while they are still bytes, four to a *word*. That takes a quarter of the shuffles,
//! and no float is stored before it is final. The values are those of `format`'s decoders.

mod coded;
mod decode;

pub use coded::Coded;
pub use decode::{Lanes, join};
