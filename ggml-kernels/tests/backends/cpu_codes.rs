//! What the CPU does with a format's stored codes: decoding a line of rows at once, and multiplying
//! K-quants exactly in integers.

use ggml_kernels::{
    Activation, Adapter, Backend, Cpu, Element, Format, InstructionSet, Linear, Norm, Output,
    Packed, Precision, Result, Role, Tensor,
};

use crate::grid::{Grid, Random};
use crate::linear::{check_matmul, gated};
use crate::subject::{Subject, cpus};

const K_QUANTS: [Format; 4] = [Format::Q3_K, Format::Q4_K, Format::Q5_K, Format::Q6_K];
/// The fewest that are multiplied in integers, and one more.
const TOKENS: usize = 193;

fn times(subject: &Subject<Cpu>, x: &Grid, parts: &[Packed]) -> Tensor<Cpu> {
    let cpu = &subject.backend;
    let matrix = cpu.matrix(parts, None, Role::Block).unwrap();
    cpu.linear(subject.framed(x).view(), &matrix, Linear::plain())
        .unwrap()
}

/// A token that is a single 1 reads one column of the weights, with no rounding.
#[test]
fn every_format_reaches_a_panel_bit_for_bit() {
    const COLS: usize = 768;
    // Two whole lines and a ragged one, and every place in a word and in a group.
    const ROWS: usize = 37;
    const PROBES: usize = 154;
    let x = Grid::from_fn(PROBES, COLS, |token, col| f64::from(col == 5 * token));
    for &format in Format::ALL {
        let parts = [Random(1).weights(format, ROWS, COLS)];
        let weights = Grid::decoded(&parts);
        let expected = Grid::from_fn(PROBES, ROWS, |token, row| weights.at(row, 5 * token));
        for subject in cpus() {
            let found = times(&subject, &x, &parts);
            let exact = Subject {
                tolerance: 0.0,
                ..subject
            };
            exact.check(format, &found, &expected);
        }
    }
}

#[test]
fn k_quants_keep_the_accuracy_of_floats() {
    for format in K_QUANTS {
        // Part of a span; and several spans, with a ragged block of columns.
        for (tokens, rows, cols) in [(TOKENS, 32, 256), (TOKENS, 96, 2304), (2311, 32, 256)] {
            let parts = [Random(2).weights(format, rows, cols)];
            for subject in cpus() {
                check_matmul(&subject, tokens, &parts, Precision::Exact);
            }
        }
    }
}

/// Every code is the lowest and every scale the greatest, and the tokens are all of one sign.
#[test]
fn the_largest_integers_do_not_overflow() {
    let one = half::f16::ONE.to_le_bytes();
    let superblocks: [(Format, &[&[u8]]); 4] = [
        (Format::Q3_K, &[&[0; 108], &one]),
        (Format::Q4_K, &[&one, &one, &[0xff; 12], &[0; 128]]),
        (Format::Q5_K, &[&one, &one, &[0xff; 12], &[0; 160]]),
        (Format::Q6_K, &[&[0; 192], &[0x80; 16], &one]),
    ];
    let x = Grid::from_fn(TOKENS, 256, |token, _| token as f64 - 96.5);
    for (format, fields) in superblocks {
        let parts = [Packed::new(format, 32, 256, fields.concat().repeat(32)).unwrap()];
        let expected = x.times(&Grid::decoded(&parts));
        for subject in cpus() {
            subject.check(format, &times(&subject, &x, &parts), &expected);
        }
    }
}

/// Each token is judged at its own scale.
#[test]
fn outlier_tokens_and_channels_cost_nothing() {
    const OUTLIER: usize = 300;
    let token_scale = |token: usize| 2_f64.powi([0, 80, -60][token % 3]);
    let mut random = Random(3);
    let x = random.grid(TOKENS, 512, 1.0);
    let x = x.map(|x, _, col| {
        if col == OUTLIER {
            4096.0 * x.signum()
        } else {
            x
        }
    });
    let scaled = x.map(|x, token, _| x * token_scale(token));
    let weights = random.grid(32, 512, 1.0);
    // Rounding beside a channel that no output reads would leave the others too few bits. Its
    // column has a boost, which keeps the matrix in floats.
    let unread = weights.map(|weight, _, col| if col == OUTLIER { 0.0 } else { weight });

    for parts in [
        [weights.packed(Format::Q4_K)],
        [unread.packed(Format::Q6_K)],
    ] {
        let expected = x.times(&Grid::decoded(&parts));
        for subject in cpus() {
            let found = subject
                .backend
                .download(&times(&subject, &scaled, &parts))
                .unwrap();
            let found = expected
                .map(|_, token, row| f64::from(found[32 * token + row]) / token_scale(token));
            subject.check(
                parts[0].format(),
                &subject.upload(&found, Element::F32),
                &expected,
            );
        }
    }
}

/// The column has no boost, since the even rows read it. The odd rows' results are 200 times
/// smaller, and their errors need not be.
#[test]
fn rows_that_ignore_an_outlier_err_no_more_than_those_that_read_it() {
    const OUTLIER: usize = 300;
    let mut random = Random(7);
    let x = random
        .grid(TOKENS, 512, 1.0)
        .map(|x, _, col| if col == OUTLIER { 4096.0 } else { x });
    let weights = random.grid(32, 512, 1.0).map(|weight, row, col| match col {
        OUTLIER => 2.0 * f64::from(row % 2 == 0),
        _ => weight,
    });
    let parts = [weights.packed(Format::Q6_K)];
    let expected = x.times(&Grid::decoded(&parts));
    for subject in cpus() {
        subject.check((), &times(&subject, &x, &parts), &expected);
    }
}

/// Or the tests above would all be of floats.
#[test]
fn integers_are_taken_with_vnni_and_enough_tokens() {
    let mut random = Random(8);
    let parts = [random.weights(Format::Q4_K, 32, 256)];
    let many = random.grid(TOKENS, 256, 1.0);
    let few = Grid::from_fn(100, 256, |token, col| many.at(token, col));
    for subject in cpus() {
        let cpu = &subject.backend;
        let [of_many, of_few] =
            [&many, &few].map(|x| cpu.download(&times(&subject, x, &parts)).unwrap());
        let has_vnni = matches!(
            cpu.instruction_set(),
            InstructionSet::AvxVnni | InstructionSet::Avx512Vnni
        );
        assert_eq!(!of_many.starts_with(&of_few), has_vnni, "{cpu:?}");
    }
}

#[test]
fn zeros_and_not_a_number_stay_in_their_own_results() {
    let mut random = Random(4);
    let x = random
        .grid(TOKENS, 512, 1.0)
        .map(|x, token, col| match (token, col) {
            (10, 300) => f64::NAN,
            (11, 3) => f64::INFINITY,
            (21, _) => 0.0,
            _ => x,
        });
    let weights = random.grid(32, 512, 1.0);
    let weights = weights.map(|weight, row, _| if row == 5 { 0.0 } else { weight });
    let parts = [weights.packed(Format::Q4_K)];
    for subject in cpus() {
        let found = subject
            .backend
            .download(&times(&subject, &x, &parts))
            .unwrap();
        for (index, value) in found.into_iter().enumerate() {
            let is_right = match (index / 32, index % 32) {
                (10 | 11, _) => !value.is_finite(),
                (21, _) | (_, 5) => value == 0.0,
                _ => value.is_normal(),
            };
            assert!(is_right, "{}: value {index} is {value}", subject.name);
        }
    }
}

/// Parts of several formats, with a norm, a bias, a LoRA, a gate and a residual. A LoKr changes the
/// weights themselves, so that their codes no longer give them.
#[test]
fn a_stack_with_everything_fused() {
    const ROWS: usize = 352;
    let mut random = Random(5);
    let parts = [(Format::Q4_K, 160), (Format::Q6_K, 64), (Format::Q5_K, 128)]
        .map(|(format, rows)| random.weights(format, rows, 512));
    let x = random.grid(TOKENS, 512, 3.0);
    let bias = random.grid(1, ROWS, 0.5);
    let up = random.grid(ROWS, 4, 0.5);
    let down = random.grid(4, 512, 0.02);
    let left = random.grid(11, 16, 0.1);
    let right = random.grid(32, 32, 0.1);
    let old = random.grid(TOKENS, ROWS / 2, 0.25);
    let normalized = x.normalized(false, 1e-5);
    let adapted = normalized.times(&down).times(&up);

    for has_lokr in [false, true] {
        let mut weights = Grid::decoded(&parts);
        let lora = Adapter::low_rank(0, 1.0, up.packed(Format::F32), down.packed(Format::F32));
        let mut adapters = vec![lora.unwrap()];
        if has_lokr {
            weights = weights.map(|weight, row, col| {
                weight + left.at(row / 32, col / 32) * right.at(row % 32, col % 32)
            });
            adapters.push(Adapter::kronecker(
                0,
                1.0,
                left.packed(Format::F32),
                right.packed(Format::F32),
            ));
        }
        let y = normalized
            .times(&weights)
            .map(|y, row, col| y + bias.at(0, col) + adapted.at(row, col));
        let expected = gated(&y, Activation::Silu).map(|y, row, col| y + old.at(row, col));

        for subject in cpus() {
            let cpu = &subject.backend;
            let bias = subject.upload(&bias, Element::F32);
            let matrix = cpu.matrix(&parts, Some(bias), Role::Block).unwrap();
            cpu.adapt(&matrix, &adapters).unwrap();
            let mut stream = subject.framed(&old);
            let fused = Linear::normed(Norm::rms(1e-5)).gated(Activation::Silu);
            let out = Output::residual(stream.view_mut());
            cpu.linear_into(subject.framed(&x).view(), &matrix, fused, out)
                .unwrap();
            subject.check_framed(has_lokr, &stream, &expected);
        }
    }
}

fn gated_matmul<B: Backend>(backend: &B, rows: usize) -> Result<Tensor<B>> {
    let mut random = Random(6);
    let parts = [random.weights(Format::Q4_K, rows, 512)];
    let matrix = backend.matrix(&parts, None, Role::SensitiveBlock)?;
    let values = random.grid(400, 512, 1.0).floats();
    let x = backend.upload(&values, 400, 512, Element::Activation)?;
    backend.linear(&x, &matrix, Linear::plain().gated(Activation::Silu))
}

/// The halves of 600 rows are no whole lines.
#[test]
fn results_do_not_depend_on_the_threads() {
    for precision in [Precision::Exact, Precision::Fast] {
        for rows in [600, 608] {
            let [one, eleven] = [1, 11].map(|threads| {
                let cpu = Cpu::with_threads(threads)
                    .unwrap()
                    .with_precision(precision);
                cpu.download(&gated_matmul(&cpu, rows).unwrap()).unwrap()
            });
            assert!(one.iter().all(|value| value.is_finite()));
            assert!(one == eleven, "{precision:?}, {rows} rows");
        }
    }
}

#[test]
fn the_dry_run_knows_the_peak() {
    fn peak<B: Backend>(backend: &B) -> u64 {
        gated_matmul(backend, 608).unwrap();
        backend.memory().peak
    }
    let cpu = Cpu::with_threads(3).unwrap();
    assert_eq!(peak(&cpu.dry_run()), peak(&cpu));
}
