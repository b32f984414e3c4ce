//! Every operation, on every backend and instruction set that this machine has, against plain F64 arithmetic.
//!
//! Each test is written once, generic over the backend. Sizes sit on both sides of tile edges, and operands are
//! rectangles inside larger tensors, so that a kernel which reads or writes past an edge is caught.

/// Makes each generic `fn test(&Subject<B>)` of a module into one `#[test]` for each kind of backend.
macro_rules! on_every_backend {
    ($($test:ident),+ $(,)?) => {
        mod cpu {
            $(#[test]
            fn $test() {
                crate::subject::cpus().iter().for_each(super::$test);
            })+
        }

        #[cfg(feature = "cuda")]
        mod cuda {
            $(#[test]
            fn $test() {
                crate::subject::gpus().iter().for_each(super::$test);
            })+
        }

        #[cfg(feature = "wgpu")]
        mod wgpu {
            $(#[test]
            fn $test() {
                crate::subject::adapters().iter().for_each(super::$test);
            })+
        }
    };
}

mod adapters;
mod any;
mod attention;
mod cancel;
mod conv;
mod cpu_codes;
mod cpu_large;
mod cpu_only;
mod cpu_shorts;
#[cfg(feature = "cuda")]
mod cuda_attention;
#[cfg(feature = "cuda")]
mod cuda_interop;
#[cfg(feature = "cuda")]
mod cuda_only;
#[cfg(feature = "cuda")]
mod cuda_proof;
mod elementwise;
mod grid;
mod linear;
mod memory;
mod norm;
mod outliers;
mod packings;
mod subject;
#[cfg(feature = "wgpu")]
mod wgpu_only;
