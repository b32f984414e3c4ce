//! A model that is open on a device.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use crate::error::refuse_setting;
use crate::load::Model;
use crate::load::lora::Loras;
use crate::load::passes::{FIRST_PICTURE, Pass, Passes};
use crate::load::sources::Components;
use crate::load::tokenizer::{self, Tokenizer};
use crate::load::transformer::TransformerSource;
use crate::media::aside;
use crate::media::{alpha, paste};
use crate::request::limits::MAX_LORAS;
use crate::request::{Observer, prompt};
use crate::runtime::{FittedImages, Job, LastPlan, joined, outpaint_advice};
use crate::{
    Cancel, DeviceInfo, Error, Event, Image, Kind, ModelFiles, ModelInfo, Options, Picture, Plan,
    Precision, Request, Result, Runtime, Settings, Stage,
};

/// A model on a device, ready for any number of images.
///
/// Weights are loaded when an image first needs them, and stay as long as the memory plan has room
/// for them.
pub struct Pipeline {
    model: Model,
    tokenizers: Vec<Tokenizer>,
    runtime: Runtime,
    last_plans: LastPlans,
    last_loras: Loras,
    last_images: Arc<FittedImages>,
    /// The time that opening took, until the first image has reported it.
    opening_seconds: f64,
}

/// A batch of upscaled images needs two plans by turns.
#[derive(Default)]
struct LastPlans {
    plain: LastPlan,
    refining: LastPlan,
}

impl LastPlans {
    fn of(&mut self, pass: &Pass) -> &mut LastPlan {
        match pass.enlarged_from {
            Some(_) => &mut self.refining,
            None => &mut self.plain,
        }
    }
}

impl Pipeline {
    /// Checks every header key for key, builds the tokenizers and opens a [`Runtime`] of its own.
    /// No weight is read.
    pub fn open(files: &ModelFiles, options: &Options) -> Result<Self> {
        Self::open_with(files, options.precision, &|| Runtime::open(options))
    }

    /// [`Self::open`] on a device that other pipelines may share. A `precision` of `None` is the
    /// [default](Options::precision) for these files.
    pub fn open_on(
        runtime: &Runtime,
        files: &ModelFiles,
        precision: impl Into<Option<Precision>>,
    ) -> Result<Self> {
        Self::open_with(files, precision.into(), &|| Ok(runtime.clone()))
    }

    fn open_with(
        files: &ModelFiles,
        precision: Option<Precision>,
        open_runtime: &(dyn Fn() -> Result<Runtime> + Sync),
    ) -> Result<Self> {
        let start = Instant::now();
        let file = files.open_model()?;
        let transformer = TransformerSource::open(&file, files)?;
        let components = Components::open(&file, files, &transformer)?;
        let encoders: Vec<_> = components
            .encoders
            .iter()
            .map(|source| (source.file.clone(), source.encoder))
            .collect();
        let tokenizer_sources = tokenizer::Sources {
            given: files.tokenizers.clone(),
            bundled: components.bundled_tokenizers.clone(),
            stored: files.stored_tokenizers.clone(),
        };

        thread::scope(|scope| {
            let runtime = scope.spawn(open_runtime);
            let tokenizers = scope.spawn(|| tokenizer::find(&encoders, &tokenizer_sources));
            let mut model = Model::verify(files, transformer, components, precision)?;
            let tokenizers = joined(tokenizers)?;
            model.review_tokenizers(&tokenizers);
            Ok(Self {
                model,
                tokenizers,
                runtime: joined(runtime)?,
                last_plans: LastPlans::default(),
                last_loras: Loras::default(),
                last_images: Arc::default(),
                opening_seconds: start.elapsed().as_secs_f64(),
            })
        })
    }

    /// What the files were found to be, with their defaults and any warnings about them.
    pub fn model(&self) -> &ModelInfo {
        &self.model.info
    }

    #[cfg(feature = "server")]
    pub(crate) fn verified(&self) -> &Model {
        &self.model
    }

    /// The files that it was opened from.
    pub fn files(&self) -> &ModelFiles {
        &self.model.files
    }

    /// The device that was chosen.
    pub fn device(&self) -> &DeviceInfo {
        self.runtime.device()
    }

    /// The runtime that it runs on, to open other models on.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Reads each picture of `request` that is only a name, from the file that `path_of` gives for
    /// it. One that would not fit [the process's limit](Options::limits_process) is refused from
    /// its header.
    pub fn read_pictures(
        &self,
        request: &mut Request,
        path_of: impl FnMut(&str) -> Result<PathBuf>,
    ) -> Result<()> {
        self.read_pictures_until(request, &Cancel::new(), path_of)
    }

    /// [`Self::read_pictures`], which any thread can stop by setting `cancel`. A decoder then finishes
    /// unheeded, on a thread of its own.
    pub fn read_pictures_until(
        &self,
        request: &mut Request,
        cancel: &Cancel,
        mut path_of: impl FnMut(&str) -> Result<PathBuf>,
    ) -> Result<()> {
        let mut held_bytes: u64 = request.pictures().map(Picture::bytes).sum();
        let room = self.runtime.room_for_pictures(cancel)?;
        request.read_pictures(|name| {
            let picture = open_aside(path_of(name)?, room.saturating_sub(held_bytes), cancel)?;
            held_bytes += picture.bytes();
            Ok(picture)
        })?;
        request.survey_mask(cancel)
    }

    /// `request` with the tags of its prompt among its LoRAs, and each of those as a path. Every
    /// other call does this too, so it serves only to search the model folders once.
    pub fn locate_loras(&self, request: &Request) -> Result<Request> {
        let (prompt, tagged) = prompt::take_lora_tags(&request.prompt)?;
        if tagged.len() > MAX_LORAS {
            refuse_setting!("prompt", "the prompt has more than {MAX_LORAS} LoRA tags");
        }
        let files = &self.model.files;
        let mut loras = files.locate_loras(&request.loras)?;
        for mut lora in tagged {
            // A prompt may be a stranger's, so a tag is never a path.
            lora.path = files.all_folders().find(Kind::Lora, &lora.path)?;
            let own = lora.path.canonicalize().ok();
            loras.retain(|other| other.path.canonicalize().ok() != own);
            loras.push(lora);
        }
        Ok(Request {
            prompt,
            loras,
            ..request.clone()
        })
    }

    /// Checks `request` and fills in its defaults. Without a seed, each call draws another.
    pub fn settings(&self, request: &Request) -> Result<Settings> {
        Ok(self.passes(request)?.settings)
    }

    /// [`Self::settings`], which also matches the LoRAs to the model and asks its family. Only
    /// [the plan](Self::plan) is left to check.
    pub fn check(&mut self, request: &Request) -> Result<Settings> {
        let passes = self.passes(request)?;
        self.match_loras(&passes.last.request)?;
        for pass in passes.first.iter().chain([&passes.last]) {
            let (settings, _) = self.model.settings(&pass.request)?;
            self.last_loras.review(&self.model.transformer, &settings)?;
        }
        Ok(passes.settings)
    }

    /// How `request` would be run in the memory that is free now.
    ///
    /// # Errors
    /// [`Error::DoesNotFit`], with a size that would, or [`Error::OutpaintDoesNotFit`].
    pub fn plan(&mut self, request: &Request) -> Result<Plan> {
        self.plan_until(request, &Cancel::new())
    }

    pub(crate) fn plan_until(&mut self, request: &Request, cancel: &Cancel) -> Result<Plan> {
        let mut passes = self.passes(request)?;
        self.plan_passes(&mut passes, cancel)
            .map_err(|error| self.advised(error, request, cancel))
    }

    /// The floating-point operations a second to expect of the device, for a job of so many
    /// [`operations`](crate::StagePlan::operations). It may time a few small matmuls.
    pub fn expected_rate(&self, operations: f64) -> Result<f64> {
        self.runtime.expected_rate(self.model.precision, operations)
    }

    /// Makes one image. `observer` hears of its progress, and cancels it by returning
    /// [`ControlFlow::Break`].
    ///
    /// The runtime is busy meanwhile, so `observer` must not call it or another of its pipelines.
    pub fn generate(
        &mut self,
        request: &Request,
        observer: impl FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<Image> {
        self.generate_until(request, &Cancel::new(), observer)
    }

    /// [`Self::generate`], which any thread can also stop by setting `cancel`, in the middle of a
    /// load, a step or the work on a picture.
    pub fn generate_until(
        &mut self,
        request: &Request,
        cancel: &Cancel,
        mut observer: impl FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<Image> {
        self.make(request, cancel, &mut observer)
            .map_err(|error| self.advised(error, request, cancel))
    }

    fn make(
        &mut self,
        request: &Request,
        cancel: &Cancel,
        observer: &mut dyn FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<Image> {
        let start = Instant::now();
        request.survey_mask(cancel)?;
        let mut passes = self.passes(request)?;
        // A second pass must be known to fit before the first takes a step.
        if passes.settings.upscale.is_some() {
            self.plan_passes(&mut passes, cancel)?;
        }
        let Passes {
            mut settings,
            first,
            last,
        } = passes;
        let mut image = match first {
            Some(first) => self.run_both(&first, last, cancel, observer)?,
            None => self.run(&last, cancel, observer)?,
        };

        settings.encode_tile = image.settings.encode_tile;
        settings.decode_tile = image.settings.decode_tile;
        image.settings = settings;
        let opening = std::mem::take(&mut self.opening_seconds);
        image.seconds.load += opening;
        image.seconds.total = opening + start.elapsed().as_secs_f64();
        Ok(image)
    }

    /// `error`, with advice that `request` can follow.
    fn advised(&mut self, error: Error, request: &Request, cancel: &Cancel) -> Error {
        outpaint_advice::advised(error, request, &mut |smaller| {
            let mut passes = self.passes(smaller)?;
            self.plan_passes(&mut passes, cancel).map(drop)
        })
    }

    fn passes(&self, request: &Request) -> Result<Passes> {
        self.model.passes(&self.locate_loras(request)?)
    }

    /// Plans the last pass, and then any first one. That is given the last one's tiles, since an
    /// image records only one size of them.
    fn plan_passes(&mut self, passes: &mut Passes, cancel: &Cancel) -> Result<Plan> {
        let factor = passes.settings.upscale.unwrap_or(1.0);
        let mut plan = self
            .plan_pass(&passes.last, cancel)
            .map_err(|error| with_size_before_upscaling(error, factor))?;
        if let Some(first) = &mut passes.first {
            let request = &mut first.request;
            request.encode_tile = plan.tile(Stage::EncodeImage).or(request.encode_tile);
            request.decode_tile = plan.tile(Stage::Decode).or(request.decode_tile);
            let first_plan = self.plan_pass(first, cancel)?;
            plan.planned_bytes = plan.planned_bytes.max(first_plan.planned_bytes);
            plan.first_pass = Some(Box::new(first_plan));
        }
        Ok(plan)
    }

    fn plan_pass(&mut self, pass: &Pass, cancel: &Cancel) -> Result<Plan> {
        let job = self.job(pass)?;
        self.runtime
            .plan(&self.model, &job, self.last_plans.of(pass), cancel)
    }

    /// Runs `first`, and then `last` from its picture. To `observer` their steps are one series.
    fn run_both(
        &mut self,
        first: &Pass,
        mut last: Pass,
        cancel: &Cancel,
        observer: &mut dyn FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<Image> {
        let first_steps = self.job(first)?.schedule.cfg.len();
        let total = first_steps + self.job(&last)?.schedule.cfg.len();

        let small = self.run(first, cancel, &mut |event| match event {
            Event::Step { done, seconds, .. } => observer(Event::Step {
                done,
                total,
                seconds,
            }),
            event => observer(event),
        })?;
        Observer(observer).tell(Event::SecondPass)?;

        let size = small.settings.size();
        let pixels = alpha::joined(&small.pixels, small.alpha.as_deref(), size, cancel)?;
        last.request.image = Some(Picture::made(
            FIRST_PICTURE,
            pixels,
            small.icc_profile.clone(),
        ));
        let mut image = self.run(&last, cancel, &mut |event| match event {
            Event::Step { done, seconds, .. } => observer(Event::Step {
                done: first_steps + done,
                total,
                seconds,
            }),
            event => observer(event),
        })?;
        image.count_in(small);
        Ok(image)
    }

    fn run(
        &mut self,
        pass: &Pass,
        cancel: &Cancel,
        observer: &mut dyn FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<Image> {
        let mut job = self.job(pass)?;
        if pass.is_second {
            // The first pass has said it all.
            job.warnings.clear();
            job.notes.clear();
        }
        let check_unchanged = || {
            self.model.check_unchanged()?;
            self.last_loras.check_unchanged()
        };
        check_unchanged()?;
        let mut observer = |event: Event<'_>| match check_unchanged() {
            Ok(()) => observer(event),
            Err(_) => ControlFlow::Break(()),
        };
        let observer = &mut Observer(&mut observer);
        let image = self.runtime.generate(
            &self.model,
            job,
            self.last_plans.of(pass),
            &mut self.last_images,
            cancel,
            observer,
        );
        // This is the cause of whatever else went wrong.
        check_unchanged()?;
        let mut image = image?;

        // Most models see only colours, and an enlarged picture is to keep its transparency.
        let sees_alpha = self.model.space.pixel_channels == 4;
        if pass.enlarged_from.is_some()
            && !sees_alpha
            && let Some(picture) = &pass.request.image
        {
            image.alpha =
                paste::restore_alpha(&mut image.pixels, image.settings.size(), picture, cancel)?;
        }
        Ok(image)
    }

    fn job<'a>(&mut self, pass: &'a Pass) -> Result<Job<'a>> {
        self.match_loras(&pass.request)?;
        Job::new(pass, &self.model, &self.tokenizers, self.last_loras.clone())
    }

    fn match_loras(&mut self, request: &Request) -> Result<()> {
        let Model {
            transformer,
            encoders,
            ..
        } = &self.model;
        self.last_loras = self
            .last_loras
            .next(&request.loras, transformer, encoders)?;
        Ok(())
    }
}

fn open_aside(path: PathBuf, max_bytes: u64, cancel: &Cancel) -> Result<Picture> {
    aside::run(cancel, move || Picture::open_within(&path, max_bytes))
}

/// The size that would fit is to be one that the user can ask for.
fn with_size_before_upscaling(mut error: Error, factor: f64) -> Error {
    if let Error::DoesNotFit {
        fitting_size: Some((width, height)),
        ..
    } = &mut error
    {
        for side in [width, height] {
            *side = ((*side as f64 / factor) as usize).max(1);
        }
    }
    error
}

impl std::fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pipeline")
            .field("model", self.model())
            .field("device", self.device())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
#[cfg(feature = "demo")]
mod tests {
    use super::*;
    use crate::Device;

    fn demo() -> Pipeline {
        let options = Options {
            device: Device::Cpu,
            ..Options::default()
        };
        Pipeline::open(&ModelFiles::demo(), &options).unwrap()
    }

    #[test]
    fn no_kind_of_picture_is_surveyed_fitted_or_pasted_once_the_flag_is_set() {
        let grey =
            |side, value| Picture::from_rgb("grey", side, side, vec![value; 3 * side * side]).ok();
        let img2img = Request {
            image: grey(64, 9),
            width: Some(16),
            ..Request::new("a star")
        };
        let inpainting = Request {
            mask: grey(8, 255),
            ..img2img.clone()
        };
        let outpainting = Request {
            outpaint: Some(crate::Margins::all(8)),
            width: None,
            ..img2img.clone()
        };
        let cancel = &Cancel::new();
        cancel.cancel();
        assert!(matches!(
            inpainting.survey_mask(cancel),
            Err(Error::Cancelled)
        ));

        let mut pipeline = demo();
        for request in [img2img, inpainting, outpainting] {
            let pass = pipeline.passes(&request).unwrap().last;
            let mut job = pipeline.job(&pass).unwrap();
            let images = &mut Arc::default();
            let fitted = job.fit(&pipeline.model, images, cancel);
            assert!(matches!(fitted, Err(Error::Cancelled)));

            job.fit(&pipeline.model, images, &Cancel::new()).unwrap();
            let decoded = vec![0; 3 * job.extent.canvas.size.area()];
            let finished = images.finish(decoded, &request, &job.extent, cancel);
            assert_eq!(finished.is_err(), job.extent.is_pasted());
        }
    }

    #[test]
    fn a_picture_is_scaled_once_for_all_the_images_that_start_from_it() {
        let mut pipeline = demo();
        let mut fitted = |prompt: &str, grey: u8| {
            let request = Request {
                image: Picture::from_rgb("grey", 64, 64, vec![grey; 3 * 64 * 64]).ok(),
                width: Some(16),
                steps: Some(1),
                ..Request::new(prompt)
            };
            pipeline
                .generate(&request, |_| ControlFlow::Continue(()))
                .unwrap();
            pipeline.last_images.clone()
        };
        let first = fitted("a star", 9);
        assert!(Arc::ptr_eq(&first, &fitted("a heart", 9)));
        assert!(!Arc::ptr_eq(&first, &fitted("a heart", 10)));
    }
}
