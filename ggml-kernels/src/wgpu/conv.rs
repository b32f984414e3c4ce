//! Convolutions, as implicit GEMMs.

use half::f16;

use super::device::launch::Launch;
use super::device::memory::{Allocation, Purpose};
use super::device::recorder::Recorder;
use super::device::span::Span;
use super::gemm::{Epilogue, Rows};
use super::plan::layout::FilterLayout;
use super::shaders::catalog;
use crate::backend::filter::Window;
use crate::gpu::source::{Source, write_f32};
use crate::{Result, Size};

pub struct FilterWeights {
    layout: FilterLayout,
    pub(super) values: Allocation,
    scales: Option<Allocation>,
}

/// What a row is divided by to be F16, as `f16_scale` in `common.wgsl` has it.
fn f16_scale(row: &[f32]) -> f32 {
    let absmax_bits = row.iter().map(|value| value.abs().to_bits()).max();
    let exponent = (absmax_bits.unwrap_or(0) >> 23).clamp(80, 254);
    f32::from_bits((exponent - 14) << 23)
}

fn write_f16(values: &[f32], scale: f32, bytes: &mut [u8]) {
    for (to, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *to = f16::from_f32(value / scale).to_le_bytes();
    }
}

impl Recorder<'_> {
    /// `values` are `[outputs, side, side, inputs]`.
    pub fn upload_filter(&mut self, window: &Window, values: &[f32]) -> Result<FilterWeights> {
        let layout = FilterLayout::new(self.settings, window);
        let scales = layout
            .scales_bytes
            .map(|_| Vec::from_iter(values.chunks(window.depth()).map(f16_scale)));
        let taps = window.side * window.side;
        let pitch = layout.tap_depth * layout.operand.value_bytes();
        let fill = |first_tap: usize, bytes: &mut [u8]| {
            bytes.fill(0);
            for (tap, to) in (first_tap..).zip(bytes.chunks_exact_mut(pitch)) {
                let channels = &values[tap * window.inputs..][..window.inputs];
                match &scales {
                    Some(scales) => write_f16(channels, scales[tap / taps], to),
                    None => write_f32(channels, to),
                }
            }
            Ok(())
        };
        let source = Source {
            rows: window.outputs * taps,
            pitch,
            fill: &fill,
        };
        let memory = self.allocate(Purpose::Lasting, layout.bytes)?;
        self.send(&memory.buffer, 0, source)?;
        Ok(FilterWeights {
            layout,
            values: memory,
            scales: scales
                .map(|scales| self.upload(Purpose::Lasting, &scales))
                .transpose()?,
        })
    }

    pub fn convolve(
        &mut self,
        x: &Span,
        size: Size,
        window: &Window,
        filter: &FilterWeights,
        epilogue: &Epilogue,
    ) -> Result<()> {
        let FilterLayout {
            operand,
            tap_depth,
            depth,
            ..
        } = filter.layout;
        let (grid_height, grid_width) = window.grid(size);
        let tokens = grid_height * grid_width;
        let tile = self.settings.tile(operand, tokens, window.outputs);
        let mut launch = Launch::new(catalog::conv(self.settings, operand, tile))
            .tensor("x", x)
            .number("height", size.0)
            .number("width", size.1)
            .number("grid_width", grid_width)
            .number("side", window.side)
            .number("tap_depth", tap_depth)
            .number("stride", window.stride)
            .number("pad_top", window.pad.0)
            .number("pad_left", window.pad.1)
            .number("spread", window.spread)
            .number("phase_y", window.phase.0)
            .number("phase_x", window.phase.1);
        if filter.scales.is_some() {
            launch = launch.buffer("absmax", &self.absmax(&[x])?);
        }
        let weights = Rows {
            scales: filter.scales.as_ref().map(|scales| scales.buffer.clone()),
            ..Rows::dense(operand, &filter.values.buffer, window.outputs, depth)
        };
        self.run_tiles(launch, tile, tokens, &weights, epilogue)
    }
}
