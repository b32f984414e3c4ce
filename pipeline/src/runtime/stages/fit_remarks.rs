//! What the user is told about the fitting of a request's pictures.

use gguf_format::printable;

use crate::load::extent::Extent;
use crate::media::fit::Framing;
use crate::{Request, Result};

/// What is cropped, scaled or stretched.
pub(crate) fn warnings(request: &Request, framing: &Framing) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    let on_the_canvas = [
        request
            .image
            .as_ref()
            .filter(|_| request.margins().is_none()),
        request.control_image.as_ref(),
        request.first_frame.as_ref(),
        request.last_frame.as_ref(),
    ];
    for picture in on_the_canvas.into_iter().flatten() {
        warnings.extend(framing.describe(picture.name(), picture.contents()?.size()));
    }
    if let (Some(image), Some(mask)) = (&request.image, &request.mask) {
        let own = mask.contents()?.size();
        let size = image.contents()?.size();
        if own != size {
            let name = printable(mask.name());
            warnings.push(format!(
                "{name} is {own}, and is stretched to the image's {size}"
            ));
        }
    }
    if request.reference_size.is_some() && request.references.is_empty() {
        warnings.push("the reference size has no effect without a reference".into());
    }
    Ok(warnings)
}

/// How the mask is read where there is a choice, what is painted if that is not the whole, and which
/// references are resampled.
pub(crate) fn notes(request: &Request, extent: &Extent) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    if let (Some(mask), Some(mode)) = (&request.mask, extent.mask_mode)
        && mask.contents()?.survey().has_transparency()
    {
        let name = printable(mask.name());
        notes.push(format!(
            "{name} has transparency, and its {mode} part is repainted"
        ));
    }
    let framing = &extent.framing;
    let window = framing.window.size;
    if window != framing.output || window != framing.painted.size {
        notes.push(format!(
            "the {window} around the mask is painted at {}, and pasted into the picture's {}",
            framing.canvas, framing.output
        ));
    }
    for (picture, fit) in request.references.iter().zip(&extent.canvas.references) {
        let own = picture.contents()?.size();
        if own != fit.scaled {
            let name = printable(picture.name());
            notes.push(format!("{name} is {own}, and is read at {}", fit.shown()));
        }
    }
    Ok(notes)
}
