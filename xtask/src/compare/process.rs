//! Runs a program to its end, and has the system say how much memory it took.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use wait4::Wait4;

/// How much of a failed program's log is shown.
const LOG_LINES: usize = 12;

/// A program that has succeeded.
pub struct Finished {
    pub stdout: String,
    pub peak_resident_bytes: u64,
}

/// The output goes through files in `scratch`, which unlike pipes need no reader meanwhile.
pub fn finish(command: &mut Command, scratch: &Path) -> Result<Finished> {
    let program = command.get_program().display().to_string();
    let stdout = scratch.join("stdout.txt");
    let stderr = scratch.join("stderr.txt");
    command.stdout(File::create(&stdout)?);
    command.stderr(File::create(&stderr)?);

    forget_own_peak();
    let child = command
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    let ended = child.wait4()?;
    ensure!(
        ended.status.success(),
        "{program} ended with {}:\n{}",
        ended.status,
        last_lines(&read_text(&stderr)?)
    );
    Ok(Finished {
        stdout: read_text(&stdout)?,
        peak_resident_bytes: ended.rusage.maxrss,
    })
}

/// On Linux a child's peak starts at its parent's, and this process has written a whole model.
fn forget_own_peak() {
    const RESET_PEAK: &str = "5";
    // Other systems have neither the file nor the need.
    let _ = fs::write("/proc/self/clear_refs", RESET_PEAK);
}

fn read_text(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

fn last_lines(log: &str) -> String {
    let lines: Vec<_> = log.lines().collect();
    lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
}
