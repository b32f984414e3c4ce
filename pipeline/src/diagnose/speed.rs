//! Timing a device on ERNIE-Image's kernels, and on a whole step.

use std::time::{Duration, Instant};

use dit_models::Grid;
use dit_models::checkpoint::Checkpoint;
use dit_models::transformers::{Conditioning, ErnieImage, Prompt, Transformer};
use ggml_kernels::{AnyBackend, Backend, Element, Precision};

use super::gpus;
use super::report::{Finding, KernelRate, Speed, StepTime};
use super::size::{Size, TEXT_TOKENS, TOKEN_PIXELS};
use super::step_model::{self, CHANNELS};
use crate::error::refuse_setting;
use crate::runtime::{Api, free_memory, open_device};
use crate::sampling::noise::Noise;
use crate::{DeviceInfo, Options, Result};

const PRECISIONS: [Precision; 2] = [Precision::Exact, Precision::Fast];
const KERNEL_DURATION: Duration = Duration::from_millis(400);
const TRIAL_DURATION: Duration = Duration::from_millis(200);
/// Steps are timed until this has passed.
const STEPS_DURATION: Duration = Duration::from_secs(2);
const MOST_STEPS: usize = 20;
/// The streamed share is a multiple of one over this.
const SHARE_STEPS: usize = 8;

/// Times the device of `options`, and tells `observer` each figure as it comes. With `tune`, it first finds and stores
/// the quickest settings for the GPU.
pub fn measure_speed(
    options: &Options,
    tune: bool,
    mut observer: impl FnMut(Finding<'_>),
) -> Result<Speed> {
    let mut speed = Speed::default();
    if tune {
        let (backend, info) = open_device(options)?;
        let size = Size::for_backend(&backend)?;
        // The tuner opens the GPU itself.
        drop(backend);
        let Some((api, ordinal)) = Api::of(info.device) else {
            let reason = info.fallback.unwrap_or("the CPU was chosen".into());
            refuse_setting!("device", "only a GPU has tilings to tune, and {reason}");
        };
        let tuned = gpus::tune(api, ordinal, &size.block(), TRIAL_DURATION, |trial| {
            observer(Finding::Trial(&trial));
            speed.trials.push(trial);
        })?;
        observer(Finding::Tuned(&tuned));
        speed.tuned = Some(tuned);
    }
    let (backend, info) = open_device(options)?;
    let timing = Timing {
        speed,
        max_memory: options.max_memory,
        observer: &mut observer,
    };
    timing.run(backend, info)
}

struct Timing<'a> {
    speed: Speed,
    max_memory: Option<u64>,
    observer: &'a mut dyn FnMut(Finding<'_>),
}

impl Timing<'_> {
    fn run(mut self, backend: AnyBackend, info: DeviceInfo) -> Result<Speed> {
        let mut facts = vec![backend.name()];
        self.speed.checked = true;
        if let Some((api, ordinal)) = Api::of(info.device) {
            facts.extend(gpus::details(api, ordinal)?);
            self.speed.checked = api.options()?.checks();
        }
        facts.extend(info.fallback);
        facts.extend(info.warnings);
        self.speed.device = info.device.to_string();
        self.speed.description = facts.join(", ");
        (self.observer)(Finding::Device(&self.speed.description));

        let size = Size::for_backend(&backend)?;
        for precision in PRECISIONS {
            self.time_kernels(&backend, size, precision)?;
        }
        let checkpoint = step_model::checkpoint(size)?;
        for precision in PRECISIONS {
            backend.trim()?;
            let step = Step {
                checkpoint: &checkpoint,
                size,
                precision,
            };
            let time = step.time(&backend, self.max_memory)?;
            (self.observer)(Finding::Step(&time));
            self.speed.steps.push(time);
        }
        Ok(self.speed)
    }

    fn time_kernels(
        &mut self,
        backend: &AnyBackend,
        size: Size,
        precision: Precision,
    ) -> Result<()> {
        for benchmark in size.block() {
            let timing = benchmark
                .prepare(backend, precision)?
                .time(backend, KERNEL_DURATION)?;
            let rate = KernelRate {
                kernel: benchmark.to_string(),
                precision: precision.name(),
                seconds: timing.seconds,
                tflops: benchmark.operations() / timing.seconds / 1e12,
                error: timing.error,
                correct: timing.is_correct,
            };
            (self.observer)(Finding::Kernel(&rate));
            self.speed.kernels.push(rate);
        }
        Ok(())
    }
}

struct Step<'a> {
    checkpoint: &'a Checkpoint,
    size: Size,
    precision: Precision,
}

impl Step<'_> {
    /// Loads the model, and gives `work` a function that makes one step and returns its seconds.
    fn with_model<T>(
        &self,
        backend: &AnyBackend,
        streamed_share: f64,
        work: impl FnOnce(&dyn Fn() -> Result<f64>) -> Result<T>,
    ) -> Result<T> {
        let Size { side, width, .. } = self.size;
        let placing = backend
            .with_precision(self.precision)
            .with_streaming(streamed_share);
        let model = ErnieImage::bind(self.checkpoint, &placing)?.model;
        let mut noise = Noise::seeded(1);
        let mut random =
            |rows, cols, element| backend.upload(&noise.draw(rows * cols), rows, cols, element);
        let text = random(TEXT_TOKENS, width, Element::Activation)?;
        let latent = random(side * side, CHANNELS, Element::F32)?;
        let conditioning = Conditioning::new(Grid::image(side, side), vec![Prompt::new(&text)]);
        let denoiser = model.prepare(backend, &conditioning)?;
        work(&|| {
            backend.synchronize()?;
            let start = Instant::now();
            denoiser.velocity(latent.view(), 0.5)?;
            backend.synchronize()?;
            Ok(start.elapsed().as_secs_f64())
        })
    }

    /// The least share of the weights to stream for a step to fit `budget`, and the bytes that are then spare.
    fn fit(&self, backend: &AnyBackend, budget: u64) -> Result<(f64, u64)> {
        for steps in 0..SHARE_STEPS {
            let share = steps as f64 / SHARE_STEPS as f64;
            let dry_run = AnyBackend::from(backend.dry_run());
            self.with_model(&dry_run, share, |step| step())?;
            if let Some(spare) = budget.checked_sub(dry_run.memory().peak) {
                return Ok((share, spare));
            }
        }
        Ok((1.0, 0))
    }

    fn time(&self, backend: &AnyBackend, max_memory: Option<u64>) -> Result<StepTime> {
        let limits = [free_memory(backend)?, max_memory];
        let budget = limits.into_iter().flatten().min().unwrap_or(u64::MAX);
        let (streamed_share, spare) = self.fit(backend, budget)?;
        backend.keep_decoded(spare);
        self.with_model(backend, streamed_share, |step| {
            // A GPU measures its weights in the first step, and keeps them decoded in the second.
            let warm_ups = if backend.queues_work() { 2 } else { 1 };
            for _ in 0..warm_ups {
                step()?;
            }
            let start = Instant::now();
            let mut times = vec![step()?];
            while start.elapsed() < STEPS_DURATION && times.len() < MOST_STEPS {
                times.push(step()?);
            }
            let seconds = median(times);
            Ok(StepTime {
                precision: self.precision.name(),
                layers: self.size.layers,
                width: self.size.width,
                side: self.size.side * TOKEN_PIXELS,
                seconds,
                tflops: self.size.step_operations() / seconds / 1e12,
                streamed_share,
                kept_bytes: backend.memory().kept,
            })
        })
    }
}

pub(super) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[cfg(test)]
mod tests {
    use ggml_kernels::{Cpu, DryRun};

    use super::*;

    #[test]
    fn the_benchmarks_model_binds_and_steps() {
        let size = Size {
            layers: 2,
            width: 256,
            side: 2,
        };
        let step = Step {
            checkpoint: &step_model::checkpoint(size).unwrap(),
            size,
            precision: Precision::Fast,
        };
        assert!(
            step.time(&Cpu::new().unwrap().into(), None)
                .unwrap()
                .seconds
                > 0.0
        );

        let gpu = AnyBackend::from(DryRun::cuda());
        let (share, spare) = step.fit(&gpu, 1 << 30).unwrap();
        assert_eq!(share, 0.0);
        assert_eq!(step.fit(&gpu, (1 << 30) - spare).unwrap(), (0.0, 0));
        assert!(step.fit(&gpu, (1 << 30) - spare - 1).unwrap().0 > 0.0);
    }
}
