//! Launching the kernels that decode packed weights, and that measure them for rounding.

use super::arguments::{Order, Scales};
use super::device::Device;
use super::driver::call::Address;
use super::driver::memory::{Allocation, Purpose};
use super::driver::ordering::Access;
use super::driver::stream::Stream;
use super::launch::Launch;
use super::parts::Run;
use super::span::Span;
use super::weights::Weights;
use crate::cuda_plan::layout::{Decoding, Operand, value_bytes};
use crate::gpu::layout::{ROTATION, decoded_on_host, packed_bytes};
use crate::{Element, Packed, Result};

/// The rows of a block of `measure_boosts`, a warp each.
const BOOST_ROWS: usize = 16;
/// Four of these bytes make a float that is larger than any boost.
const HUGE_BYTE: u8 = 0x7f;

fn order(weights: &Weights, decoding: Decoding, run: Run) -> Order {
    let half = if decoding.gated { weights.rows / 2 } else { 0 };
    Order {
        first_row: run.first_row as i32,
        for_gemm: 1,
        half: half as i32,
    }
}

/// The measurements of `weights`, which are null if it is not rounded.
pub fn scales_of(weights: &Weights) -> Scales {
    match weights.layout.scales {
        Some(scales) => Scales {
            boosts: weights.at(scales.boosts),
            rows: weights.at(scales.rows),
        },
        None => Scales { boosts: 0, rows: 0 },
    }
}

impl Device {
    /// A launch in which each warp takes a span of one row.
    fn by_spans(&self, run: Run, name: &'static str, cols: usize) -> Launch<'_> {
        let tiling = run.module.tiling;
        let launch = self.launch(run.module, name, run.rows().len().div_ceil(tiling.rows));
        launch.grid_y(cols.div_ceil(tiling.cols))
    }

    /// A new tensor's memory, holding the decoded `rows`.
    pub fn decode_rows(&self, rows: &Packed, element: Element) -> Result<Allocation> {
        if decoded_on_host(rows) {
            return self.upload_values(Purpose::Passing, &rows.decode()?, element);
        }
        rows.require_data()?;
        let parts = std::slice::from_ref(rows);
        let cols = rows.cols();
        let memory = self.allocate(rows.rows() * cols * value_bytes(element))?;
        let out = Span::padded(memory.address, rows.rows(), cols, element).argument();
        let packed = self.allocate(packed_bytes(parts))?;
        // SAFETY: the allocation has that size.
        unsafe { self.upload_parts(&self.context.main, parts, packed.address) }?;
        for run in self.runs(parts, packed.address) {
            let launch = self.by_spans(run, "decode", cols);
            // SAFETY: the part was just uploaded, and the tensor has its shape, in whole runs of eight.
            unsafe { launch.run(&[&run.part, &Order::default(), &out, &(cols as i32)]) }?;
        }
        Ok(memory)
    }

    /// Decodes `run`, with no adapter, into the aligned `out` of its shape.
    pub fn decode_run(&self, run: Run, out: Span) -> Result<()> {
        let cols = run.part.cols;
        let launch = self.by_spans(run, "decode", cols as usize);
        // SAFETY: a run is made only of parts that the main stream may read, and the rows of an aligned span may be
        // written up to a multiple of eight values, as the part's are.
        unsafe { launch.run(&[&run.part, &Order::default(), &out.argument(), &cols]) }
    }

    /// Finds the columns' boosts and then the rows' scales, on the main stream.
    ///
    /// # Safety
    /// The main stream must be free to read the parts at `packed`, and to write the measurements.
    pub unsafe fn measure(
        &self,
        weights: &Weights,
        packed: Address,
        decoding: Decoding,
    ) -> Result<()> {
        let Some(layout) = weights.layout.scales else {
            return Ok(());
        };
        let main = &self.context.main;
        let scales = scales_of(weights);
        let cuts = weights.at(layout.cuts);
        main.note(Access::Read, packed, 1);
        if weights.stored_convrot(decoding).is_some() {
            return self.for_each_run(weights, packed, |run| {
                let blocks = run.rows().len().div_ceil(run.module.tiling.threads);
                let launch = self.launch(run.module, "copy_scales", blocks);
                // SAFETY: the layout has a scale for each position.
                unsafe { launch.run(&[&run.part, &order(weights, decoding, run), &scales]) }
            });
        }
        // SAFETY: the layout has a cut and a boost for each padded column, and a scale for each position.
        unsafe {
            main.fill(
                scales.boosts,
                4 * weights.cols.next_multiple_of(ROTATION),
                HUGE_BYTE,
            )?;
            self.for_each_run(weights, packed, |run| {
                let launch = self.launch(
                    run.module,
                    "measure_boosts",
                    run.rows().len().div_ceil(BOOST_ROWS),
                );
                launch
                    .threads(32 * BOOST_ROWS)
                    .run(&[&run.part, &cuts, &scales])
            })?;
            let is_int8 = i32::from(decoding.operand == Operand::Int8);
            self.for_each_run(weights, packed, |run| {
                let launch = self.by_spans(run, "measure_rows", 1);
                launch.run(&[&run.part, &order(weights, decoding, run), &scales, &is_int8])
            })
        }
    }

    /// Decodes `weights`, whose parts lie at `packed`, into the right operand of a GEMM.
    ///
    /// # Safety
    /// `stream` must be free to read the parts and their measurements for this decoding, and to write
    /// `decoding.bytes(..)` at `out`. It must be the main stream if the weights have adapters.
    pub unsafe fn decode_matrix(
        &self,
        stream: &Stream,
        weights: &Weights,
        packed: Address,
        decoding: Decoding,
        out: Address,
    ) -> Result<()> {
        let cols = decoding.operand.padded_cols(weights.cols);
        let bf16_rows = Span::padded(out, decoding.rows(weights.rows), cols, Element::Activation);
        let scales = scales_of(weights);
        stream.note(Access::Read, packed, 1);
        stream.note(Access::Read, scales.boosts, 1);
        stream.note(Access::Write, out, 1);
        if decoding.operand == Operand::Bf16 && self.settings.is_turing() {
            // No row is decoded into the padding, and what was left there would set the matrix's absmax.
            // SAFETY: the caller vouches for these bytes.
            unsafe { stream.fill(out, decoding.bytes(weights.rows, weights.cols), 0) }?;
        }
        let has_stored_codes = weights.stored_convrot(decoding).is_some();
        self.for_each_run(weights, packed, |run| {
            let order = order(weights, decoding, run);
            let launch = |name| self.by_spans(run, name, cols).on(stream);
            let cols = cols as i32;
            // SAFETY: the caller vouches for the parts, their measurements and `out`.
            unsafe {
                match decoding.operand {
                    Operand::Bf16 => {
                        launch("decode").run(&[&run.part, &order, &bf16_rows.argument(), &cols])
                    }
                    Operand::F16 => {
                        launch("decode_f16").run(&[&run.part, &order, &scales, &out, &cols])
                    }
                    Operand::Int8 if has_stored_codes => {
                        launch("copy_codes").run(&[&run.part, &order, &out, &cols])
                    }
                    Operand::Int8 => {
                        launch("decode_int8").run(&[&run.part, &order, &scales, &out, &cols])
                    }
                }
            }
        })
    }
}
