//! Opening, checking and tuning an adapter.

use std::sync::Arc;
use std::time::Duration;

use super::checks::{checks, choices};
use super::device::adapters::{self, AdapterInfo};
use super::handle::Wgpu;
use super::shaders::catalog;
use crate::gpu_setup::candidate::{Candidate, Check};
use crate::gpu_setup::problems::Problem;
use crate::gpu_setup::{proof, tune};
use crate::{Benchmark, GpuOptions, Precision, Result, Trial, Verdict};

impl Wgpu {
    /// The environment variable that holds the user's settings.
    pub const VARIABLE: &str = "GGDIT_WGPU";

    /// How many adapters there are, usable or not. They are numbered by their [kind](crate::AdapterKind), the best first.
    ///
    /// # Errors
    /// [`Error::NoDevice`](crate::Error::NoDevice) if there is none.
    pub fn count() -> Result<usize> {
        adapters::count()
    }

    /// What the driver says about adapter `ordinal`, which need not be usable.
    pub fn describe(ordinal: usize) -> Result<AdapterInfo> {
        adapters::find(ordinal).map(AdapterInfo::read)
    }

    /// Opens adapter `ordinal` with the settings in the environment variable `GGDIT_WGPU`. See [`Self::open`].
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::open(ordinal, &GpuOptions::from_env(Self::VARIABLE))
    }

    /// Opens adapter `ordinal` with these [settings](GpuOptions::settings). See [`Self::open`].
    pub fn with_settings(ordinal: usize, settings: &str) -> Result<Self> {
        Self::open(ordinal, &GpuOptions::new(settings))
    }

    /// Opens adapter `ordinal`, and checks on known answers each kernel that has not met it and its driver before.
    ///
    /// A kernel that fails is never used: see [`Self::fallbacks`]. The setting `check=0` skips all of this.
    ///
    /// # Errors
    /// - [`Error::NoDevice`](crate::Error::NoDevice) if there is no such adapter.
    /// - [`Error::UnsupportedDevice`](crate::Error::UnsupportedDevice) if its limits are too low.
    /// - [`Error::FailedCheck`](crate::Error::FailedCheck) if a kernel fails and nothing can stand in for it.
    pub fn open(ordinal: usize, options: &GpuOptions) -> Result<Self> {
        let (mut gpu, fallbacks) = proof::open(Self::unchecked(ordinal)?, options)?;
        gpu.fallbacks = fallbacks.into();
        Ok(gpu)
    }

    /// Runs all of [`Self::open`]'s checks afresh, and remembers the verdicts. If the adapter is of no use, the last
    /// verdict has a problem and no fallback.
    pub fn check(ordinal: usize, options: &GpuOptions) -> Result<Vec<Verdict>> {
        proof::check(Self::unchecked(ordinal)?, options)
    }

    /// Times the first matmul of `benchmarks`, and any attention, for `duration` with each tile and each kind of kernel,
    /// and checks each result. It returns the settings that beat the adapter's defaults, and stores them in the options'
    /// folder for [`Self::open`].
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

impl Candidate for Wgpu {
    fn kind(&self) -> String {
        self.info().kind()
    }

    fn identity(&self) -> String {
        // Another release may translate the same sources differently.
        let release = env!("CARGO_PKG_VERSION");
        format!(
            "{} {} {release} {}",
            self.kind(),
            self.info().driver,
            catalog::build()
        )
    }

    fn adjusted(&self, settings: &str) -> Result<Self> {
        let mut handle = self.clone();
        handle.settings = Arc::new(self.settings.with(settings)?);
        Ok(handle)
    }

    fn checks(&self) -> Vec<Check> {
        checks(&self.settings)
    }

    fn compile_ahead(&self, pending: &dyn Fn(&str) -> bool) {
        let mut shaders = catalog::usual(&self.settings, Precision::Fast);
        for check in self.checks().iter().filter(|check| pending(&check.name)) {
            if let Problem::Format(format) = check.problem {
                shaders.extend(catalog::of_format(&self.settings, format));
            }
        }
        // A shader that does not compile fails its own check.
        let _ = self.device.compile(shaders);
    }

    fn reopened(self) -> Result<Self> {
        let ordinal = self.device.context.ordinal;
        let settings = self.settings.clone();
        drop(self);
        let mut gpu = Self::unchecked(ordinal)?;
        gpu.settings = settings;
        Ok(gpu)
    }

    fn choices(
        &self,
        benchmark: Benchmark,
        precision: Precision,
        earlier: &[Benchmark],
    ) -> Vec<Vec<String>> {
        let is_matmul = |other: &Benchmark| matches!(other, Benchmark::Matmul { .. });
        choices(
            &self.settings,
            benchmark,
            precision,
            !earlier.iter().any(is_matmul),
        )
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::{Backend, Element, Error};

    fn adapter(settings: &str) -> Option<Wgpu> {
        match Wgpu::with_settings(0, settings) {
            Err(why @ (Error::NoDevice(_) | Error::UnsupportedDevice(_))) => {
                // The test harness hides `eprintln!`, but not a direct write.
                writeln!(std::io::stderr(), "SKIPPED a failing adapter: {why}").unwrap();
                None
            }
            opened => Some(opened.unwrap()),
        }
    }

    #[test]
    fn work_that_was_dropped_without_an_error_is_noticed() {
        let Some(gpu) = adapter("check=0,tally=1") else {
            return;
        };
        let one = gpu.upload(&[1.0], 1, 1, Element::F32).unwrap();
        let mut sum = gpu.zeros(1, 1, Element::F32).unwrap();
        for _ in 0..300 {
            gpu.add(&one, 1.0, &mut sum).unwrap();
        }
        assert_eq!(gpu.download(&sum).unwrap(), [300.0]);
        gpu.record().unwrap().lose_a_pass();
        let error = gpu.download(&sum).unwrap_err().to_string();
        assert!(error.contains("dropped some work"), "{error}");
    }

    #[test]
    fn a_lost_device_is_one_error_from_then_on() {
        let Some(gpu) = adapter("check=0") else {
            return;
        };
        let mut x = gpu.zeros(4, 8, Element::F32).unwrap();
        let download = gpu.start_download(&x).unwrap();
        let one = gpu.upload(&[1.0; 8], 1, 8, Element::F32).unwrap();
        gpu.add(&one, 1.0, &mut x).unwrap();
        gpu.device.context.device.destroy();

        let first = gpu.download(&x).unwrap_err().to_string();
        assert!(
            first.contains("was lost") && !first.contains('\n'),
            "{first}"
        );
        assert_eq!(download.finish().unwrap_err().to_string(), first);
        assert_eq!(gpu.add(&one, 1.0, &mut x).unwrap_err().to_string(), first);
        assert_eq!(gpu.synchronize().unwrap_err().to_string(), first);
        // It can be opened again.
        let gpu = gpu.reopened().unwrap();
        assert_eq!(
            gpu.download(&gpu.zeros(1, 2, Element::F32).unwrap())
                .unwrap(),
            [0.0; 2]
        );
    }
}
