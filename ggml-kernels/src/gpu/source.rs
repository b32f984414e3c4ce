//! Rows on their way to a GPU, which are written straight into the buffers that carry them.

use std::sync::LazyLock;
use std::thread;

use half::bf16;

use super::threads::joined;
use crate::Result;

/// One thread cannot read a mapping as fast as the bus takes it, so up to this many fill a buffer.
const FILLERS: usize = 8;
const BYTES_WORTH_A_THREAD: usize = 2 << 20;

#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub rows: usize,
    pub pitch: usize,
    /// Writes a run of whole rows, given the number of the first.
    pub fill: &'a (dyn Fn(usize, &mut [u8]) -> Result<()> + Sync),
}

impl Source<'_> {
    /// Plain threads share the work, not rayon's: callers hold locks that a stolen task could ask for again.
    pub fn fill_in_parallel(self, first_row: usize, bytes: &mut [u8]) -> Result<()> {
        static THREADS: LazyLock<usize> = LazyLock::new(|| {
            thread::available_parallelism()
                .map_or(1, usize::from)
                .min(FILLERS)
        });
        let Self { pitch, fill, .. } = self;
        let worth_a_thread = BYTES_WORTH_A_THREAD.div_ceil(pitch);
        let rows_each = (bytes.len() / pitch).div_ceil(*THREADS).max(worth_a_thread);
        let (own, rest) = bytes.split_at_mut(bytes.len().min(rows_each * pitch));
        thread::scope(|scope| {
            let pieces = (1..).zip(rest.chunks_mut(rows_each * pitch));
            let others: Vec<_> = pieces
                .map(|(i, piece)| scope.spawn(move || fill(first_row + i * rows_each, piece)))
                .collect();
            fill(first_row, own).and(others.into_iter().try_for_each(joined))
        })
    }
}

/// Writes `values` to the start of `bytes`.
pub fn write_f32(values: &[f32], bytes: &mut [u8]) {
    bytes[..4 * values.len()].copy_from_slice(bytemuck::cast_slice(values));
}

/// Writes `values` to the start of `bytes`, rounded.
pub fn write_bf16(values: &[f32], bytes: &mut [u8]) {
    for (to, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *to = bf16::from_f32(value).to_le_bytes();
    }
}
