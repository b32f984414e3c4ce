//! Transposing staged rows, and decoding them from there.

use bytemuck::cast_slice_mut;

use super::coded::{Coded, RUN, SCALES_AT, STAGED_WORDS, WORD};
use crate::cpu::codes::SUPERBLOCK;
use crate::cpu::math::combine;
use crate::cpu::simd::{Isa, LINE, Simd, Upcoming, unrolled};
use crate::cpu::tile::transpose;
use crate::cpu::workers::carve;

const STAGED_FLOATS: usize = LINE * STAGED_WORDS;

/// Transposed rows, from which any run of values can be decoded.
pub struct Lanes<'a> {
    superblocks: &'a mut [[[f32; LINE]; STAGED_WORDS]],
    /// How many scales a superblock has: 8 or 16.
    scales: usize,
    /// The stored bytes of the rows that are likely to be decoded next.
    next: [Upcoming; LINE],
    /// A stored superblock's size, counted in floats as [`Upcoming`] is.
    pace: usize,
}

impl<'a> Lanes<'a> {
    /// The floats of scratch for rows of `len` values, whether in one `Lanes` or shared among several.
    pub const fn scratch(len: usize) -> usize {
        (len / SUPERBLOCK + 1) * STAGED_FLOATS
    }

    /// Keeps the front of `scratch`, and borrows one more superblock's worth.
    pub fn new(isa: Isa, coded: &Coded<'_>, scratch: &mut &'a mut [f32]) -> Self {
        let words = carve(scratch, coded.superblocks() * STAGED_FLOATS);
        let staged = &mut scratch[..STAGED_FLOATS];
        let mut scales = 0;
        for (index, words) in words.chunks_exact_mut(STAGED_FLOATS).enumerate() {
            scales = coded.stage(isa, index, &mut cast_slice_mut(staged)[0]);
            let used = SCALES_AT + 2 * scales;
            transpose(isa, staged, STAGED_WORDS, used, words, LINE);
        }
        Self {
            superblocks: cast_slice_mut(words),
            scales,
            next: coded.next(),
            pace: coded.superblock_bytes().div_ceil(size_of::<f32>()),
        }
    }

    /// The values in a row.
    pub fn len(&self) -> usize {
        self.superblocks.len() * SUPERBLOCK
    }

    /// Its values from `start` on, which is a multiple of [`RUN`].
    pub fn starting_at(&self, start: usize) -> Operand<'_> {
        Operand { lanes: self, start }
    }

    /// Makes the values of superblock number `index` be `scale · (code - centre)`.
    #[inline(always)]
    pub fn centre_codes(&mut self, index: usize, centre: f32) {
        let (scales, mins) = self.superblocks[index][SCALES_AT..].split_at_mut(self.scales);
        combine(
            mins.as_flattened_mut(),
            scales.as_flattened(),
            |_, scale| -centre * scale,
        );
    }

    /// The sum of each row's squares.
    #[inline(always)]
    pub fn squared_lengths<S: Simd>(&self, simd: S) -> [f32; LINE] {
        let mut totals = [0.0; LINE];
        for lane in (0..LINE).step_by(S::LANES) {
            let mut sums = [simd.splat(0.0); WORD];
            for start in (0..self.len()).step_by(RUN) {
                let run = self.run(simd, start, lane);
                unrolled!(word in 0 1 2 3 => for (sum, value) in sums.iter_mut().zip(run.word(word)) {
                    *sum = simd.mul_add(value, value, *sum);
                });
            }
            let [a, b, c, d] = sums;
            simd.store(
                simd.add(simd.add(a, b), simd.add(c, d)),
                &mut totals[lane..],
            );
        }
        totals
    }

    /// The [`RUN`] values from `start` on, in the vector of rows from `lane` on.
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, start: usize, lane: usize) -> Run<'_, S> {
        let words = &self.superblocks[start / SUPERBLOCK];
        let start = start % SUPERBLOCK;
        let scale = SCALES_AT + start * self.scales / SUPERBLOCK;
        Run {
            simd,
            words: words[start / WORD..].first_chunk().expect("a run is whole"),
            lane,
            scale: simd.load(&words[scale][lane..]),
            min: simd.load(&words[scale + self.scales][lane..]),
        }
    }

    /// Each run fetches one superblock of the next line, row after row. All at once, they would
    /// wait for each other.
    #[inline(always)]
    fn fetch_next(&self, start: usize) {
        let run = start / RUN;
        let count = self.superblocks.len();
        let row = self.next[run / count];
        row.part(run % count * self.pace, self.pace).fetch_all();
        // A row need not start on a cache line, so its end may lie on one more.
        row.fetch(row.floats - 1);
    }
}

/// One operand of [`join`].
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    lanes: &'a Lanes<'a>,
    start: usize,
}

/// Some values of a vector of rows, under one scale.
#[derive(Clone, Copy)]
struct Run<'a, S: Simd> {
    simd: S,
    words: &'a [[f32; LINE]; RUN / WORD],
    lane: usize,
    scale: S::Floats,
    min: S::Floats,
}

impl<S: Simd> Run<'_, S> {
    /// The values in word number `index`.
    #[inline(always)]
    fn word(&self, index: usize) -> [S::Floats; WORD] {
        let simd = self.simd;
        let word = simd.load(&self.words[index][self.lane..]);
        let mut values = [word; WORD];
        unrolled!(byte in 0 1 2 => {
            // The code stays where it is, and its scale makes up for that.
            let code = simd.masked(word, 0xff << (8 * byte));
            let scale = simd.mul(self.scale, simd.splat(1.0 / (1 << (8 * byte)) as f32));
            values[byte] = simd.mul_add(code, scale, self.min);
        });
        let top_code = simd.convert_ints(simd.shift_right(word, 24));
        values[3] = simd.mul_add(top_code, self.scale, self.min);
        values
    }
}

/// Fills `len` rows of a line of `panel`. Each vector is `joined(its first lane, values)`, with the
/// next value of each of `operands`.
#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "constant bounds are what keeps the values in registers"
)]
pub fn join<S: Simd, const N: usize>(
    simd: S,
    operands: [Operand<'_>; N],
    len: usize,
    panel: &mut [f32],
    joined: impl Fn(usize, [S::Floats; N]) -> S::Floats,
) {
    for start in (0..len).step_by(RUN) {
        for operand in operands {
            operand.lanes.fetch_next(operand.start + start);
        }
        for lane in (0..LINE).step_by(S::LANES) {
            let mut runs = [operands[0].lanes.run(simd, operands[0].start + start, lane); N];
            for operand in 1..N {
                runs[operand] =
                    operands[operand]
                        .lanes
                        .run(simd, operands[operand].start + start, lane);
            }
            let out = &mut panel[start * S::PANEL + lane..][..(RUN - 1) * S::PANEL + S::LANES];
            unrolled!(word in 0 1 2 3 => {
                let mut values = [[simd.splat(0.0); N]; WORD];
                for operand in 0..N {
                    let own = runs[operand].word(word);
                    unrolled!(byte in 0 1 2 3 => values[byte][operand] = own[byte]);
                }
                unrolled!(byte in 0 1 2 3 => {
                    let row = WORD * word + byte;
                    simd.store(joined(lane, values[byte]), &mut out[row * S::PANEL..]);
                });
            });
        }
    }
}
