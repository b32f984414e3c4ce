//! A backend under test, and how operands reach it and results are judged.

use std::fmt::Debug;

use ggml_kernels::{Backend, Cpu, Element, InstructionSet, Packed, Tensor, View, ViewMut};

use crate::grid::Grid;

pub struct Subject<B> {
    pub backend: B,
    pub name: String,
    /// The error allowed in a value, as a share of its own magnitude plus the result's root mean square.
    pub tolerance: f64,
    /// The columns on each side of an operand. It sets the alignment of views.
    pub margin: usize,
}

/// The root-mean-square error allowed in a matmul of 8-bit integers, as a share of the result's.
const FAST_TOLERANCE: f64 = 0.02;

/// One for each instruction set, with a different number of threads each.
pub fn cpus() -> Vec<Subject<Cpu>> {
    let subject = |(threads, set)| {
        let backend = Cpu::with_instruction_set(threads, set).unwrap();
        Subject {
            name: format!("{backend:?}"),
            backend,
            tolerance: 1e-5,
            margin: 3,
        }
    };
    (1..)
        .zip(InstructionSet::available())
        .map(subject)
        .collect()
}

/// What a GPU stored in the `folder` of its options.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub fn only_file(folder: &std::path::Path) -> std::path::PathBuf {
    let files: Vec<_> = std::fs::read_dir(folder)
        .unwrap()
        .map(|file| file.unwrap().path())
        .collect();
    assert_eq!(files.len(), 1, "{files:?}");
    files[0].clone()
}

/// What was `opened`, or `None` after saying why the test is skipped.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn unless_absent<B>(opened: ggml_kernels::Result<B>) -> Option<B> {
    use ggml_kernels::Error::{NoDevice, UnsupportedDevice};
    use std::io::Write;

    match opened {
        Err(why @ (NoDevice(_) | UnsupportedDevice(_))) => {
            let thread = std::thread::current();
            let test = thread.name().unwrap_or("a test");
            // The test harness hides `eprintln!`, but not a direct write.
            let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
            None
        }
        opened => Some(opened.unwrap()),
    }
}

/// The GPU with `GGDIT_CUDA` and then `settings`, or `None` after saying why the test is skipped.
#[cfg(feature = "cuda")]
pub fn gpu(settings: &str, margin: usize) -> Option<Subject<ggml_kernels::Cuda>> {
    // A kernel that fails must fail the test, not be replaced.
    let from_outside = std::env::var("GGDIT_CUDA").unwrap_or_default();
    let all_settings = format!("check=0,{from_outside},{settings}");
    let backend = unless_absent(ggml_kernels::Cuda::with_settings(0, &all_settings))?;
    Some(Subject {
        name: format!("{backend:?} {settings}"),
        backend,
        // A value passes through up to five roundings to BF16, of at most 2⁻⁸ each.
        tolerance: 0.02,
        margin,
    })
}

/// The best adapter in F32 and int8, with `GGDIT_WGPU` and then `settings`. It is `None` after saying why the test is
/// skipped.
#[cfg(feature = "wgpu")]
pub fn adapter(settings: &str, margin: usize) -> Option<Subject<ggml_kernels::Wgpu>> {
    let from_outside = std::env::var("GGDIT_WGPU").unwrap_or_default();
    let all_settings =
        format!("check=0,matmul=f32,attention=f32,fast=int8,{from_outside},{settings}");
    let backend = unless_absent(ggml_kernels::Wgpu::with_settings(0, &all_settings))?;
    Some(Subject {
        name: format!("{backend:?} {settings}"),
        backend,
        // Vulkan lets `exp(x)` be off by 3 + 2|x| units in the last place.
        tolerance: 3e-5,
        margin,
    })
}

/// As [`adapter`], on cooperative matrices. It is also `None` if the adapter has none.
#[cfg(feature = "wgpu")]
pub fn cooperative_adapter(settings: &str) -> Option<Subject<ggml_kernels::Wgpu>> {
    let info = ggml_kernels::Wgpu::describe(0).ok()?;
    info.abilities
        .contains(&"cooperative matrices")
        .then_some(())?;
    Some(Subject {
        // Both operands are rounded to F16, by at most 2⁻¹¹ each, and a softmax or a gate magnifies that.
        tolerance: 0.005,
        ..adapter(
            &format!("matmul=f16,attention=f16,fast=exact,{settings}"),
            4,
        )?
    })
}

/// The usual kernels on aligned views; the plainest on misaligned ones, in many panels and submissions; and those on
/// cooperative matrices.
#[cfg(feature = "wgpu")]
pub fn adapters() -> Vec<Subject<ggml_kernels::Wgpu>> {
    const PLAINEST: &str =
        "subgroups=0,tile.f32=64x64x4,tile.int8=64x64x4,queries=2,tally=1,panel=64,submit=0.002";
    let Some(usual) = adapter("", 4) else {
        return Vec::new();
    };
    let others = [adapter(PLAINEST, 3), cooperative_adapter("")];
    std::iter::once(usual)
        .chain(others.into_iter().flatten())
        .collect()
}

/// The GPU's own kernels on aligned views, and the BF16 `mma.sync` kernels on misaligned ones.
#[cfg(feature = "cuda")]
pub fn gpus() -> Vec<Subject<ggml_kernels::Cuda>> {
    [("", 8), ("kernels=mma,sums=f32", 3)]
        .into_iter()
        .map_while(|(settings, margin)| gpu(settings, margin))
        .collect()
}

/// A rectangle inside a larger tensor that is otherwise NaN, which spoils any result that reads it.
pub struct Framed<B: Backend> {
    tensor: Tensor<B>,
    margin: usize,
}

impl<B: Backend> Framed<B> {
    pub fn view(&self) -> View<'_, B> {
        self.tensor
            .slice_rows(1..self.tensor.rows() - 1)
            .slice_cols(self.margin..self.tensor.cols() - self.margin)
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, B> {
        let rows = self.tensor.rows();
        let cols = self.tensor.cols();
        self.tensor
            .slice_rows_mut(1..rows - 1)
            .slice_cols(self.margin..cols - self.margin)
    }
}

impl<B: Backend> Subject<B> {
    pub fn upload(&self, grid: &Grid, element: Element) -> Tensor<B> {
        self.backend
            .upload(&grid.floats(), grid.rows, grid.cols, element)
            .unwrap()
    }

    /// The values that the backend keeps of `parts`, which are in a form that no GPU decodes.
    pub fn transcoded(&self, parts: &[Packed]) -> Grid {
        let is_a_gpu = !self.backend.name().starts_with("CPU");
        Grid::decoded(parts).map(|value, _, _| match is_a_gpu {
            true => half::bf16::from_f32(value as f32).to_f64(),
            false => value,
        })
    }

    pub fn framed(&self, grid: &Grid) -> Framed<B> {
        self.framed_as(grid, Element::Activation)
    }

    pub fn framed_as(&self, grid: &Grid, element: Element) -> Framed<B> {
        let margin = self.margin;
        let whole = Grid::from_fn(grid.rows + 2, grid.cols + 2 * margin, |row, col| {
            let row = row.wrapping_sub(1);
            let col = col.wrapping_sub(margin);
            if row < grid.rows && col < grid.cols {
                grid.at(row, col)
            } else {
                f64::NAN
            }
        });
        Framed {
            tensor: self.upload(&whole, element),
            margin,
        }
    }

    /// An output that starts as NaN throughout, so that a kernel can neither skip nor read it.
    pub fn blank(&self, rows: usize, cols: usize) -> Framed<B> {
        self.framed(&Grid::from_fn(rows, cols, |_, _| f64::NAN))
    }

    #[track_caller]
    pub fn check<'a>(&self, case: impl Debug, found: impl Into<View<'a, B>>, expected: &Grid) {
        let found = self.download(found.into(), expected);
        let typical = root_mean_square(expected.values.iter().copied());
        for (index, (&found, &wanted)) in found.iter().zip(&expected.values).enumerate() {
            let close =
                (f64::from(found) - wanted).abs() <= self.tolerance * (wanted.abs() + typical);
            let row = index / expected.cols;
            let col = index % expected.cols;
            assert!(
                close,
                "{}, {case:?}: [{row}, {col}] is {found}, not {wanted}",
                self.name
            );
        }
    }

    /// As [`Self::check`], and that nothing was written to the frame.
    #[track_caller]
    pub fn check_framed(&self, case: impl Debug, found: &Framed<B>, expected: &Grid) {
        self.check(&case, found.view(), expected);
        let numbers = self
            .backend
            .download(&found.tensor)
            .unwrap()
            .into_iter()
            .filter(|value| !value.is_nan());
        assert_eq!(
            numbers.count(),
            expected.values.len(),
            "{}, {case:?}: wrote outside the output",
            self.name
        );
    }

    /// Judges a matmul of 8-bit integers as a whole, and each value loosely.
    #[track_caller]
    pub fn check_fast<'a>(&self, case: impl Debug, found: impl Into<View<'a, B>>, expected: &Grid) {
        let found = found.into();
        let errors = self
            .download(found, expected)
            .into_iter()
            .zip(&expected.values)
            .map(|(a, b)| f64::from(a) - b);
        let error = root_mean_square(errors) / root_mean_square(expected.values.iter().copied());
        assert!(
            error < FAST_TOLERANCE,
            "{}, {case:?}: the error is {error}",
            self.name
        );
        let loose = Self {
            backend: self.backend.clone(),
            name: self.name.clone(),
            tolerance: 0.25,
            margin: 0,
        };
        loose.check(case, found, expected);
    }

    #[track_caller]
    fn download(&self, found: View<'_, B>, expected: &Grid) -> Vec<f32> {
        assert_eq!((found.rows(), found.cols()), (expected.rows, expected.cols));
        self.backend.download(found).unwrap()
    }
}

fn root_mean_square(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(|value| value * value).sum::<f64>() / count).sqrt()
}
