//! The way in: each of the backend's operations, handed to its kernel.

use std::sync::Arc;

use super::adapters::Adapters;
use super::buffer::Buffer;
use super::device::Cpu;
use super::math::{activate, combine};
use super::remainder::KQuants;
use super::rows::{Rows, RowsMut, Store};
use super::simd::dispatch;
use super::views::vector;
use super::weights::{Adapted, Weights, decode_quickly, decode_row};
use super::{attention, boosts, conv, linear, norm};
use crate::backend::filter::Window;
use crate::backend::kernels::{ConvPass, Footprint, Kernels, Map, MatrixView, Operations};
use crate::backend::matrix::{Placement, Policy};
use crate::backend::update::Update;
use crate::memory::Meter;
use crate::{
    Adapter, Attention, Backend, Element, GroupNorm, Linear, Norm, Output, Packed, Result, Rope,
    SquaredLengths, View, ViewMut,
};

impl Backend for Cpu {
    fn name(&self) -> String {
        let set = self.instruction_set();
        match self.threads() {
            1 => format!("CPU ({set}, 1 thread)"),
            threads => format!("CPU ({set}, {threads} threads)"),
        }
    }
}

impl Kernels for Cpu {
    type Buffer = Buffer;
    type Weights = Weights;
    type ConvWeights = Buffer;
    type Transfer = Vec<f32>;

    fn meter(&self) -> &Arc<Meter> {
        &self.pool.meter
    }

    fn policy(&self) -> &Policy {
        &self.policy
    }

    fn policy_mut(&mut self) -> &mut Policy {
        &mut self.policy
    }

    fn footprint(&self) -> Arc<dyn Footprint> {
        Arc::new(self.machine)
    }

    fn allocate(&self, len: usize, _: Element) -> Result<Buffer> {
        self.pool.take(len)
    }

    fn send(&self, values: &[f32], _: Element) -> Result<Buffer> {
        self.pool.copy(values)
    }

    fn send_packed(&self, rows: &Packed, _: Element) -> Result<Buffer> {
        rows.require_data()?;
        let isa = self.machine.isa;
        let mut buffer = self.pool.take(rows.rows() * rows.cols())?;
        let out = RowsMut::dense(&mut buffer, rows.rows(), rows.cols());
        self.with_workers(|workers| {
            workers.each_row(out, |row, out, _| decode_row(isa, rows, row, 0, out))
        })?;
        Ok(buffer)
    }

    fn finish_transfer(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn load_weights(&self, parts: &[Packed], _: Placement) -> Result<Weights> {
        parts.iter().try_for_each(Packed::require_data)?;
        Ok(Weights::new(parts))
    }

    fn load_updates(&self, weights: &Weights, updates: &[Update]) -> Result<()> {
        // The old adapters are freed before the new ones are loaded.
        weights.set_adapters(Vec::new());
        weights.set_adapters(Adapters::load(&self.pool, updates)?);
        Ok(())
    }

    fn measure_lengths(
        &self,
        weights: &Packed,
        adapters: &[Adapter],
    ) -> Result<Option<SquaredLengths>> {
        self.sum_squares(weights, adapters).map(Some)
    }

    fn load_conv_weights(
        &self,
        _: &Window,
        values: &dyn Fn() -> Result<Vec<f32>>,
    ) -> Result<Buffer> {
        self.pool.copy(&values()?)
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn release_scratch(&self) -> Result<()> {
        self.free_scratch();
        Ok(())
    }
}

impl Operations<Self> for Cpu {
    fn start_transfer(&self, x: View<'_, Self>) -> Result<Vec<f32>> {
        let x = Rows::from(x);
        let mut values = Vec::with_capacity(x.count * x.cols);
        if x.cols > 0 {
            for row in 0..x.count {
                values.extend_from_slice(x.row(row));
            }
        }
        Ok(values)
    }

    fn run_map(&self, map: Map<'_, Self>, out: ViewMut<'_, Self>) -> Result<()> {
        let isa = self.machine.isa;
        let x = Rows::from(map.x);
        let times = map.times.map(Rows::from);
        let store = if map.residual {
            Store::Add
        } else {
            Store::Overwrite
        };
        let map_row = |row: usize, out: &mut [f32], _: &mut [f32]| {
            store.compute(isa, out, |first, results| {
                results.copy_from_slice(&x.row(row)[first..][..results.len()]);
                activate(isa, map.activation, results);
                dispatch!(isa, _ => match times {
                    Some(times) => combine(results, &times.row(row)[first..], |x, times| map.factor * x * times),
                    None => results.iter_mut().for_each(|x| *x *= map.factor),
                });
            });
        };
        self.with_workers(|workers| workers.each_row(out.into(), map_row))
    }

    fn run_linear(
        &self,
        x: View<'_, Self>,
        matrix: MatrixView<'_, Self>,
        fused: Linear<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        let adapted = matrix.weights.current();
        let shape = linear::Shape {
            tokens: x.rows(),
            element: x.element(),
            inputs: matrix.cols,
            outputs: matrix.rows,
            precision: matrix.precision,
            may_use_shorts: matrix.may_use_shorts,
            decodes_quickly: decode_quickly(
                self.machine.isa,
                &adapted.parts,
                adapted.adapters.iter().any(Adapters::has_products),
            ),
            k_quants: KQuants::of(
                &adapted.parts,
                adapted.adapters.iter().any(Adapters::amends),
            ),
            rank: adapted.rank(),
            normed: fused.norm.is_some(),
        };
        let plan = linear::Plan::new(self.machine, shape);
        let boosts = match plan.wants_boosts(&adapted) {
            true => self.boosts_of(&adapted)?,
            false => None,
        };
        let layer = linear::Layer {
            matrix: &adapted,
            boosts,
            lengths: match plan.wants_lengths(boosts) {
                true => self.lengths_of(&adapted)?,
                false => &[],
            },
            bias: matrix.bias.map(vector),
            fused,
        };
        self.with_scratch(plan.needs(), |workers, shared| {
            plan.run(workers, shared, x.into(), layer, out)
        })
    }

    fn run_norm(
        &self,
        x: View<'_, Self>,
        norm: Norm<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        self.with_workers(|workers| norm::rows(workers, x.into(), norm.into(), out))
    }

    fn run_rope(&self, x: ViewMut<'_, Self>, rope: Rope<'_, Self>) -> Result<()> {
        self.with_workers(|workers| norm::rope(workers, x.into(), rope))
    }

    fn run_attention(
        &self,
        qkv: [View<'_, Self>; 3],
        options: &Attention<'_, Self>,
        out: ViewMut<'_, Self>,
    ) -> Result<()> {
        let needs = attention::needs(self.machine.isa, options.head_size);
        self.with_scratch(needs, |workers, _| {
            attention::run(workers, qkv.map(Rows::from), options, out.into())
        })
    }

    fn run_conv(
        &self,
        x: View<'_, Self>,
        pass: ConvPass<'_, Self>,
        out: Output<'_, Self>,
    ) -> Result<()> {
        let needs = conv::needs(self.machine, pass.size, pass.window);
        self.with_scratch(needs, |workers, shared| {
            conv::run(workers, shared, x.into(), pass, out)
        })
    }

    fn run_group_norm(
        &self,
        x: View<'_, Self>,
        norm: GroupNorm<'_, Self>,
        out: ViewMut<'_, Self>,
    ) -> Result<()> {
        let needs = norm::group_needs(x.cols());
        self.with_scratch(needs, |workers, shared| {
            norm::groups(workers, shared, x.into(), norm, out.into())
        })
    }
}

impl Cpu {
    /// The boosts of the matrix of `parts` under `updates`, for a backend that leaves finding them to the host.
    #[cfg(feature = "wgpu")]
    pub(crate) fn find_boosts(
        &self,
        parts: &[Packed],
        updates: &[Update],
    ) -> Result<Option<Vec<f32>>> {
        let matrix = Adapted::new(parts, Adapters::load(&Arc::default(), updates)?);
        Ok(self.boosts_of(&matrix)?.map(Vec::from))
    }

    /// The boosts of `matrix`, which are found the first time that they are asked for.
    fn boosts_of<'a>(&self, matrix: &'a Adapted) -> Result<Option<&'a [f32]>> {
        if let Some(boosts) = matrix.boosts.get() {
            return Ok(boosts.as_deref());
        }
        let found = self.with_workers(|workers| boosts::find(workers, matrix))??;
        Ok(matrix.boosts.get_or_init(|| found).as_deref())
    }

    /// The same for the lengths of its rows.
    fn lengths_of<'a>(&self, matrix: &'a Adapted) -> Result<&'a [f32]> {
        if let Some(lengths) = matrix.lengths.get() {
            return Ok(lengths);
        }
        let boosts = self.boosts_of(matrix)?;
        let found = self.with_workers(|workers| boosts::row_lengths(workers, matrix, boosts))?;
        Ok(matrix.lengths.get_or_init(|| found))
    }
}
