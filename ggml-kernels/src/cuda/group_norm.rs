//! The group norm of an image.

use super::arguments::{self, Curve};
use super::device::Device;
use super::handle::Cuda;
use super::span::Span;
use crate::cuda_plan::layout::{GROUP_NORM_BLOCKS, group_norm_bytes};
use crate::gpu::layout::padded;
use crate::{GroupNorm, Result};

/// As in `group_norm.cu`.
const THREADS: usize = 256;
const PIXELS_A_THREAD: usize = 8;

impl Device {
    pub fn group_norm(&self, x: Span, norm: GroupNorm<'_, Cuda>, out: Span) -> Result<()> {
        let x = self.aligned(x)?;
        let channels = x.cols;
        let image = arguments::Image {
            x: x.argument(),
            pixels: x.rows as i64,
            channels: channels as i32,
            group_size: (channels / norm.groups) as i32,
        };

        // A block's threads are lines of lanes, and each lane has eight channels.
        let lanes = channels.div_ceil(8).min(THREADS);
        let lines = THREADS / lanes;
        let sweep = |name, blocks| {
            let launch = self.launch_plain("group_norm", name, blocks, lanes);
            launch.threads_y(lines).grid_y(channels.div_ceil(8 * lanes))
        };
        let blocks = x.rows.div_ceil(PIXELS_A_THREAD * lines);
        let summing_blocks = blocks
            .min(GROUP_NORM_BLOCKS)
            .min(4 * self.settings.card.multiprocessors);

        let scratch = self.allocate(group_norm_bytes(channels))?;
        let vector_bytes = 4 * padded(channels) as u64;
        let factors = scratch.address;
        let offsets = factors + vector_bytes;
        let partial = offsets + vector_bytes;
        let weight = Span::from(norm.weight).address;
        let bias = Span::from(norm.bias).address;
        let curve = Curve::of(norm.activation);
        // SAFETY: `x` and `out` are aligned and of one shape, the vectors have a value a channel, and the scratch has
        // room for the factors, the offsets and each block's sums.
        self.update_aligned(out, |out| unsafe {
            sweep("sum_channels", summing_blocks).run(&[&image, &partial])?;
            let by_group = self.launch_plain("group_norm", "find_factors", norm.groups, THREADS);
            let count = summing_blocks as i32;
            by_group.run(&[
                &image, &partial, &count, &weight, &bias, &norm.eps, &factors, &offsets,
            ])?;
            let curve = curve.unwrap_or_default();
            sweep("apply_factors", blocks).run(&[
                &image,
                &factors,
                &offsets,
                &curve,
                &out.argument(),
            ])
        })?;
        if curve.is_some() {
            return Ok(());
        }
        self.finish_unfused(out, norm.activation, false, out.into())
    }
}
