//! OpenAI's `/v1/images/generations`, `/v1/images/edits` and `/v1/models`.

use std::sync::Arc;

use axum::extract::Request as Call;
use axum::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::form::Form;
use super::job::{Background, Job, Made, MadeFile, Output, Previews, Update};
use super::limits::COUNT;
use super::listing::ListedModel;
use super::queue::Ticket;
use super::refusal::{Answer, Fault, Refusal};
use super::reply::{self, Results};
use super::state::State;
use super::upload::Uploads;
use super::{gallery, guard};
use crate::request::limits::check_reference_count;
use crate::{FileFormat, Picture, parse_size};

const PARTIAL_IMAGES: usize = 3;

/// How the client wants its reply.
struct Wishes {
    is_streamed: bool,
    /// `png`, `jpeg` or `webp`.
    output_format: &'static str,
    /// What the types of its events start with.
    events: &'static str,
}

pub(super) async fn generations(state: Arc<State>, call: Call) -> Answer {
    answer(&state, call, |state, form| {
        read(state, form, Uploads::default(), Vec::new())
    })
    .await
}

pub(super) async fn edits(state: Arc<State>, call: Call) -> Answer {
    answer(&state, call, |state, form| {
        let mut uploads = Uploads::default();
        let mut pictures = uploads.take_all(form, "image")?;
        pictures.extend(uploads.take_all(form, "images")?);
        if pictures.is_empty() {
            return Err(Refusal::invalid("image", "an edit needs an `image`"));
        }
        read(state, form, uploads, pictures)
    })
    .await
}

pub(super) fn models(state: &State, _: &Parts) -> Answer {
    let listing = state.models.fresh_listing();
    let models: Value = listing.models.iter().map(model_object).collect();
    Ok(reply::json(&json!({ "object": "list", "data": models })))
}

pub(super) fn model(state: &State, head: &Parts) -> Answer {
    let name = head
        .uri
        .path()
        .strip_prefix("/v1/models/")
        .unwrap_or_default();
    let name = percent_decode_str(name).decode_utf8_lossy();
    match state.models.listing().model(&name) {
        Some(model) => Ok(reply::json(&model_object(model))),
        None => Err(Fault::NotFound
            .because("the server has no such model")
            .of("model")),
    }
}

fn model_object(model: &ListedModel) -> Value {
    json!({ "id": model.id, "object": "model", "created": 0, "owned_by": "ggdit" })
}

/// `edited` are an edit's pictures, which are among `uploads`.
fn read(
    state: &State,
    form: &mut Form,
    uploads: Uploads,
    edited: Vec<Picture>,
) -> Answer<(Job, Wishes)> {
    let count = form.count("n", 1, COUNT)?.unwrap_or(1);
    read_size(form)?;
    let is_streamed = form.is_set("stream")?;
    let partial_images = form.count("partial_images", 0, PARTIAL_IMAGES)?;
    let (output_format, format) = match form.text("output_format")?.as_deref() {
        None | Some("png") => ("png", FileFormat::Png),
        Some("jpeg" | "jpg") => ("jpeg", FileFormat::Jpeg),
        Some("webp") => ("webp", FileFormat::WebP),
        Some(_) => return Err(not_one_of("output_format", "png, jpeg or webp")),
    };
    let is_linked = match form.text("response_format")?.as_deref() {
        None | Some("b64_json") => false,
        Some("url") => true,
        Some(_) => return Err(not_one_of("response_format", "b64_json or url")),
    };
    let background = match form.text("background")?.as_deref() {
        None | Some("auto") => Background::Auto,
        Some("opaque") => Background::Opaque,
        Some("transparent") => Background::Transparent,
        Some(_) => return Err(not_one_of("background", "auto, transparent or opaque")),
    };
    let jpeg_quality = form.count("output_compression", 0, 100)?;

    let model = state.model_or_default(form.text("model")?.as_deref());
    let mut job = state.job(model, form, uploads)?;
    job.count = count;
    job.previews = Previews::Spread(partial_images.filter(|_| is_streamed).unwrap_or(0));
    job.output = Output {
        format,
        jpeg_quality: jpeg_quality.map(|quality| quality as u8),
        background,
        // An event has no place for a link.
        is_saved: is_linked && !is_streamed,
    };
    job.erased_is_repainted = true;
    let events = if edited.is_empty() {
        "image_generation"
    } else {
        job.edit(edited);
        check_reference_count(job.request.references.len())?;
        "image_edit"
    };
    job.prefer_a_still();
    job.pin(state.options.pinning);

    let wishes = Wishes {
        is_streamed,
        output_format,
        events,
    };
    Ok((job, wishes))
}

/// `size` gives the width and the height, unless those are there too.
fn read_size(form: &mut Form) -> Answer<()> {
    let Some(size) = form.text("size")?.filter(|size| size != "auto") else {
        return Ok(());
    };
    let Some((width, height)) = parse_size(&size) else {
        return Err(not_one_of(
            "size",
            "auto or WIDTHxHEIGHT, such as 1024x1024",
        ));
    };
    form.suggest("width", width);
    form.suggest("height", height);
    Ok(())
}

fn not_one_of(field: &'static str, choices: &str) -> Refusal {
    Refusal::invalid(field, format!("`{field}` must be {choices}"))
}

async fn answer(
    state: &Arc<State>,
    call: Call,
    read: fn(&State, &mut Form) -> Answer<(Job, Wishes)>,
) -> Answer {
    let scheme = match guard::text(call.headers(), "x-forwarded-proto") {
        "https" => "https",
        _ => "http",
    };
    let site = format!("{scheme}://{}", guard::text(call.headers(), "host"));
    let (ticket, wishes) = state.submit(call, read).await?;
    if wishes.is_streamed {
        return stream(ticket, wishes).await;
    }

    let results = Results::of(ticket).await?;
    let datum = |made: &Made| {
        let mut datum = json!({ "settings": made.used() });
        match &made.file {
            MadeFile::Bytes(bytes) => datum["b64_json"] = reply::base64(bytes).into(),
            MadeFile::Saved(name) => {
                let token = state.guard.token(name);
                datum["url"] = format!("{site}{}?token={token}", gallery::url(name)).into();
            }
        }
        datum
    };
    let mut body = summary(&results.images[0], &wishes);
    body["created"] = reply::now().into();
    body["data"] = results.images.iter().map(datum).collect();
    body["notes"] = json!(results.notes);
    Ok(results.reply(&body))
}

fn summary(made: &Made, wishes: &Wishes) -> Value {
    json!({
        "model": made.model,
        "size": made.settings.size().to_string(),
        "output_format": wishes.output_format,
        "background": if made.is_transparent { "transparent" } else { "opaque" },
    })
}

async fn stream(mut ticket: Ticket, wishes: Wishes) -> Answer {
    // The status waits for the model's verdict, so that a refusal is a 400 as without a stream.
    let mut notes = Vec::new();
    loop {
        match ticket.next().await {
            Update::Accepted => break,
            Update::Note(text) => notes.push(text),
            Update::Failed(refusal) => return Err(refusal),
            _ => {}
        }
    }
    let mut partials = 0;
    Ok(reply::events(ticket, move |update| {
        let (kind, bytes, mut event) = match update {
            Update::Preview {
                width, height, png, ..
            } => {
                let event = json!({
                    "partial_image_index": partials,
                    "size": format!("{width}x{height}"),
                    "output_format": "png",
                    "background": "opaque",
                });
                partials += 1;
                ("partial_image", png, event)
            }
            Update::Image(made) => {
                let mut event = summary(&made, &wishes);
                event["settings"] = made.used();
                event["notes"] = json!(notes);
                event["usage"] = no_tokens();
                partials = 0;
                let MadeFile::Bytes(bytes) = made.file else {
                    return None;
                };
                ("completed", bytes, event)
            }
            Update::Warning(text) | Update::Note(text) => {
                notes.push(text);
                return None;
            }
            Update::Failed(refusal) => {
                return Some(json!({ "type": "error", "error": refusal.to_json() }));
            }
            _ => return None,
        };
        event["type"] = format!("{}.{kind}", wishes.events).into();
        event["b64_json"] = reply::base64(&bytes).into();
        event["created_at"] = reply::now().into();
        event["quality"] = "auto".into();
        Some(event)
    }))
}

/// The last event must have a count of the tokens that are billed.
fn no_tokens() -> Value {
    json!({
        "input_tokens": 0,
        "output_tokens": 0,
        "total_tokens": 0,
        "input_tokens_details": { "text_tokens": 0, "image_tokens": 0 },
    })
}
