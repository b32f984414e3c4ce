//! What the CPU does only at large sizes: matmuls by Strassen's method, and convolutions by
//! Winograd's.
//!
//! The large operands repeat a few rows, so that the reference stays small.

use ggml_kernels::{
    Activation, Adapter, Backend, Conv, Cpu, Element, Format, Linear, Norm, Output, Result, Role,
    Tensor,
};

use crate::grid::{Grid, Random};
use crate::linear::gated;
use crate::subject::{Subject, cpus};

/// No token, and no row of weights, is paired with one of its own copies.
const DISTINCT_TOKENS: usize = 7;
const DISTINCT_ROWS: usize = 46;
const COPIES: usize = 45;
const OUTPUTS: usize = COPIES * DISTINCT_ROWS;
/// The last 256 are left over from the quarters.
const INPUTS: usize = 2304;

fn repeated(grid: &Grid, rows: usize, cols: usize) -> Grid {
    Grid::from_fn(rows, cols, |row, col| {
        grid.at(row % grid.rows, col % grid.cols)
    })
}

fn fastest_cpu() -> Subject<Cpu> {
    cpus().pop().unwrap()
}

/// Each result is judged at its own scale, so an outlier may not spoil any other.
#[test]
fn outlier_tokens_channels_and_outputs_cost_a_matmul_nothing() {
    const TOKENS: usize = 515;
    let token_scale = |token| [1.0, 4096.0, 1.0, 1.0, 1.0 / 4096.0, 1.0, 1.0][token];
    let channel_scale = |channel| if channel % 700 == 3 { 4096.0 } else { 1.0 };
    let row_scale = |row| if row % 20 == 1 { 4096.0 } else { 1.0 };

    let mut random = Random(1);
    let x = random.grid(DISTINCT_TOKENS, INPUTS, 1.0);
    let weights = random.grid(DISTINCT_ROWS, INPUTS, 1.0);
    let expected = repeated(&x.times(&weights), TOKENS, OUTPUTS);
    let x = x.map(|x, row, col| x * token_scale(row) * channel_scale(col));
    let x = repeated(&x, TOKENS, INPUTS);
    let weights = weights.map(|weight, row, col| weight * row_scale(row) / channel_scale(col));
    let parts = vec![weights.packed(Format::BF16); COPIES];

    for subject in cpus() {
        let cpu = &subject.backend;
        let matrix = cpu.matrix(&parts, None, Role::Block).unwrap();
        let input = subject.upload(&x, Element::Activation);
        let found = cpu.linear(&input, &matrix, Linear::plain()).unwrap();
        let found = cpu.download(&found).unwrap();
        let unscaled = expected.map(|_, token, row| {
            let scale = token_scale(token % DISTINCT_TOKENS) * row_scale(row % DISTINCT_ROWS);
            f64::from(found[token * OUTPUTS + row]) / scale
        });
        subject.check((), &subject.upload(&unscaled, Element::F32), &expected);
    }
}

/// Whole lines of rows are decoded in lanes, those of both terms of a sum at once.
#[test]
fn quarters_of_quantized_weights() {
    const TOKENS: usize = 512;
    let mut random = Random(6);
    let x = random.grid(DISTINCT_TOKENS, INPUTS, 1.0);
    let parts = vec![random.weights(Format::Q8_0, 96, INPUTS); 23];
    let expected = x.times(&Grid::decoded(&parts[..1]));
    let expected = repeated(&expected, TOKENS, 23 * 96);
    for subject in cpus() {
        let cpu = &subject.backend;
        let matrix = cpu.matrix(&parts, None, Role::Block).unwrap();
        let input = subject.upload(&repeated(&x, TOKENS, INPUTS), Element::Activation);
        let found = cpu.linear(&input, &matrix, Linear::plain()).unwrap();
        subject.check((), &found, &expected);
    }
}

#[test]
fn zeros_and_not_a_number_stay_in_their_own_results() {
    const TOKENS: usize = 512;
    let subject = fastest_cpu();
    let cpu = &subject.backend;
    let mut random = Random(2);
    let x = random.grid(DISTINCT_TOKENS, INPUTS, 1.0);
    let x = repeated(&x, TOKENS, INPUTS).map(|x, row, col| match (row, col) {
        (10, 100) => f64::NAN,
        (21, _) => 0.0,
        // Its squares overflow.
        (30, _) => x * 1e25,
        _ => x,
    });
    let weights = random.grid(DISTINCT_ROWS, INPUTS, 1.0);
    let weights = weights.map(|weight, row, _| if row == 5 { 0.0 } else { weight });
    let parts = vec![weights.packed(Format::Q8_0); COPIES];
    let matrix = cpu.matrix(&parts, None, Role::Block).unwrap();

    let input = subject.upload(&x, Element::Activation);
    let found = cpu.linear(&input, &matrix, Linear::plain()).unwrap();
    for (index, value) in cpu.download(&found).unwrap().into_iter().enumerate() {
        let token = index / OUTPUTS;
        let is_right = match (token, index % DISTINCT_ROWS) {
            (10, _) => value.is_nan(),
            (21, _) | (_, 5) => value == 0.0,
            _ => value.is_normal(),
        };
        assert!(is_right, "value {index} is {value}");
    }
}

/// With a norm, a bias, a LoRA, a gate and a residual, on more tokens than are taken at once.
#[test]
fn a_matmul_with_everything_fused() {
    const TOKENS: usize = 1157;
    let subject = fastest_cpu();
    let cpu = &subject.backend;
    let mut random = Random(3);
    let x = random.grid(DISTINCT_TOKENS, 2048, 3.0);
    let parts = vec![random.weights(Format::Q4_K, DISTINCT_ROWS, 2048); COPIES];
    let bias = random.grid(1, OUTPUTS, 0.5);
    let up = random.grid(100, 4, 0.5);
    let down = random.grid(4, 2048, 0.02);
    let old = random.grid(DISTINCT_TOKENS, OUTPUTS / 2, 0.25);

    let normalized = x.normalized(false, 1e-5);
    let product = normalized.times(&Grid::decoded(&parts[..1]));
    let adapted = normalized.times(&down).times(&up);
    let y = repeated(&product, DISTINCT_TOKENS, OUTPUTS).map(|y, row, col| match col {
        1000..1100 => y + bias.at(0, col) + adapted.at(row, col - 1000),
        _ => y + bias.at(0, col),
    });
    let expected = gated(&y, Activation::Silu).map(|y, row, col| y + old.at(row, col));

    let bias = subject.upload(&bias, Element::F32);
    let matrix = cpu.matrix(&parts, Some(bias), Role::Block).unwrap();
    let lora = Adapter::low_rank(1000, 1.0, up.packed(Format::F32), down.packed(Format::F32));
    cpu.adapt(&matrix, &[lora.unwrap()]).unwrap();
    let input = subject.framed(&repeated(&x, TOKENS, x.cols));
    let mut stream = subject.framed(&repeated(&old, TOKENS, old.cols));
    let fused = Linear::normed(Norm::rms(1e-5)).gated(Activation::Silu);
    let out = Output::residual(stream.view_mut());
    cpu.linear_into(input.view(), &matrix, fused, out).unwrap();
    subject.check_framed((), &stream, &repeated(&expected, TOKENS, old.cols));
}

fn large_matmul<B: Backend>(backend: &B) -> Result<Tensor<B>> {
    let mut random = Random(4);
    let parts = vec![random.weights(Format::Q8_0, DISTINCT_ROWS, INPUTS); COPIES];
    let matrix = backend.matrix(&parts, None, Role::Block)?;
    let values = random
        .grid(DISTINCT_TOKENS, INPUTS, 1.0)
        .floats()
        .repeat(75);
    let x = backend.upload(&values, 75 * DISTINCT_TOKENS, INPUTS, Element::Activation)?;
    backend.linear(&x, &matrix, Linear::plain())
}

fn large_convolutions<B: Backend>(backend: &B) -> Result<Tensor<B>> {
    let size @ (height, width) = (45, 53);
    let mut random = Random(5);
    let weights = random.weights(Format::F32, 16, 9 * 16);
    let conv = Conv::new(16, 16, 3);
    let values = random.grid(height * width, 16, 1.0).floats();
    let x = backend.upload(&values, height * width, 16, Element::Activation)?;
    let x = backend.conv2d(&x, size, &backend.filter(conv, &weights, None)?)?;
    backend.conv2d(
        &x,
        size,
        &backend.filter(conv.upsampling(), &weights, None)?,
    )
}

#[test]
fn results_do_not_depend_on_the_threads() {
    for run in [large_matmul, large_convolutions] {
        let [one, eleven] = [1, 11].map(|threads| {
            let cpu = Cpu::with_threads(threads).unwrap();
            cpu.download(&run(&cpu).unwrap()).unwrap()
        });
        assert!(one.iter().all(|value| value.is_finite()));
        assert!(one == eleven);
    }
}

#[test]
fn the_dry_run_knows_the_peak() {
    fn peaks<B: Backend>(backend: &B) -> [u64; 2] {
        [large_convolutions, large_matmul].map(|run| {
            backend.trim().unwrap();
            backend.reset_peak();
            run(backend).unwrap();
            backend.memory().peak
        })
    }
    let cpu = Cpu::with_threads(3).unwrap();
    assert_eq!(peaks(&cpu.dry_run()), peaks(&cpu));
}
