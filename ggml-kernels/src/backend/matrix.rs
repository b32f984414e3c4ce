//! A Linear's weights on a backend, and the settings that decide how they are kept and multiplied.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Backend, Tensor};
use crate::Cancel;

/// How a model's main blocks multiply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Decoded weights times the activations, with no more error than a dense model has.
    #[default]
    Exact,
    /// 8-bit integer arithmetic, which adds about 1% of error to each matmul. CUDA also attends in 8 bits, and some CPUs in 16.
    Fast,
}

impl Precision {
    /// `exact` or `fast`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Fast => "fast",
        }
    }
}

/// What a matrix is to its model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// An embedder, a last layer or the like: always exact and always resident.
    Stem,
    /// Part of a repeated block: it follows the backend's [`Precision`], and may be streamed.
    Block,
    /// Part of a repeated block that is too sensitive for 8 bits. It is exact, except that in
    /// [`Precision::Fast`] a CPU may multiply 16-bit integers, which round far more finely.
    SensitiveBlock,
    /// Part of a repeated block that must not be rounded: always exact, and it may be streamed.
    ExactBlock,
}

/// The settings of one handle to a backend: how it treats the [`Role::Block`] matrices that are made through it, and
/// what stops it.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub precision: Precision,
    pub streamed_share: f64,
    pub cancel: Cancel,
    /// Shared by the handle's clones.
    tally: Arc<Tally>,
}

/// The bytes of the block matrices so far.
#[derive(Debug, Default)]
struct Tally {
    all: AtomicU64,
    streamed: AtomicU64,
}

/// What a [`Policy`] decided for one matrix.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub precision: Precision,
    /// Whether 16-bit integers will do where `precision` is exact. It means nothing to a GPU.
    pub may_use_shorts: bool,
    /// Whether the bytes stay on the host and travel for each use. It means nothing to the CPU.
    pub streamed: bool,
    /// Whether a GPU with memory to spare keeps it decoded.
    pub may_be_kept: bool,
}

impl Policy {
    pub(crate) fn stream(&mut self, share: f64) {
        self.streamed_share = share.clamp(0.0, 1.0);
        self.tally = Arc::default();
    }

    /// Spreads the streamed matrices evenly, so that their transfers hide behind the resident ones' arithmetic.
    pub(crate) fn place(&self, role: Role, bytes: u64) -> Placement {
        if role == Role::Stem {
            return Placement {
                precision: Precision::Exact,
                may_use_shorts: false,
                streamed: false,
                may_be_kept: false,
            };
        }
        let all = self
            .tally
            .all
            .fetch_add(bytes, Relaxed)
            .saturating_add(bytes);
        let streamed_so_far = self.tally.streamed.load(Relaxed);
        let streamed = (streamed_so_far as f64) < self.streamed_share * all as f64;
        if streamed {
            self.tally.streamed.fetch_add(bytes, Relaxed);
        }
        let precision = match role {
            Role::Block => self.precision,
            Role::Stem | Role::SensitiveBlock | Role::ExactBlock => Precision::Exact,
        };
        Placement {
            precision,
            may_use_shorts: role == Role::SensitiveBlock && self.precision == Precision::Fast,
            streamed,
            may_be_kept: !streamed,
        }
    }
}

/// An opaque handle to packed weights and their bias. Clones share the weights, and their adapters.
pub struct Matrix<B: Backend>(pub(crate) Arc<Stored<B>>);

pub(crate) struct Stored<B: Backend> {
    pub rows: usize,
    pub cols: usize,
    pub precision: Precision,
    /// As in its [`Placement`].
    pub may_use_shorts: bool,
    pub weights: B::Weights,
    /// One F32 row.
    pub bias: Option<Tensor<B>>,
}

impl<B: Backend> Matrix<B> {
    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.0.rows
    }

    /// The number of inputs.
    pub fn cols(&self) -> usize {
        self.0.cols
    }

    /// That of the handle that it was made through, if its role is [`Role::Block`].
    pub fn precision(&self) -> Precision {
        self.0.precision
    }
}

impl<B: Backend> Clone for Matrix<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B: Backend> fmt::Debug for Matrix<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Matrix({} x {})", self.rows(), self.cols())
    }
}
