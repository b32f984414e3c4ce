//! Transparency: pictures that keep it on their way to a model, and what a model makes of it.

use ggml_kernels::Cancel;
use image::{DynamicImage, RgbImage, RgbaImage};

use super::fit::{Framing, PICTURE_FILTER, mix};
use super::picture::Picture;
use super::raster::{self, PIECE};
use super::size::{Rect, Size};
use crate::Result;

/// A VAE decodes an opaque picture with an alpha a little under 255. So only one in which more than
/// one pixel in [`ONE_IN`] lies below this is taken to be transparent. The figures are InvokeAI's.
const CLEARLY_TRANSPARENT: u8 = 224;
const ONE_IN: usize = 1000;

/// RGB, and one value of alpha a pixel if there is any.
pub(crate) type Separated = (Vec<u8>, Option<Vec<u8>>);

/// Decoded pixels of 3 or 4 `channels` as RGB, and their alpha if it is meant.
pub(crate) fn separate(pixels: Vec<u8>, channels: usize, cancel: &Cancel) -> Result<Separated> {
    if channels == 3 {
        return Ok((pixels, None));
    }
    let (colours, alpha) = split(&pixels, cancel)?;
    let transparent = count_below(&alpha, CLEARLY_TRANSPARENT, cancel)?;
    let is_meant = transparent * ONE_IN > alpha.len();
    Ok((colours, is_meant.then_some(alpha)))
}

/// How many values of `alpha` are less than `limit`.
pub(super) fn count_below(alpha: &[u8], limit: u8, cancel: &Cancel) -> Result<usize> {
    let mut count = 0;
    for piece in alpha.chunks(PIECE) {
        cancel.check()?;
        count += piece.iter().filter(|&&alpha| alpha < limit).count();
    }
    Ok(count)
}

/// RGBA as RGB and alpha.
pub(super) fn split(rgba: &[u8], cancel: &Cancel) -> Result<(Vec<u8>, Vec<u8>)> {
    let (pixels, _) = rgba.as_chunks::<4>();
    let mut colours = Vec::with_capacity(pixels.len());
    let mut alpha = Vec::with_capacity(pixels.len());
    for piece in pixels.chunks(PIECE) {
        cancel.check()?;
        colours.extend(piece.iter().map(|&pixel| raster::colour(pixel)));
        alpha.extend(piece.iter().map(|pixel| pixel[3]));
    }
    Ok((colours.into_flattened(), alpha))
}

/// The picture of `size` that has these RGB `colours`, and this `alpha` if there is any.
pub(crate) fn joined(
    colours: &[u8],
    alpha: Option<&[u8]>,
    size: Size,
    cancel: &Cancel,
) -> Result<DynamicImage> {
    let row_bytes = 3 * size.width;
    let colours_of = |y: usize| &colours[y * row_bytes..][..row_bytes];
    let Some(alpha) = alpha else {
        let copy = &mut |y, row: &mut [u8]| row.copy_from_slice(colours_of(y));
        let opaque: RgbImage = raster::drawn(size, cancel, copy)?;
        return Ok(opaque.into());
    };
    let picture: RgbaImage = raster::drawn(size, cancel, &mut |y, row| {
        let own = colours_of(y)
            .as_chunks()
            .0
            .iter()
            .zip(&alpha[y * size.width..]);
        for (pixel, (&[r, g, b], &alpha)) in row.as_chunks_mut().0.iter_mut().zip(own) {
            *pixel = [r, g, b, alpha];
        }
    })?;
    Ok(picture.into())
}

/// Lays the RGB `colours`, which have this `alpha`, over white.
pub(crate) fn flatten(colours: &mut [u8], alpha: &[u8]) {
    for (pixel, &alpha) in colours.chunks_exact_mut(3).zip(alpha) {
        for value in pixel {
            *value = mix(255, *value, alpha);
        }
    }
}

/// The `part` of `picture` at `size`. The colours are weighted by their alpha, as in Pillow, so that
/// hidden ones do not bleed in.
pub(super) fn scaled(
    picture: &DynamicImage,
    part: Rect,
    size: Size,
    cancel: &Cancel,
) -> Result<RgbaImage> {
    if part.size == size {
        return raster::converted(picture, part, cancel, |pixel| pixel);
    }
    let premultiplied = raster::converted(picture, part, cancel, |pixel| {
        let [r, g, b, alpha] = pixel;
        if alpha == u8::MAX {
            return pixel;
        }
        [mix(0, r, alpha), mix(0, g, alpha), mix(0, b, alpha), alpha]
    })?;
    let mut scaled: RgbaImage = raster::resized(premultiplied, size, PICTURE_FILTER, cancel)?;
    for piece in scaled.as_chunks_mut::<4>().0.chunks_mut(PIECE) {
        cancel.check()?;
        for [colour @ .., alpha] in piece {
            if !matches!(*alpha, 0 | 255) {
                let straight = |value| (255 * u32::from(value) / u32::from(*alpha)).min(255) as u8;
                *colour = colour.map(straight);
            }
        }
    }
    Ok(scaled)
}

/// The `part` of `picture` at `size`, in sRGB, with its alpha.
pub(super) fn fitted(
    picture: &Picture,
    part: Rect,
    size: Size,
    cancel: &Cancel,
) -> Result<RgbaImage> {
    let contents = picture.contents()?;
    let fitted = scaled(&contents.pixels, part, size, cancel)?;
    if contents.profile.is_none() {
        return Ok(fitted);
    }
    let (mut colours, alpha) = split(&fitted, cancel)?;
    drop(fitted);
    picture.convert_to_srgb(&mut colours, cancel)?;
    Ok(joined(&colours, Some(&alpha), size, cancel)?.into_rgba8())
}

impl Framing {
    /// [`Self::picture`] for a VAE that takes alpha.
    pub fn picture_with_alpha(&self, picture: &Picture, cancel: &Cancel) -> Result<RgbaImage> {
        let part = self.window_in(picture.contents()?.size());
        self.padded(fitted(picture, part, self.painted.size, cancel)?, cancel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alpha_a_little_under_255_and_a_few_stray_pixels_are_opaque() {
        let picture = |strays: usize| {
            let mut pixels = [10, 20, 30, 250].repeat(2000 - strays);
            pixels.extend([10, 20, 30, 0].repeat(strays));
            separate(pixels, 4, &Cancel::new()).unwrap()
        };
        assert_eq!(picture(2), ([10, 20, 30].repeat(2000), None));
        let (colours, alpha) = picture(3);
        assert_eq!(colours, [10, 20, 30].repeat(2000));
        assert_eq!(alpha.unwrap()[1996..], [250, 0, 0, 0]);
    }
}
