//! What names one kernel.

use std::fmt;

/// A source file, and the constants that it is built with.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    pub source: &'static str,
    /// Those that `#if` asks for.
    pub flags: Vec<&'static str>,
    pub constants: Vec<(&'static str, usize)>,
    /// The tensors whose rows are not whole, aligned cells.
    pub unaligned: Vec<&'static str>,
}

impl Shader {
    pub fn new(source: &'static str) -> Self {
        Self {
            source,
            flags: Vec::new(),
            constants: Vec::new(),
            unaligned: Vec::new(),
        }
    }

    pub fn flag(mut self, name: &'static str) -> Self {
        self.flags.push(name);
        self
    }

    pub fn flag_if(self, is_set: bool, name: &'static str) -> Self {
        if is_set { self.flag(name) } else { self }
    }

    pub fn constant(mut self, name: &'static str, value: usize) -> Self {
        self.constants.push((name, value));
        self
    }
}

/// Such as `gemm OF_F32 SILU GATED`.
impl fmt::Display for Shader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.source)?;
        self.flags.iter().try_for_each(|flag| write!(f, " {flag}"))
    }
}
