//! An error, as a client gets it. None quotes a text of the client's.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::ext::ReasonPhrase;
use serde_json::{Value, json};

use crate::batch::KEYS;
use crate::{Error, ErrorKind, Hint};

/// The most of a message that the status line repeats.
const REASON_CHARACTERS: usize = 200;

pub(super) type Answer<T = Response> = Result<T, Refusal>;

#[derive(Clone, Debug)]
pub(super) struct Refusal {
    pub fault: Fault,
    pub message: String,
    /// The field that caused it.
    pub field: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    Invalid,
    DoesNotFit { fitting: Option<(usize, usize)> },
    WrongKey,
    Foreign,
    NotFound,
    WrongMethod,
    TooSlow,
    Cancelled,
    TooLarge,
    QueueFull,
    Model,
    Server,
}

impl Fault {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal {
            fault: self,
            message: message.into(),
            field: None,
        }
    }

    fn status_and_code(self) -> (StatusCode, &'static str) {
        match self {
            Self::Invalid => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::DoesNotFit { .. } => (StatusCode::BAD_REQUEST, "does_not_fit"),
            Self::WrongKey => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::Foreign => (StatusCode::FORBIDDEN, "forbidden"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "wrong_method"),
            Self::TooSlow => (StatusCode::REQUEST_TIMEOUT, "too_slow"),
            Self::Cancelled => (StatusCode::CONFLICT, "cancelled"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::QueueFull => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            Self::Model => (StatusCode::INTERNAL_SERVER_ERROR, "model_failed"),
            Self::Server => (StatusCode::INTERNAL_SERVER_ERROR, "server_error"),
        }
    }
}

impl Refusal {
    pub fn invalid(field: &'static str, message: impl Into<String>) -> Self {
        Fault::Invalid.because(message).of(field)
    }

    pub fn of(self, field: &'static str) -> Self {
        Self {
            field: Some(field),
            ..self
        }
    }

    pub fn is_the_servers(&self) -> bool {
        self.fault.status_and_code().0.is_server_error()
    }

    /// As OpenAI's `error`.
    pub fn to_json(&self) -> Value {
        let (_, code) = self.fault.status_and_code();
        let kind = match self.is_the_servers() {
            true => "server_error",
            false => "invalid_request_error",
        };
        let mut error = json!({
            "message": self.message,
            "type": kind,
            "code": code,
            "param": self.field,
        });
        if let Fault::DoesNotFit { fitting } = self.fault {
            error["fitting_size"] = json!(fitting);
        }
        error
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let fault = match (&error, error.kind()) {
            (&Error::DoesNotFit { fitting_size, .. }, _) => Fault::DoesNotFit {
                fitting: fitting_size,
            },
            (Error::OutpaintDoesNotFit { .. }, _) => Fault::DoesNotFit { fitting: None },
            (Error::Write { .. }, _) => Fault::Server,
            (_, ErrorKind::Request) => Fault::Invalid,
            (_, ErrorKind::Cancelled) => Fault::Cancelled,
            (_, ErrorKind::Files | ErrorKind::NotFinite) => Fault::Model,
            (_, ErrorKind::Memory | ErrorKind::Device | ErrorKind::Storage) => Fault::Server,
        };
        Self {
            fault,
            message: error.to_string(),
            field: field_of(&error),
        }
    }
}

fn field_of(error: &Error) -> Option<&'static str> {
    // An upload is named after its field, as `mask` or `references[1]`.
    let named_first = |text: &str| {
        let name = text.split(['[', ':']).next()?;
        KEYS.into_iter().find(|key| *key == name)
    };
    let hinted = |hint: &Hint| match hint {
        Hint::LeaveOut(field) => Some(*field),
        Hint::GiveFirstFrame => Some("first_frame"),
        Hint::SetCfg(_) => Some("cfg"),
        _ => None,
    };
    match error {
        Error::Setting { name, .. } => Some(name),
        Error::Picture { name, .. } => named_first(name),
        Error::Lora(_) => Some("loras"),
        Error::DoesNotFit { .. } => Some("width"),
        Error::OutpaintDoesNotFit { .. } => Some("outpaint"),
        Error::Unsuited(message) => {
            named_first(&message.cause).or_else(|| message.hints.iter().find_map(hinted))
        }
        _ => (error.kind() == ErrorKind::Files).then_some("model"),
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, _) = self.fault.status_and_code();
        let body = json!({ "error": self.to_json() }).to_string();
        let json = [(header::CONTENT_TYPE, "application/json")];
        let mut response = (status, json, body).into_response();

        let (name, value) = match self.fault {
            Fault::QueueFull => ("retry-after", "1"),
            Fault::WrongKey => ("www-authenticate", "Bearer"),
            // The `openai` package would run a failed job twice more.
            _ => ("x-should-retry", "false"),
        };
        let headers = response.headers_mut();
        headers.insert(name, HeaderValue::from_static(value));

        // Open WebUI shows its user the status line, and not the body.
        let is_plain = |character: &char| matches!(character, ' '..='~');
        let plain = self.message.chars().filter(is_plain);
        let reason: String = plain.take(REASON_CHARACTERS).collect();
        if let Ok(reason) = ReasonPhrase::try_from(reason) {
            response.extensions_mut().insert(reason);
        }
        response
    }
}
