//! `cargo xtask bench`: ERNIE-Image at 1024² on the GPU, beside cuBLAS, cuDNN and diffusers.
//!
//! With `--bin`, a built `xtask` needs neither Rust nor a network. Peers that are not installed are left out.
//! Time on a GPU is dear, so each figure is printed as soon as it is known, and a failure stops only its own case.

pub(crate) mod findings;
mod image;
mod inputs;
mod kernels;
mod model;
mod peers;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use ggml_kernels::{Backend, Cuda};

use crate::{programs, synthetic};
use findings::Findings;
use inputs::Inputs;
use workload::Workload;

const FAMILY: &str = "ernie-image";

/// Time ERNIE-Image on the GPU, kernel by kernel and stage by stage, beside cuBLAS, cuDNN and diffusers
#[derive(clap::Args)]
pub struct Args {
    /// The parts to run
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "kernels,model,loras,peers,image"
    )]
    only: Vec<Part>,
    /// Rehearse on a tiny model, which checks the results and gives no useful time
    #[arg(long)]
    tiny: bool,
    /// A value of GGDIT_CUDA to time; repeat it to sweep
    #[arg(long, default_values = ["", "kernels=mma"])]
    settings: Vec<String>,
    /// The prompts' lengths
    #[arg(long, value_delimiter = ',', default_value = "64,200")]
    text_tokens: Vec<usize>,
    /// Keep no decoded weights, as on a card with no memory to spare
    #[arg(long)]
    no_spare_memory: bool,
    /// Only the kernels with this in their name
    #[arg(long, default_value = "")]
    filter: String,
    /// How long each kernel runs. Under a second, the GPU's power limit has not acted yet
    #[arg(long, default_value_t = 1000)]
    milliseconds: u64,
    /// Where to write the synthetic model (7.5 GB) [default: a temporary folder]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The `ggdit` command [default: built with cargo]
    #[arg(long)]
    bin: Option<PathBuf>,
    /// A Python with torch, diffusers and gguf
    #[arg(long, default_value = "python3")]
    python: PathBuf,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Matmuls, attention and convolution, each alone
    Kernels,
    /// A step and a VAE decode, with each kernel's share
    Model,
    /// With `model` and the first settings, the step again with four LoRAs of rank 32
    Loras,
    /// The same in PyTorch and diffusers, whose results are the reference for ours
    Peers,
    /// The command, from process start to PNG
    Image,
}

/// Runs the command.
pub fn run(args: Args) -> Result<()> {
    let wanted = |part| args.only.contains(&part);
    let workload = if args.tiny {
        Workload::tiny()
    } else {
        Workload::published(args.text_tokens.clone())
    };
    let duration = Duration::from_millis(if args.tiny { 0 } else { args.milliseconds });
    // Wrong arguments are found before any time is spent.
    let bin = wanted(Part::Image)
        .then(|| programs::find_ggdit(args.bin.clone()))
        .transpose()?;
    let mut gpus = Vec::new();
    for settings in &args.settings {
        // Every result is checked here anyway, and a fallback would be timed under the wrong name.
        let gpu = Cuda::with_settings(0, &format!("check=0,{settings}"))?;
        gpu.keep_decoded(if args.no_spare_memory { 0 } else { u64::MAX });
        gpus.push((gpu, settings));
    }
    let info = Cuda::describe(0)?;
    println!("# {}, driver {}", info.name, info.driver);

    let mut findings = Findings::default();
    if wanted(Part::Kernels) {
        kernels::print_header();
        let selection = kernels::Selection {
            filter: &args.filter,
            duration,
        };
        for (gpu, settings) in &gpus {
            kernels::report(gpu, settings, &workload, &selection, &mut findings);
        }
    }
    if args.only.iter().any(|&part| part != Part::Kernels) {
        let scratch = tempfile::tempdir()?;
        let dir = args.dir.as_deref().unwrap_or(scratch.path());
        let files = synthetic::write(FAMILY, workload.size, None, dir)?;
        let loras = wanted(Part::Loras).then(|| synthetic::write_loras(FAMILY, workload.size, dir));
        let mut loras = loras.transpose()?;
        let inputs = Inputs::new(workload.clone());
        for (gpu, settings) in gpus.iter().filter(|_| wanted(Part::Model)) {
            let job = model::Job {
                gpu,
                settings,
                files: &files,
                loras: loras.take().unwrap_or_default(),
                inputs: &inputs,
            };
            job.report(&mut findings);
        }
        if wanted(Part::Peers) {
            let outcome = peers::report(
                &args.python,
                &files,
                &inputs,
                duration,
                scratch.path(),
                &mut findings,
            );
            findings.attempt("peers", outcome);
        }
        if let Some(bin) = bin {
            findings.attempt(
                "image",
                image::report(&workload, &bin, &files, scratch.path()),
            );
        }
    }
    ensure!(
        findings.failed.is_empty(),
        "these failed: {}",
        findings.failed.join("; ")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: Args,
    }

    #[test]
    fn the_rehearsal_passes_on_cuda() {
        if crate::fixtures::gpu().is_none() {
            return;
        }
        let words = [
            "bench",
            "--tiny",
            "--only",
            "kernels,model,loras",
            "--settings",
            "",
        ];
        run(Command::parse_from(words).args).unwrap();
    }
}
