//! A line of rows as they are stored, and the one layout that every format is first brought to.

use std::hint::black_box;

use crate::Format;
use crate::cpu::codes::{self, Codes, GROUP, GROUPS, Gathered, SUPERBLOCK};
use crate::cpu::simd::{Isa, LINE, Simd, Upcoming, dispatch, unrolled};
use crate::cpu::unpack;
use crate::format::bytes::blocks;
use crate::format::k_quant::{self, Q2_K, Q3_K, Q6_K};
use crate::format::legacy;

/// The values in a word.
pub const WORD: usize = 4;
/// The values that share a scale in every format.
pub const RUN: usize = 16;
const RUNS: usize = SUPERBLOCK / RUN;

// A superblock is *staged* as its codes, which have no sign, then its scales, then its minimums.
pub const SCALES_AT: usize = SUPERBLOCK / WORD;
pub const STAGED_WORDS: usize = SCALES_AT + 2 * RUNS;
pub type StagedRows = [[f32; STAGED_WORDS]; LINE];

/// Whole superblocks of a line of rows.
pub struct Coded<'a> {
    pub format: Format,
    pub rows: [&'a [u8]; LINE],
    /// From a row to the one that its lane is likely to hold next, in bytes.
    ahead: usize,
    stage: fn(Isa, &Coded<'_>, usize, &mut StagedRows) -> usize,
}

impl<'a> Coded<'a> {
    /// `None` for a format whose values are not `scale · code + min`. Its whole rows have
    /// `row_bytes`.
    pub fn new(format: Format, row_bytes: usize, row: impl Fn(usize) -> &'a [u8]) -> Option<Self> {
        let stage = match format {
            Format::Q4_0 => stage::<[legacy::Q4_0; GROUPS]>,
            Format::Q4_1 => stage::<[legacy::Q4_1; GROUPS]>,
            Format::Q5_0 => stage::<[legacy::Q5_0; GROUPS]>,
            Format::Q5_1 => stage::<[legacy::Q5_1; GROUPS]>,
            Format::Q8_0 => stage::<[legacy::Q8_0; GROUPS]>,
            Format::Q2_K => stage::<Q2_K>,
            Format::Q3_K => stage::<Q3_K>,
            Format::Q4_K => stage::<k_quant::Q4_K>,
            Format::Q5_K => stage::<k_quant::Q5_K>,
            Format::Q6_K => stage::<Q6_K>,
            _ => return None,
        };
        Some(Self {
            format,
            stage,
            rows: std::array::from_fn(row),
            ahead: LINE * row_bytes,
        })
    }

    /// Of each row.
    pub fn superblocks(&self) -> usize {
        self.rows[0].len() / self.superblock_bytes()
    }

    pub fn superblock_bytes(&self) -> usize {
        SUPERBLOCK / self.format.block_len() * self.format.block_bytes()
    }

    /// Stages superblock number `index` of each row, and returns the number of its scales.
    pub(super) fn stage(&self, isa: Isa, index: usize, staged: &mut StagedRows) -> usize {
        (self.stage)(isa, self, index, staged)
    }

    /// The same bytes of the line that is likely to come next.
    pub(super) fn next(&self) -> [Upcoming; LINE] {
        self.rows.map(|row| Upcoming::after(row, self.ahead))
    }
}

/// A superblock whose scales and minimums can be staged.
trait Scaled: Codes {
    const SCALES: usize;

    /// Writes the scales of each of `blocks`, and then its minimums, from [`SCALES_AT`] on.
    fn stage_factors<S: Simd>(simd: S, blocks: &[&Self; LINE], staged: &mut StagedRows);
}

fn stage<W: Scaled>(isa: Isa, coded: &Coded<'_>, index: usize, staged: &mut StagedRows) -> usize {
    let blocks = coded.rows.map(|row| &blocks::<W>(row)[index]);
    dispatch!(isa, simd => {
        stage_codes(simd.narrow(), &blocks, staged);
        W::stage_factors(simd, &blocks, staged);
    });
    W::SCALES
}

#[inline(always)]
fn stage_codes<S: Simd, W: Codes>(simd: S, blocks: &[&W; LINE], staged: &mut StagedRows) {
    let sign_bits = simd.splat(f32::from_ne_bytes([W::LOWEST.unsigned_abs(); WORD]));
    for (block, words) in blocks.iter().zip(staged) {
        unrolled!(group in 0 1 2 3 4 5 6 7 => for at in (0..GROUP).step_by(WORD * S::LANES) {
            let codes = simd.xor(block.codes(simd, group, at), sign_bits);
            simd.store(codes, &mut words[(group * GROUP + at) / WORD..]);
        });
    }
}

impl<W: codes::Superblock> Scaled for W {
    const SCALES: usize = GROUPS;

    #[inline(always)]
    fn stage_factors<S: Simd>(simd: S, blocks: &[&Self; LINE], staged: &mut StagedRows) {
        let simd = simd.narrow();
        // Two passes, as a vector cannot be loaded quickly from bytes that have just been stored.
        let mut gathered: [Gathered; LINE] = [[0; _]; LINE];
        for (block, gathered) in blocks.iter().zip(&mut gathered) {
            block.gather(gathered);
        }
        for ((block, gathered), words) in blocks.iter().zip(black_box(&gathered)).zip(staged) {
            for first in (0..GROUPS).step_by(S::Narrow::LANES) {
                let factors = block.factors(simd, gathered, first);
                simd.store(factors.scales, &mut words[SCALES_AT + first..]);
                let mins = match W::LOWEST {
                    0 => factors.mins,
                    lowest => simd.mul_add(factors.scales, simd.splat(lowest.into()), factors.mins),
                };
                simd.store(mins, &mut words[SCALES_AT + GROUPS + first..]);
            }
        }
    }
}

/// For a format with a scale for each run, whose codes are centred on `$centre` if it has one.
macro_rules! scaled_by_runs {
    ($format:ty, $centre:expr) => {
        impl Scaled for $format {
            const SCALES: usize = RUNS;

            #[inline(always)]
            fn stage_factors<S: Simd>(simd: S, blocks: &[&Self; LINE], staged: &mut StagedRows) {
                let centre: Option<f32> = $centre;
                for (block, words) in blocks.iter().zip(staged) {
                    let mut factors = unpack::Factors::ZERO;
                    unpack::Superblock::find_factors(*block, simd, &mut factors);
                    if let Some(centre) = centre {
                        factors.mins = factors.scales.map(|scale| -centre * scale);
                    }
                    words[SCALES_AT..][..RUNS].copy_from_slice(&factors.scales);
                    words[SCALES_AT + RUNS..].copy_from_slice(&factors.mins);
                }
            }
        }
    };
}

scaled_by_runs!(Q2_K, None);
scaled_by_runs!(Q3_K, Some(Q3_K::CENTRE.into()));
scaled_by_runs!(Q6_K, Some(Q6_K::CENTRE.into()));
