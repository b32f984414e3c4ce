//! The work that every program is given, and how its times become two figures.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::ModelFiles;
use crate::bench::findings::median;

/// Each letter is one token in the synthetic vocabulary and in Ministral's own, which
/// stable-diffusion.cpp has built in.
pub const PROMPT: &str = "a b c d e f g";
/// Those of [`PROMPT`], and the one that starts every prompt.
pub const TEXT_TOKENS: usize = 8;
/// Of each picture. Its first step also maps memory, and with fewer that would set the median.
pub const STEPS: usize = 4;

/// Square pictures of ERNIE-Image, all made by one process.
pub struct Work<'a> {
    pub files: &'a ModelFiles,
    pub layers: usize,
    /// In pixels.
    pub side: usize,
    pub pictures: usize,
    pub threads: usize,
    /// A folder for whatever a program writes.
    pub scratch: &'a Path,
}

/// The seconds that a program reported, in the order of its work.
#[derive(Default)]
pub struct Times {
    pub steps: Vec<f64>,
    pub decodes: Vec<f64>,
}

/// One row of the table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figures {
    pub step_seconds: f64,
    pub vae_seconds: f64,
    pub peak_resident_bytes: u64,
}

impl Times {
    /// Reads the lines `step SECONDS` and `vae SECONDS`, which both peers print among their logs.
    pub fn of_peer(output: &str) -> Self {
        let seconds_of = |stage: &str| {
            let numbers = output.lines().filter_map(|line| line.strip_prefix(stage));
            numbers.filter_map(|number| number.parse().ok()).collect()
        };
        Self {
            steps: seconds_of("step "),
            decodes: seconds_of("vae "),
        }
    }

    /// A process's first step and first decode also load weights and compile shaders, so the step
    /// is the median of the others, and the VAE the quickest of all.
    pub fn figures(self, pictures: usize, peak_resident_bytes: u64) -> Result<Figures> {
        ensure!(
            self.steps.len() == pictures * STEPS && self.decodes.len() == pictures,
            "it timed {} steps and {} decodes, and was asked for {} and {pictures}",
            self.steps.len(),
            self.decodes.len(),
            pictures * STEPS,
        );
        Ok(Figures {
            step_seconds: median(self.steps[1..].to_vec()),
            vae_seconds: self.decodes.into_iter().fold(f64::INFINITY, f64::min),
            peak_resident_bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_PICTURES: &str = "step 90\nstep 3\nstep 1\nstep 3\nvae 70.5\nstep by step\n\
        step 4\nstep 1\nstep 2\nstep 1\nvae 7.5\nthe vae 1\n";

    #[test]
    fn warming_up_does_not_count() {
        let figures = Times::of_peer(TWO_PICTURES).figures(2, 5).unwrap();
        assert_eq!(figures.step_seconds, 2.0);
        assert_eq!(figures.vae_seconds, 7.5);
    }

    #[test]
    fn a_program_that_did_other_work_has_no_figures() {
        let error = Times::of_peer(TWO_PICTURES).figures(3, 5).unwrap_err();
        assert_eq!(
            error.to_string(),
            "it timed 8 steps and 2 decodes, and was asked for 12 and 3"
        );
    }
}
