//! The steps of flow matching, with classifier-free guidance, on a latent that stays on the device.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dit_models::Grid;
use dit_models::transformers::{Conditioning, Control, Denoiser, Reference, Transformer};
use ggml_kernels::{Backend, Cancel, Download, Element, Tensor};

use super::condition::Start;
use super::encode::Embedding;
use super::finite::require_finite;
use super::flow::GuidedFlow;
use super::preview::Previewer;
use crate::load::experts::Experts;
use crate::load::text_encoders::Encoded;
use crate::request::Observer;
use crate::runtime::shape::Shape;
use crate::sampling::cache::StepCache;
use crate::sampling::inpaint::InpaintLatents;
use crate::sampling::latent::LatentSpace;
use crate::sampling::noise::Noise;
use crate::sampling::samplers::{Solver, Step};
use crate::sampling::schedule::Schedule;
use crate::{Event, Result, Stage};

pub(crate) struct Denoising<'a, B: Backend> {
    pub backend: &'a B,
    pub shape: &'a Shape,
    pub space: &'a LatentSpace,
    pub schedule: &'a Schedule,
    /// Each expert's steps, in order.
    pub turns: Vec<Range<usize>>,
    /// The prompt's, then the negative prompt's if any step is guided.
    pub embeddings: &'a [Arc<Embedding>],
    /// What a ControlNet's hints are multiplied by.
    pub control_scale: f32,
    pub previewer: Option<Previewer<B>>,
}

pub(crate) struct Denoised {
    /// `[tokens, channels]`
    pub latent: Vec<f32>,
    pub step_seconds: Vec<f64>,
    pub steps_skipped: usize,
    /// The time that went to loading experts and their LoRAs, which is in no step's.
    pub load_seconds: f64,
}

/// What goes from one step to the next, whichever expert takes it.
struct Trajectory<B: Backend> {
    /// `[tokens, channels]`
    latent: Tensor<B>,
    solver: Box<dyn Solver<B>>,
    inpaint: Option<InpaintLatents<Tensor<B>>>,
    noise: RefCell<Noise>,
}

impl<B: Backend> Denoising<'_, B> {
    /// Takes `start` through the schedule.
    pub fn run(
        &self,
        experts: &mut Experts<B>,
        mut start: Start,
        observer: &mut Observer<'_>,
    ) -> Result<Denoised> {
        let backend = self.backend;
        let began = Instant::now();
        let tokens = self.shape.canvas.grid.tokens();
        let channels = start.latent.len() / tokens;
        let latent = backend.upload(&start.latent, tokens, channels, Element::F32)?;
        let inpaint = start.inpaint.take();
        let inpaint = inpaint.map(|inpaint| inpaint.upload(backend, &latent));
        let mut trajectory = Trajectory {
            inpaint: inpaint.transpose()?,
            solver: self.shape.sampler.solver(),
            noise: std::mem::replace(&mut start.noise, Noise::Zeros).into(),
            latent,
        };
        let mut reporter = StepReporter {
            steps: self.schedule.cfg.len(),
            previewer: self.previewer.as_ref(),
            cancel: start.cancel.clone(),
            last_step_ended: began,
            so_far: Denoised {
                latent: std::mem::take(&mut start.latent),
                step_seconds: Vec::new(),
                steps_skipped: 0,
                load_seconds: 0.0,
            },
        };

        for (turn, steps) in self.turns.iter().cloned().enumerate() {
            if steps.is_empty() {
                continue;
            }
            let loading = Instant::now();
            let transformer = experts.take_turn(turn, &self.shape.loras, backend)?;
            reporter.count_as_loading(loading.elapsed());
            let denoiser = self.prepare(transformer, &start)?;
            self.take_steps(&*denoiser, steps, &mut trajectory, &mut reporter, observer)?;
        }
        Ok(reporter.so_far)
    }

    /// Takes one expert's `steps`, and waits for the last of them.
    fn take_steps(
        &self,
        denoiser: &dyn Denoiser<B>,
        steps: Range<usize>,
        trajectory: &mut Trajectory<B>,
        reporter: &mut StepReporter<'_, B>,
        observer: &mut Observer<'_>,
    ) -> Result<()> {
        let backend = self.backend;
        let sigmas = &self.schedule.sigmas;
        let Trajectory {
            latent,
            solver,
            inpaint,
            noise,
        } = trajectory;
        let cancel = reporter.cancel.clone();
        let draw_noise = &|| {
            noise
                .borrow_mut()
                .draw_latent(self.space, self.shape.canvas.grid, &cancel)
        };
        let new_cache = |threshold| StepCache::new(threshold, self.schedule.cfg.len());
        let mut flow = GuidedFlow::new(backend, denoiser, self.shape.cache.map(new_cache));

        let mut in_flight = None;
        for index in steps {
            let cfg = self.schedule.cfg[index];
            let velocity = flow.begin_step(index, latent, sigmas, cfg)?;
            reporter.so_far.steps_skipped += usize::from(flow.is_skipping());
            let step = Step {
                backend,
                sigmas,
                index,
                velocity_at: &|latent, sigma| flow.velocity(latent, sigma, cfg),
                draw_noise,
            };
            let clean = self.for_preview(&step, latent, &velocity, inpaint.as_ref())?;
            solver.advance(&step, latent, velocity)?;
            if let Some(inpaint) = inpaint {
                inpaint.restore(backend, latent, sigmas[index + 1])?;
            }

            // A device that works in the background has this step queued before the last one is
            // waited for, so that it never idles. Elsewhere that would only delay the news.
            let result = StepResult {
                latent: backend.start_download(&*latent)?,
                clean,
            };
            let due = if backend.queues_work() {
                in_flight.replace(result)
            } else {
                Some(result)
            };
            if let Some(result) = due {
                reporter.report(result, observer)?;
            }
        }
        if let Some(result) = in_flight {
            reporter.report(result, observer)?;
        }
        Ok(())
    }

    /// Computes what all of one transformer's steps share. The uploads that it takes are freed on
    /// return.
    fn prepare<'a>(
        &'a self,
        transformer: &'a dyn Transformer<B>,
        start: &Start,
    ) -> Result<Box<dyn Denoiser<B> + 'a>> {
        let backend = self.backend;
        let grid = self.shape.canvas.grid;
        let prompts = self
            .embeddings
            .iter()
            .map(|embedding| embedding.upload(backend));
        let prompts = prompts.collect::<Result<Vec<_>>>()?;
        let upload = |values: &[f32], grid: Grid| {
            backend.upload(
                values,
                grid.tokens(),
                values.len() / grid.tokens(),
                Element::Activation,
            )
        };
        let on_the_grid = |values: &Vec<f32>| upload(values, grid);
        let control = start.control.as_ref().map(on_the_grid).transpose()?;
        let extra = start.extra_channels.as_ref().map(on_the_grid).transpose()?;
        let references = &start.references;
        let latents = references.iter().map(|it| upload(&it.values, it.grid));
        let latents = latents.collect::<Result<Vec<_>, _>>()?;

        let mut conditioning =
            Conditioning::new(grid, prompts.iter().map(Encoded::prompt).collect());
        conditioning.guidance = self.shape.guidance;
        conditioning.extra_channels = extra.as_ref().map(Tensor::view);
        conditioning.clean_frames = start.clean_frames;
        conditioning.control = control
            .as_ref()
            .map(|latent| Control::new(latent, self.control_scale));
        for (latent, reference) in latents.iter().zip(references) {
            conditioning
                .references
                .push(Reference::new(latent, reference.grid));
        }
        Ok(transformer.prepare(backend, &conditioning)?)
    }

    /// If there are previews, starts to download the model's estimate of the clean latent.
    fn for_preview(
        &self,
        step: &Step<'_, B>,
        latent: &Tensor<B>,
        velocity: &Tensor<B>,
        inpaint: Option<&InpaintLatents<Tensor<B>>>,
    ) -> Result<Option<Download<B>>> {
        if self.previewer.is_none() {
            return Ok(None);
        }
        let mut clean = step.clean(latent, velocity)?;
        if let Some(inpaint) = inpaint {
            inpaint.restore(self.backend, &mut clean, 0.0)?;
        }
        Ok(Some(self.backend.start_download(&clean)?))
    }
}

/// What a step sends to the host.
struct StepResult<B: Backend> {
    latent: Download<B>,
    /// For a preview.
    clean: Option<Download<B>>,
}

/// The host's side of the steps: it checks each latent as it arrives, and reports it.
struct StepReporter<'a, B: Backend> {
    steps: usize,
    previewer: Option<&'a Previewer<B>>,
    cancel: Cancel,
    last_step_ended: Instant,
    so_far: Denoised,
}

impl<B: Backend> StepReporter<'_, B> {
    fn count_as_loading(&mut self, time: Duration) {
        self.so_far.load_seconds += time.as_secs_f64();
        self.last_step_ended += time;
    }

    fn report(&mut self, result: StepResult<B>, observer: &mut Observer<'_>) -> Result<()> {
        self.so_far.latent = result.latent.finish()?;
        let now = Instant::now();
        let seconds = (now - self.last_step_ended).as_secs_f64();
        self.last_step_ended = now;
        self.so_far.step_seconds.push(seconds);

        let done = self.so_far.step_seconds.len();
        require_finite(&self.so_far.latent, Stage::Denoise, Some(done))?;
        observer.tell(Event::Step {
            done,
            total: self.steps,
            seconds,
        })?;

        if let (Some(previewer), Some(clean)) = (self.previewer, result.clean) {
            let preview = previewer.preview(&clean.finish()?, &self.cancel)?;
            observer.tell(Event::Preview(&preview))?;
        }
        Ok(())
    }
}
