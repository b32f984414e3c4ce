//! Resizes an 8-bit picture on the host, a row at a time.

use std::f32::consts::PI;

/// How a [`Resampler`] weighs a pixel's neighbours. When it shrinks, the filter widens to match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResampleFilter {
    /// Bilinear. It never overshoots, so black stays black.
    Triangle,
    /// A sinc of three lobes, which is sharper.
    Lanczos3,
}

/// Gives the rows of a resized picture, in any order. Unlike the `image` crate, whose pixels it
/// matches, it holds only one row in F32, and its caller can stop between rows.
///
/// ```
/// use ggml_kernels::{ResampleFilter, Resampler};
///
/// let grey = [0, 100, 100, 200];
/// let mut resampler = Resampler::new(&grey, [2, 2], [1, 1], ResampleFilter::Triangle);
/// let mut row = [0];
/// resampler.row(0, &mut row);
/// assert_eq!(row, [100]);
/// ```
#[derive(Debug)]
pub struct Resampler<'a> {
    pixels: &'a [u8],
    channels: usize,
    across: Vec<Window>,
    down: Vec<Window>,
    /// One row of the result at the picture's own width.
    line: Vec<f32>,
}

/// The places along one side that make one place of the result.
#[derive(Debug)]
struct Window {
    start: usize,
    /// They add up to one.
    weights: Vec<f32>,
}

impl<'a> Resampler<'a> {
    /// `pixels` is `[height, width, channels]`. `from` is its width and height, and `to` the result's.
    ///
    /// # Panics
    /// Unless `from` has an area, and `pixels` has 1, 3 or 4 channels.
    pub fn new(pixels: &'a [u8], from: [usize; 2], to: [usize; 2], filter: ResampleFilter) -> Self {
        let [width, height] = from;
        let [new_width, new_height] = to;
        let channels = pixels.len() / (width * height);
        assert!(matches!(channels, 1 | 3 | 4) && pixels.len() == width * height * channels);
        Self {
            pixels,
            channels,
            across: windows(width, new_width, filter),
            down: windows(height, new_height, filter),
            line: vec![0.0; width * channels],
        }
    }

    /// Writes row `y` of the result.
    ///
    /// # Panics
    /// If there is no such row, or `row` has another length.
    pub fn row(&mut self, y: usize, row: &mut [u8]) {
        assert_eq!(row.len(), self.across.len() * self.channels);
        let window = &self.down[y];
        let sources = self.pixels.chunks_exact(self.line.len()).skip(window.start);
        self.line.fill(0.0);
        for (source, weight) in sources.zip(&window.weights) {
            for (sum, &value) in self.line.iter_mut().zip(source) {
                *sum += f32::from(value) * weight;
            }
        }
        match self.channels {
            1 => self.resample_line::<1>(row),
            3 => self.resample_line::<3>(row),
            _ => self.resample_line::<4>(row),
        }
    }

    fn resample_line<const CHANNELS: usize>(&self, row: &mut [u8]) {
        let (line, _) = self.line.as_chunks::<CHANNELS>();
        let (row, _) = row.as_chunks_mut::<CHANNELS>();
        for (pixel, window) in row.iter_mut().zip(&self.across) {
            let mut sums = [0.0; CHANNELS];
            for (source, weight) in line[window.start..].iter().zip(&window.weights) {
                for (sum, value) in sums.iter_mut().zip(source) {
                    *sum += value * weight;
                }
            }
            *pixel = sums.map(nearest_byte);
        }
    }
}

/// `value.round() as u8`, which is a call into libm on plain x86-64.
fn nearest_byte(value: f32) -> u8 {
    let below = value as u8;
    below.saturating_add(u8::from(value - f32::from(below) >= 0.5))
}

/// One for each place of a side that goes from `len` to `new_len`.
fn windows(len: usize, new_len: usize, filter: ResampleFilter) -> Vec<Window> {
    let step = len as f32 / new_len as f32;
    let widening = step.max(1.0);
    let reach = filter.reach() * widening;
    let window = |place: usize| {
        let centre = (place as f32 + 0.5) * step;
        let start = ((centre - reach).floor() as usize).min(len - 1);
        let end = ((centre + reach).ceil() as usize).clamp(start + 1, len);
        let weight_of = |at: usize| filter.weight((at as f32 - (centre - 0.5)) / widening);
        let mut weights: Vec<f32> = (start..end).map(weight_of).collect();
        let total: f32 = weights.iter().sum();
        for weight in &mut weights {
            *weight /= total;
        }
        Window { start, weights }
    };
    (0..new_len).map(window).collect()
}

impl ResampleFilter {
    /// The distance from which its weight is zero.
    fn reach(self) -> f32 {
        match self {
            Self::Triangle => 1.0,
            Self::Lanczos3 => 3.0,
        }
    }

    fn weight(self, distance: f32) -> f32 {
        match self {
            _ if distance.abs() >= self.reach() => 0.0,
            Self::Triangle => 1.0 - distance.abs(),
            Self::Lanczos3 => sinc(distance) * sinc(distance / self.reach()),
        }
    }
}

fn sinc(x: f32) -> f32 {
    if x == 0.0 {
        return 1.0;
    }
    (x * PI).sin() / (x * PI)
}
