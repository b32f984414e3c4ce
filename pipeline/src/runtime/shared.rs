//! The handle by which pipelines share one device, and take turns on it.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use ggml_kernels::Cancel;

use super::budget::Budget;
use super::device::{DeviceInfo, open_device};
use super::engine::{BackendEngine, Engine};
use super::job::Job;
use super::options::{Device, Options};
use super::overhead::{self, ProcessLimit};
use super::plan::{self, CostModel, LastPlan, Plan};
use super::run::RunContext;
use super::shape::Shape;
use super::stages::fit_images::FittedImages;
use crate::load::Model;
use crate::request::Observer;
use crate::{Error, Event, Image, Precision, Result, Seconds, Stage};

/// How often an image is begun again after the device ran out of memory.
const RETRIES: u32 = 3;
/// How long a pipeline that waits for its turn sleeps between looks at its flag.
const WAIT: Duration = Duration::from_millis(10);

/// A device, and the models that are loaded on it. Clones share both.
///
/// Give it to [`Pipeline::open_on`](crate::Pipeline::open_on) to have several models open. They run
/// one at a time. A text encoder or a VAE that two have in common is loaded once, and one's weights
/// are freed only when another's plan needs the room, or at the first image after its pipeline is
/// dropped.
#[derive(Clone)]
pub struct Runtime {
    info: DeviceInfo,
    state: Arc<Mutex<State>>,
}

struct State {
    engine: Box<dyn Engine>,
    budget: Budget,
    process_limit: Option<ProcessLimit>,
}

impl Runtime {
    /// Opens the device of `options`. Their precision is not used: each pipeline has its own.
    pub fn open(options: &Options) -> Result<Self> {
        let (backend, info) = open_device(options)?;
        let engine = Box::new(BackendEngine::new(backend));
        Ok(Self::new(engine, info, options))
    }

    pub(super) fn new(engine: Box<dyn Engine>, info: DeviceInfo, options: &Options) -> Self {
        let limits_process = options.limits_process && info.device == Device::Cpu;
        let process_limit = options.max_memory.filter(|_| limits_process);
        let state = State {
            engine,
            budget: Budget::new(options.max_memory),
            process_limit: process_limit.map(ProcessLimit::new),
        };
        Self {
            info,
            state: Arc::new(Mutex::new(state)),
        }
    }

    /// The device that was chosen.
    pub fn device(&self) -> &DeviceInfo {
        &self.info
    }

    /// The bytes that a plan may use now: those that are free or held by this runtime, within
    /// [`Options::max_memory`]. `None` if neither is known. It waits for a running image.
    pub fn budget(&self) -> Result<Option<u64>> {
        self.lock().budget_bytes()
    }

    /// Frees all weights. The next image loads what it needs. It waits for a running image.
    pub fn unload(&self) -> Result<()> {
        self.lock().engine.unload()
    }

    pub(crate) fn expected_rate(&self, precision: Precision, operations: f64) -> Result<f64> {
        self.lock().engine.rate(precision, operations)
    }

    /// The memory that a request's pictures may take.
    pub(crate) fn room_for_pictures(&self, cancel: &Cancel) -> Result<u64> {
        let mut state = self.take_turn(cancel)?;
        let limit = state.process_limit.as_mut();
        Ok(limit.map_or(u64::MAX, ProcessLimit::room))
    }

    pub(crate) fn plan(
        &self,
        model: &Model,
        job: &Job<'_>,
        last_plan: &mut LastPlan,
        cancel: &Cancel,
    ) -> Result<Plan> {
        self.take_turn(cancel)?.plan(model, job, last_plan, cancel)
    }

    /// Plans and runs `job`. If the device runs out of memory, it frees everything and does both
    /// again in less.
    pub(crate) fn generate(
        &self,
        model: &Model,
        mut job: Job<'_>,
        last_plan: &mut LastPlan,
        last_images: &mut Arc<FittedImages>,
        cancel: &Cancel,
        observer: &mut Observer<'_>,
    ) -> Result<Image> {
        let mut state = self.take_turn(cancel)?;
        let mut plan = state.plan(model, &job, last_plan, cancel)?;
        job.fit(model, last_images, cancel)?;
        for note in &job.notes {
            observer.tell(Event::Note(note))?;
        }
        for warning in &job.warnings {
            observer.tell(Event::Warning(warning))?;
        }

        let mut seconds = Seconds::default();
        let mut failures = 0;
        let rendered = loop {
            let context = RunContext {
                model,
                job: &job,
                plan: &plan,
                cancel,
                cache_bytes: state
                    .process_limit
                    .as_ref()
                    .map_or(u64::MAX, ProcessLimit::cache_bytes),
            };
            let error = match state.engine.run(&context, &mut seconds, observer) {
                Err(error) if error.is_out_of_memory() => error,
                outcome => break outcome?,
            };
            state.engine.unload()?;
            if failures == RETRIES {
                return Err(error);
            }
            let is_explained = state
                .budget_bytes()?
                .is_some_and(|now| now < plan.planned_bytes);
            if !is_explained {
                state.budget.lower(plan.planned_bytes, failures);
            }
            failures += 1;
            plan = state.plan(model, &job, last_plan, cancel)?;
            let warning = format!(
                "{error}; another program may have taken some, so the image starts again in {plan}"
            );
            observer.tell(Event::Warning(&warning))?;
        };
        drop(state);

        let finished = job
            .images
            .finish(rendered.pixels, job.request, &job.extent, cancel)?;
        let mut settings = job.settings;
        settings.encode_tile = plan.tile(Stage::EncodeImage);
        settings.decode_tile = plan.tile(Stage::Decode);
        Ok(Image {
            pixels: finished.pixels,
            alpha: finished.alpha,
            icc_profile: finished.icc_profile,
            settings,
            has_metadata: true,
            device: self.info.device.to_string(),
            steps_skipped: rendered.steps_skipped,
            seconds,
            memory: rendered.memory,
        })
    }

    /// An observer that panics leaves the state whole, as any error does.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// [`Self::lock`], unless the wait is cancelled.
    fn take_turn(&self, cancel: &Cancel) -> Result<MutexGuard<'_, State>> {
        loop {
            cancel.check()?;
            match self.state.try_lock() {
                Ok(state) => return Ok(state),
                Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => std::thread::sleep(WAIT),
            }
        }
    }
}

impl State {
    fn budget_bytes(&self) -> Result<Option<u64>> {
        Ok(self.budget.bytes(self.engine.usable_memory()?))
    }

    fn plan(
        &mut self,
        model: &Model,
        job: &Job<'_>,
        last_plan: &mut LastPlan,
        cancel: &Cancel,
    ) -> Result<Plan> {
        let shape = &job.shape;
        let fixed_bytes = self.process_limit.as_mut().map(ProcessLimit::fixed_bytes);
        let overhead = |shape: &Shape| match fixed_bytes {
            Some(bytes) => bytes + job.picture_bytes + overhead::image_bytes(shape, &model.space),
            None => 0,
        };
        let budget_bytes = self.budget_bytes()?;
        let left_bytes = budget_bytes.map(|bytes| bytes.saturating_sub(overhead(shape)));
        if let Some(plan) = last_plan.get(shape, left_bytes) {
            return Ok(plan);
        }
        let costs = CostModel::new(model, self.engine.dry_run(), shape, cancel)?;
        let plan = match plan::choose_beside(&costs, shape, budget_bytes, &overhead) {
            // A ceiling is only a guess, and no ground to refuse an image that the free memory
            // would hold.
            Err(Error::DoesNotFit { .. }) if self.budget.lift() => {
                plan::choose_beside(&costs, shape, self.budget_bytes()?, &overhead)?
            }
            plan => plan?,
        };
        last_plan.set(shape, &plan);
        Ok(plan)
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime")
            .field("device", &self.info)
            .finish_non_exhaustive()
    }
}
