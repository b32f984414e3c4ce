//! `cargo xtask compare`: ERNIE-Image's step and VAE in ggdit and in its peers, on one device.
//!
//! The programs run one after another, each in its own process. A row is printed as soon as it is
//! known, and a failure stops only its own program. `docs/contributing/cpu-benchmarks.md` has the
//! method.

mod ours;
mod process;
mod pytorch;
mod sd_cpp;
mod table;
mod work;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ggdit::Device;
use ggml_kernels::{InstructionSet, Wgpu};

use crate::bench::findings::Findings;
use crate::programs;
use crate::synthetic::{self, Size};
use sd_cpp::{Kernels, SdCpp};
use table::{CPU_TARGETS, HEADER, Program, Table, WGPU_TARGETS};
use work::{Figures, STEPS, Work};

/// The pixels on each side of one of ERNIE-Image's tokens.
const TOKEN_SIDE: usize = 16;

/// Time ERNIE-Image's step and VAE beside PyTorch and stable-diffusion.cpp, and print Markdown
#[derive(clap::Args)]
pub struct Args {
    /// `cpu`, `wgpu` or `wgpu:N`. PyTorch takes part only on the CPU
    #[arg(long, default_value = "cpu", value_parser = parse_device)]
    device: Device,
    /// The picture's width and height
    #[arg(long, default_value_t = 512, value_parser = parse_side)]
    side: usize,
    /// The transformer's blocks, of the published 36
    #[arg(long, default_value = "2")]
    layers: NonZeroUsize,
    /// The CPU's threads [default: one a core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// The pictures that each program makes, of four steps each. With one, the VAE's time includes
    /// warming up
    #[arg(long, default_value = "2")]
    repeats: NonZeroUsize,
    /// The program built from xtask/peers/sd_cpp_peer.c [default: leave stable-diffusion.cpp out]
    #[arg(long, value_name = "PROGRAM")]
    sd_cpp: Option<PathBuf>,
    /// The kernels of stable-diffusion.cpp to try
    #[arg(long, value_delimiter = ',', default_value = "default,flash")]
    sd_cpp_kernels: Vec<Kernels>,
    /// A Python with torch and diffusers
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// The `ggdit` command [default: built with cargo]
    #[arg(long)]
    bin: Option<PathBuf>,
    /// Where to write the synthetic model, up to 7.5 GB [default: a temporary folder]
    #[arg(long)]
    dir: Option<PathBuf>,
}

fn parse_device(text: &str) -> Result<Device> {
    let device = text.parse()?;
    ensure!(
        matches!(device, Device::Cpu | Device::Wgpu(_)),
        "it must be cpu, wgpu or wgpu:N; `xtask bench` times CUDA"
    );
    Ok(device)
}

fn parse_side(text: &str) -> Result<usize> {
    let side: usize = text.parse()?;
    ensure!(
        side > 0 && side.is_multiple_of(TOKEN_SIDE),
        "it must be a positive multiple of {TOKEN_SIDE}"
    );
    Ok(side)
}

/// Runs the command.
pub fn run(args: Args) -> Result<()> {
    // Wrong arguments are found before any time is spent.
    let is_cpu = args.device == Device::Cpu;
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    let bin = programs::find_ggdit(args.bin.clone())?;
    let threads = args
        .threads
        .map_or_else(std::thread::available_parallelism, Ok)?;
    let device_name = match args.device {
        Device::Wgpu(ordinal) => Wgpu::describe(ordinal)?.name,
        _ => describe_cpu(threads.get()),
    };
    let sd_cpp = match &args.sd_cpp {
        Some(program) if is_cpu => Some(SdCpp::on_cpu(program, scratch)?),
        Some(program) => Some(SdCpp::on_adapter(program, &device_name, scratch)?),
        None => None,
    };
    let has_pytorch = is_cpu && programs::imports(&args.python, "diffusers, torch");

    let size = Size::Published {
        layers: Some(args.layers.get()),
    };
    let dir = args.dir.as_deref().unwrap_or(scratch);
    let work = Work {
        files: &synthetic::write("ernie-image", size, None, dir)?,
        layers: args.layers.get(),
        side: args.side,
        pictures: args.repeats.get(),
        threads: threads.get(),
        scratch,
    };
    println!("{}\n\n{HEADER}", describe_work(&work, &device_name));

    let mut table = Table::default();
    let mut findings = Findings::default();
    let mut report = |program: Program, label: &str, outcome: Result<Figures>| {
        if let Some(figures) = findings.attempt(label, outcome) {
            println!("{}", table.add(program, label, figures));
        }
    };
    for (program, precision) in [(Program::Exact, "exact"), (Program::Fast, "fast")] {
        let outcome = ours::measure(&bin, args.device, precision, &work);
        report(program, &format!("ggdit `{precision}`"), outcome);
    }
    if has_pytorch {
        let outcome = pytorch::measure(&args.python, &work);
        report(Program::PyTorch, "PyTorch, F32", outcome);
    }
    if let Some(sd_cpp) = &sd_cpp {
        for &kernels in &args.sd_cpp_kernels {
            let label = format!("stable-diffusion.cpp, {}", kernels.describe());
            report(Program::SdCpp, &label, sd_cpp.measure(kernels, &work));
        }
    }

    if let Some(ratios) = table.ratios(if is_cpu { CPU_TARGETS } else { WGPU_TARGETS }) {
        println!("\n{ratios}");
    }
    if is_cpu && !has_pytorch {
        let python = args.python.display();
        println!(
            "\nPyTorch was left out: {python} cannot import torch and diffusers. See --python."
        );
    }
    if sd_cpp.is_none() {
        println!("\nstable-diffusion.cpp was left out: --sd-cpp names its program.");
    }
    ensure!(
        findings.failed.is_empty(),
        "these failed: {}",
        findings.failed.join("; ")
    );
    Ok(())
}

fn describe_cpu(threads: usize) -> String {
    let fastest = InstructionSet::available().pop();
    let set = fastest.unwrap_or(InstructionSet::Portable);
    format!("the CPU ({set}, threads: {threads})")
}

fn describe_work(work: &Work<'_>, device_name: &str) -> String {
    let Work {
        layers,
        side,
        pictures,
        ..
    } = work;
    let warm_steps = pictures * STEPS - 1;
    format!(
        "ERNIE-Image at the published width with {layers} of its layers, at {side}² on {device_name}.\n\
         The step is the median of {warm_steps} after the first, and the VAE the quickest of {pictures}."
    )
}
