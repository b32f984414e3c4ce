//! What the CPU backend allocates, for the dry-run backend. The operations size their scratch by the same functions.

use super::adapters::Adapters;
use super::buffer::bytes;
use super::remainder::KQuants;
use super::simd::{InstructionSet, Isa};
use super::weights::decode_quickly;
use super::workers::{Machine, Needs};
use super::{attention, conv, linear, norm};
use crate::backend::filter::Window;
use crate::backend::kernels::{Footprint, Scratch, Work, Workspace};
use crate::backend::matrix::Placement;
use crate::backend::update::Update;
use crate::{DryRun, Element, Packed};

impl DryRun {
    /// A dry run of [`Cpu::new`](crate::Cpu::new), which starts no thread.
    pub fn cpu() -> Self {
        let isa = Isa::new(InstructionSet::fastest()).expect("the set was found on this CPU");
        Self::with_footprint(std::sync::Arc::new(Machine::new(isa, 0)))
    }
}

impl Footprint for Machine {
    fn queues_work(&self) -> bool {
        false
    }

    fn tensor(&self, len: usize, _: Element) -> u64 {
        bytes(len)
    }

    fn weights(&self, _: &[Packed], _: Placement) -> u64 {
        0
    }

    fn updates(&self, cols: usize, updates: &[Update]) -> u64 {
        updates
            .iter()
            .map(|update| bytes(Adapters::len(update, cols)))
            .sum()
    }

    fn conv_weights(&self, window: &Window) -> u64 {
        bytes(window.outputs * window.depth())
    }

    fn scratch(&self, work: Work<'_>) -> Scratch {
        let needs = match work {
            Work::Decode { .. } => Needs::default(),
            Work::Linear(work) => {
                let shape = linear::Shape {
                    tokens: work.tokens,
                    element: work.element,
                    inputs: work.parts[0].cols(),
                    outputs: work.parts.iter().map(Packed::rows).sum(),
                    precision: work.placement.precision,
                    may_use_shorts: work.placement.may_use_shorts,
                    decodes_quickly: decode_quickly(
                        self.isa,
                        work.parts,
                        work.updates.iter().any(Update::has_products),
                    ),
                    k_quants: KQuants::of(work.parts, work.updates.iter().any(Update::amends)),
                    rank: work.updates.iter().map(Update::rank).sum(),
                    normed: work.normed,
                };
                linear::Plan::new(*self, shape).needs()
            }
            Work::Attention(work) => attention::needs(self.isa, work.head_size),
            Work::Conv { size, window } => conv::needs(*self, size, window),
            Work::GroupNorm { channels, .. } => norm::group_needs(channels),
        };
        let private = Workspace {
            name: "private",
            bytes: bytes(needs.all_private(self.threads)),
        };
        let shared = Workspace {
            name: "shared",
            bytes: bytes(needs.shared),
        };
        Scratch {
            kept: vec![private, shared],
            ..Scratch::default()
        }
    }
}
