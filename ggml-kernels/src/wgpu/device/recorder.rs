//! What every launcher works with: the adapter, held for one operation, and the settings that choose its kernels.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Instant;

use wgpu::BufferUsages;

use super::context::Context;
use super::launch::{Cost, Launch};
use super::memory::{Allocation, Pool, Purpose, SLACK_BYTES};
use super::pipelines::Pipelines;
use super::stream::{self, Stream};
use super::tally::Tally;
use crate::backend::kernels::Workspace;
use crate::gpu::profile::KernelTime;
use crate::gpu::source::{Source, write_f32};
use crate::gpu::threads::{joined, lock};
use crate::wgpu::plan::layout::{Scratch, float_bytes, pieces};
use crate::wgpu::plan::settings::Settings;
use crate::wgpu::shaders::shader::Shader;
use crate::{Cancel, Error, Result};

/// What no plan is offered: idle buffers, those for uploads and downloads, the allocator's gaps and the shaders' code.
const RESERVE_BYTES: u64 = SLACK_BYTES + stream::OWN_BYTES + (160 << 20);
/// Every adapter takes this many in one dispatch.
const MOST_WORKGROUPS: usize = 65_535;
/// The host prepares an upload this many bytes at a time.
const BATCH_BYTES: usize = 16 << 20;

/// An open adapter. All handles to it share this.
pub struct Device {
    pub context: Arc<Context>,
    pub pool: Arc<Pool>,
    pipelines: Pipelines,
    state: Mutex<State>,
}

pub struct State {
    pub(super) stream: Stream,
    workspaces: HashMap<&'static str, Allocation>,
    batch: Vec<u8>,
    /// The launches so far, while a profile is being taken.
    pub profile: Option<Vec<KernelTime>>,
}

/// No other thread's work comes between that of one recorder, so it can rely on the workspaces.
pub struct Recorder<'a> {
    pub device: &'a Device,
    pub settings: &'a Settings,
    cancel: &'a Cancel,
    pub state: MutexGuard<'a, State>,
}

impl Device {
    pub fn open(ordinal: usize) -> Result<Self> {
        let context = Arc::new(Context::open(ordinal)?);
        let pool = Arc::<Pool>::default();
        let state = State {
            stream: Stream::new(context.clone(), pool.clone())?,
            workspaces: HashMap::new(),
            batch: Vec::new(),
            profile: None,
        };
        Ok(Self {
            context,
            pool,
            pipelines: Pipelines::default(),
            state: Mutex::new(state),
        })
    }

    pub fn record<'a>(
        &'a self,
        settings: &'a Settings,
        cancel: &'a Cancel,
    ) -> Result<Recorder<'a>> {
        self.context.check()?;
        Ok(Recorder {
            device: self,
            settings,
            cancel,
            state: lock(&self.state),
        })
    }

    /// What a plan may still use, if the driver says how much memory there is.
    pub fn free_bytes(&self) -> Option<u64> {
        let idle = self.pool.idle_bytes();
        let free = self
            .context
            .free_bytes(self.pool.meter.read().in_use + idle)?;
        Some((free + idle).saturating_sub(RESERVE_BYTES))
    }

    /// Compiles `shaders` on all cores.
    pub fn compile(&self, shaders: Vec<Shader>) -> Result<()> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = cores.min(shaders.len());
        let waiting = Mutex::new(shaders.into_iter());
        let next = || lock(&waiting).next();
        let work = || {
            std::iter::from_fn(next)
                .try_for_each(|it| self.pipelines.get(&self.context, &it).map(drop))
        };
        thread::scope(|scope| {
            let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
            workers.into_iter().try_for_each(joined)
        })
    }
}

impl Recorder<'_> {
    /// Queues `items` workgroups, in as many dispatches as it takes to keep each submission short.
    pub fn run(&mut self, launch: Launch, items: usize, each: Cost) -> Result<()> {
        let pipeline = self
            .device
            .pipelines
            .get(&self.device.context, &launch.shader)?;
        let started = match self.state.profile {
            Some(_) => self.wait().map(|()| Some(Instant::now()))?,
            None => None,
        };

        let stream = &mut self.state.stream;
        if self.settings.counts_passes && stream.tally.is_none() {
            stream.tally = Some(Tally::new(&self.device.context, &self.device.pipelines)?);
        }
        let most_operations = stream.pace.most_operations(self.settings.submission);
        let most_items = ((most_operations / each.operations()) as usize).clamp(1, MOST_WORKGROUPS);
        let dispatches = items.div_ceil(most_items);
        for own in pieces(0..items, items.div_ceil(dispatches)) {
            self.cancel.check()?;
            stream.make_room(own.len() as f64 * each.operations(), most_operations)?;
            stream.dispatch(&pipeline, &launch, own);
        }

        if let Some(started) = started {
            self.wait()?;
            self.state.profile.get_or_insert_default().push(KernelTime {
                name: launch.shader.to_string(),
                launches: dispatches,
                seconds: started.elapsed().as_secs_f64(),
                operations: match each {
                    Cost::MultiplyAdds(_) => items as f64 * each.operations(),
                    Cost::Moves(_) => 0.0,
                },
                overlapped: false,
            });
        }
        self.device.context.check()
    }

    /// Waits until everything so far is done.
    pub fn wait(&mut self) -> Result<()> {
        self.state.stream.finish()
    }

    /// A buffer that plans count: an idle one if there is one of that size.
    pub fn allocate(&mut self, purpose: Purpose, bytes: usize) -> Result<Allocation> {
        let Device { context, pool, .. } = self.device;
        let largest = self.settings.largest_buffer;
        if bytes > largest {
            let name = &context.info.name;
            return Err(Error::Device(format!(
                "{bytes} bytes are needed in one buffer, and the {name} allows {largest}"
            )));
        }
        if let Some(idle) = pool.take(bytes as u64) {
            return Ok(pool.hold(idle, purpose));
        }
        if pool.make_room(bytes as u64) {
            self.wait()?;
        }
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = self.state.stream.create_buffer(bytes, usage)?;
        let shortage = Error::OutOfMemory {
            requested: bytes as u64,
            in_use: pool.meter.read().in_use,
        };
        Ok(pool.hold(buffer.ok_or(shortage)?, purpose))
    }

    /// Grows the workspaces to what an operation's plan has `needed`.
    pub fn reserve(&mut self, needed: &[Workspace]) -> Result<()> {
        for &Workspace { name, bytes } in needed {
            if self
                .state
                .workspaces
                .get(name)
                .is_none_or(|held| held.buffer.size() < bytes)
            {
                // The old buffer is freed before the larger one is taken.
                self.state.workspaces.remove(name);
                let larger = self.allocate(Purpose::Lasting, bytes as usize)?;
                self.state.workspaces.insert(name, larger);
            }
        }
        Ok(())
    }

    /// One that has been [reserved](Self::reserve).
    pub fn scratch(&self, scratch: Scratch) -> wgpu::Buffer {
        self.state.workspaces[scratch.name()].buffer.clone()
    }

    /// Frees the workspaces and the idle buffers.
    pub fn release(&mut self) -> Result<()> {
        self.state.workspaces.clear();
        self.state.batch = Vec::new();
        self.device.pool.release_idle();
        self.wait()
    }

    /// Queues zeros for all of `buffer`.
    pub fn clear(&mut self, buffer: &wgpu::Buffer) {
        self.state.stream.encoder().clear_buffer(buffer, 0, None);
    }

    /// Queues a copy of `source` to `offset` bytes into a buffer that has room up to the next whole word.
    pub fn send(&mut self, to: &wgpu::Buffer, offset: usize, source: Source<'_>) -> Result<()> {
        if source.pitch == 0 {
            return Ok(());
        }
        let State { stream, batch, .. } = &mut *self.state;
        // Four rows are whole words, whatever the pitch.
        let batch_rows = (BATCH_BYTES / source.pitch / 4).max(1) * 4;
        for rows in pieces(0..source.rows, batch_rows) {
            self.cancel.check()?;
            let bytes = rows.len() * source.pitch;
            let whole_words = bytes.next_multiple_of(4);
            if batch.len() < whole_words {
                batch.resize(whole_words, 0);
            }
            source.fill_in_parallel(rows.start, &mut batch[..bytes])?;
            stream.write(
                to,
                offset + rows.start * source.pitch,
                &batch[..whole_words],
            )?;
        }
        Ok(())
    }

    pub fn send_values(&mut self, to: &wgpu::Buffer, values: &[f32]) -> Result<()> {
        let fill = |first: usize, bytes: &mut [u8]| {
            write_f32(&values[first..][..bytes.len() / 4], bytes);
            Ok(())
        };
        let source = Source {
            rows: values.len(),
            pitch: 4,
            fill: &fill,
        };
        self.send(to, 0, source)
    }

    /// A new buffer that holds `values`.
    pub fn upload(&mut self, purpose: Purpose, values: &[f32]) -> Result<Allocation> {
        let memory = self.allocate(purpose, float_bytes(values.len()))?;
        self.send_values(&memory.buffer, values)?;
        Ok(memory)
    }
}
