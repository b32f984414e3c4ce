//! What can go wrong in a backend.

use crate::FormatError;

/// The result of a backend operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a backend could not be opened, or an operation could not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operands of an operation do not fit each other.
    #[error("{operation}: {problem}")]
    #[non_exhaustive]
    Operands {
        /// The operation's name.
        operation: &'static str,
        /// What was found, and what was expected.
        problem: String,
    },
    /// Packed bytes could not be decoded.
    #[error(transparent)]
    Format(#[from] FormatError),
    /// Values were asked of a [`Packed`](crate::Packed) that has a shape and no bytes.
    #[error(
        "these weights were read from a header alone, so only the dry-run backend can take them"
    )]
    NoData,
    /// The machine has no driver for this kind of GPU, or no such GPU.
    #[error("{0}")]
    NoDevice(String),
    /// The GPU or its driver is too old.
    #[error("{0}")]
    UnsupportedDevice(String),
    /// A kernel gave wrong answers on this device, and no other can stand in for it.
    #[error("{0}")]
    FailedCheck(String),
    /// A setting of a GPU backend is unknown, or could not be stored.
    #[error("{0}")]
    Setting(String),
    /// An allocation failed.
    #[error("out of memory: {}", shortage(*.requested, *.in_use))]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the allocation, in bytes. Both numbers are 0 if it was the driver's own.
        requested: u64,
        /// The bytes that the backend held at that moment.
        in_use: u64,
    },
    /// The handle's [`Cancel`](crate::Cancel) flag was set. What the operation was writing is unspecified.
    #[error("the work was cancelled")]
    Cancelled,
    /// The device or its driver reported a failure.
    #[error("{0}")]
    Device(String),
}

fn size(bytes: u64) -> String {
    match bytes {
        ..1_000_000_000 => format!("{:.1} MB", bytes as f64 / 1e6),
        _ => format!("{:.2} GB", bytes as f64 / 1e9),
    }
}

/// Returns [`Error::Operands`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $operation:expr, $($problem:tt)+) => {
        if !$condition {
            return Err($crate::Error::Operands { operation: $operation, problem: format!($($problem)+) });
        }
    };
}
pub(crate) use require;

fn shortage(requested: u64, in_use: u64) -> String {
    if requested == 0 {
        return "the driver has no room for its own needs".into();
    }
    let requested = size(requested);
    let in_use = size(in_use);
    format!("{requested} more were needed, with {in_use} in use")
}
