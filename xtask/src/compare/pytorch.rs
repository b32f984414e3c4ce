//! diffusers on the CPU, in F32.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::process::finish;
use super::work::{Figures, STEPS, TEXT_TOKENS, Times, Work};

const SCRIPT: &str = include_str!("../../peers/diffusers_cpu.py");

pub fn measure(python: &Path, work: &Work<'_>) -> Result<Figures> {
    let script = work.scratch.join("diffusers_cpu.py");
    std::fs::write(&script, SCRIPT)?;
    let mut command = Command::new(python);
    command.arg(script);
    for (flag, number) in [
        ("--layers", work.layers),
        ("--side", work.side),
        ("--text-tokens", TEXT_TOKENS),
        ("--steps", STEPS),
        ("--pictures", work.pictures),
        ("--threads", work.threads),
    ] {
        command.args([flag, &number.to_string()]);
    }
    let finished = finish(&mut command, work.scratch)?;
    Times::of_peer(&finished.stdout).figures(work.pictures, finished.peak_resident_bytes)
}
