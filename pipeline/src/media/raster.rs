//! Passes over all of a picture's pixels. Each goes a row at a time, so that it can be cancelled.

use ggml_kernels::{Cancel, ResampleFilter, Resampler};
use image::{DynamicImage, ImageBuffer, Pixel};

use super::size::{Rect, Size};
use crate::Result;

/// A pass that has no rows looks at its flag after so many values or pixels.
pub(crate) const PIECE: usize = 1 << 16;

pub(super) type Buffer<P> = ImageBuffer<P, Vec<u8>>;

/// A picture of `size`. `draw` is given each row's number, and its bytes to fill.
pub(super) fn drawn<P: Pixel<Subpixel = u8>>(
    size: Size,
    cancel: &Cancel,
    draw: &mut dyn FnMut(usize, &mut [u8]),
) -> Result<Buffer<P>> {
    let mut picture = Buffer::new(size.width as u32, size.height as u32);
    let row_bytes = size.width * usize::from(P::CHANNEL_COUNT);
    for (y, row) in picture.chunks_exact_mut(row_bytes).enumerate() {
        cancel.check()?;
        draw(y, row);
    }
    Ok(picture)
}

/// The rows of a part of an 8-bit picture, in RGBA whatever its own colour type.
pub(super) struct RgbaRows<'a> {
    picture: &'a DynamicImage,
    part: Rect,
    row: Vec<[u8; 4]>,
}

impl<'a> RgbaRows<'a> {
    pub fn new(picture: &'a DynamicImage, part: Rect) -> Self {
        Self {
            picture,
            part,
            row: vec![[u8::MAX; 4]; part.size.width],
        }
    }

    /// `y` counts from the top of the part.
    pub fn get(&mut self, y: usize) -> &[[u8; 4]] {
        let channels = usize::from(self.picture.color().channel_count());
        let start = (self.part.top + y) * self.picture.width() as usize + self.part.left;
        let bytes = &self.picture.as_bytes()[channels * start..][..channels * self.row.len()];
        match channels {
            1 => map(bytes, &mut self.row, |[grey]| [grey, grey, grey, u8::MAX]),
            2 => map(bytes, &mut self.row, |[grey, alpha]| {
                [grey, grey, grey, alpha]
            }),
            3 => map(bytes, &mut self.row, |[r, g, b]| [r, g, b, u8::MAX]),
            _ => return bytes.as_chunks().0,
        }
        &self.row
    }
}

fn map<const FROM: usize, const TO: usize>(
    from: &[u8],
    to: &mut [[u8; TO]],
    convert: impl Fn([u8; FROM]) -> [u8; TO],
) {
    for (new, &old) in to.iter_mut().zip(from.as_chunks().0) {
        *new = convert(old);
    }
}

/// The `part` of `picture`, with what `convert` makes of each pixel's RGBA.
pub(super) fn converted<P: Pixel<Subpixel = u8>, const CHANNELS: usize>(
    picture: &DynamicImage,
    part: Rect,
    cancel: &Cancel,
    convert: impl Fn([u8; 4]) -> [u8; CHANNELS],
) -> Result<Buffer<P>> {
    const { assert!(CHANNELS == P::CHANNEL_COUNT as usize) };
    let mut rows = RgbaRows::new(picture, part);
    drawn(part.size, cancel, &mut |y, row| {
        map(rows.get(y).as_flattened(), row.as_chunks_mut().0, &convert);
    })
}

/// For [`converted`]: a pixel without its alpha.
pub(super) fn colour([r, g, b, _]: [u8; 4]) -> [u8; 3] {
    [r, g, b]
}

/// `picture` at `size`.
pub(super) fn resized<P: Pixel<Subpixel = u8>>(
    picture: Buffer<P>,
    size: Size,
    filter: ResampleFilter,
    cancel: &Cancel,
) -> Result<Buffer<P>> {
    let own = Size::of(&picture);
    if own == size {
        return Ok(picture);
    }
    let from = [own.width, own.height];
    let to = [size.width, size.height];
    let mut resampler = Resampler::new(&picture, from, to, filter);
    drawn(size, cancel, &mut |y, row| resampler.row(y, row))
}

/// A picture of `size` that has `picture` at `place`, and its edges repeated all around that.
pub(super) fn extended<P: Pixel<Subpixel = u8>>(
    picture: Buffer<P>,
    place: Rect,
    size: Size,
    cancel: &Cancel,
) -> Result<Buffer<P>> {
    if place.size == size {
        return Ok(picture);
    }
    let channels = usize::from(P::CHANNEL_COUNT);
    let own_row_bytes = channels * place.size.width;
    drawn(size, cancel, &mut |y, row| {
        let nearest = y.saturating_sub(place.top).min(place.size.height - 1);
        let own = &picture.as_raw()[nearest * own_row_bytes..][..own_row_bytes];
        let (left, rest) = row.split_at_mut(channels * place.left);
        let (middle, right) = rest.split_at_mut(own_row_bytes);
        fill(left, &own[..channels]);
        middle.copy_from_slice(own);
        fill(right, &own[own_row_bytes - channels..]);
    })
}

/// Repeats `pixel` through `bytes`, in copies that double.
fn fill(bytes: &mut [u8], pixel: &[u8]) {
    let Some(first) = bytes.get_mut(..pixel.len()) else {
        return;
    };
    first.copy_from_slice(pixel);
    let mut filled = pixel.len();
    while filled < bytes.len() {
        let count = filled.min(bytes.len() - filled);
        bytes.copy_within(..count, filled);
        filled += count;
    }
}

#[cfg(test)]
mod tests {
    use image::imageops::{self, FilterType};
    use image::{GrayImage, Luma, Rgb, Rgba};

    use super::*;
    use crate::Error;

    fn random<P: Pixel<Subpixel = u8>>(rng: &mut fastrand::Rng) -> Buffer<P> {
        let mut picture = Buffer::new(rng.u32(1..40), rng.u32(1..40));
        rng.fill(&mut picture);
        picture
    }

    fn assert_resized_as_by_image<P: Pixel<Subpixel = u8> + 'static>(rng: &mut fastrand::Rng) {
        for (filter, theirs) in [
            (ResampleFilter::Triangle, FilterType::Triangle),
            (ResampleFilter::Lanczos3, FilterType::Lanczos3),
        ] {
            let picture = random::<P>(rng);
            let size = Size::new(rng.usize(1..40), rng.usize(1..40));
            let expected =
                imageops::resize(&picture, size.width as u32, size.height as u32, theirs);
            let found = resized(picture, size, filter, &Cancel::new()).unwrap();
            assert_eq!(found.as_raw(), expected.as_raw(), "{filter:?} to {size}");
        }
    }

    #[test]
    fn resizing_gives_the_image_crate_s_very_pixels() {
        let rng = &mut fastrand::Rng::with_seed(0);
        for _ in 0..20 {
            assert_resized_as_by_image::<Luma<u8>>(rng);
            assert_resized_as_by_image::<Rgb<u8>>(rng);
            assert_resized_as_by_image::<Rgba<u8>>(rng);
        }
    }

    #[test]
    fn an_extended_picture_has_the_nearest_pixel_everywhere() {
        let rng = &mut fastrand::Rng::with_seed(0);
        for _ in 0..50 {
            let picture = random::<Rgb<u8>>(rng);
            let own = Size::of(&picture);
            let [left, top, right, bottom] = [(); 4].map(|()| rng.usize(..12));
            let size = Size::new(left + own.width + right, top + own.height + bottom);
            let place = Rect {
                left,
                top,
                size: own,
            };
            let found = extended(picture.clone(), place, size, &Cancel::new()).unwrap();
            for (x, y, pixel) in found.enumerate_pixels() {
                let x = x.saturating_sub(left as u32).min(picture.width() - 1);
                let y = y.saturating_sub(top as u32).min(picture.height() - 1);
                assert_eq!(*pixel, picture[(x, y)]);
            }
        }
    }

    #[test]
    fn no_row_is_drawn_after_the_flag_is_set() {
        let cancel = Cancel::new();
        let mut rows = 0;
        let outcome: Result<GrayImage> = drawn(Size::new(8, 8), &cancel, &mut |y, _| {
            rows += 1;
            if y == 2 {
                cancel.cancel();
            }
        });
        assert!(matches!(outcome, Err(Error::Cancelled)));
        assert_eq!(rows, 3);
    }
}
