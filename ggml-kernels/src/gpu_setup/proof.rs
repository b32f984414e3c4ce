//! Opening a GPU: settling its settings, and proving its kernels on it.
//!
//! Later settings override earlier ones: the card's defaults, the tuner's winners, the user's, and then the fallbacks
//! for the kernels that failed.

use super::candidate::{Candidate, Check};
use super::examiner::{DEADLINE, Examiner, Outcome};
use super::options::GpuOptions;
use super::verdicts::{self, Findings, Verdict};
use crate::gpu::threads::within;
use crate::{Error, Result};

/// `gpu` with its settings and only kernels that have passed, and the verdicts on those that have not.
pub fn open<G: Candidate>(gpu: G, options: &GpuOptions) -> Result<(G, Vec<Verdict>)> {
    proved(configured(gpu, options)?, options)
}

/// Runs every check afresh.
pub fn check<G: Candidate>(gpu: G, options: &GpuOptions) -> Result<Vec<Verdict>> {
    let proof = Proof::new(configured(gpu, options)?, Findings::new());
    Ok(proof.run(options)?.verdicts)
}

fn configured<G: Candidate>(gpu: G, options: &GpuOptions) -> Result<G> {
    let tuned = options.tuned_settings(&gpu.kind()).unwrap_or_default();
    // Another release may have stored settings that this one lacks.
    let gpu = gpu.adjusted(&tuned).unwrap_or(gpu);
    gpu.adjusted(&options.settings)
}

/// As [`open`], with the settings that `gpu` has.
pub fn proved<G: Candidate>(gpu: G, options: &GpuOptions) -> Result<(G, Vec<Verdict>)> {
    if !options.checks() {
        return Ok((gpu, Vec::new()));
    }
    let findings = verdicts::recall(&gpu.identity(), options.folder.as_deref());
    let name = gpu.name();
    let Conclusion { gpu, mut verdicts } = Proof::new(gpu, findings).run(options)?;
    verdicts.retain(|verdict| verdict.problem.is_some());
    if let Some(gpu) = gpu {
        return Ok((gpu, verdicts));
    }
    let last = verdicts.pop().expect("only a failure rules a GPU out");
    Err(Error::FailedCheck(match last.fallback {
        Some(_) => format!("the {name} can be used once this program is restarted: {last}"),
        None => format!("the {name} cannot be used: {last}"),
    }))
}

/// A GPU on its way through the checks.
struct Proof<G> {
    gpu: G,
    findings: Findings,
    /// Made when the first check has to be run.
    examiner: Option<Examiner>,
    verdicts: Vec<Verdict>,
}

impl<G: Candidate> Proof<G> {
    fn new(gpu: G, findings: Findings) -> Self {
        Self {
            gpu,
            findings,
            examiner: None,
            verdicts: Vec::new(),
        }
    }

    fn next_check(&self) -> Option<Check> {
        let is_judged = |check: &Check| {
            self.verdicts
                .iter()
                .any(|verdict| verdict.kernel == check.name)
        };
        self.gpu
            .checks()
            .into_iter()
            .find(|check| !is_judged(check))
    }

    fn outcome(&mut self, check: &Check) -> Result<Outcome> {
        match self.findings.get(&check.name).map(String::as_str) {
            Some("") => return Ok(Outcome::Passed),
            Some(problem) => return Ok(Outcome::Wrong(problem.into())),
            None => {}
        }
        // The first check is small, so that a card which computes nothing is given up at once.
        if self.verdicts.len() == 1 {
            let gpu = self.gpu.clone();
            let known = self.findings.clone();
            // A compiler that hangs is then left to the check that waits for it.
            within(DEADLINE, move || {
                gpu.compile_ahead(&|name| !known.contains_key(name))
            });
        }
        let examiner = match &mut self.examiner {
            Some(examiner) => examiner,
            None => self.examiner.insert(Examiner::new()?),
        };
        examiner.run(&self.gpu, check)
    }

    /// Stops after a kernel that fails and has no fallback, or that spoils the GPU for this process.
    fn run(mut self, options: &GpuOptions) -> Result<Conclusion<G>> {
        let identity = self.gpu.identity();
        let folder = options.folder.as_deref();
        while let Some(check) = self.next_check() {
            let outcome = self.outcome(&check)?;
            let problem = outcome.problem();
            let fallback = check.fallback.filter(|_| problem.is_some());
            self.verdicts.push(Verdict {
                kernel: check.name.clone(),
                problem: problem.clone(),
                fallback: fallback.clone(),
            });
            if problem.is_some() && fallback.is_none() {
                // Earlier passes no longer count, and the failure is not kept: its cause may pass.
                verdicts::remember(&identity, folder, &Findings::new());
                return Ok(Conclusion::unusable(self.verdicts));
            }
            self.findings
                .insert(check.name, problem.unwrap_or_default());
            if let Some(fallback) = fallback {
                self.gpu = self.gpu.adjusted(&fallback)?;
            }

            let is_hung = match outcome {
                Outcome::Passed | Outcome::Wrong(_) => continue,
                Outcome::Crashed(_) => false,
                Outcome::Hung => true,
            };
            verdicts::remember(&identity, folder, &self.findings);
            let recovered = if is_hung { None } else { reopened(self.gpu) };
            match recovered {
                Some(gpu) => self.gpu = gpu,
                None => return Ok(Conclusion::unusable(self.verdicts)),
            }
        }
        if self.examiner.is_some() {
            verdicts::remember(&identity, folder, &self.findings);
            self.gpu.trim()?;
            self.gpu.reset_peak();
        }
        Ok(Conclusion {
            gpu: Some(self.gpu),
            verdicts: self.verdicts,
        })
    }
}

/// A driver may not allow a new context before the process ends, so the first check has to pass again.
fn reopened<G: Candidate>(gpu: G) -> Option<G> {
    let gpu = gpu.reopened().ok()?;
    let first_check = gpu.checks().remove(0);
    let outcome = Examiner::new().ok()?.run(&gpu, &first_check).ok()?;
    matches!(outcome, Outcome::Passed).then_some(gpu)
}

struct Conclusion<G> {
    /// With the fallbacks in its settings. `None` if the last verdict rules the GPU out.
    gpu: Option<G>,
    verdicts: Vec<Verdict>,
}

impl<G> Conclusion<G> {
    fn unusable(verdicts: Vec<Verdict>) -> Self {
        Self {
            gpu: None,
            verdicts,
        }
    }
}
