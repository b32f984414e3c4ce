//! Pictures that come in.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ggml_kernels::Cancel;
use image::{DynamicImage, RgbImage, RgbaImage};
use moxcms::CmsError;
use serde::{Deserialize, Serialize};

use super::aside;
use super::colour::Profile;
use super::decode;
use super::decoded::Decoded;
use super::hash;
use super::mask::Survey;
use super::raster::PIECE;
use super::size::Size;
use crate::{Error, Result, byte_size};

/// The most that is read of a file or a pipe. The largest picture needs less, even uncompressed.
const MAX_FILE_BYTES: u64 = 1_000_000_000;

/// An input: a picture to start from, a mask or a control image. Clones share the pixels.
///
/// In JSON it is its name alone. Deserializing reads no file: the caller decides what a name may
/// stand for, in [`Request::read_pictures`](crate::Request::read_pictures).
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Picture {
    name: String,
    contents: Option<Arc<Contents>>,
}

/// What a picture has once it is read.
pub(crate) struct Contents {
    /// Upright, in 8 bits, and in the colour space of `profile`.
    pub pixels: DynamicImage,
    /// `None` for sRGB.
    pub profile: Option<Profile>,
    /// See [`Picture::hash`].
    pub hash: String,
    survey: OnceLock<Survey>,
}

impl Picture {
    /// A file with more pixels than this is refused before it is decoded.
    pub const MAX_PIXELS: u64 = decode::MAX_PIXELS;

    /// Decodes a PNG, JPEG or WebP file of any colour type and depth, and turns it as its EXIF data
    /// says.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_within(path.as_ref(), u64::MAX)
    }

    /// [`Self::open`], unless decoding would take more than `max_bytes` of memory.
    pub(crate) fn open_within(path: &Path, max_bytes: u64) -> Result<Self> {
        let name = path.to_string_lossy();
        if hash::is_of_picture(&name) && !path.exists() {
            let problem = "only this hash of the picture is recorded; give the picture's own file";
            return Err(Self::unread(name).refusal(problem));
        }
        let attempt = || {
            let mut file = File::open(path)?;
            let mut bytes = Vec::new();
            (&mut file).take(32).read_to_end(&mut bytes)?;
            decode::format_of(&bytes)?;
            let file_bytes = file.metadata()?.len();
            if file_bytes > max_bytes.min(MAX_FILE_BYTES) {
                let size = byte_size(file_bytes);
                let limit = byte_size(max_bytes.min(MAX_FILE_BYTES));
                return Err(
                    format!("its file has {size} and {limit} can be used; scale it down").into(),
                );
            }
            bytes.reserve_exact(file_bytes as usize);
            file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
            Contents::read(&bytes, max_bytes)
        };
        Self::named(&name, attempt())
    }

    /// [`Self::open`] for a file in memory. `name` stands for it in messages and in
    /// [`Settings`](crate::Settings).
    pub fn from_bytes(name: &str, bytes: &[u8]) -> Result<Self> {
        Self::from_bytes_within(name, bytes, u64::MAX)
    }

    /// [`Self::from_bytes`], which gives [`Error::Cancelled`] as soon as `cancel` is set. The decoder
    /// then finishes unheeded, on a thread of its own.
    pub fn from_bytes_until(name: &str, bytes: Vec<u8>, cancel: &Cancel) -> Result<Self> {
        let name = name.to_owned();
        aside::run(cancel, move || Self::from_bytes(&name, &bytes))
    }

    /// [`Self::from_bytes`], unless decoding would take more than `max_bytes` of memory.
    pub(crate) fn from_bytes_within(name: &str, bytes: &[u8], max_bytes: u64) -> Result<Self> {
        Self::named(name, Contents::read(bytes, max_bytes))
    }

    /// The size that the header of a file in memory states, before any turn.
    #[cfg(feature = "server")]
    pub(crate) fn stored_size(name: &str, bytes: &[u8]) -> Result<Size> {
        let sides = decode::stored_sides(bytes);
        let (width, height) = sides.map_err(|reason| Self::unusable(name, &reason))?;
        Ok(Size::new(width as usize, height as usize))
    }

    /// 8-bit sRGB `pixels`, row by row, such as those of a generated [`Image`](crate::Image).
    pub fn from_rgb(name: &str, width: usize, height: usize, pixels: Vec<u8>) -> Result<Self> {
        Self::from_pixels(name, Size::new(width, height), pixels, false)
    }

    /// [`Self::from_rgb`] with each pixel's alpha after its colour.
    pub fn from_rgba(name: &str, width: usize, height: usize, pixels: Vec<u8>) -> Result<Self> {
        Self::from_pixels(name, Size::new(width, height), pixels, true)
    }

    fn from_pixels(name: &str, size: Size, pixels: Vec<u8>, has_alpha: bool) -> Result<Self> {
        let attempt = || {
            let width = u32::try_from(size.width)?;
            let height = u32::try_from(size.height)?;
            decode::check_size((width, height))?;
            let (channels, count) = if has_alpha { (4, "four") } else { (3, "three") };
            let fills = pixels.len() == channels * size.area();
            let picture = match has_alpha {
                true => RgbaImage::from_raw(width, height, pixels).map(DynamicImage::from),
                false => RgbImage::from_raw(width, height, pixels).map(DynamicImage::from),
            };
            let problem = format!("it needs {count} bytes for each pixel");
            let picture = picture.filter(|_| fills).ok_or(problem)?;
            let shape = format!("{width}x{height}");
            Ok(Contents {
                hash: hash::of_picture(&mut shape.as_bytes().chain(picture.as_bytes()))?,
                pixels: picture,
                profile: None,
                survey: OnceLock::new(),
            })
        };
        Self::named(name, attempt())
    }

    /// A picture that only this process knows, in the colour space of `icc_profile` or else in sRGB.
    /// Hashing it would take time, so a number stands for it in caches.
    pub(crate) fn made(name: &str, pixels: DynamicImage, icc_profile: Option<Vec<u8>>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let key = format!("made as number {}", COUNT.fetch_add(1, Relaxed));
        let profile = icc_profile.and_then(|icc| Profile::parse(icc, true));
        Self::unread(name).with_pixels(pixels, profile, key)
    }

    /// A black picture, to stand for one of its `size` in checks and plans.
    pub(crate) fn blank(name: &str, size: Size) -> Self {
        let pixels = RgbImage::new(size.width as u32, size.height as u32);
        Self::made(name, pixels.into(), None)
    }

    /// A name whose pixels are yet to be read.
    pub fn unread(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            contents: None,
        }
    }

    /// The file in `folder` whose [hash](Self::hash) is `hash`.
    pub fn find(hash: &str, folder: impl AsRef<Path>) -> Option<PathBuf> {
        hash::find_picture(hash, folder.as_ref())
    }

    /// A picture of the same name that was made from this one. `key` serves as its hash in caches.
    pub(super) fn with_pixels(
        &self,
        pixels: DynamicImage,
        profile: Option<Profile>,
        key: String,
    ) -> Self {
        let contents = Contents {
            pixels,
            profile,
            hash: key,
            survey: OnceLock::new(),
        };
        Self {
            name: self.name.clone(),
            contents: Some(Arc::new(contents)),
        }
    }

    fn named(name: &str, contents: Decoded<Contents>) -> Result<Self> {
        match contents {
            Ok(contents) => Ok(Self {
                name: name.into(),
                contents: Some(Arc::new(contents)),
            }),
            Err(reason) => Err(Self::unusable(name, &reason)),
        }
    }

    fn unusable(name: &str, reason: &dyn fmt::Display) -> Error {
        Self::unread(name).refusal(format!("cannot use this picture: {reason}"))
    }

    /// The path or name as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `sha256:HASH+BYTES` of its file, which is all that an image's record says of it. `None` if it
    /// is [unread](Self::unread).
    pub fn hash(&self) -> Option<&str> {
        Some(&self.contents.as_ref()?.hash)
    }

    /// The width and the height, once it is turned upright. `None` if it is [unread](Self::unread).
    pub fn size(&self) -> Option<(usize, usize)> {
        let size = self.contents.as_ref()?.size();
        Some((size.width, size.height))
    }

    /// The memory that its pixels take.
    pub(crate) fn bytes(&self) -> u64 {
        let contents = self.contents.as_ref();
        contents.map_or(0, |contents| contents.pixels.as_bytes().len() as u64)
    }

    pub(crate) fn contents(&self) -> Result<&Contents> {
        let unread =
            || self.refusal("this picture is only a name; read the request's pictures first");
        self.contents.as_deref().ok_or_else(unread)
    }

    pub(crate) fn refusal(&self, problem: impl Into<String>) -> Error {
        Error::Picture {
            name: self.name.clone(),
            problem: problem.into(),
        }
    }

    /// Converts RGB `pixels` from its colour space.
    pub(super) fn convert_to_srgb(&self, pixels: &mut [u8], cancel: &Cancel) -> Result<()> {
        self.convert(pixels, cancel, Profile::convert_to_srgb)
    }

    /// Converts RGB `pixels` to its colour space, if [that can hold them](Profile::can_hold_srgb).
    pub(super) fn convert_from_srgb(&self, pixels: &mut [u8], cancel: &Cancel) -> Result<()> {
        self.convert(pixels, cancel, Profile::convert_from_srgb)
    }

    fn convert(
        &self,
        pixels: &mut [u8],
        cancel: &Cancel,
        conversion: fn(&Profile, &mut [u8]) -> Result<(), CmsError>,
    ) -> Result<()> {
        let Some(profile) = &self.contents()?.profile else {
            return Ok(());
        };
        for piece in pixels.chunks_mut(3 * PIECE) {
            cancel.check()?;
            conversion(profile, piece).map_err(|error| {
                self.refusal(format!(
                    "cannot use its colour profile ({error}); save it as sRGB"
                ))
            })?;
        }
        Ok(())
    }
}

impl Contents {
    fn read(mut file: &[u8], max_bytes: u64) -> Decoded<Self> {
        let (pixels, profile) = decode::decode(file, max_bytes)?;
        Ok(Self {
            pixels,
            profile,
            hash: hash::of_picture(&mut file)?,
            survey: OnceLock::new(),
        })
    }

    pub fn size(&self) -> Size {
        Size::of(&self.pixels)
    }

    /// What it says as a mask, which is worked out once.
    pub fn survey_until(&self, cancel: &Cancel) -> Result<&Survey> {
        if let Some(survey) = self.survey.get() {
            return Ok(survey);
        }
        let survey = Survey::new(&self.pixels, cancel)?;
        Ok(self.survey.get_or_init(|| survey))
    }

    /// [`Self::survey_until`] without a flag. A caller that can be cancelled calls that one first.
    pub fn survey(&self) -> &Survey {
        let survey = self.survey_until(&Cancel::new());
        survey.expect("nothing can set its flag")
    }
}

impl PartialEq for Contents {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
    }
}

impl From<String> for Picture {
    fn from(name: String) -> Self {
        Self::unread(name)
    }
}

impl From<Picture> for String {
    fn from(picture: Picture) -> Self {
        picture.name
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Picture({:?}, {:?})", self.name, self.size())
    }
}
