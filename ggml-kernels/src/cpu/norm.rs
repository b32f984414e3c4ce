//! Norms over a row, over each head (with its rotary embedding) and over groups of an image's
//! channels.

use super::device::Cpu;
use super::math::{activate, combine, sum_pairs};
use super::rows::{Rows, RowsMut, Store};
use super::simd::{Isa, LINE, STRAIGHT_ON, Upcoming, dispatch};
use super::views::vector;
use super::workers::{Needs, Workers, carve};
use crate::{Activation, GroupNorm, Norm, Output, Pairing, Rope};

/// A [`Norm`] whose vectors are slices.
#[derive(Clone, Copy)]
pub struct RowNorm<'a> {
    centered: bool,
    eps: f32,
    weight: Option<&'a [f32]>,
    scale: Option<&'a [f32]>,
    shift: Option<&'a [f32]>,
    activation: Activation,
}

impl<'a> From<Norm<'a, Cpu>> for RowNorm<'a> {
    fn from(norm: Norm<'a, Cpu>) -> Self {
        Self {
            centered: norm.centered,
            eps: norm.eps,
            weight: norm.weight.map(vector),
            scale: norm.scale.map(vector),
            shift: norm.shift.map(vector),
            activation: norm.activation,
        }
    }
}

impl RowNorm<'_> {
    pub fn apply(&self, isa: Isa, x: &[f32], store: Store<'_>, out: &mut [f32]) {
        let mean = match self.centered {
            true => dispatch!(isa, _ => sum_pairs(x, x, |x, _| x)) / x.len() as f32,
            false => 0.0,
        };
        let factor = dispatch!(isa, _ => inverse_deviation(x, mean, self.eps));
        store.compute(isa, out, |first, results| {
            // A vector that is absent is empty, and changes nothing.
            let weight = self.weight.map_or(&[][..], |weight| &weight[first..]);
            let scale = self.scale.map_or(&[][..], |scale| &scale[first..]);
            let shift = self.shift.map_or(&[][..], |shift| &shift[first..]);
            dispatch!(isa, _ => {
                combine(results, &x[first..], |_, x| (x - mean) * factor);
                combine(results, weight, |x, weight| x * weight);
                combine(results, scale, |x, scale| x * (1.0 + scale));
                combine(results, shift, |x, shift| x + shift);
            });
            activate(isa, self.activation, results);
        });
    }
}

#[inline(always)]
fn inverse_deviation(x: &[f32], mean: f32, eps: f32) -> f32 {
    let variance = sum_pairs(x, x, |x, _| (x - mean) * (x - mean)) / x.len() as f32;
    (variance + eps).sqrt().recip()
}

pub fn rows(workers: &mut Workers<'_>, x: Rows<'_>, norm: RowNorm<'_>, out: Output<'_, Cpu>) {
    let isa = workers.machine.isa;
    let store = Store::from(&out);
    workers.each_row(out.view.into(), |row, out, _| {
        norm.apply(isa, x.row(row), store, out)
    });
}

pub fn rope(workers: &mut Workers<'_>, x: RowsMut<'_>, rope: Rope<'_, Cpu>) {
    let isa = workers.machine.isa;
    workers.each_row(x, |token, row, _| {
        let norm = rope.norm.map(|norm| (vector(norm.weight), norm.eps));
        let angles = rope.rotation.map(|rotation| Angles {
            cos: Rows::from(rotation.cos).row(token),
            sin: Rows::from(rotation.sin).row(token),
            pairing: rotation.pairing,
        });
        dispatch!(isa, _ => for head in row.chunks_exact_mut(rope.head_size) {
            if let Some((weight, eps)) = norm {
                let factor = inverse_deviation(head, 0.0, eps);
                combine(head, weight, |x, weight| x * factor * weight);
            }
            if let Some(angles) = &angles {
                turn(head, angles.cos, angles.sin, angles.pairing);
            }
        });
    });
}

/// One token's row of the rotary tables.
struct Angles<'a> {
    cos: &'a [f32],
    sin: &'a [f32],
    pairing: Pairing,
}

#[inline(always)]
fn turn(head: &mut [f32], cos: &[f32], sin: &[f32], pairing: Pairing) {
    match pairing {
        Pairing::Adjacent => {
            let angles = cos.as_chunks::<2>().0.iter().zip(sin.as_chunks::<2>().0);
            for (pair, (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                let [a, b] = *pair;
                *pair = [a * cos[0] - b * sin[0], b * cos[1] + a * sin[1]];
            }
        }
        Pairing::HalfSplit => {
            let half = head.len() / 2;
            let (first, second) = head.split_at_mut(half);
            let (first_cos, second_cos) = cos[..2 * half].split_at(half);
            let (first_sin, second_sin) = sin[..2 * half].split_at(half);
            for (i, (a, b)) in first.iter_mut().zip(second).enumerate() {
                let old_a = *a;
                *a = old_a * first_cos[i] - *b * first_sin[i];
                *b = *b * second_cos[i] + old_a * second_sin[i];
            }
        }
    }
}

/// A group norm sums this many chunks of pixels apart, whatever the number of threads.
const CHUNKS: usize = 64;

/// For each channel: a mean, a factor, and each chunk's two sums in F64.
pub fn group_needs(channels: usize) -> Needs {
    Needs {
        private: 0,
        shared: (2 + 4 * CHUNKS) * channels.next_multiple_of(LINE),
    }
}

pub fn groups(
    workers: &mut Workers<'_>,
    mut shared: &mut [f32],
    x: Rows<'_>,
    norm: GroupNorm<'_, Cpu>,
    out: RowsMut<'_>,
) {
    let isa = workers.machine.isa;
    let channels = x.cols;
    let means = carve(&mut shared, channels);
    let factors = carve(&mut shared, channels);

    // Each chunk's sums and sums of squares: [chunks, 2, channels].
    // In F64, because the variance is a difference of two sums over millions of values.
    let height = x.count.div_ceil(CHUNKS).max(256);
    let moments: &mut [f64] = bytemuck::cast_slice_mut(shared);
    let moments = &mut moments[..x.count.div_ceil(height) * 2 * channels];
    moments.fill(0.0);
    workers.run(moments.chunks_mut(2 * channels).enumerate(), |(chunk, moments), _| {
        let (sums, squares) = moments.split_at_mut(channels);
        dispatch!(isa, _ => for pixel in chunk * height..x.count.min((chunk + 1) * height) {
            fetch_later_pixel(x.row(pixel));
            for ((sum, square), &value) in sums.iter_mut().zip(&mut *squares).zip(x.row(pixel)) {
                *sum += f64::from(value);
                *square += f64::from(value) * f64::from(value);
            }
        });
    });

    // Each group's mean and deviation.
    let width = channels / norm.groups;
    let weight = vector(norm.weight);
    let average = |first: usize| {
        let chunks = moments.chunks(2 * channels);
        let total: f64 = chunks.flat_map(|chunk| &chunk[first..first + width]).sum();
        total / (x.count * width) as f64
    };
    for first in (0..channels).step_by(width) {
        let mean = average(first);
        let variance = (average(channels + first) - mean * mean).max(0.0);
        let factor = (variance + f64::from(norm.eps)).sqrt().recip() as f32;
        for channel in first..first + width {
            means[channel] = mean as f32;
            factors[channel] = factor * weight[channel];
        }
    }

    let bias = vector(norm.bias);
    workers.each_row(out, |pixel, out, _| {
        fetch_later_pixel(x.row(pixel));
        fetch_later_pixel(out);
        dispatch!(isa, _ => {
            let terms = x.row(pixel).iter().zip(&*means).zip(&*factors).zip(bias);
            for (out, (((x, mean), factor), bias)) in out.iter_mut().zip(terms) {
                *out = (x - mean) * factor + bias;
            }
        });
        activate(isa, norm.activation, out);
    });
}

/// An image is larger than the caches, and a group norm does little but wait for it.
#[inline(always)]
fn fetch_later_pixel(pixel: &[f32]) {
    let ahead = STRAIGHT_ON / size_of::<f32>();
    Upcoming::of(pixel).part(ahead, pixel.len()).fetch_all();
}
