//! Launching a dense matmul or convolution.

use super::arguments::{Epilogue, MmaGemm, Raster, WgmmaGemm, Window};
use super::device::Device;
use super::driver::call::Address;
use super::driver::memory::{Allocation, Purpose};
use super::driver::ordering::Access;
use super::driver::tensor_map::Boxed;
use super::launch::Launch;
use super::span::Span;
use super::upload::write_values;
use crate::cuda_plan::gemm::{GemmPlan, GemmShape, Patches, QUARTERS};
use crate::cuda_plan::layout::Operand;
use crate::gpu::layout::padded;
use crate::gpu::source::Source;
use crate::{Element, Result};

/// The left operand: aligned rows, which are tokens or pixels.
#[derive(Clone, Copy)]
pub struct Input {
    pub address: Address,
    pub rows: usize,
    /// A multiple of 16.
    pub row_bytes: usize,
    pub pitch: usize,
}

impl From<Span> for Input {
    fn from(aligned: Span) -> Self {
        Self {
            address: aligned.address,
            rows: aligned.rows,
            row_bytes: 2 * padded(aligned.cols),
            pitch: aligned.pitch(),
        }
    }
}

/// The right operand: rows in the order of `Epilogue` in `gemm.cuh`.
#[derive(Clone, Copy)]
pub struct Dense {
    pub address: Address,
    pub operand: Operand,
    /// A multiple of 32.
    pub rows: usize,
    /// Of one tap of a convolution, or of a whole row of a matrix.
    pub tap_bytes: usize,
}

impl Dense {
    /// What [`Device::upload_dense`] made of `rows` rows with `cols` values a tap.
    pub fn uploaded(memory: &Allocation, rows: usize, cols: usize) -> Self {
        Self {
            address: memory.address,
            operand: Operand::Bf16,
            rows: rows.next_multiple_of(32),
            tap_bytes: Operand::Bf16.pitch(cols),
        }
    }
}

/// `out = epilogue(windows of x · weightsᵀ)`.
pub struct Gemm {
    pub x: Input,
    pub weights: Dense,
    pub window: Window,
    pub is_conv: bool,
    pub epilogue: Epilogue,
}

impl Gemm {
    /// A plain matmul into the aligned `out`.
    pub fn matmul(x: Input, weights: Dense, out: Span) -> Self {
        let window = Window {
            height: 1,
            width: x.rows as i32,
            grid_height: 1,
            grid_width: x.rows as i32,
            side: 1,
            stride: 1,
            pad_y: 0,
            pad_x: 0,
            tap_bytes: weights.tap_bytes as i32,
        };
        let epilogue = Epilogue {
            out: out.address,
            out_stride: out.stride as i64,
            cols: padded(out.cols) as i32,
            ..Epilogue::default()
        };
        Self {
            x,
            weights,
            window,
            is_conv: false,
            epilogue,
        }
    }

    fn taps(&self) -> usize {
        (self.window.side * self.window.side) as usize
    }

    fn shape(&self) -> GemmShape {
        GemmShape {
            operand: self.weights.operand,
            width: self.window.grid_width as usize,
            height: self.window.grid_height as usize,
            weight_rows: self.weights.rows,
            row_bytes: self.taps() * self.weights.tap_bytes,
            is_conv: self.is_conv,
            strided: self.window.stride > 1,
        }
    }

    fn multiply_adds(&self) -> f64 {
        let shape = self.shape();
        let depth = self.taps() * self.x.row_bytes / shape.operand.value_bytes();
        (shape.width * shape.height) as f64 * (shape.weight_rows * depth) as f64
    }

    /// Both operands, if they are BF16.
    fn spans(&self) -> [Span; 2] {
        let x = Span {
            stride: self.x.pitch / 2,
            ..Span::padded(
                self.x.address,
                self.x.rows,
                self.x.row_bytes / 2,
                Element::Activation,
            )
        };
        let weight_cols = self.shape().row_bytes / 2;
        [
            x,
            Span::padded(
                self.weights.address,
                self.weights.rows,
                weight_cols,
                Element::Activation,
            ),
        ]
    }
}

/// The output column whose weights the GEMMs expect in row `at`: the inverse of `Order` in `packed.cu`.
fn column_at(at: usize) -> usize {
    let run_start = at / 32 * 32;
    let owner_lane = at % 8 / 2;
    let pair = at / 8 % 4;
    run_start + owner_lane * 8 + pair * 2 + at % 2
}

fn raster(plan: &GemmPlan) -> Raster {
    Raster {
        row_tiles: plan.row_tiles as i32,
        col_tiles: plan.col_tiles as i32,
        group_cols: plan.group_cols as i32,
        whole_tiles: plan.whole_tiles as i32,
    }
}

impl Device {
    /// Uploads `values`, each row of which is `taps` runs of `cols`, as a [`Dense`] operand in BF16.
    pub fn upload_dense(&self, values: &[f32], taps: usize, cols: usize) -> Result<Allocation> {
        let rows = values.len() / (taps * cols);
        let tap_bytes = Operand::Bf16.pitch(cols);
        let fill = |first_row: usize, bytes: &mut [u8]| {
            bytes.fill(0);
            for (i, tap) in bytes.chunks_exact_mut(tap_bytes).enumerate() {
                let row = column_at(first_row + i / taps);
                if row < rows {
                    let start = (row * taps + i % taps) * cols;
                    write_values(&values[start..start + cols], Element::Activation, tap);
                }
            }
            Ok(())
        };
        self.upload(
            Purpose::Lasting,
            Source {
                rows: rows.next_multiple_of(32),
                pitch: taps * tap_bytes,
                fill: &fill,
            },
        )
    }

    /// # Safety
    /// The addresses in `gemm` must be those of live memory of the stated shapes, aligned to 16 bytes.
    pub unsafe fn multiply(&self, gemm: &Gemm) -> Result<()> {
        self.context
            .main
            .note(Access::Read, gemm.weights.address, 1);
        let plan = GemmPlan::new(&self.settings, gemm.shape());
        let launch = self
            .launch(plan.module, "gemm", plan.blocks)
            .multiply_adds(gemm.multiply_adds());
        // SAFETY: the caller vouches for the operands.
        unsafe {
            match plan.patches {
                Some(patches) => run_wgmma(launch, gemm, &plan, patches),
                None => self.run_mma(launch, gemm, &plan),
            }
        }
    }

    unsafe fn run_mma(&self, launch: Launch<'_>, gemm: &Gemm, plan: &GemmPlan) -> Result<()> {
        let is_bf16 = gemm.weights.operand == Operand::Bf16;
        let absmax = self.allocate_if_any(if is_bf16 {
            self.settings.absmax_bytes()
        } else {
            0
        })?;
        if let Some(absmax) = &absmax {
            // SAFETY: the scratch has room for two values.
            unsafe { self.find_absmax(&gemm.spans(), absmax.address) }?;
        }
        let argument = MmaGemm {
            x: gemm.x.address,
            weights: gemm.weights.address,
            absmax: absmax.as_ref().map_or(0, |absmax| absmax.address),
            x_pitch: gemm.x.pitch as i64,
            x_bytes: gemm.x.row_bytes as i32,
            weight_rows: gemm.weights.rows as i32,
            window: gemm.window,
            raster: raster(plan),
            epilogue: gemm.epilogue,
        };
        // SAFETY: the caller of `multiply` vouches for the operands, and the kernel stays within their shapes.
        unsafe { launch.run(&[&argument]) }
    }
}

unsafe fn run_wgmma(
    launch: Launch<'_>,
    gemm: &Gemm,
    plan: &GemmPlan,
    patches: Patches,
) -> Result<()> {
    let x = Boxed {
        address: gemm.x.address,
        row_bytes: gemm.x.row_bytes,
        width: gemm.window.width as usize,
        height: gemm.window.height as usize,
        pitch: gemm.x.pitch,
        // Each block of a pair loads half of the patch.
        box_width: patches.width / patches.cluster,
        box_height: patches.height,
    };
    let pitch = gemm.shape().row_bytes;
    let weights_in = |box_rows| {
        Boxed::matrix(
            gemm.weights.address,
            gemm.weights.rows,
            pitch,
            pitch,
            box_rows,
        )
    };
    let tile_cols = plan.module.tiling.cols;
    let x = x.encode()?;
    let weights = weights_in(tile_cols).encode()?;
    let quarters = weights_in(tile_cols / QUARTERS).encode()?;
    let argument = WgmmaGemm {
        window: gemm.window,
        raster: raster(plan),
        patch_shift: patches.width.ilog2() as i32,
        patches_across: patches.across as i32,
        cluster: patches.cluster as i32,
        epilogue: gemm.epilogue,
    };
    // SAFETY: the caller of `multiply` vouches for the operands, and TMA clips every load to their shapes.
    unsafe {
        launch
            .cluster(patches.cluster)
            .run(&[&argument, &x, &weights, &quarters])
    }
}
