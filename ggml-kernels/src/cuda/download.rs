//! Copies to the host, which are queued first and waited for later.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys;
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::device::Device;
use super::driver::call::check;
use super::driver::pinned::Pinned;
use super::span::Span;
use crate::cuda_plan::layout::value_bytes;
use crate::gpu::threads::lock;
use crate::{Element, Result};

/// A download in flight.
pub struct Transfer {
    buffer: Pinned,
    bytes: usize,
    element: Element,
}

/// The copy of `x` to adjacent rows at `to`.
fn rectangle(x: Span, to: *mut c_void) -> sys::CUDA_MEMCPY2D {
    let row_bytes = x.cols * value_bytes(x.element);
    sys::CUDA_MEMCPY2D {
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        srcDevice: x.address,
        srcPitch: x.pitch(),
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
        dstHost: to,
        dstPitch: row_bytes,
        WidthInBytes: row_bytes,
        Height: x.rows,
        srcXInBytes: 0,
        srcY: 0,
        srcHost: ptr::null(),
        srcArray: ptr::null_mut(),
        dstXInBytes: 0,
        dstY: 0,
        dstDevice: 0,
        dstArray: ptr::null_mut(),
    }
}

impl Device {
    pub fn start_download(&self, x: Span) -> Result<Transfer> {
        let stream = &self.context.main;
        let bytes = x.rows * x.cols * value_bytes(x.element);
        let spare = lock(&self.staging).take_download(bytes);
        let mut buffer = spare.map_or_else(|| Pinned::new(&self.context.gpu, bytes), Ok)?;
        let to = buffer.bytes()?.as_mut_ptr().cast();
        // Adjacent rows go as one, since the copy engine is slow on short ones.
        let is_contiguous = x.rows == 1 || x.stride == x.cols;
        let result = if bytes == 0 {
            sys::CUresult::CUDA_SUCCESS
        } else if is_contiguous {
            // SAFETY: `x` is a live view, and the buffer holds all of it and is left alone until its event is reached.
            unsafe { sys::cuMemcpyDtoHAsync_v2(to, x.address, bytes, stream.handle.0) }
        } else {
            // SAFETY: as above.
            unsafe { sys::cuMemcpy2DAsync_v2(&rectangle(x, to), stream.handle.0) }
        };
        check(result, "downloading")?;
        stream.record(&buffer.idle)?;
        Ok(Transfer {
            buffer,
            bytes,
            element: x.element,
        })
    }

    pub fn finish_download(&self, mut transfer: Transfer) -> Result<Vec<f32>> {
        let bytes = &transfer.buffer.bytes()?[..transfer.bytes];
        let values = match transfer.element {
            Element::F32 => bytemuck::pod_collect_to_vec(bytes),
            Element::Activation => bytemuck::cast_slice::<u8, bf16>(bytes).to_f32_vec(),
        };
        lock(&self.staging).return_download(transfer.buffer);
        Ok(values)
    }
}
