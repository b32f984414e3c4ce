//! Commands on their way to the adapter: gathered into short submissions, of which only a few are in flight.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use wgpu::{BindGroupEntry, BindingResource, BufferUsages};

use super::context::{Context, Mapping, NO_ROOM_FOR_OWN, Submission};
use super::launch::Launch;
use super::memory::Pool;
use super::pace::Pace;
use super::pipelines::Pipeline;
use super::tally::Tally;
use crate::Result;

/// Enough for the host to fill one while the GPU runs another. A cancelled run ends after these.
const IN_FLIGHT: usize = 3;
/// The most bytes that one submission uploads.
const STAGING_BYTES: usize = 16 << 20;
/// All that the stream holds for uploads.
pub const OWN_BYTES: u64 = ((IN_FLIGHT + 1) * STAGING_BYTES) as u64;
const MOST_DISPATCHES: usize = 128;
/// The room for a dispatch's arguments, which suits every adapter's alignment.
const ARGUMENT_WORDS: usize = 64;

/// The submission that is being gathered.
struct Gathering {
    encoder: wgpu::CommandEncoder,
    arguments: Vec<u32>,
    operations: f64,
    staging: Option<wgpu::Buffer>,
    staged_bytes: usize,
}

struct InFlight {
    submission: Submission,
    sent: Instant,
    operations: f64,
    staging: Option<(wgpu::Buffer, Mapping)>,
}

pub struct Stream {
    context: Arc<Context>,
    pool: Arc<Pool>,
    pub pace: Pace,
    pub tally: Option<Tally>,
    gathering: Option<Gathering>,
    in_flight: VecDeque<InFlight>,
    /// Mapped, and free to be filled.
    spare_staging: Vec<wgpu::Buffer>,
    arguments: wgpu::Buffer,
    /// What is bound in place of an input that was left out.
    nothing: wgpu::Buffer,
}

impl Stream {
    pub fn new(context: Arc<Context>, pool: Arc<Pool>) -> Result<Self> {
        let arguments_usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        Ok(Self {
            pace: Pace::default(),
            tally: None,
            gathering: None,
            in_flight: VecDeque::new(),
            spare_staging: Vec::new(),
            arguments: context
                .create_own_buffer(4 * ARGUMENT_WORDS * MOST_DISPATCHES, arguments_usage)?,
            nothing: context.create_own_buffer(16, BufferUsages::STORAGE)?,
            context,
            pool,
        })
    }

    /// A new buffer. If the adapter is full, every idle buffer is given back first, and it is `None` if that does not help.
    pub fn create_buffer(
        &mut self,
        bytes: usize,
        usage: BufferUsages,
    ) -> Result<Option<wgpu::Buffer>> {
        if let Some(buffer) = self.context.create_buffer(bytes, usage)? {
            return Ok(Some(buffer));
        }
        self.pool.release_idle();
        self.finish()?;
        self.context.create_buffer(bytes, usage)
    }

    fn gathering(&mut self) -> &mut Gathering {
        self.gathering.get_or_insert_with(|| Gathering {
            encoder: self
                .context
                .device
                .create_command_encoder(&Default::default()),
            arguments: Vec::new(),
            operations: 0.0,
            staging: None,
            staged_bytes: 0,
        })
    }

    pub fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        &mut self.gathering().encoder
    }

    /// Counts `operations` for the next dispatch, in a new submission if this one would pass `most_operations`.
    pub fn make_room(&mut self, operations: f64, most_operations: f64) -> Result<()> {
        let gathering = self.gathering();
        // The tally is a dispatch too.
        let is_full = gathering.arguments.len() / ARGUMENT_WORDS + 2 > MOST_DISPATCHES;
        let would_be_long =
            gathering.operations > 0.0 && gathering.operations + operations > most_operations;
        if is_full || would_be_long {
            self.submit()?;
        }
        self.gathering().operations += operations;
        Ok(())
    }

    /// Follows [`Self::make_room`].
    pub fn dispatch(&mut self, pipeline: &Pipeline, launch: &Launch, items: Range<usize>) {
        let bind_group = self.bind(pipeline, launch, items.start);
        let mut tally = self.tally.take();
        let counting = tally.as_mut().map(|tally| {
            tally.expected = tally.expected.wrapping_add(1);
            (
                tally.pipeline.clone(),
                self.bind(&tally.pipeline, &tally.launch, 0),
            )
        });
        self.tally = tally;

        let mut pass = self.encoder().begin_compute_pass(&Default::default());
        let mut run = |pipeline: &Pipeline, bind_group, workgroups: usize| {
            pass.set_pipeline(&pipeline.compiled);
            pass.set_bind_group(0, &bind_group, &[]);
            pass.dispatch_workgroups(workgroups as u32, 1, 1);
        };
        run(pipeline, bind_group, items.len());
        if let Some((pipeline, bind_group)) = counting {
            run(&pipeline, bind_group, 1);
        }
    }

    fn bind(&mut self, pipeline: &Pipeline, launch: &Launch, first_item: usize) -> wgpu::BindGroup {
        let mut words = launch.arguments(&pipeline.program, first_item);
        assert!(words.len() <= ARGUMENT_WORDS);
        words.resize(ARGUMENT_WORDS, 0);
        let gathered = &mut self.gathering().arguments;
        let offset = 4 * gathered.len() as u64;
        gathered.extend(words);

        let arguments = BindingResource::Buffer(wgpu::BufferBinding {
            buffer: &self.arguments,
            offset,
            size: wgpu::BufferSize::new(4 * ARGUMENT_WORDS as u64),
        });
        let buffers = pipeline.program.buffers.iter();
        let buffers = buffers.map(|it| {
            launch
                .bound(it.name)
                .unwrap_or(&self.nothing)
                .as_entire_binding()
        });
        let resources = std::iter::once(arguments).chain(buffers);
        let entries = (0..)
            .zip(resources)
            .map(|(binding, resource)| BindGroupEntry { binding, resource });
        self.context
            .device
            .create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.layout,
                entries: &Vec::from_iter(entries),
            })
    }

    /// Queues a copy of `bytes`, which are whole words.
    pub fn write(&mut self, to: &wgpu::Buffer, mut offset: usize, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let staging = self.staging()?;
            let start = self.gathering().staged_bytes;
            let (piece, rest) = bytes.split_at(bytes.len().min(STAGING_BYTES - start));
            let end = start + piece.len();
            let mapped = staging.get_mapped_range_mut(start as u64..end as u64);
            let unmapped = |error| self.context.fail(&error);
            mapped.map_err(unmapped)?.copy_from_slice(piece);

            let gathering = self.gathering();
            gathering.encoder.copy_buffer_to_buffer(
                &staging,
                start as u64,
                to,
                offset as u64,
                piece.len() as u64,
            );
            gathering.staged_bytes = end.next_multiple_of(wgpu::MAP_ALIGNMENT as usize);
            offset += piece.len();
            bytes = rest;
        }
        Ok(())
    }

    /// The gathering submission's buffer for uploads, which has some room.
    fn staging(&mut self) -> Result<wgpu::Buffer> {
        if self.gathering().staged_bytes == STAGING_BYTES {
            self.submit()?;
        }
        if let Some(staging) = &self.gathering().staging {
            return Ok(staging.clone());
        }
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let staging = match self.spare_staging.pop() {
            Some(spare) => spare,
            None => self
                .create_buffer(STAGING_BYTES, usage)?
                .ok_or(NO_ROOM_FOR_OWN)?,
        };
        Ok(self.gathering().staging.insert(staging).clone())
    }

    /// Sends what has been gathered, and returns the last submission that may still be running.
    pub fn submit(&mut self) -> Result<Option<Submission>> {
        if let Some(gathering) = self.gathering.take() {
            // The queue writes these after the last submission, and before this one.
            let arguments = bytemuck::cast_slice(&gathering.arguments);
            self.context
                .queue
                .write_buffer(&self.arguments, 0, arguments);
            gathering.staging.iter().for_each(wgpu::Buffer::unmap);
            let sent = Instant::now();
            let submission = self.context.submit(gathering.encoder)?;
            let remapped = |buffer| {
                let mapping = Mapping::start(&buffer, wgpu::MapMode::Write, submission);
                (buffer, mapping)
            };
            self.in_flight.push_back(InFlight {
                submission,
                sent,
                operations: gathering.operations,
                staging: gathering.staging.map(remapped),
            });
            self.leave_in_flight(IN_FLIGHT)?;
        }
        Ok(self.in_flight.back().map(|last| last.submission))
    }

    /// Waits until everything so far is done.
    pub fn finish(&mut self) -> Result<()> {
        self.submit()?;
        self.leave_in_flight(0)?;
        self.pool.settle();
        Ok(())
    }

    fn leave_in_flight(&mut self, count: usize) -> Result<()> {
        while self.in_flight.len() > count {
            let oldest = self
                .in_flight
                .pop_front()
                .expect("there are more than none");
            self.context.wait_for(oldest.submission)?;
            self.pace
                .note(oldest.operations, oldest.sent, Instant::now());
            if let Some((buffer, mapping)) = oldest.staging {
                mapping.finish(&self.context)?;
                self.spare_staging.push(buffer);
            }
        }
        self.context.check()
    }
}
