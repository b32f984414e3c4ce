//! Finding the programs that the benchmarks run.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

fn build_ggdit() -> Result<PathBuf> {
    let cargo = std::env::var_os("CARGO").unwrap_or("cargo".into());
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let built = Command::new(cargo)
        .args(["build", "--release", "--package", "ggdit"])
        .current_dir(&root)
        .status();
    ensure!(
        built.is_ok_and(|status| status.success()),
        "cargo could not build ggdit: give a built one with --bin"
    );
    let target = std::env::var_os("CARGO_TARGET_DIR").map_or(root.join("target"), PathBuf::from);
    Ok(target.join("release/ggdit"))
}

/// The `given` command, or a new build, once it is known to start.
pub fn find_ggdit(given: Option<PathBuf>) -> Result<PathBuf> {
    let bin = given.map_or_else(build_ggdit, Ok)?;
    Command::new(&bin)
        .arg("--version")
        .output()
        .with_context(|| format!("cannot run {}", bin.display()))?;
    Ok(bin)
}

/// Whether `python` runs, and has all of `modules`, which are separated by commas.
pub fn imports(python: &Path, modules: &str) -> bool {
    let status = Command::new(python)
        .args(["-c", &format!("import {modules}")])
        .stderr(Stdio::null())
        .status();
    status.is_ok_and(|status| status.success())
}
