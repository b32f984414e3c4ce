//! Small problems that reach the kernels' ragged edges and go round their rings. Any backend can solve them.
//!
//! Outputs start as zeros, so that a kernel which writes nothing cannot pass on what was left there.

use crate::gpu::layout::{DEVICE_FORMATS, FOUR_BIT_DECODER, INT8_DECODER, MXFP8_DECODER};
use crate::noise::Noise;
use crate::{
    Activation, Adapter, Attention, Backend, Conv, Element, Format, GroupNorm, Linear, Matrix,
    Norm, Output, Packed, Pairing, Precision, Result, Role, Rope, Tensor,
};

/// The size of the weights that a format is checked on.
const ROWS: usize = 40;
const COLS: usize = 768;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Problem {
    Elementwise,
    Matmul,
    /// A matmul whose rows are as wide as a real model's kernels see them, and what [`Self::Elementwise`] leaves out.
    WideRows,
    /// LoRA and LoKr.
    Adapters,
    Conv,
    Attention {
        head_size: usize,
        masked: bool,
    },
    /// Attention whose peaks keep moving.
    RisingScores {
        head_size: usize,
    },
    /// Every kernel that reads this format.
    Format(Format),
    /// Those that read INT8 with ConvRot, and that rotate an input for it.
    ConvRot,
    Nvfp4,
    Mxfp8,
}

/// The values of one result, and how it was computed.
pub struct Answer {
    pub values: Vec<f32>,
    pub precision: Precision,
}

struct Solver<'a, B> {
    backend: &'a B,
    precision: Precision,
    noise: Noise,
    answers: Vec<Answer>,
}

impl Problem {
    /// One for each of a GPU's decoders, with that decoder's name.
    pub fn of_decoders() -> impl Iterator<Item = (Self, &'static str)> {
        let formats = DEVICE_FORMATS.map(|(format, decoder)| (Self::Format(format), decoder));
        let packings = [
            (Self::ConvRot, INT8_DECODER),
            (Self::Nvfp4, FOUR_BIT_DECODER),
            (Self::Mxfp8, MXFP8_DECODER),
        ];
        formats.into_iter().chain(packings)
    }

    /// The operands are the same on every backend and in every precision.
    pub fn solve<B: Backend>(self, backend: &B, precision: Precision) -> Result<Vec<Answer>> {
        let mut solver = Solver {
            backend,
            precision,
            noise: Noise::new(1),
            answers: Vec::new(),
        };
        match self {
            Self::Elementwise => solver.elementwise(),
            Self::Matmul => solver.matmul(),
            Self::WideRows => solver.wide_rows(),
            Self::RisingScores { head_size } => solver.rising_scores(head_size),
            Self::Adapters => solver.adapters(),
            Self::Conv => solver.conv(),
            Self::Attention {
                head_size,
                masked: false,
            } => solver.attention(head_size),
            Self::Attention {
                head_size,
                masked: true,
            } => solver.masked_attention(head_size),
            Self::Format(format) => solver.read(|noise| noise.weights(format, ROWS, COLS)),
            Self::ConvRot => solver.read(|noise| noise.int8(ROWS, COLS)?.with_convrot(256)),
            Self::Nvfp4 => solver.read(|noise| noise.nvfp4(ROWS, COLS)),
            Self::Mxfp8 => solver.read(|noise| noise.mxfp8(ROWS, COLS)),
        }?;
        Ok(solver.answers)
    }
}

impl<B: Backend> Solver<'_, B> {
    fn random(&mut self, rows: usize, cols: usize, element: Element) -> Result<Tensor<B>> {
        self.backend
            .upload(&self.noise.normal(rows * cols, 1.0), rows, cols, element)
    }

    fn activations(&mut self, rows: usize, cols: usize) -> Result<Tensor<B>> {
        self.random(rows, cols, Element::Activation)
    }

    fn vector(&mut self, cols: usize) -> Result<Tensor<B>> {
        self.random(1, cols, Element::F32)
    }

    fn zeros(&self, rows: usize, cols: usize, element: Element) -> Result<Tensor<B>> {
        self.backend
            .upload(&vec![0.0; rows * cols], rows, cols, element)
    }

    fn matrix(&mut self, weights: &Packed, precision: Precision) -> Result<Matrix<B>> {
        let bias = self.vector(weights.rows())?;
        let backend = self.backend.with_precision(precision);
        backend.matrix(std::slice::from_ref(weights), Some(bias), Role::Block)
    }

    fn random_matrix(&mut self, rows: usize, cols: usize) -> Result<Matrix<B>> {
        let weights = self.noise.weights(Format::F16, rows, cols)?;
        self.matrix(&weights, self.precision)
    }

    fn answer(&mut self, result: &Tensor<B>, precision: Precision) -> Result<()> {
        let values = self.backend.download(result)?;
        self.answers.push(Answer { values, precision });
        Ok(())
    }

    fn multiply(&mut self, x: &Tensor<B>, matrix: &Matrix<B>) -> Result<()> {
        let mut out = self.zeros(x.rows(), matrix.rows(), x.element())?;
        self.backend
            .linear_into(x, matrix, Linear::plain(), &mut out)?;
        self.answer(&out, matrix.precision())
    }

    fn elementwise(&mut self) -> Result<()> {
        let backend = self.backend;
        let rows = 37;
        let cols = 1280;
        let mut x = self.activations(rows, cols)?;
        let weight = self.vector(cols)?;
        let shift = self.vector(cols)?;
        let cos = self.random(rows, 128, Element::F32)?;
        let sin = self.random(rows, 128, Element::F32)?;

        let product = backend.multiply(&x, Activation::Silu, &weight)?;
        self.answer(&product, Precision::Exact)?;
        let misaligned = backend.activate(x.slice_cols(3..70), Activation::Tanh)?;
        self.answer(&misaligned, Precision::Exact)?;
        let normed = backend.norm(&x, Norm::layer(1e-6).weight(&weight).shift(&shift))?;
        self.answer(&normed, Precision::Exact)?;
        let grouped = backend.group_norm(&x, GroupNorm::new(32, 1e-6, &weight, &shift))?;
        self.answer(&grouped, Precision::Exact)?;
        let rope = Rope::new(128).norm(weight.slice_cols(..128), 1e-6);
        backend.rope(&mut x, rope.rotate(&cos, &sin, Pairing::HalfSplit))?;
        self.answer(&x, Precision::Exact)
    }

    fn matmul(&mut self) -> Result<()> {
        const TOKENS: usize = 270;
        let x = self.activations(TOKENS, 776)?;
        let large = self.random_matrix(1400, 776)?;
        self.multiply(&x, &large)?;

        // The first takes the tall or the smallest tile, and the second the one that is checked.
        self.full_epilogue(TOKENS, 56)?;
        self.full_epilogue(TOKENS, 696)
    }

    /// A matmul with all that an epilogue can do.
    fn full_epilogue(&mut self, tokens: usize, outputs: usize) -> Result<()> {
        const INPUTS: usize = 264;
        let x = self.activations(tokens, INPUTS)?;
        let mut stream = self.activations(tokens, outputs)?;
        let gate = self.vector(outputs)?;
        let gated = self.random_matrix(2 * outputs, INPUTS)?;
        let fused = Linear::normed(Norm::rms(1e-6)).gated(Activation::Silu);
        let out = Output::gated_residual(&mut stream, &gate);
        self.backend.linear_into(&x, &gated, fused, out)?;
        self.answer(&stream, self.precision)
    }

    fn wide_rows(&mut self) -> Result<()> {
        const TOKENS: usize = 140;
        let backend = self.backend;
        let mut x = self.activations(TOKENS, 1280)?;
        let matrix = self.random_matrix(136, 1280)?;
        self.multiply(&x, &matrix)?;

        for activation in [Activation::Gelu, Activation::GeluTanh] {
            self.answer(&backend.activate(&x, activation)?, Precision::Exact)?;
        }
        let cos = self.random(TOKENS, 64, Element::F32)?;
        let sin = self.random(TOKENS, 64, Element::F32)?;
        backend.rope(&mut x, Rope::new(64).rotate(&cos, &sin, Pairing::Adjacent))?;
        self.answer(&x, Precision::Exact)
    }

    fn adapters(&mut self) -> Result<()> {
        let x = self.activations(70, 264)?;
        let matrix = self.random_matrix(160, 264)?;
        let mut factor = |rows, cols| self.noise.weights(Format::F16, rows, cols);
        let lora = Adapter::low_rank(0, 1.0, factor(160, 12)?, factor(12, 264)?)?;
        let lokr = Adapter::kronecker(0, 1.0, factor(4, 4)?, factor(40, 66)?);
        self.backend.adapt(&matrix, &[lora, lokr])?;
        self.multiply(&x, &matrix)
    }

    fn conv(&mut self) -> Result<()> {
        const INPUTS: usize = 72;
        let size = (22, 26);
        let x = self.activations(size.0 * size.1, INPUTS)?;
        let convs = [
            (136, Conv::new(INPUTS, 136, 3)),
            (24, Conv::new(INPUTS, 24, 3).upsampling()),
            (24, Conv::new(INPUTS, 24, 3).downsampling()),
        ];
        for (outputs, conv) in convs {
            let weights = self.noise.weights(Format::F32, outputs, 9 * INPUTS)?;
            let filter = self
                .backend
                .filter(conv, &weights, Some(self.vector(outputs)?))?;
            let (height, width) = filter.output_size(size);
            let mut image = self.activations(height * width, outputs)?;
            self.backend
                .conv2d_into(&x, size, &filter, Output::residual(&mut image))?;
            self.answer(&image, Precision::Exact)?;
        }
        Ok(())
    }

    /// Two query heads that share their keys.
    fn attend(
        &mut self,
        queries: usize,
        keys: usize,
        head_size: usize,
        attention: Attention<'_, B>,
    ) -> Result<()> {
        let q = self.activations(queries, 2 * head_size)?;
        let kv = self.activations(keys, 2 * head_size)?;
        let [k, v] = kv.chunks();
        let mut out = self.zeros(queries, q.cols(), Element::Activation)?;
        self.backend.attention_into(
            [q.view(), k, v],
            attention.precision(self.precision),
            &mut out,
        )?;
        self.answer(&out, self.precision)
    }

    fn attention(&mut self, head_size: usize) -> Result<()> {
        self.attend(570, 650, head_size, Attention::new(head_size))
    }

    fn rising_scores(&mut self, head_size: usize) -> Result<()> {
        const LENGTH: usize = 200;
        let backend = self.backend;
        let upload = |value: &dyn Fn(usize) -> f32| {
            let values = Vec::from_iter((0..LENGTH * head_size).map(|at| value(at / head_size)));
            backend.upload(&values, LENGTH, head_size, Element::Activation)
        };
        // From one key to the next, a query's score rises by 0 to 1/4.
        let q = upload(&|query| (query % 5) as f32 / (16 * head_size) as f32)?;
        let k = upload(&|key| key as f32)?;
        let v = self.activations(LENGTH, head_size)?;
        let out = backend.attention(
            [q.view(), k.view(), v.view()],
            Attention::new(head_size).scale(1.0),
        )?;
        self.answer(&out, Precision::Exact)
    }

    fn masked_attention(&mut self, head_size: usize) -> Result<()> {
        const LENGTH: usize = 150;
        let bias = self.random(2 * LENGTH, LENGTH, Element::F32)?;
        let attention = Attention::new(head_size)
            .causal()
            .bias(&bias)
            .sequences([LENGTH; 2]);
        self.attend(2 * LENGTH, 2 * LENGTH, head_size, attention)
    }

    /// Every kernel that reads the weights which `draw` gives.
    fn read(&mut self, draw: impl Fn(&mut Noise) -> Result<Packed>) -> Result<()> {
        let weights = draw(&mut self.noise)?;
        let decoded = self.backend.decode(&weights, Element::F32)?;
        self.answer(&decoded, Precision::Exact)?;

        let exact = self.matrix(&weights, Precision::Exact)?;
        let rounded = self.matrix(&weights, self.precision)?;
        let one_float_row = self.vector(COLS)?;
        let few_tokens = self.activations(9, COLS)?;
        let many_tokens = self.activations(65, COLS)?;
        self.multiply(&one_float_row, &exact)?;
        self.multiply(&few_tokens, &exact)?;
        self.multiply(&many_tokens, &exact)?;
        self.multiply(&few_tokens, &rounded)
    }
}
