use ggml_kernels::{Backend, Conv, Element, Format, Output, Packed, Size};

use crate::grid::{Grid, Random};
use crate::subject::Subject;

on_every_backend!(
    same_size,
    downsampling,
    upsampling,
    large_images,
    large_upsampling,
    time_slices,
    no_channels
);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sampling {
    Same,
    Down,
    Up,
}

/// `weight(output, input, y, x)` slid over the image, which is doubled first when upsampling.
fn reference(
    (image, size): (&Grid, Size),
    (outputs, side, sampling): (usize, usize, Sampling),
    weight: impl Fn(usize, usize, usize, usize) -> f64,
) -> Grid {
    let zoom = if sampling == Sampling::Up { 2 } else { 1 };
    let (stride, pad) = if sampling == Sampling::Down {
        (2, 0)
    } else {
        (1, side / 2)
    };
    let height = size.0 * zoom / stride;
    let width = size.1 * zoom / stride;
    Grid::from_fn(height * width, outputs, |pixel, output| {
        let mut sum = 0.0;
        for (down, right) in (0..side * side).map(|tap| (tap / side, tap % side)) {
            let y = (pixel / width * stride + down).wrapping_sub(pad) / zoom;
            let x = (pixel % width * stride + right).wrapping_sub(pad) / zoom;
            if y < size.0 && x < size.1 {
                let values = image.row(y * size.1 + x).iter().enumerate();
                sum += values
                    .map(|(input, value)| value * weight(output, input, down, right))
                    .sum::<f64>();
            }
        }
        sum
    })
}

/// Checks one convolution with a bias into a blank output, and then without one as a residual.
fn check<B: Backend>(
    subject: &Subject<B>,
    size: Size,
    [inputs, outputs, side]: [usize; 3],
    sampling: Sampling,
) {
    let backend = &subject.backend;
    let mut random = Random(1);
    let case = (size, inputs, outputs, side, sampling);
    let weights = random.weights(Format::BF16, outputs, inputs * side * side);
    let image = random.grid(size.0 * size.1, inputs, 1.0);
    let bias = random.grid(1, outputs, 0.5);
    let stored = Grid::decoded(std::slice::from_ref(&weights));
    let weight = |output, input, y, x| stored.at(output, (input * side + y) * side + x);
    let y = reference((&image, size), (outputs, side, sampling), weight);
    let conv = match sampling {
        Sampling::Same => Conv::new(inputs, outputs, side),
        Sampling::Down => Conv::new(inputs, outputs, side).downsampling(),
        Sampling::Up => Conv::new(inputs, outputs, side).upsampling(),
    };

    let input = subject.framed(&image);
    let mut out = subject.blank(y.rows, outputs);
    let filter = backend
        .filter(conv, &weights, Some(subject.upload(&bias, Element::F32)))
        .unwrap();
    backend
        .conv2d_into(input.view(), size, &filter, out.view_mut())
        .unwrap();
    subject.check_framed(case, &out, &y.map(|y, _, col| y + bias.at(0, col)));

    let old = random.grid(y.rows, outputs, 1.0);
    let filter = backend.filter(conv, &weights, None).unwrap();
    let mut stream = subject.framed(&old);
    backend
        .conv2d_into(
            input.view(),
            size,
            &filter,
            Output::residual(stream.view_mut()),
        )
        .unwrap();
    subject.check_framed(
        case,
        &stream,
        &old.map(|old, row, col| old + y.at(row, col)),
    );
}

fn same_size<B: Backend>(subject: &Subject<B>) {
    let small = [
        ((1, 1), [8, 8, 3]),
        ((1, 7), [3, 40, 3]),
        ((9, 1), [16, 3, 3]),
        ((5, 7), [72, 136, 1]),
    ];
    let large = [
        ((9, 15), [64, 24, 3]),
        ((25, 27), [8, 3, 3]),
        ((2, 3), [520, 8, 3]),
        ((4, 6), [8, 264, 5]),
    ];
    for (size, filter) in small.into_iter().chain(large) {
        check(subject, size, filter, Sampling::Same);
    }
}

fn downsampling<B: Backend>(subject: &Subject<B>) {
    for size in [(2, 2), (7, 5), (18, 30)] {
        check(subject, size, [24, 16, 3], Sampling::Down);
    }
}

fn upsampling<B: Backend>(subject: &Subject<B>) {
    for size in [(1, 1), (3, 2), (9, 15)] {
        check(subject, size, [24, 16, 3], Sampling::Up);
    }
}

/// The CPU takes these by Winograd's method. Their sides leave every remainder of its patches, and
/// the widest has more patches in a row than it takes at once.
fn large_images<B: Backend>(subject: &Subject<B>) {
    let cases = [
        ((24, 28), [16, 3, 3]),
        ((21, 34), [32, 70, 3]),
        ((22, 27), [144, 16, 3]),
        ((23, 25), [272, 5, 3]),
        ((7, 401), [16, 17, 3]),
        ((211, 3), [16, 8, 3]),
    ];
    for (size, filter) in cases {
        check(subject, size, filter, Sampling::Same);
    }
}

fn large_upsampling<B: Backend>(subject: &Subject<B>) {
    let cases = [
        ((35, 41), [16, 17, 3]),
        ((37, 38), [144, 2, 3]),
        ((4, 499), [16, 3, 3]),
    ];
    for (size, filter) in cases {
        check(subject, size, filter, Sampling::Up);
    }
}

fn no_channels<B: Backend>(subject: &Subject<B>) {
    for (inputs, outputs) in [(0, 8), (8, 0)] {
        let weights = Packed::new(Format::F32, outputs, 9 * inputs, Vec::new());
        assert!(
            weights
                .and_then(|weights| subject.backend.filter(
                    Conv::new(inputs, outputs, 3),
                    &weights,
                    None
                ))
                .is_err()
        );
    }
}

fn time_slices<B: Backend>(subject: &Subject<B>) {
    let mut random = Random(2);
    let stored = random.grid(8, 16 * 3 * 9, 0.1);
    let image = random.grid(5 * 6, 16, 1.0);
    for slice in 0..3 {
        let conv = Conv::new(16, 8, 3).time_slice(slice, 3);
        let filter = subject
            .backend
            .filter(conv, &stored.packed(Format::F32), None)
            .unwrap();
        let found = subject
            .backend
            .conv2d(subject.framed(&image).view(), (5, 6), &filter)
            .unwrap();
        let weight = |output, input, y, x| stored.at(output, ((input * 3 + slice) * 3 + y) * 3 + x);
        subject.check(
            slice,
            &found,
            &reference((&image, (5, 6)), (8, 3, Sampling::Same), weight),
        );
    }
}
