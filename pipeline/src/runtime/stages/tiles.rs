//! Runs a VAE on overlapping tiles and cross-fades the results.

use std::ops::Range;

use dit_models::Grid;
use ggml_kernels::Cancel;

use crate::Result;

/// Equal tiles over a grid of latent pixels. Neighbours share at least a quarter of their side.
pub(crate) struct Tiling {
    grid: Grid,
    rows: Axis,
    columns: Axis,
}

/// How a channels-last picture lies over the grid.
#[derive(Clone, Copy)]
pub(crate) struct Resolution {
    /// Its pixels along each side of one latent pixel.
    pub scale: usize,
    pub channels: usize,
}

/// A tile's first latent pixel.
#[derive(Clone, Copy)]
struct Corner {
    top: usize,
    left: usize,
}

struct Axis {
    side: usize,
    starts: Vec<usize>,
}

impl Tiling {
    /// The fewest tiles of at most `max_side`, each as small as that number allows.
    pub fn new(grid: Grid, max_side: usize) -> Self {
        Self {
            grid,
            rows: Axis::new(grid.height, max_side),
            columns: Axis::new(grid.width, max_side),
        }
    }

    pub fn tile(&self) -> Grid {
        Grid {
            height: self.rows.side,
            width: self.columns.side,
            ..self.grid
        }
    }

    pub fn count(&self) -> usize {
        self.rows.starts.len() * self.columns.starts.len()
    }

    /// Applies `convert` to each tile of `input`. Both pictures may have any number of frames.
    pub fn map(
        &self,
        input: &[f32],
        from: Resolution,
        to: Resolution,
        cancel: &Cancel,
        mut convert: impl FnMut(&[f32]) -> Result<Vec<f32>>,
    ) -> Result<Vec<f32>> {
        let row_weights = self.rows.weights(to.scale);
        let column_weights = self.columns.weights(to.scale);
        let mut output = Vec::new();
        for (&top, row_weights) in self.rows.starts.iter().zip(&row_weights) {
            for (&left, column_weights) in self.columns.starts.iter().zip(&column_weights) {
                let corner = Corner { top, left };
                let mut tile = Vec::new();
                for line in self.lines(input.len(), corner, from) {
                    cancel.check()?;
                    tile.extend_from_slice(&input[line]);
                }
                let tile = convert(&tile)?;

                // Only a converted tile tells how many frames come out.
                let values_a_latent_pixel = tile.len() / (self.rows.side * self.columns.side);
                if output.is_empty() {
                    output = vec![0.0; values_a_latent_pixel * self.grid.height * self.grid.width];
                }
                let tile_lines = tile.chunks_exact(column_weights.len() * to.channels);
                let weighted_lines = tile_lines.zip(row_weights.iter().cycle());
                for (line, (values, &row_weight)) in
                    self.lines(output.len(), corner, to).zip(weighted_lines)
                {
                    cancel.check()?;
                    add_line(&mut output[line], values, row_weight, column_weights);
                }
            }
        }
        Ok(output)
    }

    /// Where the lines of the tile at `corner` lie in a whole picture of `len` values, frame after
    /// frame.
    fn lines(
        &self,
        len: usize,
        corner: Corner,
        resolution: Resolution,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let Resolution { scale, channels } = resolution;
        let stride = self.grid.width * scale * channels;
        let height = self.grid.height * scale;
        let frames = len / (stride * height);
        let rows = corner.top * scale..(corner.top + self.rows.side) * scale;
        let offset = corner.left * scale * channels;
        let width = self.columns.side * scale * channels;
        (0..frames)
            .flat_map(move |frame| rows.clone().map(move |row| frame * height + row))
            .map(move |row| row * stride + offset..row * stride + offset + width)
    }
}

/// `sums += values`, with each pixel weighted by its row and its column.
fn add_line(sums: &mut [f32], values: &[f32], row_weight: f32, column_weights: &[f32]) {
    let channels = values.len() / column_weights.len();
    let pixels = sums
        .chunks_exact_mut(channels)
        .zip(values.chunks_exact(channels));
    for ((sums, pixel), column_weight) in pixels.zip(column_weights) {
        for (sum, value) in sums.iter_mut().zip(pixel) {
            *sum += value * row_weight * column_weight;
        }
    }
}

impl Axis {
    fn new(len: usize, max_side: usize) -> Self {
        if len <= max_side {
            return Self {
                side: len,
                starts: vec![0],
            };
        }
        let overlap = max_side / 4;
        let count = (len - overlap).div_ceil(max_side - overlap);
        let side = (len - overlap).div_ceil(count) + overlap;
        Self {
            side,
            starts: (0..count)
                .map(|index| index * (len - side) / (count - 1))
                .collect(),
        }
    }

    /// Each tile's share of its pixels. It fades out smoothly towards a tile's edge, where the VAE
    /// saw padding in place of the picture, and the shares of a pixel add up to one.
    fn weights(&self, scale: usize) -> Vec<Vec<f32>> {
        let side = self.side * scale;
        let bump: Vec<f32> = (0..side)
            .map(|at| ((at + 1).min(side - at) as f32).powi(2))
            .collect();
        let mut totals = vec![0.0; self.starts.last().map_or(0, |last| last * scale) + side];
        for start in &self.starts {
            for (total, weight) in totals[start * scale..].iter_mut().zip(&bump) {
                *total += weight;
            }
        }
        let share = |start: &usize| {
            bump.iter()
                .zip(&totals[start * scale..])
                .map(|(own, all)| own / all)
                .collect()
        };
        self.starts.iter().map(share).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grey(scale: usize) -> Resolution {
        Resolution { scale, channels: 1 }
    }

    /// Doubles each side of a one-channel picture.
    fn upsample(picture: &[f32], width: usize) -> Vec<f32> {
        let widen = |line: &[f32]| {
            line.iter()
                .flat_map(|&value| [value; 2])
                .collect::<Vec<_>>()
                .repeat(2)
        };
        picture.chunks(width).flat_map(widen).collect()
    }

    #[test]
    fn tiles_of_a_local_operation_give_the_whole_picture_at_every_size() {
        for (height, width) in (2..40).step_by(2).map(|height| (height, 42 - height)) {
            let grid = Grid {
                frames: 2,
                ..Grid::image(height, width)
            };
            let picture: Vec<f32> = (0..grid.tokens()).map(|at| (at as f32).sin()).collect();
            let tiling = Tiling::new(grid, 8);
            assert!(tiling.tile().width <= 8 && tiling.tile().height <= 8);
            let tiled = tiling
                .map(&picture, grey(1), grey(2), &Cancel::new(), |tile| {
                    Ok(upsample(tile, tiling.tile().width))
                })
                .unwrap();
            let whole = upsample(&picture, width);
            assert_eq!(tiled.len(), whole.len());
            assert!(
                tiled.iter().zip(whole).all(|(a, b)| (a - b).abs() < 1e-5),
                "{height}x{width}"
            );
        }
    }

    #[test]
    fn tiles_that_disagree_leave_no_step() {
        let mut level = 0.0;
        let flat = |tile: &[f32]| {
            level += 1.0;
            Ok(vec![level; tile.len() * 64])
        };
        let blended = Tiling::new(Grid::image(1, 112), 64)
            .map(&[0.0; 112], grey(1), grey(8), &Cancel::new(), flat)
            .unwrap();
        let line = &blended[..112 * 8];
        assert_eq!((line[0], line[line.len() - 1]), (1.0, 2.0));
        assert!(line.array_windows().all(|[a, b]| (a - b).abs() < 0.02));
    }
}
