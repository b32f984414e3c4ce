//! The pixels that outpainting adds around a picture.

use std::fmt;
use std::str::FromStr;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::size::{Rect, Size};
use crate::error::refuse_setting;
use crate::{Error, Result};

/// The pixels to add on each side of a picture.
///
/// As text it is `64` for every side, `64,0` for the width's two and the height's two, `0,0,64,32`
/// for left, top, right and bottom as in Pillow and ComfyUI, or by name, as `right=64,bottom=32`.
/// JSON may also have a number, a list or an object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[expect(missing_docs, reason = "each is its name")]
pub struct Margins {
    pub left: u32,
    pub top: u32,
    pub right: u32,
    pub bottom: u32,
}

impl Margins {
    /// The same on every side.
    pub fn all(pixels: u32) -> Self {
        Self {
            left: pixels,
            top: pixels,
            right: pixels,
            bottom: pixels,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn widest(self) -> u32 {
        self.left.max(self.top).max(self.right).max(self.bottom)
    }

    /// The size of a picture of the size `own` with these margins.
    pub(crate) fn around(self, own: Size) -> Size {
        Size::new(
            self.left as usize + own.width + self.right as usize,
            self.top as usize + own.height + self.bottom as usize,
        )
    }

    /// The least rectangle that holds the margins around a picture of the size `own`, and the `part` of
    /// that picture.
    pub(crate) fn bounds(self, own: Size, part: Option<Rect>) -> Rect {
        let whole = self.around(own);
        let strip = |left: usize, top: usize, width: usize, height: usize| {
            let size = Size::new(width, height);
            (size.area() > 0).then_some(Rect { left, top, size })
        };
        let right = self.right as usize;
        let bottom = self.bottom as usize;
        let strips = [
            strip(0, 0, self.left as usize, whole.height),
            strip(0, 0, whole.width, self.top as usize),
            strip(whole.width - right, 0, right, whole.height),
            strip(0, whole.height - bottom, whole.width, bottom),
        ];
        let part = part.map(|part| Rect {
            left: part.left + self.left as usize,
            top: part.top + self.top as usize,
            ..part
        });
        let parts = strips.into_iter().flatten().chain(part);
        parts.reduce(Rect::union).unwrap_or(Rect::whole(whole))
    }

    /// Where a picture of the size `own` lies within these margins.
    pub(crate) fn place(self, own: Size) -> Rect {
        Rect {
            left: self.left as usize,
            top: self.top as usize,
            size: own,
        }
    }

    /// Each margin times `factor`, rounded down. One that is there keeps at least a pixel.
    pub(crate) fn scaled(self, factor: f64) -> Self {
        let side = |pixels: u32| ((f64::from(pixels) * factor) as u32).max(pixels.min(1));
        Self {
            left: side(self.left),
            top: side(self.top),
            right: side(self.right),
            bottom: side(self.bottom),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let parts: Vec<_> = text.split(',').map(str::trim).collect();
        if text.contains('=') {
            return Self::by_name(&parts);
        }
        let numbers = parts.into_iter().map(pixels).collect::<Option<Vec<_>>>()?;
        let [left, top, right, bottom] = match numbers[..] {
            [all] => [all; 4],
            [across, down] => [across, down, across, down],
            [left, top, right, bottom] => [left, top, right, bottom],
            _ => return None,
        };
        Some(Self {
            left,
            top,
            right,
            bottom,
        })
    }

    fn by_name(parts: &[&str]) -> Option<Self> {
        let mut margins = Self::default();
        for part in parts {
            let (name, value) = part.split_once('=')?;
            let side = match name.trim().to_lowercase().as_str() {
                "left" => &mut margins.left,
                "top" => &mut margins.top,
                "right" => &mut margins.right,
                "bottom" => &mut margins.bottom,
                _ => return None,
            };
            *side = pixels(value.trim())?;
        }
        Some(margins)
    }
}

/// Spreadsheets also write 64 as `64.0`.
fn pixels(text: &str) -> Option<u32> {
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

impl FromStr for Margins {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match Self::parse(text) {
            Some(margins) => Ok(margins),
            None => refuse_setting!(
                "outpaint",
                "{text:?} does not say how many pixels to add; give 64 for every side, \
                 left=64,right=32 for some, or four numbers for left, top, right and bottom"
            ),
        }
    }
}

impl fmt::Display for Margins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::all(self.left) {
            return write!(f, "{}", self.left);
        }
        let sides = [
            ("left", self.left),
            ("top", self.top),
            ("right", self.right),
            ("bottom", self.bottom),
        ];
        let added = sides.into_iter().filter(|&(_, pixels)| pixels > 0);
        let named: Vec<_> = added
            .map(|(name, pixels)| format!("{name}={pixels}"))
            .collect();
        f.write_str(&named.join(","))
    }
}

impl<'de> Deserialize<'de> for Margins {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text_of = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
        let parts: Vec<String> = match Value::deserialize(deserializer)? {
            Value::Array(numbers) => numbers.iter().map(text_of).collect(),
            Value::Object(sides) => sides
                .iter()
                .map(|(name, pixels)| format!("{name}={}", text_of(pixels)))
                .collect(),
            value => vec![text_of(&value)],
        };
        parts.join(",").parse().map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read_and_the_written_ones_come_back() {
        for (json, written) in [
            ("64", "64"),
            (r#""64.0""#, "64"),
            (r#""64, 0""#, "left=64,right=64"),
            ("[1, 2, 3, 4]", "left=1,top=2,right=3,bottom=4"),
            (r#""Bottom = 8, right=16""#, "right=16,bottom=8"),
            (r#"{"top": 32}"#, "top=32"),
        ] {
            let margins: Margins = serde_json::from_str(json).unwrap();
            assert_eq!(margins.to_string(), written);
            assert_eq!(written.parse::<Margins>().unwrap(), margins);
            let recorded = serde_json::to_string(&margins).unwrap();
            assert_eq!(serde_json::from_str::<Margins>(&recorded).unwrap(), margins);
        }
        for text in ["", "-8", "1,2,3", "up=4", "8,left=4", "1.5", "9999999999"] {
            assert!(text.parse::<Margins>().is_err(), "{text}");
        }
    }

    #[test]
    fn random_text_is_refused_or_comes_back() {
        let pieces = [
            "left", "top", "=", ",", " ", "0", "7", ".0", "-", "é", "99999",
        ];
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..8))
                .map(|_| pieces[random.usize(..pieces.len())])
                .collect();
            if let Ok(margins) = text.parse::<Margins>() {
                assert_eq!(margins.to_string().parse().ok(), Some(margins), "{text}");
            }
        }
    }
}
