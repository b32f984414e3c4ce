//! `cargo xtask fixtures`: tiny models for tests, the same bytes on every run.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::Result;
use ggml_kernels::{Cuda, Error, GpuOptions, Wgpu};
use gguf_format::TensorType;

use crate::synthetic::{self, ModelFiles, Size};

/// Write every family's tiny test model, one folder each
#[derive(clap::Args)]
pub struct Args {
    /// The folder to write to
    #[arg(default_value = "target/fixtures")]
    dir: PathBuf,
    /// One type for every quantized matrix [default: the published 4-bit mix]
    #[arg(long = "type", value_parser = synthetic::parse_type)]
    matrix_type: Option<TensorType>,
}

/// Runs the command.
pub fn run(args: Args) -> Result<()> {
    for family in synthetic::models() {
        println!(
            "{}",
            synthetic::write(family, Size::Tiny, args.matrix_type, &args.dir.join(family))?
        );
    }
    for path in write_controlnets(&args.dir.join("z-image"))? {
        println!("--controlnet {}", path.display());
    }
    for path in write_tiny_vaes(&args.dir)? {
        println!("--vae {}", path.display());
    }
    println!(
        "--text-encoder {}",
        write_vision_tower(&args.dir)?.display()
    );
    Ok(())
}

/// Writes one family in the published type layout.
pub fn write(family: &str, dir: &Path) -> Result<ModelFiles> {
    synthetic::write(family, Size::Tiny, None, dir)
}

/// Writes one family with every quantized matrix in `matrix_type`.
pub fn write_as(family: &str, dir: &Path, matrix_type: TensorType) -> Result<ModelFiles> {
    synthetic::write(family, Size::Tiny, Some(matrix_type), dir)
}

/// Writes ControlNets of versions 1.0, 2.0 and 2.1 for the tiny Z-Image into the existing folder
/// `dir`.
pub fn write_controlnets(dir: &Path) -> Result<Vec<PathBuf>> {
    synthetic::write_tiny_controlnets(dir)
}

/// Writes `taef1`, `taef2`, `taew2_1` and `taew2_2` into the existing folder `dir`.
pub fn write_tiny_vaes(dir: &Path) -> Result<Vec<PathBuf>> {
    synthetic::write_tiny_vaes(dir)
}

/// Writes an mmproj file for Krea-2's tiny Qwen3-VL into the existing folder `dir`.
pub fn write_vision_tower(dir: &Path) -> Result<PathBuf> {
    synthetic::write_tiny_vision_tower(dir)
}

/// Writes four LoRAs for the tiny `family` into the existing folder `dir`: PEFT's, ComfyUI's,
/// kohya's and OneTrainer's.
pub fn write_loras(family: &str, dir: &Path) -> Result<Vec<PathBuf>> {
    synthetic::write_loras(family, Size::Tiny, dir)
}

/// The first GPU, for a test. If there is none that we support, the test is announced as skipped.
pub fn gpu() -> Option<Cuda> {
    unless_absent(Cuda::new(0))
}

/// The same for the best wgpu adapter, which may be a software one. Its kernels are not checked first.
pub fn adapter() -> Option<Wgpu> {
    let from_outside = GpuOptions::from_env(Wgpu::VARIABLE).settings;
    unless_absent(Wgpu::with_settings(0, &format!("check=0,{from_outside}")))
}

fn unless_absent<B>(opened: ggml_kernels::Result<B>) -> Option<B> {
    match opened {
        Err(why @ (Error::NoDevice(_) | Error::UnsupportedDevice(_))) => {
            // The test harness hides `eprintln!`, but not a direct write.
            let _ = writeln!(
                io::stderr(),
                "SKIPPED {}: {why}",
                thread::current().name().unwrap_or("a test")
            );
            None
        }
        opened => Some(opened.expect("the GPU opens")),
    }
}
