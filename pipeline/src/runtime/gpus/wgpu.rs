//! Any GPU, through Vulkan, Metal or DirectX 12.

use std::time::Duration;

use ggml_kernels::{AdapterKind, AnyBackend, Benchmark, GpuOptions, Result, Trial, Verdict, Wgpu};

use super::driver::{Description, Driver};

const NVIDIA: u32 = 0x10de;
/// With less, a published model does not fit even if all of its blocks are streamed, and the CPU can run it.
const LEAST_MEMORY: u64 = 2_000_000_000;

pub(super) struct WgpuDriver;

impl Driver for WgpuDriver {
    fn variable(&self) -> &'static str {
        Wgpu::VARIABLE
    }

    fn count(&self) -> Result<usize> {
        Wgpu::count()
    }

    fn describe(&self, ordinal: usize) -> Result<Description> {
        let info = Wgpu::describe(ordinal)?;
        // Whoever has said which of these cards a program may use does not want another reached by way of Vulkan.
        let is_rationed =
            info.vendor == NVIDIA && std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
        let is_tiny = info.total_memory.is_some_and(|bytes| bytes < LEAST_MEMORY);
        let passed_over = match info.adapter_kind {
            AdapterKind::Software => Some("it computes on the CPU"),
            _ if is_tiny => Some("it has less than 2 GB of memory"),
            _ => is_rationed.then_some("CUDA_VISIBLE_DEVICES is set"),
        };
        let kind = info.adapter_kind.to_string();
        let facts = [&[info.api, &kind], &info.abilities[..]].concat();
        Ok(Description {
            kind: info.kind(),
            architecture: facts.join(", "),
            total_bytes: info.total_memory,
            name: info.name,
            driver: Some(info.driver).filter(|driver| !driver.is_empty()),
            passed_over,
        })
    }

    fn open(&self, ordinal: usize, options: &GpuOptions) -> Result<(AnyBackend, Vec<Verdict>)> {
        let gpu = Wgpu::open(ordinal, options)?;
        let fallbacks = gpu.fallbacks().to_vec();
        Ok((gpu.into(), fallbacks))
    }

    fn check(&self, ordinal: usize, options: &GpuOptions) -> Result<Vec<Verdict>> {
        Wgpu::check(ordinal, options)
    }

    fn tune(
        &self,
        ordinal: usize,
        options: &GpuOptions,
        benchmarks: &[Benchmark],
        duration: Duration,
        report: &mut dyn FnMut(&Trial),
    ) -> Result<String> {
        Wgpu::tune(ordinal, options, benchmarks, duration, report)
    }
}
