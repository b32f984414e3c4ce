//! Copies to the device, through pinned buffers so that the host does not wait for them.

use cudarc::driver::sys;

use super::device::Device;
use super::driver::call::{Address, check};
use super::driver::memory::{Allocation, Purpose};
use super::driver::ordering::Access;
use super::driver::pinned::Pinned;
use super::driver::stream::Stream;
use super::staging::UPLOAD_BYTES;
use crate::cuda_plan::layout::value_bytes;
use crate::gpu::source::{Source, write_bf16, write_f32};
use crate::gpu::threads::lock;
use crate::{Element, Result};

/// The driver puts a copy up to this size in the command queue itself, with no pinned buffer and no wait.
const INLINE_BYTES: usize = 32 << 10;

/// Writes `values` as BF16 or F32 to the start of `bytes`.
pub fn write_values(values: &[f32], element: Element, bytes: &mut [u8]) {
    match element {
        Element::F32 => write_f32(values, bytes),
        Element::Activation => write_bf16(values, bytes),
    }
}

impl Device {
    /// # Safety
    /// As many bytes at `to` as the source has must be device memory which `stream` may write.
    pub unsafe fn upload_to(&self, stream: &Stream, to: Address, source: Source<'_>) -> Result<()> {
        let Source { rows, pitch, .. } = source;
        if rows * pitch == 0 {
            return Ok(());
        }
        stream.note(Access::Write, to, rows * pitch);
        let send = |first_row: usize, bytes: &[u8]| {
            let to = to + (first_row * pitch) as u64;
            // SAFETY: the caller vouches for `to`. The source is either pinned, and left alone until its event is
            // reached, or pageable, in which case the driver has taken its bytes when the call returns.
            let result = unsafe {
                sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), stream.handle.0)
            };
            check(result, "uploading")
        };
        if rows * pitch <= INLINE_BYTES || pitch > UPLOAD_BYTES {
            let mut bytes = vec![0; rows * pitch];
            (source.fill)(0, &mut bytes)?;
            return send(0, &bytes);
        }
        let batch = UPLOAD_BYTES / pitch;
        for first_row in (0..rows).step_by(batch) {
            let oldest = lock(&self.staging).take_upload();
            let mut buffer =
                oldest.map_or_else(|| Pinned::new(&self.context.gpu, UPLOAD_BYTES), Ok)?;
            let bytes = &mut buffer.bytes()?[..batch.min(rows - first_row) * pitch];
            source.fill_in_parallel(first_row, bytes)?;
            send(first_row, bytes)?;
            stream.record(&buffer.idle)?;
            lock(&self.staging).return_upload(buffer);
        }
        Ok(())
    }

    /// A new allocation that holds `source`.
    pub fn upload(&self, purpose: Purpose, source: Source<'_>) -> Result<Allocation> {
        let memory = self.allocate_for(purpose, source.rows * source.pitch)?;
        // SAFETY: the allocation has that size, and the main stream may use it.
        unsafe { self.upload_to(&self.context.main, memory.address, source) }?;
        Ok(memory)
    }

    pub fn upload_values(
        &self,
        purpose: Purpose,
        values: &[f32],
        element: Element,
    ) -> Result<Allocation> {
        let pitch = value_bytes(element);
        let fill = |first: usize, bytes: &mut [u8]| {
            write_values(&values[first..][..bytes.len() / pitch], element, bytes);
            Ok(())
        };
        self.upload(
            purpose,
            Source {
                rows: values.len(),
                pitch,
                fill: &fill,
            },
        )
    }
}
