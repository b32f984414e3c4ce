//! Counting the bytes that a backend holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A backend's own allocations. Weights that stay in a file's mapping are not among them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// The bytes held now.
    pub in_use: u64,
    /// The most bytes held at once since the backend was opened, or since its peak was reset.
    pub peak: u64,
    /// The bytes of the decoded weights that are kept while memory is spare, which are in neither of the above. A dry
    /// run has those that could be kept. See [`Backend::keep_decoded`](crate::Backend::keep_decoded).
    pub kept: u64,
    /// The bytes of the largest tensor or buffer of scratch that a dry run has met. See
    /// [`Backend::largest_buffer`](crate::Backend::largest_buffer).
    pub largest: u64,
}

/// The running total behind [`Memory`].
#[derive(Debug, Default)]
pub struct Meter {
    in_use: AtomicU64,
    peak: AtomicU64,
    kept: AtomicU64,
    largest: AtomicU64,
}

/// Bytes that count until this is dropped.
#[derive(Debug)]
pub struct Charge {
    meter: Arc<Meter>,
    bytes: u64,
    is_kept: bool,
}

impl Meter {
    pub(crate) fn charge(self: &Arc<Self>, bytes: u64) -> Charge {
        self.peak.fetch_max(
            self.in_use.fetch_add(bytes, Relaxed).saturating_add(bytes),
            Relaxed,
        );
        Charge {
            meter: self.clone(),
            bytes,
            is_kept: false,
        }
    }

    /// A charge for what must lie in one buffer.
    pub(crate) fn charge_buffer(self: &Arc<Self>, bytes: u64) -> Charge {
        self.largest.fetch_max(bytes, Relaxed);
        self.charge(bytes)
    }

    pub(crate) fn charge_kept(self: &Arc<Self>, bytes: u64) -> Charge {
        self.kept.fetch_add(bytes, Relaxed);
        Charge {
            meter: self.clone(),
            bytes,
            is_kept: true,
        }
    }

    pub(crate) fn read(&self) -> Memory {
        Memory {
            in_use: self.in_use.load(Relaxed),
            peak: self.peak.load(Relaxed),
            kept: self.kept.load(Relaxed),
            largest: self.largest.load(Relaxed),
        }
    }

    pub(crate) fn reset_peak(&self) {
        self.peak.store(self.in_use.load(Relaxed), Relaxed);
    }
}

impl Charge {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let total = if self.is_kept {
            &self.meter.kept
        } else {
            &self.meter.in_use
        };
        total.fetch_sub(self.bytes, Relaxed);
    }
}
