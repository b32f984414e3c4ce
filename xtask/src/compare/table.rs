//! The figures, and ggdit's speed against its targets, as Markdown.

use super::work::Figures;

pub const HEADER: &str = "| | Step, s | VAE, s | Peak resident set, GB |\n|---|--:|--:|--:|";

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    PyTorch,
    SdCpp,
    Exact,
    Fast,
}

#[derive(Clone, Copy)]
enum Stage {
    Step,
    Vae,
}

/// How many times as quick as a peer one of ggdit's stages is to be.
pub struct Target {
    ours: Program,
    stage: Stage,
    peer: Program,
    floor: f64,
}

const fn target(ours: Program, stage: Stage, peer: Program, floor: f64) -> Target {
    Target {
        ours,
        stage,
        peer,
        floor,
    }
}

pub const CPU_TARGETS: &[Target] = &[
    target(Program::Exact, Stage::Step, Program::PyTorch, 1.3),
    target(Program::Fast, Stage::Step, Program::PyTorch, 2.8),
    target(Program::Exact, Stage::Vae, Program::PyTorch, 3.0),
    target(Program::Fast, Stage::Step, Program::SdCpp, 2.0),
    target(Program::Exact, Stage::Vae, Program::SdCpp, 3.0),
];

pub const WGPU_TARGETS: &[Target] = &[
    target(Program::Exact, Stage::Step, Program::SdCpp, 1.5),
    target(Program::Fast, Stage::Step, Program::SdCpp, 1.5),
    target(Program::Exact, Stage::Vae, Program::SdCpp, 2.0),
];

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::PyTorch => "PyTorch",
            Self::SdCpp => "stable-diffusion.cpp",
            Self::Exact => "`exact`",
            Self::Fast => "`fast`",
        }
    }
}

/// Every run that has succeeded.
#[derive(Default)]
pub struct Table {
    runs: Vec<(Program, Figures)>,
}

impl Table {
    /// Returns the run's row, to go under [`HEADER`].
    pub fn add(&mut self, program: Program, label: &str, figures: Figures) -> String {
        self.runs.push((program, figures));
        format!(
            "| {label} | {:.3} | {:.3} | {:.2} |",
            figures.step_seconds,
            figures.vae_seconds,
            figures.peak_resident_bytes as f64 / 1e9
        )
    }

    /// A table of those `targets` of which both sides have run, if there are any.
    pub fn ratios(&self, targets: &[Target]) -> Option<String> {
        let rows: Vec<_> = targets
            .iter()
            .filter_map(|target| self.ratio(target))
            .collect();
        let header = "| ggdit | Against | Speed | Target | Met |\n|---|---|--:|--:|---|";
        (!rows.is_empty()).then(|| format!("{header}\n{}", rows.join("\n")))
    }

    fn ratio(&self, target: &Target) -> Option<String> {
        let theirs = self.quickest(target.peer, target.stage)?;
        let ours = self.quickest(target.ours, target.stage)?;
        // Rounded down, so that a near miss does not read as the target itself.
        let speed = (100.0 * theirs / ours).floor() / 100.0;
        let stage = match target.stage {
            Stage::Step => "step",
            Stage::Vae => "VAE",
        };
        let is_met = if speed >= target.floor { "yes" } else { "no" };
        Some(format!(
            "| {} {stage} | {} | {speed:.2}x | {}x | {is_met} |",
            target.ours.name(),
            target.peer.name(),
            target.floor,
        ))
    }

    /// A peer that ran with several settings counts with its best for each stage.
    fn quickest(&self, program: Program, stage: Stage) -> Option<f64> {
        let own_runs = self.runs.iter().filter(|(ran, _)| *ran == program);
        let seconds = own_runs.map(|(_, figures)| match stage {
            Stage::Step => figures.step_seconds,
            Stage::Vae => figures.vae_seconds,
        });
        seconds.reduce(f64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(runs: &[(Program, f64, f64)]) -> Table {
        let mut table = Table::default();
        for &(program, step_seconds, vae_seconds) in runs {
            let figures = Figures {
                step_seconds,
                vae_seconds,
                peak_resident_bytes: 0,
            };
            table.add(program, "", figures);
        }
        table
    }

    #[test]
    fn each_stage_is_compared_with_the_peers_best() {
        let table = table(&[
            (Program::SdCpp, 6.0, 90.0),
            (Program::SdCpp, 8.0, 19.99),
            (Program::Exact, 4.0, 10.0),
            (Program::Fast, 2.0, 9.0),
        ]);
        let ratios = table.ratios(WGPU_TARGETS).unwrap();
        assert_eq!(
            ratios.lines().skip(2).collect::<Vec<_>>(),
            [
                "| `exact` step | stable-diffusion.cpp | 1.50x | 1.5x | yes |",
                "| `fast` step | stable-diffusion.cpp | 3.00x | 1.5x | yes |",
                "| `exact` VAE | stable-diffusion.cpp | 1.99x | 2x | no |",
            ]
        );
    }

    #[test]
    fn without_a_peer_there_are_no_ratios() {
        let table = table(&[(Program::Exact, 4.0, 10.0)]);
        assert_eq!(table.ratios(CPU_TARGETS), None);
    }
}
