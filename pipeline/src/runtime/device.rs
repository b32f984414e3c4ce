//! Opens a device. The rest of the runtime never names a real backend.

use ggml_kernels::{AnyBackend, Backend, Cpu, Error::NoDevice};

use super::gpus::Api;
use super::host_memory;
use super::options::{Device, Options};
use crate::{Error, Result};

/// [`Device::Auto`] gives up after this many GPUs, in case a broken driver never says that there
/// are no more.
const MAX_GPUS: usize = 64;

/// The device that was chosen.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Never [`Device::Auto`].
    pub device: Device,
    /// The GPU's name, or the CPU's threads.
    pub description: String,
    /// Why [`Device::Auto`] did not take the first GPU.
    pub fallback: Option<String>,
    /// The kernels that failed their check on this GPU, and what runs in their place.
    pub warnings: Vec<String>,
}

/// Opens the device of `options`.
pub(crate) fn open_device(options: &Options) -> Result<(AnyBackend, DeviceInfo)> {
    let (gpu, reasons) = match Api::of(options.device) {
        Some((api, ordinal)) => (Some(open_gpu(api, ordinal)?), Vec::new()),
        None if options.device == Device::Auto => first_usable_gpu(open_unless_passed_over),
        None => (None, Vec::new()),
    };
    let fallback = (!reasons.is_empty()).then(|| reasons.join("; "));
    if let Some((gpu, info)) = gpu {
        return Ok((gpu, DeviceInfo { fallback, ..info }));
    }
    let cpu = Cpu::with_threads(options.threads.unwrap_or(0))?;
    let description = match cpu.threads() {
        1 => "1 thread".into(),
        threads => format!("{threads} threads"),
    };
    let info = DeviceInfo {
        device: Device::Cpu,
        description,
        fallback,
        warnings: Vec::new(),
    };
    Ok((cpu.into(), info))
}

/// The first GPU that opens, if any does, and why each one before it did not. `open` gives `None` for a GPU that is
/// not to be chosen.
fn first_usable_gpu<T>(open: impl Fn(Api, usize) -> Result<Option<T>>) -> (Option<T>, Vec<String>) {
    let mut failures = Vec::new();
    let mut absences = Vec::new();
    for api in Api::ALL {
        for ordinal in 0..MAX_GPUS {
            match open(api, ordinal) {
                Ok(Some(gpu)) => return (Some(gpu), failures),
                Ok(None) => {}
                Err(Error::Device(NoDevice(reason))) => {
                    // The end of a list is worth telling only if the list is empty, and no other has a GPU.
                    absences.extend((ordinal == 0).then_some(reason));
                    break;
                }
                Err(error) if failures.contains(&error.to_string()) => {}
                Err(error) => failures.push(error.to_string()),
            }
        }
    }
    (None, [failures, absences].concat())
}

/// The way to the first GPU that [`Device::Auto`] would try. None is opened.
pub(super) fn first_api() -> Option<Api> {
    let (api, _) = first_usable_gpu(|api, ordinal| Ok(may_be_chosen(api, ordinal)?.then_some(api)));
    api
}

fn may_be_chosen(api: Api, ordinal: usize) -> Result<bool> {
    Ok(api.driver()?.describe(ordinal)?.passed_over.is_none())
}

fn open_unless_passed_over(api: Api, ordinal: usize) -> Result<Option<(AnyBackend, DeviceInfo)>> {
    may_be_chosen(api, ordinal)?
        .then(|| open_gpu(api, ordinal))
        .transpose()
}

fn open_gpu(api: Api, ordinal: usize) -> Result<(AnyBackend, DeviceInfo)> {
    let (gpu, fallbacks) = api.driver()?.open(ordinal, &api.options()?)?;
    let info = DeviceInfo {
        device: api.device(ordinal),
        description: gpu.name(),
        fallback: None,
        warnings: fallbacks.iter().map(ToString::to_string).collect(),
    };
    Ok((gpu, info))
}

/// What `backend` can still allocate: its own memory, the host's, or the less of the two if they are the same memory.
pub(crate) fn free_memory(backend: &impl Backend) -> Result<Option<u64>> {
    let own = backend.free_memory()?;
    let uses_hosts = own.is_none() || backend.shares_host_memory();
    let hosts = uses_hosts.then(host_memory::budget).flatten();
    Ok(own.into_iter().chain(hosts).min())
}

#[cfg(test)]
mod tests {
    use ggml_kernels::Error::UnsupportedDevice;

    use super::*;

    /// On a machine whose GPUs are each usable, software or too old.
    fn choose(cuda: &[&str], wgpu: &[&str]) -> (Option<Device>, String) {
        let (chosen, reasons) = first_usable_gpu(|api, ordinal| {
            let gpus = if api == Api::Cuda { cuda } else { wgpu };
            match gpus.get(ordinal) {
                Some(&"usable") => Ok(Some(api.device(ordinal))),
                Some(&"software") => Ok(None),
                Some(name) => Err(UnsupportedDevice(format!("{name} is too old")).into()),
                None => Err(NoDevice(format!("no {}", api.device(ordinal))).into()),
            }
        });
        (chosen, reasons.join("; "))
    }

    #[test]
    fn auto_tries_every_gpu_and_says_why_it_passed_over_each() {
        use Device::{Cuda, Wgpu};

        let old = || "T4 is too old".to_string();
        assert_eq!(
            choose(&["usable"; 2], &["usable"]),
            (Some(Cuda(0)), String::new())
        );
        assert_eq!(choose(&["T4", "usable"], &[]), (Some(Cuda(1)), old()));
        assert_eq!(choose(&["T4"], &["usable"]), (Some(Wgpu(0)), old()));
        assert_eq!(choose(&[], &["usable"]), (Some(Wgpu(0)), String::new()));
        assert_eq!(
            choose(&["T4", "T4", "V100"], &["software"]),
            (None, "T4 is too old; V100 is too old".into())
        );
        assert_eq!(choose(&[], &["software"]), (None, "no cuda".into()));
        assert_eq!(choose(&[], &[]), (None, "no cuda; no wgpu".into()));
        assert_eq!(choose(&["T4"; 1000], &["T4"; 1000]), (None, old()));
    }
}
