//! The record in an image's file: its settings as versioned JSON, which every later release reads.
//!
//! It is a PNG's `ggdit` chunk, the maker's note of a JPEG or a WebP, and an MP4's comment.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::format::FileFormat;
use super::{mp4, png, still};
use crate::{Error, Result};

/// Adding a key does not change it.
const VERSION: u32 = 1;

#[derive(Serialize)]
struct Record<T> {
    version: u32,
    #[serde(flatten)]
    settings: T,
}

/// What is read of a record first. The settings pass over this key, as over any that they do not know.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// The record's text.
pub(crate) fn write(settings: &impl Serialize) -> Result<String> {
    let record = Record {
        version: VERSION,
        settings,
    };
    serde_json::to_string(&record)
        .map_err(|error| Error::Output(format!("cannot record the settings: {error}")))
}

/// The settings in the file at `path`.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let refusal = |problem| Error::Picture {
        name: path.to_string_lossy().into(),
        problem,
    };
    let unreadable = |error| {
        refusal(format!(
            "its settings cannot be read ({error}); a newer ggdit may have written them"
        ))
    };

    let Some(text) = read_text(path).map_err(refusal)? else {
        let problem = "this file has no settings of ggdit's: another program made it, or saved it without them";
        return Err(refusal(problem.into()));
    };
    let Versioned { version } = serde_json::from_str(&text).map_err(unreadable)?;
    if version > VERSION {
        return Err(refusal(format!(
            "its settings have the version {version}, which needs a newer ggdit"
        )));
    }
    serde_json::from_str(&text).map_err(unreadable)
}

fn read_text(path: &Path) -> Result<Option<String>, String> {
    match FileFormat::of_file(path).map_err(|error| error.to_string())? {
        Some(FileFormat::Png) => png::read_record(path),
        Some(FileFormat::Jpeg | FileFormat::WebP) => still::read_record(path),
        Some(FileFormat::Mp4) => mp4::read_comment(path).map_err(|error| error.to_string()),
        Some(FileFormat::Gguf) | None => Err("it is no PNG, JPEG, WebP or MP4".into()),
    }
}
