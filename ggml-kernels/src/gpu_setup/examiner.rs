//! Running a check, and judging its answers by the CPU's.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use super::candidate::{Candidate, Check};
use super::problems::{Answer, Problem};
use crate::gpu::threads::within;
use crate::noise::{relative_error, root_mean_square};
use crate::{Cpu, Error, Precision, Result};

pub enum Outcome {
    Passed,
    Wrong(String),
    /// The device reported an error, after which its context may be of no more use.
    Crashed(String),
    /// The kernel is still running, and only the end of the process will stop it.
    Hung,
}

/// A check takes milliseconds, but may have to compile a kernel and to wait for other programs.
pub const DEADLINE: Duration = Duration::from_secs(120);

impl Outcome {
    /// `None` if the check passed.
    pub fn problem(&self) -> Option<String> {
        match self {
            Self::Passed => None,
            Self::Wrong(problem) | Self::Crashed(problem) => Some(problem.clone()),
            Self::Hung => Some(format!("it did not end in {} s", DEADLINE.as_secs())),
        }
    }
}

/// A rounding error is several times below these, and a misplaced value several times above.
struct Tolerance {
    /// Of a whole result, as a share of its size.
    overall: f64,
    /// Of one value, as a share of its own magnitude plus the result's root mean square.
    each: f64,
}

fn judge(found: &Answer, wanted: &[f32]) -> Option<String> {
    let tolerance = match found.precision {
        Precision::Exact => Tolerance {
            overall: 0.015,
            each: 0.06,
        },
        Precision::Fast => Tolerance {
            overall: 0.04,
            each: 0.25,
        },
    };
    let typical = root_mean_square(wanted.iter().copied());
    for (&found, &wanted) in found.values.iter().zip(wanted) {
        let allowed = tolerance.each * (f64::from(wanted.abs()) + typical);
        let is_close = f64::from(found - wanted).abs() <= allowed;
        if !is_close {
            return Some(format!("it gave {found:.3} for {wanted:.3}"));
        }
    }
    let error = relative_error(&found.values, wanted);
    (error > tolerance.overall).then(|| format!("its result is off by {:.1}%", 100.0 * error))
}

pub struct Examiner {
    cpu: Cpu,
    references: HashMap<Problem, Vec<Answer>>,
}

impl Examiner {
    pub fn new() -> Result<Self> {
        Ok(Self {
            cpu: Cpu::new()?,
            references: HashMap::new(),
        })
    }

    /// An error says nothing about the kernel: the card may be full, say.
    pub fn run(&mut self, gpu: &impl Candidate, check: &Check) -> Result<Outcome> {
        let gpu = gpu.adjusted(&check.overrides)?;
        let Check {
            problem, precision, ..
        } = *check;
        let answers = match within(DEADLINE, move || problem.solve(&gpu, precision)) {
            None => return Ok(Outcome::Hung),
            Some(Err(Error::Device(problem))) => return Ok(Outcome::Crashed(problem)),
            Some(solved) => solved?,
        };
        let references = match self.references.entry(check.problem) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                unknown.insert(check.problem.solve(&self.cpu, Precision::Exact)?)
            }
        };
        let mut pairs = answers.iter().zip(references);
        let problem = pairs.find_map(|(answer, reference)| judge(answer, &reference.values));
        Ok(problem.map_or(Outcome::Passed, Outcome::Wrong))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::noise::Noise;

    #[test]
    fn one_bad_value_or_a_small_bias_fails() {
        let wanted = Noise::new(1).normal(10_000, 1.0);
        let judged = |change: &dyn Fn(&mut [f32])| {
            let mut values = wanted.clone();
            change(&mut values);
            judge(
                &Answer {
                    values,
                    precision: Precision::Exact,
                },
                &wanted,
            )
        };
        let scale =
            |values: &mut [f32], factor: f32| values.iter_mut().for_each(|value| *value *= factor);
        assert_eq!(judged(&|values| scale(values, 1.004)), None);
        assert_eq!(
            judged(&|values| scale(values, 1.02)).unwrap(),
            "its result is off by 2.0%"
        );
        assert!(judged(&|values| values[9999] += 0.5).is_some());
        assert!(judged(&|values| values[5] = f32::NAN).is_some());
    }
}
