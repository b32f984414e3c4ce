//! NVIDIA GPUs, through CUDA.

use std::time::Duration;

use ggml_kernels::{AnyBackend, Benchmark, Cuda, GpuOptions, Result, Trial, Verdict};

use super::driver::{Description, Driver};

pub(super) struct CudaDriver;

impl Driver for CudaDriver {
    fn variable(&self) -> &'static str {
        Cuda::VARIABLE
    }

    fn count(&self) -> Result<usize> {
        Cuda::count()
    }

    fn describe(&self, ordinal: usize) -> Result<Description> {
        let info = Cuda::describe(ordinal)?;
        Ok(Description {
            kind: info.kind(),
            architecture: format!("sm_{}", info.capability),
            total_bytes: Some(info.total_memory),
            name: info.name,
            driver: Some(info.driver),
            passed_over: None,
        })
    }

    fn open(&self, ordinal: usize, options: &GpuOptions) -> Result<(AnyBackend, Vec<Verdict>)> {
        let gpu = Cuda::open(ordinal, options)?;
        let fallbacks = gpu.fallbacks().to_vec();
        Ok((gpu.into(), fallbacks))
    }

    fn check(&self, ordinal: usize, options: &GpuOptions) -> Result<Vec<Verdict>> {
        Cuda::check(ordinal, options)
    }

    fn tune(
        &self,
        ordinal: usize,
        options: &GpuOptions,
        benchmarks: &[Benchmark],
        duration: Duration,
        report: &mut dyn FnMut(&Trial),
    ) -> Result<String> {
        Cuda::tune(ordinal, options, benchmarks, duration, report)
    }
}
