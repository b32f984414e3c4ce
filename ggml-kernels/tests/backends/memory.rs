use ggml_kernels::{
    Activation, Adapter, Attention, Backend, Conv, Element, Filter, Format, GroupNorm, Linear,
    Matrix, Norm, Output, Precision, Result, Role, Rope, Tensor,
};

use crate::adapters::chain;
use crate::grid::{Grid, Random};
use crate::subject::Subject;

on_every_backend!(
    operands_may_reach_past_two_gibibytes,
    the_dry_run_knows_the_peak
);

/// A transformer block followed by a convolution, which between them use every operation.
pub struct Toy<B: Backend> {
    x: Tensor<B>,
    ones: Tensor<B>,
    width: usize,
    matrices: [Matrix<B>; 3],
    filter: Filter<B>,
}

impl<B: Backend> Toy<B> {
    pub fn new(backend: &B, tokens: usize, width: usize) -> Result<Self> {
        let mut random = Random(1);
        let x = backend.upload(
            &random.grid(tokens, width, 1.0).floats(),
            tokens,
            width,
            Element::Activation,
        )?;
        let mut matrix = |rows, cols| {
            backend.matrix(
                &[random.weights(Format::Q8_0, rows, cols)],
                None,
                Role::Block,
            )
        };
        let matrices = [
            matrix(3 * width, width)?,
            matrix(4 * width, width)?,
            matrix(width, 2 * width)?,
        ];
        let up = random.weights(Format::F16, width, 4);
        let down = random.weights(Format::F16, 4, width);
        let left = random.weights(Format::F16, 2, 2);
        let right = random.weights(Format::F16, 8, width / 2);
        backend.adapt(
            &matrices[0],
            &[
                Adapter::low_rank(0, 0.5, up, down)?,
                Adapter::kronecker(8, 0.5, left, right),
            ],
        )?;
        let blank = Grid::from_fn(4 * width, width, |_, _| 0.0);
        backend.adapt(&matrices[1], &chain(&mut random, &blank).0)?;
        let filter = backend.filter(
            Conv::new(width, 8, 3),
            &random.weights(Format::F32, 8, 9 * width),
            None,
        )?;
        Ok(Self {
            x,
            ones: backend.upload(&vec![1.0; width], 1, width, Element::F32)?,
            width,
            matrices,
            filter,
        })
    }

    pub fn step(&self, backend: &B) -> Result<Tensor<B>> {
        let [qkv, up, down] = &self.matrices;
        let mut qkv = backend.linear(&self.x, qkv, Linear::normed(Norm::rms(1e-6)))?;
        backend.rope(
            qkv.slice_cols_mut(..2 * self.width),
            Rope::new(64).norm(self.ones.slice_cols(..64), 1e-6),
        )?;
        let mut x = backend.attention(qkv.chunks(), Attention::new(64))?;
        drop(qkv);
        let hidden = backend.linear(
            &backend.norm(&x, Norm::layer(1e-6))?,
            up,
            Linear::plain().gated(Activation::Gelu),
        )?;
        backend.linear_into(&hidden, down, Linear::plain(), Output::residual(&mut x))?;
        backend.add(&self.x, 0.5, &mut x)?;
        let x = backend.group_norm(&x, GroupNorm::new(8, 1e-6, &self.ones, &self.ones))?;
        backend.conv2d(&x, (x.rows() / 2, 2), &self.filter)
    }
}

fn peak<B: Backend>(backend: &B, tokens: usize) -> u64 {
    backend.trim().unwrap();
    backend.reset_peak();
    let before = backend.memory().in_use;
    Toy::new(backend, tokens, 128)
        .and_then(|toy| toy.step(backend))
        .unwrap();
    backend.trim().unwrap();
    assert_eq!(backend.memory().in_use, before, "memory was not given back");
    backend.memory().peak - before
}

fn the_dry_run_knows_the_peak<B: Backend>(subject: &Subject<B>) {
    use Precision::{Exact, Fast};
    for case @ (tokens, precision, streamed) in [
        (2, Exact, 0.0),
        (70, Exact, 0.0),
        (70, Fast, 0.0),
        (70, Fast, 0.5),
    ] {
        let backend = subject
            .backend
            .with_precision(precision)
            .with_streaming(streamed);
        assert_eq!(backend.dry_run().queues_work(), backend.queues_work());
        assert_eq!(
            peak(&backend.dry_run(), tokens),
            peak(&backend, tokens),
            "{}, {case:?}",
            subject.name
        );
    }
}

/// A few columns of a huge tensor make kernels compute offsets past 2³¹ bytes, with little
/// arithmetic to do.
fn operands_may_reach_past_two_gibibytes<B: Backend>(subject: &Subject<B>) {
    let backend = &subject.backend;
    let mut random = Random(2);
    let rows = 384;
    let cols = 128;
    let x = subject.upload(&random.grid(rows, cols, 1.0), Element::Activation);
    let ones = backend
        .upload(&vec![1.0; cols], 1, cols, Element::F32)
        .unwrap();
    let weights = [random.weights(Format::Q8_0, cols, cols)];
    let [exact, fast] = [Precision::Exact, Precision::Fast].map(|precision| {
        backend
            .with_precision(precision)
            .matrix(&weights, None, Role::Block)
            .unwrap()
    });
    let filter = backend
        .filter(
            Conv::new(cols, cols, 3),
            &random.weights(Format::F32, cols, 9 * cols),
            None,
        )
        .unwrap();

    let run = |stride| -> Result<Vec<Vec<f32>>> {
        let mut huge = backend.empty(rows, stride, Element::Activation)?;
        backend.copy(&x, huge.slice_cols_mut(..cols))?;
        backend.linear_into(
            &x,
            &exact,
            Linear::plain(),
            Output::residual(huge.slice_cols_mut(..cols)),
        )?;
        backend.conv2d_into(
            &x,
            (24, 16),
            &filter,
            Output::residual(huge.slice_cols_mut(..cols)),
        )?;
        backend.rope(
            huge.slice_cols_mut(..cols),
            Rope::new(cols).norm(&ones, 1e-6),
        )?;
        let far = huge.slice_cols(..cols);
        let results = [
            backend.linear(far, &exact, Linear::plain())?,
            backend.linear(far, &fast, Linear::normed(Norm::rms(1e-6)))?,
            backend.norm(far, Norm::layer(1e-6))?,
            backend.attention([far; 3], Attention::new(cols))?,
            backend.conv2d(far, (24, 16), &filter)?,
            backend.group_norm(far, GroupNorm::new(8, 1e-6, &ones, &ones))?,
        ];
        results
            .iter()
            .map(|result| backend.download(result))
            .collect()
    };
    let dry = backend.dry_run();
    let value_bytes = dry
        .empty(1, 1 << 20, Element::Activation)
        .map(|_probe| dry.memory().in_use >> 20)
        .unwrap();
    // An adapter goes as far as its largest buffer does.
    let largest = backend.largest_buffer().unwrap_or(u64::MAX);
    let row_bytes = (largest / rows as u64 / 16 * 16).min(6_000_000);
    assert!(
        run((row_bytes / value_bytes) as usize).unwrap() == run(cols).unwrap(),
        "{}",
        subject.name
    );
    backend.trim().unwrap();
}
