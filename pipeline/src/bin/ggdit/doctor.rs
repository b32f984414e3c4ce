//! `ggdit doctor`.

use anyhow::Result;
use ggdit::diagnose::{self, DeviceReport};
use ggdit::{Device, byte_size};
use serde::Serialize;

use crate::terminal;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggdit doctor --json")]
pub struct Args {
    /// Only this one: cpu, cuda[:N] or wgpu[:N]
    #[arg(long, default_value_t, hide_default_value = true)]
    device: Device,

    /// Print one JSON object, which also lists each check
    #[arg(long)]
    json: bool,
}

/// What a bug report needs to know of this program.
#[derive(Serialize)]
pub struct Program {
    version: &'static str,
    os: &'static str,
    arch: &'static str,
}

pub const PROGRAM: Program = Program {
    version: env!("CARGO_PKG_VERSION"),
    os: std::env::consts::OS,
    arch: std::env::consts::ARCH,
};

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ggdit {} on {} {}", self.version, self.os, self.arch)
    }
}

#[derive(Serialize)]
struct Json {
    #[serde(flatten)]
    program: Program,
    devices: Vec<DeviceReport>,
}

pub fn run(args: &Args) -> Result<()> {
    let devices = diagnose::doctor(args.device)?;
    if args.json {
        return terminal::print_json(&Json {
            program: PROGRAM,
            devices,
        });
    }
    let paragraphs: Vec<_> = devices.iter().map(describe).collect();
    terminal::print(&format!("{PROGRAM}\n\n{}", paragraphs.join("\n\n")))
}

fn describe(report: &DeviceReport) -> String {
    let name = report.name.as_deref().unwrap_or("none");
    let mut lines = vec![format!("{}: {name}", report.device)];
    let mut add = |label: &str, value: Option<String>| {
        lines.extend(value.map(|value| format!("  {label:<13} {value}")))
    };
    add("architecture", report.architecture.clone());
    add("driver", report.driver.clone());
    let size = |bytes: Option<u64>| bytes.map(|bytes| byte_size(bytes).to_string());
    add("memory", size(report.total_bytes));
    add("free", size(report.free_bytes));
    add("one buffer", size(report.largest_buffer_bytes));
    add("tuned", report.tuned.clone());
    let verdict = if report.usable { "yes" } else { "no" };
    add("usable", Some(format!("{verdict}: {}", report.reason)));
    lines.join("\n")
}
