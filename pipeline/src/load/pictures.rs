//! Whether a model can take a request's pictures, and how it reads them.

use gguf_format::printable;

use crate::error::refuse_setting;
use crate::families::Recipe;
use crate::families::pictures::References;
use crate::media::{Rect, Size};
use crate::request::{PictureRole, limits};
use crate::sampling::latent::LatentSpace;
use crate::{Error, Hint, MaskMode, Message, Picture, Request, Result};

/// The roles of the pictures of `request`, if the family takes them all.
pub(super) fn roles(request: &Request, recipe: &dyn Recipe) -> Result<Vec<PictureRole>> {
    let mut roles = request.picture_roles();
    let taken = recipe.pictures();
    for &role in roles.iter().filter(|role| !taken.contains(role)) {
        if let Some(picture) = request.picture(role) {
            refuse_picture(picture, role, &taken)?;
        }
    }
    if request.margins().is_some() {
        check_outpainting(request, &taken)?;
        // The margins are a mask.
        if request.mask.is_none() {
            roles.push(PictureRole::Mask);
        }
    }
    Ok(roles)
}

/// How the family fits the references of `request`, once they are within the limits.
pub(super) fn fit_references(request: &Request, recipe: &dyn Recipe) -> Result<References> {
    limits::check_reference_count(request.references.len())?;
    if let Some(side) = request.reference_size {
        limits::check_reference_size(side)?;
    }
    if request.references.is_empty() {
        return Ok(References::default());
    }
    let references = recipe.fit_references(&request.references, request.reference_size)?;
    for (picture, fit) in request.references.iter().zip(&references.fits) {
        if limits::check_size(fit.size).is_err() {
            let own = picture.contents()?.size();
            return Err(picture.refusal(format!(
                "this reference is {own}, which is too small or too narrow for the model: \
                 it would be fitted to {}; enlarge it, or crop it nearer to a square",
                fit.size
            )));
        }
    }
    Ok(references)
}

/// The part of `image` that holds all which `mask` changes.
pub(super) fn masked_part(
    image: &Picture,
    mask: &Picture,
    mode: MaskMode,
    space: &LatentSpace,
) -> Result<Rect> {
    let own = image.contents()?.size();
    let contents = mask.contents()?;
    // A phone stores a photograph on its side, and many programs make the mask for that.
    if own.width != own.height && contents.size() == Size::new(own.height, own.width) {
        return Err(mask.refusal(format!(
            "this mask is {} and the upright image is {own}; turn the mask a quarter",
            contents.size()
        )));
    }
    let Some(masked) = contents.survey().bounds(mode) else {
        return Err(repaints_nothing(mask, Some(mode), space.strides.spatial));
    };
    Ok(masked.scaled(contents.size(), own))
}

/// The reading of `mask` for `image`, if only one makes sense.
pub(super) fn meant_mode(mask: &Picture, image: &Picture) -> Result<MaskMode> {
    let contents = mask.contents()?;
    let survey = contents.survey();
    if mask.hash() == image.hash() && survey.has_transparency() {
        return Ok(MaskMode::Transparent);
    }
    let mode = survey.mode(&contents.pixels, &image.contents()?.pixels);
    mode.ok_or_else(|| {
        let doubt = if survey.has_transparency() {
            "it is not clear whether this mask's transparent part is to be repainted or kept"
        } else {
            "this mask is a picture in many colours with no part erased, and not black and white"
        };
        let cause = format!("{}: {doubt}", printable(mask.name()));
        Error::Unsuited(Message::new(cause).hint(Hint::SetMaskMode))
    })
}

/// `side` is that of a latent pixel.
pub(crate) fn repaints_nothing(mask: &Picture, mode: Option<MaskMode>, side: usize) -> Error {
    let mode = mode.unwrap_or(MaskMode::White);
    mask.refusal(format!(
        "this mask has no {mode} area of {side}x{side} pixels, so nothing would be repainted"
    ))
}

/// `taken` are the pictures that the model takes.
fn check_outpainting(request: &Request, taken: &[PictureRole]) -> Result<()> {
    if request.image.is_none() {
        refuse_setting!("outpaint", "outpainting needs an image to extend");
    }
    if !taken.contains(&PictureRole::Mask) {
        refuse_setting!(
            "outpaint",
            "this model takes no mask, so it cannot outpaint"
        );
    }
    Ok(())
}

/// Fails for a `picture` whose `role` is not among those that are `taken`. A reference is for
/// [`Recipe::fit_references`] to take or refuse.
fn refuse_picture(picture: &Picture, role: PictureRole, taken: &[PictureRole]) -> Result<()> {
    let because = |problem: &str| Message::new(format!("{}: {problem}", printable(picture.name())));
    let or_use = |problem, models: &str| {
        let message = because(problem).hint(Hint::LeaveOut(role.field()));
        Error::Unsuited(message.hint(Hint::Other(format!("use {models}"))))
    };
    Err(match role {
        PictureRole::Reference(_) => return Ok(()),
        PictureRole::Start if taken.contains(&PictureRole::FirstFrame) => {
            Error::Unsuited(because("this model redraws no picture").hint(Hint::GiveFirstFrame))
        }
        PictureRole::Start => picture.refusal("this model cannot start from a picture"),
        PictureRole::Mask => picture.refusal("this model takes no mask"),
        PictureRole::Control => picture
            .refusal("a control image needs a ControlNet, and the model was opened without one"),
        PictureRole::FirstFrame => or_use(
            "this model cannot start a video from a picture",
            "Wan 2.2 I2V A14B or TI2V 5B",
        ),
        PictureRole::LastFrame => or_use(
            "this model cannot end a video on a picture",
            "Wan 2.2 I2V A14B",
        ),
    })
}
