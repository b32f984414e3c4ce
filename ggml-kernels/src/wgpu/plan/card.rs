//! What the choice of kernels depends on.

use std::fmt;

// What the kernels need of an adapter.
pub const WORKGROUP_BYTES: u32 = 32 << 10;
pub const THREADS: u32 = 256;
pub const COOPERATIVE_THREADS: u32 = 512;
pub const BUFFERS: u32 = 8;

/// Where an adapter computes. The best kind comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum AdapterKind {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A virtual machine's GPU, or one whose driver does not say.
    Other,
    /// A driver that computes on the CPU, such as lavapipe or WARP. [`Cpu`](crate::Cpu) is far quicker.
    Software,
}

impl fmt::Display for AdapterKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Discrete => "discrete",
            Self::Integrated => "integrated",
            Self::Other => "other",
            Self::Software => "software",
        })
    }
}

/// The sizes between which a driver chooses for each shader.
#[derive(Clone, Copy, Debug)]
pub struct SubgroupSizes {
    pub least: usize,
    pub largest: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub kind: AdapterKind,
    pub subgroups: Option<SubgroupSizes>,
    /// The side of its cooperative matrices that multiply in F16 and sum in F32, if it has any.
    pub fragment_side: Option<usize>,
    /// Whether a dot product of four int8 is one instruction.
    pub has_int8_dot: bool,
    /// Whether a thread has only about 64 registers, as on Intel's GPUs.
    pub has_few_registers: bool,
    /// Whether work can fail without an error, as on Metal.
    pub fails_silently: bool,
    /// The most bytes that can be both allocated and bound at once.
    pub largest_buffer: usize,
}

impl Card {
    /// A desktop GPU with no cooperative matrices, which takes the most scratch.
    pub fn typical() -> Self {
        Self {
            kind: AdapterKind::Discrete,
            subgroups: Some(SubgroupSizes {
                least: 32,
                largest: 64,
            }),
            fragment_side: None,
            has_int8_dot: true,
            has_few_registers: false,
            fails_silently: false,
            largest_buffer: i32::MAX as usize,
        }
    }
}
