//! A kernel with its operands, which are given by the names that its source declares.

use super::span::{Span, Target};
use crate::wgpu::shaders::preprocess::Program;
use crate::wgpu::shaders::shader::Shader;

/// The arithmetic that takes about as long as moving one value through memory.
const OPERATIONS_OF_A_MOVE: f64 = 200.0;

/// What one item of a kernel does.
#[derive(Clone, Copy)]
pub enum Cost {
    MultiplyAdds(usize),
    /// The values of a kernel that is bound by memory.
    Moves(usize),
}

impl Cost {
    /// In operations of arithmetic, or what takes as long.
    pub fn operations(self) -> f64 {
        match self {
            Self::MultiplyAdds(count) => 2.0 * count as f64,
            Self::Moves(count) => OPERATIONS_OF_A_MOVE * count as f64,
        }
    }
}

pub struct Launch {
    pub shader: Shader,
    buffers: Vec<(&'static str, wgpu::Buffer)>,
    spans: Vec<(&'static str, [u32; 4])>,
    numbers: Vec<(&'static str, u32)>,
}

fn find<'a, T>(named: &'a [(&str, T)], name: &str) -> Option<&'a T> {
    named
        .iter()
        .find(|(known, _)| *known == name)
        .map(|(_, value)| value)
}

impl Launch {
    pub fn new(shader: Shader) -> Self {
        Self {
            shader,
            buffers: Vec::new(),
            spans: Vec::new(),
            numbers: Vec::new(),
        }
    }

    /// For `#read` and `#write`.
    pub fn buffer(mut self, name: &'static str, buffer: &wgpu::Buffer) -> Self {
        self.buffers.push((name, buffer.clone()));
        self
    }

    /// For `#input` and `#output`. It may be left out.
    pub fn tensor<'a>(mut self, name: &'static str, span: impl Into<Option<&'a Span>>) -> Self {
        let Some(span) = span.into() else {
            return self;
        };
        if !span.is_aligned() {
            self.shader.unaligned.push(name);
        }
        // No buffer has more values than 32 bits count.
        let fields = [span.offset, span.stride, span.rows, span.cols];
        self.spans.push((name, fields.map(|field| field as u32)));
        self.buffer(name, &span.buffer)
    }

    pub fn target(self, target: &Target) -> Self {
        self.tensor("out", &target.span)
            .tensor("gate", &target.gate)
            .number("residual", target.residual.into())
    }

    pub fn number(mut self, name: &'static str, value: usize) -> Self {
        self.numbers.push((name, value as u32));
        self
    }

    pub fn float(mut self, name: &'static str, value: f32) -> Self {
        self.numbers.push((name, value.to_bits()));
        self
    }

    pub fn bound(&self, name: &str) -> Option<&wgpu::Buffer> {
        find(&self.buffers, name)
    }

    /// The words of the shader's `Arguments`, for the dispatch that starts at `first_item`.
    pub fn arguments(&self, program: &Program, first_item: usize) -> Vec<u32> {
        let mut words = Vec::new();
        for name in &program.tensors {
            words.extend(find(&self.spans, name).unwrap_or(&[0; 4]));
        }
        for number in &program.numbers {
            words.push(match (number.name, find(&self.numbers, number.name)) {
                ("first_item", _) => first_item as u32,
                (_, Some(&given)) => given,
                (_, None) if number.is_optional => 0,
                (name, None) => panic!("{} needs {name}", self.shader),
            });
        }
        words
    }
}
