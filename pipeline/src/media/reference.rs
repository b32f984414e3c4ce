//! Fits a reference, a picture that a model edits from, to whole tokens.

use ggml_kernels::Cancel;
use image::{DynamicImage, RgbImage, RgbaImage};

use super::picture::Picture;
use super::size::{Rect, Size};
use super::{alpha, fit, raster};
use crate::Result;

/// The two sizes that a reference passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ReferenceFit {
    /// What the whole picture is resampled to.
    pub scaled: Size,
    /// What that is then cropped or mirrored out to, about its centre. It is a whole number of tokens.
    pub size: Size,
}

impl ReferenceFit {
    /// A picture of the size `own`, shrunk if it has more than `side`² pixels, and cropped to a
    /// `multiple` each way.
    pub fn cropped(own: Size, side: usize, multiple: usize) -> Self {
        let scale = ((side * side) as f64 / own.area() as f64).sqrt().min(1.0);
        let shrunk = |side: usize| (side as f64 * scale) as usize;
        let whole = |side: usize| side - side % multiple;
        let scaled = Size::new(shrunk(own.width), shrunk(own.height));
        Self {
            scaled,
            size: Size::new(whole(scaled.width), whole(scaled.height)),
        }
    }

    /// The part of [`Self::size`] that is the picture, and not its mirror image.
    pub fn shown(self) -> Size {
        Size::new(
            self.scaled.width.min(self.size.width),
            self.scaled.height.min(self.size.height),
        )
    }

    /// `picture` at [`Self::size`], in sRGB.
    pub fn apply(self, picture: &Picture, cancel: &Cancel) -> Result<RgbaImage> {
        let whole = Rect::whole(picture.contents()?.size());
        let scaled = alpha::fitted(picture, whole, self.scaled, cancel)?;
        let is_sliver = self.scaled.width.min(self.scaled.height) <= SLIVER;
        let width = self.size.width as u32;
        let height = self.size.height as u32;
        let (pixels, _) = scaled.as_chunks::<4>();
        raster::drawn(self.size, cancel, &mut |y, row| {
            let own_y = source_of(y as u32, height, scaled.height(), is_sliver);
            let own = &pixels[own_y as usize * self.scaled.width..];
            for (x, pixel) in (0..).zip(row.as_chunks_mut().0) {
                *pixel = own[source_of(x, width, scaled.width(), is_sliver) as usize];
            }
        })
    }

    /// The most that fitting a picture of the size `own` holds at once, beside its result.
    pub fn scratch_bytes(self, own: Size) -> usize {
        // A copy of the picture, and what it is scaled to with and without its alpha.
        4 * own.area() + 7 * self.size.area()
    }
}

/// `picture`, laid over white.
pub(crate) fn over_white(picture: &DynamicImage, cancel: &Cancel) -> Result<RgbImage> {
    let whole = Rect::whole(Size::of(picture));
    raster::converted(picture, whole, cancel, fit::over_white)
}

/// A picture with a side of at most this many pixels is mirrored with its edge, as in diffusers.
const SLIVER: usize = 16;

/// Which of a line's `own` pixels lies `at` a place of the `len` that have the same centre.
fn source_of(at: u32, len: u32, own: u32, repeats_edge: bool) -> u32 {
    if own >= len {
        return at + (own - len) / 2;
    }
    let edge = u32::from(repeats_edge);
    let period = 2 * (own - 1 + edge);
    let start = (len - own) / 2;
    let phase = (at + period - start % period) % period;
    if phase < own {
        phase
    } else {
        period - edge - phase
    }
}

#[cfg(test)]
mod tests {
    use image::{Rgb, Rgba};

    use super::*;

    fn line(len: u32, own: u32, repeats_edge: bool) -> Vec<u32> {
        let source = |at| source_of(at, len, own, repeats_edge);
        (0..len).map(source).collect()
    }

    #[test]
    fn lines_are_cropped_as_by_pillow_and_mirrored_as_by_numpy() {
        assert_eq!(line(2, 5, false), [1, 2]);
        assert_eq!(line(7, 4, false), [1, 0, 1, 2, 3, 2, 1]);
        assert_eq!(line(11, 3, false), [0, 1, 2, 1, 0, 1, 2, 1, 0, 1, 2]);
        assert_eq!(line(11, 3, true), [2, 2, 1, 0, 0, 1, 2, 2, 1, 0, 0]);
        assert_eq!(line(3, 1, true), [0, 0, 0]);
    }

    #[test]
    fn a_photograph_is_shrunk_and_a_small_picture_only_cropped() {
        let photograph = ReferenceFit::cropped(Size::new(4032, 3024), 1024, 16);
        assert_eq!(photograph.scaled, Size::new(1182, 886));
        assert_eq!(photograph.size, Size::new(1168, 880));
        let small = ReferenceFit::cropped(Size::new(107, 70), 1024, 16);
        assert_eq!(small.scaled, Size::new(107, 70));
        assert_eq!(small.size, Size::new(96, 64));
    }

    #[test]
    fn hidden_colours_do_not_bleed_in() {
        let red_beside_hidden_green = RgbaImage::from_fn(64, 64, |x, _| match x {
            ..31 => Rgba([255, 0, 0, 255]),
            _ => Rgba([0, 255, 0, 0]),
        });
        let mut file = std::io::Cursor::new(Vec::new());
        red_beside_hidden_green
            .write_to(&mut file, image::ImageFormat::Png)
            .unwrap();
        let picture = Picture::from_bytes("cut-out", file.get_ref()).unwrap();
        let fit = ReferenceFit::cropped(Size::new(64, 64), 32, 16);
        let fitted = fit.apply(&picture, &Cancel::new()).unwrap();
        assert!(fitted.pixels().all(|pixel| pixel[1] == 0));
        let flat = over_white(&fitted.into(), &Cancel::new()).unwrap();
        assert_eq!(flat[(31, 0)], Rgb([255; 3]));
    }
}
