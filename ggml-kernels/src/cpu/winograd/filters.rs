//! A window's weights as the panels of one matrix for each point.
//!
//! They are four to nine times as large as the weights, so they are not kept. Each convolution
//! makes its own, in the time that it takes to convolve a few hundred pixels.

use std::ops::Range;

use super::transforms::{self, POINTS};
use crate::backend::filter::Window;
use crate::cpu::simd::{Isa, LINE, dispatch};
use crate::cpu::tile::transpose;
use crate::cpu::workers::{Workers, carve};

/// The most input channels that are summed in one run. The output's transform magnifies a sum's
/// rounding error, which grows with the run. A panel of this depth also fits the L1 cache.
const MOST_DEPTH: usize = 128;

/// Where the panels lie: `[outputs / width, inputs / depth, POINTS, depth, width]`.
#[derive(Clone, Copy)]
pub struct Layout {
    isa: Isa,
    window: Window,
    width: usize,
    depth: usize,
}

/// The channels of one panel.
pub struct Panel {
    pub outputs: Range<usize>,
    pub inputs: Range<usize>,
}

impl Layout {
    /// For a window whose inputs are a multiple of [`LINE`].
    pub fn new(isa: Isa, window: &Window) -> Self {
        let runs = window.inputs.div_ceil(MOST_DEPTH);
        Self {
            isa,
            window: *window,
            width: isa.panel(),
            depth: window.inputs.div_ceil(runs).next_multiple_of(LINE),
        }
    }

    /// The panels of each point.
    pub fn count(&self) -> usize {
        self.window.outputs.div_ceil(self.width) * self.window.inputs.div_ceil(self.depth)
    }

    pub fn panel(&self, index: usize) -> Panel {
        let Window {
            inputs, outputs, ..
        } = self.window;
        let runs = inputs.div_ceil(self.depth);
        let output = index / runs * self.width;
        let input = index % runs * self.depth;
        Panel {
            outputs: output..outputs.min(output + self.width),
            inputs: input..inputs.min(input + self.depth),
        }
    }

    /// One line longer than a panel, so that the points do not compete for the same cache sets.
    fn stride(&self) -> usize {
        self.depth * self.width + LINE
    }

    /// The floats of all panels.
    pub fn floats(&self) -> usize {
        self.count() * POINTS * self.stride()
    }

    /// The floats of scratch that a thread needs to fill them.
    pub fn scratch(&self) -> usize {
        LINE * self.depth + self.window.side * self.window.side * self.stride()
    }

    /// Panel number `index` of `point`, among `all`.
    pub fn values<'a>(&self, all: &'a [f32], point: usize, index: usize) -> &'a [f32] {
        &all[(index * POINTS + point) * self.stride()..][..self.depth * self.width]
    }

    /// Fills `all` panels from `weights`, which are `[outputs, side, side, inputs]`.
    pub fn fill(&self, workers: &mut Workers<'_>, weights: &[f32], all: &mut [f32]) {
        let stride = self.stride();
        let tasks = all.chunks_exact_mut(POINTS * stride).enumerate();
        workers.run(tasks, |(index, points), mut scratch| {
            let panel = self.panel(index);
            let staging = carve(&mut scratch, LINE * self.depth);
            let taps = carve(&mut scratch, self.window.side * self.window.side * stride);
            for (tap, packed) in taps.chunks_exact_mut(stride).enumerate() {
                let weights = &weights[tap * self.window.inputs..];
                self.pack(weights, &panel, staging, packed);
            }
            let len = panel.inputs.len() * self.width;
            dispatch!(self.isa, simd => match self.window.side {
                2 => transforms::filters::<_, 2>(simd, len, taps, points, stride),
                _ => transforms::filters::<_, 3>(simd, len, taps, points, stride),
            });
        });
    }

    /// Transposes the `panel` of the tap that `weights` start with. Outputs that it lacks are zero.
    fn pack(&self, weights: &[f32], panel: &Panel, staging: &mut [f32], packed: &mut [f32]) {
        let depth = panel.inputs.len();
        for first in (0..self.width).step_by(LINE) {
            let rows = staging.chunks_exact_mut(depth).take(LINE);
            for (output, staged) in (panel.outputs.start + first..).zip(rows) {
                if panel.outputs.contains(&output) {
                    let row = &weights[output * self.window.depth()..];
                    staged.copy_from_slice(&row[panel.inputs.clone()]);
                } else {
                    staged.fill(0.0);
                }
            }
            let to = &mut packed[first..];
            transpose(self.isa, staging, depth, depth, to, self.width);
        }
    }
}
