//! What to ask for when an outpainted image does not fit. Its size follows from the picture and the
//! margins, so the size that a plan suggests is of no use.

use crate::load::extent;
use crate::media::Size;
use crate::{Error, Margins, Picture, Request, Result};

/// Each try aims at the size that the last refusal suggested, and at this share of the last try at
/// most.
const SHRINKING: f64 = 0.9;
const TRIES: usize = 8;

/// `error`, which `request` gave. If that says that an outpainted image does not fit, its advice
/// becomes an outpainting that `plan` has passed.
pub(crate) fn advised(
    error: Error,
    request: &Request,
    plan: &mut dyn FnMut(&Request) -> Result<()>,
) -> Error {
    let Error::DoesNotFit {
        needed_bytes,
        budget_bytes,
        is_one_buffer,
        fitting_size: Some((width, height)),
        ..
    } = error
    else {
        return error;
    };
    let picture = request
        .image
        .as_ref()
        .and_then(|image| image.contents().ok());
    let (Some(margins), Some(picture)) = (request.margins(), picture) else {
        return error;
    };
    let asked = Outpainting {
        picture: picture.size(),
        margins,
    };
    let found = match asked.that_fits(width * height, request, plan) {
        Err(Error::Cancelled) => return Error::Cancelled,
        found => found.ok().flatten(),
    };
    let smaller_picture = found
        .map(|it| it.picture)
        .filter(|&size| size != asked.picture);
    Error::OutpaintDoesNotFit {
        needed_bytes,
        budget_bytes,
        is_one_buffer,
        fitting_outpaint: found.map(|it| it.margins.to_string()),
        fitting_picture: smaller_picture.map(|size| (size.width, size.height)),
    }
}

#[derive(Clone, Copy)]
struct Outpainting {
    picture: Size,
    margins: Margins,
}

impl Outpainting {
    /// A smaller one that passes `plan`. The first try has at most `area` pixels.
    fn that_fits(
        self,
        mut area: usize,
        request: &Request,
        plan: &mut dyn FnMut(&Request) -> Result<()>,
    ) -> Result<Option<Self>> {
        for _ in 0..TRIES {
            let smaller = self.within(area);
            let mut request = Request {
                outpaint: Some(smaller.margins),
                width: None,
                height: None,
                ..request.clone()
            };
            if smaller.picture != self.picture {
                request.image = Some(Picture::blank("the smaller picture", smaller.picture));
            }
            match plan(&request) {
                Ok(()) => return Ok(Some(smaller)),
                Err(Error::DoesNotFit {
                    fitting_size: Some((width, height)),
                    ..
                }) => area = (width * height).min((SHRINKING * smaller.area() as f64) as usize),
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// With narrower margins if that leaves at most `area` pixels, and else scaled down as a whole.
    fn within(self, area: usize) -> Self {
        let widest = self.margins.widest();
        let narrowed = |pixels: u32| Self {
            margins: self.margins.scaled(f64::from(pixels) / f64::from(widest)),
            ..self
        };
        let mut narrower = (1..widest).rev().map(narrowed);
        narrower.find(|it| it.area() <= area).unwrap_or_else(|| {
            let factor = (area as f64 / self.area() as f64).sqrt().min(1.0);
            Self {
                picture: extent::scaled(self.picture, factor),
                margins: self.margins.scaled(factor),
            }
        })
    }

    fn area(self) -> usize {
        self.margins.around(self.picture).area()
    }
}
