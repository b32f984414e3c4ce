//! What the first-use checks and the tuner need of a GPU backend.

use super::problems::Problem;
use crate::{Backend, Benchmark, Precision, Result};

/// A problem that some kernels must solve, and what stands in for them if they cannot.
#[derive(Clone)]
pub struct Check {
    /// Unique to what the check runs, since its verdict is remembered by this.
    pub name: String,
    pub problem: Problem,
    pub precision: Precision,
    /// The settings that make the problem run on those kernels.
    pub overrides: String,
    /// The setting that avoids them.
    pub fallback: Option<String>,
}

/// An open GPU whose kernels are not trusted yet.
pub(crate) trait Candidate: Backend {
    /// What the cards that share their tuned settings have in common.
    fn kind(&self) -> String;

    /// The kind, the driver and the build of the kernels: all that a verdict holds for.
    fn identity(&self) -> String;

    /// A handle to the same device with these comma-separated `settings` on top of its own.
    fn adjusted(&self, settings: &str) -> Result<Self>;

    /// Those of every kernel that its settings can run. Each relies only on kernels that the ones before it cover.
    fn checks(&self) -> Vec<Check>;

    /// Compiles, on all cores, what the checks that are `pending` are about to need.
    fn compile_ahead(&self, pending: &dyn Fn(&str) -> bool);

    /// The GPU in a new context and with the same settings, since a kernel's fault spoils the old one.
    fn reopened(self) -> Result<Self>;

    /// Lists of settings that bear on `benchmark`, of which the tuner takes at most one each. `earlier` has been tuned.
    fn choices(
        &self,
        benchmark: Benchmark,
        precision: Precision,
        earlier: &[Benchmark],
    ) -> Vec<Vec<String>>;
}
