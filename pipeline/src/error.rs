//! Why a pipeline refused or failed.

use std::path::PathBuf;
use std::{fmt, io};

use dit_models::checkpoint;
use gguf_format::printable;
use model_probe::Need;

use crate::message::{Hint, Message, byte_size};
use crate::stage::Stage;

/// The result of a pipeline's work.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a pipeline refused or failed. Each message is whole in itself and safe to print.
///
/// [`Self::kind`] and [`Self::message`] give a front end what it needs to answer in its own terms.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// One value of a request or of the options cannot work.
    #[non_exhaustive]
    Setting {
        /// Its field, which is also its key in JSON.
        name: &'static str,
        /// A whole sentence.
        problem: String,
    },
    /// The request is sound, but not for the model as it was opened.
    Unsuited(Message),
    /// A picture is unreadable, or of no use for its purpose.
    #[non_exhaustive]
    Picture {
        /// Its path or name.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A LoRA is unreadable, or not this model's.
    Lora(Message),
    /// A prompts file, or one line of it, cannot be used.
    Prompts(String),
    /// The choice of a model's files cannot work.
    Files(Message),
    /// A file is unreadable or malformed, or its tensors are not the model's.
    Checkpoint(checkpoint::Error),
    /// A file is no known model, or not the one that its slot calls for.
    Unidentified(model_probe::Error),
    /// The transformer was given without all of its other parts.
    #[non_exhaustive]
    Missing {
        /// The transformer's file.
        model: String,
        /// What was neither given nor inside it.
        needs: Vec<Need>,
    },
    /// A tokenizer is unreadable, or does not belong to the encoder.
    #[non_exhaustive]
    Tokenizer {
        /// The file that holds it.
        origin: String,
        /// What is wrong with it.
        reason: String,
    },
    /// A model could not be built or run.
    Model(dit_models::Error),
    /// The device is missing, failed or ran out of memory, in whichever layer that was met.
    Device(ggml_kernels::Error),
    /// No plan fits the memory.
    #[non_exhaustive]
    DoesNotFit {
        /// The peak of the most frugal plan.
        needed_bytes: u64,
        /// The free memory, or the stated limit if that is lower.
        budget_bytes: u64,
        /// Whether those two are instead the largest tensor, and the largest buffer that the GPU allows.
        is_one_buffer: bool,
        /// The largest width and height of about the same shape that would fit.
        fitting_size: Option<(usize, usize)>,
        /// Whether the image has references, which take their memory at any size.
        has_references: bool,
    },
    /// No plan fits the memory, and the size cannot be chosen, since the image is outpainted.
    #[non_exhaustive]
    OutpaintDoesNotFit {
        /// The peak of the most frugal plan.
        needed_bytes: u64,
        /// The free memory, or the stated limit if that is lower.
        budget_bytes: u64,
        /// Whether those two are instead the largest tensor, and the largest buffer that the GPU allows.
        is_one_buffer: bool,
        /// Narrower [margins](crate::Margins) that would fit, as their text.
        fitting_outpaint: Option<String>,
        /// The width and height that the picture must first be scaled down to, if it must.
        fitting_picture: Option<(usize, usize)>,
    },
    /// A stage gave NaN or infinity.
    #[non_exhaustive]
    NotFinite {
        /// Where it first appeared.
        stage: Stage,
        /// The step, counted from 1, if it appeared while denoising.
        step: Option<usize>,
    },
    /// An output's name or format cannot be used, so nothing was written.
    Output(String),
    /// An output is there already, and was not to be replaced.
    #[non_exhaustive]
    Exists {
        /// The file.
        path: PathBuf,
    },
    /// A file could not be written. Nothing of it is left behind.
    #[non_exhaustive]
    Write {
        /// The file.
        path: PathBuf,
        /// The system's reason.
        source: io::Error,
    },
    /// The caller asked to stop. The pipeline can be used again.
    Cancelled,
}

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request's: a setting, a picture, a LoRA or the name of its output.
    Request,
    /// The model's files'.
    Files,
    /// The request needs more memory than there is.
    Memory,
    /// The arithmetic gave NaN or infinity.
    NotFinite,
    /// The device's.
    Device,
    /// The disk's.
    Storage,
    /// Nobody's.
    Cancelled,
}

impl ErrorKind {
    /// Whether another request to the same pipeline may succeed, so that a batch or a queue should
    /// go on.
    pub fn spoils_only_its_request(self) -> bool {
        match self {
            Self::Request | Self::Memory | Self::NotFinite => true,
            Self::Files | Self::Device | Self::Storage | Self::Cancelled => false,
        }
    }
}

impl Error {
    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Setting { .. }
            | Self::Unsuited(_)
            | Self::Picture { .. }
            | Self::Lora(_)
            | Self::Prompts(_)
            | Self::Exists { .. }
            | Self::Output(_) => ErrorKind::Request,
            Self::Files(_)
            | Self::Checkpoint(_)
            | Self::Unidentified(_)
            | Self::Missing { .. }
            | Self::Tokenizer { .. }
            | Self::Model(_) => ErrorKind::Files,
            Self::DoesNotFit { .. } | Self::OutpaintDoesNotFit { .. } => ErrorKind::Memory,
            Self::Device(_) if self.is_out_of_memory() => ErrorKind::Memory,
            Self::Device(_) => ErrorKind::Device,
            Self::NotFinite { .. } => ErrorKind::NotFinite,
            Self::Write { source, .. } if is_a_bad_name(source) => ErrorKind::Request,
            Self::Write { .. } => ErrorKind::Storage,
            Self::Cancelled => ErrorKind::Cancelled,
        }
    }

    /// Its cause and its hints.
    pub fn message(&self) -> Message {
        let cause = match self {
            Self::Unsuited(message) | Self::Lora(message) | Self::Files(message) => {
                return message.clone();
            }
            Self::Checkpoint(error) => return checkpoint_message(error),
            Self::Unidentified(error) => return probe_message(error),
            Self::Missing { model, needs } => return missing_message(model, needs),
            Self::Setting { problem, .. } | Self::Prompts(problem) | Self::Output(problem) => {
                problem.clone()
            }
            Self::Picture { name, problem } => printable(&format!("{name}: {problem}")).into(),
            Self::Tokenizer { origin, reason } => {
                format!("{origin}: cannot use this tokenizer: {reason}")
            }
            Self::Model(error) => error.to_string(),
            Self::Device(error) => error.to_string(),
            Self::DoesNotFit {
                needed_bytes,
                budget_bytes,
                is_one_buffer,
                fitting_size,
                has_references,
            } => {
                let mut advice = match fitting_size {
                    Some((width, height)) => format!("{width}x{height} would fit"),
                    None if *is_one_buffer => "no size would fit, so use another device".into(),
                    None => "no size would fit, so allow more memory or use another device".into(),
                };
                if *has_references {
                    advice += "; fewer references or a lower reference size would need less";
                }
                short_of_memory(*needed_bytes, *budget_bytes, *is_one_buffer, &advice)
            }
            Self::OutpaintDoesNotFit {
                needed_bytes,
                budget_bytes,
                is_one_buffer,
                fitting_outpaint,
                fitting_picture,
            } => {
                let advice = match (fitting_outpaint, fitting_picture) {
                    (Some(margins), None) => format!("an outpaint of {margins} would fit"),
                    (Some(margins), Some((width, height))) => format!(
                        "an outpaint of {margins} would fit, once the picture is scaled down to {width}x{height}"
                    ),
                    (None, _) => "scale the picture down, or allow more memory".into(),
                };
                short_of_memory(*needed_bytes, *budget_bytes, *is_one_buffer, &advice)
            }
            Self::NotFinite { stage, step } => {
                let when = step.map_or(String::new(), |step| format!(" at step {step}"));
                format!(
                    "{stage} gave NaN or infinity{when}; its weights may be damaged, or the settings extreme"
                )
            }
            Self::Exists { path } => {
                return Message::new(format!("{} exists, so it is left alone", path.display()))
                    .hint(Hint::Other("give the output another name".into()))
                    .hint(Hint::Replace);
            }
            Self::Write { path, source } => format!("cannot write {}: {source}", path.display()),
            Self::Cancelled => "cancelled".into(),
        };
        Message::new(cause)
    }

    /// Whether an allocation on the device failed.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Device(ggml_kernels::Error::OutOfMemory { .. }))
    }

    /// For `map_err`.
    pub(crate) fn writing(path: &std::path::Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Write {
            path: path.into(),
            source,
        }
    }
}

fn short_of_memory(
    needed_bytes: u64,
    budget_bytes: u64,
    is_one_buffer: bool,
    advice: &str,
) -> String {
    let needed = byte_size(needed_bytes);
    let budget = byte_size(budget_bytes);
    if is_one_buffer {
        return format!(
            "this image needs a buffer of {needed} and this GPU's hold {budget}; {advice}"
        );
    }
    format!("this image needs {needed} of memory and {budget} can be used; {advice}")
}

fn is_a_bad_name(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidFilename, InvalidInput, IsADirectory, NotADirectory, NotFound};
    matches!(
        error.kind(),
        InvalidFilename | InvalidInput | IsADirectory | NotADirectory | NotFound
    )
}

pub(crate) fn checkpoint_message(error: &checkpoint::Error) -> Message {
    let message = Message::new(error.to_string());
    match error {
        checkpoint::Error::Mismatch(mismatch)
            if mismatch.missing.is_empty() && mismatch.misshapen.is_empty() =>
        {
            message.hint(Hint::IgnoreUnknownTensors)
        }
        _ => message,
    }
}

fn probe_message(error: &model_probe::Error) -> Message {
    let message = Message::new(error.to_string());
    match error {
        model_probe::Error::NotATransformer { kind, .. } => message.hint(Hint::GiveAs(*kind)),
        model_probe::Error::UnsupportedComponent { .. } => message.hint(Hint::ProbeTransformer),
        _ => message,
    }
}

pub(crate) fn missing_message(model: &str, needs: &[Need]) -> Message {
    let names: Vec<_> = needs.iter().map(Need::to_string).collect();
    let mut slots: Vec<_> = needs.iter().map(|need| need.slot()).collect();
    slots.dedup();
    Message::new(format!("{model} needs {}", names.join(" and "))).hint(Hint::Give(slots))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message().fmt(f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Write { source, .. } => Some(source),
            _ => None,
        }
    }
}

// Each layer wraps the errors of those below it. They are unwrapped here, so that one fault is
// always one variant.

impl From<ggml_kernels::Error> for Error {
    fn from(error: ggml_kernels::Error) -> Self {
        match error {
            ggml_kernels::Error::Cancelled => Self::Cancelled,
            error => Self::Device(error),
        }
    }
}

impl From<checkpoint::Error> for Error {
    fn from(error: checkpoint::Error) -> Self {
        match error {
            checkpoint::Error::Backend(error) => error.into(),
            error => Self::Checkpoint(error),
        }
    }
}

impl From<dit_models::Error> for Error {
    fn from(error: dit_models::Error) -> Self {
        match error {
            dit_models::Error::Backend(error) => error.into(),
            dit_models::Error::Checkpoint(error) => error.into(),
            error => Self::Model(error),
        }
    }
}

impl From<model_probe::Error> for Error {
    fn from(error: model_probe::Error) -> Self {
        match error {
            model_probe::Error::Checkpoint(error) => error.into(),
            error => Self::Unidentified(error),
        }
    }
}

/// Returns [`Error::Setting`] for the field `$name`, with this message.
macro_rules! refuse_setting {
    ($name:expr, $($message:tt)+) => {
        return Err($crate::Error::Setting { name: $name, problem: format!($($message)+) })
    };
}
pub(crate) use refuse_setting;

/// Returns the `$variant` of [`Error`] that holds only a message.
macro_rules! refuse {
    ($variant:ident, $($message:tt)+) => {
        return Err($crate::Error::$variant(format!($($message)+).into()))
    };
}
pub(crate) use refuse;
