//! Outpainting is inpainting of a larger picture. This makes that picture and its mask.

use ggml_kernels::Cancel;
use image::{DynamicImage, GrayImage, RgbImage, RgbaImage};

use super::margins::Margins;
use super::picture::Picture;
use super::raster;
use super::size::Rect;
use crate::Result;

/// `picture` with its edges repeated through `margins`. It keeps its alpha only if it `has_alpha`.
pub(crate) fn extended(
    picture: &Picture,
    margins: Margins,
    has_alpha: bool,
    cancel: &Cancel,
) -> Result<Picture> {
    let contents = picture.contents()?;
    let whole = Rect::whole(contents.size());
    let place = margins.place(whole.size);
    let size = margins.around(whole.size);
    let pixels: DynamicImage = if has_alpha {
        let own: RgbaImage = raster::converted(&contents.pixels, whole, cancel, |pixel| pixel)?;
        raster::extended(own, place, size, cancel)?.into()
    } else {
        let own: RgbImage = raster::converted(&contents.pixels, whole, cancel, raster::colour)?;
        raster::extended(own, place, size, cancel)?.into()
    };
    let hash = format!("{} extended by {margins}", contents.hash);
    Ok(picture.with_pixels(pixels, contents.profile.clone(), hash))
}

/// White in the `margins` of `picture`, and within it black, or else `inner`, which has its size.
pub(crate) fn mask(
    picture: &Picture,
    margins: Margins,
    inner: Option<&GrayImage>,
    cancel: &Cancel,
) -> Result<Picture> {
    let own = picture.contents()?.size();
    let place = margins.place(own);
    let pixels: GrayImage = raster::drawn(margins.around(own), cancel, &mut |y, row| {
        row.fill(255);
        let Some(own_y) = y.checked_sub(place.top).filter(|&y| y < own.height) else {
            return;
        };
        let within = &mut row[place.left..][..own.width];
        match inner {
            Some(inner) => {
                within.copy_from_slice(&inner.as_raw()[own_y * own.width..][..own.width])
            }
            None => within.fill(0),
        }
    })?;
    Ok(picture.with_pixels(pixels.into(), None, format!("margins of {margins}")))
}
