//! Convolution as a sum of matmuls, one for each tap of the window, whose input rows are pixels
//! read in place. Most of an autoencoder's are large enough to go to `winograd` instead.

use super::device::Cpu;
use super::gemm::{Blocking, Finish};
use super::rows::{Rows, SharedRows, Store};
use super::views::vector;
use super::winograd;
use super::workers::{Machine, Needs, Workers};
use crate::backend::filter::Window;
use crate::backend::kernels::ConvPass;
use crate::{Output, Size};

/// Fewer than a linear layer's: every tap revisits a block's sums and its pixels, so both should
/// stay in L2.
const MOST_BLOCK_ROWS: usize = 576;

fn blocking(machine: Machine, size: Size, window: &Window) -> Blocking {
    let (height, width) = window.grid(size);
    Blocking::new(machine, height * width, window.outputs, MOST_BLOCK_ROWS)
}

pub fn needs(machine: Machine, size: Size, window: &Window) -> Needs {
    match winograd::Plan::new(machine, size, window) {
        Some(plan) => plan.needs(),
        None => Needs {
            private: blocking(machine, size, window).scratch(),
            // One pixel of zeros, which pads the image.
            shared: window.inputs,
        },
    }
}

pub fn run(
    workers: &mut Workers<'_>,
    shared: &mut [f32],
    image: Rows<'_>,
    pass: ConvPass<'_, Cpu>,
    out: Output<'_, Cpu>,
) {
    match winograd::Plan::new(workers.machine, pass.size, pass.window) {
        Some(plan) => plan.run(workers, shared, image, pass, out),
        None => run_direct(workers, shared, image, pass, out),
    }
}

fn run_direct(
    workers: &mut Workers<'_>,
    zeros: &mut [f32],
    image: Rows<'_>,
    pass: ConvPass<'_, Cpu>,
    out: Output<'_, Cpu>,
) {
    let isa = workers.machine.isa;
    let window = pass.window;
    let blocking = blocking(workers.machine, pass.size, window);
    let bias = pass.bias.map(vector);
    zeros.fill(0.0);
    let zeros = &*zeros;

    // A row of the matmul is a position of the window: see `Window`.
    let (height, width) = pass.size;
    let (_, grid_width) = window.grid(pass.size);
    let (pad_top, pad_left) = window.pad;
    let (phase_y, phase_x) = window.phase;
    let input_pixel = |position: usize, down: usize, right: usize| {
        // Coordinates before the image wrap around, to lie beyond it.
        let y = (position / grid_width * window.stride + down).wrapping_sub(pad_top);
        let x = (position % grid_width * window.stride + right).wrapping_sub(pad_left);
        if y < height && x < width {
            image.row(y * width + x)
        } else {
            zeros
        }
    };
    let output_pixel = |position: usize| {
        let y = position / grid_width * window.spread + phase_y;
        let x = position % grid_width * window.spread + phase_x;
        y * grid_width * window.spread + x
    };

    let store = Store::from(&out);
    let out = SharedRows::new(out.view.into());
    workers.run(blocking.blocks(), |(rows, cols), scratch| {
        let bias = |col| bias.map_or(0.0, |bias| bias[cols.start + col]);
        let mut block = blocking.block(rows.len(), cols.len(), scratch, bias);
        let write = |row: usize, sums: &mut [f32]| {
            out.write(output_pixel(rows.start + row), |out| {
                store.put(isa, sums, out, cols.start)
            });
        };
        let destination = |row: usize, piece: usize| {
            (piece == 0).then(|| out.upcoming(output_pixel(rows.start + row), cols.clone()))
        };
        let finish = Finish {
            write: &write,
            destination: &destination,
        };
        let taps = window.side * window.side;
        for tap in 0..taps {
            let down = tap / window.side;
            let right = tap % window.side;
            let pixels = |row| input_pixel(rows.start + row, down, right);
            let weights = |col: usize, start: usize, out: &mut [f32]| {
                let first = (cols.start + col) * window.depth() + tap * window.inputs + start;
                out.copy_from_slice(&pass.weights[first..][..out.len()]);
            };
            let finish = (tap + 1 == taps).then_some(finish);
            block.add_matmul(window.inputs, &pixels, &weights, finish);
        }
    });
}
