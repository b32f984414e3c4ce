//! Spreading an operation's tasks over threads, each with its own scratch.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rayon::ThreadPool;

use super::rows::RowsMut;
use super::simd::{Isa, LINE};
use super::sync::lock;
use crate::{Cancel, Error, Result};

/// What the layout of an operation's work, and so its scratch, depends on.
#[derive(Clone, Copy)]
pub struct Machine {
    pub isa: Isa,
    pub threads: usize,
}

impl Machine {
    /// Zero `threads` means one for each core that this process may run on.
    pub fn new(isa: Isa, threads: usize) -> Self {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            isa,
            threads: if threads > 0 { threads } else { cores() },
        }
    }
}

/// The scratch that an operation needs, in floats.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    /// For each thread.
    pub private: usize,
    /// For what one pass of the operation hands to the next.
    pub shared: usize,
}

impl Needs {
    /// Enough for either.
    pub fn max(self, other: Self) -> Self {
        Self {
            private: self.private.max(other.private),
            shared: self.shared.max(other.shared),
        }
    }

    /// The private scratch of all `threads` together, each on cache lines of its own.
    pub fn all_private(self, threads: usize) -> usize {
        self.private.next_multiple_of(LINE) * threads
    }
}

/// Cuts `len` floats, rounded up to whole cache lines, off the front of `scratch`.
pub fn carve<'a>(scratch: &mut &'a mut [f32], len: usize) -> &'a mut [f32] {
    scratch
        .split_off_mut(..len.next_multiple_of(LINE))
        .expect("the operation asked for this scratch")
}

/// One operation's view of a [`Cancel`] flag. It stays set, so work that was skipped is reported
/// even if the flag has been reset since.
pub struct Stop<'a> {
    cancel: &'a Cancel,
    seen: AtomicBool,
}

impl<'a> Stop<'a> {
    pub fn new(cancel: &'a Cancel) -> Self {
        Self {
            cancel,
            seen: AtomicBool::new(false),
        }
    }

    /// Whether the rest of the operation is to be skipped.
    pub fn is_wanted(&self) -> bool {
        if self.cancel.is_cancelled() {
            self.seen.store(true, Relaxed);
        }
        self.seen.load(Relaxed)
    }

    /// An error if any work was skipped.
    pub fn outcome(self) -> Result<()> {
        if self.seen.into_inner() {
            return Err(Error::Cancelled);
        }
        Ok(())
    }
}

/// The threads, for the length of one operation.
pub struct Workers<'a> {
    pub machine: Machine,
    pub pool: &'a ThreadPool,
    pub stop: &'a Stop<'a>,
    /// An equal share for each thread.
    pub scratch: &'a mut [f32],
}

impl Workers<'_> {
    /// Calls `work` with each task and a thread's scratch. A thread takes the next task as soon as
    /// it is free.
    pub fn run<T: Send>(
        &mut self,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T, &mut [f32]) + Sync,
    ) {
        let mut tasks = tasks.peekable();
        let Some(first) = tasks.next() else { return };
        // Waking a thread costs more than a small operation does.
        let alone = tasks.peek().is_none() || self.machine.threads == 1;
        let tasks = Mutex::new(std::iter::once(first).chain(tasks));
        let stop = self.stop;
        let next = || lock(&tasks).next().filter(|_| !stop.is_wanted());
        self.start(alone, &|scratch| {
            std::iter::from_fn(next).for_each(|task| work(task, scratch))
        });
    }

    /// Calls `work` with the index and values of each row of `out`, and a thread's scratch.
    pub fn each_row(
        &mut self,
        out: RowsMut<'_>,
        work: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
    ) {
        const VALUES_IN_TASK: usize = 1 << 16;
        let height = VALUES_IN_TASK.div_ceil(out.cols);
        let chunks = out.chunks(height).enumerate();
        self.run(chunks, |(index, mut chunk), scratch| {
            for row in 0..chunk.count {
                work(index * height + row, chunk.row(row), scratch);
            }
        });
    }

    fn start(&mut self, alone: bool, work: &(dyn Fn(&mut [f32]) + Sync)) {
        let threads = self.machine.threads;
        if alone {
            work(self.scratch)
        } else {
            self.pool.install(|| fork(threads, self.scratch, work))
        }
    }
}

fn fork(threads: usize, scratch: &mut [f32], work: &(dyn Fn(&mut [f32]) + Sync)) {
    if threads == 1 {
        return work(scratch);
    }
    let half = threads / 2;
    let (left, right) = scratch.split_at_mut(scratch.len() / threads * half);
    rayon::join(
        || fork(half, left, work),
        || fork(threads - half, right, work),
    );
}
