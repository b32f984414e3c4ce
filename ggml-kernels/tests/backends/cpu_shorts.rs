//! [`Role::SensitiveBlock`], which in `fast` some CPUs multiply in 16-bit integers.

use ggml_kernels::{Adapter, Attention, Backend, Element, Format, Linear, Precision, Role};

use crate::grid::{Grid, Random};
use crate::subject::{Subject, cpus};

/// Less than one rounding to BF16, which is up to 2⁻⁸.
const TOLERANCE: f64 = 0.003;

#[test]
fn a_sensitive_block_keeps_sixteen_bits_beside_outlier_channels() {
    let scale = |channel| if channel % 300 == 3 { 4096.0 } else { 1.0 };
    for exact in cpus() {
        let subject = Subject {
            backend: exact.backend.with_precision(Precision::Fast),
            tolerance: TOLERANCE,
            ..exact
        };
        let cpu = &subject.backend;
        let mut random = Random(1);
        for case @ (tokens, rows, cols) in [
            (1, 8, 256),
            (5, 17, 32),
            (7, 70, 40),
            (13, 264, 96),
            (19, 21, 2400),
        ] {
            let x = random
                .grid(tokens, cols, 1.0)
                .map(|x, _, col| x * scale(col));
            let mut small_columns = |rows| {
                let values = random.grid(rows, cols, (cols as f64).powf(-0.5));
                values.map(|value, _, col| value / scale(col))
            };
            let weights = small_columns(rows);
            let down = small_columns(4);
            let up = random.grid(rows, 4, 0.1);
            let bias = random.grid(1, rows, 0.5);
            let adapted = x.times(&down).times(&up);
            let expected = x.times(&weights);
            let expected = expected.map(|y, row, col| y + adapted.at(row, col) + bias.at(0, col));

            let parts = [weights.packed(Format::BF16)];
            let bias = Some(subject.upload(&bias, Element::F32));
            let matrix = cpu.matrix(&parts, bias, Role::SensitiveBlock).unwrap();
            let lora = Adapter::low_rank(0, 1.0, up.packed(Format::F32), down.packed(Format::F32));
            cpu.adapt(&matrix, &[lora.unwrap()]).unwrap();
            let input = subject.framed(&x);
            let mut out = subject.blank(tokens, rows);
            cpu.linear_into(input.view(), &matrix, Linear::plain(), out.view_mut())
                .unwrap();
            subject.check_framed(case, &out, &expected);
        }
    }
}

/// Whole lines of rows are rounded in lanes. The last span is three superblocks, whose halves meet
/// in the middle of one.
#[test]
fn quantized_weights_keep_sixteen_bits() {
    let mut random = Random(4);
    let x = random.grid(13, 1792, 1.0);
    for format in [Format::Q4_0, Format::Q8_0, Format::Q5_K, Format::Q6_K] {
        let parts = [random.weights(format, 37, x.cols)];
        let expected = x.times(&Grid::decoded(&parts));
        for exact in cpus() {
            let cpu = exact.backend.with_precision(Precision::Fast);
            let matrix = cpu.matrix(&parts, None, Role::SensitiveBlock).unwrap();
            let found = cpu.linear(exact.framed(&x).view(), &matrix, Linear::plain());
            let subject = Subject {
                tolerance: TOLERANCE,
                ..exact
            };
            subject.check(format, &found.unwrap(), &expected);
        }
    }
}

/// The greatest dot product that the integers can have is that of two equal rows.
#[test]
fn equal_rows_do_not_overflow() {
    for subject in cpus() {
        let cpu = subject.backend.with_precision(Precision::Fast);
        let rows = Random(2).grid(6, 1024, 1.0).map(|x, row, col| match row {
            0 => 1.0,
            1 => f64::from(col == 9),
            _ => x,
        });
        let parts = [rows.packed(Format::F32)];
        let matrix = cpu.matrix(&parts, None, Role::SensitiveBlock).unwrap();
        let input = subject.framed(&rows);
        let found = cpu.linear(input.view(), &matrix, Linear::plain()).unwrap();
        let subject = Subject {
            tolerance: TOLERANCE,
            ..subject
        };
        subject.check((), &found, &rows.times(&rows));
    }
}

#[test]
fn no_other_role_or_precision_takes_them() {
    let mut random = Random(3);
    let parts = [random.weights(Format::Q8_0, 16, 256)];
    let x = random.grid(70, 256, 1.0);
    for subject in cpus() {
        let input = subject.framed(&x);
        let result = |precision, role| {
            let cpu = subject.backend.with_precision(precision);
            let matrix = cpu.matrix(&parts, None, role).unwrap();
            let found = cpu.linear(input.view(), &matrix, Linear::plain()).unwrap();
            cpu.download(&found).unwrap()
        };
        let exact = result(Precision::Exact, Role::Block);
        assert_eq!(result(Precision::Exact, Role::SensitiveBlock), exact);
        assert_eq!(result(Precision::Fast, Role::ExactBlock), exact);
    }
}

#[test]
fn attention_takes_them_where_its_matrix_does() {
    let mut random = Random(5);
    let parts = [random.weights(Format::Q8_0, 16, 32)];
    let qkv = random.grid(70, 3 * 64, 1.0);
    for subject in cpus() {
        let cpu = &subject.backend;
        let qkv = subject.upload(&qkv, Element::Activation);
        let attend = |options| {
            cpu.download(&cpu.attention(qkv.chunks(), options).unwrap())
                .unwrap()
        };
        let beside = |precision, role| {
            let matrix = cpu.with_precision(precision).matrix(&parts, None, role);
            attend(Attention::new(64).precision_of(&matrix.unwrap()))
        };
        let exact = attend(Attention::new(64));
        let fast = attend(Attention::new(64).precision(Precision::Fast));
        assert!(beside(Precision::Fast, Role::Block) == fast);
        assert!(beside(Precision::Fast, Role::SensitiveBlock) == fast);
        assert!(beside(Precision::Fast, Role::ExactBlock) == exact);
        assert!(beside(Precision::Exact, Role::SensitiveBlock) == exact);
    }
}
