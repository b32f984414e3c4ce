//! What a GPU backend offers before it has a GPU open.

use std::time::Duration;

use ggml_kernels::{AnyBackend, Benchmark, GpuOptions, Result, Trial, Verdict};

/// A GPU, usable or not.
pub(crate) struct Description {
    pub name: String,
    /// Such as `sm_89`, or `Vulkan, discrete, subgroups`.
    pub architecture: String,
    pub driver: Option<String>,
    pub total_bytes: Option<u64>,
    /// What its tuned settings are stored by.
    pub kind: String,
    /// Why [`Device::Auto`](crate::Device::Auto) never takes it.
    pub passed_over: Option<&'static str>,
}

/// The functions of the same names that `Cuda` and `Wgpu` have.
pub(crate) trait Driver {
    /// The environment variable that holds the user's settings.
    fn variable(&self) -> &'static str;

    fn count(&self) -> Result<usize>;

    fn describe(&self, ordinal: usize) -> Result<Description>;

    /// The backend, and the verdicts on its kernels that failed.
    fn open(&self, ordinal: usize, options: &GpuOptions) -> Result<(AnyBackend, Vec<Verdict>)>;

    fn check(&self, ordinal: usize, options: &GpuOptions) -> Result<Vec<Verdict>>;

    fn tune(
        &self,
        ordinal: usize,
        options: &GpuOptions,
        benchmarks: &[Benchmark],
        duration: Duration,
        report: &mut dyn FnMut(&Trial),
    ) -> Result<String>;
}
