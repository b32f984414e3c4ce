//! The passes that make one image. Upscaling enlarges a picture and refines it in one of its own,
//! which is img2img at the larger size.

use super::extent;
use super::model::Model;
use crate::error::refuse_setting;
use crate::media::Size;
use crate::request::limits;
use crate::{Picture, Request, Result, Settings};

/// With the usual shifts, these last steps start at a sigma of 0.5 to 0.6.
const UPSCALE_STRENGTH: f64 = 0.25;
/// Stands for it in messages.
pub(crate) const FIRST_PICTURE: &str = "the picture to enlarge";

/// A request, as the passes that make its image.
pub(crate) struct Passes {
    /// Of them together.
    pub settings: Settings,
    /// The pass that makes the picture which the last one refines, if that is not a given one.
    pub first: Option<Pass>,
    /// Until the first has run, it starts from a blank picture of the right size.
    pub last: Pass,
}

/// One way from noise to pixels.
pub(crate) struct Pass {
    /// It has a seed, and asks for no upscaling.
    pub request: Request,
    /// If it refines an enlarged picture, the size before that was enlarged.
    pub enlarged_from: Option<Size>,
    /// Whether it is the second of two.
    pub is_second: bool,
}

impl Model {
    /// Checks every pass of `request`. Without a seed, each call draws another.
    pub fn passes(&self, request: &Request) -> Result<Passes> {
        limits::check_upscaling(request.upscale, request.upscale_strength)?;
        let mut plain = Request {
            upscale: None,
            upscale_strength: None,
            ..request.clone()
        };
        let (settings, extent) = self.settings(&plain)?;
        plain.seed = Some(settings.seed);
        let plain = Pass {
            request: plain,
            enlarged_from: None,
            is_second: false,
        };
        let Some(factor) = request.upscale.filter(|&factor| factor > 1.0) else {
            return Ok(Passes {
                settings,
                first: None,
                last: plain,
            });
        };
        if let Some(frames @ 2..) = settings.frames {
            refuse_setting!(
                "upscale",
                "only a still can be upscaled, not a video of {frames} frames; ask for 1 frame"
            );
        }

        // A given picture is enlarged as it is, unless the request says how to change it first.
        let is_changed = request.strength.is_some() || extent.is_pasted();
        let given = request.image.as_ref().filter(|_| !is_changed);
        let base = match given {
            Some(picture) => extent::own_or_asked(request, picture.contents()?.size()),
            None => extent.framing.output,
        };
        let size = extent::scaled(base, factor);
        limits::check_upscaled_size(base, size)?;
        let start = match given {
            Some(picture) => picture.clone(),
            None => Picture::blank(FIRST_PICTURE, settings.size()),
        };
        let strength = request.upscale_strength.unwrap_or(UPSCALE_STRENGTH);
        let refining = Request {
            width: Some(size.width),
            height: Some(size.height),
            image: Some(start),
            strength: Some(strength),
            mask: None,
            mask_mode: None,
            outpaint: None,
            ..plain.request.clone()
        };

        let (refined, _) = self.settings(&refining)?;
        Ok(Passes {
            settings: Settings {
                width: refined.width,
                height: refined.height,
                vae_upscale: refined.vae_upscale,
                strength: settings.strength.filter(|_| given.is_none()),
                upscale: Some(factor),
                upscale_strength: Some(strength),
                base_width: Some(base.width),
                base_height: Some(base.height),
                ..settings
            },
            first: given.is_none().then_some(plain),
            last: Pass {
                request: refining,
                enlarged_from: Some(base),
                is_second: given.is_none(),
            },
        })
    }
}
