//! How fast a device is, before it has taken a step.

use std::time::Duration;

use ggml_kernels::{Backend, Benchmark, Precision};

use crate::Result;

/// In operations a second. It is a desktop GPU's.
const USUAL_GPU_RATE: f64 = 5e13;
/// A GPU soon shows its own pace on a smaller job, which is not worth a later start.
const LONG_GPU_JOB: f64 = 5e15;
/// A matmul that takes this long shows the device's pace, and not the cost of starting it.
const TELLING_SECONDS: f64 = 0.002;

/// The operations a second to expect of `backend`, with as much care as a job of so many
/// `operations` is worth.
pub(super) fn rate<B: Backend>(backend: &B, precision: Precision, operations: f64) -> Result<f64> {
    let mut rate = USUAL_GPU_RATE;
    if backend.queues_work() && operations < LONG_GPU_JOB {
        return Ok(rate);
    }
    for side in [256, 512, 1024, 2048] {
        let matmul = Benchmark::Matmul {
            tokens: side,
            outputs: side,
            inputs: side,
        };
        let prepared = matmul.prepare(backend, precision)?;
        let seconds = prepared.time(backend, Duration::ZERO)?.seconds;
        rate = matmul.operations() / seconds;
        let job_takes_a_second = operations >= rate;
        if seconds >= TELLING_SECONDS || !job_takes_a_second {
            break;
        }
    }
    backend.trim()?;
    Ok(rate)
}
