//! The one request that every front end makes.

use std::str::FromStr;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::{Cancel, Lora, Margins, MaskMode, Picture, Result, Sampler, Scheduler};

/// One image to make. Whatever is `None` takes the model's default.
///
/// Flags, a line of a prompts file and any other JSON all become this. In JSON only `prompt` is
/// required, an unknown key is refused, and a picture is [a name](Picture).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Request {
    /// What to draw. A tag such as `<lora:ink:0.8>` adds the LoRA of that name from
    /// [the model folders](crate::ModelFiles::folders). The rest reaches the text encoder as written.
    pub prompt: String,
    /// What to steer away from, when `cfg` is not 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub negative_prompt: Option<String>,
    /// In pixels. Any size will do: the model makes the next one that it can, which is cropped.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub width: Option<usize>,
    /// In pixels.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub height: Option<usize>,
    /// A video model's frames: 1 for a still, or 5, 9, 13 and so on.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub frames: Option<usize>,
    /// Denoising steps.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub steps: Option<usize>,
    /// Classifier-free guidance, as `uncond + cfg · (cond − uncond)`. At 1 there is no
    /// unconditional pass, and 0 means the same, as in diffusers.
    /// It holds for every step, whereas a model's default may be lower in the
    /// last ones.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub cfg: Option<f32>,
    /// The guidance value of a model that takes one as an input, as FLUX.1 dev does.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub guidance: Option<f32>,
    /// The seed of `torch.Generator("cpu")`, which gives the same noise on every device. The
    /// default is random, which JSON may also write as -1.
    #[serde(
        default,
        deserialize_with = "seed",
        skip_serializing_if = "Option::is_none"
    )]
    pub seed: Option<u64>,
    /// How each step is taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampler: Option<Sampler>,
    /// How the steps are spread over the noise levels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduler: Option<Scheduler>,
    /// The sigmas are `shift·u / (1 + (shift − 1)·u)` for the model's own unshifted `u`. A model's
    /// `mu` is `ln(shift)`.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub shift: Option<f64>,
    /// The threshold of the step cache, up to 1: the higher it is, the more steps are skipped. The
    /// default is 0, which is off. In JSON, `true` is [`Self::USUAL_CACHE`].
    #[serde(
        default,
        deserialize_with = "threshold",
        skip_serializing_if = "Option::is_none"
    )]
    pub cache: Option<f32>,
    /// The adapters of this image. Changing them between images reloads no weight.
    #[serde(
        default,
        deserialize_with = "null_as_empty",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub loras: Vec<Lora>,
    /// A picture to start from (img2img). It gives the default width and height, and is fitted to
    /// any others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Picture>,
    /// The share of the steps that are run on `image`, from above 0 to 1. The default is 0.6, or 1
    /// with a mask.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub strength: Option<f64>,
    /// Repaints `image` only in a part of this (inpainting), which is usually the white one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask: Option<Picture>,
    /// The part of `mask` that is repainted. By default it follows from what the mask shows, and a
    /// mask that could be meant in two ways is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_mode: Option<MaskMode>,
    /// Extends `image` by these pixels, and paints them (outpainting). Its own pixels stay as they are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outpaint: Option<Margins>,
    /// Enlarges the picture by this factor, from 1, which is off, to 4, and refines it in a second pass.
    /// `width` and `height` are the size before that. `image` is enlarged as it is, unless `strength`,
    /// `mask` or `outpaint` says how to change it first.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub upscale: Option<f64>,
    /// The share of the steps that refine the enlarged picture. The default is 0.25.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub upscale_strength: Option<f64>,
    /// What the model's ControlNet is to follow. Without `image`, it gives the default width and
    /// height.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_image: Option<Picture>,
    /// What the ControlNet's hints are multiplied by. The default is 0.75.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub control_scale: Option<f32>,
    /// Up to ten pictures, in order, that the prompt edits or draws from. Each family fits them in its
    /// own way. Without `image`, they give the default width and height.
    #[serde(
        default,
        deserialize_with = "null_as_empty",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub references: Vec<Picture>,
    /// References are fitted to the area of a square with this side, from 32 to 2048. The default is
    /// the family's.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub reference_size: Option<usize>,
    /// The picture that a video starts from. It gives the default size its proportions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_frame: Option<Picture>,
    /// The picture that a video with a `first_frame` ends on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_frame: Option<Picture>,
    /// The longest side of the tiles in which the VAE encodes pictures: a multiple of 64, from 128.
    /// By default there are tiles only if [the plan](crate::Plan) needs them.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub encode_tile: Option<usize>,
    /// The same for decoding.
    #[serde(
        default,
        deserialize_with = "number",
        skip_serializing_if = "Option::is_none"
    )]
    pub decode_tile: Option<usize>,
    /// Whether an [`Event::Preview`](crate::Event::Preview) follows each step.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub previews: bool,
}

/// What one of a request's pictures is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PictureRole {
    Start,
    Mask,
    Control,
    FirstFrame,
    LastFrame,
    /// By its place among the references, from 0.
    Reference(usize),
}

impl PictureRole {
    /// All but the references.
    pub const ALL: [Self; 5] = [
        Self::Start,
        Self::Mask,
        Self::Control,
        Self::FirstFrame,
        Self::LastFrame,
    ];

    /// Its field of [`Request`].
    pub fn field(self) -> &'static str {
        match self {
            Self::Start => "image",
            Self::Mask => "mask",
            Self::Control => "control_image",
            Self::FirstFrame => "first_frame",
            Self::LastFrame => "last_frame",
            Self::Reference(_) => "references",
        }
    }
}

impl Request {
    /// The threshold of [the step cache](Self::cache) when it is only switched on.
    pub const USUAL_CACHE: f32 = 0.2;

    /// A request for `prompt`, with the model's defaults and a random seed.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self {
            prompt: prompt.into(),
            ..Self::default()
        }
    }

    /// This request, with `base`'s value wherever it has none. Its prompt and its LoRAs are always
    /// its own.
    pub fn or(self, base: &Self) -> Self {
        Self {
            prompt: self.prompt,
            negative_prompt: self
                .negative_prompt
                .or_else(|| base.negative_prompt.clone()),
            width: self.width.or(base.width),
            height: self.height.or(base.height),
            frames: self.frames.or(base.frames),
            steps: self.steps.or(base.steps),
            cfg: self.cfg.or(base.cfg),
            guidance: self.guidance.or(base.guidance),
            seed: self.seed.or(base.seed),
            sampler: self.sampler.or(base.sampler),
            scheduler: self.scheduler.or(base.scheduler),
            shift: self.shift.or(base.shift),
            cache: self.cache.or(base.cache),
            loras: self.loras,
            image: self.image.or_else(|| base.image.clone()),
            strength: self.strength.or(base.strength),
            mask: self.mask.or_else(|| base.mask.clone()),
            mask_mode: self.mask_mode.or(base.mask_mode),
            outpaint: self.outpaint.or(base.outpaint),
            upscale: self.upscale.or(base.upscale),
            upscale_strength: self.upscale_strength.or(base.upscale_strength),
            control_image: self.control_image.or_else(|| base.control_image.clone()),
            control_scale: self.control_scale.or(base.control_scale),
            references: match self.references.is_empty() {
                true => base.references.clone(),
                false => self.references,
            },
            reference_size: self.reference_size.or(base.reference_size),
            first_frame: self.first_frame.or_else(|| base.first_frame.clone()),
            last_frame: self.last_frame.or_else(|| base.last_frame.clone()),
            encode_tile: self.encode_tile.or(base.encode_tile),
            decode_tile: self.decode_tile.or(base.decode_tile),
            previews: self.previews || base.previews,
        }
    }

    /// [`Self::cfg`], with 1 in place of 0.
    pub fn cfg_scale(&self) -> Option<f32> {
        self.cfg.map(|cfg| if cfg == 0.0 { 1.0 } else { cfg })
    }

    /// [`Self::outpaint`], if it adds any pixels.
    pub(crate) fn margins(&self) -> Option<Margins> {
        self.outpaint.filter(|margins| !margins.is_empty())
    }

    /// Replaces each picture that is [only a name](Picture::unread) with what `read` makes of that
    /// name.
    ///
    /// `|name| Picture::open(name)` takes names as paths. A server would look them up among its
    /// uploads instead.
    pub fn read_pictures(&mut self, mut read: impl FnMut(&str) -> Result<Picture>) -> Result<()> {
        let single = [
            &mut self.image,
            &mut self.mask,
            &mut self.control_image,
            &mut self.first_frame,
            &mut self.last_frame,
        ];
        for picture in single.into_iter().flatten().chain(&mut self.references) {
            if picture.size().is_none() {
                *picture = read(picture.name())?;
            }
        }
        Ok(())
    }

    /// Looks over its mask, if that is read. It is the one part of checking a request that takes long.
    pub(crate) fn survey_mask(&self, cancel: &Cancel) -> Result<()> {
        if let Some(Ok(mask)) = self.mask.as_ref().map(Picture::contents) {
            mask.survey_until(cancel)?;
        }
        Ok(())
    }

    /// The pictures that it has.
    pub fn pictures(&self) -> impl Iterator<Item = &Picture> {
        let roles = self.picture_roles().into_iter();
        roles.filter_map(|role| self.picture(role))
    }

    pub(crate) fn picture(&self, role: PictureRole) -> Option<&Picture> {
        match role {
            PictureRole::Start => self.image.as_ref(),
            PictureRole::Mask => self.mask.as_ref(),
            PictureRole::Control => self.control_image.as_ref(),
            PictureRole::FirstFrame => self.first_frame.as_ref(),
            PictureRole::LastFrame => self.last_frame.as_ref(),
            PictureRole::Reference(index) => self.references.get(index),
        }
    }

    pub(crate) fn picture_roles(&self) -> Vec<PictureRole> {
        let is_given = |role: &PictureRole| self.picture(*role).is_some();
        let single = PictureRole::ALL.into_iter().filter(is_given);
        let references = (0..self.references.len()).map(PictureRole::Reference);
        single.chain(references).collect()
    }
}

/// Exports from spreadsheets and data frames also write 512 as `512.0` or `"512"`.
fn number<'de, D: Deserializer<'de>, T: FromStr>(deserializer: D) -> Result<Option<T>, D::Error> {
    let Some(value) = Option::<Value>::deserialize(deserializer)? else {
        return Ok(None);
    };
    let text = match value.as_str() {
        Some(text) => text.trim().into(),
        None => value.to_string(),
    };
    match text.strip_suffix(".0").unwrap_or(&text).parse() {
        Ok(number) => Ok(Some(number)),
        Err(_) => Err(D::Error::custom(format!(
            "{value} is not a number that this setting can take"
        ))),
    }
}

/// A number, or a yes or a no as JSON or a spreadsheet writes it.
fn threshold<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f32>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let word = value.as_str().map_or(value.to_string(), str::to_lowercase);
    match word.trim() {
        "true" | "yes" | "on" => Ok(Some(Request::USUAL_CACHE)),
        "false" | "no" | "off" => Ok(Some(0.0)),
        _ => number(value).map_err(D::Error::custom),
    }
}

/// AUTOMATIC1111's web UI and others write a random seed as -1.
fn seed<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    match number::<D, i128>(deserializer)? {
        None | Some(-1) => Ok(None),
        Some(seed) => u64::try_from(seed).map(Some).map_err(|_| {
            D::Error::custom(format!("{seed} is not a number that this setting can take"))
        }),
    }
}

fn null_as_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}
