//! Attention by the online softmax (Milakov and Gimelshein, 2018), a block of keys at a time.
//!
//! Everything is computed transposed, with one query in each column of a panel: `scoresᵀ = k · qᵀ`,
//! then `outᵀ += vᵀ · scoresᵀ`. The softmax then runs down the columns with no sum across lanes,
//! and the scores come out of one matmul already in the layout that the next one reads.
//!
//! In `fast`, both matmuls take 16-bit integers. Their error is a tenth of BF16's, so they need no
//! rotation. Each channel of v has its own scale in each block of keys, so an outlier channel costs
//! the others nothing.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::device::Cpu;
use super::math::combine;
use super::rows::{Rows, RowsMut, SharedRows};
use super::shorts::{FULL_LENGTH, round_rows};
use super::simd::{Isa, LINE, dispatch, prefetch};
use super::softmax::{self, Columns, MAX_WEIGHT};
use super::tile::{Merge, ROWS, transpose};
use super::tile_column::TileColumn;
use super::workers::{Needs, Stop, Workers, carve};
use crate::Attention;

/// The keys in a block: whole tiles and whole lines.
const KEYS: usize = 96;
/// A multiple of every panel's width.
const WIDEST_PANEL: usize = 64;
/// The length that one channel of a block of values is scaled to as integers. Its weights are at
/// most `√KEYS · MAX_WEIGHT` long.
const VALUE_LENGTH: f32 = 13_000.0;
const _: () = assert!(
    (KEYS.isqrt() + 1) as f32 * MAX_WEIGHT * (VALUE_LENGTH + KEYS as f32) < i32::MAX as f32
);

/// The most queries in a task, which all share one preparation of the keys. With their sums they
/// take about 400 KB, and up to 700 KB where there is AVX-512 and so a larger L2 cache.
fn most_queries(isa: Isa, head_size: usize) -> usize {
    let (floats, queries) = match isa.panel() {
        LINE => (49_152, 384),
        _ => (73_728, 576),
    };
    (floats / head_size)
        .clamp(WIDEST_PANEL, queries)
        .next_multiple_of(WIDEST_PANEL)
}

/// The head size, with room for the last tile and the last line.
fn padded(head_size: usize) -> usize {
    head_size.next_multiple_of(ROWS).next_multiple_of(LINE)
}

/// A thread's scratch. With integers, each query, each key and each channel of the values has a
/// scale.
struct Scratch<T> {
    /// Panels of `[padded, panel]`, scaled so that the softmax takes powers of two.
    queries: T,
    query_scales: T,
    /// The weighted sums of values so far, laid out as the queries are.
    sums: T,
    /// Each query's highest score so far.
    maxima: T,
    /// Each query's sum of weights, relative to that of its highest score.
    totals: T,
    /// `[KEYS, padded]`. Copied because rows that are a power of two apart evict each other from
    /// the cache.
    keys: T,
    key_scales: T,
    /// `[padded, KEYS]`.
    values: T,
    value_scales: T,
    /// `[KEYS, panel]`.
    scores: T,
    /// [`LINE`] rows before or after a transposition.
    staging: T,
}

impl<T> Scratch<T> {
    /// Makes each part from its length in floats.
    fn new(isa: Isa, head_size: usize, mut part: impl FnMut(usize) -> T) -> Self {
        let size = padded(head_size);
        let queries = most_queries(isa, head_size);
        Self {
            queries: part(size * queries),
            query_scales: part(queries),
            sums: part(size * queries),
            maxima: part(queries),
            totals: part(queries),
            keys: part(KEYS * size),
            key_scales: part(KEYS),
            values: part(size * KEYS),
            value_scales: part(size),
            scores: part(KEYS * WIDEST_PANEL),
            staging: part(LINE * size),
        }
    }
}

pub fn needs(isa: Isa, head_size: usize) -> Needs {
    let mut private = 0;
    Scratch::new(isa, head_size, |len| private += len.next_multiple_of(LINE));
    Needs { private, shared: 0 }
}

/// Some queries of one head in one sequence. The ranges are rows of the operands.
struct Task {
    head: usize,
    queries: Range<usize>,
    all_queries: Range<usize>,
    keys: Range<usize>,
}

/// Cuts each head of each sequence into tasks of about equal length.
fn tasks(
    isa: Isa,
    sequences: &[(usize, usize)],
    heads: usize,
    head_size: usize,
) -> impl Iterator<Item = Task> {
    let mut query_rows = 0..0;
    let mut key_rows = 0..0;
    sequences.iter().flat_map(move |&(queries, keys)| {
        query_rows = query_rows.end..query_rows.end + queries;
        key_rows = key_rows.end..key_rows.end + keys;
        let all_queries = query_rows.clone();
        let keys = key_rows.clone();

        let fewest_tasks = queries.div_ceil(most_queries(isa, head_size));
        let length = queries
            .div_ceil(fewest_tasks)
            .next_multiple_of(WIDEST_PANEL);
        let per_head = queries.div_ceil(length);
        (0..heads * per_head).map(move |index| {
            let first = all_queries.start + index % per_head * length;
            Task {
                head: index / per_head,
                queries: first..all_queries.end.min(first + length),
                all_queries: all_queries.clone(),
                keys: keys.clone(),
            }
        })
    })
}

pub fn run(
    workers: &mut Workers<'_>,
    [q, k, v]: [Rows<'_>; 3],
    attention: &Attention<'_, Cpu>,
    out: RowsMut<'_>,
) {
    let isa = workers.machine.isa;
    let stop = workers.stop;
    let size = attention.head_size;
    // A mask could hide a whole block of keys, and leave its weights no maximum to be rounded
    // against.
    let masked = attention.causal || attention.bias.is_some();
    let ints = attention.may_use_shorts && isa.has_short_dot() && !masked;

    let out = SharedRows::new(out);
    let tasks = tasks(isa, &attention.sequences, q.cols / size, size);
    workers.run(tasks, |task, mut scratch| {
        let mut state = State {
            isa,
            ints,
            attention,
            task,
            size,
            padded: padded(size),
            panel: isa.panel(),
            scratch: Scratch::new(isa, size, |len| carve(&mut scratch, len)),
        };
        state.run([q, k, v], &out, stop);
    });
}

/// One task under way.
struct State<'a> {
    isa: Isa,
    /// Whether the operands are pairs of 16-bit integers rather than floats.
    ints: bool,
    attention: &'a Attention<'a, Cpu>,
    task: Task,
    size: usize,
    padded: usize,
    panel: usize,
    scratch: Scratch<&'a mut [f32]>,
}

impl State<'_> {
    fn run(&mut self, [q, k, v]: [Rows<'_>; 3], out: &SharedRows<'_>, stop: &Stop<'_>) {
        // The head's own keys and values: [visible, size].
        let task = &self.task;
        let count = task.queries.len();
        let visible = match self.attention.causal {
            true => task
                .keys
                .len()
                .min(task.queries.end - task.all_queries.start),
            false => task.keys.len(),
        };
        let key_head = task.head / (q.cols / k.cols);
        let [k, v] = [k, v].map(|all| Rows {
            count: visible,
            cols: self.size,
            ..all.skip(task.keys.start, key_head * self.size)
        });

        // A tile fetches as much of a later row as it reads of its own, which for integers is half.
        let rest = self.size - self.floats_for(self.size);
        let to_fetch = [k, v, k.skip(0, rest), v.skip(0, rest)];

        self.load_queries(q);
        for start in (0..visible).step_by(KEYS) {
            // With a video's keys, one task can take seconds.
            if stop.is_wanted() {
                return;
            }
            let block = start..visible.min(start + KEYS);
            self.load_keys(k, v, block.clone());
            for (index, first) in (0..count).step_by(self.panel).enumerate() {
                let queries = first..count.min(first + self.panel);
                let later = to_fetch[index % to_fetch.len()];
                self.score(queries.clone(), block.clone(), later);
                self.mask(queries.clone(), block.clone());
                self.add_values(queries, block.clone());
            }
        }
        self.store(out);
    }

    /// Where the column of the task's query number `query` starts, in `queries` and in `sums`.
    fn column(&self, query: usize) -> usize {
        query / self.panel * self.panel * self.padded + query % self.panel
    }

    /// The floats that hold a vector of `len` values.
    fn floats_for(&self, len: usize) -> usize {
        if self.ints { len.div_ceil(2) } else { len }
    }

    fn load_queries(&mut self, q: Rows<'_>) {
        let Self {
            isa,
            size,
            padded,
            panel,
            ..
        } = *self;
        let Task { head, queries, .. } = &self.task;
        let factor = self.attention.scale * LOG2_E;
        let row = |query: usize| {
            // The last query fills up the last line.
            let row = (queries.start + query).min(queries.end - 1);
            &q.row(row)[head * size..][..size]
        };
        let depth = self.floats_for(size);
        for first in (0..queries.len()).step_by(LINE) {
            let at = self.column(first);
            let scratch = &mut self.scratch;
            for (query, staged) in (first..).zip(scratch.staging.chunks_exact_mut(padded)) {
                prefetch(row(query + LINE));
                dispatch!(isa, _ => combine(staged, row(query), |_, value| value * factor));
            }
            if self.ints {
                let scales = &mut scratch.query_scales[first..][..LINE];
                round_rows(isa, FULL_LENGTH, scratch.staging, padded, size, scales);
            }
            transpose(
                isa,
                scratch.staging,
                padded,
                depth,
                &mut scratch.queries[at..],
                panel,
            );
        }
        self.scratch.maxima.fill(f32::NEG_INFINITY);
        self.scratch.totals.fill(0.0);
    }

    fn load_keys(&mut self, k: Rows<'_>, v: Rows<'_>, block: Range<usize>) {
        let Self {
            isa, size, padded, ..
        } = *self;
        let scratch = &mut self.scratch;
        for (index, key) in block.clone().enumerate() {
            scratch.keys[index * padded..][..size].copy_from_slice(k.row(key));
            scratch.staging[index % LINE * padded..][..size].copy_from_slice(v.row(key));
            if index % LINE == LINE - 1 || key + 1 == block.end {
                let to = &mut scratch.values[index / LINE * LINE..];
                transpose(isa, scratch.staging, padded, size, to, KEYS);
            }
        }
        if self.ints {
            let key_scales = &mut scratch.key_scales[..block.len()];
            round_rows(isa, FULL_LENGTH, scratch.keys, padded, size, key_scales);
            let value_scales = &mut scratch.value_scales[..size];
            round_rows(
                isa,
                VALUE_LENGTH,
                scratch.values,
                KEYS,
                block.len(),
                value_scales,
            );
        }
    }

    /// `scoresᵀ = k · qᵀ` for the loaded block of `keys` and one panel of `queries`. Meanwhile the
    /// next block of `later` is fetched from memory.
    fn score(&mut self, queries: Range<usize>, keys: Range<usize>, later: Rows<'_>) {
        let at = self.column(queries.start);
        let depth = self.floats_for(self.size);
        let scratch = &mut self.scratch;
        let tiles = TileColumn {
            inputs: Rows {
                values: scratch.keys,
                count: keys.len(),
                cols: depth,
                stride: self.padded,
            },
            upcoming: (keys.end < later.count).then(|| later.skip(keys.end, 0)),
            panel: &scratch.queries[at..],
            cols: queries.len(),
            sums: scratch.scores,
            merge: Merge::Overwrite,
        };
        match self.ints {
            true => tiles.multiply_shorts(
                self.isa,
                scratch.key_scales,
                &scratch.query_scales[queries.start..],
            ),
            false => tiles.multiply(self.isa),
        }
    }

    /// Adds the bias to the scores, and hides the keys that come after a query.
    fn mask(&mut self, queries: Range<usize>, keys: Range<usize>) {
        let Task {
            head, all_queries, ..
        } = &self.task;
        let scores = &mut *self.scratch.scores;
        // The position of the first of `queries` in its sequence.
        let first = self.task.queries.start - all_queries.start + queries.start;
        if let Some(bias) = self.attention.bias.map(Rows::from) {
            for col in 0..queries.len() {
                let bias = &bias.row(head * all_queries.len() + first + col)[keys.clone()];
                for (score, bias) in scores[col..].iter_mut().step_by(self.panel).zip(bias) {
                    // A masking bias such as `f32::MIN` would overflow, and this one gives the same
                    // weight of 0.
                    *score += bias.clamp(-3e4, f32::MAX) * LOG2_E;
                }
            }
        }
        if self.attention.causal {
            for (key, scores) in keys.zip(scores.chunks_exact_mut(self.panel)) {
                let earlier_queries = key.saturating_sub(first).min(self.panel);
                scores[..earlier_queries].fill(f32::NEG_INFINITY);
            }
        }
    }

    /// `sumsᵀ += vᵀ · softmax(scoresᵀ)`, where the earlier sums fade by as much as the highest
    /// score has risen.
    fn add_values(&mut self, queries: Range<usize>, keys: Range<usize>) {
        let isa = self.isa;
        let at = self.column(queries.start);
        let depth = self.floats_for(keys.len());
        let scratch = &mut self.scratch;

        // Scores become weights, in place.
        let mut fading = [0.0; WIDEST_PANEL];
        let mut weight_scales = [0.0; WIDEST_PANEL];
        let columns = Columns {
            maxima: &mut scratch.maxima[queries.start..],
            totals: &mut scratch.totals[queries.start..],
            fading: &mut fading[..queries.len().next_multiple_of(LINE)],
        };
        if self.ints {
            softmax::weigh_as_shorts(isa, scratch.scores, keys.len(), columns, &mut weight_scales);
        } else {
            softmax::weigh(isa, scratch.scores, keys.len(), columns);
        }

        let merge = if keys.start == 0 {
            Merge::Overwrite
        } else {
            Merge::Rescale(&fading)
        };
        let tiles = TileColumn {
            inputs: Rows {
                values: scratch.values,
                count: self.size,
                cols: depth,
                stride: KEYS,
            },
            upcoming: None,
            panel: scratch.scores,
            cols: queries.len(),
            sums: &mut scratch.sums[at..],
            merge,
        };
        match self.ints {
            true => tiles.multiply_shorts(isa, scratch.value_scales, &weight_scales),
            false => tiles.multiply(isa),
        }
    }

    /// Writes each query's sums, divided by the total of its weights.
    fn store(&mut self, out: &SharedRows<'_>) {
        let Self {
            isa,
            size,
            padded,
            panel,
            ..
        } = *self;
        let Task { head, queries, .. } = &self.task;
        let channels = head * size..(head + 1) * size;
        for first in (0..queries.len()).step_by(LINE) {
            let at = self.column(first);
            let scratch = &mut self.scratch;
            for channel in (0..size).step_by(LINE) {
                let from = &scratch.sums[at + channel * panel..];
                transpose(
                    isa,
                    from,
                    panel,
                    LINE,
                    &mut scratch.staging[channel..],
                    padded,
                );
            }
            for (query, sums) in (first..queries.len()).zip(scratch.staging.chunks_exact(padded)) {
                let row = queries.start + query;
                let factor = scratch.totals[query].recip();
                out.write(row, |out| {
                    let out = &mut out[channels.clone()];
                    dispatch!(isa, _ => combine(out, sums, |_, sum| sum * factor))
                });
                out.upcoming(row + LINE, channels.clone()).fetch_all();
            }
        }
    }
}
