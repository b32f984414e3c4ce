//! A matrix on the device: its packed parts, its adapters, and what is known of its use.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::aligned::address_of;
use super::device::Device;
use super::driver::call::Address;
use super::driver::context::Context;
use super::driver::memory::{Allocation, Purpose};
use super::kept::{Edition, Kept};
use super::parts::Run;
use super::update::DeviceUpdate;
use super::upload::write_values;
use crate::backend::matrix::Placement;
use crate::cuda_plan::layout::{Decoding, Operand, WeightsLayout, delta_rows};
use crate::cuda_plan::linear::weights_layout;
use crate::gpu::layout::{ROTATION, stored_rotation};
use crate::gpu::source::Source;
use crate::gpu::threads::lock;
use crate::{Element, Packed, Result, balance};

/// How many matrices ahead anything is looked for.
const HORIZON: usize = 256;

/// A number that nothing else in the process has.
pub fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

pub struct Weights {
    pub(super) id: u64,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) placement: Placement,
    pub(super) parts: Vec<Packed>,
    /// `None` if the layout has no bytes.
    memory: Option<Allocation>,
    pub(super) layout: WeightsLayout,
    pub(super) state: Mutex<State>,
    kept: Arc<Mutex<Kept>>,
    pub(super) context: Arc<Context>,
}

/// What changes about a matrix as it is used.
#[derive(Default)]
pub struct State {
    /// Changes with the adapters and the measurements, so that no decoded copy outlives them.
    version: u64,
    pub updates: Arc<[DeviceUpdate]>,
    /// The decoding that the boosts and the rows' scales are for.
    pub measured: Option<Decoding>,
    /// How the matrix was decoded when it was last used, and which matrix was used next.
    pub decoding: Option<Decoding>,
    pub next: Weak<Weights>,
}

impl Weights {
    /// The address of one of the layout's offsets.
    pub(super) fn at(&self, offset: u64) -> Address {
        self.memory.as_ref().map_or(0, |memory| memory.address) + offset
    }

    /// Where the parts lie, unless they are streamed.
    pub(super) fn resident(&self) -> Option<Address> {
        self.layout.parts.map(|offset| self.at(offset))
    }

    pub(super) fn edition(&self, decoding: Decoding) -> Edition {
        Edition {
            version: lock(&self.state).version,
            decoding,
        }
    }

    /// The group of the rotation that the matrix was stored with, if this decoding only copies its codes. An adapted
    /// matrix is decoded and rounded anew, as its dense merge would be.
    pub(super) fn stored_convrot(&self, decoding: Decoding) -> Option<usize> {
        let group = stored_rotation(&self.parts)?;
        let is_adapted = !lock(&self.state).updates.is_empty();
        let is_copied = decoding.operand == Operand::Int8 && !is_adapted;
        is_copied.then_some(group)
    }

    /// Makes every decoded copy and every measurement stale.
    pub(super) fn invalidate(&self) {
        lock(&self.kept).remove(self.id);
        let mut state = lock(&self.state);
        state.version = unique_id();
        state.measured = None;
    }

    /// The matrices that followed this one when they were last used.
    pub(super) fn upcoming(&self) -> impl Iterator<Item = Arc<Self>> + use<> {
        let next = |weights: &Self| lock(&weights.state).next.upgrade();
        std::iter::successors(next(self), move |weights| next(weights)).take(HORIZON)
    }
}

impl Drop for Weights {
    fn drop(&mut self) {
        lock(&self.kept).remove(self.id);
    }
}

impl Device {
    pub fn load_weights(&self, parts: &[Packed], placement: Placement) -> Result<Arc<Weights>> {
        parts.iter().try_for_each(Packed::require_data)?;
        let layout = weights_layout(&self.settings, parts, placement);
        let memory = (layout.bytes > 0).then(|| self.allocate_for(Purpose::Lasting, layout.bytes));
        let weights = Weights {
            id: unique_id(),
            rows: parts.iter().map(Packed::rows).sum(),
            cols: parts[0].cols(),
            placement,
            parts: parts.to_vec(),
            memory: memory.transpose()?,
            layout,
            state: Mutex::new(State {
                version: unique_id(),
                ..State::default()
            }),
            kept: self.kept.clone(),
            context: self.context.clone(),
        };
        if let Some(address) = weights.resident() {
            // SAFETY: the layout has room for the parts there.
            unsafe { self.upload_parts(&self.context.main, parts, address) }?;
        }
        if let Some(scales) = layout.scales {
            let mut cuts = balance::cuts(parts)?;
            cuts.resize(weights.cols.next_multiple_of(ROTATION), 1.0);
            let fill = |_, bytes: &mut [u8]| {
                write_values(&cuts, Element::F32, bytes);
                Ok(())
            };
            let source = Source {
                rows: 1,
                pitch: 4 * cuts.len(),
                fill: &fill,
            };
            // SAFETY: the layout has room for a cut for each padded column.
            unsafe { self.upload_to(&self.context.main, weights.at(scales.cuts), source) }?;
        }
        // Weights are often bound on a spare thread, which can then take this delay off the first step.
        for run in self.runs(parts, 0) {
            self.modules.load(run.module)?;
        }
        Ok(Arc::new(weights))
    }

    /// Calls `read` on runs that cover `weights`, whose parts lie at `packed`. An adapted run comes with its delta,
    /// which is made on the main stream.
    pub fn for_each_run(
        &self,
        weights: &Weights,
        packed: Address,
        read: impl Fn(Run) -> Result<()>,
    ) -> Result<()> {
        let updates = lock(&weights.state).updates.clone();
        for whole in self.runs(&weights.parts, packed) {
            let mut rest = whole.rows();
            while !rest.is_empty() {
                let next_update = updates.iter().find(|update| update.rows.end > rest.start);
                let current_update = next_update.filter(|update| update.rows.start <= rest.start);
                let end = match current_update {
                    Some(update) => update.rows.end.min(rest.start + delta_rows(weights.cols)),
                    None => next_update.map_or(rest.end, |update| update.rows.start),
                };
                let mut run = whole.slice(rest.start..end.min(rest.end));
                let delta = current_update.map(|update| self.expand(update, run, weights.cols));
                let delta = delta.transpose()?;
                run.part.delta = address_of(&delta);
                read(run)?;
                rest.start = run.rows().end;
            }
        }
        Ok(())
    }
}
