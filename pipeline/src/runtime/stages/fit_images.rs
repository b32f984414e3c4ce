//! A request's pictures, fitted as its family's image inputs say.

use std::sync::Arc;

use ggml_kernels::Cancel;
use image::{DynamicImage, GrayImage};

use super::clip::Clip;
use crate::error::refuse_setting;
use crate::families::pictures::{Encoding, ImageInput, Source};
use crate::load::extent::Extent;
use crate::load::pictures::repaints_nothing;
use crate::media::fit::{self, Framing};
use crate::media::mask::REPAINTED;
use crate::media::outpaint;
use crate::media::paste::{Backdrop, Finished};
use crate::media::reference::{self, ReferenceFit};
use crate::request::PictureRole;
use crate::sampling::latent::LatentSpace;
use crate::{Margins, MaskMode, Picture, Request, Result};

#[derive(Default)]
pub(crate) struct FittedImages {
    /// One for each of the family's inputs, in their order.
    pub inputs: Vec<(ImageInput, Fitted)>,
    /// See [`Framing::window_mask`].
    window_mask: Option<GrayImage>,
    /// For outpainting, the request to inpaint the extended picture.
    extended: Option<Request>,
    /// All that went into them.
    key: Option<Key>,
}

#[derive(PartialEq)]
struct Key {
    inputs: Vec<ImageInput>,
    hashes: Vec<Option<String>>,
    references: Vec<ReferenceFit>,
    framing: Framing,
    mask_mode: Option<MaskMode>,
    margins: Option<Margins>,
    keeps_alpha: bool,
}

pub(crate) enum Fitted {
    /// For the VAE.
    Pixels(Clip),
    /// For each latent pixel, whether its first pixel is repainted.
    Mask(Vec<bool>),
}

impl Fitted {
    fn pixels(picture: impl Into<DynamicImage>) -> Self {
        Self::Pixels(Clip::still(picture))
    }
}

impl FittedImages {
    /// Makes `last` the fitted pictures of `request`, unless it is that already.
    pub fn update(
        last: &mut Arc<Self>,
        request: &Request,
        inputs: Vec<ImageInput>,
        extent: &Extent,
        space: &LatentSpace,
        cancel: &Cancel,
    ) -> Result<()> {
        let hash = |picture: &Picture| picture.hash().map(String::from);
        let key = Key {
            inputs,
            hashes: request.pictures().map(hash).collect(),
            references: extent.canvas.references.clone(),
            framing: extent.framing,
            mask_mode: extent.mask_mode,
            margins: request.margins(),
            keeps_alpha: space.pixel_channels == 4,
        };
        if last.key.as_ref() != Some(&key) {
            // The old and the new are never held together.
            *last = Arc::default();
            *last = Self::new(request, key, space, cancel)?.into();
        }
        Ok(())
    }

    fn new(request: &Request, key: Key, space: &LatentSpace, cancel: &Cancel) -> Result<Self> {
        let extend = |margins| as_inpainting(request, margins, key.mask_mode, cancel);
        let extended = key.margins.map(extend).transpose()?;
        let request = extended.as_ref().unwrap_or(request);
        let mask_mode = request.mask_mode.or(key.mask_mode);

        let mask_in = |framing: &Framing| {
            let picture_size = given(request, PictureRole::Start)?.contents()?.size();
            let mode = mask_mode.unwrap_or(MaskMode::White);
            framing.window_mask(
                given(request, PictureRole::Mask)?,
                mode,
                picture_size,
                cancel,
            )
        };
        let has_alpha = |role| role != PictureRole::Start || has_own_alpha(request, mask_mode);
        let picture_in = |framing: &Framing, role| {
            framing.picture(given(request, role)?, has_alpha(role), cancel)
        };
        let window_mask = request
            .mask
            .as_ref()
            .map(|_| mask_in(&key.framing))
            .transpose()?;

        let mut inputs = Vec::new();
        for &input in &key.inputs {
            let is_the_canvas = input.size == key.framing.canvas;
            let framing = match is_the_canvas {
                true => key.framing,
                false => Framing::whole(input.size, 1),
            };
            let canvas_mask = || match &window_mask {
                Some(mask) if is_the_canvas => framing.canvas_mask(mask, cancel),
                _ => mask_in(&framing),
            };
            let fitted = match input.source {
                Source::Picture(role) if input.encoding == Encoding::Mask => {
                    let side = space.strides.spatial;
                    let repainted = match key.margins {
                        Some(_) => generous_latent_mask(&canvas_mask()?, side, cancel)?,
                        None => latent_mask(&canvas_mask()?, side),
                    };
                    if !repainted.contains(&true) {
                        return Err(repaints_nothing(given(request, role)?, key.mask_mode, side));
                    }
                    Fitted::Mask(repainted)
                }
                Source::Picture(role @ PictureRole::Reference(index)) => {
                    let fitted = key.references[index].apply(given(request, role)?, cancel)?;
                    match key.keeps_alpha {
                        true => Fitted::pixels(fitted),
                        false => Fitted::pixels(reference::over_white(&fitted.into(), cancel)?),
                    }
                }
                Source::Picture(role) if key.keeps_alpha && has_alpha(role) => {
                    Fitted::pixels(framing.picture_with_alpha(given(request, role)?, cancel)?)
                }
                Source::Picture(role) => Fitted::pixels(picture_in(&framing, role)?),
                Source::Video { latent_frames } => {
                    let frame = |role| picture_in(&framing, role).map(|it| Arc::new(it.into()));
                    let has_last = request.last_frame.is_some();
                    Fitted::Pixels(Clip {
                        first: frame(PictureRole::FirstFrame)?,
                        last: has_last
                            .then(|| frame(PictureRole::LastFrame))
                            .transpose()?,
                        latent_frames,
                    })
                }
                Source::MaskedStart => {
                    let start = picture_in(&framing, PictureRole::Start)?;
                    Fitted::pixels(fit::greyed(start, &canvas_mask()?, cancel)?)
                }
            };
            inputs.push((input, fitted));
        }
        Ok(Self {
            inputs,
            window_mask,
            extended,
            key: Some(key),
        })
    }

    /// The pictures that go through the VAE's encoder.
    pub fn for_the_vae(&self) -> impl Iterator<Item = &Clip> {
        self.inputs.iter().filter_map(|(_, fitted)| match fitted {
            Fitted::Pixels(pixels) => Some(pixels),
            Fitted::Mask(_) => None,
        })
    }

    /// The references, in their order.
    pub fn references(&self) -> impl Iterator<Item = &Arc<DynamicImage>> {
        self.inputs
            .iter()
            .filter_map(|(input, fitted)| match (input.source, fitted) {
                (Source::Picture(PictureRole::Reference(_)), Fitted::Pixels(clip)) => {
                    Some(&clip.first)
                }
                _ => None,
            })
    }

    /// Crops the `decoded` canvas. After inpainting, pastes that into the picture.
    pub fn finish(
        &self,
        decoded: Vec<u8>,
        request: &Request,
        extent: &Extent,
        cancel: &Cancel,
    ) -> Result<Finished> {
        let request = self.extended.as_ref().unwrap_or(request);
        let framing = &extent.framing.decoded(extent.upscale);
        let painted = Finished::cropped(decoded, extent.pixel_channels, framing, cancel)?;
        let (Some(picture), Some(mask)) = (&request.image, &self.window_mask) else {
            return Ok(painted);
        };
        let backdrop = Backdrop {
            picture,
            has_alpha: has_own_alpha(request, extent.mask_mode),
            mask,
        };
        backdrop.paste(painted, framing, cancel)
    }
}

/// The memory that the pictures of `request` take on the host, and their fitting and pasting.
pub(crate) fn host_bytes(request: &Request, extent: &Extent) -> Result<u64> {
    let framing = &extent.framing;
    let mut scratch = 0;
    for role in request.picture_roles() {
        let own = given(request, role)?.contents()?.size();
        scratch = scratch.max(match role {
            PictureRole::Reference(index) => extent.canvas.references[index].scratch_bytes(own),
            // A copy of it, that stretched over the picture, and a copy of the window.
            PictureRole::Mask => {
                let picture = given(request, PictureRole::Start)?.contents()?.size();
                own.area() + 2 * picture.area()
            }
            _ => framing.scratch_bytes(own),
        });
    }
    if request.margins().is_some() {
        // The extended picture with its alpha, its mask, and their fitting.
        scratch = scratch.max(framing.scratch_bytes(framing.output)) + 6 * framing.output.area();
    }
    if extent.is_pasted() {
        // The output with its alpha, and its file; the window's mask and pixels; two copies of what
        // was painted, to scale it.
        let window = framing.window.size;
        let painted = framing.painted.size;
        scratch += 8 * framing.output.area() + 4 * window.area() + 8 * painted.area();
    }
    Ok(request.pictures().map(Picture::bytes).sum::<u64>() + scratch as u64)
}

/// The request to repaint the `margins` of the extended picture, and whatever the mask of `request`
/// repaints within it. Only its pictures are meant.
fn as_inpainting(
    request: &Request,
    margins: Margins,
    mode: Option<MaskMode>,
    cancel: &Cancel,
) -> Result<Request> {
    let image = given(request, PictureRole::Start)?;
    let own = image.contents()?.size();
    let inner = match request.mask.as_ref().zip(mode) {
        Some((mask, mode)) => Some(Framing::whole(own, 1).window_mask(mask, mode, own, cancel)?),
        None => None,
    };
    Ok(Request {
        image: Some(outpaint::extended(
            image,
            margins,
            has_own_alpha(request, mode),
            cancel,
        )?),
        mask: Some(outpaint::mask(image, margins, inner.as_ref(), cancel)?),
        mask_mode: Some(MaskMode::White),
        ..request.clone()
    })
}

/// A picture that is its own mask has its alpha only to say where it is repainted.
fn has_own_alpha(request: &Request, mode: Option<MaskMode>) -> bool {
    let image = request.image.as_ref();
    let has_alpha = |image: &Picture| {
        image
            .contents()
            .is_ok_and(|it| it.pixels.color().has_alpha())
    };
    let is_the_mask = image.map(Picture::hash) == request.mask.as_ref().map(Picture::hash);
    image.is_some_and(has_alpha) && !(is_the_mask && mode == Some(MaskMode::Transparent))
}

fn given(request: &Request, role: PictureRole) -> Result<&Picture> {
    match request.picture(role) {
        Some(picture) => Ok(picture),
        None => refuse_setting!(
            role.field(),
            "this model needs the request's `{}`",
            role.field()
        ),
    }
}

/// A latent pixel stands for `side` pixels each way.
fn latent_mask(mask: &GrayImage, side: usize) -> Vec<bool> {
    let rows = mask.chunks_exact(mask.width() as usize).step_by(side);
    let corners = rows.flat_map(|row| row.iter().step_by(side));
    corners.map(|&share| share >= REPAINTED).collect()
}

/// [`latent_mask`], in which any of its pixels decides. So no part of a margin is left unpainted,
/// however narrow it is.
fn generous_latent_mask(mask: &GrayImage, side: usize, cancel: &Cancel) -> Result<Vec<bool>> {
    let width = mask.width() as usize;
    let columns = width / side;
    let mut repainted = vec![false; columns * (mask.height() as usize / side)];
    for (y, row) in mask.chunks_exact(width).enumerate() {
        cancel.check()?;
        let latent_row = &mut repainted[y / side * columns..];
        for (is_repainted, shares) in latent_row.iter_mut().zip(row.chunks_exact(side)) {
            *is_repainted |= shares.iter().any(|&share| share >= REPAINTED);
        }
    }
    Ok(repainted)
}
