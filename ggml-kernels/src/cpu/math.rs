//! Activations and sums as branch-free arithmetic, which vectorizes where the standard library's
//! functions do not.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::simd::{Isa, LINE, Simd, dispatch};
use crate::Activation;

/// Adding this leaves a float of magnitude below 2²² rounded to an integer, in the low bits of the
/// sum.
pub const ROUNDER: f32 = 12_582_912.0;

/// `2ˣ` to about 2e-7. It is zero below 2⁻⁶⁴, which keeps out subnormals and their slow arithmetic.
#[inline(always)]
fn exp2<S: Simd>(simd: S, x: f32) -> f32 {
    let x = if x > 126.0 { 126.0 } else { x };
    let rounded = x + ROUNDER;
    let fraction = x - (rounded - ROUNDER);
    let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    let value = power * polynomial(simd, fraction, EXP2_COEFFICIENTS);
    if x < -64.0 { 0.0 } else { value }
}

/// [`exp2`] for the softmax, whose every score passes through it: `x` is not positive, and the
/// result stops at 2⁻⁶⁴.
#[inline(always)]
pub fn exp2_vector<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let x = simd.max(simd.splat(-64.0), x);
    let rounder = simd.splat(ROUNDER + 127.0);
    let exponent = simd.add(x, rounder);
    let fraction = simd.sub(x, simd.sub(exponent, rounder));
    let mut value = simd.splat(EXP2_COEFFICIENTS[0]);
    for &coefficient in &EXP2_COEFFICIENTS[1..] {
        value = simd.mul_add(value, fraction, simd.splat(coefficient));
    }
    simd.mul(value, simd.shift_left(exponent, 23))
}

/// `2ˣ` on ±½, fitted for the least relative error.
#[allow(clippy::approx_constant, reason = "the fit moves it slightly off ln 2")]
const EXP2_COEFFICIENTS: [f32; 6] = [
    1.326_472_7e-3,
    9.671_513e-3,
    5.550_733_6e-2,
    0.240_222_42,
    0.693_147,
    1.0,
];

/// With the coefficients from the highest power down.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: f32, coefficients: [f32; N]) -> f32 {
    let mut value = coefficients[0];
    for coefficient in &coefficients[1..] {
        value = simd.scalar_mul_add(value, x, *coefficient);
    }
    value
}

#[inline(always)]
fn sigmoid<S: Simd>(simd: S, x: f32) -> f32 {
    1.0 / (1.0 + exp2(simd, -LOG2_E * x))
}

/// The normal distribution's integral up to `x`, to 1e-7, by formula 7.1.26 of Abramowitz and
/// Stegun.
#[inline(always)]
fn normal_integral<S: Simd>(simd: S, x: f32) -> f32 {
    const COEFFICIENTS: [f32; 5] = [
        1.061_405_4,
        -1.453_152_1,
        1.421_413_8,
        -0.284_496_72,
        0.254_829_6,
    ];
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let series = polynomial(simd, t, COEFFICIENTS);
    let tail = 0.5 * t * series * exp2(simd, -0.5 * LOG2_E * x * x);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// Applies `activation` in place.
pub fn activate(isa: Isa, activation: Activation, values: &mut [f32]) {
    macro_rules! each {
        ($simd:pat, $x:ident => $value:expr) => {
            dispatch!(isa, $simd => for value in values {
                let $x = *value;
                *value = $value;
            })
        };
    }
    match activation {
        Activation::Identity => {}
        Activation::Silu => each!(simd, x => x * sigmoid(simd, x)),
        Activation::Gelu => each!(simd, x => x * normal_integral(simd, x)),
        Activation::GeluTanh => {
            each!(simd, x => x * sigmoid(simd, 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044_715 * x * x * x)))
        }
        Activation::QuickGelu => each!(simd, x => x * sigmoid(simd, 1.702 * x)),
        Activation::Sigmoid => each!(simd, x => sigmoid(simd, x)),
        Activation::Tanh => each!(simd, x => 2.0 * sigmoid(simd, 2.0 * x) - 1.0),
    }
}

/// The sum of `term(a[i], b[i])`, in enough independent lanes to hide the latency of addition.
#[inline(always)]
pub fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    const WIDTH: usize = 2 * LINE;
    let (b, b_rest) = b[..a.len()].as_chunks::<WIDTH>();
    let (a, a_rest) = a.as_chunks::<WIDTH>();
    let mut lanes = [0.0; WIDTH];
    for (a, b) in a.iter().zip(b) {
        for i in 0..WIDTH {
            lanes[i] += term(a[i], b[i]);
        }
    }
    let mut total = fold_lanes(lanes);
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        total += term(a, b);
    }
    total
}

/// The Euclidean length of `values`.
pub fn length(isa: Isa, values: &[f32]) -> f32 {
    let squared = dispatch!(isa, _ => sum_pairs(values, values, |a, b| a * b));
    if squared.is_normal() {
        return squared.sqrt();
    }
    // The squares may have overflowed or underflowed.
    let squared: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
    squared.sqrt() as f32
}

/// `1 / scale`, or zero where that would not be finite. What has a scale of zero then stays zero.
#[inline(always)]
pub fn inverse(scale: f32) -> f32 {
    if scale.is_normal() {
        scale.recip()
    } else {
        0.0
    }
}

/// The greatest magnitude among `values`, or NaN if there is one.
pub fn absmax(isa: Isa, values: &[f32]) -> f32 {
    dispatch!(isa, _ => {
        // Magnitudes order as their bits do, with NaN on top.
        let mut bits = 0;
        for value in values {
            bits = value.abs().to_bits().max(bits);
        }
        f32::from_bits(bits)
    })
}

/// Kept out of line: when it sees the lanes being added to each other, the compiler scatters the
/// loop above.
#[inline(never)]
fn fold_lanes(lanes: [f32; 2 * LINE]) -> f32 {
    let mut quarters = [0.0; 4];
    for chunk in lanes.as_chunks::<4>().0 {
        quarters = std::array::from_fn(|i| quarters[i] + chunk[i]);
    }
    quarters.iter().sum()
}

/// `values[i] = update(values[i], others[i])`.
#[inline(always)]
pub fn combine(values: &mut [f32], others: &[f32], update: impl Fn(f32, f32) -> f32) {
    for (value, &other) in values.iter_mut().zip(others) {
        *value = update(*value, other);
    }
}
