//! Cutting an image into bands and batches, and the three stages of a batch.

use std::array::from_fn;
use std::ops::Range;

use super::filters::Layout;
use super::transforms::{self, POINTS, SIDE};
use crate::backend::filter::Window;
use crate::backend::kernels::ConvPass;
use crate::cpu::device::Cpu;
use crate::cpu::rows::{Rows, RowsMut, Store};
use crate::cpu::simd::{Isa, LINE, Upcoming, dispatch, prefetch};
use crate::cpu::tile::{Merge, ROWS, Tile, strip};
use crate::cpu::views::vector;
use crate::cpu::workers::{Machine, Needs, Workers, carve};
use crate::{Output, Size};

/// Every batch reads all of the transformed filters, so fewer patches would wait for memory.
const MOST_PATCHES: usize = 96;
/// Transforming a filter takes about as long as this many multiplications by it.
const FILTER_COST: usize = 2048;

/// How a convolution of some shape is computed.
pub struct Plan {
    isa: Isa,
    window: Window,
    size: Size,
    filters: Layout,
    /// The side of a patch's results, which is also the distance between patches.
    step: usize,
    patches_across: usize,
    /// In patches.
    band_height: usize,
    /// The most patches in a batch: whole tiles.
    batch: usize,
}

/// A thread's scratch.
struct Scratch<T> {
    /// `[POINTS + 1, batch, channels]`. A point's inputs are in the slot after its own, and its
    /// products replace the inputs of the point before, which are still in the cache.
    slots: T,
    /// `[step, step, outputs]`: one patch's results.
    results: T,
}

/// What all tasks read.
struct Operands<'a> {
    image: Rows<'a>,
    /// One pixel, which pads the image.
    zeros: &'a [f32],
    filters: &'a [f32],
    bias: &'a [f32],
    store: Store<'a>,
}

impl Plan {
    /// `None` where the direct method is as quick. The threads have no say in that.
    pub fn new(machine: Machine, size: Size, window: &Window) -> Option<Self> {
        let has_transforms = window.stride == 1 && matches!(window.side, 2 | 3);
        if !has_transforms || !window.inputs.is_multiple_of(LINE) {
            return None;
        }
        let (height, width) = size;
        let step = SIDE + 1 - window.side;
        let patches_down = height.div_ceil(step);
        let patches_across = width.div_ceil(step);
        let patches = patches_down * patches_across;
        // The transforms of the image take about half as long as the multiplications.
        let cost = patches * POINTS * 3 / 2 + FILTER_COST;
        if cost >= height * width * window.side * window.side {
            return None;
        }

        // Bands of about one batch, as many for each thread.
        let bands = patches
            .div_ceil(MOST_PATCHES)
            .next_multiple_of(machine.threads);
        let band_height = patches_down.div_ceil(bands);
        let in_band = band_height * patches_across;
        let batches = in_band.div_ceil(MOST_PATCHES);
        Some(Self {
            isa: machine.isa,
            window: *window,
            size,
            filters: Layout::new(machine.isa, window),
            step,
            patches_across,
            band_height,
            batch: in_band.div_ceil(batches).next_multiple_of(ROWS),
        })
    }

    pub fn needs(&self) -> Needs {
        let mut for_a_band = 0;
        self.scratch(|len| for_a_band += len.next_multiple_of(LINE));
        Needs {
            private: for_a_band.max(self.filters.scratch()),
            shared: self.filters.floats() + self.window.inputs + self.padded_outputs(),
        }
    }

    /// Makes each part from its length in floats.
    fn scratch<T>(&self, mut part: impl FnMut(usize) -> T) -> Scratch<T> {
        Scratch {
            slots: part((POINTS + 1) * self.slot_stride()),
            results: part(self.step * self.step * self.padded_outputs()),
        }
    }

    fn padded_outputs(&self) -> usize {
        self.window.outputs.next_multiple_of(LINE)
    }

    // Both strides are an odd number of lines, which spreads their rows over the cache's sets.

    fn patch_stride(&self) -> usize {
        self.window.inputs.max(self.padded_outputs()) | LINE
    }

    fn slot_stride(&self) -> usize {
        (self.batch * self.patch_stride()) | LINE
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        mut shared: &mut [f32],
        image: Rows<'_>,
        pass: ConvPass<'_, Cpu>,
        out: Output<'_, Cpu>,
    ) {
        let filters = carve(&mut shared, self.filters.floats());
        self.filters.fill(workers, pass.weights, filters);
        shared.fill(0.0);
        let (zeros, padded_bias) = shared.split_at_mut(self.window.inputs);
        if let Some(bias) = pass.bias.map(vector) {
            padded_bias[..bias.len()].copy_from_slice(bias);
        }
        let operands = Operands {
            image,
            zeros,
            filters,
            bias: padded_bias,
            store: Store::from(&out),
        };

        let (height, width) = self.size;
        let spread = self.window.spread;
        let band_rows = self.band_height * self.step;
        let bands = RowsMut::from(out.view).chunks(band_rows * spread * width * spread);
        let tops = (0..height).step_by(band_rows);
        let stop = workers.stop;
        workers.run(tops.zip(bands), |(top, mut band), mut scratch| {
            let mut scratch = self.scratch(|len| carve(&mut scratch, len));
            let rows = band_rows.min(height - top);
            let patches = rows.div_ceil(self.step) * self.patches_across;
            for first in (0..patches).step_by(self.batch) {
                if stop.is_wanted() {
                    return;
                }
                let batch = first..patches.min(first + self.batch);
                self.load(&operands, top, batch.clone(), scratch.slots);
                self.multiply(operands.filters, batch.len(), scratch.slots);
                self.store(&operands, batch, &mut scratch, &mut band);
            }
        });
    }

    /// The first position of the window in a band's patch number `patch`.
    fn corner(&self, patch: usize) -> (usize, usize) {
        let y = patch / self.patches_across * self.step;
        let x = patch % self.patches_across * self.step;
        (y, x)
    }

    /// Transforms a `batch` of the band that starts at row `top`.
    fn load(&self, operands: &Operands<'_>, top: usize, batch: Range<usize>, slots: &mut [f32]) {
        let (height, width) = self.size;
        let (pad_top, pad_left) = self.window.pad;
        let pixel = |y: usize, x: usize| {
            // Coordinates before the image wrap around, to lie beyond it.
            let y = y.wrapping_sub(pad_top);
            let x = x.wrapping_sub(pad_left);
            if y < height && x < width {
                operands.image.row(y * width + x)
            } else {
                operands.zeros
            }
        };
        let stride = self.slot_stride();
        let next_patch = self.step * operands.image.stride;
        for (index, patch) in batch.enumerate() {
            let (y, x) = self.corner(patch);
            let pixels = from_fn(|down| from_fn(|right| pixel(top + y + down, x + right)));
            let points = &mut slots[stride + index * self.patch_stride()..];
            dispatch!(self.isa, simd => transforms::input(simd, &pixels, next_patch, points, stride));
        }
    }

    /// Multiplies each point of `count` patches by its matrix.
    fn multiply(&self, filters: &[f32], count: usize, slots: &mut [f32]) {
        let stride = self.patch_stride();
        let slot_stride = self.slot_stride();
        let panels = self.filters.count();
        for point in 0..POINTS {
            let (products, inputs) = slots[point * slot_stride..].split_at_mut(slot_stride);
            for index in 0..panels {
                let panel = self.filters.panel(index);
                let weights = self.filters.values(filters, point, index);
                let next_inputs =
                    Upcoming::of(inputs).part(slot_stride + panel.inputs.start, slot_stride);
                let merge = match panel.inputs.start {
                    0 => Merge::Overwrite,
                    _ => Merge::Add,
                };

                // Each tile fetches its share of the next panel.
                let next_point = (point + (index + 1) / panels) % POINTS;
                let next_weights = self
                    .filters
                    .values(filters, next_point, (index + 1) % panels);
                let share = next_weights.len().div_ceil(count.div_ceil(ROWS));
                let shares = next_weights.chunks(share).chain(std::iter::repeat(&[][..]));
                for (first, later) in (0..count).step_by(ROWS).zip(shares) {
                    let mut tile = Tile {
                        inputs: strip(first, count, |patch| {
                            &inputs[patch * stride..][panel.inputs.clone()]
                        }),
                        upcoming: &strip(first, count, |patch| {
                            next_inputs.part(patch * stride, panel.inputs.len())
                        }),
                        panel: weights,
                        cols: panel.outputs.len(),
                        sums: &mut products[first * stride + panel.outputs.start..],
                        stride,
                    };
                    tile.multiply_and_fetch(self.isa, merge, later);
                }
            }
        }
    }

    /// Transforms the products of a `batch` into pixels of its `band`.
    fn store(
        &self,
        operands: &Operands<'_>,
        batch: Range<usize>,
        Scratch { slots, results }: &mut Scratch<&mut [f32]>,
        band: &mut RowsMut<'_>,
    ) {
        let Window {
            outputs,
            spread,
            phase: (phase_y, phase_x),
            ..
        } = self.window;
        let (_, width) = self.size;
        let height = band.count / (spread * width * spread);
        let pixel =
            |y: usize, x: usize| (y * spread + phase_y) * width * spread + x * spread + phase_x;
        let bias = operands.bias;
        let stride = self.slot_stride();
        let next_patch = self.patch_stride();
        for (index, patch) in batch.enumerate() {
            let points = &slots[index * next_patch..];
            dispatch!(self.isa, simd => match self.step {
                4 => transforms::output::<_, 4>(simd, points, stride, next_patch, bias, results),
                _ => transforms::output::<_, 5>(simd, points, stride, next_patch, bias, results),
            });
            let (top, left) = self.corner(patch);
            for (y, row) in (top..height).zip(results.chunks_exact(self.step * bias.len())) {
                for (x, result) in (left..width).zip(row.chunks_exact(bias.len())) {
                    if x + self.step < width {
                        prefetch(band.row(pixel(y, x + self.step)));
                    }
                    let out = band.row(pixel(y, x));
                    operands.store.put(self.isa, &result[..outputs], out, 0);
                }
            }
        }
    }
}
