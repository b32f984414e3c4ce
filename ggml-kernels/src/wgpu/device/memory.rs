//! Buffers, and the pool that lets a repeated step allocate none.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::gpu::threads::lock;
use crate::memory::{Charge, Meter};

/// How far idle buffers may take the backend past its peak use.
pub const SLACK_BYTES: u64 = 96 << 20;
/// They are searched one by one.
const MOST_IDLE: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A tensor, which the next step will want again.
    Passing,
    /// Weights or a workspace.
    Lasting,
}

#[derive(Default)]
pub struct Pool {
    pub meter: Arc<Meter>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The longest idle comes first.
    idle: VecDeque<wgpu::Buffer>,
    idle_bytes: u64,
    /// Of the buffers that were let go since the device was last idle. Queued work may still hold them.
    leaving_bytes: u64,
}

/// A buffer that counts as in use until this is dropped. Work runs in order, so the next owner need not wait.
pub struct Allocation {
    pub buffer: wgpu::Buffer,
    purpose: Purpose,
    pub pool: Arc<Pool>,
    _charge: Charge,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        match self.purpose {
            Purpose::Passing => {
                state.idle_bytes += self.buffer.size();
                state.idle.push_back(self.buffer.clone());
            }
            Purpose::Lasting => state.leaving_bytes += self.buffer.size(),
        }
    }
}

impl State {
    fn keep_at_most(&mut self, bytes: u64) {
        while self.idle_bytes > bytes || self.idle.len() > MOST_IDLE {
            let oldest = self.idle.pop_front().expect("idle bytes are in buffers");
            self.idle_bytes -= oldest.size();
            self.leaving_bytes += oldest.size();
        }
    }
}

impl Pool {
    pub fn hold(self: &Arc<Self>, buffer: wgpu::Buffer, purpose: Purpose) -> Allocation {
        Allocation {
            _charge: self.meter.charge(buffer.size()),
            buffer,
            purpose,
            pool: self.clone(),
        }
    }

    /// An idle buffer of exactly `bytes`.
    pub fn take(&self, bytes: u64) -> Option<wgpu::Buffer> {
        let mut state = lock(&self.state);
        let at = state
            .idle
            .iter()
            .rposition(|buffer| buffer.size() == bytes)?;
        state.idle_bytes -= bytes;
        state.idle.remove(at)
    }

    /// Lets go of what must not be held beside a new buffer of `bytes`. Returns whether the device has to finish its work
    /// first, for that memory to be free.
    pub fn make_room(&self, bytes: u64) -> bool {
        let memory = self.meter.read();
        let spare = memory.peak.saturating_sub(memory.in_use + bytes) + SLACK_BYTES;
        let mut state = lock(&self.state);
        state.keep_at_most(spare);
        state.idle_bytes + state.leaving_bytes > spare
    }

    pub fn release_idle(&self) {
        lock(&self.state).keep_at_most(0);
    }

    /// The device has finished its work.
    pub fn settle(&self) {
        lock(&self.state).leaving_bytes = 0;
    }

    pub fn idle_bytes(&self) -> u64 {
        lock(&self.state).idle_bytes
    }
}
