//! The library's errors, as the exceptions of `ggdit.errors`.

use ggdit::{ErrorKind, Hint, Message, store};
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(ggdit.errors, Error);
import_exception!(ggdit.errors, RequestError);
import_exception!(ggdit.errors, ModelError);
import_exception!(ggdit.errors, OutOfMemoryError);
import_exception!(ggdit.errors, NotFiniteError);
import_exception!(ggdit.errors, DeviceError);
import_exception!(ggdit.errors, StorageError);
import_exception!(ggdit.errors, DownloadError);

/// An exception that `?` can make from the library's errors, on any thread.
pub struct Failure(PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

/// A `RequestError` that blames the keyword `setting`.
pub fn bad_setting(setting: &str, problem: impl std::fmt::Display) -> Failure {
    let message = format!("{setting}: {problem}");
    Failure(RequestError::new_err((message, setting.to_owned())))
}

impl From<ggdit::Error> for Failure {
    fn from(error: ggdit::Error) -> Self {
        let text = worded(&error.message());
        Self(match error {
            ggdit::Error::Setting { name, .. } => RequestError::new_err((text, name)),
            ggdit::Error::DoesNotFit {
                needed_bytes,
                budget_bytes,
                fitting_size,
                ..
            } => OutOfMemoryError::new_err((text, needed_bytes, budget_bytes, fitting_size)),
            ggdit::Error::OutpaintDoesNotFit {
                needed_bytes,
                budget_bytes,
                ..
            } => OutOfMemoryError::new_err((text, needed_bytes, budget_bytes)),
            other => match other.kind() {
                ErrorKind::Request => RequestError::new_err(text),
                ErrorKind::Files => ModelError::new_err(text),
                ErrorKind::Memory => OutOfMemoryError::new_err(text),
                ErrorKind::NotFinite => NotFiniteError::new_err(text),
                ErrorKind::Device => DeviceError::new_err(text),
                ErrorKind::Storage => StorageError::new_err(text),
                _ => Error::new_err(text),
            },
        })
    }
}

impl From<store::Error> for Failure {
    fn from(error: store::Error) -> Self {
        let text = worded(&error.message());
        Self(match error {
            store::Error::Model(error) => return error.into(),
            store::Error::Invalid(_) => ModelError::new_err(text),
            store::Error::Io { .. } | store::Error::NoSpace { .. } => StorageError::new_err(text),
            _ => DownloadError::new_err(text),
        })
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

/// `message`, with keywords in its hints.
pub fn worded(message: &Message) -> String {
    message.worded(|hint| match hint {
        Hint::GiveFirstFrame => "give the picture to start a video from as first_frame".into(),
        Hint::SetCfg(cfg) => format!("set cfg={cfg}"),
        Hint::SetMaskMode => "set mask_mode to transparent, opaque, white or black".into(),
        Hint::SetVariant(variant) => format!("set variant=\"{variant}\""),
        Hint::IgnoreUnknownTensors => "ignore_unknown_tensors=True loads it without them".into(),
        Hint::AddModelFolder => "name its folder in models_dirs or GGDIT_MODELS".into(),
        // The package has the command too.
        Hint::Install { .. } | Hint::ListStarters | Hint::ListInstalled => crate::hints::word(hint),
        other => other.to_string(),
    })
}

pub fn to_json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::new_err(error.to_string()).into())
}
