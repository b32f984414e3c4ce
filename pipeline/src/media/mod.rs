//! Pictures in, images and video out, the record in a file, and writes that leave no half of one.

pub(crate) mod alpha;
pub(crate) mod aside;
mod cmyk;
pub(crate) mod colour;
mod decode;
mod decoded;
pub(crate) mod fit;
mod format;
pub(crate) mod hash;
mod margins;
pub(crate) mod mask;
pub(crate) mod mp4;
pub(crate) mod outpaint;
pub(crate) mod paste;
mod picture;
pub(crate) mod png;
mod png_colour;
mod preview;
pub(crate) mod raster;
pub(crate) mod record;
pub(crate) mod reference;
mod size;
pub(crate) mod still;
#[cfg(test)]
mod tests;
pub(crate) mod writes;

pub use format::FileFormat;
pub use margins::Margins;
pub use mask::MaskMode;
pub use picture::Picture;
pub use preview::Preview;
pub(crate) use size::{Rect, Size};
pub use writes::{OutputGuard, check_writable, stop_writing};
