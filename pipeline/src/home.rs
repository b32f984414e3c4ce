//! The folder for what ggdit keeps between runs.

use std::path::PathBuf;

/// `GGDIT_HOME`, or else `ggdit` in the platform's folder for data.
pub(crate) fn folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("GGDIT_HOME").filter(|root| !root.is_empty());
    chosen
        .map(PathBuf::from)
        .or_else(|| Some(dirs::data_local_dir()?.join("ggdit")))
}
