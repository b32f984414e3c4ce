//! Finding the driver and its GPUs, and whether ggdit's kernels can run on them.

use std::ffi::CStr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::call::{Handle, check, fetch};
use crate::cuda_plan::card::Card;
use crate::{Error, Result};

/// CUDA 12.4, the version of the embedded PTX.
const OLDEST_DRIVER: u32 = 12_040;
/// Turing, the first with 8-bit tensor cores.
const OLDEST_CAPABILITY: u32 = 75;

/// What the driver says about a GPU, usable or not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Such as `NVIDIA GeForce RTX 4090`.
    pub name: String,
    /// The compute capability as one number: 89 for sm_89.
    pub capability: u32,
    /// How many streaming multiprocessors it has.
    pub multiprocessors: usize,
    /// All of its memory, in bytes.
    pub total_memory: u64,
    /// Whether that memory is the host's too, as on a Jetson.
    pub integrated: bool,
    /// Such as `550.54.15 (CUDA 12.4)`. The release is known only on Linux.
    pub driver: String,
    cuda_version: u32,
    has_pools: bool,
    shared_bytes: usize,
    l2_bytes: usize,
    device: sys::CUdevice,
}

/// Starts the driver, and counts its GPUs.
pub fn count() -> Result<usize> {
    // SAFETY: this only loads NVIDIA's driver library. Without it, every other call would panic.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::NoDevice("no NVIDIA driver is installed".into()));
    }
    // SAFETY: this call exists in every driver, and takes no pointer.
    let started = unsafe { sys::cuInit(0) };
    if started == CUresult::CUDA_ERROR_STUB_LIBRARY {
        let problem = "the libcuda that was found is a CUDA toolkit's stub, not the driver";
        let fix = "take the toolkit's `stubs` folder off LD_LIBRARY_PATH";
        return Err(Error::NoDevice(format!("{problem}: {fix}")));
    }
    check(started, "starting")
        .map_err(|error| Error::NoDevice(format!("no GPU can be used: {error}")))?;
    // SAFETY: the call fills the pointer.
    let count = unsafe { fetch("counting GPUs", |count| sys::cuDeviceGetCount(count)) }?;
    Ok(count as usize)
}

/// 12040 is `CUDA 12.4`.
fn cuda_name(version: u32) -> String {
    format!("CUDA {}.{}", version / 1000, version % 1000 / 10)
}

fn driver_name(cuda_version: u32) -> String {
    match std::fs::read_to_string("/sys/module/nvidia/version") {
        Ok(release) => format!("{} ({})", release.trim(), cuda_name(cuda_version)),
        Err(_) => cuda_name(cuda_version),
    }
}

impl GpuInfo {
    /// What the cards that share their tuned settings have in common.
    pub fn kind(&self) -> String {
        format!("{} sm{}", self.name, self.capability)
    }

    pub(crate) fn read(ordinal: usize) -> Result<Self> {
        let count = count()?;
        if ordinal >= count {
            let problem =
                format!("there is no GPU {ordinal}: the driver sees {count}, counted from 0");
            return Err(Error::NoDevice(problem));
        }
        let doing = "opening the GPU";
        // SAFETY: the ordinal exists, the name's buffer has the stated size, and each call fills its pointer.
        unsafe {
            let cuda_version = fetch(doing, |version| sys::cuDriverGetVersion(version))? as u32;
            let device = fetch(doing, |device| sys::cuDeviceGet(device, ordinal as i32))?;
            let attribute = |which| {
                fetch(doing, |value| {
                    sys::cuDeviceGetAttribute(value, which, device)
                })
            };
            let mut name = [0_u8; 256];
            check(
                sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device),
                doing,
            )?;
            let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
            let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            let shared_bytes =
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?;
            // A driver from before CUDA 11.2 does not know this attribute.
            let pools = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
            Ok(Self {
                name: name.to_string_lossy().into_owned(),
                capability: (10 * major + minor) as u32,
                multiprocessors: multiprocessors as usize,
                total_memory: fetch(doing, |bytes| sys::cuDeviceTotalMem_v2(bytes, device))? as u64,
                integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
                driver: driver_name(cuda_version),
                cuda_version,
                has_pools: pools.is_ok_and(|supported| supported != 0),
                shared_bytes: shared_bytes as usize,
                l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
                device,
            })
        }
    }

    fn require_supported(&self) -> Result<()> {
        let Self {
            name, capability, ..
        } = self;
        let problem = if *capability < OLDEST_CAPABILITY {
            format!(
                "the {name} (sm_{capability}) is too old: a GPU of sm_75 or later is needed, such as an RTX 20"
            )
        } else if self.cuda_version < OLDEST_DRIVER {
            let supported = cuda_name(self.cuda_version);
            format!(
                "the NVIDIA driver supports {supported}, and 12.4 is needed: update it to release 550 or later"
            )
        } else if !self.has_pools {
            format!(
                "the {name} has no memory pools under this driver: on Windows use WDDM or MCDM mode, not TCC"
            )
        } else {
            return Ok(());
        };
        Err(Error::UnsupportedDevice(problem))
    }

    pub(crate) fn card(&self) -> Card {
        Card {
            name: self.name.clone(),
            capability: self.capability,
            multiprocessors: self.multiprocessors,
            shared_bytes: self.shared_bytes,
            l2_bytes: self.l2_bytes,
        }
    }
}

/// A supported GPU, with its primary context retained.
pub struct Gpu {
    pub ordinal: usize,
    pub info: GpuInfo,
    pub context: Handle<sys::CUcontext>,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let info = GpuInfo::read(ordinal)?;
        info.require_supported()?;
        // SAFETY: the device exists, and the call fills the pointer.
        let context = unsafe {
            fetch("opening the GPU", |context| {
                sys::cuDevicePrimaryCtxRetain(context, info.device)
            })
        }?;
        Ok(Self {
            ordinal,
            info,
            context: Handle(context),
        })
    }

    /// Makes the calling thread's driver calls go to this GPU.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        let result = unsafe { sys::cuCtxSetCurrent(self.context.0) };
        check(result, "selecting the GPU")
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: this balances the retain in `open`. Everything made in the context holds an `Arc` of `self`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.info.device) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(name: &str, capability: u32, cuda_version: u32) -> Option<String> {
        let info = GpuInfo {
            name: name.into(),
            capability,
            multiprocessors: 1,
            total_memory: 0,
            integrated: false,
            driver: String::new(),
            cuda_version,
            has_pools: true,
            shared_bytes: 0,
            l2_bytes: 0,
            device: 0,
        };
        info.require_supported()
            .err()
            .map(|error| error.to_string())
    }

    #[test]
    fn an_old_driver_or_gpu_is_told_what_is_missing() {
        assert_eq!(refusal("T4", 75, 12_040), None);
        assert_eq!(refusal("RTX 5090", 120, 13_000), None);
        let driver = refusal("RTX 4090", 89, 12_020).unwrap();
        assert!(
            driver.contains("CUDA 12.2") && driver.contains("550"),
            "{driver}"
        );
        let gpu = refusal("GTX 1080", 61, 12_040).unwrap();
        assert!(
            gpu.contains("GTX 1080 (sm_61)") && gpu.contains("sm_75"),
            "{gpu}"
        );
    }
}
