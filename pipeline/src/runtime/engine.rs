//! Carries out plans on one device, and keeps what they allow from one image to the next.

use std::sync::Arc;
use std::thread::{self, ScopedJoinHandle};
use std::time::Instant;

use ggml_kernels::{Backend, DryRun};

use super::cache::Cache;
use super::device::free_memory;
use super::job::Job;
use super::run::{EmbeddingKey, PosteriorKey, Run, RunContext};
use super::speed;
use super::stages::condition::{PreparedImage, Start};
use super::stages::decode;
use super::stages::denoise::{Denoised, Denoising};
use super::stages::encode::Embedding;
use super::stages::encode_image::Posterior;
use super::stages::fit_images::Fitted;
use super::stages::preview::Previewer;
use super::weights::Weights;
use crate::families::pictures::ImageInput;
use crate::request::Observer;
use crate::sampling::noise::Noise;
use crate::{Event, Memory, Precision, Result, Seconds, Stage};

/// A device of any backend, with what is loaded on it.
pub(super) trait Engine: Send {
    fn dry_run(&self) -> DryRun;

    /// The bytes that are free, and those that this engine holds and could free. `None` if the
    /// system does not say.
    fn usable_memory(&self) -> Result<Option<u64>>;

    /// See [`speed::rate`].
    fn rate(&self, precision: Precision, operations: f64) -> Result<f64>;

    /// Frees every model.
    fn unload(&mut self) -> Result<()>;

    fn run(
        &mut self,
        context: &RunContext<'_>,
        seconds: &mut Seconds,
        observer: &mut Observer<'_>,
    ) -> Result<Rendered>;
}

pub(super) struct Rendered {
    pub pixels: Vec<u8>,
    pub steps_skipped: usize,
    pub memory: Memory,
}

pub(super) struct BackendEngine<B: Backend> {
    backend: B,
    is_warm: bool,
    weights: Weights<B>,
    embeddings: Cache<EmbeddingKey, Embedding>,
    posteriors: Cache<PosteriorKey, Posterior>,
}

impl<B: Backend> Engine for BackendEngine<B> {
    fn dry_run(&self) -> DryRun {
        self.backend.dry_run()
    }

    fn usable_memory(&self) -> Result<Option<u64>> {
        let free = free_memory(&self.backend)?;
        Ok(free.map(|free| free.saturating_add(self.backend.memory().in_use)))
    }

    fn rate(&self, precision: Precision, operations: f64) -> Result<f64> {
        speed::rate(&self.backend, precision, operations)
    }

    fn unload(&mut self) -> Result<()> {
        self.weights = Weights::new();
        Ok(self.backend.trim()?)
    }

    fn run(
        &mut self,
        context: &RunContext<'_>,
        seconds: &mut Seconds,
        observer: &mut Observer<'_>,
    ) -> Result<Rendered> {
        let run = &Run::new(&self.backend, context);
        let skipped = self.cached_stages(run);
        let others_bytes = self.weights.admit(run)?;
        self.backend
            .keep_decoded(run.plan.kept_bytes().min(run.spare_bytes() - others_bytes));
        let first_stage = if skipped.contains(&Stage::Encode) {
            Stage::Denoise
        } else {
            Stage::Encode
        };
        self.weights.make_room(run, first_stage)?;
        self.backend.reset_peak();
        let planned_bytes = others_bytes + run.plan.peak_from(self.weights.loaded(run), &skipped);

        let embeddings = self.encode(run, seconds, observer)?;
        let images = self.encode_images(run, seconds, observer)?;
        self.embeddings.trim(context.cache_bytes);
        self.posteriors.trim(context.cache_bytes);
        let denoised = self.denoise(run, &embeddings, &images, seconds, observer)?;
        let kept_bytes = self.backend.memory().kept;
        let pixels = self.decode(run, &denoised.latent, seconds, observer)?;

        let peak_bytes = self.backend.memory().peak;
        Ok(Rendered {
            pixels,
            steps_skipped: denoised.steps_skipped,
            memory: Memory {
                planned_bytes,
                peak_bytes,
                kept_bytes,
            },
        })
    }
}

impl<B: Backend> BackendEngine<B> {
    pub fn new(backend: B) -> Self {
        Self {
            backend,
            is_warm: false,
            weights: Weights::new(),
            embeddings: Cache::new(),
            posteriors: Cache::new(),
        }
    }

    /// The stages whose results are all in the caches.
    fn cached_stages(&mut self, run: &Run<'_, B>) -> Vec<Stage> {
        let mut stages = Vec::new();
        if self.cached_embeddings(run).is_some() {
            stages.push(Stage::Encode);
        }
        let mut clips = run.job.images.for_the_vae();
        if clips.all(|clip| self.posteriors.get(&run.posterior_key(clip)).is_some()) {
            stages.push(Stage::EncodeImage);
        }
        stages
    }

    fn cached_embeddings(&mut self, run: &Run<'_, B>) -> Option<Vec<Arc<Embedding>>> {
        let prompts = run.job.prompts.iter();
        prompts
            .map(|input| self.embeddings.get(&run.embedding_key(input)))
            .collect()
    }

    /// Encodes the prompts while other threads warm the device up and load the later models that
    /// the plan has room for.
    fn encode(
        &mut self,
        run: &Run<'_, B>,
        seconds: &mut Seconds,
        observer: &mut Observer<'_>,
    ) -> Result<Vec<Arc<Embedding>>> {
        if let Some(embeddings) = self.cached_embeddings(run) {
            return Ok(embeddings);
        }
        observer.tell(Event::Stage(Stage::Encode))?;
        let Weights {
            encoders,
            transformers,
            vaes,
        } = &mut self.weights;
        thread::scope(|scope| {
            if !std::mem::replace(&mut self.is_warm, true) {
                // If a kernel fails to load, so does its first launch, which reports it.
                scope.spawn(|| drop(run.backend.with_precision(run.model.precision).warm_up()));
            }
            let ahead = scope.spawn(|| -> Result<()> {
                if run.plan.loads_ahead(Stage::Denoise) {
                    transformers.load(&run.transformer, |_| run.bind_transformer())?;
                }
                if run.plan.loads_ahead(Stage::Decode) {
                    vaes.load(&run.vae, |_| run.bind_decoder())?;
                }
                Ok(())
            });

            let encoders = timed(&mut seconds.load, || {
                encoders.load(&run.encoder, |share| run.bind_encoders(share))
            })?;
            timed(&mut seconds.load, || {
                encoders.adapt(&run.backend, &run.encoder_loras)
            })?;
            let pictures = timed(&mut seconds.encode, || run.encode_references())?;
            let embed = |input| {
                let key = run.embedding_key(input);
                if let Some(embedding) = self.embeddings.get(&key) {
                    return Ok(embedding);
                }
                let embedding = Embedding::new(&run.backend, &encoders.model, input, &pictures)?;
                let bytes = key.bytes() + embedding.bytes();
                Ok(self.embeddings.insert(key, embedding, bytes))
            };
            let embeddings = timed(&mut seconds.encode, || {
                run.job.prompts.iter().map(embed).collect()
            });
            timed(&mut seconds.load, || joined(ahead))?;
            embeddings
        })
    }

    /// Takes the family's image inputs through the VAE's encoder, which is loaded only if one is
    /// not in the cache.
    fn encode_images<'a>(
        &mut self,
        run: &Run<'a, B>,
        seconds: &mut Seconds,
        observer: &mut Observer<'_>,
    ) -> Result<Vec<(ImageInput, PreparedImage<'a>)>> {
        let mut loaded_vae = None;
        let mut images = Vec::new();
        for (input, fitted) in &run.job.images.inputs {
            let clip = match fitted {
                Fitted::Pixels(clip) => clip,
                Fitted::Mask(repainted) => {
                    images.push((*input, PreparedImage::Mask(repainted)));
                    continue;
                }
            };
            let key = run.posterior_key(clip);
            if let Some(posterior) = self.posteriors.get(&key) {
                images.push((*input, PreparedImage::Posterior(posterior)));
                continue;
            }

            let vae = match &loaded_vae {
                Some(vae) => vae,
                None => {
                    self.begin(run, Stage::EncodeImage, seconds, observer)?;
                    loaded_vae.insert(timed(&mut seconds.load, || run.bind_image_encoder())?)
                }
            };
            let posterior = timed(&mut seconds.encode, || {
                Posterior::new(&run.backend, &**vae, clip, key.tile, run.cancel, observer)
            })?;
            // The plan is for one picture, so the next must not meet this one's scratch.
            run.backend.trim()?;
            let bytes = clip.bytes() + posterior.bytes();
            let posterior = self.posteriors.insert(key, posterior, bytes);
            images.push((*input, PreparedImage::Posterior(posterior)));
        }
        Ok(images)
    }

    fn denoise(
        &mut self,
        run: &Run<'_, B>,
        embeddings: &[Arc<Embedding>],
        images: &[(ImageInput, PreparedImage<'_>)],
        seconds: &mut Seconds,
        observer: &mut Observer<'_>,
    ) -> Result<Denoised> {
        self.begin(run, Stage::Denoise, seconds, observer)?;
        let Run {
            backend,
            model,
            job,
            ..
        } = run;
        let Job {
            settings,
            shape,
            schedule,
            ..
        } = job;

        let loading = Instant::now();
        let transformers = &mut self.weights.transformers;
        let mut experts = transformers.load(&run.transformer, |_| run.bind_transformer())?;
        // The expert that has the last turn is of no use to the next image.
        let mut for_this_image;
        if run.placement().takes_turns {
            for_this_image = transformers.take(&run.transformer).expect("it is loaded");
            experts = &mut for_this_image;
        }
        let previewer = shape
            .previews
            .then(|| Previewer::new(backend, model, &shape.canvas))
            .transpose()?;
        seconds.load += loading.elapsed().as_secs_f64();

        let denoising = Denoising {
            backend,
            turns: model.transformer.steps_by_turn(schedule),
            shape,
            space: &model.space,
            schedule,
            embeddings,
            control_scale: settings.control_scale.unwrap_or(1.0),
            previewer,
        };
        let denoised = timed(&mut seconds.denoise, || {
            let noise = Noise::seeded(settings.seed);
            let start = Start::new(
                model.recipe(),
                &model.space,
                &shape.canvas,
                images,
                noise,
                schedule.sigmas[0],
                run.cancel,
            )?;
            denoising.run(experts, start, observer)
        })?;
        seconds.denoise -= denoised.load_seconds;
        seconds.load += denoised.load_seconds;
        seconds.steps.clone_from(&denoised.step_seconds);
        Ok(denoised)
    }

    fn decode(
        &mut self,
        run: &Run<'_, B>,
        latent: &[f32],
        seconds: &mut Seconds,
        observer: &mut Observer<'_>,
    ) -> Result<Vec<u8>> {
        self.begin(run, Stage::Decode, seconds, observer)?;
        let vaes = &mut self.weights.vaes;
        let vae = timed(&mut seconds.load, || {
            vaes.load(&run.vae, |_| run.bind_decoder())
        })?;
        let latent = decode::Latent {
            tokens: latent,
            grid: run.job.shape.canvas.grid,
        };
        let tile = run.plan.stage(Stage::Decode).tile;
        timed(&mut seconds.decode, || {
            decode::run(
                &run.backend,
                run.model,
                &**vae,
                latent,
                tile,
                run.cancel,
                observer,
            )
        })
    }

    fn begin(
        &mut self,
        run: &Run<'_, B>,
        stage: Stage,
        seconds: &mut Seconds,
        observer: &mut Observer<'_>,
    ) -> Result<()> {
        observer.tell(Event::Stage(stage))?;
        timed(&mut seconds.load, || self.weights.make_room(run, stage))
    }
}

/// Adds the time that `work` takes to `seconds`.
fn timed<T>(seconds: &mut f64, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *seconds += start.elapsed().as_secs_f64();
    result
}

/// A thread's result. If it panicked, so does the caller.
pub(crate) fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
