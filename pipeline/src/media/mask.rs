//! Which part of a mask is repainted. Programs save masks in opposite ways.

use std::fmt;
use std::str::FromStr;

use ggml_kernels::Cancel;
use image::{DynamicImage, GenericImageView};
use serde::{Deserialize, Serialize};

use super::raster::RgbaRows;
use super::size::{Rect, Size};
use crate::error::refuse_setting;
use crate::{Error, Result};

/// The model repaints from this share up.
pub(crate) const REPAINTED: u8 = 128;
/// A smaller share is the noise of a JPEG.
const FAINT: u8 = 16;
/// A pixel's colour counts from this alpha up. That of a stroke's soft edge may be anything.
const SOLID: u8 = 250;
/// A colour whose channels all reach this is white.
const LIGHT: u8 = 192;
/// Two values of a channel that differ by no more than this look the same.
const ALIKE: u8 = 24;
/// A photograph has at least this many colours that are not grey, in three bits a channel.
const MANY_HUES: usize = 8;

/// The part of a mask that is repainted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&'static str")]
#[non_exhaustive]
pub enum MaskMode {
    /// What is white. Transparent counts as black.
    White,
    /// What is black. Transparent counts as white.
    Black,
    /// What is erased, as ComfyUI and OpenAI save masks.
    Transparent,
    /// What is painted on a clear layer, in any colour.
    Opaque,
}

impl MaskMode {
    const ALL: [Self; 4] = [Self::White, Self::Black, Self::Transparent, Self::Opaque];

    /// The names that [`FromStr`] takes.
    pub fn names() -> impl Iterator<Item = &'static str> {
        Self::ALL.into_iter().map(Into::into)
    }

    /// How much of a pixel is repainted, from 0 to 255.
    pub(super) fn share(self, [r, g, b, alpha]: [u8; 4]) -> u8 {
        let brightness =
            (299 * u32::from(r) + 587 * u32::from(g) + 114 * u32::from(b) + 500) / 1000;
        let visible = |value: u32| ((value * u32::from(alpha) + 127) / 255) as u8;
        match self {
            Self::White => visible(brightness),
            Self::Black => visible(255 - brightness),
            Self::Transparent => 255 - alpha,
            Self::Opaque => alpha,
        }
    }
}

/// What takes a pass over all of a mask's pixels.
pub(crate) struct Survey {
    look: Look,
    /// For each mode.
    bounds: [Option<Rect>; 4],
}

/// What a mask shows.
#[derive(Clone, Copy, PartialEq)]
enum Look {
    /// Nothing of it is transparent.
    Opaque,
    /// The same, in many colours: a photograph that was painted on, or saved without its alpha.
    OpaquePhotograph,
    WhiteStrokes,
    /// Many colours around a transparent part.
    Photograph,
    /// Such as a black or white sheet with a hole, or coloured strokes.
    Other,
}

impl Survey {
    pub(super) fn new(mask: &DynamicImage, cancel: &Cancel) -> Result<Self> {
        let mut all_bounds = [None; 4];
        for mode in MaskMode::ALL {
            all_bounds[mode as usize] = bounds(mask, mode, cancel)?;
        }
        Ok(Self {
            look: look(mask, cancel)?,
            bounds: all_bounds,
        })
    }

    pub fn has_transparency(&self) -> bool {
        !matches!(self.look, Look::Opaque | Look::OpaquePhotograph)
    }

    /// How `mask` is meant for `image`, unless it could be meant in two ways.
    pub fn mode(&self, mask: &DynamicImage, image: &DynamicImage) -> Option<MaskMode> {
        match self.look {
            Look::Opaque | Look::WhiteStrokes => Some(MaskMode::White),
            Look::OpaquePhotograph => None,
            Look::Photograph => Some(MaskMode::Transparent),
            Look::Other => is_erased_copy(mask, image).then_some(MaskMode::Transparent),
        }
    }

    /// Around all that the mask changes. `None` if the model would repaint nothing.
    pub fn bounds(&self, mode: MaskMode) -> Option<Rect> {
        self.bounds[mode as usize]
    }
}

fn look(mask: &DynamicImage, cancel: &Cancel) -> Result<Look> {
    if !mask.color().has_alpha() && !mask.color().has_color() {
        return Ok(Look::Opaque);
    }
    let size = Size::of(mask);
    let mut rows = RgbaRows::new(mask, Rect::whole(size));
    let mut least_alpha = u8::MAX;
    let mut most_alpha = 0;
    for y in 0..size.height {
        cancel.check()?;
        for &[.., alpha] in rows.get(y) {
            least_alpha = least_alpha.min(alpha);
            most_alpha = most_alpha.max(alpha);
        }
    }

    let solid_alpha = most_alpha.clamp(1, SOLID);
    let mut solid = 0;
    let mut white = 0;
    let mut has_hue = [false; 512];
    for y in 0..size.height {
        cancel.check()?;
        for &[r, g, b, _] in rows.get(y).iter().filter(|pixel| pixel[3] >= solid_alpha) {
            let darkest = r.min(g).min(b);
            solid += 1u64;
            white += u64::from(darkest >= LIGHT);
            let coarse = |value: u8| usize::from(value >> 5);
            let hue = coarse(r) << 6 | coarse(g) << 3 | coarse(b);
            has_hue[hue] |= r.max(g).max(b) - darkest > ALIKE;
        }
    }
    let has_many_hues = has_hue.iter().filter(|&&has| has).count() >= MANY_HUES;
    if least_alpha >= REPAINTED {
        return Ok(match has_many_hues {
            true => Look::OpaquePhotograph,
            false => Look::Opaque,
        });
    }

    let right = mask.width() - 1;
    let bottom = mask.height() - 1;
    let corners = [(0, 0), (right, 0), (0, bottom), (right, bottom)];
    let is_a_sheet = corners
        .iter()
        .all(|&(x, y)| mask.get_pixel(x, y)[3] >= REPAINTED);
    if solid > 0 && 100 * white >= 99 * solid && !is_a_sheet {
        Ok(Look::WhiteStrokes)
    } else if has_many_hues {
        Ok(Look::Photograph)
    } else {
        Ok(Look::Other)
    }
}

/// Whether what is left of `mask` is `image`, going by a grid of samples.
fn is_erased_copy(mask: &DynamicImage, image: &DynamicImage) -> bool {
    const SIDE: u64 = 32;
    let sample = |picture: &DynamicImage, at: u64| {
        let place = |cell: u64, side: u32| ((2 * cell + 1) * u64::from(side) / (2 * SIDE)) as u32;
        let x = place(at % SIDE, picture.width());
        let y = place(at / SIDE, picture.height());
        picture.get_pixel(x, y).0
    };
    let mut left = 0;
    let mut alike = 0;
    for at in 0..SIDE * SIDE {
        let own = sample(mask, at);
        let other = sample(image, at);
        if own[3] >= SOLID {
            left += 1;
            alike +=
                u64::from((0..3).all(|channel| own[channel].abs_diff(other[channel]) <= ALIKE));
        }
    }
    // A few strokes may happen to have the colour that is under them.
    4 * left >= SIDE * SIDE && 10 * alike >= 9 * left
}

fn bounds(mask: &DynamicImage, mode: MaskMode, cancel: &Cancel) -> Result<Option<Rect>> {
    let size = Size::of(mask);
    let mut rows = RgbaRows::new(mask, Rect::whole(size));
    let is_changed = |&pixel: &[u8; 4]| mode.share(pixel) >= FAINT;
    let mut bounds: Option<Rect> = None;
    let mut repaints = false;
    for top in 0..size.height {
        cancel.check()?;
        let row = rows.get(top);
        let Some(left) = row.iter().position(is_changed) else {
            continue;
        };
        let right = row.iter().rposition(is_changed).unwrap_or(left);
        let changed = &row[left..=right];
        repaints = repaints || changed.iter().any(|&pixel| mode.share(pixel) >= REPAINTED);
        let size = Size::new(changed.len(), 1);
        let line = Rect { left, top, size };
        bounds = Some(bounds.map_or(line, |above| above.union(line)));
    }
    Ok(bounds.filter(|_| repaints))
}

impl From<MaskMode> for &'static str {
    fn from(mode: MaskMode) -> Self {
        match mode {
            MaskMode::White => "white",
            MaskMode::Black => "black",
            MaskMode::Transparent => "transparent",
            MaskMode::Opaque => "opaque",
        }
    }
}

impl fmt::Display for MaskMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad((*self).into())
    }
}

impl FromStr for MaskMode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_named = |mode: &Self| name.eq_ignore_ascii_case((*mode).into());
        if let Some(mode) = Self::ALL.into_iter().find(is_named) {
            return Ok(mode);
        }
        let names = Self::names().collect::<Vec<_>>().join(", ");
        refuse_setting!(
            "mask_mode",
            "{name:?} is not a mask mode; there are {names}"
        )
    }
}

impl TryFrom<String> for MaskMode {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}
