//! What a request asks of a model in space and time.

use super::pictures;
use super::transformer::TransformerSource;
use crate::error::refuse_setting;
use crate::families::pictures::Canvas;
use crate::media::fit::Framing;
use crate::media::reference::ReferenceFit;
use crate::media::{Rect, Size};
use crate::request::PictureRole;
use crate::request::limits::{self, MAX_SIDE};
use crate::sampling::latent::LatentSpace;
use crate::{Margins, MaskMode, Picture, Request, Result};

/// A photograph with more than this many times the model's own area is painted at that area.
const MAX_AREA_RATIO: usize = 4;

pub(crate) struct Extent {
    pub canvas: Canvas,
    pub framing: Framing,
    /// See [`LatentSpace::upscale`].
    pub upscale: usize,
    /// See [`LatentSpace::pixel_channels`].
    pub pixel_channels: usize,
    /// `None` without a mask.
    pub mask_mode: Option<MaskMode>,
    /// `None` if the model makes only stills.
    pub frames: Option<usize>,
    pub fps: Option<u32>,
}

/// The sizes that a model works in.
#[derive(Clone, Copy)]
struct Sizes {
    usual: Size,
    /// See [`LatentSpace::size_multiple`].
    multiple: usize,
}

impl Extent {
    pub fn new(
        request: &Request,
        transformer: &TransformerSource,
        space: &LatentSpace,
    ) -> Result<Self> {
        let info = &transformer.info;
        let pictures = pictures::roles(request, &*transformer.recipe)?;
        let references = pictures::fit_references(request, &*transformer.recipe)?;

        let sizes = Sizes {
            usual: Size::new(info.width, info.height),
            multiple: space.size_multiple,
        };
        let mut mask_mode = None;
        let framing = match (&request.image, &request.mask) {
            (Some(image), Some(mask)) => {
                let mode = request
                    .mask_mode
                    .map_or_else(|| pictures::meant_mode(mask, image), Ok)?;
                mask_mode = Some(mode);
                let masked = pictures::masked_part(image, mask, mode, space)?;
                sizes.inpainting(request, image, Some(masked))?
            }
            (Some(image), None) if request.margins().is_some() => {
                sizes.inpainting(request, image, None)?
            }
            _ => match references.leading() {
                Some(fit) if request.image.is_none() => sizes.following(request, fit)?,
                _ => sizes.whole(sizes.output(request)?)?,
            },
        };
        let size = framing.canvas;

        let video = transformer.recipe.video(&pictures);
        let frames = video
            .as_ref()
            .map(|video| request.frames.unwrap_or(video.frames));
        match (frames, request.frames) {
            (Some(frames), _) => limits::check_frames(frames, space.strides.temporal, size)?,
            (None, None | Some(1)) => {}
            (None, Some(frames)) => refuse_setting!(
                "frames",
                "{} makes still images, not {frames} frames; video needs a video model",
                info.name
            ),
        }

        let grid = space.token_grid(size, frames.unwrap_or(1));
        Ok(Self {
            canvas: Canvas {
                size,
                grid,
                pictures,
                references: references.fits,
            },
            framing,
            upscale: space.upscale,
            pixel_channels: space.pixel_channels,
            mask_mode,
            frames,
            fps: video.map(|video| video.fps),
        })
    }

    /// Whether only a part of a given picture is painted, and pasted into it.
    pub fn is_pasted(&self) -> bool {
        self.canvas.has(PictureRole::Mask)
    }
}

impl Sizes {
    fn whole(self, output: Size) -> Result<Framing> {
        limits::check_size(output)?;
        Ok(Framing::whole(output, self.multiple))
    }

    /// The size that `request` says, and for the rest its picture's or the model's.
    fn output(self, request: &Request) -> Result<Size> {
        let pictures = [&request.image, &request.control_image, &request.first_frame];
        let unasked = match pictures.into_iter().flatten().next() {
            None => self.usual,
            Some(picture) => {
                let own = picture.contents()?.size();
                let scale = match asked_scale(own, request) {
                    // A video model does well only near the area that it was trained on.
                    None if request.first_frame.is_some() => self.shrinking(own),
                    None if own.area() > MAX_AREA_RATIO * self.usual.area() => self.shrinking(own),
                    scale => scale.unwrap_or(1.0),
                };
                self.in_tokens(scaled(own, scale))
            }
        };
        Ok(asked_or(request, unasked))
    }

    /// The output has the size of a fitted reference unless another is asked for. It then lies on the
    /// canvas as the reference does, so that what was mirrored out is cropped away again.
    fn following(self, request: &Request, reference: ReferenceFit) -> Result<Framing> {
        let own = reference.shown();
        let unasked = match asked_scale(own, request) {
            Some(scale) if scale != 1.0 => self.in_tokens(scaled(own, scale)),
            _ => own,
        };
        match asked_or(request, unasked) {
            output if output == own => Ok(Framing::centred(own, reference.size)),
            output => self.whole(output),
        }
    }

    /// The output has the picture's own size, with any margins, unless another is asked for. Of a
    /// large one, only the part around those and the `masked` part is painted.
    fn inpainting(
        self,
        request: &Request,
        image: &Picture,
        masked: Option<Rect>,
    ) -> Result<Framing> {
        let own = image.contents()?.size();
        let (size, repainted) = match request.margins() {
            Some(margins) => (
                extended_size(request, own, margins)?,
                margins.bounds(own, masked),
            ),
            None => match own_or_asked(request, own) {
                output if output != own => return self.whole(output),
                _ => (own, masked.unwrap_or(Rect::whole(own))),
            },
        };
        let is_large = size.area() > MAX_AREA_RATIO * self.usual.area()
            || size.width.max(size.height) > MAX_SIDE;
        if !is_large {
            return self.whole(size);
        }
        let canvas_for = |window| self.in_tokens(scaled(window, self.shrinking(window).min(1.0)));
        Ok(Framing::around(repainted, size, self.usual, canvas_for))
    }

    /// The scale that gives `size` the usual area.
    fn shrinking(self, size: Size) -> f64 {
        (self.usual.area() as f64 / size.area() as f64).sqrt()
    }

    /// `size`, rounded down to whole tokens.
    fn in_tokens(self, size: Size) -> Size {
        let side = |side: usize| (side - side % self.multiple).clamp(self.multiple, MAX_SIDE);
        Size::new(side(size.width), side(size.height))
    }
}

/// The size of a picture of the size `own` with its `margins`. No other can be asked for.
fn extended_size(request: &Request, own: Size, margins: Margins) -> Result<Size> {
    let size = margins.around(own);
    limits::check_margins(margins, size)?;
    let agrees_with = |size| asked_or(request, size) == size;
    if !agrees_with(own) && !agrees_with(size) {
        refuse_setting!(
            "outpaint",
            "outpainting keeps the image's pixels, so its {own} becomes {size}; ask for no other width or height"
        );
    }
    Ok(size)
}

/// The size `own` of a picture, or the one that is asked for. One side alone keeps its shape.
pub(super) fn own_or_asked(request: &Request, own: Size) -> Size {
    let scale = asked_scale(own, request).unwrap_or(1.0);
    asked_or(request, scaled(own, scale))
}

fn asked_or(request: &Request, unasked: Size) -> Size {
    Size::new(
        request.width.unwrap_or(unasked.width),
        request.height.unwrap_or(unasked.height),
    )
}

/// The scale that gives a picture of the size `own` the side that is asked for.
fn asked_scale(own: Size, request: &Request) -> Option<f64> {
    let across = request.width.map(|width| width as f64 / own.width as f64);
    across.or(request
        .height
        .map(|height| height as f64 / own.height as f64))
}

pub(crate) fn scaled(size: Size, scale: f64) -> Size {
    let side = |side: usize| ((side as f64 * scale).round() as usize).max(1);
    Size::new(side(size.width), side(size.height))
}
