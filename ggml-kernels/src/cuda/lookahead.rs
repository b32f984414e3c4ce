//! Having each matrix ready when it is multiplied.
//!
//! A model uses its matrices in the same order at every step, so each matrix remembers which came after it. The copy
//! stream follows that chain to bring streamed weights from the host, and the side stream to decode the next matrix
//! beside the current matmul. A wrong guess wastes work, and nothing else.

use std::sync::{Arc, Weak};

use super::device::Device;
use super::driver::call::Address;
use super::driver::gpu::Gpu;
use super::driver::memory::{Allocation, Purpose};
use super::driver::stream::Stream;
use super::kept::Edition;
use super::streaming::Streaming;
use super::weights::Weights;
use super::workspace::Workspace;
use crate::cuda_plan::layout::Decoding;
use crate::gpu::threads::lock;
use crate::{Error, Result};

pub struct Lookahead {
    previous: Weak<Weights>,
    decoded: Workspace<Edition>,
    streaming: Streaming,
}

/// Where a decoded matrix lies.
enum Place {
    Kept(Arc<Allocation>),
    Slot(usize),
}

/// Whether the next use of `weights` with this decoding adds it to the kept matrices. A first use never does, so that
/// no memory goes to a matrix that is used once.
fn is_due_to_be_kept(device: &Device, weights: &Weights, decoding: Decoding) -> bool {
    let was_used = lock(&weights.state).decoding == Some(decoding);
    let bytes = decoding.bytes(weights.rows, weights.cols);
    was_used && weights.placement.may_be_kept && lock(&device.kept).has_room(weights.id, bytes)
}

fn find_kept(device: &Device, weights: &Weights, decoding: Decoding) -> Option<Arc<Allocation>> {
    let edition = weights.edition(decoding);
    lock(&device.kept).find(weights.id, edition)
}

fn is_measured(weights: &Weights, decoding: Decoding) -> bool {
    !decoding.operand.is_scaled() || lock(&weights.state).measured == Some(decoding)
}

impl Lookahead {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self {
            previous: Weak::new(),
            decoded: Workspace::new(gpu)?,
            streaming: Streaming::new(gpu)?,
        })
    }

    /// Frees both workspaces.
    pub fn release(&mut self, main: &Stream) -> Result<()> {
        self.previous = Weak::new();
        self.decoded.release(main)?;
        self.streaming.release(main)
    }

    fn remember(&mut self, weights: &Arc<Weights>, decoding: Option<Decoding>) {
        lock(&weights.state).decoding = decoding;
        let previous = std::mem::replace(&mut self.previous, Arc::downgrade(weights));
        if let Some(previous) = previous
            .upgrade()
            .filter(|previous| previous.id != weights.id)
        {
            lock(&previous.state).next = Arc::downgrade(weights);
        }
    }

    /// Has `multiply` use the packed parts of `weights` on the main stream.
    pub fn with_packed(
        &mut self,
        device: &Device,
        weights: &Arc<Weights>,
        multiply: impl FnOnce(Address) -> Result<()>,
    ) -> Result<()> {
        self.remember(weights, None);
        self.streaming
            .with_parts(device, &device.context.main, weights, multiply)
    }

    /// Makes sure that the main stream finds the boosts and scales of this decoding.
    pub fn measure(
        &mut self,
        device: &Device,
        weights: &Weights,
        decoding: Decoding,
    ) -> Result<()> {
        if is_measured(weights, decoding) {
            return Ok(());
        }
        let main = &device.context.main;
        weights.invalidate();
        // A wrong guess may still be reading the old measurements.
        main.follow(&device.context.side)?;
        // SAFETY: the main stream has just followed the only other reader, and `with_parts` orders the upload.
        let measure = |packed| unsafe { device.measure(weights, packed, decoding) };
        self.streaming.with_parts(device, main, weights, measure)?;
        lock(&weights.state).measured = Some(decoding);
        Ok(())
    }

    /// Has `multiply` use the decoded `weights` on the main stream, and starts on the next matrix beside it.
    pub fn with_decoded(
        &mut self,
        device: &Device,
        weights: &Arc<Weights>,
        decoding: Decoding,
        multiply: impl FnOnce(Address) -> Result<()>,
    ) -> Result<()> {
        let main = &device.context.main;
        let side = &device.context.side;
        self.measure(device, weights, decoding)?;
        let kept = if is_due_to_be_kept(device, weights, decoding) {
            self.keep(device, weights, decoding)?
        } else {
            find_kept(device, weights, decoding)
        };
        self.remember(weights, Some(decoding));
        let place = match kept {
            Some(memory) => Place::Kept(memory),
            None => Place::Slot(self.slot_with(device, weights, decoding)?),
        };

        let next = self.next_to_decode(device, weights);
        let multiply = |decoded| {
            if next.is_some() {
                // Decoding is bound by memory, so it waits until it has a matmul, which is not, to run beside.
                side.follow(main)?;
            }
            multiply(decoded)
        };
        match place {
            Place::Kept(memory) => multiply(memory.address)?,
            Place::Slot(slot) => self.decoded.consume(slot, main, multiply)?,
        }
        match next {
            Some((next, decoding)) => {
                self.decode(device, side, self.decoded.spare(), &next, decoding)
            }
            None => Ok(()),
        }
    }

    /// Decodes `weights` into memory of its own, unless the card turns out to have none.
    fn keep(
        &mut self,
        device: &Device,
        weights: &Weights,
        decoding: Decoding,
    ) -> Result<Option<Arc<Allocation>>> {
        let bytes = decoding.bytes(weights.rows, weights.cols);
        let memory = match Allocation::new(&device.context, bytes, Purpose::Kept) {
            Err(Error::OutOfMemory { .. }) => {
                lock(&device.kept).stop_growing();
                return Ok(None);
            }
            allocated => Arc::new(allocated?),
        };
        let main = &device.context.main;
        // SAFETY: the weights are measured, the memory has their size, and this is the main stream.
        let decode = |packed| unsafe {
            device.decode_matrix(main, weights, packed, decoding, memory.address)
        };
        self.streaming.with_parts(device, main, weights, decode)?;
        let edition = weights.edition(decoding);
        lock(&device.kept).insert(weights.id, edition, memory.clone());
        Ok(Some(memory))
    }

    /// The slot that has `weights`, which are decoded on the main stream if they were not foreseen.
    fn slot_with(
        &mut self,
        device: &Device,
        weights: &Weights,
        decoding: Decoding,
    ) -> Result<usize> {
        self.decoded
            .reserve(device, decoding.bytes(weights.rows, weights.cols))?;
        if let Some(slot) = self.decoded.find(weights.edition(decoding)) {
            return Ok(slot);
        }
        let slot = self.decoded.spare();
        self.decode(device, &device.context.main, slot, weights, decoding)?;
        Ok(slot)
    }

    fn decode(
        &mut self,
        device: &Device,
        stream: &Stream,
        slot: usize,
        weights: &Weights,
        decoding: Decoding,
    ) -> Result<()> {
        self.decoded
            .fill(slot, weights.edition(decoding), stream, |out| {
                // SAFETY: callers check that the matrix is measured and fits a slot, and keep adapted ones on the main
                // stream. The two workspaces order this after the upload of the parts and the last use of the slot.
                let decode = |packed| unsafe {
                    device.decode_matrix(stream, weights, packed, decoding, out)
                };
                self.streaming.with_parts(device, stream, weights, decode)
            })
    }

    /// The next matrix that will be decoded, if that can be done now on the side stream.
    fn next_to_decode(
        &self,
        device: &Device,
        current: &Weights,
    ) -> Option<(Arc<Weights>, Decoding)> {
        let (next, decoding) = current.upcoming().find_map(|next| {
            let decoding = lock(&next.state).decoding?;
            Some((next, decoding))
        })?;
        let is_at_hand = next.id == current.id
            || self.decoded.find(next.edition(decoding)).is_some()
            || find_kept(device, &next, decoding).is_some()
            || is_due_to_be_kept(device, &next, decoding);
        let fits = decoding.bytes(next.rows, next.cols) <= self.decoded.slot_bytes()
            && self.streaming.can_supply(&next);
        let is_adapted = !lock(&next.state).updates.is_empty();
        let needs_main_stream = is_adapted || !is_measured(&next, decoding);
        let can_start = device.settings.prefetch && fits && !needs_main_stream;
        (can_start && !is_at_hand).then_some((next, decoding))
    }
}
