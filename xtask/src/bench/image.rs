//! The command as a user runs it: stage times when warm, and the time from process start to PNG.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::findings::{PRECISIONS, median};
use super::workload::Workload;
use crate::ModelFiles;

/// The process's seconds, and its last image's report.
fn generate(mut command: Command) -> Result<(f64, Value)> {
    let start = Instant::now();
    let output = command.output().context("cannot run ggdit")?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(
        output.status.success(),
        "ggdit failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let last = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .last();
    Ok((seconds, last.context("ggdit printed no report")??))
}

pub fn report(workload: &Workload, bin: &Path, files: &ModelFiles, scratch: &Path) -> Result<()> {
    let prompts = scratch.join("prompts.txt");
    let pixels = (16 * workload.side).to_string();
    std::fs::write(
        &prompts,
        "a lighthouse at dusk\na lighthouse at dawn\na lighthouse at noon\n",
    )?;
    let command = |precision: &str, prompt: &[OsString]| {
        let mut command = Command::new(bin);
        command
            .arg("generate")
            .args(prompt)
            .args(["--device", "cuda", "--precision", precision]);
        command.args([
            "--width", &pixels, "--height", &pixels, "--seed", "1", "--json",
        ]);
        command
            .arg("--model")
            .arg(&files.transformer)
            .arg("--text-encoder")
            .arg(&files.text_encoders[0]);
        command
            .arg("--vae")
            .arg(&files.vae)
            .arg("-o")
            .arg(scratch.join("image.png"));
        command.env("CUDA_CACHE_PATH", scratch.join("driver-cache"));
        command.env("GGDIT_HOME", scratch.join("home"));
        command
    };
    let one = ["a lighthouse at dusk".into()];
    let (uncompiled, _) = generate(command("exact", &one))?;

    println!(
        "\n| image | encode s | denoise s | decode s | warm total s | process start to PNG s | peak GB |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (_, precision) in PRECISIONS {
        let process = median(
            (0..workload.repeats.min(3))
                .map(|_| Ok(generate(command(precision, &one))?.0))
                .collect::<Result<_>>()?,
        );
        let (_, warm) = generate(command(
            precision,
            &["--prompts".into(), prompts.clone().into()],
        ))?;
        let number = |group: &str, key: &str| warm[group][key].as_f64().unwrap_or(f64::NAN);
        let stages = ["encode", "denoise", "decode", "total"]
            .map(|stage| format!("{:.3}", number("seconds", stage)));
        println!(
            "| {precision} | {} | {process:.2} | {:.2} |",
            stages.join(" | "),
            number("memory", "peak_bytes") / 1e9
        );
    }
    println!(
        "\nOn a first run, in which every kernel is compiled and checked and the model is hashed, the exact image takes {uncompiled:.1} s."
    );
    Ok(())
}
