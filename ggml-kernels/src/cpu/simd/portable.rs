//! Plain arrays, for CPUs that have none of the other sets.

use std::array::from_fn;

use super::vectors::Simd;

#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Floats = [f32; 4];
    const PANEL: usize = 16;
    type Narrow = Self;

    #[inline(always)]
    fn narrow(self) -> Self {
        self
    }

    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; 4] {
        [value; 4]
    }

    #[inline(always)]
    fn add(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        from_fn(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        from_fn(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn mul(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        from_fn(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn max(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
        self.add(self.mul(a, b), c)
    }

    /// Without the instruction, fusing is a slow call.
    #[inline(always)]
    fn scalar_mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a * b + c
    }

    #[inline(always)]
    fn and(self, ints: [f32; 4], mask: [f32; 4]) -> [f32; 4] {
        from_fn(|i| f32::from_bits(ints[i].to_bits() & mask[i].to_bits()))
    }

    #[inline(always)]
    fn xor(self, ints: [f32; 4], bits: [f32; 4]) -> [f32; 4] {
        from_fn(|i| f32::from_bits(ints[i].to_bits() ^ bits[i].to_bits()))
    }

    #[inline(always)]
    fn shift_left(self, ints: [f32; 4], bits: usize) -> [f32; 4] {
        from_fn(|i| f32::from_bits(ints[i].to_bits() << bits))
    }

    #[inline(always)]
    fn shift_each_right(self, ints: [f32; 4], bits: &[u32]) -> [f32; 4] {
        from_fn(|i| f32::from_bits(ints[i].to_bits() >> bits[i]))
    }

    #[inline(always)]
    fn max_ints(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        from_fn(|i| f32::from_bits(a[i].to_bits().max(b[i].to_bits())))
    }

    #[inline(always)]
    fn mul_ints(self, ints: [f32; 4], factor: u32) -> [f32; 4] {
        from_fn(|i| f32::from_bits(ints[i].to_bits().wrapping_mul(factor)))
    }

    #[inline(always)]
    fn widen(self, bytes: &[u8]) -> [f32; 4] {
        from_fn(|i| f32::from_bits(bytes[i].into()))
    }

    #[inline(always)]
    fn widen_shorts(self, bytes: &[u8]) -> [f32; 4] {
        from_fn(|i| f32::from_bits(u16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]]).into()))
    }

    #[inline(always)]
    fn widen_signed(self, bytes: &[u8]) -> [f32; 4] {
        from_fn(|i| f32::from_bits(bytes[i] as i8 as u32))
    }

    #[inline(always)]
    fn interleave(self, a: [f32; 4], b: [f32; 4]) -> [[f32; 4]; 2] {
        [[a[0], b[0], a[1], b[1]], [a[2], b[2], a[3], b[3]]]
    }

    #[inline(always)]
    fn convert_ints(self, ints: [f32; 4]) -> [f32; 4] {
        from_fn(|i| ints[i].to_bits() as i32 as f32)
    }
}
