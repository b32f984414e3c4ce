//! ICC profiles. The models know only sRGB.

use std::sync::Arc;

use moxcms::{CmsError, ColorProfile, Layout, Transform8BitExecutor, TransformOptions};

/// A picture's colour space, which is not sRGB.
#[derive(Clone)]
pub(crate) struct Profile {
    /// As the file has it.
    pub icc: Vec<u8>,
    to_srgb: Arc<Transform8BitExecutor>,
    /// `None` for a grey profile, or a scanner's, which no colour can be turned into.
    from_srgb: Option<Arc<Transform8BitExecutor>>,
    /// The values that a pixel has in this profile: 3, or 1 for grey.
    channels: usize,
}

impl Profile {
    /// `None` if `icc` is sRGB, or is of no use for the pixels, as a grey one is for a picture that
    /// `has_colour`. A viewer too would then take them as sRGB.
    pub(super) fn parse(icc: Vec<u8>, has_colour: bool) -> Option<Self> {
        let own = ColorProfile::new_from_slice(&icc).ok()?;
        let srgb = ColorProfile::new_srgb();
        let options = TransformOptions::default();
        let (layout, channels) = match own.color_space {
            moxcms::DataColorSpace::Rgb => (Layout::Rgb, 3),
            moxcms::DataColorSpace::Gray if !has_colour => (Layout::Gray, 1),
            _ => return None,
        };
        let to_srgb = own.create_transform_8bit(layout, &srgb, Layout::Rgb, options);
        let from_srgb = srgb.create_transform_8bit(Layout::Rgb, &own, Layout::Rgb, options);
        let profile = Self {
            icc,
            to_srgb: to_srgb.ok()?,
            from_srgb: from_srgb.ok().filter(|_| channels == 3),
            channels,
        };
        profile.changes_colours().ok()?.then_some(profile)
    }

    /// Whether an output can be in this colour space.
    pub fn can_hold_srgb(&self) -> bool {
        self.from_srgb.is_some()
    }

    /// Converts RGB `pixels` from this colour space.
    pub fn convert_to_srgb(&self, pixels: &mut [u8]) -> Result<(), CmsError> {
        convert(&*self.to_srgb, self.channels, pixels)
    }

    /// Converts RGB `pixels` to this colour space, if [it can](Self::can_hold_srgb).
    pub fn convert_from_srgb(&self, pixels: &mut [u8]) -> Result<(), CmsError> {
        match &self.from_srgb {
            Some(transform) => convert(&**transform, 3, pixels),
            None => Ok(()),
        }
    }

    /// sRGB has many profiles, and converting from one would only add rounding.
    fn changes_colours(&self) -> Result<bool, CmsError> {
        let samples = [
            [220, 60, 60],
            [60, 200, 90],
            [70, 70, 220],
            [128; 3],
            [32; 3],
        ];
        let before = samples.map(|rgb| if self.channels == 1 { [rgb[0]; 3] } else { rgb });
        let mut after = before;
        self.convert_to_srgb(after.as_flattened_mut())?;
        let mut pairs = before.as_flattened().iter().zip(after.as_flattened());
        Ok(pairs.any(|(before, after)| u8::abs_diff(*before, *after) > 1))
    }
}

/// `transform` takes the first `channels` values of each pixel.
fn convert(
    transform: &Transform8BitExecutor,
    channels: usize,
    pixels: &mut [u8],
) -> Result<(), CmsError> {
    let source: Vec<u8> = match channels {
        1 => pixels.iter().copied().step_by(3).collect(),
        _ => pixels.to_vec(),
    };
    transform.transform(&source, pixels)
}
