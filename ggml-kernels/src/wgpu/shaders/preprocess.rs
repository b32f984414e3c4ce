//! What WGSL lacks: files that include each other, variants, unrolled loops, and operands by name.
//!
//! | Line | Meaning |
//! |---|---|
//! | `#include NAME` | the file `NAME.wgsl`, unless it is there already |
//! | `#if FLAG`, `#else`, `#end` | lines for one variant |
//! | `#const NAME = A * B / C` | a `u32` that later `#` lines can use too. It is worked out from the left. `/` must leave no remainder, and `div_ceil` rounds up |
//! | `#for i in COUNT`, `#end` | a loop that is unrolled, so that what `i` indexes stays in registers on every driver |
//! | `#argument name: u32` | a number that the launcher gives, as `args.name` |
//! | `#optional name: u32` | the same, but 0 if the launcher gives none |
//! | `#input x`, `#output x`, each perhaps with `: TYPE` | a rectangle of a tensor. See `tensor.wgsl` |
//! | `#read name: TYPE`, `#write name: TYPE` | a whole buffer |
//!
//! The sources are part of the program, so a mistake in them is a panic, which a test finds.

use std::collections::HashMap;

use super::shader::Shader;
use super::sources::source;

/// A shader's WGSL, and how it takes its operands.
#[derive(Default)]
pub struct Program {
    pub wgsl: String,
    /// They are bound from 1 on. The arguments are binding 0.
    pub buffers: Vec<Binding>,
    /// The arguments start with the span of each of these.
    pub tensors: Vec<&'static str>,
    /// These follow.
    pub numbers: Vec<Number>,
}

pub struct Number {
    pub name: &'static str,
    of_type: &'static str,
    pub is_optional: bool,
}

pub struct Binding {
    pub name: &'static str,
    pub is_written: bool,
}

struct Preprocessor {
    program: Program,
    flags: Vec<&'static str>,
    constants: HashMap<&'static str, usize>,
    unaligned: Vec<&'static str>,
    included: Vec<&'static str>,
}

pub fn preprocess(shader: &Shader) -> Program {
    let mut preprocessor = Preprocessor {
        program: Program::default(),
        flags: shader.flags.clone(),
        constants: HashMap::new(),
        unaligned: shader.unaligned.clone(),
        included: Vec::new(),
    };
    if shader.flags.contains(&"OF_F16") {
        preprocessor.write("enable f16;");
    }
    if shader.source.ends_with("cooperative") {
        preprocessor.write("enable wgpu_cooperative_matrix;");
        // naga takes a subgroup's number to differ between its threads, and reports that under this name.
        preprocessor.write("diagnostic(off, derivative_uniformity);");
    }
    for &(name, value) in &shader.constants {
        preprocessor.define(name, value);
    }
    preprocessor.include("common");
    preprocessor.include(shader.source);
    preprocessor.declare_arguments();
    preprocessor.program
}

/// Where the block that `lines` start in has its `#else`, if it has one, and its `#end`.
fn block_ends(lines: &[&str]) -> (Option<usize>, usize) {
    let mut depth = 0;
    let mut otherwise = None;
    for (at, line) in lines.iter().enumerate() {
        match line.split_whitespace().next() {
            Some("#if" | "#for") => depth += 1,
            Some("#else") if depth == 0 => otherwise = Some(at),
            Some("#end") if depth == 0 => return (otherwise, at),
            Some("#end") => depth -= 1,
            _ => {}
        }
    }
    panic!("a block has no #end");
}

impl Preprocessor {
    fn write(&mut self, line: &str) {
        self.program.wgsl.push_str(line);
        self.program.wgsl.push('\n');
    }

    fn define(&mut self, name: &'static str, value: usize) {
        self.constants.insert(name, value);
        self.write(&format!("const {name} = {value}u;"));
    }

    fn include(&mut self, name: &'static str) {
        if !self.included.contains(&name) {
            self.included.push(name);
            self.expand(&Vec::from_iter(source(name).lines()));
        }
    }

    fn expand(&mut self, mut lines: &[&'static str]) {
        while let [line, rest @ ..] = lines {
            lines = rest;
            let line = line.trim_start();
            if !line.starts_with('#') {
                self.write(line);
                continue;
            }
            let (directive, words) = line.split_once(' ').unwrap_or((line, ""));
            let (name, of_type) = words.split_once(": ").unwrap_or((words, "f32"));
            match directive {
                "#include" => self.include(words),
                "#if" => lines = self.choose(words, rest),
                "#for" => lines = self.unroll(words, rest),
                "#const" => {
                    let (name, product) = words.split_once(" = ").expect("a constant has a value");
                    self.define(name, self.evaluate(product));
                }
                "#argument" | "#optional" => self.program.numbers.push(Number {
                    name,
                    of_type,
                    is_optional: directive == "#optional",
                }),
                "#input" | "#output" => self.declare_tensor(name, of_type, directive == "#output"),
                "#read" | "#write" => {
                    let declaration = self.bind(name, directive == "#write");
                    self.write(&format!("{declaration} {name}: {of_type};"));
                }
                _ => panic!("{line} is out of place"),
            }
        }
    }

    /// Returns the lines after the block.
    fn choose<'a>(&mut self, flag: &str, lines: &'a [&'static str]) -> &'a [&'static str] {
        let (otherwise, end) = block_ends(lines);
        if self.flags.contains(&flag) {
            self.expand(&lines[..otherwise.unwrap_or(end)]);
        } else if let Some(otherwise) = otherwise {
            self.expand(&lines[otherwise + 1..end]);
        }
        &lines[end + 1..]
    }

    /// Returns the lines after the block.
    fn unroll<'a>(&mut self, header: &str, lines: &'a [&'static str]) -> &'a [&'static str] {
        let (index, count) = header.split_once(" in ").expect("a loop has a count");
        let (_, end) = block_ends(lines);
        for value in 0..self.evaluate(count) {
            self.write(&format!("{{ const {index} = {value}u;"));
            self.expand(&lines[..end]);
            self.write("}");
        }
        &lines[end + 1..]
    }

    fn evaluate(&self, product: &str) -> usize {
        let mut result = 1_usize;
        let mut operator = "*";
        for word in product.split(' ') {
            if matches!(word, "*" | "/" | "div_ceil") {
                operator = word;
                continue;
            }
            let known = word.parse().ok().or(self.constants.get(word).copied());
            let value = known.unwrap_or_else(|| panic!("{word} is not a constant"));
            assert!(
                operator != "/" || result.is_multiple_of(value),
                "{product} is not whole"
            );
            result = match operator {
                "*" => result * value,
                _ => result.div_ceil(value),
            };
        }
        result
    }

    /// Returns the start of the buffer's declaration.
    fn bind(&mut self, name: &'static str, is_written: bool) -> String {
        self.program.buffers.push(Binding { name, is_written });
        let binding = self.program.buffers.len();
        let access = if is_written { "read_write" } else { "read" };
        format!("@group(0) @binding({binding}) var<storage, {access}>")
    }

    fn declare_tensor(&mut self, name: &'static str, scalar: &str, is_written: bool) {
        let declaration = self.bind(name, is_written);
        self.program.tensors.push(name);

        let outer_flags = self.flags.len();
        self.flags.extend(is_written.then_some("IS_OUTPUT"));
        self.flags
            .extend(self.unaligned.contains(&name).then_some("IS_UNALIGNED"));
        let start = self.program.wgsl.len();
        self.expand(&Vec::from_iter(source("tensor").lines()));
        self.flags.truncate(outer_flags);

        let template = self.program.wgsl.split_off(start);
        let named = template.replace("NAME", name).replace("SCALAR", scalar);
        self.write(&named.replace("BUFFER", &declaration));
    }

    fn declare_arguments(&mut self) {
        let Program {
            tensors, numbers, ..
        } = &self.program;
        let spans = tensors.iter().map(|name| format!("{name}: Span,"));
        let numbers = numbers
            .iter()
            .map(|Number { name, of_type, .. }| format!("{name}: {of_type},"));
        let fields: String = spans.chain(numbers).collect();
        self.write(&format!("struct Arguments {{ {fields} }}"));
        self.write("@group(0) @binding(0) var<uniform> args: Arguments;");
    }
}
