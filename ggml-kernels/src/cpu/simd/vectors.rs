//! What each instruction set provides, and the operations that are built from that.

use bytemuck::Pod;

use crate::format::bytes::bytes_at;
use crate::format::float::F16;

/// Floats in the widest vector, and in a cache line. Scratch is laid out in multiples of it.
pub const LINE: usize = 16;

/// The vector operations that compilers do not find in plain loops.
pub trait Simd: Copy {
    /// A vector of [`Self::LANES`] floats.
    type Floats: Pod;
    const LANES: usize = size_of::<Self::Floats>() / 4;
    /// The columns of a tile, a multiple of [`LINE`]: as many as leave its sums in registers.
    const PANEL: usize;

    /// The same set on vectors of at most 32 bytes, which are the codes of one group.
    type Narrow: Simd;

    fn narrow(self) -> Self::Narrow;

    /// Runs `body`, which must be inlined, with this set's instructions enabled.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// NaN where `b` is.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a · b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The same for a plain loop, in which the compiler would not fuse them by itself.
    #[inline(always)]
    fn scalar_mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }
    /// `a₀ b₀ a₁ b₁ …`, as two vectors.
    fn interleave(self, a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2];

    // Where a parameter or a result is called `ints`, its lanes hold the bits of 32-bit integers.

    fn convert_ints(self, ints: Self::Floats) -> Self::Floats;
    fn and(self, ints: Self::Floats, mask: Self::Floats) -> Self::Floats;
    fn xor(self, ints: Self::Floats, bits: Self::Floats) -> Self::Floats;
    /// Of ints that are not negative.
    fn max_ints(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_ints(self, ints: Self::Floats, factor: u32) -> Self::Floats;
    fn shift_left(self, ints: Self::Floats, bits: usize) -> Self::Floats;
    /// Shifts lane `i` by `bits[i]`.
    fn shift_each_right(self, ints: Self::Floats, bits: &[u32]) -> Self::Floats;
    /// The first bytes as ints.
    fn widen(self, bytes: &[u8]) -> Self::Floats;
    /// The first little-endian pairs of bytes as ints.
    fn widen_shorts(self, bytes: &[u8]) -> Self::Floats;
    /// The first bytes as signed ints.
    fn widen_signed(self, bytes: &[u8]) -> Self::Floats;

    #[inline(always)]
    fn shift_right(self, ints: Self::Floats, bits: usize) -> Self::Floats {
        self.shift_each_right(ints, &[bits as u32; LINE])
    }

    /// The first little-endian F16s.
    #[inline(always)]
    fn widen_halves(self, bytes: &[u8]) -> Self::Floats {
        let mut values = [0.0; LINE];
        for (lane, value) in values[..Self::LANES].iter_mut().enumerate() {
            *value = F16(*bytes_at(bytes, 2 * lane)).get();
        }
        self.load(&values)
    }

    /// `half` in every lane.
    #[inline(always)]
    fn splat_half(self, half: F16) -> Self::Floats {
        self.splat(half.get())
    }

    /// `ints & mask`, converted.
    #[inline(always)]
    fn masked(self, ints: Self::Floats, mask: u32) -> Self::Floats {
        self.convert_ints(self.and(ints, self.splat(f32::from_bits(mask))))
    }

    /// The lane-wise function `value` of the low four bits of `ints`.
    #[inline(always)]
    fn map_nibbles(
        self,
        ints: Self::Floats,
        value: impl Fn(Self::Floats) -> Self::Floats,
    ) -> Self::Floats {
        value(self.masked(ints, 15))
    }

    /// `values`, plus 16 in each lane whose bit is set in `bits`.
    #[inline(always)]
    fn add_sixteens(self, values: Self::Floats, bits: u32) -> Self::Floats {
        let own_bit = self.and(self.splat(f32::from_bits(bits)), self.load(&LANE_BITS));
        self.mul_add(
            self.convert_ints(own_bit),
            self.load(&BIT_TO_SIXTEEN),
            values,
        )
    }

    /// The sum of all lanes.
    #[inline(always)]
    fn total(self, [a, b, c, d]: [Self::Floats; 4]) -> f32 {
        let mut lanes = [0.0; LINE];
        self.store(self.add(self.add(a, b), self.add(c, d)), &mut lanes);
        let quarters: [f32; 4] =
            std::array::from_fn(|i| (lanes[i] + lanes[i + 4]) + (lanes[i + 8] + lanes[i + 12]));
        (quarters[0] + quarters[2]) + (quarters[1] + quarters[3])
    }

    /// The first lanes of `values`.
    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Floats {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values[..Self::LANES]))
    }

    /// The first bytes, as they are.
    #[inline(always)]
    fn load_bytes(self, bytes: &[u8]) -> Self::Floats {
        bytemuck::pod_read_unaligned(&bytes[..4 * Self::LANES])
    }

    /// Overwrites the first lanes of `values`.
    #[inline(always)]
    fn store(self, vector: Self::Floats, values: &mut [f32]) {
        values[..Self::LANES].copy_from_slice(bytemuck::cast_slice(&[vector]));
    }

    /// Fills `vectors` from places in `values` that are `stride` apart, with one bounds check in
    /// all.
    #[inline(always)]
    fn load_strided(self, values: &[f32], stride: usize, vectors: &mut [Self::Floats]) {
        assert!(strided_len::<Self>(vectors.len(), stride) <= values.len());
        for (index, vector) in vectors.iter_mut().enumerate() {
            // SAFETY: the last vector ends within `values`, and any bits are valid floats.
            *vector = unsafe {
                values
                    .as_ptr()
                    .add(index * stride)
                    .cast::<Self::Floats>()
                    .read_unaligned()
            };
        }
    }

    /// The reverse of [`Self::load_strided`].
    #[inline(always)]
    fn store_strided(self, vectors: &[Self::Floats], values: &mut [f32], stride: usize) {
        assert!(strided_len::<Self>(vectors.len(), stride) <= values.len());
        for (index, &vector) in vectors.iter().enumerate() {
            // SAFETY: the last vector ends within `values`, and any bits are valid floats.
            unsafe {
                values
                    .as_mut_ptr()
                    .add(index * stride)
                    .cast::<Self::Floats>()
                    .write_unaligned(vector)
            };
        }
    }
}

/// A computation that is compiled once for each integer dot product. Its `run` must be inlined.
pub trait IntKernel {
    type Output;

    /// `dot(ints, weights, inputs)` adds four products of bytes, or two of shorts, to each lane.
    /// See `IntRange` for the bytes' signs.
    fn run<S: Simd>(
        self,
        simd: S,
        dot: impl Fn(S::Floats, S::Floats, S::Floats) -> S::Floats,
    ) -> Self::Output;
}

/// Bit `i` alone in lane `i`.
const LANE_BITS: [f32; LINE] = {
    let mut bits = [0.0; LINE];
    let mut lane = 0;
    while lane < LINE {
        bits[lane] = f32::from_bits(1 << lane);
        lane += 1;
    }
    bits
};

/// The factors that turn each of [`LANE_BITS`], as an integer, into 16.
const BIT_TO_SIXTEEN: [f32; LINE] = {
    let mut factors = [0.0; LINE];
    let mut lane = 0;
    while lane < LINE {
        factors[lane] = 16.0 / (1 << lane) as f32;
        lane += 1;
    }
    factors
};

#[inline(always)]
fn strided_len<S: Simd>(count: usize, stride: usize) -> usize {
    count
        .saturating_sub(1)
        .saturating_mul(stride)
        .saturating_add(size_of::<S::Floats>().div_ceil(4))
}
