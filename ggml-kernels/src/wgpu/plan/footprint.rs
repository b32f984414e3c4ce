//! The memory that the wgpu backend takes, added up from its plans.

use std::sync::Arc;

use super::card::Card;
use super::layout::{
    self, FilterLayout, Runs, absmax_scratch, attends_cooperatively, boosts_bytes, float_bytes,
    resident_bytes, slabs, whole_cells,
};
use super::linear::LinearPlan;
use super::settings::{Operand, Settings};
use crate::backend::filter::Window;
use crate::backend::kernels::{Footprint, Scratch, Work};
use crate::backend::matrix::Placement;
use crate::backend::update::{Product, Update};
use crate::gpu::layout::{PartLayout, decoded_on_host};
use crate::{DryRun, Element, Packed};

impl DryRun {
    /// A dry run of the wgpu backend on a desktop GPU whose buffers hold 2 GiB. It needs no GPU.
    pub fn wgpu() -> Self {
        Self::with_footprint(Arc::new(Settings::new(Card::typical())))
    }
}

impl Settings {
    /// Whether a matrix's columns are balanced, for which it keeps its boosts.
    pub fn balances(&self, parts: &[Packed], placement: Placement) -> bool {
        let rows = parts.iter().map(Packed::rows).sum();
        self.operand(placement.precision, rows, parts[0].cols()) == Operand::Int8
    }
}

impl Footprint for Settings {
    /// Only a few short submissions are in flight.
    fn queues_work(&self) -> bool {
        false
    }

    fn largest_buffer(&self) -> Option<u64> {
        Some(self.largest_buffer as u64)
    }

    fn tensor(&self, len: usize, _: Element) -> u64 {
        float_bytes(len) as u64
    }

    fn weights(&self, parts: &[Packed], placement: Placement) -> u64 {
        let mut bytes = 0;
        if !placement.streamed {
            bytes = slabs(self, parts)
                .iter()
                .map(|slab| resident_bytes(self, slab))
                .sum();
        }
        if self.balances(parts, placement) {
            bytes += boosts_bytes(parts[0].cols());
        }
        bytes as u64
    }

    fn updates(&self, cols: usize, updates: &[Update]) -> u64 {
        let mut bytes = 0;
        for update in updates {
            let rows = update.rows.len();
            let hadamard = update.hadamard.iter().flatten();
            let ranks = hadamard.map(Product::rank).chain([update.rank()]);
            for rank in ranks.filter(|&rank| rank > 0).map(whole_cells) {
                bytes += float_bytes(rows * rank) + float_bytes(cols * rank);
            }
            for term in &update.kronecker {
                for factor in [&term.left, &term.right] {
                    bytes += float_bytes(factor.rows() * factor.cols());
                }
            }
            bytes += update.scalings() * (float_bytes(rows) + float_bytes(cols));
        }
        bytes as u64
    }

    fn conv_weights(&self, window: &Window) -> u64 {
        let layout = FilterLayout::new(self, window);
        (layout.bytes + layout.scales_bytes.unwrap_or(0)) as u64
    }

    fn scratch(&self, work: Work<'_>) -> Scratch {
        let kept = match work {
            Work::Decode { rows } if decoded_on_host(rows) => Vec::new(),
            Work::Decode { rows } => vec![layout::Scratch::Streamed.of(PartLayout::of(rows).bytes)],
            Work::Linear(work) => LinearPlan::new(self, work).scratch,
            Work::Attention(work) if attends_cooperatively(self, work) => vec![absmax_scratch()],
            Work::Attention(_) => Vec::new(),
            Work::Conv { window, .. } => Vec::from_iter(FilterLayout::new(self, window).scratch()),
            Work::GroupNorm { pixels, channels } => Runs::new(pixels, channels).scratch().into(),
        };
        Scratch {
            kept,
            ..Scratch::default()
        }
    }
}
