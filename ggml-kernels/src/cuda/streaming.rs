//! Weights that stay on the host, and are sent ahead of each use on the copy stream.

use std::sync::Arc;

use super::device::Device;
use super::driver::call::Address;
use super::driver::gpu::Gpu;
use super::driver::stream::Stream;
use super::weights::Weights;
use super::workspace::Workspace;
use crate::Result;
use crate::gpu::layout::packed_bytes;
use crate::gpu::threads::lock;

pub struct Streaming {
    /// Packed parts, by their matrices' ids.
    workspace: Workspace<u64>,
}

impl Streaming {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self {
            workspace: Workspace::new(gpu)?,
        })
    }

    pub fn release(&mut self, main: &Stream) -> Result<()> {
        self.workspace.release(main)
    }

    /// Whether the parts can be had without a larger workspace.
    pub fn can_supply(&self, weights: &Weights) -> bool {
        weights.resident().is_some() || packed_bytes(&weights.parts) <= self.workspace.slot_bytes()
    }

    /// Has `read` use the parts of `weights` on `stream`, wherever they live.
    pub fn with_parts(
        &mut self,
        device: &Device,
        stream: &Stream,
        weights: &Weights,
        read: impl FnOnce(Address) -> Result<()>,
    ) -> Result<()> {
        if let Some(resident) = weights.resident() {
            return read(resident);
        }
        self.workspace
            .reserve(device, packed_bytes(&weights.parts))?;
        lock(&device.staging).allow_in_flight(2 * self.workspace.slot_bytes());
        let found = self.workspace.find(weights.id);
        let slot = found.unwrap_or(self.workspace.spare());
        if found.is_none() {
            self.send(device, slot, weights)?;
        }
        self.workspace.consume(slot, stream, read)?;
        self.send_ahead(device, weights)
    }

    /// Refills both slots, so that the bus has work queued for as long as a matmul runs.
    fn send_ahead(&mut self, device: &Device, current: &Weights) -> Result<()> {
        let streamed = current.upcoming().filter(|next| next.resident().is_none());
        let wanted: Vec<_> = streamed.take(2).collect();
        for next in &wanted {
            if !self.can_supply(next) || self.workspace.find(next.id).is_some() {
                continue;
            }
            let is_free = |&slot: &usize| {
                wanted
                    .iter()
                    .all(|weights| self.workspace.holds(slot) != Some(weights.id))
            };
            let spare = self.workspace.spare();
            if let Some(slot) = [spare, 1 - spare].into_iter().find(is_free) {
                self.send(device, slot, next)?;
            }
        }
        Ok(())
    }

    fn send(&mut self, device: &Device, slot: usize, weights: &Weights) -> Result<()> {
        let copy = &device.context.copy;
        // SAFETY: callers check that the parts fit a slot, and `fill` orders the copy after the slot's last use.
        let upload = |to| unsafe { device.upload_parts(copy, &weights.parts, to) };
        self.workspace.fill(slot, weights.id, copy, upload)
    }
}
