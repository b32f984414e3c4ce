//! Listing the devices.

use ggml_kernels::{Backend, Cpu};

use super::gpus;
use super::report::DeviceReport;
use crate::runtime::{Api, host_memory};
use crate::{Device, Result};

/// Every GPU and then the CPU, or only the `device` that is named. Each GPU's kernels are checked afresh, and the
/// verdicts remembered.
pub fn doctor(device: Device) -> Result<Vec<DeviceReport>> {
    if let Some((api, ordinal)) = Api::of(device) {
        return Ok(vec![gpus::examine(api, ordinal, true)]);
    }
    let mut reports = match device {
        Device::Auto => gpus::examine_all(),
        _ => Vec::new(),
    };
    reports.push(DeviceReport {
        device: Device::Cpu.to_string(),
        name: Some(Cpu::new()?.name()),
        total_bytes: host_memory::total(),
        free_bytes: host_memory::budget(),
        usable: true,
        reason: "it needs no driver".into(),
        ..DeviceReport::default()
    });
    Ok(reports)
}
