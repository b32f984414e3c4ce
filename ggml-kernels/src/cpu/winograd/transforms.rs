//! The three transforms of Winograd's convolution, with one channel in each lane.
//!
//! A row of taps is read as a polynomial's coefficients and evaluated at six points: 0, ±[`NEAR`],
//! ±[`FAR`] and infinity. Each transform is written for one line, and applied down a square's
//! columns and then along its rows.

use crate::cpu::simd::{Simd, prefetch_at, unrolled};

/// The side of a patch, in pixels.
pub const SIDE: usize = 6;
/// The values that a patch or a filter becomes, for each channel.
pub const POINTS: usize = SIDE * SIDE;

// Three quarters of the usual 1 and 2. Their powers lie evenly about 1, which cuts the worst
// rounding error to a quarter, and they are still exact in binary.
const NEAR: f32 = 0.75;
const FAR: f32 = 1.5;

type Line<S> = [<S as Simd>::Floats; SIDE];

macro_rules! each_line {
    ($index:ident => $body:expr) => { unrolled!($index in 0 1 2 3 4 5 => $body) };
}

/// `factor · a + b`.
#[inline(always)]
fn add_times<S: Simd>(simd: S, factor: f32, a: S::Floats, b: S::Floats) -> S::Floats {
    simd.mul_add(simd.splat(factor), a, b)
}

/// `Bᵀ d`.
#[inline(always)]
fn input_line<S: Simd>(simd: S, d: Line<S>) -> Line<S> {
    let near_even = add_times(simd, -FAR * FAR, d[2], d[4]);
    let near_odd = add_times(simd, -FAR * FAR, d[1], d[3]);
    let far_even = add_times(simd, -NEAR * NEAR, d[2], d[4]);
    let far_odd = add_times(simd, -NEAR * NEAR, d[1], d[3]);
    let low = add_times(simd, -FAR * FAR, d[0], d[2]);
    let high = add_times(simd, -FAR * FAR, d[3], d[5]);
    [
        add_times(simd, -NEAR * NEAR, low, near_even),
        add_times(simd, NEAR, near_odd, near_even),
        add_times(simd, -NEAR, near_odd, near_even),
        add_times(simd, FAR, far_odd, far_even),
        add_times(simd, -FAR, far_odd, far_even),
        add_times(simd, -NEAR * NEAR, near_odd, high),
    ]
}

/// `G g`, for two taps or three.
#[inline(always)]
fn filter_line<S: Simd, const TAPS: usize>(simd: S, g: [S::Floats; TAPS]) -> Line<S> {
    // Each value is divided by the product of its point's distances from the other points.
    const GAP: f32 = FAR * FAR - NEAR * NEAR;
    let at_zero = simd.splat((NEAR * NEAR * FAR * FAR).recip());
    let at_near = simd.splat((-2.0 * NEAR * NEAR * GAP).recip());
    let at_far = simd.splat((2.0 * FAR * FAR * GAP).recip());
    [
        simd.mul(g[0], at_zero),
        simd.mul(evaluate(simd, g, NEAR), at_near),
        simd.mul(evaluate(simd, g, -NEAR), at_near),
        simd.mul(evaluate(simd, g, FAR), at_far),
        simd.mul(evaluate(simd, g, -FAR), at_far),
        g[TAPS - 1],
    ]
}

/// The polynomial with the coefficients `g`, from the lowest power up.
#[inline(always)]
fn evaluate<S: Simd, const TAPS: usize>(simd: S, g: [S::Floats; TAPS], point: f32) -> S::Floats {
    let mut value = g[TAPS - 1];
    for power in (0..TAPS - 1).rev() {
        value = add_times(simd, point, value, g[power]);
    }
    value
}

/// `Aᵀ m`: four results of three taps, or five of two.
#[inline(always)]
fn output_line<S: Simd, const RESULTS: usize>(simd: S, m: Line<S>) -> [S::Floats; RESULTS] {
    // For even powers of the points, and for odd ones.
    let near = [simd.add(m[1], m[2]), simd.sub(m[1], m[2])];
    let far = [simd.add(m[3], m[4]), simd.sub(m[3], m[4])];
    let mut results = [simd.splat(0.0); RESULTS];
    results[0] = m[0];
    results[RESULTS - 1] = m[5];
    let mut near_power = 1.0;
    let mut far_power = 1.0;
    for (power, result) in results.iter_mut().enumerate() {
        *result = add_times(simd, near_power, near[power % 2], *result);
        *result = add_times(simd, far_power, far[power % 2], *result);
        near_power *= NEAR;
        far_power *= FAR;
    }
    results
}

/// Transforms the `pixels` of a patch, by row, into points that are `stride` apart. Meanwhile it
/// fetches the pixels that lie `ahead` floats further on.
#[inline(always)]
pub fn input<S: Simd>(
    simd: S,
    pixels: &[[&[f32]; SIDE]; SIDE],
    ahead: usize,
    points: &mut [f32],
    stride: usize,
) {
    for channel in (0..pixels[0][0].len()).step_by(S::LANES) {
        let mut rows = [[simd.splat(0.0); SIDE]; SIDE];
        each_line!(x => {
            let mut column = [simd.splat(0.0); SIDE];
            each_line!(y => {
                column[y] = simd.load(&pixels[y][x][channel..]);
                prefetch_at(pixels[y][x], channel + ahead);
            });
            let column = input_line(simd, column);
            each_line!(y => rows[y][x] = column[y]);
        });
        each_line!(y => {
            let to = &mut points[y * SIDE * stride + channel..];
            simd.store_strided(&input_line(simd, rows[y]), to, stride);
        });
    }
}

/// Transforms `len` filters, whose `taps` are `stride` apart, into points that are as far apart.
#[inline(always)]
pub fn filters<S: Simd, const TAPS: usize>(
    simd: S,
    len: usize,
    taps: &[f32],
    points: &mut [f32],
    stride: usize,
) {
    for filter in (0..len).step_by(S::LANES) {
        let mut rows = [[simd.splat(0.0); TAPS]; SIDE];
        for x in 0..TAPS {
            let mut column = [simd.splat(0.0); TAPS];
            simd.load_strided(&taps[x * stride + filter..], TAPS * stride, &mut column);
            let column = filter_line(simd, column);
            each_line!(y => rows[y][x] = column[y]);
        }
        each_line!(y => {
            let to = &mut points[y * SIDE * stride + filter..];
            simd.store_strided(&filter_line(simd, rows[y]), to, stride);
        });
    }
}

/// Transforms `points` that are `stride` apart into `pixels`, which are `[RESULTS, RESULTS,
/// bias.len()]`. Meanwhile it fetches the points that lie `ahead` floats further on.
#[inline(always)]
pub fn output<S: Simd, const RESULTS: usize>(
    simd: S,
    points: &[f32],
    stride: usize,
    ahead: usize,
    bias: &[f32],
    pixels: &mut [f32],
) {
    let channels = bias.len();
    for channel in (0..channels).step_by(S::LANES) {
        let mut rows = [[simd.splat(0.0); SIDE]; RESULTS];
        each_line!(x => {
            let from = &points[x * stride + channel..];
            let mut column = [simd.splat(0.0); SIDE];
            simd.load_strided(from, SIDE * stride, &mut column);
            each_line!(y => prefetch_at(from, y * SIDE * stride + ahead));
            let column = output_line::<S, RESULTS>(simd, column);
            for (row, value) in rows.iter_mut().zip(column) {
                row[x] = value;
            }
        });
        let bias = simd.load(&bias[channel..]);
        for (y, row) in rows.into_iter().enumerate() {
            let mut results = output_line::<S, RESULTS>(simd, row);
            for result in &mut results {
                *result = simd.add(*result, bias);
            }
            let to = &mut pixels[y * RESULTS * channels + channel..];
            simd.store_strided(&results, to, channels);
        }
    }
}
