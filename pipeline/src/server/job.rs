//! One request's work, and what its client hears of it.

use axum::body::Bytes;
use serde_json::{Value, json};

use super::description::Description;
use super::listing::ListedModel;
use super::options::Pinning;
use super::refusal::Refusal;
use super::upload::Uploads;
use crate::{FileFormat, Picture, Request, Settings, Stage};

pub(super) struct Job {
    pub model: ListedModel,
    pub description: Description,
    /// Its pictures are names among `uploads`.
    pub request: Request,
    pub uploads: Uploads,
    /// The images to make, whose seeds count up.
    pub count: usize,
    pub previews: Previews,
    pub output: Output,
    /// Whether a mask with any transparency is repainted there, as OpenAI's is.
    pub erased_is_repainted: bool,
    /// Whether AUTOMATIC1111's calls show its progress and can interrupt it.
    pub is_interruptible: bool,
    /// What was chosen in place of what the client sent.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Previews {
    /// So many for each image, spread over its steps.
    Spread(usize),
    EachStep,
}

#[derive(Clone, Copy)]
pub(super) struct Output {
    pub format: FileFormat,
    /// From 0 to 100.
    pub jpeg_quality: Option<u8>,
    pub background: Background,
    /// Whether it goes to the output folder, and not into the reply.
    pub is_saved: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Background {
    /// As the prompt and the pictures make it.
    Auto,
    /// A transparent picture is laid over white.
    Opaque,
    /// The model is asked for a transparent picture.
    Transparent,
}

impl Default for Output {
    fn default() -> Self {
        Self {
            format: FileFormat::Png,
            jpeg_quality: None,
            background: Background::Auto,
            is_saved: false,
        }
    }
}

impl Job {
    /// Makes it an edit of `pictures`, in the best way that the model has.
    pub fn edit(&mut self, pictures: Vec<Picture>) {
        let can = self.description.can;
        let request = &mut self.request;
        let first = pictures.first().cloned();
        let is_redrawn =
            request.mask.is_some() || request.strength.is_some() || request.outpaint.is_some();
        let is_video = request.frames.is_some_and(|frames| frames > 1);

        if can.references {
            request.image = first.filter(|_| is_redrawn);
            request.references.splice(..0, pictures);
            return;
        }
        if can.needs_first_frame || (can.first_frame && is_video && !is_redrawn) {
            request.first_frame = first;
        } else {
            request.image = first;
        }
        if pictures.len() > 1 {
            let note = "this model takes no references, so only the first picture was used";
            self.notes.push(note.into());
        }
    }

    /// A client of an API for pictures gets a still from a video model, unless it asks for a video.
    pub fn prefer_a_still(&mut self) {
        if self.description.can.video && self.request.first_frame.is_none() {
            self.request.frames.get_or_insert(1);
        }
    }

    /// With [`Pinning::Always`], leaves the sampling to the model.
    pub fn pin(&mut self, pinning: Pinning) {
        if pinning != Pinning::Always {
            return;
        }
        let request = &mut self.request;
        let were_sent = [
            request.steps.take().is_some(),
            request.cfg.take().is_some(),
            request.sampler.take().is_some(),
            request.scheduler.take().is_some(),
        ];
        if were_sent.contains(&true) {
            let note = "this server always uses the model's own steps, CFG, sampler and scheduler";
            self.notes.push(note.into());
        }
    }
}

/// News of a job. The last is `Done` or `Failed`.
pub(super) enum Update {
    Queued {
        ahead: usize,
    },
    /// It has left the queue, and its model is being opened.
    Started,
    /// The model has taken its settings, and it fits.
    Accepted,
    Stage {
        /// Which of the job's images, from 0.
        index: usize,
        stage: Stage,
    },
    Step {
        index: usize,
        done: usize,
        total: usize,
        seconds_left: Option<f64>,
    },
    Preview {
        index: usize,
        width: usize,
        height: usize,
        png: Bytes,
    },
    Warning(String),
    Note(String),
    Image(Box<Made>),
    Done,
    Failed(Refusal),
}

/// A finished image.
pub(super) struct Made {
    pub index: usize,
    pub file: MadeFile,
    /// As its file records them.
    pub settings: Settings,
    /// The model's name in the server's list.
    pub model: String,
    pub is_transparent: bool,
    /// The pipeline's time, without the queue's or the file's.
    pub seconds: f64,
}

pub(super) enum MadeFile {
    Bytes(Bytes),
    /// Its name in the output folder.
    Saved(String),
}

impl Made {
    /// What was used, but for the prompts: a reply echoes no text.
    pub fn used(&self) -> Value {
        let mut used = to_json(&self.settings);
        if let Some(fields) = used.as_object_mut() {
            fields.remove("prompt");
            fields.remove("negative_prompt");
            fields.insert("model".into(), json!(self.model));
        }
        used
    }
}

/// It goes through text, so that a 32-bit 0.8 does not become 0.800000011920929.
pub(super) fn to_json(value: &impl serde::Serialize) -> Value {
    let text = serde_json::to_string(value).unwrap_or_default();
    serde_json::from_str(&text).unwrap_or_default()
}
