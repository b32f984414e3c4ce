//! Runs PyTorch and diffusers on the same files and inputs, and compares speeds and results.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::findings::{self, Findings, Measured, checked_error};
use super::inputs::{Inputs, SIGMA};
use crate::ModelFiles;
use crate::programs::imports;

const SCRIPT: &str = include_str!("../../peers/diffusers_peer.py");
/// Both sides round to BF16 in 36 layers, each in its own way. A misplaced tile or head costs several times this.
const LIMIT: f64 = 0.1;

/// One line of the script's output.
#[derive(Deserialize)]
struct Peer {
    work: String,
    label: String,
    seconds: f64,
    peak_bytes: f64,
    operations: f64,
}

impl Peer {
    fn print(&self, ours: &[Measured]) {
        let Self {
            work,
            label,
            seconds,
            peak_bytes,
            operations,
        } = self;
        let ratio = |ours: &Measured| {
            findings::label([&ours.label, &format!("{:.2}x", seconds / ours.seconds)])
        };
        let ratios: Vec<_> = ours
            .iter()
            .filter(|ours| &ours.work == work)
            .map(ratio)
            .collect();
        let rate = if *operations > 0.0 {
            format!("{:.0}", operations / seconds / 1e12)
        } else {
            String::new()
        };
        let milliseconds = seconds * 1e3;
        let gigabytes = peak_bytes / 1e9;
        println!(
            "| {work}, {label} | {milliseconds:.3} | {rate} | {gigabytes:.2} | {} |",
            ratios.join(", ")
        );
    }
}

pub fn report(
    python: &Path,
    files: &ModelFiles,
    inputs: &Inputs,
    duration: Duration,
    scratch: &Path,
    findings: &mut Findings,
) -> Result<()> {
    let has_diffusers = imports(python, "diffusers, gguf, torch");
    if !has_diffusers {
        println!(
            "\n{} cannot import diffusers and gguf, so the step and the VAE are unchecked.",
            python.display()
        );
        if !imports(python, "torch") {
            println!("It has no torch either, so there are no peers.");
            return Ok(());
        }
    }
    let workload = &inputs.workload;
    let kernels: Vec<_> = workload.blocks().iter().map(ToString::to_string).collect();
    let models = json!({ "transformer": files.transformer, "vae": files.vae, "sigma": SIGMA });
    let orders = json!({
        "kernels": kernels,
        "kernel_seconds": duration.as_secs_f64(),
        "models": has_diffusers.then_some(models),
        "side": workload.side,
        "text_tokens": workload.text_tokens,
        "text_width": workload.text_width,
        "repeats": workload.repeats,
        "rehearsal": workload.is_tiny(),
    });
    let script = scratch.join("diffusers_peer.py");
    let job = scratch.join("job.json");
    fs::write(&script, SCRIPT)?;
    fs::write(&job, orders.to_string())?;
    fs::write(
        scratch.join("latent.f32"),
        bytemuck::cast_slice(&inputs.latent),
    )?;
    fs::write(scratch.join("text.f32"), bytemuck::cast_slice(&inputs.text))?;

    println!("\n| peer | ms | TFLOP/s | peak GB | our speed against it |\n|---|--:|--:|--:|---|");
    let mut child = Command::new(python)
        .args([script, job])
        .stdout(Stdio::piped())
        .spawn()?;
    for line in child
        .stdout
        .take()
        .into_iter()
        .flat_map(|out| BufReader::new(out).split(b'\n'))
        .map_while(Result::ok)
    {
        match serde_json::from_slice::<Peer>(&line) {
            Ok(peer) => peer.print(&findings.measured),
            // Libraries print too.
            Err(_) => eprintln!("{}", String::from_utf8_lossy(&line)),
        }
    }
    let status = child.wait()?;
    if has_diffusers {
        compare_results(scratch, findings);
    }
    ensure!(status.success(), "the diffusers script ended with {status}");
    Ok(())
}

fn compare_results(scratch: &Path, findings: &mut Findings) {
    println!("\n| ours | distance from diffusers' result |\n|---|--:|");
    for Measured {
        work,
        label,
        output,
        ..
    } in std::mem::take(&mut findings.measured)
    {
        let Some(output) = output else { continue };
        let reference =
            fs::read(scratch.join(format!("{work}.f32"))).context("the script left no result");
        let outcome = reference
            .and_then(|bytes| checked_error(&output, &bytemuck::pod_collect_to_vec(&bytes), LIMIT));
        if let Some(error) = findings.attempt(&format!("{work} {label} against diffusers"), outcome)
        {
            println!("| {work}, {label} | {error:.4} |");
        }
    }
}
