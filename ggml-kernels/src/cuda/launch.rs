//! Launching a kernel.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys;

use super::device::Device;
use super::driver::call::check;
use super::driver::stream::{Event, Stream};
use super::profile::Timed;
use crate::Result;
use crate::cuda_plan::catalog::Module;
use crate::gpu::threads::lock;

/// A launch being put together.
#[must_use]
pub struct Launch<'a> {
    device: &'a Device,
    stream: &'a Stream,
    module: &'static Module,
    name: &'static str,
    grid: [usize; 2],
    block: [usize; 2],
    shared_bytes: usize,
    cluster: usize,
    operations: f64,
}

impl Device {
    /// A launch of `blocks` blocks on the main stream, with the threads and shared memory of the module's tiling.
    pub fn launch(&self, module: &'static Module, name: &'static str, blocks: usize) -> Launch<'_> {
        Launch {
            device: self,
            stream: &self.context.main,
            module,
            name,
            grid: [blocks, 1],
            block: [module.tiling.threads, 1],
            shared_bytes: module.tiling.shared_bytes,
            cluster: 1,
            operations: 0.0,
        }
    }

    /// A launch of a kernel from a `source` that has one variant and no tiling.
    pub fn launch_plain(
        &self,
        source: &str,
        name: &'static str,
        blocks: usize,
        threads: usize,
    ) -> Launch<'_> {
        self.launch(self.settings.module(source, ""), name, blocks)
            .threads(threads)
    }
}

impl<'a> Launch<'a> {
    pub fn on(self, stream: &'a Stream) -> Self {
        Self { stream, ..self }
    }

    pub fn grid_y(mut self, blocks: usize) -> Self {
        self.grid[1] = blocks;
        self
    }

    pub fn threads(mut self, threads: usize) -> Self {
        self.block[0] = threads;
        self
    }

    pub fn threads_y(mut self, threads: usize) -> Self {
        self.block[1] = threads;
        self
    }

    /// At most 48 KB. More must come from the module's tiling.
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self {
            shared_bytes,
            ..self
        }
    }

    pub fn cluster(self, cluster: usize) -> Self {
        Self { cluster, ..self }
    }

    /// For a profile's rates.
    pub fn multiply_adds(self, count: f64) -> Self {
        Self {
            operations: 2.0 * count,
            ..self
        }
    }

    /// # Safety
    /// `arguments` must have the types of the kernel's parameters, and every address that the kernel derives from them
    /// must lie in memory that is freed only after this launch.
    pub unsafe fn run(self, arguments: &[&dyn Sync]) -> Result<()> {
        let Self {
            device,
            stream,
            module,
            name,
            ..
        } = self;
        let sizes = arguments.iter().map(|&argument| size_of_val(argument));
        assert!(
            sizes.eq(module.parameter_sizes(name)),
            "the arguments of {module}::{name} differ from the kernel's"
        );

        let mut profile = lock(&device.profile);
        let Some(launches) = &mut *profile else {
            drop(profile);
            // SAFETY: the caller vouches for the arguments.
            return unsafe { self.submit(arguments) };
        };
        let timed = Timed {
            name: format!("{module}::{name}"),
            operations: self.operations,
            overlapped: !ptr::eq(stream, &device.context.main),
            start: Event::timed(&device.context.gpu)?,
            end: Event::timed(&device.context.gpu)?,
        };
        stream.record(&timed.start)?;
        // SAFETY: as above.
        unsafe { self.submit(arguments) }?;
        stream.record(&timed.end)?;
        launches.push(timed);
        Ok(())
    }

    unsafe fn submit(&self, arguments: &[&dyn Sync]) -> Result<()> {
        let function = self.device.modules.function(self.module, self.name)?;
        let as_pointer = |&argument: &&dyn Sync| ptr::from_ref(argument).cast_mut().cast();
        let mut pointers: Vec<*mut c_void> = arguments.iter().map(as_pointer).collect();

        // SAFETY: zero is a valid attribute, which the driver ignores.
        let mut cluster: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        cluster.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        cluster.value.clusterDim.x = self.cluster as u32;
        cluster.value.clusterDim.y = 1;
        cluster.value.clusterDim.z = 1;
        // A grid too large for 32 bits becomes one that the driver refuses.
        let grid = self
            .grid
            .map(|blocks| u32::try_from(blocks).unwrap_or(u32::MAX));
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: 1,
            blockDimX: self.block[0] as u32,
            blockDimY: self.block[1] as u32,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes as u32,
            hStream: self.stream.handle.0,
            attrs: &mut cluster,
            numAttrs: u32::from(self.cluster > 1),
        };
        // SAFETY: the configuration outlives the call, and the caller vouches for the arguments.
        let result = unsafe {
            sys::cuLaunchKernelEx(&config, function.0, pointers.as_mut_ptr(), ptr::null_mut())
        };
        check(
            result,
            format_args!("launching the kernel {}::{}", self.module, self.name),
        )
    }
}
