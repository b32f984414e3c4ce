//! ggdit's side: the command, as a user runs it.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use ggdit::Device;
use serde::Deserialize;

use super::process::finish;
use super::work::{Figures, PROMPT, STEPS, Times, Work};

/// What `generate --json` prints for each picture.
#[derive(Deserialize)]
struct Picture {
    seconds: Seconds,
}

#[derive(Deserialize)]
struct Seconds {
    steps: Vec<f64>,
    decode: f64,
}

pub fn measure(bin: &Path, device: Device, precision: &str, work: &Work<'_>) -> Result<Figures> {
    let mut command = Command::new(bin);
    command.args(["generate", PROMPT, "--json"]);
    command.arg("--model").arg(&work.files.transformer);
    command
        .arg("--text-encoder")
        .arg(&work.files.text_encoders[0]);
    command.arg("--vae").arg(&work.files.vae);
    command
        .arg("--output")
        .arg(work.scratch.join(format!("{precision}.png")));
    command.args(["--device", &device.to_string(), "--precision", precision]);
    command.args(["--cfg", "1", "--seed", "1"]);
    for (flag, number) in [
        ("--width", work.side),
        ("--height", work.side),
        ("--steps", STEPS),
        ("--count", work.pictures),
        ("--threads", work.threads),
    ] {
        command.args([flag, &number.to_string()]);
    }
    // Or the model's files would be hashed while the first steps are timed.
    command.arg("--no-metadata");

    let finished = finish(&mut command, work.scratch)?;
    let mut times = Times::default();
    for picture in serde_json::Deserializer::from_str(&finished.stdout).into_iter() {
        let Picture { seconds } = picture.context("cannot read ggdit's report")?;
        times.steps.extend(seconds.steps);
        times.decodes.push(seconds.decode);
    }
    times.figures(work.pictures, finished.peak_resident_bytes)
}
