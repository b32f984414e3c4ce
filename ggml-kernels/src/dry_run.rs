//! A backend of shapes without data.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::backend::filter::Window;
use crate::backend::kernels::{
    ConvPass, Footprint, Kernels, LinearWork, Map, MatrixView, Operations, Scratch, Work,
};
use crate::backend::matrix::{Placement, Policy};
use crate::backend::update::Update;
use crate::cuda_plan::card::Card;
use crate::cuda_plan::settings::Settings;
use crate::memory::{Charge, Meter};
use crate::{
    Adapter, Attention, Backend, Element, GroupNorm, Linear, Norm, Output, Packed, Result, Rope,
    SquaredLengths, View, ViewMut,
};

/// Checks every shape and counts memory and arithmetic as a real backend would, but computes nothing.
///
/// A model built on it from a header is verified key for key. After a run, [`Backend::memory`] has the peak that the
/// real run will reach. Downloads give zeros.
///
/// On CUDA, two rare cases take a temporary that is not counted: a view that does not start on a multiple of eight
/// columns, and a sigmoid or tanh that is fused into a matmul or a norm.
#[derive(Clone)]
pub struct DryRun {
    ledger: Arc<Ledger>,
    policy: Policy,
}

struct Ledger {
    footprint: Arc<dyn Footprint>,
    meter: Arc<Meter>,
    workspaces: Mutex<HashMap<&'static str, Charge>>,
    flops: AtomicU64,
}

pub struct Weights {
    parts: Vec<Packed>,
    placement: Placement,
    updates: Mutex<Updates>,
    /// What it would take if it were kept decoded.
    decoded: OnceLock<Charge>,
    _charge: Charge,
}

#[derive(Default)]
struct Updates {
    runs: Vec<Update>,
    _charge: Option<Charge>,
}

/// The footprint of no device in particular, on which nothing takes memory.
struct NoFootprint;

impl Footprint for NoFootprint {
    fn queues_work(&self) -> bool {
        false
    }

    fn tensor(&self, _: usize, _: Element) -> u64 {
        0
    }

    fn weights(&self, _: &[Packed], _: Placement) -> u64 {
        0
    }

    fn updates(&self, _: usize, _: &[Update]) -> u64 {
        0
    }

    fn conv_weights(&self, _: &Window) -> u64 {
        0
    }

    fn scratch(&self, _: Work<'_>) -> Scratch {
        Scratch::default()
    }
}

/// A panic leaves nothing half-written behind these locks, so poisoning is ignored.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl DryRun {
    /// A dry run that stands for any backend: it checks shapes and counts arithmetic, but no memory.
    pub fn shapes() -> Self {
        Self::with_footprint(Arc::new(NoFootprint))
    }

    /// A dry run of the CUDA backend on an RTX 4090. It needs no GPU, and no `cuda` feature.
    pub fn cuda() -> Self {
        Self::with_footprint(Arc::new(Settings::new(Card::typical())))
    }

    pub(crate) fn with_footprint(footprint: Arc<dyn Footprint>) -> Self {
        let ledger = Ledger {
            footprint,
            meter: Arc::default(),
            workspaces: Mutex::default(),
            flops: AtomicU64::new(0),
        };
        Self {
            ledger: Arc::new(ledger),
            policy: Policy::default(),
        }
    }

    /// The floating-point operations of all matmuls, attention and convolutions so far.
    pub fn flops(&self) -> u64 {
        self.ledger.flops.load(Relaxed)
    }

    fn charge(&self, bytes: impl FnOnce(&dyn Footprint) -> u64) -> Charge {
        self.ledger.meter.charge(bytes(&*self.ledger.footprint))
    }

    fn count(&self, work: Work<'_>, multiply_adds: usize) -> Result<()> {
        let flops = (multiply_adds as u64).saturating_mul(2);
        self.ledger.flops.fetch_add(flops, Relaxed);

        let scratch = self.ledger.footprint.scratch(work);
        let mut workspaces = lock(&self.ledger.workspaces);
        for needed in scratch.kept {
            let held = workspaces.get(needed.name).map_or(0, Charge::bytes);
            if held < needed.bytes {
                // The old buffer is freed before the larger one is taken.
                workspaces.remove(needed.name);
                workspaces.insert(needed.name, self.ledger.meter.charge_buffer(needed.bytes));
            }
        }
        drop(self.ledger.meter.charge(scratch.passing));
        Ok(())
    }
}

impl fmt::Debug for DryRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DryRun")
    }
}

impl Backend for DryRun {
    fn name(&self) -> String {
        "dry run".into()
    }
}

impl Kernels for DryRun {
    type Buffer = Charge;
    type Weights = Weights;
    type ConvWeights = Charge;
    type Transfer = usize;

    fn meter(&self) -> &Arc<Meter> {
        &self.ledger.meter
    }

    fn policy(&self) -> &Policy {
        &self.policy
    }

    fn policy_mut(&mut self) -> &mut Policy {
        &mut self.policy
    }

    fn footprint(&self) -> Arc<dyn Footprint> {
        self.ledger.footprint.clone()
    }

    fn allocate(&self, len: usize, element: Element) -> Result<Charge> {
        let bytes = self.ledger.footprint.tensor(len, element);
        Ok(self.ledger.meter.charge_buffer(bytes))
    }

    fn send(&self, values: &[f32], element: Element) -> Result<Charge> {
        self.allocate(values.len(), element)
    }

    fn send_packed(&self, rows: &Packed, element: Element) -> Result<Charge> {
        let buffer = self.allocate(rows.rows() * rows.cols(), element)?;
        self.count(Work::Decode { rows }, 0)?;
        Ok(buffer)
    }

    fn finish_transfer(&self, len: usize) -> Result<Vec<f32>> {
        Ok(vec![0.0; len])
    }

    fn load_weights(&self, parts: &[Packed], placement: Placement) -> Result<Weights> {
        let charge = self.charge(|footprint| footprint.weights(parts, placement));
        Ok(Weights {
            parts: parts.to_vec(),
            placement,
            updates: Mutex::default(),
            decoded: OnceLock::new(),
            _charge: charge,
        })
    }

    fn load_updates(&self, weights: &Weights, updates: &[Update]) -> Result<()> {
        let cols = weights.parts[0].cols();
        let mut held = lock(&weights.updates);
        // The old adapters are freed before the new ones are loaded.
        *held = Updates::default();
        *held = Updates {
            runs: updates.to_vec(),
            _charge: Some(self.charge(|footprint| footprint.updates(cols, updates))),
        };
        Ok(())
    }

    fn measure_lengths(&self, _: &Packed, _: &[Adapter]) -> Result<Option<SquaredLengths>> {
        Ok(None)
    }

    fn load_conv_weights(
        &self,
        window: &Window,
        _: &dyn Fn() -> Result<Vec<f32>>,
    ) -> Result<Charge> {
        Ok(self.charge(|footprint| footprint.conv_weights(window)))
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn release_scratch(&self) -> Result<()> {
        lock(&self.ledger.workspaces).clear();
        Ok(())
    }
}

impl Operations<Self> for DryRun {
    fn start_transfer(&self, x: View<'_, Self>) -> Result<usize> {
        Ok(x.rows() * x.cols())
    }

    fn run_map(&self, _: Map<'_, Self>, _: ViewMut<'_, Self>) -> Result<()> {
        Ok(())
    }

    fn run_linear(
        &self,
        x: View<'_, Self>,
        matrix: MatrixView<'_, Self>,
        fused: Linear<'_, Self>,
        _: Output<'_, Self>,
    ) -> Result<()> {
        let weights = matrix.weights;
        let updates = lock(&weights.updates);
        let work = LinearWork {
            tokens: x.rows(),
            element: x.element(),
            parts: &weights.parts,
            placement: weights.placement,
            updates: &updates.runs,
            normed: fused.norm.is_some(),
            activation: fused.activation,
            gated: fused.gated,
        };
        let decoded = self.ledger.footprint.scratch(Work::Linear(work)).decoded;
        if decoded > 0 {
            weights
                .decoded
                .get_or_init(|| self.ledger.meter.charge_kept(decoded));
        }
        let multiply_adds = x.rows().saturating_mul(matrix.rows * matrix.cols);
        self.count(Work::Linear(work), multiply_adds)
    }

    fn run_norm(&self, _: View<'_, Self>, _: Norm<'_, Self>, _: Output<'_, Self>) -> Result<()> {
        Ok(())
    }

    fn run_rope(&self, _: ViewMut<'_, Self>, _: Rope<'_, Self>) -> Result<()> {
        Ok(())
    }

    fn run_attention(
        &self,
        [q, k, _]: [View<'_, Self>; 3],
        attention: &Attention<'_, Self>,
        _: ViewMut<'_, Self>,
    ) -> Result<()> {
        let scores: usize = attention
            .sequences
            .iter()
            .map(|(queries, keys)| queries * keys)
            .sum();
        // One matmul makes the scores, and another weighs the values.
        let multiply_adds = scores.saturating_mul(2 * q.cols());
        let work = attention.work(q.cols(), k.cols());
        self.count(Work::Attention(work), multiply_adds)
    }

    fn run_conv(
        &self,
        _: View<'_, Self>,
        pass: ConvPass<'_, Self>,
        _: Output<'_, Self>,
    ) -> Result<()> {
        let ConvPass { size, window, .. } = pass;
        let (height, width) = window.grid(size);
        let multiply_adds = (height * width).saturating_mul(window.outputs * window.depth());
        self.count(Work::Conv { size, window }, multiply_adds)
    }

    fn run_group_norm(
        &self,
        x: View<'_, Self>,
        _: GroupNorm<'_, Self>,
        _: ViewMut<'_, Self>,
    ) -> Result<()> {
        let work = Work::GroupNorm {
            pixels: x.rows(),
            channels: x.cols(),
        };
        self.count(work, 0)
    }
}
