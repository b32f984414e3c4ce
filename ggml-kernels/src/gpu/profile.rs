//! The time that each kernel takes.

/// The time that one kernel took in a GPU's `profile`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    /// Its source file, variant and function, such as `gemm_wgmma int8-128x256::gemm`.
    pub name: String,
    /// How often it was launched.
    pub launches: usize,
    /// The time from the start to the end of each launch, added up.
    pub seconds: f64,
    /// The floating-point or integer operations of those launches, or 0 for a kernel that is bound by memory.
    pub operations: f64,
    /// Whether it ran beside other kernels, as the decoding of the next matrix does.
    pub overlapped: bool,
}

/// Adds up the launches of each kernel, slowest kernel first.
pub fn add_up(launches: Vec<KernelTime>) -> Vec<KernelTime> {
    let mut kernels: Vec<KernelTime> = Vec::new();
    for launch in launches {
        let is_same = |seen: &&mut KernelTime| {
            seen.name == launch.name && seen.overlapped == launch.overlapped
        };
        match kernels.iter_mut().find(is_same) {
            Some(seen) => {
                seen.launches += launch.launches;
                seen.seconds += launch.seconds;
                seen.operations += launch.operations;
            }
            None => kernels.push(launch),
        }
    }
    kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    kernels
}
