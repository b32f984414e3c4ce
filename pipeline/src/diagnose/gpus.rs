//! Examining and tuning GPUs.

use std::time::Duration;

use ggml_kernels::{Backend, Benchmark, GpuOptions, Verdict};

use super::report::{Check, DeviceReport, Trial};
use crate::Result;
use crate::runtime::{Api, free_memory};

/// One report for each GPU, or for each way to one that finds none. One that is never chosen is not checked.
pub(super) fn examine_all() -> Vec<DeviceReport> {
    let mut reports = Vec::new();
    for api in Api::ALL {
        let count = api.driver().and_then(|driver| driver.count());
        let ordinals = 0..count.unwrap_or(0).max(1);
        reports.extend(ordinals.map(|ordinal| examine(api, ordinal, false)));
    }
    reports
}

pub(super) fn examine(api: Api, ordinal: usize, is_named: bool) -> DeviceReport {
    let mut report = DeviceReport {
        device: api.device(ordinal).to_string(),
        ..DeviceReport::default()
    };
    if let Err(error) = fill_in(&mut report, api, ordinal, is_named) {
        report.reason = error.to_string();
    }
    report
}

/// As far as it gets.
fn fill_in(report: &mut DeviceReport, api: Api, ordinal: usize, is_named: bool) -> Result<()> {
    let driver = api.driver()?;
    let options = api.options()?;
    let gpu = driver.describe(ordinal)?;
    report.tuned = options
        .tuned_settings(&gpu.kind)
        .filter(|tuned| !tuned.is_empty());
    report.architecture = Some(gpu.architecture);
    report.total_bytes = gpu.total_bytes;
    report.name = Some(gpu.name);
    report.driver = gpu.driver;
    if let Some(why) = gpu.passed_over.filter(|_| !is_named) {
        report.reason = format!("it is checked and used only if it is named, because {why}");
        return Ok(());
    }
    let (unchecked, _) = driver.open(ordinal, &GpuOptions::new("check=0"))?;
    report.free_bytes = free_memory(&unchecked)?;
    report.largest_buffer_bytes = unchecked.largest_buffer();
    drop(unchecked);

    let verdicts = driver.check(ordinal, &options)?;
    let failed: Vec<_> = verdicts
        .iter()
        .filter(|verdict| verdict.problem.is_some())
        .collect();
    report.usable = failed.iter().all(|verdict| verdict.fallback.is_some());
    report.reason = if failed.is_empty() {
        format!("all {} checks of its kernels passed", verdicts.len())
    } else {
        let sentences: Vec<_> = failed.iter().map(ToString::to_string).collect();
        sentences.join("; ")
    };
    let check = |verdict: Verdict| Check {
        kernel: verdict.kernel,
        problem: verdict.problem,
        fallback: verdict.fallback,
    };
    report.checks = verdicts.into_iter().map(check).collect();
    Ok(())
}

/// The driver and the settings of an open GPU, for a bug report.
pub(super) fn details(api: Api, ordinal: usize) -> Result<Vec<String>> {
    let driver = api.driver()?;
    let options = api.options()?;
    let gpu = driver.describe(ordinal)?;
    let tuned = options
        .tuned_settings(&gpu.kind)
        .filter(|tuned| !tuned.is_empty());
    let mut details = vec![gpu.architecture];
    details.extend(
        gpu.total_bytes
            .map(|bytes| crate::byte_size(bytes).to_string()),
    );
    details.extend(gpu.driver.map(|driver| format!("driver {driver}")));
    details.extend(tuned.map(|tuned| format!("tuned to {tuned}")));
    if !options.settings.is_empty() {
        details.push(format!("{}={}", driver.variable(), options.settings));
    }
    Ok(details)
}

/// Returns the settings that it stored.
pub(super) fn tune(
    api: Api,
    ordinal: usize,
    benchmarks: &[Benchmark],
    duration: Duration,
    mut report: impl FnMut(Trial),
) -> Result<String> {
    let mut on_trial = |trial: &ggml_kernels::Trial| {
        report(Trial {
            kernel: trial.benchmark.to_string(),
            precision: trial.precision.name(),
            setting: trial.setting.clone(),
            seconds: trial.timing.is_correct.then_some(trial.timing.seconds),
        })
    };
    let options = api.options()?;
    Ok(api
        .driver()?
        .tune(ordinal, &options, benchmarks, duration, &mut on_trial)?)
}
