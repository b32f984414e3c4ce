//! From the decoded canvas to the output: cropped, and after inpainting pasted into the picture.

use ggml_kernels::Cancel;
use image::{DynamicImage, GrayImage, RgbImage};

use super::alpha;
use super::fit::{self, Framing, PICTURE_FILTER, mix};
use super::picture::Picture;
use super::raster::{self, PIECE};
use super::size::{Rect, Size};
use crate::Result;

/// An output's pixels, as [`Image`](crate::Image) has them.
pub(crate) struct Finished {
    pub pixels: Vec<u8>,
    pub alpha: Option<Vec<u8>>,
    pub icc_profile: Option<Vec<u8>>,
}

/// The picture that is inpainted.
pub(crate) struct Backdrop<'a> {
    pub picture: &'a Picture,
    /// Whether its alpha is its own, and not only the mask.
    pub has_alpha: bool,
    /// See [`Framing::window_mask`].
    pub mask: &'a GrayImage,
}

/// Leaves the `part` of each frame of `size`, whose pixels have so many `channels`.
fn crop(
    mut frames: Vec<u8>,
    channels: usize,
    size: Size,
    part: Rect,
    cancel: &Cancel,
) -> Result<Vec<u8>> {
    if part.size == size {
        return Ok(frames);
    }
    let row_bytes = channels * part.size.width;
    let mut kept = 0;
    for frame in 0..frames.len() / (channels * size.area()) {
        cancel.check()?;
        for row in part.top..part.top + part.size.height {
            let start = channels * ((frame * size.height + row) * size.width + part.left);
            frames.copy_within(start..start + row_bytes, kept);
            kept += row_bytes;
        }
    }
    frames.truncate(kept);
    Ok(frames)
}

impl Backdrop<'_> {
    /// The picture with the sRGB pixels that were `painted` in its window. Where the mask is 0, it
    /// keeps its own values, in its own colour space.
    pub fn paste(&self, painted: Finished, framing: &Framing, cancel: &Cancel) -> Result<Finished> {
        let window = framing.window;
        let mut new = painted.resized(framing.painted.size, window.size, cancel)?;

        let contents = self.picture.contents()?;
        let part = fit::covering(contents.size(), framing.output);
        let mut output = Finished::of(
            &contents.pixels,
            self.has_alpha,
            part,
            framing.output,
            cancel,
        )?;
        match &contents.profile {
            Some(profile) if profile.can_hold_srgb() => {
                output.icc_profile = Some(profile.icc.clone());
                self.picture.convert_from_srgb(&mut new.pixels, cancel)?;
            }
            _ => self.picture.convert_to_srgb(&mut output.pixels, cancel)?,
        }

        if new.alpha.is_some() && output.alpha.is_none() {
            output.alpha = Some(vec![255; framing.output.area()]);
        }
        for (y, shares) in self.mask.chunks_exact(window.size.width).enumerate() {
            cancel.check()?;
            let in_output = (window.top + y) * framing.output.width + window.left;
            let in_window = y * window.size.width;
            for (x, &share) in shares.iter().enumerate() {
                if share > 0 {
                    output.paint(in_output + x, new.pixel(in_window + x), share);
                }
            }
        }
        if let Some(alpha) = &output.alpha
            && alpha::count_below(alpha, u8::MAX, cancel)? == 0
        {
            output.alpha = None;
        }
        Ok(output)
    }
}

/// Gives the `pixels` that were painted from `picture`, at `size` and over white, its transparency
/// back. Returns their alpha, unless it has none.
pub(crate) fn restore_alpha(
    pixels: &mut [u8],
    size: Size,
    picture: &Picture,
    cancel: &Cancel,
) -> Result<Option<Vec<u8>>> {
    let contents = picture.contents()?;
    if !contents.pixels.color().has_alpha() {
        return Ok(None);
    }
    let alpha_of = |part| -> Result<GrayImage> {
        raster::converted(&contents.pixels, part, cancel, |[.., alpha]| [alpha])
    };
    let whole = Rect::whole(contents.size());
    if alpha::count_below(&alpha_of(whole)?, u8::MAX, cancel)? == 0 {
        return Ok(None);
    }
    let part = fit::covering(contents.size(), size);
    let alpha = raster::resized(alpha_of(part)?, size, PICTURE_FILTER, cancel)?.into_raw();
    let (pixels, _) = pixels.as_chunks_mut::<3>();
    for (pixels, alpha) in pixels.chunks_mut(PIECE).zip(alpha.chunks(PIECE)) {
        cancel.check()?;
        for (pixel, &alpha) in pixels.iter_mut().zip(alpha) {
            *pixel = pixel.map(|value| 255 - ratio(255 - value, alpha));
        }
    }
    Ok(Some(alpha))
}

impl Finished {
    /// The painted part of the `decoded` canvas, whose pixels have so many `channels`.
    pub fn cropped(
        decoded: Vec<u8>,
        channels: usize,
        framing: &Framing,
        cancel: &Cancel,
    ) -> Result<Self> {
        let painted = crop(decoded, channels, framing.canvas, framing.painted, cancel)?;
        let (pixels, alpha) = alpha::separate(painted, channels, cancel)?;
        Ok(Self::new(pixels, alpha))
    }

    /// The `part` of `picture` at `size`, with its alpha only if it `has_alpha`.
    fn of(
        picture: &DynamicImage,
        has_alpha: bool,
        part: Rect,
        size: Size,
        cancel: &Cancel,
    ) -> Result<Self> {
        if has_alpha {
            let scaled = alpha::scaled(picture, part, size, cancel)?;
            let (pixels, alpha) = alpha::split(&scaled, cancel)?;
            return Ok(Self::new(pixels, Some(alpha)));
        }
        let cropped: RgbImage = raster::converted(picture, part, cancel, raster::colour)?;
        let scaled = raster::resized(cropped, size, PICTURE_FILTER, cancel)?;
        Ok(Self::new(scaled.into_raw(), None))
    }

    fn new(pixels: Vec<u8>, alpha: Option<Vec<u8>>) -> Self {
        Self {
            pixels,
            alpha,
            icc_profile: None,
        }
    }

    /// From its `own` size to `size`.
    fn resized(self, own: Size, size: Size, cancel: &Cancel) -> Result<Self> {
        if own == size {
            return Ok(self);
        }
        let picture = alpha::joined(&self.pixels, self.alpha.as_deref(), own, cancel)?;
        Self::of(
            &picture,
            self.alpha.is_some(),
            Rect::whole(own),
            size,
            cancel,
        )
    }

    fn pixel(&self, index: usize) -> [u8; 4] {
        let [r, g, b] = self.pixels.as_chunks().0[index];
        let alpha = self.alpha.as_ref().map_or(255, |alpha| alpha[index]);
        [r, g, b, alpha]
    }

    /// Replaces `share` of the pixel at `index` with `new`.
    fn paint(&mut self, index: usize, new: [u8; 4], mut share: u8) {
        let [new @ .., new_alpha] = new;
        if let Some(alpha) = &mut self.alpha {
            alpha[index] = mix(alpha[index], new_alpha, share);
            // The less there was to see of a colour, the less it counts.
            share = ratio(mix(0, new_alpha, share), alpha[index]);
        }
        let old = &mut self.pixels.as_chunks_mut().0[index];
        if share == u8::MAX {
            *old = new;
            return;
        }
        for (old, new) in old.iter_mut().zip(new) {
            *old = mix(*old, new, share);
        }
    }
}

/// `part / whole`, where 255 stands for 1.
fn ratio(part: u8, whole: u8) -> u8 {
    (255.0 * f32::from(part) / f32::from(whole.max(1))).round() as u8
}
