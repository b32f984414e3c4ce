//! A plan, and what follows from it.

use std::fmt;

use serde::Serialize;

use crate::{Stage, byte_size};

/// How an image will be made, and the memory that it will take on the device.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The most that is held at once.
    pub planned_bytes: u64,
    /// The free memory, or the stated limit if that is lower. `None` if neither is known.
    pub budget_bytes: Option<u64>,
    /// The stages, in order.
    pub stages: Vec<StagePlan>,
    /// If the image is [upscaled](crate::Request::upscale) in two passes, the plan of the first. The
    /// stages above are then the second's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_pass: Option<Box<Plan>>,
}

/// One stage of a [`Plan`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StagePlan {
    /// Which one.
    pub stage: Stage,
    /// Its weights on the device. On the CPU, matrices stay in the file's mapping and do not count.
    pub weight_bytes: u64,
    /// Its weights, activations and scratch at their peak.
    pub peak_bytes: u64,
    /// Its largest tensor or buffer of scratch, which some GPUs limit.
    #[serde(skip)]
    pub(crate) largest_buffer: u64,
    /// What its blocks' weights would take on top of that if a GPU kept them all decoded, which it does as far as
    /// memory is spare. Only the transformer's are counted.
    pub decoded_bytes: u64,
    /// The share of its blocks' weights that are offloaded to the host and travel for each use,
    /// from 0 to 1.
    pub streamed_share: f64,
    /// Whether its two experts are on the device one after the other, each for its own steps. Its
    /// weights are then those of the larger.
    pub takes_turns: bool,
    /// The most pixels that a side of its tiles has, if it works in tiles.
    pub tile: Option<usize>,
    /// Its floating-point operations, or those of one step. Only denoising's and decoding's are
    /// counted in full.
    #[serde(skip)]
    pub operations: f64,
    /// The other stages whose weights may stay on the device meanwhile.
    pub beside: Vec<Stage>,
}

impl Plan {
    /// The spare memory that will hold decoded weights, beside [`Self::planned_bytes`]. It is given up if the run, or
    /// any other plan, needs it.
    pub fn kept_bytes(&self) -> u64 {
        // Some is left for other programs, which cannot ask for it back.
        let usable = self.budget_bytes.map_or(0, |budget| budget - budget / 16);
        let decoded = self.stage(Stage::Denoise).decoded_bytes;
        decoded.min(usable.saturating_sub(self.most_held()))
    }

    /// Whether memory is so short that a model is freed between stages, streamed or run in tiles.
    pub fn is_constrained(&self) -> bool {
        !self.keeps_every_model()
            || self
                .stages
                .iter()
                .any(|plan| plan.streamed_share > 0.0 || plan.tile.is_some())
    }

    fn keeps_every_model(&self) -> bool {
        let kept = || {
            self.stages
                .iter()
                .map(|plan| plan.stage)
                .filter(|&stage| stage != Stage::EncodeImage)
        };
        self.stages
            .iter()
            .all(|plan| kept().all(|other| other == plan.stage || plan.beside.contains(&other)))
    }

    pub(crate) fn stage(&self, stage: Stage) -> &StagePlan {
        self.stages
            .iter()
            .find(|plan| plan.stage == stage)
            .expect("a job runs only the stages of its plan")
    }

    /// The side of the tiles of `stage`, if it is run and has any.
    pub(crate) fn tile(&self, stage: Stage) -> Option<usize> {
        self.stages.iter().find(|plan| plan.stage == stage)?.tile
    }

    /// Whether the model of `stage` can be loaded during encoding, because there is room for it
    /// until it is used.
    pub(crate) fn loads_ahead(&self, stage: Stage) -> bool {
        let mut earlier = self.stages.iter().take_while(|plan| plan.stage != stage);
        stage != Stage::Encode && earlier.all(|plan| plan.beside.contains(&stage))
    }

    /// The most that a run holds, whatever it finds on the device of its own models.
    pub(crate) fn most_held(&self) -> u64 {
        let held = |plan: &StagePlan| plan.peak_bytes + self.weight_bytes(&plan.beside);
        self.stages.iter().map(held).max().unwrap_or(0)
    }

    /// The peak of a run that finds the `loaded` stages' models on the device, and leaves out the
    /// `skipped` stages.
    pub(crate) fn peak_from(&self, mut loaded: Vec<Stage>, skipped: &[Stage]) -> u64 {
        let mut peak = 0;
        for plan in self
            .stages
            .iter()
            .filter(|plan| !skipped.contains(&plan.stage))
        {
            let is_there = |other: &Stage| {
                let arrives = plan.stage == Stage::Encode && self.loads_ahead(*other);
                arrives || loaded.contains(other)
            };
            loaded = plan.beside.iter().copied().filter(is_there).collect();
            peak = peak.max(plan.peak_bytes + self.weight_bytes(&loaded));
            loaded.push(plan.stage);
        }
        peak
    }

    fn weight_bytes(&self, stages: &[Stage]) -> u64 {
        stages
            .iter()
            .map(|&stage| self.stage(stage).weight_bytes)
            .sum()
    }
}

/// One line, such as `5.71 GB of 6.00 GB: one stage at a time, the VAE in tiles of up to 768`.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", byte_size(self.planned_bytes))?;
        if let Some(budget) = self.budget_bytes {
            write!(f, " of {}", byte_size(budget))?;
        }
        f.write_str(match self.stages.len() {
            1 => ": the transformer alone",
            _ if self.keeps_every_model() => ": everything resident",
            _ => ": one stage at a time",
        })?;
        for plan in &self.stages {
            let stage = plan.stage;
            if plan.takes_turns {
                f.write_str(", the experts in turn")?;
            }
            if plan.streamed_share > 0.0 {
                let percent = plan.streamed_share * 100.0;
                write!(f, ", {percent:.0}% of {stage}'s blocks streamed")?;
            }
            if let Some(tile) = plan.tile {
                write!(f, ", {stage} in tiles of up to {tile}")?;
            }
        }
        match self.kept_bytes() {
            0 => Ok(()),
            kept => write!(f, ", {} more for decoded weights", byte_size(kept)),
        }
    }
}
