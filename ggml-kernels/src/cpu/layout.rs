//! How a tile wants its operands laid out, which for integers depends on the instruction.

#[cfg(target_arch = "aarch64")]
use super::pair_tile;
#[cfg(target_arch = "aarch64")]
use super::simd::I8mm;
use super::simd::Isa;
use super::tile::{IntTile, ROWS, transpose};

#[derive(Clone, Copy)]
pub enum Layout {
    /// Each column of weights has a lane of its own, and the inputs stay where they are. See
    /// [`tile`](super::tile).
    Transposed(Isa),
    /// See [`pair_tile`].
    #[cfg(target_arch = "aarch64")]
    Pairs(I8mm),
}

impl Layout {
    /// For 8-bit integers.
    pub fn of_codes(isa: Isa) -> Self {
        match isa {
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_, _, Some(i8mm)) => Self::Pairs(i8mm),
            _ => Self::Transposed(isa),
        }
    }

    /// Moves `len` floats of each of a line of `staged` columns, `stride` apart, into `panel`.
    pub fn fill_panel(self, staged: &[f32], stride: usize, len: usize, panel: &mut [f32]) {
        match self {
            Self::Transposed(isa) => transpose(isa, staged, stride, len, panel, isa.panel()),
            #[cfg(target_arch = "aarch64")]
            Self::Pairs(i8mm) => pair_tile::pair_weights(i8mm, staged, stride, len, panel),
        }
    }

    /// A tile's `inputs`, in `spare` if they have to move.
    #[cfg_attr(not(target_arch = "aarch64"), allow(unused_variables))]
    #[inline(always)]
    pub fn arrange<'a>(self, inputs: [&'a [f32]; ROWS], spare: &'a mut [f32]) -> [&'a [f32]; ROWS] {
        match self {
            Self::Transposed(_) => inputs,
            #[cfg(target_arch = "aarch64")]
            Self::Pairs(i8mm) => pair_tile::pair_inputs(i8mm, inputs, spare),
        }
    }

    #[inline(always)]
    pub fn multiply_codes(self, tile: IntTile<'_, '_>) {
        match self {
            Self::Transposed(isa) => isa.run(tile),
            #[cfg(target_arch = "aarch64")]
            Self::Pairs(i8mm) => pair_tile::multiply(i8mm, tile),
        }
    }
}
