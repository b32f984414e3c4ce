//! K-quants as integers, units and offsets.

use std::mem::offset_of;
use std::ops::Range;

use bytemuck::Pod;

use crate::cpu::codes::{GROUP, GROUPS, SUPERBLOCK, Superblock};
use crate::cpu::columns::Columns;
use crate::cpu::gemm::Line;
use crate::cpu::lanes::Lanes;
use crate::cpu::math::inverse;
use crate::cpu::shorts;
use crate::cpu::simd::{Isa, LINE, STRAIGHT_ON, Simd, dispatch, fetch_ahead};
use crate::format::bytes::{blocks, bytes_at};
use crate::format::float::F16;
use crate::format::k_quant::{Q3_K, Q4_K, Q5_K, Q6_K, WithMins};
use crate::{Format, Packed};

/// Takes some superblocks and the centre of their codes, and writes their groups' offsets.
type WriteOffsets = fn(Isa, &[u8], f32, &mut [f32]);

/// How a format's weights become integers: `scale · (code - centre)`.
#[derive(Clone, Copy)]
struct Integers {
    centre: f32,
    /// The greatest magnitude of a group's integer scale.
    largest_scale: f32,
    /// Where a superblock has its unit, as an F16.
    unit_at: usize,
    /// `None` if they are all zero.
    offsets: Option<WriteOffsets>,
}

impl Integers {
    fn of(format: Format) -> Option<Self> {
        Some(match format {
            Format::Q3_K => Self {
                centre: Q3_K::CENTRE.into(),
                largest_scale: 32.0,
                unit_at: offset_of!(Q3_K, unit),
                offsets: None,
            },
            Format::Q4_K => Self {
                centre: 8.0,
                largest_scale: 63.0,
                unit_at: offset_of!(Q4_K, scale_unit),
                offsets: Some(write_offsets::<()>),
            },
            Format::Q5_K => Self {
                centre: 16.0,
                largest_scale: 63.0,
                unit_at: offset_of!(Q5_K, scale_unit),
                offsets: Some(write_offsets::<[u8; 32]>),
            },
            Format::Q6_K => Self {
                centre: Q6_K::CENTRE.into(),
                largest_scale: 128.0,
                unit_at: offset_of!(Q6_K, unit),
                offsets: None,
            },
            _ => return None,
        })
    }
}

/// What the method needs to know of a matrix.
#[derive(Clone, Copy)]
pub struct KQuants {
    /// The greatest magnitude that an integer can have.
    largest: f32,
    pub(super) has_offsets: bool,
}

impl KQuants {
    /// `None` unless all of `parts` are such, in whole lines of rows, and no adapter has `amended`
    /// their values.
    pub fn of(parts: &[Packed], amended: bool) -> Option<Self> {
        if amended {
            return None;
        }
        let mut all = Self {
            largest: 0.0,
            has_offsets: false,
        };
        for part in parts {
            // A gated layer takes its lines from each half.
            let is_whole = part.is_plain() && part.rows().is_multiple_of(2 * LINE);
            let integers = Integers::of(part.format()).filter(|_| is_whole)?;
            all.largest = all.largest.max(integers.largest_scale * integers.centre);
            all.has_offsets |= integers.offsets.is_some();
        }
        Some(all)
    }

    /// The values whose products are summed as integers, and so share a scale. Q6_K's integers are
    /// so large that a whole superblock would leave the inputs too few bits.
    pub(super) fn values_per_scale(self) -> usize {
        const HALF: usize = SUPERBLOCK / 2;
        const { assert!(shorts::SPAN / HALF <= shorts::MOST_SCALES) };
        // Integers of 10 bits and a sign leave the inputs about 13.
        if self.largest < 1024.0 {
            SUPERBLOCK
        } else {
            HALF
        }
    }

    /// The Euclidean length up to which that many inputs cannot overflow a sum, by the
    /// Cauchy-Schwarz inequality. Rounding adds at most half of `root` to it.
    pub(super) fn longest_input(self) -> f32 {
        let root = (self.values_per_scale() as f32).sqrt();
        i32::MAX as f32 / (root * self.largest) - root
    }
}

/// Fills a whole `line` with the integers of the values `span`, and with their units for scales.
pub fn fill_with_integers(
    mut line: Line<'_>,
    columns: &Columns<'_>,
    span: Range<usize>,
    values_per_scale: usize,
) {
    let isa = line.isa;
    let width = isa.panel();
    let coded = line.coded(columns, span).expect("`KQuants` are coded");
    let integers = Integers::of(coded.format).expect("`KQuants` are integers");
    let mut lanes = Lanes::new(isa, &coded, &mut line.staging);
    for index in 0..coded.superblocks() {
        let at = index * coded.superblock_bytes() + integers.unit_at;
        let halves = coded.rows.map(|row| F16(*bytes_at(row, at)));
        let mut units = [0.0; LINE];
        let mut inverses = [0.0; LINE];
        dispatch!(isa, _ => {
            lanes.centre_codes(index, integers.centre);
            for ((half, unit), factor) in halves.iter().zip(&mut units).zip(&mut inverses) {
                *unit = half.get();
                *factor = inverse(*unit);
            }
        });
        for start in (index * SUPERBLOCK..(index + 1) * SUPERBLOCK).step_by(values_per_scale) {
            line.scales[start / values_per_scale * width..][..LINE].copy_from_slice(&units);
            // Dividing by the unit errs by far less than a half, so rounding gives the very integer.
            let panel = &mut line.panel[start / 2 * width..];
            shorts::round_lanes(
                isa,
                &lanes,
                start..start + values_per_scale,
                &inverses,
                panel,
            );
        }
    }
}

/// Writes the offsets of column `col`, from group number `first` on.
pub fn decode_offsets(columns: &Columns<'_>, col: usize, first: usize, out: &mut [f32]) {
    let (format, bytes) = columns.stored(col, first * GROUP..(first + out.len()) * GROUP);
    let integers = Integers::of(format).expect("`KQuants` are integers");
    match integers.offsets {
        Some(write) => write(columns.isa, bytes, integers.centre, out),
        None => out.fill(0.0),
    }
}

fn write_offsets<FifthBits: Pod>(isa: Isa, bytes: &[u8], centre: f32, out: &mut [f32]) {
    let superblocks = blocks::<WithMins<FifthBits>>(bytes).iter();
    dispatch!(isa, simd => for (block, out) in superblocks.zip(out.chunks_exact_mut(GROUPS)) {
        // Only the start of a superblock is read, and the hardware does not foresee that.
        fetch_ahead(&bytemuck::bytes_of(block)[..1], STRAIGHT_ON.next_multiple_of(size_of_val(block)));
        group_offsets(simd.narrow(), block, centre, out);
    });
}

#[inline(always)]
fn group_offsets<S: Simd>(simd: S, block: &impl Superblock, centre: f32, out: &mut [f32]) {
    let mut gathered = [0; _];
    block.gather(&mut gathered);
    for first in (0..GROUPS).step_by(S::LANES) {
        let factors = block.factors(simd, &gathered, first);
        let offsets = simd.mul_add(factors.scales, simd.splat(centre), factors.mins);
        simd.store(offsets, &mut out[first..]);
    }
}
