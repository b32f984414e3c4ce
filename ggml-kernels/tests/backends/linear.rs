use ggml_kernels::{
    Activation, Backend, Element, Format, Linear, Norm, Output, Packed, Precision, Role,
};

use crate::grid::{ACTIVATIONS, Grid, Random, activate};
use crate::subject::Subject;

on_every_backend!(
    tile_edges,
    every_format,
    one_token,
    one_token_with_outliers,
    stacked_sliced_and_scaled_parts,
    activations_and_gates,
    norms_and_residuals,
    f32_inputs,
    fast_tile_edges,
    fast_with_everything_fused,
    fast_with_outlier_channels,
    fast_with_a_large_mean,
    fast_leaves_stems_exact,
    not_a_number_reaches_the_output,
);

/// Multiplies random tokens by `parts`, with a bias, from one view into another.
pub fn check_matmul<B: Backend>(
    subject: &Subject<B>,
    tokens: usize,
    parts: &[Packed],
    precision: Precision,
) {
    check_matmul_as(subject, tokens, parts, &Grid::decoded(parts), precision);
}

/// The same, where `parts` must act as `weights` do.
pub fn check_matmul_as<B: Backend>(
    subject: &Subject<B>,
    tokens: usize,
    parts: &[Packed],
    weights: &Grid,
    precision: Precision,
) {
    let backend = subject.backend.with_precision(precision);
    let mut random = Random(9);
    let x = random.grid(tokens, weights.cols, 1.0);
    let bias = random.grid(1, weights.rows, 0.5);
    let matrix = backend
        .matrix(
            parts,
            Some(subject.upload(&bias, Element::F32)),
            Role::Block,
        )
        .unwrap();
    let mut out = subject.blank(tokens, weights.rows);
    backend
        .linear_into(
            subject.framed(&x).view(),
            &matrix,
            Linear::plain(),
            out.view_mut(),
        )
        .unwrap();
    let expected = x.times(weights).map(|y, _, col| y + bias.at(0, col));
    match precision {
        Precision::Exact => subject.check_framed((tokens, parts), &out, &expected),
        _ => subject.check_fast((tokens, parts), out.view(), &expected),
    }
}

fn tile_edges<B: Backend>(subject: &Subject<B>) {
    let mut random = Random(1);
    let few = [
        (1, 1, 1),
        (1, 70, 2080),
        (2, 17, 40),
        (4, 300, 33),
        (5, 3, 7),
        (6, 16, 16),
        (7, 33, 72),
        (17, 48, 520),
    ];
    let many = [
        (64, 64, 64),
        (65, 65, 96),
        (129, 136, 40),
        (13, 264, 1032),
        (1160, 24, 8),
    ];
    for (tokens, rows, cols) in few.into_iter().chain(many) {
        check_matmul(
            subject,
            tokens,
            &[random.weights(Format::BF16, rows, cols)],
            Precision::Exact,
        );
    }
}

/// The values that the backend keeps of one `part`.
fn kept<B: Backend>(subject: &Subject<B>, part: &[Packed; 1]) -> Grid {
    const RARE: [&str; 9] = [
        "IQ1", "IQ2", "IQ3", "TQ", "MXFP4", "NVFP4", "Q1_0", "Q2_0", "F64",
    ];
    let name = part[0].format().to_string();
    match RARE.iter().any(|rare| name.starts_with(rare)) {
        true => subject.transcoded(part),
        false => Grid::decoded(part),
    }
}

fn every_format<B: Backend>(subject: &Subject<B>) {
    let mut random = Random(2);
    for &format in Format::ALL {
        let weights = [random.weights(format, 24, 3 * format.block_len().max(32))];
        for (tokens, precision) in [
            (1, Precision::Exact),
            (3, Precision::Exact),
            (70, Precision::Exact),
            (70, Precision::Fast),
        ] {
            check_matmul_as(
                subject,
                tokens,
                &weights,
                &kept(subject, &weights),
                precision,
            );
        }
    }
}

/// More K-quant blocks in a row than a kernel looks ahead, and enough rows for a steady estimate of
/// the error.
fn one_token<B: Backend>(subject: &Subject<B>) {
    let mut random = Random(13);
    for &format in Format::ALL {
        let weights = [random.weights(format, 24, 11 * 256)];
        check_matmul_as(
            subject,
            1,
            &weights,
            &kept(subject, &weights),
            Precision::Exact,
        );
    }
    // The formats for which the CPU has a kernel of its own in `fast`.
    for format in [
        Format::Q4_0,
        Format::Q4_1,
        Format::Q5_0,
        Format::Q5_1,
        Format::Q8_0,
        Format::Q4_K,
        Format::Q5_K,
    ] {
        check_matmul(
            subject,
            1,
            &[random.weights(format, 136, 11 * 256)],
            Precision::Fast,
        );
    }
}

/// The largest codes meet the largest inputs, beside a group of zeros and one of tiny values.
fn one_token_with_outliers<B: Backend>(subject: &Subject<B>) {
    let x = Random(14)
        .grid(1, 512, 1.0)
        .map(|x, _, col| [4096.0, 0.0, x / 1024.0, -4096.0, x][(col / 32).min(4)]);
    let sign = |row: usize, col: usize| {
        if (col < 64) == row.is_multiple_of(2) {
            1.0
        } else {
            -1.0
        }
    };
    for format in [
        Format::Q4_0,
        Format::Q5_1,
        Format::Q8_0,
        Format::Q4_K,
        Format::Q5_K,
    ] {
        let parts = [Grid::from_fn(8, 512, sign).packed(format)];
        let matrix = subject.backend.matrix(&parts, None, Role::Block).unwrap();
        let found = subject
            .backend
            .linear(subject.framed(&x).view(), &matrix, Linear::plain())
            .unwrap();
        subject.check(format, &found, &x.times(&Grid::decoded(&parts)));
    }
}

fn stacked_sliced_and_scaled_parts<B: Backend>(subject: &Subject<B>) {
    let mut random = Random(3);
    let scales = |count: usize| (0..count).map(|i| 0.5 + (i % 5) as f32 / 4.0).collect();
    let parts = [
        random
            .weights(Format::Q4_K, 50, 768)
            .slice_rows(7..47)
            .unwrap(),
        random
            .weights(Format::Q6_K, 8, 768)
            .pick_rows([7, 1, 1, 0, 3, 5, 2, 6])
            .unwrap(),
        random
            .weights(Format::F8E4M3, 16, 768)
            .with_scales(scales(16), 1, 768)
            .unwrap(),
        random
            .weights(Format::F8E5M2, 30, 768)
            .with_scales(scales(16), 16, 96)
            .unwrap()
            .slice_rows(6..30)
            .unwrap(),
        random
            .weights(Format::Q8_0, 8, 768)
            .with_scales(vec![1.5], 8, 768)
            .unwrap(),
    ];
    for (tokens, precision) in [
        (1, Precision::Exact),
        (70, Precision::Exact),
        (70, Precision::Fast),
    ] {
        check_matmul(subject, tokens, &parts, precision);
    }
}

fn activations_and_gates<B: Backend>(subject: &Subject<B>) {
    let backend = &subject.backend;
    let mut random = Random(4);
    let shapes = [(2, 24), (67, 136), (9, 5)].into_iter().cycle();
    for (activation, (tokens, half)) in ACTIVATIONS.into_iter().zip(shapes) {
        let parts = [
            random.weights(Format::Q8_0, half, 64),
            random.weights(Format::Q5_1, half, 64),
        ];
        let x = random.grid(tokens, 64, 1.0);
        let bias = random.grid(1, 2 * half, 0.5);
        let matrix = backend
            .matrix(
                &parts,
                Some(subject.upload(&bias, Element::F32)),
                Role::Block,
            )
            .unwrap();
        let run = |fused| {
            backend
                .linear(subject.framed(&x).view(), &matrix, fused)
                .unwrap()
        };
        let y = x
            .times(&Grid::decoded(&parts))
            .map(|y, _, col| y + bias.at(0, col));

        subject.check(
            activation,
            &run(Linear::plain().activation(activation)),
            &y.activate(activation),
        );
        subject.check(
            ("gated", activation),
            &run(Linear::plain().gated(activation)),
            &gated(&y, activation),
        );
    }
}

pub fn gated(y: &Grid, activation: Activation) -> Grid {
    Grid::from_fn(y.rows, y.cols / 2, |row, col| {
        activate(activation, y.at(row, col)) * y.at(row, y.cols / 2 + col)
    })
}

/// `stream += gate · SwiGLU(modulated norm of x)`, and the same with a plain residual.
fn check_everything_fused<B: Backend>(subject: &Subject<B>, tokens: usize, precision: Precision) {
    let backend = subject.backend.with_precision(precision);
    let mut random = Random(5);
    let parts = [random.weights(Format::Q4_K, 2 * 136, 256)];
    let matrix = backend.matrix(&parts, None, Role::Block).unwrap();
    let x = random.grid(tokens, 256, 3.0);
    let vectors = random.grid(3, 256, 0.5);
    let old = random.grid(tokens, 136, 0.25);
    let gate = random.grid(1, 136, 1.0);
    let input = subject.framed(&x);
    let on_device = [&vectors, &gate].map(|grid| subject.framed_as(grid, Element::F32));
    let vector = |row| on_device[0].view().slice_rows(row..=row);

    for centered in [false, true] {
        let norm = if centered {
            Norm::layer(1e-5)
        } else {
            Norm::rms(1e-5)
        };
        let fused = Linear::normed(norm.weight(vector(0)).scale(vector(1)).shift(vector(2)))
            .gated(Activation::Silu);
        let mut stream = subject.framed(&old);
        let out = match centered {
            true => Output::gated_residual(stream.view_mut(), on_device[1].view()),
            false => Output::residual(stream.view_mut()),
        };
        backend
            .linear_into(input.view(), &matrix, fused, out)
            .unwrap();

        let modulate =
            |x, _, col| x * vectors.at(0, col) * (1.0 + vectors.at(1, col)) + vectors.at(2, col);
        let y = gated(
            &x.normalized(centered, 1e-5)
                .map(modulate)
                .times(&Grid::decoded(&parts)),
            Activation::Silu,
        );
        let expected = old.map(|old, row, col| {
            old + y.at(row, col) * if centered { gate.at(0, col) } else { 1.0 }
        });
        match precision {
            Precision::Exact => subject.check_framed((tokens, centered), &stream, &expected),
            _ => subject.check_fast((tokens, centered), stream.view(), &expected),
        }
    }
}

fn norms_and_residuals<B: Backend>(subject: &Subject<B>) {
    for tokens in [1, 3, 67] {
        check_everything_fused(subject, tokens, Precision::Exact);
    }
}

/// Conditioning keeps F32's accuracy on every backend, whatever the precision.
fn f32_inputs<B: Backend>(subject: &Subject<B>) {
    let backend = subject.backend.with_precision(Precision::Fast);
    let mut random = Random(6);
    let strict = Subject {
        backend: backend.clone(),
        name: subject.name.clone(),
        tolerance: 1e-5,
        ..*subject
    };
    for (tokens, format) in [(1, Format::BF16), (2, Format::Q4_K), (9, Format::F32)] {
        let parts = [random.weights(format, 37, 256)];
        let x = random
            .grid(tokens, 256, 1.0)
            .map(|x, _, _| f64::from(x as f32 * 1.001));
        let matrix = backend.matrix(&parts, None, Role::Block).unwrap();
        let input = subject.framed_as(&x, Element::F32);
        let found = backend
            .linear(
                input.view(),
                &matrix,
                Linear::plain().activation(Activation::Silu),
            )
            .unwrap();
        assert_eq!(found.element(), Element::F32);
        strict.check(
            format,
            &found,
            &x.times(&Grid::decoded(&parts)).activate(Activation::Silu),
        );
    }
}

fn fast_tile_edges<B: Backend>(subject: &Subject<B>) {
    let mut random = Random(7);
    let narrow = [
        (1, 64, 256),
        (5, 17, 32),
        (65, 40, 96),
        (70, 24, 40),
        (129, 136, 128),
        (2310, 16, 32),
    ];
    for (tokens, rows, cols) in narrow
        .into_iter()
        .chain([(13, 264, 480), (67, 16, 4096 + 768)])
    {
        check_matmul(
            subject,
            tokens,
            &[random.weights(Format::BF16, rows, cols)],
            Precision::Fast,
        );
    }
}

fn fast_with_everything_fused<B: Backend>(subject: &Subject<B>) {
    check_everything_fused(subject, 67, Precision::Fast);
}

fn fast_with_outlier_channels<B: Backend>(subject: &Subject<B>) {
    let backend = subject.backend.with_precision(Precision::Fast);
    let mut random = Random(8);
    let parts = [random.weights(Format::Q8_0, 32, 1024)];
    let matrix = backend.matrix(&parts, None, Role::Block).unwrap();
    for factor in [32.0, 8192.0] {
        // One token is all zeros, which has no scale.
        let outlier = |x, row, col| {
            if row == 5 {
                0.0
            } else if [3, 500, 777].contains(&col) {
                x * factor
            } else {
                x
            }
        };
        let x = random.grid(70, 1024, 1.0).map(outlier);
        let found = backend
            .linear(subject.framed(&x).view(), &matrix, Linear::plain())
            .unwrap();
        subject.check_fast(factor, &found, &x.times(&Grid::decoded(&parts)));
    }
}

fn fast_with_a_large_mean<B: Backend>(subject: &Subject<B>) {
    let backend = subject.backend.with_precision(Precision::Fast);
    let mut random = Random(12);
    let parts = [random.weights(Format::Q8_0, 32, 2048)];
    let matrix = backend.matrix(&parts, None, Role::Block).unwrap();
    let x = random
        .grid(70, 2048, 1.0)
        .map(|x, _, _| half::bf16::from_f64(x + 4.0).to_f64());
    let found = backend
        .linear(subject.framed(&x).view(), &matrix, Linear::plain())
        .unwrap();
    subject.check_fast(
        "a mean of four deviations",
        &found,
        &x.times(&Grid::decoded(&parts)),
    );
}

fn fast_leaves_stems_exact<B: Backend>(subject: &Subject<B>) {
    let mut random = Random(10);
    let parts = [random.weights(Format::Q8_0, 16, 256)];
    let x = subject.framed(&random.grid(70, 256, 1.0));
    let [exact, fast] = [Precision::Exact, Precision::Fast].map(|precision| {
        let backend = subject.backend.with_precision(precision);
        let matrix = backend.matrix(&parts, None, Role::Stem).unwrap();
        backend
            .download(&backend.linear(x.view(), &matrix, Linear::plain()).unwrap())
            .unwrap()
    });
    assert_eq!(exact, fast, "{}", subject.name);
}

/// A broken model must end in an error, so rounding to integers may not turn a NaN into a number.
fn not_a_number_reaches_the_output<B: Backend>(subject: &Subject<B>) {
    let mut random = Random(11);
    for (tokens, precision) in [1, 70]
        .into_iter()
        .flat_map(|n| [(n, Precision::Exact), (n, Precision::Fast)])
    {
        let spoiled = tokens / 30;
        let x = random.grid(tokens, 256, 1.0).map(|x, row, col| {
            if (row, col) == (spoiled, 100) {
                f64::NAN
            } else {
                x
            }
        });
        let backend = subject.backend.with_precision(precision);
        let matrix = backend
            .matrix(&[random.weights(Format::Q8_0, 16, 256)], None, Role::Block)
            .unwrap();
        let y = backend
            .linear(
                subject.framed(&x).view(),
                &matrix,
                Linear::plain().gated(Activation::Gelu),
            )
            .unwrap();
        for (index, value) in backend.download(&y).unwrap().into_iter().enumerate() {
            assert_eq!(
                value.is_finite(),
                index / 8 != spoiled,
                "{}, {precision:?}: value {index}",
                subject.name
            );
        }
    }
}
