//! Opening, checking and tuning a GPU.

use std::time::Duration;

use super::checks::checks;
use super::choices::choices;
use super::driver::gpu::{self, GpuInfo};
use super::handle::Cuda;
use crate::cuda_plan::catalog::BUILD;
use crate::cuda_plan::usual::PLAIN_SOURCES;
use crate::gpu_setup::candidate::{Candidate, Check};
use crate::gpu_setup::{proof, tune};
use crate::{Benchmark, GpuOptions, Precision, Result, Trial, Verdict};

impl Cuda {
    /// The environment variable that holds the user's settings.
    pub const VARIABLE: &str = "GGDIT_CUDA";

    /// How many GPUs the driver sees, usable or not.
    ///
    /// # Errors
    /// [`Error::NoDevice`] if there is no driver, or it sees none.
    pub fn count() -> Result<usize> {
        gpu::count()
    }

    /// What the driver says about GPU `ordinal`, which need not be usable.
    pub fn describe(ordinal: usize) -> Result<GpuInfo> {
        GpuInfo::read(ordinal)
    }

    /// Opens GPU `ordinal` with the settings in the environment variable `GGDIT_CUDA`. See [`Self::open`].
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::open(ordinal, &GpuOptions::from_env(Self::VARIABLE))
    }

    /// Opens GPU `ordinal` with these [settings](GpuOptions::settings). See [`Self::open`].
    pub fn with_settings(ordinal: usize, settings: &str) -> Result<Self> {
        Self::open(ordinal, &GpuOptions::new(settings))
    }

    /// Opens GPU `ordinal`, and checks on known answers each kernel that has not met this card and driver before.
    ///
    /// A kernel that fails is never used: see [`Self::fallbacks`]. The setting `check=0` skips all of this.
    ///
    /// # Errors
    /// - [`Error::NoDevice`] if there is no driver or no such GPU.
    /// - [`Error::UnsupportedDevice`] if either is too old.
    /// - [`Error::FailedCheck`] if a kernel fails and nothing can stand in for it.
    pub fn open(ordinal: usize, options: &GpuOptions) -> Result<Self> {
        let (mut gpu, fallbacks) = proof::open(Self::unchecked(ordinal)?, options)?;
        gpu.fallbacks = fallbacks.into();
        Ok(gpu)
    }

    /// Runs all of [`Self::open`]'s checks afresh, and remembers the verdicts. If the GPU is of no use, the last verdict
    /// has a problem and no fallback.
    pub fn check(ordinal: usize, options: &GpuOptions) -> Result<Vec<Verdict>> {
        proof::check(Self::unchecked(ordinal)?, options)
    }

    /// Times `benchmarks` for `duration` with each setting that bears on them, and checks each result. It returns the
    /// settings that beat the card's defaults, and stores them in the options' folder for [`Self::open`].
    ///
    /// Of the matmuls of one aspect (wide, square or deep), only the first is timed.
    pub fn tune(
        ordinal: usize,
        options: &GpuOptions,
        benchmarks: &[Benchmark],
        duration: Duration,
        report: &mut dyn FnMut(&Trial),
    ) -> Result<String> {
        tune::run(
            Self::unchecked(ordinal)?,
            options,
            benchmarks,
            duration,
            report,
        )
    }
}

impl Candidate for Cuda {
    fn kind(&self) -> String {
        self.info().kind()
    }

    fn identity(&self) -> String {
        format!("{} {} {BUILD}", self.kind(), self.info().driver)
    }

    fn adjusted(&self, settings: &str) -> Result<Self> {
        Ok(self.using(self.device.settings.with(settings)?))
    }

    fn checks(&self) -> Vec<Check> {
        checks(&self.device.settings)
            .into_iter()
            .map(Check::from)
            .collect()
    }

    fn compile_ahead(&self, pending: &dyn Fn(&str) -> bool) {
        let settings = &self.device.settings;
        let unknown = checks(settings)
            .into_iter()
            .filter(|check| pending(&check.name));
        let mut modules: Vec<_> = unknown.map(|check| check.module).collect();
        modules.extend(PLAIN_SOURCES.map(|source| settings.module(source, "")));
        // A module that does not compile fails its own check.
        let _ = self.device.modules.load_all(&modules);
    }

    fn reopened(self) -> Result<Self> {
        let ordinal = self.device.context.gpu.ordinal;
        let settings = (*self.device.settings).clone();
        drop(self);
        Ok(Self::unchecked(ordinal)?.using(settings))
    }

    fn choices(
        &self,
        benchmark: Benchmark,
        precision: Precision,
        earlier: &[Benchmark],
    ) -> Vec<Vec<String>> {
        choices(&self.device.settings, benchmark, precision, earlier)
    }
}
