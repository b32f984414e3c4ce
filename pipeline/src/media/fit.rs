//! Fits a picture or a mask to the canvas that the model paints, without distorting it.

use ggml_kernels::{Cancel, ResampleFilter};
use gguf_format::printable;
use image::{DynamicImage, GrayImage, Pixel, RgbImage};

use super::mask::{MaskMode, REPAINTED};
use super::picture::Picture;
use super::raster::{self, Buffer, PIECE};
use super::size::{Rect, Size};
use crate::Result;

/// A picture that is at most this much wider and higher than the output is cropped, which keeps its
/// pixels as they are.
const CROP_ONLY: usize = 31;
/// This filter never overshoots, so black stays black.
const MASK_FILTER: ResampleFilter = ResampleFilter::Triangle;
pub(super) const PICTURE_FILTER: ResampleFilter = ResampleFilter::Lanczos3;

/// How the model's canvas lies over the output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Framing {
    pub output: Size,
    /// The part of the output that is painted.
    pub window: Rect,
    /// Where that part lies on the canvas. The rest of the canvas is cropped away.
    pub painted: Rect,
    /// A whole number of tokens.
    pub canvas: Size,
}

impl Framing {
    /// All of `output`, in the middle of the next canvas whose sides are a `multiple`.
    pub fn whole(output: Size, multiple: usize) -> Self {
        let canvas = Size::new(
            output.width.next_multiple_of(multiple),
            output.height.next_multiple_of(multiple),
        );
        Self::centred(output, canvas)
    }

    /// All of `output`, in the middle of `canvas`.
    pub fn centred(output: Size, canvas: Size) -> Self {
        Self {
            output,
            window: Rect::whole(output),
            painted: Rect::centred(output, canvas),
            canvas,
        }
    }

    /// Only the `masked` part of `output` and its surroundings, which are at least the model's `usual`
    /// size. `canvas_for` gives the canvas on which a window of some size is painted.
    pub fn around(
        masked: Rect,
        output: Size,
        usual: Size,
        canvas_for: impl Fn(Size) -> Size,
    ) -> Self {
        let margin = masked.size.width.max(masked.size.height) / 4;
        let span = |start: usize, len: usize, least: usize, most: usize| {
            let wider = (len + 2 * margin).max(least).min(most);
            let start = (start + len / 2).saturating_sub(wider / 2);
            (start.min(most - wider), wider)
        };
        let (left, width) = span(masked.left, masked.size.width, usual.width, output.width);
        let (top, height) = span(masked.top, masked.size.height, usual.height, output.height);
        let size = Size::new(width, height);
        let canvas = canvas_for(size);
        Self {
            output,
            window: Rect { left, top, size },
            painted: Rect::whole(canvas),
            canvas,
        }
    }

    /// The same, once a VAE has decoded the canvas at `upscale` times its size.
    pub fn decoded(self, upscale: usize) -> Self {
        let canvas = Size::new(upscale * self.canvas.width, upscale * self.canvas.height);
        Self {
            painted: self.painted.scaled(self.canvas, canvas),
            canvas,
            ..self
        }
    }

    /// The canvas's part of `picture`, in sRGB. If it `has_alpha`, it is laid over white.
    pub fn picture(&self, picture: &Picture, has_alpha: bool, cancel: &Cancel) -> Result<RgbImage> {
        let contents = picture.contents()?;
        let part = self.window_in(contents.size());
        let cropped = match has_alpha {
            true => raster::converted(&contents.pixels, part, cancel, over_white)?,
            false => raster::converted(&contents.pixels, part, cancel, raster::colour)?,
        };
        let mut fitted: RgbImage =
            raster::resized(cropped, self.painted.size, PICTURE_FILTER, cancel)?;
        picture.convert_to_srgb(&mut fitted, cancel)?;
        self.padded(fitted, cancel)
    }

    /// How much of each pixel of the window is repainted. `mask` is stretched over a picture of
    /// `picture_size`, and then fitted as that is.
    pub fn window_mask(
        &self,
        mask: &Picture,
        mode: MaskMode,
        picture_size: Size,
        cancel: &Cancel,
    ) -> Result<GrayImage> {
        let shares = |mask: &DynamicImage, part, mode: MaskMode, size| -> Result<GrayImage> {
            let cropped = raster::converted(mask, part, cancel, |pixel| [mode.share(pixel)])?;
            raster::resized(cropped, size, MASK_FILTER, cancel)
        };
        let mask = mask.contents()?;
        let part = self.window_in(picture_size);
        if mask.size() == picture_size {
            return shares(&mask.pixels, part, mode, self.window.size);
        }
        let stretched = shares(&mask.pixels, Rect::whole(mask.size()), mode, picture_size)?;
        shares(&stretched.into(), part, MaskMode::White, self.window.size)
    }

    /// A [`Self::window_mask`] on the canvas.
    pub fn canvas_mask(&self, mask: &GrayImage, cancel: &Cancel) -> Result<GrayImage> {
        let painted = raster::resized(mask.clone(), self.painted.size, MASK_FILTER, cancel)?;
        self.padded(painted, cancel)
    }

    /// What is done to a picture called `name` that has the size `own`, if anything.
    pub fn describe(&self, name: &str, own: Size) -> Option<String> {
        let size = self.output;
        let change = match covering(own, size).size {
            _ if own == size => return None,
            kept if kept == size => "cropped".into(),
            kept if kept == own => "scaled".into(),
            kept => format!("cropped to {kept} and scaled"),
        };
        let name = printable(name);
        Some(format!("{name} is {own}, and is {change} to {size}"))
    }

    /// The most that fitting a picture of the size `own` holds at once, beside its result.
    pub fn scratch_bytes(&self, own: Size) -> usize {
        let part = self.window_in(own).size;
        if part == self.painted.size {
            return 0;
        }
        // A copy of the part, with its alpha.
        4 * part.area()
    }

    /// Where the window lies in a picture of the size `own` that covers the output.
    pub(super) fn window_in(&self, own: Size) -> Rect {
        let kept = covering(own, self.output);
        let window = self.window.scaled(self.output, kept.size);
        Rect {
            left: kept.left + window.left,
            top: kept.top + window.top,
            size: window.size,
        }
    }

    /// Repeats the edges of `painted` until it fills the canvas.
    pub(super) fn padded<P: Pixel<Subpixel = u8>>(
        &self,
        painted: Buffer<P>,
        cancel: &Cancel,
    ) -> Result<Buffer<P>> {
        raster::extended(painted, self.painted, self.canvas, cancel)
    }
}

/// `picture`, mid-grey where `mask` repaints it.
pub(crate) fn greyed(mut picture: RgbImage, mask: &GrayImage, cancel: &Cancel) -> Result<RgbImage> {
    let (pixels, _) = picture.as_chunks_mut::<3>();
    for (pixels, shares) in pixels.chunks_mut(PIECE).zip(mask.chunks(PIECE)) {
        cancel.check()?;
        for (pixel, &share) in pixels.iter_mut().zip(shares) {
            if share >= REPAINTED {
                *pixel = [128; 3];
            }
        }
    }
    Ok(picture)
}

/// A pixel, laid over white.
pub(super) fn over_white([r, g, b, alpha]: [u8; 4]) -> [u8; 3] {
    if alpha == u8::MAX {
        return [r, g, b];
    }
    [r, g, b].map(|value| mix(255, value, alpha))
}

/// `below` at a `share` of 0, and `above` at 255.
pub(super) fn mix(below: u8, above: u8, share: u8) -> u8 {
    let sum = u32::from(below) * u32::from(255 - share) + u32::from(above) * u32::from(share);
    ((sum + 127) / 255) as u8
}

/// The middle of a picture of the size `own` that is left when it is scaled to cover `size`.
pub(super) fn covering(own: Size, size: Size) -> Rect {
    let is_near = |own: usize, side: usize| (side..=side + CROP_ONLY).contains(&own);
    if is_near(own.width, size.width) && is_near(own.height, size.height) {
        return Rect::centred(size, own);
    }
    let across = own.width as f64 / size.width as f64;
    let down = own.height as f64 / size.height as f64;
    let scaled = |side: usize| ((side as f64 * across.min(down)).round() as usize).max(1);
    Rect::centred(Size::new(scaled(size.width), scaled(size.height)), own)
}
