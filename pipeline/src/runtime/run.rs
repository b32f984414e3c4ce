//! One image on one backend: the models that it wants, and the keys of what it may find cached.

use std::sync::Arc;

use dit_models::autoencoders::Autoencoder;
use dit_models::text_encoders::PictureFeatures;
use ggml_kernels::{Backend, Cancel};
use image::DynamicImage;

use super::job::Job;
use super::plan::Plan;
use super::resident::Wanted;
use super::stages::clip::Clip;
use super::stages::encode_references;
use crate::families::text::EncoderInput;
use crate::load::Model;
use crate::load::adapted::AdaptedEncoders;
use crate::load::experts::{Experts, Placement};
use crate::load::lora::Loras;
use crate::load::text_encoders::EncoderKey;
use crate::load::transformer::TransformerKey;
use crate::load::vae::VaeKey;
use crate::load::vision_tower::VisionTowerKey;
use crate::{Result, Stage};

/// One image to make.
pub(super) struct RunContext<'a> {
    pub model: &'a Model,
    pub job: &'a Job<'a>,
    pub plan: &'a Plan,
    pub cancel: &'a Cancel,
    /// The most that each cache on the host may keep.
    pub cache_bytes: u64,
}

/// A [`RunContext`] on one backend.
pub(super) struct Run<'a, B: Backend> {
    /// A handle that the run's flag stops.
    pub backend: B,
    /// That flag, for the work on the host.
    pub cancel: &'a Cancel,
    pub model: &'a Model,
    pub job: &'a Job<'a>,
    pub plan: &'a Plan,
    pub encoder: Wanted<'a, Vec<EncoderKey>>,
    pub encoder_loras: Loras,
    pub shown: Option<Shown>,
    pub transformer: Wanted<'a, TransformerKey>,
    pub vae: Wanted<'a, VaeKey>,
}

#[derive(PartialEq)]
pub(super) struct EmbeddingKey {
    encoders: Vec<EncoderKey>,
    loras: Loras,
    input: EncoderInput,
    shown: Option<Shown>,
}

/// The references that a text encoder is shown, and what looks at them.
#[derive(Clone, PartialEq)]
pub(super) struct Shown {
    tower: VisionTowerKey,
    pub references: Vec<Arc<DynamicImage>>,
}

impl EmbeddingKey {
    /// What it keeps alive.
    pub fn bytes(&self) -> usize {
        let references = self.shown.iter().flat_map(|shown| &shown.references);
        references.map(|picture| picture.as_bytes().len()).sum()
    }
}

#[derive(PartialEq)]
pub(super) struct PosteriorKey {
    vae: VaeKey,
    pub tile: Option<usize>,
    clip: Clip,
}

impl<'a, B: Backend> Run<'a, B> {
    pub fn new(backend: &B, context: &RunContext<'a>) -> Self {
        let RunContext {
            model,
            job,
            plan,
            cancel,
            ..
        } = *context;
        let tower = model
            .vision_tower
            .as_ref()
            .filter(|_| job.shape.shows_references());
        let shown = tower.map(|tower| Shown {
            tower: tower.key.clone(),
            references: job.images.references().cloned().collect(),
        });
        Self {
            backend: backend.with_cancel(cancel.clone()),
            cancel,
            model,
            job,
            plan,
            encoder: Wanted {
                key: model.encoder_keys(),
                plan: plan.stage(Stage::Encode),
                user: model,
            },
            encoder_loras: job.shape.loras.of_encoders(),
            shown,
            transformer: Wanted {
                key: model.transformer.key(model.precision),
                plan: plan.stage(Stage::Denoise),
                user: model,
            },
            vae: Wanted {
                key: model.vae.key.clone(),
                plan: plan.stage(Stage::Decode),
                user: model,
            },
        }
    }

    /// What the budget has beyond this run's needs.
    pub fn spare_bytes(&self) -> u64 {
        let budget = self.plan.budget_bytes.unwrap_or(u64::MAX);
        budget.saturating_sub(self.plan.most_held())
    }

    pub fn bind_encoders(&self, streamed_share: f64) -> Result<AdaptedEncoders<B>> {
        AdaptedEncoders::bind(
            &self.model.encoders,
            &self.encoder_loras,
            &self.backend.with_streaming(streamed_share),
        )
    }

    pub fn placement(&self) -> Placement {
        let plan = self.plan.stage(Stage::Denoise);
        let canvas = &self.job.shape.canvas;
        Placement {
            without_references: self.model.transformer.can_leave_out_references(canvas),
            precision: self.model.precision,
            streamed_share: plan.streamed_share,
            takes_turns: plan.takes_turns,
        }
    }

    /// Binds what the first step needs.
    pub fn bind_transformer(&self) -> Result<Experts<B>> {
        let source = &self.model.transformer;
        let turns = source.steps_by_turn(&self.job.schedule);
        let first = turns
            .iter()
            .position(|steps| !steps.is_empty())
            .unwrap_or(0);
        let loras = &self.job.shape.loras;
        Experts::bind(source, self.placement(), first, loras, &self.backend)
    }

    /// Binds a VAE's encoder that takes all of the job's clips.
    pub fn bind_image_encoder(&self) -> Result<Box<dyn Autoencoder<B>>> {
        let mut clips = self.job.images.for_the_vae();
        let bound = match clips.any(|clip| clip.latent_frames > 1) {
            true => self.model.vae.video_encoder(&self.backend)?,
            false => self.model.vae.encoder(&self.backend)?,
        };
        Ok(bound.model)
    }

    pub fn bind_decoder(&self) -> Result<Box<dyn Autoencoder<B>>> {
        Ok(self.model.vae.decoder(&self.backend)?.model)
    }

    /// What the text encoder reads of the references, if it is shown them.
    pub fn encode_references(&self) -> Result<Vec<PictureFeatures<B>>> {
        let Some(shown) = &self.shown else {
            return Ok(Vec::new());
        };
        let patches = shown
            .references
            .iter()
            .map(|picture| encode_references::patches(picture, self.cancel));
        let streamed_share = self.encoder.plan.streamed_share;
        encode_references::run(&self.backend, self.model, streamed_share, patches)
    }

    pub fn embedding_key(&self, input: &EncoderInput) -> EmbeddingKey {
        EmbeddingKey {
            encoders: self.encoder.key.clone(),
            loras: self.encoder_loras.clone(),
            input: input.clone(),
            shown: self.shown.clone(),
        }
    }

    pub fn posterior_key(&self, clip: &Clip) -> PosteriorKey {
        PosteriorKey {
            vae: self.vae.key.clone(),
            tile: self.plan.stage(Stage::EncodeImage).tile,
            clip: clip.clone(),
        }
    }
}
