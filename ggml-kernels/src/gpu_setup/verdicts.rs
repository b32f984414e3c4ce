//! What the checks found, and how it is remembered.
//!
//! A verdict holds for one card, one driver and one build of the kernels. Together they name a file with a line for each
//! kernel: its name, and after a tab what was wrong with it, if anything.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;
use std::{fmt, fs};

use crate::gpu::threads::lock;

/// The outcome of checking a kernel on known answers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// Such as `gemm_wgmma int8-128x256 for sm_90`.
    pub kernel: String,
    /// What was wrong, or `None` if it passed.
    pub problem: Option<String>,
    /// The setting that avoids a kernel that failed, such as `kernels=mma`, if there is one.
    pub fallback: Option<String>,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(problem) = &self.problem else {
            return write!(f, "the kernel {} passed its check", self.kernel);
        };
        write!(f, "the kernel {} failed its check ({problem})", self.kernel)?;
        match &self.fallback {
            Some(fallback) => write!(f, ", so the GPU runs with {fallback}"),
            None => Ok(()),
        }
    }
}

/// Each kernel's problem, which is empty if it passed.
pub type Findings = BTreeMap<String, String>;

/// By their files' names, for a process that has no folder or cannot write to it.
static IN_THIS_PROCESS: Mutex<BTreeMap<String, Findings>> = Mutex::new(BTreeMap::new());

/// `words` as part of a file's name.
pub fn slug(words: &str) -> String {
    let words = words.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    words.join("-")
}

fn file_name(identity: &str) -> String {
    slug(&format!("{identity}.checks"))
}

fn parse(text: &str) -> Findings {
    let lines = text.lines().filter_map(|line| line.split_once('\t'));
    lines
        .map(|(kernel, problem)| (kernel.into(), problem.into()))
        .collect()
}

/// Writes `text` so that no reader ever sees a part of it.
pub fn write_whole(folder: &Path, name: &str, text: &str) -> std::io::Result<()> {
    fs::create_dir_all(folder)?;
    let partial = folder.join(format!("{name}.{}", std::process::id()));
    let written = fs::write(&partial, text).and_then(|()| fs::rename(&partial, folder.join(name)));
    written.inspect_err(|_| drop(fs::remove_file(&partial)))
}

pub fn recall(identity: &str, folder: Option<&Path>) -> Findings {
    let name = file_name(identity);
    let stored = folder.and_then(|folder| fs::read_to_string(folder.join(&name)).ok());
    match stored {
        Some(text) => parse(&text),
        None => lock(&IN_THIS_PROCESS)
            .get(&name)
            .cloned()
            .unwrap_or_default(),
    }
}

pub fn remember(identity: &str, folder: Option<&Path>, findings: &Findings) {
    let name = file_name(identity);
    if let Some(folder) = folder {
        let lines = findings
            .iter()
            .map(|(kernel, problem)| format!("{kernel}\t{problem}\n"));
        // Without the file, the next run only has to check again.
        let _ = write_whole(folder, &name, &lines.collect::<String>());
    }
    lock(&IN_THIS_PROCESS).insert(name, findings.clone());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_folder() {
        assert_eq!(
            slug("NVIDIA H100/PCIe 550.54 (CUDA 12.4)"),
            "NVIDIA-H100-PCIe-550.54-CUDA-12.4"
        );
    }

    #[test]
    fn a_damaged_line_is_no_pass() {
        let findings = parse("norm\t\ngemm\twrong\nattention\n\0\0");
        let expected = [("gemm", "wrong"), ("norm", "")];
        assert!(
            findings
                .iter()
                .map(|(kernel, problem)| (&**kernel, &**problem))
                .eq(expected)
        );
    }
}
