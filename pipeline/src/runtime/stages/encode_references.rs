//! References to what the text encoder reads of them.

use dit_models::text_encoders::{Patches, PictureFeatures};
use ggml_kernels::{Backend, Cancel};
use image::DynamicImage;

use crate::load::Model;
use crate::media::reference::over_white;
use crate::{Error, Result};

/// A fitted reference as the tower sees it: over white, even if the VAE sees its alpha.
pub(crate) fn patches(reference: &DynamicImage, cancel: &Cancel) -> Result<Patches> {
    let rgb = over_white(reference, cancel)?;
    Ok(Patches::new(
        &rgb,
        rgb.height() as usize,
        rgb.width() as usize,
    )?)
}

/// Takes each of `pictures` through the model's vision tower, once for all of an image's prompts.
///
/// The tower is on the device only meanwhile, and offloads the share of its blocks that the text
/// encoder does.
pub(crate) fn run<B: Backend, E>(
    backend: &B,
    model: &Model,
    streamed_share: f64,
    pictures: impl Iterator<Item = Result<Patches, E>>,
) -> Result<Vec<PictureFeatures<B>>>
where
    Error: From<E>,
{
    let tower = model.bind_vision_tower(&backend.with_streaming(streamed_share))?;
    let mut features = Vec::new();
    for patches in pictures {
        features.push(tower.encode(backend, &patches?)?);
    }
    drop(tower);
    backend.trim()?;
    Ok(features)
}
