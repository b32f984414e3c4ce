//! Asking for cache lines without waiting for them.

/// Into the L2 cache, for use in a while. The index need not be within `values`.
#[inline(always)]
pub fn prefetch_at<T>(values: &[T], index: usize) {
    request::<false>(values.as_ptr().wrapping_add(index).cast());
}

/// [`prefetch_at`] for all of `values`.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    (0..values.len())
        .step_by(64 / size_of::<T>())
        .for_each(|index| prefetch_at(values, index));
}

/// Into the L1 cache, `len` of `values` from `start` on.
#[inline(always)]
pub fn prefetch_near<T>(values: &[T], start: usize, len: usize) {
    for index in (0..len).step_by(64 / size_of::<T>()) {
        request::<true>(values.as_ptr().wrapping_add(start + index).cast());
    }
}

/// Floats that are wanted soon. It is only their address, so another thread may be writing them.
#[derive(Clone, Copy)]
pub struct Upcoming {
    address: usize,
    pub floats: usize,
}

impl Upcoming {
    pub const NOTHING: Self = Self {
        address: 0,
        floats: 0,
    };

    #[inline(always)]
    pub fn of(values: &[f32]) -> Self {
        Self {
            address: values.as_ptr().addr(),
            floats: values.len(),
        }
    }

    /// As much memory as `bytes` take, `distance` further on.
    #[inline(always)]
    pub fn after(bytes: &[u8], distance: usize) -> Self {
        Self {
            address: bytes.as_ptr().addr().wrapping_add(distance),
            floats: bytes.len().div_ceil(size_of::<f32>()),
        }
    }

    #[inline(always)]
    pub fn part(self, start: usize, floats: usize) -> Self {
        Self {
            address: self.address.wrapping_add(start * size_of::<f32>()),
            floats,
        }
    }

    /// Without the first `floats`.
    #[inline(always)]
    pub fn skip(self, floats: usize) -> Self {
        self.part(floats, self.floats.saturating_sub(floats))
    }

    /// Only for prefetching: nothing may be read through it.
    #[inline(always)]
    pub fn as_ptr(self) -> *const f32 {
        std::ptr::without_provenance(self.address)
    }

    /// As [`prefetch_at`].
    #[inline(always)]
    pub fn fetch(self, index: usize) {
        request::<false>(self.part(index, 1).as_ptr().cast());
    }

    /// Fetches the cache line that ends where these floats start.
    #[inline(always)]
    pub fn fetch_previous_line(self) {
        request::<false>(self.as_ptr().wrapping_sub(1).cast());
    }

    #[inline(always)]
    pub fn fetch_all(self) {
        for index in (0..self.floats).step_by(64 / size_of::<f32>()) {
            self.fetch(index);
        }
    }
}

/// How far ahead a loop that reads straight on should fetch. The hardware alone stops at each
/// page's end.
pub const STRAIGHT_ON: usize = 4096;

/// Into the L1 cache, what lies `distance` after `bytes`.
#[inline(always)]
pub fn fetch_ahead(bytes: &[u8], distance: usize) {
    for line in 0..bytes.len().div_ceil(64) {
        request::<true>(bytes.as_ptr().wrapping_add(distance + 64 * line).cast());
    }
}

#[inline(always)]
fn request<const NEAR: bool>(_address: *const i8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has these instructions, and they never fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if NEAR {
            _mm_prefetch::<_MM_HINT_T0>(_address)
        } else {
            _mm_prefetch::<_MM_HINT_T1>(_address)
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 has these instructions, and they never fault.
    unsafe {
        match NEAR {
            true => {
                std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) _address, options(nostack, readonly, preserves_flags))
            }
            false => {
                std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) _address, options(nostack, readonly, preserves_flags))
            }
        }
    }
}
