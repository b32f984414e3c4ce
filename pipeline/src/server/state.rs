//! What every call shares, and the way from a call's body to a job in the queue.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::Request as Call;
use axum::http::header;
use futures_util::StreamExt;

use super::fields;
use super::form::Form;
use super::guard::{self, Guard};
use super::job::{Job, Output, Previews};
use super::limits::{BODY_BYTES, BODY_TIME};
use super::listing::ListedModel;
use super::models::Models;
use super::options::ServerOptions;
use super::queue::{Place, Queue, Ticket};
use super::refusal::{Answer, Fault};
use super::upload::Uploads;
use crate::byte_size;

/// For a call that starts no job, and so has no place in the queue.
const SMALL_BODY_BYTES: usize = 256_000;

pub(super) struct State {
    pub options: ServerOptions,
    pub guard: Guard,
    pub models: Models,
    pub queue: Arc<Queue>,
    /// The model that AUTOMATIC1111's clients have chosen, which only their calls use.
    pub checkpoint: Mutex<Option<String>>,
    /// Lets one picture be decoded for its thumbnail at a time.
    pub thumbnails: Arc<tokio::sync::Semaphore>,
}

impl State {
    /// Queues the job that `read` makes of the call's body, and returns what else it has read.
    pub async fn submit<T: Send + 'static>(
        self: &Arc<Self>,
        call: Call,
        read: fn(&Self, &mut Form) -> Answer<(Job, T)>,
    ) -> Answer<(Ticket, T)> {
        let mut place = self.queue.take_place()?;
        let body = Body::read(call, BODY_BYTES, Some(&mut place)).await?;
        let state = self.clone();
        let (job, rest, place) = blocking(move || {
            let (job, rest) = read(&state, &mut body.parse()?)?;
            Ok((job, rest, place))
        })
        .await?;
        Ok((self.queue.submit(job, place), rest))
    }

    /// The model called `name`. Clients send names that are not ours, and get the default one.
    pub fn model_or_default(&self, name: Option<&str>) -> ListedModel {
        let listing = self.models.listing();
        let named = name.and_then(|name| listing.model(name));
        named.unwrap_or(listing.default_model()).clone()
    }

    /// One PNG from `model`, with the request's own fields of `form`. It may open the model.
    pub fn job(&self, model: ListedModel, form: &mut Form, mut uploads: Uploads) -> Answer<Job> {
        let request = fields::request(form, &mut uploads, &self.models.listing())?;
        Ok(Job {
            description: self.models.get(&model)?.description.clone(),
            model,
            request,
            uploads,
            count: 1,
            previews: Previews::Spread(0),
            output: Output::default(),
            erased_is_repainted: false,
            is_interruptible: false,
            notes: Vec::new(),
        })
    }
}

/// Runs `work` off the thread that serves every connection.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Answer<T> + Send + 'static,
) -> Answer<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.unwrap_or_else(|_| {
        Err(Fault::Server.because("the request met a fault in ggdit; please report it"))
    })
}

pub(super) async fn small_form(call: Call) -> Answer<Form> {
    Body::read(call, SMALL_BODY_BYTES, None).await?.parse()
}

struct Body {
    content_type: String,
    bytes: Bytes,
}

impl Body {
    async fn read(call: Call, limit: usize, mut place: Option<&mut Place>) -> Answer<Self> {
        let too_large = || {
            let limit = byte_size(limit as u64);
            Fault::TooLarge.because(format!("the body is over the limit of {limit}"))
        };
        let (parts, body) = call.into_parts();
        let content_type = guard::text(&parts.headers, header::CONTENT_TYPE.as_str()).into();
        let declared = guard::text(&parts.headers, header::CONTENT_LENGTH.as_str());
        if declared
            .parse()
            .is_ok_and(|bytes: u64| bytes > limit as u64)
        {
            return Err(too_large());
        }

        let read_all = async {
            let mut bytes = Vec::new();
            let mut chunks = body.into_data_stream();
            while let Some(chunk) = chunks.next().await {
                let chunk = chunk.map_err(|_| Fault::Invalid.because("the body is cut short"))?;
                if bytes.len() + chunk.len() > limit {
                    return Err(too_large());
                }
                if let Some(place) = &mut place {
                    place.hold(chunk.len())?;
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(bytes.into())
        };
        let Ok(bytes) = tokio::time::timeout(BODY_TIME, read_all).await else {
            let seconds = BODY_TIME.as_secs();
            return Err(Fault::TooSlow.because(format!("the body took over {seconds} seconds")));
        };
        Ok(Self {
            content_type,
            bytes: bytes?,
        })
    }

    fn parse(self) -> Answer<Form> {
        Form::parse(&self.content_type, self.bytes)
    }
}
