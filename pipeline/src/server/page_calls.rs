//! The calls under `/api` that the page makes.

use std::sync::Arc;

use axum::extract::Request as Call;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::form::Form;
use super::job::{Job, MadeFile, Previews, Update, to_json};
use super::listing::{ListedLora, ListedModel, Listing};
use super::refusal::{Answer, Refusal};
use super::state::State;
use super::upload::Uploads;
use super::{gallery, limits, reply};
use crate::request::limits::MAX_REFERENCES;
use crate::{Sampler, Scheduler};

/// `POST /api/session`: the cookie with which the page's `<img>`s open.
pub(super) fn session(state: &State, head: &Parts) -> Answer {
    let cookie = [(header::SET_COOKIE, state.guard.cookie(&head.headers))];
    Ok((StatusCode::NO_CONTENT, cookie).into_response())
}

/// `GET /api/models`: all that there is to choose from.
pub(super) fn models(state: &State, _: &Parts) -> Answer {
    let listing = state.models.fresh_listing();
    let model = |model: &ListedModel| json!({ "id": model.id });
    let lora = |lora: &ListedLora| json!({ "id": lora.id, "family": lora.family });
    let sampler =
        |id: &'static str| json!({ "id": id, "title": id.parse().map_or(id, Sampler::title) });
    let scheduler =
        |id: &'static str| json!({ "id": id, "title": id.parse().map_or(id, Scheduler::title) });
    Ok(reply::json(&json!({
        "default": listing.default_model().id,
        "device": state.models.runtime.device().device.to_string(),
        "models": listing.models.iter().map(model).collect::<Value>(),
        "loras": listing.loras.iter().map(lora).collect::<Value>(),
        "samplers": Sampler::names().map(sampler).collect::<Value>(),
        "schedulers": Scheduler::names().map(scheduler).collect::<Value>(),
        "limits": {
            "body_bytes": limits::BODY_BYTES,
            "picture_pixels": limits::UPLOAD_PIXELS,
            "pixels": limits::PIXELS,
            "steps": limits::STEPS,
            "n": limits::COUNT,
            "references": MAX_REFERENCES,
            "loras": limits::LORAS,
            "prompt_characters": limits::PROMPT_CHARACTERS,
        },
    })))
}

/// `GET /api/model?id=NAME`: its defaults, and the pictures that it takes.
pub(super) fn model(state: &State, head: &Parts) -> Answer {
    let model = listed(state, gallery::query(&head.uri, "id"))?;
    let open = state.models.get(&model)?;
    Ok(reply::json(&to_json(&open.description)))
}

/// `POST /api/generate`: it saves its pictures, and streams all its news.
pub(super) async fn generate(state: Arc<State>, call: Call) -> Answer {
    let (ticket, ()) = state.submit(call, read).await?;
    let listing = state.models.listing();
    Ok(reply::events(ticket, move |update| event(update, &listing)))
}

/// The page shows which model a picture is to come from, so it gets no other in that one's place.
fn listed(state: &State, name: Option<String>) -> Answer<ListedModel> {
    let listing = state.models.listing();
    let model = match name {
        Some(name) => listing.model(&name),
        None => Some(listing.default_model()),
    };
    let problem = "the server has no such model; load the page again to see its list";
    model.cloned().ok_or(Refusal::invalid("model", problem))
}

fn read(state: &State, form: &mut Form) -> Answer<(Job, ())> {
    let count = form.count("n", 1, limits::COUNT)?.unwrap_or(1);
    let has_previews = form.is_set("previews")?;
    let model = listed(state, form.text("model")?)?;
    let mut job = state.job(model, form, Uploads::default())?;
    job.count = count;
    job.output.is_saved = true;
    if has_previews {
        job.previews = Previews::EachStep;
    }
    Ok((job, ()))
}

fn event(update: Update, listing: &Listing) -> Option<Value> {
    Some(match update {
        Update::Queued { ahead } => json!({ "type": "queued", "ahead": ahead }),
        Update::Started => json!({ "type": "stage", "stage": "load", "index": 0 }),
        Update::Accepted => return None,
        Update::Stage { index, stage } => {
            json!({ "type": "stage", "stage": stage, "index": index })
        }
        Update::Step {
            index,
            done,
            total,
            seconds_left,
        } => json!({
            "type": "step",
            "index": index,
            "done": done,
            "total": total,
            "seconds_left": seconds_left,
        }),
        Update::Preview { index, png, .. } => {
            let url = format!("data:image/png;base64,{}", reply::base64(&png));
            json!({ "type": "preview", "index": index, "url": url })
        }
        Update::Warning(message) => json!({ "type": "warning", "message": message }),
        Update::Note(message) => json!({ "type": "note", "message": message }),
        Update::Image(made) => {
            let MadeFile::Saved(name) = &made.file else {
                return None;
            };
            let mut picture = gallery::describe(name, reply::now(), Some(&made.settings), listing);
            picture["model"] = made.model.as_str().into();
            json!({
                "type": "image",
                "index": made.index,
                "seconds": made.seconds,
                "picture": picture,
            })
        }
        Update::Done => json!({ "type": "done" }),
        Update::Failed(refusal) => json!({ "type": "error", "error": refusal.to_json() }),
    })
}
