//! How a GPU is opened.

use std::path::PathBuf;

use super::verdicts::slug;

/// The settings that a GPU is opened with, and where what is learned about it is kept.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GpuOptions {
    /// Comma-separated choices among kernels, such as `kernels=mma`. The error for an unknown one lists them all.
    pub settings: String,
    /// Where the checks' verdicts and the tuner's winners are stored. Without it, each process checks once.
    pub folder: Option<PathBuf>,
}

impl GpuOptions {
    /// With `settings`, and no folder.
    pub fn new(settings: &str) -> Self {
        Self {
            settings: settings.into(),
            folder: None,
        }
    }

    /// With the settings in an environment `variable` such as `GGDIT_CUDA`, and no folder.
    pub fn from_env(variable: &str) -> Self {
        Self::new(&std::env::var(variable).unwrap_or_default())
    }

    /// Remembers verdicts and winners in `folder`, which is made when it is first needed.
    pub fn remembering_in(self, folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: Some(folder.into()),
            ..self
        }
    }

    /// Whether kernels are checked before their first use, which the setting `check=0` turns off.
    pub fn checks(&self) -> bool {
        let last_word = self
            .settings
            .rsplit(',')
            .find_map(|setting| setting.trim().strip_prefix("check="));
        last_word != Some("0")
    }

    /// The settings that the tuner stored for this `kind` of card, if it did. A GPU's description has its `kind()`.
    pub fn tuned_settings(&self, kind: &str) -> Option<String> {
        let file = self.folder.as_ref()?.join(tuned_file_name(kind));
        Some(std::fs::read_to_string(file).ok()?.trim().into())
    }
}

pub fn tuned_file_name(kind: &str) -> String {
    slug(&format!("{kind}.tuned"))
}
