//! What a diagnosis finds.

use serde::Serialize;

/// A device, usable or not.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    /// `cpu`, `cuda[:N]` or `wgpu[:N]`.
    pub device: String,
    /// `None` if nothing was found.
    pub name: Option<String>,
    /// A GPU's, such as `sm_89` or `Vulkan, discrete, subgroups`.
    pub architecture: Option<String>,
    /// A GPU's, such as `550.54.15 (CUDA 12.4)`.
    pub driver: Option<String>,
    /// All of its memory.
    pub total_bytes: Option<u64>,
    /// What a plan could use now.
    pub free_bytes: Option<u64>,
    /// The most that one tensor may take, if there is such a limit.
    pub largest_buffer_bytes: Option<u64>,
    /// Whether images can be made on it.
    pub usable: bool,
    /// Why, or why not.
    pub reason: String,
    /// What the tuner stored for it.
    pub tuned: Option<String>,
    /// Each kernel that was checked on known answers.
    pub checks: Vec<Check>,
}

/// The verdict on one kernel.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// Its name.
    pub kernel: String,
    /// What was wrong, or `None` if it passed.
    pub problem: Option<String>,
    /// The setting that is used to avoid it.
    pub fallback: Option<String>,
}

/// How quickly a device computes.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Speed {
    /// `cpu`, `cuda[:N]` or `wgpu[:N]`.
    pub device: String,
    /// The device in words, with a GPU's driver and settings.
    pub description: String,
    /// False if `GGDIT_CUDA` or `GGDIT_WGPU` turns the checks off, so that a wrong result is no failure.
    pub checked: bool,
    /// What the tuner tried, if it ran.
    pub trials: Vec<Trial>,
    /// The settings that it stored. They are empty if none beat the defaults.
    pub tuned: Option<String>,
    /// The kernels of one block, each alone.
    pub kernels: Vec<KernelRate>,
    /// A whole step in each precision.
    pub steps: Vec<StepTime>,
}

/// One timing by the tuner.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Trial {
    /// The operation and its shape.
    pub kernel: String,
    /// `exact` or `fast`.
    pub precision: &'static str,
    /// Empty for the timing that the others must beat.
    pub setting: String,
    /// Of one run, or `None` if its result was wrong.
    pub seconds: Option<f64>,
}

/// One kernel's speed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KernelRate {
    /// The operation and its shape.
    pub kernel: String,
    /// `exact` or `fast`.
    pub precision: &'static str,
    /// Of one run.
    pub seconds: f64,
    /// 10¹² multiplications and additions a second.
    pub tflops: f64,
    /// The result's distance from the CPU's in F32, as a share of its size.
    pub error: f64,
    /// Whether that is within what the precision allows.
    pub correct: bool,
}

/// One step of ERNIE-Image's transformer, with random Q4_K weights and one prompt.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepTime {
    /// `exact` or `fast`.
    pub precision: &'static str,
    /// The published model has 36. A slow device is given fewer.
    pub layers: usize,
    /// The published model's is 4,096.
    pub width: usize,
    /// The picture's side in pixels.
    pub side: usize,
    /// Of a warm step.
    pub seconds: f64,
    /// 10¹² multiplications and additions a second.
    pub tflops: f64,
    /// The share of the weights that did not fit, and came from the host.
    pub streamed_share: f64,
    /// The decoded weights that spare memory held.
    pub kept_bytes: u64,
}

/// A real model's picture in both precisions.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Its family and variant.
    pub model: String,
    /// Of the picture.
    pub width: usize,
    /// Of the picture.
    pub height: usize,
    /// Of the sampler.
    pub steps: usize,
    /// The median step in `exact`.
    pub exact_step_seconds: f64,
    /// The median step in `fast`.
    pub fast_step_seconds: f64,
    /// Of `fast`'s picture against `exact`'s, in decibels. `None` if they are the same.
    pub psnr: Option<f64>,
}

/// A part of a [`Speed`], as soon as it is known.
#[derive(Clone, Copy, Debug)]
pub enum Finding<'a> {
    /// [`Speed::description`].
    Device(&'a str),
    /// One of [`Speed::trials`].
    Trial(&'a Trial),
    /// [`Speed::tuned`].
    Tuned(&'a str),
    /// One of [`Speed::kernels`].
    Kernel(&'a KernelRate),
    /// One of [`Speed::steps`].
    Step(&'a StepTime),
}
