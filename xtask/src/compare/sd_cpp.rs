//! stable-diffusion.cpp, through the program `peers/sd_cpp_peer.c`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};

use super::process::finish;
use super::work::{Figures, PROMPT, STEPS, Times, Work};

/// Takes Vulkan's own numbers for its devices. ggml uses a software driver only if this names it.
const VISIBLE_DEVICES: &str = "GGML_VK_VISIBLE_DEVICES";
const MOST_DEVICES: usize = 16;

/// Which of them is quicker depends on the device. Attention changes only the step, and
/// convolution only the VAE, so two runs try every choice.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kernels {
    /// Its defaults: attention by matmuls, and convolution by im2col
    Default,
    /// Flash attention and direct convolution
    Flash,
}

impl Kernels {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Default => "defaults",
            Self::Flash => "flash attention and direct convolution",
        }
    }
}

/// The peer's program, and the device that it is to use.
pub struct SdCpp {
    program: PathBuf,
    /// `None` for the CPU.
    vulkan_device: Option<usize>,
}

impl SdCpp {
    pub fn on_cpu(program: &Path, scratch: &Path) -> Result<Self> {
        let peer = Self {
            program: program.into(),
            vulkan_device: None,
        };
        // A program that does not start is found before any time is spent.
        finish(peer.command().arg("vulkan-name"), scratch)?;
        Ok(peer)
    }

    /// wgpu and Vulkan number devices differently, so the same one is found by its name.
    pub fn on_adapter(program: &Path, adapter: &str, scratch: &Path) -> Result<Self> {
        let mut others = Vec::new();
        for number in 0..MOST_DEVICES {
            let peer = Self {
                program: program.into(),
                vulkan_device: Some(number),
            };
            let answer = finish(peer.command().arg("vulkan-name"), scratch)?;
            let name = answer.stdout.trim();
            if name.is_empty() {
                break;
            }
            if name == adapter {
                return Ok(peer);
            }
            others.push(name.to_owned());
        }
        bail!(
            "{} has the Vulkan devices {others:?}, and not {adapter:?}: build it with -DSD_VULKAN=ON, \
             or choose another --device",
            program.display()
        )
    }

    pub fn measure(&self, kernels: Kernels, work: &Work<'_>) -> Result<Figures> {
        let mut command = self.command();
        command.arg(match self.vulkan_device {
            Some(_) => "vulkan",
            None => "cpu",
        });
        command.arg(match kernels {
            Kernels::Default => "default",
            Kernels::Flash => "flash",
        });
        command.arg(&work.files.transformer);
        command.arg(&work.files.text_encoders[0]);
        command.arg(&work.files.vae);
        command.arg(PROMPT);
        command.args([work.side, STEPS, work.pictures, work.threads].map(|n| n.to_string()));
        let finished = finish(&mut command, work.scratch)?;
        Times::of_peer(&finished.stdout).figures(work.pictures, finished.peak_resident_bytes)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        let visible = self.vulkan_device.map(|number| number.to_string());
        command.env(VISIBLE_DEVICES, visible.unwrap_or_default());
        command
    }
}
