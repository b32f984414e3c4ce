//! A finished picture, what it cost, and its files.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::gallery;
use crate::error::refuse;
use crate::media::png::{self, Frames, Texts};
use crate::media::{mp4, record, still, writes};
use crate::{Error, FileFormat, Result, Settings};

/// An output: a generated picture or video.
#[derive(Clone)]
#[non_exhaustive]
pub struct Image {
    /// 8-bit RGB, row by row, `settings.width` by `settings.height`. A video's frames follow one
    /// another.
    pub pixels: Vec<u8>,
    /// One value a pixel, if the model made a transparent picture or an inpainted one has kept some
    /// transparency.
    pub alpha: Option<Vec<u8>>,
    /// The colour space of `pixels`, if it is an inpainted picture's own and not sRGB.
    pub icc_profile: Option<Vec<u8>>,
    /// Everything that decided the picture.
    pub settings: Settings,
    /// Whether its files carry [its settings](Settings::recorded). They do unless this is cleared.
    pub has_metadata: bool,
    /// Where it was computed: `cpu`, `cuda[:N]` or `wgpu[:N]`.
    pub device: String,
    /// The steps for which [the step cache](crate::Request::cache) stood in.
    pub steps_skipped: usize,
    /// Where the time went.
    pub seconds: Seconds,
    /// The memory that was planned and used.
    pub memory: Memory,
}

/// Wall-clock time by stage.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Seconds {
    /// Waiting for files, the device and weights. A pipeline's first image includes
    /// [`Pipeline::open`](crate::Pipeline::open).
    pub load: f64,
    /// Tokenizing and encoding the prompts, and encoding any pictures.
    pub encode: f64,
    /// All steps.
    pub denoise: f64,
    /// The VAE.
    pub decode: f64,
    /// Everything, up to pixels on the host.
    pub total: f64,
    /// Each step.
    pub steps: Vec<f64>,
}

/// Bytes of ggdit's own allocations on the device.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// What the plan reserved before the run.
    pub planned_bytes: u64,
    /// The most that the run held at once.
    pub peak_bytes: u64,
    /// The spare memory that held decoded weights beside that. See [`Plan::kept_bytes`](crate::Plan::kept_bytes).
    pub kept_bytes: u64,
}

/// The JSON that reports a saved image.
#[derive(Clone, Debug, Serialize)]
pub struct ImageReport<'a> {
    output: String,
    device: &'a str,
    #[serde(flatten)]
    settings: &'a Settings,
    steps_skipped: usize,
    seconds: &'a Seconds,
    memory: Memory,
}

impl Image {
    /// Encodes a PNG with the settings in two text chunks: `parameters` for galleries, and `ggdit`
    /// as JSON. A video becomes an animated PNG.
    pub fn to_png(&self) -> Result<Vec<u8>> {
        self.encode(FileFormat::Png)
    }

    /// Encodes a JPEG of a `quality` from 1 to 100. [`Self::encode`] takes 95.
    pub fn to_jpeg(&self, quality: u8) -> Result<Vec<u8>> {
        check_format(&self.settings, Path::new("the image"), FileFormat::Jpeg)?;
        still::jpeg(&self.to_frames(), self.texts()?, quality)
    }

    /// Encodes an MP4 with the settings as JSON in its `comment` tag. It needs `ffmpeg` on the
    /// path.
    pub fn to_mp4(&self) -> Result<Vec<u8>> {
        self.encode(FileFormat::Mp4)
    }

    /// Encodes a file of `format`. A JPEG or a WebP has the settings in its EXIF data.
    pub fn encode(&self, format: FileFormat) -> Result<Vec<u8>> {
        self.file_for(Path::new("the image"), format)
    }

    /// Saves it at `path`, in [the format of that name](FileFormat::of_name) or else as a PNG. The
    /// file appears whole or not at all, and replaces only a writable one of the same format.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let format = FileFormat::of_name(path).unwrap_or(FileFormat::Png);
        writes::replace(path, format, &self.file_for(path, format)?)
    }

    /// Like [`save`](Self::save), but numbers the name if it is taken. Returns the path that was
    /// used.
    pub fn save_new(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        let format = FileFormat::of_name(path).unwrap_or(FileFormat::Png);
        writes::create(path, &self.file_for(path, format)?).map_err(Error::writing(path))
    }

    /// The pixels of each frame. A still has one.
    pub fn frames(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.pixels.chunks((3 * self.settings.size().area()).max(1))
    }

    /// Its settings, times and memory, and the `output` that it was saved as, to serialize.
    pub fn report(&self, output: &Path) -> ImageReport<'_> {
        ImageReport {
            output: output.to_string_lossy().into(),
            device: &self.device,
            settings: &self.settings,
            steps_skipped: self.steps_skipped,
            seconds: &self.seconds,
            memory: self.memory,
        }
    }

    /// Adds what the `first` of two passes took to what this one did.
    pub(crate) fn count_in(&mut self, first: Self) {
        self.steps_skipped += first.steps_skipped;

        self.seconds.load += first.seconds.load;
        self.seconds.encode += first.seconds.encode;
        self.seconds.denoise += first.seconds.denoise;
        self.seconds.decode += first.seconds.decode;
        self.seconds.steps.splice(..0, first.seconds.steps);

        let memory = &mut self.memory;
        memory.planned_bytes = memory.planned_bytes.max(first.memory.planned_bytes);
        memory.peak_bytes = memory.peak_bytes.max(first.memory.peak_bytes);
        memory.kept_bytes = memory.kept_bytes.max(first.memory.kept_bytes);
    }

    /// `path` stands for the file in an error.
    fn file_for(&self, path: &Path, format: FileFormat) -> Result<Vec<u8>> {
        check_format(&self.settings, path, format)?;
        let texts = self.texts()?;
        let image = &self.to_frames();
        match format {
            FileFormat::Jpeg => still::jpeg(image, texts, still::JPEG_QUALITY),
            FileFormat::WebP => still::webp(image, texts),
            FileFormat::Mp4 => {
                let record = texts.as_ref().map(|texts| texts.record.as_str());
                let _temporary_files = writes::in_progress();
                mp4::encode(image.pixels, image.size, image.fps, record)
                    .map_err(Error::writing(path))
            }
            FileFormat::Png | FileFormat::Gguf => png::encode(image, texts),
        }
    }

    fn to_frames(&self) -> Frames<'_> {
        Frames {
            pixels: &self.pixels,
            alpha: self.alpha.as_deref(),
            icc_profile: self.icc_profile.as_deref(),
            size: self.settings.size(),
            fps: self.settings.fps.unwrap_or(1),
        }
    }

    fn texts(&self) -> Result<Option<Texts>> {
        if !self.has_metadata {
            return Ok(None);
        }
        let settings = self.settings.recorded();
        Ok(Some(Texts {
            gallery: gallery::parameters(&settings),
            record: record::write(&settings)?,
        }))
    }
}

/// Fails unless a file of `format` can hold an image of `settings`. `path` stands for it.
pub(crate) fn check_format(settings: &Settings, path: &Path, format: FileFormat) -> Result<()> {
    let size = settings.size();
    let longest = size.width.max(size.height);
    let is_video = settings.frames.is_some_and(|frames| frames > 1);
    let is_even = size.width.is_multiple_of(2) && size.height.is_multiple_of(2);
    let what = match format {
        FileFormat::Gguf => "an image".into(),
        FileFormat::Jpeg | FileFormat::WebP if is_video => "a video".into(),
        FileFormat::Jpeg if longest > still::MAX_JPEG_SIDE => format!("{size} pixels"),
        FileFormat::WebP if longest > still::MAX_WEBP_SIDE => format!("{size} pixels"),
        FileFormat::Mp4 if !is_even => format!("{size} pixels, since its sides must be even"),
        _ => return Ok(()),
    };
    let name = path.display();
    refuse!(Output, "{name}: {format} cannot hold {what}; a PNG can")
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image")
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
