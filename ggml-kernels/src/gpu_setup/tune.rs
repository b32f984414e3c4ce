//! Finding the quickest settings for a card, by timing a block of ERNIE-Image with one setting changed at a time.

use std::time::Duration;

use super::candidate::Candidate;
use super::options::{GpuOptions, tuned_file_name};
use super::proof::proved;
use super::verdicts::write_whole;
use crate::benchmark::{Benchmark, Prepared, Timing};
use crate::{Error, Precision, Result};

/// A setting must be this much quicker to replace the one before it, so that noise picks nothing.
const LEAST_GAIN: f64 = 0.015;

/// One timing by a GPU's `tune`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Trial {
    /// What was timed.
    pub benchmark: Benchmark,
    /// And in which precision.
    pub precision: Precision,
    /// The setting that was tried. It is empty for the timing that the others must beat.
    pub setting: String,
    /// A setting whose result is wrong is never chosen.
    pub timing: Timing,
}

struct Tuner<'a, G> {
    /// With the winners so far.
    gpu: G,
    winners: Vec<String>,
    duration: Duration,
    report: &'a mut dyn FnMut(&Trial),
}

impl<G: Candidate> Tuner<'_, G> {
    fn sweep(
        &mut self,
        benchmark: Benchmark,
        precision: Precision,
        earlier: &[Benchmark],
    ) -> Result<()> {
        let choices = self.gpu.choices(benchmark, precision, earlier);
        if choices.iter().all(Vec::is_empty) {
            return Ok(());
        }
        let prepared = benchmark.prepare(&self.gpu, precision)?;
        // So that the first timing is no cooler than the others.
        prepared.time(&self.gpu, 2 * self.duration)?;
        let Some(mut best) = self.time(&prepared, benchmark, precision, "")? else {
            return Ok(());
        };
        for candidates in choices {
            let mut winner = None;
            for setting in candidates {
                let seconds = self.time(&prepared, benchmark, precision, &setting)?;
                if let Some(seconds) =
                    seconds.filter(|&seconds| seconds < best * (1.0 - LEAST_GAIN))
                {
                    best = seconds;
                    winner = Some(setting);
                }
            }
            if let Some(winner) = winner {
                self.gpu = self.gpu.adjusted(&winner)?;
                self.winners.push(winner);
            }
        }
        Ok(())
    }

    /// `None` if the card has no such setting, or its result is wrong.
    fn time(
        &mut self,
        prepared: &Prepared<G>,
        benchmark: Benchmark,
        precision: Precision,
        setting: &str,
    ) -> Result<Option<f64>> {
        let Ok(gpu) = self.gpu.adjusted(setting) else {
            return Ok(None);
        };
        let timing = prepared.time(&gpu, self.duration)?;
        (self.report)(&Trial {
            benchmark,
            precision,
            setting: setting.into(),
            timing,
        });
        Ok(timing.is_correct.then_some(timing.seconds))
    }
}

/// Returns the settings that beat the defaults of `gpu`, and stores them in the options' folder.
pub fn run<G: Candidate>(
    gpu: G,
    options: &GpuOptions,
    benchmarks: &[Benchmark],
    duration: Duration,
    report: &mut dyn FnMut(&Trial),
) -> Result<String> {
    let untuned = gpu.adjusted(&options.settings)?;
    // A check that crashes can get a new context only if nothing holds the old one.
    drop(gpu);
    let (gpu, _) = proved(untuned, options)?;
    let mut tuner = Tuner {
        gpu,
        winners: Vec::new(),
        duration,
        report,
    };
    for precision in [Precision::Exact, Precision::Fast] {
        for (index, &benchmark) in benchmarks.iter().enumerate() {
            tuner.sweep(benchmark, precision, &benchmarks[..index])?;
        }
    }
    let winners = tuner.winners.join(",");
    if let Some(folder) = &options.folder {
        let name = tuned_file_name(&tuner.gpu.kind());
        let refusal = |error| {
            Error::Setting(format!(
                "cannot store {winners:?} in {}: {error}",
                folder.display()
            ))
        };
        write_whole(folder, &name, &format!("{winners}\n")).map_err(refusal)?;
    }
    Ok(winners)
}
