//! [`Cuda`] as a [`Backend`]: its memory, and the loading of weights.

use std::sync::Arc;

use super::download::Transfer;
use super::driver::memory::{Allocation, Purpose};
use super::handle::Cuda;
use super::update::DeviceUpdate;
use super::weights::Weights;
use crate::backend::filter::Window;
use crate::backend::kernels::{Footprint, Kernels};
use crate::backend::matrix::{Placement, Policy};
use crate::backend::update::Update;
use crate::cuda_plan::layout::value_bytes;
use crate::cuda_plan::usual::usual_modules;
use crate::gpu::threads::lock;
use crate::memory::Meter;
use crate::{Adapter, Backend, Cpu, Element, Packed, Result, SquaredLengths};

/// A trim leaves this much with the pool, so that a 1024² image's activations stay mapped for the next.
const MOST_SPARE: u64 = 1536 << 20;

impl Backend for Cuda {
    fn name(&self) -> String {
        self.info().name.clone()
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        self.enter()?.context.free_bytes().map(Some)
    }

    fn keep_decoded(&self, bytes: u64) {
        lock(&self.device.kept).set_limit(bytes);
    }

    /// Loads the kernels that most models need.
    fn warm_up(&self) -> Result<()> {
        let device = &self.device;
        device
            .modules
            .load_all(&usual_modules(&device.settings, self.policy.precision))
    }
}

impl Kernels for Cuda {
    type Buffer = Allocation;
    type Weights = Arc<Weights>;
    type ConvWeights = Allocation;
    type Transfer = Transfer;

    fn meter(&self) -> &Arc<Meter> {
        &self.device.context.meter
    }

    fn policy(&self) -> &Policy {
        &self.policy
    }

    fn policy_mut(&mut self) -> &mut Policy {
        &mut self.policy
    }

    fn footprint(&self) -> Arc<dyn Footprint> {
        self.device.settings.clone()
    }

    fn allocate(&self, len: usize, element: Element) -> Result<Allocation> {
        self.enter()?.allocate(len * value_bytes(element))
    }

    fn send(&self, values: &[f32], element: Element) -> Result<Allocation> {
        self.enter()?
            .upload_values(Purpose::Passing, values, element)
    }

    fn send_packed(&self, rows: &Packed, element: Element) -> Result<Allocation> {
        self.enter()?.decode_rows(rows, element)
    }

    fn finish_transfer(&self, transfer: Transfer) -> Result<Vec<f32>> {
        self.enter()?.finish_download(transfer)
    }

    fn load_weights(&self, parts: &[Packed], placement: Placement) -> Result<Self::Weights> {
        self.enter()?.load_weights(parts, placement)
    }

    fn load_updates(&self, weights: &Self::Weights, updates: &[Update]) -> Result<()> {
        self.require_own(&weights.context)?;
        let device = self.enter()?;
        if updates.is_empty() && lock(&weights.state).updates.is_empty() {
            return Ok(());
        }
        let replace = |updates: Arc<[DeviceUpdate]>| {
            // A matmul on another thread relies on the adapters staying as it found them.
            let _between_matmuls = lock(&self.lookahead);
            lock(&weights.state).updates = updates;
            weights.invalidate();
        };
        // The old ones go first, so that both are never held at once.
        replace(Arc::new([]));
        let uploads = updates
            .iter()
            .map(|update| device.upload_update(update, weights.cols));
        replace(uploads.collect::<Result<_>>()?);
        Ok(())
    }

    fn measure_lengths(
        &self,
        weights: &Packed,
        adapters: &[Adapter],
    ) -> Result<Option<SquaredLengths>> {
        let host = Cpu::new()?.with_cancel(self.policy().cancel.clone());
        host.measure_lengths(weights, adapters)
    }

    fn load_conv_weights(
        &self,
        window: &Window,
        values: &dyn Fn() -> Result<Vec<f32>>,
    ) -> Result<Allocation> {
        // While rayon works on the values, this thread may run a task that enters another GPU.
        let values = values()?;
        self.enter()?
            .upload_dense(&values, window.side * window.side, window.inputs)
    }

    fn wait(&self) -> Result<()> {
        self.enter()?.context.synchronize()
    }

    fn release_scratch(&self) -> Result<()> {
        let context = &self.enter()?.context;
        lock(&self.lookahead).release(&context.main)?;
        if context.paged.spare()? > MOST_SPARE {
            context.release_unused()?;
        }
        Ok(())
    }
}
