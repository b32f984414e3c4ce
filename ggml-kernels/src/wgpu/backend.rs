//! [`Wgpu`] as a [`Backend`]: its memory, and the loading of weights.

use std::sync::Arc;

use super::conv::FilterWeights;
use super::device::download::Transfer;
use super::device::memory::{Allocation, Purpose};
use super::handle::Wgpu;
use super::plan::card::AdapterKind;
use super::plan::layout::{boosts_bytes, float_bytes, slabs, whole_cells};
use super::shaders::catalog;
use super::weights::{Adapted, Slab, Weights};
use crate::backend::filter::Window;
use crate::backend::kernels::{Footprint, Kernels};
use crate::backend::matrix::{Placement, Policy};
use crate::backend::update::Update;
use crate::gpu::layout::stored_rotation;
use crate::gpu::threads::lock;
use crate::memory::Meter;
use crate::{Adapter, Backend, Element, Packed, Result, SquaredLengths};

impl Backend for Wgpu {
    fn name(&self) -> String {
        format!("{} on {}", self.info().name, self.info().api)
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        self.device.context.check()?;
        Ok(self.device.free_bytes())
    }

    fn shares_host_memory(&self) -> bool {
        matches!(
            self.info().adapter_kind,
            AdapterKind::Integrated | AdapterKind::Software
        )
    }

    /// Compiles the largest kernels that most models need.
    fn warm_up(&self) -> Result<()> {
        self.device
            .compile(catalog::usual(&self.settings, self.policy.precision))
    }
}

impl Wgpu {
    /// The boosts of `weights` under `updates` and then their reciprocals, unless it needs none or all are 1.
    fn find_boosts(&self, weights: &Weights, updates: &[Update]) -> Result<Option<Vec<f32>>> {
        let parts = &weights.parts;
        let is_copied = updates.is_empty() && stored_rotation(parts).is_some();
        if weights.boosts.is_none() || is_copied {
            return Ok(None);
        }
        let Some(mut boosts) = self.host()?.find_boosts(parts, updates)? else {
            return Ok(None);
        };
        boosts.resize(whole_cells(boosts.len()), 1.0);
        let reciprocals = Vec::from_iter(boosts.iter().map(|boost| boost.recip()));
        Ok(Some([boosts, reciprocals].concat()))
    }

    fn set_updates(&self, weights: &Weights, updates: &[Update]) -> Result<()> {
        let boosts = self.find_boosts(weights, updates)?;
        // A matmul on another thread sees the old adapters with the old boosts, or the new with the new.
        let mut recorder = self.record()?;
        // The old ones go first, so that both are never held at once.
        *lock(&weights.adapted) = Arc::default();
        if let (Some(memory), Some(boosts)) = (&weights.boosts, &boosts) {
            recorder.send_values(&memory.buffer, boosts)?;
        }
        let uploads = updates.iter().map(|update| recorder.upload_update(update));
        *lock(&weights.adapted) = Arc::new(Adapted {
            on_device: uploads.collect::<Result<_>>()?,
            updates: updates.to_vec(),
            has_boosts: boosts.is_some(),
        });
        Ok(())
    }
}

impl Kernels for Wgpu {
    type Buffer = Allocation;
    type Weights = Weights;
    type ConvWeights = FilterWeights;
    type Transfer = Transfer;

    fn meter(&self) -> &Arc<Meter> {
        &self.device.pool.meter
    }

    fn policy(&self) -> &Policy {
        &self.policy
    }

    fn policy_mut(&mut self) -> &mut Policy {
        &mut self.policy
    }

    fn footprint(&self) -> Arc<dyn Footprint> {
        self.settings.clone()
    }

    fn allocate(&self, len: usize, _: Element) -> Result<Allocation> {
        self.record()?.allocate(Purpose::Passing, float_bytes(len))
    }

    fn send(&self, values: &[f32], _: Element) -> Result<Allocation> {
        self.record()?.upload(Purpose::Passing, values)
    }

    fn send_packed(&self, rows: &Packed, _: Element) -> Result<Allocation> {
        self.record()?.decode_rows(rows)
    }

    fn finish_transfer(&self, transfer: Transfer) -> Result<Vec<f32>> {
        transfer.finish(&self.device.context)
    }

    fn load_weights(&self, parts: &[Packed], placement: Placement) -> Result<Weights> {
        parts.iter().try_for_each(Packed::require_data)?;
        let mut weights = Weights {
            parts: parts.to_vec(),
            placement,
            slabs: Vec::new(),
            boosts: None,
            adapted: Default::default(),
            pool: self.device.pool.clone(),
        };
        for packed in slabs(&self.settings, parts) {
            let memory = (!placement.streamed).then(|| self.record()?.upload_part(&packed));
            weights.slabs.push(Slab {
                first_row: weights.slabs.last().map_or(0, |last| last.rows().end),
                memory: memory.transpose()?,
                packed,
            });
        }
        if self.settings.balances(parts, placement) {
            let bytes = boosts_bytes(parts[0].cols());
            weights.boosts = Some(self.record()?.allocate(Purpose::Lasting, bytes)?);
            self.set_updates(&weights, &[])?;
        }
        Ok(weights)
    }

    fn load_updates(&self, weights: &Weights, updates: &[Update]) -> Result<()> {
        self.require_own(&weights.pool)?;
        if updates.is_empty() && lock(&weights.adapted).updates.is_empty() {
            return Ok(());
        }
        self.set_updates(weights, updates)
    }

    fn measure_lengths(
        &self,
        weights: &Packed,
        adapters: &[Adapter],
    ) -> Result<Option<SquaredLengths>> {
        self.host()?.measure_lengths(weights, adapters)
    }

    fn load_conv_weights(
        &self,
        window: &Window,
        values: &dyn Fn() -> Result<Vec<f32>>,
    ) -> Result<FilterWeights> {
        // While rayon works on the values, this thread may run a task that needs the adapter.
        let values = values()?;
        self.record()?.upload_filter(window, &values)
    }

    fn wait(&self) -> Result<()> {
        self.record()?.wait()
    }

    fn release_scratch(&self) -> Result<()> {
        self.record()?.release()
    }
}
