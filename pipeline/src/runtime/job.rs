//! A request made ready to run: checked, tokenized, scheduled and fitted, all on the host.

use std::sync::Arc;

use dit_models::Grid;

use super::shape::Shape;
use super::stages::fit_images::{self, FittedImages};
use super::stages::fit_remarks;
use crate::families::Recipe;
use crate::families::text::{EncoderInput, Truncation};
use crate::load::Model;
use crate::load::extent::Extent;
use crate::load::lora::Loras;
use crate::load::passes::Pass;
use crate::load::tokenizer::Tokenizer;
use crate::media::fit::Framing;
use crate::request::prompt;
use crate::sampling::schedule::Schedule;
use crate::sampling::{cache, spacing};
use crate::{Cancel, Request, Result, Scheduler, Settings};

pub(crate) struct Job<'a> {
    pub request: &'a Request,
    pub extent: Extent,
    pub settings: Settings,
    pub shape: Shape,
    /// The prompt, then the negative prompt if any step is guided.
    pub prompts: Vec<EncoderInput>,
    pub schedule: Schedule,
    /// None until [`Self::fit`].
    pub images: Arc<FittedImages>,
    /// See [`fit_images::host_bytes`].
    pub picture_bytes: u64,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
}

impl<'a> Job<'a> {
    pub fn new(
        pass: &'a Pass,
        model: &Model,
        tokenizers: &[Tokenizer],
        loras: Loras,
    ) -> Result<Self> {
        let request = &pass.request;
        let (settings, extent) = model.settings(request)?;
        let mut warnings = loras.review(&model.transformer, &settings)?;

        // Enlarging is no cause for a warning. Nor does it raise a shift that grows with the size, which
        // would start the refining from so much noise that the picture is drawn anew.
        let (framing, grid) = match pass.enlarged_from {
            Some(base) => {
                let framing = Framing::whole(base, model.space.size_multiple);
                (framing, model.space.token_grid(framing.canvas, 1))
            }
            None => (extent.framing, extent.canvas.grid),
        };
        let schedule = schedule(model.recipe(), &settings, grid);
        let cache = settings
            .cache
            .filter(|_| settings.steps >= cache::LEAST_STEPS);
        if cache != settings.cache {
            warnings.push(format!(
                "the step cache has no effect under {} steps, which are too far apart to be skipped",
                cache::LEAST_STEPS
            ));
        }

        warnings.extend(fit_remarks::warnings(request, &framing)?);
        if let (Some(controlnet), None) =
            (&model.transformer.files.controlnet, &request.control_image)
        {
            warnings.push(format!(
                "{} has no effect without a control image",
                controlnet.name()
            ));
        }
        warnings.extend(loras.warnings());

        let mut texts = vec![("prompt", &settings.prompt)];
        if schedule.is_guided() {
            texts.push(("negative prompt", &settings.negative_prompt));
        } else if !settings.negative_prompt.is_empty() {
            warnings.push("the negative prompt has no effect at CFG 1".into());
        }
        if request.guidance.is_some() && settings.guidance.is_none() {
            warnings.push(
                "this model takes no guidance value, so it has no effect; CFG is set apart from it"
                    .into(),
            );
        }

        let mut prompts = Vec::new();
        for (name, text) in texts {
            warnings.extend(prompt::review(name, text));
            let tokens = model.tokenize(text, request.references.len(), tokenizers)?;
            for Truncation { length, limit } in tokens.truncations {
                warnings.push(format!("the {name} is truncated: it has {length} tokens, and an encoder reads only {limit}"));
            }
            prompts.push(tokens.input);
        }

        let shape = Shape {
            canvas: extent.canvas.clone(),
            prompts: prompts.iter().map(EncoderInput::blank).collect(),
            guidance: settings.guidance,
            loras,
            sampler: settings.sampler,
            cache,
            encode_tile: settings.encode_tile,
            decode_tile: settings.decode_tile,
            previews: request.previews,
        };
        Ok(Self {
            settings,
            shape,
            prompts,
            schedule,
            images: Arc::default(),
            picture_bytes: fit_images::host_bytes(request, &extent)?,
            warnings,
            notes: fit_remarks::notes(request, &extent)?,
            request,
            extent,
        })
    }

    /// Fits the pictures, unless `last` has them. That costs time and memory, so it comes after the
    /// plan.
    pub fn fit(
        &mut self,
        model: &Model,
        last: &mut Arc<FittedImages>,
        cancel: &Cancel,
    ) -> Result<()> {
        let inputs = model.recipe().image_inputs(&self.extent.canvas);
        FittedImages::update(
            last,
            self.request,
            inputs,
            &self.extent,
            &model.space,
            cancel,
        )?;
        self.images = last.clone();
        Ok(())
    }
}

/// The steps that are run, for a latent of `grid` tokens.
fn schedule(recipe: &dyn Recipe, settings: &Settings, grid: Grid) -> Schedule {
    let levels = || recipe.noise_levels(settings, grid);
    let mut schedule = match settings.scheduler {
        Scheduler::Auto => recipe.schedule(settings, grid),
        Scheduler::Simple => spacing::simple(&levels(), settings.steps),
        Scheduler::Beta => spacing::beta(&levels(), settings.steps),
    };
    if let Some(strength) = settings.strength {
        schedule.keep_last(strength);
    }
    schedule
}
