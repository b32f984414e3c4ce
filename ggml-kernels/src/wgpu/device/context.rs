//! An open adapter, and its errors.

use std::fmt::Display;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};

use wgpu::{ErrorFilter, Features, wgc};

use super::adapters::{self, AdapterInfo};
use super::native;
use crate::wgpu::plan::card::Card;
use crate::wgpu::plan::layout::BLOCK_BYTES;
use crate::{Error, Result};

const HAS_A_CORE: &str = "only in a browser has wgpu no core";

/// For a buffer that no plan counts.
pub const NO_ROOM_FOR_OWN: Error = Error::OutOfMemory {
    requested: 0,
    in_use: 0,
};

/// A submission's place in the queue.
pub type Submission = u64;

pub struct Context {
    pub ordinal: usize,
    pub info: AdapterInfo,
    pub card: Card,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// Waiting goes through wgpu's core, because `Device::poll` panics when the device is lost.
    core: Arc<wgc::device::Device>,
    adapter: &'static wgpu::Adapter,
    /// The first thing that went wrong. After it, no result can be trusted.
    failure: Arc<OnceLock<String>>,
}

/// The causes of a wgpu error, on one line.
pub fn on_one_line(error: &dyn Display) -> String {
    Vec::from_iter(error.to_string().split_whitespace()).join(" ")
}

impl Context {
    pub fn open(ordinal: usize) -> Result<Self> {
        let adapter = adapters::find(ordinal)?;
        adapters::require_usable(adapter)?;
        let info = AdapterInfo::read(adapter);
        let card = adapters::card_of(adapter);

        let mut descriptor = wgpu::DeviceDescriptor {
            required_features: adapter.features() & Features::SUBGROUP,
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: BLOCK_BYTES as u64..BLOCK_BYTES as u64,
            },
            ..wgpu::DeviceDescriptor::default()
        };
        if card.fragment_side.is_some() {
            descriptor.required_features |= adapters::COOPERATIVE;
            #[expect(unsafe_code)]
            // SAFETY: wgpu does not check cooperative matrices' reads and writes. The kernels keep theirs within
            // workgroup arrays of a fixed size, and use only a shape that the adapter lists.
            let experimental = unsafe { wgpu::ExperimentalFeatures::enabled() };
            descriptor.experimental_features = experimental;
        }
        let refusal = |error| {
            Error::Device(format!(
                "the {} cannot be opened: {}",
                info.name,
                on_one_line(&error)
            ))
        };
        let (device, queue) =
            pollster::block_on(adapter.request_device(&descriptor)).map_err(refusal)?;

        // By default, wgpu panics.
        let failure = Arc::new(OnceLock::new());
        let first = failure.clone();
        device.on_uncaptured_error(Arc::new(move |error| {
            first.get_or_init(|| on_one_line(&error));
        }));
        Ok(Self {
            ordinal,
            info,
            card,
            core: device.as_core().expect(HAS_A_CORE),
            device,
            queue,
            adapter,
            failure,
        })
    }

    /// The same error for ever, once anything has gone wrong.
    pub fn check(&self) -> Result<()> {
        let name = &self.info.name;
        if !self.core.is_valid() {
            let cause = "its driver was reset, or it was unplugged";
            return Err(Error::Device(format!(
                "the {name} was lost: {cause}; start the program again"
            )));
        }
        match self.failure.get() {
            Some(failure) => Err(Error::Device(format!("the {name} failed: {failure}"))),
            None => Ok(()),
        }
    }

    /// Notes `failure`, unless an earlier one explains it.
    pub fn fail(&self, failure: &dyn Display) -> Error {
        self.failure.get_or_init(|| on_one_line(failure));
        self.check().expect_err("a failure was just noted")
    }

    /// What this process may still allocate, if it has `held` bytes of buffers.
    pub fn free_bytes(&self, held: u64) -> Option<u64> {
        let heap = native::heap(self.adapter)?;
        // A driver that does not say what is free also drives a display.
        let guess = (heap.total - heap.total / 8).saturating_sub(held);
        Some(heap.free.unwrap_or(guess))
    }

    /// A new buffer, or `None` if there is no memory for it.
    pub fn create_buffer(
        &self,
        bytes: usize,
        usage: wgpu::BufferUsages,
    ) -> Result<Option<wgpu::Buffer>> {
        let scope = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let buffer = self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage,
            mapped_at_creation: usage.contains(wgpu::BufferUsages::MAP_WRITE),
        });
        let is_full = pollster::block_on(scope.pop()).is_some();
        self.check()?;
        Ok((!is_full).then_some(buffer))
    }

    /// A buffer that no plan counts.
    pub fn create_own_buffer(
        &self,
        bytes: usize,
        usage: wgpu::BufferUsages,
    ) -> Result<wgpu::Buffer> {
        self.create_buffer(bytes, usage)?.ok_or(NO_ROOM_FOR_OWN)
    }

    pub fn submit(&self, encoder: wgpu::CommandEncoder) -> Result<Submission> {
        let commands = encoder.finish();
        self.check()?;
        let queue = self.queue.as_core().expect(HAS_A_CORE);
        let submission = queue.submit(&[commands.as_core().expect(HAS_A_CORE)]);
        self.check()?;
        submission.ok_or_else(|| self.fail(&"it took no more work"))
    }

    pub fn wait_for(&self, submission: Submission) -> Result<()> {
        let waited = self.core.poll(wgpu::wgt::PollType::Wait {
            submission_index: Some(submission),
            timeout: None,
        });
        waited.map_err(|error| self.fail(&error))?;
        self.check()
    }
}

/// A buffer that the host can use once the submission that last used it is done.
pub struct Mapping {
    submission: Submission,
    outcome: Receiver<Result<(), wgpu::BufferAsyncError>>,
}

impl Mapping {
    pub fn start(buffer: &wgpu::Buffer, mode: wgpu::MapMode, submission: Submission) -> Self {
        let (sender, outcome) = mpsc::channel();
        buffer.map_async(mode, .., move |mapped| drop(sender.send(mapped)));
        Self {
            submission,
            outcome,
        }
    }

    pub fn finish(self, context: &Context) -> Result<()> {
        context.wait_for(self.submission)?;
        // Another thread that was waiting too may be the one to send it.
        match self.outcome.recv() {
            Ok(Ok(())) => Ok(()),
            _ => Err(context.fail(&"a buffer could not be mapped")),
        }
    }
}
